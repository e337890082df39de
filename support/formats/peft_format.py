"""LoRA adapters as PEFT lays them out, which Trainer, torchtune and unsloth do too."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support.formats.tensor_files import VERSION, Stored, open_file, read_json, setting
from support.running.messages import Mistake

ADAPTER_CONFIG = "adapter_config.json"
OUR_ADAPTER_FILE = "flatllama.json"  # PEFT warns of keys that it does not know, so ours have their own file
CHANGED_LORA = "FLATLLAMA_CHANGED_LORA"  # the peft_type of an adapter that a changed model.py trained: PEFT refuses it
# These say where an adapter came from, or what its tensors show anyway. Any other option changes what it computes.
PEFT_KNOWN = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "megatron_core", "qalora_group_size", "runtime_config"),
    "modules_to_save",
}
# Other ways to begin, such as PiSSA, also change the base's weights.
PLAIN_OPTIONS = [("bias", "none"), *(("init_lora_weights", way) for way in (True, "gaussian", "orthogonal"))]
MERGE_IN_PEFT = (
    "Merge it in PEFT, with AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(OUT), "
    "copy the tokenizer's files to OUT, and use that"
)


@dataclass
class Adapter:
    """A LoRA adapter, with its tensors under the names of lora.py."""

    folder: Path
    base: str
    rank: int
    alpha: float
    tensors: dict[str, Stored]
    base_fingerprint: int | None = None
    revision: str = ""  # of its base, on the hub
    replaced: dict[str, Stored] = field(default_factory=dict)  # whole weights, which take the place of the base's

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(name.split(".")[-2] for name in self.tensors))


def adapter_to_json(base: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": settings["rank"],
        "lora_alpha": settings["alpha"],
        "lora_dropout": settings["dropout"],
        "target_modules": settings["targets"],
        "bias": "none",
    }


def read_our_file(folder: Path) -> dict[str, Any]:
    """What we record beside PEFT's files: the base's fingerprint, and its config as "model"."""
    path = folder / OUR_ADAPTER_FILE
    ours = read_json(path) if path.exists() else {}
    if setting(ours, "version", int, path, VERSION) > VERSION:
        raise Mistake(f"{folder} was written by a newer flatllama; upgrade to open it")
    return ours


def _our_name(key: str) -> str:
    key = re.sub(r"_orig_mod\.|_checkpoint_wrapped_module\.|base_layer\.", "", key)  # what wrappers add to a name
    key = re.sub(r"^base_model\.model\.(model\.)?", "", key)
    return re.sub(r"(lora_[AB])(\.default)?\.weight$", r"\1", key)


def _saved_tensors(folder: Path) -> dict[str, Stored]:
    file = folder / "adapter_model.safetensors"
    if not file.exists() and file.with_suffix(".bin").exists():
        file = file.with_suffix(".bin")
    return {_our_name(key): stored for key, stored in open_file(file).items()}


def _check_options(document: dict[str, Any], path: Path) -> None:
    if document.get("peft_type") not in ("LORA", CHANGED_LORA):
        kind = document.get("peft_type")
        raise Mistake(f"{path}: the adapter type {kind!r:.40} is not implemented, only 'LORA'. {MERGE_IN_PEFT}")
    for key, value in document.items():
        if value and key not in PEFT_KNOWN and (key, value) not in PLAIN_OPTIONS:
            raise Mistake(f"{path}: {key} = {value!r:.60} is not implemented. {MERGE_IN_PEFT}")


def read_adapter(folder: Path, tensors: dict[str, Stored] | None = None) -> Adapter:
    """`tensors` are those of a checkpoint, which has no file of PEFT's."""
    path = folder / ADAPTER_CONFIG
    document = read_json(path)
    _check_options(document, path)
    if tensors is None:
        tensors = _saved_tensors(folder)
    factors = {name: stored for name, stored in tensors.items() if re.search(r"\w\.lora_(embedding_)?[AB]$", name)}
    replaced = {name: stored for name, stored in tensors.items() if name not in factors}
    rank = setting(document, "r", int, path)
    if not factors or rank < 1:
        raise Mistake(f"{folder}: expected lora_A and lora_B tensors, of a rank above 0")
    for name in replaced:
        if "lora_" in name or not name.endswith(".weight"):
            raise Mistake(f"{folder}: an adapter with the tensor {name} is not implemented. {MERGE_IN_PEFT}")
    modules = setting(document, "modules_to_save", list, path, [])
    if not all(any(f"{module}." in name for name in replaced) for module in modules):
        raise Mistake(
            f"{path}: modules_to_save = {modules!r:.60} is not implemented for an adapter that lacks their weights; "
            "take those that it lacks off the list"
        )
    alpha = setting(document, "lora_alpha", float, path)
    if document.get("use_rslora"):  # which scales by alpha / √rank
        alpha *= math.sqrt(rank)
    return Adapter(
        folder,
        base=setting(document, "base_model_name_or_path", str, path, ""),
        rank=rank,
        alpha=alpha,
        tensors=factors,
        base_fingerprint=read_our_file(folder).get("base_fingerprint"),
        revision=setting(document, "revision", str, path, ""),
        replaced=replaced,
    )
