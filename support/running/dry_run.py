"""The memory, disk and time that a run would need. It reads the data if that is there, and needs no GPU or weights."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import torch

from config import AUTO, Config
from data import has_examples
from model import Model, ModelConfig
from support.formats.hugging_face import CONFIG
from support.formats.model_folders import open_adapter
from support.formats.weights import has_tokenizer
from support.reading.files import find_files
from support.running import compiling, hardware, memory, start_up
from support.running.memory import GB, MB, Memory
from support.running.memory_advice import Job, ModelOnMeta, how_to_fit
from support.running.messages import say
from support.running.method import AnyMethod
from support.running.model_config import model_config
from support.running.plan import Plan, open_tokenizer
from support.running.resolve import config_of_init, from_other_keys, from_the_model, resolve, typed_tokens

MFU = 0.4
H100_MEMORY = 79 * GB
CUDA_HOST_MEMORY = 4000 * MB  # torch's CUDA libraries, and the compiler
# What is planned for without the data, unless it is typed.
EXAMPLE_LENGTH = 2048  # tokens, when fine-tuning
RUN_TOKENS = 10**9


class Machine(NamedTuple):
    name: str
    room: float  # the bytes that each rank has
    peak_flops: float | None  # of all ranks together, if that is known


def dry_run(given: Config, model_on_meta: ModelOnMeta, method: AnyMethod) -> str:
    ranks = given.train.dry_run_ranks or int(os.environ.get("WORLD_SIZE", 1))
    device = _planned_device(given)
    config, sizes, plan = _resolve(given, ranks, device, method)
    model = model_on_meta(config, sizes, device)
    machine = _planned_machine(config, device, ranks, model.compute_dtype)

    tokens_per_step = plan.tokens_per_step if plan else config.train.batch_size * config.data.seq_len
    parameters = sum(p.numel() for p in model.parameters())
    steps = config.train.steps or math.ceil((typed_tokens(config, parameters) or RUN_TOKENS) / tokens_per_step)
    tokens = round(steps * tokens_per_step)
    flops = tokens * model.flops_per_token(config.data.seq_len)

    is_compiled = _would_compile(config, device, flops)
    job = Job(config, sizes, plan.train if plan else None, device, ranks, is_compiled, model_on_meta)
    needed = job.memory(config)
    mode = "compiled" if is_compiled else "eager"
    lines = [f"{parameters:,} parameters on {ranks} × {device.type}, {mode}. Memory per rank:"]
    lines += _memory_table(needed, model, device)
    if needed.peak <= machine.room:
        lines.append(f"It fits in the {machine.room / GB:,.1f} GB that each rank has.")
    else:
        lines.append(f"It does NOT fit in the {machine.room / GB:,.1f} GB that each rank has.")
        lines.append(how_to_fit(job, machine.room))

    lines.append(_describe_checkpoints(config, model, steps))
    work = f"{steps:,} steps are {tokens:,} tokens: {flops:.3g} FLOPs"
    if machine.peak_flops:
        hours = flops / (MFU * machine.peak_flops) / 3600
        lines.append(f"{work}, or {hours:,.2f} hours on {ranks} × {machine.name} at an MFU of {MFU:.0%}.")
    else:
        lines.append(f"{work}. For the seconds, divide by about {MFU:.0%} of your GPUs' peak FLOP/s.")
    if not plan:
        lines.append(_describe_assumptions(given, config))
    elif not config.privacy.is_on:
        lines.append(_describe_token_cache(plan))
    return "\n".join(lines)


# What is planned for.


def _planned_device(given: Config) -> torch.device:
    name = given.train.device
    if name == "cuda" or (name == "auto" and given.train.dry_run_gb):
        return torch.device("cuda")  # which need not be here
    return hardware.choose_device(name, "--train.device")


def _is_absent(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_available()


def _planned_machine(config: Config, device: torch.device, ranks: int, dtype: torch.dtype) -> Machine:
    typed_room = config.train.dry_run_gb * GB
    if typed_room and device.type == "cuda":
        return Machine("GPU", typed_room, peak_flops=None)
    if _is_absent(device):
        bf16 = 1e12 * hardware.PEAK_TFLOPS["H100"]
        peak_flops = bf16 if dtype == torch.bfloat16 else bf16 / 2  # TF32
        return Machine("H100", H100_MEMORY, ranks * peak_flops)
    sharing = ranks if device.type == "cpu" and config.train.dry_run_ranks else 1  # the ranks that divide this CPU
    room = typed_room or hardware.total_memory(device) / sharing
    return Machine(hardware.describe(device), room, ranks * hardware.peak_flops(device, dtype) / sharing)


def _would_compile(config: Config, device: torch.device, flops: float) -> bool:
    wants_to = compiling.pays(device, flops) if config.train.compile is AUTO else config.train.compile
    return wants_to and (_is_absent(device) or not hardware.compiler_lacks(device))


def _resolve(
    given: Config, ranks: int, device: torch.device, method: AnyMethod
) -> tuple[Config, ModelConfig, Plan | None]:
    """As the run would, or else without a plan."""
    try:
        if given.data.train and find_files(given.data.train):
            _require_tokenizer(given)
            config, plan = resolve(given, None, ranks, device, method)
            start_up.check_new_run(config, plan)
            return config, plan.model_config, plan
    except OSError as error:  # a config may name files that are yet to come
        say(f"note: the data is not counted, since {error}")
    config, sizes = without_data(given, ranks)
    return config, sizes, None


def _require_tokenizer(given: Config) -> None:
    folder = Path(given.model.init).expanduser()
    if given.model.init and not given.data.tokenizer and (folder / CONFIG).exists() and not has_tokenizer(folder):
        raise FileNotFoundError(f"{folder} has no tokenizer")


def without_data(given: Config, ranks: int) -> tuple[Config, ModelConfig]:
    config = from_other_keys(given, {}, ranks)
    base = config_of_init(config)
    adapter = open_adapter(config.lora.init) if config.lora.init else None
    config = from_the_model(config, {}, None, base, adapter)
    sizes = model_config(config, 0, base)
    if not sizes.vocab_size:  # a small preset takes the tokenizer's
        sizes = model_config(config, open_tokenizer(config, None).vocab_size, base)
    usual_length = max(EXAMPLE_LENGTH, config.data.text_seq_len) if base else config.data.text_seq_len
    seq_len = config.data.seq_len or min(usual_length, sizes.max_seq_len)
    return config.replace({"data.seq_len": seq_len}), sizes


# The report's parts.


def _memory_table(needed: Memory, model: Model, device: torch.device) -> list[str]:
    parts = {
        "weights": needed.weights,
        "gradients": needed.gradients,
        "optimizer": needed.optimizer,
        "optimizer, in host memory": needed.optimizer_on_host,
        "optimizer's scratch": needed.optimizer_scratch,
        "activations": needed.activations,
        "all-gathered weights": needed.all_gathered,
        "runtime": needed.runtime,
        "peak": needed.peak,
    }
    if device.type == "cuda":
        one_tensor = memory.FP32 * max(p.numel() for p in model.parameters())  # to load or save it
        parts["host memory"] = CUDA_HOST_MEMORY + one_tensor + needed.optimizer_on_host
    return [f"  {name:<26}{size / MB:>11,.0f} MB" for name, size in parts.items() if size]


def _describe_checkpoints(config: Config, model: Model, steps: int) -> str:
    settings = config.train
    most = settings.keep_checkpoints + 3  # with the best, the last healthy one and the one being written
    if config.schedule.name == "wsd":  # the one before the decay
        most += 1
    if settings.keep_every:
        most += steps // settings.keep_every
    size = memory.checkpoint_bytes(config, model) / GB
    return f"A checkpoint takes {size:,.2f} GB, and up to {most} exist at once: {most * size:,.2f} GB."


def _describe_assumptions(given: Config, config: Config) -> str:
    text = f"Without the data, this is for full sequences of {config.data.seq_len:,} tokens"
    if not (given.train.steps or given.train.tokens or given.train.tokens_per_parameter):
        text += f", and {RUN_TOKENS:,} tokens in all"
    if given.data.seq_len or not given.model.init:
        return f"{text}."
    return f"{text}.\nA run on examples takes the length of the longest; data.seq_len plans for another."


def _describe_token_cache(plan: Plan) -> str:
    tokens = plan.train.token_count + plan.val.token_count
    if has_examples(plan.train):
        bytes_per_token = 8  # an input and a target
    elif plan.tokenizer.vocab_size <= 2**16:
        bytes_per_token = 2
    else:
        bytes_per_token = 4
    return f"The data has {tokens:,} tokens: up to {tokens * bytes_per_token / GB:,.2f} GB in the token cache."
