"""From the config as it was given to the one that a run uses, in which each `auto` has its value.

The values come from recipe.py, in four stages: from other keys, from the model, from the data, and from the run's size.
A run that has begun takes them from its checkpoint, though `auto` might choose otherwise today.
"""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch.optim import Optimizer

import optim
import private_run
import recipe
from config import AUTO, LENGTHS, PROJECTIONS, ROPE_PREFIX, Config, Settings
from data import Data, has_examples
from model import PRESETS, LlamaConfig, ModelConfig
from support.formats.chat_mark import mark_chat_tuned
from support.formats.hugging_face import CONFIG, config_from_json
from support.formats.json_files import read_json
from support.formats.model_folders import check_adapter, open_adapter, open_config, open_weights
from support.formats.peft_adapter import Adapter
from support.formats.skeleton import skeleton
from support.formats.weights import Weights
from support.reading.datasets import load_data
from support.running import checkpoint, compiling, config_rules, start_up
from support.running.checkpoint import Info
from support.running.coordination import World, together
from support.running.messages import UserError, as_user_error
from support.running.method import AnyMethod
from support.running.model_config import model_config
from support.running.plan import PRETRAINED_KEY, Plan, check_ranks_agree, open_tokenizer, sample_prompt

OPTIONS = ("betas", "eps", "momentum", "rho")  # arguments of an optimizer's class that have keys of their own
OUR_OPTIMIZERS = (optim.Muon, optim.Sophia, optim.AdamW8bit, optim.AdamW)
LEARNING_RATES = ("optim.lr", "optim.embedding_lr", "optim.head_lr", "optim.vector_lr")


class Stored(NamedTuple):
    """The manifest of the checkpoint that a run starts from."""

    info: Info
    is_branch: bool  # whether that is another run's, from train.resume_from

    @property
    def typed(self) -> list[str]:
        """The keys that its config gave, and `auto` did not choose. Version 1 did not record them."""
        return self.info.get("typed", [])


def resolve_on_all_ranks(given: Config, stored: Stored | None, world: World, method: AnyMethod) -> tuple[Config, Plan]:
    """Each rank reads the files for itself, and then they compare. What cannot work is refused here."""
    mine: list[tuple[Config, Plan]] = []  # which is too large to send to the others
    together(lambda: mine.append(resolve(given, stored, world.size, world.device, method)))
    config, plan = mine[0]
    check_ranks_agree(config, plan, world)
    if not stored:  # a run that has begun goes on as it began
        start_up.check_new_run(config, plan)
    if not stored or stored.info["device"] == "cuda":  # a run that began on a CPU may go on there
        start_up.check_device(config, world.device, plan.flops)
    return config, plan


def resolve(
    given: Config, stored: Stored | None, ranks: int, device: torch.device, method: AnyMethod
) -> tuple[Config, Plan]:
    kept = _kept(given, stored) if stored else {}
    config = from_other_keys(given, kept, ranks)
    method.check(config)

    if kept.get("model.init") == config.model.init and not config.model.revision:
        config = config.replace({"model.revision": kept.get("model.revision", "")})
    pretrained, adapter = open_pretrained(config)
    base = pretrained.config if pretrained else config_of_init(config)
    config = from_the_model(config, kept, pretrained, base, adapter)
    tokenizer = open_tokenizer(config, pretrained, is_new=not stored)
    config = _fill(config, kept, {"model.vocab_size": _grown_vocabulary(base, tokenizer.vocab_size)})

    config = _keep(config, kept, "data.seq_len")  # at which a stored run's data was read
    context = model_config(config, tokenizer.vocab_size, base).max_seq_len
    train, val, seq_len = load_data(config, tokenizer, context, method.answer_fields)
    config = _fill(config, kept, {"data.seq_len": seq_len})
    sizes = model_config(config, tokenizer.vocab_size, base)  # again: a small preset's context is data.seq_len
    if has_examples(train):
        mark_chat_tuned(tokenizer)  # so that the result is asked as it was taught
        config = _fill(config, kept, {"data.pack": sizes.arch == "llama"})
    if config.data.pack and sizes.arch != "llama":
        raise UserError(
            "an example must start on the edge of a patch, so MEGABYTE cannot pack; leave data.pack on auto"
        )

    model = skeleton(sizes, torch.float32, torch.float32, "none")
    parameters = sum(p.numel() for p in model.parameters())
    tokens_per_step = _tokens_per_step(config, train)
    config = _fill(config, kept, {"train.steps": _steps(config, len(train), tokens_per_step, parameters)})
    if config.privacy.is_on:
        config = _fill(config, kept, {"privacy.delta": private_run.default_delta(len(train))})
        config = _keep(config, kept, "privacy.noise_multiplier")  # which spares the search
        noise = config.privacy.noise_multiplier or private_run.least_noise(config, len(train))
        config = config.replace({"privacy.noise_multiplier": noise})
        private_run.planned_epsilon(config, len(train))

    is_ours = not config.model.init or _is_ours(pretrained)
    lr = _learning_rate(config, sizes, parameters, is_ours, tokens_per_step)
    config = _fill(config, kept, {"optim.lr": float(f"{method.lr_factor * lr:.2g}")})
    config = _from_the_size(config, kept, sizes, tokens_per_step, train)
    flops_per_token = model.requires_grad_(not config.has_lora).flops_per_token(config.data.seq_len)
    flops = config.train.steps * tokens_per_step * flops_per_token
    config = _fill(config, {}, {"train.compile": compiling.pays(device, flops)})  # never kept: it is the machine's

    prompt = sample_prompt(config, tokenizer, sizes, has_examples(train))
    plan = Plan(tokenizer, sizes, train, val, tokens_per_step, flops, prompt, pretrained, adapter, is_ours, method)
    return config, plan


def _fill(config: Config, kept: Settings, chosen: Mapping[str, object]) -> Config:
    """What is typed wins over what a stored run has `kept`, and that over what is `chosen` today."""
    now = config.flat()
    return config.replace({key: kept.get(key, value) for key, value in chosen.items() if now[key] is AUTO})


def _keep(config: Config, kept: Settings, key: str) -> Config:
    """A stored run's value, if there is one and none is typed. Otherwise the key stays on auto for now."""
    return _fill(config, kept, {key: AUTO})


# From other keys.


def from_other_keys(config: Config, kept: Settings, ranks: int) -> Config:
    """This stage reads no file, so its refusals come before any work."""
    if config.privacy.is_on:
        config = _fill(config, kept, private_run.DEFAULTS)
    config = _fill(config, kept, {"train.recipe": recipe.default_recipe(is_pretrained=bool(config.model.init))})
    chosen: dict[str, object] = {
        "optim.name": recipe.RECIPES[config.train.recipe].optimizer,
        "optim.clip": 0.0 if config.optim.in_backward else recipe.CLIP,
        "data.val_fraction": 0.0 if config.data.val else AUTO,  # which support/reading/hold_out.py caps for each source
        "data.hold_out": "each_file",
        "data.allow_lossy_tokenizer": False,
    }
    if config.lora.rank and not config.lora.init:
        chosen["lora.alpha"] = recipe.LORA_ALPHA_PER_RANK * config.lora.rank
        chosen["lora.targets"] = list(PROJECTIONS)
    if config.has_lora and config.quant.mode == "int8_weights":
        chosen["quant.matmuls"] = []  # a pretrained model's activations have outliers, and frozen weights gain little
    config = _fill(config, kept, chosen)
    if config.model.depth:
        config = _fill(config, {}, recipe.sizes_for(config.model.depth))
    if not config.model.init:
        config = config.replace({"model.preset": _preset(config)})

    with as_user_error("optim.name"):
        optimizer = optim.optimizer_class(config.optim.name)
    config = _fill(config, kept, default_options(optimizer, recipe.RECIPES[config.train.recipe]))
    config_rules.check(config, ranks)
    if config.privacy.is_on:
        private_run.check_settings(config)
    weight_decay = recipe.WEIGHT_DECAY if config.optim.weight_decay is AUTO else config.optim.weight_decay
    with as_user_error("optim.name"):  # let the class itself refuse its arguments
        groups = optim.parameter_groups(torch.nn.Linear(1, 1), weight_decay)
        optim.build_optimizer(config.optim.name, groups, **optimizer_options(config))
    return config


def _preset(config: Config) -> str:
    preset = config.model.preset or "tiny"
    if config.model.arch == "megabyte" and f"megabyte-{preset}" in PRESETS:
        return f"megabyte-{preset}"
    return preset


def default_options(optimizer: type[Optimizer], chosen: recipe.Recipe) -> Settings:
    """The recipe is for our optimizers and those of torch and bitsandbytes, and a subclass of one inherits it.

    A default that a class declares for itself wins, since its author knows best.
    """
    usual = {"betas": chosen.betas, "eps": recipe.EPS, "momentum": chosen.momentum, "rho": recipe.SOPHIA_RHO}
    if issubclass(optimizer, optim.Sophia):
        usual["betas"] = chosen.sophia_betas
    known = [base for base in optimizer.__mro__ if base in OUR_OPTIMIZERS or _is_from_a_library(base)]
    inherited = optim.constructor_defaults(known[0]) if known else {}
    options: Settings = {}
    for name, own in optim.constructor_defaults(optimizer).items():
        if name in OPTIONS and name in inherited and own == inherited[name]:
            options[f"optim.{name}"] = usual[name]
        elif name == "betas" and isinstance(own, tuple):
            options["optim.betas"] = list(own)
        elif name in OPTIONS and isinstance(own, int | float):
            options[f"optim.{name}"] = own
    return options


def _is_from_a_library(optimizer: type) -> bool:
    return optimizer is not Optimizer and optimizer.__module__.startswith(("torch.optim", "bitsandbytes"))


def optimizer_options(config: Config) -> Settings:
    """The keyword arguments of `optim.build_optimizer`."""
    options = {name: getattr(config.optim, name) for name in ("lr", *OPTIONS)}
    if config.optim.betas:
        options["betas"] = tuple(config.optim.betas)
    args = {}
    for argument in config.optim.args:
        name, has_value, text = argument.partition("=")
        if not has_value:
            raise UserError(f"optim.args are of the form NAME=VALUE, and not {argument!r}")
        if name in ("lr", "weight_decay") or options.get(name) is not AUTO:
            raise UserError(f"{name} has a key of its own; set optim.{name}, and not optim.args")
        args[name] = _value_of(text)
    return options | {"args": args}


def _value_of(text: str) -> object:
    """JSON, with Python's spelling of its constants too. Anything else is a string."""
    constants = {"True": True, "False": False, "None": None}
    with suppress(ValueError):
        value = json.loads(text.replace("(", "[").replace(")", "]"))
        return tuple(value) if isinstance(value, list) else value
    return constants.get(text, text)


# From the model.


def open_pretrained(config: Config) -> tuple[Weights | None, Adapter | None]:
    """model.init and lora.init. A dry run does without the weights, wherever a config.json gives the sizes."""
    adapter = open_adapter(config.lora.init) if config.lora.init else None
    folder = Path(config.model.init).expanduser()
    has_config_json = not folder.exists() or (folder / CONFIG).exists()  # a hub model has one
    if not config.model.init or (config.train.dry_run and has_config_json):
        return None, adapter
    is_rank_zero = os.environ.get("RANK", "0") == "0"  # one rank is enough to check every byte of a checkpoint
    pretrained = open_weights(config.model.init, config.model.revision, verify=is_rank_zero)
    if pretrained.is_bitnet and config.quant.mode != "bitnet":
        raise UserError("model.init is a BitNet; set quant.mode = bitnet")
    if adapter:
        check_adapter(adapter, pretrained)
    return pretrained, adapter


def config_of_init(config: Config) -> ModelConfig | None:
    """For a dry run: the sizes of model.init, without its weights."""
    if not config.model.init:
        return None
    path = Path(config.model.init).expanduser() / CONFIG
    if path.exists():
        return config_from_json(read_json(path), path)
    if config.model.preset:
        return PRESETS[config.model.preset]
    return open_config(config.model.init, config.model.revision)


def from_the_model(
    config: Config, kept: Settings, pretrained: Weights | None, base: ModelConfig | None, adapter: Adapter | None
) -> Config:
    if pretrained:
        config = config.replace({"model.revision": pretrained.revision})
    if adapter:
        config = _from_the_adapter(config, adapter)
    if base:
        config = _keep(config, kept, "model.vocab_size")
    if "model.patch_size" in kept:  # a stored MEGABYTE has a weight for each of its positions
        config = _keep(config, kept, "model.max_seq_len")
    chosen: dict[str, object] = {}
    if isinstance(base, LlamaConfig) and config.model.rope_scaling_factor:
        chosen |= _stretched_context(config, base, is_new=not kept)
    if not base:
        chosen |= _attention(config)
    return _fill(config, kept, chosen)


def _stretched_context(config: Config, base: LlamaConfig, is_new: bool) -> Settings:
    """The factor is the whole stretch, as in a config.json. It replaces any that the model has already."""
    factor = config.model.rope_scaling_factor
    if not base.rope_scaling:
        original = {f"model.{ROPE_PREFIX}original_max_position_embeddings": base.max_seq_len}
        return original | {"model.max_seq_len": int(base.max_seq_len * max(1, factor))}
    own = base.rope_scaling.factor
    if factor < own and is_new and not config.model.max_seq_len:
        raise UserError(
            f"model.init is stretched {own:g} times already, and model.rope_scaling_factor replaces that. "
            f"For {factor:g} times its context, give {factor * own:g}; to stretch it less, set model.max_seq_len too"
        )
    return {"model.max_seq_len": int(base.max_seq_len * max(1, factor / own))}


def _from_the_adapter(config: Config, adapter: Adapter) -> Config:
    """An adapter to continue decides the shape of the adapters."""
    typed = {"rank": config.lora.rank, "alpha": config.lora.alpha, "targets": sorted(config.lora.targets or ())}
    found = {"rank": adapter.rank, "alpha": adapter.alpha, "targets": sorted(adapter.targets)}
    for key, value in found.items():
        if typed[key] and typed[key] != value:
            raise UserError(f"lora.{key} is {value} in lora.init and cannot change; set it to that")
    return config.replace({f"lora.{key}": value for key, value in found.items()})


def _attention(config: Config) -> Settings:
    """Biases or QK-norm. A published model stays as it was published."""
    model = config.model
    preset = PRESETS[model.preset]
    if not isinstance(preset, LlamaConfig) or preset.vocab_size:
        return {}
    neither = {"model.attention_bias": False, "model.qk_norm": False}
    is_typed = model.attention_bias or model.qk_norm or model.qkv_bias  # no other tool opens two of these together
    if is_typed:
        return neither
    dim = model.dim or preset.dim
    wanted = recipe.attention_for(recipe.RECIPES[config.train.recipe], dim)
    heads_divide_dim = dim % (model.n_heads or preset.n_heads) == 0  # which transformers needs of a Llama
    if wanted is None or (wanted == "attention_bias" and not heads_divide_dim):
        return neither
    return neither | {f"model.{wanted}": True}


def _grown_vocabulary(base: ModelConfig | None, tokens: int) -> int | None:
    """Tokens that were added to a pretrained model's tokenizer get new rows in its embedding."""
    return tokens if base and tokens > base.vocab_size else AUTO


def _is_ours(pretrained: Weights | None) -> bool:
    """Whether train.py pretrained it. Its config.json says so, or else the checkpoints of the run that it lies in."""
    if not pretrained:
        return False
    infos = checkpoint.manifests(pretrained.folder) or checkpoint.manifests(pretrained.folder.parent)
    return PRETRAINED_KEY in pretrained.declared or any(not info["settings"]["model.init"] for info in infos.values())


# From the data, and the run's size.


def _tokens_per_step(config: Config, train: Data) -> float:
    if has_examples(train) and not config.privacy.is_on:  # the lengths of private examples must decide nothing
        return config.train.batch_size * train.token_count / len(train)
    return config.train.batch_size * config.data.seq_len


def typed_tokens(config: Config, parameters: int) -> float | None:
    """The run's length, if that is given in tokens."""
    if config.train.tokens_per_parameter:
        return config.train.tokens_per_parameter * parameters
    return config.train.tokens


def _steps(config: Config, sequences: int, tokens_per_step: float, parameters: int) -> int:
    if tokens := typed_tokens(config, parameters):
        return math.ceil(tokens / tokens_per_step)
    return math.ceil((config.train.epochs or 1) * sequences / config.train.batch_size)


def _learning_rate(config: Config, sizes: ModelConfig, parameters: int, is_ours: bool, tokens_per_step: float) -> float:
    if config.model.init:
        return recipe.fine_tuning_lr(parameters, config.has_lora, is_ours)
    chosen = recipe.RECIPES[config.train.recipe]
    optimizer = optim.optimizer_class(config.optim.name)
    return recipe.pretraining_lr(chosen, optimizer, sizes.dim * sizes.patch_size, tokens_per_step, config.train.steps)


def _from_the_size(config: Config, kept: Settings, sizes: ModelConfig, tokens_per_step: float, train: Data) -> Config:
    chosen = recipe.RECIPES[config.train.recipe]
    width = sizes.dim * sizes.patch_size
    optimizer = optim.optimizer_class(config.optim.name)
    steps = config.train.steps
    lr = config.optim.lr
    if config.schedule.final_lr > lr:
        raise UserError(f"schedule.final_lr is above optim.lr, which is {lr}")
    epochs = steps * config.train.batch_size / len(train)
    weight_decay = recipe.WEIGHT_DECAY
    if chosen is recipe.BY_KIND and not config.model.init and not has_examples(train):
        weight_decay = recipe.weight_decay(width, tokens_per_step, steps, epochs)
    values: dict[str, object] = {
        "optim.weight_decay": weight_decay,
        "optim.vector_lr": lr,
        "schedule.warmup": recipe.warmup(chosen, optimizer, steps),
        "train.eval_every": recipe.eval_every(steps, epochs),
    }
    if not config.has_lora:
        values["optim.embedding_lr"] = recipe.embedding_lr(chosen, lr, sizes.dim, sizes.tie_embeddings)
    if not config.has_lora and not sizes.tie_embeddings:
        values["optim.head_lr"] = recipe.head_lr(chosen, lr)
    return _fill(config, kept, values)


# What a stored run keeps.


def _kept(given: Config, stored: Stored) -> Settings:
    """The values for the keys that are on auto now: the stored run's, less those that a change has outdated."""
    kept = {key: value for key, value in stored.info["settings"].items() if value is not AUTO}
    if "model.patch_size" in stored.info["identity"]:
        kept |= {key: stored.info["identity"][key] for key in ("model.patch_size", "model.max_seq_len")}
    now = given.flat()
    defaults = Config().flat()
    # A flag that is left out counts as changed. Otherwise the command without it would resume the variant.
    no_longer_typed = [key for key in stored.typed if now.get(key) is AUTO]

    def has_changed(*keys: str) -> bool:
        for key in keys:
            was = kept.get(key, defaults[key])
            is_typed_otherwise = now[key] is not AUTO and now[key] != was
            if is_typed_otherwise or key in no_longer_typed:
                return True
        return False

    outdated = [*no_longer_typed]
    if has_changed(*LENGTHS):
        outdated += ["train.steps"]
    if has_changed("data.text_seq_len") and "data.text_seq_len" in kept:
        outdated += ["data.seq_len"]
    if has_changed("privacy.epsilon"):
        outdated += ["privacy.noise_multiplier"]
    if has_changed("optim.in_backward"):
        outdated += ["optim.clip"]
    if has_changed("lora.rank", "quant.mode", "optim.name"):  # which is refused later, by its own name
        outdated += ["quant.matmuls", *(f"optim.{name}" for name in OPTIONS)]
    if stored.is_branch:  # it gets what a run that began with its settings would get
        has_new_data = has_changed("data.train", "data.val", "data.weights", "data.exclude")
        has_new_size = has_changed("train.steps", *LENGTHS, "train.batch_size", "data.seq_len")
        if has_new_data:
            outdated += [key for key in kept if key.startswith("data.")]
        if has_new_data or has_new_size or "data.seq_len" in outdated:
            outdated += [*LEARNING_RATES, "optim.weight_decay", "schedule.warmup", "train.eval_every", "train.steps"]
        outdated += ["data.seq_len"]  # the same data gives the same length, and other data must not be cut to it

    if "optim.lr" in no_longer_typed:
        outdated += LEARNING_RATES
    elif has_changed("optim.lr") and kept.get("optim.lr"):  # the others keep their ratio to it
        ratio = now["optim.lr"] / kept["optim.lr"]
        kept |= {key: kept[key] * ratio for key in LEARNING_RATES if key in kept}
    return {key: value for key, value in kept.items() if key not in outdated}
