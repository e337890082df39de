import pytest

from metrics import Metrics, read_metrics

from helpers import cli, oracle


def test_a_resumed_log_drops_later_rows_and_half_a_line(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "version": 1}\n{"step": 3}\n{"step": 4, "lo')
    with Metrics(tmp_path, first_step=2, steps=5) as metrics:
        metrics.count_step(loss=1.0, tokens=100, seconds=2.0)
        metrics.log(3, metrics.speed(flops_per_token=6, peak_flops=1000))
    expected = [{"step": 1, "version": 1}, {"step": 3, "tokens_per_s": 50, "mfu": pytest.approx(0.3)}]
    assert read_metrics(tmp_path / "metrics.jsonl") == expected


def test_runs_are_plotted_and_a_missing_key_is_named(tmp_path):
    oracle("matplotlib")
    (run := tmp_path / "$\\odd$").mkdir()
    (run / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n{"step": 2, "loss": 1, "val_loss": 1.5}\n')
    assert cli("plot.py", run, "--out", tmp_path / "a.png").returncode == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "no row has both step and mfu" in cli("plot.py", run, "--keys", "mfu").stderr
