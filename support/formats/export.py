"""Writing a model or an adapter as a Hugging Face folder."""

import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import quant
from model import ModelConfig
from support.formats.model_folders import GENERATION_CONFIG, Weights
from support.formats.model_mark import Mark, mark_of
from support.formats.peft_format import ADAPTER_CONFIG, CHANGED_LORA, OUR_ADAPTER_FILE, Adapter, adapter_to_json
from support.formats.tensor_files import VERSION, is_finite, write_tensors
from support.formats.tokenizer_export import as_json, tokenizer_files
from support.formats.weight_formats import config_to_json, with_mark
from support.running import checkpoint
from support.running.hardware import DTYPES
from support.running.messages import Mistake
from tokenizer import Tokenizer

SHARD_BYTES = 2 * 2**30


def _chosen_dtype(name: str, stored: Any) -> torch.dtype:
    if name not in ("auto", *DTYPES):
        raise Mistake(f'dtype is "auto", "fp32", "bf16" or "fp16", and not {name!r}')
    return DTYPES.get(name, stored)


def _read_as(weights: Weights, dtype: Any, name: str) -> Tensor:
    tensor = weights.read(name).to(dtype)
    if dtype == torch.float16 and not is_finite(tensor):
        raise Mistake(f"{weights.folder}: {name} has values that are too large for fp16; use bf16 or fp32")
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
