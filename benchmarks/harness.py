"""Contenders side by side: each in a process of its own, so that peak memory is its own, and timed in turns."""

import atexit
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from support.running import hardware
from support.running.coordination import World

if TYPE_CHECKING:
    from train import Method, Run

ROOT = Path(__file__).resolve().parent.parent
DEVICE = hardware.choose_device()
# Does some work, and returns how much (tokens, examples or weights), or how much and in how many seconds.
Work = Callable[[], float | tuple[float, float]]
DEFAULTS: dict[str, object] = {
    "data.train": "@stdlib",
    "train.steps": 10**6,
    "train.device": DEVICE.type,
    "train.recipe": "uniform",  # AdamW and no biases, as the peers have
}


@dataclass
class Result:
    warm_up_s: float
    rates: list[float] = field(default_factory=list)
    memory_mb: float = 0.0

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def _ratios(self, other: "Result") -> list[float]:
        return [mine / theirs for mine, theirs in zip(self.rates, other.rates, strict=True)]

    def times(self, other: "Result") -> float:
        """The median of the ratios in each round, which a slow minute on the machine leaves alone."""
        return statistics.median(self._ratios(other))

    def against(self, other: "Result") -> str:
        """That median, and the lowest and the highest round."""
        if other is self:
            return "1"
        ratios = self._ratios(other)
        return f"{self.times(other):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _serve(prepare: Callable[[], Work], pipe: Connection) -> None:
    logging.disable(logging.WARNING)
    work = prepare()
    while (seconds := pipe.recv()) is not None:
        done = spent = 0.0
        while not done or spent < seconds:
            started = time.perf_counter()
            amount = work()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            amount, took = amount if isinstance(amount, tuple) else (amount, time.perf_counter() - started)
            done += amount
            spent += took
        pipe.send((done / spent, hardware.peak_memory_mb(DEVICE)))


def race(contenders: dict[str, Callable[[], Work]], rounds: int = 5, seconds: float = 2.0) -> dict[str, Result]:
    """Warm each contender up, with an empty compiler cache. Then let them take turns of at least `seconds`."""
    context = multiprocessing.get_context("spawn")
    pipes = {}
    results = {}
    print(f"{hardware.describe(DEVICE)}, torch {torch.__version__}", flush=True)
    scratch = tempfile.TemporaryDirectory()
    for number, (name, prepare) in enumerate(contenders.items()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch.name}/{number}"
        started = time.perf_counter()
        pipes[name], far_end = context.Pipe()
        context.Process(target=_serve, args=(prepare, far_end)).start()
        far_end.close()
        atexit.register(pipes[name].close)  # if one contender dies, the others must not wait for ever
        pipes[name].send(0)
        pipes[name].recv()
        results[name] = Result(time.perf_counter() - started)
        print(f"{name} took {results[name].warm_up_s:.0f} s to warm up", flush=True)
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(seconds)
            rate, results[name].memory_mb = pipe.recv()
            results[name].rates.append(rate)
            print(f"{name}: {rate:.4g} a second", file=sys.stderr)
    for pipe in pipes.values():
        pipe.send(None)
    for child in context.active_children():
        child.join()
    scratch.cleanup()
    return results


def table(*rows: Sequence[object]) -> None:
    """In Markdown. The first row is the header."""
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in settings.items()]


def our_run(settings: Mapping[str, object], world: World | None = None, method: "Method | None" = None) -> "Run":
    """What train.py sets up for these settings, ready for its first step."""
    import config  # here, so that a peer's process does not pay for them in memory
    import train
    from support.running.resolve import resolve

    world = world or World(DEVICE, 0, 1)
    given = config.parse(flags(DEFAULTS | dict(settings)))
    resolved, plan = resolve(given, None, world.size, world.device, method or train.Method())
    return train.set_up(resolved, plan, world)


def our_training(settings: Mapping[str, object]) -> Callable[[], float]:
    """The step of train.py itself, reading its batch included."""
    import train

    run = our_run(settings)
    train_step = train.with_techniques(run, train.train_step)
    steps = count(1)

    def work() -> float:
        step = next(steps)
        train.set_learning_rate(run, step)
        return float(train_step(run, step)["tokens"])

    return work


os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
