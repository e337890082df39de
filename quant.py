"""int8 and BitNet training, and int8 inference, for any nn.Module. This file works when copied alone.

    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 100))
    convert(model, "bitnet")  # before the optimizer is made
    model(torch.arange(32)).sum().backward()
    torch.save(model.state_dict(), "weights.pt")
    model.load_state_dict(torch.load("weights.pt"))  # exact, into any model that was converted in the same way

Hardware multiplies int8 about twice as fast as bf16. So round each row of one matrix and each column of the other to
integer codes times a scale, multiply the codes exactly, and put the scales back. A linear layer has three such
matmuls in training: its output, the gradient of its input, and that of its weight.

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

from __future__ import annotations

import math
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils._pytree import tree_map_only

if TYPE_CHECKING:
    from torch._ops import OpOverload
    from torch.distributed.device_mesh import DeviceMesh

MATMULS = ("output", "input_grad", "weight_grad")
MODES = {  # and which of the matmuls each runs in int8, by default
    "int8_mixed": ("output", "input_grad", "weight_grad"),
    "int8_weights": ("output", "input_grad"),
    "bitnet": ("output",),
    "int8": (),
    "ternary": ("output",),
}
BITNET_MODES = ("bitnet", "ternary")


# Floats to codes, and back.


def quantize(x: Tensor, dim: int = -1, max_code: int = 127, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Absmax quantization: x ≈ codes · scale, where the largest |value| along `dim` gets the code ±max_code.

    Given `noise`, uniform in [0, 1), the rounding is stochastic and so unbiased.
    """
    absmax = x.abs().amax(dim, keepdim=True).float()
    scale = absmax.clamp(min=1e-30) / max_code  # a row of zeros must not divide by zero
    if noise is None:
        codes = (x * (1 / scale)).round_()
    else:
        codes = (x / scale + noise).floor()
        codes = codes.clamp(-max_code, max_code)  # the sum may have been rounded up past the largest code
    return codes.to(torch.int8), scale


def ternarize(weight: Tensor, absmean: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """BitNet b1.58 (arXiv 2402.17764): weight ≈ scale · {-1, 0, 1}, where the scale is the matrix's mean |weight|.

    For a shard of a matrix, `absmean` gives that mean. The scale is repeated as (rows, 1), the shape of quantize's.
    """
    if absmean is None:
        absmean = weight.float().abs().mean()
    scale = absmean.clamp(min=1e-5)
    codes = (weight.float() / scale).round().clamp(-1, 1)
    return codes.to(torch.int8), scale.expand(len(weight), 1)


def pack(codes: Tensor) -> Tensor:
    """Ternary codes to uint8: four neighbours in a row share a byte, as code + 1, the first in the lowest bits."""
    padding = -codes.shape[1] % 4  # up to a multiple of 4
    digits = F.pad(codes + 1, (0, padding)).to(torch.uint8)
    a, b, c, d = digits.unflatten(1, (-1, 4)).unbind(-1)
    return a | (b << 2) | (c << 4) | (d << 6)


def unpack(packed: Tensor, columns: int) -> Tensor:
    digits = torch.stack([(packed >> shift) & 0b11 for shift in (0, 2, 4, 6)], dim=-1)  # (rows, bytes, 4)
    return digits.flatten(1)[:, :columns].to(torch.int8) - 1


def is_packed(codes: Tensor) -> bool:
    return codes.dtype == torch.uint8


def restore(codes: Tensor, scale: Tensor, columns: int) -> Tensor:
    """Floats that quantize to these codes and scales again."""
    if not is_packed(codes):
        return codes * scale
    # The zeros pull the mean |weight| of codes · scale below the scale, so enlarge the other weights to make up.
    ternary = unpack(codes, columns)
    nonzero = max(1, int(ternary.count_nonzero()))
    return ternary * (scale * (ternary.numel() / nonzero))


# The linear layer.


class Recipe(NamedTuple):
    """How a weight is quantized. It keeps this through every copy and slice that FSDP makes of it."""

    mode: str
    matmuls: tuple[str, ...]  # those that run in int8
    rows: int  # of the whole matrix, also in a shard
    gather_dtype: torch.dtype | None  # in which FSDP all-gathers an int8_mixed weight


def _scaled_matmul(a: Tensor, b_codes: Tensor, b_scale: Tensor | int, is_ternary: bool = False) -> Tensor:
    """a @ (b_codes · b_scale) in int8. A scale for each row of a and each column of b factors out of every sum."""
    kernel, max_code = choose_kernel(a.device)
    if is_ternary:  # products with -1, 0 and 1 saturate no kernel
        max_code = 127
    a_codes, a_scale = quantize(a, max_code=max_code)
    product = int_matmul(a_codes, b_codes, kernel, max_code) * a_scale * b_scale
    # This is product.to(a.dtype), as an operator that activation checkpointing can tell from other casts. A compiled
    # block saves its result for backward, and so need not save the int32 sums.
    return torch.ops.prims.convert_element_type(product, a.dtype)


def _output(x: Tensor, weight: Weight) -> Tensor:
    """x @ weight.T: (tokens, in) to (tokens, out)."""
    if "output" not in weight.recipe.matmuls:
        return x @ weight.dequantize().to(x.dtype).T
    codes, scale = weight.quantized()
    return _scaled_matmul(x, codes.T, scale.T, is_ternary=weight.recipe.mode in BITNET_MODES)


def _input_gradient(grad: Tensor, weight: Weight) -> Tensor:
    """grad @ weight: (tokens, out) to (tokens, in)."""
    if "input_grad" not in weight.recipe.matmuls:
        return grad @ weight.dequantize().to(grad.dtype)
    if weight.recipe.mode == "int8_mixed":
        codes, scale = quantize(weight.latent, dim=0)
        return _scaled_matmul(grad, codes, scale)
    # This sum runs over the weight's rows, so their scales cannot factor out of it. They move into the gradient.
    codes, scale = weight.quantized()
    return _scaled_matmul(grad * scale.T, codes, 1).to(grad.dtype)


def _weight_gradient(grad: Tensor, x: Tensor, recipe: Recipe) -> Tensor:
    """grad.T @ x: (out, in)."""
    if "weight_grad" in recipe.matmuls:
        codes, scale = quantize(x, dim=0)
        return _scaled_matmul(grad.T, codes, scale)
    if recipe.mode == "bitnet" and "output" in recipe.matmuls:  # the forward pass multiplied by the rounded input
        codes, scale = quantize(x)
        x = (codes * scale).to(x.dtype)
    return grad.T @ x


class _QuantizedLinear(torch.autograd.Function):
    """Backward treats every rounding as the identity, which is the straight-through estimator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _output(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _input_gradient(grad, weight)
        if ctx.needs_input_grad[1]:
            weight_grad = _weight_gradient(grad, x, weight.recipe)
        return x_grad, weight_grad


def _linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """What F.linear does when it is given a converted weight."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    tokens = x.reshape(-1, x.shape[-1])  # (tokens, in)
    if tokens.is_cpu and is_int8_decoding(tokens, weight):
        y = _weight_only_matmul(tokens, weight)
    else:
        y = _QuantizedLinear.apply(tokens, weight)
    y = y.to(x.dtype).reshape(*x.shape[:-1], y.shape[1])
    if bias is not None:
        y = y + bias.to(x.dtype)
    return y


# Converting a model.


def convert(
    model: nn.Module,
    mode: str,
    matmuls: Iterable[str] | None = None,
    gather_dtype: torch.dtype | None = None,
    norm_eps: float = 1e-5,
) -> None:
    """Convert the linear layers in place. `matmuls` are those of MATMULS to run in int8.

    The output layer stays in floats, except in mode "int8". It is the one with `model.head_weight`, which may be None,
    or else the last of several. A warning names each matrix that is left, but for embeddings and their head.
    """
    if mode not in MODES:
        raise ValueError(f"the mode is one of {', '.join(MODES)}, and not {mode!r}")
    matmuls = MODES[mode] if matmuls is None else tuple(matmuls)
    if not set(matmuls) <= set(MATMULS):
        raise ValueError(f"matmuls are among {', '.join(MATMULS)}, and not {matmuls}")
    if any(isinstance(p, Weight) for p in model.parameters()):
        raise ValueError("convert a model only once")
    if any(p._post_accumulate_grad_hooks for p in model.parameters()):  # the new weights would not have them
        raise ValueError("convert a model before step_in_backward")

    def quantized_weight(floats: Tensor) -> Weight:
        recipe = Recipe(mode, matmuls, len(floats), gather_dtype)
        if mode in ("int8_mixed", "bitnet"):
            return Weight([floats], floats.shape, recipe, floats.dtype)
        return IntWeight(_codes_to_store(floats, mode), floats.shape, recipe, floats.dtype)

    layers = _layers_to_convert(model, mode)
    if mode in BITNET_MODES:
        _add_bitnet_norms(model, layers, norm_eps)
    _replace_weights(layers.values(), quantized_weight)
    torch.serialization.add_safe_globals([Weight, IntWeight, Recipe])  # so that a default torch.load opens them
    _tag_compiler_cache()

    float_matrices = _float_matrices(model)
    if float_matrices:
        warnings.warn(f"convert leaves these in floats: {', '.join(float_matrices)}", stacklevel=2)


def unconvert(model: nn.Module) -> None:
    """Give the int8 layers plain weights again. A BitNet stays as it is, since no plain layer computes as it does."""
    int8_layers = []
    for layer in _layers_of(model).values():
        if isinstance(layer.weight, Weight) and layer.weight.recipe.mode not in BITNET_MODES:
            int8_layers.append(layer)
    _replace_weights(int8_layers, _as_floats)


Layer = nn.Linear | nn.Embedding


def _layers_of(model: nn.Module) -> dict[str, Layer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Layer)}


def _layers_to_convert(model: nn.Module, mode: str) -> dict[str, Layer]:
    """Weights are chosen, and then every layer that holds one. So an embedding follows the head that it is tied to."""
    layers = _layers_of(model)
    linears = [layer for layer in layers.values() if isinstance(layer, nn.Linear)]
    embeddings = [layer for layer in layers.values() if isinstance(layer, nn.Embedding)]

    head = None
    if hasattr(model, "head_weight"):
        head = model.head_weight
    elif linears and len(layers) > 1:
        head = linears[-1].weight

    # nn.MultiheadAttention uses the weight of its out_proj without F.linear, and gives it this class to say so.
    weights = {layer.weight for layer in linears if not isinstance(layer, NonDynamicallyQuantizableLinear)}
    if mode != "int8":
        weights -= {head, *(layer.weight for layer in embeddings)}
    elif isinstance(head, Tensor):
        weights.add(head)
    return {name: layer for name, layer in layers.items() if layer.weight in weights}


def _tag_compiler_cache() -> None:
    """The cache on disk does not look inside F.linear. Without this file in its keys, it would outlive an edit."""
    tag = f" quant.py {zlib.crc32(Path(__file__).read_bytes())} {CPU_KERNEL}"
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag


def _float_matrices(model: nn.Module) -> list[str]:
    """The names of the matrices that are not converted, but for those that are shaped like an embedding."""
    embedding_shapes = [module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)]
    names = []
    for name, p in model.named_parameters():
        if p.ndim > 1 and not isinstance(p, Weight) and p.shape not in embedding_shapes:
            names.append(name)
    return names


def _replace_weights(layers: Iterable[Layer], replacement_for: Callable[[Tensor], Tensor]) -> None:
    replacements: dict[Tensor, nn.Parameter] = {}  # one for each weight, so that tied layers stay tied
    for layer in layers:
        old = layer.weight
        if old not in replacements:
            replacements[old] = nn.Parameter(replacement_for(old.detach()), old.requires_grad)
        layer.weight = replacements[old]
    for old in replacements:
        old.__class__ = _ReplacedParameter


class _ReplacedParameter(nn.Parameter):
    """A weight that has left its model. An optimizer that still holds it would train nothing, so make it fail."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise ValueError("convert or unconvert has replaced this weight; make the optimizer after them")

    @classmethod
    def __torch_dispatch__(cls, *_args: object, **_kwargs: object) -> NoReturn:
        """Only one that was a Weight comes here, since it has no memory of its own for an operator to read."""
        raise ValueError("unconvert has replaced this weight; take the new one from the model")


# A BitNet normalizes the input of every projection, and has no other norms in its blocks.


def _add_bitnet_norms(model: nn.Module, layers: dict[str, Layer], eps: float) -> None:
    llama_parameters = dict(model.named_parameters())
    for name, layer in layers.items():
        weight = layer.weight
        norm = nn.RMSNorm(weight.shape[1], eps, device=weight.device, dtype=weight.dtype)
        layer.norm = norm
        layer.register_forward_pre_hook(_normalize_input)
        layer.register_state_dict_post_hook(_save_latent)

        former = former_norm(f"{name}.norm.weight")
        if former in llama_parameters:
            norm.weight.data.copy_(llama_parameters[former])
            model.set_submodule(former.removesuffix(".weight"), nn.Identity())


def former_norm(name: str) -> str | None:
    """The norm of a plain Llama that a BitNet's norm takes the place of, if there is one.

    "layers.0.mlp.up_proj.norm.weight" gives "layers.0.post_attention_layernorm.weight".
    """
    former = re.sub(r"\w+\.[qkv]_proj\.norm", "input_layernorm", name)
    former = re.sub(r"\w+\.(gate|up)_proj\.norm", "post_attention_layernorm", former)
    return former if former != name else None


def _normalize_input(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    x = inputs[0]
    norm = layer.norm
    assert isinstance(norm, nn.RMSNorm)
    return F.rms_norm(x, norm.normalized_shape, norm.weight.to(x.dtype), norm.eps)


def _save_latent(_layer: nn.Module, state: dict[str, Tensor], prefix: str, _metadata: object) -> None:
    """The state dict holds the plain floats behind the ternary weights, so that any tool can save it."""
    weight = state[f"{prefix}weight"]
    if hasattr(weight, "latent"):
        state[f"{prefix}weight"] = weight.latent


# The weights. Most of this is what torch.compile and FSDP ask of any tensor subclass.


class Weight(Tensor):
    """Looks like a float matrix, and holds the inner tensors that PARTS names. Row i of each belongs to its row i.

    This class holds latent floats, which the optimizer updates and each matmul rounds afresh. IntWeight holds codes.
    """

    PARTS: tuple[str, ...] = ("latent",)
    latent: Tensor
    recipe: Recipe

    def __new__(cls, parts: Sequence[Tensor], shape: Sequence[int], recipe: Recipe, dtype: torch.dtype) -> Weight:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts[0].device)

    def __init__(self, parts: Sequence[Tensor], shape: Sequence[int], recipe: Recipe, dtype: torch.dtype) -> None:
        self.recipe = recipe
        for name, part in zip(self.PARTS, parts, strict=True):
            setattr(self, name, part)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.recipe}, {list(self.shape)}, {self.dtype}, {self.device})"

    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.PARTS]

    def quantized(self) -> tuple[Tensor, Tensor]:
        """int8 codes of (out, in), and scales of (out, 1)."""
        if self.recipe.mode == "bitnet":
            return ternarize(self.latent)
        return quantize(self.latent)

    def dequantize(self) -> Tensor:
        """The values that a matmul in floats multiplies by."""
        if self.recipe.mode == "int8_mixed":
            return self.latent
        codes, scale = self.quantized()
        return codes * scale

    def floats(self) -> Tensor:
        """The plain tensor that this one stands for, in its shape and dtype."""
        return self.latent.view(self.shape)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """torch calls this for each of its Python functions that is given a Weight, before autograd sees it."""
        kwargs = kwargs or {}
        if func is F.linear and isinstance(args[1], Weight):
            return _linear(*args, **kwargs)
        if func is F.embedding and isinstance(args[1], IntWeight):  # an embedding that is tied to an int8 head
            ids, weight = args[:2]
            return (weight.codes[ids] * weight.scale[ids]).to(weight.dtype)
        if func is torch.autograd.grad:
            # The last line turns this method off, and a block that backward recomputes would then skip its rounding.
            # So name the weights by their places in the graph, which are no tensors and do not lead back here.
            outputs, inputs = args
            return func(outputs, [torch.autograd.graph.get_gradient_edge(x) for x in inputs], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """torch calls this for each operator, after autograd. Those in OPERATORS keep the subclass."""
        is_on_matrix = isinstance(args[0], Weight) and args[0].ndim == 2
        if is_on_matrix and op in OPERATORS:
            return OPERATORS[op](op, *args, **kwargs)
        return _run_on_floats(op, *args, **kwargs)

    # torch.compile takes a subclass apart, and puts it together again.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Recipe, torch.dtype]]:
        return list(self.PARTS), (self.recipe, self.dtype)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: tuple[Recipe, torch.dtype], shape: Sequence[int], _strides: object
    ) -> Weight:
        recipe, dtype = context
        return cls([parts[name] for name in cls.PARTS], shape, recipe, dtype)

    def _stable_hash_for_caching(self) -> str:
        strides = [part.stride() for part in self.parts()]
        return f"{self!r} {self.requires_grad} {strides}"

    # FSDP lets a subclass choose what is all-gathered, so that codes travel and not floats.

    def fsdp_pre_all_gather(self, mesh: DeviceMesh) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that this shard sends, and those that FSDP hands to fsdp_post_all_gather without sending."""
        if self.recipe.mode == "int8_mixed":
            parts = [self.latent.to(self.recipe.gather_dtype or self.dtype)]
        elif self.recipe.mode == "bitnet":
            total = self.latent.float().abs().sum()  # a mean of the shards' means would be wrong for uneven shards
            dist.all_reduce(total, group=mesh.get_group())
            codes, scale = ternarize(self.latent, absmean=total / (self.recipe.rows * self.shape[1]))
            parts = [pack(codes), scale]
        else:
            parts = self.parts()

        padding = math.ceil(self.recipe.rows / mesh.size()) - len(self)  # every rank must send as many rows
        parts = [F.pad(part, (0, 0, 0, padding)).contiguous() for part in parts]
        if mesh.size() == 1:  # in a group of one, FSDP passes on only the first tensor, and the scales would be lost
            return parts[:1], parts[1:]
        return parts, []

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], unsent: list[Tensor], dtype: torch.dtype, out: Weight | None = None
    ) -> tuple[Weight, tuple[()]] | None:
        """The whole weight, and the tensors that FSDP must free with it besides `gathered`, of which there are none."""
        if out is not None:  # after the first time, FSDP refills the memory that `out` already views
            if unsent and isinstance(out, IntWeight):
                out.scale.data.copy_(unsent[0])
            return None
        parts = [part[: self.recipe.rows] for part in (*gathered, *unsent)]  # without the padding
        shape = (self.recipe.rows, self.shape[1])
        if self.recipe.mode == "int8_mixed":
            return Weight(parts, shape, self.recipe, dtype), ()
        return IntWeight(parts, shape, self.recipe, dtype), ()


class IntWeight(Weight):
    """Codes and a scale for each row, and no float copy."""

    PARTS = ("codes", "scale")
    codes: Tensor  # int8 of (out, in), or packed ternary codes of (out, in / 4)
    scale: Tensor  # fp32 of (out, 1)

    def quantized(self) -> tuple[Tensor, Tensor]:
        if is_packed(self.codes):
            return unpack(self.codes, self.shape[1]), self.scale
        return self.codes, self.scale

    def floats(self) -> Tensor:
        return self.dequantize().to(self.dtype).view(self.shape)

    def store(self, new: Tensor, noise: Tensor | None = None) -> Tensor:
        """Take the values of `new`. With `noise`, they are rounded stochastically."""
        if isinstance(new, IntWeight):
            codes, scale = new.codes, new.scale
        else:
            codes, scale = _codes_to_store(new, self.recipe.mode, noise)
        self.codes.copy_(codes)
        self.scale.copy_(scale)
        return self


def _codes_to_store(floats: Tensor, mode: str, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if mode == "ternary":
        codes, scale = ternarize(floats)
        return pack(codes), scale.clone()  # each row's scale gets memory of its own, so that it can be written
    if noise is not None:
        return quantize(floats, noise=noise)
    # A few rows at a time: the fp32 temporaries of a whole embedding would be the peak of a model's memory.
    parts = [quantize(rows) for rows in floats.split(1024)]
    return torch.cat([codes for codes, _ in parts]), torch.cat([scale for _, scale in parts])


def _as_floats(tensor: Tensor) -> Tensor:
    return tensor.floats() if isinstance(tensor, Weight) else tensor


def plain_tensors(weight: Tensor) -> dict[str, Tensor]:
    """What to save for a weight, by the suffix to give its name. Checkpoints cannot hold subclasses."""
    if isinstance(weight, IntWeight):
        return {"": weight.codes, "_scale": weight.scale}
    if isinstance(weight, Weight):
        return {"": weight.latent}
    return {"": weight}


# The operators on a weight. Copies, and pieces that are whole rows, are weights again. All else is plain floats.


def _run_on_floats(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Any operator, on the plain tensors. In place it changes latent floats, which is how an optimizer steps them."""
    if op._schema.is_mutable:
        written = args[0] if isinstance(args[0], list) else [args[0]]  # the _foreach operators take lists
        if any(isinstance(tensor, IntWeight) for tensor in written):  # it would change only a temporary copy
            raise TypeError(f"{op} cannot update int8 weights; use an optimizer from optim.py, which calls `store`")
    return op(*tree_map_only(Weight, _as_floats, args), **kwargs)


def _map_parts(weight: Weight, function: Callable[..., Tensor], options: dict[str, Any]) -> Weight:
    """The weight that is made of function(part, **options) for each part."""
    dtype = options.get("dtype") or weight.dtype
    if isinstance(weight, IntWeight):  # only the dtype that it shows changes: codes and scales keep theirs
        options = {key: value for key, value in options.items() if key != "dtype"}
    parts = [function(part, **options) for part in weight.parts()]
    return type(weight)(parts, (len(parts[0]), weight.shape[1]), weight.recipe, dtype)


def _duplicate(op: OpOverload, weight: Weight, **options: Any) -> Weight:
    """nn.Parameter and state_dict call detach, deepcopy clone, Module.to _to_copy, and Module.to_empty empty_like."""
    return _map_parts(weight, op, options)


def _copy_into(op: OpOverload, weight: Weight, source: Tensor, non_blocking: bool = False) -> Tensor:
    """load_state_dict calls copy_, and so does FSDP, to put a shard into its padded buffer."""
    if not isinstance(weight, IntWeight):
        return _run_on_floats(op, weight, source, non_blocking)
    if isinstance(source, IntWeight):  # its codes are copied as they are
        return weight.store(source)
    return weight.store(source.to(weight.device))


def _split(op: OpOverload, weight: Weight, size: int, dim: int = 0) -> list[Tensor]:
    """FSDP calls torch.chunk, which is a split, to cut a weight into shards."""
    if dim != 0:
        return _run_on_floats(op, weight, size, dim)
    return [weight[start : start + size] for start in range(0, len(weight), size)]


def _new_zeros(op: OpOverload, weight: Weight, shape: list[int], **options: Any) -> Tensor:
    """FSDP calls new_zeros for a buffer with the rows of the longest shard."""
    if list(shape[1:]) != [weight.shape[1]]:
        return _run_on_floats(op, weight, shape, **options)

    def zeros_for(part: Tensor, **options: Any) -> Tensor:
        return part.new_zeros(shape[0], part.shape[1], **options)

    return _map_parts(weight, zeros_for, options)


def _slice(op: OpOverload, weight: Weight, dim: int = 0, *bounds: int | None) -> Tensor:
    """FSDP calls narrow, which is a slice, for the rows of that buffer that are not padding."""
    if dim != 0:
        return _run_on_floats(op, weight, dim, *bounds)
    return _map_parts(weight, lambda part: op(part, dim, *bounds), {})


def _view(op: OpOverload, weight: Weight, shape: list[int], *strides_and_offset: object) -> Tensor:
    """FSDP keeps view(-1) of each shard, and calls as_strided on an all-gathered weight with the shape that it has."""
    if shape == [-1]:
        shape = [weight.numel()]
    elif shape != list(weight.shape):
        return _run_on_floats(op, weight, shape, *strides_and_offset)
    parts = [part.detach() for part in weight.parts()]
    return type(weight)(parts, shape, weight.recipe, weight.dtype)


aten = torch.ops.aten
OPERATORS: dict[OpOverload, Callable[..., Tensor | list[Tensor]]] = {
    aten.detach.default: _duplicate,
    aten.alias.default: _duplicate,
    aten.clone.default: _duplicate,
    aten._to_copy.default: _duplicate,
    aten.empty_like.default: _duplicate,
    aten.copy_.default: _copy_into,
    aten.split.Tensor: _split,
    aten.new_zeros.default: _new_zeros,
    aten.slice.Tensor: _slice,
    aten.view.default: _view,
    aten.as_strided.default: _view,
}


# The kernels.


class Kernel(NamedTuple):
    name: str  # "int_mm" is torch._int_mm, "onednn" is oneDNN's quantized linear layer, and "reference" is slow
    max_code: int  # the largest code in its first operand for which its sums are exact


def _cpu_kernel() -> Kernel:
    if not torch.backends.mkldnn.is_available():
        return Kernel("reference", 127)
    capabilities = torch.cpu.get_capabilities()
    # With this variable, oneDNN computes as on an older CPU, whatever this one has.
    may_use_vnni = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() not in ("AVX2", "AVX512_CORE")
    if may_use_vnni and capabilities.get("avx512_vnni"):
        return Kernel("int_mm", 127)
    if may_use_vnni and capabilities.get("avx_vnni"):
        return Kernel("onednn", 127)
    if capabilities.get("avx2"):
        # Without VNNI, x86 adds pairs of byte products in 16 bits, and saturates silently. 7 bits on one side fit.
        return Kernel("onednn", 63)
    return Kernel("reference", 127)


CPU_KERNEL = _cpu_kernel()


def choose_kernel(device: torch.device) -> Kernel:
    """The fastest exact kernel for this hardware."""
    if device.type == "cpu":
        return CPU_KERNEL
    if device.type in ("cuda", "meta"):
        return Kernel("int_mm", 127)
    return Kernel("reference", 127)


MAX_INNER = 2**16  # an int32 sum of more products could overflow


def int_matmul(a: Tensor, b: Tensor, kernel: str, max_code: int = 127) -> Tensor:
    """a @ b for int8 matrices, with |a| ≤ max_code. The sums are exact; onednn returns them as fp32."""
    rows, inner = a.shape
    columns = b.shape[1]
    if inner > MAX_INNER:
        pieces = zip(a.split(MAX_INNER, dim=1), b.split(MAX_INNER, dim=0), strict=True)
        sums = [int_matmul(a_piece, b_piece, kernel, max_code).long() for a_piece, b_piece in pieces]
        return torch.stack(sums).sum(0)

    # Empty matrices go to the reference, and so does a size of 1 where the kernel is a CPU's torch._int_mm.
    min_size = 2 if a.is_cpu and kernel == "int_mm" else 1
    is_too_small = rows < min_size or inner < min_size or columns < min_size  # min() would cause recompiles
    if kernel == "reference" or is_too_small:
        return (a.cpu().double() @ b.cpu().double()).int().to(a.device)  # doubles hold these sums exactly
    if kernel == "onednn":
        return torch.ops.flatllama.onednn_mm(a, b.T, max_code)
    if a.is_cpu:
        return torch._int_mm(a, b)

    # Tensor cores want more than 16 rows, and every size a multiple of 8.
    extra_rows = max(32 - rows, -rows % 8)
    a = F.pad(a, (0, -inner % 8, 0, extra_rows))
    b_columns = F.pad(b.T, (0, -inner % 8, 0, -columns % 8))
    return torch.ops.flatllama.cublas_mm(a, b_columns)[:rows, :columns]


def is_int8_decoding(tokens: Tensor, weight: Weight) -> bool:
    """Whether this is int8 inference on so few tokens that reading the weight is the cost, and a float copy a waste."""
    if weight.recipe.mode != "int8" or torch.is_grad_enabled():
        return False
    count, width = tokens.shape
    return count <= 32 and width % 32 == 0  # the kernels for it read whole vectors of 32 codes


def _weight_only_matmul(tokens: Tensor, weight: Weight) -> Tensor:
    """tokens @ weight.T, straight from the codes. It takes tokens and scales in bf16, which is far finer than int8."""
    codes, scale = weight.quantized()
    return torch._weight_int8pack_mm(tokens.bfloat16().contiguous(), codes, scale.bfloat16().view(-1))


# The compiler does not look inside a custom operator. It would take contiguous() as a mere hint, and it cannot trace
# oneDNN's packed weights. A "fake" tells it the shape and dtype of the result.


@torch.library.custom_op("flatllama::cublas_mm", mutates_args=(), tags=[torch.Tag.needs_contiguous_strides])
def _cublas_mm(a: Tensor, b_columns: Tensor) -> Tensor:
    """cuBLAS wants a stored by rows, and b by columns."""
    return torch._int_mm(a.contiguous(), b_columns.contiguous().T)


@_cublas_mm.register_fake
def _fake_cublas_mm(a: Tensor, b_columns: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], b_columns.shape[0]), dtype=torch.int32)


@torch.library.custom_op("flatllama::onednn_mm", mutates_args=(), tags=[torch.Tag.needs_contiguous_strides])
def _onednn_mm(a: Tensor, b_columns: Tensor, max_code: int) -> Tensor:
    """oneDNN wants its first operand unsigned, so shift it, and declare the shift as its zero point."""
    a_zero_point = max_code + 1
    a_unsigned = a.contiguous().view(torch.uint8) + a_zero_point
    b_packed = torch.ops.onednn.qlinear_prepack(b_columns.contiguous(), None)
    return torch.ops.onednn.qlinear_pointwise(
        qx=a_unsigned,
        x_scale=1.0,
        x_zero_point=a_zero_point,
        qw=b_packed,
        w_scale=torch.ones(len(b_columns)),
        w_zero_point=torch.zeros(len(b_columns), dtype=torch.long),
        bias=None,
        output_scale=1.0,
        output_zero_point=0,
        output_dtype=torch.float32,
        post_op_name="none",
        post_op_args=[],
        post_op_algorithm="",
    )


@_onednn_mm.register_fake
def _fake_onednn_mm(a: Tensor, b_columns: Tensor, max_code: int) -> Tensor:
    return a.new_empty((a.shape[0], b_columns.shape[0]), dtype=torch.float32)
