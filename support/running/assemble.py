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

import lora
from data import Data, has_examples
from generate import Prompt
from model import Model, ModelConfig, blocks_of, initial_weight
from optim import build_optimizer, parameter_groups
from privacy import PrivateGradient
from quant import former_norm
from support.formats.model_folders import fill, skeleton
from support.running import cpu_attention, hardware
from support.running.config_keys import Config
from support.running.config_rules import resolve
from support.running.coordination import check_agreement
from support.running.hardware import Compiler, World
from support.running.inputs import Inputs
from support.running.metrics import check_extras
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


def will_compile(config: Config, device: torch.device, flops: float) -> bool:
    return wants_compiler(config, device, flops) and not hardware.compiler_lacks(device)


def planned_flops(config: Config, data: Data, steps: int, model: Model) -> float:
    tokens = steps * config.train.batch_size * data.token_count / len(data)
    return tokens * model.flops_per_token(config.data.seq_len)


def choose_compiler(
    config: Config, device: torch.device, inputs: Inputs, model: Model, ranks: int = 1
) -> Compiler | None:
    if not will_compile(config, device, planned_flops(config, inputs.train, inputs.steps, model)):
        return None
    compiler: Any = hardware.find_compiler(device)
    if not held_scores(config, device, model, ranks):
        return compiler
    if not has_examples(inputs.train):
        return partial(compiler, backend=cpu_attention.wrap_backend(hardware.compiler_backend(), slices=4))
    # Examples vary in length, and slices that vary take minutes to compile. Unsliced, it gains only in bf16.
    if model.compute_dtype == torch.bfloat16:
        return partial(compiler, backend=cpu_attention.wrap_backend(hardware.compiler_backend(), slices=1))
    return compiler


def held_scores(config: Config, device: torch.device, model: Model, ranks: int) -> int:
    """How many attention scores a compiled block holds at most with cpu_attention.py, or 0 if the run is not for it."""
    if device.type != "cpu" or model.config.arch != "llama" or config.train.activation_checkpointing:
        return 0
    scores = config.rows_at_once(ranks) * model.config.n_heads * config.data.seq_len**2
    return scores if cpu_attention.pays(config.data.seq_len, scores) else 0


def wrap_blocks(model: Model, recomputes_all: bool, compiler: Compiler | None, has_any_length: bool) -> None:
    """Activation checkpointing, then compiling. Wrapping `forward`, and not the module, keeps parameters' names clean.

    With `recomputes_all`, a block keeps only its input for backward, and runs again there to get the rest. Without
    it, a compiled block still computes the cheap things again: see `keep_only_products`.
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


def _with_input_gradient(forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Under LoRA, every block's input needs a gradient but the first's, which would get that block compiled apart."""
    if torch.is_grad_enabled() and not x.requires_grad:
        x = x.detach().requires_grad_()
    return forward(x, *args, **kwargs)


def keep_only_products(_context: Any, operator: Any, *_args: Any, **_kwargs: Any) -> CheckpointPolicy:
    """Which operators' results a compiled block keeps for backward: those of its linear layers and attention kernel.

    The rest is computed again. Norms and SwiGLU, a third of a block, are as quick to compute as to read back.
    The batched products of cpu_attention.py do cost time, but their scores would take the most memory of all.
    """
    name = str(operator)
    # convert_element_type is the last step of a linear layer in quant.py. With that kept, its int32 sums need not be.
    is_costly = any(word in name for word in ("attention", "_mm", "prims.convert_element_type"))
    if name.startswith("aten.mm."):
        inner, columns = _args[1].shape
        is_costly = columns < 8 * inner  # LoRA's product from a thin rank to a wide result is nearly free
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
