"""Writing a model or an adapter as a Hugging Face folder."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import quant
from model import ModelConfig
from support.formats.model_folders import GENERATION_CONFIG, MERGED_KEY, Weights
from support.formats.model_mark import mark_of
from support.formats.peft_format import ADAPTER_CONFIG, CHANGED_LORA, OUR_ADAPTER_FILE, Adapter
from support.formats.tensor_files import VERSION, setting, write_tensors
from support.formats.tokenizer_export import as_json, tokenizer_files
from support.formats.weight_formats import config_from_json, config_to_json
from support.running import checkpoint
from support.running.hardware import DTYPES
from support.running.messages import Mistake, say, writing
from tokenizer import Tokenizer

SHARD_BYTES = 2**30  # a shard is in memory while it is written


def chosen_dtype(name: str, stored: torch.dtype) -> torch.dtype:
    if name not in ("auto", *DTYPES):
        raise Mistake(f'dtype is "auto", "fp32", "bf16" or "fp16", and not {name!r}')
    return DTYPES.get(name, stored)


def export(
    weights: Weights, folder: Path, dtype: str = "auto", shard_bytes: int = SHARD_BYTES, overwrite: bool = False
) -> None:
    """Write `weights` as a Hugging Face folder."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, stored in weights.tensors.items():
            key = name if name.startswith("lm_head") else f"model.{name}"
            if weights.is_bitnet and name.endswith("_proj.weight"):
                codes, scale = quant.ternarize(weights.read(name))
                yield key, quant.pack(codes)
                yield f"{key}_scale", scale[:1]
            else:
                wanted = main_dtype if weights.is_merged else chosen_dtype(dtype, stored.dtype)
                yield key, weights.read_for(name, wanted).to(wanted)

    main_dtype = chosen_dtype(dtype, weights.dtype)
    document = config_to_json(weights.config, weights.declared, weights.mark, weights.is_bitnet)
    if weights.holds_adapter and main_dtype == torch.float32:
        document[MERGED_KEY] = True
    elif weights.holds_adapter:
        say(f"note: {folder} holds the adapter's change only as finely as {main_dtype} can; --dtype fp32 is exact")
    files = _with_tokenizer(document, weights.tokenizer, main_dtype, weights.declared)
    write_folder(folder, files, tensors(), shard_bytes, overwrite)


def export_adapter(adapter: Adapter, files: dict[str, bytes], folder: Path) -> None:
    tensors = ((f"base_model.model.model.{name}.weight", stored.read()) for name, stored in adapter.tensors.items())
    write_folder(folder, files, tensors, shard_bytes=2**62, stem="adapter_model")


def write_folder(
    folder: Path,
    files: dict[str, bytes],
    tensors: Iterable[tuple[str, Tensor]],
    shard_bytes: int = SHARD_BYTES,
    overwrite: bool = False,
    stem: str = "model",
) -> None:
    """The folder appears only when it is whole."""
    folder = Path(os.path.expanduser(folder)).resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        if not overwrite:
            raise FileExistsError(f"{folder} exists; choose another, or add --overwrite (in Python, overwrite=True)")
        is_model = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
        if not is_model or any(path.is_dir() for path in folder.iterdir()):
            raise FileExistsError(f"{folder} exists; --overwrite replaces model folders only, with no subfolders")
    unfinished = folder.with_name(f".{folder.name}.partial-{os.getpid()}")
    replaced = folder.with_name(f"{folder.name}.replaced-{os.getpid()}")
    try:
        with writing(folder):
            unfinished.mkdir(parents=True)
            for name, content in files.items():
                (unfinished / name).write_bytes(content)
            write_tensors(unfinished, stem, tensors, shard_bytes)
            if folder.exists():
                folder.rename(replaced)
            checkpoint.publish(unfinished, folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


# All the files but the tensors. A run makes them before its first step, so what would not open is refused by then.


def model_files(
    config: ModelConfig,
    tokenizer: Tokenizer,
    dtype: torch.dtype,
    is_bitnet: bool = False,
    declared: dict[str, Any] | None = None,
) -> dict[str, bytes]:
    """For a model that this code trains. `declared` is `Weights.declared` of the model that it starts from."""
    document = config_to_json(config, declared, mark_of(config), is_bitnet)
    return _with_tokenizer(document, tokenizer, dtype, declared or {})


def _with_tokenizer(
    document: dict[str, Any], tokenizer: Tokenizer, dtype: torch.dtype, declared: dict[str, Any]
) -> dict[str, bytes]:
    config = config_from_json(document, Path("the result's config.json"))
    files = tokenizer_files(tokenizer)
    generation = json.loads(files[GENERATION_CONFIG])
    document["torch_dtype"] = str(dtype).removeprefix("torch.")
    document |= {key: generation[key] for key in ("bos_token_id", "eos_token_id")}

    suppressed = generation.pop("suppress_tokens", None)
    suppressed = [i for i in suppressed if i in range(tokenizer.vocab_size)] if isinstance(suppressed, list) else []
    if config.vocab_size - tokenizer.vocab_size <= 1024:
        suppressed += range(tokenizer.vocab_size, config.vocab_size)  # padding: ids that stand for no text
    if suppressed:
        generation["suppress_tokens"] = suppressed

    # The tokenizer's files may speak of the context of the model that they came with.
    context = document.get("max_position_embeddings", config.max_seq_len)
    if context != declared.get("max_position_embeddings"):
        settings = json.loads(files["tokenizer_config.json"])
        files["tokenizer_config.json"] = as_json(settings | {"model_max_length": context})
        if "max_length" in generation:
            generation["max_length"] = context
    return files | {"config.json": as_json(document), GENERATION_CONFIG: as_json(generation)}


def adapter_files(base: str, weights: Weights, tokenizer: Tokenizer, settings: dict[str, Any]) -> dict[str, bytes]:
    """For an adapter that this code trains on `weights`, which `base` names. `settings` are a run's [lora]."""
    if weights.is_bitnet:
        raise Mistake(f"{base} is a BitNet, into which no adapter can be merged; set lora.rank to 0")
    path = Path(os.path.expanduser(base))
    if path.exists():  # PEFT wants the model's own folder, and not that of its run
        base = str((path if weights.is_merged else weights.folder).resolve())
    mark = mark_of(weights.config)
    theirs = {
        "peft_type": CHANGED_LORA if mark else "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": weights.revision or None,
        "inference_mode": True,
        "r": settings["rank"],
        "lora_alpha": setting(settings, "alpha", float, Path("[lora]")),
        "lora_dropout": settings["dropout"],
        "target_modules": settings["targets"],
        "bias": "none",
    }
    model = config_to_json(weights.config, mark=mark)
    ours = {"version": VERSION, "base_fingerprint": weights.fingerprint(), "model": model}
    return tokenizer_files(tokenizer) | {ADAPTER_CONFIG: as_json(theirs), OUR_ADAPTER_FILE: as_json(ours)}
