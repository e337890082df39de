"""From tokens to batches. It needs only numpy, and works when copied alone.

    corpus = Corpus(np.arange(1000), seq_len=8)  # any array of token ids, such as a np.memmap
    rows = step_rows(corpus, step=0, batch_size=4, seed=0)
    inputs, targets = corpus.batch(rows)  # each (4, 8), and the targets are one token ahead

For pretraining, all documents are joined into one stream of tokens, and a row is a window of that stream. For
fine-tuning, a row is an example. Which rows a step takes is a pure function of (seed, step). So there is no loader
state to save, and step one billion of a trillion tokens is as near as step one.

A run's plan gets its data from `load_data` in support/reading/datasets.py. That tokenizes the files once into a cache
on disk, maps it into memory, holds out the end of each file for validation, and returns two of the classes below.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

IGNORE = -100  # a target that has no loss

Rows = Sequence[int | None]  # numbers of rows. None is a row of padding, without targets


# Windows of a stream.


@dataclass(frozen=True, eq=False)
class Corpus:
    """Row i is the seq_len + 1 tokens from i · seq_len on. Neighbours share a token, so that each is a target once."""

    stream: np.ndarray  # (tokens,): documents end to end, each closed by the end-of-text token
    seq_len: int
    # (rows, seq_len + 1): some corpora ship their windows ready-made. Those come first.
    ready_made: np.ndarray = field(default_factory=lambda: np.empty((0, 0), int))
    fingerprint: str = ""  # a hash of the tokens, by which a resumed run knows its data
    report: Any = None  # what became of the files, for start-up to show

    def window(self, row: int) -> np.ndarray:
        start = (row - len(self.ready_made)) * self.seq_len
        return self.ready_made[row] if start < 0 else np.asarray(self.stream[start : start + self.seq_len + 1])

    def batch(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, each (len(rows), seq_len). Each token's target is the next token."""
        windows = [np.empty(0) if row is None else self.window(row) for row in rows]
        return _padded([(window[:-1], window[1:]) for window in windows], self.seq_len)

    def __len__(self) -> int:
        return math.ceil(self.token_count / self.seq_len)

    @property
    def token_count(self) -> int:
        """The targets, which are all tokens but the first of the stream and of each ready-made row."""
        return len(self.ready_made) * self.seq_len + max(0, len(self.stream) - 1)

    def count(self, rows: Sequence[int]) -> tuple[int, int]:
        """The tokens that these rows feed to a model, and their targets. Only the very last window is short."""
        padding = len(self) * self.seq_len - self.token_count
        return len(rows) * self.seq_len, len(rows) * self.seq_len - padding * rows.count(len(self) - 1)

    def split(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """The data without its last `fraction`, and that fraction. No target is in both."""
        targets = max(0, len(self.stream) - 1)
        token = targets - math.ceil(targets * fraction)
        row = len(self.ready_made) - math.ceil(len(self.ready_made) * fraction)
        return (
            replace(self, stream=self.stream[: token + 1], ready_made=self.ready_made[:row]),
            replace(self, stream=self.stream[token:], ready_made=self.ready_made[row:]),
        )


def _padded(pairs: list[Any], least: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's (inputs, targets) in two arrays, padded on the right to the longest."""
    inputs = np.zeros((len(pairs), max([least, *(len(pair[0]) for pair in pairs)])), np.int64)
    targets = np.full_like(inputs, IGNORE)
    for i, (row_inputs, row_targets) in enumerate(pairs):
        inputs[i, : len(row_inputs)] = row_inputs
        targets[i, : len(row_targets)] = row_targets
    return inputs, targets


def load_corpus(
    sources: Sequence[str], tokenizer: Any, seq_len: int, text_field: str | None = "text", cache_dir: str = ""
) -> Corpus:
    """For your own loop: the text of files, folders or globs, or with `text_field=None` their bytes. Needs support/."""
    from support.reading.datasets import Reading, open_data

    reading = Reading(text_field=text_field or "text", raw=text_field is None)
    return open_data(sources, tokenizer, seq_len, reading, cache_dir)


# The order of batches.


def step_rows(data: "Data", step: int, batch_size: int, seed: int, shuffle: bool = True) -> list[int]:
    """The rows of a step, counting from 0. Picture all epochs in one endless line: a step takes the next stretch."""
    start, stop = step * batch_size, (step + 1) * batch_size
    if isinstance(data, Mixture):
        return data.rows_at(start, stop, seed, shuffle)
    return rows_between(start, stop, len(data), str(seed), shuffle).tolist()


def rows_between(start: int, stop: int, size: int, key: str, shuffle: bool) -> np.ndarray:
    """The rows on a stretch of that line. Each epoch has all `size` rows once, in a fresh order."""
    epochs, rows = np.divmod(np.arange(start, stop), size)
    for epoch in np.unique(epochs) if shuffle else ():
        rows[epochs == epoch] = permute(rows[epochs == epoch], size, f"{key} {epoch}")
    return rows


def permute(indices: np.ndarray, size: int, key: str) -> np.ndarray:
    """Some elements of a random permutation of range(size), without building it.

    A Feistel network splits a number's bits in two halves, and in each round XORs one half with a hash of the other.
    That can be undone, so it is a permutation. Repeating it until the result is below `size` permutes range(size).
    """
    half = 2 ** max(4, math.ceil((size - 1).bit_length() / 2))  # how many values half of the bits can take
    indices = np.array(indices)
    pending = np.arange(len(indices))
    while len(pending):
        left, right = np.divmod(indices[pending], half)
        for hashes in _hashes(key, half):
            left, right = right, left ^ hashes[right]
        indices[pending] = left * half + right
        pending = pending[indices[pending] >= size]
    return indices


@lru_cache(256)
def _hashes(key: str, half: int) -> np.ndarray:
    """(4, half): for each round, the hash of every value that a half can take."""
    texts = (f"{key} {turn} {value}".encode() for turn in range(4) for value in range(half))
    hashes = (int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) % half for text in texts)
    return np.fromiter(hashes, np.uint32, 4 * half).reshape(4, half)


def micro_batches(rows: Sequence[int], micro_batch_size: int, rank: int, world: int) -> list[list[int | None]]:
    """One of `world` processes' share of a step's rows, in parts for gradient accumulation.

    Under FSDP the ranks wait for each other in every pass, so all get as many equal parts, filled up with None.
    """
    per_rank = math.ceil(len(rows) / world)
    count = math.ceil(per_rank / (micro_batch_size or per_rank))
    size = math.ceil(per_rank / count)
    mine = [*rows[rank::world], *[None] * (count * size)]
    return [mine[i * size : (i + 1) * size] for i in range(count)]


# Examples, for fine-tuning.


@dataclass(frozen=True, eq=False)
class Examples:
    """The same calls as a Corpus, for rows of unequal length that have a loss only on their answers."""

    # The first example's ids, then its labels, then the second's ids, ... A label is the id again, or IGNORE.
    tokens: np.ndarray
    spans: np.ndarray  # (examples, 2): where each starts and ends in `tokens`
    fingerprint: str = ""
    report: Any = None

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, row: int) -> np.ndarray:
        """(2, length): an example's ids and its labels."""
        return self.tokens[slice(*self.spans[row])].reshape(2, -1)

    def batch(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        examples = [np.empty((2, 0)) if row is None else self[row] for row in rows]
        return _padded([(ids[:-1], labels[1:]) for ids, labels in examples], 2)

    @cached_property
    def token_count(self) -> int:
        return int(np.diff(self.spans).sum()) // 2 - len(self)

    def count(self, rows: Sequence[int]) -> tuple[int, int]:
        targets = [self[row][1, 1:] for row in rows]
        return sum(map(len, targets)), sum(int((labels != IGNORE).sum()) for labels in targets)


def to_few_lengths(inputs: np.ndarray, targets: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """A GPU plans its attention anew for each new length, so pad to 64, 128, 192, 256, 384, 512 and so on."""
    length = inputs.shape[1]
    unit = max(64, 2 ** length.bit_length() // 4)
    return _padded(list(zip(inputs, targets, strict=True)), min(length + -length % unit, most))


def unpadded(targets: np.ndarray) -> np.ndarray:
    """For packing, the flat indices of the tokens that matter: each row's up to its last target, and at least two."""
    matters = np.logical_or.accumulate(targets[:, ::-1] != IGNORE, axis=1)[:, ::-1]
    return np.flatnonzero(matters | (np.arange(targets.shape[1]) < 2))


# Several sources, each with its share of the rows.


@dataclass(frozen=True, eq=False)
class Mixture:
    """The same calls as a Corpus. Its rows are those of the first part, then those of the second, and so on."""

    parts: dict[str, Corpus | Examples]  # by name
    weights: Sequence[float] = ()  # one for each part. A validation set of several entries has none

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    @cached_property
    def shares(self) -> list[Fraction]:
        weights = [Fraction(str(weight)) for weight in self.weights]  # as typed, so that 0.1 0.3 is exactly 1 3
        return [weight / sum(weights) for weight in weights]

    def rows_at(self, start: int, stop: int, seed: int, shuffle: bool) -> list[int]:
        """Shares are kept by counting, and not by chance. Each part has a line of epochs of its own.

        Of the first n places, the first part has round(n · share). The others share what is left in the same way.
        """
        rows: list[int] = []
        offset = 0
        for number, (part, share) in enumerate(zip(self.parts.values(), self.shares, strict=True)):
            portion = share and share / sum(self.shares[number:])
            first, last = (math.floor(place * portion + Fraction(1, 2)) for place in (start, stop))
            rows += (offset + rows_between(first, last, len(part), f"{seed} {number}", shuffle)).tolist()
            start, stop = start - first, stop - last  # among the parts that are left
            offset += len(part)
        return rows

    def _locate(self, row: int | None) -> tuple[Corpus | Examples, Any]:
        """A row's part, and that part's own number for it."""
        parts = parts_of(self)
        while row is not None and row >= len(parts[0]):
            row -= len(parts.pop(0))
        return parts[0], row

    def batch(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        batches = [part.batch([row]) for part, row in map(self._locate, rows)]
        return _padded([(inputs[0], targets[0]) for inputs, targets in batches], 1)

    def count(self, rows: Sequence[int]) -> tuple[int, int]:
        counts = [part.count([row]) for part, row in map(self._locate, rows)]
        return sum(tokens for tokens, _ in counts), sum(targets for _, targets in counts)

    @property
    def token_count(self) -> int:
        return sum(part.token_count for part in self.parts.values())

    @property
    def fingerprint(self) -> str:
        parts = [(part.fingerprint, len(part)) for part in self.parts.values()]
        return hashlib.sha256(f"{parts} {list(map(str, self.shares))}".encode()).hexdigest()[:32]


Data = Corpus | Examples | Mixture


def parts_of(data: Data) -> list[Corpus | Examples]:
    return list(data.parts.values()) if isinstance(data, Mixture) else [data]


def has_examples(data: Data) -> bool:
    return any(isinstance(part, Examples) for part in parts_of(data))
