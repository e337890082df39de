import json
import re
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import config
import lora
import model as model_py
import optim
import train
from loss import summed_cross_entropy
from model import Positions, blocks_of
from support.running import compiling, memory, memory_advice
from support.running.dry_run import without_data

from helpers import FROM_INIT, ROOT, flags, random_llama, resolved, run, save_model, set_up, stepper, this_world

CPU = torch.device("cpu")


def report_of(*arguments):
    given = config.parse(["--train.dry_run=true", *map(str, arguments)])
    return train.dry_run(given, train.model_on_meta, train.Method())


def dry_run(*arguments):
    found = re.findall(r"^  (\w[\w,' -]*?) +([\d,]+) MB$", report_of(*arguments), re.MULTILINE)
    return {name: int(size.replace(",", "")) for name, size in found}


def suggestions(report):
    """Each suggested line's flags, and the MB that it is said to save."""
    found = re.findall(r"^  (--.*?)  \(saves ([\d,]+) MB", report, re.MULTILINE)
    return [(line.split(), int(saving.replace(",", ""))) for line, saving in found]


def estimate_of(ready):
    state = memory.optimizer_state(ready.config, ready.model)
    return memory.estimate(ready.config, ready.model, state, CPU, ranks=1, is_compiled=False)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_every_shipped_config_has_a_dry_run(path):
    ranks = 64 if "64 GPUs" in path.read_text() else 8 if "torchrun" in path.read_text() else 1
    sizes = dry_run("--config", path, "--train.device=cuda", f"--train.dry_run_ranks={ranks}")
    assert sizes["weights"] < sizes["peak"] < (24 if "24 GB" in path.read_text() else 80) * 1024


def test_llama_3_70b_on_64_ranks_takes_16_bytes_a_weight():
    sizes = dry_run("--data.train=x", "--model.preset=llama3-70b", "--train.dry_run_ranks=64", "--optim.name=adamw")
    share = 70_553_706_496 / 64 / 2**20
    assert [sizes[key] for key in ("weights", "gradients", "optimizer")] == pytest.approx(
        [4 * share, 4 * share, 8 * share], abs=1
    )


class KeepsLists(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["history"] = [p.grad.clone(), {"older": p.grad.clone()}]


class KeepsColumns(torch.optim.SGD):
    """As Shampoo's right factor, this does not grow with the rows."""

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["factor"] = torch.zeros(p.shape[-1], p.shape[-1])


@pytest.mark.parametrize(
    "name", ["adamw", "adamw8bit", "muon", "sophia", "torch.optim.SGD", "KeepsLists", "KeepsColumns"]
)
def test_the_estimate_of_the_state_is_what_a_step_allocates(text_file, monkeypatch, name):
    for pasted in (KeepsLists, KeepsColumns):
        monkeypatch.setattr(optim, pasted.__name__, pasted, raising=False)
    monkeypatch.setattr(memory, "PROBE_SIZE", 2**12)  # so that these matrices count as large
    ready = set_up(text_file, {"optim.name": name, "model.dim": 128})
    stepper(ready)(1)
    real = sum(t.nbytes for t in tree_leaves(list(ready.optimizer.state.values())) if torch.is_tensor(t))
    assert estimate_of(ready).optimizer == pytest.approx(real, rel=0.01)


def test_a_subclass_of_muon_needs_what_muon_needs(text_file, monkeypatch):
    monkeypatch.setattr(optim, "Mine", type("Mine", (optim.Muon,), {}), raising=False)
    mine, muon = (estimate_of(set_up(text_file, {"optim.name": name})) for name in ("Mine", "muon"))
    assert mine == muon and mine.optimizer_scratch > 0


def test_state_that_cannot_be_saved_is_refused_before_the_first_step(text_file, monkeypatch):
    class KeepsAnObject(torch.optim.SGD):
        def step(self, closure=None):
            self.state[self.param_groups[0]["params"][0]]["odd"] = object()

    monkeypatch.setattr(optim, "KeepsAnObject", KeepsAnObject, raising=False)
    with pytest.raises(ValueError, match="odd"):
        set_up(text_file, {"optim.name": "KeepsAnObject"})


def test_a_count_for_all_parameters_is_refused_before_they_are_stepped_one_at_a_time(text_file, monkeypatch):
    class CountsInGroups(torch.optim.SGD):
        def step(self, closure=None):
            for group in self.param_groups:
                group["count"] = group.get("count", 0) + 1

    monkeypatch.setattr(optim, "CountsInGroups", CountsInGroups, raising=False)
    set_up(text_file, {"optim.name": "CountsInGroups"})
    for change in ({"optim.in_backward": True}, {"train.dtype": "bf16"}):
        with pytest.raises(ValueError, match="optim.name.*'count'"):
            set_up(text_file, {"optim.name": "CountsInGroups"} | change)


class OwnNorm(nn.Module):
    def __init__(self, dim, eps):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(dim))


class Experts(nn.Module):
    def __init__(self, sizes, init):
        super().__init__()
        self.stacked = nn.Parameter(torch.zeros(4, 1024, sizes.dim))
        self.temperature = nn.Parameter(torch.ones(()))


def test_an_edited_model_is_estimated_by_its_structure(text_file, monkeypatch):
    plain = estimate_of(set_up(text_file))
    monkeypatch.setattr(model_py, "RMSNorm", OwnNorm)
    assert estimate_of(set_up(text_file)) == plain

    monkeypatch.setattr(model_py, "FeedForward", Experts)
    monkeypatch.setattr(memory, "PROBE_SIZE", 2**12)
    ready = set_up(text_file)
    mixture = estimate_of(ready)
    assert mixture.optimizer == pytest.approx(8 * sum(p.numel() for p in ready.model.parameters()), rel=0.01)
    assert mixture.activations > plain.activations


def advice_after_running_out(data, settings):
    with (
        pytest.raises(MemoryError) as caught,
        memory_advice.advice_when_out(*resolved(data, settings), this_world(), train.model_on_meta),
    ):
        torch.empty(2**60, dtype=torch.uint8)
    return str(caught.value)


def test_running_out_of_memory_names_only_settings_that_help(text_file, tmp_path):
    settings = {"train.activation_checkpointing": True, "model.dim": 128, "data.seq_len": 128}
    advice = advice_after_running_out(text_file, settings)
    assert "--train.micro_batch_size 4" in advice and "adamw8bit" in advice and "activation_checkpointing" not in advice

    base = save_model(random_llama(), tmp_path / "base")
    with_lora = FROM_INIT | {"model.init": base, "lora.rank": 2, "train.dtype": "mixed", "data.seq_len": 128}
    advice = advice_after_running_out(text_file, with_lora)
    assert "activation_checkpointing" in advice and "adamw8bit" not in advice and "in_backward" not in advice


def test_a_run_that_has_begun_is_given_only_settings_with_which_it_resumes(text_file, tmp_path):
    run(tmp_path / "run", text_file, {"model.dim": 128}, stop_after=1)
    advice = advice_after_running_out(text_file, {"model.dim": 128, "train.out_dir": tmp_path / "run"})
    named = {line[0] for line, _ in suggestions(advice)}
    assert named == {"--train.micro_batch_size", "--train.activation_checkpointing"}


def on_meta(extra, device):
    given = config.parse(
        f"--data.train=x --model.n_layers=1 --train.dtype=mixed --train.recipe=uniform {extra}".split()
    )
    return train.model_on_meta(*without_data(given, 1), device)


def compile_blocks(model):
    torch.compiler.reset()
    for block in blocks_of(model):
        forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=compiling.keep_only_matmuls)
        block.forward = torch.compile(forward, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("extra", ["", "--quant.mode=int8_mixed", "--lora.rank=8"])
def test_the_estimate_of_activations_is_what_a_block_keeps(extra, is_compiled):
    cpu = torch.device("cpu")
    model = on_meta(extra if "lora" not in extra else "", cpu)
    if "lora" in extra:
        lora.attach(model.bfloat16(), 8, 16, config.PROJECTIONS)
    if is_compiled:
        compile_blocks(model)
    block = model.to_empty(device=cpu).layers[0]
    kept = {}

    def note(tensor):
        if 24 in tensor.shape and tensor.shape[-1] != 16:  # it is about the 24 tokens, and not one of RoPE's tables
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    x = torch.zeros(1, 24, 128, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(x, Positions(torch.ones(24, 1, 16), torch.ones(24, 1, 16)), None)
    estimated = memory.saved_per_token(block, model.config, 2, cpu, is_compiled)
    assert estimated == pytest.approx(sum(kept.values()) / 24, rel=0.02)


def test_the_dry_run_needs_no_data_and_gives_the_work_and_the_disk():
    arguments = "--model.preset=llama3-8b --data.seq_len=8192 --train.batch_size=128 --train.steps=1000"
    arguments += " --optim.name=adamw"
    report = report_of(*arguments.split(), "--train.dry_run_ranks=8", "--train.device=cuda")
    tokens = 1000 * 128 * 8192
    flops = tokens * (6 * (8_030_261_248 - 128256 * 4096 - 65 * 4096) + 12 * 32 * 4096 * 8192)
    assert f"{tokens:,} tokens: {flops:.3g} FLOPs" in report and f"{12 * 8_030_261_248 / 2**30:.2f} GB" in report
    assert torch.cuda.is_available() or f"{flops / (0.4 * 8 * 989e12) / 3600:.2f} hours on 8 × H100" in report


@pytest.mark.parametrize("dim", [2**20, 10**12])
def test_a_model_that_cannot_fit_is_refused_from_its_shapes(tmp_path, text_file, dim):
    with pytest.raises((MemoryError, ValueError), match="alone need|model"):
        run(tmp_path / "run", text_file, {"model.dim": dim})
    assert not (tmp_path / "run").exists()


def test_the_dry_run_reads_the_data_that_it_is_given_and_says_whether_the_job_fits(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 64_000)
    arguments = ["--data.train", str(tmp_path / "a.txt"), "--data.val_fraction=0"]
    report = report_of(*arguments, "--data.seq_len=100", "--train.batch_size=10")
    assert "64,001 tokens" in report and "65 steps" in report and "It fits" in report


@pytest.mark.parametrize(
    ("name", "ranks", "gb"),
    [("llama3.1-8b-lora", 1, 16), ("llama3-8b", 8, 28), ("fineweb-124m", 1, 5), ("llama3-8b-24gb", 1, 21.2)],
)
def test_the_suggested_settings_fit_together_and_each_is_needed(name, ranks, gb):
    if "24gb" in name:
        pytest.importorskip("bitsandbytes")
    arguments = [f"--config={name}", f"--train.dry_run_ranks={ranks}", f"--train.dry_run_gb={gb}"]
    report = report_of(*arguments)
    assert "does NOT fit" in report and "It would fit" in report and "hours" not in report
    suggested = suggestions(report)
    peak = dry_run(*arguments, *(word for line, _ in suggested for word in line))["peak"]
    assert peak <= gb * 1024
    for left_out, saving in suggested:
        others = [word for line, _ in suggested if line is not left_out for word in line]
        without = dry_run(*arguments, *others)["peak"]
        assert without > gb * 1024 and without - peak == pytest.approx(saving, abs=1)


def test_when_nothing_fits_the_dry_run_says_how_many_gpus_would_do():
    arguments = ["--config=llama3-70b", "--model.n_layers=16", "--train.dry_run_gb=40", "--train.dry_run_ranks=2"]
    report = report_of(*arguments)
    ranks = re.search(r"No combination of settings makes it fit. On (\d+) GPUs", report)[1]
    suggested = [word for line, _ in suggestions(report) for word in line]
    assert "It fits" in report_of(*arguments, *suggested, f"--train.dry_run_ranks={ranks}")


def test_a_shorter_length_is_suggested_last_and_with_the_examples_that_it_cuts(tmp_path):
    rows = [{"prompt": f"{n}?", "completion": "a" * (30_000 if n < 3 else 10)} for n in range(20)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["--data.train", tmp_path / "rows.jsonl", "--data.val_fraction=0", "--model.max_seq_len=32768"]
    arguments += ["--train.batch_size=1", "--train.device=cpu", "--train.compile=false"]
    assert "data.seq_len" not in report_of(*arguments, "--train.dry_run_gb=1.4")
    assert re.search(r"--data.seq_len \d+ .*3 of 20 examples are cut", report_of(*arguments, "--train.dry_run_gb=0.55"))


def test_the_dry_run_needs_only_the_config_json_of_a_local_model(tmp_path, text_file):
    llama = random_llama()
    base = save_model(llama, tmp_path / "base")
    (base / "model.safetensors").unlink()
    (tmp_path / "bare").mkdir()
    shutil.copy(base / "config.json", tmp_path / "bare")
    parameters = f"{sum(p.numel() for p in llama.parameters()):,} parameters"
    with_tokenizer = report_of("--model.init", base, "--data.train", text_file)
    assert parameters in with_tokenizer and "The data has" in with_tokenizer
    bare = report_of("--model.init", tmp_path / "bare", "--data.train", text_file)
    assert parameters in bare and "sequences of 128 tokens" in bare


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_no_shipped_config_for_examples_sets_their_length(path):
    settings = config.parse(["--config", str(path)]).data
    assert settings.seq_len is config.AUTO or not any(source.endswith(".jsonl") for source in settings.train)


def test_a_disk_without_room_for_one_checkpoint_is_refused(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**5))
    with pytest.raises(ValueError, match="a checkpoint takes"):
        run(tmp_path / "b", text_file)


@pytest.mark.parametrize("extra", ["--model.arch=megabyte", "--train.dtype=fp32", "--quant.mode=int8_mixed"])
def test_the_branches_that_only_a_gpu_takes_compile_in_one_graph(extra):
    """The meta device takes them too, with shapes and no values."""
    model = on_meta(extra, torch.device("cuda"))
    compile_blocks(model)
    tokens = torch.zeros(2, 201, dtype=torch.long, device="meta")
    summed_cross_entropy(model.hidden(tokens), model.head_weight, tokens, model.logits).backward()
    assert all(p.grad.shape == p.shape for p in model.parameters())


def test_a_dry_run_without_data_takes_its_length_from_the_tokens_per_parameter():
    report = report_of("--model.depth=1", "--train.tokens_per_parameter=1000", "--train.batch_size=1")
    parameters = int(report.split()[0].replace(",", ""))
    assert f"{-(-1000 * parameters // 256):,} steps are" in report


def test_a_dry_runs_config_never_trains(tmp_path, text_file):
    with pytest.raises(ValueError, match="train.dry_run"):
        run(tmp_path / "run", text_file, {"train.dry_run": True})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("length", ["train.epochs=1", "train.tokens=1e6", "train.tokens_per_parameter=1"])
def test_the_advice_does_not_depend_on_how_the_length_is_given(text_file, length):
    arguments = ["--model.depth=6", "--data.seq_len=16", "--train.batch_size=64", "--train.dry_run_gb=1.1"]
    assert suggestions(report_of(*arguments, f"--data.train={text_file}", f"--{length}"))


def test_the_dry_run_refuses_what_the_run_would(text_file):
    with pytest.raises(ValueError, match="has a vocabulary of its own"):
        report_of("--model.preset=smollm2-135m", f"--data.train={text_file}", "--train.batch_size=1")


def test_the_dry_run_counts_the_checkpoints_of_a_short_run_that_saves_its_best(tmp_path, text_file):
    settings = {"train.steps": 40, "train.batch_size": 64, "train.eval_every": 5, "train.keep_checkpoints": 4}
    report = report_of(*flags("unused", text_file, settings | {"data.val_fraction": 0.8}))
    run(tmp_path / "run", text_file, settings | {"data.val_fraction": 0.8})
    saved = len(list(tmp_path.glob("run/checkpoints/step_*")))
    assert 2 < saved <= int(re.search(r"up to (\d+) exist", report)[1])
