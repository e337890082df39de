"""What a run reports: a progress bar and metrics.jsonl always, TensorBoard and wandb on request.

    with Metrics(Path("."), first_step=0, steps=1) as metrics:
        metrics.count_step(loss=2.5, tokens=4096, seconds=0.1)
        metrics.log(1, metrics.speed(flops_per_token=6e6, peak_flops=1e12) | {"loss": 2.5})

A resumed run keeps the rows up to its checkpoint, so that each step stands in the file once.
"""

import importlib.util
import json
import math
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

VERSION = 1  # of metrics.jsonl; its first row says so


def require(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"this needs {package}: run `pip install {package}`") from None


def check_extras(tensorboard: bool, wandb_project: str) -> None:
    for package, is_wanted in (("tensorboard", tensorboard), ("wandb", wandb_project)):
        if is_wanted and not importlib.util.find_spec(package):
            require(package, package)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The rows of a metrics.jsonl, without the half line that a killed run may leave."""
    rows = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, RecursionError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]


class Metrics(ExitStack):
    """With `folder=None` it only counts, which is all that ranks other than the first do."""

    def __init__(
        self, folder: Path | None, first_step: int, steps: int, tensorboard: bool = False, wandb_project: str = "",
        settings: dict[str, Any] | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.tokens, self.seconds, self.status = 0, 0.0, ""
        self.smoothed_loss: float | None = None
        self.file = self.board = self.wandb = None
        if folder:
            # What a resumed run logged after its checkpoint is about to be logged again.
            path = folder / "metrics.jsonl"
            kept = [row for row in read_metrics(path) if row["step"] <= first_step] if path.exists() else []
            path.with_suffix(".partial").write_text("".join(json.dumps(row) + "\n" for row in kept))
            self.file = self.enter_context(path.with_suffix(".partial").replace(path).open("a", buffering=1))
        if folder and tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = self.enter_context(writer(folder / "tensorboard", purge_step=first_step + 1))
        if folder and wandb_project:
            if not (id_file := folder / "wandb_id").exists():  # a resumed run goes on under the same id
                id_file.write_text(uuid.uuid4().hex[:12])
            self.wandb = require("wandb", "wandb").init(
                project=wandb_project, name=folder.name, dir=folder, config=settings, id=id_file.read_text(),
                resume="allow",
            )  # fmt: skip
            self.callback(self.wandb.finish)
        # On a terminal the bar redraws itself. In a log file it is printed as a line, each time that we log.
        self.is_live = sys.stderr.isatty()
        self.bar = self.enter_context(
            tqdm(total=steps, initial=first_step, dynamic_ncols=self.is_live, delay=0 if self.is_live else 1e9,
                 bar_format="step {n}/{total}" + " {bar}" * self.is_live + "{postfix}, {remaining} left")
        )  # fmt: skip

    def say(self, text: str) -> None:
        with suppress(BrokenPipeError):  # Ctrl-C also ends a `| tee log`, and the run must still save
            tqdm.write(text, file=sys.stderr) if self.is_live else print(text, file=sys.stderr)

    def count_step(self, loss: float | None, tokens: int, seconds: float) -> None:
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds
        if loss is not None:  # a private step may have drawn no example
            self.smoothed_loss = loss if self.smoothed_loss is None else 0.9 * self.smoothed_loss + 0.1 * loss
        self.bar.set_postfix_str(f"loss {self.smoothed_loss or math.nan:.3f}{self.status}", refresh=False)
        self.bar.update()

    def speed(self, flops_per_token: float, peak_flops: float) -> dict[str, float]:
        """Over the steps since the last call. Time spent on validation and saving does not count."""
        tokens_per_s, self.tokens, self.seconds = self.tokens / self.seconds, 0, 0.0
        return {"tokens_per_s": tokens_per_s, "mfu": tokens_per_s * flops_per_token / peak_flops}

    def log(self, step: int, values: dict[str, float]) -> None:
        formats = {"tokens_per_s": "{:,.0f} tok/s", "mfu": "MFU {:.0%}", "peak_memory_mb": "{:,.0f} MB",
                   "epsilon": "ε {:.2f}"}  # fmt: skip
        self.status = "".join(", " + form.format(values[key]) for key, form in formats.items() if key in values)
        self.bar.set_postfix_str(f"loss {self.smoothed_loss or math.nan:.3f}{self.status}", refresh=False)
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
            self.wandb.log(values, step=step)
