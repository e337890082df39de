"""What each default of recipe.py is worth. docs/benchmarks.md has the method, and race.py the race against nanochat.

python benchmarks/learning.py rates tinyshakespeare.txt   # the automatic learning rate, and 3 times less and more
python benchmarks/learning.py choices                     # the defaults, with one choice changed at a time
python benchmarks/learning.py decay tinyshakespeare.txt   # the weight decay, on texts that repeat
python benchmarks/learning.py leads                       # what has gained at 124M, each at three learning rates
python benchmarks/learning.py top                         # the learning rate and the biases, at the top of the ladder
"""

import sys
from pathlib import Path
from statistics import mean

import sweeps
from leads import CautiousMuon, Lookahead, MuonSquared, Muown, NorMuon, RowScaledMuon
from sweeps import SEEDS, Settings

from harness import table

# isort: split
import recipe

SHORT: Settings = {"train.dtype": "fp32", "train.compile": False}


def shape(dim: int, layers: int, heads: int, rows: int, length: int, steps: int) -> Settings:
    keys = "model.dim", "model.n_layers", "model.n_heads", "train.batch_size", "data.seq_len", "train.steps"
    return SHORT | dict(zip(keys, (dim, layers, heads, rows, length, steps), strict=True))


def mean_loss(settings: Settings) -> float:
    return mean(sweeps.final_loss(settings, seed) for seed in SEEDS)


# The automatic learning rate. It was fitted on code, at widths of 64 and 256, and the second case then set its cap.

THIN: Settings = {"model.n_kv_heads": 1, "model.ffn_dim": 256}
CASES = [  # the shape, and the size of the BPE, or 0 for bytes
    (shape(dim=48, layers=2, heads=2, rows=4, length=64, steps=500), 0),
    (shape(dim=48, layers=1, heads=2, rows=256, length=64, steps=40), 0),
    (shape(dim=64, layers=5, heads=2, rows=8, length=128, steps=200), 512),
    (shape(dim=80, layers=1, heads=2, rows=128, length=64, steps=50), 512),
    (shape(dim=96, layers=2, heads=3, rows=16, length=64, steps=100), 512),
    (shape(dim=512, layers=1, heads=8, rows=8, length=64, steps=50) | THIN, 512),
]


def rates(text: str) -> None:
    lines = []
    for case, size in CASES:
        data = {"data.train": text, "data.tokenizer": sweeps.bpe(text, size) if size else "bytes"}
        for name in ("adamw", "muon"):
            settings = case | data | {"optim.name": name, "train.eval_rows": 128}
            config, plan = sweeps.resolved(settings)
            losses = [mean_loss(settings | {"optim.lr": config.optim.lr * times}) for times in (1 / 3, 1, 3)]
            work = [config.model.dim, plan.tokens_per_step, config.train.steps, f"BPE of {size}" if size else "bytes"]
            lines.append([*work, name, config.optim.lr, *(f"{loss:.3f}" for loss in losses)])
    table(["width", "batch", "steps", "tokenizer", "optimizer", "learning rate", "÷ 3", "auto", "× 3"], *lines)


# What each choice is worth.

SOPHIA: Settings = {"optim.name": "sophia"}
UNIFORM_MUON: Settings = {"train.recipe": "uniform", "optim.name": "muon", "optim.lr": 0.01}
CHOICES: dict[str, Settings] = {
    "The defaults": {},
    "No bias in attention": {"model.attention_bias": False},
    "QK-norm in its place": {"model.qk_norm": True},
    "Tied embeddings": {"model.tie_embeddings": True},
    "A cosine schedule": {"schedule.name": "cosine"},
    "A constant learning rate": {"schedule.name": "constant"},
    "The uniform recipe": {"train.recipe": "uniform"},
    "The uniform recipe, with Muon at 0.01": UNIFORM_MUON,
    "AdamW": {"optim.name": "adamw"},
    "8-bit AdamW, stepping in backward": {"optim.name": "adamw8bit", "optim.in_backward": True},
    "Sophia": SOPHIA,
    "Sophia at a third of the learning rate": SOPHIA | {"optim.lr": 0.0011},
    "Sophia at three times the learning rate": SOPHIA | {"optim.lr": 0.0096},
    "Sophia with its paper's betas": SOPHIA | {"optim.betas": "0.965,0.99", "optim.lr": 0.0011},
    "BitNet": {"quant.mode": "bitnet"},
    "BitNet, uniform, with Muon at 0.01": UNIFORM_MUON | {"quant.mode": "bitnet"},
}


def small() -> Settings:
    data = {"data.train": "@stdlib", "data.tokenizer": sweeps.bpe("@stdlib", 1024), "train.eval_rows": 192}
    return shape(dim=64, layers=2, heads=2, rows=8, length=128, steps=300) | data


def choices() -> None:
    rows = [[name, f"{mean_loss(small() | change):.3f}"] for name, change in CHOICES.items()]
    table(["", "validation loss"], *rows)


# The leads.

LEADS: dict[str, Settings] = {
    "The defaults": {},
    "NorMuon": {"optim.name": NorMuon.__name__},
    "Muon²": {"optim.name": MuonSquared.__name__},
    "Cautious weight decay": {"optim.name": CautiousMuon.__name__},
    "Muown": {"optim.name": Muown.__name__},
    "Lookahead": {"optim.name": Lookahead.__name__, "optim.args": "run_steps=300"},
    "A step by the rows alone": {"optim.name": RowScaledMuon.__name__},
    "Vectors at three times the learning rate": {"optim.vector_lr": 0.075},
}


def leads() -> None:
    lr = sweeps.resolved(small())[0].optim.lr
    rows = []
    for name, change in LEADS.items():
        losses = [mean_loss(small() | change | {"optim.lr": lr * times}) for times in (0.6, 1, 1.6)]
        rows.append([name, *(f"{loss:.3f}" for loss in losses)])
    table(["", "× 0.6", "auto", "× 1.6"], *rows)


def top() -> None:
    """One seed, and half an hour for each run."""
    settings = sweeps.TOP | sweeps.text("code")
    lr = sweeps.resolved(settings)[0].optim.lr
    changes = {name: CHOICES[name] for name in ("The defaults", "QK-norm in its place")}
    changes |= {"Half the learning rate": {"optim.lr": lr / 2}, "Twice the learning rate": {"optim.lr": 2 * lr}}
    rows = [[name, f"{sweeps.final_loss(settings | change):.3f}"] for name, change in changes.items()]
    table(["", "validation loss"], *rows)


# The weight decay.

TINY: Settings = SHORT | {"config": "tiny", "train.batch_size": 12, "data.seq_len": 128, "train.eval_every": "auto"}


def decay(text: str) -> None:
    lines = []
    for kilobytes in (20, 100):
        path = sweeps.FOLDER / f"{Path(text).stem}-{kilobytes}.txt"
        path.write_bytes(Path(text).read_bytes()[: 1000 * kilobytes])
        settings = TINY | {"data.train": path}
        automatic = sweeps.resolved(settings)[0].optim.weight_decay
        for value in (recipe.WEIGHT_DECAY, automatic / 2, automatic, 2 * automatic):
            records = sweeps.run(settings | {"optim.weight_decay": value}, seed=1)  # the formula was fitted on seed 0
            losses = [record["val_loss"] for record in records if "val_loss" in record]
            result = min(losses) if recipe.has_overfit(min(losses), losses[-1]) else losses[-1]
            lines.append([kilobytes, value, f"{losses[-1]:.3f}", f"{result:.3f}"])
    table(["KB", "weight decay", "the last step", "the result"], *lines)


if __name__ == "__main__":
    parts = {"rates": rates, "choices": choices, "decay": decay, "leads": leads, "top": top}
    parts[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
