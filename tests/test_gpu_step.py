"""What a step asks of a GPU, counted on a CPU that takes a GPU's branches."""

import math
import sys
from collections import Counter
from functools import partialmethod

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import train
from support.running import hardware

from helpers import before_step, column, rows_of, run, set_up, stand_in_a_card, stepper, weights_of, write_examples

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
        {"train.diagnostics": True},
        "examples",
    ],
)
def test_the_loop_waits_for_the_device_only_in_a_step_that_is_logged(tmp_path, text_file, monkeypatch, settings):
    data = text_file
    if settings == "examples":
        data, settings = write_examples(tmp_path / "rows.jsonl"), {"data.seq_len": 64}
    step = 0
    reads = []
    sampled = []

    def watched(tensor, original):
        caller = sys._getframe(1).f_globals["__name__"]
        if 1 < step < 10 and not caller.startswith("torch.optim"):  # whose count of steps is on the host
            reads.append(step)
        return original(tensor)

    def next_step(_run):
        nonlocal step
        step += 1

    for name in ("item", "tolist", "numpy", "cpu", "nonzero", "__float__", "__int__", "__index__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, partialmethod(watched, getattr(torch.Tensor, name)))
    sampled_loss = train.sampled_cross_entropy
    stand_in_a_card(monkeypatch)
    monkeypatch.setattr(train, "sampled_cross_entropy", lambda *given: sampled.append(step) or sampled_loss(*given))
    before_step(monkeypatch, None, next_step)
    run(tmp_path / "run", data, RECIPE | {"train.steps": 10, "schedule.name": "constant"} | settings)
    assert reads == [5]
    assert set(sampled) == ({1, 3, 5, 7, 9} if settings.get("optim.name") == "sophia" else set())


def test_a_run_that_reads_few_steps_learns_the_same(tmp_path, text_file, monkeypatch):
    settings = RECIPE | {"train.steps": 10, "optim.clip": 0.5}
    seldom = run(tmp_path / "seldom", text_file, settings)
    monkeypatch.undo()
    always = run(tmp_path / "always", text_file, settings | {"train.log_every": 1})
    assert max(column(always, "grad_norm")) > 0.5
    assert column(seldom) == pytest.approx(column(always)[4::5], abs=1e-5)


def test_bad_gradients_count_as_zero_on_any_device_and_stop_the_next_logged_step(tmp_path, text_file, monkeypatch):
    def spoil(run):
        hook = run.model.norm.weight.register_hook(lambda gradient: hook.remove() or gradient * math.inf)

    for name in ("gpu", "cpu"):
        for step in (2, 3):
            before_step(monkeypatch, step, spoil)
        with pytest.raises(ValueError, match="not finite at step 2, and at 1 more of the steps up to 5"):
            run(tmp_path / name, text_file, RECIPE)
        assert [path.name for path in (tmp_path / name).glob("checkpoints/step*")] == ["step_5"]
        monkeypatch.undo()
    torch.testing.assert_close(weights_of(tmp_path / "gpu"), weights_of(tmp_path / "cpu"), atol=1e-4, rtol=0)
    losses = column(run(tmp_path / "cpu", text_file, RECIPE))
    assert losses == sorted(losses, reverse=True) and rows_of(tmp_path / "cpu")[-1]["step"] == 20


@pytest.mark.parametrize("layers", [2, 4])
def test_the_collectives_and_graphs_of_a_step_with_a_replica_on_each_of_8_ranks(text_file, monkeypatch, layers):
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
            train.set_learning_rate(ready, step)
            with torch.profiler.profile() as profile:
                stepper(ready)(step)
    finally:
        dist.destroy_process_group()
    calls = Counter(event.name for event in profile.events())
    # In spite of two micro-batches: the gradients of each block and of the rest, the norm, the loss, the hosts' errors.
    # Muon gathers once for each of four shapes.
    assert {name: calls[name] for name in calls if "c10d::" in name} == {
        "c10d::allreduce_": layers + 1 + 3,
        "c10d::allgather_": 4,
    }
    assert calls["aten::baddbmm"] == 4 * 10 and calls["aten::_fused_adamw_"] == 3
    assert graphs["unique_graphs"] == 2  # a block, and the loss


def test_validation_takes_no_gradient_and_keeps_prompts_from_the_head(tmp_path):
    ready = set_up(write_examples(tmp_path / "rows.jsonl"), {"data.seq_len": 64, "data.val_fraction": 0.2})
    with Operators() as operators:
        train.validate(ready, train.Method(), 0)
    assert not any("backward" in name for name, _ in operators.calls)
    rows = sum(shapes[0][0] for name, shapes in operators.calls if name == "aten.mm.default" and shapes[1][1] == 257)
    assert rows == ready.plan.val.count(range(len(ready.plan.val)))[1]


@pytest.mark.parametrize(
    ("card", "tflops"), [("NVIDIA GB200", 2500), ("NVIDIA B200", 2250), ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None)]
)
def test_a_cards_peak(monkeypatch, card, tflops):
    monkeypatch.setattr(hardware, "describe", lambda _: card)
    monkeypatch.setattr("timeit.repeat", lambda *_, **__: [1.0])
    measured = 2 * 1024**3
    assert hardware.peak_flops.__wrapped__(torch.device("cpu"), torch.bfloat16) == (tflops or measured / 1e12) * 1e12
