"""From files to tokens: the files are read into jobs, workers encode those, and the ids are written in order.

Ids go to one of two outputs. "documents" are joined into a stream. "sequences" stay apart: examples, or ready-made
windows of text. Each output has an index, with the length and a hash of each of its rows.
"""

import ctypes
import hashlib
import io
import multiprocessing
import os
import signal
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from data import IGNORE, Corpus, Examples
from support.reading.chat import Refused, template_of
from support.reading.documents import read_documents
from support.reading.fields import LeftOut, Row, quoted
from support.reading.files import BLOCK, Progress, absolute
from support.reading.kinds import Reading, Survey
from support.reading.layouts import ALL_LAYOUTS, Layout, interpret, layout_of
from support.reading.report import Report
from support.reading.several_answers import MultiAnswerExamples, join_examples, one_row_for_each_answer
from support.reading.token_store import Shard, cache_root, cached, join
from support.reading.turns import check_turn_keys
from support.running.messages import UserError, as_user_error
from tokenizer import Tokenizer

WORKERS = min(32, os.cpu_count() or 1)
PROCESSES_PAY_FROM = 2**20  # bytes of examples
OUTPUTS = {"text": ["documents", "sequences"], "tokens": ["documents"], "examples": ["sequences"]}  # by kind of file
TOO_LONG = "with no answer within data.seq_len"
PR_SET_PDEATHSIG = 1  # from Linux's prctl.h


class Request(NamedTuple):
    sources: list[str]  # as the user gave them
    found: Survey  # their files, and which kind those are
    tokenizer: Tokenizer
    seq_len: int
    reading: Reading
    cache_dir: str | None  # None: nothing may reach the disk
    allow_lossy: bool


class Item(NamedTuple):
    """An example, a document, or a part of a long document."""

    where: str
    content: Row | str | bytes | np.ndarray
    is_first_part: bool
    is_last_part: bool


class Encoded(NamedTuple):
    output: str  # "documents" or "sequences"
    ids: np.ndarray  # (length,), or for an example (2, length) with its labels
    is_last_part: bool


class JobResult(NamedTuple):
    file: str
    items: list[Encoded]
    report: Report


def load(request: Request) -> Corpus | Examples:
    found, tokenizer, seq_len = request.found, request.tokenizer, request.seq_len
    if request.reading.raw and (tokenizer.vocab_size, tokenizer.eos_id) != (257, 256):
        raise UserError("raw bytes need the bytes tokenizer")
    answer_fields = request.reading.answer_fields
    if answer_fields and not found.columns.issuperset(answer_fields.answers):
        expected = quoted((answer_fields.prompt, *answer_fields.answers))
        raise UserError(f"{', '.join(request.sources)}: expected rows with {expected}")
    shards = [Shard(file, request.reading.token_dtype) for file in found.files] if found.kind == "tokens" else []

    report, arrays = _tokenize_or_find_cached(request)
    report.skipped = found.skipped
    report.index = {name: arrays[f"{name}.index"].view("<i8").reshape(-1, 2) for name in OUTPUTS[found.kind]}
    if not report.digests or sum(map(len, shards)) == 1:  # one id alone has no target
        raise UserError(_why_nothing_is_left(request, report))
    _check_no_examples_among_text(request, report)

    if found.kind == "examples":
        ends = report.index["sequences"][:, 0].cumsum()
        spans = np.lib.stride_tricks.sliding_window_view(np.append(0, ends), 2)  # (examples, 2): start and end
        tokens = arrays["sequences"].view("<i4")
        if answer_fields:
            return MultiAnswerExamples(tokens, spans, report.fingerprint, report, size=len(answer_fields.answers))
        return Examples(tokens, spans, report.fingerprint, report)
    id_type = _id_type(tokenizer)
    if found.kind == "tokens":
        return Corpus(join(shards), seq_len, np.empty((0, seq_len + 1), id_type), report.fingerprint, report)
    ready_made = arrays["sequences"].view(id_type).reshape(-1, seq_len + 1)
    return Corpus(arrays["documents"].view(id_type), seq_len, ready_made, report.fingerprint, report)


def _tokenize_or_find_cached(request: Request) -> tuple[Report, dict[str, np.ndarray]]:
    """The report, and the bytes of each output and of its index."""
    found, tokenizer, reading = request.found, request.tokenizer, request.reading
    names = [name for output in OUTPUTS[found.kind] for name in (output, f"{output}.index")]
    if request.cache_dir is None or reading.is_private:
        buffers = {name: io.BytesIO() for name in names}
        report = _write(request, buffers)
        return report, {name: np.frombuffer(buffer.getbuffer(), np.uint8) for name, buffer in buffers.items()}
    recipe = [
        list(map(absolute, request.sources)),
        tokenizer.chat_fingerprint if found.kind == "examples" else tokenizer.fingerprint,
        [found.kind, reading.fields, reading.text_field, reading.encoding, reading.token_dtype, reading.raw],
        bool(request.allow_lossy),
        reading.answer_fields,
    ]
    return cached(cache_root(request.cache_dir), recipe, found.files, request.seq_len, names, partial(_write, request))


def _why_nothing_is_left(request: Request, report: Report) -> str:
    problem = "there is no text"
    if request.found.kind == "examples":
        problem = f"no example has an answer in {request.seq_len:,} tokens"
    reasons = [] if request.reading.is_private else [f"{count:,} {why}" for why, count in report.left_out.items()]
    return "; ".join([f"{', '.join(request.sources)}: {problem}", *reasons])


def _check_no_examples_among_text(request: Request, report: Report) -> None:
    """A file is taken for text by its first rows. Later examples show as rows left out, and as unused fields."""
    if request.found.kind != "text" or request.reading.text_field != "text" or not report.left_out:
        return
    if layout := layout_of(report.unused, ALL_LAYOUTS):
        raise UserError(
            f"{', '.join(request.sources)}: rows of text are followed by examples with {' and '.join(layout)}. "
            "Put them in two files, and mix those with data.weights"
        )


def _id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


# Reading.


def _jobs(request: Request, report: Report, bar: tqdm) -> Iterator[tuple[str, list[Item]]]:
    """A file's name with about a BLOCK of its items, which is worth a worker's while."""
    for file in request.found.files:
        items: list[Item] = []
        size = 0
        for item in _read(request, file, partial(_show_progress, bar, bar.n), report):
            items.append(item)
            size += len(str(item.content)) if isinstance(item.content, dict) else len(item.content)
            if size >= BLOCK:
                yield str(file), items
                items, size = [], 0
        yield str(file), items


def _show_progress(bar: tqdm, bytes_of_earlier_files: float, bytes_of_this_file: int) -> None:
    bar.update(bytes_of_earlier_files + bytes_of_this_file - bar.n)


def _read(request: Request, file: Path, progress: Progress, report: Report) -> Iterator[Item]:
    reading = request.reading
    if request.found.kind == "examples":
        for where, row in reading.rows(file, progress) or ():
            yield Item(where, row, True, True)
    elif request.found.kind == "text":
        text_field = None if reading.raw else reading.text_field
        is_first_part = True
        for where, content, is_last_part in read_documents(file, text_field, progress, reading.encoding, report):
            if len(content) or not is_first_part:  # an empty document is none
                yield Item(where, content, is_first_part, is_last_part)
                is_first_part = is_last_part
    else:  # every id is read once, so that a bad one stops the run now and not days into it
        shard = Shard(file, reading.token_dtype)
        for start in range(0, len(shard), 4 * BLOCK):
            end = min(start + 4 * BLOCK, len(shard))
            yield Item(str(file), shard[start:end], start == 0, end == len(shard))
            progress(end * shard.dtype.itemsize)


# Encoding.

_worker = threading.local()  # has the request, which is given once, since a tokenizer is slow to send to a process


def _encode_job(file: str, items: list[Item]) -> JobResult:
    request: Request = _worker.request
    encoded = []
    texts: list[str] = []  # all that is tokenized
    report = Report()
    for item in items:
        try:
            with as_user_error(item.where):
                encoded.append(_encode(request, item, texts, report))
        except LeftOut as reason:
            report.left_out[str(reason)] += 1
    report.spelt_special = request.tokenizer.count_spelt_special("\n".join(texts))
    if not request.allow_lossy:
        with as_user_error(file):
            _check_is_lossless(request.tokenizer, texts)
    return JobResult(file, encoded, report)


def _encode(request: Request, item: Item, texts: list[str], report: Report) -> Encoded:
    tokenizer, content = request.tokenizer, item.content
    if isinstance(content, dict):
        answer_fields = request.reading.answer_fields
        rows = [(content, request.reading.fields)]
        if answer_fields:
            rows = one_row_for_each_answer(content, answer_fields)
        examples = [_encode_example(request, row, fields, texts, report) for row, fields in rows]
        examples = _fit_examples(examples, request.seq_len, report)
        return Encoded("sequences", join_examples(examples) if answer_fields else examples[0], True)
    if isinstance(content, np.ndarray):
        return _take_ids(request, content, item.is_last_part, report)

    # A document is BOS, if the model has one, then its text, then the end-of-text token.
    if isinstance(content, str):
        texts.append(content)
        ids = tokenizer.encode_array(content, continues=not item.is_first_part)
    else:
        ids = np.frombuffer(content, np.uint8)
    bos = [tokenizer.bos_id] if item.is_first_part and tokenizer.bos_id is not None else []
    eos = [tokenizer.eos_id] if item.is_last_part else []
    document = np.concatenate([bos, ids, eos], dtype=_id_type(tokenizer), casting="unsafe")
    return Encoded("documents", document, item.is_last_part)


def _take_ids(request: Request, ids: np.ndarray, is_last_part: bool, report: Report) -> Encoded:
    """A part of a token file, or a row's token_ids. They bring their own BOS."""
    tokenizer = request.tokenizer
    _check_ids(ids, tokenizer)
    ids = ids.astype(_id_type(tokenizer), copy=False)
    if request.found.kind == "tokens":
        return Encoded("documents", ids, is_last_part)
    report.only_for = request.seq_len
    if len(ids) == request.seq_len + 1:
        return Encoded("sequences", ids, True)
    if ids[-1] != tokenizer.eos_id:
        ids = np.insert(ids, len(ids), tokenizer.eos_id)
    return Encoded("documents", ids, True)


def _encode_example(request: Request, row: Row, fields: Layout, texts: list[str], report: Report) -> np.ndarray:
    """(2, length): the ids, and the labels, which are not shifted."""
    tokenizer = request.tokenizer
    unused: list[str] = []
    content = interpret(row, fields, "text", unused)
    if isinstance(content, list):
        unused += check_turn_keys(content, template_of(tokenizer))
        try:
            ids, loss_mask = tokenizer.encode_chat(content)
        except Refused as error:
            raise LeftOut(f"refused by the chat template ({error})") from None
        example = np.array([ids, np.where(loss_mask, ids, IGNORE)])
        texts += [turn["content"] for turn in content]
        report.chats += 1
    elif isinstance(content, str):
        ids = [tokenizer.start_id, *tokenizer.encode(content), tokenizer.eos_id]
        example = np.array([ids, ids])
        texts.append(content)
    else:
        example = np.array([content.ids, content.labels])
        _check_ids(example[0], tokenizer)
        _check_ids(example[1][example[1] != IGNORE], tokenizer)
    report.unused.update(set(unused))
    return example


def _fit_examples(examples: list[np.ndarray], seq_len: int, report: Report) -> list[np.ndarray]:
    """Cut each of a row's examples after the last target that fits, since what follows teaches nothing."""
    fitted = []
    is_truncated = False
    for example in examples:
        targets = np.flatnonzero(example[1, 1:] != IGNORE) + 1  # nothing predicts the first token
        if len(targets) == 0:
            raise LeftOut("without targets")
        fitting = targets[targets <= seq_len]
        if len(fitting) < len(targets):
            report.only_for = seq_len
            if len(fitting) == 0:
                raise LeftOut(TOO_LONG)
            is_truncated = True
        last_target = int(fitting[-1])
        report.longest = max(report.longest, last_target)
        fitted.append(example[:, : last_target + 1].astype("<i4", order="C"))
    report.truncated += is_truncated
    return fitted


def _check_ids(ids: np.ndarray, tokenizer: Tokenizer) -> None:
    outside = ids[(ids < 0) | (ids >= tokenizer.vocab_size)]
    if len(outside):
        raise UserError(f"token id {outside[0]} is outside 0 to {tokenizer.vocab_size - 1}; is data.tokenizer right?")


def _check_is_lossless(tokenizer: Tokenizer, texts: list[str]) -> None:
    """A model can never write what its tokenizer drops, such as line breaks. So eight samples must come back."""
    text = " ".join(filter(None, map(str.strip, texts)))
    sample_length = max(128, len(text) // 1024)
    stride = max(sample_length, len(text) // 8 + 1)
    samples = [text[start : start + sample_length].strip() for start in range(0, len(text), stride)]
    if lost := tokenizer.loses(" ".join(filter(None, samples))):
        raise UserError(
            f"the tokenizer loses {lost}, so the model would never see this text as it is. Choose another "
            "data.tokenizer, or accept that with --data.allow_lossy_tokenizer true"
        )


# The workers.


def _run_jobs(request: Request, report: Report) -> Iterator[JobResult]:
    """Each job's result, in order."""
    total_bytes = sum(file.stat().st_size for file in request.found.files)
    bar = tqdm(
        desc="tokenizing",
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=1,
        mininterval=0.1 if os.isatty(2) else 10,
        disable=request.reading.is_private,
    )
    running: deque[Future[JobResult]] = deque()
    with _start_pool(request, total_bytes) as pool, bar:
        for file, items in _jobs(request, report, bar):
            running.append(pool.submit(_encode_job, file, items))
            if len(running) > 2 * WORKERS:  # pool.map would read everything ahead
                yield running.popleft().result()
        for future in running:
            yield future.result()


def _start_pool(request: Request, total_bytes: int) -> Executor:
    """Tokenizers release the GIL, so threads do for text. Chat templates run in Python, and need processes."""
    if request.found.kind != "examples":
        return ThreadPoolExecutor(WORKERS, initializer=_start_thread, initargs=(request,))
    can_fork = os.uname().sysname == "Linux" and not multiprocessing.current_process().daemon
    if can_fork and total_bytes >= PROCESSES_PAY_FROM:
        return ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork"), _start_process, (request,))
    return ThreadPoolExecutor(1, initializer=_start_thread, initargs=(request,))


def _start_thread(request: Request) -> None:
    _worker.request = request


def _start_process(request: Request) -> None:
    _worker.request = request
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    # Die with the parent, or a killed run's workers would hold the cache's lock for ever.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


# Writing.


class _OpenRow:
    """The length and the hash of a row that comes in parts. Two checksums make a quick hash, to know a copy by."""

    def __init__(self) -> None:
        self.length = self.crc = self.adler = 0

    def add_to_hash(self, ids: np.ndarray) -> None:
        self.crc = zlib.crc32(ids.data, self.crc)
        self.adler = zlib.adler32(ids.data, self.adler)

    def index_entry(self) -> bytes:
        return np.array([self.length, (self.crc << 31) ^ self.adler], "<i8").tobytes()


def _write(request: Request, files: Mapping[str, BinaryIO]) -> Report:
    """Fill each output and its index. Token files are read where they lie, and get only the index."""
    kind, start_id = request.found.kind, request.tokenizer.start_id
    report = Report()
    counts = {"documents": report.documents, "sequences": report.sequences}
    hashes = {output: hashlib.sha256() for output in OUTPUTS[kind]}
    row = _OpenRow()
    for file, items, job_report in _run_jobs(request, report):
        report.add(job_report)
        for output, ids, is_last_part in items:
            row.add_to_hash(ids[0] if kind == "examples" else ids)  # a copy of an example may have other labels
            opens_stream = kind == "text" and output == "documents" and not report.documents and row.length == 0
            if opens_stream and start_id not in ids[:1]:
                ids = np.insert(ids, 0, start_id)  # or the first token would be no target
            row.length += ids.size
            if kind != "tokens":
                files[output].write(ids.data)
            hashes[output].update(ids.data)
            report.digests[file] = zlib.crc32(ids.data, report.digests.get(file, 0))
            if is_last_part:
                files[f"{output}.index"].write(row.index_entry())
                counts[output][file] += 1
                row = _OpenRow()
    digits_each = 32 // len(hashes)
    report.fingerprint = "".join(each.hexdigest()[:digits_each] for each in hashes.values())
    return report
