"""What a run logs. A progress bar and metrics.jsonl always; TensorBoard and wandb on request."""

import io
import json
import math
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from config import Config
from support.running.messages import require, say, writing

VERSION = 1  # of metrics.jsonl; its first record says so
STATUS = {  # what the progress bar shows, if a step gives it
    "loss": "loss {:.3f}",
    "margin": "margin {:.3f}",
    "wins": "wins {:.0%}",
    "reward": "reward {:.3f}",
    "tokens_per_s": "{:,.0f} tok/s",
    "mfu": "MFU {:.0%}",
    "epsilon": "ε {:.2f}",
}

Record = dict[str, float]  # one line of metrics.jsonl


class Log(ExitStack):
    """With `folder=None` it writes nothing, as on all ranks but rank 0."""

    bar_ending = ", {remaining} left"
    wandb_settings: dict[str, object] | None = None

    def __init__(self, folder: Path | None, config: Config, first_step: int) -> None:
        super().__init__()
        self.file = self.board = self.wandb = None
        if folder:
            self.file = self.enter_context((folder / "metrics.jsonl").open("ab", buffering=0))
        if folder and config.train.tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = self.enter_context(writer(folder / "tensorboard", purge_step=first_step + 1))
        if folder and config.train.wandb_project:
            self._start_wandb(folder, config)

        # On a terminal the bar redraws itself. In a log file it is printed as a line, each time that we log.
        self.is_live = folder is not None and sys.stderr.isatty()
        steps = config.train.steps
        if self.is_live:
            layout = "step {n}/{total} {bar}{postfix}" + self.bar_ending
            bar = tqdm(total=steps, initial=first_step, bar_format=layout, dynamic_ncols=True)
        else:
            layout = "step {n}/{total}{postfix}" + self.bar_ending
            bar = tqdm(total=steps, initial=first_step, bar_format=layout, file=io.StringIO(), delay=1e9)
        self.bar = self.enter_context(bar)

    def _start_wandb(self, folder: Path, config: Config) -> None:
        id_file = folder / "wandb_id"  # a resumed run goes on under the same id
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex[:12])
        self.wandb = run = require("wandb").init(
            project=config.train.wandb_project,
            name=folder.name,
            id=id_file.read_text(),
            dir=folder,
            config=config.flat(),
            resume="allow",
            settings=self.wandb_settings,
        )
        run.define_metric("*", step_metric="step")  # on its own axis, wandb drops the steps that a resume repeats
        self.push(lambda error, *_: run.finish(exit_code=int(error is not None)))

    def write(self, step: int, values: Record) -> None:
        status = [layout.format(values[key]) for key, layout in STATUS.items() if key in values]
        self.bar.set_postfix_str(", ".join(status), refresh=False)
        self.bar.update(step - self.bar.n)
        if step and not self.is_live:
            say(str(self.bar))
        if any(key.startswith("val_") for key in values):
            say(f"step {step}: validation {_describe_validation(values)}")
        record = {"step": step} | values
        if self.file:
            _append(self.file, record)
        self.send_to_trackers(record)

    def send_to_trackers(self, record: Record) -> None:
        if self.wandb:
            self.wandb.log(record)
        if self.board:
            for key in record.keys() - {"step"}:
                self.board.add_scalar(key, record[key], record["step"])


def _describe_validation(values: Record) -> str:
    """Such as: loss 3.0587, 1.7591 bits per byte. The loss of each source, val_loss/NAME, is only in the file."""
    scores = {key.removeprefix("val_"): values[key] for key in values if key.startswith("val_") and "/" not in key}
    bits_per_byte = [f"{scores.pop('bpb'):.4f} bits per byte"] if "bpb" in scores else []
    return ", ".join([f"{name} {score:.4f}" for name, score in scores.items()] + bits_per_byte)


def _append(file: BinaryIO, record: Record) -> None:
    if file.tell() == 0:
        record = record | {"version": VERSION}
    with writing(file.name):
        file.write(json.dumps(record).encode() + b"\n")


def read_metrics(path: Path) -> list[Record]:
    """The records of a metrics.jsonl, without the half line that a killed run may leave."""
    records = map(_parse, path.read_bytes().splitlines())
    return [record for record in records if record]


def _parse(line: bytes) -> Record:
    with suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            return record
    return {}


def rewind(source: Path, target: Path, step: int, last_record: Record | None) -> None:
    """Make `target` the log `source` as it stood at the checkpoint of `step`, so that each step is in it once.

    A resume moves the later records to metrics.undone.jsonl. A run logs a step after saving it, so if it was killed in
    between, the checkpoint's `last_record` fills the gap.
    """

    def is_kept(line: bytes) -> bool:
        return step > 0 and line.endswith(b"\n") and _parse(line).get("step", math.inf) <= step

    lines = source.read_bytes().splitlines(keepends=True) if source.exists() else []
    undone = []
    while lines and not is_kept(lines[-1]):
        undone.append(lines.pop())
    with writing(target), target.open("ab", buffering=0) as file:
        if source != target:
            file.truncate(0)
            file.write(b"".join(lines))
        elif undone:
            with target.with_suffix(".undone.jsonl").open("ab") as other:
                other.write(b"".join(reversed(undone)) + b"\n")  # after half a line, perhaps
            file.truncate(sum(map(len, lines)))
        is_logged = bool(lines) and _parse(lines[-1])["step"] == step
        if last_record and not is_logged:
            _append(file, {"step": step} | last_record)
