"""int8 and BitNet training, and int8 inference, for any nn.Module. This file works when copied alone.

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    convert(model, "int8_mixed")
    model(torch.randn(32, 64)).sum().backward()
    unconvert(model)  # plain weights again, to save them

Hardware multiplies int8 about twice as fast as bf16. So round each row of one matrix and each column of the other to
whole numbers times a scale, multiply the whole numbers exactly, and put the scales back. A linear layer has three such
products in training: its output, the gradient of its input, and that of its weight.

    mode          stored as         its matmuls in int8, by default
    int8_mixed    floats            output, input gradient and weight gradient
    int8_weights  int8, row scales  output and input gradient; the optimizer must call `store` (see optim.py)
    bitnet        floats            output, with the weights rounded to -1, 0 or 1
    int8          int8, row scales  none: for inference, where reading the weights is the cost
    ternary       2 bits, packed    output: a finished bitnet, for inference

`convert` swaps each linear layer's weight for a tensor subclass that takes over F.linear, so modules, names and
optimizers stay. From the top: the rounding, the layer, converting a model, the subclasses, and the kernels.
"""

import math
import os
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

aten = torch.ops.aten
MATMULS = ("output", "input_grad", "weight_grad")
MODES = {"int8_mixed": MATMULS, "int8_weights": MATMULS[:2], "bitnet": MATMULS[:1], "int8": (), "ternary": MATMULS[:1]}
MOST_DECODED_ROWS = 32  # for more, a float copy of int8 weights pays
# BitNet moves a block's norms into the projections that they fed.
NORM_BEFORE = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "input_layernorm")
NORM_BEFORE |= dict.fromkeys(["gate_proj", "up_proj"], "post_attention_layernorm")


# Floats to codes.


def quantize(x: Tensor, dim: int = -1, top: int = 127, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """x ≈ codes · scale, where the largest value along `dim` gets the code `top`.

    Given `noise`, uniform in [0, 1), the rounding is stochastic and so unbiased.
    """
    scale = x.abs().amax(dim, keepdim=True).float().clamp(min=1e-30) / top
    if noise is None:
        return (x * (1 / scale)).round().to(torch.int8), scale
    return (x / scale + noise).floor().clamp(-top, top).to(torch.int8), scale


def ternarize(weight: Tensor, mean: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """BitNet b1.58 (arXiv 2402.17764): weight ≈ scale · {-1, 0, 1}, with scale the mean |weight| of the matrix."""
    if mean is None:
        mean = weight.float().abs().mean()
    scale = mean.clamp(min=1e-5)
    codes = (weight.float() / scale).round().clamp(-1, 1)
    return codes.to(torch.int8), scale.expand(len(weight), 1)


def pack(codes: Tensor) -> Tensor:
    """Four ternary neighbours in a row to a byte, as code + 1, the first in the lowest bits."""
    digits = F.pad(codes + 1, (0, -codes.shape[1] % 4)).to(torch.uint8)
    a, b, c, d = digits.unflatten(1, (-1, 4)).unbind(-1)
    return a | b << 2 | c << 4 | d << 6


def unpack(packed: Tensor, columns: int) -> Tensor:
    digits = torch.stack([packed >> shift & 3 for shift in (0, 2, 4, 6)], -1)
    return digits.flatten(1)[:, :columns].to(torch.int8) - 1


def restore(codes: Tensor, scale: Tensor, columns: int) -> Tensor:
    """Floats that quantize to these codes and scales again."""
    if codes.dtype != torch.uint8:
        return codes * scale
    ternary = unpack(codes, columns)
    return ternary * (scale * (ternary.numel() / max(1, int(ternary.count_nonzero()))))  # its mean |weight| is scale


# The linear layer.


class Recipe(NamedTuple):
    """What a weight remembers, through every copy and slice that FSDP makes of it."""

    mode: str
    matmuls: tuple[str, ...]  # those that run in int8
    kernel: str  # this and `top` come from choose_kernel
    top: int
    rows: int  # of the whole matrix
    gather_dtype: torch.dtype | None


def _scaled_matmul(a: Tensor, codes: Tensor, scale: Tensor | int, kernel: str, top: int) -> Tensor:
    """a @ (codes · scale). A scale for each row of a and each column of codes factors out of every sum."""
    a_codes, a_scale = quantize(a, top=top)
    product = int_matmul(a_codes, codes, kernel, top) * a_scale * scale
    # This is product.to(a.dtype), under a name by which a compiled block knows to keep it, and not the int32 sums.
    return torch.ops.prims.convert_element_type(product, a.dtype)


class _Linear(torch.autograd.Function):
    """Backward treats every rounding as the identity: the straight-through estimator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any) -> Tensor:
        """x @ weight.T, for x of (tokens, in) and a weight of (out, in)."""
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
        x_grad = _input_gradient(grad, weight) if ctx.needs_input_grad[0] else None
        weight_grad = _weight_gradient(grad, x, weight.recipe) if ctx.needs_input_grad[1] else None
        return x_grad, weight_grad


def _input_gradient(grad: Tensor, weight: Any) -> Tensor:
    """grad @ weight"""
    recipe = weight.recipe
    if "input_grad" not in recipe.matmuls:
        return grad @ weight.dequantize().to(grad.dtype)
    if recipe.mode == "int8_mixed":
        codes, scale = quantize(weight.latent, dim=0)
        return _scaled_matmul(grad, codes, scale, recipe.kernel, recipe.top)
    codes, scale = weight.quantized()  # the stored scales lie along this sum, so they move into the gradient
    return _scaled_matmul(grad * scale.T, codes, 1, recipe.kernel, recipe.top).to(grad.dtype)


def _weight_gradient(grad: Tensor, x: Tensor, recipe: Recipe) -> Tensor:
    """grad.T @ x"""
    if "weight_grad" in recipe.matmuls:
        codes, scale = quantize(x, dim=0)
        return _scaled_matmul(grad.T, codes, scale, recipe.kernel, recipe.top)
    if recipe.mode == "bitnet" and "output" in recipe.matmuls:  # the input that the weights really met
        codes, scale = quantize(x)
        x = (codes * scale).to(x.dtype)
    return grad.T @ x


def _linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """What F.linear does with a converted weight."""
    rows = x.reshape(-1, x.shape[-1])
    is_few = rows.shape[0] <= MOST_DECODED_ROWS and rows.shape[1] % 32 == 0  # the kernel reads whole vectors
    is_decoding = is_few and weight.recipe.mode == "int8" and not torch.is_grad_enabled()
    out = _decode(rows, weight) if is_decoding else _Linear.apply(rows, weight)
    out = out.to(x.dtype).reshape(*x.shape[:-1], out.shape[1])
    return out if bias is None else out + bias


# Converting a model.


def convert(
    model: nn.Module,
    mode: str,
    matmuls: Iterable[str] | None = None,
    device: torch.device | None = None,
    gather_dtype: torch.dtype | None = None,
    norm_eps: float = 1e-5,
) -> None:
    """Convert the linear layers in place. The output head stays in floating point, except for mode "int8".

    `device` is where a model on the meta device will run, and `gather_dtype` is what FSDP sends int8_mixed in.
    """
    matmuls = MODES.get(mode, ()) if matmuls is None else tuple(matmuls)
    if mode not in MODES or {*matmuls} - {*MATMULS}:
        raise ValueError(f"the mode is one of {', '.join(MODES)}, and matmuls are among {', '.join(MATMULS)}")
    layers = _layers_to_convert(model, mode)
    if mode in ("bitnet", "ternary"):
        _add_norms(model, layers, norm_eps)
    _register_operators()
    converted: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
    for layer in layers.values():
        old = layer.weight
        kernel, top = choose_kernel(device or old.device)
        new = _converted(old.detach(), Recipe(mode, matmuls, kernel, top, len(old), gather_dtype))
        layer.weight = converted.setdefault(old, nn.Parameter(new, old.requires_grad))


def unconvert(model: nn.Module) -> None:
    """Give every converted layer a plain weight again, with the values that it computed with. Make a new optimizer.

    Activations are no longer rounded. A BitNet keeps the norms that it was given, so it does not become a Llama.
    """
    plain: dict[Tensor, nn.Parameter] = {}
    for layer in model.modules():
        old = getattr(layer, "weight", None)
        if isinstance(old, _Weight):
            floats = old.dequantize().detach().to(old.dtype)
            layer.weight = plain.setdefault(old, nn.Parameter(floats, old.requires_grad))


def _layers_to_convert(model: nn.Module, mode: str) -> dict[str, Any]:
    linears = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    head = _head_weight(model)
    hidden = {name: layer for name, layer in linears.items() if layer.weight is not head}
    if not (linears if mode == "int8" else hidden):
        raise ValueError("there is nothing to convert: this model has no nn.Linear besides its output head")
    if mode != "int8":
        return hidden
    if len(hidden) < len(linears):
        return linears
    # No linear layer is the head, so the embedding is.
    return linears | {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Embedding)}


def _head_weight(model: Any) -> Tensor | None:
    """The same guess as in optim.py, which this file may be copied without."""
    if hasattr(model, "head_weight"):
        return model.head_weight
    linears = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    shapes = [module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)]
    return linears[-1] if linears and linears[-1].shape in shapes else None


def _converted(floats: Tensor, recipe: Recipe) -> Tensor:
    if recipe.mode in ("int8_mixed", "bitnet"):
        return FloatWeight([floats], recipe, floats.shape, floats.dtype)
    codes, scale = _codes_to_store(floats, recipe)
    return IntWeight([codes, scale.clone()], recipe, floats.shape, floats.dtype)


def _codes_to_store(floats: Tensor, recipe: Recipe, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if recipe.mode != "ternary":
        return quantize(floats, noise=noise)
    codes, scale = ternarize(floats)
    return pack(codes), scale


def _add_norms(model: nn.Module, layers: dict[str, Any], eps: float) -> None:
    """A BitNet normalizes the input of every projection, and has no other norms in its blocks."""
    existing = dict(model.named_parameters())
    replaced = set()
    for name, layer in layers.items():
        layer.norm = _InputNorm(layer.in_features, eps, device=layer.weight.device, dtype=layer.weight.dtype)
        layer.register_forward_pre_hook(_norm_first)
        former = former_norm(f"{name}.norm.weight")
        if former in existing:
            layer.norm.weight.data.copy_(existing[former])
            replaced.add(former.removesuffix(".weight"))
    for name in replaced:
        model.set_submodule(name, nn.Identity())


def former_norm(name: str) -> str | None:
    """For "layers.0.mlp.up_proj.norm.weight", the norm of a plain Llama that it inherits from, if any."""
    parts = name.split(".")
    if len(parts) < 3 or parts[-3] not in NORM_BEFORE:
        return None
    return ".".join([*parts[:-4], NORM_BEFORE[parts[-3]], "weight"])


class _InputNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def _norm_first(layer: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (layer.norm(inputs[0]),)


# The weights. Most of the base class is what torch.compile and FSDP ask of any tensor subclass.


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

    def quantized(self) -> tuple[Tensor, Tensor]:
        """int8 codes and a column of scales."""
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        codes, scale = self.quantized()
        return codes * scale

    def floats(self) -> Tensor:
        """What an operator sees that knows nothing of this class."""
        return self.dequantize().to(self.dtype).view(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and isinstance(args[1], _Weight):
            return _linear(*args, **(kwargs or {}))
        if func is F.embedding and isinstance(args[1], IntWeight):  # tied to an int8 head
            return args[1].codes[args[0]] * args[1].scale[args[0]]
        if func is torch.autograd.grad:
            return _gradients(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Moving, copying and cutting into rows keep the subclass. Any other operator sees plain floats."""
        self = args[0]
        kwargs = kwargs or {}
        if isinstance(self, _Weight) and self.ndim == 2:
            result = self._as_subclass(func, args[1:], kwargs)
            if result is not None:
                return result
        if isinstance(self, IntWeight) and func is aten.copy_.default:
            return self.assign(args[1])
        if func._schema.is_mutable and isinstance(self[0] if isinstance(self, list) else self, IntWeight):
            raise TypeError(f"{func} cannot update int8 weights; use an optimizer from optim.py, which calls `store`")
        result = func(*_as_floats(args), **kwargs)
        is_in_place = isinstance(self, FloatWeight) and result is self.latent
        return self if is_in_place else result

    def _as_subclass(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of an operator that keeps the subclass, or None for any other."""
        if func is aten.view.default and args[0] == [-1]:  # FSDP holds on to a flat alias of each shard
            return type(self)(self.parts(), self.recipe, (self.numel(),), self.dtype)
        if func is aten.split.Tensor and args[1:] in ((), (0,)):
            return [self[start : start + args[0]] for start in range(0, len(self), args[0])]
        change = self._change_of_parts(func, args, kwargs)
        if change is None:
            return None
        dtype = kwargs.get("dtype") or self.dtype
        parts = [change(part) for part in self.parts()]
        if isinstance(self, FloatWeight):
            parts = [parts[0].to(dtype)]
        return type(self)(parts, self.recipe, (len(parts[0]), self.shape[1]), dtype)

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

    # torch.compile takes a subclass apart, and puts it together again.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.PARTS), (self.recipe, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], context: Any, shape: Any, _strides: Any) -> "_Weight":
        recipe, dtype = context
        return cls([parts[name] for name in cls.PARTS], recipe, shape, dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.recipe.mode}, {list(self.shape)}, {self.dtype})"

    def _stable_hash_for_caching(self) -> str:
        """The compiler's cache does not look inside F.linear. Without the source here, it would outlive an edit."""
        source = zlib.crc32(Path(__file__).read_bytes())
        strides = [part.stride() for part in self.parts()]
        return f"{self!r} {self.recipe} {self.requires_grad} {self.device} {strides} {source}"

    # FSDP asks what to send, and then hands back what all the ranks sent.

    def to_send(self, mesh: Any) -> list[Tensor]:
        return self.parts()

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], list[Tensor]]:
        """What to gather, and what to hand back as it is."""
        padding = math.ceil(self.recipe.rows / mesh.size()) - len(self)  # short shards are padded to equal length
        parts = [F.pad(part, (0, 0, 0, padding)).contiguous() for part in self.to_send(mesh)]
        if mesh.size() == 1:  # in a group of one, FSDP passes on only the first tensor, and the scales would be lost
            return parts[:1], parts[1:]
        return parts, []

    def fsdp_post_all_gather(self, parts: list[Tensor], kept: list[Tensor], dtype: torch.dtype, out: Any = None) -> Any:
        if out is not None:  # later gathers refill the same memory
            if kept:
                out.scale.data.copy_(kept[0])
            return None
        parts = [part[: self.recipe.rows] for part in (*parts, *kept)]
        kind = IntWeight if len(parts) == 2 else FloatWeight
        return kind(parts, self.recipe, (self.recipe.rows, self.shape[1]), dtype), ()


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
        if self.codes.dtype == torch.uint8:
            return unpack(self.codes, self.shape[1]), self.scale
        return self.codes, self.scale

    def store(self, new: Tensor, noise: Tensor | None = None) -> None:
        codes, scale = _codes_to_store(new, self.recipe, noise)
        self.codes.copy_(codes)
        self.scale.copy_(scale)

    def assign(self, source: Tensor) -> "IntWeight":
        if isinstance(source, IntWeight):
            self.codes.copy_(source.codes)
            self.scale.copy_(source.scale)
        else:
            self.store(source.to(self.device))
        return self


def _gradients(outputs: Any, inputs: list[Tensor], materialize_grads: bool, **options: Any) -> tuple[Any, ...]:
    """torch.autograd.grad, with the subclass left on: a block that is recomputed in backward must round as before."""
    edges = [torch.autograd.graph.get_gradient_edge(x) for x in inputs]
    if not materialize_grads:
        return torch.autograd.grad(outputs, edges, **options)
    options["allow_unused"] = True  # torch does not fill in zeros for edges
    gradients = torch.autograd.grad(outputs, edges, **options)
    pairs = zip(inputs, gradients, strict=True)
    return tuple(torch.zeros(x.shape, dtype=x.dtype, device=x.device) if grad is None else grad for x, grad in pairs)


def _as_floats(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_as_floats(item) for item in argument]
    return argument.floats() if isinstance(argument, _Weight) else argument


def plain_tensors(weight: Tensor) -> dict[str, Tensor]:
    """What to save for a weight, by the suffix to give its name. Checkpoints cannot hold subclasses."""
    parts = weight.parts() if isinstance(weight, _Weight) else [weight]
    return dict(zip(("", "_scale"), parts, strict=False))


# The kernels.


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
    if has.get("avx2"):
        return "onednn", 127 if has.get("avx_vnni") else 63
    return "reference", 127


def int_matmul(a: Tensor, b: Tensor, kernel: str, top: int = 127) -> Tensor:
    """a @ b for int8 matrices, with |a| ≤ top. The sums are exact; onednn returns them as fp32."""
    rows, inner = a.shape
    columns = b.shape[1]
    if inner > 2**16:  # an int32 sum of more products could overflow
        parts = zip(a.split(2**16, 1), b.split(2**16), strict=True)
        return torch.stack([int_matmul(x, y, kernel, top).long() for x, y in parts]).sum(0)
    least = 2 if a.is_cpu and kernel == "int_mm" else 1
    if kernel == "reference" or rows < least or inner < least or columns < least:
        return (a.cpu().double() @ b.cpu().double()).to(a.device, torch.int32)  # doubles hold these sums exactly
    if kernel == "onednn":
        return torch.ops.flatllama.onednn_mm(a, b, top)
    if a.is_cpu:
        return torch._int_mm(a, b)
    # Tensor cores want over 16 rows, and widths in eights.
    a = F.pad(a, (0, -inner % 8, 0, max(32 - rows, -rows % 8)))
    b_columns = F.pad(b.T, (0, -inner % 8, 0, -columns % 8))
    return torch.ops.flatllama.cublas_mm(a, b_columns)[:rows, :columns]


def _cublas_mm(a: Tensor, b_columns: Tensor) -> Tensor:
    """cuBLAS wants a stored by rows, and b by columns."""
    return torch._int_mm(a.contiguous(), b_columns.contiguous().T)


def _onednn_mm(a: Tensor, b: Tensor, top: int) -> Tensor:
    """oneDNN wants its first operand unsigned, so shift it, and declare the shift as its zero point."""
    unsigned = a.contiguous().view(torch.uint8) + (top + 1)
    packed = torch.ops.onednn.qlinear_prepack(b.T.contiguous(), None)
    scales = torch.ones(b.shape[1])
    zero_points = torch.zeros(b.shape[1], dtype=torch.long)
    plain_fp32: Any = None, 1.0, 0, torch.float32, "none", [], ""  # no bias, no rescaling and no activation
    return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, top + 1, packed, scales, zero_points, *plain_fp32)


@cache
def _register_operators() -> None:
    """As opaque operators: the compiler cannot trace oneDNN's packed weights, and takes contiguous() as a mere hint."""
    onednn = torch.library.custom_op("flatllama::onednn_mm", _onednn_mm, mutates_args=())
    onednn.register_fake(lambda a, b, top: a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32))
    by_rows = [torch.Tag.needs_contiguous_strides]
    cublas = torch.library.custom_op("flatllama::cublas_mm", _cublas_mm, mutates_args=(), tags=by_rows)
    cublas.register_fake(lambda a, b_columns: a.new_empty((a.shape[0], b_columns.shape[0]), dtype=torch.int32))


def _decode(rows: Tensor, weight: Any) -> Tensor:
    """For a few tokens, where the time goes into reading the weights: read each code once, and make no float copy."""
    is_compiling = torch.compiler.is_compiling() or type(rows) is not Tensor  # torch 2.11 shows only its stand-ins
    if is_compiling and (rows.shape[0] == 1 or not rows.is_cpu):
        return _product_by_words(rows.float(), weight.codes) * weight.scale.T
    if rows.is_cpu:  # this kernel wants rows and scales in bf16, whose rounding is far finer than that of the codes
        return torch._weight_int8pack_mm(rows.bfloat16().contiguous(), weight.codes, weight.scale.bfloat16().view(-1))
    return _Linear.apply(rows, weight)


def _product_by_words(rows: Tensor, codes: Tensor) -> Tensor:
    """rows @ codes.T, for the compiler. It is slow to widen bytes, so read them in fours, and shift each one out."""
    count, columns = rows.shape
    words = codes.view(torch.int32)  # (out, columns / 4), with the first code in the lowest byte
    lanes = rows.reshape(count, columns // 4, 4).permute(2, 0, 1).contiguous()  # lane i meets byte i of each word
    # as_strided makes the compiler finish the lanes first, and not fuse what made them into every sum.
    lanes = lanes.as_strided(lanes.shape, lanes.stride())
    # Shifting a byte to the top, and then down to the bottom, extends its sign.
    products = [lanes[i, :, None] * ((words << (24 - 8 * i)) >> 24) for i in range(4)]
    return (products[0] + products[1] + products[2] + products[3]).sum(-1)
