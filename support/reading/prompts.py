"""The rows of `generate.py --prompts`, in and out."""

import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.reading.files import has_suffix, text_blocks
from support.reading.kinds import read_rows
from support.reading.layouts import quoted, text_of
from support.reading.rows import lines_of
from support.running.messages import Mistake

MAX_PROMPTS = 10**6  # all of them are held in memory
MAX_CHARS = 2**29
TOO_MANY = f"a file of prompts may have {MAX_PROMPTS:,} rows and {MAX_CHARS:,} characters; split this one"


@dataclass
class Row:
    where: str
    prompt: Any  # text, unless there is an error
    error: str = ""

    def as_json(self, completion: str | None) -> str:
        document = {"prompt": self.prompt, "completion": completion}
        if self.error:
            document["error"] = self.error
        # JSON escapes ESC, but not the other characters that command a terminal, or that some readers end a line at.
        line = json.dumps(document, ensure_ascii=False)
        return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", line)


def read_prompts(path: Path) -> list[Row]:
    """A row for each line of a text file, even a blank one, or for each row of JSONL, JSON, CSV or Parquet."""
    if path.exists() and not path.is_file():  # a pipe, which can be read only once
        with tempfile.TemporaryDirectory() as folder, path.open("rb") as pipe:
            copy = Path(folder, path.name)
            if copy.write_bytes(pipe.read(MAX_CHARS + 1)) > MAX_CHARS:
                raise Mistake(f"{path}: {TOO_MANY}")
            return read_prompts(copy)
    rows = []
    characters = 0
    for row in _rows(path):
        rows.append(row)
        characters += len(row.prompt or "")
        if len(rows) > MAX_PROMPTS or characters > MAX_CHARS:
            raise Mistake(f"{row.where}: {TOO_MANY}")
    if rows and all(row.error for row in rows):
        raise Mistake(f'{rows[0].where}: {rows[0].error}; give rows a "prompt", or use a .txt file with one a line')
    if not any(row.prompt and row.prompt.strip() for row in rows):
        raise Mistake(f"{path}: there are no prompts in this file")
    return rows


def _rows(path: Path) -> Iterator[Row]:
    table = read_rows(path, [("prompt",)])
    if table is None:
        for number, line in enumerate(lines_of(text_blocks(path), path), 1):
            yield Row(f"{path}:{number}", line.removesuffix("\n"))
    for where, fields in table or ():
        try:
            if "prompt" in fields:
                yield Row(where, text_of(fields, "prompt"))
            elif fields or has_suffix(path, "json|jsonl|ndjson"):  # in a table, {} is an empty row or the header again
                yield Row(where, None, f'no "prompt" field (found {quoted(fields)})')
        except Mistake as error:
            yield Row(where, None, str(error))
