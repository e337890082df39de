"""Our defaults against nanochat, tuned, on the same batches: python benchmarks/race.py NANOCHAT_CHECKOUT

It takes about two and a half hours on one core. With --only bottom, --only speed or --only top it runs that part alone.
"""

import argparse
import json
from functools import partial
from itertools import count
from pathlib import Path
from statistics import mean, stdev

import sweeps
import torch
from filelock import FileLock
from nanochat_driver import Nanochat
from sweeps import BOTTOM, EVERY_RUN, SEEDS, TOP, Settings

from harness import Work, our_training, race, table

TEXTS = ("code", "prose")
LR_TIMES = (6, 12, 24)  # of nanochat's own rule, which is for batches 256 times as large as these


def make_peer(checkout: Path, settings: Settings, lr_times: float) -> Nanochat:
    config, plan = sweeps.resolved(settings)
    torch.compiler.reset()
    return Nanochat(checkout, config, plan, lr_times)


def peer_loss(checkout: Path, settings: Settings, lr_times: float, seed: int = 0) -> float:
    path = sweeps.folder_for("nanochat", settings, lr_times, seed).with_suffix(".json")
    with FileLock(f"{path}.lock"):
        if not path.exists():
            peer = make_peer(checkout, settings | {"train.seed": seed}, lr_times)
            for step in range(1, peer.config.train.steps + 1):
                peer.step(step)
            path.write_text(json.dumps({"val_loss": peer.val_loss()}))
    return float(json.loads(path.read_text())["val_loss"])


def tuned(checkout: Path, text: str) -> float:
    """The best of LR_TIMES, for the first seed at the bottom of the ladder."""
    losses = {times: peer_loss(checkout, BOTTOM | sweeps.text(text), times) for times in LR_TIMES}
    print(f"nanochat on {text}:", ", ".join(f"{loss:.3f} at {times} times" for times, loss in losses.items()))
    return min(losses, key=losses.__getitem__)


def bottom(checkout: Path) -> None:
    rows = []
    for text in TEXTS:
        settings = BOTTOM | sweeps.text(text)
        lr_times = tuned(checkout, text)
        theirs = [peer_loss(checkout, settings, lr_times, seed) for seed in SEEDS]
        ours = [sweeps.final_loss(settings, seed) for seed in SEEDS]
        steps = 400 if mean(ours) < mean(theirs) else 600  # against 500, so that nanochat's loss lies between ours
        other = [sweeps.final_loss(settings | {"train.steps": steps}, seed) for seed in SEEDS]
        # Between our two lengths, the loss is taken to be linear in the logarithm of the tokens.
        share_of_the_way = (mean(theirs) - mean(ours)) / (mean(other) - mean(ours))
        tokens = (steps / 500) ** share_of_the_way
        rows.append([text, spread(theirs), spread(ours), f"{spread(other)} in {steps} steps", f"{tokens:.2f}"])
    table(["", "nanochat", "ours, at equal tokens", "ours, at another length", "our tokens for its loss"], *rows)


def spread(losses: list[float]) -> str:
    return f"{mean(losses):.3f} ± {stdev(losses):.3f}" if len(losses) > 1 else f"{losses[0]:.3f}"


def peer_training(checkout: Path, settings: Settings) -> Work:
    peer = make_peer(checkout, settings, LR_TIMES[1])
    steps = count(1)
    return lambda: peer.step(next(steps))


def speed(checkout: Path) -> None:
    settings = EVERY_RUN | BOTTOM | sweeps.text("code")
    contenders = {"nanochat": partial(peer_training, checkout, settings), "ours": partial(our_training, settings)}
    results = race(dict(contenders), seconds=4)
    rows = [[name, f"{result.rate:,.0f}", result.against(results["nanochat"])] for name, result in results.items()]
    table(["", "tokens/s", "ratio"], *rows)


def top(checkout: Path) -> None:
    """One seed. nanochat's own rule carries its tuned learning rates to the greater width."""
    settings = TOP | sweeps.text("code")
    theirs = peer_loss(checkout, settings, tuned(checkout, "code"))
    table(["nanochat", "ours, at equal tokens"], [f"{theirs:.3f}", f"{sweeps.final_loss(settings):.3f}"])


if __name__ == "__main__":
    parts = {"bottom": bottom, "speed": speed, "top": top}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    for name, part in parts.items():
        if args.only in (None, name):
            part(args.checkout)
