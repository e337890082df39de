import os
import signal
import time

import pytest
import torch

from support.running import hardware
from support.running.messages import clear_errors

from helpers import FROM_INIT, SAMPLE_TEXT, flags, fork, on_ranks, random_llama, rows_of, save_model


def test_a_rank_that_starts_from_something_else_or_fails_is_named(tmp_path, text_file):
    (tmp_path / "copy.txt").write_text(SAMPLE_TEXT, encoding="utf-8")
    (tmp_path / "other.txt").write_text("X" + SAMPLE_TEXT[1:], encoding="utf-8")
    model = random_llama()
    start = FROM_INIT | {"model.init": save_model(model, tmp_path / "base")}
    model.layers[1].mlp.up_proj.weight.data += 0.01
    cases = {
        "rank 1 differs from rank 0 in the training data": {"data.train": tmp_path / "other.txt"},
        "rank 1 differs from rank 0 in optim.lr": {"optim.lr": 0.5},
        "rank 1 differs from rank 0 in the weights": {"model.init": save_model(model, tmp_path / "changed")},
        f"1: {tmp_path}/absent.txt": {"data.train": tmp_path / "absent.txt"},
    }
    jobs = [["refusal", tmp_path / str(i), text_file, start, change] for i, change in enumerate(cases.values())]
    on_ranks(2, [*jobs, ["refusal", tmp_path / "moved", text_file, start, {"data.train": tmp_path / "copy.txt"}]])
    for i, message in enumerate(cases):
        assert all(message in (tmp_path / f"{i}.{rank}").read_text() for rank in (0, 1))
    assert (tmp_path / "moved/model").exists()


@pytest.mark.parametrize("stalled", [0, 1])
def test_the_ranks_that_wait_for_a_stalled_one_say_where_and_go_on_when_it_wakes(tmp_path, text_file, stalled):
    log = tmp_path / "log"
    settings = {"train.steps": 10**6, "train.compile": False, "train.stall_minutes": 0.02}
    arguments = flags(tmp_path / "run", text_file, settings)
    processes = fork("train.py", arguments, [os.devnull, log, log], ranks=2)

    def wait_for(has_happened):
        deadline = time.monotonic() + 120
        while not has_happened():
            assert time.monotonic() < deadline and all(p.is_alive() for p in processes), log.read_text()
            time.sleep(0.02)

    try:
        wait_for(lambda: len(rows_of(tmp_path / "run")) > 1)
        log.write_text("")  # of a slow start-up
        os.kill(processes[stalled].pid, signal.SIGSTOP)
        wait_for(lambda: log.read_text().count(f"rank {1 - stalled} has waited") > 1)
        assert log.read_text().count(f"rank {stalled} has waited") <= 1
        os.kill(processes[stalled].pid, signal.SIGCONT)
        steps = len(rows_of(tmp_path / "run"))
        wait_for(lambda: len(rows_of(tmp_path / "run")) > steps + 1)
    finally:
        for process in processes:
            process.kill()


def test_a_fault_keeps_its_traceback_and_a_mistake_is_one_printable_line(capsys):
    with pytest.raises(ValueError, match="Invalid learning rate"), clear_errors():
        torch.optim.SGD([torch.ones(1)], lr=-1)
    with pytest.raises(SystemExit, match="2"), clear_errors():
        hardware.choose_device("\x1b[2J")
    assert capsys.readouterr().err.startswith("error: there is no \ufffd[2J device")


@pytest.mark.parametrize(("card", "is_known"), [("NVIDIA A100-SXM4-80GB", True), ("NVIDIA RTX A1000", False)])
def test_a_card_is_not_taken_for_one_with_a_shorter_name(monkeypatch, card, is_known):
    monkeypatch.setattr(hardware, "describe", lambda _: card)
    monkeypatch.setattr(hardware.timeit, "repeat", lambda *_, **__: [1.0])
    assert (hardware.peak_flops.__wrapped__(torch.device("meta"), torch.bfloat16) == 312e12) == is_known
