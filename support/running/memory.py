"""Will it fit? The memory, disk and time that a run needs, from shapes alone, and what to try when it does not."""

import math
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from config import Config
from data import has_examples
from loss import LOGITS_PER_CHUNK
from model import Block, Model, blocks_of
from optim import create_state, local, needs_rounding, parameter_groups
from support.running import hardware
from support.running.compiling import held_scores, wants_compiler
from support.running.config_rules import make_optimizer
from support.running.coordination import World
from support.running.messages import Mistake, say
from support.running.plan import Plan

MB = 2**20
GB = 2**30
RUNTIME_MB = {"cpu": 480, "cuda": 1000}  # Python, torch and its compiler; or the CUDA context and workspaces
CUDA_PROCESS_MB = 4000  # of host memory: torch's CUDA libraries, and the compiler at work
PLANNED_MFU = 0.4


def estimate(config: Config, model: Model, device: torch.device, ranks: int, is_compiled: bool) -> dict[str, float]:
    """Bytes on one rank, by purpose, for a model on the meta device. "peak" is less than their sum."""
    shards = config.shard_count(ranks)
    rows = config.rows_at_once(ranks)
    width = model.compute_dtype.itemsize
    trained = [p for p in model.parameters() if p.requires_grad]
    largest = max(trained, key=torch.numel)
    kept, one_block = _activation_bytes(config, model, device, ranks, is_compiled)

    # The loss holds a chunk of logits, the head's gradient in fp32, and the head in the compute dtype.
    head = model.head_weight
    loss = width * min(rows * config.seq_len * len(head), LOGITS_PER_CHUNK.get(device.type, 2**26))
    loss += head.numel() * (4 * head.requires_grad + width * (head.itemsize != width and not config.is_sharded(ranks)))

    gradients = sum(p.nbytes for p in trained) / shards
    if config.optim.in_backward:  # a tied embedding's gradient waits for its second part
        gradients = largest.nbytes * (2 if model.config.tie_embeddings else 1)
    if config.privacy.is_on:  # a gradient for each example, and the clipped sum in fp32
        gradients = rows * gradients + 4 * sum(map(torch.numel, trained))

    scratch = 0.0
    if config.optim.name == "muon":  # a whole matrix, its gradient's shards, and the products of Newton-Schulz
        scratch = 16 * max(p.numel() for block in blocks_of(model) for p in block.parameters() if p.requires_grad)
    elif config.optim.name not in ("adamw", "adamw8bit", "sophia") and any(map(needs_rounding, trained)):
        scratch = 8 * largest.numel() / shards  # fp32 copies of a weight and its gradient

    # FSDP gathers the embeddings and two blocks, and reduces the gradients of those that train in fp32.
    gathered = [p for name, p in model.named_parameters() if "layers." not in name or "layers.0." in name]
    gathered += blocks_of(model)[0].parameters()

    is_paged = "paged" in config.optim.name.lower() and device.type == "cuda"
    parts = {
        "weights": sum(map(_stored_bytes, model.parameters())) / shards,
        "gradients": gradients,
        "optimizer, in host memory" if is_paged else "optimizer": _state_bytes(config, model) / shards,
        "optimizer's scratch": scratch,
        "activations": kept + loss,
        "gathered weights": sum(p.numel() * (width + 4 * p.requires_grad) for p in gathered) * config.is_sharded(ranks),
        "runtime": RUNTIME_MB.get(device.type, 480) * MB,
    }
    # Gradients grow as activations are freed, unless earlier micro-batches have left theirs.
    passing = max(kept + loss, gradients + one_block + loss / 2, gradients + scratch)
    if rows < math.ceil(config.train.batch_size / ranks):
        passing = max(passing, gradients + kept + loss)
    if config.optim.in_backward:  # the head is stepped while all the activations are still there
        passing = max(passing, gradients + scratch + kept - one_block)
    fixed = sum(parts.get(name, 0) for name in ("weights", "optimizer", "gathered weights", "runtime"))
    return parts | {"peak": fixed + passing}


def _stored_bytes(p: Any) -> int:
    return p.numel() * (1 if hasattr(local(p), "store") else p.itemsize)


def _state_bytes(config: Config, model: Model) -> float:
    """Ask the optimizer itself: let it make the state for a few rows of each shape."""
    total = 0.0
    for group in parameter_groups(model, config.optim.weight_decay):
        for shape in {p.shape for p in group["params"]}:
            probe = nn.Parameter(torch.zeros(min(shape[0], 64), *shape[1:]))
            optimizer = make_optimizer(config, [group | {"params": [probe]}])
            with warnings.catch_warnings(action="ignore"):  # such as that the probe, on the CPU, cannot be paged
                create_state(optimizer)
            tensors = [t for t in optimizer.state[probe].values() if torch.is_tensor(t)]
            size = sum(t.nbytes for t in tensors if t.numel() > 1 and t.shape != (256,))  # no counters or code tables
            total += size / probe.numel() * sum(p.numel() for p in group["params"] if p.shape == shape)
    return total


def _activation_bytes(
    config: Config, model: Model, device: torch.device, ranks: int, is_compiled: bool
) -> tuple[float, float]:
    """All that is kept for backward, and what backward needs for the block that it is in, which is a part of that."""
    width = model.compute_dtype.itemsize
    kept = []
    inputs = 0
    for name, block in ((name, module) for name, module in model.named_modules() if isinstance(module, Block)):
        tokens = config.rows_at_once(ranks) * config.seq_len // (model.config.patch_size if "global" in name else 1)
        kept.append(tokens * kept_per_token(block, width, device, is_compiled))
        inputs += tokens * width * block.self_attn.q_proj.in_features
        if not is_compiled and not config.is_sharded(ranks):  # eager mode keeps each weight's cast copy too
            casts = [p for p in block.parameters() if p.itemsize != width and not hasattr(p, "recipe")]
            kept[-1] += width * sum(p.numel() for p in casts)
    one_block = max(kept)
    if is_compiled:  # the scores, their softmax and its gradient
        one_block += 3 * width * held_scores(config, device, model, ranks)
    return one_block + (inputs + one_block if config.train.activation_checkpointing else sum(kept)), one_block


def kept_per_token(block: Block, width: int, device: torch.device, is_compiled: bool) -> int:
    """The bytes that a block keeps for backward, at `width` bytes a value."""
    dim = block.self_attn.q_proj.in_features
    queries = block.self_attn.q_proj.out_features
    keys = block.self_attn.k_proj.out_features
    hidden = block.mlp.up_proj.out_features
    layers: list[Any] = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
    adapted = [layer for layer in layers if hasattr(layer, "lora_A")]
    # Its input, q, k and v, attention's result, and those of the output, gate and up projections.
    values = 2 * (dim + queries + keys + hidden) + sum(len(layer.lora_A) for layer in adapted)
    if is_compiled:
        return width * values
    values += 2 * dim + 2 * hidden  # the results of the norms, of silu and of the gating
    values += sum(2 * layer.in_features for layer in adapted if layer.lora_dropout)  # the mask, and what it leaves
    normed = sum(layer.normalized_shape[0] for layer in block.modules() if isinstance(layer, nn.RMSNorm))
    values += normed - 2 * dim  # a BitNet has a norm for each projection
    if device.type == "cuda":
        return width * values
    # A CPU's norm is several operators, in fp32. It keeps its input so, and for its weight's sake the normalized one.
    return width * values + normed * (4 - width + (0 if adapted else 4))


def checkpoint_bytes(config: Config, model: Model) -> float:
    trained = sum(_stored_bytes(p) for p in model.parameters() if p.requires_grad)
    return trained + _state_bytes(config, model)


def _most_checkpoints(config: Config, steps: int) -> int:
    """The newest, the best, the last healthy one, the one being written, the one before the decay, and milestones."""
    settings = config.train
    rolling = min(1 + steps // (settings.checkpoint_every or steps), settings.keep_checkpoints + 3)
    return rolling + (config.schedule.name == "wsd") + (steps // settings.keep_every if settings.keep_every else 0)


# Before a run.


def dry_run_report(config: Config, model: Model, device: torch.device, ranks: int, plan: Plan | None) -> str:
    """Without a `plan` there is no data, and every row counts at full length."""
    per_step = plan.tokens_per_step if plan else config.train.batch_size * config.seq_len
    steps = plan.steps if plan else config.train.steps or math.ceil((config.train.tokens or 10**9) / per_step)
    flops = steps * per_step * model.flops_per_token(config.seq_len)
    is_planned_gpu = device.type == "cuda" and not torch.cuda.is_available()
    is_compiled = wants_compiler(config, device, flops) and (is_planned_gpu or not hardware.compiler_lacks(device))
    parts = estimate(config, model, device, ranks, is_compiled)
    if device.type == "cuda":  # the host holds one tensor at a time, to load or save it
        largest = 4 * max(p.numel() for p in model.parameters())
        parts["host memory"] = CUDA_PROCESS_MB * MB + largest + parts.get("optimizer, in host memory", 0)
    if is_planned_gpu:
        card, speed, room = "H100", 1e12 * hardware.PEAK_TFLOPS["H100"], 79.0 * GB
    else:
        card = hardware.describe(device)
        speed = hardware.peak_flops(device, model.compute_dtype)
        room = hardware.total_memory(device) / (ranks if device.type == "cpu" and config.train.dry_run_ranks else 1)
    room = config.train.dry_run_gb * GB or room

    count = sum(p.numel() for p in model.parameters())
    mode = "compiled" if is_compiled else "eager"
    lines = [f"{count:,} parameters on {ranks} × {device.type}, {mode}. Estimated memory per rank:"]
    lines += [f"  {name:<26}{size / MB:>11,.0f} MB" for name, size in parts.items() if size]
    if parts["peak"] <= room:
        lines.append(f"It fits in the {room / GB:,.1f} GB that each rank has.")
    else:
        lines.append(f"It does NOT fit in the {room / GB:,.1f} GB that each rank has. {_remedies(config, ranks)}")
    size = checkpoint_bytes(config, model) / GB
    most = _most_checkpoints(config, steps)
    lines.append(f"A checkpoint takes {size:,.2f} GB, and up to {most} exist at once: {most * size:,.2f} GB.")
    if plan and not config.privacy.is_on:
        width = 8 if has_examples(plan.train) else 2 if plan.tokenizer.vocab_size <= 2**16 else 4
        tokens = plan.train.token_count + plan.val.token_count
        lines.append(f"The data has {tokens:,} tokens: up to {tokens * width / GB:,.2f} GB in the token cache.")
    elif not plan:
        lines.append("The data is not there, so this is for full rows, and by default a billion tokens.")
    hours = flops / (PLANNED_MFU * speed * ranks) / 3600
    work = f"{steps:,} steps are {round(steps * per_step):,} tokens: {flops:.3g} FLOPs"
    return "\n".join([*lines, f"{work}, or {hours:,.2f} hours on {ranks} × {card} at an MFU of {PLANNED_MFU:.0%}."])


def check_fits(config: Config, world: World, model: Model, is_compiled: bool) -> None:
    """Refuse what cannot fit in memory. The peak is an estimate, so that alone refuses nothing."""
    total = hardware.total_memory(world.device)
    available = f"each rank has {total / GB:,.1f} GB"
    needed = sum(map(_stored_bytes, model.parameters())) / config.shard_count(world.size)
    if needed <= total:  # or even the optimizer's probes could be too large
        parts = estimate(config, model, world.device, world.size, is_compiled)
        needed += parts.get("optimizer", 0)
    if needed > total:
        raise MemoryError(f"the weights and the optimizer's state alone need {needed / GB:,.1f} GB; {available}")
    if parts["peak"] > total:
        say(f"note: a step may need {parts['peak'] / GB:,.1f} GB, and {available}; see --train.dry_run true")


def check_disk(config: Config, model: Model, steps_left: int) -> None:
    """The first save may be half an hour away, which is too late to learn this."""
    size = checkpoint_bytes(config, model)
    free = shutil.disk_usage(config.folder).free
    situation = f"{config.folder} has {free / GB:,.1f} GB free, and a checkpoint takes {size / GB:,.1f} GB"
    if size > free:
        raise Mistake(f"{situation}; make room, or put train.out_dir on a larger disk")
    count = _most_checkpoints(config, steps_left)
    if (count + 0.5) * size > free:  # the result is at most half a checkpoint
        say(f"note: {situation}. This run may keep {count} of them; make room, or lower train.keep_checkpoints")
    if size > 4 * GB and "TORCHELASTIC_RUN_ID" in os.environ:
        say(
            "note: after Ctrl-C or SIGTERM, torchrun allows 30 s for a step and a save, unless it reads "
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT. `pkill -USR1 -P TORCHRUN_PID` stops the run without that limit"
        )


@contextmanager
def advice_when_out(config: Config, ranks: int = 1) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        cause = "out of memory: " + str(error).partition("\n")[0][:200]
        raise MemoryError(f"{cause}\n--train.dry_run true shows where it goes. {_remedies(config, ranks)}") from None


def _remedies(config: Config, ranks: int) -> str:
    train = config.train
    optim = config.optim
    rows = train.batch_size if optim.in_backward else config.rows_at_once(ranks)
    may_step_in_backward = not config.privacy.is_on and not train.micro_batch_size
    remedies = {
        f"--train.{'batch' if optim.in_backward else 'micro_batch'}_size {rows // 2}": rows > 1,
        "--train.activation_checkpointing true": not train.activation_checkpointing,
        "--optim.name adamw8bit": "8bit" not in optim.name and "paged" not in optim.name,
        "--quant.mode int8_weights": config.has_lora and config.quant.mode == "none",
        "--train.dtype bf16": train.dtype != "bf16",
        "--optim.in_backward true --optim.clip 0": may_step_in_backward and not optim.in_backward,
        f"--data.seq_len {config.seq_len // 2}": config.seq_len > 1,
        "more GPUs, with torchrun --nproc_per_node": True,
    }
    return "These help:" + "".join(f"\n  {remedy}" for remedy, helps in remedies.items() if helps)
