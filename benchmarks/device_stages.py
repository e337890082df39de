"""The stages of check_device.py. Each takes an empty folder, yields its findings, and raises if something is wrong."""

import importlib.util
import json
import math
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from harness import DEFAULTS, DEVICE, ROOT, flags, our_run, our_training, race

# isort: split
import config
import train
from convert_weights import load_model, save_model
from generate import complete
from model import Llama, LlamaConfig, Model, init_weights
from optim import grad_of, local
from privacy import PrivateGradient
from support.running import hardware, memory
from support.running.dry_run import without_data
from support.running.metrics import read_metrics
from tokenizer import load_tokenizer

from train_speed import SHAPES, our_settings, transformers_training

IS_GPU = DEVICE.type == "cuda"
SPEED_SHAPE = "1b" if IS_GPU else "tiny"
STEPS = 6
SMALL = {
    "model.dim": 128,
    "model.n_layers": 2,
    "data.seq_len": 128,
    "train.steps": STEPS,
    "train.batch_size": 8,
    "train.micro_batch_size": 2,
    "train.recipe": "uniform",
    "train.output_init": 1,  # so that a mistake inside a block shows at once
    "train.log_every": 1,
    "train.eval_rows": 8,
    "train.sample_tokens": 4,
    "schedule.name": "constant",
    "schedule.warmup": 0,
    "optim.lr": 2e-3,
}
IN_BACKWARD = {"optim.in_backward": True, "train.micro_batch_size": 0, "train.activation_checkpointing": True}
PAGED = {"optim.name": "bitsandbytes.optim.PagedAdamW8bit", "model.ffn_dim": 1024}  # it pages from 100,000 values on
FEATURES: dict[str, dict[str, Any]] = {
    "fp32": {"train.dtype": "fp32"},
    "mixed": {"train.dtype": "mixed"},
    "bf16-in-backward": IN_BACKWARD | {"train.dtype": "bf16"},
    "adamw8bit": {"optim.name": "adamw8bit"},
    "paged-8bit": IN_BACKWARD | PAGED | {"train.dtype": "bf16"},
    "sophia": {"optim.name": "sophia", "optim.lr": 5e-4, "optim.hessian_every": 3},
    "muon": {"optim.name": "muon", "train.recipe": "by_kind"},
    "int8_mixed": {"quant.mode": "int8_mixed"},
    "int8_weights": {"quant.mode": "int8_weights"},
    "bitnet": {"quant.mode": "bitnet"},
    "megabyte": {"model.arch": "megabyte", "model.dim": 32},
    "lora": {"lora.rank": 8, "optim.lr": 1e-2},
    "private-lora": {"lora.rank": 8, "optim.lr": 1e-2, "privacy.noise_multiplier": 1, "train.micro_batch_size": 4},
}
REFERENCE = {"train.device": "cpu", "train.dtype": "fp32", "train.compile": False}


class Skipped(Exception):
    """This machine cannot run the stage, and that is no fault."""


def check(is_right: object, problem: str) -> None:
    if not is_right:
        raise AssertionError(problem)


def goal(text: str, is_met: bool) -> str:
    is_h100 = "H100" in hardware.describe(DEVICE)
    return f" The goal is {text}: {'met' if is_met else 'MISSED'}." if is_h100 else ""


def write_text(folder: Path) -> Path:
    (folder / "text.txt").write_text("\n".join(topics.values())[:200_000], encoding="utf-8")
    return folder / "text.txt"


def write_base(folder: Path) -> Path:
    model = Llama(LlamaConfig(257, dim=128, n_layers=2, n_heads=4, n_kv_heads=2, max_seq_len=256))
    init_weights(model, seed=0)
    save_model(model, load_tokenizer("bytes"), folder / "base")
    return folder / "base"


def write_examples(folder: Path) -> Path:
    rows = ({"prompt": f"Count to {n}. " * (1 + n % 5), "completion": "one two " * (1 + n % 7)} for n in range(80))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def compare(rows: list[dict[str, float]], expected: list[dict[str, float]]) -> str:
    """A loss that is merely near would also come from a model that learns nothing, so compare what was learnt too."""
    losses = np.array([row["loss"] for row in rows])
    wanted = np.array([row["loss"] for row in expected])
    gap = abs(losses - wanted).max()
    learnt = wanted[0] - wanted.min()
    norm_ratio = rows[0]["grad_norm"] / expected[0]["grad_norm"]
    finding = (
        f"loss {losses[0]:.4f} to {losses[-1]:.4f}, at most {gap:.4f} from fp32 on the CPU, which learns {learnt:.4f}; "
        f"the first gradient's norm is {norm_ratio:.3f} of that run's"
    )
    check(gap < 0.1 * learnt and abs(norm_ratio - 1) < 0.05, finding)
    return finding


def take_steps(settings: dict[str, Any], device: torch.device) -> list[dict[str, float]]:
    run = our_run(settings, train.World(device, 0, 1))
    may_be_eager = device.type != "cuda" or hardware.is_too_old_for_triton(device)
    check(run.compiler or may_be_eager, f"torch.compile needs {hardware.compiler_lacks(device)}")
    train_step = train.with_techniques(run, train.train_step)
    if run.config.privacy.is_on:
        assert isinstance(train_step, partial)
        make_repeatable(train_step.args[0], device)

    rows = []
    for step in range(1, STEPS + 1):
        train.set_learning_rate(run, step)
        probe = {"loss": train.probe_loss(run, step)} if run.config.privacy.is_on else {}  # a private step has no loss
        metrics = train_step(run, step) | probe
        rows.append({"loss": float(metrics["loss"]), "grad_norm": float(metrics["grad_norm"])})
    return rows


def make_repeatable(private: PrivateGradient, device: torch.device) -> None:
    """Two private runs can be compared only with the same examples, and without their noise."""
    noise = private._gaussian(torch.empty(10**6, device=device))
    check(abs(noise.std() - 1) < 0.01, "the private noise has the wrong standard deviation")
    private.random = np.random.default_rng(0)
    private._gaussian = torch.zeros_like


def feature(name: str, folder: Path) -> Iterator[str]:
    settings = SMALL | {"data.train": write_text(folder)} | FEATURES[name]
    if "lora.rank" in settings:
        settings |= {"model.init": write_base(folder), "data.train": write_examples(folder)}
    reference = settings | REFERENCE
    if name == "paged-8bit":
        importlib.import_module("bitsandbytes")  # or the stage is skipped
        reference["optim.name"] = "adamw"
    yield compare(take_steps(settings, DEVICE), take_steps(reference, torch.device("cpu")))


def kernels(folder: Path) -> Iterator[str]:
    """A compiled step against an eager one with torch's own loss, at a size that brings up a real run's kernels.

    The compiler fuses some sums only from 4,096 tokens on, and only a large vocabulary gives the loss several chunks.
    """
    settings = SMALL | {"data.train": write_text(folder), "model.vocab_size": 50_257, "train.micro_batch_size": 0}
    settings |= {"model.dim": 768, "model.n_heads": 12, "data.seq_len": 1024} if IS_GPU else {"data.seq_len": 64}
    for attention in ("qk_norm", "attention_bias"):
        chosen = settings | {f"model.{attention}": True, "optim.clip": 0}
        compiled = our_run(chosen | {"train.compile": True})
        if not compiled.compiler:
            raise Skipped(f"torch.compile needs {hardware.compiler_lacks(DEVICE)}")
        found = loss_and_gradients(compiled)
        expected = plain_loss_and_gradients(our_run(chosen | {"train.compile": False}))
        gaps = {name: float((found[name] - wanted).norm() / wanted.norm()) for name, wanted in expected.items()}
        limit = 0.05 if compiled.model.compute_dtype == torch.bfloat16 else 0.005
        wrong = [f"{name} by {gap:.1%}" for name, gap in gaps.items() if not gap < limit]  # NaN too
        check(not wrong, f"with {attention}, these differ from an eager step's: {', '.join(wrong)}")
        yield f"with {attention}, the loss and {len(gaps) - 1} gradients are within {max(gaps.values()):.1e} of eager"


def loss_and_gradients(run: train.Run) -> dict[str, torch.Tensor]:
    found = {}

    def keep_gradients(*_: object) -> None:
        found.update({name: grad_of(p).clone() for name, p in run.model.named_parameters()})

    run.optimizer.register_step_pre_hook(keep_gradients)
    loss = train.train_step(run, 1)["loss"]
    return found | {"the loss": torch.as_tensor(loss)}


def plain_loss_and_gradients(run: train.Run) -> dict[str, torch.Tensor]:
    (micro_batch,) = train.get_batch(run, 1).micro_batches
    logits = micro_batch.at_targets(run.model(micro_batch.inputs))
    loss = F.cross_entropy(logits.float(), micro_batch.targets)
    loss.backward()
    return {name: grad_of(p) for name, p in run.model.named_parameters()} | {"the loss": loss.detach()}


def rows_of_run(settings: dict[str, Any], out: Path) -> list[dict[str, float]]:
    train.train(config.parse(flags(settings | {"train.out_dir": out})))
    return read_metrics(out / "metrics.jsonl")


def resume(folder: Path) -> Iterator[str]:
    settings = SMALL | {"data.train": write_text(folder)}
    get_batch = train.get_batch

    def get_batch_and_signal(run: train.Run, step: int) -> train.StepBatch:
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
        return get_batch(run, step)

    train.get_batch = get_batch_and_signal
    try:
        rows_of_run(settings, folder / "broken")
    except SystemExit as stop:
        check(stop.code == 128 + signal.SIGTERM, f"the exit status is {stop.code}")
    train.get_batch = get_batch
    check((folder / "broken/checkpoints/step_3").exists(), "SIGTERM did not save")
    runs = [rows_of_run(settings, folder / name) for name in ("broken", "whole")]
    gap = max(abs(first["loss"] - second["loss"]) for first, second in zip(*runs, strict=True))
    yield f"stopped by SIGTERM and resumed, its losses are within {gap:.1e} of an unbroken run's"
    check(gap < 2e-3, "the resumed run has strayed")
    load_model(folder / "broken")


def generation(folder: Path) -> Iterator[str]:
    def logits(model: Model, compiler: hardware.Compiler | None) -> torch.Tensor:
        seen = []

        def choose(last: torch.Tensor, _uniform: torch.Tensor) -> torch.Tensor:
            seen.append(last.float().cpu().clone())
            return torch.full((len(last),), 7 * len(seen) % 250, device=last.device)

        complete(model, [[1, 2, 3]], 32, choose, compiler=compiler)
        return torch.stack(seen)

    base = write_base(folder)
    expected = logits(load_model(base, device="cpu")[0], None)
    compiler = hardware.find_compiler(DEVICE, decoding=True)
    check(compiler or hardware.is_too_old_for_triton(DEVICE), f"torch.compile needs {hardware.compiler_lacks(DEVICE)}")
    for dtype, mode in (("bf16", "none"), ("fp32", "int8")):
        model, _ = load_model(base, dtype, DEVICE.type, mode)
        eager = logits(model, None)
        gaps = [float((a - b).norm() / b.norm()) for a, b in ((logits(model, compiler), eager), (eager, expected))]
        yield f"{dtype}, quant {mode}: compiled is {gaps[0]:.2%} from eager, and eager {gaps[1]:.2%} from the CPU"
        check(max(gaps) < 0.03, "the logits differ")


def planned_peak(settings: dict[str, Any], ranks: int) -> float:
    """The dry run's, in bytes. The stage is skipped if the device has less."""
    resolved, sizes = without_data(config.parse(flags(DEFAULTS | settings)), ranks)
    model = train.model_on_meta(resolved, sizes, DEVICE)
    state = memory.optimizer_state(resolved, model)
    peak = memory.estimate(resolved, model, state, DEVICE, ranks, is_compiled=IS_GPU).peak
    if peak > hardware.total_memory(DEVICE):
        raise Skipped(f"this needs about {peak / 2**30:.0f} GB, which is more than the device has")
    return peak


def timed_steps(run: train.Run, steps: int) -> tuple[float, float]:
    """This rank's tokens a second and its MFU, after two steps that compile. Every number must be finite."""

    def tokens_per_second(numbers: range) -> float:
        started = time.perf_counter()
        results = [train.train_step(run, step) for step in numbers]
        torch.get_device_module(DEVICE).synchronize()
        seconds = time.perf_counter() - started
        for step, metrics in zip(numbers, results, strict=True):
            check(math.isfinite(metrics["loss"] + metrics["grad_norm"]), f"step {step} is not finite: {metrics}")
        return sum(float(metrics["tokens"]) for metrics in results) / run.world.size / seconds

    tokens_per_second(range(1, 3))
    rate = tokens_per_second(range(3, 3 + steps))
    for name, p in run.model.named_parameters():
        check(local(p).isfinite().all(), f"{name} is not finite")
    flops_per_token = run.model.flops_per_token(run.config.data.seq_len)
    return rate, rate * flops_per_token / hardware.peak_flops(DEVICE, run.model.compute_dtype)


def speed(_folder: Path) -> Iterator[str]:
    preset, _, batch, length = SHAPES[SPEED_SHAPE]
    planned_peak(our_settings(SPEED_SHAPE), ranks=1)
    rate, mfu = timed_steps(our_run(our_settings(SPEED_SHAPE)), steps=5)
    yield (
        f"{preset}, {batch} × {length} tokens: {rate:,.0f} tokens/s, an MFU of {mfu:.1%}, "
        f"in {hardware.peak_memory_mb(DEVICE):,.0f} MB.{goal('50%', mfu >= 0.5)}"
    )


def rivals(_folder: Path) -> Iterator[str]:
    """The last stage, since it compiles three times, and the time may be up before it ends."""
    settings = our_settings(SPEED_SHAPE)
    peak = planned_peak(settings, ranks=1)
    others = {"int8_mixed": partial(our_training, settings | {"quant.mode": "int8_mixed"})}
    if importlib.util.find_spec("transformers"):
        others["transformers"] = partial(transformers_training, SPEED_SHAPE, compiled=IS_GPU)
    # Each needs about 1.3 times our peak, and all are in memory together.
    room = hardware.total_memory(DEVICE)
    fitting = [name for count, name in enumerate(others, start=2) if count * 1.3 * peak <= room]
    if not fitting:
        raise Skipped("no rival fits beside our own run")
    results = race({"ours": partial(our_training, settings)} | {name: others[name] for name in fitting}, rounds=3)
    for name in fitting:
        theirs = results[name]
        yield f"{name}: {theirs.times(results['ours']):.2f} times our speed, in {theirs.memory_mb:,.0f} MB"


def fineweb(folder: Path) -> Iterator[str]:
    for name in ("train", "val"):
        np.random.default_rng(len(name)).integers(256, size=2**22, dtype=np.uint16).tofile(folder / f"{name}.bin")
    settings: dict[str, Any] = {"data.train": folder / "train.bin", "data.val": folder / "val.bin"}
    settings |= {"config": "fineweb-124m", "data.tokenizer": "bytes", "data.token_dtype": "uint16"}
    settings["train.recipe"] = "auto"
    if not IS_GPU:
        settings |= {"model.dim": 48, "data.seq_len": 8, "train.dtype": "fp32"}
    yield from as_rank_0_of_8(settings, steps=20 if IS_GPU else 2, least_mfu=0.45)


def rank_0_of_8(_folder: Path) -> Iterator[str]:
    settings: dict[str, Any] = {"config": "llama3-8b", "train.batch_size": 16}
    if not IS_GPU:
        settings |= {"model.dim": 256, "model.n_layers": 2, "model.n_heads": 4, "model.n_kv_heads": 2}
        settings |= {"model.vocab_size": 8192, "data.seq_len": 256}
    yield from as_rank_0_of_8(settings, steps=1, least_mfu=0)


def as_rank_0_of_8(settings: dict[str, Any], steps: int, least_mfu: float) -> Iterator[str]:
    """The other seven ranks are faked. Memory and kernel times are real, and the values are not."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    settings = settings | {"train.device": DEVICE.type, "train.compile": IS_GPU}
    planned = planned_peak(settings, ranks=8) / 2**20
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    # An older torch's fake group may leave the results of these unwritten, and so not finite.
    for name in ("reduce_scatter_tensor", "all_to_all_single"):
        setattr(dist, name, copy_own_share)
    rate, mfu = timed_steps(our_run(settings, train.World(DEVICE, rank=0, size=8)), steps)
    used = hardware.peak_memory_mb(DEVICE)
    if IS_GPU:
        planned -= memory.CUDA_RUNTIME / 2**20  # which torch's allocator does not see
        is_expandable = any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        yield f"{torch.cuda.max_memory_reserved() / 2**20:,.0f} MB reserved; expandable segments: {is_expandable}"
    error = planned / used - 1
    yield f"{used:,.0f} MB at the peak; the dry run says {planned:,.0f} ({error:+.0%}).{goal('10%', abs(error) <= 0.1)}"
    verdict = goal(f"{least_mfu:.0%}", mfu >= least_mfu) if least_mfu else ""
    yield f"{rate:,.0f} tokens/s on this rank, without communication: an MFU of {mfu:.1%}.{verdict}"


def copy_own_share(output: torch.Tensor, input: torch.Tensor, **_: object) -> None:
    output.copy_(input.flatten()[: output.numel()].view_as(output))


def several_ranks(folder: Path) -> Iterator[str]:
    """On NCCL, or on a CPU on gloo. Each run stops on time after its first step, and is resumed."""
    ranks = min(8, torch.cuda.device_count()) // 2 * 2 if IS_GPU else 2
    if not ranks:
        raise Skipped("NCCL needs two GPUs")
    cases = {
        "sharded, with Muon": {"optim.name": "muon"},
        "in whole replicas, with Muon": {"optim.name": "muon", "train.shard_size": 1},
        "two replicas, with int8 weights": {"train.shard_size": ranks // 2, "quant.mode": "int8_weights"},
    }
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    for number, (name, change) in enumerate(cases.items()):
        settings = SMALL | {"data.train": write_text(folder), "train.batch_size": 4 * ranks} | change
        out = folder / f"run{number}"
        for minutes in (1e-6, 0):
            arguments = flags(settings | {"train.out_dir": out, "train.max_minutes": minutes})
            subprocess.run([sys.executable, *launcher, ROOT / "train.py", *arguments], check=True)
        expected = rows_of_run(settings | REFERENCE | {"train.shard_size": 0}, folder / f"reference{number}")
        yield f"{ranks} ranks, {name}: {compare(read_metrics(out / 'metrics.jsonl'), expected)}"


STAGES: dict[str, Callable[[Path], Iterator[str]]] = {name: partial(feature, name) for name in FEATURES}
STAGES |= {"kernels": kernels, "resume": resume, "generation": generation}
TIMED = {"124m": fineweb, "speed": speed, "8b-rank": rank_0_of_8, "ranks": several_ranks, "rivals": rivals}
STAGES |= TIMED
