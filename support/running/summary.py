"""What a run says about itself: its plan and its warnings at the start, then its validation loss and its samples."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

import quant
from evaluate import evaluate, validation_scores
from generate import generate
from model import PRESETS
from support.reading import datasets as sources
from support.running import hardware, memory
from support.running.assemble import Run, planned_flops, wants_compiler
from support.running.config_rules import idle_settings
from support.running.inputs import Inputs
from support.running.messages import command, printable
from tokenizer import ByteTokenizer

DAYS_ON_A_CPU = 3e16  # FLOPs


def summarize(run: Run) -> str:
    config = run.config
    model = run.model
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    frozen = sum(p.numel() for p in model.parameters()) - trainable
    stored = str(next(model.parameters()).dtype).removeprefix("torch.")
    computed = str(model.compute_dtype).removeprefix("torch.")
    if computed == "float32" and run.world.device.type == "cuda":
        computed = "TF32"
    epochs = run.steps * config.train.batch_size / len(run.train_data)
    lines = [
        f"model   {config.model.init or config.model.preset}: {model.config.describe()}; "
        f"{trainable:,} trainable and {frozen:,} frozen parameters",
        f"plan    {run.steps:,} steps of {config.train.batch_size} × {config.data.seq_len} tokens "
        f"({epochs:.2f} epochs) with {config.optim.name}",
        f"device  {run.world.size} × {hardware.describe(run.world.device)}; {stored} weights, {computed} compute, "
        f"{'compiled (the first step is slow)' if run.compiler else 'eager'}",
    ]
    if config.quant.mode != "none":
        lines.append(f"quant   {config.quant.mode}, with the {quant.choose_kernel(run.world.device)[0]} kernel")
    if run.private:
        spent = f"ε {run.private.epsilon(run.steps, config.privacy.delta):.3f} at δ {config.privacy.delta:g}"
        lines.append(f"privacy {spent}: noise {run.private.noise_multiplier:.4f}, sampling rate {run.private.rate:.4g}")
    lines.append(sources.describe(config, run.train_data, run.val_data, run.tokenizer, run.steps))
    return printable("\n".join(lines))


def notes(run: Run, inputs: Inputs) -> Iterator[str]:
    config = run.config
    yield from idle_settings(config, run.steps, has_validation=len(run.val_data) > 0)
    if config.quant.mode.startswith("int8") and quant.choose_kernel(run.world.device)[1] < 127:
        yield "this CPU has no VNNI, so activations and gradients get 7 bits"
    if "paged" in config.optim.name.lower() and run.world.device.type != "cuda":
        yield "paging needs CUDA, so this optimizer's state stays in ordinary memory"
    if config.has_lora and inputs.initial and inputs.initial.is_merged:
        yield (
            f"model.init is an adapter, and PEFT would put the new one on the bare base. For PEFT, merge the result "
            f"with `{command('convert_weights')}`, or continue the first adapter with lora.init"
        )


def warnings(run: Run) -> Iterator[str]:
    """Ways in which this may not be the job that was meant."""
    config = run.config
    device = run.world.device
    flops = planned_flops(config, run.train_data, run.steps, run.model)
    preset = PRESETS.get(config.model.preset or "")
    if config.train.device == "auto" and device.type == "cpu":
        if shutil.which("nvidia-smi"):
            yield "running on the CPU: torch cannot use this machine's GPU. Check the driver and the build of torch"
        elif flops > DAYS_ON_A_CPU or (config.model.preset or "").startswith("llama"):
            yield "running on the CPU, since there is no GPU, and this job is meant for one"
    if wants_compiler(config, device, flops) and not run.compiler:
        lacking = hardware.compiler_lacks(device)
        yield f"running in eager mode, because torch.compile needs {lacking}. That is slower, and needs more memory"
    is_on_bytes = isinstance(run.tokenizer, ByteTokenizer) and not config.data.tokenizer and not config.model.init
    if is_on_bytes and preset and preset.vocab_size:
        yield f"training on bytes, but {config.model.preset} has a vocabulary of its own. Set data.tokenizer"
    if run.private and config.privacy.delta * len(run.train_data) > 1:
        yield f"privacy.delta is above 1 / {len(run.train_data):,}, which would allow giving whole examples away"
    if run.private and config.data.tokenizer not in (None, "bytes"):
        yield "the tokenizer ships with the model, unprotected: it must not have been learnt from the private rows"
    has_little_grace = "TORCHELASTIC_RUN_ID" in os.environ and "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" not in os.environ
    if has_little_grace and memory.checkpoint_bytes(config, run.model) > 4 * 2**30:
        yield (
            "after Ctrl-C or SIGTERM, torchrun allows 30 s for a step and a save, which may be too little. Start it "
            "with TORCH_ELASTIC_SHUTDOWN_TIMEOUT=900, or stop the run with `pkill -USR1 -P TORCHRUN_PID`"
        )


def banner(texts: list[str]) -> str:
    return "\n".join(["!" * 100, *(f"warning: {text}" for text in texts), "!" * 100])


@contextmanager
def inference(run: Run) -> Iterator[None]:
    """Validation and samples run eagerly: they are too short to repay compiling for their shapes."""
    with torch.compiler.set_stance("force_eager") if run.compiler else nullcontext():
        run.model.eval()
        yield
        run.model.train()
    reshard = getattr(run.model, "reshard", None)
    if reshard:
        reshard()  # or FSDP would keep the embedding whole, for a backward pass that will not come


def validate(run: Run) -> dict[str, float]:
    rows = run.config.rows_at_once(run.world.size)
    with inference(run):
        return validation_scores(run.model, run.tokenizer, run.val_data, rows, run.config.train.eval_rows, run.world)


def training_loss(run: Run) -> float:
    """On a few rows, always the same. Without a validation set, this is what shows a blow-up."""
    rows = run.config.rows_at_once(run.world.size)
    limit = run.world.size * math.ceil(8 / run.world.size)
    with inference(run):
        return evaluate(run.model, run.tokenizer, run.train_data, rows, limit, run.world)["loss"]


def sample(run: Run) -> str:
    """On several ranks nothing stops a sample early, so that all make the same number of forward passes."""
    stop = () if isinstance(run.prompt, list) and run.world.size == 1 else None
    with inference(run):
        (answer,) = generate(run.model, run.tokenizer, [run.prompt], run.config.train.sample_tokens, seed=0, stop=stop)
    shown = f"> {run.prompt[0]['content']}\n" if isinstance(run.prompt, list) else run.prompt
    return printable(shown + answer).strip("\n")
