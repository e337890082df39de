"""A model without its weights, and how it gets them, so that no rank ever has to hold all of a large one.

A skeleton's parameters are on the meta device: they have shapes and no memory. It is quantized and sharded in that
state. Then `allocate` gives memory to this rank's shards, and `fill` or `initialize` gives them their values.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

import quant
from model import Init, Model, ModelConfig, build
from optim import local
from support.running.messages import UserError, as_user_error

SMALL = 2**16  # weights. A parameter of at most this size is always really constructed
PART = 2**25  # weights. A larger model is initialized in parts of at least this size
MOST_PARTS = 32


def skeleton(
    config: ModelConfig, stored: torch.dtype, computed: torch.dtype, mode: str, matmuls: Sequence[str] | None = None
) -> Model:
    """A model with its shapes, its dtypes and its buffers. `mode` and `matmuls` are for `quant.convert`."""
    try:
        with _seeded(0, torch.device("cpu")), _constructing_only(range(0)):
            model = build(config, computed)
    except (RuntimeError, TypeError) as error:
        if "overflow" in str(error).lower() or "allocate memory" in str(error):
            raise UserError(f"this machine cannot hold a model with {config.describe()}; check its sizes") from None
        raise
    _check_nothing_is_tied(model)
    with _keeping_buffers(model, torch.device("cpu")):
        model.to("meta", stored)
    if mode != "none":
        gather_dtype = computed if computed.itemsize == 2 else None
        with as_user_error():
            quant.convert(model, mode, matmuls, gather_dtype, config.norm_eps)
    return model


def _check_nothing_is_tied(model: nn.Module) -> None:
    """Moving a model to or from the meta device makes new parameters, and so would untie them."""
    names: dict[Tensor, str] = {}
    for prefix, module in model.named_modules():  # which gives a shared module once
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if names.setdefault(parameter, name) != name:
                raise UserError(
                    f"{name} and {names[parameter]} are one parameter, and would come apart. Share their whole "
                    "module, or keep one and use it in both places, as model.tie_embeddings does"
                )


def allocate(model: Model, device: torch.device) -> Model:
    """Give a skeleton's parameters memory, and no values yet. Its buffers keep theirs."""
    with _keeping_buffers(model, device):
        return model.to_empty(device=device)


def fill(model: nn.Module, read: Callable[[str], Tensor]) -> None:
    """Set each parameter to read(name)."""
    for name, parameter in model.named_parameters():
        copy_shard(parameter, read(name))


@torch.no_grad()
def fill_buffers(model: nn.Module, read: Callable[[str], Tensor]) -> None:
    """Set each buffer that is saved with the model to read(name)."""
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in saved:
            buffer.copy_(read(name))


@torch.no_grad()
def copy_shard(parameter: Tensor, whole: Tensor) -> None:
    """Under FSDP a rank copies only its own rows. Each has the same count, rounded up, until they run out."""
    shard = local(parameter)
    mesh = getattr(parameter, "device_mesh", None)
    if mesh:
        rows_per_rank = -(-len(parameter) // mesh.size(-1))
        start = mesh.get_local_rank(mesh.ndim - 1) * rows_per_rank
        whole = whole[start : start + len(shard)]
    shard.copy_(whole)


def initial_values(
    config: ModelConfig, init: Init, seed: int, device: torch.device, size: int
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter and buffer of a new model of about `size` weights, by name, just as its constructor sets it.

    A small model is simply constructed. A large one is constructed several times, each time with memory for another
    part of its parameters. The values depend on the seed alone, and not on how the model is sharded.
    """
    part_size = max(PART, size // MOST_PARTS)
    done: set[str] = set()
    start = 0
    is_whole = False
    while not is_whole:
        part_seed = zlib.crc32(f"{seed} {start}".encode()) if start else seed
        with _seeded(part_seed, device), _constructing_only(range(start, start + part_size)):
            model = build(config, init=init)
        values = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, value in values.items():
            if not value.is_meta and name not in done:
                done.add(name)
                yield name, value.detach()
        is_whole = len(done) == len(values) or start > 2 * size
        start += part_size
        del model, values


@contextmanager
def _constructing_only(part: range) -> Iterator[None]:
    """Picture the large parameters end to end. Those that do not begin in `part` go to the meta device as they are
    made, before any value is drawn for them."""
    position = 0

    def on_new_parameter(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        nonlocal position
        if parameter is None or parameter.numel() <= SMALL:
            return parameter
        is_wanted = position in part
        position += parameter.numel()
        if is_wanted or parameter.is_meta:
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(on_new_parameter), _NoDrawsOnMeta():  # type: ignore[arg-type]
        yield


class _NoDrawsOnMeta(TorchFunctionMode):
    """On the meta device normal_ does nothing, but first imports torch's compiler, which takes a second and 60 MB."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        if func is nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """New tensors are made on `device`, and drawn from `seed`. torch's generators are then as they were."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.device(device):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _keeping_buffers(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Whatever is done to the model in here, its buffers keep their values and dtypes, and end up on `device`."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    yield
    for name, buffer in buffers.items():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, buffer.to(device))
