"""Train a language model, on a laptop or on many GPUs. The same command resumes it.

    python train.py --config configs/tiny.toml [--section.key VALUE ...]
    torchrun --nproc_per_node 8 train.py --config configs/llama3-8b.toml

From the top: the step, the whole run, the model and its optimizer, the loop, the batch, and validation. That is the
plain run. Last comes what wraps or replaces the step: Sophia, stepping in backward, diagnostics and privacy.

config.py lists the keys. Those that you leave on `auto`, such as the peak learning rate, come from recipe.py.
torchrun starts this program once for each GPU. Those processes are the ranks, and together they are the `world`.
"""

import math
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

import lora
import recipe
from config import Config, parse
from data import IGNORE, has_examples, micro_batches, pad_to_bucket, step_rows, unpadded
from evaluate import evaluate, validation_scores
from generate import generate
from loss import cross_entropy, objective, summed_loss, token_log_probs
from model import Model, ModelConfig, Packing, blocks_of
from optim import InBackward, Sophia, build_optimizer, local, lr_factor, parameter_groups, step_in_backward
from privacy import PrivateGradient
from support.formats.skeleton import allocate, skeleton
from support.running import compiling, diagnostics, hardware, memory, memory_advice, start_up, weights
from support.running.coordination import World
from support.running.dry_run import dry_run
from support.running.messages import UserError, as_user_error, clear_errors, say
from support.running.monitor import Metrics, Monitor, is_due, require_gradients
from support.running.plan import Plan
from support.running.private_folder import PrivateRunFolder
from support.running.resolve import optimizer_options, resolve_on_all_ranks
from support.running.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    config: Config
    plan: Plan  # what the config's files hold: the `tokenizer`, the `train` and `val` data, any `pretrained` weights
    world: World  # this process's `rank` and `device`, and the number of ranks, `size`
    model: Model
    optimizer: Optimizer
    compiler: hardware.Compiler | None  # torch.compile, if this run uses it


StepFunction = Callable[[Run, int], Metrics]


def train_step(run: Run, step: int) -> Metrics:
    """One optimizer step. It only queues work for the device, so the numbers that it returns are still tensors."""
    model = run.model
    batch = get_batch(run, step)
    total_loss = torch.zeros((), device=run.world.device)
    for micro_batch in accumulating(run, batch):  # gradient accumulation
        hidden = model.hidden(micro_batch.inputs, packing=micro_batch.packing)
        hidden = micro_batch.at_targets(hidden)  # (targets, dim): prompts and padding have no loss
        # objective(logits, targets) is F.cross_entropy. This sums it, and calls model.logits for a chunk at a time.
        loss = summed_loss(objective, hidden, model.head_weight, micro_batch.targets, model.logits, run.compiler)
        loss = loss / batch.mean_targets_per_micro_batch  # from a sum to nats per token. Add any mean penalty here
        loss = loss / len(batch.micro_batches)  # for the mean over the micro-batches
        loss.backward()  # FSDP averages the gradients over the ranks, as DDP does
        total_loss += loss.detach()
    grad_norm = clip_gradients(run, run.config.optim.clip)
    run.optimizer.step()
    run.optimizer.zero_grad()
    return {"loss": run.world.mean(total_loss), "grad_norm": grad_norm, "tokens": batch.token_count}


@dataclass
class Method:
    """A way to train. This one predicts the next token. DPO and GRPO, in examples/, are subclasses."""

    answer_fields: ClassVar[tuple[str, ...]] = ()  # if a row has several answers: each becomes a sequence of the batch
    lr_factor: ClassVar[float] = 1.0  # times the automatic learning rate

    def check(self, config: Config) -> None:
        """Before any work: refuse what cannot work, and settle any field that depends on the config."""

    def start(self, run: Run) -> None:
        """Before the first step. The model has the weights that the run began with, even if it is about to resume."""

    def step(self, run: Run, step: int) -> Metrics:
        return train_step(run, step)

    def validate(self, run: Run) -> dict[str, float]:
        """Scores on run.plan.val. If they have a "val_loss", its lowest marks the best checkpoint."""
        batch_size = run.config.rows_at_once(run.world.size)
        limit = run.config.train.eval_rows
        with eval_mode(run):
            return validation_scores(run.model, run.plan.tokenizer, run.plan.val, batch_size, limit, run.world)


def train(user_config: Config, method: Method | None = None) -> Path:
    """Train, or resume. Returns the finished model's folder, or the checkpoint's if train.max_minutes ran out."""
    if user_config.train.dry_run:
        raise UserError("train.dry_run is a flag of the command train.py, and estimates only that; remove it here")
    if method and user_config.privacy.is_on:
        raise UserError("privacy needs its own step, and cannot be combined with another way to train; turn it off")
    method = method or Method()
    device = hardware.choose_device(user_config.train.device, "--train.device")
    folder = PrivateRunFolder(user_config) if user_config.privacy.is_on else RunFolder(user_config)
    with (
        process_group(device) as world,
        world.reporting_stalls(user_config.train.stall_minutes),
        folder,
    ):
        # This tokenizes the data, and chooses each `auto`. A run that has begun keeps what was chosen then.
        config, plan = resolve_on_all_ranks(user_config, folder.stored, world, method)
        folder.find_checkpoint(config, plan, device)  # the newest. One of other data or another model is refused
        if folder.step < config.train.steps:  # folder.step is the last one that was saved, or 0
            with memory_advice.advice_when_out(config, plan, world, model_on_meta):
                run = set_up(config, plan, world)
                method.start(run)
                folder.restore(run.model, run.optimizer)  # from that checkpoint, if there is one
                loop(run, method, folder)  # which saves when it ends, and so moves folder.step
        if folder.step >= config.train.steps:  # just now, or before
            return folder.export()  # as a Hugging Face folder
    say(f"Stopped and saved after step {folder.step}. The same command resumes.")
    if world.stop_signal:
        sys.exit(128 + world.stop_signal)
    return folder.path / f"checkpoints/step_{folder.step}"


@contextmanager
def process_group(device: torch.device) -> Iterator[World]:
    world = World(device, rank=int(os.environ.get("RANK", 0)), size=int(os.environ.get("WORLD_SIZE", 1)))
    is_ours = world.size > 1 and not dist.is_initialized()
    if is_ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield world
    if is_ours:  # not after an error, when it could wait for ever for the other ranks
        dist.destroy_process_group()


# The model and its optimizer.


def set_up(config: Config, plan: Plan, world: World) -> Run:
    hardware.tune_for_training(world.device, config.train.activation_checkpointing)  # TF32, and a CPU's allocator
    compiler = hardware.find_compiler(world.device) if config.train.compile else None

    # On the meta device the parameters have no memory yet, so that no rank ever has to hold all of them.
    model = model_on_meta(config, plan.model_config, world.device)
    memory.check_fits(config, model, world.device, world.size)
    for block in blocks_of(model):
        forward = block.forward
        if config.train.activation_checkpointing:  # keep only the block's input, and recompute the rest in backward
            forward = partial(checkpoint, forward, use_reentrant=False)
        elif compiler:  # even without that key, keep only the matmuls' results, and recompute the cheap rest
            forward = partial(checkpoint, forward, use_reentrant=False, context_fn=compiling.keep_only_matmuls)
        if compiler:  # all blocks share one compiled graph
            forward = compiling.compile_block(forward, compiler, config, plan, world)
        block.forward = forward  # type: ignore[method-assign]
    if config.uses_fsdp(world.size):
        shard(model, world, shards=config.shard_count(world.size))  # by default, over all ranks
    allocate(model, world.device)  # memory for this rank's shards

    if plan.pretrained:
        weights.load_pretrained(model, config, plan)
    else:  # initialization: the values that model.py's constructors set, with the recipe's stds
        init = recipe.RECIPES[config.train.recipe].init._replace(output_scale=config.train.output_init)
        weights.initialize(model, init, config.train.seed)

    optimizer = make_optimizer(config, model, compiler)
    start_up.announce(config, plan, world, model, is_compiled=compiler is not None)
    return Run(config, plan, world, model, optimizer, compiler)


def model_on_meta(config: Config, model_config: ModelConfig, device: torch.device) -> Model:
    """The model of model.py, by default a Llama. It is quantized if quant.mode says so, and given any LoRA adapters."""
    weight_dtype, compute_dtype = hardware.training_dtypes(config.train.dtype, device)
    if config.has_lora and compute_dtype == torch.bfloat16:
        weight_dtype = compute_dtype  # frozen weights need no fp32 master copy
    model = skeleton(model_config, weight_dtype, compute_dtype, config.quant.mode, config.quant.matmuls)
    if config.has_lora:
        lora.attach(model, config.lora.rank, config.lora.alpha, config.lora.targets, config.lora.dropout)
    return model


def shard(model: Model, world: World, shards: int) -> None:
    """FSDP2: `shards` ranks share one replica of the model, and each keeps some rows of every weight.

    Just before a block runs, forward or backward, its ranks all-gather its whole weights, and they drop them after it.
    Its gradients are reduce-scattered: averaged, and split by rows again. So each rank's optimizer steps its own rows.
    With fewer shards than ranks there are several replicas, whose gradients are all-reduced: HSDP, or at 1 shard DDP.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    replicas = world.size // shards
    mesh = init_device_mesh(world.device.type, (replicas, shards), mesh_dim_names=("replicate", "shard"))
    if replicas == 1:
        mesh = mesh["shard"]
    gather_dtype = torch.bfloat16 if model.compute_dtype == torch.bfloat16 else None  # None: as they are stored
    # The inputs stay as they are, since RoPE's angles need fp32.
    policy = MixedPrecisionPolicy(param_dtype=gather_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    # What is left is the embedding, the last norm and the head. `hidden` all-gathers them, and they stay for the loss.
    fully_shard(model, mesh=mesh, mp_policy=policy)
    register_fsdp_forward_method(model, "hidden")


def make_optimizer(config: Config, model: Model, compiler: hardware.Compiler | None) -> Optimizer:
    """By default Muon for a new model, and AdamW for a pretrained one. optim.name may be any class in optim.py.

    Muon orthogonalizes the updates of the hidden matrices, at AdamW's size, and steps the other groups as AdamW.
    """
    settings = config.optim
    peak_lrs = {
        "hidden": settings.lr,  # the matrices inside the blocks, LoRA's too
        "vector": settings.vector_lr,  # norms' gains and biases, which get no weight decay
        "embedding": settings.embedding_lr,  # also if it is tied to the head
        "head": settings.head_lr,
    }
    groups = parameter_groups(model, settings.weight_decay)
    for group in groups:
        group["peak_lr"] = peak_lrs[group["kind"]]
        if group["kind"] in ("embedding", "head"):
            group["weight_decay"] *= recipe.RECIPES[config.train.recipe].embedding_decay_factor
    options = optimizer_options(config)
    options["compute_dtype"] = model.compute_dtype
    with as_user_error("optim.name"):
        return build_optimizer(settings.name, groups, config.train.seed, compiler, **options)


def set_learning_rate(run: Run, step: int) -> float:
    """Each group's peak times the schedule: a warm-up, then by default a constant, then a decay to final_lr, 0."""
    schedule = run.config.schedule
    peak = run.config.optim.lr
    final = schedule.final_lr / peak if peak else 0.0
    steps = run.config.train.steps
    factor = lr_factor(
        schedule.name, step - 1, steps, schedule.warmup, final, schedule.decay, schedule.tail, schedule.power
    )
    for group in run.optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
    return peak * factor


@torch.no_grad()
def clip_gradients(run: Run, max_norm: float) -> Tensor:
    """Scale the whole gradient down to `max_norm`, unless that is 0. Returns the norm that it had.

    A gradient that is not finite becomes zero, and the optimizer steps on its momentum alone: to skip the step, Python
    would have to wait for the GPU. The loop stops the run at the next step that it logs, and a resume goes on after it.
    """
    parameters = [p for group in run.optimizer.param_groups for p in group["params"]]
    gradients = [local(p.grad) for p in parameters if p.grad is not None]  # this rank's shards of them
    if not gradients:
        return torch.zeros((), device=run.world.device)
    norm = over_all_shards(run, torch.nn.utils.get_total_norm(gradients))
    scale = ((max_norm or math.inf) / (norm + 1e-6)).clamp(max=1)
    scale = torch.where(norm.isfinite(), scale, 0)
    for gradient in gradients:
        gradient.nan_to_num_()  # 0 · NaN would be NaN
    torch._foreach_mul_(gradients, scale)
    return norm


def over_all_shards(run: Run, my_norm: Tensor) -> Tensor:
    """The shards' squared norms add up to the whole one's. Their mean over all ranks, times `shards`, is that sum."""
    shards = run.config.shard_count(run.world.size)
    return (shards * run.world.mean(my_norm.float().square())).sqrt()


# The loop.


def loop(run: Run, method: Method, folder: RunFolder) -> None:
    config = run.config
    world = run.world
    step_fn = with_techniques(run, method.step)
    monitor = Monitor(config, run.plan, world, run.model, folder)  # keeps the time, and watches for divergence
    require_gradients(run.model, run.optimizer)  # a parameter that the first backward does not reach is an error
    # In here, Ctrl-C or SIGTERM only asks for a stop after the step.
    with world.catching_signals(), folder.open_log() as log, monitor, saving_on_failure(run, folder, monitor):
        if folder.step == 0 and run.plan.pretrained and len(run.plan.val):
            log.write(0, validate(run, method, 0))  # to show what fine-tuning changes

        for step in range(folder.step + 1, config.train.steps + 1):
            monitor.start_step()
            torch.manual_seed(seed_for(config.train.seed, step, world.rank))  # for dropout, so that a resume repeats it
            lr = set_learning_rate(run, step)
            metrics = step_fn(run, step) | {"lr": lr}  # by default, train_step
            # A tuple of flags, the same on all ranks. Keys such as train.log_every, the clock and signals set them.
            due = monitor.end_step(step, metrics)  # the last step and a stop always save
            if not any(due):  # then this step never waits for the GPU
                continue

            record = monitor.read(metrics)  # raises if any step since the last reading was not finite
            if due.validate:
                record |= validate(run, method, step)
            if due.save or folder.is_new_best(record):
                save(run, folder, monitor, record)
            if due.log:
                log.write(step, record | monitor.speed())
            if due.stop:
                return
            if due.sample:
                say(f"--- sample after step {step} ---\n{sample(run)}\n---")


def seed_for(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def save(run: Run, folder: RunFolder, monitor: Monitor, record: dict[str, float]) -> None:
    """Weights, optimizer state and the step's number are all there is: the batches to come follow from the step."""
    with monitor.timing_save():
        probe = None if monitor.is_stopping else partial(probe_loss, run, monitor.step)
        folder.save(monitor.step, run.model, run.optimizer, record, probe)


@contextmanager
def saving_on_failure(run: Run, folder: RunFolder, monitor: Monitor) -> Iterator[None]:
    """A divergence, or a data file that has changed, ends the run. The steps since the last save are not lost."""
    try:
        yield
    except FloatingPointError as error:
        if monitor.step > folder.step:
            with suppress(FloatingPointError):  # unless the weights themselves have diverged
                save(run, folder, monitor, monitor.totals())
        raise UserError(f"{error}. {folder.advice_after_divergence()}") from None
    except UserError:
        # After an error in step 1, nothing is saved, so that the mended code starts afresh.
        if monitor.step > max(1, folder.step):
            folder.save(monitor.step, run.model, run.optimizer, monitor.totals(), probe=None)  # a probe would read data
        raise


# The batch.


class MicroBatch(NamedTuple):
    rows: list[int | None]  # which rows of the data it was made from. None is a row of padding
    inputs: Tensor  # (sequences, time)
    packing: Packing | None  # with it, the model skips the padding after short examples
    target_indices: Tensor  # which of the model's outputs have a target
    targets: Tensor  # the next token at each of those

    def at_targets(self, outputs: Tensor) -> Tensor:
        return outputs.flatten(0, 1).index_select(0, self.target_indices)

    def log_probs(self, model: Model) -> Tensor:
        """(sequences,): the sum of log p(target) over each, for a method that weighs whole answers."""
        hidden = self.at_targets(model.hidden(self.inputs, packing=self.packing))
        of_targets = token_log_probs(hidden, model.head_weight, self.targets, model.logits)
        places = self.packing.token_indices[self.target_indices] if self.packing else self.target_indices
        padded = of_targets.new_zeros(self.inputs.numel()).index_copy(0, places, of_targets)
        return padded.view_as(self.inputs).sum(dim=1)


class StepBatch(NamedTuple):
    micro_batches: list[MicroBatch]  # this rank's. Every rank has equally many
    token_count: int  # these two are for the whole step, on all ranks together
    target_count: int
    # target_count over the number of micro-batches on all ranks. Dividing by this, and not by each micro-batch's own
    # count, gives every target the same weight. So splitting a batch in another way never changes its gradient.
    mean_targets_per_micro_batch: float


def get_batch(run: Run, step: int) -> StepBatch:
    """A pure function of (seed, step). Ranks and micro-batches only decide who computes which sequences."""
    settings = run.config.train
    world = run.world
    rows = step_rows(run.plan.train, step - 1, settings.batch_size, settings.seed, run.config.data.shuffle)
    mine = micro_batches(rows, settings.micro_batch_size, world.rank, world.size)  # this rank's share, in parts
    with world.sharing_errors():  # such as that a file has changed
        loaded = [load_micro_batch(run, some_rows) for some_rows in mine]
        token_count, target_count = run.plan.train.count(rows)
    return StepBatch(loaded, token_count, target_count, target_count / (len(loaded) * world.size))


def load_micro_batch(run: Run, rows: list[int | None]) -> MicroBatch:
    inputs, targets = run.plan.train.batch(rows)  # each (sequences, time). A target is the next token, or IGNORE
    return as_micro_batch(run, rows, inputs, targets)


def as_micro_batch(run: Run, rows: list[int | None], inputs: np.ndarray, targets: np.ndarray) -> MicroBatch:
    """The indices are found here, on the host: a GPU would have to stop to count them."""
    to_device = run.world.to_device
    is_sft = has_examples(run.plan.train)  # examples of unequal length, and not windows of a text
    if is_sft and run.world.device.type != "cpu":  # a GPU plans its kernels anew for each length
        inputs, targets = pad_to_bucket(inputs, targets, run.config.data.seq_len)
    packing = None
    if is_sft and run.config.data.pack:
        token_indices = unpadded(targets)
        packing = Packing.of(to_device(token_indices), *inputs.shape)
        targets = targets.flatten()[token_indices]
    target_indices = np.flatnonzero(targets != IGNORE)
    targets = targets.flatten()[target_indices]
    return MicroBatch(rows, to_device(inputs), packing, to_device(target_indices), to_device(targets))


def accumulating(run: Run, batch: StepBatch) -> Iterator[MicroBatch]:
    """Each micro-batch in turn. Replicas all-reduce their gradients only after the last, as with DDP's no_sync."""
    for micro_batch in batch.micro_batches:
        if run.config.uses_fsdp(run.world.size):
            run.model.set_requires_all_reduce(micro_batch is batch.micro_batches[-1])  # type: ignore[operator]
        yield micro_batch


# Validation and samples.


def validate(run: Run, method: Method, step: int) -> dict[str, float]:
    scores = method.validate(run)
    if not all(map(math.isfinite, scores.values())):
        raise FloatingPointError(f"the validation loss is not finite after step {step}")
    return scores


def probe_loss(run: Run, step: int) -> float:
    """The loss on eight training sequences, always the same. It tells later if a checkpoint had begun to diverge."""
    batch_size = run.config.rows_at_once(run.world.size)
    with eval_mode(run):
        loss = evaluate(run.model, run.plan.tokenizer, run.plan.train, batch_size, 8, run.world)["loss"]
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss is not finite after step {step}")
    return loss


def sample(run: Run) -> str:
    prompt = run.plan.sample_prompt  # a text, or a conversation
    # Only a chat's answer ends at a stop token, and only on one rank: all ranks must make equally many forward passes.
    ends_early = not isinstance(prompt, str) and run.world.size == 1
    stop = () if ends_early else None  # () is the tokenizer's own stop tokens, and None is none at all
    with eval_mode(run):
        (answer,) = generate(run.model, run.plan.tokenizer, [prompt], run.config.train.sample_tokens, seed=0, stop=stop)
    shown = prompt if isinstance(prompt, str) else f"> {prompt[0]['content']}\n"
    return (shown + answer).strip("\n")


@contextmanager
def eval_mode(run: Run) -> Iterator[None]:
    """Validation and samples run eagerly: they are too short to repay compiling for their shapes."""
    run.model.eval()
    try:
        with torch.compiler.set_stance("force_eager") if run.compiler else nullcontext():
            yield
    finally:
        run.model.train()
        if run.config.uses_fsdp(run.world.size):  # or the embedding would stay whole, for a backward that never comes
            run.model.reshard()  # type: ignore[operator]


# The techniques that wrap or replace the step. The plain run ends here.


def with_techniques(run: Run, step_fn: StepFunction) -> StepFunction:
    if run.config.privacy.is_on:
        privacy = run.config.privacy
        batch_size = run.config.train.batch_size
        private = PrivateGradient(run.model, len(run.plan.train), batch_size, privacy.clip, privacy.noise_multiplier)
        return partial(private_step, private)
    if isinstance(run.optimizer, Sophia):
        step_fn = partial(sophia_step, run.optimizer, step_fn)
    if run.config.optim.in_backward:
        step_fn = partial(in_backward_step, step_in_backward(run.optimizer), step_fn)
    if run.config.train.diagnostics:
        step_fn = partial(diagnosed_step, step_fn)
    return step_fn


def in_backward_step(optimizer: InBackward, step_fn: StepFunction, run: Run, step: int) -> Metrics:
    """Hooks apply and free each gradient as soon as backward has made it, and keep only its norm."""
    metrics = step_fn(replace(run, optimizer=optimizer), step)  # in which optimizer.step() is now a no-op
    my_norm = torch.stack(list(optimizer.norms)).norm()
    optimizer.norms.clear()
    return metrics | {"grad_norm": over_all_shards(run, my_norm)}


def sophia_step(sophia: Sophia, step_fn: StepFunction, run: Run, step: int) -> Metrics:
    """Sophia needs the loss's curvature, and estimates it every so often from labels that the model itself samples."""
    if (step - 1) % run.config.optim.hessian_every == 0:
        batch = get_batch(run, step)
        model = run.model
        with sophia.estimating_hessian(batch.target_count):
            for micro_batch in accumulating(run, batch):
                hidden = micro_batch.at_targets(model.hidden(micro_batch.inputs, packing=micro_batch.packing))
                uniforms = uniform_for_each_target(run, step, micro_batch)
                loss = summed_loss(sampled_cross_entropy, hidden, model.head_weight, uniforms, model.logits)
                (loss / batch.mean_targets_per_micro_batch / len(batch.micro_batches)).backward()
            clip_gradients(run, max_norm=0)  # which only zeroes one that is not finite
            run.optimizer.step()  # in here, this moves the estimate and no weight
            run.optimizer.zero_grad()

    metrics = step_fn(run, step)
    if is_due(run.config, step, run.config.train.log_every):
        clipped, count = sophia.count_clipped()
        metrics["clipped_share"] = run.world.mean(clipped.float()) / run.world.mean(count.float())
    return metrics


def sampled_cross_entropy(logits: Tensor, uniforms: Tensor) -> Tensor:
    """Each token's label is sampled from its own softmax, by the inverse CDF of its uniform number."""
    cumulative = logits.detach().float().softmax(-1).cumsum_(-1)
    labels = torch.searchsorted(cumulative, uniforms[:, None])[:, 0]
    return cross_entropy(logits, labels.clamp(max=logits.shape[1] - 1))


def uniform_for_each_target(run: Run, step: int, micro_batch: MicroBatch) -> Tensor:
    """Random numbers that belong to (seed, step, sequence), and not to whichever rank computes that sequence."""
    time = micro_batch.inputs.shape[1]
    generators = [torch.Generator().manual_seed(seed_for(run.config.train.seed, step, row)) for row in micro_batch.rows]
    uniforms = run.world.to_device(torch.stack([torch.rand(time, generator=each) for each in generators]))
    if micro_batch.packing:
        uniforms = micro_batch.packing.pack(uniforms)
    return micro_batch.at_targets(uniforms)


def diagnosed_step(step_fn: StepFunction, run: Run, step: int) -> Metrics:
    """A step that is logged also measures each parameter, and the attention logits of the batch's first sequence."""
    settings = run.config.train
    if not is_due(run.config, step, settings.log_every):
        return step_fn(run, step)
    with diagnostics.shard_rms(run.model, run.optimizer) as mine:
        metrics = step_fn(run, step)
    metrics |= dict(zip(mine, over_all_shards(run, torch.stack(list(mine.values()))), strict=True))

    rows = step_rows(run.plan.train, step - 1, settings.batch_size, settings.seed, run.config.data.shuffle)
    with eval_mode(run), torch.no_grad(), diagnostics.LargestAttentionLogit(run.world.device) as largest:
        run.model.hidden(load_micro_batch(run, [rows[0]]).inputs)
    return metrics | {"max_attention_logit": largest.value}


def private_step(private: PrivateGradient, run: Run, step: int) -> Metrics:
    """DP-SGD, by privacy.py. Nobody may know which examples a step drew, so no seed decides."""
    model = run.model

    def loss_of(micro_batch: MicroBatch) -> Tensor:
        hidden = micro_batch.at_targets(model.hidden(micro_batch.inputs))
        return summed_loss(objective, hidden, model.head_weight, micro_batch.targets, model.logits, run.compiler)

    data = run.plan.train
    drawn = sorted(private.sample(), key=lambda row: data.count([row]))  # so that like lengths share a micro-batch
    # Each example needs its own gradient. For LoRA's small matrices, one pass can give those of several.
    size = (run.config.train.micro_batch_size or len(drawn) or 1) if run.config.has_lora else 1
    for start in range(0, len(drawn), size):
        rows = drawn[start : start + size]
        micro_batch = load_micro_batch(run, [*rows])
        # Nothing may couple the examples, so each one's loss is the mean over its own targets.
        weights = 1 / run.world.to_device([data.count([row])[1] for row in rows])
        if run.config.has_lora:
            private.add_batch(partial(loss_of, micro_batch), weights)
        else:
            private.add_example(loss_of(micro_batch) * weights[0])
    private.finish()  # sets each .grad: clipped, summed over the ranks, and with noise
    grad_norm = clip_gradients(run, run.config.optim.clip)
    run.optimizer.step()
    run.optimizer.zero_grad()
    return {"grad_norm": grad_norm, "epsilon": private.epsilon(step, run.config.privacy.delta)}


def main() -> None:
    with clear_errors():
        config = parse(sys.argv[1:])
        if config.train.dry_run:
            print(dry_run(config, model_on_meta, Method()))
        else:
            train(config)


if __name__ == "__main__":
    main()
