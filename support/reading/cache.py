"""The token cache."""

import hashlib
import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from support.reading.files import absolute, as_list
from support.reading.tally import Report

CACHE_VERSION = 2


WORKERS = min(32, os.cpu_count() or 1)


def in_order(pool: Executor, work: Callable[[Any], list[Any]], jobs: Iterable[Any]) -> Iterator[Any]:
    """The items of each work(job). Unlike pool.map, it reads no further ahead than the workers can use."""
    running: deque[Future[list[Any]]] = deque()
    for job in jobs:
        running.append(pool.submit(work, job))
        if len(running) > 2 * WORKERS:
            yield from running.popleft().result()
    for future in running:
        yield from future.result()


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
