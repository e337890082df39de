"""What fewer bits cost in loss, after equal steps: python benchmarks/quality.py tinyshakespeare.txt

Runs are kept under runs/quality, so a second call only draws the plot.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from harness import ROOT, flags, table

BASE = {
    "model.preset": "tiny", "data.seq_len": 128, "data.val_fraction": 0.1, "train.steps": 300, "train.batch_size": 16,
    "train.dtype": "fp32", "train.compile": False, "train.eval_every": 50, "train.eval_rows": 256,
    "train.sample_tokens": 0, "schedule.name": "wsd", "schedule.decay": 0.5, "train.output_init": 1,
    "train.recipe": "uniform", "optim.lr": 3e-3,
}  # fmt: skip
CONTENDERS: dict[str, dict[str, Any]] = {  # the first is the baseline
    "floats": {},
    "adamw8bit": {"optim.name": "adamw8bit"},
    "bf16": {"train.dtype": "bf16"},
    "int8_mixed": {"quant.mode": "int8_mixed"},
    "int8_weights": {"quant.mode": "int8_weights"},
    "bitnet": {"quant.mode": "bitnet"},
}


def train(data: Path, name: str) -> list[dict[str, Any]]:
    from support.running.metrics import read_metrics

    folder = ROOT / "runs" / "quality" / f"{data.stem}-{name}"
    arguments = flags(BASE | CONTENDERS[name] | {"data.train": data, "train.out_dir": folder})
    if not (folder / "model").exists():
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(
            [sys.executable, ROOT / "train.py", *arguments], env=environment, capture_output=True, check=True
        )
    return read_metrics(folder / "metrics.jsonl")


def main() -> None:
    from plot import plot

    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    args = parser.parse_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = dict(zip(CONTENDERS, pool.map(partial(train, args.data), CONTENDERS), strict=True))
    losses = {name: records[-1]["val_loss"] for name, records in runs.items()}
    rows = [[name, f"{loss:.4f}", f"{loss / losses['floats'] - 1:+.1%}"] for name, loss in losses.items()]
    table(["", "validation loss", "against floats"], *rows)
    curves = {name: [records] for name, records in runs.items()}
    plot(curves, ROOT / "docs" / "quantization.png", ["val_loss"], title=args.data.name)


if __name__ == "__main__":
    main()
