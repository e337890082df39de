"""What a run does for someone who types the least."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import config
import model
import train
from support.running import checkpoint

from helpers import (
    FROM_INIT,
    ROOT,
    SAMPLE_TEXT,
    assert_same_weights,
    before_step,
    cli,
    column,
    command,
    flags,
    on_ranks,
    random_llama,
    resolved,
    rows_of,
    run,
    save_model,
    steps_in,
    weights_of,
    write_examples,
)

AUTO = {"optim.lr": None, "data.seq_len": None}


@pytest.fixture
def base(tmp_path):
    return FROM_INIT | {"model.init": save_model(random_llama(), tmp_path / "base")}


# Fine-tuning.


@pytest.mark.parametrize(("rank", "lr"), [(8, 2e-4), (0, 2e-5)])
def test_smollm2_is_fine_tuned_gently(smollm, rank, lr):
    settings = FROM_INIT | AUTO | {"model.init": smollm, "lora.rank": rank, "train.batch_size": 4}
    assert resolved(ROOT / "configs/pirate.jsonl", settings)[0].optim.lr == lr


def test_a_fine_tune_validates_at_step_0_as_the_base_scores(tmp_path, text_file, base):
    (tmp_path / "val.txt").write_text("Some other words. " * 5)
    rows = run(tmp_path / "run", text_file, base | {"data.val": tmp_path / "val.txt", "optim.lr": None})
    scores = json.loads(cli("evaluate.py", base["model.init"], "--data", tmp_path / "val.txt", "--seq_len=16").stdout)
    assert rows[0]["step"] == 0 and rows[0]["val_loss"] == pytest.approx(scores["loss"], abs=1e-5)
    assert max(column(rows, "lr")) == 1e-4


def test_a_resume_keeps_what_auto_chose_and_a_branch_chooses_anew(tmp_path, text_file, monkeypatch):
    rows = ({"prompt": f"Count to {i}", "completion": "one " * 80} for i in range(20))
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run(tmp_path / "a", data, AUTO | {"optim.lr": 0.002}, stop_after=2)
    assert max(column(run(tmp_path / "a", data, AUTO | {"optim.lr": 0.002}), "lr")) == 0.002
    assert int(re.search(r"\nseq_len = (\d+)", (tmp_path / "a/config.toml").read_text())[1]) > 320
    words = f"--config {tmp_path}/a/config.toml --train.resume_from {tmp_path}/a/checkpoints/step_3 --data.train"
    train.train(config.parse([*words.split(), str(text_file), f"--train.out_dir={tmp_path}/b"]))
    assert "\nseq_len = 256" in (tmp_path / "b/config.toml").read_text()


def test_lora_is_refused_on_an_adapter_and_on_an_end_of_turn_that_the_base_never_learnt(tmp_path, base, llama3_file):
    data = write_examples(tmp_path / "rows.jsonl")
    settings = {"lora.rank": 2, "data.seq_len": 64, "train.steps": 1, "train.batch_size": 1, "data.val_fraction": 0}
    run(tmp_path / "first", data, base | settings)
    with pytest.raises(ValueError, match="lora.init"):
        run(tmp_path / "second", data, base | settings | {"model.init": tmp_path / "first"})
    model = random_llama(vocab_size=128256, dim=16, n_heads=2, n_layers=1)
    model.lm_head.weight.data[128002:] = model.lm_head.weight.data[128002].clone()
    settings |= FROM_INIT | {"model.init": save_model(model, tmp_path / "llama3", llama3_file)}
    with pytest.raises(ValueError, match="could not learn to stop.*chat_template llama2"):
        run(tmp_path / "third", data, settings)
    assert run(tmp_path / "third", data, settings | {"data.chat_template": "llama2"})


def test_a_gpu_recipe_is_refused_on_bytes_and_on_a_cpu_unless_that_is_typed(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(ValueError, match="set data.tokenizer"):
        run(tmp_path, text_file, {"model.preset": "llama2-7b"})
    with pytest.raises(ValueError, match="--train.device cpu"):
        run(tmp_path, text_file, {"train.device": "auto", "train.steps": 10**10})
    monkeypatch.setattr("shutil.which", lambda name: name)
    with pytest.raises(ValueError, match="cannot use this machine's GPU"):
        run(tmp_path, text_file, {"train.device": "auto"})
    assert run(tmp_path, text_file, {"model.preset": "llama2-7b", "data.tokenizer": "bytes", "train.steps": 1})


def test_a_gradient_of_exactly_0_stops_the_run(tmp_path, text_file, monkeypatch):
    loss = train.summed_loss
    monkeypatch.setattr(train, "summed_loss", lambda *arguments: 30 * torch.tanh(loss(*arguments) / 30))
    with pytest.raises(ValueError, match="exactly 0"):
        run(tmp_path, text_file, {"train.log_every": 5})
    assert not steps_in(tmp_path)


def test_ones_own_hook_on_the_optimizer_sees_every_step(tmp_path, text_file, monkeypatch):
    seen = []
    before_step(monkeypatch, 1, lambda run: run.optimizer.register_step_pre_hook(lambda *_: seen.append(1)))
    run(tmp_path, text_file, {"train.diagnostics": True})
    assert len(seen) == 6


def test_a_gain_that_is_not_cast_trains_and_generates_in_bf16(tmp_path, text_file, monkeypatch):
    plain = model.FeedForward.forward
    monkeypatch.setattr("model.FeedForward.forward", lambda self, x: plain(self, x) * torch.ones(x.shape[-1]))
    settings = {"train.dtype": "mixed", "model.attention_bias": True, "train.sample_tokens": 4}
    losses = column(run(tmp_path / "edited", text_file, settings))
    monkeypatch.undo()
    assert losses == pytest.approx(column(run(tmp_path / "plain", text_file, settings)), abs=0.02)


def test_a_parameter_that_the_loss_never_reaches_stops_the_run(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr("model.FeedForward.forward", lambda self, x: self.down_proj(self.up_proj(x)))
    with pytest.raises(ValueError, match="gate_proj.weight has no gradient"):
        run(tmp_path, text_file)


@pytest.mark.parametrize("key", [{"lora.alpha": 16}, {"lora.targets": "q_proj"}, {"lora.dropout": 0.1}])
def test_a_key_of_lora_without_its_rank_is_refused(tmp_path, text_file, base, key):
    with pytest.raises(ValueError, match="need lora.rank"):
        run(tmp_path / "run", text_file, base | key)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_no_shipped_config_cuts_a_users_examples(path):
    settings = config.parse(["--config", str(path)])
    assert settings.data.seq_len is None


def test_a_config_for_text_keeps_its_length_and_grows_it_for_examples(tmp_path, text_file):
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": [*range(200)]}))
    settings = {"config": "tiny", "data.seq_len": None, "train.batch_size": 1, "data.val_fraction": 0}
    assert [resolved(each, settings)[0].data.seq_len for each in (text_file, data)] == [128, 199]


def test_added_tokens_are_learnt_or_refused(tmp_path, base, transformers):
    theirs = transformers.AutoTokenizer.from_pretrained(base["model.init"])
    theirs.add_tokens(["<cat>", "<dog>"])
    theirs.save_pretrained(tmp_path / "more")
    (tmp_path / "a.txt").write_text("a <cat> and a cat " * 100)
    settings = base | {"data.tokenizer": tmp_path / "more", "optim.weight_decay": 0}
    with pytest.raises(ValueError, match="<cat>.*--lora.rank 0"):
        run(tmp_path / "lora", tmp_path / "a.txt", settings | {"lora.rank": 2})
    for stop in (2, None):
        run(tmp_path / "run", tmp_path / "a.txt", settings, stop)
    mean = weights_of(base["model.init"])["embed_tokens.weight"].mean(0)
    cat, dog = weights_of(tmp_path / "run")["embed_tokens.weight"][257:]
    torch.testing.assert_close(dog, mean)  # which never came up
    assert (cat - mean).abs().max() > 1e-3
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model").encode("<cat>") == [257]


def test_a_longer_context_starts_from_the_models_own_and_the_advice_for_it_works(tmp_path, text_file, base):
    settings = base | {"data.seq_len": 300, "train.steps": 2, "train.batch_size": 2, "lora.rank": 2}
    with pytest.raises(ValueError, match="past the model's context of 128") as caught:
        run(tmp_path / "run", text_file, settings)
    advice = str(caught.value).partition(" with ")[2].split()
    result = train.train(config.parse([*flags(tmp_path / "run", text_file, settings), *advice]))
    exported = json.loads((result / "config.json").read_text())
    assert exported["max_position_embeddings"] == 3 * 128
    assert exported["rope_scaling"].items() >= {"factor": 3, "original_max_position_embeddings": 128}.items()

    again = settings | {"model.init": result, "lora.rank": 0, "data.seq_len": 400, "train.batch_size": 1}
    with pytest.raises(ValueError, match="stretched 3 times already.*give 6"):
        run(tmp_path / "again", text_file, again | {"model.rope_scaling_factor": 2})
    with pytest.raises(ValueError, match="with --model.rope_scaling_factor 6$"):
        run(tmp_path / "again", text_file, again)
    run(tmp_path / "again", text_file, again | {"model.rope_scaling_factor": 6})
    exported = json.loads((tmp_path / "again/model/config.json").read_text())
    assert exported["max_position_embeddings"] == 6 * 128
    assert exported["rope_scaling"].items() >= {"factor": 6, "original_max_position_embeddings": 128}.items()


# Overfitting.

OVERFITTING = {"train.steps": 150, "optim.name": None, "optim.lr": None, "data.val_fraction": 0.3, "train.eval_rows": 0}


def test_a_run_that_overfits_hands_over_its_best_weights_and_still_resumes(tmp_path, capsys):
    (data := tmp_path / "small.txt").write_text(SAMPLE_TEXT[:1000], encoding="utf-8")
    rows = [row for row in run(tmp_path / "run", data, OVERFITTING) if "val_loss" in row]
    best = min(rows, key=lambda row: row["val_loss"])
    assert len(rows) == 10 and rows[-1]["val_loss"] > best["val_loss"] + 0.5
    assert f"best checkpoint, of step {best['step']}" in capsys.readouterr().err
    assert_same_weights(tmp_path / "run/model", tmp_path / f"run/checkpoints/step_{best['step']}")
    assert column(run(tmp_path / "run", data, OVERFITTING | {"train.steps": 152}), "step")[-3:] == [150, 151, 152]


def test_a_large_run_pays_for_no_save_at_a_validation(tmp_path, text_file, monkeypatch):
    (data := tmp_path / "small.txt").write_text(SAMPLE_TEXT[:1000], encoding="utf-8")
    monkeypatch.setattr("support.running.run_folder.CHEAP_TO_SAVE", 1000)
    settings = {"train.steps": 30, "train.keep_checkpoints": 9, "schedule.name": "constant"}
    assert len(column(run(tmp_path / "run", data, settings), "val_loss")) == 3
    assert steps_in(tmp_path / "run") == [30]


# No sound step is lost.


def test_a_run_saves_at_least_every_30_minutes(tmp_path, text_file, monkeypatch):
    clock = [0.0]
    get_batch = train.get_batch
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(train, "get_batch", lambda *given: clock.__setitem__(0, clock[0] + 7 * 60) or get_batch(*given))
    run(tmp_path, text_file, {"train.steps": 13, "train.keep_checkpoints": 9, "schedule.name": "constant"})
    assert steps_in(tmp_path) == [4, 8, 12, 13]


def test_a_bad_gradient_loses_no_step_and_does_not_trap_the_run(tmp_path, text_file, monkeypatch):
    def spoil(run):
        hook = run.model.norm.weight.register_hook(lambda gradient: hook.remove() or gradient * math.inf)

    before_step(monkeypatch, 4, spoil)
    with pytest.raises(ValueError, match="not finite at step 4.*goes on after step 4"):
        run(tmp_path, text_file)
    assert steps_in(tmp_path) == [3, 4]
    assert column(run(tmp_path, text_file), "step") == [1, 2, 3, 4, 5, 6]
    assert all(weight.isfinite().all() for weight in weights_of(tmp_path).values())


def test_when_one_rank_finds_a_file_changed_all_save_and_stop(tmp_path, text_file):
    on_ranks(2, [["file_changes_on_rank_1", tmp_path / "run", text_file]])
    assert all("a.bin has changed" in (tmp_path / f"run.{rank}").read_text() for rank in (0, 1))
    assert steps_in(tmp_path / "run") == [2]


def test_a_token_file_that_is_written_again_stops_the_run_after_a_save(tmp_path, monkeypatch):
    ids = np.frombuffer(SAMPLE_TEXT.encode(), np.uint8)
    np.save(tmp_path / "ids.npy", ids)
    before_step(monkeypatch, 3, lambda _: np.save(tmp_path / "ids.npy", ids[::-1]))
    with pytest.raises(ValueError, match="ids.npy"):
        run(tmp_path / "run", tmp_path / "ids.npy")
    assert steps_in(tmp_path / "run") == [2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_folder_that_is_renamed_while_it_trains_stays_one_run(tmp_path, text_file, monkeypatch):
    before_step(monkeypatch, 5, lambda _: (tmp_path / "a").rename(tmp_path / "b"))
    run(tmp_path / "a", text_file)
    assert os.listdir(tmp_path) == ["b"] and (tmp_path / "b/model").exists() and len(rows_of(tmp_path / "b")) == 6


def test_a_folder_that_has_vanished_is_not_made_anew(tmp_path, text_file, monkeypatch):
    before_step(monkeypatch, 5, lambda _: shutil.rmtree(tmp_path / "a"))
    with pytest.raises(OSError, match="could not save"):
        run(tmp_path / "a", text_file)
    assert not os.listdir(tmp_path)


def test_a_copy_without_links_trains_on_by_its_own_config_with_the_right_best(tmp_path, text_file):
    run(tmp_path / "a", text_file, {"schedule.name": "constant"})
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=False)
    train.train(config.parse([f"--config={tmp_path}/b/config.toml", "--train.steps=12"]))
    assert (tmp_path / "b/checkpoints/best").resolve().name == "step_12" and steps_in(tmp_path / "a") == [6]


def test_a_save_reads_no_earlier_manifest(tmp_path, text_file, monkeypatch):
    reads = []
    read = checkpoint.read_manifest
    monkeypatch.setattr(checkpoint, "read_manifest", lambda folder: reads.append(folder) or read(folder))
    run(tmp_path, text_file, {"train.keep_every": 1})
    assert len(steps_in(tmp_path)) == 6 and len(reads) <= 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_time_limit_counts_from_the_start_of_torchrun():
    child = "import time; from support.running.coordination import job_began as f; print(time.monotonic() - f())"
    began = time.monotonic()
    script = f"sleep 2; {sys.executable} -c '{child}'; true"
    age = subprocess.check_output(["sh", "-c", script], cwd=ROOT, env=os.environ | {"TORCHELASTIC_RUN_ID": "1"})
    assert 2 < float(age) < time.monotonic() - began + 0.1


def test_the_documented_torchrun_command_outlives_its_terminal(tmp_path, text_file):
    (option,) = set(re.findall(r"--signals-to-handle \S+", (ROOT / "docs/gpus.md").read_text(encoding="utf-8")))
    words = command("train.py", *flags(tmp_path, text_file, {"train.steps": 30}), ranks=1)
    process = subprocess.Popen(["nohup", *words[:3], *option.split(), *words[3:]], stdout=subprocess.DEVNULL)
    while not rows_of(tmp_path):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 0 and (tmp_path / "model").exists()


def test_a_full_disk_and_an_odd_path_end_in_one_message_that_is_text(tmp_path, text_file):
    result = cli("train.py", *flags(tmp_path / "run\x1b[2J", text_file), largest_file=200_000 // 100)
    assert result.returncode == 2 and "\x1b" not in result.stderr and "Traceback" not in result.stderr


# Privacy.


def test_a_private_run_shows_nothing_that_tells_two_data_sets_apart(tmp_path, monkeypatch, capsys):
    def shown(name, secret):
        monkeypatch.chdir(tmp_path)
        rows = [{"prompt": f"Guest {i}?", "completion": "Left." if i else secret} for i in range(8)]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        logged = run("run", "rows.jsonl", AUTO | {"privacy.epsilon": 8, "train.steps": None, "train.tokens": 40_000})
        folder = (tmp_path / "run").rename(name)
        manifests = [checkpoint.read_manifest(path) | {"checksums": 0} for path in checkpoint.find_all(folder)]
        configs = [(folder / file).read_text() for file in ("config.toml", "model/config.json")]
        return logged, manifests, configs, capsys.readouterr()

    assert shown("a", "Stayed for the night. " * 200) == shown("b", "Ran.")


def test_a_private_run_saves_what_it_shows_and_never_takes_a_shown_step_again(tmp_path, text_file):
    data = write_examples(tmp_path / "rows.jsonl")
    settings = {"privacy.epsilon": 8, "data.seq_len": 64, "train.sample_tokens": 1, "train.sample_every": 2}
    run(tmp_path / "run", data, settings | {"train.keep_checkpoints": 9}, stop_after=5)
    assert steps_in(tmp_path / "run") == [2, 3, 4, 5]
    (tmp_path / "run/checkpoints/step_5/.metadata").unlink()
    assert column(run(tmp_path / "run", data, settings), "step") == [1, 2, 3, 4, 5, 6]
    assert not (tmp_path / "run/metrics.undone.jsonl").exists()
    data.write_text(data.read_text().replace("a", "b"))
    with pytest.raises(ValueError, match="the training data has changed"):
        run(tmp_path / "run", data, settings)
    (tmp_path / "run/private_data.json").unlink()
    with pytest.raises(OSError, match="private_data.json"):
        run(tmp_path / "run", data, settings)


def test_a_private_run_that_is_planned_in_tokens_keeps_its_length_through_resumes(tmp_path):
    data = write_examples(tmp_path / "rows.jsonl")
    settings = {"privacy.epsilon": 8, "data.seq_len": 64, "train.batch_size": 4, "train.steps": None}
    settings |= {"train.tokens": 7 * 4 * 64}
    for step in (2, 3):
        run(tmp_path / "run", data, settings, stop_after=step)
    assert cli("train.py", "--config", tmp_path / "run/config.toml").returncode == 0
    assert steps_in(tmp_path / "run")[-1] == 7


def test_delta_follows_the_count_of_examples(tmp_path):
    (data := tmp_path / "rows.jsonl").write_text(
        "".join(f'{{"input_ids": [{i // 200}, {i % 200}]}}\n' for i in range(20_000))
    )
    settings = {"privacy.noise_multiplier": 1, "train.steps": 1}
    with pytest.raises(ValueError, match="would give examples away"):
        run(tmp_path / "run", data, settings | {"privacy.delta": 1e-4})
    run(tmp_path / "run", data, settings)
    assert "delta = 5e-06" in (tmp_path / "run/config.toml").read_text()


@pytest.mark.parametrize("dim", [32, 320])
def test_a_parameter_that_two_layers_share_is_refused_and_not_untied(tmp_path, text_file, monkeypatch, dim):
    construct = model.Llama.__init__

    def tied(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.lm_head.weight = self.embed_tokens.weight

    monkeypatch.setattr(model.Llama, "__init__", tied)
    with pytest.raises(ValueError, match="lm_head.weight and embed_tokens.weight are one parameter"):
        run(tmp_path / "run", text_file, {"model.dim": dim})
