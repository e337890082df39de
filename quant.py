"""int8 and BitNet training, and int8 inference, for any nn.Module. This file works when copied alone.

    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 100))
    convert(model, "bitnet")  # before the optimizer is made
    model(torch.arange(32)).sum().backward()
    torch.save(model.state_dict(), "weights.pt")
    model.load_state_dict(torch.load("weights.pt"))  # exact, into any model that was converted in the same way

Hardware multiplies int8 about twice as fast as bf16. So round each row of one matrix and each column of the other to
whole numbers times a scale, multiply the whole numbers exactly, and put the scales back. A linear layer has three such
products in training: its output, the gradient of its input, and that of its weight.

    mode          stored as         its matmuls in int8, by default
    int8_mixed    floats            output, input gradient and weight gradient
    int8_weights  int8, row scales  output and input gradient
    bitnet        floats            output, with the weights rounded to -1, 0 or 1
    int8          int8, row scales  none: for inference, where reading the weights is the cost
    ternary       2 bits, packed    output: a finished bitnet, for inference

`convert` swaps each linear layer's weight for a tensor subclass that takes over F.linear, so modules, names and
optimizers stay. From the top: the rounding, the layer, converting a model, the subclasses, and the kernels.

The contract with optim.py: a weight that has the method `store` is int8. `dequantize()` reads it as fp32, and
`store(new, noise)` writes it, so other optimizers cannot. A weight that has `latent` only wraps those floats.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

aten = torch.ops.aten
MATMULS = ("output", "input_grad", "weight_grad")
MODES = {"int8_mixed": MATMULS, "int8_weights": MATMULS[:2], "bitnet": MATMULS[:1], "int8": (), "ternary": MATMULS[:1]}
BITNETS = ("bitnet", "ternary")


# Floats to codes.


def quantize(x: Tensor, dim: int = -1, top: int = 127, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """x ≈ codes · scale, where the largest value along `dim` gets the code `top`.

    Given `noise`, uniform in [0, 1), the rounding is stochastic and so unbiased.
    """
    scale = x.abs().amax(dim, keepdim=True).float().clamp(min=1e-30) / top
    if noise is None:
        return (x * (1 / scale)).round_().to(torch.int8), scale
    return (x / scale + noise).floor().clamp(-top, top).to(torch.int8), scale


def ternarize(weight: Tensor, mean: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """BitNet b1.58 (arXiv 2402.17764): weight ≈ scale · {-1, 0, 1}, with scale the mean |weight| of the matrix."""
    scale = (weight.float().abs().mean() if mean is None else mean).clamp(min=1e-5)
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
    rows: int  # of the whole matrix
    gather_dtype: torch.dtype | None


def _scaled_matmul(a: Tensor, codes: Tensor, scale: Tensor | int, is_ternary: bool = False) -> Tensor:
    """a @ (codes · scale). A scale for each row of a and each column of codes factors out of every sum."""
    kernel, top = choose_kernel(a.device)
    top = 127 if is_ternary else top  # ternary products cannot saturate
    a_codes, a_scale = quantize(a, top=top)
    product = int_matmul(a_codes, codes, kernel, top) * a_scale * scale
    # This is product.to(a.dtype), under a name by which a compiled block knows to keep it, and not the int32 sums.
    return torch.ops.prims.convert_element_type(product, a.dtype)


class _Linear(torch.autograd.Function):
    """(tokens, in) @ (out, in).T. Backward treats every rounding as the identity: the straight-through estimator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        if "output" not in weight.recipe.matmuls:
            return x @ weight.dequantize().to(x.dtype).T
        codes, scale = weight.quantized()
        return _scaled_matmul(x, codes.T, scale.T, weight.recipe.mode in BITNETS)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_grad = _input_gradient(grad, weight) if ctx.needs_input_grad[0] else None
        return x_grad, _weight_gradient(grad, x, weight.recipe) if ctx.needs_input_grad[1] else None


def _input_gradient(grad: Tensor, weight: Any) -> Tensor:
    if "input_grad" not in weight.recipe.matmuls:
        return grad @ weight.dequantize().to(grad.dtype)
    if weight.recipe.mode == "int8_mixed":
        return _scaled_matmul(grad, *quantize(weight.latent, dim=0))
    codes, scale = weight.quantized()  # the stored scales lie along this sum, so they move into the gradient
    return _scaled_matmul(grad * scale.T, codes, 1).to(grad.dtype)


def _weight_gradient(grad: Tensor, x: Tensor, recipe: Recipe) -> Tensor:
    if "weight_grad" in recipe.matmuls:
        return _scaled_matmul(grad.T, *quantize(x, dim=0))
    if recipe.mode == "bitnet" and "output" in recipe.matmuls:  # the input that the weights really met
        x = torch.mul(*quantize(x)).to(x.dtype)
    return grad.T @ x


def _linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    rows = x.reshape(-1, x.shape[-1])
    out = _infer(rows, weight) if weight.recipe.mode == "int8" else _Linear.apply(rows, weight)
    out = out.to(x.dtype).reshape(*x.shape[:-1], out.shape[1])
    return out if bias is None else out + bias.to(x.dtype)


# Converting a model.


def convert(model: nn.Module, mode: str, matmuls: Any = None, gather_dtype: Any = None, norm_eps: float = 1e-5) -> None:
    """Convert the linear layers in place. `matmuls` are some of MATMULS, and FSDP sends int8_mixed in `gather_dtype`.

    The output layer stays in floats, except in mode "int8". It is the one with `model.head_weight`, which may be None,
    or else the last of several. A warning names each matrix that is left, but for embeddings and their head.
    """
    matmuls = MODES.get(mode, ()) if matmuls is None else tuple(matmuls)
    if mode not in MODES or {*matmuls} - {*MATMULS}:
        raise ValueError(f"the mode is one of {', '.join(MODES)}, and matmuls are among {', '.join(MATMULS)}")
    if any(isinstance(p, Weight) or p._post_accumulate_grad_hooks for p in model.parameters()):
        raise ValueError("convert a model only once, and before step_in_backward")
    layers = _layers_to_convert(model, mode)
    if mode in BITNETS:
        _add_norms(model, layers, norm_eps)
    _replace_weights(layers.values(), lambda old: _converted(old, Recipe(mode, matmuls, len(old), gather_dtype)))
    torch.serialization.add_safe_globals([Weight, IntWeight, Recipe])  # so that a default torch.load opens them
    tables = [module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)]
    matrices = {name: p for name, p in model.named_parameters() if p.ndim > 1 and p.shape not in tables}
    if left := [name for name, p in matrices.items() if not isinstance(p, Weight)]:
        warnings.warn(f"convert leaves these in floats: {', '.join(left)}", stacklevel=2)


def unconvert(model: nn.Module) -> None:
    """Give the int8 layers plain weights again. A BitNet stays as it is, since no plain layer computes as it does."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(getattr(layer, "weight", None), Weight)]
    _replace_weights([layer for layer in layers if layer.weight.recipe.mode not in BITNETS], Weight.floats)


def _layers_to_convert(model: nn.Module, mode: str) -> dict[str, Any]:
    modules = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Embedding)}
    linears = [layer for layer in modules.values() if isinstance(layer, nn.Linear)]
    head = getattr(model, "head_weight", linears[-1].weight if linears and len(modules) > 1 else None)
    # nn.MultiheadAttention multiplies by its weights out of our sight, and gives its out_proj this class to say so.
    weights = {m.weight for m in linears if not isinstance(m, nn.modules.linear.NonDynamicallyQuantizableLinear)}
    embeddings = {layer.weight for layer in modules.values() if isinstance(layer, nn.Embedding)}
    chosen = weights | {head} if mode == "int8" else weights - {head} - embeddings
    return {name: layer for name, layer in modules.items() if layer.weight in chosen}


def _converted(floats: Tensor, recipe: Recipe) -> Tensor:
    if recipe.mode in ("int8_mixed", "bitnet"):
        return Weight([floats], floats.shape, recipe, floats.dtype)
    return IntWeight(_codes_to_store(floats, recipe), floats.shape, recipe, floats.dtype)


def _codes_to_store(floats: Tensor, recipe: Recipe, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if recipe.mode != "ternary":
        return quantize(floats, noise=noise)
    codes, scale = ternarize(floats)
    return pack(codes), scale.clone()


def _replace_weights(layers: Iterable[Any], change: Callable[[Any], Tensor]) -> None:
    def refuse(*_: Any) -> None:  # an older optimizer would step the old weights, and the model's would never move
        raise ValueError("convert or unconvert has replaced this weight; make the optimizer after them")

    new: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
    for layer in layers:
        old = layer.weight
        layer.weight = new.setdefault(old, nn.Parameter(change(old.detach()), old.requires_grad))
        old.__class__ = type("Replaced", (type(old),), {"grad": property(refuse, refuse)})


# A BitNet normalizes the input of every projection, and has no other norms in its blocks.


def _add_norms(model: nn.Module, layers: dict[str, Any], eps: float) -> None:
    existing = dict(model.named_parameters())
    for name, layer in layers.items():
        layer.norm = nn.RMSNorm(layer.in_features, eps, device=layer.weight.device, dtype=layer.weight.dtype)
        layer.register_forward_pre_hook(_norm_first)
        layer.register_state_dict_post_hook(_save_latent)
        former = former_norm(f"{name}.norm.weight")
        if former in existing:
            layer.norm.weight.data.copy_(existing[former])
            model.set_submodule(former.removesuffix(".weight"), nn.Identity())


def former_norm(name: str) -> str | None:
    """For "layers.0.mlp.up_proj.norm.weight", the norm of a plain Llama that it inherits from, if any."""
    former = re.sub(r"\w+\.[qkv]_proj\.norm", "input_layernorm", name)
    former = re.sub(r"\w+\.(gate|up)_proj\.norm", "post_attention_layernorm", former)
    return former if former != name else None


def _norm_first(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    return F.rms_norm(inputs[0], layer.norm.normalized_shape, layer.norm.weight.to(inputs[0].dtype), layer.norm.eps)


def _save_latent(_layer: Any, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
    """The state dict holds the plain floats behind the ternary weights, so that any tool can save it."""
    state[f"{prefix}weight"] = getattr(state[f"{prefix}weight"], "latent", state[f"{prefix}weight"])


# The weights. Most of this is what torch.compile and FSDP ask of any tensor subclass.

COPIES = (aten.detach, aten.alias, aten.clone, aten._to_copy, aten.empty_like)


class Weight(Tensor):
    """Looks like a float matrix, and holds the plain tensors that are named in PARTS, each with a row for a row."""

    PARTS: tuple[str, ...] = ("latent",)  # floats for the optimizer, which are rounded afresh for each matmul

    def __new__(cls: Any, parts: Any, shape: Any, recipe: Recipe, dtype: torch.dtype) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts[0].device)

    def __init__(self, parts: Any, shape: Any, recipe: Recipe, dtype: torch.dtype) -> None:
        self.recipe = recipe
        vars(self).update(zip(self.PARTS, parts, strict=True))

    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.PARTS]

    def quantized(self: Any) -> tuple[Tensor, Tensor]:
        return ternarize(self.latent) if self.recipe.mode == "bitnet" else quantize(self.latent)

    def dequantize(self: Any) -> Tensor:
        return self.latent if self.recipe.mode == "int8_mixed" else torch.mul(*self.quantized())

    def floats(self: Any) -> Tensor:
        return (self.dequantize().to(self.dtype) if isinstance(self, IntWeight) else self.latent).view(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and isinstance(args[1], Weight):
            return _linear(*args, **(kwargs or {}))
        if func is F.embedding and isinstance(args[1], IntWeight):  # tied to an int8 head
            codes, scale = args[1].parts()
            return (codes[args[0]] * scale[args[0]]).to(args[1].dtype)
        if func is torch.autograd.grad:  # with the subclass left on, so that a recomputed block rounds as before
            return func(args[0], [torch.autograd.graph.get_gradient_edge(x) for x in args[1]], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any) -> Any:  # type: ignore[override]
        """Moving, copying and cutting into rows keep the subclass. Any other operator sees plain floats."""
        self, *rest = args
        if isinstance(self, IntWeight) and func is aten.copy_.default:
            return self.store(rest[0] if isinstance(rest[0], IntWeight) else rest[0].to(self.device))
        if func._schema.is_mutable and isinstance(self[0] if isinstance(self, list) else self, IntWeight):
            raise TypeError(f"{func} cannot update int8 weights; use an optimizer from optim.py, which calls `store`")
        op = func.overloadpacket if isinstance(self, Weight) and self.ndim == 2 else None
        if op is aten.split and rest[1:] in ([], [0]):
            return [self[start : start + rest[0]] for start in range(0, len(self), rest[0])]
        if op in (aten.view, aten.as_strided) and rest[0] in (list(self.shape), [-1]):
            shape = (self.numel(),) if rest[0] == [-1] else self.shape  # FSDP holds on to a flat alias of each shard
            return type(self)([part.detach() for part in self.parts()], shape, self.recipe, self.dtype)
        options = {key: value for key, value in kwargs.items() if key != "dtype" or not isinstance(self, IntWeight)}
        if op in COPIES or (op is aten.slice and rest[:1] in ([], [0])):
            parts = [func(part, *rest, **options) for part in self.parts()]
        elif op is aten.new_zeros and len(rest[0]) == 2:
            parts = [part.new_zeros(rest[0][0], part.shape[1], **options) for part in self.parts()]
        else:
            return func(*torch.utils._pytree.tree_map_only(Weight, Weight.floats, args), **kwargs)
        return type(self)(parts, (len(parts[0]), self.shape[1]), self.recipe, kwargs.get("dtype") or self.dtype)

    # torch.compile takes a subclass apart, and puts it together again.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.PARTS), (self.recipe, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], context: Any, shape: Any, _strides: Any) -> "Weight":
        return cls([parts[name] for name in cls.PARTS], shape, *context)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.recipe}, {list(self.shape)}, {self.dtype}, {self.device})"

    def _stable_hash_for_caching(self) -> str:
        """The compiler's cache does not look inside F.linear. Without the source here, it would outlive an edit."""
        strides = [part.stride() for part in self.parts()]
        return f"{self!r} {self.requires_grad} {strides} {CPU_KERNEL} {Path(__file__).read_bytes()!r}"

    # FSDP asks what to send and what to keep, and then hands back what all the ranks sent.

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], list[Tensor]]:
        parts = self.parts()
        if self.recipe.mode == "int8_mixed":
            parts = [parts[0].to(self.recipe.gather_dtype or self.dtype)]
        if self.recipe.mode == "bitnet":
            total = parts[0].float().abs().sum()  # a mean of the shards' means would be wrong for uneven shards
            torch.distributed.all_reduce(total, group=mesh.get_group())
            codes, scale = ternarize(parts[0], total / (self.recipe.rows * self.shape[1]))
            parts = [pack(codes), scale]
        padding = (self.recipe.rows + mesh.size() - 1) // mesh.size() - len(self)  # up to the longest shard's rows
        parts = [F.pad(part, (0, 0, 0, padding)).contiguous() for part in parts]
        # In a group of one, FSDP passes on only the first tensor, and the scales would be lost.
        return (parts[:1], parts[1:]) if mesh.size() == 1 else (parts, [])

    def fsdp_post_all_gather(self, parts: list[Tensor], kept: list[Tensor], dtype: torch.dtype, out: Any = None) -> Any:
        if out is not None:  # later gathers refill the same memory
            return out.scale.data.copy_(kept[0]) if kept else None
        parts = [part[: self.recipe.rows] for part in (*parts, *kept)]
        kind = IntWeight if len(parts) == 2 else Weight
        return kind(parts, (self.recipe.rows, self.shape[1]), self.recipe, dtype), ()


class IntWeight(Weight):
    """Codes and a scale for each row, and no float copy. uint8 codes are packed ternary ones."""

    PARTS = ("codes", "scale")

    def quantized(self: Any) -> tuple[Tensor, Tensor]:
        return unpack(self.codes, self.shape[1]) if self.codes.dtype == torch.uint8 else self.codes, self.scale

    def store(self: Any, new: Tensor, noise: Tensor | None = None) -> Tensor:
        codes, scale = new.parts() if isinstance(new, IntWeight) else _codes_to_store(new, self.recipe, noise)
        self.codes.copy_(codes)
        self.scale.copy_(scale)
        return self


def plain_tensors(weight: Tensor) -> dict[str, Tensor]:
    """What to save for a weight, by the suffix to give its name. Checkpoints cannot hold subclasses."""
    return dict(zip(("", "_scale"), weight.parts(), strict=False)) if isinstance(weight, Weight) else {"": weight}


# The kernels.


def _cpu_kernel() -> tuple[str, int]:
    """Without VNNI, x86 adds pairs of byte products in 16 bits, and saturates silently. 7 bits on one side fit."""
    has = torch.cpu.get_capabilities() if torch.backends.mkldnn.is_available() else {}
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("AVX2", "AVX512_CORE"):
        has = {"avx2": has.get("avx2")}
    if has.get("avx512_vnni"):
        return "int_mm", 127
    if has.get("avx2"):
        return "onednn", 127 if has.get("avx_vnni") else 63
    return "reference", 127


CPU_KERNEL = _cpu_kernel()


def choose_kernel(device: torch.device) -> tuple[str, int]:
    """The fastest exact kernel for this hardware, and the largest code that its first operand may hold."""
    return {"cpu": CPU_KERNEL, "cuda": ("int_mm", 127), "meta": ("int_mm", 127)}.get(device.type, ("reference", 127))


def int_matmul(a: Tensor, b: Tensor, kernel: str, top: int = 127) -> Tensor:
    """a @ b for int8 matrices, with |a| ≤ top. The sums are exact; onednn returns them as fp32."""
    rows, inner = a.shape
    columns = b.shape[1]
    if inner > 2**16:  # an int32 sum of more products could overflow
        parts = zip(a.split(2**16, 1), b.split(2**16), strict=True)
        return torch.stack([int_matmul(x, y, kernel, top).long() for x, y in parts]).sum(0)
    least = 2 if a.is_cpu and kernel == "int_mm" else 1
    if kernel == "reference" or rows < least or inner < least or columns < least:  # min() would cause recompiles
        return (a.cpu().double() @ b.cpu().double()).to(a.device, torch.int32)  # doubles hold these sums exactly
    if kernel == "onednn":
        return torch.ops.flatllama.onednn_mm(a, b.T, top)
    if a.is_cpu:
        return torch._int_mm(a, b)
    # Tensor cores want over 16 rows, and widths in eights.
    a = F.pad(a, (0, -inner % 8, 0, max(32 - rows, -rows % 8)))
    b_columns = F.pad(b.T, (0, -inner % 8, 0, -columns % 8))
    return torch.ops.flatllama.cublas_mm(a, b_columns)[:rows, :columns]


# Opaque operators: the compiler takes contiguous() as a mere hint, and cannot trace oneDNN's packed weights.


@torch.library.custom_op("flatllama::cublas_mm", mutates_args=(), tags=[torch.Tag.needs_contiguous_strides])
def _cublas_mm(a: Tensor, b_columns: Tensor) -> Tensor:
    return torch._int_mm(a.contiguous(), b_columns.contiguous().T)  # cuBLAS wants a stored by rows, and b by columns


@torch.library.custom_op("flatllama::onednn_mm", mutates_args=(), tags=[torch.Tag.needs_contiguous_strides])
def _onednn_mm(a: Tensor, b_columns: Tensor, top: int) -> Tensor:
    """oneDNN wants its first operand unsigned, so shift it, and declare the shift as its zero point."""
    unsigned = a.contiguous().view(torch.uint8) + (top + 1)
    packed = torch.ops.onednn.qlinear_prepack(b_columns.contiguous(), None)
    unscaled = torch.ones(len(b_columns)), torch.zeros(len(b_columns), dtype=torch.long)  # b's scales and zero points
    plain_fp32: Any = None, 1.0, 0, torch.float32, "none", [], ""  # no bias, no rescaling and no activation
    return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, top + 1, packed, *unscaled, *plain_fp32)


_cublas_mm.register_fake(lambda a, b_columns: a.new_empty((a.shape[0], b_columns.shape[0]), dtype=torch.int32))
_onednn_mm.register_fake(lambda a, b_columns, top: a.new_empty((a.shape[0], b_columns.shape[0]), dtype=torch.float32))


def _infer(rows: Tensor, weight: Any) -> Tensor:
    """For a few tokens, where the time goes into reading the weights: read each code once, and make no float copy."""
    # For more, a float copy pays. And the kernels read whole vectors.
    is_suited = not torch.is_grad_enabled() and rows.shape[0] <= 32 and rows.shape[1] % 32 == 0
    is_compiling = torch.compiler.is_compiling() or type(rows) is not Tensor  # torch 2.11 shows only its stand-ins
    if is_suited and is_compiling and (rows.shape[0] == 1 or not rows.is_cpu):
        return _product_by_words(rows.float(), weight.codes) * weight.scale.T
    if is_suited and rows.is_cpu:  # this kernel takes rows and scales in bf16, which is far finer than the codes
        return torch._weight_int8pack_mm(rows.bfloat16().contiguous(), weight.codes, weight.scale.bfloat16().view(-1))
    return _Linear.apply(rows, weight)


# The compiler's code stalls on the stack, at a third of the speed, if it loads integers with AVX2, or floats with
# AVX-512 and then takes their bits for integers.
WORD = torch.float32 if torch.backends.cpu.get_cpu_capability() == "AVX2" else torch.int32


def _product_by_words(rows: Tensor, codes: Tensor) -> Tensor:
    """rows @ codes.T, for the compiler. It is slow to widen bytes, so read them in fours, and shift each one out."""
    lanes = rows.unflatten(1, (-1, 4)).permute(2, 0, 1).contiguous()  # lane i meets byte i of each word
    # as_strided makes the compiler finish the lanes first, and not fuse what made them into every sum.
    lanes = lanes.as_strided(lanes.shape, lanes.stride())
    sums = []
    for part in codes.view(WORD).chunk(4 if rows.is_cpu else 1):  # a core reads several streams faster than one
        words = part.view(torch.int32)
        # Shifting a byte to the top, and then down to the bottom, extends its sign.
        a, b, c, d = (lanes[i, :, None] * ((words << (24 - 8 * i)) >> 24) for i in range(4))
        sums.append((a + b + c + d).sum(-1))
    return torch.cat(sums, -1)
