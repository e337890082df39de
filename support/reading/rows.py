"""The rows of JSON, CSV and Parquet, each with its place. Memory holds about one row, whatever the size of the file."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from support.running.messages import Mistake, require

MAX_ROW_CHARS = 64 * 2**20
MAX_NESTING = 100
TOO_DEEP = f"nests more than {MAX_NESTING} levels deep"
TITLE_LINES = 100  # above a table's header, at the most
BETWEEN_ROWS = re.compile(r"[\s\ufeff,\[\]]*")

Rows = Iterator[tuple[str, dict[str, Any]]]  # ("file:line", the row there)


def speller(known: list[str]) -> Callable[[str], Any]:
    """A known column is known in any case, and with spaces around it."""
    spellings = {name.strip().lower(): name for name in reversed(known)}
    return lru_cache(1024)(lambda name: name if name in known else spellings.get(name.strip().lower(), name))


def _header(names: list[str], known: list[str], path: Path) -> list[str]:
    names = list(map(speller(known), names))
    if twins := [name for name in known if names.count(name) > 1]:
        raise Mistake(f'{path}: two columns are named "{twins[0]}"; rename or remove one')
    return names


def _check_length(characters: int, where: str) -> None:
    if characters > MAX_ROW_CHARS:
        raise Mistake(f"{where}: this row is over {MAX_ROW_CHARS:,} characters; split it, or close its open quote")


def lines_of(blocks: Iterator[str], path: Path) -> Iterator[str]:
    rest = ""
    number = 1
    for block in blocks:
        rest += block
        if "\n" in block:
            *lines, rest = rest.split("\n")
            yield from (line + "\n" for line in lines)
            number += len(lines)
        _check_length(len(rest), f"{path}:{number}")
    if rest:
        yield rest


def json_rows(blocks: Iterator[str], path: Path, known: list[str]) -> Rows:
    """Objects, one after another or in an array, on one line each or on several."""
    decode = json.JSONDecoder().raw_decode
    spelt = speller(known)
    text, start, line, open_arrays = "", 0, 1, 0
    while True:
        gap = BETWEEN_ROWS.match(text, start)[0]  # type: ignore[index]
        start += len(gap)
        line += gap.count("\n")
        open_arrays += gap.count("[") - gap.count("]")
        where = f"{path}:{line}"
        if start < len(text) and text[start] != "{":
            raise Mistake(f"{where}: expected a JSON object, found {text[start]!r}")
        try:
            row, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            # An error in the last line that has been read may only mean that the rest of the row is still to come.
            may_go_on = isinstance(error, json.JSONDecodeError) and "\n" not in text[error.pos :].rstrip()
            if may_go_on and (more := _read_on(blocks, len(text) - start, where)):
                text, start = text[start:] + more, 0
                continue
            if start == len(text):
                break
            reason = (
                TOO_DEEP if isinstance(error, RecursionError) else f"is not valid JSON: {getattr(error, 'msg', error)}"
            )
            raise Mistake(f"{where}: this row {reason}") from None
        _check_length(end - start, where)
        if _is_deeper(row, MAX_NESTING):
            raise Mistake(f"{where}: this row {TOO_DEEP}")
        yield where, {key if spelt(key) in row else spelt(key): value for key, value in row.items()}
        line += text.count("\n", start, end)
        start = end
    if open_arrays:
        raise Mistake(f"{where}: the brackets around the rows do not match; is this file cut short?")


def _read_on(blocks: Iterator[str], length: int, where: str) -> str:
    """As much text again as a row has so far, which keeps the retries of a long row linear."""
    _check_length(length, where)
    more = ""
    for block in blocks:
        more += block
        if len(more) > min(length, MAX_ROW_CHARS - length):
            break
    return more


def _is_deeper(value: Any, levels: int) -> bool:
    inside = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in inside if type(item) in (dict, list))


def find_header(head: str, is_known: Callable[[list[str]], bool]) -> tuple[int, str, list[str]]:
    """The number of lines above a table's header, the delimiter, and the header's cells.

    The header is the first line that names known columns. A title may do so too, but it fills only its first cell,
    or has an empty line below it.
    """
    csv.field_size_limit(2**31 - 1)  # ours is on the row
    candidates = []
    for number, pair in enumerate(pairwise([*head.split("\n", TITLE_LINES + 1)[: TITLE_LINES + 1], ""])):
        for delimiter in ",;\t|":
            names, below = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in pair)
            rank = (is_known(names), any(names[1:]) and len(below) > 1, -number, len(names))
            candidates.append((rank, (number, delimiter, names)))
        if pair[0].count('"') % 2 and max(candidates)[0][0]:
            break  # the next line is inside a cell, which may quote a table of its own
    return max(candidates, key=lambda candidate: candidate[0])[1]


def csv_rows(blocks: Iterator[str], path: Path, known: list[str], above: int, delimiter: str) -> Rows:
    """A row without any text, a header that comes again and the end of a Markdown fence are the row {}."""
    lines = islice(lines_of(blocks, path), above, None)
    header = next(lines, "")
    where, length = f"{path}:{above + 1}", 0
    record: list[str] = []  # of the row that is being read: its first two lines, and its last

    def watched() -> Iterator[str]:
        nonlocal length
        for line in chain([header], lines):
            length += len(line)
            _check_length(length, where)
            record[2:] = [line]
            yield line

    is_spaced = f"{delimiter} " in header  # only then is a space after a delimiter layout, and not text
    reader = csv.reader(watched(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    names: list[str] = []
    try:
        for cells in reader:
            bare = [cell.strip('\ufeff" ').lower() for cell in cells]
            if not names:
                names, bare_names = _header([cell.strip() for cell in cells], known, path), bare
            elif any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"it has more cells than the header; put quotes around a text that holds {delimiter!r}")
            elif delimiter == "\t" and '"' not in header and _quotes_may_be_text(record, len(names)):
                raise csv.Error("a quote opens a cell, and may be markup or text; save it as JSONL or with commas")
            elif bare not in (bare_names, ["```"]) and any(cell.strip() for cell in cells):
                yield where, dict(zip(names, cells + [""] * len(names), strict=False))
            elif cells:
                yield where, {}
            where, length = f"{path}:{above + reader.line_num + 1}", 0
            record.clear()
    except csv.Error as error:
        reason = str(error).replace("unexpected end of data", "a quote in it is never closed")
        raise Mistake(f"{where}: this row is not valid CSV: {reason}") from None


def _quotes_may_be_text(record: list[str], columns: int) -> bool:
    """Some programs quote the cells of a TSV file, and others never do. The first kind would not have written this."""
    if len(record) > 1:
        return columns > 1 and all(line.count("\t") == columns - 1 for line in record)
    return bool(re.search(r'(^|\t)"[^"\t,;]+"(\t|$)', record[0]))


def parquet_rows(path: Path, known: list[str], progress: Callable[[int], object]) -> Rows:
    """Only the known columns are read. The others may be images, so their value is `...`."""
    arrow = require("pyarrow")
    number = 0
    try:
        file = require("pyarrow.parquet").ParquetFile(path, buffer_size=2**18, pre_buffer=False)
        names = dict(zip(file.schema_arrow.names, _header(file.schema_arrow.names, known, path), strict=True))
        columns = [name for name in names if names[name] in known]
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            chunks = map(group.column, range(group.num_columns))
            size = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema.split(".")[0] in columns)
            row_size = 1 + size // max(1, group.num_rows)
            _check_length(row_size // 4, f"{path}: row {number + 1}")  # a character has four bytes at the most
            for batch in file.iter_batches(min(256, 1 + 2**22 // row_size), [index], columns):
                for row in batch.to_pylist():
                    number += 1
                    where = f"{path}: row {number}"
                    _check_length(sum(len(value) for value in row.values() if isinstance(value, str)), where)
                    yield where, {new: row.get(name, ...) for name, new in names.items()}
                progress(path.stat().st_size * number // max(1, file.metadata.num_rows))
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Mistake(f"{path}: this Parquet file is damaged ({error})") from None
