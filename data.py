"""Files to tokens to batches.

    corpus = load_corpus(["my_files/"], tokenizer, seq_len=256)  # tokenizes once, then opens a cache
    inputs, targets = corpus.batch(batch_indices(len(corpus), step=0, batch_size=8, seed=0))

The batch is a pure function of (seed, step), and nothing here grows with the corpus. So there is no loader state
to save, and step one billion of a trillion tokens is as near as step one.
"""

import codecs
import glob
import gzip
import hashlib
import importlib
import io
import json
import math
import os
import re
import shutil
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import FileLock
from tqdm import tqdm

IGNORE = -100  # a target that does not count
STDLIB = "@stdlib"  # a corpus that every Python has: its help topics and its own sources
CACHE_VERSION = 1
BLOCK = 2**18  # text is read, and handed to the tokenizer, about this many bytes at a time
MAX_ROW_CHARS = 64 * 2**20
MAX_NESTING = 100

Content = str | bytes | np.ndarray
Rows = Iterator[tuple[str, Any]]  # ("file:line", the row there)
Progress = Callable[[int], object]  # is told how many bytes of a file have been read so far


class Tokenizer(Protocol):
    bos_id: int | None
    eos_id: int

    @property
    def vocab_size(self) -> int: ...
    @property
    def fingerprint(self) -> str: ...
    def encode_array(self, text: str, continues: bool = False) -> np.ndarray: ...


# Files to documents.


def find_files(sources: Sequence[str]) -> list[Path]:
    """Expand files, folders and globs. Names sort naturally (2 before 10), and hidden ones in folders are skipped."""
    files: list[Path] = []
    for source in map(os.path.expanduser, sources):
        if source == STDLIB:
            library = Path(sysconfig.get_path("stdlib"))
            files += [library / "pydoc_data" / "topics.py", *sorted(library.glob("[a-z]*.py"))]
            continue
        names = []
        for match in [source] if os.path.exists(source) else glob.glob(source, recursive=True):
            inside = os.path.join(glob.escape(match), "**")
            names += glob.glob(inside, recursive=True) if os.path.isdir(match) else [match]
        names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        if not (found := [Path(name) for name in names if os.path.isfile(name)]):
            raise FileNotFoundError(f"{source}: no files there; give a file, a folder with files in it, or a glob")
        files += found
    return list(dict.fromkeys(Path(os.path.abspath(file)) for file in files))


def _require(package: str, path: Path) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise ValueError(f"{path}: to read this file, run `pip install {package.split('.')[0]}`") from None


def _byte_blocks(path: Path, progress: Progress) -> Iterator[bytes]:
    with path.open("rb") as file:
        magic, stream = file.peek(4)[:4], file
        damage: tuple[type[Exception], ...] = (EOFError, zlib.error, gzip.BadGzipFile)
        if magic[:2] == b"\x1f\x8b":
            stream = gzip.open(file)  # type: ignore[assignment]  # noqa: SIM115
        blocks = iter(lambda: stream.read(BLOCK), b"")
        if magic == b"\x28\xb5\x2f\xfd":
            zstandard = _require("zstandard", path)
            blocks, damage = _zstd_blocks(file, zstandard), (EOFError, zstandard.ZstdError)
        try:
            for block in blocks:
                progress(file.tell())
                yield block
        except damage as error:
            raise ValueError(f"{path}: this compressed file is damaged or cut short ({error})") from None


def _zstd_blocks(file: io.BufferedReader, zstandard: Any) -> Iterator[bytes]:
    """Frame by frame, because zstandard's own reader takes a file that was cut short for a whole one."""
    decompressor, pending = zstandard.ZstdDecompressor(max_window_size=2**31), b""
    frame = decompressor.decompressobj()
    while pending := pending or file.read(BLOCK // 4):
        frame = decompressor.decompressobj() if frame.eof else frame
        if block := frame.decompress(pending):
            yield block
        pending = frame.unused_data
    if not frame.eof:
        raise EOFError("the last frame is not whole")


@cache
def _note_once(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _guess_encoding(block: bytes, path: Path) -> str:
    """For the first block of a file that is more than plain ASCII."""
    if block[:4] in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if block[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    even, odd = block[::2].count(0), block[1::2].count(0)
    if max(even, odd) > len(block) / 4 and min(even, odd) < len(block) / 100:
        return "utf-16-be" if even > odd else "utf-16-le"
    # Windows-1252 is text in which no UTF-8 character parses, and whose accents stand among ASCII letters.
    readable = codecs.utf_8_decode(block, "replace", False)[0]
    if "\ufffd" in readable and b"\0" not in block and not re.search(b"[\x80-\xff]{4}", block):
        if block.decode(errors="ignore").isascii():
            _note_once(f"{path} is not UTF-8, so it is read as Windows-1252")
            return "cp1252"
    return "utf-8-sig"


def text_blocks(path: Path, progress: Progress = int) -> Iterator[str]:
    """A file's text, whatever its compression, encoding and line ends."""
    decoder, newlines, line = None, io.IncrementalNewlineDecoder(None, translate=True), 1
    for block in chain(_byte_blocks(path, progress), [b""]):
        if decoder is None and (not block.isascii() or b"\0" in block):
            decoder = codecs.getincrementaldecoder(_guess_encoding(block, path))()
        try:
            text = newlines.decode(decoder.decode(block, not block) if decoder else block.decode(), not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            problem = "this is a binary file" if b"\0" in block else f"this is not {error.encoding} text"
            raise ValueError(f"{path}:{line}: {problem}; save it as UTF-8, leave it out, or set data.raw") from None
        if "\0" in text:
            raise ValueError(f"{path}: this is a binary file (it holds zero bytes); leave it out, or set data.raw")
        line += text.count("\n")
        yield text


def _is_too_deep(row: Any) -> bool:
    level = [row]
    for _ in range(MAX_NESTING):
        inside = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [item for item in inside if type(item) in (dict, list)]):
            return False
    return True


def _json_rows(blocks: Iterator[str], path: Path) -> Rows:
    """("file:line", object) for JSONL or for a JSON array, holding about one row in memory."""
    text, position, line = "", 0, 1
    decode, space = json.JSONDecoder().raw_decode, re.compile(r"[\s\ufeff]*")

    def read_more() -> bool:
        nonlocal text, position
        parts, wanted = [text[position:]], max(1, len(text) - position)  # doubling keeps the retries linear
        while wanted > 0 and (block := next(blocks, None)) is not None:
            parts.append(block)
            wanted -= len(block)
        text, position = "".join(parts), 0
        return len(text) > len(parts[0])

    def next_char(skip: int = 0) -> str:
        nonlocal position, line
        while True:
            end = space.match(text, position + skip).end()  # type: ignore[union-attr]
            line, position, skip = line + text.count("\n", position, end), end, 0
            if position < len(text) or not read_more():
                return text[position : position + 1]

    in_array = next_char() == "["
    char = next_char(skip=in_array)
    while char != ("]" if in_array else ""):
        where = f"{path}:{line}"
        if char != "{":
            raise ValueError(f"{where}: expected a JSON object, found {char or 'the end'!r}")
        too_long = f"{where}: this row is over {MAX_ROW_CHARS:,} characters; split it, or use a text file"
        too_deep = f"{where}: this row nests more than {MAX_NESTING} levels deep"
        try:
            row, end = decode(text, position)
        except RecursionError:
            raise ValueError(too_deep) from None
        except ValueError as error:
            # An error in the last line that has been read may only mean that the rest of the row is still to come.
            may_go_on = "\n" not in text[getattr(error, "pos", position) :].rstrip()
            if may_go_on and len(text) - position > MAX_ROW_CHARS:
                raise ValueError(too_long) from None
            if may_go_on and read_more():
                continue
            raise ValueError(f"{where}: this row is not valid JSON: {getattr(error, 'msg', error)}") from None
        if end - position > MAX_ROW_CHARS:
            raise ValueError(too_long)
        if _is_too_deep(row):
            raise ValueError(too_deep)
        yield where, row
        char = next_char(skip=end - position)
        if in_array and char == ",":
            char = next_char(skip=1)
    if in_array and next_char(skip=1):
        raise ValueError(f"{path}:{line}: there is more after the end of the JSON array")


def _parquet_rows(path: Path, fields: list[str], progress: Progress) -> Rows:
    parquet, arrow, number = _require("pyarrow.parquet", path), _require("pyarrow", path), 0
    try:
        file = parquet.ParquetFile(path, buffer_size=BLOCK, pre_buffer=False)
        for batch in file.iter_batches(256, columns=[f for f in fields if f in file.schema_arrow.names] or None):
            for row in batch.to_pylist():
                number += 1
                yield f"{path}: row {number}", row
            progress(path.stat().st_size * number // file.metadata.num_rows)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path}: this Parquet file is damaged ({error})") from None


def read_rows(path: Path, fields: list[str], progress: Progress = int) -> Rows | None:
    """(where, row) for JSONL, JSON or Parquet that may hold some of `fields`, or None for any other file."""
    with path.open("rb") as file:
        if re.match(rb"PAR1[^ -~]", file.read(5)):
            return _parquet_rows(path, fields, progress)
    head = next(blocks := text_blocks(path, progress))
    # Prose may open with a bracket, so JSON is what names one of our fields in its first object, or is named as JSON.
    names_a_field = re.match(rf'\s*(\[\s*)?\{{\s*(?=")[^}}]*?"({"|".join(map(re.escape, fields))})"\s*:', head)
    is_json = names_a_field or re.search(r"\.(jsonl?|ndjson)(\.gz|\.zstd?)?$", path.name.lower())
    return _json_rows(chain([head], blocks), path) if is_json else None


def _document(where: str, row: dict[str, Any], text_field: str) -> str | np.ndarray:
    if row.get("token_ids") is not None:
        if not isinstance(ids := row["token_ids"], list) or set(map(type, ids)) - {int}:
            raise ValueError(f'{where}: "token_ids" must be a list of whole numbers')
        return np.array(ids)
    if text_field not in row:
        found = ", ".join(json.dumps(key) for key in list(row)[:10]) or "none"
        raise ValueError(
            f'{where}: no "{text_field}" field (found {found}); set data.text_field, '
            "or data.prompt_field and data.response_field"
        )
    if not isinstance(text := row[text_field], str):
        raise ValueError(f'{where}: "{text_field}" must be a string, not {str(text)[:30]}')
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f'{where}: "{text_field}" holds half of a surrogate pair, which is not a character')
    return text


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
    path: Path, text_field: str | None = "text", progress: Progress = int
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
    if rows := read_rows(path, [text_field, "token_ids"], progress):
        yield from ((where, _document(where, row, text_field), True) for where, row in rows)
    else:
        yield from ((str(path), text, False) for text in _whole_words(text_blocks(path, progress)))
        yield str(path), "", True


# Documents to tokens.


def _jobs(files: list[Path], text_field: str | None) -> Iterator[list[tuple[str, Content, bool, bool]]]:
    """Lists of (where, content, opens a document, closes it), each worth a thread's while. Empty documents go."""
    job, size, is_open, done = [], 0, False, 0
    total, interval = sum(f.stat().st_size for f in files), 0.1 if sys.stderr.isatty() else 10  # spare a log file
    with tqdm(total=total, desc="tokenizing", unit="B", unit_scale=True, delay=1, mininterval=interval) as bar:

        def progress(read: int) -> None:
            bar.update(done + read - bar.n)

        for file in files:
            for where, content, closes in read_documents(file, text_field, progress):
                if len(content) or is_open:
                    job.append((where, content, not is_open, closes))
                    size, is_open = size + len(content), not closes
                if size >= BLOCK:
                    yield job
                    job, size = [], 0
            done += file.stat().st_size
    yield job


def _tokenize(files: list[Path], tokenizer: Tokenizer, text_field: str | None) -> Iterator[tuple[np.ndarray, bool]]:
    """(ids, whether they came as ids) in file order. The tokenizers release the GIL, so threads run in parallel."""
    bos, eos = np.array([tokenizer.bos_id] * (tokenizer.bos_id is not None), int), np.array([tokenizer.eos_id])

    def work(job: list[tuple[str, Content, bool, bool]]) -> list[tuple[np.ndarray, bool]]:
        results = []
        for where, content, opens, closes in job:
            if isinstance(content, np.ndarray):
                if len(bad := content[(content < 0) | (content >= tokenizer.vocab_size)]):
                    raise ValueError(
                        f"{where}: token id {bad[0]} is outside 0 to {tokenizer.vocab_size - 1}; "
                        "set data.tokenizer to the tokenizer that made these ids"
                    )
                results.append((content, True))
            elif isinstance(content, bytes):
                results.append((np.concatenate([np.frombuffer(content, np.uint8), eos[:closes]]), False))
            else:
                ids = tokenizer.encode_array(content, not opens)
                results.append((np.concatenate([bos[:opens], ids, eos[:closes]]), False))
        return results

    threads = min(32, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[list[tuple[np.ndarray, bool]]]] = deque()
        for job in _jobs(files, text_field):
            running.append(pool.submit(work, job))
            if len(running) > 2 * threads:  # read no further ahead than the threads can use
                yield from running.popleft().result()
        for future in running:
            yield from future.result()


def _write_cache(folder: Path, files: list[Path], tokenizer: Tokenizer, seq_len: int, text_field: str | None) -> bool:
    """Fill `folder`, and say whether the result holds for this seq_len only."""
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    start = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    digests, any_ids = {"stream": hashlib.sha256(), "rows": hashlib.sha256()}, False
    with (folder / "stream.bin").open("wb") as stream, (folder / "rows.bin").open("wb") as rows:
        for ids, given in _tokenize(files, tokenizer, text_field):
            any_ids, is_row = any_ids or given, given and len(ids) == seq_len + 1
            if not is_row and given and ids[-1] != tokenizer.eos_id:
                ids = np.append(ids, tokenizer.eos_id)
            if not is_row and stream.tell() == 0 and ids[0] != start:  # so that the very first token is a target too
                ids = np.append(start, ids)
            digests["rows" if is_row else "stream"].update(content := ids.astype(dtype).tobytes())
            (rows if is_row else stream).write(content)
        for file in (stream, rows):
            file.flush()
            os.fsync(file.fileno())
        sizes = {"stream.bin": stream.tell(), "rows.bin": rows.tell()}
    fingerprint = "".join(digest.hexdigest()[:16] for digest in digests.values())
    meta = {"version": CACHE_VERSION, "dtype": dtype, "sizes": sizes, "fingerprint": fingerprint}
    (folder / "meta.json").write_text(json.dumps(meta))
    return any_ids


def _open_cache(folders: list[Path], seq_len: int) -> "Corpus | None":
    """The first of these that is whole."""
    for folder in folders:
        with suppress(OSError, ValueError, KeyError):
            meta = json.loads((folder / "meta.json").read_bytes())
            if all((folder / name).stat().st_size == size for name, size in meta["sizes"].items()):
                stream, rows = (
                    np.memmap(folder / name, meta["dtype"], "r") if meta["sizes"][name] else np.empty(0, meta["dtype"])
                    for name in ("stream.bin", "rows.bin")
                )
                return Corpus(stream, rows.reshape(-1, seq_len + 1), seq_len, meta["fingerprint"])
    return None


def load_corpus(
    sources: Sequence[str], tokenizer: Tokenizer, seq_len: int, text_field: str | None = "text", cache_dir: str = ""
) -> "Corpus":
    """Open the tokens of these files, and make them first unless an up-to-date cache exists.

    With `text_field=None` the files are raw bytes.
    """
    if text_field is None and (tokenizer.vocab_size, tokenizer.eos_id) != (257, 256):
        raise ValueError("raw bytes need the bytes tokenizer")
    files = find_files(sources)
    root = Path(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "flatllama").expanduser()
    root.mkdir(parents=True, exist_ok=True)
    recipe = _short_hash([CACHE_VERSION, list(map(str, files)), tokenizer.fingerprint, text_field])
    state = _short_hash([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)])
    general, specific = root / f"{recipe}-{state}", root / f"{recipe}-{state}-{seq_len}"
    with FileLock(root / f"{recipe}.lock"):  # of several processes, one tokenizes and the others wait
        if (corpus := _open_cache([general, specific], seq_len)) is None:
            for old in root.glob(f"{recipe}-*"):  # outdated, damaged, or left by a killed process
                shutil.rmtree(old)
            (partial := root / f"{recipe}-partial").mkdir()
            try:
                partial.rename(specific if _write_cache(partial, files, tokenizer, seq_len, text_field) else general)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            if (corpus := _open_cache([general, specific], seq_len)) is None:
                raise OSError(f"the tokens in {root} cannot be mapped into memory; set data.cache_dir to another disk")
    if corpus.token_count == 0:
        raise ValueError(f"{', '.join(sources)}: there is no text in {'these files' if files[1:] else 'this file'}")
    return corpus


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


# Tokens to batches.


@dataclass(frozen=True, eq=False)
class Corpus:
    """Windows of seq_len + 1 tokens. Neighbours in the stream share one token, so that each is a target once."""

    stream: np.ndarray  # (tokens,): documents, end to end
    rows: np.ndarray  # (rows, seq_len + 1): windows that came ready-made
    seq_len: int
    fingerprint: str  # of the tokens themselves, so that moving or touching the files changes nothing

    def __len__(self) -> int:
        return len(self.rows) + math.ceil(max(0, len(self.stream) - 1) / self.seq_len)

    @property
    def token_count(self) -> int:
        return len(self.rows) * self.seq_len + max(0, len(self.stream) - 1)

    def split(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """The data without its last `fraction`, and that fraction. No target is in both."""
        row, token = (n - math.ceil(n * fraction) for n in (len(self.rows), max(0, len(self.stream) - 1)))
        return (
            replace(self, stream=self.stream[: token + 1], rows=self.rows[:row]),
            replace(self, stream=self.stream[token:], rows=self.rows[row:]),
        )

    def count(self, indices: Sequence[int]) -> tuple[int, int]:
        """The tokens that these windows feed to a model, and their targets. Only the very last window is short."""
        tokens = len(indices) * self.seq_len
        return tokens, tokens - indices.count(len(self) - 1) * (len(self) * self.seq_len - self.token_count)

    def batch(self, indices: Sequence[int | None]) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, each (len(indices), seq_len). None stands for a row without targets."""
        inputs = np.zeros((len(indices), self.seq_len), np.int64)
        targets = np.full_like(inputs, IGNORE)
        for i, index in enumerate(indices):
            if index is not None:
                start = (index - len(self.rows)) * self.seq_len
                window = self.rows[index] if start < 0 else self.stream[start : start + self.seq_len + 1]
                inputs[i, : len(window) - 1], targets[i, : len(window) - 1] = window[:-1], window[1:]
        return inputs, targets


def permute(index: int, size: int, key: str) -> int:
    """Element `index` of a random permutation of range(size), without building it.

    A Feistel network permutes the numbers of some even bit length. Repeating it until the result is below `size`
    permutes range(size), and takes under four tries on average.
    """
    half = max(4, math.ceil((size - 1).bit_length() / 2))
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(4):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(noise) % (1 << half)
        if (index := left << half | right) < size:
            return index


def batch_indices(size: int, step: int, batch_size: int, seed: int, shuffle: bool = True) -> list[int]:
    """The windows of a step, counting from 0. Epochs follow each other without a gap, each in a fresh order."""
    places = (divmod(place, size) for place in range(step * batch_size, (step + 1) * batch_size))
    return [permute(index, size, f"{seed} {epoch}") if shuffle else index for epoch, index in places]


def micro_batches(indices: Sequence[int], micro_batch_size: int, rank: int, world: int) -> list[list[int | None]]:
    """This rank's share of a batch. Every rank gets the same number of equal parts, filled up with None."""
    per_rank = math.ceil(len(indices) / world)
    count = math.ceil(per_rank / (micro_batch_size or per_rank))
    size = math.ceil(per_rank / count)
    mine = [*indices[rank::world], *[None] * (count * size)]
    return [mine[i * size : (i + 1) * size] for i in range(count)]
