"""A run's time: how fast it goes, when it must save, and when it must stop."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from config import Config
from model import Model
from support.running import hardware, memory
from support.running.coordination import World

SLOW_DISK = 100e6  # bytes a second, to guess the time of a save before there has been one


def job_began() -> float:
    """By time.monotonic. torchrun starts its workers again after a failure, so there its own age counts."""
    status = Path(f"/proc/{os.getppid()}/stat")
    if "TORCHELASTIC_RUN_ID" not in os.environ or not status.exists():
        return time.monotonic()
    since_boot = int(status.read_text().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - (time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot)


class Clock:
    """`before` is the manifest of the checkpoint that the run goes on from, if any."""

    def __init__(self, config: Config, world: World, model: Model, began: float, before: dict[str, Any]) -> None:
        self.world = world
        self.is_private = config.privacy.is_on  # then tokens and times would show when a long example was drawn
        self.deadline = began + 60 * (config.train.max_minutes or math.inf)
        self.save_period = 60 * (config.train.checkpoint_minutes or math.inf)
        peak_flops = world.size * hardware.peak_flops(world.device, model.compute_dtype)
        self.peak_rate = peak_flops / model.flops_per_token(config.seq_len)
        self.tokens = before.get("tokens") or before.get("step", 0) * config.train.batch_size * config.seq_len
        self.step_began = self.step_ended = self.saved = time.monotonic()
        self.run_began = self.step_began - (before.get("seconds") or 0.0)  # as if it had never stopped
        self.save_seconds = 1 + memory.checkpoint_bytes(config, model) / SLOW_DISK
        self.longest_pause = 0.0  # between two steps, to validate and sample
        self.steps_taken = 0
        self.new_tokens = 0  # this and `new_seconds` count since the last call of `speed`
        self.new_seconds = 0.0

    def start_step(self) -> None:
        """The ranks look at these times as the step ends, and go on only if there is time for another."""
        now = time.monotonic()
        self.longest_pause = max(self.longest_pause, now - self.step_ended)
        step_seconds = self.step_ended - self.step_began if self.steps_taken > 1 else 0  # the first one compiles
        self.world.stop_at = self.deadline - step_seconds - self.longest_pause - self.save_seconds
        self.world.save_at = self.saved + self.save_period - step_seconds
        self.step_began = now

    def end_step(self, tokens: int) -> None:
        self.step_ended = time.monotonic()
        self.steps_taken += 1
        self.tokens += tokens
        self.new_tokens += tokens
        self.new_seconds += self.step_ended - self.step_began

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.saved = time.monotonic()
        self.save_seconds = 1 + 1.5 * (self.saved - began)

    def totals(self) -> dict[str, float]:
        return {} if self.is_private else {"tokens": self.tokens, "seconds": round(self.step_ended - self.run_began, 3)}

    def speed(self) -> dict[str, float]:
        """Over the steps since the last call. The pauses between them do not count."""
        if self.is_private:
            return {}
        rate = self.new_tokens / self.new_seconds
        self.new_tokens = 0
        self.new_seconds = 0.0
        peak_memory = hardware.peak_memory_mb(self.world.device)
        return {"tokens_per_s": rate, "mfu": rate / self.peak_rate, "peak_memory_mb": peak_memory}
