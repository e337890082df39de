"""What tokenizing text, examples and token files have in common."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from support.running.messages import Mistake, as_mistake
from tokenizer import Tokenizer

WORKERS = min(32, os.cpu_count() or 1)
SAMPLE = 2048  # characters of each block of text that must come back from their ids


def in_order(pool: Executor, work: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
    """As pool.map, but it reads no further ahead than the workers can use."""
    running: deque[Future[Any]] = deque()
    for job in jobs:
        running.append(pool.submit(work, job))
        if len(running) > 2 * WORKERS:
            yield running.popleft().result()
    yield from (future.result() for future in running)


def with_progress(files: list[Path], is_private: bool = False) -> Iterator[tuple[Path, Callable[[int], object]]]:
    """Each file, with a function that is told how many of its bytes are read, and moves one bar over them all."""
    total = sum(file.stat().st_size for file in files)
    interval = 0.1 if sys.stderr.isatty() else 10  # spare a log file
    done = 0
    style: Any = {"desc": "tokenizing", "unit": "B", "unit_scale": True, "delay": 1, "mininterval": interval}
    with tqdm(total=total, disable=is_private, **style) as bar:
        for file in files:
            yield file, lambda read: bar.update(done + read - bar.n)  # noqa: B023
            done += file.stat().st_size


def check_lossless(tokenizer: Tokenizer, texts: list[str], file: str) -> None:
    """A model can never write what its tokenizer drops, such as line breaks or capitals."""
    text = " ".join(filter(None, map(str.strip, texts)))
    if len(text) > SAMPLE:
        text = " ".join(text[at : at + SAMPLE // 8].strip() for at in range(0, len(text), len(text) // 8 + 1))
    with as_mistake(file):
        lost = tokenizer.loses(text)
    if lost:
        raise Mistake(
            f"{file}: the tokenizer loses {lost}, so the model would never see this text as it is. Choose another "
            "data.tokenizer, or accept that with --data.allow_lossy_tokenizer true"
        )


def check_ids(ids: np.ndarray, vocab_size: int, where: object) -> None:
    if ids.min() < 0 or ids.max() >= vocab_size:
        outside = ids[(ids < 0) | (ids >= vocab_size)]
        advice = "set data.tokenizer to the tokenizer that made these ids"
        raise Mistake(f"{where}: token id {outside[0]} is outside 0 to {vocab_size - 1}; {advice}")


def id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
