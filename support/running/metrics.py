"""What a run logs, and its clock. A progress bar and metrics.jsonl always; TensorBoard and wandb on request."""

import io
import json
import math
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from config import Config
from model import Model
from support.running import hardware
from support.running.coordination import World
from support.running.messages import require, say, writing

VERSION = 1  # of metrics.jsonl; its first row says so
SLOW_DISK = 100e6  # bytes a second, to guess the time of a save before there has been one
STATUS = {"loss": "loss {:.3f}", "tokens_per_s": "{:,.0f} tok/s", "mfu": "MFU {:.0%}", "epsilon": "ε {:.2f}"}
Row = dict[str, Any]


class Clock:
    """How fast a run goes, and when it must save or stop. `stored` is the manifest that it goes on from, if any."""

    def __init__(self, config: Config, world: World, model: Model, checkpoint_bytes: float, stored: Row) -> None:
        self.config = config
        self.world = world
        peak_flops = world.size * hardware.peak_flops(world.device, model.compute_dtype)
        self.peak_rate = peak_flops / model.flops_per_token(config.seq_len)
        self.tokens = stored.get("tokens") or stored.get("step", 0) * config.train.batch_size * config.seq_len
        self.first_began = self.step_began = self.step_ended = self.saved = time.monotonic()
        self.run_began = self.step_began - (stored.get("seconds") or 0.0)  # as if it had never stopped
        self.save_seconds = checkpoint_bytes / SLOW_DISK
        self.longest_pause = 0.0  # between two steps, to validate and sample
        self.unlogged: list[tuple[int, float]] = []  # each step's tokens and seconds

    def start_step(self) -> None:
        """The ranks look at these times as the step ends, and go on only if there is time for another."""
        now = time.monotonic()
        self.longest_pause = max(self.longest_pause, now - self.step_ended)
        step_seconds = self.step_ended - self.step_began if self.step_began > self.first_began else 0
        deadline = self.world.began + 60 * (self.config.train.max_minutes or math.inf)
        self.world.stop_at = deadline - step_seconds - self.longest_pause - 1.5 * self.save_seconds - 1
        self.world.save_at = self.saved + 60 * (self.config.train.checkpoint_minutes or math.inf) - step_seconds
        self.step_began = now

    def end_step(self, tokens: int) -> None:
        self.step_ended = time.monotonic()
        self.tokens += tokens
        self.unlogged.append((tokens, self.step_ended - self.step_began))

    def end_save(self, began: float) -> None:
        self.saved = time.monotonic()
        self.save_seconds = self.saved - began

    def totals(self) -> Row:
        if self.config.privacy.is_on:  # tokens and times would show when a long example was drawn
            return {}
        return {"tokens": self.tokens, "seconds": round(self.step_ended - self.run_began, 3)}

    def speed(self) -> Row:
        """Over the steps since the last call. The pauses between them do not count."""
        rate = sum(tokens for tokens, _ in self.unlogged) / sum(seconds for _, seconds in self.unlogged)
        self.unlogged.clear()
        memory = hardware.peak_memory_mb(self.world.device)
        row = {"tokens_per_s": rate, "mfu": rate / self.peak_rate, "peak_memory_mb": memory}
        return {} if self.config.privacy.is_on else row


class Log(ExitStack):
    """With `folder=None` it writes nothing, as on all ranks but the first."""

    def __init__(self, folder: Path | None, config: Config, first_step: int, steps: int) -> None:
        super().__init__()
        self.is_private = config.privacy.is_on  # then even the time of a row could tell which examples were drawn
        self.board = self.wandb = None
        self.unsent: list[Row] = []
        self.file = folder and self.enter_context((folder / "metrics.jsonl").open("ab", buffering=0))
        if folder and config.train.tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = self.enter_context(writer(folder / "tensorboard", purge_step=first_step + 1))
        if folder and config.train.wandb_project:
            self._start_wandb(folder, config)
        self.callback(self._send)
        # On a terminal the bar redraws itself. In a log file it is printed as a line, each time that we log.
        self.is_live = folder and sys.stderr.isatty()
        layout = "step {n}/{total} {bar}{postfix}" if self.is_live else "step {n}/{total}{postfix}"
        layout += "" if self.is_private else ", {remaining} left"
        options = {"dynamic_ncols": True} if self.is_live else {"file": io.StringIO(), "delay": 1e9}
        self.bar = self.enter_context(tqdm(total=steps, initial=first_step, bar_format=layout, **options))

    def _start_wandb(self, folder: Path, config: Config) -> None:
        id_file = folder / "wandb_id"  # a resumed run goes on under the same id
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex[:12])
        names = {"project": config.train.wandb_project, "name": folder.name, "id": id_file.read_text()}
        quiet = {"x_disable_stats": True, "console": "off"} if self.is_private else None
        self.wandb = run = require("wandb").init(
            dir=folder, config=config.flat(), resume="allow", settings=quiet, **names
        )
        run.define_metric("*", step_metric="step")  # on its own axis, wandb drops the steps that a resume repeats
        self.push(lambda error, *_: run.finish(exit_code=int(error is not None)))

    def write(self, step: int, values: Row) -> None:
        self.bar.set_postfix_str(", ".join(STATUS[key].format(values[key]) for key in STATUS if key in values), False)
        self.bar.update(step - self.bar.n)
        if step and not self.is_live:
            say(str(self.bar))
        if "val_loss" in values:
            say(f"step {step}: validation loss {values['val_loss']:.4f}, {values['val_bpb']:.4f} bits per byte")
        if self.file:
            _append(self.file, {"step": step} | values)
        self.unsent.append({"step": step} | values)
        if not self.is_private:
            self._send()

    def _send(self) -> None:
        for row in self.unsent:
            if self.wandb:
                self.wandb.log(row)
            if self.board:
                for key in row.keys() - {"step"}:
                    self.board.add_scalar(key, row[key], row["step"])
        self.unsent.clear()


def _append(file: Any, row: Row) -> None:
    with writing(file.name):
        file.write(json.dumps(row if file.tell() else row | {"version": VERSION}).encode() + b"\n")


def read_metrics(path: Path) -> list[Row]:
    """The rows of a metrics.jsonl, without the half line that a killed run may leave."""
    return [row for row in map(_parse, path.read_bytes().splitlines()) if row]


def _parse(line: bytes) -> Row:
    with suppress(ValueError, RecursionError):
        row = json.loads(line)
        return row if isinstance(row, dict) and isinstance(row.get("step"), int) else {}
    return {}


def rewind(source: Path, target: Path, step: int, last_row: Row | None) -> None:
    """Make `target` the log `source` as it stood at a checkpoint, so that each step is in it once.

    A resume moves the later rows to metrics.undone.jsonl. A run logs a step after saving it, so if it was killed in
    between, the checkpoint's `last_row` fills the gap.
    """
    lines = source.read_bytes().splitlines(keepends=True) if source.exists() else []
    undone = []
    while lines and not (step and lines[-1].endswith(b"\n") and _parse(lines[-1]).get("step", math.inf) <= step):
        undone.append(lines.pop())
    with writing(target), target.open("ab", buffering=0) as file:
        if source != target:
            file.truncate(0)
            file.write(b"".join(lines))
        elif undone:
            with target.with_suffix(".undone.jsonl").open("ab") as other:
                other.write(b"".join(undone[::-1]) + b"\n")  # after half a line, perhaps
            file.truncate(sum(map(len, lines)))
        if last_row and not (lines and _parse(lines[-1])["step"] == step):
            _append(file, {"step": step} | last_row)
