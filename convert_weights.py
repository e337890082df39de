"""Models between folders and memory: `load_model`, `save_model`, and `export` from one folder to another.

    python convert_weights.py SRC DST [--dtype bf16]

SRC is a Hugging Face folder or hub name, a Meta folder, a PEFT adapter, a run's folder or one of its checkpoints.
DST becomes a Hugging Face folder.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lora
import quant
from model import Model
from support.formats.export import SHARD_BYTES, _chosen_dtype, _note_lost_update, _read_as, export
from support.formats.model_folders import Weights, fill, open_weights, skeleton
from support.formats.model_mark import difference, mark_of
from support.formats.tensor_files import Stored, read_finite
from support.running.hardware import DTYPES, choose_device, compute_dtype
from support.running.messages import Mistake, clear_errors
from tokenizer import Tokenizer

# From a folder to memory.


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


# To a folder.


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
        raise Mistake(f"save_model takes a Llama or a Megabyte of model.py, and not a {type(model).__name__}")
    if any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        raise Mistake("this model is sharded; load its full state dict into one that is not, and save that")
    if tokenizer.vocab_size > model.config.vocab_size:
        raise Mistake(f"the tokenizer has {tokenizer.vocab_size} tokens, but the model {model.config.vocab_size}")
    is_bitnet = any(p.recipe.mode in ("bitnet", "ternary") for p in model.parameters() if hasattr(p, "recipe"))
    # A folder holds a config and weights, so a module that was swapped in memory would be lost without a trace.
    built = skeleton(model.config, torch.float32, torch.float32, "bitnet" if is_bitnet else "none")
    kinds = {name: type(module) for name, module in built.named_modules()}
    for name, module in model.named_modules():
        if type(module) is not kinds.get(name):
            raise Mistake(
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
            raise Mistake(f"{args.src} is a BitNet, which no plain Llama can express; --packed writes our format")
        export(weights, args.dst, args.dtype, args.shard_mb * 2**20, args.overwrite)
        print(f"Wrote {args.dst}", file=sys.stderr)


if __name__ == "__main__":
    main()
