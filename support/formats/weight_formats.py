"""How Hugging Face and Meta lay a model out on disk, translated to the config and the names of model.py."""

import json
import math
import re
from dataclasses import asdict, fields, is_dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from model import LlamaConfig, MegabyteConfig, ModelConfig, RopeScaling
from support.formats.model_mark import STANDARD_FIELDS, Mark, difference, new_fields
from support.formats.tensor_files import VERSION, Stored, first_present, open_file, read_json, setting
from support.running.messages import Mistake, say

# Hugging Face.

# Our field -> its key in config.json, and what transformers takes a Llama's to be if that is left out.
HF_KEYS = {
    "vocab_size": ("vocab_size", None),
    "dim": ("hidden_size", None),
    "n_layers": ("num_hidden_layers", None),
    "n_heads": ("num_attention_heads", None),
    "n_kv_heads": ("num_key_value_heads", 0),
    "ffn_dim": ("intermediate_size", None),
    "head_dim": ("head_dim", 0),
    "max_seq_len": ("max_position_embeddings", 2048),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
    "rope_theta": ("rope_theta", 10_000.0),
}
# Each model_type that is a Llama to us, with the defaults in which it differs.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
}
# Features of other architectures that pass for Llama, each with the only value that we implement.
HF_FIXED: dict[str, Any] = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
HF_FIXED |= {"rope_interleaved": False, "partial_rotary_factor": 1, "per_layer_config": {}, "configuration_files": []}
# Keys of a base's config.json that would be untrue of our export: other spellings, and files that stay behind.
NOT_KEPT = {"dtype", "rope_parameters", "original_max_position_embeddings", "transformers_version", "auto_map"}
NOT_KEPT |= {"transformers_weights", "_name_or_path"}
# In the order in which transformers looks for them.
WEIGHT_FILES = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
FIELDS_KEY = "flatllama_fields"  # new fields have a place of their own, where no other tool takes them for its own
MARK_KEY = "flatllama_mark"


def _family(config: LlamaConfig, declared: dict[str, Any]) -> str:
    """A model stays what it was. transformers lets only a Mistral have heads that do not divide its width."""
    return "mistral" if declared.get("model_type") == "mistral" or config.dim % config.n_heads else "llama"


def _window(document: dict[str, Any], path: Path) -> int:
    """How much of the past a token sees, or 0 for all of it. In a context that fits the window, Mistral is a Llama."""
    defaults = FAMILIES.get(document.get("model_type", ""), {})
    return setting(defaults | document, "sliding_window", int, path, 0) if "sliding_window" in defaults else 0


def config_to_json(
    config: ModelConfig, declared: dict[str, Any] | None = None, mark: Mark | None = None, is_bitnet: bool = False
) -> dict[str, Any]:
    """In the form of transformers 4, which version 5 reads too.

    `declared` is the config.json of the model that this one came from. Whatever it says that is still true is kept.
    A model that transformers would compute differently gets a type of its own, which no other tool opens.
    """
    declared = declared or {}
    document = {key: value for key, value in declared.items() if key not in NOT_KEPT and "flatllama" not in key}
    document["flatllama_version"] = VERSION
    if new_values := _new_fields_to_json(config):
        document[FIELDS_KEY] = new_values
    if mark:
        document[MARK_KEY] = mark
    suffix = "_changed" * bool(mark) + "_bitnet" * is_bitnet
    our_type = {"model_type": f"flatllama_{config.arch}{suffix}", "architectures": []}
    if isinstance(config, MegabyteConfig):
        return document | our_type | {name: getattr(config, name) for name in STANDARD_FIELDS["megabyte"]}
    document |= {key: getattr(config, ours) for ours, (key, _) in HF_KEYS.items() if hasattr(config, ours)}
    document |= {"rope_scaling": _scaling_to_json(config.rope_scaling)}
    document |= {key: HF_FIXED[key] for key in ("hidden_act", "attention_bias", "mlp_bias")}
    if suffix:
        return document | our_type
    family = _family(config, declared)
    window = _window(declared, Path("config.json"))
    if "sliding_window" in FAMILIES[family]:  # on a context longer than its window, it was trained here without one
        document["sliding_window"] = window if window >= config.max_seq_len else None
    if window == config.max_seq_len:  # only we are held to the window
        document["max_position_embeddings"] = max(window, declared.get("max_position_embeddings") or 0)
    return document | {"model_type": family, "architectures": [f"{family.capitalize()}ForCausalLM"]}


def config_from_json(document: dict[str, Any], path: Path) -> ModelConfig:
    """The shape in a config.json. One that a changed model.py wrote opens only in the same code."""
    if setting(document, "flatllama_version", int, path, VERSION) > VERSION:
        raise Mistake(f"{path} was written by a newer flatllama; upgrade to open it")
    saved = setting(document, FIELDS_KEY, dict, path, {})
    model_type = setting(document, "model_type", str, path)
    if re.fullmatch("flatllama_megabyte(_changed)?(_bitnet)?", model_type):
        config = _checked(MegabyteConfig, path, _values(MegabyteConfig, "megabyte", document, path), saved)
    elif model_type in FAMILIES or re.fullmatch("flatllama_llama(_changed)?(_bitnet)?", model_type):
        config = _llama_from_json(FAMILIES.get(model_type, {}) | document, saved, path)
    else:
        known = ", ".join(FAMILIES)
        raise Mistake(f"{path}: the architecture {model_type!r:.40} is not implemented, only {known}; use transformers")
    if mark := mark_in(document, path):
        check_mark(mark, config, path.parent)
    return config


def _llama_from_json(document: dict[str, Any], saved: dict[str, Any], path: Path) -> LlamaConfig:
    if document.get("quantization_config"):
        raise Mistake(f"{path}: quantization_config is set, and quantized files are not implemented; use floats")
    # In transformers, rope_scaling wins over rope_parameters, and a rope_theta in there over the one outside.
    parameters = setting(document, "rope_parameters", dict, path, {})
    rope = setting(document, "rope_scaling", dict, path, {}) or parameters
    inside = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    given = {key: value for key, value in (document | inside).items() if value is not None}
    if parameters not in ({}, rope) or document.get("rope_theta") not in (None, given.get("rope_theta")):
        say(f"note: {path} sets RoPE in two ways; as in transformers, {rope!r:.200} holds")
    for key, value in HF_FIXED.items():
        if given.get(key, value) != value:
            raise Mistake(f"{path}: {key} = {given[key]!r:.60} is not implemented; use transformers for this model")
    kinds = get_type_hints(LlamaConfig)
    values = {
        ours: setting(given, key, kinds[ours], path, default)
        for ours, (key, default) in HF_KEYS.items()
        if ours in kinds
    }
    original = "original_max_position_embeddings"  # of this one, the one outside wins
    rope = rope | {original: document.get(original, rope.get(original, values["max_seq_len"]))}
    values["rope_scaling"] = _scaling_from_json(rope, setting(saved, "rope_scaling", dict, path, {}), path)
    values["max_seq_len"] = min(values["max_seq_len"], _window(document, path) or math.inf)
    return _checked(LlamaConfig, path, values, saved)


def _scaling_to_json(scaling: RopeScaling | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    if scaling.original_max_position_embeddings == 0:  # no rotation counts as fast, so all slow down alike
        return {"rope_type": "linear", "factor": scaling.factor}
    return {"rope_type": "llama3"} | {name: getattr(scaling, name) for name in STANDARD_FIELDS["rope_scaling"]}


def _scaling_from_json(rope: dict[str, Any], saved: dict[str, Any], path: Path) -> RopeScaling | None:
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "default":
        return None
    if rope_type == "linear":
        values = {"factor": setting(rope, "factor", float, path), "original_max_position_embeddings": 0}
    elif rope_type == "llama3":
        values = _values(RopeScaling, "rope_scaling", rope, path)
    else:
        raise Mistake(
            f"{path}: the RoPE type {rope_type!r:.40} is not implemented, only 'default', 'linear' and 'llama3'. "
            "If the model was trained without it, remove the scaling from this file, and keep to its original context"
        )
    scaling = _checked(RopeScaling, path, values, saved)
    if scaling.factor == 0 or scaling.low_freq_factor >= scaling.high_freq_factor:
        raise Mistake(f"{path}: its RoPE scaling cannot be right: {rope!r:.200}")
    return scaling


def _values(kind: Any, standard: str, document: dict[str, Any], path: Path) -> dict[str, Any]:
    """The standard fields of a config whose keys in the file are our own names."""
    kinds = get_type_hints(kind)
    return {name: setting(document, name, kinds[name], path) for name in STANDARD_FIELDS[standard] if name in kinds}


def _checked(kind: Any, path: Path, values: dict[str, Any], saved: dict[str, Any]) -> Any:
    """A config from its standard values and the new fields that were saved, or its complaint with the file's name."""
    try:
        return kind(**values, **_known_fields({name: saved[name] for name in saved if name not in values}, kind))
    except (ValueError, TypeError) as error:
        raise Mistake(f"{path}: {error}") from None


def hugging_face_tensors(folder: Path, document: dict[str, Any]) -> dict[str, Stored]:
    named = setting(document, "transformers_weights", str, folder / "config.json", "")
    path = folder / Path(named).name if named else first_present(folder, WEIGHT_FILES)
    if not path:
        raise FileNotFoundError(f"{folder} has no model.safetensors or pytorch_model.bin, nor an index of their shards")
    files = setting(read_json(path), "weight_map", dict, path).values() if path.suffix == ".json" else [path]
    tensors: dict[str, Stored] = {}
    for file in sorted({Path(str(file)).name for file in files}):
        for key, stored in open_file(folder / file).items():
            name = key.removeprefix("_orig_mod.").removeprefix("model.")  # torch.compile adds the first
            if name in tensors:
                raise Mistake(f"{folder / file}: {key} is in another shard too")
            tensors[name] = stored
    return tensors


# What a changed model.py adds to a config.json: its new fields, and its mark.


def _new_fields_to_json(config: Any) -> dict[str, Any]:
    values = {field.name: getattr(config, field.name) for field in new_fields(config)}
    scaling = getattr(config, "rope_scaling", None)
    if scaling and new_fields(scaling):
        values["rope_scaling"] = _new_fields_to_json(scaling)
    try:
        return json.loads(json.dumps(values, default=lambda x: x.value if isinstance(x, Enum) else asdict(x)))
    except TypeError:
        raise Mistake(f"a config cannot be saved with {values}; use numbers, strings and tuples of those") from None


def _from_plain(value: Any, kind: Any) -> Any:
    """Undo what JSON does to tuples, enums and dataclasses."""
    for option in get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]:
        if isinstance(value, list) and (get_origin(option) or option) is tuple:
            return tuple(_from_plain(item, next(iter(get_args(option)), None)) for item in value)
        if isinstance(value, dict) and isinstance(option, type) and is_dataclass(option):
            return option(**_known_fields(value, option))
        if value is not None and isinstance(option, type) and issubclass(option, Enum):
            return option(value)
    return value


def _known_fields(saved: dict[str, Any], kind: Any) -> dict[str, Any]:
    """A field that was not saved keeps its default. One that this code lacks is the mark's business."""
    names = [field.name for field in fields(kind) if field.init and field.name in saved]
    return {name: _from_plain(saved[name], get_type_hints(kind)[name]) for name in names}


def mark_in(document: dict[str, Any], path: Path) -> Mark | None:
    if MARK_KEY not in document and "_changed" not in str(document.get("model_type")):
        return None
    mark = setting(document, MARK_KEY, dict, path)
    setting(mark, "fields", list, path)
    if not all(type(number) in (int, float) and abs(number) < 2**63 for number in setting(mark, "probe", list, path)):
        raise Mistake(f'{path}: "{MARK_KEY}" is damaged')
    return mark


def check_mark(mark: Mark | None, config: ModelConfig, folder: Path) -> None:
    if reason := difference(mark, config):
        raise Mistake(f"{folder} belongs to other code: {reason}. Use the model.py that made it")


# Meta.

# Meta's name -> ours, and the axis along which Meta's shards split it (None: each holds it whole).
META_NAMES = {
    "tok_embeddings": ("embed_tokens", 0),
    "norm": ("norm", None),
    "output": ("lm_head", 0),
    "attention_norm": ("input_layernorm", None),
    "ffn_norm": ("post_attention_layernorm", None),
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w3": ("mlp.up_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
}
META_PARAMS = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "multiple_of", "ffn_dim_multiplier", "norm_eps"),
    *("use_scaled_rope", "rope_theta", "max_seq_len", "max_batch_size"),
}


def _meta_config(path: Path, embedding_rows: int) -> LlamaConfig:
    """params.json leaves out the context, the tying and the RoPE factor, so they follow from which Llama it is."""
    params = read_json(path)
    for key in params:
        if key not in META_PARAMS:
            raise Mistake(f"{path}: {key} is not implemented; use this model's Hugging Face folder")
    get = partial(setting, params, path=path)
    dim = get("dim", int)
    n_layers = get("n_layers", int)
    multiple = max(1, get("multiple_of", int, default=256))
    ffn_dim = int(get("ffn_dim_multiplier", float, default=1.0) * int(8 * dim / 3))
    rope_theta = get("rope_theta", float, default=10_000.0)
    norm_eps = get("norm_eps", float, default=1e-5)
    is_scaled = get("use_scaled_rope", bool, default=False)
    is_small_llama32 = is_scaled and (dim, n_layers) in ((2048, 16), (3072, 28))
    if is_scaled:  # Llama 3.1 and later
        context = 131072
    elif rope_theta > 10_000:  # Llama 3
        context = 8192
    elif norm_eps == 1e-6 or (dim == 8192 and "n_kv_heads" not in params):  # Llama 1
        context = 2048
    else:
        context = 4096
    values = {
        "vocab_size": embedding_rows if params.get("vocab_size", -1) == -1 else get("vocab_size", int),
        "dim": dim,
        "n_layers": n_layers,
        "n_heads": get("n_heads", int),
        "n_kv_heads": get("n_kv_heads", int, default=0),
        "ffn_dim": multiple * math.ceil(ffn_dim / multiple),
        "max_seq_len": get("max_seq_len", int, default=context),
        "rope_theta": rope_theta,
        "rope_scaling": RopeScaling(32 if is_small_llama32 else 8) if is_scaled else None,
        "norm_eps": norm_eps,
        "tie_embeddings": is_small_llama32,
    }
    return _checked(LlamaConfig, path, values, {})


def _joined(parts: list[Stored], axis: int | None, rotary_width: int) -> Stored:
    def read() -> Tensor:
        is_split = axis is not None and len(parts) > 1
        whole = torch.cat([part.read() for part in parts], axis or 0) if is_split else parts[0].read()
        if not rotary_width:
            return whole
        # Meta rotates channels (2i, 2i + 1) of a head together, and we rotate (i, i + head_dim / 2).
        return whole.unflatten(0, (-1, rotary_width // 2, 2)).transpose(1, 2).flatten(0, 2)

    shape = [size * len(parts) if i == axis else size for i, size in enumerate(parts[0].shape)]
    return Stored(torch.Size(shape), parts[0].dtype, read)


def read_meta_folder(folder: Path) -> tuple[LlamaConfig, dict[str, Stored]]:
    count = len([*folder.glob("consolidated.[0-9][0-9].pth")])
    paths = [folder / f"consolidated.{n:02}.pth" for n in range(count or 1)]
    shards = [open_file(path) for path in paths]
    embedding = shards[0].get("tok_embeddings.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise Mistake(f"{paths[0]}: the matrix tok_embeddings.weight is missing")
    # Llama 1 and 2 split the embedding by columns, and Llama 3 by rows.
    params = folder / "params.json"
    rows, columns = embedding.shape
    by_columns = columns < setting(read_json(params), "dim", int, params)
    config = _meta_config(params, rows if by_columns else rows * len(shards))

    queries = shards[0].get("layers.0.attention.wq.weight")
    if queries and 0 < queries.shape.numel() * len(shards) < config.dim**2:
        raise FileNotFoundError(f"{folder / f'consolidated.{len(shards):02}.pth'} is missing: the shards fall short")
    tensors = {}
    for name in dict.fromkeys(name for shard in shards for name in shard):
        for path, shard in zip(paths, shards, strict=True):
            if name not in shard or name not in shards[0] or shard[name].shape != shards[0][name].shape:
                raise Mistake(f"{path}: {name} is missing, or has another shape than in the other shards")
        match = re.fullmatch(r"((?:layers\.\d+\.)?)(.+)\.weight", name)
        if not match or match[2] not in META_NAMES:
            raise Mistake(f"{folder}: the tensor {name} is unexpected")
        ours, axis = META_NAMES[match[2]]
        if ours == "embed_tokens" and by_columns:
            axis = 1
        rotary_width = config.head_dim if ours.endswith(("q_proj", "k_proj")) else 0
        tensors[f"{match[1]}{ours}.weight"] = _joined([shard[name] for shard in shards], axis, rotary_width)
    return config, tensors
