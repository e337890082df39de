"""The memory savers, added row by row for SmolLM2-135M: python benchmarks/memory_table.py"""

import re
import subprocess
import sys
from functools import partial
from typing import Any

from harness import ROOT, flags, our_training, race, table
from train_speed import our_settings, transformers_training

SAVERS = {
    "flatllama: chunked loss": {},
    "+ activation checkpointing": {"train.activation_checkpointing": True},
    "+ 8-bit AdamW": {"optim.name": "adamw8bit"},
    "+ step in backward": {"optim.in_backward": True},
    "+ bf16 weights": {"train.dtype": "bf16"},
    "+ int8_mixed": {"quant.mode": "int8_mixed"},
    "int8_weights in its place": {"quant.mode": "int8_weights"},
}


def predicted(settings: dict[str, Any]) -> float:
    command = [sys.executable, ROOT / "train.py", *flags(settings | {"data.train": "@stdlib", "train.dry_run": True})]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"peak +([\d,]+)", report)[0].replace(",", ""))


def main() -> None:
    rows, settings = {}, our_settings("135m-4")
    for name, change in SAVERS.items():
        rows[name] = settings = settings | change
    peer = "transformers, fp32 AdamW"
    contenders = {name: partial(our_training, settings) for name, settings in rows.items()}
    results = race({peer: partial(transformers_training, "135m-4", compiled=False)} | contenders, rounds=2)
    table(
        ["4 × 512 tokens", "peak MB", "ratio", "dry run, MB", "tokens/s"],
        *(
            [
                name,
                f"{r.memory_mb:,.0f}",
                f"{r.memory_mb / results[peer].memory_mb:.2f}",
                f"{(mb := predicted(rows[name])):,.0f} ({mb / r.memory_mb - 1:+.0%})" if name in rows else "",
                f"{r.rate:,.0f}",
            ]
            for name, r in results.items()
        ),
    )


if __name__ == "__main__":
    main()
