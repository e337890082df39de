"""Optimizers that make big models fit, and learning-rate schedules. This file works when copied alone.

    model = nn.Sequential(nn.Embedding(100, 128), nn.Linear(128, 128), nn.Linear(128, 100))
    optimizer = AdamW8bit(parameter_groups(model, weight_decay=0.1), lr=1e-3)
    step_in_backward(optimizer)  # optional: from here on, backward() is the whole step
    model(torch.tensor([1, 2])).sum().backward()

Each optimizer is a rule: a plain function from fp32 weights to new fp32 weights. Its class keeps the state and calls
`apply`, which does the rest for all of them. It takes this rank's rows under FSDP, works on a few rows at a time, and
rounds the result stochastically if the weights are stored in bf16 or int8, so that they need no fp32 master copy.

Any optimizer class that is added to this file can be chosen by its name: --optim.name Lion.
"""

import difflib
import importlib
import inspect
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

Group = dict[str, Any]
State = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group]
ALIASES = {"bnb_adamw8bit": "bitsandbytes.optim.AdamW8bit", "bnb_paged_adamw": "bitsandbytes.optim.PagedAdamW"}
CHUNK = {"cpu": 2**18}  # weights updated at a time: on a CPU, few enough for the temporaries to stay in cache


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
    if step < warmup:
        return (step + 1) / warmup
    stable_until = max(warmup, steps - in_steps(decay, steps))
    start = {"constant": steps, "cosine": warmup, "polynomial": warmup, "wsd": stable_until}[name]
    progress = min(1, max(0, step - start) / max(1, steps - start))  # through the decay, from 0 to 1
    if name == "cosine" or (name == "wsd" and tail == "cosine"):
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2
    return final + (1 - final) * (1 - progress) ** (power if name == "polynomial" else 1)


def in_steps(length: float, steps: int) -> float:
    """A float up to 1.0 is a fraction of the run. Any other number counts steps."""
    return round(length * steps) if isinstance(length, float) and length <= 1 else length


def parameter_groups(model: nn.Module, weight_decay: float) -> list[Group]:
    """The trainable parameters by their "kind": hidden, embedding, head or vector. Vectors do not decay."""
    kinds: dict[Tensor | None, str] = {_head_weight(model): "head"}
    kinds |= {module.weight: "embedding" for module in model.modules() if isinstance(module, nn.Embedding)}
    groups: dict[str, Group] = {}
    for p in model.parameters():
        if p.requires_grad:
            kind = kinds.get(p, "hidden" if p.ndim > 1 else "vector")
            decay = 0.0 if kind == "vector" else weight_decay
            groups.setdefault(kind, {"params": [], "kind": kind, "weight_decay": decay})["params"].append(p)
    return list(groups.values())


def _head_weight(model: Any) -> Tensor | None:
    """What the model calls its head_weight, or else its last linear layer's, if that is shaped like an embedding."""
    if hasattr(model, "head_weight"):
        return model.head_weight
    linears = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    shapes = [module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)]
    return linears[-1] if linears and linears[-1].shape in shapes else None


class _RowWise(Optimizer):
    """What our optimizers share. `compiler` is torch.compile or the like, to fuse each rule into one kernel."""

    compiled_update: Callable[..., None] | None = None

    def __init__(self, params: Params, defaults: Group, seed: int, compiler: Callable[..., Any] | None) -> None:
        if not all(0 <= beta < 1 for beta in defaults.get("betas", ())) or defaults["lr"] < 0:
            raise ValueError("lr must not be negative, and betas must be at least 0 and below 1")
        super().__init__(params, defaults | {"seed": seed})
        if compiler:
            self.compiled_update = compiler(_update_rows, dynamic=True)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            self.update_all([p for p in group["params"] if p.grad is not None], group)
        return loss

    def update_all(self, params: list[Any], group: Group) -> None:
        for p in params:
            self.update(p, p.grad, self.state[p], group)

    def update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        raise NotImplementedError

    def apply(
        self, rule: Callable[..., Tensor], p: Tensor, group: Group, tensors: list[Tensor], numbers: list[float]
    ) -> None:
        """p ← rule(p, *tensors, numbers), and count the step. The rule may change the tensors, which are its state."""
        state = self.state[p]
        state["steps"] = state.get("steps", 0) + 1
        _apply_by_rows(rule, p, tensors, numbers, f"{group['seed']} {state['steps']}", self.compiled_update)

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


def _adamw(weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, numbers: Any) -> Tensor:
    shrink, step_size, beta1, beta2, eps = numbers
    m.mul_(beta1).add_(grad * (1 - beta1))  # m ← β₁·m + (1 - β₁)·g
    v.mul_(beta2).add_(grad.square().mul_(1 - beta2))  # v ← β₂·v + (1 - β₂)·g²
    direction = m / v.sqrt().add_(eps)
    return direction.mul_(-step_size).add_(weight * shrink)  # θ ← (1 - lr·decay)·θ - lr·m / (√v + ε)


def _adamw_numbers(state: State, group: Group) -> list[float]:
    """m and v start at zero, so they are too small at first. The correction is folded into the step size and ε."""
    beta1, beta2 = group["betas"]
    step = state.get("steps", 0) + 1
    m_bias = 1 - beta1**step
    root_bias = math.sqrt(1 - beta2**step)
    shrink = 1 - group["lr"] * group["weight_decay"]
    return [shrink, group["lr"] * root_bias / m_bias, beta1, beta2, group["eps"] * root_bias]


def _step_adamw(optimizer: _RowWise, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
    if "m" not in state:
        state.update(m=zeros_like(p), v=zeros_like(p))
    optimizer.apply(_adamw, p, group, [grad, state["m"], state["v"]], _adamw_numbers(state, group))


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

    def update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        _step_adamw(self, p, grad, state, group)


class AdamW8bit(AdamW):
    """AdamW with one byte for each moment (after arXiv 2110.02861): 2.06 bytes of state a weight, not 8.

    Within a block, m = scale · code · |code| and √v = scale · code², with the scale set by the block's largest value.
    Squared codes are as fine near zero as the paper's table, and take a square root to find, not a search.
    A group with "kind": "embedding" keeps fp32 state, since rare rows need their history.
    """

    def update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        if not state and group.get("kind") != "embedding" and block_size(p.shape):
            count = math.prod(p.shape[1:]) // block_size(p.shape)
            state.update(m=zeros_like(p, torch.int8), v=zeros_like(p, torch.uint8))
            state.update(m_scale=zeros_like(p, columns=count), v_scale=zeros_like(p, columns=count))
        if "m_scale" not in state:
            _step_adamw(self, p, grad, state, group)
            return
        count = state["m_scale"].shape[1]
        blocks = [local(t).flatten(1).unflatten(1, (count, -1)) for t in (grad, state["m"], state["v"])]
        self.apply(_adamw8bit, p, group, [*blocks, state["m_scale"], state["v_scale"]], _adamw_numbers(state, group))


def _adamw8bit(
    weight: Tensor, grad: Tensor, m_codes: Tensor, v_codes: Tensor, m_scale: Tensor, v_scale: Tensor, numbers: Any
) -> Tensor:
    """Decode the moments, take AdamW's step, and encode them again. Codes are (rows, blocks in a row, block size)."""
    m = m_codes.float()
    m.mul_(m.abs()).mul_(m_scale[..., None])
    v = v_codes.float()
    v.square_().mul_(v_scale[..., None]).square_()
    new = _adamw(weight.reshape(m.shape), grad, m, v, numbers)
    m_codes.copy_(_encode(m.abs(), 127, m_scale).mul_(m.sign()))
    v_codes.copy_(_encode(v.sqrt_(), 255, v_scale).clamp_(min=1))  # so that no update is divided by a v of nothing
    return new.view(weight.shape)


def _encode(size: Tensor, top: int, scales: Tensor) -> Tensor:
    """Codes up to `top`, such that size ≈ scale · code². Each block's scale goes into `scales`."""
    scale = size.amax(-1, keepdim=True).div_(top**2).clamp_(min=1e-37)
    scales.copy_(scale[..., 0])
    return size.div_(scale).sqrt_().round_()


def block_size(shape: torch.Size) -> int:
    """How many neighbours share a scale in AdamW8bit, or 0 if the tensor is too small or too narrow to be worth it.

    Blocks lie inside rows. FSDP splits by rows, so the state is the same on any number of ranks.
    """
    columns = math.prod(shape[1:])
    if shape.numel() < 4096 or columns < 80:
        return 0
    return next((size for size in range(128, columns) if columns % size == 0), columns)


# Sophia.


def _sophia(weight: Tensor, grad: Tensor, m: Tensor, h: Tensor, numbers: Any) -> Tensor:
    shrink, lr, beta1, rho = numbers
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
    has_estimated = False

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
        self.has_estimated = True
        try:
            yield
        finally:
            self.hessian_tokens = None

    def update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        if not state:
            state.update(m=zeros_like(p), h=zeros_like(p), steps=0)
        beta1, beta2 = group["betas"]
        h = local(state["h"])
        if self.hessian_tokens is not None:
            h.mul_(beta2).addcmul_(local(grad), local(grad), value=(1 - beta2) * self.hessian_tokens)
            return
        if state["steps"] == 10 and not self.has_estimated and not h.any():
            warnings.warn("Sophia has no Hessian, which makes it sign descent; see estimating_hessian", stacklevel=1)
        shrink = 1 - group["lr"] * group["weight_decay"]
        self.apply(_sophia, p, group, [grad, state["m"], state["h"]], [shrink, group["lr"], beta1, group["rho"]])

    def count_clipped(self) -> tuple[Tensor, Tensor]:
        """How many of this rank's coordinates the last step clipped, and of how many. Tune ρ for 50 to 90%."""
        counts = []
        total = 0
        for group in self.param_groups:
            for state in (self.state[p] for p in group["params"] if p in self.state):
                is_clipped = local(state["m"]).abs() > group["rho"] * local(state["h"]) + 1e-15
                counts.append(is_clipped.sum())
                total += is_clipped.numel()
        clipped = torch.stack(counts).float().sum()
        return clipped, clipped.new_tensor(total)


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


def _descend(weight: Tensor, direction: Tensor, numbers: Any) -> Tensor:
    shrink, lr = numbers
    return (direction * -lr).add_(weight * shrink)


class Muon(_RowWise):
    """Muon (arXiv 2502.16982): Nesterov momentum, orthogonalized, for hidden matrices, and AdamW for the rest.

    A gradient is mostly a few strong directions. Orthogonalizing it gives every direction the same step.

    Pass the groups of `parameter_groups`: a group is left to AdamW if its "kind" is not "hidden". For a fused
    projection, give the group "splits", the number of rows in each part: each is a matrix of its own. `dtype` is for
    the Newton-Schulz steps; by default it is bf16 on CUDA, and fp32 elsewhere, where bf16 can be many times slower.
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
        super().__init__(params, defaults, seed, compiler)
        self.dtype = dtype
        if not any("kind" in group for group in self.param_groups):
            warnings.warn("Muon will orthogonalize embeddings too; pass parameter_groups(model, ...)", stacklevel=2)

    def update_all(self, params: list[Any], group: Group) -> None:
        by_shape: dict[torch.Size, list[Any]] = {}
        for p in params:
            if p.ndim >= 2 and group.get("kind", "hidden") == "hidden":
                by_shape.setdefault(p.shape, []).append(p)
            else:
                _step_adamw(self, p, p.grad, self.state[p], group)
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
        shrink = 1 - group["lr"] * group["weight_decay"]
        for p, direction in zip(params, directions, strict=True):
            self.apply(_descend, p, group, [direction.view(local(p).shape)], [shrink, group["lr"]])

    def _nesterov(self, p: Any, momentum: float) -> Tensor:
        state = self.state[p]
        if not state:
            state["m"] = zeros_like(p)
        grad = local(p.grad).float()
        average = local(state["m"])
        average.lerp_(grad, 1 - momentum)  # m ← μ·m + (1 - μ)·g
        lookahead = grad.lerp(average, momentum)  # Nesterov: the average as it will be one step from now
        return lookahead.to(self.dtype or (torch.bfloat16 if p.is_cuda else torch.float32))


# Stepping during the backward pass.


class GradientNorms(list[Tensor]):
    """The norm of each gradient of the latest backward pass; under FSDP, of this rank's rows."""

    hooks: list[Any]

    @property
    def norms(self) -> list[Tensor]:
        return self

    def detach(self) -> None:
        """Undo `step_in_backward`."""
        for hook in self.hooks:
            hook.remove()


def step_in_backward(optimizer: Optimizer) -> GradientNorms:
    """Apply and free each gradient as soon as backward has made it, so that they never all exist at once.

    This rules out gradient accumulation and global clipping. To go back, call `detach()` on the result.
    """
    norms = GradientNorms()
    group_of = {p: i for i, group in enumerate(optimizer.param_groups) for p in group["params"]}
    stepped: set[Tensor] = set()

    def hook(p: Tensor) -> None:
        if p in stepped or not norms:  # a new pass has begun
            stepped.clear()
            norms.clear()
        stepped.add(p)
        norms.append(torch.linalg.vector_norm(local(p.grad)).float())
        _step_one(optimizer, optimizer.param_groups[group_of[p]], p)

    norms.hooks = [p.register_post_accumulate_grad_hook(hook) for p in group_of]
    return norms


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


# Weights in bf16 or int8. An int8 weight is one of quant.py's, known here by its method `store`.


def round_to_bf16(x: Tensor, noise: Tensor) -> Tensor:
    """Round up with the probability that keeps the mean, given `noise` uniform in [0, 65536).

    bf16 is the top half of fp32, so add the noise to the bottom half and cut it off. Rounding to nearest would lose
    every update that is below 1/512 of its weight, which is most of them.
    """
    return ((x.view(torch.int32) + noise) & -65536).view(torch.float32).bfloat16()


def needs_rounding(p: Tensor) -> bool:
    return p.dtype == torch.bfloat16 or hasattr(local(p), "store")


def _stored(p: Tensor) -> Any:
    """This rank's rows as they lie in memory: for a tensor subclass that wraps floats, those."""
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


def _update_rows(rule: Callable[..., Tensor], weight: Any, noise: list[Tensor], grad: Tensor, *rest: Any) -> None:
    new = rule(_as_fp32(weight), grad.float(), *rest)
    if not noise:
        weight.copy_(new)
        return
    # A number for each row plus one for each column: any two weights get independent noise, from very few draws.
    bits = (noise[0].view(-1, *[1] * (new.ndim - 1)) + noise[1]) & 65535
    if hasattr(weight, "store"):
        weight.store(new, bits / 65536)
    else:
        weight.copy_(round_to_bf16(new, bits))


def _apply_by_rows(
    rule: Callable[..., Tensor],
    p: Tensor,
    tensors: list[Tensor],
    numbers: Any,
    noise_key: str,
    compiled_update: Callable[..., None] | None,
) -> None:
    weight = _stored(p)
    tensors = [local(tensor).detach() for tensor in tensors]
    if p.ndim == 0:  # a scalar is one row
        weight = weight[None]
        tensors = [tensor.view(1) for tensor in tensors]
    update_rows: Callable[..., None] = _update_rows
    chunk = CHUNK.get(p.device.type, 2**26)
    if compiled_update and not hasattr(weight, "store"):
        update_rows = compiled_update
        chunk *= 4  # it makes no temporaries
        numbers = torch.tensor(numbers).to(p.device, non_blocking=True)  # or each learning rate would compile again
        if weight.is_contiguous():  # in the rule's own shape, or the kernel would divide to find each index
            weight = weight.view(tensors[0].shape)
    noise = _noise(weight, noise_key) if needs_rounding(weight) else []
    if 0 < weight.numel() <= chunk:  # cutting a small tensor would cost as much as updating it
        update_rows(rule, weight, noise, *tensors, numbers)
        return
    count = max(1, chunk // max(1, math.prod(weight.shape[1:])))
    for start in range(0, len(weight), count):
        rows = slice(start, start + count)
        rows_noise = [noise[0][rows], noise[1]] if noise else []
        update_rows(rule, weight[rows], rows_noise, *(tensor[rows] for tensor in tensors), numbers)


class Rounded(_RowWise):
    """Lends stochastic rounding to an optimizer that is not ours, by showing it one fp32 copy at a time."""

    def __init__(self, inner: Optimizer, seed: int = 0) -> None:
        super().__init__(inner.param_groups, inner.defaults, seed, None)
        self.inner = inner

    def update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        copy = sharded_like(p, _as_fp32(_stored(p))).detach()
        copy.grad = grad.float()
        self.inner.state[copy] = state
        _step_one(self.inner, group, copy)
        del self.inner.state[copy]
        self.apply(lambda _weight, new, _numbers: new, p, group, [copy], [])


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
        dist.all_to_all_single(
            received, parts.contiguous(), group=like.device_mesh.get_group(like.device_mesh.ndim - 1)
        )
        return received

    count, my_rows, _ = stack.shape
    rows = math.ceil(len(like) / ranks)
    padded = F.pad(stack, (0, 0, 0, rows - my_rows, 0, -count % ranks))
    shards = trade(padded.unflatten(0, (ranks, -1)))  # (ranks, my matrices, rows, columns)
    whole = shards.transpose(0, 1).flatten(1, 2)[:, : len(like)]  # (my matrices, all rows, columns)
    result = F.pad(function(whole), (0, 0, 0, ranks * rows - len(like)))
    return trade(result.unflatten(1, (ranks, rows)).transpose(0, 1)).flatten(0, 1)[:count, :my_rows]


# An optimizer by its name.


def build_optimizer(
    name: str, groups: list[Group], seed: int = 0, compiler: Callable[..., Any] | None = None, **options: Any
) -> Optimizer:
    """One of ours by its short name, a class of this file, or one of torch.optim or bitsandbytes.optim by its path.

    Of `options` (lr, betas, eps, momentum, rho), each class gets those that it takes and that are not None.
    """
    is_rounded = any(needs_rounding(p) for group in groups for p in group["params"])
    kind: Any = optimizer_class(name)
    options = {key: value for key, value in options.items() if value is not None and takes(kind, key)}
    if kind is AdamW and not is_rounded:
        return torch.optim.AdamW(groups, fused=True, **options)
    if "betas" in options:
        options["betas"] = _all_betas(kind, options["betas"])
    if issubclass(kind, _RowWise):
        return kind(groups, seed=seed, compiler=compiler, **options)
    if not takes(kind, "weight_decay") and any(group["weight_decay"] for group in groups):
        raise ValueError(f"{name} has no weight decay; set it to 0")
    try:
        optimizer = kind(groups, **options)
    except ValueError as error:
        raise ValueError(f"{name} refuses these settings: {error}") from None
    return Rounded(optimizer, seed) if is_rounded else optimizer


def takes(kind: type[Optimizer], option: str) -> bool:
    is_false_friend = (kind.__name__, option) in (("Adadelta", "rho"), ("Adafactor", "eps"))  # means something else
    return option in inspect.signature(kind).parameters and not is_false_friend


def _all_betas(kind: type[Optimizer], betas: tuple[float, ...]) -> tuple[float, ...]:
    """A class with more than two, such as AdEMAMix, keeps its own for those that are not given."""
    own = inspect.signature(kind).parameters["betas"].default
    if not isinstance(own, tuple):
        return tuple(betas)
    if len(betas) > len(own):
        raise ValueError(f"optim.betas must be {len(own)} numbers for {kind.__name__}")
    return (*betas, *own[len(betas) :])


def _classes_in(members: dict[str, Any]) -> dict[str, type[Optimizer]]:
    return {name: kind for name, kind in members.items() if isinstance(kind, type) and issubclass(kind, Optimizer)}


def added_classes() -> dict[str, type[Optimizer]]:
    """The optimizers that someone has written or imported into this file."""
    ours = (Optimizer, _RowWise, Rounded, AdamW, AdamW8bit, Sophia, Muon)
    return {name: kind for name, kind in _classes_in(globals()).items() if kind not in ours}


def optimizer_class(name: str) -> type[Optimizer]:
    here = {"adamw": AdamW, "adamw8bit": AdamW8bit, "sophia": Sophia, "muon": Muon} | added_classes()
    if name in here:
        return here[name]
    package, _, short = ALIASES.get(name, name).rpartition(".")
    if package not in ("torch.optim", "bitsandbytes.optim"):
        known = ", ".join([*here, *ALIASES])
        raise ValueError(f"{name!r} is not in torch.optim or bitsandbytes.optim, nor one of {known}")
    try:
        classes = _classes_in(vars(importlib.import_module(package)))
    except ImportError:
        raise ValueError(f"{name} needs bitsandbytes: run `pip install bitsandbytes`") from None
    unusable = {
        "LBFGS": "needs a closure",
        "SparseAdam": "needs sparse gradients",
        "Optimizer": "is abstract",
        "Muon": "takes matrices only; use muon",
    }
    if short in unusable:
        raise ValueError(f"{name} {unusable[short]}")
    if short not in classes:
        (nearest,) = difflib.get_close_matches(short, classes, n=1, cutoff=0)
        raise ValueError(f"there is no {name}; did you mean {package}.{nearest}?")
    return classes[short]
