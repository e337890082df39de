"""How Hugging Face, PEFT and Meta lay a model out on disk, translated to the config and the names of model.py."""

import json
import math
import pickle
import re
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model import LlamaConfig, MegabyteConfig, ModelConfig, RopeScaling

VERSION = 1  # of the config.json that we write
HF_KEYS = {
    "vocab_size": "vocab_size", "dim": "hidden_size", "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads", "ffn_dim": "intermediate_size", "head_dim": "head_dim",
    "max_seq_len": "max_position_embeddings", "norm_eps": "rms_norm_eps", "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
}  # fmt: skip
HF_DEFAULTS = {
    "num_key_value_heads": 0, "head_dim": 0, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False, "rope_theta": 10_000.0,
}  # fmt: skip
# Features of other architectures that pass for Llama, each with the only value that we implement.
HF_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_interleaved": False,
            "partial_rotary_factor": 1, "quantization_config": None}  # fmt: skip
# Meta's name -> ours, and the axis along which Meta's shards split it (None: each holds it whole).
META_NAMES = {
    "tok_embeddings": ("embed_tokens", 0), "norm": ("norm", None), "output": ("lm_head", 0),
    "attention_norm": ("input_layernorm", None), "ffn_norm": ("post_attention_layernorm", None),
    "attention.wq": ("self_attn.q_proj", 0), "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0), "attention.wo": ("self_attn.o_proj", 1),
    "feed_forward.w1": ("mlp.gate_proj", 0), "feed_forward.w3": ("mlp.up_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
}  # fmt: skip
SAFETENSORS_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8}
DERIVED = ("rope.freqs", "rotary_emb.inv_freq")  # tables that some files store, and that we compute


@dataclass(frozen=True)
class Stored:
    """A tensor on disk. `read` maps its file afresh, so its pages leave memory as soon as the result is dropped."""

    shape: torch.Size
    dtype: torch.dtype | str
    read: Callable[[], Tensor]


def _check_present(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    _check_present(path)
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return document


def setting(document: dict[str, Any], key: str, kind: Any, path: Path, default: Any = None) -> Any:
    """document[key], checked to be of `kind` and, if it is a number, of a sane size."""
    value: Any = document.get(key)
    if value is None and default is not None:
        return default
    if value is None:
        raise ValueError(f'{path}: "{key}" is missing')
    is_of_kind = type(value) is kind or (kind is float and type(value) is int)
    if not is_of_kind or (kind in (int, float) and not 0 <= value < (2**30 if kind is int else 2**63)):
        raise ValueError(f'{path}: "{key}" is {value!r:.40}, which cannot be right')
    return kind(value)


def _checked(kind: Any, path: Path, *sizes: Any, **more: Any) -> Any:
    """A model's config, or its complaint with the name of the file."""
    try:
        return kind(*sizes, **more)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _load_pickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError(f"{path} is damaged, or holds more than tensors and could run code; it is refused") from None
    except Exception as error:  # a broken pickle can raise anything
        raise ValueError(f"{path} is damaged or cut short: {str(error).partition('. ')[0]}") from None
    if not isinstance(tensors, dict) or not all(type(k) is str and isinstance(t, Tensor) for k, t in tensors.items()):
        raise ValueError(f"{path} holds more than named tensors; it is refused")
    return tensors


def open_file(path: Path) -> dict[str, Stored]:
    """The tensors in a safetensors file or in one of torch's."""
    _check_present(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"

    def read(name: str) -> Tensor:
        return safe_open(path, "pt").get_tensor(name) if is_safetensors else _load_pickle(path)[name].detach()

    layout: dict[str, tuple[Any, Any]]
    if is_safetensors:
        try:
            opened = safe_open(path, "pt")
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from None
        slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        layout = {n: (s.get_shape(), SAFETENSORS_DTYPES.get(s.get_dtype(), s.get_dtype())) for n, s in slices.items()}
    else:
        layout = {name: (tensor.shape, tensor.dtype) for name, tensor in _load_pickle(path).items()}
    return {
        name: Stored(torch.Size(shape), dtype, partial(read, name))
        for name, (shape, dtype) in layout.items()
        if not name.endswith(DERIVED)
    }


# Hugging Face.


def config_to_json(config: ModelConfig) -> dict[str, Any]:
    """In the form of transformers 4, which version 5 reads too."""
    if isinstance(config, MegabyteConfig):
        return {"model_type": "flatllama_megabyte", "flatllama_version": VERSION, **asdict(config)}
    scaling = config.rope_scaling and {"rope_type": "llama3", **asdict(config.rope_scaling)}
    sizes = {theirs: getattr(config, ours) for ours, theirs in HF_KEYS.items()}
    kind = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "flatllama_version": VERSION}
    return kind | sizes | {"rope_scaling": scaling, "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def config_from_json(document: dict[str, Any], path: Path) -> ModelConfig:
    if setting(document, "flatllama_version", int, path, VERSION) > VERSION:
        raise ValueError(f"{path} was written by a newer flatllama; upgrade to open it")
    if document.get("model_type") in ("flatllama_megabyte", "flatllama_megabyte_bitnet"):
        return _checked(
            MegabyteConfig, path, *(setting(document, f.name, f.type, path) for f in fields(MegabyteConfig))
        )
    if document.get("model_type") not in ("llama", "flatllama_llama_bitnet"):
        raise ValueError(f"{path}: the architecture {document.get('model_type')!r} is not implemented, only 'llama'")
    rope = setting(document, "rope_parameters", dict, path, {}) or setting(document, "rope_scaling", dict, path, {})
    document = document | rope
    for key, value in HF_FIXED.items():
        if document.get(key) not in (None, value):
            raise ValueError(f"{path}: {key} = {document[key]!r:.60} is not implemented")
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "llama3"):
        raise ValueError(f"{path}: the RoPE type {rope_type!r} is not implemented, only 'default' and 'llama3'")
    kinds = {field.name: field.type for field in fields(LlamaConfig)}
    values = {ours: setting(document, key, kinds[ours], path, HF_DEFAULTS.get(key)) for ours, key in HF_KEYS.items()}
    if rope_type == "llama3":
        values["rope_scaling"] = RopeScaling(*(setting(rope, f.name, f.type, path) for f in fields(RopeScaling)))
    return _checked(LlamaConfig, path, **values)


def hugging_face_tensors(folder: Path) -> dict[str, Stored]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            files = [name]
        elif (index := folder / f"{name}.index.json").exists():
            files = sorted(set(map(str, setting(read_json(index), "weight_map", dict, index).values())))
        else:
            continue
        tensors: dict[str, Stored] = {}
        for file in files:
            for key, stored in open_file(folder / Path(file).name).items():
                if tensors.setdefault(key.removeprefix("model."), stored) is not stored:
                    raise ValueError(f"{folder / file}: {key} is in another shard too")
        return tensors
    raise FileNotFoundError(f"{folder} has no model.safetensors or pytorch_model.bin, nor an index of their shards")


# PEFT.

ADAPTER_CONFIG = "adapter_config.json"
OUR_ADAPTER_FILE = "flatllama.json"  # PEFT warns of keys that it does not know, so ours have their own file
# These say where an adapter came from or how it began. Any other option that is set changes what it computes.
PEFT_KNOWN = {
    "peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping", "inference_mode",
    "r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "exclude_modules", "layers_to_transform",
    "layers_pattern", "megatron_core", "qalora_group_size", "runtime_config",
}  # fmt: skip


@dataclass
class Adapter:
    """A LoRA adapter, with its tensors under the names of lora.py."""

    folder: Path
    base: str
    rank: int
    alpha: float
    tensors: dict[str, Stored]
    base_fingerprint: int | None = None

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(name.split(".")[-2] for name in self.tensors))


def adapter_to_json(base: str, settings: dict[str, Any]) -> dict[str, Any]:
    kind = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "inference_mode": True}
    names = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout", "target_modules": "targets"}
    return kind | {theirs: settings[ours] for theirs, ours in names.items()} | {"bias": "none"}


def read_adapter(folder: Path, tensors: dict[str, Stored] | None = None) -> Adapter:
    get = partial(setting, document := read_json(path := folder / ADAPTER_CONFIG), path=path)
    if document.get("peft_type") != "LORA":
        raise ValueError(f"{path}: the adapter type {document.get('peft_type')!r} is not implemented, only 'LORA'")
    for key, value in document.items():
        is_plain = (key, value) in (("bias", "none"), ("init_lora_weights", True), ("init_lora_weights", "gaussian"))
        if value and key not in PEFT_KNOWN and not is_plain:
            raise ValueError(f"{path}: {key} = {value!r:.60} is not implemented")
    if tensors is None:
        file = folder / "adapter_model.safetensors"
        if not file.exists() and file.with_suffix(".bin").exists():
            file = file.with_suffix(".bin")
        tensors = {re.sub(r"^base_model\.model\.(model\.)?|\.weight$", "", k): v for k, v in open_file(file).items()}
    if not tensors or (rank := get("r", int)) < 1 or not all(re.search(r"\w\.lora_[AB]$", name) for name in tensors):
        raise ValueError(f"{folder}: expected lora_A and lora_B tensors and no others, of a rank above 0")
    alpha = get("lora_alpha", float) * (math.sqrt(rank) if document.get("use_rslora") else 1)
    ours = read_json(folder / OUR_ADAPTER_FILE) if (folder / OUR_ADAPTER_FILE).exists() else {}
    if setting(ours, "version", int, folder / OUR_ADAPTER_FILE, VERSION) > VERSION:
        raise ValueError(f"{folder} was written by a newer flatllama; upgrade to open it")
    base = get("base_model_name_or_path", str, default="")
    return Adapter(folder, base, rank, alpha, tensors, ours.get("base_fingerprint"))


# Meta.


def _meta_config(path: Path, embedding_rows: int) -> LlamaConfig:
    """params.json leaves out the context, the tying and the RoPE factor, so they follow from which Llama it is."""
    get = partial(setting, params := read_json(path), path=path)
    known = ("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "multiple_of", "ffn_dim_multiplier", "norm_eps",
             "use_scaled_rope", "rope_theta", "max_seq_len", "max_batch_size")  # fmt: skip
    if unknown := [key for key in params if key not in known]:
        raise ValueError(f"{path}: {unknown[0]} is not implemented")
    dim, n_layers, multiple = get("dim", int), get("n_layers", int), get("multiple_of", int, default=256) or 1
    ffn_dim = int(get("ffn_dim_multiplier", float, default=1.0) * int(8 * dim / 3))
    theta, eps = get("rope_theta", float, default=10_000.0), get("norm_eps", float, default=1e-5)
    is_scaled = get("use_scaled_rope", bool, default=False)
    is_small_llama32 = is_scaled and (dim, n_layers) in ((2048, 16), (3072, 28))
    is_llama1 = eps == 1e-6 or (dim == 8192 and "n_kv_heads" not in params)
    context = 131072 if is_scaled else 8192 if theta > 10_000 else 2048 if is_llama1 else 4096
    return _checked(
        LlamaConfig, path, embedding_rows if params.get("vocab_size", -1) == -1 else get("vocab_size", int),
        dim, n_layers, get("n_heads", int), get("n_kv_heads", int, default=0), multiple * math.ceil(ffn_dim / multiple),
        max_seq_len=get("max_seq_len", int, default=context), rope_theta=theta, norm_eps=eps,
        rope_scaling=RopeScaling(32 if is_small_llama32 else 8) if is_scaled else None, tie_embeddings=is_small_llama32,
    )  # fmt: skip


def _joined(parts: list[Stored], axis: int | None, rotary_width: int) -> Stored:
    def read() -> Tensor:
        whole = parts[0].read() if axis is None or not parts[1:] else torch.cat([part.read() for part in parts], axis)
        # Meta rotates channels (2i, 2i + 1) of a head together, and we rotate (i, i + head_dim / 2).
        return whole.unflatten(0, (-1, rotary_width // 2, 2)).transpose(1, 2).flatten(0, 2) if rotary_width else whole

    shape = [size * len(parts) if i == axis else size for i, size in enumerate(parts[0].shape)]
    return Stored(torch.Size(shape), parts[0].dtype, read)


def read_meta_folder(folder: Path) -> tuple[LlamaConfig, dict[str, Stored]]:
    numbers = [int(m[1]) for path in folder.iterdir() if (m := re.fullmatch(r"consolidated\.(\d\d)\.pth", path.name))]
    paths = [folder / f"consolidated.{n:02}.pth" for n in range(max(numbers, default=0) + 1)]
    shards = list(map(open_file, paths))
    if len((embedding := shards[0].get("tok_embeddings.weight", Stored(torch.Size(), "", Tensor))).shape) != 2:
        raise ValueError(f"{paths[0]}: the matrix tok_embeddings.weight is missing")
    # Llama 1 and 2 split the embedding by columns, and Llama 3 by rows.
    by_columns = embedding.shape[1] < setting(read_json(folder / "params.json"), "dim", int, folder / "params.json")
    config = _meta_config(folder / "params.json", embedding.shape[0] * (1 if by_columns else len(shards)))
    queries = shards[0].get("layers.0.attention.wq.weight")
    share = queries.shape.numel() if queries else 0
    if 0 < share * len(shards) < config.dim**2 and config.dim**2 % share == 0:
        raise FileNotFoundError(f"{folder / f'consolidated.{len(shards):02}.pth'} is missing: the shards fall short")
    tensors = {}
    for name in dict.fromkeys(name for shard in shards for name in shard):
        for path, shard in zip(paths, shards, strict=True):
            if name not in shard or name not in shards[0] or shard[name].shape != shards[0][name].shape:
                raise ValueError(f"{path}: {name} is missing, or has another shape than in the other shards")
        match = re.fullmatch(r"(layers\.\d+\.)?(.+)\.weight", name)
        if not match or match[2] not in META_NAMES:
            raise ValueError(f"{folder}: the tensor {name} is unexpected")
        ours, axis = META_NAMES[match[2]]
        axis = 1 if ours == "embed_tokens" and by_columns else axis
        rotary_width = config.head_dim if ours.endswith(("q_proj", "k_proj")) else 0
        tensors[f"{match[1] or ''}{ours}.weight"] = _joined([shard[name] for shard in shards], axis, rotary_width)
    return config, tensors
