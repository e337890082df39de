"""The ranks: how they meet in a step, wait for each other's file work, compare their inputs, and stop together.

Whatever the hosts tell each other goes through a gloo group. NCCL's watchdog would end the job after ten minutes, which
is less than saving or exporting a large model can take, and its collectives allocate GPU memory outside torch's cache.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from support.running.messages import UserError, say

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]

Result = TypeVar("Result")


def job_began() -> float:
    """By time.monotonic. torchrun starts its workers again after a failure, so there its own age counts."""
    status = Path(f"/proc/{os.getppid()}/stat")
    if "TORCHELASTIC_RUN_ID" not in os.environ or not status.exists():
        return time.monotonic()
    since_boot = int(status.read_text().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - (time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot)


@dataclass
class World:
    """This process among those that torchrun started."""

    device: torch.device
    rank: int = 0
    size: int = 1
    began: float = field(default_factory=job_began)
    signal_seen: int = 0  # by this rank alone, until `agree` tells the others
    stop_signal: int = 0  # the one that all ranks know of
    last_met: float = 0.0

    def to_device(self, array: np.ndarray | Tensor | list[int]) -> Tensor:
        if self.device.type == "cuda":  # from pinned memory, the host does not wait for the copy
            return torch.as_tensor(array).pin_memory().to(self.device, non_blocking=True)
        return torch.as_tensor(array, device=self.device)

    def sum(self, value: Tensor) -> Tensor:
        """Over the ranks, by an all-reduce. The result stays on the device, so the host does not wait."""
        if self.size == 1:
            return value
        total = value.detach().clone()
        dist.all_reduce(total)
        return total

    def mean(self, value: Tensor) -> Tensor:
        return self.sum(value) / self.size

    def add_up(self, *values: Tensor) -> list[float]:
        """The sum of each over the ranks, as a number, for which the host waits until the device has caught up."""
        totals = self.sum(torch.stack(values))
        self.last_met = time.monotonic()
        return totals.tolist()

    def on_any_rank(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is set on any rank. This goes from host to host, and waits for no GPU."""
        counts = np.array(flags, np.int32)
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(counts), group=patient_group())
        self.last_met = time.monotonic()
        return [count > 0 for count in counts.tolist()]

    def agree(self, must_save: bool, must_stop: bool) -> tuple[bool, bool]:
        """Each rank has a clock and signals of its own. If one must save or stop, all do."""
        seen = [self.signal_seen == number for number in STOP_SIGNALS]
        must_save, must_stop, *seen = self.on_any_rank(must_save, must_stop, *seen)
        if any(seen):
            self.stop_signal = STOP_SIGNALS[seen.index(True)]
        return must_save, must_stop or any(seen)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """A UserError on one rank is raised on all, so that they can save together. As `together`, but quicker."""
        error = None
        try:
            yield
        except UserError as raised:
            error = raised
        (has_failed,) = self.on_any_rank(error is not None)
        if has_failed:
            together(lambda: error)

    @contextmanager
    def reporting_stalls(self, minutes: float) -> Iterator[None]:
        """Whenever the ranks have not met for so long, each says where it is. That stops nothing."""
        is_over = threading.Event()
        if self.size > 1:
            threading.Thread(target=self._watch, args=(60 * minutes, is_over), daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _watch(self, seconds: float, is_over: threading.Event) -> None:
        while not is_over.wait(seconds):
            if time.monotonic() - self.last_met > seconds:
                main_frame = sys._current_frames()[threading.main_thread().ident or 0]
                innermost = reversed(traceback.extract_stack(main_frame)[-5:])
                places = [f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})" for frame in innermost]
                say(f"note: rank {self.rank} has waited {seconds:g} s in {' < '.join(places)}", from_any_rank=True)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Each of STOP_SIGNALS becomes a request to stop after the step."""

        def on_signal(number: int, _: object) -> None:
            if self.signal_seen and number == signal.SIGINT and self.size == 1:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
            self.signal_seen = number

        with ExitStack() as stack:
            for number in STOP_SIGNALS:
                is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not is_nohup and threading.current_thread() is threading.main_thread():
                    previous = signal.signal(number, on_signal)
                    stack.callback(signal.signal, number, previous)
            yield


def patient_group() -> dist.ProcessGroup | None:
    """The gloo group, which waits for a day."""
    return _gloo_twin(dist.group.WORLD) if dist.is_initialized() else None


@cache
def _gloo_twin(_world: object) -> dist.ProcessGroup:
    is_fake = dist.get_backend() == "fake"  # as when one GPU rehearses the part of rank 0, with no others to meet
    return dist.new_group(backend="fake" if is_fake else "gloo", timeout=timedelta(hours=24))


def together(work: Callable[[], Result]) -> list[Result]:
    """The result of each rank's work(). If one rank raises or returns an error, all raise it, so that none hangs."""
    mine: Result | Exception
    try:
        mine = work()
    except (OSError, ValueError, MemoryError) as error:
        mine = error
    outcomes = [mine]
    if dist.is_initialized():
        outcomes *= dist.get_world_size()
        dist.all_gather_object(outcomes, mine, group=patient_group())
        outcomes[dist.get_rank()] = mine  # the original, which knows where it was raised
    results = []
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, Exception):
            vars(outcome).setdefault("rank", rank)
            raise outcome
        results.append(outcome)
    return results


def is_rank_zero() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def on_rank_zero(work: Callable[[], Result]) -> Result:
    """The other ranks wait, and get the result or the error too."""
    results = together(lambda: work() if is_rank_zero() else None)
    return cast(Result, results[0])


def my_share(items: list[Result]) -> list[Result]:
    return items[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else items


def check_agreement(facts: Mapping[str, object]) -> None:
    """Ranks that started from different files or settings would train together, and never notice."""
    first, *others = together(lambda: facts)
    for rank, theirs in enumerate(others, 1):
        for name in {**first, **theirs}:
            if theirs.get(name) != first.get(name):
                raise UserError(
                    f"rank {rank} differs from rank 0 in {name}; give every node the same command and files"
                )
