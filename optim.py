"""Optimizers that make big models fit, and learning-rate schedules. They work on any nn.Module, and on FSDP's shards.

    model = nn.Sequential(nn.Embedding(100, 128), nn.Linear(128, 128), nn.Linear(128, 100))
    optimizer = AdamW8bit(parameter_groups(model, weight_decay=0.1), lr=1e-3)
    step_in_backward(optimizer)  # optional: from here on, backward() is the whole step
    model(torch.tensor([1, 2])).sum().backward()

Each optimizer is a rule that takes fp32 weights to new fp32 weights, a few rows at a time. Weights that are stored
in bf16 or int8 are rounded back stochastically, so they need no fp32 master copy.
"""

import difflib
import importlib
import inspect
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Group = dict[str, Any]
State = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group]
ALIASES = {"bnb_adamw8bit": "bitsandbytes.optim.AdamW8bit", "bnb_paged_adamw": "bitsandbytes.optim.PagedAdamW"}
CHUNK = {"cpu": 2**18}  # weights updated at a time: on a CPU, few enough for the temporaries to stay in cache


def lr_factor(
    name: str, step: int, steps: int, warmup: float = 0, final: float = 0.0, decay: float = 0.2, tail: str = "linear",
    power: float = 1.0,
) -> float:  # fmt: skip
    """The share of the peak rate at `step`, which counts from 0. It reaches `final` just after the last step.

    `warmup` and `decay` count steps if they are ints, and are fractions of the run if they are floats below 1 or 1.0.
    """
    warmup, decay = (round(n * steps) if isinstance(n, float) and n <= 1 else n for n in (warmup, decay))
    if step < warmup:
        return (step + 1) / warmup
    start = {"constant": steps, "cosine": warmup, "polynomial": warmup, "wsd": max(warmup, steps - decay)}[name]
    progress = min(1, max(0, step - start) / max(1, steps - start))
    if name == "cosine" or (name == "wsd" and tail == "cosine"):
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2
    return final + (1 - final) * (1 - progress) ** (power if name == "polynomial" else 1)


def parameter_groups(model: nn.Module, weight_decay: float) -> list[Group]:
    """The trainable parameters by their "kind": hidden, embedding, head or vector. Vectors do not decay."""
    embeddings = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    linears = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    heads: list[Any] = [weight for weight in linears[-1:] if weight.shape in (e.shape for e in embeddings)]
    if hasattr(model, "head_weight"):  # if the model says which it is, there is no need to guess
        heads = [model.head_weight]
    kinds = dict.fromkeys(heads, "head") | dict.fromkeys(embeddings, "embedding")
    groups: dict[str, list[Tensor]] = {}
    for p in model.parameters():
        if p.requires_grad:
            groups.setdefault(kinds.get(p, "hidden" if p.ndim > 1 else "vector"), []).append(p)
    return [{"params": ps, "kind": k, "weight_decay": weight_decay * (k != "vector")} for k, ps in groups.items()]


def local(tensor: Any) -> Tensor:
    """The rows that this rank holds: all of them, unless FSDP has made the tensor a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def sharded_like(parameter: Any, rows: Tensor) -> Tensor:
    """Declare `rows` to be this rank's share of a tensor that is split like `parameter`, so that it can be saved."""
    if not hasattr(parameter, "to_local"):
        return rows
    whole = torch.empty(len(parameter), *rows.shape[1:], device="meta")
    mesh, placements = parameter.device_mesh, parameter.placements
    return type(parameter).from_local(rows, mesh, placements, shape=whole.shape, stride=whole.stride())


def zeros_like(parameter: Tensor, dtype: torch.dtype = torch.float32, columns: int = 0) -> Tensor:
    shape = (len(local(parameter)), columns) if columns else local(parameter).shape
    return sharded_like(parameter, torch.zeros(shape, dtype=dtype, device=parameter.device))


# Stochastic rounding.


def round_to_bf16(x: Tensor, noise: Tensor) -> Tensor:
    """Round up with the probability that keeps the mean, given `noise` uniform in [0, 65536).

    bf16 is the top half of fp32, so add the noise to the bottom half and cut it off. Rounding to nearest would lose
    every update that is below 1/512 of its weight, which is most of them.
    """
    return ((x.view(torch.int32) + noise) & -65536).view(torch.float32).bfloat16()


def _noise(weight: Tensor, key: str) -> list[Tensor]:
    """16 bits for each row and for each column. They follow from `key`, so replicas and resumed runs draw the same."""
    columns = math.prod(weight.shape[1:])
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(key.encode()))
    draws = torch.randint(65536, (columns + len(weight),), generator=generator, dtype=torch.int32, device=weight.device)
    return [draws[columns:], draws[:columns]]


def _update_rows(rule: Callable[..., Tensor], weight: Any, noise: list[Tensor], grad: Tensor, *rest: Any) -> None:
    new = rule(weight.dequantize() if hasattr(weight, "store") else weight.float(), grad.float(), *rest)
    if not noise:
        weight.copy_(new)
        return
    # A number for each row plus one for each column: any two weights get independent noise, from very few draws.
    bits = (noise[0].view(-1, *[1] * (new.ndim - 1)) + noise[1]) & 65535
    weight.store(new, bits / 65536) if hasattr(weight, "store") else weight.copy_(round_to_bf16(new, bits))


class _RowWise(Optimizer):
    """The loop that all of our optimizers share. `compiler` is torch.compile or the like, to fuse each rule."""

    def __init__(self, params: Params, defaults: Group, seed: int, compiler: Callable[..., Any] | None) -> None:
        if not all(0 <= beta < 1 for beta in defaults.get("betas", ())) or defaults["lr"] < 0:
            raise ValueError("lr must not be negative, and betas must be at least 0 and below 1")
        super().__init__(params, defaults | {"seed": seed})
        self.compiled_update = compiler(_update_rows, dynamic=True) if compiler else None

    def update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            self.update_all([p for p in group["params"] if p.grad is not None], group)
        return loss

    def update_all(self, params: list[Any], group: Group) -> None:
        for p in params:
            self.update(p, p.grad, self.state[p], group)

    def apply(
        self, rule: Callable[..., Tensor], p: Tensor, group: Group, tensors: list[Tensor], numbers: list[float]
    ) -> None:
        """p ← rule(p, *tensors, numbers) on this rank's rows, and count the step. The rule may change the tensors."""
        step = self.state[p]["steps"] = self.state[p].get("steps", 0) + 1
        weight, *tensors = (local(t).detach() if t.ndim else t.detach()[None] for t in (p, *tensors))
        weight = getattr(weight, "latent", weight)  # the floats inside a subclass, as in quant.py
        is_rounded = weight.dtype == torch.bfloat16 or hasattr(weight, "store")
        noise = _noise(weight, f"{group['seed']} {step}") if is_rounded else []
        update_rows, chunk = _update_rows, CHUNK.get(p.device.type, 2**26)
        scalars: Any = numbers
        if self.compiled_update and not hasattr(weight, "store"):
            # Compiled code takes the numbers as a tensor, or each new learning rate would compile it again.
            update_rows, chunk = self.compiled_update, 4 * chunk
            scalars = torch.tensor(numbers).to(p.device, non_blocking=True)
            if weight.is_contiguous():  # in the rule's own shape, or the kernel would divide to find each index
                weight = weight.view(tensors[0].shape)
        noise = noise and [noise[0], noise[1].view(weight.shape[1:])]
        if 0 < weight.numel() <= chunk:  # cutting a small tensor would cost as much as updating it
            return update_rows(rule, weight, noise, *tensors, scalars)
        count = max(1, chunk // max(1, math.prod(weight.shape[1:])))
        for rows in (slice(start, start + count) for start in range(0, len(weight), count)):
            update_rows(rule, weight[rows], noise and [noise[0][rows], noise[1]], *(t[rows] for t in tensors), scalars)

    def load_state_dict(self, state_dict: State) -> None:
        """As torch's, but state keeps its dtype: torch would cast it to that of the parameter."""
        super().load_state_dict(state_dict | {"state": {}})
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        for index, p in zip(indices, (p for group in self.param_groups for p in group["params"]), strict=True):
            for key, value in state_dict["state"].get(index, {}).items():
                self.state[p][key] = value.to(p.device, copy=True) if isinstance(value, Tensor) else value


# AdamW, with 32 or 8 bits of state.


def _adamw(weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, numbers: Any) -> Tensor:
    shrink, step_size, beta1, beta2, eps = numbers
    m.mul_(beta1).add_(grad * (1 - beta1))
    v.mul_(beta2).add_(grad.square().mul_(1 - beta2))
    return (m / v.sqrt().add_(eps)).mul_(-step_size).add_(weight * shrink)


def _adamw8bit(weight: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    m_codes, v_codes, m_scale, v_scale, numbers = rest
    m, v = m_codes.float(), v_codes.float()  # (rows, blocks in a row, block size)
    m.mul_(m.abs()).mul_(m_scale[..., None])
    v.square_().mul_(v_scale[..., None]).square_()
    new = _adamw(weight.reshape(m.shape), grad, m, v, numbers)
    size, root = m.abs(), v.sqrt_()
    m_step, v_step = (x.amax(-1, keepdim=True).div_(top**2).clamp_(min=1e-37) for x, top in ((size, 127), (root, 255)))
    m_codes.copy_(size.div_(m_step).sqrt_().round_().mul_(m.sign()))
    v_codes.copy_(root.div_(v_step).sqrt_().round_().clamp_(min=1))
    m_scale.copy_(m_step[..., 0])
    v_scale.copy_(v_step[..., 0])
    return new.view(weight.shape)


def _step_adamw(optimizer: _RowWise, p: Tensor, grad: Tensor, state: State, group: Group, block: int = 0) -> None:
    if "m" not in state and block:
        state.update(m=zeros_like(p, torch.int8), v=zeros_like(p, torch.uint8))
        state.update({key: zeros_like(p, columns=math.prod(p.shape[1:]) // block) for key in ("m_scale", "v_scale")})
    elif "m" not in state:
        state.update(m=zeros_like(p), v=zeros_like(p))
    (beta1, beta2), lr, step = group["betas"], group["lr"], state.get("steps", 0) + 1
    fix1, fix2 = 1 - beta1**step, math.sqrt(1 - beta2**step)  # the bias corrections, folded into two numbers
    numbers = [1 - lr * group["weight_decay"], lr * fix2 / fix1, beta1, beta2, group["eps"] * fix2]
    if "m_scale" not in state:
        return optimizer.apply(_adamw, p, group, [grad, state["m"], state["v"]], numbers)
    count = state["m_scale"].shape[1]
    blocks = [local(t).flatten(1).unflatten(1, (count, -1)) for t in (grad, state["m"], state["v"])]
    optimizer.apply(_adamw8bit, p, group, [*blocks, state["m_scale"], state["v_scale"]], numbers)


class AdamW(_RowWise):
    """torch's AdamW (arXiv 1711.05101) with fp32 moments, for weights that are not stored in fp32."""

    def __init__(
        self, params: Params, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0.01, seed: int = 0, compiler: Callable[..., Any] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, seed, compiler)

    def update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        _step_adamw(self, p, grad, state, group)


def block_size(shape: torch.Size) -> int:
    """How many neighbours share a scale in AdamW8bit, or 0 if the tensor is too small or too narrow to be worth it.

    Blocks lie inside rows. FSDP splits by rows, so the state is the same on any number of ranks.
    """
    columns = math.prod(shape[1:])
    if shape.numel() < 4096 or columns < 80:
        return 0
    return next((size for size in range(128, columns) if columns % size == 0), columns)


class AdamW8bit(AdamW):
    """AdamW with one byte for each moment (after arXiv 2110.02861): 2.06 bytes of state a weight, not 8.

    Within a block, m = scale · code · |code| and √v = scale · code², with the scale set by the block's largest value.
    Squared codes are as fine near zero as the paper's table, and take a square root to find, not a search.
    The code of v is at least 1, so that no update is divided by a v that was rounded to nothing.
    A group with "kind": "embedding" keeps fp32 state, since rare rows need their history.
    """

    def update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        is_new_and_dense = not state and group.get("kind") != "embedding"
        _step_adamw(self, p, grad, state, group, block_size(p.shape) if is_new_and_dense else 0)


# Sophia.


def _sophia(weight: Tensor, grad: Tensor, m: Tensor, h: Tensor, numbers: Any) -> Tensor:
    shrink, lr, beta1, rho = numbers
    m.mul_(beta1).add_(grad * (1 - beta1))
    return (m / (h * rho).add_(1e-15)).clamp_(-1, 1).mul_(-lr).add_(weight * shrink)


class Sophia(_RowWise):
    """Sophia-G (arXiv 2305.14342): θ ← θ - lr · clamp(m / (ρ·h), -1, 1), where h estimates the Hessian's diagonal.

    Every ten steps or so, sample labels from the model's own softmax and take the gradient ĝ of their mean loss.
    Over B tokens, B·ĝ² is the Gauss-Newton-Bartlett estimate, and h is its running mean:

        with optimizer.estimating_hessian(tokens=B):
            sampled_loss.backward()
            optimizer.step()  # moves h, and no weight
    """

    def __init__(
        self, params: Params, lr: float = 1e-4, betas: tuple[float, float] = (0.965, 0.99), rho: float = 0.04,
        weight_decay: float = 0.1, seed: int = 0, compiler: Callable[..., Any] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(params, {"lr": lr, "betas": betas, "rho": rho, "weight_decay": weight_decay}, seed, compiler)
        self.hessian_tokens: int | None = None

    @contextmanager
    def estimating_hessian(self, tokens: int) -> Iterator[None]:
        """`tokens` counts the targets that the loss is a mean over, on all ranks and in all micro-batches."""
        self.hessian_tokens = tokens
        try:
            yield
        finally:
            self.hessian_tokens = None

    def update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        if not state:
            state.update(m=zeros_like(p), h=zeros_like(p))
        (beta1, beta2), lr = group["betas"], group["lr"]
        if self.hessian_tokens is None:
            numbers = [1 - lr * group["weight_decay"], lr, beta1, group["rho"]]
            self.apply(_sophia, p, group, [grad, state["m"], state["h"]], numbers)
        else:
            local(state["h"]).mul_(beta2).addcmul_(local(grad), local(grad), value=(1 - beta2) * self.hessian_tokens)
            state.setdefault("steps", 0)

    def count_clipped(self) -> tuple[Tensor, Tensor]:
        """How many of this rank's coordinates the last step clipped, and of how many. Tune ρ for 50 to 90%."""
        states = [(self.state[p], g["rho"]) for g in self.param_groups for p in g["params"] if p in self.state]
        counts = torch.stack([(local(s["m"]).abs() > rho * local(s["h"]) + 1e-15).sum() for s, rho in states]).float()
        return counts.sum(), counts.new_tensor(sum(local(state["m"]).numel() for state, _ in states))


# Muon.


def orthogonalize(x: Tensor) -> Tensor:
    """Push the singular values of (..., rows, columns) matrices close to 1, by five Newton-Schulz steps."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalize(x.mT).mT
    shape = x.shape
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).reshape(-1, *shape[-2:])
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.reshape(shape)


def _descend(weight: Tensor, direction: Tensor, numbers: Any) -> Tensor:
    shrink, lr = numbers
    return (direction * -lr).add_(weight * shrink)


class Muon(_RowWise):
    """Muon (arXiv 2502.16982): Nesterov momentum, orthogonalized, for hidden matrices, and AdamW for the rest.

    The update is scaled by 0.2·√max(rows, columns), which gives it the size of AdamW's, so one rate serves both.
    A group is left to AdamW if its "kind" is not "hidden". For a fused projection, give the group "splits", the
    number of rows in each part: each is a matrix of its own. `dtype` is for the Newton-Schulz steps; by default it
    is bf16 on CUDA, and fp32 elsewhere, where bf16 can be many times slower.
    """

    def __init__(
        self, params: Params, lr: float = 1e-3, momentum: float = 0.95, betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8, weight_decay: float = 0.1, dtype: torch.dtype | None = None, seed: int = 0,
        compiler: Callable[..., Any] | None = None,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, seed, compiler)
        self.dtype = dtype

    def update_all(self, params: list[Any], group: Group) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for p in params:
            if p.ndim < 2 or group.get("kind", "hidden") != "hidden":
                _step_adamw(self, p, p.grad, self.state[p], group)
            else:
                by_shape.setdefault(p.shape, []).append(p)
        for shape, alike in by_shape.items():
            count = max(1, 2**22 // shape.numel())  # small matrices go together: their cost is in the calls
            for start in range(0, len(alike), count):
                self._update_alike(alike[start : start + count], group)

    def _nesterov(self, p: Any, momentum: float) -> Tensor:
        """All of its rows, because orthogonalizing mixes them."""
        if not (state := self.state[p]):
            state["m"] = zeros_like(p)
        grad, dtype = local(p.grad).float(), self.dtype or (torch.bfloat16 if p.is_cuda else torch.float32)
        rows: Any = sharded_like(p, grad.lerp(local(state["m"]).lerp_(grad, 1 - momentum), momentum).to(dtype))
        return rows.full_tensor() if hasattr(p, "to_local") else rows

    def _update_alike(self, params: list[Any], group: Group) -> None:
        stack = torch.stack([self._nesterov(p, group["momentum"]) for p in params]).flatten(2)
        parts = stack.split(group.get("splits") or stack.shape[1], dim=1)
        stack = torch.cat([orthogonalize(x).float() * (0.2 * math.sqrt(max(x.shape[1:]))) for x in parts], dim=1)
        for p, direction in zip(params, stack.view(-1, *params[0].shape), strict=True):
            if hasattr(p, "to_local"):
                direction = type(p).from_local(direction, p.device_mesh).redistribute(placements=p.placements)
            self.apply(_descend, p, group, [direction], [1 - group["lr"] * group["weight_decay"], group["lr"]])


# One parameter at a time.


def _step_one(optimizer: Optimizer, group: Group, p: Tensor) -> None:
    groups, optimizer.param_groups = optimizer.param_groups, [group | {"params": [p]}]
    try:
        optimizer.step()
    finally:
        optimizer.param_groups, p.grad = groups, None


class Rounded(_RowWise):
    """Lends stochastic rounding to an optimizer that is not ours, by showing it one fp32 copy at a time."""

    def __init__(self, inner: Optimizer, seed: int = 0) -> None:
        super().__init__(inner.param_groups, inner.defaults, seed, None)
        self.inner = inner

    def update(self, p: Tensor, grad: Tensor, state: State, group: Group) -> None:
        weight: Any = getattr(local(p), "latent", local(p))
        copy = sharded_like(p, weight.dequantize() if hasattr(weight, "store") else weight.float()).detach()
        copy.grad, self.inner.state[copy] = grad.float(), state
        _step_one(self.inner, group, copy)
        del self.inner.state[copy]
        self.apply(lambda _weight, new, _numbers: new, p, group, [copy], [])


def build_optimizer(
    name: str, groups: list[Group], seed: int = 0, compiler: Callable[..., Any] | None = None, **options: Any
) -> Optimizer:
    """One of ours by its short name, or a class of torch.optim or bitsandbytes.optim by its dotted name.

    Of `options` (lr, betas, eps, momentum, rho), each class gets those that it takes.
    """
    parameters = [p for group in groups for p in group["params"]]
    needs_rounding = any(p.dtype == torch.bfloat16 or hasattr(local(p), "store") for p in parameters)
    name = ALIASES.get(name, name)
    if name == "adamw" and not needs_rounding:
        name, options["fused"] = "torch.optim.AdamW", True
    kind: Any = {"adamw": AdamW, "adamw8bit": AdamW8bit, "sophia": Sophia, "muon": Muon}.get(name) or _look_up(name)
    accepted = inspect.signature(kind).parameters
    false_friend = {"Adadelta": "rho", "Adafactor": "eps"}.get(kind.__name__)  # the same name, for something else
    options = {key: value for key, value in options.items() if key in accepted and key != false_friend}
    if issubclass(kind, _RowWise):
        return kind(groups, seed=seed, compiler=compiler, **options)
    if "weight_decay" not in accepted and any(g["weight_decay"] for g in groups):
        raise ValueError(f"{name} has no weight decay; set it to 0")
    return Rounded(kind(groups, **options), seed) if needs_rounding else kind(groups, **options)


def _look_up(name: str) -> type[Optimizer]:
    package, _, short = name.rpartition(".")
    if package not in ("torch.optim", "bitsandbytes.optim"):
        raise ValueError(f"{name} is not in torch.optim or bitsandbytes.optim")
    try:
        members = vars(importlib.import_module(package))
    except ImportError:
        raise ValueError(f"{name} needs bitsandbytes: run `pip install bitsandbytes`") from None
    classes = {key: kind for key, kind in members.items() if isinstance(kind, type) and issubclass(kind, Optimizer)}
    unusable = {"LBFGS": "needs a closure", "SparseAdam": "needs sparse gradients", "Optimizer": "is abstract",
                "Muon": "takes matrices only; use muon"}  # fmt: skip
    if short in unusable:
        raise ValueError(f"{name} {unusable[short]}")
    if short not in classes:
        (nearest,) = difflib.get_close_matches(short, classes, n=1, cutoff=0)
        raise ValueError(f"there is no {name}; did you mean {package}.{nearest}?")
    return classes[short]


def step_in_backward(optimizer: Optimizer) -> list[Tensor]:
    """Apply and free each gradient as soon as backward has made it, so that they never all exist at once.

    This rules out gradient accumulation and global clipping. The list that is returned gains the norm of each
    gradient (of this rank's rows); read it and clear it after each backward pass.
    """
    norms: list[Tensor] = []
    group_of = {p: i for i, group in enumerate(optimizer.param_groups) for p in group["params"]}

    def hook(p: Tensor) -> None:
        norms.append(torch.linalg.vector_norm(local(p.grad)).float())
        _step_one(optimizer, optimizer.param_groups[group_of[p]], p)

    for p in group_of:
        p.register_post_accumulate_grad_hook(hook)
    return norms


def create_state(optimizer: Optimizer) -> None:
    """Make any optimizer allocate its state, so that a checkpoint can be read into it. This disturbs the weights."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.grad = zeros_like(p, p.dtype)
            _step_one(optimizer, group, p)
