"""Models between folders and memory: `load_model`, `save_model`, and `export` from one folder to another.

    python convert_weights.py SRC DST [--dtype bf16]

SRC is a Hugging Face folder or hub name, a Meta folder, a PEFT adapter, a run's folder or one of its checkpoints.
DST becomes a Hugging Face folder.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import checkpoint
import lora
import quant
from cli import clear_errors
from convert_tokenizer import as_json, tokenizer_files
from hardware import DTYPES, choose_device, compute_dtype
from model import Model, ModelConfig
from model_folders import (  # noqa: F401
    GENERATION_CONFIG,
    Weights,
    check_adapter,
    check_same_code,
    locate,
    open_adapter,
    open_config,
    open_weights,
    skeleton,
)
from model_mark import Mark, difference, mark_of
from optim import local
from peft_format import ADAPTER_CONFIG, CHANGED_LORA, OUR_ADAPTER_FILE, Adapter, adapter_to_json
from tensor_files import VERSION, Stored, is_finite, read_finite, write_tensors
from tokenizer import Tokenizer
from weight_formats import config_to_json, with_mark

SHARD_BYTES = 2 * 2**30


# From a folder to memory.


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


def _chosen_dtype(name: str, stored: Any) -> torch.dtype:
    if name not in ("auto", *DTYPES):
        raise ValueError(f'dtype is "auto", "fp32", "bf16" or "fp16", and not {name!r}')
    return DTYPES.get(name, stored)


def _read_as(weights: Weights, dtype: Any, name: str) -> Tensor:
    tensor = weights.read(name).to(dtype)
    if dtype == torch.float16 and not is_finite(tensor):
        raise ValueError(f"{weights.folder}: {name} has values that are too large for fp16; use bf16 or fp32")
    return tensor


def _note_lost_update(weights: Weights, dtype: torch.dtype) -> None:
    """bf16 has 8 bits of precision, so rounding takes back any change to a weight of less than about 0.2%."""
    names = [name for name in weights.unmerged if name in weights.tensors]
    if not names or dtype == torch.float32:
        return
    name = names[len(names) // 2]  # one matrix stands for all
    merged = weights.read(name)
    error = (merged - merged.to(dtype)).norm()
    update = (merged - weights.unmerged[name].read()).norm()
    if error > 0.1 * update > 0:
        print(
            f"note: rounding the merged weights to {str(dtype).removeprefix('torch.')} is off by {error / update:.0%} "
            f"of the adapter's change to {name}; --dtype fp32 keeps all of it",
            file=sys.stderr,
        )


def load_model(
    source: str | Path, dtype: str = "auto", device: str = "auto", quant: str = "none", base: str = ""
) -> tuple[Model, Tokenizer]:
    """A model for inference, and its tokenizer. By default the weights keep the dtype that they are stored in.

    For an adapter, `base` takes the place of the base model that it names.
    """
    weights = open_weights(source, base=base)
    tokenizer = weights.tokenizer
    place = choose_device(device)
    stored = _chosen_dtype(dtype, weights.dtype)
    _note_lost_update(weights, stored)
    reason = "" if weights.mark else difference(None, weights.config)
    if reason:
        print(f"warning: {weights.folder} will not run as it was trained: {reason}", file=sys.stderr)
    if weights.is_bitnet and quant != "none":
        print("note: a BitNet is quantized already, and runs as it is", file=sys.stderr)
    mode = "ternary" if weights.is_bitnet else quant
    model = skeleton(weights.config, stored, compute_dtype(stored, place), mode, device=place).requires_grad_(False)
    is_rounded_to_fp16 = stored == torch.float16 and mode == "none"
    fill(model.to_empty(device=place), partial(_read_as, weights, stored) if is_rounded_to_fp16 else weights.read)
    vars(model)["declared"] = weights.declared  # for save_model
    return model.eval(), tokenizer


# Everything in a folder but its tensors.


def _folder_files(
    config: ModelConfig,
    tokenizer: Tokenizer,
    dtype: torch.dtype,
    is_bitnet: bool,
    declared: dict[str, Any],
    mark: Mark | None,
) -> dict[str, bytes]:
    files = tokenizer_files(tokenizer)
    generation = json.loads(files[GENERATION_CONFIG])
    padding = list(range(tokenizer.vocab_size, config.vocab_size))  # ids that stand for no text
    suppressed = generation.pop("suppress_tokens", None)
    suppressed = [i for i in suppressed if i in range(tokenizer.vocab_size)] if isinstance(suppressed, list) else []
    if len(padding) <= 1024:
        suppressed += padding
    if suppressed:
        generation["suppress_tokens"] = suppressed

    if mark or is_bitnet:  # no other tool will open it, so it need not pass for a Mistral
        declared = declared | {"model_type": None}
    settings = with_mark(config_to_json(config, declared), config.arch, mark, is_bitnet)
    settings["torch_dtype"] = str(dtype).removeprefix("torch.")
    settings["bos_token_id"] = generation["bos_token_id"]
    settings["eos_token_id"] = generation["eos_token_id"]

    # The tokenizer's files may speak of the context of the model that they came with.
    context = settings.get("max_position_embeddings", config.max_seq_len)
    if context != declared.get("max_position_embeddings"):
        files["tokenizer_config.json"] = as_json(
            json.loads(files["tokenizer_config.json"]) | {"model_max_length": context}
        )
        if "max_length" in generation:
            generation["max_length"] = context
    return files | {"config.json": as_json(settings), GENERATION_CONFIG: as_json(generation)}


def model_files(
    config: ModelConfig,
    tokenizer: Tokenizer,
    dtype: torch.dtype,
    is_bitnet: bool = False,
    declared: dict[str, Any] | None = None,
) -> dict[str, bytes]:
    """The files of a model that this code trains. `declared` is `Weights.declared` of the model that it starts from."""
    return _folder_files(config, tokenizer, dtype, is_bitnet, declared or {}, mark_of(config))


def adapter_files(base: str, weights: Weights, tokenizer: Tokenizer, settings: dict[str, Any]) -> dict[str, bytes]:
    """The files of an adapter that this code trains. `settings` are those of a run's [lora]."""
    path = Path(base).expanduser()
    theirs = adapter_to_json(str(path.resolve()) if path.exists() else base, settings)
    if weights.revision:
        theirs["revision"] = weights.revision
    mark = mark_of(weights.config)
    if mark:
        theirs["peft_type"] = CHANGED_LORA
    ours = {
        "version": VERSION,
        "base_fingerprint": weights.fingerprint(),
        "model": with_mark(config_to_json(weights.config), weights.config.arch, mark),
    }
    return tokenizer_files(tokenizer) | {ADAPTER_CONFIG: as_json(theirs), OUR_ADAPTER_FILE: as_json(ours)}


# To a folder.


def _check_replaceable(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not overwrite:
        raise FileExistsError(f"{folder} exists; choose another, or add --overwrite (in Python, overwrite=True)")
    is_model = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
    if not is_model or any(path.is_dir() for path in folder.iterdir()):
        raise FileExistsError(f"{folder} exists; --overwrite replaces model folders only, with no subfolders")


def write_folder(
    folder: Path,
    files: dict[str, bytes],
    tensors: Iterable[tuple[str, Tensor]],
    shard_bytes: int = SHARD_BYTES,
    overwrite: bool = False,
    stem: str = "model",
) -> None:
    """Write the files, and the tensors one at a time. The folder appears only when it is whole."""
    folder = folder.resolve()
    _check_replaceable(folder, overwrite)
    unfinished = folder.with_name(f".{folder.name}.partial-{os.getpid()}")
    replaced = folder.with_name(f"{folder.name}.replaced-{os.getpid()}")
    try:
        unfinished.mkdir(parents=True)
        for name, content in files.items():
            (unfinished / name).write_bytes(content)
        write_tensors(unfinished, stem, tensors, shard_bytes)
        if folder.exists():
            folder.rename(replaced)
        checkpoint.publish(unfinished, folder)
    except OSError as error:
        raise OSError(f"could not write {folder}: {error}") from None
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


def _packed(name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    codes, scale = quant.ternarize(weight)
    yield name, quant.pack(codes)
    yield f"{name}_scale", scale[:1].clone()


def export(
    weights: Weights, folder: Path, dtype: str = "auto", shard_bytes: int = SHARD_BYTES, overwrite: bool = False
) -> None:
    """Write `weights` as a Hugging Face folder."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, stored in weights.tensors.items():
            key = name if name.startswith("lm_head") else f"model.{name}"
            if weights.is_bitnet and name.endswith("_proj.weight"):
                yield from _packed(key, weights.read(name))
            else:
                yield key, _read_as(weights, _chosen_dtype(dtype, stored.dtype), name)

    main_dtype = _chosen_dtype(dtype, weights.dtype)
    _note_lost_update(weights, main_dtype)
    config = weights.config
    files = _folder_files(config, weights.tokenizer, main_dtype, weights.is_bitnet, weights.declared, weights.mark)
    write_folder(folder, files, tensors(), shard_bytes, overwrite)


def export_adapter(adapter: Adapter, files: dict[str, bytes], folder: Path) -> None:
    tensors = ((f"base_model.model.model.{name}.weight", stored.read()) for name, stored in adapter.tensors.items())
    write_folder(folder, files, tensors, shard_bytes=2**62, stem="adapter_model")


def _in_memory(model: nn.Module, name: str) -> Stored:
    """One weight as plain floats on the CPU, whether it is quantized or has an adapter."""
    parameter = model.get_parameter(name)
    layer: Any = model.get_submodule(name.rpartition(".")[0])

    def read(_: str) -> Tensor:
        parts = [part.cpu() for part in quant.plain_tensors(parameter.detach()).values()]
        weight = quant.restore(parts[0], parts[1], parameter.shape[1]) if len(parts) == 2 else parts[0]
        if name.endswith(".weight") and hasattr(layer, "lora_A"):
            return lora.merged(weight, layer.lora_A.detach().cpu(), layer.lora_B.detach().cpu(), layer.lora_scale)
        return weight

    return Stored(parameter.shape, parameter.dtype, partial(read_finite, read, name, "this model"))


def save_model(
    model: Model, tokenizer: Tokenizer, folder: str | Path, dtype: str = "auto", overwrite: bool = False
) -> Path:
    """Write a model in memory as a Hugging Face folder, with any adapters merged in. The model stays as it is."""
    model = getattr(model, "_orig_mod", model)  # inside torch.compile
    if not isinstance(model, Model):
        raise ValueError(f"save_model takes a Llama or a Megabyte of model.py, and not a {type(model).__name__}")
    if any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        raise ValueError("this model is sharded; load its full state dict into one that is not, and save that")
    if tokenizer.vocab_size > model.config.vocab_size:
        raise ValueError(f"the tokenizer has {tokenizer.vocab_size} tokens, but the model {model.config.vocab_size}")
    is_bitnet = any(p.recipe.mode in ("bitnet", "ternary") for p in model.parameters() if hasattr(p, "recipe"))
    # A folder holds a config and weights, so a module that was swapped in memory would be lost without a trace.
    built = skeleton(model.config, torch.float32, torch.float32, "bitnet" if is_bitnet else "none")
    kinds = {name: type(module) for name, module in built.named_modules()}
    for name, module in model.named_modules():
        if type(module) is not kinds.get(name):
            raise ValueError(
                f"{name or 'this model'} is a {type(module).__name__}, which model.py does not build from this config, "
                "so it could not be loaded again; make the change in model.py"
            )
    folder = Path(folder).expanduser()
    tensors = {name: _in_memory(model, name) for name, _ in model.named_parameters() if ".lora_" not in name}
    declared = getattr(model, "declared", {})
    weights = Weights(folder, model.config, tensors, is_bitnet, declared, mark=mark_of(model.config))
    weights.tokenizer = tokenizer
    export(weights, folder, dtype, overwrite=overwrite)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Write any model as a Hugging Face folder.")
    parser.add_argument(
        "src", help="a Hugging Face folder or hub name, a Meta folder, an adapter, a run or a checkpoint"
    )
    parser.add_argument("dst", type=Path)
    parser.add_argument("--dtype", choices=["auto", *DTYPES], default="auto", help="default: as stored")
    parser.add_argument("--base", default="", help="for an adapter: its base model, in place of the one that it names")
    parser.add_argument("--shard_mb", type=int, default=SHARD_BYTES // 2**20, help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace DST if it is a model folder")
    parser.add_argument("--packed", action="store_true", help="write a BitNet in flatllama's 2-bit format")
    args = parser.parse_args()
    with clear_errors():
        weights = open_weights(args.src, base=args.base)
        if weights.is_bitnet and not args.packed:
            raise ValueError(f"{args.src} is a BitNet, which no plain Llama can express; --packed writes our format")
        export(weights, args.dst, args.dtype, args.shard_mb * 2**20, args.overwrite)
        print(f"Wrote {args.dst}", file=sys.stderr)


if __name__ == "__main__":
    main()
