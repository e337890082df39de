"""Several sources as one data set, each with its share of the sequences and its own epochs.

No random draw picks the source. Of the first n sequences of a run, the first source has round(n · share), and the
other sources divide the rest in the same way. So the shares hold over any stretch of steps, and any step can be
found without counting through the steps before it.
"""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate

import numpy as np

from data import IGNORE, Corpus, permute
from examples import Examples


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
