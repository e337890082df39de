"""Cross-entropy that never holds all the logits.

    hidden, weight = torch.randn(2, 8, 16, requires_grad=True), torch.randn(100, 16, requires_grad=True)
    summed_cross_entropy(hidden, weight, torch.randint(100, (2, 8))).backward()

Logits are tokens × vocabulary: 4 GB for one 8,192-token sequence of Llama 3, and the usual loss keeps three such
tensors. Their gradient is softmax(logits) - onehot(target), which is known as soon as they are. So each chunk of
tokens gives up its share of both gradients during the forward pass and is then dropped. Nothing is computed twice.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

IGNORE = -100  # a target that does not count
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}  # enough rows for the matmuls to run at full speed


def _loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss of (tokens, vocab) logits, and its gradient. In fp32 the gradient takes their place."""
    counted, index = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]
    log_p = logits.float()
    loss = -torch.log_softmax(log_p, -1, out=log_p).gather(1, index).where(counted, 0).sum()
    chosen = log_p.gather(1, index).expm1()  # p - 1, taken before p is rounded to bf16
    return loss, log_p.exp_().mul_(counted).to(logits.dtype).scatter_(1, index, (chosen * counted).to(logits.dtype))


@cache
def _kernel(compiler: Callable[..., Any] | None) -> Any:
    return compiler(_loss_and_gradient) if compiler else _loss_and_gradient


def _sample(logits: Tensor, targets: Tensor, draws: Tensor) -> Tensor:
    sampled = torch.searchsorted(logits.float().softmax(-1).cumsum_(-1), draws[:, None])[:, 0]
    return torch.where(targets == IGNORE, IGNORE, sampled.clamp(max=logits.shape[1] - 1))


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, draws: Tensor | None, kernel: Any) -> Tensor:
        rows = max(1, LOGITS_PER_CHUNK.get(hidden.device.type, 2**26) // len(weight))
        ctx.hidden_grad = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        ctx.weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        weight = (weight.floats() if hasattr(weight, "floats") else weight).to(hidden.dtype)  # an int8 head, in scoring
        loss = torch.zeros((), device=hidden.device)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = hidden[chunk] @ weight.T  # (rows, vocab)
            labels = targets[chunk] if draws is None else _sample(logits, targets[chunk], draws[chunk])
            share, gradient = kernel(logits, labels)
            loss += share
            if ctx.hidden_grad is not None:
                ctx.hidden_grad[chunk] = gradient @ weight
            if ctx.weight_grad is not None and hidden.dtype == torch.float32:
                ctx.weight_grad.addmm_(gradient.T, hidden[chunk])
            elif ctx.weight_grad is not None:  # a bf16 matmul, but an fp32 sum over the chunks
                ctx.weight_grad += gradient.T @ hidden[chunk]
            del logits, gradient  # before the next chunk's are made
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [g if g is None else g.mul_(scale) for g in (ctx.hidden_grad, ctx.weight_grad)]
        del ctx.hidden_grad, ctx.weight_grad  # as their only owner, autograd can keep them without a copy
        return *gradients, None, None, None


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, draws: Tensor | None = None,
    compiler: Callable[..., Any] | None = None,
) -> Tensor:  # fmt: skip
    """F.cross_entropy(hidden @ weight.T, targets, reduction="sum"), for hidden states of shape (..., dim).

    With `draws`, one uniform number for each target, the targets that count are replaced by samples from the model's
    own softmax, which is what Sophia's Hessian estimate needs. `compiler`, such as torch.compile, is used
    on a GPU; on a CPU, working in place is faster.
    """
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    hidden, targets, draws = hidden.flatten(0, -2), targets.flatten(), None if draws is None else draws.flatten()
    if hidden.is_cpu and not (counted := targets != IGNORE).all():  # a GPU would have to stop and count them
        hidden, targets, draws = hidden[counted], targets[counted], None if draws is None else draws[counted]
    return _ChunkedCrossEntropy.apply(hidden, weight, targets, draws, _kernel(None if hidden.is_cpu else compiler))
