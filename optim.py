"""Optimizers that make big models fit, and learning-rate schedules. This file works when copied alone.

    model = nn.Sequential(nn.Embedding(100, 128), nn.Linear(128, 128), nn.Linear(128, 100))
    optimizer = AdamW8bit(parameter_groups(model, weight_decay=0.1), lr=1e-3)
    step_in_backward(optimizer)  # optional: from here on, backward() is the whole step
    model(torch.tensor([1, 2])).sum().backward()

Each optimizer is a rule, a plain function from fp32 weights to new fp32 weights, beside a class that keeps its state.
The class calls `apply`, which runs the rule on this rank's rows, a few at a time. If the weights are stored in bf16 or
int8, it rounds the result stochastically, so that they need no fp32 master copy.

The contract with quant.py: a weight that has the method `store` is int8. `dequantize()` reads it as fp32, and
`store(new, noise)` writes it. A weight that has `latent` only wraps those floats, and they are what is updated.

Any optimizer class that is added to this file can be chosen by its name: --optim.name Lion.
"""

import difflib
import importlib
import inspect
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

Group = dict[str, Any]
State = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group]
Rule = Callable[..., Tensor]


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
    """The share of the peak learning rate at `step`, which counts from 0. It is `final` just after the last step."""
    warmup = in_steps(warmup, steps)
    stable_until = max(warmup, steps - in_steps(decay, steps))
    decay_starts = {"constant": steps, "cosine": warmup, "linear": warmup, "polynomial": warmup, "wsd": stable_until}
    if name not in decay_starts or tail not in ("linear", "cosine"):
        raise ValueError(f"a schedule is {', '.join(decay_starts)}, with a linear or cosine tail; not {name}, {tail}")
    if step < warmup:
        return (step + 1) / warmup
    progress = min(1, max(0, step - decay_starts[name]) / max(1, steps - decay_starts[name]))  # from 0 to 1
    if name == "cosine" or (name == "wsd" and tail == "cosine"):
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2
    return final + (1 - final) * (1 - progress) ** (power if name == "polynomial" else 1)


def in_steps(length: float, steps: int) -> float:
    """A float up to 1.0 is a fraction of the run. Any other number counts steps."""
    return round(length * steps) if isinstance(length, float) and length <= 1 else length


def parameter_groups(model: nn.Module, weight_decay: float) -> list[Group]:
    """The trainable parameters by their "kind": hidden, embedding, head or vector. Vectors do not decay.

    The head is `model.head_weight`, or else the last linear layer, if that is shaped like an embedding.
    """
    embeddings = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    linears = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    has_head = linears and any(linears[-1].shape == weight.shape for weight in embeddings)
    head = getattr(model, "head_weight", linears[-1] if has_head else None)
    kinds = {head: "head"} | dict.fromkeys(embeddings, "embedding")
    groups: dict[str, Group] = {}
    for p in model.parameters():
        if p.requires_grad:
            kind = kinds.get(p, "hidden" if p.ndim > 1 else "vector")
            decay = 0.0 if kind == "vector" else weight_decay
            groups.setdefault(kind, {"params": [], "kind": kind, "weight_decay": decay})["params"].append(p)
    return list(groups.values())


class _RowWise(Optimizer):
    """What our optimizers share. `compiler` is torch.compile or the like, to fuse each rule into one kernel."""

    update: Callable[[Any, State, Group], None]  # each class's own: the step of one parameter
    compiled: Callable[..., None] | None = None

    def __init__(self, params: Params, defaults: Group, seed: int, compiler: Callable[..., Any] | None) -> None:
        if not all(0 <= beta < 1 for beta in defaults.get("betas", ())) or defaults["lr"] < 0:
            raise ValueError("lr must not be negative, and betas must be at least 0 and below 1")
        super().__init__(params, defaults | {"seed": seed})
        self.compiled = compiler(_update_rows, dynamic=True) if compiler else None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            self.update_all([p for p in group["params"] if p.grad is not None], group)
        return loss

    def update_all(self, params: list[Any], group: Group) -> None:
        for p in params:
            self.update(p, self.state[p], group)

    def apply(self, rule: Rule, p: Tensor, group: Group, tensors: dict[str, Tensor], **numbers: float) -> None:
        """p ← rule(p, **tensors, **numbers), and count the step. The rule updates its state in place."""
        steps = self.state[p]["steps"] = self.state[p].get("steps", 0) + 1
        _apply_by_rows(rule, p, tensors, numbers, f"{group['seed']} {steps}", self.compiled)

    def load_state_dict(self, state_dict: State) -> None:
        """As torch's, but state keeps its dtype: torch would cast it to that of the parameter."""
        super().load_state_dict(state_dict | {"state": {}})
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        parameters = [p for group in self.param_groups for p in group["params"]]
        for index, p in zip(indices, parameters, strict=True):
            for key, value in state_dict["state"].get(index, {}).items():
                self.state[p][key] = value.to(p.device, copy=True) if isinstance(value, Tensor) else value

    def __getstate__(self) -> State:
        """For copies and pickles, in which torch would drop our attributes. A copy runs without the compiler."""
        return super().__getstate__() | {name: vars(self)[name] for name in ("dtype", "inner") if name in vars(self)}


# AdamW, with 32 or 8 bits of state.


def adamw(
    weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, lr: float, shrink: float, beta1: float, beta2: float, eps: float
) -> Tensor:
    m.mul_(beta1).add_(grad * (1 - beta1))  # m ← β₁·m + (1 - β₁)·g
    v.mul_(beta2).add_(grad.square().mul_(1 - beta2))  # v ← β₂·v + (1 - β₂)·g²
    direction = m / v.sqrt().add_(eps)
    return direction.mul_(-lr).add_(weight * shrink)  # θ ← shrink·θ - lr·m / (√v + ε)


class AdamW(_RowWise):
    """torch's AdamW (arXiv 1711.05101) with fp32 moments, for weights that are not stored in fp32."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        seed: int = 0,
        compiler: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, seed, compiler)

    def update(self, p: Any, state: State, group: Group) -> None:
        if not state:
            state.update(m=zeros_like(p), v=zeros_like(p))
        self.apply(adamw, p, group, {"grad": p.grad, "m": state["m"], "v": state["v"]}, **self.numbers(state, group))

    def numbers(self, state: State, group: Group) -> dict[str, float]:
        """m and v start at zero, so they are too small at first. The correction is folded into the rate and ε."""
        beta1, beta2 = group["betas"]
        step = state.get("steps", 0) + 1
        root_bias = math.sqrt(1 - beta2**step)
        lr = group["lr"] * root_bias / (1 - beta1**step)
        return {"lr": lr, "shrink": _shrink(group), "beta1": beta1, "beta2": beta2, "eps": group["eps"] * root_bias}


def _shrink(group: Group) -> float:
    """Weight decay: each step multiplies the weights by this."""
    return 1 - group["lr"] * group["weight_decay"]


def adamw8bit(
    weight: Tensor, grad: Tensor, m_codes: Tensor, v_codes: Tensor, m_scale: Tensor, v_scale: Tensor, **numbers: float
) -> Tensor:
    """Decode the moments, take AdamW's step, and encode them again. Codes are (rows, blocks in a row, block size)."""
    m = m_codes.float()
    m.mul_(m.abs()).mul_(m_scale[..., None])
    v = v_codes.float().square_().mul_(v_scale[..., None]).square_()
    new = adamw(weight.reshape(m.shape), grad, m, v, **numbers)
    m_codes.copy_(_encode(m.abs(), 127, m_scale).mul_(m.sign()))
    v_codes.copy_(_encode(v.sqrt_(), 255, v_scale).clamp_(min=1))  # so that no update is divided by a v of nothing
    return new.view(weight.shape)


def _encode(size: Tensor, top: int, scales: Tensor) -> Tensor:
    """Codes up to `top`, such that size ≈ scale · code². Each block's scale goes into `scales`."""
    scale = size.amax(-1, keepdim=True).div_(top**2).clamp_(min=1e-37)
    scales.copy_(scale[..., 0])
    return size.div_(scale).sqrt_().round_()


class AdamW8bit(AdamW):
    """AdamW with one byte for each moment (after arXiv 2110.02861): 2.06 bytes of state a weight, not 8.

    Within a block, m = scale · code · |code| and √v = scale · code², with the scale set by the block's largest value.
    Squared codes are as fine near zero as the paper's table, and take a square root to find, not a search.
    A group with "kind": "embedding" keeps fp32 state, since rare rows need their history.
    """

    def update(self, p: Any, state: State, group: Group) -> None:
        columns = math.prod(p.shape[1:])
        if not state and group.get("kind") != "embedding" and p.numel() >= 4096 and columns >= 80:
            # Blocks lie inside rows. FSDP splits by rows, so the state is the same on any number of ranks.
            block_size = next((size for size in range(128, columns) if columns % size == 0), columns)
            state.update(m=zeros_like(p, torch.int8), v=zeros_like(p, torch.uint8))
            state.update({name: zeros_like(p, columns=columns // block_size) for name in ("m_scale", "v_scale")})
        if "m_scale" not in state:
            return super().update(p, state, group)
        scales = {"m_scale": state["m_scale"], "v_scale": state["v_scale"]}
        whole = {"grad": p.grad, "m_codes": state["m"], "v_codes": state["v"]}
        blocks = {name: local(t).flatten(1).unflatten(1, (state["m_scale"].shape[1], -1)) for name, t in whole.items()}
        self.apply(adamw8bit, p, group, blocks | scales, **self.numbers(state, group))


# Sophia.


def sophia(
    weight: Tensor, grad: Tensor, m: Tensor, h: Tensor, lr: float, shrink: float, beta1: float, rho: float
) -> Tensor:
    m.mul_(beta1).add_(grad * (1 - beta1))
    direction = (m / (h * rho).add_(1e-15)).clamp_(-1, 1)
    return direction.mul_(-lr).add_(weight * shrink)


class Sophia(_RowWise):
    """Sophia-G (arXiv 2305.14342): θ ← θ - lr · clamp(m / (ρ·h), -1, 1), where h estimates the Hessian's diagonal.

    Every ten steps or so, sample labels from the model's own softmax and take the gradient ĝ of their mean loss.
    Over B tokens, B·ĝ² is the Gauss-Newton-Bartlett estimate, and h is its running mean:

        with optimizer.estimating_hessian(tokens=B):
            sampled_loss.backward()
            optimizer.step()  # moves h, and no weight
    """

    hessian_tokens: int | None = None  # B, while estimating

    def __init__(
        self,
        params: Params,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.965, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.1,
        seed: int = 0,
        compiler: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "rho": rho, "weight_decay": weight_decay}, seed, compiler)

    @contextmanager
    def estimating_hessian(self, tokens: int) -> Iterator[None]:
        """`tokens` counts the targets that the loss is a mean over, on all ranks and in all micro-batches."""
        self.hessian_tokens = tokens
        try:
            yield
        finally:
            self.hessian_tokens = None

    def update(self, p: Any, state: State, group: Group) -> None:
        if not state:
            state.update(m=zeros_like(p), h=zeros_like(p), steps=0)
        beta1, beta2 = group["betas"]
        if self.hessian_tokens is not None:
            grad = local(p.grad)
            local(state["h"]).mul_(beta2).addcmul_(grad, grad, value=(1 - beta2) * self.hessian_tokens)
            return
        if state["steps"] == 10 and not any(local(other["h"]).any() for other in self.state.values() if other):
            raise ValueError("ten steps without a Hessian make Sophia mere sign descent; use estimating_hessian")
        tensors = {"grad": p.grad, "m": state["m"], "h": state["h"]}
        self.apply(sophia, p, group, tensors, lr=group["lr"], shrink=_shrink(group), beta1=beta1, rho=group["rho"])

    def count_clipped(self) -> tuple[Tensor, Tensor]:
        """How many of this rank's coordinates the last step clipped, and of how many. Tune ρ for 50 to 90%."""
        states = [(self.state[p], group["rho"]) for group in self.param_groups for p in group["params"]]
        counts = [(local(state["m"]).abs() > rho * local(state["h"]) + 1e-15).sum() for state, rho in states if state]
        clipped = torch.stack(counts).float().sum()
        return clipped, clipped.new_tensor(sum(local(state["m"]).numel() for state, _ in states if state))


# Muon.


def orthogonalize(x: Tensor) -> Tensor:
    """Push the singular values of (..., rows, columns) matrices close to 1, by five Newton-Schulz steps."""
    if x.shape[-2] > x.shape[-1]:  # X·Xᵀ is the smaller for a wide matrix
        return orthogonalize(x.mT).mT
    shape = x.shape
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)  # now no singular value is above 1
    x = x.reshape(-1, *shape[-2:])
    for _ in range(5):  # X ← a·X + (b·A + c·A²)·X with A = X·Xᵀ, which takes each singular value s to a·s + b·s³ + c·s⁵
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.reshape(shape)


def descend(weight: Tensor, grad: Tensor, lr: float, shrink: float) -> Tensor:
    return (grad * -lr).add_(weight * shrink)


class Muon(AdamW):
    """Muon (arXiv 2502.16982): Nesterov momentum, orthogonalized, for hidden matrices, and AdamW for the rest.

    A gradient is mostly a few strong directions. Orthogonalizing it gives every direction the same step.

    Pass `parameter_groups`, whose "kind" says which are hidden, or else hidden matrices alone. For a fused projection,
    give the group "splits", the number of rows in each part: each is a matrix of its own. `dtype` is for the
    Newton-Schulz steps; by default it is bf16 on CUDA, and fp32 elsewhere, where bf16 can be many times slower.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        dtype: torch.dtype | None = None,
        seed: int = 0,
        compiler: Callable[..., Any] | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _RowWise.__init__(self, params, defaults, seed, compiler)
        self.dtype = dtype
        if any(p.ndim < 2 for group in self.param_groups if "kind" not in group for p in group["params"]):
            raise ValueError("Muon cannot tell hidden matrices from embeddings; pass parameter_groups(model, ...)")

    def update_all(self, params: list[Any], group: Group) -> None:
        by_shape: dict[torch.Size, list[Any]] = {}
        for p in params:
            if p.ndim >= 2 and group.get("kind", "hidden") == "hidden":
                by_shape.setdefault(p.shape, []).append(p)
            else:
                self.update(p, self.state[p], group)  # AdamW's
        for shape, alike in by_shape.items():
            # One matrix for each rank, or several if they are small: then their cost is in the calls.
            count = _shard_count(alike[0]) * max(1, 2**22 // shape.numel())
            for start in range(0, len(alike), count):
                self._update_alike(alike[start : start + count], group)

    def _update_alike(self, params: list[Any], group: Group) -> None:
        def orthogonalized(matrices: Tensor) -> Tensor:
            parts = matrices.split(group.get("splits") or matrices.shape[1], dim=1)
            # The factor gives the update the size of AdamW's, so that one learning rate serves both.
            return torch.cat([orthogonalize(x).float() * (0.2 * math.sqrt(max(x.shape[1:]))) for x in parts], dim=1)

        stack = torch.stack([self._nesterov(p, group["momentum"]) for p in params]).flatten(2)  # (count, rows, columns)
        directions = _on_whole_matrices(orthogonalized, stack, params[0])
        shape = local(params[0]).shape
        for p, direction in zip(params, directions, strict=True):
            self.apply(descend, p, group, {"grad": direction.view(shape)}, lr=group["lr"], shrink=_shrink(group))

    def _nesterov(self, p: Any, momentum: float) -> Tensor:
        state = self.state[p]
        if not state:
            state["m"] = zeros_like(p)
        grad = local(p.grad).float()
        average = local(state["m"]).lerp_(grad, 1 - momentum)  # m ← μ·m + (1 - μ)·g
        lookahead = grad.lerp(average, momentum)  # Nesterov: the average as it will be one step from now
        return lookahead.to(self.dtype or (torch.bfloat16 if p.is_cuda else torch.float32))


# Stepping during the backward pass.


class InBackward(NamedTuple):
    norms: list[Tensor]  # of each gradient of the latest backward pass; under FSDP, of this rank's rows
    detach: Callable[[], None]  # undoes step_in_backward


def step_in_backward(optimizer: Optimizer) -> InBackward:
    """Apply and free each gradient as soon as backward has made it, so that they never all exist at once.

    This rules out gradient accumulation and global clipping. A gradient that is not finite counts as zero.
    """
    group_of = {p: i for i, group in enumerate(optimizer.param_groups) for p in group["params"] if p.requires_grad}
    norms: list[Tensor] = []
    stepped: set[Tensor] = set()

    def hook(p: Tensor) -> None:
        if p in stepped or not norms:  # a new pass has begun
            stepped.clear()
            norms.clear()
        stepped.add(p)
        grad = local(p.grad)
        norms.append(torch.linalg.vector_norm(grad).float())
        grad.nan_to_num_().mul_(norms[-1].isfinite().to(grad.dtype))  # an `if` would wait for the GPU
        _step_one(optimizer, optimizer.param_groups[group_of[p]], p)

    hooks = ExitStack()
    for p in group_of:
        hooks.callback(p.register_post_accumulate_grad_hook(hook).remove)
    return InBackward(norms, hooks.close)


def _step_one(optimizer: Optimizer, group: Group, p: Tensor) -> None:
    """Step any optimizer on one parameter, by hiding the others from it."""
    groups = optimizer.param_groups
    optimizer.param_groups = [group | {"params": [p]}]
    try:
        optimizer.step()
    finally:
        optimizer.param_groups = groups
        p.grad = None


def create_state(optimizer: Optimizer) -> None:
    """Make any optimizer allocate its state, so that a checkpoint can be read into it. This disturbs the weights."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.grad = zeros_like(p, p.dtype)
            _step_one(optimizer, group, p)


# Weights in bf16 or int8.


def round_to_bf16(x: Tensor, noise: Tensor) -> Tensor:
    """Round up with the probability that keeps the mean, given `noise` uniform in [0, 65536).

    bf16 is the top half of fp32, so add the noise to the bottom half and cut it off. Rounding to nearest would lose
    every update that is below 1/512 of its weight, which is most of them.
    """
    return ((x.view(torch.int32) + noise) & -65536).view(torch.float32).bfloat16()


def needs_rounding(p: Tensor) -> bool:
    return p.dtype == torch.bfloat16 or hasattr(local(p), "store")


def _stored(p: Tensor) -> Any:
    """This rank's rows as they lie in memory."""
    rows = local(p).detach()
    return getattr(rows, "latent", rows)


def _as_fp32(weight: Any) -> Tensor:
    return weight.dequantize() if hasattr(weight, "store") else weight.float()


def _noise(weight: Tensor, key: str) -> list[Tensor]:
    """16 bits for each row and for each column. They follow from `key`, so replicas and resumed runs draw the same."""
    columns = math.prod(weight.shape[1:])
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(key.encode()))
    draws = torch.randint(65536, (columns + len(weight),), generator=generator, dtype=torch.int32, device=weight.device)
    return [draws[columns:], draws[:columns].view(weight.shape[1:])]


def _update_rows(rule: Rule, weight: Any, noise: list[Tensor], tensors: State, names: list[str], numbers: Any) -> None:
    arguments = tensors | {"grad": tensors["grad"].float()} | {name: numbers[i] for i, name in enumerate(names)}
    new = rule(_as_fp32(weight), **arguments)
    if not noise:
        weight.copy_(new)
        return
    # A number for each row plus one for each column: any two weights get independent noise, from very few draws.
    bits = (noise[0].view(-1, *[1] * (new.ndim - 1)) + noise[1]) & 65535
    if hasattr(weight, "store"):
        weight.store(new, bits / 65536)
    else:
        weight.copy_(round_to_bf16(new, bits))


CHUNK = {"cpu": 2**18}  # weights updated at a time: on a CPU, few enough for the temporaries to stay in cache


def _apply_by_rows(rule: Rule, p: Tensor, tensors: State, numbers: State, noise_key: str, compiled: Any) -> None:
    weight = _stored(p) if p.ndim else _stored(p)[None]  # a scalar is one row
    tensors = {name: local(t).detach() if p.ndim else t.detach()[None] for name, t in tensors.items()}
    update_rows = _update_rows
    values: Any = list(numbers.values())
    chunk = CHUNK.get(p.device.type, 2**26)
    if compiled and not hasattr(weight, "store"):
        update_rows = compiled
        values = torch.tensor(values).to(p.device, non_blocking=True)  # or each learning rate would compile again
        chunk *= 4  # it makes no temporaries
        if weight.is_contiguous():  # in the rule's own shape, or the kernel would divide to find each index
            weight = weight.view(tensors["grad"].shape)
    noise = _noise(weight, noise_key) if needs_rounding(weight) else []
    if 0 < weight.numel() <= chunk:  # cutting a small tensor would cost as much as updating it
        return update_rows(rule, weight, noise, tensors, list(numbers), values)
    count = max(1, chunk // max(1, math.prod(weight.shape[1:])))
    for start in range(0, len(weight), count):
        rows = slice(start, start + count)
        parts = {name: tensor[rows] for name, tensor in tensors.items()}
        update_rows(rule, weight[rows], noise and [noise[0][rows], noise[1]], parts, list(numbers), values)


class Rounded(_RowWise):
    """Lends stochastic rounding to an optimizer that is not ours, by showing it one fp32 copy at a time."""

    def __init__(self, inner: Optimizer, seed: int = 0) -> None:
        super().__init__(inner.param_groups, inner.defaults, seed, None)
        self.inner = inner

    def update(self, p: Any, state: State, group: Group) -> None:
        copy = sharded_like(p, _as_fp32(_stored(p))).detach()
        copy.grad = p.grad.float()
        self.inner.state[copy] = state
        _step_one(self.inner, group, copy)
        del self.inner.state[copy]
        self.apply(lambda _, grad: grad, p, group, {"grad": copy})  # a rule that hands back the copy, to be rounded


# FSDP splits each parameter by rows, and shows it as a DTensor.


def local(tensor: Any) -> Tensor:
    """The rows that this rank holds: all of them, unless FSDP has made the tensor a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def sharded_like(parameter: Any, rows: Tensor) -> Tensor:
    """Declare `rows` to be this rank's share of a tensor that is split like `parameter`, so that it can be saved."""
    if not hasattr(parameter, "to_local"):
        return rows
    whole = torch.empty(len(parameter), *rows.shape[1:], device="meta")
    from_local = type(parameter).from_local
    return from_local(rows, parameter.device_mesh, parameter.placements, shape=whole.shape, stride=whole.stride())


def zeros_like(parameter: Tensor, dtype: torch.dtype = torch.float32, columns: int = 0) -> Tensor:
    shape = (len(local(parameter)), columns) if columns else local(parameter).shape
    return sharded_like(parameter, torch.zeros(shape, dtype=dtype, device=parameter.device))


def _shard_count(parameter: Any) -> int:
    return parameter.device_mesh.size(-1) if hasattr(parameter, "to_local") else 1


def _on_whole_matrices(function: Callable[[Tensor], Tensor], stack: Tensor, like: Any) -> Tensor:
    """function(stack), where each rank holds some rows of every matrix in the stack, and the function needs them all.

    The ranks trade, so that each has all the rows of some matrices. Each does its share of the work, and they trade
    back. Zeros fill up the last rank's rows and matrices.
    """
    ranks = _shard_count(like)
    if ranks == 1:
        return function(stack)

    def trade(parts: Tensor) -> Tensor:
        """Send parts[i] to rank i, and return what each rank sent."""
        received = torch.empty(parts.shape, dtype=parts.dtype, device=parts.device)
        dist.all_to_all_single(received, parts.contiguous(), group=like.device_mesh.get_all_groups()[-1])
        return received

    count, my_rows, _ = stack.shape
    rows = math.ceil(len(like) / ranks)
    padded = F.pad(stack, (0, 0, 0, rows - my_rows, 0, -count % ranks))
    shards = trade(padded.unflatten(0, (ranks, -1)))  # (ranks, my matrices, rows, columns)
    whole = shards.transpose(0, 1).flatten(1, 2)[:, : len(like)]  # (my matrices, all rows, columns)
    result = F.pad(function(whole), (0, 0, 0, ranks * rows - len(like)))
    return trade(result.unflatten(1, (ranks, rows)).transpose(0, 1)).flatten(0, 1)[:count, :my_rows]


# An optimizer by its name.

OURS = {"adamw": AdamW, "adamw8bit": AdamW8bit, "sophia": Sophia, "muon": Muon}
ALIASES = {"bnb_adamw8bit": "bitsandbytes.optim.AdamW8bit", "bnb_paged_adamw": "bitsandbytes.optim.PagedAdamW"}
UNUSABLE = {
    "torch.optim.LBFGS": "needs a closure",
    "torch.optim.SparseAdam": "needs sparse gradients",
    "torch.optim.Optimizer": "is abstract",
    "torch.optim.Muon": "takes matrices only; use muon",
}


def build_optimizer(
    name: str, groups: list[Group], seed: int = 0, compiler: Callable[..., Any] | None = None, **options: Any
) -> Optimizer:
    """One of ours by its short name, a class of this file, or one of torch.optim or bitsandbytes.optim by its path.

    Of `options` (lr, betas, eps, momentum, rho), each class gets those that it takes and that are not None.
    """
    kind: Any = optimizer_class(name)
    is_rounded = any(needs_rounding(p) for group in groups for p in group["params"])
    options = {key: value for key, value in options.items() if value is not None and takes(kind, key)}
    if "betas" in options and isinstance(own := inspect.signature(kind).parameters["betas"].default, tuple):
        if len(options["betas"]) > len(own):
            raise ValueError(f"{name} takes {len(own)} betas, not {len(options['betas'])}")
        options["betas"] = (*options["betas"], *own[len(options["betas"]) :])  # AdEMAMix keeps its own third
    if kind is AdamW and not is_rounded:
        return torch.optim.AdamW(groups, fused=True, **options)
    if issubclass(kind, _RowWise):
        return kind(groups, seed=seed, compiler=compiler, **options)
    if not takes(kind, "weight_decay") and any(group["weight_decay"] for group in groups):
        raise ValueError(f"{name} has no weight decay; set it to 0")
    optimizer = kind(groups, **options)
    if _shard_count(groups[0]["params"][0]) > 1 and not _works_on_shards(kind, options, groups[0]):
        raise ValueError(f"{name} cannot step weights that are split between ranks; use one process, or adamw8bit")
    return Rounded(optimizer, seed) if is_rounded else optimizer


def optimizer_class(name: str) -> type[Optimizer]:
    if name in UNUSABLE:
        raise ValueError(f"{name} {UNUSABLE[name]}")
    path = ALIASES.get(name, name)
    package = "bitsandbytes.optim" if path.startswith("bitsandbytes.") else "torch.optim"
    try:
        theirs = _classes_in(vars(importlib.import_module(package)))
    except ImportError:
        raise ValueError(f"{name} needs bitsandbytes: run `pip install bitsandbytes`") from None
    classes = OURS | added_classes() | {f"{package}.{short}": kind for short, kind in theirs.items()}
    if path not in classes:
        known = ", ".join([*OURS, *ALIASES, *added_classes(), "torch.optim.NAME", "bitsandbytes.optim.NAME"])
        (nearest,) = difflib.get_close_matches(name, [*classes, *ALIASES], n=1, cutoff=0)
        raise ValueError(f"the optimizer is one of {known}, not {name!r}; did you mean {nearest}?")
    return classes[path]


def added_classes() -> dict[str, type[Optimizer]]:
    """The optimizers that someone has written or imported into this file."""
    ours = (Optimizer, _RowWise, Rounded, *OURS.values())
    return {name: kind for name, kind in _classes_in(globals()).items() if kind not in ours}


def _classes_in(members: dict[str, Any]) -> dict[str, type[Optimizer]]:
    return {name: kind for name, kind in members.items() if isinstance(kind, type) and issubclass(kind, Optimizer)}


def takes(kind: type[Optimizer], option: str) -> bool:
    is_false_friend = (kind.__name__, option) in (("Adadelta", "rho"), ("Adafactor", "eps"))  # means something else
    return option in inspect.signature(kind).parameters and not is_false_friend


def _works_on_shards(kind: Any, options: State, group: Group) -> bool:
    """A rule that is not element-wise may not. So step a small matrix, whole and in uneven shards, and compare."""
    from torch.distributed.tensor import distribute_tensor

    like = group["params"][0]
    start = torch.arange(32.0 * _shard_count(like) - 8, device=like.device).sin().view(-1, 8)
    split = nn.Parameter(distribute_tensor(start.clone(), like.device_mesh, like.placements))
    whole = nn.Parameter(start)
    try:
        for p in (whole, split):
            optimizer = kind([group | {"params": [p], "lr": 0.1}], **options)
            for _ in range(2):
                p.grad = p.detach().exp()
                optimizer.step()
    except (RuntimeError, AssertionError):  # how DTensor refuses an operator
        return False
    # State that is still to be summed over the ranks cannot be saved.
    is_partial = any(way.is_partial() for t in optimizer.state[split].values() for way in getattr(t, "placements", ()))
    return not is_partial and torch.allclose(split.full_tensor(), whole, atol=1e-5)  # type: ignore[attr-defined]
