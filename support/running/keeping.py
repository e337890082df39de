"""Which checkpoints a run keeps. `infos` are their manifests, oldest first."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from support.running import checkpoint

Infos = dict[int, dict[str, Any]]  # by step


def last_healthy(infos: Infos) -> int | None:
    """The newest checkpoint from before any blow-up: its loss, taken as it was saved, is near the lowest so far."""
    scores = {step: info.get("health", info.get("val_loss")) for step, info in infos.items()}
    losses = {step: loss for step, loss in scores.items() if loss is not None}
    lowest = min(losses.values(), default=0)
    return max((step for step, loss in losses.items() if loss <= 1.2 * lowest + 0.2), default=None)


def prune(folder: Path, infos: Infos) -> None:
    """Keep the newest few, the last healthy one, the best on each validation set, and all that were promised."""
    newest = infos[max(infos)]
    keep = newest["settings"]["train.keep_checkpoints"]
    scored = [step for step, info in infos.items() if info.get("val_loss") is not None]
    worst_first = sorted(scored, key=lambda step: (-infos[step]["val_loss"], -step))
    best = {str(infos[step].get("validation")): step for step in worst_first}  # only losses on the same rows compare
    kept = {*sorted(infos)[-keep:], last_healthy(infos), *best.values()}
    for step, info in infos.items():
        # A resume that forgets to repeat a setting must not delete what that setting kept.
        periods = [then["settings"].get("train.keep_every") for then in (info, newest)]
        is_milestone = info.get("starts_decay") or any(step % period == 0 for period in periods if period)
        if is_milestone or info["settings"]["train.keep_checkpoints"] > keep:
            kept.add(step)

    link = folder / "best"
    if link.is_dir() and not link.is_symlink():  # most ways of copying a run make a folder of the link
        checkpoint.set_aside(link, "copy_of_earlier_best")
    link.unlink(missing_ok=True)
    with suppress(OSError, KeyError):  # some file systems have no links, and some runs no validation
        link.symlink_to(f"step_{best[str(newest['validation'])]}")
    for step in infos.keys() - kept:
        del infos[step]
        with suppress(FileNotFoundError):  # hide it first, so that no half-deleted checkpoint is ever in sight
            shutil.rmtree((folder / f"step_{step}").rename(folder / ".partial"))
