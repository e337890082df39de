"""Cross-entropy that never holds all the logits. This file works when copied alone.

    hidden = torch.randn(2, 8, 16, requires_grad=True)  # (batch, time, dim)
    weight = torch.randn(100, 16, requires_grad=True)  # (vocab, dim)
    summed_cross_entropy(hidden, weight, torch.randint(100, (2, 8))).backward()

Logits are tokens × vocabulary: 4 GB for one 8,192-token sequence of Llama 3, and the usual loss keeps three such
tensors. But the loss is a sum over tokens. So we make the logits of one chunk of tokens, have autograd take that
chunk's gradients at once, and drop its logits. The backward pass only hands those on. Nothing is computed twice.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100  # a target that does not count
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}  # enough tokens for the matmuls to run at full speed
ALIGNMENT = 64  # a GPU multiplies matrices far more slowly if a size is odd, as that of GPT-2's vocabulary is

Formula = Callable[[Tensor, Tensor], Tensor]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """-Σ log softmax(logits)[target], for logits of (tokens, vocab). Validation and every other score use this."""
    return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="sum")


def objective(logits: Tensor, targets: Tensor) -> Tensor:
    """What training minimises. It sees a few tokens at a time, each with a target, so add only sums over them."""
    return cross_entropy(logits, targets)


def summed_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, logits_of: Formula = F.linear) -> Tensor:
    """The cross_entropy of logits_of(hidden, weight), for hidden states of (..., dim). It backpropagates only once."""
    return _sum_in_chunks(cross_entropy, logits_of, hidden, weight, targets, counted=None)


def training_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    logits_of: Formula,
    draws: Tensor | None = None,
    compiler: Callable[..., Any] | None = None,
    counted: Tensor | None = None,
) -> Tensor:
    """The objective, summed over the targets.

    `counted` lists the flat indices of the targets that are not IGNORE, if any is: a GPU would have to stop to find
    them. `compiler`, such as torch.compile, is used on a GPU. `draws` is for the Sophia optimizer: given a uniform
    number for each target, samples from the model's own softmax stand in for the targets.
    """
    if draws is not None:
        draws = draws.view_as(targets).masked_fill(targets == IGNORE, IGNORE)
        return _sum_in_chunks(_sampled_cross_entropy, logits_of, hidden, weight, draws, counted)
    return _sum_in_chunks(objective, logits_of, hidden, weight, targets, counted, None if hidden.is_cpu else compiler)


def _sum_in_chunks(
    formula: Any, logits_of: Any, hidden: Tensor, weight: Any, targets: Tensor, counted: Any, compiler: Any = None
) -> Tensor:
    """formula(logits_of(hidden, weight), targets), over the targets that count."""
    hidden = hidden.flatten(0, -2)  # (tokens, dim)
    targets = targets.flatten()
    if counted is None and hidden.is_cpu and (targets == IGNORE).any():
        counted = (targets != IGNORE).nonzero()[:, 0]
    if counted is not None:
        hidden = hidden.index_select(0, counted)
        targets = targets[counted]
    head = weight.floats() if hasattr(weight, "floats") else weight  # an int8 head of quant.py, in scoring
    head = head.detach().to(hidden.dtype).requires_grad_(weight.requires_grad)
    is_plain = _is_plain_product(logits_of, hidden, head)
    vocab = None  # where to cut the logits, if the head is filled up with zeros
    if is_plain and len(head) % ALIGNMENT and not head.is_cpu:
        vocab = len(head)
        head = F.pad(head.detach(), (0, 0, 0, -vocab % ALIGNMENT)).requires_grad_(weight.requires_grad)
    score = partial(_compiled(compiler) if compiler else _on_vocabulary, formula, vocab)
    size = max(1, LOGITS_PER_CHUNK.get(hidden.device.type, 2**26) // len(head))
    size = size - size % ALIGNMENT or size
    chunks = zip(hidden.detach().split(size), targets.split(size), strict=True)
    if not torch.is_grad_enabled():
        return torch.stack([score(logits_of(rows, head), labels) for rows, labels in chunks]).sum()

    loss = torch.zeros((), device=hidden.device)
    of_hidden: list[Tensor] = []  # the gradient of each chunk's rows
    of_weights: dict[Tensor, Tensor] = {}  # and the summed gradient of the head, and of whatever else logits_of trains
    for rows, labels in chunks:
        logits = logits_of(rows.requires_grad_(), head)  # (chunk, vocab)
        share, gradient = (
            _with_gradient(score, logits, labels) if compiler else _by_slices(score, logits, labels, is_plain)
        )
        loss += share
        of_hidden.append(_backpropagate(logits, gradient, rows, of_weights, is_plain))
        del logits, gradient  # before the next chunk's are made
    weights = [weight if tensor is head else tensor for tensor in of_weights]
    totals = [total[:vocab] if tensor is head else total for tensor, total in of_weights.items()]
    return _KnownGradients.apply(loss, [torch.cat(of_hidden), *totals], hidden, *weights)


def _with_gradient(formula: Formula, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.detach().requires_grad_()
    loss = formula(logits, targets)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


def _backpropagate(
    logits: Tensor, gradient: Tensor, rows: Tensor, totals: dict[Tensor, Tensor], is_plain: bool
) -> Tensor:
    """From the gradient of the logits to that of `rows`. Those of the weights that made them are added to `totals`."""
    weights = [tensor for tensor in _leaves(logits) if tensor is not rows]  # the head, unless it is frozen
    totals |= {weight: torch.zeros_like(weight, dtype=torch.float32) for weight in weights if weight not in totals}
    if weights and is_plain:  # a shortcut, which only saves memory
        _add_product(totals[weights.pop()], gradient.T, rows.detach())
    of_rows, *shares = torch.autograd.grad(logits, [rows, *weights], gradient)
    for weight, share in zip(weights, shares, strict=True):
        totals[weight] += share
    return of_rows


class _KnownGradients(torch.autograd.Function):
    """Joins a loss to the tensors that it depends on, given its gradient for each."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *_inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        """`scale` is whatever the loss was multiplied by. As their only owner, autograd need not copy the gradients."""
        return None, None, *(gradient.mul_(scale) for gradient in vars(ctx).pop("gradients"))


def _sampled_cross_entropy(logits: Tensor, draws: Tensor) -> Tensor:
    cumulative = logits.detach().float().softmax(-1).cumsum_(-1)
    sampled = torch.searchsorted(cumulative, draws[:, None])[:, 0].clamp(max=logits.shape[1] - 1)
    return cross_entropy(logits, sampled.masked_fill(draws == IGNORE, IGNORE))


# What follows saves memory and time. No change to the loss or the logits needs to touch it.


def _on_vocabulary(formula: Formula, vocab: int | None, logits: Tensor, targets: Tensor) -> Tensor:
    return formula(logits[:, :vocab], targets)


@cache
def _compiled(compiler: Callable[..., Any]) -> Callable[..., Tensor]:
    return compiler(_on_vocabulary)


def _by_slices(formula: Formula, logits: Tensor, targets: Tensor, is_plain: bool) -> tuple[Tensor, Tensor]:
    """As _with_gradient. A chunk is large for its matmuls' sake, but an eager softmax makes three copies in fp32."""
    size = max(torch.get_num_threads(), (2**18 if logits.is_cpu else 2**24) // logits.shape[1])  # a CPU's stay in cache
    # A product's backward does not read its result, so the gradient can take its place.
    gradient = logits.detach() if is_plain else logits.detach().clone()
    loss = torch.zeros((), device=logits.device)
    for part, labels in zip(gradient.split(size), targets.split(size), strict=True):
        share, of_part = _with_gradient(formula, part, labels)
        part.copy_(of_part)
        loss += share
    return loss, gradient


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, in place. Autograd would make each chunk's share apart, as large as the head."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # a CPU copies a bf16 product to add it, so it takes a part at a time
        for total_part, left_part in zip(total.chunk(16), left.chunk(16), strict=True):
            total_part += left_part @ right


def _graph(node: Any) -> list[Any]:
    """A node of autograd's graph, and all those that it was computed from."""
    return [node, *(earlier for source, _ in node.next_functions if source for earlier in _graph(source))]


def _leaves(result: Tensor) -> set[Tensor]:
    """The tensors that `result` was computed from and that want a gradient."""
    return {node.variable for node in _graph(result.grad_fn) if hasattr(node, "variable")}


@torch.enable_grad()
def _is_plain_product(logits_of: Formula, hidden: Tensor, head: Tensor) -> bool:
    """Whether it is rows @ head.T and nothing more. If not, or if torch renames its nodes, no shortcut is taken."""
    last = logits_of(hidden.new_zeros(0, hidden.shape[1], requires_grad=True), head).grad_fn
    steps = " ".join(type(node).__name__ for node in _graph(last)) if last else ""
    return steps in ("MmBackward0 AccumulateGrad TBackward0 AccumulateGrad", "MmBackward0 AccumulateGrad")
