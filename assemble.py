"""The parts that a run is set up from: the model without its memory, its compiler, its optimizer and first weights."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.checkpoint import checkpoint as recompute

import cpu_attention
import hardware
import lora
from config import Config, resolve
from convert_weights import fill, skeleton
from coordination import check_agreement
from generate import Prompt
from hardware import Compiler, World
from inputs import Data, Inputs
from metrics import check_extras
from model import Model, ModelConfig, blocks_of, initial_weight
from optim import build_optimizer, parameter_groups
from privacy import PrivateGradient
from quant import former_norm
from sources import has_examples
from tokenizer import Tokenizer

COMPILE_PAYS_FROM = 3e13  # FLOPs in a run: several minutes on a laptop, against half a minute of compiling
MOST_DRAWN_ON_CPU = 10**9  # weights; a CPU takes about ten seconds to draw so many
# Nodes may keep their files in different places. What the files hold is compared.
PATH_KEYS = {"model.init", "lora.init", "train.out_dir", "train.resume_from"}
PATH_KEYS |= {f"data.{name}" for name in ("train", "val", "exclude", "tokenizer", "chat_template", "cache_dir")}


@dataclass
class Run:
    """Everything that set-up makes for the loop."""

    config: Config
    world: World
    model: Model
    optimizer: Optimizer
    tokenizer: Tokenizer
    train_data: Data
    val_data: Data
    steps: int
    prompt: Prompt
    compiler: Compiler | None
    private: PrivateGradient | None = None


def check_settings(config: Config, ranks: int) -> None:
    """Complete the config, and refuse what can be refused before any file is read."""
    resolve(config, ranks)
    check_extras(config.train.tensorboard, config.train.wandb_project)
    make_optimizer(config, parameter_groups(torch.nn.Linear(1, 1), config.optim.weight_decay))


def check_ranks_agree(config: Config, world: World, inputs: Inputs) -> None:
    if world.size == 1:
        return
    facts = {key: value for key, value in config.flat().items() if key not in PATH_KEYS} | inputs.identity()
    facts["the validation data"] = inputs.validation_identity()
    facts["the dtype that train.dtype = auto chooses"] = dtypes_for(config, world.device)
    if not inputs.initial and _drawing_device(empty_model(config, inputs.shape, world.device), world).type != "cpu":
        facts["its kind of GPU, which would draw other first weights"] = hardware.describe(world.device)
    check_agreement(facts)


def dtypes_for(config: Config, device: torch.device) -> tuple[torch.dtype, torch.dtype]:
    """What the weights are stored in, and what the model computes in."""
    stored, computed = hardware.training_dtypes(config.train.dtype, device)
    if config.has_lora and computed == torch.bfloat16:
        return computed, computed  # frozen weights need no fp32 master copy
    return stored, computed


def empty_model(config: Config, shape: ModelConfig, device: torch.device) -> Model:
    """The model on the meta device: shapes and dtypes, and no memory yet. It is quantized, then given its adapters."""
    stored, computed = dtypes_for(config, device)
    try:
        model = skeleton(shape, stored, computed, config.quant.mode, matmuls=config.quant.matmuls, device=device)
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        raise MemoryError(f"no machine could hold a model with {shape.describe()}; check the [model] keys") from None
    if config.has_lora:
        lora.attach(model, config.lora.rank, config.lora.alpha or 0, config.lora.targets or (), config.lora.dropout)
    return model


def wants_compiler(config: Config, device: torch.device, flops: float) -> bool:
    if config.train.compile is not None:
        return config.train.compile
    return device.type == "cuda" or flops > COMPILE_PAYS_FROM


def planned_flops(config: Config, data: Data, steps: int, model: Model) -> float:
    tokens = steps * config.train.batch_size * data.token_count / len(data)
    return tokens * model.flops_per_token(config.data.seq_len)


def choose_compiler(
    config: Config, device: torch.device, inputs: Inputs, model: Model, ranks: int = 1
) -> Compiler | None:
    is_wanted = wants_compiler(config, device, planned_flops(config, inputs.train, inputs.steps, model))
    if not is_wanted or hardware.compiler_lacks(device):
        return None
    compiler: Any = hardware.find_compiler(device)
    # Parts of a length that is not fixed take minutes to compile, and in fp32 a single part gains nothing.
    parts = 1 if has_examples(inputs.train) else 4
    is_faster = parts > 1 or model.compute_dtype == torch.bfloat16
    if is_faster and held_scores(config, device, model, ranks):
        return partial(compiler, backend=cpu_attention.before(hardware.compiler_backend(), parts))
    return compiler


def held_scores(config: Config, device: torch.device, model: Model, ranks: int) -> int:
    """How many attention scores a compiled block holds at once with cpu_attention.py, or 0 if that does not suit."""
    length = config.data.seq_len
    scores = config.rows_at_once(ranks) * model.config.n_heads * length**2
    is_candidate = device.type == "cpu" and model.config.arch == "llama" and not config.train.activation_checkpointing
    return scores if is_candidate and length in cpu_attention.LENGTHS and scores <= cpu_attention.MOST_SCORES else 0


def wrap_blocks(model: Model, recomputes_all: bool, compiler: Compiler | None, has_any_length: bool) -> None:
    """Activation checkpointing, then compiling. Wrapping `forward`, and not the module, keeps parameters' names clean.

    A block that is recomputed keeps only its input for backward, and runs again there to get the rest.
    """
    for block in blocks_of(model):
        forward: Any = block.forward
        if recomputes_all:
            forward = partial(recompute, forward, use_reentrant=False)
        elif compiler:
            keep = partial(create_selective_checkpoint_contexts, keep_only_products)
            forward = partial(recompute, forward, use_reentrant=False, context_fn=keep)
        if compiler:
            forward = partial(_with_input_gradient, compiler(forward, dynamic=has_any_length))
        block.forward = forward  # type: ignore[method-assign]


def _with_input_gradient(forward: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
    """Under LoRA, only the first block's input needs no gradient. That would get it compiled code of its own."""
    if torch.is_grad_enabled() and not x.requires_grad:
        x = x.detach().requires_grad_()
    return forward(x, *rest)


def keep_only_products(_context: Any, operator: Any, *_args: Any, **_kwargs: Any) -> CheckpointPolicy:
    """Compiled, norms and SwiGLU are as cheap to compute again as to read back, and they are a third of a block."""
    name = str(operator)
    # An int8 matmul ends with the conversion. Whatever lies before something that is kept need not be kept itself.
    is_costly = any(word in name for word in ("attention", "_mm", "prims.convert_element_type"))
    if name.startswith("aten.mm."):
        inner, columns = _args[1].shape[-2:]
        is_costly = columns < 8 * inner  # LoRA's second product is as wide as the layer's own, and nearly free
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE


def make_optimizer(config: Config, groups: list[dict[str, Any]], compiler: Compiler | None = None) -> Optimizer:
    settings = config.optim
    betas = tuple(settings.betas) if settings.betas else None
    options = {
        "lr": settings.lr,
        "betas": betas,
        "eps": settings.eps,
        "momentum": settings.momentum,
        "rho": settings.rho,
    }
    return build_optimizer(settings.name, groups, config.train.seed, compiler, **options)


def initialize(run: Run, inputs: Inputs) -> None:
    """Give every parameter its first values: from model.init and lora.init, or else fresh ones."""
    settings = run.config.train
    adapter = inputs.adapter.tensors if inputs.adapter else {}
    fresh: Callable[[str], Tensor] = partial(
        initial_weight,
        run.model,
        seed=settings.seed,
        device=_drawing_device(run.model, run.world),
        output_init=settings.output_init,
    )

    def read(name: str) -> Tensor:
        shape = run.model.get_parameter(name).shape
        if name in adapter:
            return adapter[name].read()
        if name.endswith("lora_A"):
            return lora.initial_a(shape, torch.Generator().manual_seed(seed_for(settings.seed, name)))
        if name.endswith("lora_B"):
            return torch.zeros(shape)
        if not inputs.initial:
            return fresh(name)
        if name in inputs.initial.tensors:
            return inputs.initial.read(name)
        former = former_norm(name)  # this is a norm that a BitNet has, and the Llama that it starts from has not
        return inputs.initial.read(former) if former else torch.ones(shape)

    fill(run.model, read)


def _drawing_device(model: Model, world: World) -> torch.device:
    """Each kind of device has random numbers of its own. On the CPU, a seed gives the same model on every machine."""
    is_small = sum(p.numel() for p in model.parameters()) <= MOST_DRAWN_ON_CPU
    return torch.device("cpu") if is_small else world.device


def seed_for(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())
