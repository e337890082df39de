"""What follows from a run's settings: the defaults that depend on other keys, what is refused, and what is idle."""

import math
from dataclasses import asdict, replace
from typing import Any

import torch

from config import PROJECTIONS, ROPE_PREFIX, Config
from model import PRESETS, ModelConfig, RopeScaling
from optim import added_classes, build_optimizer, in_steps, optimizer_class, parameter_groups, takes
from quant import MATMULS
from support.running.messages import Mistake, as_mistake, require

USUAL_OPTIONS: dict[str, Any] = {"betas": [0.9, 0.95], "eps": 1e-8, "momentum": 0.95, "rho": 0.04}


def resolve(config: Config, ranks: int) -> None:
    """Fill in the defaults that depend on other keys, then refuse what cannot work, before any work is done."""
    _fill_defaults(config)
    _check_values(config, ranks)
    present = _features(config, ranks)
    for first, second, reason in REFUSED:
        if first in present and second in present:
            raise Mistake(f"{first} cannot be combined with {second}: {reason}")
    make_optimizer(config, parameter_groups(torch.nn.Linear(1, 1), config.optim.weight_decay))
    for package, is_wanted in (("tensorboard", config.train.tensorboard), ("wandb", config.train.wandb_project)):
        if is_wanted:
            require(package)


def make_optimizer(config: Config, groups: list[dict[str, Any]], compiler: Any = None) -> torch.optim.Optimizer:
    settings = config.optim
    options = {name: getattr(settings, name) for name in ("lr", *USUAL_OPTIONS)}
    options["betas"] = tuple(settings.betas) if settings.betas else None
    with as_mistake("optim.name"):
        return build_optimizer(settings.name, groups, config.train.seed, compiler, **options)


def _fill_defaults(config: Config) -> None:
    lora = config.lora
    optim = config.optim
    if optim.lr is None:  # the rate that suits a new model would wreck a trained one. An adapter starts from nothing
        optim.lr = 2e-4 if config.has_lora else 2e-5 if config.model.init else 1e-3
    if lora.rank and not lora.init:
        lora.alpha = lora.alpha or 2.0 * lora.rank
        lora.targets = lora.targets or list(PROJECTIONS)
    if config.has_lora and config.quant.mode == "int8_weights" and config.quant.matmuls is None:
        config.quant.matmuls = []  # a pretrained model's activations have outliers, and its frozen weights gain little
    if config.data.val_fraction is None and (config.data.val or config.privacy.is_on):
        config.data.val_fraction = 0.0
    config.data.hold_out = config.data.hold_out or "each_file"
    if optim.clip is None:
        optim.clip = 0.0 if optim.in_backward or config.privacy.is_on else 1.0
    optim.betas = optim.betas or None
    if optim.name == "sophia" and not optim.betas:
        optim.betas = [0.965, 0.99]
    for name, value in USUAL_OPTIONS.items():
        if getattr(optim, name) is None and optim.name not in added_classes():  # which keep their own defaults
            setattr(optim, name, list(value) if name == "betas" else value)
    if not config.model.init:
        config.model.preset = config.model.preset or "tiny"
        if config.model.arch == "megabyte" and f"megabyte-{config.model.preset}" in PRESETS:
            config.model.preset = f"megabyte-{config.model.preset}"


def _check_values(config: Config, ranks: int) -> None:
    data = config.data
    train = config.train
    optim = config.optim
    quant = config.quant
    has_privacy_keys = config.privacy.delta not in (None, 1e-5) or config.privacy.clip != 1
    lengths = [f"train.{name}" for name in ("steps", "epochs", "tokens") if getattr(train, name)]
    unknown_targets = [name for name in config.lora.targets or () if name not in PROJECTIONS]
    for is_wrong, message in (
        (not data.train and not train.dry_run, "there is nothing to train on: set data.train to files or folders"),
        (len(lengths) > 1, f"set {' or '.join(lengths[:2])}, not both"),
        (data.val and data.val_fraction, "set data.val or data.val_fraction, not both"),
        (quant.matmuls is not None and quant.mode == "none", "quant.matmuls has no effect without a quant.mode"),
        ({*(quant.matmuls or ())} - {*MATMULS}, f"quant.matmuls are among {', '.join(MATMULS)}"),
        (quant.mode == "bitnet" and "output" not in quant.in_int8, "a BitNet needs output in quant.matmuls"),
        (bool(data.prompt_field) != bool(data.response_field), "set both data.prompt_field and data.response_field"),
        (data.raw and data.prompt_field, "data.raw reads no fields; remove data.prompt_field"),
        (config.has_lora and not config.model.init, "LoRA adapts a trained model; set model.init"),
        (unknown_targets, f"lora.targets are among {', '.join(PROJECTIONS)}, not {', '.join(unknown_targets)}"),
        (has_privacy_keys and not config.privacy.is_on, "privacy is off until privacy.epsilon is set"),
        (optim.betas and len(optim.betas) not in (2, 3), "optim.betas must be two numbers, or three for AdEMAMix"),
        (config.schedule.final_lr > (optim.lr or 0), f"schedule.final_lr is above optim.lr, which is {optim.lr}"),
        (ranks % (train.shard_size or 1), f"train.shard_size must divide the number of ranks, which is {ranks}"),
    ):
        if is_wrong:
            raise Mistake(message)


def _features(config: Config, ranks: int) -> set[str]:
    train = config.train
    optim = config.optim
    flags = {
        "optim.in_backward": optim.in_backward,
        "optim.clip": optim.clip,
        "gradient accumulation": 0 < train.micro_batch_size < math.ceil(train.batch_size / ranks),
        "bitsandbytes": optim.name.startswith(("bnb_", "bitsandbytes.")),
        "sharding": config.is_sharded(ranks),
        "train.shard_size": train.shard_size > 1,
        "sophia": optim.name == "sophia",
        "bitnet": config.quant.mode == "bitnet",
        "an int8 weight gradient": "weight_grad" in config.quant.in_int8 and not config.has_lora,
        "megabyte": config.model.arch == "megabyte" or (config.model.preset or "").startswith("megabyte"),
        "LoRA": config.has_lora,
        "privacy": config.privacy.is_on,
        "data.val_fraction": config.data.val_fraction,
        "train.resume_from": train.resume_from,
        "data.weights": config.data.weights,
        "data.pack": config.data.pack,
        "data.shuffle = false": not config.data.shuffle,
    }
    return {name for name, is_on in flags.items() if is_on}


REFUSED = [
    ("optim.in_backward", "gradient accumulation", "each gradient is applied at once. Set train.micro_batch_size = 0"),
    ("optim.in_backward", "optim.clip", "the gradients are gone before their global norm is known. Set optim.clip = 0"),
    ("bitsandbytes", "sharding", "its optimizers cannot step FSDP's tensors. Use optim.name = adamw8bit"),
    ("LoRA", "bitnet", "a float adapter cannot be merged into ternary weights. Train all the weights"),
    ("megabyte", "data.pack", "an example must start on the edge of a patch. Leave data.pack on auto"),
    ("privacy", "optim.in_backward", "an example's whole gradient must be known before it is clipped. Turn that off"),
    ("privacy", "sophia", "its Hessian pass reads the examples without noise. Choose another optimizer"),
    ("privacy", "an int8 weight gradient", "its scales are shared by examples. Set quant.matmuls to output input_grad"),
    ("privacy", "data.val_fraction", "validation loss has no noise. Give public examples as data.val"),
    ("privacy", "data.pack", "each example is clipped in a row of its own. Leave data.pack on auto"),
    ("privacy", "data.shuffle = false", "the guarantee rests on random sampling. Leave data.shuffle on"),
    ("privacy", "train.shard_size", "a private run never shards, so the key has no use. Leave it at 0"),
    ("privacy", "train.resume_from", "a branch would spend the budget twice. Resume the run itself, or use model.init"),
    ("privacy", "data.weights", "the guarantee rests on sampling all examples alike. Remove the weights"),
]


def idle_settings(config: Config, steps: int, has_validation: bool) -> list[str]:
    """A note for each setting that was given, and cannot take effect in a run of `steps`."""
    schedule = config.schedule
    kind = optimizer_class(config.optim.name)
    idle_because = {f"optim.{name}": f"{config.optim.name} has none" for name in USUAL_OPTIONS if not takes(kind, name)}
    for keys, is_idle, reason in (
        ("optim.hessian_every", config.optim.name != "sophia", "it is for sophia"),
        ("schedule.decay schedule.tail", schedule.name != "wsd", "it is for the wsd schedule"),
        ("schedule.power", schedule.name != "polynomial", "it is for the polynomial schedule"),
        ("schedule.final_lr", schedule.name == "constant", "a constant schedule does not decay"),
        ("lora.alpha lora.dropout lora.targets", not config.has_lora, "lora.rank is 0"),
        ("train.output_init", config.model.init, "the weights come from model.init"),
        ("train.dry_run_ranks train.dry_run_gb", not config.train.dry_run, "this is no dry run"),
        ("train.sample_prompt train.sample_every", not config.train.sample_tokens, "train.sample_tokens is 0"),
        ("train.eval_every train.eval_rows", not has_validation, "there is no validation set"),
        ("train.keep_every", config.train.keep_every > steps, f"the run has only {steps} steps"),
        ("train.micro_batch_size", config.privacy.is_on and not config.has_lora, "each example runs alone"),
        ("data.text_field data.encoding", config.data.raw, "data.raw reads bytes"),
        ("model.revision", not config.model.init, "there is no model.init"),
    ):
        if is_idle:
            idle_because |= dict.fromkeys(keys.split(), reason)
    given = config.flat()
    usual = Config().flat() | {f"optim.{name}": value for name, value in USUAL_OPTIONS.items()}
    notes = [f"{key} has no effect: {why}" for key, why in idle_because.items() if given[key] not in (usual[key], None)]

    warmup = in_steps(schedule.warmup, steps)
    if warmup > steps or (warmup == steps and schedule.name != "constant"):
        notes.append(f"schedule.warmup is {warmup} steps and the run has {steps}, so the warm-up is all that happens")
    elif schedule.name == "wsd" and schedule.decay > max(1, steps - warmup):
        notes.append(f"schedule.decay is cut to the {steps - warmup} steps that follow the warm-up")
    return notes


def model_config(config: Config, tokens: int, initial: ModelConfig | None) -> ModelConfig:
    """The model's shape, for a tokenizer of `tokens` ids and, with model.init, the shape of that."""
    shape = initial or PRESETS[config.model.preset or ""]
    if config.model.arch not in (None, shape.arch):
        source = config.model.init or config.model.preset
        raise Mistake(f"model.arch is {config.model.arch}, but {source} is a {shape.arch}")
    changes = _changes_to(shape, config)
    if initial:
        _check_fits_weights(config, initial, changes)
    else:
        derived = {"dim": ["ffn_dim", "head_dim"], "n_heads": ["n_kv_heads", "head_dim"]}  # 0 derives them afresh
        changes = {name: 0 for changed in changes for name in derived.get(changed, [])} | changes
        if not shape.vocab_size:
            changes = {"vocab_size": tokens, "max_seq_len": config.data.seq_len or shape.max_seq_len} | changes
    with as_mistake("[model]"):
        shape = replace(shape, **{name: value for name, value in changes.items() if name in vars(shape)})
    if shape.vocab_size < tokens:
        raise Mistake(f"the tokenizer has {tokens:,} ids, but the model {shape.vocab_size:,}; set model.vocab_size")
    if (config.data.seq_len or 0) > shape.max_seq_len:
        raise Mistake(f"data.seq_len is past the model's context of {shape.max_seq_len:,}; set model.max_seq_len")
    return shape


def _changes_to(shape: ModelConfig, config: Config) -> dict[str, Any]:
    """The fields that the [model] section sets."""
    given = {name: value for name, value in asdict(config.model).items() if value is not None}
    changes = {name: value for name, value in given.items() if name not in ("init", "preset", "arch", "revision")}
    rope = {name.removeprefix(ROPE_PREFIX): changes.pop(name) for name in given if name.startswith(ROPE_PREFIX)}
    if rope:
        scaling = replace(getattr(shape, "rope_scaling", None) or RopeScaling(0), **rope)
        if scaling.factor <= 0 or scaling.high_freq_factor <= scaling.low_freq_factor:
            raise Mistake(f"set model.{ROPE_PREFIX}factor above 0, and the high_freq_factor above the low one")
        changes["rope_scaling"] = scaling
    for name, value in changes.items():
        if name not in vars(shape) and value != getattr(shape, name, None):
            raise Mistake(f"model.{name} does not apply to a {shape.arch}; remove it, or change model.arch")
    return changes


def _check_fits_weights(config: Config, initial: ModelConfig, changes: dict[str, Any]) -> None:
    preset = PRESETS.get(config.model.preset or "")
    if preset and (preset.dim, preset.n_layers, preset.ffn_dim) != (initial.dim, initial.n_layers, initial.ffn_dim):
        raise Mistake(f"model.init is not of the shape {config.model.preset}; remove model.preset")
    free = {"rope_theta", "rope_scaling", "max_seq_len"} if initial.arch == "llama" else {"rope_theta"}
    if config.has_lora:  # an adapter could not record a change
        free = set()
    for name, value in changes.items():
        if name not in free and value != getattr(initial, name):
            raise Mistake(f"model.{name} is {getattr(initial, name)} in model.init and cannot change; remove it")
