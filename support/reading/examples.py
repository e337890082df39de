"""Fine-tuning examples: rows to tokens with a loss on the answers, and those to batches.

layouts.py says what a row's fields mean, and the tokenizer's chat template lays a conversation out.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from data import IGNORE, Examples, _Mapped
from support.reading.cache import WORKERS, cached, in_order
from support.reading.chat import Refused
from support.reading.files import BLOCK, as_list, with_progress
from support.reading.kinds import Reading, survey
from support.reading.layouts import HINT, KNOWN, LeftOut, Row, interpret
from support.reading.tally import Report
from support.running.messages import Mistake
from tokenizer import Tokenizer

PROCESSES_PAY_FROM = 2**20  # bytes of input


def holds_examples(sources: Sequence[str], fields: tuple[str, ...], text_field: str) -> bool:
    """Whether these files are examples to fine-tune on, and not text."""
    return bool(fields) or survey(sources, Reading(fields, text_field)).kind == "examples"


def load_examples(
    sources: Sequence[str],
    tokenizer: Tokenizer,
    seq_len: int,
    fields: tuple[str, ...] = (),
    cache_dir: str | Path | None = None,
    encoding: str = "",
    files: list[Path] | None = None,
    keep_old: bool = False,
) -> Examples:
    """The examples of `sources`, or of the chosen `files` among them.

    `fields` names a prompt column and a response column; without it, each row's layout is recognised. With a
    `cache_dir` the examples are tokenized once and mapped. Without one they stay in memory, and nothing is written.
    """
    reading = Reading(tuple(fields), encoding=encoding)
    names = ", ".join(as_list(sources))
    if files is None:
        found = survey(sources, reading)
        if found.kind != "examples" or not found.columns.issuperset(fields):
            raise Mistake(f"{names}: expected JSON, CSV or Parquet rows with {' and '.join(fields) or KNOWN}; {HINT}")
        files = found.files
    encoder = _Encoder(tokenizer, seq_len, reading)
    if cache_dir:
        recipe = ["examples", tokenizer.chat_fingerprint, fields, encoding]
        _, report = cached(str(cache_dir), sources, recipe, files, seq_len, partial(encoder.write, files), keep_old)
        examples = Examples(*_Mapped.open(Path(report.cache)))
    else:
        report = Report()
        pairs = list(encoder.encode_files(files, report))
        examples = Examples([pair[0] for pair in pairs], [pair[1] for pair in pairs])
    if not examples:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in report.left_out.items()) or "there are no rows"
        raise Mistake(f"{names}: no example has an answer within data.seq_len = {seq_len} tokens ({reasons})")
    return replace(examples, truncated=report.truncated, dropped=report.left_out.total(), report=report)


# Rows to tokens.

Job = tuple[str, list[tuple[str, Row]]]  # a file's name, and some of its rows
Done = tuple[str, list[np.ndarray], Report, str]  # that name, the examples, their report, and the error if a row is bad


@dataclass
class _Encoder:
    tokenizer: Tokenizer
    seq_len: int
    reading: Reading

    def encode_row(self, row: Row, report: Report) -> np.ndarray:
        """(2, tokens): an example's ids and its labels."""
        unused: list[str] = []
        try:
            ids, labels = self.tokens(interpret(row, self.reading.fields, "text", unused), report)
        finally:
            report.unused.update(set(unused))
        targets = np.flatnonzero(labels[1:] != IGNORE) + 1
        fitting = targets[targets <= self.seq_len]
        if len(fitting) == 0:
            raise LeftOut("with no answer within data.seq_len" if len(targets) else "without targets")
        if len(fitting) < len(targets):
            report.truncated += 1
        end = fitting[-1] + 1  # what follows the last target teaches nothing
        return np.array([ids[:end], labels[:end]], np.int32)

    def tokens(self, meaning: list[Row] | str | tuple[list, list], report: Report) -> tuple[np.ndarray, np.ndarray]:
        tokenizer = self.tokenizer
        if isinstance(meaning, list):
            try:
                ids, spoken = tokenizer.encode_chat(meaning)
            except Refused as error:  # a template's own words might quote a private row
                reason = "" if self.reading.is_private else f" ({error})"
                raise LeftOut(f"refused by the chat template{reason}") from None
            report.controls.update(tokenizer.count_controls("\n".join(turn["content"] for turn in meaning)))
            return np.array(ids), np.where(spoken, ids, IGNORE)
        if isinstance(meaning, str):
            report.controls.update(tokenizer.count_controls(meaning))
            document = np.array([tokenizer.start_id, *tokenizer.encode(meaning), tokenizer.eos_id])
            return document, document
        ids, labels = meaning
        values = {*ids, *(set(labels) - {IGNORE})}
        if values and not 0 <= min(values) <= max(values) < tokenizer.vocab_size:
            raise Mistake(f"ids must be from 0 to {tokenizer.vocab_size - 1}, or {IGNORE} for a label without loss")
        return np.array(ids), np.array(labels)

    def encode_job(self, job: Job) -> list[Done]:
        file, rows = job
        pairs = []
        report = Report()
        for where, row in rows:
            try:
                pairs.append(self.encode_row(row, report))
            except LeftOut as reason:
                report.left_out[str(reason)] += 1
            except ValueError as error:
                return [(file, [], report, f"{where}: {error}")]
        return [(file, pairs, report, "")]

    def jobs(self, files: list[Path]) -> Iterator[Job]:
        for file, progress in with_progress(files):
            rows: list[tuple[str, Row]] = []
            size = 0
            for where, row in self.reading.rows(file, progress) or ():
                rows.append((where, row))
                size += len(str(row))
                if size >= BLOCK:
                    yield str(file), rows
                    rows, size = [], 0
            yield str(file), rows

    def encode_files(self, files: list[Path], report: Report) -> Iterator[np.ndarray]:
        pool, work = self.workers(sum(file.stat().st_size for file in files))
        with pool:
            for file, pairs, part, error in in_order(pool, work, self.jobs(files)):
                if error:
                    raise Mistake(error)
                report.left_out.update(part.left_out)
                report.unused.update(part.unused)
                report.controls.update(part.controls)
                report.truncated += part.truncated
                report.sequences[file] += len(pairs)
                report.add(file, b"".join(pair.tobytes() for pair in pairs), rows=len(pairs))
                yield from pairs

    def workers(self, size: int) -> tuple[Executor, Callable[[Job], list[Done]]]:
        """Chat templates run in Python, so only processes use all cores. A forked one needs no imports."""
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        if can_fork and size >= PROCESSES_PAY_FROM:
            return ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork"), _start_worker, (self,)), _work
        return ThreadPoolExecutor(1), self.encode_job

    def write(self, files: list[Path], folder: Path, report: Report) -> tuple[str, bool]:
        """Fill a cache entry, which holds for this seq_len only. `_Mapped` reads it, and makes its fingerprints."""
        end = 0
        with (folder / "pairs.bin").open("wb") as pairs, (folder / "bounds.bin").open("wb") as bounds:
            bounds.write(end.to_bytes(8, "little"))
            for pair in self.encode_files(files, report):
                end += pair.size
                pairs.write(pair.astype("<i4").tobytes())
                bounds.write(end.to_bytes(8, "little"))
        return "", True


_worker: list[_Encoder] = []  # in a worker process, its encoder


def _start_worker(encoder: _Encoder) -> None:
    def end_with_parent() -> None:  # or the workers of a killed run would hold its locks for ever
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _worker.append(encoder)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(job: Job) -> list[Done]:
    return _worker[0].encode_job(job)


# Examples in the cache.
