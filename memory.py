"""Will it fit? The memory that each rank will need, from shapes alone, and what to try when it does not."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from config import Config
from loss import LOGITS_PER_CHUNK
from model import Block, Llama, Model, blocks_of
from optim import create_state, local, parameter_groups

MB = 2**20
RUNTIME_MB = {"cpu": 480, "cuda": 1000}  # Python, torch and its compiler; or the CUDA context and workspaces
MakeOptimizer = Callable[[list[dict[str, Any]]], Optimizer]


def _stored_bytes(p: Any) -> int:
    return p.numel() * (1 if hasattr(local(p), "store") else p.itemsize)


def _state_bytes(group: dict[str, Any], make_optimizer: MakeOptimizer) -> float:
    """Ask the optimizer itself: let it make the state for a few rows of each shape."""
    total = 0.0
    for shape in {p.shape for p in group["params"]}:
        probe = nn.Parameter(torch.zeros(min(shape[0], 64), *shape[1:]))
        create_state(optimizer := make_optimizer([group | {"params": [probe]}]))
        tensors = [t for t in optimizer.state[probe].values() if torch.is_tensor(t)]
        size = sum(t.nbytes for t in tensors if t.numel() > 1 and t.shape != (256,))  # not counters, or code tables
        total += size / probe.numel() * sum(p.numel() for p in group["params"] if p.shape == shape)
    return total


def _kept_per_token(block: Block, is_compiled: bool) -> int:
    """Values kept for backward: the input, attention's result and the projections', and in eager mode more."""
    q, k, up = block.self_attn.q_proj, block.self_attn.k_proj, block.mlp.up_proj
    kept = 2 * (q.in_features + q.out_features + k.out_features + up.out_features)
    return kept if is_compiled else kept + 4 * q.in_features + 2 * up.out_features


def _block_tokens(model: Model, seq_len: int) -> dict[Any, int]:
    """Each block, and the number of tokens that it sees for one sequence."""
    if isinstance(model, Llama):
        return dict.fromkeys(model.layers, seq_len)
    size, patches = model.config.patch_size, seq_len // model.config.patch_size + 1
    return dict.fromkeys(model.global_model.layers, patches) | dict.fromkeys(model.local_model.layers, patches * size)


def estimate(
    config: Config, model: Model, device: torch.device, ranks: int, make_optimizer: MakeOptimizer
) -> dict[str, float]:
    """Bytes on one rank, by purpose, for a model on the meta device. "peak" is less than their sum."""
    settings, width = config.train, model.compute_dtype.itemsize
    shards, groups = config.shard_count(ranks), parameter_groups(model, config.optim.weight_decay)
    rows, share = config.rows_at_once(ranks), math.ceil(settings.batch_size / ranks)
    blocks = blocks_of(model)
    largest_block = max(sum(p.numel() for p in block.parameters()) for block in blocks)
    outside_blocks = sum(p.numel() for name, p in model.named_parameters() if "layers." not in name)
    head = model.head_weight

    # What a block keeps for backward. Compiled, that is its input and the results of its matmuls and attention.
    tokens = {block: count * rows * width for block, count in _block_tokens(model, config.data.seq_len).items()}
    kept = {block: tokens[block] * _kept_per_token(block, settings.compile is not False) for block in blocks}
    inputs = sum(tokens[block] * block.self_attn.q_proj.in_features for block in blocks)
    one_block = max(kept.values())  # backward needs as much again, for the block that it is in
    activations = one_block + (inputs + one_block if settings.activation_checkpointing else sum(kept.values()))

    # The loss holds a chunk of logits, the head in the compute dtype, and the head's gradient in fp32.
    logits = min(rows * config.data.seq_len * len(head), LOGITS_PER_CHUNK.get(device.type, 2**26))
    loss = logits * (width if device.type == "cuda" or width == 4 else 8) + head.numel() * 4 * head.requires_grad
    loss += head.numel() * width * (head.itemsize != width and shards == 1)

    trained = [p.numel() * p.itemsize for group in groups for p in group["params"]]
    gradients = max(trained) * (1 + model.config.tie_embeddings) if config.optim.in_backward else sum(trained) / shards
    if config.privacy.is_on:  # the clipped sum in fp32, and for LoRA a gradient for each example
        gradients = gradients * rows + 4 * sum(p.numel() for group in groups for p in group["params"])
    state = sum(_state_bytes(group, make_optimizer) for group in groups) / shards
    is_paged = "paged" in config.optim.name.lower() and device.type == "cuda"
    parts = {
        "weights": sum(map(_stored_bytes, model.parameters())) / shards,
        "gradients": gradients,
        "optimizer, in host memory" if is_paged else "optimizer": state,
        "activations": activations + loss,
        # FSDP gathers the embeddings and two blocks, and reduces their gradients in fp32.
        "gathered weights": (outside_blocks + 2 * largest_block) * (width + 4) if shards > 1 else 0,
        "runtime": RUNTIME_MB.get(device.type, 480) * MB,
    }
    # Gradients grow as activations are freed, unless earlier micro-batches have left theirs.
    passing = max(activations + loss, gradients + one_block + loss / 2)
    if rows < share:
        passing = gradients + activations + loss
    fixed = parts["weights"] + state * (not is_paged) + parts["gathered weights"] + parts["runtime"]
    return parts | {"peak": fixed + passing}


def report(config: Config, model: Model, device: torch.device, ranks: int, make_optimizer: MakeOptimizer) -> str:
    count = sum(p.numel() for p in model.parameters())
    lines = [f"{count:,} parameters on {ranks} × {device.type}. Estimated memory per rank:"]
    for name, size in estimate(config, model, device, ranks, make_optimizer).items():
        lines += [f"  {name:<26}{size / MB:>11,.0f} MB"] * (size > 0)
    return "\n".join(lines)


@contextmanager
def advice_when_out(config: Config, ranks: int = 1) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        train, optim = config.train, config.optim
        rows = train.batch_size if optim.in_backward else config.rows_at_once(ranks)
        may_step_in_backward = not config.privacy.is_on and not train.micro_batch_size
        remedies = {
            f"--train.{'batch' if optim.in_backward else 'micro_batch'}_size {rows // 2}": rows > 1,
            "--train.activation_checkpointing true": not train.activation_checkpointing,
            "--optim.name adamw8bit": "8bit" not in optim.name and "paged" not in optim.name,
            "--quant.mode int8_weights": config.lora.rank and config.quant.mode == "none",
            "--train.dtype bf16": train.dtype != "bf16",
            "--optim.in_backward true --optim.clip 0": may_step_in_backward and not optim.in_backward,
            f"--data.seq_len {config.data.seq_len // 2}": config.data.seq_len > 1,
            "more GPUs, with torchrun --nproc_per_node": True,
        }
        advice = "".join(f"\n  {remedy}" for remedy, helps in remedies.items() if helps)
        cause = "out of memory: " + str(error).partition("\n")[0][:200]
        raise MemoryError(f"{cause}\n--train.dry_run true shows where it goes. These help:{advice}") from None
