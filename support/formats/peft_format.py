"""LoRA adapters as PEFT lays them out, which Trainer, torchtune and unsloth do too."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.formats.tensor_files import VERSION, Stored, first_present, open_file, read_json, setting
from support.running.messages import Mistake

ADAPTER_CONFIG = "adapter_config.json"
OUR_ADAPTER_FILE = "flatllama.json"  # PEFT warns of keys that it does not know, so ours have their own file
CHANGED_LORA = "FLATLLAMA_CHANGED_LORA"  # the peft_type of an adapter that a changed model.py trained: PEFT refuses it
# These say where an adapter came from, or what its tensors show anyway. Any other option changes what it computes.
PEFT_KNOWN = {
    *("peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "r"),
    *("lora_alpha", "lora_dropout", "use_rslora", "target_modules", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "megatron_core", "qalora_group_size", "runtime_config"),
}
# Other ways to begin, such as PiSSA, also change the base's weights.
PLAIN = {"peft_type": ("LORA", CHANGED_LORA), "bias": ("none",), "init_lora_weights": (True, "gaussian", "orthogonal")}
MERGE_IN_PEFT = (
    "Merge it in PEFT, with AutoPeftModelForCausalLM.from_pretrained(ADAPTER, dtype='float32').merge_and_unload()"
    ".save_pretrained(OUT), copy the tokenizer's files to OUT, and use that"
)


@dataclass
class Adapter:
    """A LoRA adapter, with its tensors under the names of lora.py."""

    folder: Path
    base: str
    revision: str  # of its base, on the hub
    base_fingerprint: int | None
    rank: int
    alpha: float
    tensors: dict[str, Stored]
    replaced: dict[str, Stored]  # whole weights, which take the place of the base's

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(name.rpartition(".")[0] for name in self.tensors))

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(layer.rpartition(".")[2] for layer in self.layers))

    @property
    def beyond_blocks(self) -> list[str]:
        """Its tensors that lora.py cannot attach: whole weights, and factors of the embedding or the head."""
        return [*self.replaced, *(name for name in self.tensors if name.startswith(("embed_tokens.", "lm_head.")))]


def _read_our_file(folder: Path) -> dict[str, Any]:
    """What we record beside PEFT's files: the base's fingerprint, and its config as "model"."""
    ours = read_json(folder / OUR_ADAPTER_FILE, is_optional=True)
    if setting(ours, "version", int, folder / OUR_ADAPTER_FILE, VERSION) > VERSION:
        raise Mistake(f"{folder} was written by a newer flatllama; upgrade to open it")
    return ours


def recorded_model(folder: Path) -> tuple[dict[str, Any], Path]:
    """The config of the model that one of our adapters was trained on, and the file that holds it."""
    return setting(_read_our_file(folder), "model", dict, folder / OUR_ADAPTER_FILE, {}), folder / OUR_ADAPTER_FILE


def _our_name(key: str) -> str:
    key = re.sub(r"_orig_mod\.|_checkpoint_wrapped_module\.|base_layer\.", "", key)  # what wrappers add to a name
    key = re.sub(r"^base_model\.model\.(model\.)?", "", key)
    return re.sub(r"(lora_[AB])(\.default)?\.weight$", r"\1", key)


def read_adapter(folder: Path, tensors: dict[str, Stored]) -> Adapter:
    """`tensors` are those of a checkpoint, which has no file of PEFT's. Otherwise there are none."""
    path = folder / ADAPTER_CONFIG
    document = read_json(path)
    for key, value in document.items():
        if value and key not in PEFT_KNOWN and value not in PLAIN.get(key, ()):
            raise Mistake(f"{path}: {key} = {value!r:.60} is not implemented. {MERGE_IN_PEFT}")
    if not tensors:
        names = ["adapter_model.safetensors", "adapter_model.bin"]
        file = first_present(folder, names) or folder / names[0]
        tensors = {_our_name(key): stored for key, stored in open_file(file).items()}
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
    base, revision = base_named_in(folder)
    fingerprint = _read_our_file(folder).get("base_fingerprint")
    return Adapter(folder, base, revision, fingerprint, rank, alpha, factors, replaced)


def base_named_in(folder: Path) -> tuple[str, str]:
    """The name and the revision of an adapter's base. Either may be empty."""
    path = folder / ADAPTER_CONFIG
    document = read_json(path)
    return setting(document, "base_model_name_or_path", str, path, ""), setting(document, "revision", str, path, "")
