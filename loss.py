"""Cross-entropy that never holds all the logits. This file works when copied alone.

    hidden = torch.randn(2, 8, 16, requires_grad=True)  # (batch, time, dim)
    weight = torch.randn(100, 16, requires_grad=True)  # (vocab, dim)
    summed_cross_entropy(hidden, weight, torch.randint(100, (2, 8))).backward()

Logits are tokens × vocabulary: 4 GB for one 8,192-token sequence of Llama 3, and the usual loss keeps three such
tensors. But the loss is a sum over tokens, so it can be taken one chunk of tokens at a time.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

IGNORE = -100  # a target that does not count
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}  # enough tokens for the matmuls to run at full speed

LogitsOf = Callable[[Tensor, Tensor], Tensor]  # (hidden, the head's weight) -> logits
Formula = Callable[[Tensor, Tensor], Tensor]  # (logits, targets) -> the loss, summed over those tokens
ChunkLoss = Callable[[Tensor, Tensor, Tensor], Tensor]  # (hidden, the head's weight, targets) -> the same
Compiler = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]  # such as torch.compile


def sum_over_chunks(chunk_loss: ChunkLoss, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The idea. Each chunk's logits are dropped as soon as its loss is known, and computed again in backward."""
    size = chunk_size(weight)
    total = torch.zeros((), device=hidden.device)
    for chunk, chunk_targets in zip(hidden.split(size), targets.split(size), strict=True):
        total = total + checkpoint(chunk_loss, chunk, weight, chunk_targets, use_reentrant=False)
    return total


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """-Σ log softmax(logits)[target], for logits of (tokens, vocab). Validation and evaluate.py's loss use this."""
    return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="sum")


def objective(logits: Tensor, targets: Tensor) -> Tensor:
    """What training minimises. It sees a few tokens at a time, so add only sums over those tokens, such as a z-loss.

    The logged `loss` includes them. A term that comes from inside the model, such as a balance loss, or one to log
    apart, belongs in `train_step` of train.py: whatever that returns goes into metrics.jsonl.
    """
    return cross_entropy(logits, targets)


def summed_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, logits_of: LogitsOf = F.linear) -> Tensor:
    """The cross_entropy of logits_of(hidden, weight), for hidden states of (..., dim). It backpropagates only once."""
    return summed_loss(cross_entropy, hidden.flatten(0, -2), weight, targets.flatten(), logits_of)


def summed_loss(
    formula: Formula,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    logits_of: LogitsOf = F.linear,
    compiler: Compiler | None = None,
) -> Tensor:
    """formula(logits_of(hidden, weight), targets), for hidden states of (tokens, dim) and targets of (tokens,)."""
    if hasattr(weight, "floats"):  # an int8 head of quant.py, in scoring
        weight = weight.floats()
    if compiler and not hidden.is_cpu:  # a GPU gains from a fused softmax, and from matmuls padded to aligned sizes
        chunk_loss = partial(_compiled_loss(compiler), formula, logits_of)
    else:
        chunk_loss = partial(_loss_by_slices, formula, logits_of)

    if not torch.is_grad_enabled():
        return sum_over_chunks(chunk_loss, hidden, weight.to(hidden.dtype), targets)

    # Try one token, with nothing that wants a gradient: if a result still wants one, other weights are involved.
    head = weight.detach().to(hidden.dtype)
    logits = logits_of(hidden[:1].detach(), head)
    if formula(logits.detach(), targets[:1]).requires_grad:
        raise ValueError(
            "the loss of the logits has a term that comes from other weights, and it would be added once for each "
            "chunk of tokens. Add that term in `train_step` of train.py, and not in `objective`"
        )
    if not logits.requires_grad:  # the usual case: the logits come from `hidden` and `weight` alone
        return SumWithoutRecomputing.apply(chunk_loss, hidden, weight, head, targets)
    return sum_over_chunks(chunk_loss, hidden, weight.to(hidden.dtype), targets)


def token_log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, logits_of: LogitsOf = F.linear) -> Tensor:
    """(tokens,): log p(target), or 0 for IGNORE. As sum_over_chunks, for a loss that is no plain sum over tokens."""

    def of_chunk(chunk: Tensor, chunk_targets: Tensor) -> Tensor:
        logits = logits_of(chunk, weight).float()
        return -F.cross_entropy(logits, chunk_targets, ignore_index=IGNORE, reduction="none")

    size = chunk_size(weight)
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


# What follows saves time. No change to the loss or to the logits needs to touch it.


class SumWithoutRecomputing(torch.autograd.Function):
    """As sum_over_chunks, in three quarters of the matmuls, for a loss that depends on `hidden` and `weight` alone.

    It takes each chunk's gradients at once, while its logits still exist. The backward pass only hands them on.
    """

    @staticmethod
    def forward(
        ctx: Any, chunk_loss: ChunkLoss, hidden: Tensor, weight: Tensor, head: Tensor, targets: Tensor
    ) -> Tensor:
        """`head` is `weight`, detached and in the dtype of `hidden`."""
        head.requires_grad_(weight.requires_grad)
        size = chunk_size(weight)
        total = torch.zeros((), device=hidden.device)
        hidden_grads = []
        weight_grad: Tensor | None = None  # summed in fp32
        for chunk, chunk_targets in zip(hidden.detach().split(size), targets.split(size), strict=True):
            with torch.enable_grad():
                loss = chunk_loss(chunk.requires_grad_(), head, chunk_targets)
            loss.backward()
            total += loss
            hidden_grads.append(chunk.grad)
            if head.grad is not None:
                weight_grad = head.grad.float() if weight_grad is None else weight_grad.add_(head.grad)
                head.grad = None
        ctx.grads = torch.cat(hidden_grads), weight_grad
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[None, Tensor, Tensor | None, None, None]:
        """`scale` is whatever the loss was multiplied by."""
        hidden_grad, weight_grad = ctx.grads
        del ctx.grads  # as their only owner, autograd need not copy them
        if weight_grad is not None:
            weight_grad.mul_(scale)
        return None, hidden_grad.mul_(scale), weight_grad, None, None


def chunk_size(weight: Tensor) -> int:
    """How many tokens' logits exist at once."""
    tokens = LOGITS_PER_CHUNK.get(weight.device.type, 2**26) // len(weight)
    if tokens > 64:
        tokens -= tokens % 64  # matmuls are fastest at such sizes
    return max(1, tokens)


def _loss(formula: Formula, logits_of: LogitsOf, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return formula(logits_of(hidden, weight), targets)


@cache
def _compiled_loss(compiler: Compiler) -> Callable[..., Tensor]:
    return compiler(_loss)


def _loss_by_slices(formula: Formula, logits_of: LogitsOf, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """As _loss. A chunk is large for its matmuls' sake, but an eager softmax makes several copies of it in fp32."""
    logits = logits_of(hidden, weight)
    logits_per_slice = 2**18 if logits.is_cpu else 2**24
    size = max(torch.get_num_threads(), logits_per_slice // logits.shape[1])
    slices = zip(logits.split(size), targets.split(size), strict=True)
    return torch.stack([formula(some_logits, some_targets) for some_logits, some_targets in slices]).sum()
