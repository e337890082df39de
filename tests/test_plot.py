import json
import sys

import pytest

import plot

from helpers import oracle, run


@pytest.fixture
def main(tmp_path, monkeypatch):
    """Runs the command, and returns the (x, y) of each line that it drew."""
    monkeypatch.chdir(tmp_path)
    figures = []
    monkeypatch.setattr(oracle("matplotlib.figure").Figure, "savefig", lambda figure, _: figures.append(figure))
    rows = [{"step": i, "loss": 5 - i, "tokens": 100 * i, "seconds": i / 2} for i in (1, 2)]
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "old.jsonl").write_text('{"step": 1, "loss": 3}')

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["plot.py", *arguments])
        plot.main()
        return [line.get_xydata().tolist() for line in figures[-1].axes[0].lines]

    return call


@pytest.mark.parametrize(("x", "expected"), [("step", [1, 2]), ("tokens", [100, 200]), ("seconds", [0.5, 1])])
def test_a_loss_is_drawn_against_steps_tokens_or_seconds(main, x, expected):
    assert main("new.jsonl", "--x", x) == [[[expected[0], 4], [expected[1], 3]]]


def write_run(folder, losses, typed, chosen=""):
    folder.mkdir()
    (folder / "config.toml").write_text(f'[train]\nout_dir = "{folder.name}"\n{typed}\n[auto]\n{chosen}')
    records = ({"step": i, "val_loss": loss, "flops": 1e20 * i} for i, loss in enumerate(losses, 1))
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder.name


def test_seeds_are_grouped_named_by_what_was_typed_and_tabled(main, tmp_path, capsys):
    names = []
    for depth, lasts in ((2, [3.0, 3.2, 3.4]), (3, [2.0, 2.5, 3.0])):
        for seed, last in enumerate(lasts):
            typed = f"seed = {seed}\n[model]\ndepth = {depth}\ndim = {64 * depth}"
            losses = [5, last, 0][: 3 if seed else 2]  # one seed has not finished
            names.append(write_run(tmp_path / f"{depth}-{seed}", losses, typed, f'"model.dim" = {64 * depth}'))
    assert main(*names) == [[[1, 5], [2, pytest.approx(3.2)]], [[1, 5], [2, 2.5]]]
    printed = capsys.readouterr()
    assert "model.depth=2 is cut at step 2" in printed.err
    rows = printed.out.splitlines()[2:]
    assert rows == ["| model.depth=2 | 3 | 2 | 3.2000 | 0.2000 |", "| model.depth=3 | 3 | 2 | 2.5000 | 0.5000 |"]
    assert main(*names, "--x", "flops")[-1] == [[2e20, 2.5], [2e20, pytest.approx(3.2)]]


def test_runs_of_other_code_are_not_taken_for_seeds(main, tmp_path, capsys):
    for seed in (0, 1):
        write_run(tmp_path / str(seed), [seed], f"seed = {seed}")
        (tmp_path / f"{seed}/code").mkdir()
        (tmp_path / f"{seed}/code/about.json").write_text("{}")
        (tmp_path / f"{seed}/code/loss.py").write_text(f"Z = {seed}")
    assert len(main("0", "1")) == 2 and capsys.readouterr().out.count("code=") == 2


def test_what_cannot_be_drawn_is_named(main, capsys):
    with pytest.raises(SystemExit, match="2"):
        main("new.jsonl", "--keys", "lsos")
    assert "new.jsonl has no record with both step and lsos" in capsys.readouterr().err
    assert len(main("new.jsonl", "old.jsonl", "--x", "tokens")) == 1
    assert "old.jsonl has no record with both tokens and loss" in capsys.readouterr().err


def test_two_runs_of_one_seed_are_not_averaged_and_small_values_show(main, tmp_path, capsys):
    assert len(main(*(write_run(tmp_path / name, [3.3e-5], "seed = 0") for name in "ab"))) == 2
    assert capsys.readouterr().out.count("| 1 | 1 | 3.30e-05 |") == 2


def test_an_arm_with_qk_norm_shows_that_it_lost_its_biases(tmp_path, text_file):
    for name, value in (("plain", None), ("normed", True)):
        run(tmp_path / name, text_file, {"train.steps": 1, "model.qk_norm": value})
    groups = plot.group_by_settings([plot.read_run(tmp_path / name) for name in ("plain", "normed")])
    assert list(groups)[1] == "model.attention_bias=false, model.qk_norm=true"


def test_runs_on_a_file_that_was_written_again_are_not_taken_for_seeds(tmp_path):
    for seed in (0, 1):
        (tmp_path / "a.txt").write_text(f"text {seed} " * 100)
        run(tmp_path / str(seed), tmp_path / "a.txt", {"train.steps": 1, "train.seed": seed})
    assert len(plot.group_by_settings([plot.read_run(tmp_path / name) for name in "01"])) == 2
