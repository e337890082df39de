"""The one reader of users' files: it finds, decompresses, decodes and parses them. It works when copied alone.

    Path("rows.csv").write_bytes("Title;Text\\r\\nOne;Déjà vu\\r\\n".encode("utf-16"))
    for path in find_files(["*.csv"]):
        for where, row in read_rows(path, ["text"]):
            assert row["text"] == "Déjà vu"

Content says what a file is, and a name only where content cannot. Each stage is a generator over the one before it
(bytes, text, rows, documents), so memory holds about one row, whatever the size of the file.
"""

import bz2
import codecs
import csv
import glob
import gzip
import importlib
import io
import json
import lzma
import math
import os
import re
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import chardet
import numpy as np
from tqdm import tqdm

from support.running.messages import Mistake

STDLIB = "@stdlib"  # a corpus that every Python has: its help topics and its own sources
BLOCK = 2**18  # text is read, and handed to the tokenizer, about this many bytes at a time
MAX_ROW_CHARS = 64 * 2**20
MAX_NESTING = 100
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
WEIGHTS = ("weight", "sample_weight", "loss_weight")  # fields that say how much a row counts
PER_TOKEN = ("labels", "attention_mask", "position_ids", "completion_mask", "assistant_masks", "loss_mask")

Content = str | bytes | np.ndarray
Rows = Iterator[tuple[str, Any]]  # ("file:line", the row there)
Progress = Callable[[int], object]  # is told how many bytes of a file have been read so far


class NotText(Mistake):
    """A binary file, such as an image."""


# Finding files.


def as_list(sources: Sequence[str] | str | Path) -> list[str]:
    """A lone path is one source, and not a sequence of letters."""
    return [str(sources)] if isinstance(sources, str | Path) else [str(source) for source in sources]


def absolute(source: str | Path) -> Path:
    return Path(source if source == STDLIB else os.path.abspath(os.path.expanduser(source)))


def find_files(
    sources: Sequence[str], exclude: Sequence[str] = (), skipped: dict[str, str] | None = None
) -> list[Path]:
    """Expand files, folders and globs, in natural order (2 before 10). `skipped` is told what is left out, and why."""
    skipped = {} if skipped is None else skipped
    files: dict[tuple[int, int], Path] = {}  # by device and inode, so that a file with two paths is read once
    for source in as_list(sources):
        top = absolute(source)
        if len(as_list(sources)) > 1:  # as after the shell has expanded data/*, so a source may be excluded whole
            top = top.parent
        for name in _expand(os.path.expanduser(source), skipped):
            path = Path(os.path.abspath(name))
            status = path.stat()
            if is_excluded(path, exclude, top):
                skipped[str(path)] = "in data.exclude"
            elif (status.st_dev, status.st_ino) in files:
                skipped[str(path)] = "given twice, and read once"
            else:
                files[status.st_dev, status.st_ino] = path
    return list(files.values())


def is_excluded(path: Path, patterns: Sequence[str], source: Path | None = None) -> bool:
    """A glob matches the end of a file's path, or of the path of a folder that the file lies in below `source`."""
    folders = [folder for folder in path.parents if source and not source.is_relative_to(folder)]
    for pattern in as_list(patterns):
        pattern = str(absolute(pattern)) if pattern.startswith(("/", "~", "../")) else os.path.normpath(pattern)
        spellings = {pattern.replace("**/", "*/" * depth) for depth in range(len(path.parts))} - {"", "."}
        if any(place.match(spelling) for place in [path, *folders] for spelling in spellings):
            return True
    return False


def _expand(source: str, skipped: dict[str, str]) -> list[str]:
    if source == STDLIB:
        library = Path(sysconfig.get_path("stdlib"))
        return [str(path) for path in (library / "pydoc_data" / "topics.py", *sorted(library.glob("[a-z]*.py")))]
    if os.path.exists(source) and not os.path.isfile(source) and not os.path.isdir(source):
        raise Mistake(f"{source} is a pipe or a device, and data is read more than once; save it to a file first")
    names = []
    for match in [source] if os.path.lexists(source) else _glob(source, skipped):
        if not os.path.isdir(match):
            names.append(match)
            continue
        for folder in _folders(match, set(), skipped):
            for name in os.listdir(folder):
                if name.startswith("."):
                    skipped[os.path.abspath(os.path.join(folder, name))] = "hidden"
                else:
                    names.append(os.path.join(folder, name))
    found = set()
    for name in names:
        if os.path.isfile(name):
            found.add(name)
        elif not os.path.isdir(name):
            skipped[os.path.abspath(name)] = "a link that leads nowhere, or a pipe"
    if not found:
        raise FileNotFoundError(f"{source}: no files there; give a file, a folder with files in it, or a glob")
    return sorted(found, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def _glob(pattern: str, skipped: dict[str, str]) -> list[str]:
    """As glob.glob, whose own `**` would follow a loop of links without end."""
    parts = re.fullmatch(r"(|.*?/)\*\*(?:/(.*))?", pattern)
    if not parts:
        return glob.glob(pattern)
    tops = glob.glob(parts[1] or "./")
    if not parts[2]:
        return tops
    folders = [folder for top in tops for folder in _folders(top, set(), skipped)]
    return [name for folder in folders for name in _glob(os.path.join(glob.escape(folder), parts[2]), skipped)]


def _folders(folder: str, seen: set[Path], skipped: dict[str, str]) -> Iterator[str]:
    """This folder and those below it, each once, and no hidden ones."""
    here = Path(folder).resolve()
    seen.add(here)
    yield folder
    for child in sorted(glob.glob(os.path.join(glob.escape(folder), "*", ""))):
        target = Path(child).resolve()
        if target in seen or target in here.parents:
            skipped[os.path.abspath(child)] = "given twice, and read once"
        else:
            yield from _folders(child, seen, skipped)


# Files to bytes.


def with_progress(files: list[Path]) -> Iterator[tuple[Path, Progress]]:
    """Each file, with the function that moves one progress bar over them all."""
    total = sum(file.stat().st_size for file in files)
    interval = 0.1 if sys.stderr.isatty() else 10  # spare a log file
    done = 0
    with tqdm(total=total, desc="tokenizing", unit="B", unit_scale=True, delay=1, mininterval=interval) as bar:
        for file in files:
            yield file, lambda read: bar.update(done + read - bar.n)  # noqa: B023
            done += file.stat().st_size


def map_array(path: Path, dtype: str) -> np.ndarray:
    """A file of numbers as an array, of which the system reads only the parts that are used."""
    try:
        return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)
    except OSError as error:
        raise OSError(f"{path} cannot be mapped into memory ({error}); set data.cache_dir to another disk") from None


def _require(package: str, path: Path) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise Mistake(f"{path}: to read this file, run `pip install {package.split('.')[0]}`") from None


def byte_blocks(path: Path, progress: Progress = int) -> Iterator[bytes]:
    """A file's bytes, or what is inside it if it is gzip, xz, bzip2 or zstd."""
    with path.open("rb") as file:
        magic = file.peek(10)
        stream: Any = file
        if magic.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=file)
        elif magic.startswith(b"\xfd7zXZ\0"):
            stream = lzma.LZMAFile(file)  # noqa: SIM115
        elif re.match(rb"BZh\d(1AY&SY|\x17rE8P)", magic):
            stream = bz2.BZ2File(file)
        is_zstd = magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"))
        try:
            for block in _zstd_blocks(file, path) if is_zstd else iter(lambda: stream.read(BLOCK), b""):
                if file.seekable():
                    progress(file.tell())
                yield block
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise Mistake(f"{path}: this file is damaged or cut short ({error})") from None


def _zstd_blocks(file: io.BufferedReader, path: Path) -> Iterator[bytes]:
    """Frame by frame, because zstandard's own reader takes a file that was cut short for a whole one."""
    zstandard = _require("zstandard", path)
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
    frame = decompressor.decompressobj()
    output = bytearray()
    while compressed := frame.unused_data or file.read(1024):  # which grows to 32 MB at the most
        if frame.eof:
            frame = decompressor.decompressobj()
        try:
            output += frame.decompress(compressed)
        except zstandard.ZstdError as error:
            raise EOFError(error) from None
        while len(output) >= BLOCK:
            yield bytes(output[:BLOCK])
            del output[:BLOCK]
    if not frame.eof:
        raise EOFError("the last frame is not whole")
    if output:
        yield bytes(output)


# Bytes to text.


@cache
def _note_once(text: str) -> None:
    print("note: " + re.sub(r"[\x00-\x1f\x7f-\x9f]", "\ufffd", text), file=sys.stderr)


def _choose_encoding(content: bytes, name: object, encoding: str) -> str:
    """Unicode can be told by its form. Code pages cannot be told apart, so there `encoding` decides."""
    found = chardet.detect(content, include_encodings=ENCODINGS, max_bytes=len(content), compat_names=False)["encoding"]
    if found == "cp1252" and not encoding:
        if not content.decode(errors="ignore").isascii():
            return "utf-8"  # with a stray byte, which must be an error, and not garble the characters around it
        advice = "If that is wrong, save it as UTF-8, or for data set data.encoding"
        _note_once(f"{name} is not valid UTF-8, so it is read as Windows-1252. {advice}")
    if found is None or found == "cp1252":
        return encoding or found or "utf-8"
    return found


def _undecodable(name: object, line: int, error: UnicodeError) -> ValueError:
    if not isinstance(error, UnicodeDecodeError):
        return Mistake(f"{name}: this text is not in data.encoding ({error})")
    if re.search(b"[\0-\x08]", error.object):
        return NotText(f"{name}: this is a binary file, or text with zero bytes in it")
    line += error.object[: error.start].count(b"\n")
    encoding = "in the expected code page" if error.encoding == "charmap" else error.encoding
    return Mistake(f"{name}:{line}: this text is not {encoding}; save it as UTF-8, or for data set data.encoding")


def decode_text(content: bytes, name: object, encoding: str = "") -> str:
    """The text of some bytes, without a byte order mark, and with its line ends as they are."""
    try:
        return content.decode("ascii" if _is_ascii(content) else _choose_encoding(content, name, encoding))
    except UnicodeDecodeError as error:
        raise _undecodable(name, 1, error) from None


def _is_ascii(content: bytes) -> bool:
    return content.isascii() and b"\0" not in content


def text_blocks(path: Path, progress: Progress = int, encoding: str = "") -> Iterator[str]:
    """A file's text, whatever its compression, encoding and line ends."""
    decoder = None  # the first block that is more than ASCII chooses it, with the next for a character cut in two
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for block, following in pairwise(chain(byte_blocks(path, progress), [b"", b""])):
        if decoder is None and not _is_ascii(block):
            decoder = codecs.getincrementaldecoder(_choose_encoding(block + following, path, encoding))()
        try:
            text = decoder.decode(block, not block) if decoder else block.decode()
        except UnicodeError as error:
            raise _undecodable(path, line, error) from None
        if "\0" in text:
            raise NotText(f"{path}: this is a binary file, or text with zero bytes in it")
        text = newlines.decode(text, final=not block)
        line += text.count("\n")
        yield text


def read_text(path: str | Path, encoding: str = "") -> str:
    """All of a file's text, with "\\n" for each line end."""
    return "".join(text_blocks(Path(path), encoding=encoding))


# Text to rows.


def read_rows(
    path: Path, fields: list[str], progress: Progress = int, encoding: str = "", also: Sequence[str] = ()
) -> Rows | None:
    """(where, row) for JSONL, JSON, CSV or Parquet that may hold some of `fields`, or None for any other file.

    `also` names more columns to read, which are too common as words to show that a file holds rows. A column is
    known whatever its case. A CSV header that comes again is the row {}.
    """
    path = Path(path)
    if path.exists() and not path.is_file():  # a look at the start of a pipe would use it up
        return None
    columns = [*fields, *also]
    spellings = {name.strip().lower(): name for name in reversed(columns)}

    def spelt(name: str) -> str:
        return name if name in columns else spellings.get(name.strip().lower(), name)

    with path.open("rb") as file:
        if re.match(rb"PAR1[^ -~]", file.read(5)):
            return _parquet_rows(path, columns, spelt, progress)
    blocks = text_blocks(path, progress, encoding)
    head = next(blocks)
    blocks = chain([head], blocks)
    # Prose may open with a bracket, so JSON is what names one of our fields in its first object, or is named as JSON.
    names = "|".join(map(re.escape, fields))
    if re.match(rf'\s*(\[\s*)?\{{\s*(?=")[^}}]*?"({names})"\s*:', head) or has_suffix(path, "json|jsonl|ndjson"):
        return ((where, _respell(row, spelt)) for where, row in _json_rows(blocks, path))
    header = _csv_header(head, {name.strip().lower() for name in fields}, is_named=has_suffix(path, "csv|tsv"))
    return _csv_rows(blocks, path, *header, columns, spelt) if header else None


def has_suffix(path: Path, suffixes: str) -> bool:
    return bool(re.search(rf"\.({suffixes})(\.(gz|zstd?|xz|bz2))?$", path.name.lower()))


def is_empty(value: Any) -> bool:
    """Null, NaN, an absent key and an empty cell are one thing. A string such as "None" is text."""
    return value is None or value == "" or value == [] or (isinstance(value, float) and math.isnan(value))


def _respell(row: dict[str, Any], spelt: Callable[[str], str]) -> dict[str, Any]:
    return {name if spelt(name) in row else spelt(name): value for name, value in row.items()}


def _too_long(where: str) -> ValueError:
    return Mistake(f"{where}: this row is over {MAX_ROW_CHARS:,} characters; split it, or use a text file")


def _refuse_twins(names: list[str], fields: list[str], path: Path) -> None:
    for name in fields:
        if names.count(name) > 1:
            raise Mistake(f'{path}: two columns are named "{name}"; rename or remove one')


def _is_too_deep(row: Any) -> bool:
    level = [row]
    for _ in range(MAX_NESTING):
        inside = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        level = [item for item in inside if type(item) in (dict, list)]
        if not level:
            return False
    return True


class _Cursor:
    """A place in a text that comes in blocks. What lies before the place is forgotten."""

    SPACE = re.compile(r"[\s\ufeff]*")

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks = blocks
        self.text = ""
        self.position = 0
        self.line = 1

    def read_more(self) -> bool:
        parts = [self.text[self.position :]]
        wanted = min(len(parts[0]), MAX_ROW_CHARS - len(parts[0]))  # doubling keeps the retries linear
        for block in self.blocks:
            parts.append(block)
            wanted -= len(block)
            if wanted < 0:
                break
        self.text = "".join(parts)
        self.position = 0
        return len(self.text) > len(parts[0])

    def advance(self, characters: int) -> str:
        """Move on by so many, and then past any space. Returns the character there, or "" at the end."""
        while True:
            end = self.SPACE.match(self.text, self.position + characters).end()  # type: ignore[union-attr]
            self.line += self.text.count("\n", self.position, end)
            self.position = end
            characters = 0
            if end < len(self.text) or not self.read_more():
                return self.text[self.position : self.position + 1]


def _json_rows(blocks: Iterator[str], path: Path) -> Rows:
    """JSON objects, one after another or in an array."""
    cursor = _Cursor(blocks)
    decode = json.JSONDecoder().raw_decode
    in_array = cursor.advance(0) == "["
    char = cursor.advance(1 if in_array else 0)
    while char != ("]" if in_array else ""):
        where = f"{path}:{cursor.line}"
        if char != "{":
            raise Mistake(f"{where}: expected a JSON object, found {char or 'the end'!r}")
        try:
            row, end = decode(cursor.text, cursor.position)
        except RecursionError:
            raise Mistake(f"{where}: this row nests more than {MAX_NESTING} levels deep") from None
        except ValueError as error:
            # An error in the last line that has been read may only mean that the rest of the row is still to come.
            may_go_on = "\n" not in cursor.text[getattr(error, "pos", cursor.position) :].rstrip()
            if may_go_on and len(cursor.text) - cursor.position > MAX_ROW_CHARS:
                raise _too_long(where) from None
            if may_go_on and cursor.read_more():
                continue
            raise Mistake(f"{where}: this row is not valid JSON: {getattr(error, 'msg', error)}") from None
        if end - cursor.position > MAX_ROW_CHARS:
            raise _too_long(where)
        if _is_too_deep(row):
            raise Mistake(f"{where}: this row nests more than {MAX_NESTING} levels deep")
        yield where, row
        char = cursor.advance(end - cursor.position)
        if in_array and char == ",":
            char = cursor.advance(1)
    if in_array and cursor.advance(1):
        raise Mistake(f"{path}:{cursor.line}: there is more after the end of the JSON array")


def _csv_header(head: str, wanted: set[str], is_named: bool) -> tuple[int, str, str] | None:
    """The number of lines above the header, the delimiter, and the header. A spreadsheet may open with a title."""
    lines = [line[:10_000] for line in head.split("\n", 20)[:20]]
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in ",;\t|":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            known = len(wanted & {name.strip().lower() for name in names})
            # In a file of another name, a line of prose or code must not pass for a header.
            is_plain = not line.startswith(("  ", "\t")) and all(re.fullmatch(r"[\w .-]{0,40}", name) for name in names)
            is_bare = number == 0 and len(names) > 1 and f"{delimiter} " not in line
            if is_named or (is_plain and known >= (1 if is_bare else 2)):
                candidates.append((min(known, 2), -number, len(names), delimiter))
    if not candidates:
        return None
    _, minus_number, _, delimiter = max(candidates, key=lambda candidate: candidate[:3])
    return -minus_number, delimiter, lines[-minus_number]


def _lines(blocks: Iterator[str], path: Path) -> Iterator[str]:
    parts: list[str] = []  # of a line whose end has not come yet
    number = 1
    for block in blocks:
        *whole, rest = block.split("\n")
        for line in whole:
            yield "".join([*parts, line, "\n"])
            parts = []
        number += len(whole)
        parts.append(rest)
        if sum(map(len, parts)) > MAX_ROW_CHARS:
            raise _too_long(f"{path}:{number}")
    yield "".join(parts)


def _csv_rows(
    blocks: Iterator[str],
    path: Path,
    above: int,
    delimiter: str,
    header: str,
    fields: list[str],
    spelt: Callable[[str], str],
) -> Rows:
    record: list[str] = []  # the lines of the row that is being read
    where = f"{path}:{above + 1}"

    def lines() -> Iterator[str]:
        size = 0
        for line in islice(_lines(blocks, path), above, None):
            size = size + len(line) if record else len(line)
            if size > MAX_ROW_CHARS:
                raise _too_long(where)
            record.append(line)
            yield line

    csv.field_size_limit(MAX_ROW_CHARS)
    is_spaced = f"{delimiter} " in header  # only then is a space after a delimiter layout, and not text
    reader = csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    names: list[str] = []
    try:
        for cells in reader:
            if not names:
                names = [spelt(cell.strip()) for cell in cells]
                _refuse_twins(names, fields, path)
            elif any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"it has more cells than the header; put quotes around a text that holds {delimiter!r}")
            elif delimiter == "\t" and '"' not in header and _quotes_may_be_text(record, len(names)):
                raise csv.Error("a quote opens a cell, and may be markup or text; save it as JSONL or with commas")
            elif _is_header(cells, names):
                yield where, {}
            elif cells:
                yield where, dict(zip(names, cells + [""] * len(names), strict=False))
            record.clear()
            where = f"{path}:{above + reader.line_num + 1}"
    except csv.Error as error:
        raise Mistake(f"{where}: this row is not valid CSV: {error}") from None


def _is_header(cells: list[str], names: list[str]) -> bool:
    pairs = zip(cells, names, strict=False)
    return len(cells) == len(names) and all(
        cell.strip('\ufeff" ').lower() == name.strip().lower() for cell, name in pairs
    )


def _quotes_may_be_text(record: list[str], columns: int) -> bool:
    """Some programs quote the cells of a TSV file, and others never do. The first kind would not have written this."""
    if len(record) > 1:
        return columns > 1 and all(line.count("\t") == columns - 1 for line in record)
    return bool(re.search(r'(^|\t)"[^"\t,;]+"(\t|$)', record[0]))


def _parquet_rows(path: Path, fields: list[str], spelt: Callable[[str], str], progress: Progress) -> Rows:
    arrow = _require("pyarrow", path)
    number = 0
    try:
        file = _require("pyarrow.parquet", path).ParquetFile(path, buffer_size=BLOCK, pre_buffer=False)
        names = file.schema_arrow.names
        _refuse_twins([spelt(name) for name in names], fields, path)
        columns = [name for name in names if spelt(name) in fields]
        unread = {name: ... for name in names if name not in columns}  # they may be images, so only their names come
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            chunks = [group.column(i) for i in range(group.num_columns)]
            size = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema.split(".")[0] in columns)
            if size > 4 * MAX_ROW_CHARS * max(1, group.num_rows):  # a character has four bytes at the most
                raise _too_long(f"{path}: row {number + 1}")
            at_once = max(1, min(256, 16 * BLOCK * group.num_rows // max(1, size)))
            for batch in file.iter_batches(at_once, [index], columns):
                for row in batch.to_pylist():
                    number += 1
                    if sum(len(value) for value in row.values() if isinstance(value, str)) > MAX_ROW_CHARS:
                        raise _too_long(f"{path}: row {number}")
                    yield f"{path}: row {number}", _respell(row, spelt) | unread
                progress(path.stat().st_size * number // max(1, file.metadata.num_rows))
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Mistake(f"{path}: this Parquet file is damaged ({error})") from None


# Rows to documents.


def text_of(row: dict[str, Any], key: str) -> str:
    """A field as text, which a number is too, since a CSV cannot tell them apart."""
    value = row.get(key)
    if is_empty(value):
        return ""
    if type(value) not in (str, int, float):
        raise Mistake(f'"{key}" must be text')
    if re.search("[\ud800-\udfff]", str(value)):
        raise Mistake(f'"{key}" holds half of a surrogate pair, which is not a character')
    return str(value)


def list_of(row: dict[str, Any], key: str) -> list[Any]:
    """A field as a list, which a CSV cell holds as JSON."""
    value = row.get(key)
    if is_empty(value):
        return []
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise Mistake(f'"{key}" must be a list, or in a CSV cell the JSON of one')
    return value


def check_ids(ids: np.ndarray, vocab_size: int, where: object) -> None:
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        advice = "set data.tokenizer to the tokenizer that made these ids"
        raise Mistake(f"{where}: token id {outside[0]} is outside 0 to {vocab_size - 1}; {advice}")
