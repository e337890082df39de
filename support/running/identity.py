"""What makes a run the same run: what a resume may not change, and the little that a branch may not."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from support.reading import datasets as sources
from support.running import checkpoint
from support.running.config_keys import Config, show
from support.running.inputs import STARTING_POINT, Inputs
from support.running.messages import Mistake, say
from tokenizer import load_tokenizer

# With another value for one of these, the saved step or the saved state would mean something else.
FIXED_KEYS = (
    "data.seq_len",
    "data.shuffle",
    "train.batch_size",
    "train.seed",
    "optim.name",
    "quant.mode",
    "lora.rank",
    "lora.alpha",
    "lora.targets",
    "privacy.noise_multiplier",
)
# These decide which rows a step gets. A branch may change them, since its state stays valid.
DATA_KEYS = ("the training data", "data.seq_len", "data.shuffle", "train.batch_size", "train.seed")


def identity_of(config: Config, inputs: Inputs, dtype: torch.dtype) -> dict[str, Any]:
    settings = config.flat()
    identity = {key: settings[key] for key in FIXED_KEYS} | inputs.identity()
    if not config.has_lora:  # frozen weights are read afresh, in whatever dtype suits the device
        identity["the dtype that the weights are stored in"] = str(dtype)
    if not config.model.init:
        identity["train.output_init"] = config.train.output_init
    return identity


def recall(config: Config) -> None:
    """What was chosen automatically when the run began stays, though it might be chosen differently today."""
    infos = list(checkpoint.manifests(config.folder).values())
    if not infos and config.train.resume_from:
        infos = _info_at(config.train.resume_from)
    stored = infos[-1].get("settings", {}) if infos else {}
    if stored.get("model.init") == config.model.init and not config.model.revision:
        config.model.revision = stored.get("model.revision", "")
    budget = config.privacy
    if budget.epsilon and (stored.get("privacy.epsilon"), stored.get("privacy.delta")) == (
        budget.epsilon,
        budget.delta,
    ):
        budget.noise_multiplier = budget.noise_multiplier or stored["privacy.noise_multiplier"]


def _info_at(source: str) -> list[dict[str, Any]]:
    """Of one checkpoint, or of all those of a run."""
    folder = Path(source).expanduser()
    with suppress(OSError, ValueError):
        return [checkpoint.read_manifest(folder)]
    return list(checkpoint.manifests(folder).values())


def check_resume(config: Config, inputs: Inputs, identity: dict[str, Any], newest: Path, info: dict[str, Any]) -> None:
    refusal = f"cannot resume {config.folder}"
    wanted = config.train.resume_from
    origin = info.get("origin") or {}
    if wanted and wanted != origin.get("path"):
        if origin.get("checksums") not in [checkpoint.digest(other) for other in _info_at(wanted)]:
            raise Mistake(f"{refusal}: it did not start from this train.resume_from. Choose a new train.out_dir")
    for key, change in _differences(inputs, identity, info).items():
        advice = (
            f"Undo that, as --config {config.folder / 'config.toml'} does for settings, or choose another train.out_dir"
        )
        if key.startswith("privacy") or config.privacy.is_on:
            change += ", and this run's privacy budget is spent on its first plan"
        elif key in (*DATA_KEYS, "the tokenizer"):
            advice += f", and go on there with --train.resume_from {newest}"
        raise Mistake(f"{refusal}: {change}. {advice}")


def check_branch(config: Config, inputs: Inputs, identity: dict[str, Any], source: Path, info: dict[str, Any]) -> None:
    refusal = f"cannot branch from {source}"
    if info["settings"].get("privacy.noise_multiplier"):
        raise Mistake(f"{refusal}: it is private, and its budget would be spent twice. Resume that run itself")
    if config.folder.resolve() in source.resolve().parents or source.resolve() in config.folder.resolve().parents:
        raise Mistake(f"{refusal}: choose a train.out_dir that lies apart from it")
    if info["step"] >= inputs.steps:
        raise Mistake(f"{refusal}: it has taken {info['step']} steps, and this run ends at {inputs.steps}; lengthen it")
    free = {*DATA_KEYS, "train.output_init", "the adapter to start from"}
    if not config.has_lora:
        free |= {*STARTING_POINT, "model.rope_theta", "model.rope_scaling"}
    if inputs.shape.arch == "llama":
        free.add("model.max_seq_len")
    differences = _differences(inputs, identity, info)
    if "the tokenizer" in differences and load_tokenizer(source).pieces == inputs.tokenizer.pieces:
        free.add("the tokenizer")  # each id still means the same
    for key, change in differences.items():
        if key not in free:
            raise Mistake(
                f"{refusal}: {change}. Give its run's config.toml as --config, or take only its weights with model.init"
            )
    for key in differences.keys() & DATA_KEYS:
        say(f"note: {differences[key]}; step {info['step'] + 1} takes the rows that it would in a run that began so")


def _differences(inputs: Inputs, identity: dict[str, Any], info: dict[str, Any]) -> dict[str, str]:
    """Each part that is not as in the checkpoint, in words. A model's field that it did not know had its default."""
    fields = [field for field in dataclasses.fields(inputs.shape) if field.default is not dataclasses.MISSING]
    stored = {f"model.{field.name}": field.default for field in fields} | info.get("identity", {})
    differences = {}
    for key, now in identity.items():
        before = stored.get(key, now)
        if isinstance(before, dict) and isinstance(now, dict):
            now = {name: now.get(name) for name in before}
        if before == now:
            continue
        differences[key] = f"{key} has changed"
        if "." in key:  # a setting, and not a hash
            differences[key] += f" from {show(before)} to {show(now)}"
        if key == "the training data":
            differences[key] += _changed_files(info.get("files"), sources.file_digests(inputs.train))
    return differences


def _changed_files(before: dict[str, str] | None, now: dict[str, str]) -> str:
    if before is None:
        return ", or an earlier flatllama read it differently"
    names = [name for name in before | now if before.get(name) != now.get(name)]
    if not names:
        return " in its order, its weights or its hold-out"
    return f" in {', '.join(names[:3])}" + (f" and {len(names) - 3} more files" if names[3:] else "")
