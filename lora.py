"""LoRA (arXiv 2106.09685) for any nn.Module. This file works when copied alone.

    model = nn.ModuleDict({"q_proj": nn.Linear(16, 16)})
    attach(model, rank=4, alpha=8, targets=["q_proj"])
    merge(model)  # after training: plain weights again

Fine-tuning changes a matrix W in few directions. So freeze W, and learn W + (alpha / rank) · B·A, where A is
(rank, in) and B is (out, rank). Only those two thin matrices need gradients and optimizer state.

An adapter is two parameters and a hook on the linear layer that it adapts, so the layer keeps its name and its
class, and its weight may be of any kind.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _add_adapter(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """The hook: `output` is x @ W.T, and gains scale · x @ A.T @ B.T."""
    x = F.dropout(inputs[0], layer.lora_dropout, layer.training)
    a = layer.lora_A.to(x.dtype)
    b = layer.lora_B.to(x.dtype)
    if a.ndim == 3:  # privacy.py gives each example a view of its own, and so a gradient of its own
        x = x.reshape(a.shape[0], -1, x.shape[-1])
    narrow = x @ a.mT * layer.lora_scale  # (..., rank)
    return output + (narrow @ b.mT).view_as(output)


def initial_a(shape: torch.Size, generator: torch.Generator | None = None) -> Tensor:
    """As nn.Linear draws its weights. B starts at zero, so training starts from the base model."""
    return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])


def attach(model: nn.Module, rank: int, alpha: float, targets: Iterable[str], dropout: float = 0.0) -> None:
    """Freeze the model, and give fp32 adapters to the linear layers whose names end in one of `targets`."""
    layers = _find_layers(model, targets)
    model.requires_grad_(False)
    for layer in layers:
        layer.lora_A = nn.Parameter(initial_a(torch.Size([rank, layer.in_features])).to(layer.weight.device))
        layer.lora_B = nn.Parameter(torch.zeros(layer.out_features, rank, device=layer.weight.device))
        layer.lora_scale = alpha / rank
        layer.lora_dropout = dropout
        layer.lora_hook = layer.register_forward_hook(_add_adapter)


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale)


@torch.no_grad()
def merge(model: nn.Module) -> None:
    """Fold the adapters into the weights, and remove them."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_hook")]
    for layer in layers:
        layer.weight.copy_(merged(layer.weight, layer.lora_A, layer.lora_B, layer.lora_scale))
        layer.lora_hook.remove()
        del layer.lora_A, layer.lora_B, layer.lora_hook


def _find_layers(model: nn.Module, targets: Iterable[str]) -> list[Any]:
    linears = {f".{name}": layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    endings = tuple(f".{target}" for target in targets)
    for ending in endings:
        if not any(name.endswith(ending) for name in linears):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
            raise ValueError(f"the LoRA target {ending[1:]!r} is not a linear layer of this model, which has {known}")
    chosen = {name: layer for name, layer in linears.items() if name.endswith(endings)}
    embeddings = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    for name, layer in chosen.items():
        if any(layer.weight is weight for weight in embeddings):
            raise ValueError(f"{name[1:]} is tied to the embedding, which merging its adapter would change too")
    return list(chosen.values())
