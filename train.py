"""Train a language model, on a laptop or on FSDP ranks. The same command resumes it.

    python train.py --config configs/tiny.toml [--section.key VALUE ...]
    torchrun --nproc_per_node 8 train.py --config configs/llama3-8b.toml

From the top: the step, the loop, the batch and the learning rate, the set-up with FSDP, and last the steps that
some techniques need.

A rank is one of torchrun's processes. Under FSDP the ranks split every weight between them, each keeping a shard, and
together hold one copy of the model, or several (see `shard`). `run` holds the config, the model, the optimizer, the
data, and the `world` of all the ranks.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from config import parse
from data import IGNORE, has_examples, micro_batches, step_rows, unpadded
from loss import training_loss
from model import Model, blocks_of
from optim import Sophia, local, parameter_groups, step_in_backward
from privacy import PrivateGradient
from support.running import memory
from support.running.assemble import (
    Run,
    check_ranks_agree,
    check_settings,
    choose_compiler,
    dtypes_for,
    empty_model,
    make_optimizer,
    seed_for,
    wrap_blocks,
)
from support.running.config_keys import Config
from support.running.coordination import leaders_first, on_first_rank
from support.running.hardware import World
from support.running.inputs import Inputs, open_inputs
from support.running.memory import dry_run
from support.running.messages import clear_errors
from support.running.metrics import Metrics
from support.running.progress import Progress, is_due
from support.running.run_folder import RunFolder, held

# isort: split


class Batch(NamedTuple):
    step: int  # counts from 1
    parts: list[list[int | None]]  # this rank's micro-batches, each as numbers of rows in the data; None is padding
    tokens: int  # that go into the model, on all ranks together
    targets: int  # that have a loss, likewise


class MicroBatch(NamedTuple):
    inputs: Tensor  # (rows, time)
    targets: Tensor  # the token after each input, flattened; IGNORE where there is no loss
    packing: dict[str, Tensor]  # for packed examples, the model's argument `kept`: which tokens are not padding
    draws: Tensor | None  # for the Sophia optimizer: a random number for each target, to sample a label in its place
    counted: Tensor | None = None  # if some targets are IGNORE: where the others are, so that the loss can skip those


Step = Callable[[Batch], dict[str, float]]  # trains on a batch, and returns what to log


# The step: forward, backward, clip, update.


def ordinary_step(run: Run, batch: Batch) -> dict[str, float]:
    loss = backward(run, batch)
    return update(run, batch, loss)


def backward(run: Run, batch: Batch, sample_labels: bool = False) -> Tensor:
    """Gradient accumulation: add up the gradient of the batch's mean loss. Returns this rank's share of that loss."""
    total = torch.zeros((), device=run.world.device)
    for number, rows in enumerate(batch.parts, 1):
        reduce_across_copies(run.model, is_last=number == len(batch.parts))
        part = load_rows(run, rows, batch.step, sample_labels)
        # Divide by the whole step's target count, so that splitting a batch never changes its gradient.
        share = summed_loss(run, part) / batch.targets
        (share * run.world.size).backward()  # FSDP averages over the ranks, and we want their sum
        total += share.detach()
    return total


def summed_loss(run: Run, part: MicroBatch) -> Tensor:
    """The forward pass. The model ends by calling `head`, here the loss, on its hidden states and its output weight."""
    hidden = run.model.hidden(part.inputs, **part.packing)
    head = run.model.head_weight
    return training_loss(hidden, head, part.targets, run.model.logits, part.draws, run.compiler, part.counted)


def update(run: Run, batch: Batch, loss: Tensor) -> dict[str, float]:
    parameters = [p for p in run.model.parameters() if p.grad is not None]
    local_norm = torch.nn.utils.get_total_norm([local(p.grad) for p in parameters])  # of this rank's shards
    result = measure(run, batch, loss, local_norm)
    clip = run.config.optim.clip
    if clip and result["grad_norm"] > clip:
        torch.nn.utils.clip_grads_with_norm_(parameters, clip, loss.new_full((), result["grad_norm"]))
    run.optimizer.step()
    run.optimizer.zero_grad()
    return result


def measure(run: Run, batch: Batch, loss: Tensor, local_norm: Tensor) -> dict[str, float]:
    """The loss and the gradient's norm over all ranks. Only here does an ordinary step wait for the device."""
    # The shards' squared norms add up to the whole one's. With several copies of the model, each is there that often.
    copies = run.world.size // run.config.shard_count(run.world.size)
    total_loss, squared_norm = run.world.add_up(loss, local_norm.float().square() / copies)
    for name, value in (("loss", total_loss), ("gradient", squared_norm)):
        if not math.isfinite(value):
            raise FloatingPointError(f"the {name} is not finite at step {batch.step}")
    return {"loss": total_loss, "grad_norm": math.sqrt(squared_norm)}


# The loop.


def loop(run: Run, folder: RunFolder, metrics: Metrics) -> None:
    take_step = choose_step(run)  # ordinary_step, unless a technique needs its own
    progress = Progress(run, folder, metrics)
    for step in range(folder.step + 1, run.steps + 1):
        lr = set_lr(run, step)
        batch = get_batch(run, step)
        result = take_step(batch)
        progress.record(step, batch.tokens, result | {"lr": lr})  # validates, logs and saves, when they are due
        if progress.has_stopped:
            break


def set_lr(run: Run, step: int) -> float:
    lr = run.config.learning_rate(step, run.steps)
    for group in run.optimizer.param_groups:
        group["lr"] = lr
    return lr


def get_batch(run: Run, step: int) -> Batch:
    """A pure function of (seed, step). Ranks and micro-batches only decide who computes which rows."""
    if run.private:
        return private_batch(run, run.private, step)
    settings = run.config.train
    torch.manual_seed(seed_for(settings.seed, step, run.world.rank))  # for LoRA's dropout, if there is any
    rows = step_rows(run.train_data, step - 1, settings.batch_size, settings.seed, run.config.data.shuffle)
    parts = micro_batches(rows, settings.micro_batch_size, run.world.rank, run.world.size)
    tokens, targets = run.train_data.count(rows)
    return Batch(step, parts, tokens, targets)


def load_rows(run: Run, rows: list[int | None], step: int, sample_labels: bool = False) -> MicroBatch:
    """Read one micro-batch, and move it to the device. Plain pretraining needs only `inputs` and `targets`."""
    to_device = run.world.to_device
    inputs, targets = pad_for_gpu(run, *run.train_data.batch(rows))  # each (rows, time)
    packing = {}
    kept = np.arange(targets.size)
    if run.config.data.pack:  # the model skips the padding, so the targets must too
        kept = unpadded(targets)
        packing = {"kept": to_device(kept)}
    targets = targets.flatten()[kept]
    counted = to_device(np.flatnonzero(targets != IGNORE)) if IGNORE in targets else None
    draws = to_device(label_draws(run, step, rows, inputs.shape[1]).flatten()[kept]) if sample_labels else None
    return MicroBatch(to_device(inputs), to_device(targets), packing, draws, counted)


def pad_for_gpu(run: Run, inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A GPU plans its attention anew for each new length, so pad examples to 64, 128, 192, 256, 384, 512 and so on."""
    if run.world.device.type == "cpu":
        return inputs, targets
    length = inputs.shape[1]
    unit = max(64, 2 ** length.bit_length() // 4)  # a quarter of the next power of two
    padding = ((0, 0), (0, min(-length % unit, run.config.data.seq_len - length)))
    return np.pad(inputs, padding), np.pad(targets, padding, constant_values=IGNORE)


# The set-up.


def set_up(config: Config, world: World, inputs: Inputs) -> Run:
    """The model is only shapes until it has been sharded, so that no rank ever has to hold all of it."""
    model = empty_model(config, inputs.shape, world.device)
    compiler = choose_compiler(config, world.device, inputs, model, world.size)
    wrap_blocks(model, config.train.activation_checkpointing, compiler, has_any_length=has_examples(inputs.train))
    if config.is_sharded(world.size):
        shard(model, world, config.shard_count(world.size))
    model.to_empty(device=world.device)  # the values come later, from `initialize` or from a checkpoint
    optimizer = make_optimizer(config, parameter_groups(model, config.optim.weight_decay), compiler)
    run = Run(
        config,
        world,
        model,
        optimizer,
        inputs.tokenizer,
        inputs.train,
        inputs.val,
        inputs.steps,
        inputs.prompt,
        compiler,
    )
    noise = config.privacy.noise_multiplier
    if noise:
        run.private = PrivateGradient(model, len(inputs.train), config.train.batch_size, config.privacy.clip, noise)
    return run


def shard(model: Model, world: World, shards: int) -> None:
    """FSDP2: `shards` ranks share one copy of the model, and each keeps some rows of every weight.

    Just before a block runs, forward or backward, its ranks gather its whole weights, and they drop them after it.
    Its gradients are averaged and split by rows again, so each rank's optimizer steps only its own rows. With fewer
    shards than ranks there are several copies (HSDP), whose gradients are averaged too.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(world.device.type, (world.size // shards, shards), mesh_dim_names=("copy", "shard"))
    if shards == world.size:
        mesh = mesh["shard"]
    gathered = torch.bfloat16 if model.compute_dtype == torch.bfloat16 else None  # None: as they are stored
    # The inputs stay as they are, since RoPE's angles need fp32.
    policy = MixedPrecisionPolicy(param_dtype=gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)  # what is left: the embedding, the last norm and the head
    register_fsdp_forward_method(model, "hidden")


def reduce_across_copies(model: Model, is_last: bool) -> None:
    """Under HSDP, gradients cross the slow network between the copies once a step, and not once a micro-batch."""
    if hasattr(model, "set_requires_all_reduce"):
        model.set_requires_all_reduce(is_last)  # type: ignore[operator]


def train(config: Config) -> Path:
    """Train, or go on. Returns the finished model's folder, or the checkpoint's if train.max_minutes ran out."""
    world = World.find(config.train.device)
    check_settings(config, world.size)
    with (
        world.connected(),
        held(config, world),  # no other run may use the folder
        memory.advice_when_out(config, world.size),
    ):
        inputs = leaders_first(partial(open_inputs, config))  # one rank on each node tokenizes, and the others wait
        check_ranks_agree(config, world, inputs)
        world.tune(is_lean=config.train.activation_checkpointing)  # the allocator and the matmul precision
        stored_dtype, _ = dtypes_for(config, world.device)
        folder = RunFolder(config, inputs, stored_dtype)  # finds the step to go on from
        with world.catching_signals():  # from here on, Ctrl-C saves before it stops the run
            if folder.step < inputs.steps:
                memory.check_fits(config, world, inputs, folder.step)
                run = set_up(config, world, inputs)
                with folder.training(run) as metrics:  # gives the model its weights, fresh or saved
                    loop(run, folder, metrics)
            return on_first_rank(folder.finish)  # exports the model, while the other ranks wait


def main() -> None:
    with clear_errors():
        config = parse(sys.argv[1:])
        if config.train.dry_run:
            dry_run(config)
        else:
            train(config)


# The steps that some techniques need.


def choose_step(run: Run) -> Step:
    if run.private:
        return partial(private_step, run, run.private)
    step: Step = partial(ordinary_step, run)
    if run.config.optim.in_backward:
        step = partial(in_backward_step, run, step_in_backward(run.optimizer))
    if isinstance(run.optimizer, Sophia):
        step = partial(sophia_step, run, run.optimizer, step)
    return step


def in_backward_step(run: Run, gradient_norms: list[Tensor], batch: Batch) -> dict[str, float]:
    """The gradients never exist together, so this cannot be combined with clipping or with several micro-batches."""
    gradient_norms.clear()
    loss = backward(run, batch)  # hooks apply each gradient as it appears, and leave only its norm
    return measure(run, batch, loss, torch.stack(gradient_norms).norm())


def sophia_step(run: Run, optimizer: Sophia, step: Step, batch: Batch) -> dict[str, float]:
    """Sophia needs the loss's curvature, and estimates it every so often from labels that the model itself samples."""
    if (batch.step - 1) % run.config.optim.hessian_every == 0:
        with optimizer.estimating_hessian(batch.targets):
            backward(run, batch, sample_labels=True)
            optimizer.step()  # in here, this moves the estimate and no weight
            optimizer.zero_grad()
    result = step(batch)
    if is_due(run, batch.step, run.config.train.log_every):
        clipped, count = run.world.add_up(*optimizer.count_clipped())
        result["clipped_share"] = clipped / count
    return result


def label_draws(run: Run, step: int, rows: list[int | None], length: int) -> Tensor:
    """Random numbers that belong to (seed, step, row), and not to whichever rank computes the row."""
    generators = (torch.Generator().manual_seed(seed_for(run.config.train.seed, step, row)) for row in rows)
    return torch.stack([torch.rand(length, generator=generator) for generator in generators])


def private_batch(run: Run, private: PrivateGradient, step: int) -> Batch:
    """Differential privacy (see privacy.py): nobody may know which examples a step drew, so no seed decides."""
    data = run.train_data
    drawn = sorted(private.sample(), key=lambda row: data.count([row]))  # like lengths share a micro-batch
    # Each example needs its own gradient. For LoRA's small matrices, one pass can give those of several.
    size = (run.config.train.micro_batch_size or len(drawn) or 1) if run.config.has_lora else 1
    parts: list[list[int | None]] = [[*drawn[start : start + size]] for start in range(0, len(drawn), size)]
    tokens, targets = run.world.add_up(*run.world.to_device(data.count(drawn)).float())
    return Batch(step, parts, round(tokens), round(targets))


def private_step(run: Run, private: PrivateGradient, batch: Batch) -> dict[str, float]:
    """Nothing may couple the examples, so each one's loss is the mean over its own targets."""
    total = torch.zeros((), device=run.world.device)
    for rows in batch.parts:
        part = load_rows(run, rows, batch.step)
        weights = 1 / (part.targets.view(len(rows), -1) != IGNORE).sum(1)  # (rows,)
        if run.config.has_lora:
            total += private.add_batch(partial(summed_loss, run, part), weights)
        else:
            loss = summed_loss(run, part)
            private.add_example(loss * weights[0])
            total += loss.detach()
    private.finish()
    result = update(run, batch, total / max(1, batch.targets))
    if not batch.targets:  # no example was drawn
        del result["loss"]
    return result | {"epsilon": private.epsilon(batch.step, run.config.privacy.delta)}


if __name__ == "__main__":
    main()
