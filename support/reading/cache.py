"""The token cache: files are tokenized once, and then mapped into memory.

An entry is a folder RECIPE-RANDOM, named for what was asked, and never changes. Its meta.json comes last, and says
for which state of the files it holds. A process that uses an entry has a shared lock on that file, so that no other
deletes the tokens under it, as it could from another node of a network file system.
"""

import fcntl
import hashlib
import io
import json
import os
import shutil
import struct
import uuid
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
from filelock import FileLock

from support.reading.files import absolute
from support.reading.kinds import Reading
from support.reading.tally import Report
from support.running.messages import writing
from tokenizer import Tokenizer

VERSION = 3

Create = Callable[[str], BinaryIO]  # gives a new file of an entry, by name
Write = Callable[[Create, Report], None]  # fills an entry


@dataclass(frozen=True)
class Request:
    """What is to be tokenized, and how."""

    sources: list[str]  # as the user gave them
    files: list[Path]  # the chosen ones among them
    tokenizer: Tokenizer
    seq_len: int
    reading: Reading
    cache_dir: str | None  # None: nothing may reach the disk
    allow_lossy: bool = True


class Writer:
    """Appends ids to one file, and to its index where each document or sequence starts and ends, and its hash."""

    def __init__(self, create: Create, report: Report, name: str, keeps_ids: bool = True) -> None:
        self.tokens = create(name) if keeps_ids else None
        self.index = create(f"{name}.index")
        self.counts = getattr(report, name)
        self.digests = report.digests
        self.hash_of_all = hashlib.sha256()
        self.start = self.end = self.crc = self.adler = 0

    def add(self, file: str, ids: np.ndarray, own: np.ndarray, closes: bool = True) -> None:
        """`own` is the part of `ids` by which a copy is known. A long document comes in parts, until one `closes`."""
        if self.tokens:
            self.tokens.write(ids.data)
        self.hash_of_all.update(ids.data)
        self.digests[file] = zlib.crc32(ids.data, self.digests.get(file, 0))
        self.crc, self.adler = zlib.crc32(own.data, self.crc), zlib.adler32(own.data, self.adler)  # 64 quick bits
        self.end += ids.size
        if closes:
            self.index.write(struct.pack("<qqII", self.start, self.end, self.crc, self.adler))
            self.counts[file] += 1
            self.start = self.end
            self.crc = self.adler = 0


def cached(request: Request, recipe: list[Any], write: Write) -> tuple[Report, dict[str, np.ndarray]]:
    """The report of an entry, and the bytes of each of its files. `recipe` is whatever else decides the tokens."""
    if request.cache_dir is None:
        report = Report()
        buffers: dict[str, Any] = defaultdict(io.BytesIO)
        write(buffers.__getitem__, report)
        files = {name: np.frombuffer(buffer.getbuffer(), np.uint8) for name, buffer in buffers.items()}
    else:
        report = _entry(cache_root(request.cache_dir), request, recipe, write)
        files = {path.name: _map(path) for path in Path(report.cache).iterdir()}
    for name in ("documents", "sequences"):
        if f"{name}.index" in files:
            report.index[name] = files[f"{name}.index"].view("<i8").reshape(-1, 3)
    return report, files


def _entry(root: Path, request: Request, recipe: list[Any], write: Write) -> Report:
    name = _hash([VERSION, [str(absolute(source)) for source in request.sources], recipe])
    stats = map(os.stat, request.files)
    state = _hash([list(map(str, request.files)), [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]])

    def find() -> Report | None:
        return next(filter(None, (_open(folder, state, request.seq_len) for folder in root.glob(f"{name}-*"))), None)

    if report := find():  # without the lock, since the disk may be read-only
        return report
    with writing(f"tokens to {root}, which data.cache_dir can change"):
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{name}.lock"):  # of several ranks, one tokenizes and the others wait
            for folder in root.glob(f"{name}-*"):
                if not (folder / "meta.json").exists():  # left by a killed process
                    shutil.rmtree(folder, ignore_errors=True)
            return find() or _write(root / f"{name}-{uuid.uuid4().hex[:16]}", state, write)


def _write(folder: Path, state: str, write: Write) -> Report:
    report = Report(cache=str(folder))
    folder.mkdir()
    try:
        with ExitStack() as stack:
            write(lambda name: stack.enter_context((folder / name).open("wb")), report)
        for path in folder.iterdir():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
        with (folder / "meta.json").open("w+") as meta:
            _hold(report, meta)
            json.dump([state, sizes, vars(report)], meta)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return report


def _open(folder: Path, state: str, seq_len: int) -> Report | None:
    """An entry's report, if the entry suits and is whole."""
    with suppress(OSError, ValueError, TypeError), (folder / "meta.json").open() as meta:
        its_state, sizes, fields = json.load(meta)
        report = Report(**fields | {"cache": str(folder)})
        if its_state == state and report.only_for in (0, seq_len) and report.longest <= seq_len:
            _hold(report, meta)
            if all((folder / name).stat().st_size == size for name, size in sizes.items()):
                return report
    return None


def _hold(report: Report, meta: TextIO) -> None:
    """Lock an entry for as long as its report lives."""
    with suppress(OSError):  # not every file system has locks
        fcntl.flock(meta, fcntl.LOCK_SH)
        weakref.finalize(report, os.close, os.dup(meta.fileno()))


def drop_older(entry: Path) -> None:
    """Delete what the same recipe made of other states of the files, unless a process is using it."""
    for other in entry.parent.glob(f"{entry.name.split('-')[0]}-*"):
        with suppress(OSError, ValueError), (other / "meta.json").open("r+b") as meta:
            if json.load(meta)[0] != json.loads((entry / "meta.json").read_bytes())[0]:
                fcntl.flock(meta, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other, ignore_errors=True)


def _map(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        raise OSError(f"{path} cannot be mapped into memory ({error}); set data.cache_dir to another disk") from None


def cache_root(cache_dir: str) -> Path:
    return Path(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "flatllama").expanduser()


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
