"""From a file to its documents: texts, or ids that came ready-made."""

import importlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from support.reading.files import (
    BLOCK,
    PER_TOKEN,
    WEIGHTS,
    Content,
    Progress,
    Rows,
    is_empty,
    list_of,
    read_rows,
    text_blocks,
    text_of,
)
from support.reading.tally import Report
from support.running.messages import Mistake


def _document(row: dict[str, Any], text_field: str, report: Report) -> str | np.ndarray:
    ids = list_of(row, "token_ids")
    used = "token_ids" if ids else text_field
    others = {key: value for key, value in row.items() if key != used and not is_empty(value)}
    for key in others.keys() & WEIGHTS:
        if str(others[key]) not in ("1", "1.0"):
            raise Mistake(f'"{key}" cannot weigh a document; remove that field, and see data.weights')
    for key in others.keys() & (PER_TOKEN if ids else ["loss_mask"]):
        plain = {"labels": ids, "position_ids": list(range(len(ids)))}.get(key, [1] * len(ids))
        if list_of(row, key) != plain:
            raise Mistake(f'"{key}" is honoured only in examples; give the ids as "input_ids"')
    report.unused.update(others.keys())
    if set(map(type, ids)) - {int}:
        raise Mistake('"token_ids" must be a list of whole numbers')
    return np.array(ids) if ids else text_of(row, text_field)


def _row_documents(rows: Rows, text_field: str, report: Report) -> Iterator[tuple[str, Content, bool]]:
    has_field = False
    first = None
    for where, row in rows:
        first = first or (where, row)
        has_field = has_field or text_field in row or "token_ids" in row
        try:
            content = _document(row, text_field, report)
        except ValueError as error:
            raise Mistake(f"{where}: {error}") from None
        if len(content):
            yield where, content, True
        else:
            report.left_out[f'without "{text_field}"' if row else "empty, or a repeated header"] += 1
    if first and not has_field:
        found = ", ".join(json.dumps(key[:30]) for key in list(first[1])[:10]) or "none"
        raise Mistake(
            f'{first[0]}: no "{text_field}" field (found {found}); set data.text_field, '
            "or data.prompt_field and data.response_field"
        )


def _whole_words(blocks: Iterable[str]) -> Iterator[str]:
    """The same text, cut only before a space that follows a word, where no token can straddle the cut."""
    rest = ""
    for block in blocks:
        rest += block
        if len(rest) > BLOCK and (word_end := re.search(r" \S", rest[::-1])):
            cut = len(rest) - word_end.start() - 1
            yield rest[:cut]
            rest = rest[cut:]
        if len(rest) > 16 * BLOCK:  # text without spaces: the end of a line is the next best place
            cut = rest.rfind("\n") + 1 or len(rest)
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def read_documents(
    path: Path,
    text_field: str | None = "text",
    progress: Progress = int,
    encoding: str = "",
    report: Report | None = None,
) -> Iterator[tuple[str, Content, bool]]:
    """(where, content, whether it ends a document). A text file is one document, and comes in several parts.

    The content is text, or ids that came ready-made. If `text_field` is None, it is the file's bytes, unchanged.
    """
    if text_field is None:
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                progress(file.tell())
                yield str(path), block, False
        yield str(path), b"", True
        return
    if path.parts[-2:] == ("pydoc_data", "topics.py"):
        yield from ((str(path), text, True) for text in importlib.import_module("pydoc_data.topics").topics.values())
        return
    rows = read_rows(path, [text_field, "token_ids"], progress, encoding, also=[*WEIGHTS, *PER_TOKEN])
    if rows:
        yield from _row_documents(rows, text_field, report or Report())
    else:
        yield from ((str(path), text, False) for text in _whole_words(text_blocks(path, progress, encoding)))
        yield str(path), "", True
