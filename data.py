"""Tokens to batches, and the cache that holds the tokens. When copied, it needs only files.py.

    corpus = load_corpus(["my_files/"], tokenizer, seq_len=256)  # tokenizes once, then opens a cache
    inputs, targets = corpus.batch(batch_indices(len(corpus), step=0, batch_size=8, seed=0))

All documents are joined into one stream of tokens on disk, and a sequence is a window of that stream. Which windows
a step takes is a pure function of (seed, step), and nothing in memory grows with the corpus. So there is no loader
state to save, and step one billion of a trillion tokens is as near as step one.
"""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from support.reading.files import BLOCK, map_array
from support.reading.tally import Report
from tokenizer import Tokenizer

IGNORE = -100  # a target that does not count


# Batches.


@dataclass(frozen=True, eq=False)
class Corpus:
    """Windows of seq_len + 1 tokens. Neighbours in the stream share one token, so that each is a target once."""

    stream: np.ndarray  # (tokens,): documents, end to end
    rows: np.ndarray  # (rows, seq_len + 1): windows that came ready-made, of which most corpora have none
    seq_len: int
    fingerprint: str  # of all the tokens, even after a split; moving or touching the files changes nothing
    report: Report = field(default_factory=Report)

    def batch(self, indices: Sequence[int | None]) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, each (len(indices), seq_len). None stands for a row without targets."""
        inputs = np.zeros((len(indices), self.seq_len), np.int64)
        targets = np.full_like(inputs, IGNORE)
        for i, index in enumerate(indices):
            if index is not None:
                window = self.window(index)
                inputs[i, : len(window) - 1] = window[:-1]
                targets[i, : len(window) - 1] = window[1:]  # each token's target is the next token
        return inputs, targets

    def window(self, index: int) -> np.ndarray:
        if index < len(self.rows):
            return self.rows[index]
        start = (index - len(self.rows)) * self.seq_len
        return np.asarray(self.stream[start : start + self.seq_len + 1])

    def __len__(self) -> int:
        return math.ceil(self.token_count / self.seq_len)

    @property
    def token_count(self) -> int:
        """The targets, which are all tokens but the first of the stream and of each ready-made row."""
        return len(self.rows) * self.seq_len + max(0, len(self.stream) - 1)

    def count(self, indices: Sequence[int]) -> tuple[int, int]:
        """The tokens that these windows feed to a model, and their targets. Only the very last window is short."""
        tokens = len(indices) * self.seq_len
        padding = len(self) * self.seq_len - self.token_count
        return tokens, tokens - padding * indices.count(len(self) - 1)

    def split(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """The data without its last `fraction`, and that fraction. No target is in both."""
        targets = max(0, len(self.stream) - 1)
        token = targets - math.ceil(targets * fraction)
        row = len(self.rows) - math.ceil(len(self.rows) * fraction)
        first = replace(self, stream=self.stream[: token + 1], rows=self.rows[:row])
        last = replace(self, stream=self.stream[token:], rows=self.rows[row:])
        return first, last


def batch_indices(size: int, step: int, batch_size: int, seed: int, shuffle: bool = True) -> list[int]:
    """The windows of a step, counting from 0. Epochs follow each other without a gap, each in a fresh order."""
    indices = []
    for place in range(step * batch_size, (step + 1) * batch_size):
        epoch, index = divmod(place, size)
        indices.append(permute(index, size, f"{seed} {epoch}") if shuffle else index)
    return indices


def permute(index: int, size: int, key: str) -> int:
    """Element `index` of a random permutation of range(size), without building it.

    A Feistel network splits a number's bits in two halves, and in each round XORs one half with a hash of the other.
    That can be undone, so it is a permutation. Repeating it until the result is below `size` permutes range(size).
    """
    half = 2 ** max(4, math.ceil((size - 1).bit_length() / 2))  # how many values half of the bits can take
    while True:
        left, right = divmod(index, half)
        for turn in range(4):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) % half)
        index = left * half + right
        if index < size:
            return index


def micro_batches(indices: Sequence[int], micro_batch_size: int, rank: int, world: int) -> list[list[int | None]]:
    """This rank's share of a batch, in parts for gradient accumulation.

    Under FSDP the ranks wait for each other in every pass, so all get as many equal parts, filled up with None.
    """
    per_rank = math.ceil(len(indices) / world)
    count = math.ceil(per_rank / (micro_batch_size or per_rank))
    size = math.ceil(per_rank / count)
    mine = [*indices[rank::world], *[None] * (count * size)]
    return [mine[i * size : (i + 1) * size] for i in range(count)]


# Files to tokens.


# The cache. An entry is a folder named RECIPE-STATE, for what was asked and for the files as they then were.


@dataclass(eq=False)
class Examples:
    """The same calls as a Corpus, for rows of unequal length."""

    ids: Sequence[np.ndarray] = field(default_factory=list)
    labels: Sequence[np.ndarray] = field(default_factory=list)  # the same ids, or IGNORE where there is no loss
    truncated: int = 0
    dropped: int = 0
    report: Report = field(default_factory=Report)

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, indices: Sequence[int | None]) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, padded on the right to the longest. None stands for a row without targets."""
        longest = max((len(self.ids[index]) - 1 for index in indices if index is not None), default=2)
        inputs = np.zeros((len(indices), longest), np.int64)
        targets = np.full_like(inputs, IGNORE)
        for row, index in enumerate(indices):
            if index is not None:
                ids = self.ids[index]
                inputs[row, : len(ids) - 1] = ids[:-1]
                targets[row, : len(ids) - 1] = self.labels[index][1:]
        return inputs, targets

    def count(self, indices: Sequence[int]) -> tuple[int, int]:
        tokens = sum(len(self.ids[i]) - 1 for i in indices)
        targets = sum(int((self.labels[i][1:] != IGNORE).sum()) for i in indices)
        return tokens, targets

    @property
    def token_count(self) -> int:
        total = self.ids.total if isinstance(self.ids, _Mapped) else sum(map(len, self.ids))
        return total - len(self)

    @property
    def fingerprint(self) -> str:
        if isinstance(self.ids, _Mapped):
            return self.ids.fingerprint()
        digest = hashlib.sha256()
        for ids, labels in zip(self.ids, self.labels, strict=True):
            digest.update(ids.tobytes() + labels.tobytes())
        return digest.hexdigest()[:32]

    def split(self, fraction: float) -> tuple["Examples", "Examples"]:
        cut = len(self) - math.ceil(len(self) * fraction)
        first = replace(self, ids=self.ids[:cut], labels=self.labels[:cut])
        return first, Examples(self.ids[cut:], self.labels[cut:], report=self.report)

    def describe(self, tokenizer: Tokenizer) -> str:
        """What did not fit, and the first example as the model sees it."""
        names = {i: name.encode() for name, i in tokenizer.special.items()}
        shown = b""
        was_trained = False
        for token, is_trained in zip(self.ids[0], self.labels[0] != IGNORE, strict=True):
            if is_trained != was_trained:
                shown += ("⟦" if is_trained else "⟧").encode()
            shown += names.get(token, tokenizer.pieces[token])
            was_trained = is_trained
        counts = f"{len(self):,} examples; {self.truncated:,} were truncated, {self.dropped:,} were left out"
        return f"{counts}. The first, with its ⟦trained part⟧:\n{shown.decode(errors='replace')}⟧"


def unpadded(targets: np.ndarray) -> np.ndarray:
    """The flat indices of the tokens that matter: in each row, those up to its last target, and at least two."""
    matters = np.logical_or.accumulate(targets[:, ::-1] != IGNORE, axis=1)[:, ::-1]
    return np.flatnonzero(matters | (np.arange(targets.shape[1]) < 2))


@dataclass(eq=False)
class _Mapped(Sequence[np.ndarray]):
    """The ids or the labels of cached examples, as a list would give them."""

    folder: Path
    pairs: np.ndarray  # the first example's ids, then its labels, then the second's ids, ...
    bounds: np.ndarray  # (examples + 1,): where each example starts in `pairs`, and the last one ends
    half: int  # 0 for the ids, 1 for the labels

    @classmethod
    def open(cls, folder: Path) -> tuple["_Mapped", "_Mapped"]:
        pairs = np.asarray(map_array(folder / "pairs.bin", "<i4"))
        bounds = np.asarray(map_array(folder / "bounds.bin", "<i8"))
        return cls(folder, pairs, bounds, 0), cls(folder, pairs, bounds, 1)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return self.pairs[self.bounds[chosen] : self.bounds[chosen + 1]].reshape(2, -1)[self.half]
        if chosen.step != 1:
            return [self[i] for i in chosen]
        return replace(self, bounds=self.bounds[chosen.start : chosen.start + len(chosen) + 1])

    @property
    def total(self) -> int:
        return int(self.bounds[-1] - self.bounds[0]) // 2

    def fingerprint(self) -> str:
        """The hash that a list of these examples has. It is kept, so that a second start need not read them all."""
        start, end = 4 * int(self.bounds[0]), 4 * int(self.bounds[-1])
        kept = self.folder / f"fingerprint-{start}-{end}"
        with suppress(OSError, ValueError):
            if len(known := kept.read_text()) == 32:
                return known
        digest = hashlib.sha256()
        with (self.folder / "pairs.bin").open("rb") as file:
            file.seek(start)
            for place in range(start, end, BLOCK):
                digest.update(file.read(min(BLOCK, end - place)))
        with suppress(OSError):  # the cache may be read-only
            kept.write_text(digest.hexdigest()[:32])
        return digest.hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Mixture:
    """The same calls as a Corpus. Its rows are those of the first part, then those of the second, and so on."""

    parts: dict[str, Corpus | Examples]  # by name
    weights: Sequence[float] = ()  # a validation set of several entries has none
    joined: Corpus | Examples | None = None  # and has its entries as one set too, if they are of one kind

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    @property
    def token_count(self) -> int:
        return sum(part.token_count for part in self.parts.values())

    @property
    def shares(self) -> list[Fraction]:
        weights = [Fraction(str(weight)) for weight in self.weights]  # as typed, so that 0.1 0.3 is exactly 1 3
        return [weight / sum(weights) for weight in weights]

    @property
    def fingerprint(self) -> str:
        parts = [(part.fingerprint, len(part)) for part in self.parts.values()]
        return hashlib.sha256(f"{parts} {list(map(str, self.shares))}".encode()).hexdigest()[:32]

    def split(self, fraction: float) -> tuple["Mixture", "Mixture"]:
        """Each source holds out its own end."""
        halves = {name: part.split(fraction) for name, part in self.parts.items()}
        first = replace(self, parts={name: pair[0] for name, pair in halves.items()})
        last = replace(self, parts={name: pair[1] for name, pair in halves.items()})
        return first, last

    def step_rows(self, step: int, batch_size: int, seed: int, shuffle: bool = True) -> list[int]:
        """The rows of a step, counting from 0."""
        rows = []
        start, stop = step * batch_size, (step + 1) * batch_size  # places among the sources that are left
        share_left = Fraction(1)
        offset = 0
        for number, (part, share) in enumerate(zip(self.parts.values(), self.shares, strict=True)):
            if share:
                first, last = (math.floor(place * share / share_left + Fraction(1, 2)) for place in (start, stop))
                for place in range(first, last):
                    epoch, index = divmod(place, len(part))
                    rows.append(offset + (permute(index, len(part), f"{seed} {number} {epoch}") if shuffle else index))
                start -= first
                stop -= last
                share_left -= share
            offset += len(part)
        return rows

    def _by_part(self, indices: Sequence[int | None]) -> Iterator[tuple[Corpus | Examples, list[int], list[int]]]:
        """Each part, the places in `indices` that are its rows, and the numbers that it has for them."""
        starts = list(accumulate(map(len, self.parts.values()), initial=0))
        for number, part in enumerate(self.parts.values()):
            mine = {
                place: index - starts[number]
                for place, index in enumerate(indices)
                if index is not None and bisect_right(starts, index) - 1 == number
            }
            if mine:
                yield part, list(mine), list(mine.values())

    def count(self, indices: Sequence[int]) -> tuple[int, int]:
        counts = [part.count(rows) for part, _, rows in self._by_part(indices)]
        return sum(tokens for tokens, _ in counts), sum(targets for _, targets in counts)

    def batch(self, indices: Sequence[int | None]) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, padded on the right to the longest. None stands for a row without targets."""
        batches = [(places, *part.batch(rows)) for part, places, rows in self._by_part(indices)]
        if not batches:
            return next(iter(self.parts.values())).batch(indices)
        inputs = np.zeros((len(indices), max(batch[1].shape[1] for batch in batches)), np.int64)
        targets = np.full_like(inputs, IGNORE)
        for places, part_inputs, part_targets in batches:
            inputs[places, : part_inputs.shape[1]] = part_inputs
            targets[places, : part_targets.shape[1]] = part_targets
        return inputs, targets


def parts_of(data: Corpus | Examples | Mixture) -> list[Corpus | Examples]:
    return list(data.parts.values()) if isinstance(data, Mixture) else [data]


Data = Corpus | Examples | Mixture


def step_rows(train: Data, step: int, batch_size: int, seed: int, shuffle: bool = True) -> list[int]:
    """The rows of a step, counting from 0."""
    if isinstance(train, Mixture):
        return train.step_rows(step, batch_size, seed, shuffle)
    return batch_indices(len(train), step, batch_size, seed, shuffle)


def has_examples(data: Data) -> bool:
    """Whether some rows are examples, which differ in length and teach a chat."""
    return any(isinstance(part, Examples) for part in parts_of(data))


def load_corpus(sources: Sequence[str], tokenizer: Any, seq_len: int, **options: Any) -> Corpus:
    from support.reading import corpus

    return corpus.load_corpus(sources, tokenizer, seq_len, **options)
