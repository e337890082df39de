"""Fine-tuning examples: rows in any of the usual layouts, to conversations, to tokens with a loss on the answers."""

import csv
import hashlib
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from data import IGNORE, MAX_ROW_CHARS, Rows, find_files, read_rows, text_blocks
from tokenizer import Message, Tokenizer

ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
LAYOUTS = [("input_ids", "labels"), ("messages",), ("conversations",), ("instruction", "output"),
           ("prompt", "completion")]  # fmt: skip
HINT = "data.prompt_field and data.response_field name any two columns"
KNOWN = "messages, conversations, instruction and output, prompt and completion, or input_ids and labels"


@dataclass(eq=False)
class Examples:
    """The same calls as a Corpus, for rows of unequal length. They stay in memory, and are never cached on disk."""

    ids: list[np.ndarray] = field(default_factory=list)
    labels: list[np.ndarray] = field(default_factory=list)  # the same ids, or IGNORE where there is no loss
    truncated: int = 0
    dropped: int = 0

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def token_count(self) -> int:
        return sum(len(ids) - 1 for ids in self.ids)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for ids, labels in zip(self.ids, self.labels, strict=True):
            digest.update(ids.tobytes() + labels.tobytes())
        return digest.hexdigest()[:32]

    def split(self, fraction: float) -> tuple["Examples", "Examples"]:
        cut = len(self) - math.ceil(len(self) * fraction)
        first = Examples(self.ids[:cut], self.labels[:cut], self.truncated, self.dropped)
        return first, Examples(self.ids[cut:], self.labels[cut:])

    def count(self, indices: Sequence[int]) -> tuple[int, int]:
        tokens = sum(len(self.ids[i]) - 1 for i in indices)
        return tokens, sum(int((self.labels[i][1:] != IGNORE).sum()) for i in indices)

    def batch(self, indices: Sequence[int | None]) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, padded on the right to the longest. None stands for a row without targets."""
        rows = {row: index for row, index in enumerate(indices) if index is not None}
        inputs = np.zeros((len(indices), max((len(self.ids[i]) - 1 for i in rows.values()), default=2)), np.int64)
        targets = np.full_like(inputs, IGNORE)
        for row, i in rows.items():
            length = len(self.ids[i]) - 1
            inputs[row, :length], targets[row, :length] = self.ids[i][:-1], self.labels[i][1:]
        return inputs, targets

    def describe(self, tokenizer: Tokenizer) -> str:
        """The first example as the model sees it, and what did not fit."""
        names, shown, was_trained = {i: name.encode() for name, i in tokenizer.special.items()}, b"", False
        for token, is_trained in zip(self.ids[0], self.labels[0] != IGNORE, strict=True):
            shown += ("" if is_trained == was_trained else "⟦" if is_trained else "⟧").encode()
            shown, was_trained = shown + names.get(token, tokenizer.pieces[token]), is_trained
        counts = f"{len(self):,} examples; {self.truncated:,} were truncated, {self.dropped:,} had no targets"
        return f"{counts}. The first, with its ⟦trained part⟧:\n{shown.decode(errors='replace')}⟧"


def unpadded(targets: np.ndarray) -> np.ndarray:
    """The flat indices of the tokens that matter: in each row, those up to its last target, and at least two."""
    matters = np.logical_or.accumulate(targets[:, ::-1] != IGNORE, axis=1)[:, ::-1]
    return np.flatnonzero(matters | (np.arange(targets.shape[1]) < 2))


def _layout(row: dict[str, Any], fields: tuple[str, ...]) -> tuple[str, ...] | None:
    return next((keys for keys in ([fields] if fields else LAYOUTS) if all(key in row for key in keys)), None)


def _text(row: dict[str, Any], key: str) -> str:
    value = row.get(key)
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        value = "".join(_text(part, "text") for part in value)
    if value is not None and type(value) not in (str, int, float):
        raise ValueError(f'"{key}" must be text')
    return "" if value is None else str(value)


def _turns(value: Any, key: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise ValueError(f'"{key}" must be a list of turns')
    turns = []
    for number, turn in enumerate(value, 1):
        role, content = str(turn.get("role", turn.get("from"))).lower(), "content" if "content" in turn else "value"
        if role not in ROLES or content not in turn or turn.get("tool_calls"):
            raise ValueError(f"turn {number} needs a role among {', '.join(ROLES)}, and text as its only content")
        turns.append({"role": ROLES[role], "content": _text(turn, content)})
    return turns


def _conversation(row: dict[str, Any], keys: tuple[str, ...]) -> list[Message]:
    system = [{"role": "system", "content": _text(row, "system")}] if row.get("system") else []
    if len(keys) == 1 or all(isinstance(row[key], list) for key in keys):
        return system + [turn for key in keys for turn in _turns(row[key], key)]
    question = "\n\n".join(filter(None, [_text(row, keys[0]), _text(row, "input") if keys[0] == "instruction" else ""]))
    return [*system, {"role": "user", "content": question}, {"role": "assistant", "content": _text(row, keys[1])}]


def _tokens(row: dict[str, Any], tokenizer: Tokenizer, fields: tuple[str, ...]) -> tuple[list[int], list[int]]:
    if (keys := _layout(row, fields)) is None:
        found = ", ".join(f'"{key:.30}"' for key in list(row)[:10])
        raise ValueError(f"expected {' and '.join(fields) or KNOWN} (found {found}); {HINT}")
    if keys == LAYOUTS[0]:
        ids, labels, valid = row["input_ids"], row["labels"], range(tokenizer.vocab_size)
        if not (isinstance(ids, list) and isinstance(labels, list) and len(ids) == len(labels)):
            raise ValueError('"input_ids" and "labels" must be lists of one length')
        if not all(type(i) is int and i in valid for i in [*ids, *(label for label in labels if label != IGNORE)]):
            raise ValueError(f"ids must be whole numbers from 0 to {valid[-1]}, or {IGNORE} for a label without loss")
        return ids, labels
    messages = _conversation(row, keys)
    if not any(message["role"] == "assistant" and message["content"].strip() for message in messages):
        return [], []
    ids, spoken = tokenizer.encode_chat(messages)
    return ids, [token if is_spoken else IGNORE for token, is_spoken in zip(ids, spoken, strict=True)]


def _csv_header(head: str, fields: tuple[str, ...]) -> tuple[int, str, list[str]] | None:
    """The header's line, the delimiter and the column names. A spreadsheet may have a title above the header."""
    wanted = {key.strip().lower(): key for key in fields}
    for number, line in enumerate(head.split("\n", 20)[:20]):
        for delimiter in ",;\t|":
            names = [name.strip().lower() for name in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
            names = [wanted.get(name, name) for name in names]
            if len(_layout(dict.fromkeys(names), fields) or ()) == 2:
                return number, delimiter, names
    return None


def _csv_rows(path: Path, header_line: int, delimiter: str, names: list[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARS)
    lines, line = list(io.StringIO("".join(text_blocks(path))))[header_line + 1 :], header_line + 2
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells[len(names) :]):
                raise csv.Error(f"it has more cells than the header; put quotes around a text that holds {delimiter!r}")
            if any(cell.strip() for cell in cells):
                yield f"{path}:{line}", dict(zip(names, cells + [""] * len(names), strict=False))
            line = header_line + 2 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}:{line}: this row is not valid CSV: {error}") from None


def _rows(path: Path, fields: tuple[str, ...], other_field: str = "text") -> Rows | None:
    keys = [*(fields or (key for layout in LAYOUTS for key in layout)), "system", "input", "token_ids", other_field]
    if rows := read_rows(path, keys):
        return rows
    header = _csv_header(next(text_blocks(path)), fields)
    return _csv_rows(path, *header) if header else None


def holds_examples(sources: Sequence[str], fields: tuple[str, ...], text_field: str) -> bool:
    """Whether these files are examples to fine-tune on, and not text, going by the first row of the first."""
    path = find_files(sources)[0]
    if fields or re.search(r"\.[ct]sv(\.gz|\.zstd?)?$", path.name.lower()):
        return True
    _, first = next(_rows(path, (), text_field) or iter(()), ("", {}))
    return text_field == "text" and _layout(first, ()) is not None


def load_examples(sources: Sequence[str], tokenizer: Tokenizer, seq_len: int, fields: tuple[str, ...] = ()) -> Examples:
    """`fields` names a prompt column and a response column; without it, each row's layout is recognised."""
    examples = Examples()
    for path in find_files(sources):
        if (rows := _rows(path, fields)) is None:
            raise ValueError(f"{path}: expected JSON, CSV or Parquet rows with {' and '.join(fields) or KNOWN}; {HINT}")
        for where, row in rows:
            try:
                ids, labels = (np.array(values, np.int32) for values in _tokens(row, tokenizer, fields))
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            targets = np.flatnonzero(labels[1 : seq_len + 1] != IGNORE)
            if len(targets) == 0:
                examples.dropped += 1
                continue
            examples.truncated += int((labels[seq_len + 1 :] != IGNORE).any())
            examples.ids.append(ids[: targets[-1] + 2])  # what follows the last target teaches nothing
            examples.labels.append(labels[: targets[-1] + 2])
    if not examples.ids:
        raise ValueError(f"{', '.join(sources)}: no example has an answer within data.seq_len = {seq_len} tokens")
    return examples
