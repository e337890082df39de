"""MEGABYTE beside the MEGABYTE-pytorch package, and beside Llama at equal time.

python benchmarks/megabyte.py speed
python benchmarks/megabyte.py quality TEXT_FILE [SECONDS]
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness import DEVICE, ROOT, Work, our_run, our_training, race, table

# The package has one KV head and a GELU layer four times as wide; a SwiGLU of 8/3 has as many weights.
SHAPE = {
    "model.arch": "megabyte", "model.patch_size": 8, "model.dim": 24, "model.n_layers": 4, "model.n_heads": 3,
    "model.n_kv_heads": 1, "model.local_dim": 192, "model.local_layers": 2, "model.local_heads": 3,
    "model.local_kv_heads": 1, "data.seq_len": 1024, "train.batch_size": 4,
    "train.dtype": "fp32",
}  # fmt: skip


def their_model() -> Any:
    from MEGABYTE_pytorch import MEGABYTE

    options = {"dim": (192, 192), "depth": (4, 2), "max_seq_len": (128, 8), "heads": 3, "dim_head": 64}
    return MEGABYTE(num_tokens=257, rel_pos=True, flash_attn=True, **options).to(DEVICE)


def their_training(compiled: bool) -> Work:
    model = their_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    forward = torch.compile(model) if compiled else model

    def work() -> int:
        forward(torch.randint(1, 257, (4, 1024), device=DEVICE), return_loss=True).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return 4096

    return work


def their_generation() -> Work:
    model = their_model().eval()
    return torch.no_grad()(lambda: model.generate().numel())


def our_generation() -> Work:
    from generate import generate

    run = our_run(SHAPE | {"train.compile": False})

    def work() -> int:
        generate(run.model, run.plan.tokenizer, b"", 1024, top_k=25, stop=None)
        return 1024

    return work


def speed() -> None:
    training = {
        "MEGABYTE-pytorch, eager": partial(their_training, False),
        "MEGABYTE-pytorch, compiled": partial(their_training, True),
        "flatllama": partial(our_training, SHAPE),
    }
    generation = {"MEGABYTE-pytorch": their_generation, "flatllama": our_generation}
    for title, contenders, rounds in (("training", training, 5), ("generating 1,024 bytes", generation, 1)):
        results = race(contenders, rounds)
        best = max(list(results.values())[:-1], key=lambda r: r.rate)
        table(
            [title, "bytes/s", "ratio"],
            *([name, f"{r.rate:,.0f}", r.against(best)] for name, r in results.items()),
        )


def quality(text: Path, seconds: float) -> None:
    """Each model trains until its time is up, with a schedule that follows the clock."""
    import time

    import train
    from plot import plot
    from tokenizer import train_bpe

    folder = ROOT / "runs" / "megabyte"
    folder.mkdir(parents=True, exist_ok=True)
    content = text.read_text(encoding="utf-8")
    (folder / "bpe").write_bytes(train_bpe([content[: len(content) * 9 // 10]], 2048))
    (folder / "train.txt").write_text(content[:-100_000], encoding="utf-8")
    (folder / "val.txt").write_text(content[-100_000:], encoding="utf-8")
    base = {
        "data.train": folder / "train.txt",
        "data.val": folder / "val.txt",
        "data.seq_len": 2048,
        "train.batch_size": 2,
        "train.dtype": "fp32",
        "optim.name": "muon",
        "optim.lr": 6e-3,
        "schedule.name": "wsd",
        "schedule.decay": 0.5,
        "train.output_init": 1,
        "train.recipe": "uniform",
        "train.compile": False,
    }
    models = {
        "MEGABYTE": {"model.arch": "megabyte"},
        "Llama on bytes": {"model.n_layers": 2},
        "Llama on BPE": {"model.n_layers": 2, "data.tokenizer": folder / "bpe", "data.seq_len": 768},
    }
    curves: dict[str, list[dict[str, float]]] = {}
    for name, settings in models.items():
        run = our_run(base | settings)
        curves[name] = []
        spent = 0.0
        step = 0
        for part in range(1, 6):
            while spent < seconds * part / 5:
                started = time.perf_counter()
                step += 1
                train.set_learning_rate(run, 1 + int(spent / seconds * run.config.train.steps))
                train.train_step(run, step)
                spent += time.perf_counter() - started
            curves[name].append({"seconds": spent, "steps": step} | train.validate(run, train.Method(), step))
        print(name, f"{sum(p.numel() for p in run.model.parameters()):,} parameters", curves[name][-1], flush=True)
    plot(
        {name: [records] for name, records in curves.items()},
        ROOT / "docs" / "megabyte.png",
        ["val_bpb"],
        x="seconds",
        title=f"{len(content) / 1e6:.0f} MB of text",
    )


if __name__ == "__main__":
    if sys.argv[1] == "speed":
        speed()
    else:
        quality(Path(sys.argv[2]), float(sys.argv[3]) if sys.argv[3:] else 60)
