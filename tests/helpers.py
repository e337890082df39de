import importlib
import importlib.metadata
import json
import multiprocessing
import os
import resource
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import torch

import config
import train
from model import Llama, LlamaConfig
from support.formats.model_folders import open_weights
from support.formats.skeleton import fill
from support.running import checkpoint
from support.running.metrics import read_metrics
from support.running.resolve import resolve

ROOT = Path(__file__).parent.parent
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "pytest", "torch.distributed.checkpoint", "torch.distributed.fsdp"])
SAMPLE_TEXT = "\n".join(topics.values())[:60_000]
SCRIPTS = [
    "Hello world 123, it's 3.14159!  We'LL see.\n\n\tdef f(x):\r\n        return x**2  # note   \n",
    " naïve café Straße İstanbul e\u0301 ﬁ ①",
    "Привет, мир! Γειά σου κόσμε. שלום עולם. مرحبا بالعالم ١٢٣",
    "你好，世界。こんにちは世界。안녕하세요. สวัสดีชาวโลก नमस्ते दुनिया",
    "🔥👩‍👩‍👧 a\x04b [\x06: \u2028 \u00a0\u3000 1  2\n 34",
    "",
]
UNIFORM = {"train.recipe": "uniform"}
SMALL_RUN = {
    "model.dim": 32, "model.n_layers": 2, "model.n_heads": 4, "model.n_kv_heads": 2, "data.seq_len": 16,
    "train.steps": 6, "train.batch_size": 8, "train.dtype": "fp32", "train.device": "cpu", "train.log_every": 1,
    "train.eval_rows": 8, "train.sample_tokens": 0, "schedule.warmup": 2, "optim.lr": 3e-3,
    "optim.name": "adamw",
    "train.output_init": 1,  # so that a mistake inside a block shows at once
}  # fmt: skip


FROM_INIT = dict.fromkeys(["model.dim", "model.n_layers", "model.n_heads", "model.n_kv_heads"])  # unsets the shape


def write_examples(path):
    words = SAMPLE_TEXT.split()
    rows = (
        {"prompt": " ".join(words[i : i + 1 + i % 3]), "completion": " ".join(words[i + 5 : i + 6 + i % 2])}
        for i in range(40)
    )
    path.write_text("\n".join(json.dumps({key: text[:20] for key, text in row.items()}) for row in rows))
    return path


def missing(what):
    """In CI, an oracle that is not there is a failure."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing")
    pytest.skip(f"{what} is missing; `make test` installs it", allow_module_level=True)


def oracle(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(name)


def package_file(package, name):
    try:
        return Path(importlib.metadata.distribution(package).locate_file(name))
    except importlib.metadata.PackageNotFoundError:
        missing(package)


def hub_folder(name):
    """File by file, since a mirror that serves the files may not list them."""
    download = oracle("huggingface_hub").hf_hub_download
    stems = "config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config", "vocab"
    try:
        paths = [download(name, file) for file in ("model.safetensors", *(f"{stem}.json" for stem in stems))]
        return Path(paths[0]).parent
    except Exception:
        missing(name)


def flags(out_dir, data, settings=None):
    merged = SMALL_RUN | {"train.out_dir": out_dir, "data.train": data} | (settings or {})
    return [f"--{key}={value}" for key, value in merged.items() if value is not None]


def run(out_dir, data, settings=None, stop_after=None):
    """Train in this process, and return the rows of metrics.jsonl. `stop_after` stops as a signal would."""
    original = train.set_learning_rate

    def before_the_step(run, step):
        if step == stop_after and run.world.rank == run.world.size - 1:
            run.world.signal_seen = 15
        return original(run, step)

    train.set_learning_rate = before_the_step
    try:
        train.train(config.parse(flags(out_dir, data, settings)))
    except SystemExit as stop:
        assert stop_after and stop.code == 143
    finally:
        train.set_learning_rate = original
    return rows_of(out_dir)


class Card(str):
    """A device that is a CPU to torch, and CUDA to our code."""

    type = "cuda"


def stand_in_a_card(monkeypatch, name="NVIDIA H100", capability=(9, 0)):
    """From here on, train.py takes every branch that it would on this card, and computes on the CPU."""

    def to_our_code(answer):  # torch itself must know the truth
        return property(lambda _: answer != sys._getframe(1).f_globals["__name__"].startswith("torch"))

    monkeypatch.setattr(torch.Tensor, "is_cpu", to_our_code(False))
    monkeypatch.setattr(torch.Tensor, "is_cuda", to_our_code(True))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    cuda = SimpleNamespace(
        is_available=lambda: True,
        set_device=lambda _: None,
        get_device_name=lambda _: name,
        get_device_capability=lambda _: capability,
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**34),
        max_memory_allocated=lambda _: 2**30,
    )
    changed = {"cuda": cuda, "set_float32_matmul_precision": lambda _: None}
    monkeypatch.setattr(train.hardware, "torch", SimpleNamespace(**vars(torch) | changed))
    monkeypatch.setattr(train.hardware, "choose_device", lambda *_: Card("cpu"))
    monkeypatch.setattr(train.hardware, "peak_flops", lambda *_: 1e15)


def before_step(monkeypatch, step, action):
    """Call action(run) just before that step of any run, or before each if `step` is None."""
    set_learning_rate = train.set_learning_rate

    def watched(run, number):
        if step in (number, None):
            action(run)
        return set_learning_rate(run, number)

    monkeypatch.setattr(train, "set_learning_rate", watched)


def rows_of(out_dir):
    path = Path(out_dir) / "metrics.jsonl"
    return read_metrics(path) if path.exists() else []


def steps_in(out_dir):
    return [checkpoint.step_of(folder) for folder in checkpoint.find_all(out_dir)]


def column(rows, key="loss"):
    return [row[key] for row in rows if key in row]


def this_world(device="cpu"):
    return train.World(torch.device(device), int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


def resolved(data, settings=None, world=None):
    """A run's config and plan."""
    world = world or this_world()
    return resolve(config.parse(flags("unused", data, settings)), None, world.size, world.device, train.Method())


def set_up(data, settings=None, world=None):
    """A run that is ready for its first step."""
    world = world or this_world()
    return train.set_up(*resolved(data, settings, world), world)


def stepper(ready):
    """A function that takes the step of a number, with the run's techniques, and gives its metrics as numbers."""
    step = train.with_techniques(ready, train.train_step)
    return lambda number: {key: float(value) for key, value in step(ready, number).items()}


def gradients_of(ready, step=1):
    """The gradient of a step, as the optimizer would get it, and the step's loss. No weight moves."""
    untouched = SimpleNamespace(param_groups=ready.optimizer.param_groups, step=lambda: None, zero_grad=lambda: None)
    unclipped = replace(ready, config=ready.config.replace({"optim.clip": 0.0}), optimizer=untouched)
    loss = train.train_step(unclipped, step)["loss"]
    return {name: p.grad for name, p in ready.model.named_parameters()}, loss


def weights_of(folder):
    weights = open_weights(folder)
    return {name: weights.read(name).clone() for name in weights.tensors}


def assert_same_weights(first, second, atol=0.0):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=atol)


def command(script, *arguments, ranks=0):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(launcher if ranks else []), str(ROOT / script), *map(str, arguments)]


def launch(script, *arguments, ranks=0, stdin="", env=None, **options):
    """Run a script in a new interpreter, or under torchrun."""
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 600} | options
    arguments = command(script, *arguments, ranks=ranks)
    return subprocess.run(arguments, input=stdin, env=os.environ | (env or {}), **options)


def _as_main(script, arguments, environment, streams, largest_file):
    os.environ.update(environment)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
    sys.stdin, sys.argv = open(0, encoding="utf-8", closefd=False), [script, *arguments]  # noqa: SIM115
    torch.set_num_threads(1)
    runpy.run_path(script, run_name="__main__")


def fork(script, arguments, streams, ranks=1, env=None, largest_file=0):
    """Start a script on `ranks` processes, with these files as stdin, stdout and stderr.

    They are forked from a process that has imported torch, which would take longer than most tests do.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    processes = []
    for rank in range(ranks):
        environment = os.environ | (env or {}) | group | {"RANK": str(rank)}
        details = str(ROOT / script), [*map(str, arguments)], environment, streams, largest_file
        processes.append(FORKS.Process(target=_as_main, args=details))
        processes[-1].start()
    return processes


def cli(script, *arguments, ranks=1, stdin="", **options):
    """As `launch`, but forked. The first rank to fail ends the others, as under torchrun."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        streams[0].write_bytes(stdin.encode() if isinstance(stdin, str) else stdin)
        processes, status = fork(script, arguments, streams, ranks, **options), 0
        while processes and not status:
            assert wait([process.sentinel for process in processes], 1800), "it hangs"
            codes = {process: process.exitcode for process in processes}
            processes, status = [p for p in processes if codes[p] is None], next(filter(None, codes.values()), 0)
        for process in processes:
            process.kill()
        out, err = (path.read_bytes() for path in streams[1:])
    return subprocess.CompletedProcess(script, status, out.decode() if isinstance(stdin, str) else out, err.decode())


def on_ranks(ranks, jobs, env=None):
    """Run each [function of tests/ranks.py, *arguments] in real processes, with one launch for all."""
    result = cli("tests/ranks.py", json.dumps(jobs, default=str), ranks=ranks, env=env)
    assert result.returncode == 0, result.stderr[-6000:]


def random_llama(seed=0, **changes):
    """Weights large enough for attention to be sharp, so that a wrong position or permutation shows."""
    shape = {"vocab_size": 257, "dim": 64, "n_layers": 2, "n_heads": 8, "n_kv_heads": 2, "max_seq_len": 128} | changes
    model, generator = Llama(LlamaConfig(**shape)), torch.Generator().manual_seed(seed)

    def draw(name):
        size = model.get_parameter(name).shape
        return torch.randn(size, generator=generator) * 0.15 + (len(size) == 1)

    fill(model, draw)
    return model


def as_transformers(model):
    from support.formats.hugging_face import config_to_json

    transformers = oracle("transformers")
    their_config = transformers.AutoConfig.for_model(**config_to_json(model.config))
    theirs = transformers.AutoModelForCausalLM.from_config(their_config).eval()
    state = {f"model.{name}": value for name, value in model.state_dict().items()}
    state["lm_head.weight"] = state.pop("model.lm_head.weight", state["model.embed_tokens.weight"])
    theirs.load_state_dict(state)
    return theirs


def save_model(model, folder, tokenizer="bytes", **options):
    from support.formats.export import model_files, write_folder
    from tokenizer import load_tokenizer

    tensors = {name if "lm_head" in name else f"model.{name}": t for name, t in model.state_dict().items()}
    write_folder(
        folder, model_files(model.config, load_tokenizer(tokenizer), torch.float32), tensors.items(), **options
    )
    return folder
