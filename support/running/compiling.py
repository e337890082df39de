"""Whether a run compiles its blocks, and what a block keeps for the backward pass."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.checkpoint import checkpoint as recompute

from config import Config
from model import Model, blocks_of
from support.running import cpu_attention, hardware

COMPILE_PAYS_FROM = 3e13  # FLOPs in a run: several minutes on a laptop, against half a minute of compiling


def wants_compiler(config: Config, device: torch.device, flops: float) -> bool:
    pays = device.type == "cuda" or flops > COMPILE_PAYS_FROM
    return pays if config.train.compile is None else config.train.compile


def wrap_blocks(config: Config, model: Model, compiler: Any, device: torch.device, ranks: int, is_ragged: bool) -> None:
    """Activation checkpointing, then compiling. Wrapping `forward`, and not the module, keeps parameters' names clean.

    With train.activation_checkpointing, a block keeps only its input for backward, and runs again there to get the
    rest. Without it, a compiled block still computes the cheap things again: see `_keep_only_products`.
    """
    scores = config.rows_at_once(ranks) * model.config.n_heads * config.seq_len**2
    is_cpu_llama = device.type == "cpu" and model.config.arch == "llama" and not config.train.activation_checkpointing
    # Examples vary in length, and slices that vary take minutes to compile. Unsliced, it gains only in bf16.
    gains = cpu_attention.pays(config.seq_len, scores) and (not is_ragged or model.compute_dtype.itemsize == 2)
    if compiler and is_cpu_llama and gains:
        backend = cpu_attention.wrap_backend(hardware.compiler_backend(), slices=1 if is_ragged else 4)
        compiler = partial(compiler, backend=backend)
    for block in blocks_of(model):
        forward: Any = block.forward
        if config.train.activation_checkpointing:
            forward = partial(recompute, forward, use_reentrant=False)
        elif compiler:
            keep = partial(create_selective_checkpoint_contexts, _keep_only_products)
            forward = partial(recompute, forward, use_reentrant=False, context_fn=keep)
        if compiler:
            forward = partial(_with_input_gradient, compiler(forward, dynamic=is_ragged))
        block.forward = forward  # type: ignore[method-assign]


def _with_input_gradient(forward: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Under LoRA, every block's input needs a gradient but the first's, which would get that block compiled apart."""
    if torch.is_grad_enabled() and not x.requires_grad:
        x = x.detach().requires_grad_()
    return forward(x, *args, **kwargs)


def _keep_only_products(_context: Any, operator: Any, *args: Any, **_kwargs: Any) -> CheckpointPolicy:
    """Which operators' results a compiled block keeps for backward: those of its linear layers and attention kernel.

    The rest is computed again. Norms and SwiGLU, a third of a block, are as quick to compute as to read back.
    The batched products of cpu_attention.py do cost time, but their scores would take the most memory of all.
    """
    if str(operator).startswith("aten.mm."):  # LoRA's product from a thin rank to a wide result is nearly free
        is_costly = args[1].shape[1] < 8 * args[1].shape[0]
    else:
        # convert_element_type is the last step of a linear layer in quant.py. With it, no int32 sums need be kept.
        is_costly = any(word in str(operator) for word in ("attention", "_mm", "prims.convert_element_type"))
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
