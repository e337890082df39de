"""The memory savers, added row by row for SmolLM2-135M: python benchmarks/memory_table.py"""

import re
import subprocess
import sys
from functools import partial
from typing import Any

from harness import ROOT, flags, our_training, race, table
from train_speed import our_settings, transformers_training

SAVERS = {
    "flatllama, eager": {"train.compile": False},
    "+ activation checkpointing": {"train.activation_checkpointing": True},
    "+ 8-bit AdamW": {"optim.name": "adamw8bit"},
    "+ bf16 weights": {"train.dtype": "bf16"},
    "+ step in backward": {"optim.in_backward": True},
}
DRY_RUN = {"data.train": "@stdlib", "train.recipe": "uniform", "train.dry_run": True}


def predicted(settings: dict[str, Any]) -> float:
    command = [sys.executable, ROOT / "train.py", *flags(settings | DRY_RUN)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"peak +([\d,]+)", report)[0].replace(",", ""))


def main() -> None:
    rows = {}
    settings = our_settings("135m")
    for name, change in SAVERS.items():
        settings = settings | change
        rows[name] = settings
    peer = "transformers, with its savers"
    contenders = {peer: partial(transformers_training, "135m", compiled=False, savers=True)}
    contenders |= {name: partial(our_training, settings) for name, settings in rows.items()}
    results = race(contenders, rounds=1, seconds=0)  # the second step has the optimizer's state from its start
    lines = []
    for name, r in results.items():
        planned = f"{predicted(rows[name]) / r.memory_mb - 1:+.0%}" if name in rows else ""
        ratio = r.memory_mb / results[peer].memory_mb
        lines.append([name, f"{r.memory_mb:,.0f}", f"{ratio:.2f}", planned, f"{r.rate:,.0f}"])
    table(["2 × 512 tokens", "peak MB", "ratio", "the dry run's error", "tokens/s"], *lines)


if __name__ == "__main__":
    main()
