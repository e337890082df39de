"""The rows of `generate.py --prompts`, in and out."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.reading.files import has_suffix, read_rows, read_text, text_of
from support.running.messages import Mistake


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


def _row(where: str, fields: dict[str, Any]) -> Row:
    if "prompt" not in fields:
        found = ", ".join(json.dumps(key[:30]) for key in list(fields)[:10]) or "none"
        return Row(where, None, f'no "prompt" field (found {found})')
    try:
        return Row(where, text_of(fields, "prompt"))
    except ValueError as error:
        return Row(where, None, str(error))


def read_prompts(path: Path) -> list[Row]:
    """A row for each line of a text file, or for each row of JSONL, JSON, CSV or Parquet. A blank one counts too."""
    if path.exists() and not path.is_file():  # a pipe, which can be read only once
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, path.name)
            copy.write_bytes(path.read_bytes())
            return read_prompts(copy)
    table = read_rows(path, ["prompt"])
    if table is None:
        lines = read_text(path).removesuffix("\n").split("\n")
        rows = [Row(f"{path}:{number}", line) for number, line in enumerate(lines, 1)]
    else:
        is_csv = has_suffix(path, "csv|tsv")  # where an empty row is the header again
        rows = [_row(where, fields) for where, fields in table if fields or not is_csv]
    if rows and all(row.error for row in rows):
        raise Mistake(f'{rows[0].where}: {rows[0].error}; give rows a "prompt", or use a .txt file with one a line')
    if not any(row.prompt and row.prompt.strip() for row in rows):
        raise Mistake(f"{path}: there are no prompts in this file")
    return rows
