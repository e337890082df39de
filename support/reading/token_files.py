"""Files that hold token ids already: llm.c's shards, one-dimensional .npy, and nanoGPT's .bin without a header.

The ids are used as they are, and are read where they lie. The cache keeps only the result of checking them.
"""

import hashlib
import struct
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from tokenize import TokenError
from typing import Any, cast

import numpy as np

from data import Corpus
from support.reading.cache import cached
from support.reading.files import check_ids, with_progress
from support.reading.tally import Report
from support.running.messages import Mistake

LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by the magic number and the version
LLMC_HEADER = 256 * 4  # bytes: the magic number, the version, the count of ids, and zeros, all as int32
BARE_TYPES = {"uint16": "<u2", "uint32": "<u4"}
CHUNK = 2**22  # ids that are checked at once


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: np.dtype
    offset: int  # bytes before the first id
    length: int  # ids

    def read(self, start: int, stop: int) -> np.ndarray:
        """Mapped for the moment only, because a thousand shards would use up a process's open files."""
        return np.memmap(self.path, self.dtype, "r", self.offset + start * self.dtype.itemsize, (stop - start,))


@dataclass(frozen=True)
class Joined:
    """Shards end to end, which slice as one array would. Nothing is read until numpy asks for the values."""

    shards: list[Shard]
    starts: list[int]  # of each shard, among all the ids
    span: range

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> "Joined":
        return replace(self, span=self.span[part])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        ids = np.empty(len(self), dtype or np.int64)
        done = 0
        while done < len(ids):
            number = bisect_right(self.starts, self.span[done]) - 1
            start = self.span[done] - self.starts[number]
            count = min(len(ids) - done, self.shards[number].length - start)
            ids[done : done + count] = self.shards[number].read(start, start + count)
            done += count
        return ids


def open_shard(path: Path, token_dtype: str | None = None) -> Shard | None:
    """Where a file's ids lie, or None if it is not a file of ids."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(12).ljust(12, b"\0")
    magic, version, count = struct.unpack("<iii", head)
    if magic in (known for known, _ in LLMC_TYPES):
        if (magic, version) not in LLMC_TYPES:
            raise Mistake(f"{path}: version {version} of llm.c's shards is unknown; save the ids as .npy")
        shard = Shard(path, np.dtype(LLMC_TYPES[magic, version]), LLMC_HEADER, count)
    elif head.startswith(b"\x93NUMPY"):
        shape, dtype, offset = _npy_header(path)
        if len(shape) != 1 or dtype.kind not in "iu":
            return None
        shard = Shard(path, dtype, offset, shape[0])
    elif token_dtype and path.suffix.lower() == ".bin":
        dtype = np.dtype(BARE_TYPES[token_dtype])
        shard = Shard(path, dtype, 0, -(-size // dtype.itemsize))
    else:
        return None
    expected = shard.offset + shard.length * shard.dtype.itemsize
    if size != expected or shard.length < 0:
        problem = "cut short" if size < expected else "longer than its header says"
        raise Mistake(f"{path}: this shard is {problem} ({size:,} bytes, and not {expected:,}); get it again")
    return shard


def _npy_header(path: Path) -> tuple[tuple[int, ...], np.dtype, int]:
    npy = np.lib.format
    with path.open("rb") as file:
        try:
            read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read(file)
        except (ValueError, TypeError, SyntaxError, TokenError):
            raise Mistake(f"{path}: the header of this .npy file is damaged or cut short") from None
        return shape, dtype, file.tell()


def _check(shards: list[Shard], vocab_size: int, report: Report) -> str:
    """Read every id once, so that a bad one stops the run now and not days into it. Returns the fingerprint."""
    digest = hashlib.sha256()
    for shard, (path, progress) in zip(shards, with_progress([shard.path for shard in shards]), strict=True):
        for start in range(0, shard.length, CHUNK):
            ids = shard.read(start, min(start + CHUNK, shard.length))
            check_ids(ids, vocab_size, path)
            is_bare_uint16 = shard.offset == 0 and shard.dtype.itemsize == 2
            if is_bare_uint16 and len(ids) >= 64 and ids[1::2].max() <= 1 < ids[::2].max():
                raise Mistake(f"{path}: every second id is 0 or 1, so these are uint32; set data.token_dtype")
            content = ids.astype("<u2" if vocab_size <= 2**16 else "<u4").tobytes()
            digest.update(content)
            report.add(str(path), content, rows=0)
            progress(start * shard.dtype.itemsize)
        report.tokens[str(path)] = shard.length
    return digest.hexdigest()[:32]


def load_token_files(
    sources: Sequence[str],
    files: list[Path],
    vocab_size: int,
    seq_len: int,
    token_dtype: str | None = None,
    cache_dir: str = "",
    keep_old: bool = False,
) -> Corpus:
    """The ids of `files`, which are the chosen ones among `sources`, as one stream."""
    shards = [shard for file in files if (shard := open_shard(file, token_dtype))]

    def write(_folder: Path, report: Report) -> tuple[str, bool]:
        return _check(shards, vocab_size, report), False

    fingerprint, report = cached(cache_dir, sources, ["ids", vocab_size, token_dtype], files, seq_len, write, keep_old)
    *starts, total = accumulate((shard.length for shard in shards), initial=0)
    if total < 2:
        raise Mistake(f"{', '.join(sources)}: there are too few token ids to predict one from another")
    stream = cast(np.ndarray, Joined(shards, starts, range(total)))
    return Corpus(stream, np.empty((0, seq_len + 1), int), seq_len, fingerprint, report)
