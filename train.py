"""Train a language model, on a laptop or on FSDP ranks. The same command resumes it.

    python train.py --config configs/tiny.toml [--section.key VALUE ...]
    torchrun --nproc_per_node 8 train.py --config configs/llama3-8b.toml

From top to bottom: the step, the loop around it, and the set-up that leads there.
"""

import math
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.checkpoint import checkpoint as recompute

import checkpoint
import hardware
import lora
import memory
from cli import clear_errors, printable
from config import Config, parse, resolve
from convert_weights import fill, skeleton
from data import IGNORE, batch_indices, micro_batches
from evaluate import evaluate
from examples import Examples, unpadded
from generate import Prompt, generate
from hardware import Compiler, World
from inputs import Data, Inputs, open_inputs, planned_shape
from loss import summed_cross_entropy
from metrics import Metrics, check_extras
from model import Model, ModelConfig, blocks_of, initial_weight
from optim import Sophia, build_optimizer, local, lr_factor, parameter_groups, step_in_backward
from privacy import PrivateGradient
from quant import former_norm
from run_folder import RunFolder, claim
from summary import summarize
from tokenizer import Tokenizer

COMPILE_PAYS_FROM = 3e13  # FLOPs in a run: several minutes on a laptop, against half a minute of compiling


class Batch(NamedTuple):
    step: int
    parts: list[list[int | None]]  # this rank's micro-batches, as rows of the data
    tokens: int  # this and `targets` count over all ranks
    targets: int


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    packing: dict[str, Tensor]  # for packed examples: tells the model which tokens are not padding
    draws: Tensor | None  # for Sophia: a random number for each target, to sample a label in its place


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


Step = Callable[[Batch], dict[str, float]]


# The step.


def summed_loss(run: Run, part: MicroBatch) -> Tensor:
    loss = partial(summed_cross_entropy, targets=part.targets, draws=part.draws, compiler=run.compiler)
    return run.model(part.inputs, head=loss, **part.packing)


def backward(run: Run, batch: Batch, sample_labels: bool = False) -> Tensor:
    """Add up the gradient of the batch's mean loss, and return this rank's share of that loss."""
    total = torch.zeros((), device=run.world.device)
    for rows in batch.parts:
        part = load_rows(run, rows, batch.step, sample_labels)
        # Divide by the whole step's target count, so that splitting a batch never changes its gradient.
        share = summed_loss(run, part) / batch.targets
        (share * run.world.size).backward()  # FSDP averages over the ranks, and we want their sum
        total += share.detach()
    return total


def ordinary_step(run: Run, batch: Batch) -> dict[str, float]:
    return update(run, batch, backward(run, batch))


def update(run: Run, batch: Batch, loss: Tensor) -> dict[str, float]:
    parameters = [p for p in run.model.parameters() if p.grad is not None]
    result = measure(run, batch, loss, torch.nn.utils.get_total_norm([local(p.grad) for p in parameters]))
    if run.config.optim.clip and result["grad_norm"] > run.config.optim.clip:
        torch.nn.utils.clip_grads_with_norm_(parameters, run.config.optim.clip, loss.new_full((), result["grad_norm"]))
    run.optimizer.step()
    run.optimizer.zero_grad()
    return result


def in_backward_step(run: Run, gradient_norms: list[Tensor], batch: Batch) -> dict[str, float]:
    gradient_norms.clear()
    loss = backward(run, batch)  # hooks apply each gradient, and leave only its norm
    return measure(run, batch, loss, torch.stack(gradient_norms).norm())


def private_step(run: Run, private: PrivateGradient, batch: Batch) -> dict[str, float]:
    """Nothing may couple the examples, so each one's loss is the mean over its own targets."""
    total = torch.zeros((), device=run.world.device)
    for rows in batch.parts:
        part = load_rows(run, rows, batch.step)
        weights = 1 / (part.targets.view(len(rows), -1) != IGNORE).sum(1)
        if run.config.lora.rank:
            total += private.add_batch(partial(summed_loss, run, part), weights)
        else:
            private.add_example((loss := summed_loss(run, part)) * weights[0])
            total += loss.detach()
    private.finish()
    result = update(run, batch, total / max(1, batch.targets))
    if not batch.targets:  # no example was drawn
        del result["loss"]
    return result | {"epsilon": private.epsilon(batch.step, run.config.privacy.delta)}


def measure(run: Run, batch: Batch, loss: Tensor, local_norm: Tensor) -> dict[str, float]:
    """The one moment in a step when the host waits for the device, and the ranks for each other."""
    replicas = run.world.size // run.config.shard_count(run.world.size)
    total_loss, squared_norm = run.world.add_up(loss, local_norm.float().square() / replicas)
    if not math.isfinite(total_loss + squared_norm):
        raise FloatingPointError(
            f"the {'gradient' if math.isfinite(total_loss) else 'loss'} is not finite at step {batch.step}, so the run "
            "stops without saving. Lower optim.lr or lengthen schedule.warmup, and resume from the last checkpoint"
        )
    return {"loss": total_loss, "grad_norm": math.sqrt(squared_norm)}


def sophia_step(run: Run, optimizer: Sophia, step: Step, batch: Batch) -> dict[str, float]:
    if (batch.step - 1) % run.config.optim.hessian_every == 0:
        with optimizer.estimating_hessian(batch.targets):
            backward(run, batch, sample_labels=True)
            optimizer.step()
            optimizer.zero_grad()
    result = step(batch)
    if is_due(run, batch.step, run.config.train.log_every):
        clipped, count = run.world.add_up(*optimizer.count_clipped())
        result["clipped_share"] = clipped / count
    return result


def load_rows(run: Run, rows: list[int | None], step: int, sample_labels: bool = False) -> MicroBatch:
    (inputs, targets), to_device = run.train_data.batch(rows), run.world.to_device
    kept = unpadded(targets) if run.config.data.pack else slice(None)
    packing = {"kept": to_device(kept)} if run.config.data.pack else {}
    draws = to_device(label_draws(run, step, rows, inputs.shape[1]).flatten()[kept]) if sample_labels else None
    return MicroBatch(to_device(inputs), to_device(targets.flatten()[kept]), packing, draws)


def label_draws(run: Run, step: int, rows: list[int | None], length: int) -> Tensor:
    """Random numbers that belong to (seed, step, row), and not to whichever rank computes the row."""
    generators = (torch.Generator().manual_seed(seed_for(run.config.train.seed, step, row)) for row in rows)
    return torch.stack([torch.rand(length, generator=generator) for generator in generators])


def seed_for(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


# The loop.


def loop(run: Run, folder: RunFolder, metrics: Metrics) -> None:
    settings, world, take_step = run.config.train, run.world, choose_step(run)
    flops_per_token = run.model.flops_per_token(run.config.data.seq_len)
    peak_flops = world.size * hardware.peak_flops(world.device, run.model.compute_dtype)
    for step in range(folder.step + 1, run.steps + 1):
        started, lr, batch = time.perf_counter(), set_lr(run, step), get_batch(run, step)
        row = take_step(batch) | {"lr": lr}
        metrics.count_step(row.get("loss"), batch.tokens, time.perf_counter() - started)

        is_saved, is_stopping = is_due(run, step, settings.checkpoint_every), world.stop_signal and step < run.steps
        if (is_saved or is_due(run, step, settings.eval_every)) and len(run.val_data) and not is_stopping:
            row |= validate(run)
        if is_due(run, step, settings.log_every) or "val_loss" in row or world.stop_signal:
            row |= metrics.speed(flops_per_token, peak_flops)
            metrics.log(step, row | {"peak_memory_mb": hardware.peak_memory_mb(world.device)})
        if is_saved or world.stop_signal:
            folder.save(step, run.model, run.optimizer, val_loss=row.get("val_loss"))
        if world.stop_signal and step < run.steps:  # the signal may have come during validation
            metrics.say(f"Stopped and saved after step {step}. The same command resumes.")
            sys.exit(128 + world.stop_signal)
        if settings.sample_tokens and is_due(run, step, settings.sample_every):
            metrics.say(f"--- sample after step {step} ---\n{sample(run)}\n---")


def is_due(run: Run, step: int, every: int) -> bool:
    return step == run.steps or (every > 0 and step % every == 0)


def get_batch(run: Run, step: int) -> Batch:
    """A pure function of (seed, step). Ranks and micro-batches only decide who computes which rows."""
    settings, data, world = run.config.train, run.train_data, run.world
    torch.manual_seed(seed_for(settings.seed, step, world.rank))  # for dropout
    if run.private:  # the exception: nobody may know which examples a private step drew
        drawn = sorted(run.private.sample(), key=lambda row: data.count([row]))  # like lengths share a micro-batch
        size = (settings.micro_batch_size or len(drawn) or 1) if run.config.lora.rank else 1
        tokens, targets = map(round, world.add_up(*world.to_device(data.count(drawn)).float()))
        return Batch(step, [[*drawn[i : i + size]] for i in range(0, len(drawn), size)], tokens, targets)
    rows = batch_indices(len(data), step - 1, settings.batch_size, settings.seed, run.config.data.shuffle)
    return Batch(step, micro_batches(rows, settings.micro_batch_size, world.rank, world.size), *data.count(rows))


def set_lr(run: Run, step: int) -> float:
    s, peak = run.config.schedule, run.config.optim.lr
    lr = peak * lr_factor(s.name, step - 1, run.steps, s.warmup, peak and s.final_lr / peak, s.decay, s.tail, s.power)
    for group in run.optimizer.param_groups:
        group["lr"] = lr
    return lr


@contextmanager
def inference(run: Run) -> Iterator[None]:
    """Validation and samples run eagerly: they are too short to repay compiling for their shapes."""
    with torch.compiler.set_stance("force_eager") if run.compiler else nullcontext():
        run.model.eval()
        yield
        run.model.train()
    if reshard := getattr(run.model, "reshard", None):
        reshard()  # or FSDP would keep the embedding whole, for a backward pass that will not come


def validate(run: Run) -> dict[str, float]:
    rows_at_once, limit = run.config.rows_at_once(run.world.size), run.config.train.eval_rows
    with inference(run):
        scores = evaluate(run.model, run.tokenizer, run.val_data, rows_at_once, limit, run.world)
    return {"val_loss": scores["loss"], "val_bpb": scores["bpb"]}


def sample(run: Run) -> str:
    """On several ranks nothing stops a sample early, so that all make the same number of forward passes."""
    stop = () if isinstance(run.prompt, list) and run.world.size == 1 else None
    with inference(run):
        (answer,) = generate(run.model, run.tokenizer, [run.prompt], run.config.train.sample_tokens, seed=0, stop=stop)
    shown = f"> {run.prompt[0]['content']}\n" if isinstance(run.prompt, list) else run.prompt
    return printable(shown + answer).strip("\n")


# Set-up.


def choose_step(run: Run) -> Step:
    if run.private:
        return partial(private_step, run, run.private)
    step: Step = partial(ordinary_step, run)
    if run.config.optim.in_backward:
        step = partial(in_backward_step, run, step_in_backward(run.optimizer))
    return partial(sophia_step, run, run.optimizer, step) if isinstance(run.optimizer, Sophia) else step


def empty_model(config: Config, shape: ModelConfig, device: torch.device) -> Model:
    """The model with its shapes and dtypes, and no memory yet."""
    stored, computed = hardware.training_dtypes(config.train.dtype, device)
    if config.lora.rank and computed == torch.bfloat16:
        stored = computed  # frozen weights need no fp32 master copy
    model = skeleton(shape, stored, computed, config.quant.mode, matmuls=config.quant.matmuls, device=device)
    if (adapters := config.lora).rank:
        lora.attach(model, adapters.rank, adapters.alpha or 0, adapters.targets or (), adapters.dropout)
    return model


def keep_only_products(_context: Any, operator: Any, *_args: Any, **_kwargs: Any) -> CheckpointPolicy:
    """Compiled, norms and SwiGLU are as cheap to compute again as to read back, and they are a third of a block."""
    is_costly = "mm" in str(operator) or "attention" in str(operator)
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE


def wrap_blocks(model: Model, recomputes_all: bool, compiler: Compiler | None, has_any_length: bool) -> None:
    """Wrapping `forward`, and not the module, keeps the parameters' names clean."""
    for block in blocks_of(model):
        forward: Any = block.forward
        if recomputes_all:
            forward = partial(recompute, forward, use_reentrant=False)
        elif compiler:
            keep = partial(create_selective_checkpoint_contexts, keep_only_products)
            forward = partial(recompute, forward, use_reentrant=False, context_fn=keep)
        block.forward = compiler(forward, dynamic=has_any_length) if compiler else forward  # type: ignore[method-assign]


def shard(model: Model, world: World, shards: int) -> None:
    """FSDP2: each group of `shards` ranks shares one copy of the model."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(world.device.type, (world.size // shards, shards), mesh_dim_names=("copy", "shard"))
    gathered = torch.bfloat16 if model.compute_dtype == torch.bfloat16 else None
    policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*blocks_of(model), model]:
        fully_shard(module, mesh=mesh["shard"] if shards == world.size else mesh, mp_policy=policy)


def make_optimizer(config: Config, groups: list[dict[str, Any]], compiler: Compiler | None = None) -> Optimizer:
    o = config.optim
    options = {"lr": o.lr, "betas": tuple(o.betas or ()), "eps": o.eps, "momentum": o.momentum, "rho": o.rho}
    return build_optimizer(o.name, groups, config.train.seed, compiler, **options)


def choose_compiler(config: Config, device: torch.device, inputs: Inputs, model: Model) -> Compiler | None:
    tokens = inputs.steps * config.train.batch_size * inputs.train.token_count / len(inputs.train)
    pays = device.type == "cuda" or tokens * model.flops_per_token(config.data.seq_len) > COMPILE_PAYS_FROM
    return hardware.find_compiler(device) if (pays if config.train.compile is None else config.train.compile) else None


def set_up(config: Config, world: World, inputs: Inputs) -> Run:
    """Each feature is a transform. Memory comes last, so that no rank ever holds more than its share."""
    model = empty_model(config, inputs.shape, world.device)
    compiler = choose_compiler(config, world.device, inputs, model)
    wrap_blocks(model, config.train.activation_checkpointing, compiler, isinstance(inputs.train, Examples))
    if world.size > 1 and not config.privacy.is_on:
        shard(model, world, config.shard_count(world.size))
    model.to_empty(device=world.device)  # the values come from `initialize`, or from a checkpoint
    optimizer = make_optimizer(config, parameter_groups(model, config.optim.weight_decay), compiler)
    data = inputs.tokenizer, inputs.train, inputs.val, inputs.steps, inputs.prompt
    run = Run(config, world, model, optimizer, *data, compiler)
    if noise := config.privacy.noise_multiplier:
        run.private = PrivateGradient(model, len(inputs.train), config.train.batch_size, config.privacy.clip, noise)
    return run


def initialize(run: Run, inputs: Inputs) -> None:
    seed, adapter = run.config.train.seed, inputs.adapter.tensors if inputs.adapter else {}

    def read(name: str) -> Tensor:
        shape = run.model.get_parameter(name).shape
        if name in adapter:
            return adapter[name].read()
        if name.endswith("lora_A"):
            return lora.initial_a(shape, torch.Generator().manual_seed(seed_for(seed, name)))
        if name.endswith("lora_B"):
            return torch.zeros(shape)
        if not inputs.initial:
            return initial_weight(run.model, name, seed, run.world.device, run.config.train.output_init)
        if name not in inputs.initial.tensors:  # a norm that a BitNet has, and the Llama that it starts from has not
            return inputs.initial.read(former) if (former := former_norm(name)) else torch.ones(shape)
        return inputs.initial.read(name)

    fill(run.model, read)


def train(config: Config) -> None:
    settings, world = config.train, World.find(config.train.device)
    resolve(config, world.size)
    check_extras(settings.tensorboard, settings.wandb_project)
    make_optimizer(config, parameter_groups(torch.nn.Linear(1, 1), config.optim.weight_decay))  # to refuse it early
    with ExitStack() as stack:
        if world.rank == 0:
            stack.enter_context(claim(config))
        inputs = open_inputs(config)  # before the ranks connect, since tokenizing may outlast their patience
        world.tune(is_lean=settings.activation_checkpointing)
        stack.enter_context(world.joined())
        run = set_up(config, world, inputs)
        folder = RunFolder(config, inputs, next(run.model.parameters()).dtype)
        if folder.step < run.steps:
            print(summarize(run), file=sys.stderr)
            if not folder.newest or config.lora.rank:  # an adapter's checkpoint does not hold the frozen weights
                initialize(run, inputs)
            if folder.newest:
                print(f"Resuming {folder.path} after step {folder.step}.", file=sys.stderr)
                checkpoint.load(folder.newest, run.model, run.optimizer)
            checkpoint.on_first_rank(folder.begin)
            extras = settings.tensorboard, settings.wandb_project, config.flat()
            with Metrics(None if world.rank else folder.path, folder.step, run.steps, *extras) as metrics:
                loop(run, folder, metrics)
        else:
            print(f"This run has finished its {folder.step} steps. Raise train.steps to train on.", file=sys.stderr)
        if world.rank == 0:
            folder.finish()


def dry_run(config: Config) -> None:
    """Needs no data, no GPU and, given model.preset, no weights."""
    ranks, name = config.train.dry_run_ranks or int(os.environ.get("WORLD_SIZE", 1)), config.train.device
    resolve(config, ranks)
    device = hardware.choose_device() if name == "auto" else torch.device(name)
    model = empty_model(config, planned_shape(config), device)
    print(memory.report(config, model, device, ranks, partial(make_optimizer, config)))


def main() -> None:
    with clear_errors():
        config = parse(sys.argv[1:])
        with memory.advice_when_out(config, int(os.environ.get("WORLD_SIZE", 1))):
            dry_run(config) if config.train.dry_run else train(config)


if __name__ == "__main__":
    main()
