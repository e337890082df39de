"""Divide the data between training and validation, so that nothing is in both.

Validation is data.val, or else the end of each file. Whatever is validated on leaves training wherever it occurs,
and the cache's index finds those copies by their hashes. Memory follows the size of the validation set.
"""

import hashlib
import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data import Corpus, Examples
from support.reading.joined import select

FRACTION = 0.05
MOST_HELD = 1024  # sequences of each source, unless a fraction is typed; validation scores no more by default
FEW_FILES = 100  # of more, small ones take turns, since a scrap of each would be scored without its context
ENDING = 32  # the last tokens of each of several texts stay in training, or the model would never see a text end
MOST_COPIES = 3  # a row that is there more often is meant to be learnt, and is not held out
MOST_SEARCHED = 2**26  # tokens of a text in which others are looked for
CHUNK = 2**20

Part = Corpus | Examples


@dataclass(eq=False)
class Shelf:
    """The documents of a stream, or sequences: examples and ready-made rows. Either are its items.

    A span is (start, end). In a stream it counts tokens, from 1 since the first is no target, and otherwise items.
    """

    part: Any
    name: str  # "documents" or "sequences"

    def __post_init__(self) -> None:
        self.is_stream = self.name == "documents"
        self.index = self.part.report.index[self.name]
        self.hashes = self.index[:, 2]
        counts = getattr(self.part.report, self.name)
        self.files = dict(zip(counts, pairwise(accumulate(counts.values(), initial=0)), strict=True))  # -> its items

    def start_of(self, item: int) -> int:
        return (int(self.index[item - 1, 1]) if item else 1) if self.is_stream else item

    def spans(self, items: np.ndarray) -> np.ndarray:
        return np.maximum(self.index[items, :2], 1) if self.is_stream else np.stack([items, items + 1], 1)

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The items that have one of these hashes."""
        starts = range(0, len(self.hashes) if len(hashes) else 0, CHUNK)
        return _concatenate([at + np.flatnonzero(np.isin(self.hashes[at : at + CHUNK], hashes)) for at in starts])

    def ends_of_files(self, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The items at the end of each file, and their spans. Only a long document is cut in two."""
        sequence = self.part.seq_len if self.is_stream else 1
        has_few = len(self.files) <= FEW_FILES
        items: list[np.ndarray] = []
        spans = [np.empty((0, 2), np.int64)]
        owed = 0.0  # a file that is too small to give its share passes it on
        for first, stop in self.files.values() if fraction else ():
            start, end = self.start_of(first), self.start_of(stop)
            owed += fraction * (end - start)
            is_last_chance = stop == len(self.hashes) and not items and end - start > 1
            if owed >= sequence or (has_few and end - start >= 10) or is_last_chance:
                size = math.ceil(min(owed, max(fraction, 0.5) * (end - start)))
                whole = bisect_left(range(stop), end - size, first, key=self.start_of)  # the first item that fits
                items.append(np.arange(min(whole, stop - 1), stop))
                spans.append(self.spans(items[-1]))
                last = self.start_of(stop - 1)
                if whole == stop and (stop - first == 1 or end - last > max(2 * size, sequence)):
                    ending = min(ENDING, end - size - last) if len(self.files) > 1 else 0
                    spans[-1][0] = end - size - ending, end - ending
                owed = 0 if has_few else owed - np.diff(spans[-1]).sum()
        return _concatenate(items), np.concatenate(spans)

    def without(self, spans: np.ndarray) -> np.ndarray:
        """The spans that are left."""
        spans = spans[np.argsort(spans[:, 0])]
        starts = np.append(self.start_of(0), np.maximum.accumulate(spans[:, 1]))
        ends = np.append(spans[:, 0], self.start_of(len(self.hashes)))
        return np.stack([starts, ends], 1)[starts < ends]


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *arrays])


def _shelves(parts: list[Part]) -> list[Shelf]:
    return [Shelf(part, name) for part in parts for name in part.report.index]


def hashes_of(parts: list[Part]) -> np.ndarray:
    return _concatenate([shelf.hashes for shelf in _shelves(parts)])


def divide(parts: list[Part], barred: list[Part], fraction: float | None, least: int) -> tuple[list[Part], list[Part]]:
    """The training and the validation set of each part. Neither has anything that is in `barred`.

    The hold-out shrinks until training has `least` rows, and some of every part.
    """
    shelves = _shelves(parts)
    fractions = {part: min(FRACTION, MOST_HELD / len(part)) if fraction is None else fraction for part in parts}
    barred_hashes = hashes_of(barred)
    texts = _texts(shelves)
    inside = [span for text in _texts(_shelves(barred))[:8] if texts and (span := _search(text, texts[0]))]
    other = next((text for text in texts if text.hash != texts[0].hash), None)
    if fraction != 0 and other and _search(other, texts[0]):
        parts[0].report.no_hold_out = f"{texts[0].name} repeats {other.name}; leave one out with data.exclude"
        fractions = dict.fromkeys(parts, 0)
    for scale in (*(0.5**i for i in range(8)), 0):
        held = _choose(shelves, {part: scale * fractions[part] for part in parts}, barred_hashes)
        gone = _concatenate([barred_hashes, *(shelf.hashes[items] for shelf, (items, _) in held.items())])
        copies = {shelf: np.setdiff1d(shelf.find(gone), held[shelf][0]) for shelf in shelves}
        cuts = {shelf: [held[shelf][1], shelf.spans(copies[shelf])] for shelf in shelves}
        if inside:
            cuts[texts[0].shelf].append(np.array(inside))
        train = _take(parts, {shelf: shelf.without(np.concatenate(cuts[shelf])) for shelf in shelves})
        if all(map(len, train)) and sum(map(len, train)) >= least:
            break
    for shelf in shelves:
        if count := len(copies[shelf]) + (len(inside) if texts and shelf is texts[0].shelf else 0):
            shelf.part.report.left_out["copies of what is held out"] += count
    return train, _take(parts, {shelf: spans for shelf, (_, spans) in held.items()})


def _choose(shelves: list[Shelf], fractions: dict[Part, float], barred: np.ndarray) -> dict[Shelf, Any]:
    """Each shelf's items to hold out, and their spans. Of several copies, the first stands for all."""
    ends = {shelf: shelf.ends_of_files(fractions[shelf.part]) for shelf in shelves}
    wanted = _concatenate([shelf.hashes[items] for shelf, (items, _) in ends.items()])
    hashes, counts = np.unique(_concatenate([each.hashes[each.find(wanted)] for each in shelves]), return_counts=True)
    free = np.setdiff1d(hashes[counts <= MOST_COPIES], barred)
    for shelf, (items, spans) in ends.items():
        taken, firsts, _ = np.intersect1d(shelf.hashes[items], free, return_indices=True)
        ends[shelf] = items[np.sort(firsts)], spans[np.sort(firsts)]
        free = np.setdiff1d(free, taken)
    return ends


def _take(parts: list[Part], chosen: dict[Shelf, np.ndarray]) -> list[Part]:
    """The parts, with only these spans of each shelf."""
    taken: dict[Part, Any] = {part: part for part in parts}
    for shelf, spans in chosen.items():
        part = taken[shelf.part]
        fingerprint = hashlib.sha256(part.fingerprint.encode() + spans.astype("<i8").tobytes()).hexdigest()[:32]
        if shelf.is_stream:
            spans = spans.copy()
            spans[:1, 0] -= 1  # the first target needs a token before it
        name = "stream" if shelf.is_stream else "ready_made" if isinstance(part, Corpus) else "spans"
        taken[shelf.part] = replace(part, fingerprint=fingerprint, **{name: select(getattr(part, name), spans)})
    return list(taken.values())


def without_repeats(examples: Any) -> Part:
    """The first of each example's copies."""
    firsts = np.sort(np.unique(hashes_of([examples]), return_index=True)[1])
    report = replace(examples.report, sequences={"": len(firsts)})
    report.index = {"sequences": examples.report.index["sequences"][firsts]}
    return replace(examples, spans=examples.spans[firsts], report=report)


def split_at_end(part: Part, fraction: float) -> tuple[Part, Part]:
    """For data.hold_out = "end": the last `fraction`, whatever it holds. Stored runs know these fingerprints."""
    if isinstance(part, Corpus):
        return part.split(fraction)

    def subset(spans: np.ndarray) -> Examples:
        tokens = part.tokens[spans[0, 0] : spans[-1, 1]] if len(spans) else part.tokens[:0]
        return replace(part, spans=spans, fingerprint=hashlib.sha256(tokens.data).hexdigest()[:32])

    cut = len(part) - math.ceil(len(part) * fraction)
    return subset(part.spans[:cut]), subset(part.spans[cut:])


# A file of plain text is one document, so hashes cannot show that all.txt has valid.txt in it. A search can.


class Text(NamedTuple):
    name: str
    shelf: Shelf
    start: int
    end: int
    hash: int


def _texts(shelves: list[Shelf]) -> list[Text]:
    """The files that are one document, from the longest down."""
    texts = [
        Text(Path(file).name, shelf, *shelf.index[first].tolist())
        for shelf in shelves
        for file, (first, stop) in shelf.files.items()
        if shelf.is_stream and stop - first == 1
    ]
    return sorted(texts, key=lambda text: text.start - text.end)


def _search(text: Text, within: Text) -> tuple[int, int] | None:
    """The span that `text` has in another, judged by its middle: at its edges the tokens may differ."""

    def read(source: Text, start: int, length: int) -> bytes:
        return np.asarray(source.shelf.part.stream[start : min(start + length, source.end)], "<u4").tobytes()

    length = min(4096, text.end - text.start - 16)
    if length < 64 or within.end - within.start > MOST_SEARCHED or text.hash == within.hash:
        return None
    before = (text.end - text.start - length) // 2
    middle = read(text, text.start + before, length)
    for start in range(within.start, within.end, CHUNK):
        found = read(within, start, CHUNK + length).find(middle)
        if found >= 0:
            place = start + found // 4 - before
            return max(place, within.start), min(place + text.end - text.start, within.end)
    return None
