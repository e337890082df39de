"""One 8-bit AdamW step beside bitsandbytes and torchao: python benchmarks/optimizer_step.py"""

import importlib
from functools import partial
from typing import Any

import torch

from optim import build_optimizer

from harness import DEVICE, Work, race, table

SHAPES = [(4096, 4096)] * 8 if DEVICE.type == "cuda" else [(1024, 1024)] * 8


def stepping(module: str, name: str, **options: Any) -> Work:
    parameters = [torch.nn.Parameter(torch.randn(shape, device=DEVICE)) for shape in SHAPES]
    for p in parameters:
        p.grad = torch.randn_like(p)
    if module == "optim":
        optimizer = build_optimizer(name, [{"params": parameters}], **options)
    else:
        optimizer = getattr(importlib.import_module(module), name)(parameters, **options)
    optimizer.step()
    return lambda: optimizer.step() or 1


def main() -> None:
    results = race(
        {
            "bitsandbytes AdamW8bit": partial(stepping, "bitsandbytes.optim", "AdamW8bit"),
            "torchao AdamW8bit": partial(stepping, "torchao.optim", "AdamW8bit"),
            "flatllama AdamW8bit, eager": partial(stepping, "optim", "adamw8bit"),
            "flatllama AdamW8bit, compiled": partial(stepping, "optim", "adamw8bit", compiler=torch.compile),
            "torch AdamW, fused, 32-bit": partial(stepping, "torch.optim", "AdamW", fused=True),
        },
        seconds=1,
    )
    best = max(list(results.values())[:2], key=lambda r: r.rate)
    header = [f"{sum(a * b for a, b in SHAPES) / 1e6:.1f}M weights", "ms a step", "speed against the faster peer"]
    table(header, *([name, f"{1000 / r.rate:.1f}", f"{r.times(best):.1f}"] for name, r in results.items()))


if __name__ == "__main__":
    main()
