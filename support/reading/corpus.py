"""Documents to a stream of tokens in the cache."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from data import Corpus
from support.reading.cache import Create, Request, Writer, cached
from support.reading.documents import Content, read_documents
from support.reading.files import BLOCK
from support.reading.tally import Report
from support.reading.tokenizing import WORKERS, check_ids, check_lossless, id_type, in_order, with_progress
from support.running.messages import Mistake, as_mistake
from tokenizer import Tokenizer


class Part(NamedTuple):
    file: str
    where: str
    content: Content  # a document, or a part of a long one: text, raw bytes, or ids that came ready-made
    opens: bool
    closes: bool


def load_text(request: Request) -> Corpus:
    tokenizer, reading = request.tokenizer, request.reading
    if reading.raw and (tokenizer.vocab_size, tokenizer.eos_id) != (257, 256):
        raise Mistake("raw bytes need the bytes tokenizer")
    recipe = [tokenizer.fingerprint, reading.raw, reading.text_field, reading.encoding, request.allow_lossy]
    report, files = cached(request, recipe, partial(_write, request))
    stream = files["documents"].view(id_type(tokenizer))
    ready_made = files["sequences"].view(id_type(tokenizer)).reshape(-1, request.seq_len + 1)
    corpus = Corpus(stream, request.seq_len, ready_made, report.fingerprint, report)
    if corpus.token_count == 0:
        raise Mistake(f"{', '.join(request.sources)}: there is no text in {'them' if request.files[1:] else 'it'}")
    return corpus


def _write(request: Request, create: Create, report: Report) -> None:
    tokenizer = request.tokenizer
    stream, ready_made = Writer(create, report, "documents"), Writer(create, report, "sequences")
    with ThreadPoolExecutor(WORKERS) as pool:  # the tokenizers release the GIL, so threads run in parallel
        for job in in_order(pool, partial(_encode_job, request), _jobs(request, report)):
            for part, ids in job:
                if isinstance(part.content, str):
                    report.controls.update(tokenizer.count_controls(part.content))
                elif isinstance(part.content, np.ndarray):
                    report.only_for = request.seq_len
                    if len(ids) == request.seq_len + 1:
                        ready_made.add(part.file, ids, ids)
                        continue
                    if ids[-1] != tokenizer.eos_id:
                        ids = np.insert(ids, len(ids), tokenizer.eos_id)
                needs_start = stream.end == 0 and ids[0] != tokenizer.start_id  # or its first token is no target
                stream.add(part.file, np.insert(ids, 0, tokenizer.start_id) if needs_start else ids, ids, part.closes)
    report.fingerprint = stream.hash_of_all.hexdigest()[:16] + ready_made.hash_of_all.hexdigest()[:16]


def _jobs(request: Request, report: Report) -> Iterator[list[Part]]:
    """The documents, in lists that are each worth a thread's while."""
    text_field = None if request.reading.raw else request.reading.text_field
    job: list[Part] = []
    size = 0
    is_open = False
    for file, progress in with_progress(request.files):
        for where, content, closes in read_documents(file, text_field, progress, request.reading.encoding, report):
            if len(content) or is_open:
                job.append(Part(str(file), where, content, not is_open, closes))
                size += len(content)
                is_open = not closes
            if size >= BLOCK:
                yield job
                job, size = [], 0
    yield job


def _encode_job(request: Request, job: list[Part]) -> list[tuple[Part, np.ndarray]]:
    if not request.allow_lossy:
        for file, parts in groupby(job, lambda part: part.file):
            check_lossless(request.tokenizer, [part.content for part in parts if isinstance(part.content, str)], file)
    return [(part, _encode(part, request.tokenizer)) for part in job]


def _encode(part: Part, tokenizer: Tokenizer) -> np.ndarray:
    """A document is BOS, if the model has one, then its text, then the end-of-text token."""
    dtype = id_type(tokenizer)
    if isinstance(part.content, np.ndarray):
        check_ids(part.content, tokenizer.vocab_size, part.where)
        return part.content.astype(dtype)
    if isinstance(part.content, bytes):
        ids = np.frombuffer(part.content, np.uint8)
    else:
        with as_mistake(part.where):
            ids = tokenizer.encode_array(part.content, not part.opens)
    before = [tokenizer.bos_id] if part.opens and tokenizer.bos_id is not None else []
    after = [tokenizer.eos_id] if part.closes else []
    return np.concatenate([before, ids, after], dtype=dtype, casting="unsafe")
