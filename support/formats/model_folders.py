"""Opening a model wherever it lies: a Hugging Face folder or hub name, a Meta folder, an adapter, a run, a checkpoint.

Each opens as `Weights`, which has checked every name and shape, and reads one tensor at a time.
"""

import json
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lora
import quant
from model import LlamaConfig, Model, ModelConfig, build
from optim import local, round_to_bf16
from support.formats import weight_formats as formats
from support.formats.hub import download
from support.formats.model_mark import Mark
from support.formats.peft_format import ADAPTER_CONFIG, Adapter, base_named_in, read_adapter, recorded_model
from support.formats.tensor_files import Stored, is_finite, read_finite, read_json, setting
from support.running import checkpoint
from support.running.hardware import DTYPES
from support.running.messages import Mistake, as_mistake, say
from tokenizer import Tokenizer, load_tokenizer

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
GENERATION_CONFIG = "generation_config.json"
MERGED_KEY = "flatllama_merged"  # in a config.json: these fp32 weights hold an adapter's change, which bf16 would lose


@dataclass
class Weights:
    """A model that is still on disk, under the names of model.py."""

    folder: Path
    config: ModelConfig
    tensors: dict[str, Stored]
    is_bitnet: bool = False
    declared: dict[str, Any] = field(default_factory=dict)  # its config.json; for an adapter, its base's
    mark: Mark | None = None  # of the changed code that made it
    generation: dict[str, Any] = field(default_factory=dict)  # its generation_config.json, or its base's
    revision: str = ""  # the commit, if it came from the hub
    is_merged: bool = False  # whether `tensors` have an adapter added in
    apart: tuple["Weights", Adapter] | None = None  # the base and that adapter, if lora.py can run them unmerged

    def __post_init__(self) -> None:
        if self.config.n_layers + getattr(self.config, "local_layers", 0) > len(self.tensors):
            raise Mistake(f"{self.folder}: its {len(self.tensors)} tensors are too few for its config's layers")
        if isinstance(self.config, LlamaConfig) and self.config.tie_embeddings and HEAD in self.tensors:
            # Tied weights are stored under either name, or under both.
            head = self.tensors[HEAD]
            embedding = self.tensors.setdefault(EMBEDDING, head)
            if embedding is head or torch.equal(embedding.read(), head.read()):
                self.tensors.pop(HEAD)
            else:
                say(f"note: {self.folder}: {HEAD} differs from the embedding, so they are untied, as in transformers")
                self.config = replace(self.config, tie_embeddings=False)
        with as_mistake(self.folder):
            model = skeleton(self.config, torch.float32, torch.float32, "bitnet" if self.is_bitnet else "none")
        tensors = {name: self._take(name, parameter.shape) for name, parameter in model.named_parameters()}
        if self.tensors:
            raise Mistake(f"{self.folder}: the tensor {next(iter(self.tensors))} is unexpected")
        self.tensors = tensors

    def _take(self, name: str, shape: torch.Size) -> Stored:
        if name not in self.tensors:
            advice = "; if it is the embedding, set tie_word_embeddings in config.json" if name == HEAD else ""
            raise Mistake(f"{self.folder}: the tensor {name} is missing{advice}")
        stored = self.tensors.pop(name)
        if scale := self.tensors.pop(f"{name}_scale", None):  # these are codes; a BitNet has four to a byte
            width = -(-shape[-1] // 4) if stored.dtype == torch.uint8 else shape[-1]
            if stored.shape == (shape[0], width) and scale.shape in ((1, 1), (shape[0], 1)):
                return Stored(shape, torch.float32, lambda: quant.restore(stored.read(), scale.read(), shape[1]))
        if scale or stored.shape != shape or stored.dtype not in DTYPES.values():
            found = f"{stored.dtype} {list(stored.shape)}"
            raise Mistake(f"{self.folder}: {name} is {found}, but the config wants floats {list(shape)}")
        return stored

    @property
    def dtype(self) -> torch.dtype:
        """As stored; of several, the one that config.json names, as in transformers."""
        stored = [tensor.dtype for tensor in self.tensors.values()]
        named = DTYPES.get(str(self.declared.get("dtype") or self.declared.get("torch_dtype")))
        if self.is_merged:  # an adapter's change to a weight is mostly too small for bf16 to hold
            return torch.float32
        return named if named and named in stored and not self.is_bitnet else stored[0]

    @property
    def holds_adapter(self) -> bool:
        return self.is_merged or MERGED_KEY in self.declared

    def read(self, name: str) -> Tensor:
        return self.tensors[name].read()

    def read_for(self, name: str, dtype: torch.dtype) -> Tensor:
        """To be cast to `dtype`. The nearest bf16 would undo a merged adapter; rounding by chance keeps its mean."""
        tensor = self.read(name)
        if self.holds_adapter and (tensor.dtype, dtype) == (torch.float32, torch.bfloat16):
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            return round_to_bf16(tensor, torch.randint(2**16, tensor.shape, generator=generator, dtype=torch.int32))
        if dtype == torch.float16 and not is_finite(tensor.half()):
            raise Mistake(f"{self.folder}: {name} has values that are too large for fp16; use bf16 or fp32")
        return tensor

    def fingerprint(self) -> int:
        """Tells one starting point from another, by a few of the tensors that any training changes."""
        names = [name for name in self.tensors if "layers.0." in name]
        return zlib.crc32(b"".join(self.read(name)[:8].float().contiguous().numpy().tobytes() for name in names))

    @property
    def tokenizer_folder(self) -> Path:
        """Meta ships the tokenizer of Llama 1 and 2 one folder up. Only its folders have no config.json."""
        return self.folder if self.declared or _has_tokenizer(self.folder) else self.folder.resolve().parent

    def has_tokenizer(self) -> bool:
        return _has_tokenizer(self.tokenizer_folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with as_mistake():
            tokenizer = load_tokenizer(self.tokenizer_folder)
        with as_mistake(self.folder):
            tokenizer.fit_to(self.config.vocab_size)
        if GENERATION_CONFIG not in tokenizer.files:  # as in an adapter's folder: then the model's own word holds
            if self.generation:
                tokenizer.files[GENERATION_CONFIG] = json.dumps(self.generation).encode()
            ends = (self.declared | self.generation).get("eos_token_id")
            ends = ends if isinstance(ends, list) else [ends]
            tokenizer.declared_stop_ids |= {i for i in tokenizer.special.values() if i in ends}
            tokenizer.stop_ids |= tokenizer.declared_stop_ids
        return tokenizer


def _has(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def _has_tokenizer(folder: Path) -> bool:
    return _has(folder, "tokenizer.model", "tokenizer.json")


def skeleton(config: ModelConfig, stored: torch.dtype, computed: torch.dtype, mode: str, **options: Any) -> Model:
    """A model with its shapes and dtypes, and no memory yet. `mode` and `options` are for `quant.convert`."""
    try:
        with torch.device("meta"):
            model = build(config, computed).to(stored)
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        raise Mistake(f"no machine could hold a model with {config.describe()}; check its sizes") from None
    for name, _ in model.named_buffers():
        raise Mistake(
            f"model.py has the buffer {name}, but only parameters are initialised, saved and loaded, so it would "
            "hold garbage; compute it in forward, as rope_angles does, or make it a parameter"
        )
    if mode != "none":
        gather_dtype = computed if computed.itemsize == 2 else None
        with as_mistake():
            quant.convert(model, mode, gather_dtype=gather_dtype, norm_eps=config.norm_eps, **options)
    return model


@torch.no_grad()
def fill(model: nn.Module, read: Callable[[str], Tensor]) -> None:
    """Set each parameter to read(name). Under FSDP a rank copies its own rows only."""
    for name, parameter in model.named_parameters():
        rows = local(parameter)
        start = 0
        if mesh := getattr(parameter, "device_mesh", None):
            rows_per_rank = -(-len(parameter) // mesh.size(-1))  # rounded up
            start = mesh.get_local_rank(mesh.ndim - 1) * rows_per_rank
        rows.copy_(read(name)[start : start + len(rows)])


# Finding and opening a folder.


def open_weights(
    source: str | Path, revision: str = "", base: str = "", verify: bool = True, _above: tuple[Path, ...] = ()
) -> Weights:
    """Tell by its content what kind of folder `source` is, and check every name and shape in it.

    An adapter opens as its base with the adapter merged in; `base` takes the place of the one that it names.
    `revision` is for a hub name, or for the base of a local adapter. For `verify`, see `locate`.
    `_above` are the adapters that are being opened on top of this model: one may lie in its own base's folder.
    """
    folder = locate(source, revision, verify)
    if folder.resolve() not in _above and _is_adapter(folder, base):
        adapter = open_adapter(folder, verify=False)
        name, base_revision = _base_of(folder, base)
        if revision and _is_local(source):
            base_revision = revision
        try:
            under = open_weights(name, base_revision, "", verify, (*_above, folder.resolve()))
        except (Mistake, OSError) as error:
            raise Mistake(
                f"{folder / ADAPTER_CONFIG}: cannot open its base model: {error}. "
                "Name the base, in floats, with --base or in base_model_name_or_path"
            ) from None
        weights = _merged(adapter, under)
        if not base and _has_whole_model(folder):
            weights = _beside_whole_model(adapter, weights)
    elif base:
        raise Mistake(f"{source} is not an adapter, so it has no base; leave out --base")
    else:
        weights = _open_whole(folder)
    if not _is_local(source):
        weights.revision = folder.name
    return weights


def open_config(source: str, revision: str = "", base: str = "") -> ModelConfig:
    """The shape alone, which spares downloading a hub model's weights."""
    if _is_local(source):
        return open_weights(source, revision, base, verify=False).config
    folder = download(source, revision, ["config.json", ADAPTER_CONFIG])
    if _has(folder, ADAPTER_CONFIG) and (base or not _has(folder, "config.json")):
        return open_config(*_base_of(folder, base))
    return formats.config_from_json(read_json(folder / "config.json"), folder / "config.json")


def _is_local(source: str | Path) -> bool:
    return os.path.exists(os.path.expanduser(source))


def locate(source: str | Path, revision: str = "", verify: bool = True) -> Path:
    """The folder with the tensors: for a run, its result, or else its newest whole checkpoint.

    Without `verify`, a checkpoint is taken to be whole, which spares reading all of it.
    """
    if not _is_local(source):
        folder = download(str(source), revision, ["*.json", "*.jinja", "tokenizer.model", "*model*.safetensors"])
        if not any(folder.glob("*.safetensors")):
            download(str(source), folder.name, ["pytorch_model*.bin", "adapter_model.bin"])
        return folder
    folder = Path(os.path.expanduser(source))
    if _has(folder, checkpoint.MANIFEST):
        if verify:
            checkpoint.verify(folder)
        return folder
    for place in (folder, folder / "model", folder / "adapter"):
        if _has_whole_model(place) or _has(place, ADAPTER_CONFIG):
            return place
    if found := checkpoint.find_all(folder):
        newest = checkpoint.find_newest(folder) if verify else None
        return newest[0] if newest else found[-1]
    # Trainer saves checkpoint-500, and torchtune epoch_0.
    if saves := [path for path in folder.glob("*") if re.fullmatch(r"checkpoint-\d+|epoch_\d+", path.name)]:
        folder = max(saves, key=lambda path: int(re.sub(r"\D", "", path.name)))
        say(f"note: using the newest checkpoint, {folder}")
    return folder


def _has_whole_model(folder: Path) -> bool:
    return _has(folder, "config.json") and _has(folder, *formats.WEIGHT_FILES)


def _open_whole(folder: Path) -> Weights:
    path = folder / "config.json"
    if _has(folder, "params.json") and not path.exists():
        return Weights(folder, *formats.read_meta_folder(folder))
    if not path.exists():
        raise Mistake(f"{folder}: expected a folder with a config.json, a params.json or a run's checkpoints")
    document = read_json(path)
    config = formats.config_from_json(document, path)
    if config.max_seq_len < setting(document, "max_position_embeddings", int, path, 0):
        say(f"note: {folder}: its context here is its sliding_window of {config.max_seq_len:,} tokens")
    tensors = _checkpoint_tensors(folder) or formats.hugging_face_tensors(folder, document)
    is_bitnet = document["model_type"].endswith("_bitnet")
    generation = read_json(folder / GENERATION_CONFIG, is_optional=True)
    return Weights(folder, config, tensors, is_bitnet, document, formats.mark_in(document, path), generation)


def _checkpoint_tensors(folder: Path) -> dict[str, Stored]:
    """Empty, unless the folder is a checkpoint."""
    if not _has(folder, checkpoint.MANIFEST):
        return {}
    reader = checkpoint.Reader(folder)
    read = partial(read_finite, reader.tensor, where=folder)
    entries: dict[str, Any] = reader.index.state_dict_metadata
    return {
        key.removeprefix("model."): Stored(entry.size, entry.properties.dtype, partial(read, key))
        for key, entry in entries.items()
        if key.startswith("model.")
    }


def check_same_code(folder: str | Path) -> None:
    """Refuse a checkpoint, a model or an adapter that was made by a model.py that computes something else."""
    path = locate(folder, verify=False) / "config.json"
    document, path = recorded_model(path.parent) if _has(path.parent, ADAPTER_CONFIG) else (read_json(path), path)
    # An adapter that records no model was trained on a plain Llama, whose sizes do not matter here.
    config = formats.config_from_json(document, path) if document else LlamaConfig(2, 2, 1, 1)
    formats.check_mark(formats.mark_in(document, path), config, path.parent)


# Adapters.


def open_adapter(source: str | Path, verify: bool = True) -> Adapter:
    folder = locate(source, verify=verify)
    if formats.mark_in(*recorded_model(folder)):
        check_same_code(folder)
    return read_adapter(folder, _checkpoint_tensors(folder))


def _is_adapter(folder: Path, base: str) -> bool:
    """torchtune saves the merged model, and beside it the adapter, which must not be added a second time."""
    if not _has(folder, ADAPTER_CONFIG):
        return False
    if base or not _has_whole_model(folder) or (base_named_in(folder)[0] and not _has(folder, "adapter_model.pt")):
        return True
    say(f"note: {folder} holds a whole model, so the adapter beside it is taken to be merged in")
    return False


def _beside_whole_model(adapter: Adapter, merged: Weights) -> Weights:
    """transformers puts an adapter on the model in its own folder. So do we, unless that model is the merge already."""
    own = _open_whole(adapter.folder)
    name = f"{adapter.layers[0]}.weight"
    expected = merged.read(name)
    if own.config == merged.config and (own.read(name) - expected).norm() < expected.norm() / 256:  # bf16's rounding
        return merged
    return _merged(adapter, own)


def _base_of(folder: Path, base: str) -> tuple[str, str]:
    """The name and the revision of an adapter's base, which is `base` if that is given."""
    named, revision = base_named_in(folder)
    if not base and not named:
        raise Mistake(f"{folder / ADAPTER_CONFIG} names no base; give it with --base, or set base_model_name_or_path")
    return (base, "") if base and base != named else (named, revision)


def _check_fits(adapter: Adapter, base: Weights, tensors: dict[str, Stored]) -> None:
    if adapter.base_fingerprint not in (None, base.fingerprint()):
        raise Mistake(
            f"{adapter.folder}: {base.folder} is not the model that this adapter was trained on. Name that one with "
            f'--base or model.init; for a hub model that has changed, set "revision" in {ADAPTER_CONFIG}'
        )
    for layer in adapter.layers:
        weight = tensors.get(f"{layer}.weight")
        if weight is None or len(weight.shape) != 2 or base.is_bitnet:
            raise Mistake(f"{adapter.folder}: {layer} cannot be merged: {base.folder} has no such float matrix")
        rows, columns = weight.shape
        shapes = {"lora_A": (adapter.rank, columns), "lora_B": (rows, adapter.rank)}
        if layer == "embed_tokens":  # its inputs are its rows, so all is transposed
            shapes = {"lora_embedding_A": (adapter.rank, rows), "lora_embedding_B": (columns, adapter.rank)}
        for part, shape in shapes.items():
            if getattr(adapter.tensors.get(f"{layer}.{part}"), "shape", None) != shape:
                raise Mistake(f"{adapter.folder}: {layer}.{part} is missing, or is not of the shape {list(shape)}")


def check_adapter(adapter: Adapter, base: Weights) -> None:
    """Refuse an adapter from which training on `base` cannot go on."""
    for name in adapter.beyond_blocks:
        raise Mistake(f"{adapter.folder} holds {name}, which can be merged but not trained on; use it as model.init")
    _check_fits(adapter, base, base.tensors)
    is_its_hub_model = f"models--{adapter.base.replace('/', '--')}" in base.folder.parts  # as the hub's cache names it
    if adapter.revision and is_its_hub_model:
        if download(adapter.base, adapter.revision, ["config.json"]).name != base.folder.name:
            raise Mistake(f"{adapter.folder} is for another revision; set model.revision to {adapter.revision}")


def _merged(adapter: Adapter, base: Weights) -> Weights:
    tensors = dict(base.tensors)
    config = base.config
    if isinstance(config, LlamaConfig) and config.tie_embeddings and adapter.beyond_blocks:
        tensors[HEAD] = tensors[EMBEDDING]  # it may change one of the two alone
    for name, stored in adapter.replaced.items():
        if name not in tensors or stored.dtype not in DTYPES.values():
            raise Mistake(f"{adapter.folder}: {name} cannot be merged: {base.folder} has no such float tensor")
        tensors[name] = stored
    if EMBEDDING in adapter.replaced and tensors[EMBEDDING].shape:  # which has more rows if tokens were added
        config = replace(config, vocab_size=tensors[EMBEDDING].shape[0])
    _check_fits(adapter, base, tensors)

    def add(weight: Stored, layer: str) -> Tensor:
        if layer == "embed_tokens":
            b, a = (adapter.tensors[f"{layer}.lora_embedding_{part}"].read().T for part in "AB")
        else:
            a, b = (adapter.tensors[f"{layer}.lora_{part}"].read() for part in "AB")
        return lora.merged(weight.read(), a, b, adapter.alpha / adapter.rank)

    for layer in adapter.layers:
        weight = tensors[f"{layer}.weight"]
        read = partial(read_finite, partial(add, weight), layer, adapter.folder)
        tensors[f"{layer}.weight"] = Stored(weight.shape, torch.float32, read)
    folder = adapter.folder if _has_tokenizer(adapter.folder) else base.folder
    mark = formats.mark_in(*recorded_model(adapter.folder)) or base.mark
    apart = None if adapter.beyond_blocks else (base, adapter)
    return replace(base, folder=folder, config=config, tensors=tensors, mark=mark, is_merged=True, apart=apart)
