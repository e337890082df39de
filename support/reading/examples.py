"""Rows to examples for fine-tuning: tokens with a loss on the answers.

layouts.py says what a row's fields mean, and the tokenizer's chat template lays a conversation out.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np

from data import IGNORE, Examples
from support.reading.cache import Create, Request, Writer, cached
from support.reading.chat import Refused, template_of
from support.reading.files import BLOCK
from support.reading.layouts import LeftOut, Row, check_turn_keys, interpret
from support.reading.tally import Report
from support.reading.tokenizing import WORKERS, check_lossless, in_order, with_progress
from support.running.messages import Mistake, as_mistake

PROCESSES_PAY_FROM = 2**20  # bytes of input
TOO_LONG = "with no answer within data.seq_len"

Job = tuple[str, list[tuple[str, Row]]]  # a file's name, and some of its rows, each with its place
Done = tuple[str, list[np.ndarray], Report]  # that name, the examples, and what became of the rows


def load_examples(request: Request) -> Examples:
    """Each is cut to `request.seq_len`."""
    reading = request.reading
    recipe = ["examples", request.tokenizer.chat_fingerprint, reading.fields, reading.encoding, request.allow_lossy]
    report, files = cached(request, recipe, partial(_write, request))
    if not report.sequences:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in report.left_out.items()) or "there are no rows"
        reasons = "" if reading.is_private else f" ({reasons})"
        raise Mistake(f"{', '.join(request.sources)}: no example has an answer in {request.seq_len:,} tokens{reasons}")
    return Examples(files["sequences"].view("<i4"), report.index["sequences"][:, :2], report.fingerprint, report)


def _write(request: Request, create: Create, report: Report) -> None:
    writer = Writer(create, report, "sequences")
    pool, work = _workers(request)
    with pool:
        for file, examples, part in in_order(pool, work, _jobs(request)):
            for example in examples:
                writer.add(file, example, example[0])
                report.longest = max(report.longest, len(example[0]) - 1)
            report.left_out.update(part.left_out)
            report.unused.update(part.unused)
            report.controls.update(part.controls)
            report.truncated += part.truncated
            report.chats += part.chats
    report.only_for = request.seq_len if report.truncated or report.left_out[TOO_LONG] else 0
    report.fingerprint = writer.hash_of_all.hexdigest()[:32]


def _jobs(request: Request) -> Iterator[Job]:
    for file, progress in with_progress(request.files, request.reading.is_private):
        rows: list[tuple[str, Row]] = []
        size = 0
        for where, row in request.reading.rows(file, progress) or ():
            rows.append((where, row))
            size += len(str(row))
            if size >= BLOCK:
                yield str(file), rows
                rows, size = [], 0
        yield str(file), rows


def _encode_job(request: Request, job: Job) -> Done:
    file, rows = job
    examples = []
    texts: list[str] = []
    report = Report()
    for where, row in rows:
        unused: list[str] = []
        try:
            with as_mistake(where):
                ids, labels = _tokens(request, row, unused, texts, report)
            examples.append(_cut(ids, labels, request.seq_len, report))
        except LeftOut as reason:
            report.left_out[str(reason)] += 1
        report.unused.update(set(unused))
    report.controls = request.tokenizer.count_controls("\n".join(texts))
    if not request.allow_lossy:
        check_lossless(request.tokenizer, texts, file)
    return file, examples, report


def _tokens(
    request: Request, row: Row, unused: list[str], texts: list[str], report: Report
) -> tuple[np.ndarray, np.ndarray]:
    """A row's ids and labels. The names of fields that nothing reads go to `unused`, and its text to `texts`."""
    tokenizer = request.tokenizer
    meaning = interpret(row, request.reading.fields, "text", unused)
    if isinstance(meaning, list):
        unused += check_turn_keys(meaning, template_of(tokenizer))
        try:
            ids, spoken = tokenizer.encode_chat(meaning)
        except Refused as error:
            raise LeftOut(f"refused by the chat template ({error})") from None
        report.chats += 1
        texts += [turn["content"] for turn in meaning]
        return np.array(ids), np.where(spoken, ids, IGNORE)
    if isinstance(meaning, str):
        texts.append(meaning)
        document = np.array([tokenizer.start_id, *tokenizer.encode(meaning), tokenizer.eos_id])
        return document, document
    ids, labels = meaning
    values = {*ids, *(set(labels) - {IGNORE})}
    if values and not 0 <= min(values) <= max(values) < tokenizer.vocab_size:
        raise Mistake(f"ids must be from 0 to {tokenizer.vocab_size - 1}, or {IGNORE} for a label without loss")
    return np.array(ids), np.array(labels)


def _cut(ids: np.ndarray, labels: np.ndarray, seq_len: int, report: Report) -> np.ndarray:
    """(2, length): the ids and the labels up to the last target that fits, since what follows teaches nothing."""
    targets = np.flatnonzero(labels[1:] != IGNORE) + 1
    fitting = targets[targets <= seq_len]
    if len(fitting) == 0:
        raise LeftOut(TOO_LONG if len(targets) else "without targets")
    report.truncated += len(fitting) < len(targets)
    return np.array([ids[: fitting[-1] + 1], labels[: fitting[-1] + 1]], "<i4")


# Chat templates run in Python, so only processes use all cores. A forked one needs no imports.

_request: list[Request] = []  # in a worker process, what it works on


def _workers(request: Request) -> tuple[Executor, Callable[[Job], Done]]:
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if can_fork and sum(file.stat().st_size for file in request.files) >= PROCESSES_PAY_FROM:
        return ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork"), _start_worker, (request,)), _work
    return ThreadPoolExecutor(1), partial(_encode_job, request)


def _start_worker(request: Request) -> None:
    def end_with_parent() -> None:  # or the workers of a killed run would hold its locks for ever
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _request.append(request)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(job: Job) -> Done:
    return _encode_job(_request[0], job)
