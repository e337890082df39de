"""What a run reports: a progress bar and metrics.jsonl always, TensorBoard and wandb on request.

    import tempfile
    with Metrics(Path(tempfile.mkdtemp()), first_step=0, steps=1) as metrics:
        metrics.count_step(loss=2.5, tokens=4096, seconds=0.1)
        metrics.log(1, metrics.speed(flops_per_token=6e6, peak_flops=1e12) | {"loss": 2.5})

Each step stands in the file once. Rows after `first_step` are about to be logged again, so they move to
metrics.undone.jsonl. This file works when copied alone.
"""

import importlib.util
import json
import math
import shutil
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from support.running.messages import Mistake

VERSION = 1  # of metrics.jsonl; its first row says so
IN_STATUS = {
    "tokens_per_s": "{:,.0f} tok/s",
    "mfu": "MFU {:.0%}",
    "peak_memory_mb": "{:,.0f} MB",
    "epsilon": "ε {:.2f}",
}


class Metrics(ExitStack):
    """With `folder=None` it only counts, which is all that ranks other than the first do."""

    def __init__(
        self,
        folder: Path | None,
        first_step: int,
        steps: int,
        tensorboard: bool = False,
        wandb_project: str = "",
        settings: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.tokens = 0  # this and `seconds` count since the last call of `speed`
        self.seconds = 0.0
        self.status = ""
        self.smoothed_loss: float | None = None
        self.file = self.board = self.wandb = None
        if folder:
            _undo_after(folder / "metrics.jsonl", first_step)
            self.file = self.enter_context((folder / "metrics.jsonl").open("a", buffering=1))
        if folder and tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = self.enter_context(writer(folder / "tensorboard", purge_step=first_step + 1))
        if folder and wandb_project:
            self.wandb = self._start_wandb(folder, wandb_project, settings)
        # On a terminal the bar redraws itself. In a log file it is printed as a line, each time that we log.
        self.is_live = sys.stderr.isatty()
        layout = "step {n}/{total}" + (" {bar}" if self.is_live else "") + "{postfix}, {remaining} left"
        delay = 0 if self.is_live else 1e9
        bar = tqdm(total=steps, initial=first_step, dynamic_ncols=self.is_live, delay=delay, bar_format=layout)
        self.bar = self.enter_context(bar)

    def _start_wandb(self, folder: Path, project: str, settings: dict[str, Any] | None) -> Any:
        id_file = folder / "wandb_id"  # a resumed run goes on under the same id
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex[:12])
        start = require("wandb", "wandb").init
        run = start(
            project=project, name=folder.name, dir=folder, config=settings, id=id_file.read_text(), resume="allow"
        )
        run.define_metric("*", step_metric="step")  # on its own axis, wandb drops the steps that a resume repeats

        def finish(error: type[BaseException] | None, *_: object) -> None:
            run.finish(exit_code=0 if error in (None, SystemExit) else 1)  # SystemExit is a stop that was saved

        self.push(finish)
        return run

    def say(self, text: str) -> None:
        with suppress(OSError):  # Ctrl-C also ends a `| tee log`, and the run must still save
            if self.is_live:
                tqdm.write(text, file=sys.stderr)
            else:
                print(text, file=sys.stderr)

    def count_step(self, loss: float | None, tokens: int, seconds: float) -> None:
        self.tokens += tokens
        self.seconds += seconds
        if loss is not None:  # a private step may have drawn no example
            self.smoothed_loss = loss if self.smoothed_loss is None else 0.9 * self.smoothed_loss + 0.1 * loss
        self._show_status()
        self.bar.update()

    def _show_status(self) -> None:
        self.bar.set_postfix_str(f"loss {self.smoothed_loss or math.nan:.3f}{self.status}", refresh=False)

    def speed(self, flops_per_token: float, peak_flops: float) -> dict[str, float]:
        """Over the steps since the last call. Time spent on validation and saving does not count."""
        tokens_per_s = self.tokens / self.seconds
        self.tokens = 0
        self.seconds = 0.0
        return {"tokens_per_s": tokens_per_s, "mfu": tokens_per_s * flops_per_token / peak_flops}

    def log(self, step: int, values: dict[str, float]) -> None:
        self.status = "".join(", " + form.format(values[key]) for key, form in IN_STATUS.items() if key in values)
        self._show_status()
        if not self.is_live:
            self.say(str(self.bar))
        if "val_loss" in values:
            self.say(f"step {step}: validation loss {values['val_loss']:.4f}, {values['val_bpb']:.4f} bits per byte")
        if self.file:
            version = {} if self.file.tell() else {"version": VERSION}
            self.file.write(json.dumps({"step": step} | values | version) + "\n")
        if self.board:
            for key, value in values.items():
                self.board.add_scalar(key, value, step)
        if self.wandb:
            self.wandb.log({"step": step} | values)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The rows of a metrics.jsonl, without the half line that a killed run may leave."""
    with path.open("rb") as file:
        return [row for row in map(_parse, file) if row]


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def length_up_to(path: Path, step: int) -> int:
    """The bytes of a metrics.jsonl up to the end of the row for `step`. It reads from the end, and only that far."""
    size = path.stat().st_size
    window = 2**16
    with path.open("rb") as file:
        while True:
            start = file.seek(max(0, size - window))
            end = size
            for line in reversed(file.readlines()):
                row = _parse(line)
                if row and row["step"] <= step and line.endswith(b"\n"):
                    return end
                end -= len(line)
            if start == 0:
                return 0
            window *= 4


def _undo_after(path: Path, step: int) -> None:
    if not path.exists():
        return
    length = length_up_to(path, step)
    if length < path.stat().st_size:
        with path.open("r+b") as file, path.with_suffix(".undone.jsonl").open("ab") as undone:
            file.seek(length)
            shutil.copyfileobj(file, undone)
            undone.write(b"\n")  # after half a line, perhaps
            file.truncate(length)


def require(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Mistake(f"this needs {package}: run `pip install {package}`") from None


def check_extras(tensorboard: bool, wandb_project: str) -> None:
    for package, is_wanted in (("tensorboard", tensorboard), ("wandb", wandb_project)):
        if is_wanted and not importlib.util.find_spec(package):
            require(package, package)
