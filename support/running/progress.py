"""What happens between two steps: validating, logging, saving, sampling, and stopping on a signal or on time."""

import math
import sys
import time

from support.running import hardware, memory, summary
from support.running.assemble import Run
from support.running.metrics import Metrics
from support.running.run_folder import RunFolder

SLOW_DISK = 100e6  # bytes a second, to guess the time of a save before there has been one


def is_due(run: Run, step: int, every: int) -> bool:
    return step == run.steps or (every > 0 and step % every == 0)


class Progress:
    def __init__(self, run: Run, folder: RunFolder, metrics: Metrics) -> None:
        self.run = run
        self.folder = folder
        self.metrics = metrics
        self.has_stopped = False
        self.flops_per_token = run.model.flops_per_token(run.config.data.seq_len)
        self.peak_flops = run.world.size * hardware.peak_flops(run.world.device, run.model.compute_dtype)
        tokens_per_step = run.config.train.batch_size * run.train_data.token_count / len(run.train_data)
        self.tokens = folder.info.get("tokens", round(folder.step * tokens_per_step))
        self.first_step = folder.step + 1
        self.step_began = time.monotonic()
        self.run_began = self.step_began - folder.info.get("seconds", 0.0)  # as if it had never stopped
        self.save_seconds = 1 + memory.checkpoint_bytes(run.config, run.model) / SLOW_DISK
        self.longest_pause = 0.0
        self._watch_clock(step_seconds=0.0)

    def record(self, step: int, tokens: int, row: dict[str, float]) -> None:
        """`row` is what the step has measured."""
        step_ended = time.monotonic()
        step_seconds = step_ended - self.step_began
        self.metrics.count_step(row.get("loss"), tokens, step_seconds)
        self.tokens += tokens
        self._attend_to(step, row | {"tokens": self.tokens, "seconds": round(step_ended - self.run_began, 3)})
        self.step_began = time.monotonic()
        self.longest_pause = max(self.longest_pause, self.step_began - step_ended)
        self._watch_clock(0.0 if step == self.first_step else step_seconds)  # the first has the compiler's time in it

    def _attend_to(self, step: int, row: dict[str, float]) -> None:
        run = self.run
        settings = run.config.train
        is_saved = is_due(run, step, settings.checkpoint_every) or is_due(run, step, settings.keep_every)
        is_hurried = self._must_stop(step)
        if (is_saved or is_due(run, step, settings.eval_every)) and len(run.val_data) and not is_hurried:
            row |= summary.validate(run)
        health = row.get("val_loss")
        if is_saved and health is None and not is_hurried and not run.private:
            health = summary.training_loss(run)
        if health is not None and not math.isfinite(health):
            raise FloatingPointError(f"the loss is not finite after step {step}")

        self.has_stopped = self._must_stop(step)  # a signal may have come during validation
        if is_saved or self.has_stopped or "val_loss" in row or is_due(run, step, settings.log_every):
            row |= self.metrics.speed(self.flops_per_token, self.peak_flops)
            self.metrics.log(step, row | {"peak_memory_mb": hardware.peak_memory_mb(run.world.device)})
        if is_saved or self.has_stopped:
            self._save(step, row, health)
        if self.has_stopped:
            self.metrics.say(f"Stopped and saved after step {step}. The same command resumes.")
            if run.world.stop_signal != hardware.OUT_OF_TIME:
                sys.exit(128 + run.world.stop_signal)
        elif settings.sample_tokens and is_due(run, step, settings.sample_every):
            self.metrics.say(f"--- sample after step {step} ---\n{summary.sample(run)}\n---")

    def _must_stop(self, step: int) -> bool:
        return bool(self.run.world.stop_signal) and step < self.run.steps

    def _save(self, step: int, row: dict[str, float], health: float | None) -> None:
        """`health` is the loss of the weights that are saved, which tells whether a run can come back to them."""
        if health is not None and health > 0.999 * math.log(self.run.model.config.vocab_size):  # it only guesses
            health = None
        began = time.monotonic()
        facts = {key: row.get(key) for key in ("val_loss", "lr", "tokens", "seconds")}
        self.folder.save(step, self.run.model, self.run.optimizer, health=health, **facts)
        self.save_seconds = 1 + 1.5 * (time.monotonic() - began)

    def _watch_clock(self, step_seconds: float) -> None:
        """Make the next step the last, unless there is time for it, for a pause, for one more step and for a save."""
        world = self.run.world
        limit = 60 * self.run.config.train.max_minutes
        needed = 2 * step_seconds + self.longest_pause + self.save_seconds
        if limit and time.monotonic() - world.started + needed > limit and not world.signal_seen:
            world.signal_seen = hardware.OUT_OF_TIME  # the other ranks hear of it in that step
