"""LoRA (arXiv 2106.09685) for any nn.Module. This file works when copied alone.

    model = nn.ModuleDict({"q_proj": nn.Linear(16, 16)})
    attach(model, rank=4, alpha=8, targets=["q_proj"])  # before the optimizer is made
    merge(model)  # after training: plain fp32 weights again

Fine-tuning changes a matrix W in few directions. So freeze W, and learn W + (alpha / rank) · B·A, where A is
(rank, in) and B is (out, rank). Only those two thin matrices need gradients and optimizer state.

An adapter is two parameters and a hook on the linear layer that it adapts, so the layer keeps its name and its
class, and its weight may be of any kind.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook


def _add_adapter(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """The hook: `output` is x @ W.T, and gains scale · x @ A.T @ B.T."""
    x = F.dropout(inputs[0], layer.lora_dropout, layer.training)
    a = layer.lora_A.to(x.dtype)
    b = layer.lora_B.to(x.dtype)
    if a.ndim == 2:
        return output + F.linear(F.linear(x, a) * layer.lora_scale, b)
    # privacy.py gives each example a view of its own, and so a gradient of its own.
    narrow = x.reshape(a.shape[0], -1, x.shape[-1]) @ a.mT * layer.lora_scale  # (examples, tokens, rank)
    return output + (narrow @ b.mT).view_as(output)


def initial_a(shape: torch.Size, generator: torch.Generator | None = None) -> Tensor:
    """As nn.Linear draws its weights. B starts at zero, so training starts from the base model."""
    return (2 * torch.rand(shape, generator=generator) - 1) / shape[1] ** 0.5


def attach(model: nn.Module, rank: int, alpha: float, targets: Any, dropout: float = 0.0) -> None:
    """Freeze the model, and give fp32 adapters to the linear layers whose names end in one of `targets`."""
    if any("lora_" in name or p._post_accumulate_grad_hooks for name, p in model.named_parameters()):
        raise ValueError("attach adapters before step_in_backward, and only once: merge those that the model has")
    layers = _find_layers(model, [targets] if isinstance(targets, str) else list(targets))
    for p in model.requires_grad_(False).parameters():
        vars(p)["is_lora_base"] = True
    for layer in layers:
        layer.lora_A = nn.Parameter(initial_a(torch.Size([rank, layer.in_features])).to(layer.weight.device))
        layer.lora_B = nn.Parameter(torch.zeros(layer.out_features, rank, device=layer.weight.device))
        layer.lora_scale = alpha / rank
        layer.lora_dropout = dropout
        layer.lora_hook = layer.register_forward_hook(_add_adapter)
    register_optimizer_step_pre_hook(_refuse_an_older_optimizer)


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """W + scale · B·A in fp32. Autocast leaves an in-place product alone."""
    return weight.to(torch.float32, copy=True).addmm_(b.float(), a.float(), alpha=scale)


@torch.no_grad()
def merge(model: Any) -> None:
    """Fold the adapters in, and remove them. The model becomes fp32: bf16 or int8 would round most of them away."""
    model.float()
    if hasattr(model, "compute_dtype"):  # what model.py rounds each weight to as it uses it
        model.compute_dtype = torch.float32
    for layer in [module for module in model.modules() if hasattr(module, "lora_hook")]:
        if hasattr(layer.weight, "recipe"):  # one of quant.py's
            layer.weight = nn.Parameter(layer.weight.dequantize(), requires_grad=False)
        layer.weight.copy_(merged(layer.weight, layer.lora_A, layer.lora_B, layer.lora_scale))
        layer.lora_hook.remove()
        del layer.lora_A, layer.lora_B, layer.lora_hook


def _find_layers(model: nn.Module, targets: list[str]) -> list[Any]:
    # Merging would change a tied embedding too. Our head and nn.MultiheadAttention's out_proj never run their hooks.
    kinds = nn.Embedding | nn.modules.linear.NonDynamicallyQuantizableLinear
    barred = {getattr(model, "head_weight", None), *(m.weight for m in model.modules() if isinstance(m, kinds))}
    linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) and m.weight not in barred}
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in linears):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
            raise ValueError(f"{target!r} is not a linear layer, or {target} is tied or never called; adapt {known}")
    return [layer for name, layer in linears.items() if any(f".{name}".endswith(f".{target}") for target in targets)]


def _refuse_an_older_optimizer(optimizer: Optimizer, *_: Any) -> None:
    held = [p for group in optimizer.param_groups for p in group["params"]]
    if held and all(hasattr(p, "is_lora_base") and not p.requires_grad for p in held):
        raise ValueError("this optimizer holds no adapter, so nothing would be learnt; make it after attach")
