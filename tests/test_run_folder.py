"""Steering a run: its length, its time, what it keeps, and its branches."""

import json
import re
import shlex
import shutil
import tomllib

import pytest

import config
import train

from helpers import (
    FROM_INIT,
    ROOT,
    SAMPLE_TEXT,
    assert_same_weights,
    column,
    flags,
    on_ranks,
    random_llama,
    rows_of,
    run,
    save_model,
    steps_in,
    write_examples,
)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def type_in(line):
    return train.train(config.parse(shlex.split(line)[2:]))


def test_tokens_set_the_length_and_are_logged_across_a_resume(tmp_path, text_file):
    settings = {"train.steps": None, "train.tokens": 5 * 8 * 16 - 3}
    run(tmp_path, text_file, settings, stop_after=2)
    rows = run(tmp_path, text_file, settings)
    assert column(rows, "tokens") == [128, 256, 384, 512, 640]
    assert rows[0]["seconds"] > 0 and column(rows, "seconds") == sorted(column(rows, "seconds"))


def test_a_run_stops_in_time_with_its_checkpoint_and_goes_on(tmp_path, text_file, monkeypatch):
    clock = [0.0]
    get_batch = train.get_batch

    def take_ten_seconds(*arguments):
        clock[0] += 10
        return get_batch(*arguments)

    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(train, "get_batch", take_ten_seconds)
    arguments = flags(tmp_path, text_file, {"train.steps": 8, "train.max_minutes": 1, "schedule.name": "constant"})
    assert train.train(config.parse(arguments)) == tmp_path / "checkpoints/step_5" and clock[0] < 60
    assert train.train(config.parse(arguments)) == tmp_path / "model"


def test_milestones_stay_also_when_a_resume_forgets_to_ask(tmp_path, text_file):
    settings = {"train.steps": 14, "train.checkpoint_every": 1, "optim.lr": 0.01, "schedule.name": "constant"}
    run(tmp_path, text_file, settings | {"train.keep_every": 2, "train.keep_checkpoints": 3}, stop_after=9)
    assert steps_in(tmp_path) == [2, 4, 6, 7, 8, 9]
    run(tmp_path, text_file, settings)
    assert steps_in(tmp_path) == [2, 4, 6, 7, 8, 9, 13, 14]


def test_a_branch_on_any_ranks_has_the_unbroken_losses_and_leaves_the_old_run_alone(tmp_path, text_file):
    unbroken = run(tmp_path / "old", text_file, {"train.keep_every": 2})
    before = contents(tmp_path / "old")
    branch = {"train.resume_from": tmp_path / "old/checkpoints/step_2"}
    run(tmp_path / "one", text_file, branch, stop_after=4)
    assert column(run(tmp_path / "one", text_file, branch)) == column(unbroken)
    assert_same_weights(tmp_path / "one", tmp_path / "old")
    on_ranks(
        2,
        [
            ["run", tmp_path / "two", text_file, branch],
            ["run", tmp_path / "timed", text_file, {"train.max_minutes": 1e-6}],
        ],
    )
    assert column(rows_of(tmp_path / "two")) == pytest.approx(column(unbroken), abs=1e-4)
    assert steps_in(tmp_path / "timed") == [1]
    assert contents(tmp_path / "old") == before
    for folder, change, message in (
        ("one", {"train.resume_from": tmp_path / "old/checkpoints/step_4"}, "did not start from this"),
        ("old", {}, "did not start from this"),
        ("new", {"optim.name": "muon"}, "optim.name has changed"),
        ("new", {"train.steps": 2}, "lengthen it"),
        ("new", {"train.resume_from": tmp_path / "old/model"}, "use model.init"),
    ):
        with pytest.raises((ValueError, OSError), match=message):
            run(tmp_path / folder, text_file, branch | change)


def test_changed_data_is_named_and_a_branch_goes_on_with_it(tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(SAMPLE_TEXT[:5000], encoding="utf-8")
    settings = {"data.cache_dir": tmp_path / "cache"}
    run(tmp_path / "old", tmp_path / "*.txt", settings, stop_after=2)
    (tmp_path / "b.txt").write_text(SAMPLE_TEXT[:5100], encoding="utf-8")
    with pytest.raises(ValueError, match=r"changed in \S*b.txt\. .*--train.resume_from (\S+)") as caught:
        run(tmp_path / "old", tmp_path / "*.txt", settings)
    settings |= {"train.resume_from": str(caught.value).split()[-1], "data.seq_len": 32}
    assert len(run(tmp_path / "new", tmp_path / "*.txt", settings)) == 6


@pytest.mark.parametrize("val_fraction", [0.05, 0])
def test_after_a_blow_up_the_command_in_the_message_goes_back(tmp_path, text_file, val_fraction):
    settings = {"train.checkpoint_every": 1, "train.keep_checkpoints": 1, "data.val_fraction": val_fraction}
    settings |= {"schedule.name": "constant", "train.steps": 30}
    run(tmp_path / "run", text_file, settings, stop_after=8)
    with pytest.raises(ValueError, match="not finite") as caught:
        run(tmp_path / "run", text_file, settings | {"optim.lr": 1e4})
    assert steps_in(tmp_path / "run")[-1] > 8  # blown up, and still finite
    result = type_in(str(caught.value).splitlines()[-1] + " --train.checkpoint_every 0")
    assert rows_of(result.parent)[-1]["loss"] < 5


def test_best_compares_only_losses_on_the_same_rows(tmp_path, text_file, monkeypatch):
    losses = iter([1.0, 5.0, 4.0])
    monkeypatch.setattr("train.validate", lambda *_: {"val_loss": next(losses), "val_bpb": 0})
    run(tmp_path, text_file, {"train.steps": 2, "schedule.name": "constant"})
    run(tmp_path, text_file, {"train.checkpoint_every": 2, "train.eval_rows": 3, "schedule.name": "constant"})
    assert (tmp_path / "checkpoints/best").resolve().name == "step_6" and steps_in(tmp_path) == [2, 4, 6]


def test_a_finished_run_is_not_passed_off_as_the_result_of_other_settings(tmp_path, text_file):
    run(tmp_path / "a", text_file)
    with pytest.raises(ValueError, match="has finished, and optim.lr was 0.003 and is now 0.5"):
        run(tmp_path / "a", text_file, {"optim.lr": 0.5})
    run(tmp_path / "b", text_file, stop_after=3)
    with pytest.raises(ValueError, match="cannot end at 2.*resume_from"):
        run(tmp_path / "b", text_file, {"train.steps": 2})
    quantized = {"quant.mode": "int8_mixed", "train.steps": 1}
    run(tmp_path / "c", text_file, quantized)
    with pytest.raises(ValueError, match="has finished, and quant.matmuls"):
        run(tmp_path / "c", text_file, quantized | {"quant.matmuls": "output"})


@pytest.mark.parametrize(
    "variant",
    [
        {"model.qk_norm": True},
        {"model.attention_bias": False},
        {"optim.name": "adamw"},
        {"optim.lr": 1e-5},
        {"optim.weight_decay": 0},
        {"schedule.warmup": 1},
        {"data.seq_len": 24},
        {"train.recipe": "uniform"},
        {"quant.mode": "int8_mixed", "quant.matmuls": "output"},
    ],
)
def test_a_variant_is_not_passed_off_as_the_run_without_its_flag(tmp_path, text_file, variant):
    plain = dict.fromkeys(["optim.name", "optim.lr", "schedule.warmup", "data.seq_len"]) | {"train.steps": 1}
    run(tmp_path / "a", text_file, plain | variant)
    *_, left_out = variant
    with pytest.raises(ValueError, match=r"has changed|has finished, and"):
        run(tmp_path / "a", text_file, plain | variant | {left_out: None})
    run(tmp_path / "a", text_file, plain | variant)
    train.train(config.parse(["--config", str(tmp_path / "a/config.toml")]))


def test_keys_that_are_no_longer_typed_get_the_values_of_a_run_that_never_typed_them(tmp_path):
    data = write_examples(tmp_path / "rows.jsonl")
    plain = {"train.steps": None, "optim.lr": None, "data.seq_len": 64}
    run(tmp_path / "tried", data, plain | {"train.steps": 1, "optim.lr": 1e-5})
    for name in ("tried", "fresh"):
        assert run(tmp_path / name, data, plain)[-1]["step"] == 5
    tried, fresh = (tomllib.loads((tmp_path / name / "config.toml").read_text()) for name in ("tried", "fresh"))
    assert tried["optim"] == fresh["optim"]


def test_the_checkpoint_before_a_decay_that_the_warm_up_cuts_short_stays(tmp_path, text_file):
    run(tmp_path, text_file, {"schedule.decay": 6})
    assert steps_in(tmp_path) == [2, 6]


def test_the_checkpoint_before_the_decay_stays_and_extends_a_run_as_if_it_had_been_longer(tmp_path, text_file):
    settings = {"train.steps": 12, "schedule.decay": 5, "train.checkpoint_every": 2}
    run(tmp_path / "a", text_file, settings)
    assert steps_in(tmp_path / "a") == [7, 10, 12]
    settings["train.steps"] = 14
    extended = run(tmp_path / "b", text_file, settings | {"train.resume_from": tmp_path / "a/checkpoints/step_7"})
    assert column(extended) == column(run(tmp_path / "longer", text_file, settings))


def test_another_starting_point_is_refused(tmp_path):
    data = write_examples(tmp_path / "rows.jsonl")
    base = save_model(random_llama(), tmp_path / "base")
    settings = FROM_INIT | {"model.init": base, "lora.rank": 2, "lora.targets": "q_proj", "data.seq_len": 64}
    settings["train.steps"] = 2
    run(tmp_path / "first", data, settings)
    run(tmp_path / "second", data, settings, stop_after=1)
    with pytest.raises(ValueError, match="the adapter to start from has changed"):
        run(tmp_path / "second", data, settings | {"lora.init": tmp_path / "first"})
    assert len(column(run(tmp_path / "second", data, settings | {"train.dtype": "mixed"}))) == 2  # as on a GPU


def test_the_config_in_a_copied_folder_trains_the_copy(tmp_path, text_file):
    run(tmp_path / "run", text_file, stop_after=2)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert type_in(f"python train.py --config {tmp_path}/copy/config.toml") == tmp_path / "copy/model"
    assert steps_in(tmp_path / "run") == [2]


def test_the_commands_of_the_how_do_i_table_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/a.txt").write_text(SAMPLE_TEXT[:9000], encoding="utf-8")
    (tmp_path / "old.txt").write_text(SAMPLE_TEXT[9000:18000], encoding="utf-8")
    small = config.parse(flags("runs/a", "old.txt", {"train.steps": None, "data.seq_len": 4, "train.batch_size": 1}))
    (tmp_path / "a.toml").write_text(config.as_toml(small.flat(), []).partition("\n")[2])
    page = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    lines = re.findall(r"`(python train\.py [^`]*)`", page.partition("## How do I")[2].partition("\n## ")[0])
    assert len(lines) >= 7
    for line in lines:  # with a hundredth of the steps, and fewer tokens
        line = re.sub(r"(step_|steps |every |decay )(\d+)00\b", r"\1\2", line).replace("2e9", "400")
        result = type_in(line + " --train.log_every 50")
        assert json.loads((result / "config.json").read_text())["model_type"] == "llama", line
    assert len(list(tmp_path.glob("runs/*/model"))) >= 6


def test_a_branch_does_not_cut_longer_examples_to_the_length_that_was_chosen_before(tmp_path, capsys):
    data = write_examples(tmp_path / "rows.jsonl")
    settings = {"data.seq_len": None, "data.text_seq_len": 8, "model.max_seq_len": 200, "train.steps": 1}
    run(tmp_path / "a", data, settings)
    branch = {"train.steps": 2, "train.resume_from": tmp_path / "a", "data.system": "Be brief."}
    run(tmp_path / "b", data, settings | branch)
    said = capsys.readouterr().err
    assert "data.seq_len has changed" in said and "truncated" not in said
