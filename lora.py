"""LoRA (arXiv 2106.09685) for any nn.Module. This file works when copied alone.

    model = nn.ModuleDict({"q_proj": nn.Linear(16, 16)})
    attach(model, rank=4, alpha=8, targets=["q_proj"])  # before the optimizer is made
    merge(model)  # after training: plain fp32 weights again

Fine-tuning changes a matrix W in few directions. So freeze W, and learn W + (alpha / rank) · B·A, where A is
(rank, in) and B is (out, rank). Only those two thin matrices need gradients and optimizer state.

An adapter is two parameters and a hook on the linear layer that it adapts, so the layer keeps its name and its
class, and its weight may be of any kind.
"""

from collections.abc import Iterable
from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils.hooks import RemovableHandle


class AdaptedLinear(Protocol):
    """What an nn.Linear has after `attach`."""

    weight: nn.Parameter  # (out, in)
    training: bool
    lora_A: nn.Parameter  # (rank, in)
    lora_B: nn.Parameter  # (out, rank)
    lora_scale: float  # alpha / rank
    lora_dropout: float
    lora_hook: RemovableHandle


def _add_adapter_output(layer: AdaptedLinear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """The forward hook: `output` is x @ W.T, and gains scale · x @ A.T @ B.T."""
    x = F.dropout(inputs[0], layer.lora_dropout, layer.training)
    a = layer.lora_A.to(x.dtype)
    b = layer.lora_B.to(x.dtype)
    if a.ndim == 2:
        low_rank = F.linear(x, a) * layer.lora_scale  # (..., rank)
        return output + F.linear(low_rank, b)

    # For per-example gradients, privacy.py makes A (examples, rank, in) and B (examples, out, rank).
    x = x.reshape(a.shape[0], -1, x.shape[-1])  # (examples, tokens, in)
    low_rank = x @ a.mT * layer.lora_scale  # (examples, tokens, rank)
    return output + (low_rank @ b.mT).view_as(output)


def initial_a(shape: torch.Size, generator: torch.Generator | None = None) -> Tensor:
    """Uniform within ±1 / √in, as nn.Linear is initialized. B starts at zero, so training starts from the base."""
    _rank, in_features = shape
    return (2 * torch.rand(shape, generator=generator) - 1) / in_features**0.5


def attach(model: nn.Module, rank: int, alpha: float, targets: str | Iterable[str], dropout: float = 0.0) -> None:
    """Freeze the model, and give fp32 adapters to the linear layers whose names end in one of `targets`.

    Make the optimizer afterwards. One from before holds only the frozen weights, and would train nothing.
    """
    if any("lora_" in name for name, _ in model.named_parameters()):
        raise ValueError("attach adapters only once: merge those that the model has")
    if any(p._post_accumulate_grad_hooks for p in model.parameters()):  # the adapters would not have them
        raise ValueError("attach adapters before step_in_backward")
    layers = _find_layers(model, [targets] if isinstance(targets, str) else list(targets))

    model.requires_grad_(False)
    model.zero_grad()  # an optimizer would apply a gradient that is left over, even to a frozen weight
    for linear in layers:
        a = initial_a(torch.Size([rank, linear.in_features]))
        layer = cast(AdaptedLinear, linear)
        layer.lora_A = nn.Parameter(a.to(linear.weight.device))
        layer.lora_B = nn.Parameter(torch.zeros(linear.out_features, rank, device=linear.weight.device))
        layer.lora_scale = alpha / rank
        layer.lora_dropout = dropout
        layer.lora_hook = linear.register_forward_hook(_add_adapter_output)  # type: ignore[type-var]


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """W + scale · B·A in fp32, also under autocast, which leaves an in-place matmul alone."""
    result = weight.to(torch.float32, copy=True)
    return result.addmm_(b.float(), a.float(), alpha=scale)


@torch.no_grad()
def merge(model: nn.Module) -> None:
    """Fold the adapters in, and remove them. The weights stay frozen.

    All become fp32, since bf16 or int8 would round most of the change away. Only int8 layers without an adapter stay.
    """
    model.float()
    if hasattr(model, "compute_dtype"):  # model.py casts each weight to this as it uses it
        model.compute_dtype = torch.float32  # type: ignore[assignment]
    layers = [cast(AdaptedLinear, module) for module in model.modules() if hasattr(module, "lora_hook")]
    for layer in layers:
        is_quantized = hasattr(layer.weight, "recipe")  # by quant.py
        if is_quantized:
            layer.weight = nn.Parameter(layer.weight.dequantize(), requires_grad=False)
        layer.weight.copy_(merged(layer.weight, layer.lora_A, layer.lora_B, layer.lora_scale))
        layer.lora_hook.remove()
        del layer.lora_A, layer.lora_B, layer.lora_hook


def _find_layers(model: nn.Module, targets: list[str]) -> list[nn.Linear]:
    layers = _adaptable_layers(model)
    for target in targets:
        if not any(_matches(name, target) for name in layers):
            known = dict.fromkeys(name.split(".")[-1] for name in layers)  # each once, in order
            raise ValueError(
                f"{target!r} is not a linear layer, or {target} is tied or never called; adapt {', '.join(known)}"
            )
    return [layer for name, layer in layers.items() if any(_matches(name, target) for target in targets)]


def _matches(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def _adaptable_layers(model: nn.Module) -> dict[str, nn.Linear]:
    embedding_weights = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    head_weight = getattr(model, "head_weight", None)
    layers = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear):
            continue
        if module.weight in embedding_weights:  # merging would change the tied embedding too
            continue
        # model.py's head and nn.MultiheadAttention's out_proj only lend their weights, so no hook of theirs runs.
        if module.weight is head_weight or isinstance(module, NonDynamicallyQuantizableLinear):
            continue
        layers[name] = module
    return layers
