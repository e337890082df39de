"""Optimizers that make big models fit, and learning-rate schedules. This file works when copied alone.

    model = nn.Sequential(nn.Embedding(100, 128), nn.Linear(128, 128), nn.Linear(128, 100))
    optimizer = AdamW8bit(parameter_groups(model, weight_decay=0.1), lr=1e-3)
    step_in_backward(optimizer)  # optional: from here on, backward() is the whole step
    model(torch.tensor([1, 2])).sum().backward()

From the top: the schedules, the parameter groups, then AdamW, 8-bit AdamW, Sophia and Muon, each with its formula.
The rest is what they share: stochastic rounding, so that weights in bf16 or int8 need no fp32 master copy; FSDP's
shards; stepping during the backward pass; and choosing an optimizer by its name.

Any optimizer class that is added to this file can be chosen by that name: --optim.name Lion.
"""

import importlib
import inspect
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw as torch_adamw
from torch.optim.optimizer import ParamsT, StateDict
from torch.utils._pytree import tree_leaves, tree_map_only

Group = dict[str, Any]  # one of `optimizer.param_groups`: "params", and their hyperparameters
State = dict[str, Any]  # what an optimizer keeps for one parameter
Formula = Callable[..., Tensor]  # from fp32 weights, gradients, state and hyperparameters to the new fp32 weights
Compiler = Callable[..., Callable[..., None]]  # such as torch.compile


# Learning-rate schedules.

SCHEDULES = ("constant", "cosine", "linear", "polynomial", "wsd")  # wsd: warmup, stable, decay


def lr_factor(
    name: str,
    step: int,
    steps: int,
    warmup: float = 0,
    final: float = 0.0,
    decay: float = 0.2,
    tail: str = "linear",
    power: float = 1.0,
) -> float:
    """The share of the peak learning rate at `step`, which counts from 0. It is `final` just after the last step.

    `decay` and `tail` are the length and the curve of wsd's decay, and `power` is the polynomial's.
    """
    if name not in SCHEDULES or tail not in ("linear", "cosine"):
        raise ValueError(f"a schedule is {', '.join(SCHEDULES)}, with a linear or cosine tail; not {name}, {tail}")
    warmup_steps = in_steps(warmup, steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    if name == "constant":
        return 1.0

    if name == "wsd":
        curve, decay_start = tail, stable_until(steps, warmup, decay)
    else:
        curve, decay_start = name, warmup_steps
    progress = (step - decay_start) / max(1, steps - decay_start)
    progress = min(1, max(0, progress))
    if curve == "cosine":
        remaining = (1 + math.cos(math.pi * progress)) / 2
    elif curve == "polynomial":
        remaining = (1 - progress) ** power
    else:
        remaining = 1 - progress
    return final + (1 - final) * remaining


def stable_until(steps: int, warmup: float, decay: float) -> int:
    """The step at which wsd's decay begins."""
    return max(in_steps(warmup, steps), steps - in_steps(decay, steps))


def in_steps(length: float, steps: int) -> int:
    """A float up to 1.0 is a fraction of the run. Any other number counts steps."""
    if isinstance(length, float) and length <= 1:
        return round(length * steps)
    return round(length)


# Parameter groups.


def parameter_groups(model: nn.Module, weight_decay: float) -> list[Group]:
    """The trainable parameters, grouped by "kind": hidden, embedding, head or vector. Vectors get no weight decay."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    filters = {module.weight for module in model.modules() if isinstance(module, nn.Conv1d | nn.ConvTranspose1d)}
    head = _find_head(model, embeddings)

    groups: dict[str, Group] = {}
    for p in model.parameters():
        if not p.requires_grad:
            continue
        if p in embeddings:  # also if it is tied to the head
            name, settings = "embedding", {"kind": "embedding", "weight_decay": weight_decay}
        elif p is head:
            name, settings = "head", {"kind": "head", "weight_decay": weight_decay}
        elif p.ndim < 2:
            name, settings = "vector", {"kind": "vector", "weight_decay": 0.0}
        elif p in filters:  # by their shape, Muon would take these for stacks of matrices
            name, settings = "filters", {"kind": "hidden", "weight_decay": weight_decay, "is_convolution": True}
        else:
            name, settings = "hidden", {"kind": "hidden", "weight_decay": weight_decay}
        groups.setdefault(name, {"params": [], **settings})["params"].append(p)
    return list(groups.values())


def _find_head(model: nn.Module, embeddings: set[Tensor]) -> object:
    """`model.head_weight`, or else the last linear layer's weight, if that is shaped like an embedding."""
    if hasattr(model, "head_weight"):
        return model.head_weight
    linears = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    if linears and any(linears[-1].shape == embedding.shape for embedding in embeddings):
        return linears[-1]
    return None


# The optimizers.


class RoundingOptimizer(Optimizer):
    """What our optimizers share. Each has an `update`, which gives its formula to `apply`."""

    compiled: Callable[..., None] | None = None  # a copy or a pickle gets this, since torch drops our attributes

    def __init__(self, params: ParamsT, defaults: Group, seed: int, compiler: Compiler | None) -> None:
        if defaults["lr"] < 0 or not all(0 <= beta < 1 for beta in defaults.get("betas", ())):
            raise ValueError("lr must not be negative, and betas must be at least 0 and below 1")
        super().__init__(params, defaults | {"seed": seed})  # the seed of the stochastic rounding
        if compiler:
            self.compiled = compiler(_apply_to_chunk, dynamic=True)  # one kernel for a formula and its rounding

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            self.update([p for p in group["params"] if p.grad is not None], group)
        return loss

    def update(self, params: list[Tensor], group: Group) -> None:
        raise NotImplementedError

    def state_of(self, p: Tensor, *names: str) -> State:
        """The state of `p`. It begins as fp32 zeros under each of `names`, and a count of the steps taken."""
        state = self.state[p]
        if "steps" not in state:
            state.update({name: zeros_like(p) for name in names}, steps=0)
        return state

    def apply(
        self, formula: Formula, p: Tensor, group: Group, tensors: list[Tensor], numbers: dict[str, float]
    ) -> None:
        """p ← formula(p, *tensors, **numbers), in whatever dtype p is stored, and count the step."""
        self.state[p]["steps"] += 1
        noise_key = f"{group['seed']} {self.state[p]['steps']}"  # so replicas and resumed runs round alike
        _apply_in_chunks(formula, p, tensors, numbers, noise_key, self.compiled)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """As torch's, but state keeps its dtype: torch would cast it to that of the parameter."""
        super().load_state_dict(state_dict | {"state": {}})
        params = [p for group in self.param_groups for p in group["params"]]
        for key, state in state_dict["state"].items():
            if isinstance(key, int):  # the number of a parameter
                key = params[key]
                state = tree_map_only(Tensor, partial(Tensor.to, device=key.device), state)
            self.state[key] = state


def decay_factor(group: Group) -> float:
    """Decoupled weight decay: each step multiplies the weights by this."""
    return 1 - group["lr"] * group["weight_decay"]


class AdamW(RoundingOptimizer):
    """AdamW (arXiv 1711.05101) with fp32 moments. It is torch's, but also takes weights in bf16 or int8."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        seed: int = 0,
        compiler: Compiler | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, seed, compiler)

    @staticmethod
    def formula(
        weight: Tensor,
        grad: Tensor,
        m: Tensor,
        v: Tensor,
        lr: float,
        decay: float,
        beta1: float,
        beta2: float,
        eps: float,
    ) -> Tensor:
        m.mul_(beta1).add_(grad * (1 - beta1))  # m ← β₁·m + (1 - β₁)·g
        v.mul_(beta2).add_(grad.square().mul_(1 - beta2))  # v ← β₂·v + (1 - β₂)·g²
        direction = m / v.sqrt().add_(eps)
        return direction.mul_(-lr).add_(weight * decay)  # θ ← decay·θ - lr·m / (√v + ε)

    def update(self, params: list[Tensor], group: Group) -> None:
        for p in params:
            state = self.state_of(p, "m", "v")
            numbers = self.bias_corrected(group, step=state["steps"] + 1)
            self.apply(self.formula, p, group, [grad_of(p), state["m"], state["v"]], numbers)

    @staticmethod
    def bias_corrected(group: Group, step: int) -> dict[str, float]:
        """m and v start at zero, so they are too small by 1 - βᵗ. Scaling lr and ε instead saves two passes."""
        beta1, beta2 = group["betas"]
        root_v_bias = math.sqrt(1 - beta2**step)
        lr = group["lr"] * root_v_bias / (1 - beta1**step)
        eps = group["eps"] * root_v_bias
        return {"lr": lr, "decay": decay_factor(group), "beta1": beta1, "beta2": beta2, "eps": eps}


class AdamW8bit(AdamW):
    """AdamW with one byte for each moment (after arXiv 2110.02861): 2.06 bytes of state a weight, not 8."""

    @staticmethod
    def formula_8bit(
        weight: Tensor,
        grad: Tensor,
        m_codes: Tensor,
        v_codes: Tensor,
        m_scales: Tensor,
        v_scales: Tensor,
        **numbers: float,
    ) -> Tensor:
        """The gradient and the codes are (rows, blocks, block size), and the scales (rows, blocks, 1)."""
        m = dequantize_blockwise(m_codes, m_scales)
        v = dequantize_blockwise(v_codes, v_scales).square_()  # √v is stored, since its range is narrower
        new_weight = AdamW.formula(weight.reshape(m.shape), grad, m, v, **numbers)
        quantize_blockwise(m, m_codes, m_scales)
        quantize_blockwise(v.sqrt_(), v_codes, v_scales)
        return new_weight.view(weight.shape)

    def update(self, params: list[Tensor], group: Group) -> None:
        for p in params:
            columns = math.prod(p.shape[1:])
            # These keep fp32 state: an embedding's rare rows need their history, and the others would save little.
            if group.get("kind") == "embedding" or p.numel() < 4096 or columns < 80:
                super().update([p], group)
                continue
            state = self.state_of(p)
            if "m" not in state:
                blocks = columns // block_size(columns)
                state.update(m=zeros_like(p, torch.int8), v=zeros_like(p, torch.uint8))
                state.update(m_scale=zeros_like(p, columns=blocks), v_scale=zeros_like(p, columns=blocks))
            blocks = state["m_scale"].shape[1]
            tensors = [grad_of(p), state["m"], state["v"], state["m_scale"], state["v_scale"]]
            in_blocks = [local(tensor).flatten(1).unflatten(1, (blocks, -1)) for tensor in tensors]
            self.apply(self.formula_8bit, p, group, in_blocks, self.bias_corrected(group, step=state["steps"] + 1))


def block_size(columns: int) -> int:
    """The smallest size from 128 up that divides a row. FSDP splits by rows, so no block ever spans two ranks."""
    for size in range(128, columns):
        if columns % size == 0:
            return size
    return columns


def quantize_blockwise(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Fill `codes` and `scales` so that x ≈ scale · code · |code|. Each block's largest value gets the top code.

    Squared codes are as fine near zero as the paper's table, and take a square root to find, not a search.
    For unsigned codes, x is overwritten.
    """
    top_code = torch.iinfo(codes.dtype).max
    magnitude = x.abs() if codes.dtype.is_signed else x
    scales.copy_(magnitude.amax(-1, keepdim=True).div_(top_code**2).clamp_(min=1e-37))
    rounded = magnitude.div_(scales).sqrt_().round_()
    if codes.dtype.is_signed:
        codes.copy_(rounded.mul_(x.sign()))
    else:
        codes.copy_(rounded.clamp_(min=1))  # AdamW divides by these, so none may round to zero


def dequantize_blockwise(codes: Tensor, scales: Tensor) -> Tensor:
    x = codes.float()
    magnitude = x.abs() if codes.dtype.is_signed else x
    return x.mul_(magnitude).mul_(scales)


class Sophia(RoundingOptimizer):
    """Sophia-G (arXiv 2305.14342): momentum divided by an estimate h of the Hessian's diagonal, and clipped.

    Every ten steps or so, sample labels from the model's own softmax and take the gradient ĝ of their mean loss.
    Over B tokens, on all ranks and in all micro-batches, B·ĝ² is the Gauss-Newton-Bartlett estimate, and h its mean:

        with optimizer.estimating_hessian(tokens=B):
            sampled_loss.backward()
            optimizer.step()  # moves h, and no weight
    """

    hessian_tokens: int | None = None  # B, while estimating

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.965, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.1,
        seed: int = 0,
        compiler: Compiler | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "rho": rho, "weight_decay": weight_decay}, seed, compiler)

    @staticmethod
    def formula(
        weight: Tensor, grad: Tensor, m: Tensor, h: Tensor, lr: float, decay: float, beta1: float, rho: float
    ) -> Tensor:
        m.mul_(beta1).add_(grad * (1 - beta1))  # m ← β₁·m + (1 - β₁)·g
        direction = (m / (h * rho).add_(1e-15)).clamp_(-1, 1)
        return direction.mul_(-lr).add_(weight * decay)  # θ ← decay·θ - lr·clamp(m / (ρ·h), -1, 1)

    def update(self, params: list[Tensor], group: Group) -> None:
        beta1, beta2 = group["betas"]
        numbers = {"lr": group["lr"], "decay": decay_factor(group), "beta1": beta1, "rho": group["rho"]}
        for p in params:
            state = self.state_of(p, "m", "h")
            grad = grad_of(p)
            if self.hessian_tokens is not None:  # h ← β₂·h + (1 - β₂)·B·ĝ²
                local(state["h"]).mul_(beta2).addcmul_(grad, grad, value=(1 - beta2) * self.hessian_tokens)
            elif state["steps"] == 10 and not self._has_hessian():
                raise ValueError("ten steps without a Hessian make Sophia mere sign descent; use estimating_hessian")
            else:
                self.apply(self.formula, p, group, [grad, state["m"], state["h"]], numbers)

    @contextmanager
    def estimating_hessian(self, tokens: int) -> Iterator[None]:
        self.hessian_tokens = tokens
        try:
            yield
        finally:
            self.hessian_tokens = None

    def _has_hessian(self) -> bool:
        return any(local(state["h"]).any() for state in self.state.values() if state)

    def count_clipped(self) -> tuple[Tensor, Tensor]:
        """How many of this rank's coordinates the last step clipped, and of how many. Tune ρ for 50 to 90%."""
        counts = []
        total = 0
        for group in self.param_groups:
            for p in group["params"]:
                if state := self.state[p]:
                    m, h = local(state["m"]), local(state["h"])
                    counts.append((m.abs() > group["rho"] * h + 1e-15).sum())
                    total += m.numel()
        clipped = torch.stack(counts).sum()
        return clipped, torch.full_like(clipped, total)


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Push the singular values of (count, rows, columns) matrices close to 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:  # X·Xᵀ is the smaller for a wide matrix
        return orthogonalize(matrices.mT, dtype).mT
    x = matrices.to(dtype)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)  # now no singular value is above 1
    for _ in range(5):  # X ← a·X + (b·A + c·A²)·X with A = X·Xᵀ, which takes each singular value s to a·s + b·s³ + c·s⁵
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.to(matrices.dtype)


class Muon(AdamW):
    """Muon (arXiv 2502.16982) for hidden matrices, and AdamW for the rest.

        M ← μ·M + (1 - μ)·G
        W ← decay·W - lr · scale · direction(μ·M + (1 - μ)·G)

    A gradient is mostly a few strong directions. Orthogonalizing it gives every direction the same step.

    Pass `parameter_groups`, whose "kind" says which are hidden, or else hidden matrices alone. A parameter of
    (experts, out, in) is a stack of matrices. A convolution's weight is one matrix, with a row for each filter.

    For `compute_dtype`, give the one that the model computes in. bf16 is exact enough for the direction, and where the
    device has instructions for it, several times as fast.
    """

    compute_dtype = torch.float32  # for a copy or a pickle

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        seed: int = 0,
        compiler: Compiler | None = None,
        compute_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.compute_dtype = compute_dtype
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        RoundingOptimizer.__init__(self, params, defaults, seed, compiler)
        for group in self.param_groups:
            if group.get("kind", "hidden") == "hidden" and any(p.ndim < 2 for p in group["params"]):
                raise ValueError("Muon cannot tell hidden matrices from embeddings; pass parameter_groups(model, ...)")

    def direction(self, momentum: Tensor, matrices: "WholeMatrices", group: Group) -> Tensor:
        """From Nesterov's momentum to the update. Both are whole fp32 matrices, (count, rows, columns).

        A variant overrides this method, and then also runs sharded. `matrices` gives it the same matrices' weights
        and gradients, and keeps any state of its own.
        """
        return orthogonalize(momentum, self.compute_dtype)

    def scale(self, rows: int, columns: int) -> float:
        """Gives an orthogonal matrix the RMS of AdamW's update, 0.2, so that one learning rate serves both."""
        return 0.2 * math.sqrt(max(rows, columns))

    def update(self, params: list[Tensor], group: Group) -> None:
        if group.get("kind", "hidden") == "hidden":
            for batch in _batches_of_one_shape(params):
                self._update_matrices(batch, group)
        elif params and all(map(_is_plain_fp32, params)):
            self._fused_adamw(params, group)
        else:
            super().update(params, group)

    def _update_matrices(self, params: list[Tensor], group: Group) -> None:
        states = [self.state_of(p, "m") for p in params]
        matrices = WholeMatrices(params, states, group)
        grads = [grad_of(p).float() for p in params]
        averages = [local(state["m"]) for state in states]

        torch._foreach_lerp_(averages, grads, 1 - group["momentum"])  # M ← μ·M + (1 - μ)·G
        nesterov = matrices.stack(grads).lerp_(matrices.stack(averages), group["momentum"])  # μ·M + (1 - μ)·G
        nesterov = matrices.to_whole(nesterov, self.compute_dtype)
        directions = matrices.to_shards(self.direction(nesterov, matrices, group), self.compute_dtype)
        matrices.store_state()

        scale = self.scale(matrices.rows, matrices.columns)
        if all(map(_is_plain_fp32, params)):  # W ← decay·W - lr·scale·direction, in two calls for all of them
            weights = [local(p) for p in params]
            torch._foreach_mul_(weights, decay_factor(group))
            torch._foreach_add_(weights, directions.unbind(), alpha=-group["lr"] * scale)
            for state in states:
                state["steps"] += 1
        else:  # the same, for weights that must be rounded
            for p, direction in zip(params, directions.mul_(scale), strict=True):
                self.apply(self._descend, p, group, [direction], {"lr": group["lr"], "decay": decay_factor(group)})

    @staticmethod
    def _descend(weight: Tensor, direction: Tensor, lr: float, decay: float) -> Tensor:
        return (direction * -lr).add_(weight * decay)

    def _fused_adamw(self, params: list[Tensor], group: Group) -> None:
        """AdamW's formula by torch's kernel, in one call for all of `params`."""
        states = [self.state_of(p, "m", "v") for p in params]
        steps = _to_device([float(state["steps"]) for state in states], params[0])
        torch_adamw(
            params=[local(p) for p in params],
            grads=[grad_of(p) for p in params],
            exp_avgs=[local(state["m"]) for state in states],
            exp_avg_sqs=[local(state["v"]) for state in states],
            max_exp_avg_sqs=[],
            state_steps=list(steps.unbind()),
            fused=True,
            amsgrad=False,
            maximize=False,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
        )
        for state in states:
            state["steps"] += 1


def _to_device(numbers: list[float], like: Tensor) -> Tensor:
    """Without a wait on CUDA. An Apple GPU would then read the numbers after they were freed (pytorch#189690)."""
    return torch.tensor(numbers).to(like.device, non_blocking=like.is_cuda)


def _batches_of_one_shape(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """A GPU is done with a small matrix sooner than Python can ask for the next, so Muon stacks them."""
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for p in params:
        by_shape.setdefault(p.shape, []).append(p)
    for shape, same_shape in by_shape.items():
        per_rank = max(1, 2**23 // shape.numel())  # about 8M weights, or one large matrix
        batch_size = per_rank * replica_count(same_shape[0]) * shard_count(same_shape[0])
        for start in range(0, len(same_shape), batch_size):
            yield same_shape[start : start + batch_size]


# Stochastic rounding, for weights in bf16 or int8.
#
# The contract with quant.py: a weight that has the method `store` is int8. `dequantize()` reads it as fp32, and
# `store(new, noise)` writes it. A weight that has `latent` only wraps those floats, and they are what is updated.


def round_to_bf16(x: Tensor, noise: Tensor) -> Tensor:
    """Round up with the probability that keeps the mean, given `noise` uniform in [0, 65536).

    bf16 is the top half of fp32, so add the noise to the bottom half and cut it off. Rounding to nearest would lose
    every update that is below 1/512 of its weight, which is most of them.
    """
    return ((x.view(torch.int32) + noise) & -65536).view(torch.float32).bfloat16()


def needs_rounding(p: Tensor) -> bool:
    return p.dtype == torch.bfloat16 or hasattr(local(p), "store")


def _is_plain_fp32(p: Tensor) -> bool:
    shard = local(p)
    return type(shard) in (Tensor, nn.Parameter) and shard.dtype == torch.float32 and shard.is_contiguous()


def _stored(p: Tensor) -> Tensor:
    """This rank's shard of a weight, as it lies in memory."""
    shard = local(p)
    return getattr(shard, "latent", shard).detach()


def _as_fp32(weight: Tensor) -> Tensor:
    return weight.dequantize() if hasattr(weight, "store") else weight.float()


def _apply_in_chunks(
    formula: Formula,
    p: Tensor,
    tensors: list[Tensor],
    numbers: dict[str, Any],
    noise_key: str,
    compiled: Callable[..., None] | None,
) -> None:
    """Run a formula on a few rows at a time, so that its fp32 temporaries stay small. `tensors[0]` is the gradient."""
    weight = _stored(p)
    tensors = [local(tensor).detach() for tensor in tensors]
    if p.ndim == 0:  # a scalar is one row
        weight = weight[None]
        tensors = [tensor[None] for tensor in tensors]
    columns = math.prod(weight.shape[1:])

    apply_to_chunk: Callable[..., None] = _apply_to_chunk
    chunk_size = 2**18 if p.is_cpu else 2**26  # on a CPU, few enough weights for the temporaries to stay in cache
    if compiled and weight.is_contiguous() and not hasattr(weight, "store"):
        apply_to_chunk = compiled
        chunk_size *= 4  # a fused kernel makes no temporaries
        weight = weight.view(tensors[0].shape)  # with two shapes, the kernel would divide to find each index
        on_device = _to_device(list(numbers.values()), p)
        numbers = dict(zip(numbers, on_device, strict=True))  # as floats, each learning rate would compile again

    noise = None
    if needs_rounding(weight):  # 16 random bits for each column, and then for each row
        generator = torch.Generator(p.device).manual_seed(zlib.crc32(noise_key.encode()))
        noise = torch.randint(65536, (columns + len(weight),), generator=generator, dtype=torch.int32, device=p.device)

    chunk_rows = max(1, chunk_size // max(1, columns))
    for start in range(0, len(weight), chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunk_noise = None if noise is None else (noise[columns:][rows], noise[:columns])
        apply_to_chunk(formula, weight[rows], [tensor[rows] for tensor in tensors], numbers, chunk_noise)


def _apply_to_chunk(
    formula: Formula,
    weight: Tensor,
    tensors: list[Tensor],
    numbers: dict[str, float],
    noise: tuple[Tensor, Tensor] | None,
) -> None:
    grad, *state = tensors
    new_weight = formula(_as_fp32(weight), grad.float(), *state, **numbers)
    if noise is None:
        weight.copy_(new_weight)
        return
    # A number for each row plus one for each column: few draws, and independent noise for any two weights of a shard.
    row_noise, column_noise = noise
    bits = (row_noise[:, None] + column_noise).view(new_weight.shape) & 65535
    if hasattr(weight, "store"):
        weight.store(new_weight, bits / 65536)
    else:
        weight.copy_(round_to_bf16(new_weight, bits))


# FSDP's shards. It splits each parameter by rows, and shows it as a DTensor. Under HSDP, several sets of ranks each
# hold a replica of the model, and the device mesh is (replicas, shards).


def local(tensor: Tensor) -> Tensor:
    """The rows that this rank holds: all of them, unless FSDP has made the tensor a DTensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def grad_of(p: Tensor) -> Tensor:
    """This rank's rows of a parameter's gradient."""
    grad = p.grad
    assert grad is not None
    return local(grad)


def sharded_like(p: Tensor, rows: Tensor) -> Tensor:
    """Declare `rows` to be this rank's shard of a tensor that is split like `p`, so that it can be saved."""
    if not isinstance(p, DTensor):
        return rows
    whole = torch.empty(len(p), *rows.shape[1:], device="meta")
    return DTensor.from_local(rows, p.device_mesh, p.placements, shape=whole.shape, stride=whole.stride())


def zeros_like(p: Tensor, dtype: torch.dtype = torch.float32, columns: int = 0) -> Tensor:
    """Zeros that are split like `p`, with its shape, or else with its rows and these `columns`."""
    shape = (len(local(p)), columns) if columns else local(p).shape
    return sharded_like(p, torch.zeros(shape, dtype=dtype, device=p.device))


def shard_count(p: Tensor) -> int:
    return p.device_mesh.shape[-1] if isinstance(p, DTensor) else 1


def replica_count(p: Tensor) -> int:
    if isinstance(p, DTensor) and p.device_mesh.ndim == 2:
        return p.device_mesh.shape[0]
    return 1


class WholeMatrices:
    """Muon's view of some parameters of one shape: this rank's share of them, as whole (count, rows, columns).

    Under FSDP a rank holds some rows of every matrix. An all-to-all gives it all the rows of some matrices, and a
    second one takes the results back. Replicas have the same gradients, so they divide the matrices too, and
    all-gather the results. On one process, all this only stacks and unstacks.

        4 matrices on 2 ranks: each has (4, rows / 2, columns), then (2, rows, columns), then its rows again

    Every rank must make the same calls. Where the matrices do not divide evenly, zeros and repeats fill the stack,
    and their results are dropped.
    """

    def __init__(self, params: list[Tensor], states: list[State], group: Group) -> None:
        p = params[0]
        self.params = params
        self.states = states
        self.step = states[0]["steps"] + 1  # counts from 1, for a bias correction
        self.is_stacked = p.ndim == 3 and not group.get("is_convolution")
        if self.is_stacked:  # FSDP has split the stack, and left each matrix whole
            self.rows, self.columns = p.shape[1:]
            self.shards = 1
        else:
            self.rows, self.columns = p.shape[0], math.prod(p.shape[1:])
            self.shards = shard_count(p)
        self.replicas = replica_count(p)
        self.gathered_state: dict[str, Tensor] = {}

    # For a variant of Muon.

    def weight(self) -> Tensor:
        """A copy of the weights, as they are before this step."""
        return self._to_whole(self.stack([_as_fp32(_stored(p)) for p in self.params]), self.rows)

    def grad(self) -> Tensor:
        return self._to_whole(self.stack([grad_of(p).float() for p in self.params]), self.rows)

    def state(self, name: str, like: Tensor) -> Tensor:
        """fp32 state with the shape of `like`, zero at first. Change it in place. Between steps it is sharded."""
        if like.ndim != 3 or name in ("m", "steps"):
            raise ValueError(f"the state {name!r} needs three dimensions (use keepdim), and a name other than Muon's")
        if name not in self.gathered_state:
            shards = []
            for p, state in zip(self.params, self.states, strict=True):
                if name not in state:
                    shape = (len(p), *like.shape[1:]) if self.is_stacked else like.shape[1:]
                    state[name] = torch.zeros(shape, device=p.device)
                if isinstance(p, DTensor) and not isinstance(state[name], DTensor):
                    state[name] = distribute_tensor(state[name], p.device_mesh, p.placements, src_data_rank=None)
                shards.append(local(state[name]))
            self.gathered_state[name] = self._to_whole(self.stack(shards), rows=like.shape[1])
        return self.gathered_state[name]

    # For Muon itself.

    def stack(self, shards: list[Tensor]) -> Tensor:
        """Given this rank's shard of each parameter, stack those that its replica works on."""
        if self.replicas == 1:
            return torch.stack(shards)
        count = math.ceil(len(shards) / self.replicas)
        first = count * dist.get_rank(self._process_group("replicas"))
        return torch.stack([shards[index % len(shards)] for index in range(first, first + count)])

    def to_whole(self, stack: Tensor, dtype: torch.dtype) -> Tensor:
        """From `stack` to whole matrices. They travel as `dtype`, so bf16 halves the traffic."""
        if self.shards > 1:
            stack = stack.to(dtype)
        return self._to_whole(stack, self.rows).float()

    def to_shards(self, matrices: Tensor, dtype: torch.dtype) -> Tensor:
        """From whole matrices to this rank's shard of each parameter."""
        if self.shards * self.replicas > 1:
            matrices = matrices.to(dtype)
        return self._to_shards(matrices, local(self.params[0]).shape).float().contiguous()

    def store_state(self) -> None:
        for name, matrices in self.gathered_state.items():
            shards = [local(state[name]) for state in self.states]
            torch._foreach_copy_(shards, self._to_shards(matrices, shards[0].shape).unbind())

    # The collectives.

    def _to_whole(self, stack: Tensor, rows: int) -> Tensor:
        if self.is_stacked:
            return stack.flatten(0, 1)
        stack = stack.flatten(2)
        if self.shards == 1:
            return stack
        count, my_rows, _ = stack.shape
        shard_rows = math.ceil(rows / self.shards)  # the last ranks may hold fewer
        padded = F.pad(stack, (0, 0, 0, shard_rows - my_rows, 0, -count % self.shards))
        pieces = self._all_to_all(padded.unflatten(0, (self.shards, -1)))  # (shards, my matrices, shard_rows, columns)
        return pieces.transpose(0, 1).flatten(1, 2)[:, :rows]

    def _to_shards(self, matrices: Tensor, shard_shape: torch.Size) -> Tensor:
        count = math.ceil(len(self.params) / self.replicas)
        if self.shards > 1:
            rows = matrices.shape[1]
            padded = F.pad(matrices, (0, 0, 0, -rows % self.shards))
            pieces = self._all_to_all(padded.unflatten(1, (self.shards, -1)).transpose(0, 1))
            matrices = pieces.flatten(0, 1)[:count, : shard_shape[0]]
        stack = matrices.reshape(count, *shard_shape)
        if self.replicas > 1:
            stacks = stack.new_empty(self.replicas, *stack.shape)
            dist.all_gather(list(stacks), stack.contiguous(), group=self._process_group("replicas"))
            stack = stacks.flatten(0, 1)[: len(self.params)]
        return stack

    def _all_to_all(self, pieces: Tensor) -> Tensor:
        """pieces[i] goes to rank i, and what that rank sent takes its place."""
        received = pieces.new_empty(pieces.shape)
        dist.all_to_all_single(received, pieces.contiguous(), group=self._process_group("shards"))
        return received

    def _process_group(self, across: str) -> dist.ProcessGroup:
        p = self.params[0]
        assert isinstance(p, DTensor)
        return p.device_mesh.get_group(0 if across == "replicas" else p.device_mesh.ndim - 1)


# Wrappers, which take any optimizer.


class Wrapper(Optimizer):
    """Changes how `inner` is stepped. The groups, the state and every other attribute are those of `inner`."""

    def __init__(self, inner: Optimizer) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    @property
    def param_groups(self) -> list[Group]:
        return self.inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self.inner.param_groups = groups

    def state_dict(self) -> StateDict:
        return self.inner.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        self.inner.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    def __setstate__(self, attributes: dict[str, object]) -> None:
        vars(self).update(attributes)


def unwrapped(optimizer: Optimizer) -> Optimizer:
    while isinstance(optimizer, Wrapper):
        optimizer = optimizer.inner
    return optimizer


class InBackward(Wrapper):
    """Steps each parameter as soon as backward has made its gradient, and frees that: they never all exist at once.

    This rules out gradient accumulation and clipping by the global norm. A gradient that is not finite counts as zero.
    `norms` holds those of the latest gradients; under FSDP, of this rank's shards.
    """

    def __init__(self, inner: Optimizer) -> None:
        super().__init__(inner)
        self.norms: list[Tensor] = []
        self.hooks = [
            p.register_post_accumulate_grad_hook(partial(self._step_parameter, group_index))
            for group_index, group in enumerate(inner.param_groups)
            for p in group["params"]
            if p.requires_grad
        ]

    def _step_parameter(self, group_index: int, p: Tensor) -> None:
        grad = grad_of(p)
        norm = torch.linalg.vector_norm(grad).float()
        self.norms.append(norm)
        del self.norms[: -len(self.hooks)]
        grad.nan_to_num_().mul_(norm.isfinite().to(grad.dtype))  # an `if` would wait for the GPU
        _step_alone(self.inner, self.param_groups[group_index], p)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Backward has done it."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Backward has done it."""

    def detach(self) -> None:
        """Undo it: `inner` is an ordinary optimizer again."""
        for hook in self.hooks:
            hook.remove()


def step_in_backward(optimizer: Optimizer) -> InBackward:
    """From here on, `backward()` also steps the optimizer and frees the gradients."""
    return InBackward(optimizer)


def _step_alone(optimizer: Optimizer, group: Group, p: Tensor) -> None:
    """Step one parameter, by hiding the others from the optimizer, and free its gradient."""
    all_groups = optimizer.param_groups
    lone_group = group | {"params": [p]}
    optimizer.param_groups = [lone_group]
    try:
        optimizer.step()
    finally:
        optimizer.param_groups = all_groups
        p.grad = None

    # What all parameters share, such as a count of steps, would advance once for each of them or not at all.
    shared: list[object] = [key for key in optimizer.state if not isinstance(key, Tensor)]
    for key, value in lone_group.items():
        if key not in ("params", "lr") and (value is not group.get(key) or isinstance(value, Tensor)):
            shared.append(key)
    if shared:
        raise ValueError(
            f"{type(optimizer).__name__} keeps {shared[0]!r} for many parameters at once, so it cannot step them one "
            "at a time, as optim.in_backward and weights in bf16 or int8 need. Keep it in self.state[p]"
        )


class Rounded(RoundingOptimizer):
    """Gives stochastic rounding to an optimizer that is not ours, by showing it one fp32 copy at a time."""

    def __init__(self, inner: Optimizer, seed: int = 0) -> None:
        super().__init__(inner.param_groups, inner.defaults, seed, compiler=None)
        self.inner = inner

    def update(self, params: list[Tensor], group: Group) -> None:
        for p in params:
            weight, grad = _as_fp32(_stored(p)), grad_of(p).float()
            if shard_count(p) > 1:
                weight, grad = sharded_like(p, weight).detach(), sharded_like(p, grad)
            weight.grad = grad
            state = self.state[p]
            steps = state.get("steps", 0)
            self.inner.state[weight] = state
            _step_alone(self.inner, group, weight)
            self.state[p] = self.inner.state.pop(weight)
            self.state[p]["steps"] = steps  # `apply` counts them, even if `inner` has done so under the same name
            self.apply(lambda old, new: new, p, group, [weight], {})  # which rounds the copy into p

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"inner": self.inner}


class OnReplica(Wrapper):
    """Where each rank holds a whole replica, shows an optimizer plain tensors in place of FSDP's DTensors.

    Shampoo, SOAP and Adafactor need that. Every rank takes the same step, on the same gradients.
    """

    def __init__(self, make_optimizer: Callable[[list[Group]], Optimizer], groups: list[Group]) -> None:
        self.plain = {p: _stored(p).requires_grad_() for group in groups for p in group["params"]}  # the same memory
        self.original = {plain: p for p, plain in self.plain.items()}
        for group in groups:
            group["params"] = [self.plain[p] for p in group["params"]]
        super().__init__(make_optimizer(groups))
        self._replace_parameters(self.original)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        params = [p for group in self.param_groups for p in group["params"]]
        for p in params:
            self.plain[p].data = _stored(p)  # FSDP may have moved it
            self.plain[p].grad = None if p.grad is None else grad_of(p)
        self._replace_parameters(self.plain)
        try:
            self.inner.step()
        finally:
            self._replace_parameters(self.original)
            for p in params:
                self.plain[p].grad = None

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def _replace_parameters(self, replacement: dict[Tensor, Tensor]) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                if p in self.state:
                    self.state[replacement[p]] = self.state.pop(p)
            group["params"] = [replacement[p] for p in group["params"]]


def create_state(optimizer: Optimizer) -> None:
    """Make any optimizer allocate its state, by a step on random gradients. This disturbs the weights."""
    if isinstance(optimizer, InBackward):  # whose own step is empty
        optimizer = optimizer.inner
    grads: dict[tuple[torch.Size, torch.dtype], Tensor] = {}  # one for each shape: there may be no room for them all
    for group in optimizer.param_groups:
        for p in group["params"]:
            if (p.shape, p.dtype) not in grads:
                grad = grads[p.shape, p.dtype] = zeros_like(p, p.dtype)
                local(grad).uniform_(-1, 1, generator=torch.Generator(p.device))  # zeros would be a singular matrix
            if p.requires_grad:
                p.grad = grads[p.shape, p.dtype]
    optimizer.step()
    optimizer.zero_grad()


# An optimizer by its name.

OURS: dict[str, type[Optimizer]] = {"adamw": AdamW, "adamw8bit": AdamW8bit, "sophia": Sophia, "muon": Muon}
ALIASES = {"bnb_adamw8bit": "bitsandbytes.optim.AdamW8bit", "bnb_paged_adamw": "bitsandbytes.optim.PagedAdamW"}
UNLISTED = (
    *OURS.values(),  # these go by their short names
    *(Optimizer, RoundingOptimizer, Rounded, Wrapper, InBackward, OnReplica),
    torch.optim.LBFGS,  # needs a closure
    torch.optim.SparseAdam,  # needs sparse gradients
    torch.optim.Muon,  # needs a model of nothing but matrices
)


def build_optimizer(
    name: str,
    groups: list[Group],
    seed: int = 0,
    compiler: Compiler | None = None,
    args: dict[str, object] | None = None,
    **options: object,
) -> Optimizer:
    """One of ours by its short name, a class of this file, or one of torch.optim or bitsandbytes.optim by its path.

    Of `options` (lr, betas, momentum and so on), the class gets those that it takes and that are not None.
    It gets all of `args`, which win over `options`.
    """
    cls = optimizer_class(name)
    defaults = constructor_defaults(cls)
    if "weight_decay" not in defaults and any(group.get("weight_decay") for group in groups):
        raise ValueError(f"{name} has no weight decay; set it to 0")
    arguments: dict[str, Any] = {key: value for key, value in options.items() if key in defaults and value is not None}
    arguments |= _checked_args(name, args or {}, groups)
    betas, default_betas = arguments.get("betas"), defaults.get("betas")
    if isinstance(betas, tuple | list) and isinstance(default_betas, tuple):
        if len(betas) > len(default_betas):
            raise ValueError(f"{name} takes {len(default_betas)} betas, not {len(betas)}")
        arguments["betas"] = (*betas, *default_betas[len(betas) :])  # AdEMAMix keeps its own third

    params = [p for group in groups for p in group["params"]]
    is_rounded = any(map(needs_rounding, params))
    is_split = shard_count(params[0]) > 1
    make: Callable[..., Optimizer] = partial(cls, **arguments)
    optimizer: Optimizer
    if cls is AdamW and not is_rounded:  # the same formula, in one kernel for all parameters
        optimizer = torch.optim.AdamW(groups, fused=True, **arguments)
    elif issubclass(cls, RoundingOptimizer):  # ours, or a subclass, which may leave these two out
        extras = {"seed": seed, "compiler": compiler}
        optimizer = make(groups, **{key: value for key, value in extras.items() if key in defaults})
    elif is_split and not _works_on_shards(make, groups):
        raise ValueError(
            f"{name} cannot step weights that are split between ranks. Give each rank a whole replica, with "
            "train.shard_size = 1, or use an optimizer that can, such as muon or adamw8bit"
        )
    elif is_rounded:
        optimizer = Rounded(make(groups), seed)
    elif isinstance(params[0], DTensor) and not is_split:
        optimizer = OnReplica(make, groups)
    else:
        optimizer = make(groups)
    _record_initial_groups(optimizer)
    return optimizer


def _record_initial_groups(optimizer: Optimizer) -> None:
    """So that a resume can tell what the optimizer has changed in its groups from what the user has."""
    snapshots = []
    for group in optimizer.param_groups:
        snapshots.append({key: as_text(value) for key, value in group.items() if key != "params"})
    unwrapped(optimizer).initial_groups = snapshots  # type: ignore[attr-defined]


def as_text(value: object) -> str:
    """A snapshot of a hyperparameter that can be saved and compared. A tensor's device is no part of it."""
    return repr(tree_map_only(Tensor, Tensor.tolist, value))


def optimizer_class(name: str) -> type[Optimizer]:
    path = ALIASES.get(name, name)
    package = "bitsandbytes.optim" if path.startswith("bitsandbytes.") else "torch.optim"
    try:
        module = importlib.import_module(package)
    except ImportError:
        raise ValueError(f"{name} needs bitsandbytes: run `pip install bitsandbytes`") from None
    candidates = globals() | {f"{package}.{key}": value for key, value in vars(module).items()}
    classes = dict(OURS)
    for key, value in candidates.items():
        if isinstance(value, type) and issubclass(value, Optimizer) and value not in UNLISTED:
            classes[key] = value
    if path not in classes:
        raise ValueError(f"the optimizer is one of {', '.join([*classes, *ALIASES])}; not {name!r}")
    return classes[path]


def constructor_defaults(cls: type[Optimizer]) -> dict[str, object]:
    """The keyword arguments that a class takes, with their defaults, but for two that only share a usual name."""
    defaults = _keyword_arguments(cls)
    if issubclass(cls, torch.optim.Adadelta):
        defaults.pop("rho", None)  # the decay of an average, and not Sophia's ρ
    if issubclass(cls, torch.optim.Adafactor):
        defaults.pop("eps", None)  # a pair
    return defaults


def _keyword_arguments(cls: type[Optimizer]) -> dict[str, object]:
    """A constructor with **kwargs takes its parent's arguments too. One without a default has None."""
    defaults: dict[str, object] = {}
    for base in cls.__mro__:
        if base in (Optimizer, RoundingOptimizer):
            break
        if "__init__" not in vars(base):
            continue
        parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]  # after `self`
        for parameter in parameters[1:]:  # after `params`
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                defaults.setdefault(parameter.name, None if parameter.default is parameter.empty else parameter.default)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return defaults


def _checked_args(name: str, args: dict[str, object], groups: list[Group]) -> dict[str, object]:
    """Refuse any of `args` that would have no effect."""
    cls = optimizer_class(name)
    defaults = _keyword_arguments(cls)
    set_elsewhere = {"lr": "optim.lr", "weight_decay": "optim.weight_decay"}  # in each group, which wins
    if issubclass(cls, RoundingOptimizer):
        set_elsewhere |= {"seed": "train.seed", "compiler": "train.compile", "compute_dtype": "train.dtype"}
    checked = {}
    for key, value in args.items():
        if key in set_elsewhere:
            raise ValueError(f"optim.args cannot set {key}, since the run does; use {set_elsewhere[key]}")
        if key not in defaults:
            known = ", ".join(other for other in defaults if other not in set_elsewhere) or "none"
            raise ValueError(f"optim.args has {key}, which {name} does not take; it takes {known}")
        if any(key in group for group in groups):
            raise ValueError(f"optim.args cannot set {key}, since the parameter groups have their own")
        if isinstance(value, str) and isinstance(defaults[key], int | float | tuple):
            raise ValueError(f"optim.args gives {key} the text {value!r}, but it takes a value like {defaults[key]}")
        checked[key] = tuple(value) if isinstance(value, list) else value
    return checked


def _works_on_shards(make_optimizer: Callable[[list[Group]], Optimizer], groups: list[Group]) -> bool:
    """A formula that is not element-wise may not. So step small parameters, whole and in uneven shards, and compare."""

    def two_steps(params: list[Tensor]) -> list[Tensor]:
        """The weights after them, and all the state."""
        trial_groups = [group | {"params": [p], "lr": 0.1} for group, p in zip(groups, params, strict=True)]
        optimizer = make_optimizer(trial_groups)
        for _ in range(2):
            for p in params:
                p.grad = p.exp()
            optimizer.step()
        return params + [value for value in tree_leaves(optimizer.state_dict()) if isinstance(value, Tensor)]

    like = groups[0]["params"][0]
    rows = 4 * shard_count(like) - 1
    matrix = torch.arange(rows * 8.0, device=like.device).sin().view(rows, 8)
    whole = [matrix.clone() if group["params"][0].ndim > 1 else matrix[:, 0].clone() for group in groups]
    split: list[Tensor] = [distribute_tensor(p.clone(), like.device_mesh, like.placements) for p in whole]
    expected = two_steps(whole)
    try:
        results = two_steps(split)
    except (RuntimeError, AssertionError):  # how DTensor refuses an operator
        return False

    is_same = len(results) == len(expected)
    for result, wanted in zip(results, expected, strict=False):
        if isinstance(result, DTensor):
            is_same &= not any(placement.is_partial() for placement in result.placements)  # that cannot be saved
            result = result.full_tensor()
        is_same &= result.shape == wanted.shape and torch.allclose(result, wanted, rtol=1e-4, atol=1e-5)
    verdict = torch.tensor(int(is_same), device=like.device)  # the ranks must agree, or some would train on alone
    dist.all_reduce(verdict, dist.ReduceOp.MIN, group=like.device_mesh.get_group(like.device_mesh.ndim - 1))
    return bool(verdict)
