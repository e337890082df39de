"""Tokens to batches, and the cache that holds the tokens. When copied, it needs only files.py.

    corpus = load_corpus(["my_files/"], tokenizer, seq_len=256)  # tokenizes once, then opens a cache
    inputs, targets = corpus.batch(batch_indices(len(corpus), step=0, batch_size=8, seed=0))

All documents are joined into one stream of tokens on disk, and a sequence is a window of that stream. Which windows
a step takes is a pure function of (seed, step), and nothing in memory grows with the corpus. So there is no loader
state to save, and step one billion of a trillion tokens is as near as step one.
"""

import hashlib
import json
import math
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import FileLock

from files import Part, Report, absolute, as_list, check_ids, find_files, map_array, read_jobs

from files import BLOCK, MAX_NESTING, MAX_ROW_CHARS, STDLIB, Content, Progress, Rows  # noqa: F401  # isort: skip
from files import read_documents, read_rows, text_blocks  # noqa: F401  # isort: skip

IGNORE = -100  # a target that does not count
CACHE_VERSION = 2
WORKERS = min(32, os.cpu_count() or 1)


# Batches.


@dataclass(frozen=True, eq=False)
class Corpus:
    """Windows of seq_len + 1 tokens. Neighbours in the stream share one token, so that each is a target once."""

    stream: np.ndarray  # (tokens,): documents, end to end
    rows: np.ndarray  # (rows, seq_len + 1): windows that came ready-made, of which most corpora have none
    seq_len: int
    fingerprint: str  # of all the tokens, even after a split; moving or touching the files changes nothing
    report: Report = field(default_factory=Report)

    def batch(self, indices: Sequence[int | None]) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, each (len(indices), seq_len). None stands for a row without targets."""
        inputs = np.zeros((len(indices), self.seq_len), np.int64)
        targets = np.full_like(inputs, IGNORE)
        for i, index in enumerate(indices):
            if index is not None:
                window = self.window(index)
                inputs[i, : len(window) - 1] = window[:-1]
                targets[i, : len(window) - 1] = window[1:]  # each token's target is the next token
        return inputs, targets

    def window(self, index: int) -> np.ndarray:
        if index < len(self.rows):
            return self.rows[index]
        start = (index - len(self.rows)) * self.seq_len
        return np.asarray(self.stream[start : start + self.seq_len + 1])

    def __len__(self) -> int:
        return math.ceil(self.token_count / self.seq_len)

    @property
    def token_count(self) -> int:
        """The targets, which are all tokens but the first of the stream and of each ready-made row."""
        return len(self.rows) * self.seq_len + max(0, len(self.stream) - 1)

    def count(self, indices: Sequence[int]) -> tuple[int, int]:
        """The tokens that these windows feed to a model, and their targets. Only the very last window is short."""
        tokens = len(indices) * self.seq_len
        padding = len(self) * self.seq_len - self.token_count
        return tokens, tokens - padding * indices.count(len(self) - 1)

    def split(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """The data without its last `fraction`, and that fraction. No target is in both."""
        targets = max(0, len(self.stream) - 1)
        token = targets - math.ceil(targets * fraction)
        row = len(self.rows) - math.ceil(len(self.rows) * fraction)
        first = replace(self, stream=self.stream[: token + 1], rows=self.rows[:row])
        last = replace(self, stream=self.stream[token:], rows=self.rows[row:])
        return first, last


def batch_indices(size: int, step: int, batch_size: int, seed: int, shuffle: bool = True) -> list[int]:
    """The windows of a step, counting from 0. Epochs follow each other without a gap, each in a fresh order."""
    indices = []
    for place in range(step * batch_size, (step + 1) * batch_size):
        epoch, index = divmod(place, size)
        indices.append(permute(index, size, f"{seed} {epoch}") if shuffle else index)
    return indices


def permute(index: int, size: int, key: str) -> int:
    """Element `index` of a random permutation of range(size), without building it.

    A Feistel network splits a number's bits in two halves, and in each round XORs one half with a hash of the other.
    That can be undone, so it is a permutation. Repeating it until the result is below `size` permutes range(size).
    """
    half = 2 ** max(4, math.ceil((size - 1).bit_length() / 2))  # how many values half of the bits can take
    while True:
        left, right = divmod(index, half)
        for turn in range(4):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) % half)
        index = left * half + right
        if index < size:
            return index


def micro_batches(indices: Sequence[int], micro_batch_size: int, rank: int, world: int) -> list[list[int | None]]:
    """This rank's share of a batch, in parts for gradient accumulation.

    Under FSDP the ranks wait for each other in every pass, so all get as many equal parts, filled up with None.
    """
    per_rank = math.ceil(len(indices) / world)
    count = math.ceil(per_rank / (micro_batch_size or per_rank))
    size = math.ceil(per_rank / count)
    mine = [*indices[rank::world], *[None] * (count * size)]
    return [mine[i * size : (i + 1) * size] for i in range(count)]


# Files to tokens.


class Tokenizer(Protocol):
    bos_id: int | None
    eos_id: int

    @property
    def vocab_size(self) -> int: ...
    @property
    def fingerprint(self) -> str: ...
    def encode_array(self, text: str, continues: bool = False) -> np.ndarray: ...


def load_corpus(
    sources: Sequence[str],
    tokenizer: Tokenizer,
    seq_len: int,
    text_field: str | None = "text",
    cache_dir: str = "",
    encoding: str = "",
    files: list[Path] | None = None,
    keep_old: bool = False,
) -> Corpus:
    """Open the tokens of `sources`, or of the chosen `files` among them, and make them first if they are not cached.

    With `text_field=None` the files are raw bytes. `keep_old` spares the tokens of earlier states of the files.
    """
    if text_field is None and (tokenizer.vocab_size, tokenizer.eos_id) != (257, 256):
        raise ValueError("raw bytes need the bytes tokenizer")
    files = files or find_files(sources)
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"

    def write(folder: Path, report: Report) -> tuple[str, bool]:
        return _write_tokens(folder, read_jobs(files, text_field, encoding, report), tokenizer, seq_len, dtype, report)

    recipe = [tokenizer.fingerprint, text_field, encoding]
    fingerprint, report = cached(cache_dir, sources, recipe, files, seq_len, write, keep_old)
    stream = map_array(Path(report.cache, "stream.bin"), dtype)
    rows = map_array(Path(report.cache, "rows.bin"), dtype).reshape(-1, seq_len + 1)
    corpus = Corpus(stream, rows, seq_len, fingerprint, report)
    if corpus.token_count == 0:
        raise ValueError(f"{', '.join(as_list(sources))}: there is no text in {'them' if files[1:] else 'it'}")
    return corpus


def _encode(part: Part, tokenizer: Tokenizer) -> np.ndarray:
    """A document is BOS, if the model has one, then its text, then the end-of-text token."""
    if isinstance(part.content, np.ndarray):
        check_ids(part.content, tokenizer.vocab_size, part.where)
        return part.content
    before = [tokenizer.bos_id] if part.opens and tokenizer.bos_id is not None else []
    after = [tokenizer.eos_id] if part.closes else []
    if isinstance(part.content, bytes):
        ids = np.frombuffer(part.content, np.uint8)
    else:
        ids = tokenizer.encode_array(part.content, not part.opens)
    return np.concatenate([np.array(before, int), ids, np.array(after, int)])


def _write_tokens(
    folder: Path, jobs: Iterator[list[Part]], tokenizer: Tokenizer, seq_len: int, dtype: str, report: Report
) -> tuple[str, bool]:
    """Returns the fingerprint, and whether some documents came as ids, where seq_len decides which are rows."""

    def encode_job(job: list[Part]) -> list[tuple[Part, np.ndarray]]:
        return [(part, _encode(part, tokenizer)) for part in job]

    start = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    count_controls: Any = getattr(tokenizer, "count_controls", lambda text: {})
    stream_hash, rows_hash = hashlib.sha256(), hashlib.sha256()
    has_ids = False
    with (
        ThreadPoolExecutor(WORKERS) as pool,  # the tokenizers release the GIL, so threads run in parallel
        (folder / "stream.bin").open("wb") as stream,
        (folder / "rows.bin").open("wb") as rows,
    ):
        for part, ids in in_order(pool, encode_job, jobs):
            came_as_ids = isinstance(part.content, np.ndarray)
            if came_as_ids and len(ids) == seq_len + 1:
                target, digest = rows, rows_hash
                report.sequences[part.file] += 1
            else:
                target, digest = stream, stream_hash
                if came_as_ids and ids[-1] != tokenizer.eos_id:
                    ids = np.append(ids, tokenizer.eos_id)
                if stream.tell() == 0 and ids[0] != start:  # so that the very first token is a target too
                    ids = np.append(start, ids)
                report.tokens[part.file] += len(ids)
            content = ids.astype(dtype).tobytes()
            target.write(content)
            digest.update(content)
            report.add(part.file, content, rows=int(part.closes))
            if isinstance(part.content, str):
                report.controls.update(count_controls(part.content))
            has_ids = has_ids or came_as_ids
    return stream_hash.hexdigest()[:16] + rows_hash.hexdigest()[:16], has_ids


def in_order(pool: Executor, work: Callable[[Any], list[Any]], jobs: Iterable[Any]) -> Iterator[Any]:
    """The items of each work(job). Unlike pool.map, it reads no further ahead than the workers can use."""
    running: deque[Future[list[Any]]] = deque()
    for job in jobs:
        running.append(pool.submit(work, job))
        if len(running) > 2 * WORKERS:
            yield from running.popleft().result()
    for future in running:
        yield from future.result()


# The cache. An entry is a folder named RECIPE-STATE, for what was asked and for the files as they then were.


def cached(
    cache_dir: str,
    sources: Sequence[str],
    recipe: list[Any],
    files: list[Path],
    seq_len: int,
    write: Callable[[Path, Report], tuple[str, bool]],
    keep_old: bool,
) -> tuple[str, Report]:
    """An entry's fingerprint and report. `write` fills a new one, and says if it holds for this seq_len only."""
    root = cache_root(cache_dir)
    name = _hash([CACHE_VERSION, [str(absolute(source)) for source in as_list(sources)], recipe])
    state = _hash([list(map(str, files)), [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)]])
    general, specific = root / f"{name}-{state}", root / f"{name}-{state}-{seq_len}"
    entry = _read_entry(general) or _read_entry(specific)  # without the lock, since the disk may be read-only
    if not entry:
        try:
            root.mkdir(parents=True, exist_ok=True)
            lock = FileLock(root / f"{name}.lock").acquire()  # of several ranks, one tokenizes and the others wait
        except OSError as error:
            raise OSError(f"cannot write tokens to {root} ({error.strerror}); set data.cache_dir") from None
        with lock:
            entry = _read_entry(general) or _read_entry(specific) or _write_entry(general, specific, write)
    if not keep_old:
        drop_older(Path(entry[1].cache))
    return entry


def _write_entry(general: Path, specific: Path, write: Callable[..., tuple[str, bool]]) -> tuple[str, Report]:
    partial = general.with_name(general.name.split("-")[0] + ".partial")
    for folder in (general, specific, partial):  # damaged, or left by a killed process
        shutil.rmtree(folder, ignore_errors=True)
    partial.mkdir()
    try:
        report = Report()
        fingerprint, needs_seq_len = write(partial, report)
        report.cache = str(specific if needs_seq_len else general)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        (partial / "meta.json").write_text(json.dumps([sizes, fingerprint, vars(report)]))
        for file in partial.iterdir():
            with file.open("ab") as opened:
                os.fsync(opened.fileno())
        partial.rename(report.cache)  # so that an entry is never seen half-written
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return fingerprint, report


def _read_entry(folder: Path) -> tuple[str, Report] | None:
    with suppress(OSError, ValueError, TypeError):
        sizes, fingerprint, report = json.loads((folder / "meta.json").read_bytes())
        if all((folder / name).stat().st_size == size for name, size in sizes.items()):
            return fingerprint, replace(Report(**report), cache=str(folder))
    return None


def drop_older(entry: Path, in_use: Sequence[Path] = ()) -> None:
    """Delete what the same recipe made of other states of the files."""
    name, state = entry.name.split("-")[:2]
    for other in entry.parent.glob(f"{name}-*"):
        if other.name.split("-")[1] != state and other not in in_use:
            shutil.rmtree(other, ignore_errors=True)


def cache_root(cache_dir: str) -> Path:
    return Path(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "flatllama").expanduser()


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
