"""What a run logs: a progress bar and metrics.jsonl always, TensorBoard and wandb on request."""

import io
import json
import math
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from config import Config
from support.running.messages import require, say, writing

VERSION = 1  # of metrics.jsonl; its first row says so
Row = dict[str, Any]
IN_STATUS = {
    "loss": "loss {:.3f}",
    "tokens_per_s": "{:,.0f} tok/s",
    "mfu": "MFU {:.0%}",
    "peak_memory_mb": "{:,.0f} MB",
    "epsilon": "ε {:.2f}",
}


class Log(ExitStack):
    """With `folder=None` it writes nothing, as on all ranks but the first."""

    def __init__(self, folder: Path | None, config: Config, first_step: int, steps: int) -> None:
        super().__init__()
        self.is_private = config.privacy.is_on  # then even the time of a row could tell which examples were drawn
        self.file = self.board = self.wandb = None
        self.unsent: list[Row] = []
        if folder:
            self.file = self.enter_context((folder / "metrics.jsonl").open("ab", buffering=0))
        if folder and config.train.tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = self.enter_context(writer(folder / "tensorboard", purge_step=first_step + 1))
        if folder and config.train.wandb_project:
            self._start_wandb(folder, config)
        self.callback(self._send)
        # On a terminal the bar redraws itself. In a log file it is printed as a line, each time that we log.
        self.is_live = sys.stderr.isatty()
        layout = "step {n}/{total} {bar}{postfix}" if self.is_live else "step {n}/{total}{postfix}"
        layout += "" if self.is_private else ", {remaining} left"
        screen = sys.stderr if self.is_live else io.StringIO()
        options = {"dynamic_ncols": True} if self.is_live else {"delay": 1e9}
        self.bar = self.enter_context(tqdm(total=steps, initial=first_step, file=screen, bar_format=layout, **options))

    def _start_wandb(self, folder: Path, config: Config) -> None:
        id_file = folder / "wandb_id"  # a resumed run goes on under the same id
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex[:12])
        self.wandb = run = require("wandb").init(
            project=config.train.wandb_project,
            name=folder.name,
            dir=folder,
            config=config.flat(),
            id=id_file.read_text(),
            resume="allow",
            settings={"x_disable_stats": True, "console": "off"} if self.is_private else None,
        )
        run.define_metric("*", step_metric="step")  # on its own axis, wandb drops the steps that a resume repeats
        self.push(lambda error, *_: run.finish(exit_code=int(error is not None)))

    def write(self, step: int, values: Row) -> None:
        status = [form.format(values[key]) for key, form in IN_STATUS.items() if key in values]
        self.bar.set_postfix_str(", ".join(status), refresh=False)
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
            for key in row.keys() - {"step"} if self.board else ():
                self.board.add_scalar(key, row[key], row["step"])
        self.unsent.clear()


def _append(file: Any, row: Row) -> None:
    version = {} if file.tell() else {"version": VERSION}
    with writing(file.name):
        file.write(json.dumps(row | version).encode() + b"\n")


def read_metrics(path: Path) -> list[Row]:
    """The rows of a metrics.jsonl, without the half line that a killed run may leave."""
    with path.open("rb") as file:
        return [row for row in map(_parse, file) if row]


def _parse(line: bytes) -> Row | None:
    with suppress(ValueError, RecursionError):
        row = json.loads(line)
        return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
    return None


def rewind(source: Path, target: Path, step: int, last_row: Row | None) -> None:
    """Make `target` the log `source` as it stood at a checkpoint, so that each step is in it once.

    A resume moves the later rows to metrics.undone.jsonl. A run logs a step after saving it, so if it was killed in
    between, the checkpoint's `last_row` fills the gap.
    """
    lines = source.read_bytes().splitlines(keepends=True) if source.exists() else []
    steps = ((_parse(line) or {}).get("step", math.inf) if line.endswith(b"\n") else math.inf for line in lines[::-1])
    count = next((len(lines) - i for i, logged in enumerate(steps) if logged <= step), 0) if step else 0
    with writing(target), target.open("ab", buffering=0) as file:
        if source != target:
            file.truncate(0)
            file.write(b"".join(lines[:count]))
        elif lines[count:]:
            with target.with_suffix(".undone.jsonl").open("ab") as undone:
                undone.write(b"".join(lines[count:]) + b"\n")  # after half a line, perhaps
            file.truncate(sum(map(len, lines[:count])))
        if last_row and not (count and json.loads(lines[count - 1])["step"] == step):
            _append(file, {"step": step} | last_row)
