"""int8 and BitNet training, and int8 inference, as tensor subclasses. They work on any nn.Module.

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    convert(model, "int8_mixed")
    model(torch.randn(32, 64)).sum().backward()

`convert` swaps each linear layer's weight for a tensor that takes over F.linear. Modules, names and optimizers stay.

    mode          stored as         its matmuls in int8, by default
    int8_mixed    floats            output, input gradient and weight gradient
    int8_weights  int8, row scales  output and input gradient; the optimizer must call `store` (see optim.py)
    bitnet        floats            output, with the weights rounded to -1, 0 or 1
    int8          int8, row scales  none: for inference, where reading the weights is the cost
    ternary       2 bits, packed    output: a finished bitnet, for inference
"""

import math
import os
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

aten = torch.ops.aten
MATMULS = ("output", "input_grad", "weight_grad")
MODES = {"int8_mixed": MATMULS, "int8_weights": MATMULS[:2], "bitnet": MATMULS[:1], "int8": (), "ternary": MATMULS[:1]}
# BitNet moves a block's norms into the projections that they fed.
NORM_BEFORE = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "input_layernorm")
NORM_BEFORE |= dict.fromkeys(["gate_proj", "up_proj"], "post_attention_layernorm")


# Exact integer matmuls.


def choose_kernel(device: torch.device) -> tuple[str, int]:
    """The fastest exact kernel for this hardware, and the largest code that its first operand may hold.

    Without VNNI, x86 adds pairs of byte products in 16 bits and saturates silently. 7 bits on one side always fit.
    """
    if device.type == "cuda":
        return "int_mm", 127
    has = torch.cpu.get_capabilities() if device.type == "cpu" and torch.backends.mkldnn.is_available() else {}
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("AVX2", "AVX512_CORE"):
        has = {"avx2": has.get("avx2")}
    if has.get("avx512_vnni"):
        return "int_mm", 127
    return ("onednn", 127 if has.get("avx_vnni") else 63) if has.get("avx2") else ("reference", 127)


def _onednn_mm(a: Tensor, b: Tensor, top: int) -> Tensor:
    """oneDNN wants its first operand unsigned, so shift it, and declare the shift as its zero point."""
    ones, packed = torch.ones(b.shape[1]), torch.ops.onednn.qlinear_prepack(b.T.contiguous(), None)
    unsigned = a.contiguous().view(torch.uint8) + (top + 1)
    options: Any = None, 1.0, 0, torch.float32, "none", [], ""
    return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, top + 1, packed, ones, (ones * 0).long(), *options)


@cache
def _register_onednn_mm() -> None:
    """As one opaque operator, since the compiler cannot trace oneDNN's packed weights."""
    operator = torch.library.custom_op("flatllama::onednn_mm", _onednn_mm, mutates_args=())
    operator.register_fake(lambda a, b, top: a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32))


def int_matmul(a: Tensor, b: Tensor, kernel: str, top: int = 127) -> Tensor:
    """a @ b for int8 matrices, with |a| ≤ top. The sums are exact; onednn returns them as fp32."""
    (rows, inner), columns = a.shape, b.shape[1]
    if inner > 2**16:  # an int32 sum of more products could overflow
        parts = zip(a.split(2**16, 1), b.split(2**16), strict=True)
        return torch.stack([int_matmul(x, y, kernel, top).long() for x, y in parts]).sum(0)
    least = 2 if a.is_cpu and kernel == "int_mm" else 1
    if kernel == "reference" or rows < least or inner < least or columns < least:
        return (a.cpu().double() @ b.cpu().double()).to(a.device, torch.int32)  # doubles hold these sums exactly
    if kernel == "onednn":
        return torch.ops.flatllama.onednn_mm(a, b, top)
    if a.is_cuda:  # tensor cores want over 16 rows, widths in eights, and b stored by columns
        a = F.pad(a, (0, -inner % 8, 0, max(32 - rows, -rows % 8))).contiguous()
        b = F.pad(b.T, (0, -inner % 8, 0, -columns % 8)).contiguous().T
    return torch._int_mm(a, b)[:rows, :columns]


# Floats to codes.


def quantize(x: Tensor, dim: int = -1, top: int = 127, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """x ≈ codes · scale, where the largest value along `dim` gets the code `top`.

    Given `noise`, uniform in [0, 1), the rounding is stochastic and so unbiased.
    """
    scale = x.abs().amax(dim, keepdim=True).float().clamp(min=1e-30) / top
    codes = (x * (1 / scale)).round() if noise is None else (x / scale + noise).floor().clamp(-top, top)
    return codes.to(torch.int8), scale


def ternarize(weight: Tensor, mean: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """BitNet b1.58 (arXiv 2402.17764): weight ≈ scale · {-1, 0, 1}, with scale the mean |weight| of the matrix."""
    scale = (weight.float().abs().mean() if mean is None else mean).clamp(min=1e-5)
    return (weight.float() / scale).round().clamp(-1, 1).to(torch.int8), scale.expand(len(weight), 1)


def pack(codes: Tensor) -> Tensor:
    """Four neighbours in a row to a byte, as code + 1, the first in the lowest bits."""
    a, b, c, d = F.pad(codes + 1, (0, -codes.shape[1] % 4)).to(torch.uint8).unflatten(1, (-1, 4)).unbind(-1)
    return a | b << 2 | c << 4 | d << 6


def unpack(packed: Tensor, columns: int) -> Tensor:
    return torch.stack([packed >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(1)[:, :columns].to(torch.int8) - 1


# The linear layer.


class Recipe(NamedTuple):
    """What a weight remembers, through every copy and slice that FSDP makes of it."""

    mode: str
    matmuls: tuple[str, ...]  # those that run in int8
    kernel: str
    top: int
    rows: int  # of the whole matrix
    gather_dtype: torch.dtype | None


def _scaled_matmul(a: Tensor, codes: Tensor, scale: Tensor | int, kernel: str, top: int) -> Tensor:
    """a @ (codes · scale). A scale for each row of a and each column of codes factors out of every sum."""
    a_codes, a_scale = quantize(a, top=top)
    return (int_matmul(a_codes, codes, kernel, top) * a_scale * scale).to(a.dtype)


class _Linear(torch.autograd.Function):
    """Backward treats every rounding as the identity: the straight-through estimator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        recipe = weight.recipe
        if "output" not in recipe.matmuls:
            return x @ weight.dequantize().to(x.dtype).T
        codes, scale = weight.quantized()
        top = 127 if recipe.mode in ("bitnet", "ternary") else recipe.top  # ternary products cannot saturate
        return _scaled_matmul(x, codes.T, scale.T, recipe.kernel, top)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        recipe, x_grad, weight_grad = weight.recipe, None, None
        if ctx.needs_input_grad[0] and "input_grad" not in recipe.matmuls:
            x_grad = grad @ weight.dequantize().to(grad.dtype)
        elif ctx.needs_input_grad[0] and recipe.mode == "int8_mixed":
            x_grad = _scaled_matmul(grad, *quantize(weight.latent, dim=0), recipe.kernel, recipe.top)
        elif ctx.needs_input_grad[0]:  # the stored scales lie along this sum, so they move into the gradient
            codes, scale = weight.quantized()
            x_grad = _scaled_matmul(grad * scale.T, codes, 1, recipe.kernel, recipe.top).to(grad.dtype)
        if ctx.needs_input_grad[1] and "weight_grad" in recipe.matmuls:
            weight_grad = _scaled_matmul(grad.T, *quantize(x, dim=0), recipe.kernel, recipe.top)
        elif ctx.needs_input_grad[1]:
            if recipe.mode == "bitnet" and "output" in recipe.matmuls:  # the input that the weights really met
                x = torch.mul(*quantize(x)).to(x.dtype)
            weight_grad = grad.T @ x
        return x_grad, weight_grad


def _linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    is_decoding = weight.recipe.mode == "int8" and not torch.is_grad_enabled() and len(rows) <= 8
    if is_decoding and torch.compiler.is_compiling():  # reads each code once, and never makes a float copy
        # as_strided makes the compiler finish x first, and not fuse what made it into every row's sum.
        finished = rows.float().clone(memory_format=torch.contiguous_format).as_strided(rows.shape, (rows.shape[1], 1))
        parts = weight.codes.chunk(4 if x.is_cpu else 1)  # a core reads several streams faster than one
        out = torch.cat([(finished[:, None] * part).sum(-1) for part in parts], 1) * weight.scale.T
    elif is_decoding and x.is_cpu and x.shape[-1] % 32 == 0:
        ones = torch.ones(len(weight), dtype=torch.bfloat16)
        out = torch._weight_int8pack_mm(rows.bfloat16().contiguous(), weight.codes, ones) * weight.scale.T
    else:
        out = _Linear.apply(rows, weight)
    out = out.to(x.dtype).reshape(*x.shape[:-1], weight.shape[0])
    return out if bias is None else out + bias


# The weights.


class _Weight(Tensor):
    """Looks like a float matrix, and holds the plain tensors that are named in PARTS, each with a row for a row."""

    PARTS: tuple[str, ...]
    recipe: Recipe

    @staticmethod
    def __new__(cls: Any, parts: list[Tensor], recipe: Recipe, shape: Any, dtype: torch.dtype) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts[0].device)

    def __init__(self, parts: list[Tensor], recipe: Recipe, shape: Any, dtype: torch.dtype) -> None:
        self.recipe = recipe
        for name, part in zip(self.PARTS, parts, strict=True):
            setattr(self, name, part)

    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.PARTS]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.recipe.mode}, {list(self.shape)}, {self.dtype})"

    def _stable_hash_for_caching(self) -> str:
        return f"{self!r} {self.recipe} {self.requires_grad} {self.device} {[part.stride() for part in self.parts()]}"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.PARTS), (self.recipe, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], context: Any, shape: Any, _strides: Any) -> "_Weight":
        return cls([parts[name] for name in cls.PARTS], context[0], shape, context[1])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and isinstance(args[1], _Weight):
            return _linear(*args, **(kwargs or {}))
        if func is F.embedding and isinstance(args[1], IntWeight):  # tied to an int8 head
            return args[1].codes[args[0]] * args[1].scale[args[0]]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Moving, copying and cutting into rows keep the subclass. Any other operator sees plain floats."""
        self, kwargs = args[0], kwargs or {}
        if isinstance(self, _Weight) and self.ndim == 2:
            if func is aten.view.default and args[1] == [-1]:  # FSDP holds on to a flat alias of each shard
                return type(self)(self.parts(), self.recipe, (self.numel(),), self.dtype)
            if func is aten.split.Tensor and args[2:] in ((), (0,)):
                return [self[start : start + args[1]] for start in range(0, len(self), args[1])]
            if change := self._change_of_parts(func, args[1:], kwargs):
                parts, dtype = [change(part) for part in self.parts()], kwargs.get("dtype") or self.dtype
                parts = [parts[0].to(dtype)] if isinstance(self, FloatWeight) else parts
                return type(self)(parts, self.recipe, (len(parts[0]), self.shape[1]), dtype)
        if isinstance(self, IntWeight) and func is aten.copy_.default:
            return self.assign(args[1])
        if func._schema.is_mutable and isinstance(self[0] if isinstance(self, list) else self, IntWeight):
            raise TypeError(f"{func} cannot update int8 weights; use an optimizer from optim.py, which calls `store`")

        def plain(x: Any) -> Any:
            return list(map(plain, x)) if isinstance(x, list | tuple) else x.floats() if isinstance(x, _Weight) else x

        result = func(*plain(args), **kwargs)
        return self if isinstance(self, FloatWeight) and result is self.latent else result

    def _change_of_parts(self, func: Any, args: Any, kwargs: Any) -> Callable[[Tensor], Tensor] | None:
        options = {key: value for key, value in kwargs.items() if key != "dtype"}
        if func.overloadpacket in (aten.detach, aten.alias, aten.clone, aten._to_copy, aten.empty_like):
            return lambda part: func(part, **options)
        if func is aten.slice.Tensor and args[:1] in ((), (0,)):
            return lambda part: func(part, *args)
        if func is aten.new_zeros.default and len(args[0]) == 2:
            return lambda part: part.new_zeros(args[0][0], part.shape[1], **options)
        if func in (aten.view.default, aten.as_strided.default) and tuple(args[0]) == self.shape:
            return lambda part: part.detach()
        return None

    def floats(self) -> Tensor:
        return self.dequantize().to(self.dtype).view(self.shape)

    def quantized(self) -> tuple[Tensor, Tensor]:
        """int8 codes and a column of scales."""
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        return torch.mul(*self.quantized())

    # FSDP asks what to send, and then hands back what all the ranks sent. Short shards are padded to equal length.

    def to_send(self, mesh: Any) -> list[Tensor]:
        return self.parts()

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], None]:
        padding = math.ceil(self.recipe.rows / mesh.size()) - len(self)
        return [F.pad(part, (0, 0, 0, padding)).contiguous() for part in self.to_send(mesh)], None

    def fsdp_post_all_gather(self, parts: list[Tensor], _: None, dtype: torch.dtype, out: Any = None) -> Any:
        if out is None:  # later gathers refill the same memory
            kind, rows = IntWeight if len(parts) == 2 else FloatWeight, self.recipe.rows
            return kind([part[:rows] for part in parts], self.recipe, (rows, self.shape[1]), dtype), ()


class FloatWeight(_Weight):
    """Floats for the optimizer, which are rounded afresh for each matmul."""

    PARTS = ("latent",)
    latent: Tensor

    def floats(self) -> Tensor:
        return self.latent if self.ndim == 2 else self.latent.view(-1)

    def quantized(self) -> tuple[Tensor, Tensor]:
        return ternarize(self.latent) if self.recipe.mode == "bitnet" else quantize(self.latent)

    def dequantize(self) -> Tensor:
        return super().dequantize() if self.recipe.mode == "bitnet" else self.latent

    def to_send(self, mesh: Any) -> list[Tensor]:
        if self.recipe.mode != "bitnet":
            return [self.latent.to(self.recipe.gather_dtype or self.dtype)]
        total = self.latent.float().abs().sum()  # a mean of the shards' means would be wrong for uneven shards
        dist.all_reduce(total, group=mesh.get_group())
        codes, scale = ternarize(self.latent, total / (self.recipe.rows * self.shape[1]))
        return [pack(codes), scale]


class IntWeight(_Weight):
    """Codes and a scale for each row, and no float copy. uint8 codes are packed ternary ones."""

    PARTS = ("codes", "scale")
    codes: Tensor
    scale: Tensor

    def quantized(self) -> tuple[Tensor, Tensor]:
        return unpack(self.codes, self.shape[1]) if self.codes.dtype == torch.uint8 else self.codes, self.scale

    def store(self, new: Tensor, noise: Tensor | None = None) -> None:
        codes, scale = ternarize(new) if self.recipe.mode == "ternary" else quantize(new, noise=noise)
        self.codes.copy_(pack(codes) if self.recipe.mode == "ternary" else codes)
        self.scale.copy_(scale)

    def assign(self, source: Tensor) -> "IntWeight":
        if isinstance(source, IntWeight):
            self.codes.copy_(source.codes)
            self.scale.copy_(source.scale)
        else:
            self.store(source.to(self.device))
        return self


def plain_tensors(weight: Tensor) -> dict[str, Tensor]:
    """What to save for a weight, by the suffix to give its name. Checkpoints cannot hold subclasses."""
    return dict(zip(("", "_scale"), weight.parts(), strict=False)) if isinstance(weight, _Weight) else {"": weight}


def restore(codes: Tensor, scale: Tensor, columns: int) -> Tensor:
    """Floats that quantize to these codes and scales again."""
    if codes.dtype != torch.uint8:
        return codes * scale
    ternary = unpack(codes, columns)
    return ternary * (scale * (ternary.numel() / max(1, int(ternary.count_nonzero()))))  # its mean |weight| is scale


# Converting a model.


class _InputNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def _norm_first(layer: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (layer.norm(inputs[0]),)


def former_norm(name: str) -> str | None:
    """For "layers.0.mlp.up_proj.norm.weight", the norm of a plain Llama that it inherits from, if any."""
    *block, _, projection, _, _ = ["", "", *name.split(".")]
    return ".".join([*block[2:], NORM_BEFORE[projection], "weight"]) if projection in NORM_BEFORE else None


def _add_norms(model: nn.Module, layers: dict[str, Any], eps: float) -> None:
    existing, replaced = dict(model.named_parameters()), set()
    for name, layer in layers.items():
        layer.norm = _InputNorm(layer.in_features, eps, device=layer.weight.device, dtype=layer.weight.dtype)
        layer.register_forward_pre_hook(_norm_first)
        if (former := former_norm(f"{name}.norm.weight")) in existing:
            layer.norm.weight.data.copy_(existing[former])
            replaced.add(former.removesuffix(".weight"))
    for name in replaced:
        model.set_submodule(name, nn.Identity())


def convert(
    model: nn.Module, mode: str, matmuls: Iterable[str] | None = None, device: torch.device | None = None,
    gather_dtype: torch.dtype | None = None, norm_eps: float = 1e-5,
) -> None:  # fmt: skip
    """Convert the linear layers in place. The output head stays in floating point, except for mode "int8".

    `device` is where a model on the meta device will run, and `gather_dtype` is what FSDP sends int8_mixed in.
    """
    matmuls = MODES.get(mode, ()) if matmuls is None else tuple(matmuls)
    if mode not in MODES or {*matmuls} - {*MATMULS}:
        raise ValueError(f"the mode is one of {', '.join(MODES)}, and matmuls are among {', '.join(MATMULS)}")
    layers: dict[str, Any] = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    embeddings = {name: m for name, m in model.named_modules() if isinstance(m, nn.Embedding)}
    last = list(layers.items())[-1:]
    heads = [name for name, layer in last if layer.weight.shape in (e.weight.shape for e in embeddings.values())]
    if hasattr(model, "head_weight"):  # if the model says which it is, there is no need to guess
        heads = [name for name, layer in layers.items() if layer.weight is model.head_weight]
    if mode != "int8":
        layers = {name: layer for name, layer in layers.items() if name not in heads}
    elif not heads:  # the embedding is the head
        layers |= embeddings
    if mode in ("bitnet", "ternary"):
        _add_norms(model, layers, norm_eps)
    _register_onednn_mm()
    converted: dict[Tensor, nn.Parameter] = {}
    for layer in layers.values():
        old = layer.weight
        recipe = Recipe(mode, matmuls, *choose_kernel(device or old.device), len(old), gather_dtype)
        if mode in ("int8_mixed", "bitnet"):
            new: _Weight = FloatWeight([old.detach()], recipe, old.shape, old.dtype)
        else:
            codes, scale = ternarize(old.detach()) if mode == "ternary" else quantize(old.detach())
            new = IntWeight([pack(codes) if mode == "ternary" else codes, scale.clone()], recipe, old.shape, old.dtype)
        layer.weight = converted.setdefault(old, nn.Parameter(new, old.requires_grad))
