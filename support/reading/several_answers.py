"""Rows with several answers to one prompt, such as a better and a worse one.

Each answer makes an example, as it would in a row of its own. A row's examples are stored end to end, so they are
shuffled, held out and batched together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from data import IGNORE, NO_EXAMPLE, Batch, Counts, Examples, Rows, batch_of, counts_of
from support.reading.fields import LeftOut, Row, filled, quoted
from support.reading.layouts import Layout
from support.reading.turns import holds_turns
from support.running.messages import UserError

START = -1  # the first label of each example but a row's first. A first label is never a target


class AnswerFields(NamedTuple):
    prompt: str
    answers: tuple[str, ...]


def one_row_for_each_answer(row: Row, fields: AnswerFields) -> list[tuple[Row, Layout]]:
    """Each with the fields to read. Answers that are whole conversations need no prompt."""
    row = filled(row)
    if not row:
        raise LeftOut("empty, or a repeated header")
    are_conversations = all(holds_turns(row.get(answer)) for answer in fields.answers)
    prompt = () if are_conversations and fields.prompt not in row else (fields.prompt,)
    missing = [name for name in (*prompt, *fields.answers) if not str(row.get(name, "")).strip()]
    if missing:
        raise UserError(f"this row lacks {quoted(missing)}; each needs {quoted((fields.prompt, *fields.answers))}")
    shared = {name: value for name, value in row.items() if name not in fields.answers}
    return [(shared | {answer: row[answer]}, (*prompt, answer)) for answer in fields.answers]


def join_examples(examples: list[np.ndarray]) -> np.ndarray:
    """From each (2, length) to (2, all their lengths)."""
    first, *others = examples
    prompt_length = min(np.argmax(labels != IGNORE) for _, labels in examples)
    if any((other[0, :prompt_length] != first[0, :prompt_length]).any() for other in others):
        raise UserError("the answers of this row follow different prompts")
    if all(np.array_equal(other, first) for other in others):
        raise LeftOut("with the same answer twice")
    for other in others:
        other[1, 0] = START
    return np.concatenate(examples, axis=1)


@dataclass(frozen=True, eq=False)
class MultiAnswerExamples(Examples):
    """A batch has `size` sequences for each row, one after another."""

    size: int = 2

    def examples_of(self, row: int | None) -> list[np.ndarray]:
        if row is None:
            return [NO_EXAMPLE] * self.size
        joined = self[row].copy()
        starts = np.flatnonzero(joined[1] == START)
        joined[1, starts] = IGNORE
        return np.split(joined, starts, axis=1)

    def batch(self, rows: Rows) -> Batch:
        return batch_of([example for row in rows for example in self.examples_of(row)])

    @cached_property
    def token_count(self) -> int:
        return int(np.diff(self.spans).sum()) // 2 - self.size * len(self)

    def count(self, rows: Sequence[int]) -> Counts:
        return counts_of([example for row in rows for example in self.examples_of(row)])
