"""Model folders in and out. Any source opens as `Weights`, which reads one tensor at a time.

    python convert_weights.py SRC DST [--dtype bf16]

SRC is a Hugging Face folder or hub name, a Meta folder, a PEFT adapter, a run's folder or one of its checkpoints.
DST becomes a Hugging Face folder.
"""

import argparse
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

import checkpoint
import lora
import quant
from cli import clear_errors
from convert_tokenizer import as_json, tokenizer_files
from hardware import DTYPES, choose_device, compute_dtype
from metrics import require
from model import Model, ModelConfig, build
from optim import local
from tokenizer import Tokenizer, load_tokenizer
from weight_formats import (
    ADAPTER_CONFIG,
    OUR_ADAPTER_FILE,
    VERSION,
    Adapter,
    Stored,
    adapter_to_json,
    config_from_json,
    config_to_json,
    hugging_face_tensors,
    read_adapter,
    read_json,
    read_meta_folder,
)

SHARD_BYTES = 2 * 2**30


def skeleton(config: ModelConfig, stored: torch.dtype, computed: torch.dtype, mode: str, **options: Any) -> Model:
    """A model with its shapes and dtypes, and no memory yet. `mode` and `options` are for `quant.convert`."""
    with torch.device("meta"):
        model = build(config, computed).to(stored)
    if mode != "none":
        gather_dtype = computed if computed.itemsize == 2 else None
        quant.convert(model, mode, gather_dtype=gather_dtype, norm_eps=config.norm_eps, **options)
    return model


def _as_floats(codes: Stored, scale: Stored, shape: torch.Size) -> Stored:
    width = -(-shape[-1] // 4) if codes.dtype == torch.uint8 else shape[-1]
    if codes.shape != (shape[0], width) or scale.shape not in ((1, 1), (shape[0], 1)):
        return codes  # to be reported as misshapen
    return Stored(shape, torch.float32, lambda: quant.restore(codes.read(), scale.read(), shape[1]))


@dataclass
class Weights:
    """A model that is still on disk, under the names of model.py."""

    folder: Path
    config: ModelConfig
    tensors: dict[str, Stored]
    is_bitnet: bool = False

    def __post_init__(self) -> None:
        if self.config.n_layers + getattr(self.config, "local_layers", 0) > len(self.tensors):
            raise ValueError(f"{self.folder}: its {len(self.tensors)} tensors are too few for its config's layers")
        try:
            model = skeleton(self.config, torch.float32, torch.float32, "bitnet" if self.is_bitnet else "none")
        except RuntimeError as error:
            raise ValueError(f"{self.folder}: the sizes in its config cannot be right: {error}") from None
        wanted = {name: p.shape for name, p in model.named_parameters()}
        for name in wanted:
            if f"{name}_scale" in self.tensors and name in self.tensors:
                self.tensors[name] = _as_floats(self.tensors[name], self.tensors.pop(f"{name}_scale"), wanted[name])
        if self.config.tie_embeddings and "embed_tokens.weight" in self.tensors and "lm_head.weight" in self.tensors:
            if not torch.equal(self.tensors.pop("lm_head.weight").read(), self.read("embed_tokens.weight")):
                raise ValueError(f"{self.folder}: the config ties lm_head.weight to the embedding, but the two differ")
        for name in [*wanted, *self.tensors]:
            if name not in self.tensors or name not in wanted:
                raise ValueError(f"{self.folder}: the tensor {name} is {'missing' if name in wanted else 'unexpected'}")
            if (stored := self.tensors[name]).shape != wanted[name] or stored.dtype not in DTYPES.values():
                found = f"{stored.dtype} {list(stored.shape)}"
                raise ValueError(f"{self.folder}: {name} is {found}, but the config wants floats {list(wanted[name])}")
        self.tensors = {name: self.tensors[name] for name in wanted}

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
        return any((self.tokenizer_folder / name).exists() for name in ("tokenizer.model", "tokenizer.json"))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.tokenizer_folder)
        if tokenizer.vocab_size > self.config.vocab_size:
            sizes = f"{tokenizer.vocab_size} tokens, but the model only {self.config.vocab_size}"
            raise ValueError(f"{self.folder}: the tokenizer has {sizes}")
        return tokenizer

    def fingerprint(self) -> int:
        """Tells one starting point from another, by a few of the tensors that any training changes."""
        names = [name for name in self.tensors if "layers.0." in name]
        return zlib.crc32(b"".join(self.read(name)[:8].float().contiguous().numpy().tobytes() for name in names))


def _download(name: str, only_config: bool = False) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or Path(name).parent.exists():
        raise FileNotFoundError(f"{name}: no such folder; give a model's folder, a run's folder or a hub name")
    download = partial(require("huggingface_hub", "huggingface_hub").snapshot_download, name, ignore_patterns=["*/*"])
    try:
        if only_config:
            return Path(download(allow_patterns=["config.json"]))
        folder = Path(download(allow_patterns=["*.json", "*.jinja", "tokenizer.model", "*model*.safetensors"]))
        if not any(folder.glob("*.safetensors")):
            download(allow_patterns=["pytorch_model*.bin", "adapter_model.bin"])
        return folder
    except Exception as error:  # the hub's client has errors of many kinds
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"{name} is not a folder, and the Hugging Face hub did not serve it: {reason}") from None


def _locate(source: str | Path) -> Path:
    """The folder with the tensors: for a run, its result, or else its newest whole checkpoint."""
    folder = Path(source).expanduser()
    folder = folder if folder.exists() else _download(str(source))
    for result in (folder / "model" / "config.json", folder / "adapter" / ADAPTER_CONFIG):
        if result.exists():
            return result.parent
    if (folder / checkpoint.MANIFEST).exists():
        checkpoint.verify(folder)
        return folder
    return (checkpoint.find_newest(folder) or [folder])[0]


def open_adapter(source: str | Path) -> Adapter:
    return _adapter_in(_locate(source))


def _adapter_in(folder: Path) -> Adapter:
    return read_adapter(folder, _checkpoint_tensors(folder) if (folder / checkpoint.MANIFEST).exists() else None)


def check_adapter(adapter: Adapter, base: Weights) -> list[str]:
    """The layers that an adapter changes, after checking that it fits them."""
    if adapter.base_fingerprint not in (None, base.fingerprint()):
        raise ValueError(f"{adapter.folder}: {base.folder} is not the model that this adapter was trained on")
    layers = list(dict.fromkeys(name.rpartition(".")[0] for name in adapter.tensors))
    for layer in layers:
        if f"{layer}.weight" not in base.tensors or not layer.endswith(("_proj", "lm_head")) or base.is_bitnet:
            raise ValueError(f"{adapter.folder}: {layer} cannot be merged: {base.folder} has no such float matrix")
        rows, columns = base.tensors[f"{layer}.weight"].shape
        for name, shape in ((f"{layer}.lora_A", (adapter.rank, columns)), (f"{layer}.lora_B", (rows, adapter.rank))):
            if name not in adapter.tensors or adapter.tensors[name].shape != shape:
                raise ValueError(f"{adapter.folder}: {name} is missing, or is not of the shape {list(shape)}")
    return layers


def _merged(folder: Path) -> Weights:
    adapter = _adapter_in(folder)
    if not (base := adapter.base) or (Path(base).exists() and _locate(base).samefile(folder)):
        raise ValueError(f"{folder / ADAPTER_CONFIG}: set base_model_name_or_path to the model that this adapts")
    try:
        weights = open_weights(base)
    except (ValueError, OSError) as error:
        raise ValueError(f"{folder / ADAPTER_CONFIG}: cannot open the base model that it names: {error}") from None

    def read(weight: Stored, layer: str) -> Tensor:
        a, b = (adapter.tensors[f"{layer}.lora_{part}"].read() for part in "AB")
        return lora.merged(weight.read(), a, b, adapter.alpha / adapter.rank)

    for layer in check_adapter(adapter, weights):
        weight = weights.tensors[f"{layer}.weight"]
        weights.tensors[f"{layer}.weight"] = Stored(weight.shape, weight.dtype, partial(read, weight, layer))
    if (folder / "tokenizer.json").exists():
        weights.folder = folder
    return weights


def open_weights(source: str | Path) -> Weights:
    """Tell by its content what kind of folder `source` is, and check every name and shape in it.

    An adapter opens as its base model with the adapter merged in.
    """
    if ((folder := _locate(source)) / ADAPTER_CONFIG).exists():
        return _merged(folder)
    if (folder / "config.json").exists():
        config = config_from_json(document := read_json(folder / "config.json"), folder / "config.json")
        tensors = (_checkpoint_tensors if (folder / checkpoint.MANIFEST).exists() else hugging_face_tensors)(folder)
        return Weights(folder, config, tensors, is_bitnet=document["model_type"].endswith("_bitnet"))
    if (folder / "params.json").exists():
        return Weights(folder, *read_meta_folder(folder))
    raise ValueError(f"{source}: expected a folder with a config.json, a params.json or a run's checkpoints")


def open_config(source: str) -> ModelConfig:
    """The shape alone, which spares downloading a hub model's weights."""
    if Path(source).expanduser().exists():
        return open_weights(source).config
    return config_from_json(read_json(path := _download(source, only_config=True) / "config.json"), path)


def _checkpoint_tensors(folder: Path) -> dict[str, Stored]:
    reader = checkpoint.Reader(folder)
    entries: dict[str, Any] = reader.index.state_dict_metadata
    return {
        key.removeprefix("model."): Stored(entry.size, entry.properties.dtype, partial(reader.tensor, key))
        for key, entry in entries.items()
        if key.startswith("model.")
    }


@torch.no_grad()
def fill(model: nn.Module, read: Callable[[str], Tensor]) -> None:
    """Set each parameter to read(name). Under FSDP a rank copies its own rows only."""
    for name, parameter in model.named_parameters():
        rows, start = local(parameter), 0
        if mesh := getattr(parameter, "device_mesh", None):
            start = mesh.get_local_rank(mesh.ndim - 1) * -(-len(parameter) // mesh.size(-1))
        rows.copy_(read(name)[start : start + len(rows)])


def load_model(
    source: str | Path, dtype: str = "auto", device: str = "auto", quant: str = "none"
) -> tuple[Model, Tokenizer]:
    """A model for inference, and its tokenizer. By default the weights keep the dtype that they are stored in."""
    weights, place = open_weights(source), choose_device(device)
    tokenizer, stored = weights.tokenizer, DTYPES.get(dtype, weights.dtype)
    if weights.is_bitnet and quant != "none":
        print("note: a BitNet is quantized already, and runs as it is", file=sys.stderr)
    mode = "ternary" if weights.is_bitnet else quant
    model = skeleton(weights.config, stored, compute_dtype(stored, place), mode, device=place).requires_grad_(False)
    fill(model.to_empty(device=place), weights.read)
    return model.eval(), tokenizer


def model_files(
    config: ModelConfig, tokenizer: Tokenizer, dtype: torch.dtype, is_bitnet: bool = False
) -> dict[str, bytes]:
    """Everything in a model's folder but the weights."""
    files = tokenizer_files(tokenizer)
    generation = json.loads(files["generation_config.json"])
    if 0 < config.vocab_size - tokenizer.vocab_size <= 1024:  # the ids that only pad the vocabulary
        generation["suppress_tokens"] = list(range(tokenizer.vocab_size, config.vocab_size))
    settings = config_to_json(config) | {key: generation[key] for key in ("bos_token_id", "eos_token_id")}
    settings["torch_dtype"] = str(dtype).removeprefix("torch.")
    if is_bitnet:  # under a type of its own, so that no tool takes it for a Llama
        settings |= {"model_type": f"flatllama_{config.arch}_bitnet", "architectures": []}
    return files | {"config.json": as_json(settings), "generation_config.json": as_json(generation)}


def _shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if shard and sum(t.nbytes for t in shard.values()) + tensor.nbytes > limit:
            yield shard
            shard.clear()
        shard[name] = tensor.contiguous()
    yield shard


def write_folder(
    folder: Path, files: dict[str, bytes], tensors: Iterable[tuple[str, Tensor]], shard_bytes: int = SHARD_BYTES,
    overwrite: bool = False, stem: str = "model",
) -> None:  # fmt: skip
    """Write safetensors shards, one in memory at a time. The folder appears only when it is whole."""
    folder = folder.resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        is_model = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
        if not overwrite:
            raise FileExistsError(f"{folder} exists; choose another, or add --overwrite")
        if not is_model or any(path.is_dir() for path in folder.iterdir()):
            raise FileExistsError(f"{folder} exists; --overwrite replaces model folders only, with no subfolders")
    (partial := folder.with_name(f".{folder.name}.partial-{os.getpid()}")).mkdir(parents=True)
    try:
        for name, content in files.items():
            (partial / name).write_bytes(content)
        contents: list[list[str]] = []
        size = 0
        for shard in _shards(tensors, shard_bytes):
            save_file(shard, partial / str(len(contents)), metadata={"format": "pt"})
            contents.append(list(shard))
            size += sum(tensor.nbytes for tensor in shard.values())
        weight_map: dict[str, str] = {}
        for i, names in enumerate(contents):
            file = f"model-{i + 1:05}-of-{len(contents):05}.safetensors" if contents[1:] else f"{stem}.safetensors"
            shutil.copymode(partial / next(iter(files)), (partial / str(i)).rename(partial / file))
            weight_map |= dict.fromkeys(names, file)
        if contents[1:]:
            index = {"metadata": {"total_size": size}, "weight_map": weight_map}
            (partial / "model.safetensors.index.json").write_bytes(as_json(index))
        old = folder.rename(folder.with_name(f"{folder.name}.replaced-{os.getpid()}")) if folder.exists() else None
        checkpoint.publish(partial, folder)
        if old:
            shutil.rmtree(old)
    except SafetensorError as error:
        raise OSError(f"could not write {folder}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def export(
    weights: Weights, folder: Path, dtype: str = "auto", shard_bytes: int = SHARD_BYTES, overwrite: bool = False
) -> None:
    """Write `weights` as a Hugging Face folder."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, stored in weights.tensors.items():
            if weights.is_bitnet and name.endswith("_proj.weight"):
                codes, scale = quant.ternarize(weights.read(name))
                yield from ((f"model.{name}", quant.pack(codes)), (f"model.{name}_scale", scale[:1].clone()))
                continue
            tensor = weights.read(name).to(DTYPES.get(dtype, stored.dtype), copy=True)
            if tensor.dtype == torch.float16 and tensor.isinf().any():
                raise ValueError(f"{name} has values that are too large for fp16; use bf16 or fp32")
            yield name if name.startswith("lm_head") else f"model.{name}", tensor

    files = model_files(weights.config, weights.tokenizer, DTYPES.get(dtype, weights.dtype), weights.is_bitnet)
    write_folder(folder, files, tensors(), shard_bytes, overwrite)


def adapter_files(base: str, weights: Weights, tokenizer: Tokenizer, settings: dict[str, Any]) -> dict[str, bytes]:
    """Everything in an adapter's folder but its tensors. `settings` are those of a run's [lora]."""
    base = str(Path(base).expanduser().resolve()) if Path(base).expanduser().exists() else base
    theirs, ours = adapter_to_json(base, settings), {"version": VERSION, "base_fingerprint": weights.fingerprint()}
    return tokenizer_files(tokenizer) | {ADAPTER_CONFIG: as_json(theirs), OUR_ADAPTER_FILE: as_json(ours)}


def export_adapter(adapter: Adapter, files: dict[str, bytes], folder: Path) -> None:
    tensors = ((f"base_model.model.model.{name}.weight", stored.read()) for name, stored in adapter.tensors.items())
    write_folder(folder, files, tensors, shard_bytes=2**62, stem="adapter_model")


def main() -> None:
    parser = argparse.ArgumentParser(description="Write any model as a Hugging Face folder.")
    parser.add_argument("src", help="a Hugging Face folder or hub name, a Meta folder, a run or a checkpoint")
    parser.add_argument("dst", type=Path)
    parser.add_argument("--dtype", choices=["auto", *DTYPES], default="auto", help="default: as stored")
    parser.add_argument("--shard_mb", type=int, default=SHARD_BYTES // 2**20, help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace DST if it is a model folder")
    parser.add_argument("--packed", action="store_true", help="write a BitNet in flatllama's 2-bit format")
    args = parser.parse_args()
    with clear_errors():
        if (weights := open_weights(args.src)).is_bitnet and not args.packed:
            raise ValueError(f"{args.src} is a BitNet, which no plain Llama can express; --packed writes our format")
        export(weights, args.dst, args.dtype, args.shard_mb * 2**20, args.overwrite)
        print(f"Wrote {args.dst}", file=sys.stderr)


if __name__ == "__main__":
    main()
