import json
from unittest.mock import Mock

import pytest

from support.running.metrics import Metrics, read_metrics


def test_a_resumed_log_drops_later_rows_and_half_a_line(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "version": 1}\n{"step": 3}\n{"step": 4, "lo')
    with Metrics(tmp_path, first_step=2, steps=5) as metrics:
        metrics.count_step(loss=1.0, tokens=100, seconds=2.0)
        metrics.log(3, metrics.speed(flops_per_token=6, peak_flops=1000))
    expected = [{"step": 1, "version": 1}, {"step": 3, "tokens_per_s": 50, "mfu": pytest.approx(0.3)}]
    assert read_metrics(tmp_path / "metrics.jsonl") == expected


def test_a_resume_reads_only_the_end_of_a_long_log_and_loses_no_row(tmp_path, monkeypatch):
    lines = [f'{{"step": {step}, "loss": 1.5}}\n' for step in range(1, 100_001)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    parsed = []
    monkeypatch.setattr("json.loads", lambda line, loads=json.loads: parsed.append(1) or loads(line))
    Metrics(tmp_path, first_step=95_000, steps=10**6).close()
    assert len(parsed) < 10_000
    assert (tmp_path / "metrics.jsonl").read_text() == "".join(lines[:95_000])
    assert (tmp_path / "metrics.undone.jsonl").read_text().startswith("".join(lines[95_000:]))


def test_wandb_hears_of_a_crash_and_gets_repeated_steps(tmp_path, monkeypatch):
    run = Mock()
    monkeypatch.setattr("metrics.require", lambda *_: Mock(init=lambda **_: run))
    with pytest.raises(ZeroDivisionError), Metrics(tmp_path, 0, 5, wandb_project="test") as metrics:
        metrics.log(1, {"loss": 2.0})
        raise ZeroDivisionError
    run.log.assert_called_once_with({"step": 1, "loss": 2.0})  # with step=1, wandb would drop it the second time
    run.finish.assert_called_once_with(exit_code=1)
