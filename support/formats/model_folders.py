"""Opening a model wherever it lies: a Hugging Face folder or hub name, a Meta folder, an adapter, a run, a checkpoint.

Each opens as `Weights`, which has checked every name and shape, and reads one tensor at a time.
"""

import json
import re
import sys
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
from optim import local
from support.formats.model_mark import Mark
from support.formats.peft_format import ADAPTER_CONFIG, OUR_ADAPTER_FILE, Adapter, read_adapter, read_our_file
from support.formats.tensor_files import Stored, read_finite, read_json, setting
from support.formats.weight_formats import (
    check_mark,
    config_from_json,
    hugging_face_files,
    hugging_face_tensors,
    mark_in,
    read_meta_folder,
)
from support.running import checkpoint
from support.running.hardware import DTYPES
from support.running.messages import Mistake
from tokenizer import Tokenizer, load_tokenizer

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
GENERATION_CONFIG = "generation_config.json"


def skeleton(config: ModelConfig, stored: torch.dtype, computed: torch.dtype, mode: str, **options: Any) -> Model:
    """A model with its shapes and dtypes, and no memory yet. `mode` and `options` are for `quant.convert`."""
    with torch.device("meta"):
        model = build(config, computed).to(stored)
    buffers = [name for name, _ in model.named_buffers()]
    if buffers:
        raise Mistake(
            f"model.py has the buffer {buffers[0]}, but only parameters are initialised, saved and loaded, so it would "
            "hold garbage; compute it in forward, as rope_angles does, or make it a parameter"
        )
    if mode != "none":
        gather_dtype = computed if computed.itemsize == 2 else None
        quant.convert(model, mode, gather_dtype=gather_dtype, norm_eps=config.norm_eps, **options)
    return model


def _as_floats(codes: Stored, scale: Stored, shape: torch.Size) -> Stored:
    width = -(-shape[-1] // 4) if codes.dtype == torch.uint8 else shape[-1]  # a BitNet has four weights to a byte
    if codes.shape != (shape[0], width) or scale.shape not in ((1, 1), (shape[0], 1)):
        return codes  # to be reported as misshapen
    return Stored(shape, torch.float32, lambda: quant.restore(codes.read(), scale.read(), shape[1]))


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.model").exists() or (folder / "tokenizer.json").exists()


@dataclass
class Weights:
    """A model that is still on disk, under the names of model.py."""

    folder: Path
    config: ModelConfig
    tensors: dict[str, Stored]
    is_bitnet: bool = False
    declared: dict[str, Any] = field(default_factory=dict)  # its config.json; for an adapter, its base's
    generation: dict[str, Any] = field(default_factory=dict)  # likewise, its generation_config.json
    mark: Mark | None = None  # of the changed code that made it
    revision: str = ""  # the commit, if it came from the hub
    unmerged: dict[str, Stored] = field(default_factory=dict)  # the matrices that an adapter changed, as they were
    is_merged: bool = False

    def __post_init__(self) -> None:
        if self.config.n_layers + getattr(self.config, "local_layers", 0) > len(self.tensors):
            raise Mistake(f"{self.folder}: its {len(self.tensors)} tensors are too few for its config's layers")
        wanted = self._shapes()
        for name, shape in (wanted | {HEAD: wanted.get(EMBEDDING, torch.Size())}).items():
            if shape and name in self.tensors and f"{name}_scale" in self.tensors:
                self.tensors[name] = _as_floats(self.tensors[name], self.tensors.pop(f"{name}_scale"), shape)
        if isinstance(self.config, LlamaConfig) and self.config.tie_embeddings and HEAD in self.tensors:
            if not self._tie():
                print(f"note: {self.folder}: {HEAD} differs from the embedding, so they are untied", file=sys.stderr)
                self.config = replace(self.config, tie_embeddings=False)
                wanted = self._shapes()
        self._check(wanted)
        self.tensors = {name: self.tensors[name] for name in wanted}

    def _shapes(self) -> dict[str, torch.Size]:
        try:
            model = skeleton(self.config, torch.float32, torch.float32, "bitnet" if self.is_bitnet else "none")
        except RuntimeError as error:
            raise Mistake(f"{self.folder}: the sizes in its config cannot be right: {error}") from None
        return {name: parameter.shape for name, parameter in model.named_parameters()}

    def _tie(self) -> bool:
        """Tied weights are stored under either name, or under both. Keep one, unless the two differ."""
        head = self.tensors[HEAD]
        embedding = self.tensors.setdefault(EMBEDDING, head)
        if embedding is not head and not torch.equal(embedding.read(), head.read()):
            return False
        del self.tensors[HEAD]
        return True

    def _check(self, wanted: dict[str, torch.Size]) -> None:
        for name in wanted:
            if name not in self.tensors:
                advice = "; if it is the embedding, set tie_word_embeddings in config.json" if name == HEAD else ""
                raise Mistake(f"{self.folder}: the tensor {name} is missing{advice}")
        for name, stored in self.tensors.items():
            if name not in wanted:
                raise Mistake(f"{self.folder}: the tensor {name} is unexpected")
            if stored.shape != wanted[name] or stored.dtype not in DTYPES.values():
                found = f"{stored.dtype} {list(stored.shape)}"
                raise Mistake(f"{self.folder}: {name} is {found}, but the config wants floats {list(wanted[name])}")

    def read(self, name: str) -> Tensor:
        return self.tensors[name].read()

    @property
    def dtype(self) -> Any:
        return next(iter(self.tensors.values())).dtype

    @property
    def tokenizer_folder(self) -> Path:
        # Meta ships the tokenizer of Llama 1 and 2 one folder up.
        is_above = (self.folder / "params.json").exists() and not (self.folder / "tokenizer.model").exists()
        return self.folder.resolve().parent if is_above else self.folder

    def has_tokenizer(self) -> bool:
        return _has_tokenizer(self.tokenizer_folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.tokenizer_folder)
        try:
            tokenizer.fit_to(self.config.vocab_size)
        except ValueError as error:
            raise Mistake(f"{self.folder}: {error}") from None
        if GENERATION_CONFIG not in tokenizer.files:  # as in an adapter's folder: then the model's own word holds
            if self.generation:
                tokenizer.files[GENERATION_CONFIG] = json.dumps(self.generation).encode()
            ends = (self.declared | self.generation).get("eos_token_id")
            ends = ends if isinstance(ends, list) else [ends]
            tokenizer.declared_stop_ids |= {i for i in tokenizer.special.values() if i in ends}
            tokenizer.stop_ids |= tokenizer.declared_stop_ids
        return tokenizer

    def fingerprint(self) -> int:
        """Tells one starting point from another, by a few of the tensors that any training changes."""
        names = [name for name in self.tensors if "layers.0." in name]
        return zlib.crc32(b"".join(self.read(name)[:8].float().contiguous().numpy().tobytes() for name in names))


# Finding the folder.


def _download(name: str, revision: str, only_config: bool = False) -> Path:
    """A snapshot in the hub's cache. Its folder is named after its commit."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise FileNotFoundError(f"{name}: no such folder; give a model's folder, a run's folder or a hub name")
    from huggingface_hub import errors, snapshot_download

    def download(revision: str, *patterns: str) -> Path:
        found = snapshot_download(name, revision=revision or None, allow_patterns=[*patterns], ignore_patterns=["*/*"])
        return Path(found)

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    try:
        if only_config:
            return download(revision, "config.json", ADAPTER_CONFIG)
        folder = download(revision, "*.json", "*.jinja", "tokenizer.model", "*model*.safetensors")
        if not any(folder.glob("*.safetensors")):
            download(folder.name, "pytorch_model*.bin", "adapter_model.bin")
        return folder
    except errors.GatedRepoError:
        reason = f"it is gated. Ask for access on its page there, and {log_in}"
    except errors.RepositoryNotFoundError:
        reason = f"it has no such model. If it is private, {log_in}"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r} of it"
    except Exception as error:  # the hub's client has errors of many kinds
        reason = str(error).strip().partition("\n")[0]
    raise FileNotFoundError(f"{name}: no such folder, and the Hugging Face hub did not serve it: {reason}")


def _holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("config.json", "params.json", ADAPTER_CONFIG))


def locate(source: str | Path, revision: str = "", verify: bool = True) -> Path:
    """The folder with the tensors: for a run, its result, or else its newest whole checkpoint.

    Without `verify`, a checkpoint is taken to be whole, which spares reading all of it.
    """
    folder = Path(source).expanduser()
    if not folder.exists():
        return _download(str(source), revision)
    for result in (folder / "model" / "config.json", folder / "adapter" / ADAPTER_CONFIG):
        if result.exists():
            return result.parent
    if (folder / checkpoint.MANIFEST).exists():
        if verify:
            checkpoint.verify(folder)
        return folder
    if checkpoint.find_all(folder):
        newest = checkpoint.find_newest(folder) if verify else None
        return newest[0] if newest else checkpoint.find_all(folder)[-1]
    # Trainer saves checkpoint-500, and torchtune epoch_0.
    saves = [path for path in folder.glob("*[-_]*") if re.fullmatch(r"checkpoint-\d+|epoch_\d+", path.name)]
    if saves and not _holds_model(folder):
        folder = max(saves, key=lambda path: int(re.sub(r"\D", "", path.name)))
        print(f"note: using the newest checkpoint, {folder}", file=sys.stderr)
    return folder


def _checkpoint_tensors(folder: Path) -> dict[str, Stored]:
    reader = checkpoint.Reader(folder)
    entries: dict[str, Any] = reader.index.state_dict_metadata
    return {
        key.removeprefix("model."): Stored(
            entry.size, entry.properties.dtype, partial(read_finite, reader.tensor, key, folder)
        )
        for key, entry in entries.items()
        if key.startswith("model.")
    }


def check_same_code(folder: str | Path) -> None:
    """Refuse a checkpoint, a model or an adapter that was made by a model.py that computes something else."""
    folder = locate(folder, verify=False)
    if (folder / ADAPTER_CONFIG).exists():
        path = folder / OUR_ADAPTER_FILE
        document = setting(read_our_file(folder), "model", dict, path, {})
    else:
        path = folder / "config.json"
        document = read_json(path)
    # An adapter that records no model was trained on a plain Llama, whose sizes do not matter here.
    config = config_from_json(document, path) if document else LlamaConfig(2, 2, 1, 1)
    if not mark_in(document, path):  # reading the config has checked a mark
        check_mark(document, config, path)


# Adapters.


def _adapter_in(folder: Path) -> Adapter:
    ours = folder / OUR_ADAPTER_FILE
    if mark_in(setting(read_our_file(folder), "model", dict, ours, {}), ours):
        check_same_code(folder)
    return read_adapter(folder, _checkpoint_tensors(folder) if (folder / checkpoint.MANIFEST).exists() else None)


def open_adapter(source: str | Path, verify: bool = True) -> Adapter:
    return _adapter_in(locate(source, verify=verify))


def _check_base(adapter: Adapter, base: Weights) -> None:
    if adapter.base_fingerprint not in (None, base.fingerprint()):
        raise Mistake(
            f"{adapter.folder}: {base.folder} is not the model that this adapter was trained on. Name that one with "
            f'--base or model.init; for a hub model that has changed, set "revision" in {ADAPTER_CONFIG}'
        )


def _adapted_layers(adapter: Adapter, tensors: dict[str, Stored], base: Weights) -> list[str]:
    layers = list(dict.fromkeys(name.rpartition(".")[0] for name in adapter.tensors))
    for layer in layers:
        weight = tensors.get(f"{layer}.weight")
        if weight is None or len(weight.shape) != 2 or base.is_bitnet:
            raise Mistake(f"{adapter.folder}: {layer} cannot be merged: {base.folder} has no such float matrix")
        rows, columns = weight.shape
        shapes = {"lora_A": (adapter.rank, columns), "lora_B": (rows, adapter.rank)}
        if layer == "embed_tokens":  # its inputs are its rows, so all is transposed
            shapes = {"lora_embedding_A": (adapter.rank, rows), "lora_embedding_B": (columns, adapter.rank)}
        for part, shape in shapes.items():
            name = f"{layer}.{part}"
            if name not in adapter.tensors or adapter.tensors[name].shape != shape:
                raise Mistake(f"{adapter.folder}: {name} is missing, or is not of the shape {list(shape)}")
    return layers


def check_adapter(adapter: Adapter, base: Weights) -> list[str]:
    """The layers that an adapter changes, after checking that it fits them, and that training can go on from it."""
    _check_base(adapter, base)
    is_its_hub_model = f"models--{adapter.base.replace('/', '--')}" in base.folder.parts  # as the hub's cache names it
    if adapter.revision and is_its_hub_model:
        if _download(adapter.base, adapter.revision, only_config=True).name != base.folder.name:
            raise Mistake(f"{adapter.folder} is for another revision; set model.revision to {adapter.revision}")
    for name in [*adapter.replaced, *(name for name in adapter.tensors if "lora_embedding" in name)]:
        raise Mistake(f"{adapter.folder} holds {name}, which can be merged but not trained on; use it as model.init")
    return _adapted_layers(adapter, base.tensors, base)


def _read_merged(weight: Stored, adapter: Adapter, layer: str) -> Tensor:
    if layer == "embed_tokens":
        a = adapter.tensors[f"{layer}.lora_embedding_B"].read().T
        b = adapter.tensors[f"{layer}.lora_embedding_A"].read().T
    else:
        a = adapter.tensors[f"{layer}.lora_A"].read()
        b = adapter.tensors[f"{layer}.lora_B"].read()
    return lora.merged(weight.read(), a, b, adapter.alpha / adapter.rank)


def _merged(adapter: Adapter, base: Weights) -> Weights:
    _check_base(adapter, base)
    tensors = dict(base.tensors)
    config = base.config
    if isinstance(config, LlamaConfig) and config.tie_embeddings:  # an adapter may change one of the two alone
        tensors[HEAD] = tensors[EMBEDDING]
    for name, stored in adapter.replaced.items():
        if name not in tensors or stored.dtype not in DTYPES.values():
            raise Mistake(f"{adapter.folder}: {name} cannot be merged: {base.folder} has no such float tensor")
        tensors[name] = replace(stored, dtype=tensors[name].dtype)
    if EMBEDDING in adapter.replaced and tensors[EMBEDDING].shape:  # which has more rows if tokens were added
        config = replace(config, vocab_size=tensors[EMBEDDING].shape[0])
    unmerged = {}
    for layer in _adapted_layers(adapter, tensors, base):
        weight = unmerged[f"{layer}.weight"] = tensors[f"{layer}.weight"]
        tensors[f"{layer}.weight"] = replace(weight, read=partial(_read_merged, weight, adapter, layer))
    folder = adapter.folder if _has_tokenizer(adapter.folder) else base.folder
    ours = adapter.folder / OUR_ADAPTER_FILE
    mark = mark_in(setting(read_our_file(adapter.folder), "model", dict, ours, {}), ours) or base.mark
    return replace(base, folder=folder, config=config, tensors=tensors, mark=mark, unmerged=unmerged, is_merged=True)


def _is_adapter(folder: Path, base: str) -> bool:
    """torchtune saves the merged model, and beside it the adapter, which must not be added a second time."""
    path = folder / ADAPTER_CONFIG
    if not path.exists():
        return False
    if base or not (folder / "config.json").exists() or not hugging_face_files(folder):
        return True
    if read_json(path).get("base_model_name_or_path") and not (folder / "adapter_model.pt").exists():
        return True
    print(f"note: {folder} holds a whole model, so the adapter beside it is taken to be merged in", file=sys.stderr)
    return False


def _base_of(folder: Path, base: str) -> tuple[str, str]:
    """The name and the revision of an adapter's base, which is `base` if that is given."""
    path = folder / ADAPTER_CONFIG
    document = read_json(path)
    named = setting(document, "base_model_name_or_path", str, path, "")
    if not base and not named:
        raise Mistake(f"{path} names no base model; give it with --base, or set base_model_name_or_path")
    if base and base != named:
        return base, ""
    return named, setting(document, "revision", str, path, "")


# Opening.


def _open_whole(folder: Path) -> Weights:
    path = folder / "config.json"
    if path.exists():
        document = read_json(path)
        config = config_from_json(document, path)
        is_checkpoint = (folder / checkpoint.MANIFEST).exists()
        return Weights(
            folder,
            config,
            _checkpoint_tensors(folder) if is_checkpoint else hugging_face_tensors(folder),
            is_bitnet=document["model_type"].endswith("_bitnet"),
            declared=document,
            generation=read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else {},
            mark=mark_in(document, path),
        )
    if (folder / "params.json").exists():
        return Weights(folder, *read_meta_folder(folder))
    raise Mistake(f"{folder}: expected a folder with a config.json, a params.json or a run's checkpoints")


def _open(source: str | Path, revision: str, base: str, verify: bool, adapters: list[Path]) -> Weights:
    """`adapters` are those that are being opened on top of this model."""
    is_local = Path(source).expanduser().exists()
    folder = locate(source, revision, verify)
    if folder.resolve() in adapters:  # an adapter that lies in its base's folder, or a circle of them
        weights = _open_whole(folder)
    elif _is_adapter(folder, base):
        adapter = _adapter_in(folder)
        base, base_revision = _base_of(folder, base)
        if is_local and revision:
            base_revision = revision
        try:
            weights = _open(base, base_revision, "", verify, [*adapters, folder.resolve()])
        except (ValueError, OSError) as error:
            raise Mistake(
                f"{folder / ADAPTER_CONFIG}: cannot open its base model: {error}. "
                "Name the base, in floats, with --base or in base_model_name_or_path"
            ) from None
        weights = _merged(adapter, weights)
    elif base:
        raise Mistake(f"{source} is not an adapter, so it has no base; leave out --base")
    else:
        weights = _open_whole(folder)
    if not is_local:
        weights.revision = folder.name
    return weights


def open_weights(source: str | Path, revision: str = "", base: str = "", verify: bool = True) -> Weights:
    """Tell by its content what kind of folder `source` is, and check every name and shape in it.

    An adapter opens as its base with the adapter merged in; `base` takes the place of the one that it names.
    `revision` is for a hub name, or for the base of a local adapter. For `verify`, see `locate`.
    """
    return _open(source, revision or "", base or "", verify, [])


def open_config(source: str, revision: str = "", base: str = "") -> ModelConfig:
    """The shape alone, which spares downloading a hub model's weights."""
    if Path(source).expanduser().exists():
        return open_weights(source, revision, base, verify=False).config
    folder = _download(source, revision, only_config=True)
    if (folder / ADAPTER_CONFIG).exists() and (base or not (folder / "config.json").exists()):
        return open_config(*_base_of(folder, base))
    return config_from_json(read_json(folder / "config.json"), folder / "config.json")


@torch.no_grad()
def fill(model: nn.Module, read: Callable[[str], Tensor]) -> None:
    """Set each parameter to read(name). Under FSDP a rank copies its own rows only."""
    for name, parameter in model.named_parameters():
        rows = local(parameter)
        start = 0
        mesh = getattr(parameter, "device_mesh", None)
        if mesh:
            rows_per_rank = -(-len(parameter) // mesh.size(-1))  # rounded up
            start = mesh.get_local_rank(mesh.ndim - 1) * rows_per_rank
        rows.copy_(read(name)[start : start + len(rows)])
