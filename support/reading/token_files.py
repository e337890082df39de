"""Files that hold token ids already: llm.c's shards, one-dimensional .npy, and nanoGPT's .bin without a header.

The ids are used as they are, and are read where they lie. The cache keeps only the result of checking them.
"""

import os
import struct
import weakref
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from data import Corpus
from support.reading.cache import Create, Request, Writer, cached
from support.reading.joined import join
from support.reading.tally import Report
from support.reading.tokenizing import check_ids, id_type, with_progress
from support.running.messages import Mistake

LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by the magic number and the version
LLMC_HEADER = 256 * 4  # bytes: the magic number, the version, the count of ids, and zeros, all as int32
BARE_TYPES = {"uint16": "<u2", "uint32": "<u4"}
CHUNK = 2**22  # ids that are checked at once
MOST_OPEN = min(512, os.sysconf("SC_OPEN_MAX") // 2)  # thousands of shards would use up a process's open files


class Shard:
    """A file of ids. It is held open, so that it may be moved, deleted or replaced under a run."""

    def __init__(self, path: Path, token_dtype: str | None) -> None:
        self.path = path
        self.held = None
        with path.open("rb") as file:
            self.status = os.fstat(file.fileno())
            self.dtype, self.offset, self.length = _layout(file, path, self.status.st_size, token_dtype)
            if file.fileno() < MOST_OPEN:  # the system gives the lowest free number, so this counts the open files
                self.held = os.dup(file.fileno())
                weakref.finalize(self, os.close, self.held)
        size, expected = self.status.st_size, self.offset + self.length * self.dtype.itemsize
        if size != expected or self.length < 0:
            problem = "cut short" if size < expected else "longer than its header says"
            raise Mistake(f"{path}: this shard is {problem} ({size:,} bytes, and not {expected:,}); get it again")

    def read(self, start: int, stop: int) -> np.ndarray:
        descriptor = os.open(self.path, os.O_RDONLY) if self.held is None else os.dup(self.held)
        try:
            width = self.dtype.itemsize
            content = os.pread(descriptor, (stop - start) * width, self.offset + start * width)
            status = os.fstat(descriptor)  # afterwards, so that it vouches for what was read
        finally:
            os.close(descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise Mistake(f"{self.path} has changed since the run opened it; put the same ids back, and resume")
        return np.frombuffer(content, self.dtype)


def _layout(file: BinaryIO, path: Path, size: int, token_dtype: str | None) -> tuple[np.dtype, int, int]:
    """The type of a file's ids, the bytes before them, and their count."""
    head = file.read(12).ljust(12, b"\0")
    magic, version, count = struct.unpack("<iii", head)
    if magic in (known for known, _ in LLMC_TYPES):
        if (magic, version) not in LLMC_TYPES:
            raise Mistake(f"{path}: version {version} of llm.c's shards is unknown; save the ids as .npy")
        return np.dtype(LLMC_TYPES[magic, version]), LLMC_HEADER, count
    if head.startswith(b"\x93NUMPY"):
        file.seek(0)
        npy = np.lib.format
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        except (ValueError, TypeError, SyntaxError, TokenError):
            raise Mistake(f"{path}: the header of this .npy file is damaged or cut short") from None
        if len(shape) == 1 and dtype.kind in "iu":
            return dtype, file.tell(), shape[0]
    elif token_dtype and path.suffix.lower() == ".bin":
        dtype = np.dtype(BARE_TYPES[token_dtype])
        return dtype, 0, -(-size // dtype.itemsize)
    raise Mistake(f"{path}: token ids must be whole numbers in one dimension, and uncompressed")


def load_token_files(request: Request) -> Corpus:
    shards = [Shard(file, request.reading.token_dtype) for file in request.files]
    recipe = ["ids", request.tokenizer.vocab_size, request.reading.token_dtype]
    report, _ = cached(request, recipe, partial(_check, request, shards))
    stream = join(lambda number, start, stop: shards[number].read(start, stop), [shard.length for shard in shards])
    if len(stream) < 2:
        raise Mistake(f"{', '.join(request.sources)}: there are too few token ids to predict one from another")
    return Corpus(stream, request.seq_len, fingerprint=report.fingerprint, report=report)


def _check(request: Request, shards: list[Shard], create: Create, report: Report) -> None:
    """Read every id once, so that a bad one stops the run now and not days into it. A shard counts as a document."""
    writer = Writer(create, report, "documents", keeps_ids=False)
    for shard, (path, progress) in zip(shards, with_progress(request.files), strict=True):
        for start in range(0, shard.length, CHUNK):
            ids = shard.read(start, min(start + CHUNK, shard.length))
            check_ids(ids, request.tokenizer.vocab_size, path)
            is_bare_uint16 = shard.offset == 0 and shard.dtype.itemsize == 2
            if is_bare_uint16 and len(ids) >= 64 and ids[1::2].max() <= 1 < ids[::2].max():
                raise Mistake(f"{path}: every second id is 0 or 1, so these are uint32; set data.token_dtype")
            ids = ids.astype(id_type(request.tokenizer))
            writer.add(str(path), ids, ids, closes=start + CHUNK >= shard.length)
            progress(start * shard.dtype.itemsize)
    report.fingerprint = writer.hash_of_all.hexdigest()[:32]
