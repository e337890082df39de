"""Fine-tuning examples: rows to tokens with a loss on the answers, and those to batches.

layouts.py says what a row's fields mean, and the tokenizer's chat template lays a conversation out.
"""

import hashlib
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chat import Refused
from data import IGNORE, WORKERS, cached, in_order
from files import BLOCK, Report, as_list, map_array, with_progress
from layouts import HINT, KNOWN, LAYOUTS, ROLES, LeftOut, Row, interpret  # noqa: F401
from survey import Reading, survey
from tokenizer import Tokenizer

PROCESSES_PAY_FROM = 2**20  # bytes of input


@dataclass(eq=False)
class Examples:
    """The same calls as a Corpus, for rows of unequal length."""

    ids: Sequence[np.ndarray] = field(default_factory=list)
    labels: Sequence[np.ndarray] = field(default_factory=list)  # the same ids, or IGNORE where there is no loss
    truncated: int = 0
    dropped: int = 0
    report: Report = field(default_factory=Report)

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, indices: Sequence[int | None]) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, padded on the right to the longest. None stands for a row without targets."""
        longest = max((len(self.ids[index]) - 1 for index in indices if index is not None), default=2)
        inputs = np.zeros((len(indices), longest), np.int64)
        targets = np.full_like(inputs, IGNORE)
        for row, index in enumerate(indices):
            if index is not None:
                ids = self.ids[index]
                inputs[row, : len(ids) - 1] = ids[:-1]
                targets[row, : len(ids) - 1] = self.labels[index][1:]
        return inputs, targets

    def count(self, indices: Sequence[int]) -> tuple[int, int]:
        tokens = sum(len(self.ids[i]) - 1 for i in indices)
        targets = sum(int((self.labels[i][1:] != IGNORE).sum()) for i in indices)
        return tokens, targets

    @property
    def token_count(self) -> int:
        total = self.ids.total if isinstance(self.ids, _Mapped) else sum(map(len, self.ids))
        return total - len(self)

    @property
    def fingerprint(self) -> str:
        if isinstance(self.ids, _Mapped):
            return self.ids.fingerprint()
        digest = hashlib.sha256()
        for ids, labels in zip(self.ids, self.labels, strict=True):
            digest.update(ids.tobytes() + labels.tobytes())
        return digest.hexdigest()[:32]

    def split(self, fraction: float) -> tuple["Examples", "Examples"]:
        cut = len(self) - math.ceil(len(self) * fraction)
        first = replace(self, ids=self.ids[:cut], labels=self.labels[:cut])
        return first, Examples(self.ids[cut:], self.labels[cut:], report=self.report)

    def describe(self, tokenizer: Tokenizer) -> str:
        """What did not fit, and the first example as the model sees it."""
        names = {i: name.encode() for name, i in tokenizer.special.items()}
        shown = b""
        was_trained = False
        for token, is_trained in zip(self.ids[0], self.labels[0] != IGNORE, strict=True):
            if is_trained != was_trained:
                shown += ("⟦" if is_trained else "⟧").encode()
            shown += names.get(token, tokenizer.pieces[token])
            was_trained = is_trained
        counts = f"{len(self):,} examples; {self.truncated:,} were truncated, {self.dropped:,} were left out"
        return f"{counts}. The first, with its ⟦trained part⟧:\n{shown.decode(errors='replace')}⟧"


def unpadded(targets: np.ndarray) -> np.ndarray:
    """The flat indices of the tokens that matter: in each row, those up to its last target, and at least two."""
    matters = np.logical_or.accumulate(targets[:, ::-1] != IGNORE, axis=1)[:, ::-1]
    return np.flatnonzero(matters | (np.arange(targets.shape[1]) < 2))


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
            raise ValueError(
                f"{names}: expected JSON, CSV or Parquet rows with {' and '.join(fields) or KNOWN}; {HINT}"
            )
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
        raise ValueError(f"{names}: no example has an answer within data.seq_len = {seq_len} tokens ({reasons})")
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
            raise ValueError(f"ids must be from 0 to {tokenizer.vocab_size - 1}, or {IGNORE} for a label without loss")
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
                    raise ValueError(error)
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


@dataclass(eq=False)
class _Mapped(Sequence[np.ndarray]):
    """The ids or the labels of cached examples, as a list would give them."""

    folder: Path
    pairs: np.ndarray  # the first example's ids, then its labels, then the second's ids, ...
    bounds: np.ndarray  # (examples + 1,): where each example starts in `pairs`, and the last one ends
    half: int  # 0 for the ids, 1 for the labels

    @classmethod
    def open(cls, folder: Path) -> tuple["_Mapped", "_Mapped"]:
        pairs = np.asarray(map_array(folder / "pairs.bin", "<i4"))
        bounds = np.asarray(map_array(folder / "bounds.bin", "<i8"))
        return cls(folder, pairs, bounds, 0), cls(folder, pairs, bounds, 1)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return self.pairs[self.bounds[chosen] : self.bounds[chosen + 1]].reshape(2, -1)[self.half]
        if chosen.step != 1:
            return [self[i] for i in chosen]
        return replace(self, bounds=self.bounds[chosen.start : chosen.start + len(chosen) + 1])

    @property
    def total(self) -> int:
        return int(self.bounds[-1] - self.bounds[0]) // 2

    def fingerprint(self) -> str:
        """The hash that a list of these examples has. It is kept, so that a second start need not read them all."""
        start, end = 4 * int(self.bounds[0]), 4 * int(self.bounds[-1])
        kept = self.folder / f"fingerprint-{start}-{end}"
        with suppress(OSError, ValueError):
            if len(known := kept.read_text()) == 32:
                return known
        digest = hashlib.sha256()
        with (self.folder / "pairs.bin").open("rb") as file:
            file.seek(start)
            for place in range(start, end, BLOCK):
                digest.update(file.read(min(BLOCK, end - place)))
        with suppress(OSError):  # the cache may be read-only
            kept.write_text(digest.hexdigest()[:32])
        return digest.hexdigest()[:32]
