"""What a step asks of a GPU, counted on a CPU that takes a GPU's branches."""

import math
import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import train
from loss import summed_cross_entropy, training_loss
from support.running import hardware

from helpers import column, rows_of, run, set_up, weights_of, write_examples

RECIPE = {"optim.name": "muon", "train.micro_batch_size": 2, "train.log_every": 5, "train.steps": 20}


@pytest.fixture(autouse=True)
def not_a_cpu(monkeypatch):
    """To our own code. torch's checkpoint writer must know the truth."""
    is_writer = property(lambda _: sys._getframe(1).f_globals["__name__"].startswith("torch.distributed.checkpoint"))
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_writer)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((str(operator), [tuple(arg.shape) for arg in args if torch.is_tensor(arg)]))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optim.name": "adamw"},
        {"optim.name": "adamw8bit", "train.dtype": "bf16"},
        {"optim.name": "sophia", "optim.hessian_every": 2},
        {"optim.in_backward": True, "train.micro_batch_size": 0},
        "examples",
    ],
)
def test_a_step_waits_for_the_device_only_if_it_is_logged(tmp_path, text_file, monkeypatch, settings):
    if settings == "examples":
        ready = set_up(write_examples(tmp_path / "rows.jsonl"), RECIPE | {"data.seq_len": 64})
    else:
        ready = set_up(text_file, RECIPE | settings)
    train.take_step(ready, train.get_batch(ready, 1))
    reads = []
    for name in ("item", "tolist", "numpy", "cpu", "nonzero", "__float__", "__int__", "__index__", "__bool__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, original=original: reads.append(step) or original(t))
    monkeypatch.setattr(train, "label_draws", lambda _run, _step, rows, length: [[0.5] * length] * len(rows))
    monkeypatch.setattr(train, "summed_loss", lambda *given, original=train.summed_loss: original(*given[:3]))
    for step in range(2, 8):
        assert bool(train.take_step(ready, train.get_batch(ready, step))) == (step == 5)
    assert set(reads) == {5}
    assert len(reads) == (3 if ready.config.optim.name == "sophia" else 1)  # its Hessian pass, and its clipped share


def test_a_run_that_reads_few_steps_learns_the_same(tmp_path, text_file, monkeypatch):
    settings = RECIPE | {"train.steps": 10, "optim.clip": 0.5}
    seldom = run(tmp_path / "seldom", text_file, settings)
    monkeypatch.undo()
    always = run(tmp_path / "always", text_file, settings | {"train.log_every": 1})
    assert max(column(always, "grad_norm")) > 0.5
    assert column(seldom) == pytest.approx(column(always)[4::5], abs=1e-5)


def test_a_bad_gradient_that_nobody_reads_counts_as_zero_and_stops_the_next_logged_step(
    tmp_path, text_file, monkeypatch
):
    summed_loss = train.summed_loss
    monkeypatch.setattr(train, "summed_loss", lambda r, *a: summed_loss(r, *a) * (math.nan if r.step == 2 else 1))
    with pytest.raises(ValueError, match="not finite shortly before step 5"):
        run(tmp_path, text_file, RECIPE)
    assert [path.name for path in tmp_path.glob("checkpoints/step*")] == ["step_4"]
    assert all(weight.isfinite().all() for weight in weights_of(tmp_path).values())
    losses = column(run(tmp_path, text_file, RECIPE))
    assert losses == sorted(losses, reverse=True) and rows_of(tmp_path)[-1]["step"] == 20


@pytest.mark.parametrize("layers", [2, 4])
def test_the_collectives_and_graphs_of_a_step_with_a_copy_on_each_of_8_ranks(text_file, monkeypatch, layers):
    torch.overrides.get_overridable_functions()  # which the compiler needs, and which fails on the plain False
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # the compiler cannot trace a property
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "aot_eager")
    settings = {"train.shard_size": 1, "train.batch_size": 32, "train.compile": True, "model.n_layers": layers}
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    graphs.clear()
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        ready = set_up(text_file, RECIPE | settings, train.World(torch.device("cpu"), 0, 8))
        for step in (2, 3):
            train.set_lr(ready, step)
            with torch.profiler.profile() as profile:
                train.take_step(ready, train.get_batch(ready, step))
    finally:
        dist.destroy_process_group()
    calls = Counter(event.name for event in profile.events())
    # In spite of two micro-batches: the gradients of each block and of the rest, the norm, and the hosts' news.
    # Muon gathers once for each of four shapes.
    assert {name: calls[name] for name in calls if "c10d::" in name} == {
        "c10d::allreduce_": layers + 1 + 2,
        "c10d::allgather_": 4,
    }
    assert calls["aten::baddbmm"] == 4 * 10 and calls["aten::_fused_adamw_"] == 3
    assert graphs["unique_graphs"] == 2  # a block, and the loss


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_heads_matmuls_have_aligned_sizes_whatever_the_vocabulary(is_compiled):
    torch.manual_seed(0)
    hidden, weight = torch.randn(128, 64, requires_grad=True), torch.randn(257, 64, requires_grad=True)
    targets = torch.randint(257, (128,))
    theirs = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    with Operators() as operators:
        training_loss(hidden, weight, targets, F.linear).backward()
        with torch.no_grad():
            torch.testing.assert_close(summed_cross_entropy(hidden, weight, targets), theirs)
    shapes = [shapes for name, shapes in operators.calls if "mm" in name and shapes[0][0]]
    assert len(shapes) == 4 and all(size % 64 == 0 for product in shapes for shape in product for size in shape)
    compiler = (lambda function: torch.compile(function, backend="aot_eager")) if is_compiled else None
    ours = training_loss(hidden, weight, targets, F.linear, compiler=compiler)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(value, (hidden, weight)) for value in (ours, theirs)))


def test_validation_takes_no_gradient_and_keeps_prompts_from_the_head(tmp_path):
    ready = set_up(write_examples(tmp_path / "rows.jsonl"), {"data.seq_len": 64, "data.val_fraction": 0.2})
    with Operators() as operators:
        train.validate(ready)
    assert not any("backward" in name for name, _ in operators.calls)
    rows = sum(shapes[0][0] for name, shapes in operators.calls if name == "aten.mm.default" and shapes[1][1] == 320)
    assert rows == ready.plan.val.count(range(len(ready.plan.val)))[1]


@pytest.mark.parametrize(
    ("card", "tflops"), [("NVIDIA GB200", 2500), ("NVIDIA B200", 2250), ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None)]
)
def test_a_cards_peak(monkeypatch, card, tflops):
    monkeypatch.setattr(hardware, "describe", lambda _: card)
    monkeypatch.setattr("timeit.repeat", lambda *_, **__: [1.0])
    measured = 2 * 1024**3
    assert hardware.peak_flops.__wrapped__(torch.device("cpu"), torch.bfloat16) == (tflops or measured / 1e12) * 1e12
