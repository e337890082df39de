import json

import numpy as np
import pytest

from data import IGNORE, Corpus, Examples, Mixture, step_rows

from helpers import assert_same_weights, cli, column, flags, rows_of, run, write_examples


def constant(token, windows):
    return Corpus(np.full(4 * windows + 1, token), 4, fingerprint=str(token))


@pytest.mark.parametrize("weights", [(0.7, 0.2, 0.1), (1, 1, 1), (0.001, 0, 5), (3, 1e-4, 0)])
def test_each_source_has_its_share_of_any_stretch_of_steps(weights):
    mixture = Mixture({"a": constant(0, 900), "b": constant(1, 7), "c": constant(2, 30)}, weights)
    for first in (0, 10**12):
        rows = [row for step in range(first, first + 100) for row in step_rows(mixture, step, 100, 0, shuffle=False)]
        counts = np.bincount(mixture.batch(rows)[0][:, 0], minlength=3)
        assert len(rows) == 10_000 and np.abs(counts - 10_000 * np.array(weights) / sum(weights)).max() <= 2


def test_each_source_goes_through_its_own_epochs_whatever_the_batch_size():
    mixture = Mixture({"a": constant(0, 90), "b": constant(1, 10)}, (3, 1))
    rows = [row for step in range(40) for row in step_rows(mixture, step, 3, seed=5)]
    small = [row for row in rows if row >= 90]
    assert sorted(row for row in rows if row < 90) == list(range(90))
    assert sorted(small[:10]) == sorted(small[10:20]) == list(range(90, 100)) and small[:10] != small[10:20]
    assert sorted(step_rows(mixture, 0, 60, seed=5)) == sorted(rows[:60]) != sorted(step_rows(mixture, 0, 60, seed=6))


def test_text_and_examples_share_a_batch():
    examples = Examples(np.array([1, 2, 3, IGNORE, IGNORE, 3]), np.array([[0, 6]]))
    mixture = Mixture({"text": constant(9, 2), "chat": examples}, (1, 1))
    inputs, targets = mixture.batch([2, None, 0])
    assert inputs.tolist() == [[1, 2, 0, 0], [0] * 4, [9] * 4]
    assert targets.tolist() == [[IGNORE, 3, IGNORE, IGNORE], [IGNORE] * 4, [9] * 4]
    assert mixture.count([2, 0]) == (6, 5)


def test_the_fingerprint_follows_the_shares():
    parts = {"a": constant(0, 9), "b": constant(1, 9)}
    assert (
        Mixture(parts, (1, 3)).fingerprint
        == Mixture(parts, (0.1, 0.3)).fingerprint
        != Mixture(parts, (1, 2)).fingerprint
    )


@pytest.fixture
def mixed(tmp_path, text_file):
    sources = json.dumps([str(text_file), str(write_examples(tmp_path / "chat.jsonl"))])
    return sources, {"data.weights": "1,2", "data.seq_len": 64, "train.steps": 4}


def test_a_mixed_run_scores_each_source_and_resumes_bit_exactly(tmp_path, mixed):
    whole = run(tmp_path / "whole", *mixed)
    run(tmp_path / "resumed", *mixed, stop_after=2)
    assert column(run(tmp_path / "resumed", *mixed)) == column(whole)
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
    low, high = sorted([whole[-1]["val_loss/text.txt"], whole[-1]["val_loss/chat.jsonl"]])
    assert low < whole[-1]["val_loss"] < high


@pytest.mark.exhaustive
def test_a_mixed_run_has_the_same_losses_on_three_ranks(tmp_path, mixed):
    alone = run(tmp_path / "one", *mixed)
    result = cli("train.py", *flags(tmp_path / "three", *mixed), ranks=3)
    assert result.returncode == 0, result.stderr
    for key in ("loss", "val_loss", "val_loss/text.txt", "val_loss/chat.jsonl"):
        assert column(rows_of(tmp_path / "three"), key) == pytest.approx(column(alone, key), abs=1e-5)
