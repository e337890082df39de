"""What makes a run the same run: what a resume recalls, what it may not change, and what a branch may not."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any

from config import Config
from model import ModelConfig
from support.running import checkpoint
from support.running.config_text import show
from support.running.messages import Mistake, say
from tokenizer import Tokenizer, load_tokenizer

Info = dict[str, Any]  # a checkpoint's manifest

# What a stored run had for each key that is newer than it.
BEFORE_THE_KEY = {"data.hold_out": "end", "data.allow_lossy_tokenizer": True}
# What `auto` chose for these when the run began stays, though it might choose otherwise today.
FOLLOWING_THE_DATA = ("data.seq_len", "data.val_fraction", "data.hold_out", "data.allow_lossy_tokenizer")
FOLLOWING_THE_MODEL = ("optim.lr",)
# These decide which rows a step gets. A branch may change them, since its state stays valid.
DATA_KEYS = ("data.seq_len", "data.shuffle", "train.batch_size", "train.seed")
# With another value for one of these, the saved state would mean something else.
STATE_KEYS = ("optim.name", "quant.mode", "lora.rank", "lora.alpha", "lora.targets", "privacy.noise_multiplier")


def infos_at(source: str) -> list[Info]:
    """Of one checkpoint, or of all those of a run."""
    folder = Path(source).expanduser()
    with suppress(OSError, ValueError):
        return [checkpoint.read_manifest(folder)]
    return list(checkpoint.manifests(folder).values())


def recall(config: Config, info: Info, is_branch: bool) -> None:
    """Give the keys that are on auto the values that they had in a checkpoint's run."""
    stored = BEFORE_THE_KEY | info["settings"]
    now = config.flat()

    def are_same(*keys: str) -> bool:
        return all(stored.get(key) == now[key] for key in keys)

    keys = [*FOLLOWING_THE_MODEL]
    if not is_branch or are_same("data.train", "data.val"):
        keys += FOLLOWING_THE_DATA
    if config.privacy.is_on:
        keys += ["privacy.delta", *["privacy.noise_multiplier"] * are_same("privacy.epsilon")]
    for key in keys:
        if now[key] is None:
            config.set(key, stored.get(key))
    if are_same("model.init") and not config.model.revision:
        config.model.revision = stored.get("model.revision", "")
    if config.privacy.is_on and config.train.tokens and are_same("train.tokens"):  # the budget was spread over these
        config.train.steps = info["steps"]
        config.train.tokens = None


def check_resume(config: Config, changes: dict[str, str], newest: Path, info: Info) -> None:
    refusal = f"cannot resume {config.folder}"
    wanted = config.train.resume_from
    origin = info.get("origin") or {}
    if (
        wanted
        and wanted != origin.get("path")
        and origin.get("checksums") not in map(checkpoint.digest, infos_at(wanted))
    ):
        raise Mistake(f"{refusal}: it did not start from this train.resume_from. Choose a new train.out_dir")
    for key, change in changes.items():
        advice = f"Undo that, as --config {config.folder}/config.toml does for settings, or choose a new train.out_dir"
        if key.startswith("privacy") or config.privacy.is_on:
            change += ", and this run's privacy budget is spent on its first plan"
        elif key in (*DATA_KEYS, "the training data", "the tokenizer"):
            advice += f", and go on there with --train.resume_from {newest}"
        raise Mistake(f"{refusal}: {change}. {advice}")


def check_branch(config: Config, changes: dict[str, str], tokenizer: Tokenizer, source: Path, info: Info) -> None:
    refusal = f"cannot branch from {source}"
    if info["settings"].get("privacy.noise_multiplier"):
        raise Mistake(f"{refusal}: it is private, and its budget would be spent twice. Resume that run itself")
    if config.folder.resolve() in source.resolve().parents or source.resolve() in config.folder.resolve().parents:
        raise Mistake(f"{refusal}: choose a train.out_dir that lies apart from it")
    free = {"train.output_init", "the adapter to start from"}
    if not config.has_lora:
        free |= {"the model to start from", "the weights to start from", "model.rope_theta", "model.rope_scaling"}
    if "model.patch_size" not in info["identity"]:  # MEGABYTE has a weight for each position
        free.add("model.max_seq_len")
    if "the tokenizer" in changes and load_tokenizer(source).pieces == tokenizer.pieces:
        free.add("the tokenizer")  # each id still means the same
    for key, change in changes.items():
        if key in (*DATA_KEYS, "the training data"):
            say(f"note: {change}; step {info['step'] + 1} takes the rows that it would in a run that began so")
        elif key not in free:
            advice = "Give its run's config.toml as --config, or take only its weights with model.init"
            raise Mistake(f"{refusal}: {change}. {advice}")


def differences(shape: ModelConfig, now: Info, before: Info) -> dict[str, str]:
    """Each part of the identity that is not as in the checkpoint, in words. A field that it lacks had its default."""
    fields = [field for field in dataclasses.fields(shape) if field.default is not dataclasses.MISSING]
    stored = {f"model.{field.name}": field.default for field in fields} | before["identity"]
    changes = {}
    for key, value in now["identity"].items():
        old = stored.get(key, value)
        if isinstance(old, dict) and isinstance(value, dict):
            value = {name: value.get(name) for name in old}
        if old != value:
            is_setting = "." in key  # and not a hash
            changes[key] = f"{key} has changed" + f" from {show(old)} to {show(value)}" * is_setting
    if "the training data" in changes:
        files = before.get("files") or now["files"]
        names = [name for name in files | now["files"] if files.get(name) != now["files"].get(name)]
        more = f" and {len(names) - 3} more files" * bool(names[3:])
        otherwise = "its order, its weights or its hold-out, or an earlier flatllama read it differently"
        changes["the training data"] += f" in {', '.join(names[:3]) or otherwise}{more}"
    return changes
