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

import importlib
import inspect
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Group = dict[str, Any]
State = dict[str, Any]
Betas = tuple[float, float]


def automatic_lr(optimizer: str, width: int, tokens_per_step: float, steps: int) -> float:
    """The peak rate of a new model's hidden matrices.

    Each output sums `width` updates that agree, so a wider model needs a smaller rate (arXiv 2203.03466). A larger
    batch has less noise and bears a larger one, up to a point, and a longer run has the time for a smaller one.
    """
    scale = {"muon": 1.2, "sophia": 0.15}.get(optimizer, 0.45)  # the last is AdamW's
    haste = min(32, tokens_per_step / max(steps, 50))
    return float(f"{scale / width * haste**0.25:.2g}")


def automatic_warmup(optimizer: str, steps: int) -> float:
    """5% of the run. Without Muon, a model of several layers ends far worse unless it gets about 200 steps."""
    needed = 0 if optimizer == "muon" else min(200, round(0.4 * steps))
    return needed if needed > 0.05 * steps else 0.05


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
    stable = stable_until(steps, warmup, decay)
    warmup = in_steps(warmup, steps)
    decay_starts = {"constant": steps, "cosine": warmup, "linear": warmup, "polynomial": warmup, "wsd": stable}
    if name not in decay_starts or tail not in ("linear", "cosine"):
        raise ValueError(f"a schedule is {', '.join(decay_starts)}, with a linear or cosine tail; not {name}, {tail}")
    if step < warmup:
        return (step + 1) / warmup
    progress = min(1, max(0, step - decay_starts[name]) / max(1, steps - decay_starts[name]))  # from 0 to 1
    if name == "cosine" or (name == "wsd" and tail == "cosine"):
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2
    return final + (1 - final) * (1 - progress) ** (power if name == "polynomial" else 1)


def stable_until(steps: int, warmup: float, decay: float) -> float:
    return max(in_steps(warmup, steps), steps - in_steps(decay, steps))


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
    special = {head: "head"} | dict.fromkeys(embeddings, "embedding")
    kinds: dict[str, list[Tensor]] = {}
    for p in (p for p in model.parameters() if p.requires_grad):
        kinds.setdefault(special.get(p, "hidden" if p.ndim > 1 else "vector"), []).append(p)
    return [{"params": kinds[kind], "kind": kind, "weight_decay": weight_decay * (kind != "vector")} for kind in kinds]


class _RowWise(Optimizer):
    update: Callable[[Any, State, Group], None]  # each of our optimizers has its own: the step of one parameter
    compiled: Callable[..., None] | None = None  # also in a copy or a pickle, from which torch drops our attributes

    def __init__(self, params: Any, defaults: Group, seed: int, compiler: Any) -> None:
        if not all(0 <= beta < 1 for beta in defaults.get("betas", ())) or defaults["lr"] < 0:
            raise ValueError("lr must not be negative, and betas must be at least 0 and below 1")
        super().__init__(params, defaults | {"seed": seed})  # of the stochastic rounding
        self.compiled = compiler(_update_rows, dynamic=True) if compiler else None  # torch.compile fuses each rule

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            self.update_all([p for p in group["params"] if p.grad is not None], group)
        return loss

    def update_all(self, params: list[Any], group: Group) -> None:
        for p in params:
            self.update(p, self.state[p], group)

    def apply(self, rule: Callable[..., Tensor], p: Tensor, group: Group, tensors: State, **numbers: float) -> None:
        """p ← rule(p, **tensors, **numbers), and count the step. The rule updates its state in place."""
        numbers["shrink"] = 1 - group["lr"] * group["weight_decay"]  # weight decay: every rule multiplies p by this
        steps = self.state[p]["steps"] = self.state[p].get("steps", 0) + 1
        _apply_by_rows(rule, p, tensors, numbers, f"{group['seed']} {steps}", self.compiled)

    def load_state_dict(self, state_dict: State) -> None:
        """As torch's, but state keeps its dtype: torch would cast it to that of the parameter."""
        super().load_state_dict(state_dict | {"state": {}})
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for p, index in zip(group["params"], saved["params"], strict=True):
                for key, value in state_dict["state"].get(index, {}).items():
                    self.state[p][key] = value.to(p.device, copy=True) if isinstance(value, Tensor) else value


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
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        seed: int = 0,
        compiler: Any = None,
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
        return {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": group["eps"] * root_bias}


def adamw8bit(
    weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, m_scale: Tensor, v_scale: Tensor, **numbers: float
) -> Tensor:
    """Decode the moments, take AdamW's step, and encode them again. m and v are (rows, blocks in a row, block size)."""
    m_float = m.float()
    m_float.mul_(m_float.abs()).mul_(m_scale)
    v_float = v.float().square_().mul_(v_scale).square_()
    new = adamw(weight.reshape(m.shape), grad, m_float, v_float, **numbers)
    m.copy_(_encode(m_float.abs(), 127, m_scale).mul_(m_float.sign()))
    v.copy_(_encode(v_float.sqrt_(), 255, v_scale).clamp_(min=1))  # so that no update is divided by a v of nothing
    return new.view(weight.shape)


def _encode(size: Tensor, top: int, scales: Tensor) -> Tensor:
    """Codes up to `top`, such that size ≈ scale · code². Each block's scale goes into `scales`."""
    scales.copy_(size.amax(-1, keepdim=True).div_(top**2).clamp_(min=1e-37))
    return size.div_(scales).sqrt_().round_()


class AdamW8bit(AdamW):
    """AdamW with one byte for each moment (after arXiv 2110.02861): 2.06 bytes of state a weight, not 8.

    Within a block, m = scale · code · |code| and √v = scale · code², with the scale set by the block's largest value.
    Squared codes are as fine near zero as the paper's table, and take a square root to find, not a search.
    A group with "kind": "embedding" keeps fp32 state, since rare rows need their history.
    """

    def update(self, p: Any, state: State, group: Group) -> None:
        columns = math.prod(p.shape[1:])
        if group.get("kind") == "embedding" or p.numel() < 4096 or columns < 80:
            return super().update(p, state, group)
        if not state:
            # Blocks lie inside rows. FSDP splits by rows, so the state is the same on any number of ranks.
            blocks = columns // next((size for size in range(128, columns) if columns % size == 0), columns)
            state.update(m=zeros_like(p, torch.int8), v=zeros_like(p, torch.uint8))
            state.update(m_scale=zeros_like(p, columns=blocks), v_scale=zeros_like(p, columns=blocks))
        whole = {"grad": p.grad} | {name: state[name] for name in ("m", "v", "m_scale", "v_scale")}
        tensors = {name: local(t).flatten(1).unflatten(1, (state["m_scale"].shape[1], -1)) for name, t in whole.items()}
        self.apply(adamw8bit, p, group, tensors, **self.numbers(state, group))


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
    Over B tokens, on all ranks and in all micro-batches, B·ĝ² is the Gauss-Newton-Bartlett estimate, and h its mean:

        with optimizer.estimating_hessian(tokens=B):
            sampled_loss.backward()
            optimizer.step()  # moves h, and no weight
    """

    hessian_tokens: int | None = None  # B, while estimating

    def __init__(
        self,
        params: Any,
        lr: float = 1e-4,
        betas: Betas = (0.965, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.1,
        seed: int = 0,
        compiler: Any = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "rho": rho, "weight_decay": weight_decay}, seed, compiler)

    @contextmanager
    def estimating_hessian(self, tokens: int) -> Iterator[None]:
        self.hessian_tokens = tokens
        try:
            yield
        finally:
            self.hessian_tokens = None

    def update(self, p: Any, state: State, group: Group) -> None:
        if not state:
            state.update(m=zeros_like(p), h=zeros_like(p), steps=0)
        beta1, beta2 = group["betas"]
        if self.hessian_tokens is not None:  # h ← β₂·h + (1 - β₂)·B·ĝ²
            grad = local(p.grad)
            local(state["h"]).mul_(beta2).addcmul_(grad, grad, value=(1 - beta2) * self.hessian_tokens)
        elif state["steps"] == 10 and not any(local(other["h"]).any() for other in self.state.values() if other):
            raise ValueError("ten steps without a Hessian make Sophia mere sign descent; use estimating_hessian")
        else:
            tensors = {"grad": p.grad, "m": state["m"], "h": state["h"]}
            self.apply(sophia, p, group, tensors, lr=group["lr"], beta1=beta1, rho=group["rho"])

    def count_clipped(self) -> tuple[Any, Tensor]:
        """How many of this rank's coordinates the last step clipped, and of how many. Tune ρ for 50 to 90%."""
        states = [(self.state[p], group["rho"]) for group in self.param_groups for p in group["params"]]
        counts = [(local(state["m"]).abs() > rho * local(state["h"]) + 1e-15).sum() for state, rho in states if state]
        return sum(counts), counts[0].new_tensor(sum(local(state["m"]).numel() for state, _ in states if state))


# Muon.


def orthogonalize(x: Tensor) -> Tensor:
    """Push the singular values of (count, rows, columns) matrices close to 1, by five Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:  # X·Xᵀ is the smaller for a wide matrix
        return orthogonalize(x.mT).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)  # now no singular value is above 1
    for _ in range(5):  # X ← a·X + (b·A + c·A²)·X with A = X·Xᵀ, which takes each singular value s to a·s + b·s³ + c·s⁵
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


def descend(weight: Tensor, grad: Tensor, lr: float, shrink: float) -> Tensor:
    return (grad * -lr).add_(weight * shrink)


class Muon(AdamW):
    """Muon (arXiv 2502.16982): Nesterov momentum, orthogonalized, for hidden matrices, and AdamW for the rest.

    A gradient is mostly a few strong directions. Orthogonalizing it gives every direction the same step.
    Pass `parameter_groups`, whose "kind" says which are hidden, or else hidden matrices alone.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0.95,
        betas: Betas = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        seed: int = 0,
        compiler: Any = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _RowWise.__init__(self, params, defaults, seed, compiler)
        if any(
            p.ndim < 2
            for group in self.param_groups
            if group.get("kind", "hidden") == "hidden"
            for p in group["params"]
        ):
            raise ValueError("Muon cannot tell hidden matrices from embeddings; pass parameter_groups(model, ...)")

    def update_all(self, params: list[Any], group: Group) -> None:
        """A GPU is quicker with a tensor than Python is with a call, so each call here takes many tensors."""
        is_plain = all(map(_is_plain, params))
        if group.get("kind", "hidden") != "hidden":
            return self._fused_adamw(params, group) if params and is_plain else super().update_all(params, group)
        by_shape: dict[torch.Size, list[Any]] = {}
        for p in params:
            by_shape.setdefault(p.shape, []).append(p)
        for shape, alike in by_shape.items():
            # One matrix for each rank, or several if they are small.
            count = math.prod(_layout(alike[0])) * max(1, 2**23 // shape.numel())
            for start in range(0, len(alike), count):
                self._update_alike(alike[start : start + count], group, is_plain)

    def _update_alike(self, params: list[Any], group: Group, is_plain: bool) -> None:
        like = params[0]
        states = [self._state(p, "m") for p in params]
        grads = [local(p.grad).float() for p in params]
        averages = [local(state["m"]) for state in states]
        torch._foreach_lerp_(averages, grads, 1 - group["momentum"])  # m ← μ·m + (1 - μ)·g
        # Nesterov: the average as it will be one step from now.
        ahead = _stack_my_share(grads, like).lerp_(_stack_my_share(averages, like), group["momentum"])
        ahead = ahead.bfloat16() if like.is_cuda else ahead  # elsewhere bf16 can be many times slower
        shares = _gather_shares(_orthogonalize_shards(ahead.flatten(2), like), like)
        directions = shares[: len(params)].float().contiguous().view(len(params), *grads[0].shape)
        size = 0.2 * math.sqrt(max(len(like), shares.shape[2]))  # that of AdamW's update, so one rate serves both
        if not is_plain:  # each must be rounded
            for p, direction in zip(params, directions * size, strict=True):
                self.apply(descend, p, group, {"grad": direction}, lr=group["lr"])
            return
        weights = [local(p) for p in params]
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, directions.unbind(), alpha=-group["lr"] * size)
        for state in states:
            state["steps"] += 1

    def _fused_adamw(self, params: list[Any], group: Group) -> None:
        states = [self._state(p, "m", "v") for p in params]
        for state in states:
            state["steps"] += 1
        steps = torch.tensor([float(state["steps"]) for state in states]).to(params[0].device, non_blocking=True)
        weights = [local(p) for p in params]
        grads = [local(p.grad) for p in params]
        m, v = ([local(state[name]) for state in states] for name in ("m", "v"))
        options: Any = {key: group[key] for key in ("lr", "eps", "weight_decay")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        torch._fused_adamw_(weights, grads, m, v, [], steps.unbind(), **options)

    def _state(self, p: Tensor, *names: str) -> State:
        state = self.state[p]
        if not state:
            state.update({name: zeros_like(p) for name in names}, steps=0)
        return state


# Stepping during the backward pass.


def step_in_backward(optimizer: Optimizer) -> SimpleNamespace:
    """Apply and free each gradient as soon as backward has made it, so that they never all exist at once.

    This rules out gradient accumulation and global clipping. A gradient that is not finite counts as zero. The result
    has `norms`, those of the latest gradients (under FSDP, of this rank's rows), and `detach()`, which undoes it.
    """
    group_of = {p: i for i, group in enumerate(optimizer.param_groups) for p in group["params"] if p.requires_grad}
    norms: list[Tensor] = []

    def hook(p: Tensor) -> None:
        grad = local(p.grad)
        norms.append(torch.linalg.vector_norm(grad).float())
        del norms[: -len(group_of)]
        grad.nan_to_num_().mul_(norms[-1].isfinite().to(grad.dtype))  # an `if` would wait for the GPU
        _step_one(optimizer, optimizer.param_groups[group_of[p]], p)

    handles = [p.register_post_accumulate_grad_hook(hook) for p in group_of]
    return SimpleNamespace(norms=norms, detach=lambda: [handle.remove() for handle in handles])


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


def _is_plain(p: Tensor) -> bool:
    rows = local(p)
    return type(rows) in (Tensor, nn.Parameter) and rows.dtype == torch.float32 and rows.is_contiguous()


def _stored(p: Tensor) -> Any:
    return getattr(local(p), "latent", local(p)).detach()  # this rank's rows, as they lie in memory


def _as_fp32(weight: Any) -> Tensor:
    return weight.dequantize() if hasattr(weight, "store") else weight.float()


def _update_rows(rule: Callable[..., Tensor], weight: Any, noise: list[Tensor], grad: Tensor, **others: Any) -> Any:
    new = rule(_as_fp32(weight), grad.float(), **others)
    if not noise:
        return weight.copy_(new)
    # A number for each row plus one for each column: any two weights get independent noise, from very few draws.
    bits = (noise[0][:, None] + noise[1]).view(new.shape) & 65535
    return weight.store(new, bits / 65536) if hasattr(weight, "store") else weight.copy_(round_to_bf16(new, bits))


def _apply_by_rows(rule: Any, p: Tensor, tensors: State, numbers: State, noise_key: str, compiled: Any) -> None:
    weight = _stored(p) if p.ndim else _stored(p)[None]  # a scalar is one row
    tensors = {name: local(t).detach() if p.ndim else t.detach()[None] for name, t in tensors.items()}
    columns = math.prod(weight.shape[1:])
    chunk = 2**18 if p.is_cpu else 2**26  # weights at a time: on a CPU, few enough for the temporaries to stay in cache
    update_rows = compiled if compiled and weight.is_contiguous() and not hasattr(weight, "store") else _update_rows
    if update_rows is compiled:
        chunk *= 4  # it makes no temporaries
        weight = weight.view(tensors["grad"].shape)  # the rule's own shape, or the kernel would divide to find an index
        # As tensors, or each learning rate would compile again.
        numbers = dict(zip(numbers, torch.tensor([*numbers.values()]).to(p.device, non_blocking=True), strict=True))
    noise = None
    if needs_rounding(weight):  # 16 bits for each column and each row, which replicas and resumed runs draw alike
        generator = torch.Generator(p.device).manual_seed(zlib.crc32(noise_key.encode()))
        noise = torch.randint(65536, (columns + len(weight),), generator=generator, dtype=torch.int32, device=p.device)
    count = max(1, chunk // max(1, columns))
    for start in range(0, len(weight), count):
        rows = slice(start, start + count)
        parts = {name: tensor[rows] for name, tensor in tensors.items()} | numbers
        update_rows(rule, weight[rows], [] if noise is None else [noise[columns:][rows], noise[:columns]], **parts)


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
        self.apply(lambda _, new, shrink: new, p, group, {"grad": copy})  # a rule that only hands the copy back

    def __getstate__(self) -> State:
        return super().__getstate__() | {"inner": self.inner}


# FSDP splits each parameter by rows, and shows it as a DTensor.


def local(tensor: Any) -> Tensor:
    """The rows that this rank holds: all of them, unless FSDP has made the tensor a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def sharded_like(p: Any, rows: Tensor) -> Tensor:
    """Declare `rows` to be this rank's share of a tensor that is split like `p`, so that it can be saved."""
    if not hasattr(p, "to_local"):
        return rows
    whole = torch.empty(len(p), *rows.shape[1:], device="meta")
    return type(p).from_local(rows, p.device_mesh, p.placements, shape=whole.shape, stride=whole.stride())


def zeros_like(p: Tensor, dtype: torch.dtype = torch.float32, columns: int = 0) -> Tensor:
    shape = (len(local(p)), columns) if columns else local(p).shape
    return sharded_like(p, torch.zeros(shape, dtype=dtype, device=p.device))


def _layout(p: Any) -> tuple[int, ...]:
    """How many copies of `p` there are, and how many ranks share each."""
    return (1, *p.device_mesh.shape)[-2:] if hasattr(p, "to_local") else (1, 1)


def _stack_my_share(tensors: list[Tensor], like: Any) -> Tensor:
    """All copies of a model have the same gradients, so each works on a share. The last is filled up from the first."""
    copies = _layout(like)[0]
    count = math.ceil(len(tensors) / copies)
    start = count * like.device_mesh.get_local_rank(0) if copies > 1 else 0
    return torch.stack([tensors[i % len(tensors)] for i in range(start, start + count)])


def _gather_shares(share: Tensor, like: Any) -> Tensor:
    copies = _layout(like)[0]
    if copies == 1:
        return share
    shares = share.new_empty(copies, *share.shape)
    torch.distributed.all_gather(list(shares), share.contiguous(), group=like.device_mesh.get_group(0))
    return shares.flatten(0, 1)


def _orthogonalize_shards(stack: Tensor, like: Any) -> Tensor:
    """Each rank holds some rows of every matrix in the stack. So they trade, until each has some whole matrices.

    Each does its share of the work, and they trade back. Zeros fill up the last rank's rows and matrices.
    """
    ranks = _layout(like)[1]
    if ranks == 1:
        return orthogonalize(stack)

    def trade(parts: Tensor) -> Tensor:  # parts[i] goes to rank i, and what that one sent takes its place
        received = parts.new_empty(parts.shape)
        torch.distributed.all_to_all_single(received, parts.contiguous(), group=like.device_mesh.get_all_groups()[-1])
        return received

    count, my_rows, _ = stack.shape
    rows = math.ceil(len(like) / ranks)
    padded = nn.functional.pad(stack, (0, 0, 0, rows - my_rows, 0, -count % ranks))
    shards = trade(padded.unflatten(0, (ranks, -1)))  # (ranks, my matrices, rows, columns)
    whole = shards.transpose(0, 1).flatten(1, 2)[:, : len(like)]  # (my matrices, all rows, columns)
    result = nn.functional.pad(orthogonalize(whole), (0, 0, 0, ranks * rows - len(like)))
    return trade(result.unflatten(1, (ranks, rows)).transpose(0, 1)).flatten(0, 1)[:count, :my_rows]


# An optimizer by its name.

OURS = {"adamw": AdamW, "adamw8bit": AdamW8bit, "sophia": Sophia, "muon": Muon}
ALIASES = {"bnb_adamw8bit": "bitsandbytes.optim.AdamW8bit", "bnb_paged_adamw": "bitsandbytes.optim.PagedAdamW"}
# The last three need a closure, sparse gradients, and a model of nothing but matrices.
UNLISTED = (*OURS.values(), Optimizer, _RowWise, Rounded, torch.optim.LBFGS, torch.optim.SparseAdam, torch.optim.Muon)


def build_optimizer(name: str, groups: list[Group], seed: int = 0, compiler: Any = None, **options: Any) -> Optimizer:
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
    if not takes(kind, "weight_decay") and any(group["weight_decay"] for group in groups):
        raise ValueError(f"{name} has no weight decay; set it to 0")
    if kind is AdamW and not is_rounded:
        return torch.optim.AdamW(groups, fused=True, **options)
    if issubclass(kind, _RowWise):
        return kind(groups, seed=seed, compiler=compiler, **options)
    optimizer = kind(groups, **options)
    if _layout(groups[0]["params"][0])[1] > 1 and not _works_on_shards(kind, options, groups[0]):
        raise ValueError(f"{name} cannot step weights that are split between ranks; use one process, or adamw8bit")
    return Rounded(optimizer, seed) if is_rounded else optimizer


def optimizer_class(name: str) -> type[Optimizer]:
    path = ALIASES.get(name, name)
    package = "bitsandbytes.optim" if path.startswith("bitsandbytes.") else "torch.optim"
    try:
        theirs = {f"{package}.{short}": kind for short, kind in vars(importlib.import_module(package)).items()}
    except ImportError:
        raise ValueError(f"{name} needs bitsandbytes: run `pip install bitsandbytes`") from None
    kinds = {key: kind for key, kind in (globals() | theirs).items() if isinstance(kind, type) and kind not in UNLISTED}
    classes = OURS | {key: kind for key, kind in kinds.items() if issubclass(kind, Optimizer)}
    if path not in classes:
        raise ValueError(f"the optimizer is one of {', '.join([*classes, *ALIASES])}; not {name!r}")
    return classes[path]


def takes(kind: type[Optimizer], option: str) -> bool:
    false_friends = (("Adadelta", "rho"), ("Adafactor", "eps"))  # to them it means something else
    return option in inspect.signature(kind).parameters and (kind.__name__, option) not in false_friends


def _works_on_shards(kind: Any, options: State, group: Group) -> bool:
    """A rule that is not element-wise may not. So step a small matrix, whole and in uneven shards, and compare."""
    like = group["params"][0]
    whole = torch.arange(32.0 * _layout(like)[1] - 8, device=like.device).sin().view(-1, 8)
    split = torch.distributed.tensor.distribute_tensor(whole.clone(), like.device_mesh, like.placements)
    try:
        for p in (whole, split):
            optimizer = kind([group | {"params": [p], "lr": 0.1}], **options)
            for _ in range(2):
                p.grad = p.exp()
                optimizer.step()
    except (RuntimeError, AssertionError):  # how DTensor refuses an operator
        return False
    # State that is still to be summed over the ranks cannot be saved.
    is_partial = any(way.is_partial() for t in optimizer.state[split].values() for way in getattr(t, "placements", ()))
    return not is_partial and torch.allclose(split.full_tensor(), whole, atol=1e-5)
