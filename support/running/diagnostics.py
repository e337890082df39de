"""What train.diagnostics measures. All of it stays on the device, until the loop reads the step's metrics."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from optim import local


@contextmanager
def shard_rms(model: nn.Module, optimizer: Optimizer) -> Iterator[dict[str, Tensor]]:
    """Around a step. Afterwards the dict has, for each trained parameter, the norm of this rank's shard of its weight,
    its gradient and its update, over the root of the whole one's size. Over all shards, that is the RMS."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters() if p.requires_grad}
    before = {p: _floats(p).clone() for p in names}
    results: dict[str, Tensor] = {}

    def record(kind: str, p: Tensor, shard: Tensor) -> None:
        results[f"{kind}_rms/{names[p]}"] = torch.linalg.vector_norm(shard.float()) / math.sqrt(p.numel())

    def record_gradients(stepping: Optimizer, *_: object) -> None:  # as the optimizer gets them: after clipping
        for group in stepping.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    record("grad", p, local(p.grad))

    with optimizer.register_step_pre_hook(record_gradients):
        yield results
    for p in names:
        record("weight", p, _floats(p))
        record("update", p, _floats(p).float() - before.pop(p))


def _floats(p: Tensor) -> Tensor:
    shard = local(p.detach())
    return shard.floats() if hasattr(shard, "floats") else shard  # a weight of quant.py


class LargestAttentionLogit(TorchFunctionMode):
    """Around a forward pass. A fused kernel never shows its scores, so they are computed again, a head at a time."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.value = torch.full((), -math.inf, device=device)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            self._look_at(args[0], args[1], mask, kwargs.get("scale"))
        if func in (Tensor.softmax, torch.softmax, F.softmax) and args[0].ndim == 4:  # in softmax_attention
            self.value = self.value.maximum(args[0].amax())
        return func(*args, **kwargs)

    def _look_at(self, q: Tensor, k: Tensor, mask: Tensor | None, scale: float | None) -> None:
        _, heads, time, head_dim = q.shape
        if mask is None:
            mask = torch.full((time, time), -math.inf, device=q.device).triu(1)
        for head in range(heads):
            kv_head = head * k.shape[1] // heads
            scores = (q[:, head, None] @ k[:, kv_head, None].mT).float() * (scale or 1 / math.sqrt(head_dim))
            self.value = self.value.maximum((scores + mask).amax())
