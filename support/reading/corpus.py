"""Documents to a stream of tokens in the cache."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from data import Corpus
from support.reading.cache import WORKERS, cached, in_order
from support.reading.documents import read_documents
from support.reading.files import BLOCK, Content, as_list, check_ids, find_files, map_array, with_progress
from support.reading.tally import Report
from support.running.messages import Mistake


class Part(NamedTuple):
    file: str
    where: str
    content: Content  # a document, or a part of a long one
    opens: bool
    closes: bool


def read_jobs(files: list[Path], text_field: str | None, encoding: str, report: Report) -> Iterator[list[Part]]:
    """The documents of these files, in lists that are each worth a thread's while."""
    job: list[Part] = []
    size = 0
    is_open = False
    for file, progress in with_progress(files):
        for where, content, closes in read_documents(file, text_field, progress, encoding, report):
            if len(content) or is_open:
                job.append(Part(str(file), where, content, not is_open, closes))
                size += len(content)
                is_open = not closes
            if size >= BLOCK:
                yield job
                job, size = [], 0
    yield job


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
        raise Mistake("raw bytes need the bytes tokenizer")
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
        raise Mistake(f"{', '.join(as_list(sources))}: there is no text in {'them' if files[1:] else 'it'}")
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
