"""What race.py and learning.py share: the texts, the sizes, and runs that are kept.

Each run has one thread, so two commands can share two cores. It is kept under runs/sweeps, by its resolved config, so
a second call goes on where the first one stopped. After a change to the code, delete that folder.
ROUNDS in the environment sets the number of seeds, which is 3 by default.
"""

import ast
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from filelock import FileLock

from harness import DEVICE, ROOT, flags

# isort: split
import config
import train
from support.running.metrics import Record, read_metrics
from support.running.plan import Plan
from support.running.resolve import resolve

Settings = dict[str, object]
FOLDER = (ROOT / "runs" / "sweeps").resolve()
SEEDS = range(int(os.environ.get("ROUNDS", 3)))
EVERY_RUN: Settings = {
    "train.batch_size": 8,
    "data.seq_len": 256,
    "train.compile": True,
    "train.recipe": "by_kind",
    "train.sample_tokens": 0,
    "train.eval_rows": 0,  # all of the held-out text
    "train.eval_every": 0,
}
BOTTOM: Settings = {"model.dim": 128, "model.n_layers": 4, "model.n_heads": 2, "train.steps": 500}
TOP: Settings = {"model.depth": 5, "train.batch_size": 16, "train.steps": 500}  # ten times the FLOPs of BOTTOM


def text(name: str) -> Settings:
    """The text "code" or "prose", in a BPE of 4,096 that was made for it."""
    source = "@stdlib" if name == "code" else _prose_file()
    return {"data.train": source, "data.tokenizer": bpe(source, 4096)}


def bpe(source: str, size: int) -> Path:
    folder = FOLDER / f"bpe-{Path(source).stem}-{size}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            command = [ROOT / "tokenizer.py", "train", source, f"--vocab_size={size}", f"--out={folder}"]
            subprocess.run([sys.executable, *map(str, command)], check=True)
    return folder


def _prose_file() -> str:
    """English that needs no download: each paragraph of whole sentences in the docstrings of what is installed."""
    path = FOLDER / "prose.txt"
    if not path.exists():
        standard = Path(sysconfig.get_path("stdlib"))
        sources = [source for source in sorted(standard.rglob("*.py")) if "site-packages" not in source.parts]
        for package in ("numpy", "sympy", "networkx", "torch"):  # torch brings the two before it
            spec = importlib.util.find_spec(package)
            assert spec and spec.origin
            sources += sorted(Path(spec.origin).parent.rglob("*.py"))
        sources.sort(key=lambda source: hashlib.sha256(source.name.encode()).digest())  # so the held-out end is a mix
        paragraphs = dict.fromkeys(paragraph for source in sources for paragraph in _paragraphs(source))
        path.write_text("\n\n".join(paragraphs), encoding="utf-8")
    return str(path)


def _paragraphs(source: Path) -> list[str]:
    try:
        tree = ast.parse(source.read_bytes())
    except (SyntaxError, ValueError):  # Python's own tests have such files
        return []
    documented = [node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)]
    docstrings = "\n\n".join(ast.get_docstring(node) or "" for node in documented)
    paragraphs = [" ".join(paragraph.split()) for paragraph in docstrings.split("\n\n")]
    return [each for each in paragraphs if re.fullmatch(r"[A-Z][^>={}|]{30,}\.", each) and each.isascii()]


def resolved(settings: Settings) -> tuple[config.Config, Plan]:
    return resolve(config.parse(flags(EVERY_RUN | settings)), None, ranks=1, device=DEVICE, method=train.Method())


def folder_for(*identity: object) -> Path:
    return FOLDER / hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def run(settings: Settings, seed: int = 0) -> list[Record]:
    settings = EVERY_RUN | settings | {"train.seed": seed}
    folder = folder_for(resolved(settings)[0].replace({"train.out_dir": ""}).flat())
    with FileLock(f"{folder}.lock"):  # another command may be at work on the same run
        if not (folder / "model").exists():
            torch.compiler.reset()  # or torch would stop compiling at the ninth shape
            train.train(config.parse(flags(settings | {"train.out_dir": folder})))
    return read_metrics(folder / "metrics.jsonl")


def final_loss(settings: Settings, seed: int = 0) -> float:
    return float(run(settings, seed)[-1]["val_loss"])


FOLDER.mkdir(parents=True, exist_ok=True)
torch.set_num_threads(1)
