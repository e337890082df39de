"""A run's settings: every key with its default and its meaning, and then how a file and the flags are read.

    config = parse(["--config", "tiny", "--optim.lr", "3e-3"])

A config is frozen. A key whose default is AUTO depends on the preset, other keys or the data. Where a rule chooses
it, its text says which after a semicolon. A run resolves those once, at its start, by recipe.py.
"""

import argparse
import difflib
import json
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import Field, asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import tomli_w

from model import PRESETS, LlamaConfig, MegabyteConfig, RopeScaling
from optim import SCHEDULES
from quant import MODES
from recipe import BATCH_SIZE, DECAY, OUTPUT_INIT, PRIVACY_CLIP, RECIPES, SCHEDULE, SOPHIA_HESSIAN_EVERY, TEXT_SEQ_LEN
from support.reading.files import HEADER, decode_text
from support.running.messages import UserError, command, say

AUTO = None  # shown and typed as `auto`. After resolving, only a key that does not apply to the run still has it
SHIPPED = Path(__file__).parent / "configs"
OPTIMIZERS = ("adamw", "adamw8bit", "sophia", "muon", "bnb_adamw8bit", "bnb_paged_adamw")
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
PRECISIONS = ("auto", "fp32", "mixed", "bf16")
ROPE_PREFIX = "rope_scaling_"  # of the keys for the fields of RopeScaling


Settings = dict[str, Any]  # "section.key" -> its value, of that key's type


def key(default: object, help: str, choices: Iterable[str] = (), least: float = 0, below: float = math.inf) -> Any:
    """A number must be at least `least` and below `below`, and a text one of the `choices`, if there are any."""
    rules = {"help": help, "choices": tuple(choices), "least": least, "below": below, "default": default}
    return field(default_factory=lambda: copy(default), metadata=rules)


def _with_every_field(settings: type) -> type:
    """Each field of a model's config that has no key yet gets one, so that a new field can be set at once."""
    for config_class, prefix in ((LlamaConfig, ""), (MegabyteConfig, ""), (RopeScaling, ROPE_PREFIX)):
        types = get_type_hints(config_class)
        for member in fields(config_class):
            name = prefix + member.name
            if name != "rope_scaling" and name not in settings.__annotations__:
                settings.__annotations__[name] = types[member.name]
                setattr(settings, name, key(AUTO, f"sets {config_class.__name__}.{member.name}", least=-math.inf))
    return settings


@dataclass(frozen=True)
@_with_every_field
class ModelSettings:
    init: str = key("", "a model to start from: a folder, a run, a Meta checkpoint or a hub name")
    preset: str = key(AUTO, "the model's sizes; that of init, or else tiny", PRESETS)
    arch: str = key(AUTO, "the architecture; that of the preset or of init", ("llama", "megabyte"))
    depth: int = key(
        AUTO, "one dial for a Llama's size: so many layers and heads, 64 wide for each", least=1, below=10_000
    )
    dim: int = key(AUTO, "width, for each byte in MEGABYTE; this and the keys below change the preset", least=1)
    n_layers: int = key(AUTO, "number of blocks", least=1, below=10_000)
    n_heads: int = key(AUTO, "query heads", least=1)
    n_kv_heads: int = key(AUTO, "key and value heads; n_heads if that is set", least=1)
    ffn_dim: int = key(AUTO, "feed-forward width; about 8/3 of dim if that is set", least=1)
    vocab_size: int = key(AUTO, "rows of the embedding; the preset's, or else the tokenizer's", least=1)
    tie_embeddings: bool = key(AUTO, "use the embedding as the output layer")
    max_seq_len: int = key(AUTO, "context; data.seq_len for the small presets", least=1)
    rope_theta: float = key(AUTO, "base of the rotary frequencies", least=1)
    rope_scaling_factor: float = key(AUTO, "stretch a trained model's context, this many times in all, as in Llama 3.1")
    patch_size: int = key(AUTO, "MEGABYTE: bytes in a patch", least=1)
    local_dim: int = key(AUTO, "MEGABYTE: width of the local model", least=1)
    local_layers: int = key(AUTO, "MEGABYTE: blocks of the local model", least=1, below=10_000)
    local_heads: int = key(AUTO, "MEGABYTE: query heads of the local model", least=1)
    local_kv_heads: int = key(AUTO, "MEGABYTE: its key and value heads", least=1)
    local_ffn_dim: int = key(AUTO, "MEGABYTE: its feed-forward width", least=1)
    revision: str = key("", "the hub revision of init; a run records the one that it started from")
    head_dim: int = key(AUTO, "width of a head; dim / n_heads", least=2)
    norm_eps: float = key(AUTO, "RMSNorm's epsilon")
    attention_bias: bool = key(AUTO, "biases in attention; on for a new model under 768 wide that is no Qwen")
    qkv_bias: bool = key(AUTO, "biases on queries, keys and values alone, which makes it a Qwen2")
    qk_norm: bool = key(AUTO, "a norm on each query and key, which makes it a Qwen3; on for a new model from 768 wide")


@dataclass(frozen=True)
class DataSettings:
    train: list[str] = key([], "files, folders or globs; @stdlib is Python's own sources and help")
    val: list[str] = key([], "a separate validation set")
    val_fraction: float = key(AUTO, "hold out this much of train; without val, 0.05 up to a cap", below=1)
    tokenizer: str = key(AUTO, "bytes, a file, a folder or a hub name; that of model.init, or else bytes")
    seq_len: int = key(AUTO, "tokens in a sequence, which cuts examples; text_seq_len, or the longest example", least=1)
    text_seq_len: int = key(
        TEXT_SEQ_LEN, "what seq_len is by default; a longer example raises it, and is not cut", least=1
    )
    shuffle: bool = key(True, "a fresh order in each epoch, or else file order")
    text_field: str = key("text", "the field of a JSON or Parquet row that holds the text")
    prompt_field: str = key("", "for examples in a layout that is not recognised: the column of the prompt")
    response_field: str = key("", "and the column of the response")
    pack: bool = key(AUTO, "compute on examples without their padding; on, except under privacy or MEGABYTE")
    raw: bool = key(False, "read every file as bytes, unchanged; needs the bytes tokenizer")
    cache_dir: str = key("", "where tokens are kept; ~/.cache/flatllama if empty")
    weights: list[float] = key([], "for each entry of train, its share of the sequences; by default they are joined")
    exclude: list[str] = key([], "globs of files to leave out")
    encoding: str = key("", "the encoding of text files; by default it is detected")
    token_dtype: str = key(AUTO, "the type of the ids in .bin files without a header", ("uint16", "uint32"))
    chat_template: str = key("", "llama2, llama3, chatml or a Jinja file; by default the model's own")
    special_tokens: list[str] = key([], "special tokens of the tokenizer that the data may spell")
    system: str = key("", "a system message for every example that has none")
    template_args: list[str] = key([], "variables for the chat template, such as enable_thinking=false")
    hold_out: str = key(AUTO, "where validation is taken from; each_file", ("each_file", "end"))
    allow_lossy_tokenizer: bool = key(AUTO, "train even if the tokenizer cannot give the text back; false")


@dataclass(frozen=True)
class TrainSettings:
    out_dir: str = key(AUTO, "the run's folder; under runs/, named after the config and --data.train")
    steps: int = key(AUTO, "optimizer steps; set this, epochs, tokens or tokens_per_parameter", least=1)
    epochs: float = key(AUTO, "passes over the data; 1 if no length is set", least=1e-9)
    batch_size: int = key(BATCH_SIZE, "sequences in an optimizer step, over all ranks", least=1)
    micro_batch_size: int = key(0, "sequences that a rank runs at once; 0 is its whole share")
    seed: int = key(0, "for the weights, the order of the data and all other random bits")
    recipe: str = key(AUTO, "see recipe.py; by_kind for a new model, uniform from model.init", RECIPES)
    output_init: float = key(OUTPUT_INIT, "scales the initialization of each block's o_proj and down_proj")
    device: str = key("auto", "where to train", ("auto", "cpu", "cuda", "mps"))
    dtype: str = key("auto", "mixed is bf16 compute on fp32 weights, and is auto where bf16 is fast", PRECISIONS)
    compile: bool = key(AUTO, "torch.compile each block; on CUDA, and on a CPU for runs long enough to gain")
    activation_checkpointing: bool = key(False, "recompute each block in backward, to save memory")
    shard_size: int = key(0, "ranks that share one replica of the model; 0 is all (FSDP), and 1 is like DDP")
    checkpoint_every: int = key(1000, "steps between checkpoints; 0 is off")
    checkpoint_minutes: float = key(30.0, "save at least this often too; 0 is off")
    keep_checkpoints: int = key(2, "how many of the newest stay, beside the best", least=1)
    eval_every: int = key(AUTO, "steps between validations, beside checkpoint_every; 500, less past two epochs")
    eval_rows: int = key(1024, "validate on at most this many evenly spaced sequences; 0 is all")
    log_every: int = key(10, "steps between records in metrics.jsonl")
    sample_every: int = key(1000, "steps between samples; 0 samples at the end only")
    sample_prompt: str = key("\n", "what a sample continues")
    sample_tokens: int = key(200, "the length of a sample; 0 is no samples")
    tensorboard: bool = key(False, "log to out_dir/tensorboard too")
    wandb_project: str = key("", "log to this wandb project too")
    dry_run: bool = key(False, "print the memory, disk and time that the run will need, and stop")
    dry_run_ranks: int = key(0, "the number of ranks to plan for; 0 is as launched")
    dry_run_gb: float = key(0.0, "the memory of the GPU to plan for; 0 is this machine's, or else an H100's")
    tokens: int = key(AUTO, "the run's length in tokens, such as 1e9", least=1)
    tokens_per_parameter: float = key(AUTO, "the run's length by the model's size, such as 20", least=1e-9)
    diagnostics: bool = key(False, "log each parameter's weight, gradient and update RMS, and the top attention logit")
    max_minutes: float = key(0.0, "save and stop within this time; the same command goes on; 0 is no limit")
    resume_from: str = key("", "a checkpoint whose whole state a new out_dir starts from")
    keep_every: int = key(0, "save at multiples of this step too, and never delete those checkpoints")
    stall_minutes: float = key(5.0, "on several ranks, say where each is when no step ends for this long", least=0.01)


@dataclass(frozen=True)
class OptimSettings:
    name: str = key(AUTO, f"{', '.join(OPTIMIZERS)} or a class's name; muon, or adamw if uniform")
    lr: float = key(AUTO, "the peak learning rate; by the model's size, the batch and the length: see recipe.py")
    embedding_lr: float = key(AUTO, "the embedding's; √dim times lr, twice lr if it is tied, lr if uniform")
    head_lr: float = key(AUTO, "that of a head that is not tied; twice lr, or lr if uniform")
    vector_lr: float = key(AUTO, "that of the norms' gains and the biases; lr")
    betas: list[float] = key(AUTO, "of the moments; 0.8 0.98, or 0.9 0.95 if uniform, or your class's", below=1)
    eps: float = key(AUTO, "Adam's epsilon; 1e-8, or your class's own")
    weight_decay: float = key(AUTO, "for hidden matrices; 0.1, or more for a new model that repeats its text")
    clip: float = key(AUTO, "the largest global gradient norm; 1, or 0 (off) with in_backward or privacy")
    in_backward: bool = key(False, "apply and free each gradient as soon as it exists")
    momentum: float = key(AUTO, "for muon; 0.9, or 0.95 if uniform, or your class's own", below=1)
    rho: float = key(AUTO, "for sophia, where a larger one clips fewer coordinates; 0.04")
    hessian_every: int = key(SOPHIA_HESSIAN_EVERY, "for sophia: steps between Hessian estimates", least=1)
    args: list[str] = key([], "further arguments for the optimizer's class, such as beta_rows=0.95")


@dataclass(frozen=True)
class ScheduleSettings:
    name: str = key(SCHEDULE, "wsd is warm-up, stable, decay", SCHEDULES)
    warmup: int | float = key(AUTO, "steps, or a fraction of the run; 0.05, or more in a short run without muon")
    final_lr: float = key(0.0, "the learning rate that the decay ends at")
    decay: int | float = key(DECAY, "for wsd: the length of the decay, in steps or as a fraction")
    tail: str = key("linear", "for wsd: the shape of the decay", ("linear", "cosine"))
    power: float = key(1.0, "for polynomial: the exponent")


@dataclass(frozen=True)
class QuantSettings:
    mode: str = key("none", "how the linear layers train", ("none", "int8_mixed", "int8_weights", "bitnet"))
    matmuls: list[str] = key(AUTO, "which of output, input_grad and weight_grad run in int8; by the mode")

    @property
    def in_int8(self) -> list[str]:
        return list(MODES.get(self.mode, ())) if self.matmuls is AUTO else self.matmuls


@dataclass(frozen=True)
class LoraSettings:
    rank: int = key(0, "0 is off: all the weights train")
    alpha: float = key(AUTO, "the adapter is scaled by alpha / rank; twice the rank", least=1e-9)
    dropout: float = key(0.0, "on the adapters' inputs", below=1)
    targets: list[str] = key(AUTO, "which projections get adapters; all seven")
    init: str = key("", "an adapter to continue, which then sets rank, alpha and targets")


@dataclass(frozen=True)
class PrivacySettings:
    epsilon: float = key(AUTO, "the privacy budget; this or noise_multiplier turns DP-SGD on", least=1e-9)
    noise_multiplier: float = key(AUTO, "the noise's std over clip; the least for epsilon", least=0.1)
    delta: float = key(AUTO, "the chance that it fails; 1e-5, or 0.1 / examples if less", least=1e-300, below=1)
    clip: float = key(PRIVACY_CLIP, "the largest gradient norm of one example", least=1e-9)

    @property
    def is_on(self) -> bool:
        return bool(self.epsilon or self.noise_multiplier)


@dataclass(frozen=True)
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

    @property
    def folder(self) -> Path:
        return Path(self.train.out_dir).expanduser()

    def uses_fsdp(self, ranks: int) -> bool:
        """Whether FSDP runs. Clipping needs each example's whole gradient, so a private run keeps plain replicas."""
        return ranks > 1 and not self.privacy.is_on

    def shard_count(self, ranks: int) -> int:
        """How many ranks share one replica of the model."""
        if not self.uses_fsdp(ranks):
            return 1
        return self.train.shard_size or ranks

    def rows_at_once(self, ranks: int) -> int:
        """The sequences in a micro-batch. Without adapters, a private run takes one example at a time."""
        if self.privacy.is_on and not self.has_lora:
            return 1
        share = math.ceil(self.train.batch_size / ranks)
        return min(self.train.micro_batch_size or share, share)

    def flat(self) -> Settings:
        return {f"{section}.{name}": value for section, keys in asdict(self).items() for name, value in keys.items()}

    def replace(self, settings: Mapping[str, object]) -> "Config":
        """A copy with other values, as in config.replace({"optim.lr": 1e-3}). Each is checked, as in a file."""
        if settings.get("model.depth"):  # or the sizes that are here would win over it
            settings = {**dict.fromkeys(SET_BY_DEPTH, AUTO), **settings}
        sections = dict(vars(self))
        for name, value in settings.items():
            if value is not AUTO:
                value = _checked(name, value, "the config")
            section, short_name = name.split(".")
            sections[section] = replace(sections[section], **{short_name: value})
        return Config(**sections)


# Reading the flags and the file.

KEYS = {f"{section}.{key.name}": key for section, settings in vars(Config()).items() for key in fields(settings)}
LENGTHS = ("train.epochs", "train.tokens", "train.tokens_per_parameter")  # from which train.steps follows
# In each group the keys stand for each other, so one that is typed replaces those in the file.
RIVALS = [
    {"train.steps", *LENGTHS},
    {"data.val", "data.val_fraction"},
    {"model.init", "model.preset"},
    {"privacy.epsilon", "privacy.noise_multiplier"},
]
SET_BY_DEPTH = {f"model.{name}" for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "ffn_dim")}
VERSION = 1  # of the file's format
MAX_BYTES = 8 * 2**20  # room for a list of 100,000 files
# tomllib needs memory by the square of a dotted key's parts, so one of over 32 is refused before it is parsed.
KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""  # bare, "quoted" or 'quoted'
TOO_DEEP = rf"(?m)(?:^|[\[{{,])(?:[ \t]*+{KEY_PART}[ \t]*+\.){{32}}"
IN_WORDS = {"list": "a list", "bool": "true or false", "float": "a number", "int": "a whole number", "str": "one text"}


def parse(arguments: list[str], method: str = "") -> Config:
    """The defaults, changed by the file after --config, changed by each --section.key VALUE.

    `method` is the name of the subclass of train.Method that it is for, if any.
    """
    file, typed = _read_flags(arguments)
    in_file = _read_file(file, method) if file else {}
    if "model.init" in typed and typed["model.init"] != in_file.get("model.init"):
        in_file.pop("model.revision", None)  # it belongs to the file's model
    for rivals in RIVALS:
        if any(typed.get(name) for name in rivals):
            in_file = {name: value for name, value in in_file.items() if name not in rivals}
    if not (in_file | typed).get("train.out_dir"):
        typed["train.out_dir"] = _default_folder(file or method.lower() or "run", typed.get("data.train", []))
    return Config().replace(in_file).replace(typed)


def _default_folder(file: str, typed_sources: list[str]) -> str:
    """runs/tiny for --config tiny, and runs/tiny-plays with --data.train plays.txt."""
    name = Path(file).name.removesuffix(".toml")
    if typed_sources:
        stem = Path(typed_sources[0]).name.split(".")[0]
        name = f"{name}-" + re.sub(r"[^\w-]+", "", stem)
    return f"runs/{name.removesuffix('-')}"


def _read_flags(arguments: list[str]) -> tuple[str, Settings]:
    """The name after --config, and each key that was typed, with its value."""
    usage = f"{command('train')} --config FILE.toml [--section.key VALUE ...]"
    parser = argparse.ArgumentParser(usage=usage, allow_abbrev=False)
    parser.add_argument("--config", default="", metavar="FILE", help="a TOML file, or the name of one in configs/")
    for name, default in Config().flat().items():
        flags = [f"--{name}"]
        if name.endswith("_field") or name in ("data.system", "data.template_args"):
            flags.append(f"--{KEYS[name].name}")  # as the other commands spell those
        text = f"{explain(KEYS[name])} [{show(default)}]".replace("%", "%%")
        parser.add_argument(*flags, action="append", nargs="*", metavar="VALUE", help=text)

    parsed, unknown = parser.parse_known_args([_with_underscores(word) for word in arguments] or ["--help"])
    if unknown:
        raise _no_such_key(unknown[0].removeprefix("--").partition("=")[0], "command line")
    typed = {}
    for name in KEYS:
        if vars(parsed)[name] is None:
            continue
        *earlier, words = vars(parsed)[name]  # the words after each use of this flag
        if not words:
            raise UserError(f"--{name} needs one value")
        if earlier and KEYS[name].type == list[str]:
            say(f"note: --{name} is typed twice, so {' '.join(earlier[0])} is left out; one flag takes several")
        value = words if len(words) > 1 else words[0]
        typed[name] = _checked(name, value, "command line", is_from_cli=True)
    return parsed.config, typed


def _with_underscores(word: str) -> str:
    """--train.batch-size is --train.batch_size."""
    return re.sub(r"(?<=^--)[\w.-]+", lambda flag: flag[0].replace("-", "_"), word)


def method_flags(file: str) -> Settings:
    """The table [method], which the config.toml of a run has if a subclass of train.Method made it."""
    given = _read_toml(_find_config(file))
    return {name.removeprefix("method."): value for name, value in given.items() if name.startswith("method.")}


def _read_file(file: str, method: str) -> Settings:
    path = _find_config(file)
    given = _read_toml(path)
    if given.get("method.class", method) != method:
        raise UserError(f"{path} is for {given['method.class']}; give it to that script, or remove its table [method]")
    settings = {}
    for name, value in given.items():
        was_chosen = given.get(f"auto.{name}") == value  # see as_toml
        if not was_chosen and not name.startswith(("auto.", "method.")):
            settings[name] = _checked(name, value, path)

    def found(source: str) -> str:  # a config may bring its data, in a file beside it
        is_beside = not os.path.exists(source) and os.path.isfile(path.parent / source)
        return str(path.parent / source) if is_beside else source

    for name in ("data.train", "data.val"):
        settings[name] = [found(source) for source in settings.get(name, [])]
    settings["data.chat_template"] = found(settings.get("data.chat_template", ""))
    return settings


def _find_config(file: str) -> Path:
    path = Path(file).expanduser()
    shipped = {config.stem: config for config in SHIPPED.glob("*.toml")}
    if not path.is_file():
        path = shipped.get(file.removesuffix(".toml"), path)
    if not path.exists():
        raise UserError(f"{path}: no such config{_nearest(file, shipped)}")
    return path


def _read_toml(path: Path) -> Settings:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 2**20} MB, the limit for a config; is it a data file?")
    text = decode_text(content, path)
    if re.search(TOO_DEEP, text):
        raise UserError(f"{path}: a key nests over 32 levels deep, which is the limit; ours are section.key")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    if document.pop("version", VERSION) not in range(1, VERSION + 1):
        raise UserError(f"{path}: this flatllama reads configs up to version {VERSION}; upgrade it")
    settings: Settings = {}
    for section, keys in document.items():
        if isinstance(keys, dict):
            settings |= {f"{section}.{name}": value for name, value in keys.items()}
        else:  # a key outside of any section, which gets its advice later
            settings[section] = keys
    if text.startswith(HEADER) and path.name == "config.toml":  # a run's own, wherever that has been copied or moved
        settings["train.out_dir"] = str(path.parent)
    return settings


def _checked(name: str, value: object, where: object, is_from_cli: bool = False) -> Any:
    """`value` in the type of the key `name`, if it keeps to that key's rules."""
    if name not in KEYS:
        raise _no_such_key(name, where)
    return checked_value(name, KEYS[name], value, where, is_from_cli)


def checked_value(name: str, key: Field[object], value: object, where: object, is_from_cli: bool) -> Any:
    rules = key.metadata
    if value == "auto" and rules["default"] is AUTO:
        return AUTO
    try:
        converted = _convert(value, key.type, is_from_cli)
    except (TypeError, ValueError, OverflowError):
        wanted = next((text for kind, text in IN_WORDS.items() if kind in str(key.type)), key.type)
        raise UserError(f"{where}: {name} must be {wanted}, not {value!r:.60}") from None
    choices = rules["choices"]
    if choices and converted not in choices:
        raise UserError(f"{where}: {name} is one of {', '.join(choices)}, not {value!r}{_nearest(converted, choices)}")
    for item in converted if isinstance(converted, list) else [converted]:
        if type(item) in (int, float) and not (rules["least"] <= item < rules["below"] and abs(item) < 2**63):
            raise UserError(f"{where}: {name} must be at least {rules['least']} and below {rules['below']}, not {item}")
        if isinstance(item, str) and re.search("[\0\ud800-\udfff]", item):  # config.toml could not hold it
            raise UserError(f"{where}: {name} holds a zero byte, or bytes that are not UTF-8: {item:.200}")
    return converted


def _convert(value: Any, kind: Any, is_from_cli: bool) -> Any:
    """`value` as a `kind`, or a TypeError. Text that was typed on the command line is parsed first."""
    if isinstance(kind, UnionType):
        for option in get_args(kind):
            if option is not NoneType:
                with suppress(TypeError, ValueError):
                    return _convert(value, option, is_from_cli)
        raise TypeError
    if get_origin(kind) in (list, tuple):  # a field that is added to a model's config may be a tuple
        return _convert_list(value, get_args(kind)[0], is_from_cli)
    if is_from_cli and isinstance(value, str):
        value = _parse_word(value, kind)
    if kind is float and isinstance(value, Real) and not isinstance(value, bool):  # NumPy's numbers too
        return float(value)
    if kind is int and isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if kind is str and isinstance(value, Path):
        return str(value)
    if kind is int and type(value) is float and value > 1 and value.is_integer():  # such as 1e5
        return int(value)
    if type(value) is not kind:
        raise TypeError
    return value


def _convert_list(value: object, item_kind: type, is_from_cli: bool) -> list[Any]:
    """A list may be typed as several words, as JSON, or, if it holds numbers, with commas. One item needs no list."""
    if is_from_cli and isinstance(value, str):
        if re.fullmatch(r'\[\s*(".*"|[\d.,\se-]*)\s*\]', value):
            return _convert_list(json.loads(value), item_kind, is_from_cli=False)
        if item_kind in (int, float):
            value = value.split(",")
    items = value if isinstance(value, list | tuple) else [value]
    return [_convert(item, item_kind, is_from_cli) for item in items if item != ""]


def _parse_word(word: str, kind: type) -> object:
    if kind is str:
        return word
    if kind is bool:
        return {"true": True, "false": False}.get(word.lower())
    return int(word) if re.fullmatch(r"-?[\d_]+", word) else float(word)


def _no_such_key(name: str, where: object) -> UserError:
    short_name = name.rpartition(".")[2]
    elsewhere = [other for other, key in KEYS.items() if key.name == short_name]
    advice = f"; did you mean {elsewhere[0]}?" if len(elsewhere) == 1 else _nearest(name[:80], KEYS)
    return UserError(f"{where}: there is no key {name:.80}{advice or '; --help lists them'}")


def _nearest(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f"; did you mean {matches[0]}?" if matches else ""


# Showing and writing them.


def show(value: object) -> str:
    return "auto" if value is AUTO else json.dumps(value, ensure_ascii=False)


def explain(key: Field[object]) -> str:
    choices = key.metadata["choices"]
    return f"{key.metadata['help']} ({', '.join(choices)})" if choices else key.metadata["help"]


def as_toml(settings: Settings, on_auto: Iterable[str]) -> str:
    """A run's config.toml. It repeats what `auto` chose in a last table, so that a branch can choose anew."""
    settings = {name: value for name, value in settings.items() if value is not AUTO}
    document: dict[str, Any] = {"version": VERSION}
    for name, value in settings.items():
        section, short_name = name.split(".")
        document.setdefault(section, {})[short_name] = value
    chosen = {name: settings[name] for name in on_auto if name in settings}
    note = "# These were chosen, and not typed. Change a value above, and it counts as typed."
    return f"{HEADER}\n{tomli_w.dumps(document)}\n{note}\n{tomli_w.dumps({'auto': chosen})}"
