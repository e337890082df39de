"""Cross-entropy that never holds all the logits. This file works when copied alone.

    hidden = torch.randn(2, 8, 16, requires_grad=True)  # (batch, time, dim)
    weight = torch.randn(100, 16, requires_grad=True)  # (vocab, dim)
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
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}  # enough tokens for the matmuls to run at full speed


def summed_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    draws: Tensor | None = None,
    compiler: Callable[..., Any] | None = None,
    counted: Tensor | None = None,
) -> Tensor:
    """F.cross_entropy(hidden @ weight.T, targets, reduction="sum"), for hidden states of shape (..., dim).

    It can be backpropagated once, and has no second derivative.

    `draws` is for the Sophia optimizer: given a uniform number for each target, samples from the model's own softmax
    stand in for the targets. `compiler`, such as torch.compile, is used on a GPU. `counted` lists the flat indices of
    the targets that are not IGNORE, so that the others can be skipped: a GPU would have to stop to find them.
    """
    hidden = hidden.flatten(0, -2)  # (tokens, dim)
    targets = targets.flatten()
    if counted is None and hidden.is_cpu and (targets == IGNORE).any():
        counted = (targets != IGNORE).nonzero()[:, 0]
    if counted is not None:
        hidden = hidden.index_select(0, counted)
        targets = targets[counted]
        draws = None if draws is None else draws.flatten()[counted]
    if not torch.is_grad_enabled():  # which tells the function below to spare the products of the backward pass
        hidden, weight = hidden.detach(), weight.detach()
    device = hidden.device.type
    kernel: Callable[..., Any] = _loss_and_gradient
    if hidden.is_cpu:
        kernel = _by_slices
    elif compiler:
        kernel = _compiled(compiler)
    if device == "meta" or not torch.is_autocast_enabled(device):
        return _ChunkedCrossEntropy.apply(hidden, weight, targets, draws, kernel)
    hidden = hidden.to(torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):  # it chooses its dtypes itself, from that of `hidden`
        return _ChunkedCrossEntropy.apply(hidden, weight, targets, draws, kernel)


def training_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    logits_of: Callable[[Tensor, Tensor], Tensor],
    draws: Tensor | None = None,
    compiler: Callable[..., Any] | None = None,
    counted: Tensor | None = None,
) -> Tensor:
    """What training minimises, summed over the targets."""
    return summed_cross_entropy(hidden, weight, targets, draws, compiler, counted)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, draws: Tensor | None, kernel: Any) -> Tensor:
        ctx.hidden_grad = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        ctx.weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        if hasattr(weight, "floats"):  # an int8 head, in scoring
            weight = weight.floats()
        weight = weight.to(hidden.dtype)
        size = max(1, LOGITS_PER_CHUNK.get(hidden.device.type, 2**26) // len(weight))
        loss = torch.zeros((), device=hidden.device)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            logits = hidden[chunk] @ weight.T  # (chunk, vocab)
            labels = targets[chunk] if draws is None else _sample(logits, targets[chunk], draws.flatten()[chunk])
            share, gradient = kernel(logits, labels)  # _loss_and_gradient; the gradient is (chunk, vocab) too
            loss += share
            # The chain rule through logits = hidden @ weight.T.
            if ctx.hidden_grad is not None:
                ctx.hidden_grad[chunk] = gradient @ weight
            if ctx.weight_grad is not None:
                _add_product(ctx.weight_grad, gradient.T, hidden[chunk])
            del logits, gradient  # before the next chunk's are made
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients are ready. They lack only `scale`, whatever the loss was multiplied by since."""
        gradients = [None if grad is None else grad.mul_(scale) for grad in (ctx.hidden_grad, ctx.weight_grad)]
        del ctx.hidden_grad, ctx.weight_grad  # as their only owner, autograd can keep them without a copy
        return *gradients, None, None, None


def _loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """-Σ log p[target], and its gradient p - onehot(target), for p = softmax(logits). It may overwrite the logits."""
    counts = (targets != IGNORE)[:, None]  # (chunk, 1)
    index = targets[:, None].where(counts, 0)  # any other negative target is an error, as it is in torch
    log_p = logits.float()
    torch.log_softmax(log_p, -1, out=log_p)
    log_p_target = log_p.gather(1, index).where(counts, 0)
    gradient = log_p.exp_().mul_(counts).to(logits.dtype)
    gradient.scatter_(1, index, log_p_target.expm1().to(logits.dtype))  # p - 1, taken before p is rounded to bf16
    return -log_p_target.sum(), gradient


def _sample(logits: Tensor, targets: Tensor, draws: Tensor) -> Tensor:
    cumulative = logits.float().softmax(-1).cumsum_(-1)
    sampled = torch.searchsorted(cumulative, draws[:, None])[:, 0].clamp(max=logits.shape[1] - 1)
    return torch.where(targets == IGNORE, IGNORE, sampled)


# In bf16, the sums need fp32. A GPU's compiler converts as it goes. A CPU makes a copy, so it takes a part at a time.


@cache
def _compiled(compiler: Callable[..., Any]) -> Any:
    return compiler(_loss_and_gradient)


def _by_slices(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk is large for its matmuls' sake. The softmax is better off with a few rows, whose copy stays in cache."""
    size = max(1, 2**20 // logits.shape[1])
    loss = torch.zeros(())
    for rows, labels in zip(logits.split(size), targets.split(size), strict=True):
        share, gradient = _loss_and_gradient(rows, labels)
        loss += share
        rows.copy_(gradient)
    return loss, logits


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, for an fp32 total."""
    if a.dtype == torch.float32:
        total.addmm_(a, b)
        return
    parts = 16 if total.is_cpu else 1
    for total_rows, a_rows in zip(total.chunk(parts), a.chunk(parts), strict=True):
        total_rows += a_rows @ b
