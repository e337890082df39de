"""How ranks wait for each other outside a step: for file work, to compare their inputs, and when one has stalled.

Such waits go through a gloo group of their own. NCCL's watchdog would end the job after ten minutes, which is less
than saving or exporting a large model can take, and its collectives allocate GPU memory outside torch's cache.
"""

import os
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from support.running.messages import Mistake

PATIENCE = timedelta(hours=24)
T = TypeVar("T")


def patient_group() -> Any:
    """All the ranks, or None in a single process."""
    return _gloo_twin(dist.group.WORLD) if dist.is_initialized() else None


@cache
def _gloo_twin(_world: object) -> Any:
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def together(work: Callable[[int, int], T]) -> list[T]:
    """Every rank's work(rank, ranks). If one rank meets an error in its files, all raise it, so that none hangs."""
    if not dist.is_initialized():
        return [work(0, 1)]
    results: list[Any] = [None] * dist.get_world_size()
    try:
        mine: Any = work(dist.get_rank(), len(results))
    except (OSError, ValueError, MemoryError) as error:
        mine = error
    dist.all_gather_object(results, mine, group=patient_group())
    results[dist.get_rank()] = mine  # the original, which knows where it was raised
    for rank, result in enumerate(results):
        if isinstance(result, Exception):
            vars(result).setdefault("rank", rank)
            raise result
    return results


def on_first_rank(work: Callable[[], T]) -> T:
    return together(lambda rank, _: None if rank else work())[0]  # type: ignore[return-value]


def leaders_first(work: Callable[[], T]) -> T:
    """This rank's own work(). The first rank of each node goes ahead, so that the others find its caches filled."""
    mine: list[T] = []

    def attempt(rank: int, for_leaders: bool) -> None:
        is_leader = int(os.environ.get("LOCAL_RANK", rank)) == 0 or not dist.is_initialized()
        if is_leader == for_leaders:
            mine.append(work())

    together(lambda rank, _: attempt(rank, for_leaders=True))
    together(lambda rank, _: attempt(rank, for_leaders=False))
    return mine[0]


def check_agreement(facts: dict[str, Any]) -> None:
    """Ranks that started from different files or settings would train together, and never notice."""
    first, *others = together(lambda *_: facts)
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            if theirs.get(name) != first.get(name):
                raise Mistake(
                    f"rank {rank} differs from rank 0 in {name}; give every node the same command and the same files"
                )


def check_shared(folder: Path) -> None:
    """Ranks that each saw a disk of their own would train until the first save, and only then fail."""
    mark = on_first_rank(lambda: Path(tempfile.mkdtemp(prefix=".shared", dir=folder)))
    is_seen = together(lambda *_: folder.is_dir() and mark.name in os.listdir(folder))
    on_first_rank(mark.rmdir)
    if not all(is_seen):
        raise OSError(f"rank {is_seen.index(False)} does not see {folder}; put train.out_dir on a shared disk")


@contextmanager
def watching_for_stalls(folder: Path, seconds: float, progress: Callable[[], int]) -> Iterator[None]:
    """If progress() has stood still for `seconds`, say where each rank is. It tells, and stops nothing."""
    is_over = threading.Event()
    watched = threading.get_ident()

    def watch() -> None:
        seen = progress()
        due = time.monotonic() + seconds
        while not is_over.wait(seconds / 20):
            if progress() != seen:
                seen = progress()
                due = time.monotonic() + seconds
            elif time.monotonic() > due:
                due = float("inf")  # once for each stall
                with suppress(OSError):
                    _report_stall(folder, seconds, _whereabouts(watched), is_over)

    if dist.is_initialized():
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _whereabouts(thread: int) -> str:
    """The innermost line of ours that the thread is in."""
    files = set(Path(__file__).resolve().parent.glob("*.py"))
    stack = traceback.extract_stack(sys._current_frames()[thread])
    ours = [frame for frame in stack if Path(frame.filename).resolve() in files]
    frame = (ours or stack)[-1]
    return f"in {frame.name} ({Path(frame.filename).name}:{frame.lineno})"


def _report_stall(folder: Path, seconds: float, whereabouts: str, is_over: threading.Event) -> None:
    """Collectives may be what hangs, so the ranks answer a roll call by leaving a file in the run's folder."""
    files = [folder / f".waiting-{rank}" for rank in range(dist.get_world_size())]
    mine = files[dist.get_rank()]
    mine.write_text(whereabouts)
    try:
        if is_over.wait(seconds / 5):
            return
        answered = [file for file in files if file.exists()]
        if mine == answered[0]:
            ranks_at = defaultdict(list)
            for rank, file in enumerate(files):
                ranks_at[file.read_text() if file in answered else "does not answer"].append(str(rank))
            lines = "".join(f"\n  rank {', '.join(ranks)}: {place}" for place, ranks in ranks_at.items())
            headline = (
                f"warning: no step has ended for {seconds:g} seconds. A rank that stands apart holds up the rest:"
            )
            os.write(2, f"{headline}{lines}\n".encode())  # sys.stderr is silenced on all ranks but the first
        is_over.wait(seconds / 5)  # until the slowest has looked too
    finally:
        mine.unlink(missing_ok=True)
