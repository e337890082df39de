"""From a file to its documents: texts, or ids that came ready-made."""

import importlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from support.reading.files import BLOCK, HELP_TOPICS, Progress, text_blocks
from support.reading.kinds import Reading, read_rows, survey
from support.reading.layouts import MASKS, WEIGHTS, LeftOut, Row, filled, interpret, list_of, quoted, text_of
from support.reading.rows import Rows
from support.reading.tally import Report
from support.running.messages import Mistake, as_mistake

PER_TOKEN = ("labels", "attention_mask", "position_ids", *MASKS)
NO_TEXT = "these are token ids, and a vocabulary is learnt from text"

Content = str | bytes | np.ndarray
Parts = Iterator[tuple[str, Content, bool]]  # (where, a document or a part of one, whether it ends the document)


def read_documents(
    path: Path,
    text_field: str | None = "text",
    progress: Progress = int,
    encoding: str = "",
    report: Report | None = None,
) -> Parts:
    """A text file is one document, and comes in parts. If `text_field` is None, they are its bytes, unchanged."""
    if text_field is None:
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                progress(file.tell())
                yield str(path), block, False
        yield str(path), b"", True
    elif path == HELP_TOPICS:
        yield from ((str(path), text, True) for text in importlib.import_module("pydoc_data.topics").topics.values())
    elif rows := read_rows(path, [(text_field,), ("token_ids",)], WEIGHTS + PER_TOKEN, progress, encoding):
        yield from _row_documents(rows, text_field, report or Report())
    else:
        yield from ((str(path), text, False) for text in _whole_words(text_blocks(path, progress, encoding)))
        yield str(path), "", True


def _row_documents(rows: Rows, text_field: str, report: Report) -> Parts:
    problem: str | None = ""  # until some row has the field
    for where, row in rows:
        if text_field in row or "token_ids" in row:
            problem = None
        elif problem == "" and row:
            problem = f'{where}: no "{text_field}" field (found {quoted(row)}); set data.text_field'
        try:
            content = _document(filled(row), text_field, report)
        except Mistake as error:
            raise Mistake(f"{where}: {error}") from None
        if len(content):
            yield where, content, True
        else:
            report.left_out[f'without "{text_field}"' if row else "empty, or a repeated header"] += 1
    if problem:
        raise Mistake(problem)


def _document(row: Row, text_field: str, report: Report) -> str | np.ndarray:
    ids = list_of(row, "token_ids")
    used = "token_ids" if ids else text_field
    others = {key: value for key, value in row.items() if key != used}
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


def texts_of(sources: Sequence[str], reading: Reading) -> Iterator[str]:
    """The texts that training would read, to learn a vocabulary from. A long one is cut at the ends of lines."""
    found = survey(sources, reading)
    for path in found.files:
        if found.kind == "tokens":
            raise Mistake(f"{path}: {NO_TEXT}")
        documents = read_documents(path, reading.text_field, encoding=reading.encoding)
        rest = ""
        for where, text, is_last in _turns(path, reading) if found.kind == "examples" else documents:
            if not isinstance(text, str):
                raise Mistake(f"{where}: {NO_TEXT}")
            cut = len(text) if is_last else text.rfind("\n") + 1 or len(text)
            yield rest + text[:cut]
            rest = text[cut:]


def _turns(path: Path, reading: Reading) -> Iterator[tuple[str, object, bool]]:
    for where, row in reading.rows(path) or ():
        with as_mistake(where), suppress(LeftOut):
            meaning = interpret(row, reading.fields, "text", [])
            texts = [turn["content"] for turn in meaning] if isinstance(meaning, list) else [meaning]
            yield from ((where, text, True) for text in texts)
