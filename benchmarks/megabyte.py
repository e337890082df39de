"""MEGABYTE beside Llama, at equal time: python benchmarks/megabyte.py TEXT_FILE [SECONDS]"""

import sys
from pathlib import Path

from harness import ROOT, our_run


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
    quality(Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 60)
