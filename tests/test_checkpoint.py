import json
import os
import pickle
import shutil

import pytest

import config
from support.running import checkpoint
from support.running.run_folder import RunFolder

from helpers import UNIFORM, assert_same_weights, cli, column, flags, run, weights_of

EVERY_2 = {"train.checkpoint_every": 2}
CONSTANT = {"schedule.name": "constant"}  # which saves nothing before a decay


def names(out_dir):
    return [folder.name for folder in checkpoint.find_all(out_dir)]


def test_the_newest_and_the_best_are_kept(tmp_path, text_file, monkeypatch):
    losses = iter([3.0, 1.0, 2.0, 4.0, 5.0])
    monkeypatch.setattr("train.validate", lambda *_: {"val_loss": next(losses), "val_bpb": 0})
    run(tmp_path, text_file, EVERY_2 | CONSTANT | {"train.steps": 10})
    assert names(tmp_path) == ["step_4", "step_8", "step_10"]
    assert_same_weights(tmp_path / "checkpoints/best", tmp_path / "checkpoints/step_4")
    assert_same_weights(tmp_path / "model", tmp_path / "checkpoints/step_4")  # the loss has clearly turned


def test_dying_inside_a_save_resumes_from_the_one_before(tmp_path, text_file, monkeypatch):
    run(tmp_path / "a", text_file)
    run(tmp_path / "b", text_file, EVERY_2, stop_after=2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpoint, "publish", lambda *_: 1 / 0)
        run(tmp_path / "b", text_file, EVERY_2)
    assert names(tmp_path / "b") == ["step_2"]
    assert column(run(tmp_path / "b", text_file, EVERY_2), "step") == [1, 2, 3, 4, 5, 6]
    assert_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_is_reported_and_the_last_checkpoint_stays_whole(tmp_path, text_file, ranks):
    run(tmp_path, text_file, EVERY_2, stop_after=2)
    before = weights_of(tmp_path)
    result = cli("train.py", *flags(tmp_path, text_file, EVERY_2), ranks=ranks, largest_file=100_000)
    assert result.returncode and result.stderr.count("could not save") == 1, result.stderr
    assert "File too large" in result.stderr and "Traceback" not in result.stderr
    assert os.listdir(tmp_path / "checkpoints").count(".partial") == 0 and names(tmp_path) == ["step_2"]
    assert all(tensor.equal(before[name]) for name, tensor in weights_of(tmp_path).items())


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "checkpoint.json", "tokenizer.json"])
def test_one_flipped_bit_is_found_and_the_checkpoint_before_is_used(tmp_path, text_file, capsys, name):
    run(tmp_path / "a", text_file)
    run(tmp_path / "b", text_file, EVERY_2, stop_after=4)
    content = bytearray((path := tmp_path / "b/checkpoints/step_4" / name).read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        weights_of(path.parent)
    run(tmp_path / "b", text_file, EVERY_2)
    assert f"step_4 is damaged: {name}" in capsys.readouterr().err
    assert (tmp_path / "b/checkpoints/damaged_step_4").exists()
    assert_same_weights(tmp_path / "a", tmp_path / "b")


def test_a_run_whose_only_checkpoint_is_damaged_does_not_start_over(tmp_path, text_file):
    run(tmp_path, text_file, stop_after=2)
    (tmp_path / "checkpoints/step_2/__0_0.distcp").unlink()
    with pytest.raises(ValueError, match="no earlier checkpoint"):
        run(tmp_path, text_file)


def test_an_index_that_would_run_code_is_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(ValueError, match="could run code"):
        checkpoint.Reader(tmp_path).read_metadata()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model.dim": 64}, "model.dim has changed from 32 to 64"), ({"train.batch_size": 4}, "train.batch_size"),
     ({"data.train": "@stdlib"}, "the training data"), ({"data.val_fraction": 0.5}, "the training data"),
     ({"optim.name": "muon"}, "optim.name"), ({"train.dtype": "bf16"}, "dtype")],
)  # fmt: skip
def test_a_changed_model_or_data_set_is_refused(tmp_path, text_file, change, message):
    run(tmp_path, text_file, stop_after=1)
    before = (tmp_path / "config.toml").read_bytes()
    with pytest.raises(ValueError, match=f"cannot resume.*{message}"):
        run(tmp_path, text_file, change)
    assert (tmp_path / "config.toml").read_bytes() == before


def test_moved_data_and_a_new_rate_resume_with_a_note(tmp_path, text_file, capsys):
    run(tmp_path / "run", text_file, {"model.preset": "llama3.2-1b", "model.vocab_size": 300}, stop_after=1)
    settings = {"model.preset": "llama3.2-1b", "model.vocab_size": 300, "optim.lr": 0.01}
    assert len(run(tmp_path / "run", shutil.copy(text_file, tmp_path), settings)) == 6
    assert "optim.lr was 0.003 and is now 0.01" in capsys.readouterr().err
    assert json.loads((tmp_path / "run/model/generation_config.json").read_text())["suppress_tokens"][0] == 257


def test_a_finished_run_is_never_overwritten(tmp_path, text_file):
    run(tmp_path, text_file)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("[!.]*.*")}
    run(tmp_path, text_file, {"train.log_every": 5})
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("[!.]*.*")}
    assert len(run(tmp_path, text_file, {"train.steps": 8})) == 8
    assert_same_weights(tmp_path / "model_after_step_6", tmp_path / "checkpoints/step_6")
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ValueError, match="finished run"):
        run(tmp_path, text_file)


def test_a_folder_in_use_or_with_someone_elses_files_is_refused(tmp_path, text_file):
    with RunFolder(config.parse(flags(tmp_path, text_file))), pytest.raises(ValueError, match="another run is using"):
        run(tmp_path, text_file)
    (tmp_path / "config.toml").write_text("# mine")
    with pytest.raises(ValueError, match="not a run's"):
        run(tmp_path, text_file)


def test_a_checkpoint_is_not_taken_for_a_runs_folder(tmp_path, text_file):
    run(tmp_path, text_file, stop_after=1)
    with pytest.raises(ValueError, match="not a run's"):
        run(tmp_path / "checkpoints/step_1", text_file)


def test_a_save_fills_many_small_files_since_torch_holds_a_whole_one_in_memory(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(checkpoint, "FILE_BYTES", 40_000)
    run(tmp_path / "a", text_file, UNIFORM, stop_after=3)  # without biases, whose headers outweigh their values
    sizes = [path.stat().st_size for path in tmp_path.glob("a/checkpoints/step_3/*.distcp")]
    assert len(sizes) > 10 and max(sizes) < 2 * 40_000
    assert column(run(tmp_path / "a", text_file, UNIFORM)) == column(run(tmp_path / "b", text_file, UNIFORM))


def test_ctrl_c_while_a_checkpoint_loads_is_no_error(tmp_path, text_file, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    run(tmp_path / "run", text_file, stop_after=2)
    monkeypatch.setattr(checkpoint.Reader, "read_data", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", text_file)
