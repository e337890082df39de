"""The defaults for each kind of machine, with a stand-in for the device."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from test_gpu_step import Operators

import train
from support.running import checkpoint, hardware, monitor

from helpers import ROOT, column, flags, launch, resolved, run, stand_in_a_card, steps_in, write_examples

CARDS = {"H100": (9, 0), "Tesla T4": (7, 5), "Tesla P100": (6, 0)}


class Dtypes(Operators):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "mm" in str(operator) or "attention" in str(operator):
            self.calls += [arg.dtype for arg in args if torch.is_tensor(arg)]
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", ["auto", "mixed", "bf16"])
@pytest.mark.parametrize(("card", "said"), [("H100", "bfloat16"), ("Tesla T4", "float32")])
def test_only_a_card_that_has_bf16_computes_in_it(tmp_path, text_file, monkeypatch, capsys, card, said, dtype):
    stand_in_a_card(monkeypatch, card, CARDS[card])
    with Dtypes() as seen:
        losses = column(run(tmp_path, text_file, {"train.dtype": dtype, "optim.name": "muon", "train.steps": 2}))
    assert losses[1] < losses[0] and (torch.bfloat16 in seen.calls) == (said == "bfloat16")
    assert f" weights, {said} compute" in capsys.readouterr().err


@pytest.mark.parametrize(("card", "said"), [("H100", "TF32"), ("Tesla T4", "float32")])
def test_tf32_is_announced_only_where_there_is_one(tmp_path, monkeypatch, capsys, card, said):
    stand_in_a_card(monkeypatch, card, CARDS[card])
    run(tmp_path / "run", write_examples(tmp_path / "rows.jsonl"), {"train.dtype": "fp32", "data.seq_len": 64})
    assert f"1 × {card}; float32 weights, {said} compute" in capsys.readouterr().err


def test_a_card_that_triton_does_not_support_is_not_compiled(tmp_path, text_file, monkeypatch, capsys):
    monkeypatch.delenv("TORCH_COMPILE_BACKEND", raising=False)
    monkeypatch.setattr(hardware, "find_spec", lambda _: "triton")
    stand_in_a_card(monkeypatch, "Tesla T4", CARDS["Tesla T4"])
    assert not hardware.compiler_lacks(hardware.choose_device())
    stand_in_a_card(monkeypatch, "Tesla P100", CARDS["Tesla P100"])
    run(tmp_path, text_file, {"train.compile": None})
    said = capsys.readouterr().err
    assert "compute capability 7" in said and "compute, eager" in said


def test_beside_an_apple_gpu_auto_stays_on_the_cpu_and_says_how_to_ask(tmp_path, text_file, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.choose_device("auto", "--train.device").type == "cpu"
    assert "add --train.device mps" in capsys.readouterr().err
    mps = hardware.choose_device("mps")
    assert hardware.training_dtypes("mixed", mps) == (torch.float32, torch.float32) and hardware.compiler_lacks(mps)
    with pytest.raises(ValueError, match="no int8 matmul for an Apple GPU"):
        train.start_up.check_new_run(*resolved(text_file, {"train.device": "mps", "quant.mode": "bitnet"}))


def test_windows_is_sent_to_wsl():
    program = "import sys; sys.platform = 'win32'; import support.running.hardware"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "WSL" in result.stderr and len(result.stderr.splitlines()) == 1


def test_a_job_with_huge_checkpoints_uses_its_hours(tmp_path, text_file, monkeypatch):
    """As at 70B, the guess for a save is 212 minutes. Here a step takes ten, and a save five."""
    minutes = 0
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 60 * minutes)

    def taking(more, function):
        def slow(*arguments, **options):
            nonlocal minutes
            minutes += more
            return function(*arguments, **options)

        return slow

    for module in (monitor, checkpoint):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(monitor.memory, "checkpoint_bytes", lambda *_: 212 * 60 * monitor.SLOW_DISK)
    monkeypatch.setattr(train, "get_batch", taking(10, train.get_batch))
    monkeypatch.setattr(checkpoint.dcp, "save", taking(5, checkpoint.dcp.save))
    settings = {"train.steps": 99, "train.checkpoint_every": 0, "train.checkpoint_minutes": 0, "train.eval_every": 0}
    settings |= {"train.max_minutes": 240, "train.keep_checkpoints": 9, "schedule.name": "constant"}
    for job, saves in ((1, 2), (2, 3)):  # only the first job saves to learn how long that takes
        minutes = 0
        run(tmp_path, text_file, settings)
        assert 215 <= minutes <= 240 and len(steps_in(tmp_path)) == saves, job
    newest = tmp_path / f"checkpoints/step_{max(steps_in(tmp_path))}/checkpoint.json"
    assert json.loads(newest.read_text())["save_seconds"] == pytest.approx(300, abs=30)


def test_nothing_follows_the_last_words_of_a_run(tmp_path, text_file):
    result = launch(ROOT / "train.py", *flags(tmp_path / "run", text_file, {"train.steps": 1}))
    assert "generate.py" in result.stderr.splitlines()[-1]
