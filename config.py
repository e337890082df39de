"""A run's settings: the keys, how TOML and the command line set them, and every combination that is refused."""

import difflib
import json
import math
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from cli import command
from model import PRESETS, ModelConfig
from quant import MATMULS, MODES
from tokenizer import decode_text

VERSION = 1
HEADER = "# The settings of this run, written by flatllama."
OPTIMIZERS = ("adamw", "adamw8bit", "sophia", "muon", "bnb_adamw8bit", "bnb_paged_adamw")
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
DTYPE_NAMES = ("auto", "fp32", "mixed", "bf16")
SHIPPED = Path(__file__).parent / "configs"
SYNONYMS = {"float32": "fp32", "bfloat16": "bf16"}


def key(default: Any, help: str, choices: Iterable[str] = (), least: float = 0, below: float = math.inf) -> Any:
    """A setting. A default of None means that its help says how it is chosen."""
    rules = {"help": help, "choices": tuple(choices), "least": least, "below": below}
    return field(default_factory=lambda: default.copy() if isinstance(default, list) else default, metadata=rules)


@dataclass
class ModelSettings:
    init: str = key("", "a model to start from: a folder, a run, a Meta checkpoint or a hub name")
    preset: str | None = key(None, "the model's shape; that of init, or else tiny", PRESETS)
    arch: str | None = key(None, "the architecture; that of the preset or of init", ("llama", "megabyte"))
    dim: int | None = key(None, "width, for each byte in MEGABYTE; this and the keys below change the preset", least=1)
    n_layers: int | None = key(None, "number of blocks", least=1)
    n_heads: int | None = key(None, "query heads", least=1)
    n_kv_heads: int | None = key(None, "key and value heads; n_heads if that is set", least=1)
    ffn_dim: int | None = key(None, "feed-forward width; about 8/3 of dim if that is set", least=1)
    vocab_size: int | None = key(None, "rows of the embedding; the preset's, or else the tokenizer's", least=1)
    tie_embeddings: bool | None = key(None, "use the embedding as the output layer")
    max_seq_len: int | None = key(None, "context; data.seq_len for the small presets", least=1)
    rope_theta: float | None = key(None, "base of the rotary frequencies", least=1)
    patch_size: int | None = key(None, "MEGABYTE: bytes in a patch", least=1)
    local_dim: int | None = key(None, "MEGABYTE: width of the local model", least=1)
    local_layers: int | None = key(None, "MEGABYTE: blocks of the local model", least=1)
    local_heads: int | None = key(None, "MEGABYTE: query heads of the local model", least=1)
    local_kv_heads: int | None = key(None, "MEGABYTE: its key and value heads", least=1)
    local_ffn_dim: int | None = key(None, "MEGABYTE: its feed-forward width", least=1)


@dataclass
class DataSettings:
    train: list[str] = key([], "files, folders or globs; @stdlib is Python's own sources and help")
    val: list[str] = key([], "a separate validation set")
    val_fraction: float | None = key(None, "hold out this much of the end of train; 0.05 if there is no val", below=1)
    tokenizer: str | None = key(None, "bytes, a tokenizer file or a folder; that of model.init, or else bytes")
    seq_len: int = key(256, "tokens in a sequence", least=1)
    shuffle: bool = key(True, "a fresh order in each epoch, or else file order")
    text_field: str = key("text", "the field of a JSON or Parquet row that holds the text")
    prompt_field: str = key("", "for examples in a layout that is not recognised: the column of the prompt")
    response_field: str = key("", "and the column of the response")
    pack: bool | None = key(None, "compute on examples without their padding; on, except under privacy or MEGABYTE")
    raw: bool = key(False, "read every file as bytes, unchanged; needs the bytes tokenizer")
    cache_dir: str = key("", "where tokens are kept; ~/.cache/flatllama if empty")
    weights: list[float] = key([], "for each entry of train, its share of the sequences; by default they are joined")
    exclude: list[str] = key([], "globs of files to leave out")
    encoding: str = key("", "the encoding of text files, where it cannot be told")
    token_dtype: str | None = key(None, "the type of the ids in .bin files without a header", ("uint16", "uint32"))
    chat_template: str = key("", "llama2, llama3, chatml or a Jinja file; by default the model's own")
    special_tokens: list[str] = key([], "control tokens of the tokenizer that the data may spell")


@dataclass
class TrainSettings:
    out_dir: str | None = key(None, "the run's folder; under runs/, named after the config and --data.train")
    steps: int | None = key(None, "optimizer steps; set this or epochs", least=1)
    epochs: float | None = key(None, "passes over the data; 1 if there are no steps", least=1e-9)
    batch_size: int = key(16, "sequences in an optimizer step, over all ranks", least=1)
    micro_batch_size: int = key(0, "sequences that a rank runs at once; 0 is its whole share")
    seed: int = key(0, "for the weights, the order of the data and all other random bits")
    output_init: float = key(0.1, "scales the first weights of each block's output and down projections")
    device: str = key("auto", "where to train", ("auto", "cpu", "cuda", "mps"))
    dtype: str = key("auto", "mixed is bf16 compute on fp32 weights, and is auto where bf16 is fast", DTYPE_NAMES)
    compile: bool | None = key(None, "torch.compile each block; on CUDA, and on a CPU for runs long enough to gain")
    activation_checkpointing: bool = key(False, "recompute each block in backward, to save memory")
    shard_size: int = key(0, "ranks that share one copy of the model, such as those of a node; 0 is all")
    checkpoint_every: int = key(1000, "steps between checkpoints; 0 saves at the end only")
    keep_checkpoints: int = key(2, "how many of the newest stay, beside the best", least=1)
    eval_every: int = key(500, "steps between validations, which also come with each checkpoint")
    eval_rows: int = key(1024, "validate on at most this many evenly spaced sequences; 0 is all")
    log_every: int = key(10, "steps between rows of metrics.jsonl")
    sample_every: int = key(1000, "steps between samples; 0 samples at the end only")
    sample_prompt: str = key("\n", "what a sample continues")
    sample_tokens: int = key(200, "the length of a sample; 0 is no samples")
    tensorboard: bool = key(False, "log to out_dir/tensorboard too")
    wandb_project: str = key("", "log to this wandb project too")
    dry_run: bool = key(False, "print the memory that each rank will need, and stop")
    dry_run_ranks: int = key(0, "the number of ranks to plan for; 0 is as launched")


@dataclass
class OptimSettings:
    name: str = key("adamw", f"{', '.join(OPTIMIZERS)}, or a class such as torch.optim.SGD")
    lr: float = key(1e-3, "the peak learning rate")
    betas: list[float] | None = key(None, "0.9 0.95, or 0.965 0.99 for sophia", below=1)
    eps: float = key(1e-8, "Adam's epsilon")
    weight_decay: float = key(0.1, "for matrices; norms never decay")
    clip: float | None = key(None, "the largest global gradient norm; 1, or 0 (off) with in_backward or privacy")
    in_backward: bool = key(False, "apply and free each gradient as soon as it exists")
    momentum: float = key(0.95, "for muon, and for a named class that has one", below=1)
    rho: float = key(0.04, "for sophia: a larger one clips fewer coordinates")
    hessian_every: int = key(10, "for sophia: steps between Hessian estimates", least=1)


@dataclass
class ScheduleSettings:
    name: str = key("wsd", "wsd is warm-up, stable, decay", ("constant", "cosine", "polynomial", "wsd"))
    warmup: int | float = key(0.05, "steps, or a fraction of the run such as 0.05")
    final_lr: float = key(0.0, "the rate that the decay ends at")
    decay: int | float = key(0.5, "for wsd: the length of the decay, in steps or as a fraction")
    tail: str = key("linear", "for wsd: the shape of the decay", ("linear", "cosine"))
    power: float = key(1.0, "for polynomial: the exponent")


@dataclass
class QuantSettings:
    mode: str = key("none", "how the linear layers train", ("none", "int8_mixed", "int8_weights", "bitnet"))
    matmuls: list[str] | None = key(None, "which of output, input_grad and weight_grad run in int8; by the mode")

    @property
    def in_int8(self) -> list[str]:
        return list(MODES.get(self.mode, ())) if self.matmuls is None else self.matmuls


@dataclass
class LoraSettings:
    rank: int = key(0, "0 is off: all the weights train")
    alpha: float | None = key(None, "the adapter is scaled by alpha / rank; twice the rank", least=1e-9)
    dropout: float = key(0.0, "on the adapters' inputs", below=1)
    targets: list[str] | None = key(None, "which projections get adapters; all seven")
    init: str = key("", "an adapter to continue, which then sets rank, alpha and targets")


@dataclass
class PrivacySettings:
    epsilon: float | None = key(None, "the privacy budget; this or noise_multiplier turns DP-SGD on", least=1e-9)
    noise_multiplier: float | None = key(None, "the noise's deviation over clip; the least for epsilon", least=0.1)
    delta: float = key(1e-5, "the chance that the guarantee fails; keep it below 1 / examples", least=1e-300, below=1)
    clip: float = key(1.0, "the largest gradient norm of one example", least=1e-9)

    @property
    def is_on(self) -> bool:
        return bool(self.epsilon or self.noise_multiplier)


@dataclass
class Config:
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    quant: QuantSettings = field(default_factory=QuantSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    privacy: PrivacySettings = field(default_factory=PrivacySettings)

    @property
    def has_lora(self) -> bool:
        return bool(self.lora.rank or self.lora.init)

    def rows_at_once(self, ranks: int) -> int:
        """The rows of a micro-batch. Without adapters, a private run takes one example at a time."""
        share = math.ceil(self.train.batch_size / ranks)
        return 1 if self.privacy.is_on and not self.has_lora else min(self.train.micro_batch_size or share, share)

    def shard_count(self, ranks: int) -> int:
        """How many ranks share one copy of the model. Clipping needs whole gradients, so a private run replicates."""
        return 1 if self.privacy.is_on else self.train.shard_size or ranks

    def flat(self) -> dict[str, Any]:
        return {f"{section}.{name}": value for section, keys in asdict(self).items() for name, value in keys.items()}

    def to_toml(self) -> str:
        lines = [HEADER, f"version = {VERSION}"]
        for section, keys in asdict(self).items():
            lines += ["", f"[{section}]", *(f"{name} = {show(v)}" for name, v in keys.items() if v is not None)]
        return "\n".join(lines) + "\n"


KEYS = {f"{section}.{key.name}": key for section, settings in vars(Config()).items() for key in fields(settings)}


def show(value: Any) -> str:
    return "auto" if value is None else json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def explain(name: str) -> str:
    rules = KEYS[name].metadata
    return rules["help"] + (f" ({', '.join(rules['choices'])})" if rules["choices"] else "")


def help_text() -> str:
    names = ", ".join(sorted(path.stem for path in SHIPPED.glob("*.toml")))
    lines = [f"usage: {command('train')} --config FILE.toml [--section.key VALUE ...]"]
    lines += [f"FILE may also be the name of a shipped config: {names}", ""]
    lines += [f"  {f'--{name} {show(default)}':<42}{explain(name)}" for name, default in Config().flat().items()]
    return "\n".join(lines)


def nearest(word: str, known: Iterable[str], is_key: bool = True) -> str:
    """A suggestion for a mistyped name. The right key in the wrong section counts as close."""
    same_key = [name for name in known if is_key and name.rpartition(".")[2] == word.rpartition(".")[2]]
    matches = difflib.get_close_matches(word, same_key or list(known), n=1, cutoff=0 if same_key else 0.5)
    return f"; did you mean {matches[0]}?" if matches else ""


def _convert(value: Any, kind: Any, is_typed: bool) -> Any:
    """`value` as a `kind`, or a TypeError. Text that was typed on the command line is parsed first."""
    if isinstance(kind, UnionType):
        if value == "auto" and NoneType in get_args(kind):
            return None
        for option in get_args(kind)[:-1]:
            try:
                return _convert(value, option, is_typed)
            except (TypeError, ValueError):
                pass
        return _convert(value, get_args(kind)[-1], is_typed)
    if get_origin(kind) is list:
        if is_typed and isinstance(value, str) and re.fullmatch(r'\[\s*(".*"|[\d.,\se-]*)\s*\]', value):
            value, is_typed = json.loads(value), False
        elif is_typed and isinstance(value, str) and get_args(kind) == (float,):
            value = value.split(",")
        items = value if isinstance(value, list) else [value]
        return [_convert(item, get_args(kind)[0], is_typed) for item in items if item != ""]
    if is_typed and isinstance(value, str) and kind is not str:
        value = {"true": True, "false": False}.get(value.lower(), value)
        if isinstance(value, str):
            value = int(value) if re.fullmatch(r"-?[\d_]+", value) else float(value)
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value > 1 and value.is_integer():  # such as 1e5
        return int(value)
    if type(value) is not kind:
        raise TypeError
    return value


def _set(config: Config, name: str, value: Any, where: str, is_typed: bool) -> None:
    if name not in KEYS:
        raise ValueError(f"{where}: there is no key {name}{nearest(name, KEYS) or '; --help lists them'}")
    kind, rules = KEYS[name].type, KEYS[name].metadata
    try:
        value = _convert(value, kind, is_typed)
    except (TypeError, ValueError, OverflowError):
        words = {"list[str]": "a list of texts", "list[float]": "a list of numbers", "bool": "true or false",
                 "float": "a number", "int": "a whole number", "str": "one text"}  # fmt: skip
        wanted = next(text for word, text in words.items() if word in str(kind))
        raise ValueError(f"{where}: {name} must be {wanted}, not {value!r:.60}") from None
    if rules["choices"] and value is not None and (value := SYNONYMS.get(value, value)) not in rules["choices"]:
        known = ", ".join(rules["choices"])
        raise ValueError(f"{where}: {name} is one of {known}, not {value!r}{nearest(value, rules['choices'])}")
    for number in value if isinstance(value, list) else [value]:
        if type(number) in (int, float) and not rules["least"] <= number < min(rules["below"], 2**63):
            upper = f" and below {rules['below']}" if rules["below"] < math.inf else ", and finite"
            raise ValueError(f"{where}: {name} must be at least {rules['least']}{upper}, not {number}")
    section, _, short = name.partition(".")
    setattr(getattr(config, section), short, value)


def _read_toml(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        document = tomllib.loads(decode_text(path.read_bytes(), path))
    except FileNotFoundError:
        known = [*map(str, path.parent.glob("*.toml")), *(shipped.stem for shipped in SHIPPED.glob("*.toml"))]
        raise FileNotFoundError(f"{path}: no such config{nearest(str(path), known, is_key=False)}") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    if document.pop("version", VERSION) not in range(1, VERSION + 1):
        raise ValueError(f"{path}: this flatllama reads configs up to version {VERSION}; upgrade it")
    for section, keys in document.items():
        yield from ((f"{section}.{k}", v) for k, v in keys.items()) if isinstance(keys, dict) else [(section, keys)]


def _split_flags(arguments: list[str]) -> dict[str, list[str]]:
    """Each flag's name, and the values that follow it."""
    typed: dict[str, list[str]] = {}
    for argument in arguments:
        if flag := re.fullmatch(r"--([\w.-]+)(?:=(.*))?", argument, re.DOTALL):
            values = typed[flag[1].replace("-", "_")] = [] if flag[2] is None else [flag[2]]
        elif typed:
            values.append(argument)
        else:
            raise ValueError(f"{argument}: expected --config FILE or --section.key VALUE")
    for name, values in typed.items():
        if (name == "config" and len(values) != 1) or (name in KEYS and not values):
            is_bool = name in KEYS and "bool" in str(KEYS[name].type)
            raise ValueError(f"--{name} needs one value{' (true or false)' if is_bool else ''}")
    return typed


def _from_file(path: Path) -> Config:
    if not path.is_file() and str(path) == path.name:
        path = next((file for file in SHIPPED.glob("*.toml") if path.name in (file.name, file.stem)), path)
    config = Config()
    for name, value in _read_toml(path):
        _set(config, name, value, str(path), is_typed=False)
    for sources in (config.data.train, config.data.val):  # a config may bring its data, in a file beside it
        for i, source in enumerate(sources):
            if not os.path.exists(source) and os.path.isfile(path.parent / source):
                sources[i] = str(path.parent / source)
    return config


def parse(arguments: list[str]) -> Config:
    """The defaults, changed by the file after --config, changed by each --section.key VALUE."""
    if not arguments or {"-h", "--help"} & set(arguments):
        print(help_text())
        sys.exit(0)
    typed = _split_flags(arguments)
    path = Path(typed.pop("config", [""])[0])
    config = _from_file(path) if path.name else Config()
    for name, values in typed.items():
        _set(config, name, values[0] if len(values) == 1 else values, "command line", is_typed=True)
    # Of two keys that stand for each other, one that is given a value on the command line replaces the one in the file.
    for mine, other in [*RIVALS, *map(reversed, RIVALS)]:
        if mine in typed and other not in typed and config.flat()[mine]:
            section, short = other.split(".")
            setattr(getattr(config, section), short, Config().flat()[other])
    names = [path.name.removesuffix(".toml") or "run"]
    names += [re.sub(r"[^\w-]+", "", Path(source).name.split(".")[0]) for source in typed.get("data.train", [])[:1]]
    config.train.out_dir = config.train.out_dir or f"runs/{'-'.join(filter(None, names))}"
    return config


RIVALS = [("train.steps", "train.epochs"), ("data.val", "data.val_fraction"), ("model.init", "model.preset"),
          ("privacy.epsilon", "privacy.noise_multiplier")]  # fmt: skip


def resolve(config: Config, ranks: int) -> None:
    """Fill in the defaults that depend on other keys, then refuse what cannot work, before any work is done."""
    data, train, optim, quant = config.data, config.train, config.optim, config.quant
    lora, is_private = config.lora, config.privacy.is_on
    if lora.rank and not lora.init:
        lora.alpha, lora.targets = lora.alpha or 2.0 * lora.rank, lora.targets or list(PROJECTIONS)
    if config.has_lora and quant.mode == "int8_weights" and quant.matmuls is None:
        quant.matmuls = []  # a pretrained model's activations have outliers, and its frozen weights gain little
    if data.val_fraction is None:
        data.val_fraction = 0.0 if data.val or is_private else 0.05
    if optim.clip is None:
        optim.clip = 0.0 if optim.in_backward or is_private else 1.0
    optim.betas = optim.betas or ([0.965, 0.99] if optim.name == "sophia" else [0.9, 0.95])
    if not config.model.init:
        config.model.preset = config.model.preset or "tiny"
        if config.model.arch == "megabyte" and f"megabyte-{config.model.preset}" in PRESETS:
            config.model.preset = f"megabyte-{config.model.preset}"
    if optim.name not in OPTIMIZERS and not re.fullmatch(r"(torch|bitsandbytes)\.optim\.[A-Z]\w*", optim.name):
        suggestion = nearest(optim.name, OPTIMIZERS)
        raise ValueError(f"optim.name is one of {KEYS['optim.name'].metadata['help']}, not {optim.name!r}{suggestion}")
    unknown_targets = [name for name in lora.targets or () if name not in PROJECTIONS]
    for is_wrong, message in (
        (not data.train, "there is nothing to train on: set data.train to a file, a folder or a glob"),
        (train.steps and train.epochs, "set train.steps or train.epochs, not both"),
        (data.val and data.val_fraction, "set data.val or data.val_fraction, not both"),
        (quant.matmuls is not None and quant.mode == "none", "quant.matmuls has no effect without a quant.mode"),
        ({*(quant.matmuls or ())} - {*MATMULS}, f"quant.matmuls are among {', '.join(MATMULS)}"),
        (quant.mode == "bitnet" and "output" not in quant.in_int8, "a BitNet needs output in quant.matmuls"),
        (bool(data.prompt_field) != bool(data.response_field), "set both data.prompt_field and data.response_field"),
        (data.raw and data.prompt_field, "data.raw reads no fields; remove data.prompt_field"),
        (config.has_lora and not config.model.init, "LoRA adapts a trained model; set model.init"),
        (unknown_targets, f"lora.targets are among {', '.join(PROJECTIONS)}, not {', '.join(unknown_targets)}"),
        (not is_private and config.privacy != PrivacySettings(), "privacy is off until privacy.epsilon is set"),
        (len(optim.betas) != 2, "optim.betas must be two numbers"),
        (config.schedule.final_lr > optim.lr, "schedule.final_lr is above optim.lr; lower it"),
        (ranks % (train.shard_size or 1), f"train.shard_size must divide the number of ranks, which is {ranks}"),
    ):
        if is_wrong:
            raise ValueError(message)
    present = features(config, ranks)
    for first, second, reason in REFUSED:
        if first in present and second in present:
            raise ValueError(f"{first} cannot be combined with {second}: {reason}")


def features(config: Config, ranks: int) -> set[str]:
    train, optim = config.train, config.optim
    flags = {
        "optim.in_backward": optim.in_backward,
        "optim.clip": optim.clip,
        "gradient accumulation": 0 < train.micro_batch_size < math.ceil(train.batch_size / ranks),
        "bitsandbytes": optim.name.startswith(("bnb_", "bitsandbytes.")),
        "sharding": ranks > 1 and not config.privacy.is_on,
        "train.shard_size": train.shard_size > 1,
        "sophia": optim.name == "sophia",
        "bitnet": config.quant.mode == "bitnet",
        "an int8 weight gradient": "weight_grad" in config.quant.in_int8 and not config.has_lora,
        "megabyte": config.model.arch == "megabyte" or (config.model.preset or "").startswith("megabyte"),
        "LoRA": config.has_lora,
        "privacy": config.privacy.is_on,
        "data.val_fraction": config.data.val_fraction,
        "data.pack": config.data.pack,
        "data.shuffle = false": not config.data.shuffle,
    }
    return {name for name, is_on in flags.items() if is_on}


REFUSED = [
    ("optim.in_backward", "gradient accumulation",
     "a gradient is applied and freed at once, so none can add up. Set train.micro_batch_size = 0"),
    ("optim.in_backward", "optim.clip",
     "the gradients are gone before their global norm is known. Set optim.clip = 0"),
    ("bitsandbytes", "sharding", "its optimizers cannot step FSDP's tensors. Use optim.name = adamw8bit"),
    ("LoRA", "bitnet", "a float adapter cannot be merged into ternary weights. Train all the weights"),
    ("megabyte", "data.pack", "an example must start on the edge of a patch. Leave data.pack on auto"),
    ("privacy", "optim.in_backward", "an example's whole gradient must be known before it is clipped. Turn that off"),
    ("privacy", "sophia", "its Hessian pass reads the examples without noise. Choose another optimizer"),
    ("privacy", "an int8 weight gradient", "its scales are shared by examples. Set quant.matmuls to output input_grad"),
    ("privacy", "data.val_fraction", "validation loss has no noise. Give public examples as data.val"),
    ("privacy", "data.pack", "each example is clipped in a row of its own. Leave data.pack on auto"),
    ("privacy", "data.shuffle = false", "the guarantee rests on random sampling. Leave data.shuffle on"),
    ("privacy", "train.shard_size", "a private run keeps a whole model on each rank. Set it to 0"),
]  # fmt: skip


def model_config(config: Config, tokens: int, initial: ModelConfig | None) -> ModelConfig:
    """The model's shape, for a tokenizer of `tokens` ids and, with model.init, the shape of that."""
    changes = {k: v for k, v in asdict(config.model).items() if v is not None and k not in ("init", "preset", "arch")}
    shape = initial or PRESETS[config.model.preset or ""]
    if config.model.arch not in (None, shape.arch):
        source = config.model.init or config.model.preset
        raise ValueError(f"model.arch is {config.model.arch}, but {source} is a {shape.arch}")
    if foreign := [name for name in changes if name not in vars(shape) and changes[name] != getattr(shape, name, None)]:
        raise ValueError(f"model.{foreign[0]} does not apply to a {shape.arch}; remove it, or change model.arch")
    if initial:
        if preset := PRESETS.get(config.model.preset or ""):
            if (preset.dim, preset.n_layers, preset.ffn_dim) != (initial.dim, initial.n_layers, initial.ffn_dim):
                raise ValueError(f"model.init is not of the shape {config.model.preset}; remove model.preset")
        free = {"rope_theta", "max_seq_len"} if shape.arch == "llama" else {"rope_theta"}
        for name in changes.keys() - (set() if config.has_lora else free):  # an adapter could not record a change
            if changes[name] != getattr(initial, name):
                raise ValueError(f"model.{name} is {getattr(initial, name)} in model.init and cannot change; remove it")
    else:
        derived = {"dim": ["ffn_dim", "head_dim"], "n_heads": ["n_kv_heads", "head_dim"]}  # 0 derives them afresh
        changes = {name: 0 for changed in changes for name in derived.get(changed, [])} | changes
        changes = ({} if shape.vocab_size else {"vocab_size": tokens, "max_seq_len": config.data.seq_len}) | changes
    shape = replace(shape, **{name: value for name, value in changes.items() if name in vars(shape)})
    if shape.vocab_size < tokens:
        raise ValueError(f"the tokenizer has {tokens:,} ids, but the model {shape.vocab_size:,}; set model.vocab_size")
    if config.data.seq_len > shape.max_seq_len:
        raise ValueError(f"data.seq_len is past the model's context of {shape.max_seq_len:,}; set model.max_seq_len")
    return shape
