"""From tokens to batches. It needs only numpy, and works when copied alone.

    corpus = Corpus(np.arange(1000), seq_len=8)  # any array of token ids, such as a np.memmap
    rows = step_rows(corpus, step=0, batch_size=4, seed=0)
    inputs, targets = corpus.batch(rows)  # each (4, 8), and the targets are one token ahead

A row is one sample of a dataset, which is named by its index. For pretraining, all documents are joined into one
stream of tokens, and a row is a window of that stream. For supervised fine-tuning (SFT), a row is an example. Which
rows a step takes is a pure function of (seed, step). So there is no data loader with a state to save, and step one
billion of a trillion tokens is as near as step one.

A run gets its data from `load_data` in support/reading/datasets.py. That tokenizes the files once into a cache on
disk, maps it into memory, holds out the end of each file for validation, and returns two of the classes below.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from tokenizer import Tokenizer

IGNORE = -100  # a target that has no loss: the ignore_index of F.cross_entropy

Rows = Sequence[int | None]  # indices into a dataset. None is a row of padding, without targets


class Batch(NamedTuple):
    inputs: np.ndarray  # (rows, length) token ids
    targets: np.ndarray  # (rows, length): the token after each input, or IGNORE


class Counts(NamedTuple):
    tokens: int  # that a model is fed
    targets: int  # that have a loss


def _padded(inputs: Sequence[np.ndarray], targets: Sequence[np.ndarray], min_length: int) -> Batch:
    """Rows of unequal length as a batch, padded on the right to the longest."""
    length = max([min_length, *(len(row) for row in inputs)])
    batch = Batch(np.zeros((len(inputs), length), np.int64), np.full((len(inputs), length), IGNORE, np.int64))
    for i, (row_inputs, row_targets) in enumerate(zip(inputs, targets, strict=True)):
        batch.inputs[i, : len(row_inputs)] = row_inputs
        batch.targets[i, : len(row_targets)] = row_targets
    return batch


# Pretraining: windows of a stream.


@dataclass(frozen=True, eq=False)
class Corpus:
    """Row i is the seq_len + 1 tokens from i · seq_len on. Neighbours share a token, so that each is a target once."""

    stream: np.ndarray  # (tokens,): documents end to end, each closed by the end-of-text token
    seq_len: int
    # (rows, seq_len + 1): some corpora ship their windows ready-made. Those are the first rows.
    ready_made: np.ndarray = field(default_factory=lambda: np.empty((0, 0), int))
    fingerprint: str = ""  # a hash of the tokens, by which a resumed run knows its data
    report: Any = None  # for whoever read the files, to say what became of them. Nothing here looks at it

    def __len__(self) -> int:
        return math.ceil(self.token_count / self.seq_len)

    def window(self, row: int) -> np.ndarray:
        if row < len(self.ready_made):
            return self.ready_made[row]
        start = (row - len(self.ready_made)) * self.seq_len
        return np.asarray(self.stream[start : start + self.seq_len + 1])

    def batch(self, rows: Rows) -> Batch:
        """Inputs and targets, each (len(rows), seq_len)."""
        windows = [np.empty(0) if row is None else self.window(row) for row in rows]
        inputs = [window[:-1] for window in windows]
        targets = [window[1:] for window in windows]
        return _padded(inputs, targets, min_length=self.seq_len)

    @property
    def token_count(self) -> int:
        """The targets, which are all tokens but the first of the stream and of each ready-made row."""
        return len(self.ready_made) * self.seq_len + max(0, len(self.stream) - 1)

    def count(self, rows: Sequence[int]) -> Counts:
        """Without reading the rows: all are full but the very last window, which is padded."""
        tokens = len(rows) * self.seq_len
        last_row = len(self) - 1
        padding_of_last_row = len(self) * self.seq_len - self.token_count
        return Counts(tokens, targets=tokens - rows.count(last_row) * padding_of_last_row)

    def split(self, fraction: float) -> tuple[Corpus, Corpus]:
        """The data without its last `fraction`, and that fraction. No target is in both."""
        stream_targets = max(0, len(self.stream) - 1)
        shared_token = stream_targets - math.ceil(stream_targets * fraction)  # the last target, then the first input
        first_rows = len(self.ready_made) - math.ceil(len(self.ready_made) * fraction)
        first = replace(self, stream=self.stream[: shared_token + 1], ready_made=self.ready_made[:first_rows])
        last = replace(self, stream=self.stream[shared_token:], ready_made=self.ready_made[first_rows:])
        return first, last


def load_corpus(
    sources: Sequence[str], tokenizer: Tokenizer, seq_len: int, text_field: str | None = "text", cache_dir: str = ""
) -> Corpus | Examples:
    """For your own loop: the text of files, folders or globs, or with `text_field=None` their bytes. Needs support/."""
    from support.reading.datasets import Reading, open_data

    reading = Reading(text_field=text_field or "text", raw=text_field is None)
    return open_data(sources, tokenizer, seq_len, reading, cache_dir)


# The order of the rows. Picture all epochs end to end, each in a fresh order: a step takes the next batch_size rows.


def step_rows(data: Data, step: int, batch_size: int, seed: int, shuffle: bool = True) -> list[int]:
    """The rows of a step, over all ranks. Steps count from 0."""
    start = step * batch_size
    stop = start + batch_size
    if isinstance(data, Mixture):
        return data.rows_between(start, stop, seed, shuffle)
    return rows_between(start, stop, len(data), str(seed), shuffle).tolist()


def rows_between(start: int, stop: int, size: int, key: str, shuffle: bool) -> np.ndarray:
    """The rows at the positions from `start` to `stop` of that endless order, for a dataset of `size` rows."""
    epochs, rows = np.divmod(np.arange(start, stop), size)
    if shuffle:
        for epoch in np.unique(epochs):
            in_epoch = epochs == epoch
            rows[in_epoch] = permute(rows[in_epoch], size, f"{key} {epoch}")
    return rows


def permute(indices: np.ndarray, size: int, key: str) -> np.ndarray:
    """permutation[indices] for the random permutation of range(size) that `key` names, without building it.

    A Feistel network splits a number's bits in two halves, and in each round XORs one half with a hash of the other.
    That can be undone, so it permutes all numbers of so many bits. Repeating it until the result is below `size`,
    which is called cycle walking, permutes range(size).
    """
    bits = (size - 1).bit_length()
    half_bits = max(4, math.ceil(bits / 2))  # smaller halves shuffle unevenly
    half_range = 2**half_bits
    result = np.array(indices)
    pending = np.arange(len(result))  # which of them go through the network once more
    while len(pending):
        left, right = np.divmod(result[pending], half_range)
        for hashes in _round_hashes(key, half_range):
            left, right = right, left ^ hashes[right]
        result[pending] = left * half_range + right
        pending = pending[result[pending] >= size]
    return result


FEISTEL_ROUNDS = 4


@lru_cache(256)
def _round_hashes(key: str, half_range: int) -> np.ndarray:
    """(rounds, half_range): for each round, the hash of every value that a half can take."""
    hashes = np.empty((FEISTEL_ROUNDS, half_range), np.uint32)
    for round_number in range(FEISTEL_ROUNDS):
        for value in range(half_range):
            digest = hashlib.blake2b(f"{key} {round_number} {value}".encode(), digest_size=8).digest()
            hashes[round_number, value] = int.from_bytes(digest) % half_range
    return hashes


def evenly_spaced(data: Data, limit: int) -> list[int]:
    """The rows to validate on: at most `limit`, or with 0 all of them."""
    count = min(limit or len(data), len(data))
    return [i * len(data) // count for i in range(count)]


def micro_batches(rows: Sequence[int], micro_batch_size: int, rank: int, world_size: int) -> list[list[int | None]]:
    """One rank's share of a step's rows, as micro-batches for gradient accumulation. A size of 0 makes just one.

    Under FSDP the ranks wait for each other in every pass, so all get as many micro-batches of one size, which are
    filled up with None.
    """
    rows_per_rank = math.ceil(len(rows) / world_size)
    count = math.ceil(rows_per_rank / micro_batch_size) if micro_batch_size else 1
    size = math.ceil(rows_per_rank / count)  # the least that is enough, which makes the least padding
    mine: list[int | None] = list(rows[rank::world_size])
    mine += [None] * (count * size - len(mine))
    return [mine[i * size : (i + 1) * size] for i in range(count)]


# Fine-tuning: examples.

MIN_LENGTH = 2  # of a row in a batch, since torch.compile would compile a length of 1 apart
NO_EXAMPLE = np.empty((2, 0))  # for a row of padding


def batch_of(examples: Sequence[np.ndarray]) -> Batch:
    """From each example's (2, length) ids and labels to inputs and targets, as long as the longest."""
    inputs = [ids[:-1] for ids, _ in examples]
    targets = [labels[1:] for _, labels in examples]
    return _padded(inputs, targets, MIN_LENGTH)


def counts_of(examples: Sequence[np.ndarray]) -> Counts:
    tokens = targets = 0
    for ids, labels in examples:
        tokens += len(ids[:-1])
        targets += int((labels[1:] != IGNORE).sum())
    return Counts(tokens, targets)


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
        start, end = self.spans[row]
        return self.tokens[start:end].reshape(2, -1)

    def batch(self, rows: Rows) -> Batch:
        return batch_of([NO_EXAMPLE if row is None else self[row] for row in rows])

    @cached_property
    def token_count(self) -> int:
        """The inputs, which are all ids but the last of each example."""
        ids_and_labels = int(np.diff(self.spans).sum())
        return ids_and_labels // 2 - len(self)

    def count(self, rows: Sequence[int]) -> Counts:
        return counts_of([self[row] for row in rows])


def pad_to_bucket(inputs: np.ndarray, targets: np.ndarray, max_length: int) -> Batch:
    """A GPU plans its attention anew for each new length, so pad to 64, 128, 192, 256, 384, 512 and so on."""
    length = inputs.shape[1]
    next_power_of_two = 2 ** length.bit_length()
    multiple = max(64, next_power_of_two // 4)
    bucket = math.ceil(length / multiple) * multiple
    return _padded(list(inputs), list(targets), min_length=min(bucket, max_length))


def unpadded(targets: np.ndarray) -> np.ndarray:
    """For packing, the indices into targets.flatten() of the tokens that matter: each row's, up to its last target."""
    is_target = targets != IGNORE
    matters = np.logical_or.accumulate(is_target[:, ::-1], axis=1)[:, ::-1]  # whether a target is here or later
    matters[:, :MIN_LENGTH] = True
    return np.flatnonzero(matters)


# Several sources, each with its share of the rows.


@dataclass(frozen=True, eq=False)
class Mixture:
    """The same calls as a Corpus. Its rows are those of the first source, then those of the second, and so on."""

    parts: dict[str, Corpus | Examples]  # the sources, by name
    weights: Sequence[float] = ()  # one for each source. A validation set of several sources has none

    def __len__(self) -> int:
        return sum(len(source) for source in self.parts.values())

    @cached_property
    def shares(self) -> list[Fraction]:
        weights = [Fraction(str(weight)) for weight in self.weights]  # as typed, so that 0.1 0.3 is exactly 1 3
        return [weight / sum(weights) for weight in weights]

    def rows_between(self, start: int, stop: int, seed: int, shuffle: bool) -> list[int]:
        """The rows at these positions of the order. Each source goes through epochs of its own.

        The shares are kept by counting, and not by sampling: of the first n positions, the first source has
        round(n · share). The other sources divide the positions that it leaves in the same way.
        """
        rows: list[int] = []
        first_row = 0  # of this source, in the mixture
        share_left = Fraction(1)
        for number, (source, share) in enumerate(zip(self.parts.values(), self.shares, strict=True)):
            if share > 0:
                source_start = _round_half_up(start * share / share_left)
                source_stop = _round_half_up(stop * share / share_left)
                source_rows = rows_between(source_start, source_stop, len(source), f"{seed} {number}", shuffle)
                rows += (first_row + source_rows).tolist()
                start -= source_start
                stop -= source_stop
                share_left -= share
            first_row += len(source)
        return rows

    def _locate(self, row: int) -> tuple[Corpus | Examples, int]:
        """A row's source, and its index in that source."""
        for source in self.parts.values():
            if row < len(source):
                return source, row
            row -= len(source)
        raise IndexError(f"the mixture has only {len(self)} rows")

    def batch(self, rows: Rows) -> Batch:
        inputs: list[np.ndarray] = []
        targets: list[np.ndarray] = []
        for row in rows:
            if row is None:
                single = parts_of(self)[0].batch([None])
            else:
                source, source_row = self._locate(row)
                single = source.batch([source_row])
            inputs.extend(single.inputs)
            targets.extend(single.targets)
        return _padded(inputs, targets, min_length=1)

    def count(self, rows: Sequence[int]) -> Counts:
        tokens = targets = 0
        for row in rows:
            source, source_row = self._locate(row)
            counts = source.count([source_row])
            tokens += counts.tokens
            targets += counts.targets
        return Counts(tokens, targets)

    @property
    def token_count(self) -> int:
        return sum(source.token_count for source in self.parts.values())

    @property
    def fingerprint(self) -> str:
        sources = [(source.fingerprint, len(source)) for source in self.parts.values()]
        shares = [str(share) for share in self.shares]
        return hashlib.sha256(f"{sources} {shares}".encode()).hexdigest()[:32]


def _round_half_up(x: Fraction) -> int:
    return math.floor(x + Fraction(1, 2))


Data = Corpus | Examples | Mixture


def parts_of(data: Data) -> list[Corpus | Examples]:
    """The sources of a mixture, or else the data itself."""
    if isinstance(data, Mixture):
        return list(data.parts.values())
    return [data]


def has_examples(data: Data) -> bool:
    return any(isinstance(source, Examples) for source in parts_of(data))
