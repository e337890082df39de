"""Divide the data between training and validation, so that nothing is in both.

Picture all rows end to end on one line, where a document is as long as its targets, and a sequence has length 1.
Validation takes spans (start, end) from the end of each file. Training keeps the rest, but for the copies of what is
held out, which their hashes show.
"""

import hashlib
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from data import Corpus, Examples
from support.reading.token_store import join

FRACTION = 0.05
MOST_HELD = 1024  # sequences of each source, unless a fraction is typed; validation scores no more by default
FEW_FILES = 100  # of more, they take turns, since a scrap of each would be scored without its context
ENDING = 32  # the last tokens of each of several texts stay in training, or the model would never see a text end
MOST_COPIES = 3  # a row that is there more often is meant to be learnt, and is not held out
MOST_SEARCHED = 2**26  # tokens of a text in which others are looked for
CHUNK = 2**20

Part = Corpus | Examples


class File(NamedTuple):
    part: Any
    rows: range
    start: int  # on the line
    size: int
    tokens: Any  # its targets if it is in a stream, and otherwise None


def divide(parts: list[Part], barred: list[Part], fraction: float | None, least: int, distinct: bool) -> list[Any]:
    """The parts for training, and those for validation. Neither has what is in `barred`.

    The hold-out shrinks until training has `least` rows, and some of every part. With `distinct`, a row counts once.
    """
    shelves, bounds = _line(parts)
    hashes, barred_hashes = hashes_of(parts), hashes_of(barred)

    # Plain text is one row, so hashes cannot show that all.txt has valid.txt in it. A search can.
    texts = _texts(shelves)
    inside = [span for text in _texts(_line(barred)[0])[:8] if texts and (span := _search(text, texts[0]))]
    other = next((text for text in texts if hashes[text.rows[0]] != hashes[texts[0].rows[0]]), None)
    if other and fraction != 0 and _search(other, texts[0]):  # the end of either may be in the other
        fraction = 0

    for scale in (*(0.5**i for i in range(8)), 0):
        # Each row that is held out, with the start and the end of its span.
        held = np.array([end for files in shelves for end in _ends(files, bounds, fraction, scale)], int).reshape(-1, 3)
        held = held[np.unique(hashes[held[:, 0]], return_index=True)[1]]  # of several copies, the first stands for all
        copies = np.unique(hashes[_isin(hashes, hashes[held[:, 0]])], return_counts=True)[1]
        held = held[(copies <= MOST_COPIES) & ~np.isin(hashes[held[:, 0]], barred_hashes)]
        is_copy = _isin(hashes, np.append(hashes[held[:, 0]], barred_hashes))
        is_copy[held[:, 0]] = False
        if distinct:
            is_copy[np.setdiff1d(range(len(hashes)), np.unique(hashes, return_index=True)[1])] = True
        cuts = np.vstack([held[:, 1:], np.stack([bounds[:-1][is_copy], bounds[1:][is_copy]], 1), *inside])
        train = _take(parts, shelves, _between(cuts, bounds[-1]))
        if all(map(len, train)) and sum(map(len, train)) >= least:
            break
    parts[0].report.left_out["copies of what is held out"] = int(is_copy.sum()) + len(inside)
    return [train, _take(parts, shelves, _between(_between(held[:, 1:], bounds[-1]), bounds[-1]))]


def hashes_of(parts: list[Part]) -> np.ndarray:
    return np.concatenate([np.empty(0, int), *(index[:, 1] for part in parts for index in part.report.index.values())])


def _isin(hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:  # in little memory
    return np.concatenate([np.isin(chunk, wanted) for chunk in np.array_split(hashes, len(hashes) // CHUNK + 1)])


def _line(parts: list[Any]) -> tuple[list[list[File]], np.ndarray]:
    """The files of each shelf, and the bounds of all rows."""
    shelves: list[list[File]] = []
    bounds = np.zeros(1, int)
    for part in parts:
        for shelf, index in part.report.index.items():
            row, origin = len(bounds) - 1, bounds[-1]
            ends = index[:, 0].cumsum() - 1 if shelf == "documents" else np.arange(len(index)) + 1
            bounds = np.append(bounds, origin + ends)
            shelves.append([])
            for count in getattr(part.report, shelf).values():
                start, end = bounds[row], bounds[row + count]
                tokens = part.stream[start - origin + 1 : end - origin + 1] if shelf == "documents" else None
                shelves[-1].append(File(part, range(row, row + count), start, end - start, tokens))
                row += count
    return list(filter(None, shelves)), bounds


def _ends(files: list[File], bounds: np.ndarray, fraction: float | None, scale: float) -> Any:
    """(row, start, end) for each file's last rows. Only a document that is far more than the share is cut."""
    fraction = scale * (min(FRACTION, MOST_HELD / len(files[0].part)) if fraction is None else fraction)
    window = 1 if files[0].tokens is None else files[0].part.seq_len
    has_few = len(files) <= FEW_FILES
    owed = 0.0  # small files take turns: what one gives too much or too little passes on to the next
    for file in files:
        owed = fraction * file.size + (0 if has_few and file.size >= 10 else owed)
        if owed >= 1 or (owed > 0 and file.size > 1):
            share = math.ceil(min(max(owed, 1 if has_few else window), max(fraction, 0.5) * file.size))
            last, end = file.rows[-1], file.start + file.size
            if file.tokens is not None and (len(file.rows) == 1 or end - bounds[last] > max(2 * share, window)):
                end -= min(ENDING, end - share - bounds[last]) if files[1:] else 0
                given = [(last, end - share, end)]
            else:
                first = min(last, int(np.searchsorted(bounds, end - share)))
                given = [(row, bounds[row], bounds[row + 1]) for row in range(first, last + 1)]
            owed -= end - given[0][1]
            yield from given


def _between(spans: np.ndarray, length: int) -> np.ndarray:
    """What these spans leave of the line, in order."""
    spans = spans[np.argsort(spans[:, 0])]
    gaps = np.stack([np.append(0, np.maximum.accumulate(spans[:, 1])), np.append(spans[:, 0], length)], 1)
    return gaps[gaps[:, 0] < gaps[:, 1]]


def _take(parts: list[Part], shelves: list[list[File]], spans: np.ndarray) -> list[Part]:
    """The parts, with only these spans."""
    taken: dict[Part, Any] = {part: part for part in parts}
    for files in shelves:
        part = taken[files[0].part]
        own = spans.clip(files[0].start, files[-1].start + files[-1].size) - files[0].start
        own = own[own[:, 0] < own[:, 1]]
        name = "spans" if isinstance(part, Examples) else "ready_made" if files[0].tokens is None else "stream"
        if name == "stream":  # target i is token i + 1, and the first needs the token before it
            own.reshape(-1)[1:] += 1
        pieces = [getattr(part, name)[start:end] for start, end in own.tolist()]
        fingerprint = hashlib.sha256(part.fingerprint.encode() + own.astype("<i8").tobytes()).hexdigest()[:32]
        taken[files[0].part] = replace(part, fingerprint=fingerprint, **{name: join(pieces)})
    return list(taken.values())


def _texts(shelves: list[list[File]]) -> list[File]:
    """The files that are one document, from the longest down."""
    texts = [file for files in shelves for file in files if file.tokens is not None and len(file.rows) == 1]
    return sorted(texts, key=lambda file: -file.size)


def _search(text: File, within: File) -> tuple[int, int] | None:
    """The span that `text` has in another, judged by its middle: at its edges the tokens may differ."""
    before = max(8, text.size // 2 - 2048)
    middle = np.asarray(text.tokens[before:-before], "<u4").tobytes()
    for start in range(0, within.size, CHUNK) if text.size >= 80 and within.size <= MOST_SEARCHED else ():
        found = np.asarray(within.tokens[start : start + CHUNK + 4097], "<u4").tobytes().find(middle)
        if found >= 0:
            place = within.start + start + found // 4 - before
            return max(place, within.start), min(place + text.size, within.start + within.size)
    return None


def split_at_end(part: Part, fraction: float) -> Any:
    """For data.hold_out = "end": the last `fraction`, whatever it holds. Stored runs know these fingerprints."""
    if isinstance(part, Corpus):
        return part.split(fraction)
    spans = np.split(part.spans, [len(part) - math.ceil(len(part) * fraction)])
    tokens = np.split(part.tokens, [spans[0][:, 1].max(initial=0)])
    return [replace(part, spans=spans[i], fingerprint=hashlib.sha256(tokens[i].data).hexdigest()[:32]) for i in (0, 1)]
