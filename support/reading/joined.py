"""Pieces end to end, which index and slice as one array would. Nothing is read until numpy asks for the values."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Read = Callable[[int, int, int], np.ndarray]  # (a piece's number, start, stop) -> those items of that piece


@dataclass(frozen=True, eq=False)
class Joined:
    read: Read
    bounds: list[int]  # where each piece starts, and the last one ends
    span: range  # what is left after slicing

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return replace(self, span=self.span[index])
        number = bisect_right(self.bounds, self.span[index]) - 1
        place = self.span[index] - self.bounds[number]
        return self.read(number, place, place + 1)[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        start, stop, bounds = self.span.start, self.span.stop, self.bounds
        first = min(bisect_right(bounds, start), len(bounds) - 1) - 1
        numbers = range(first, max(first + 1, bisect_left(bounds, stop)))
        pieces = [self.read(n, max(start - bounds[n], 0), min(stop, bounds[n + 1]) - bounds[n]) for n in numbers]
        return np.concatenate(pieces, dtype=dtype, casting="unsafe")


def join(read: Read, lengths: Any) -> Any:
    bounds = np.cumsum(np.append(0, lengths)).tolist()
    return Joined(read, bounds, range(bounds[-1]))


def select(array: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """array[start:end] for each (start, end) of `spans`, end to end."""
    if len(spans) == 0:
        return array[:0]
    return join(lambda n, start, stop: np.asarray(array[spans[n, 0] + start : spans[n, 0] + stop]), np.diff(spans))
