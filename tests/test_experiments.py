"""What a run tells of itself: its source, its spikes, its FLOPs and its diagnostics; and the dials of a ladder."""

import json
import math

import pytest
import torch

import config
import train
from convert_weights import load_model
from data import step_rows
from support.running import code_copy
from support.running.diagnostics import LargestAttentionLogit

from helpers import (
    FROM_INIT,
    ROOT,
    as_transformers,
    before_step,
    column,
    gradients_of,
    on_ranks,
    resolved,
    rows_of,
    run,
    set_up,
    stepper,
    write_examples,
)


def test_a_run_keeps_its_source_and_names_the_files_that_differ_later(tmp_path, text_file, monkeypatch, capsys):
    run(tmp_path, text_file, stop_after=2)
    assert (tmp_path / "code/loss.py").read_bytes() == (ROOT / "loss.py").read_bytes()
    assert json.loads((tmp_path / "code/about.json").read_text())["torch"] == torch.__version__
    run(tmp_path, text_file, stop_after=3)
    assert "other code" not in capsys.readouterr().err

    with monkeypatch.context() as patch:
        patch.setitem(code_copy.SOURCES, "loss.py", b"raise SystemExit('imported')")
        run(tmp_path, text_file)
    assert f"differ from {tmp_path}/code: loss.py\n" in capsys.readouterr().err
    run(tmp_path, text_file)
    said = capsys.readouterr().err
    assert "has finished" in said and f"differ from {tmp_path}/code_after_step_3: loss.py\n" in said


def test_a_runs_source_is_never_its_data(tmp_path, text_file):
    (tmp_path / "a.txt").write_bytes(text_file.read_bytes())
    run(tmp_path, tmp_path, stop_after=2)
    assert column(run(tmp_path, tmp_path), "step") == [1, 2, 3, 4, 5, 6]


def test_a_spike_between_two_records_shows_and_flops_add_up(tmp_path, text_file, monkeypatch):
    def spike(run):
        hook = run.model.norm.register_forward_hook(lambda _module, _inputs, output: hook.remove() or 3000 * output)

    before_step(monkeypatch, 2, spike)
    every = column(run(tmp_path / "every", text_file))
    first, second = run(tmp_path / "some", text_file, {"train.log_every": 3})
    assert (first["loss_max"], second["loss_max"]) == (every[1], max(every[3:])) and every[1] > 2 * every[2]
    matrices = 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 128 * 32) + 257 * 32
    assert second["flops"] == 6 * 8 * 16 * (6 * matrices + 12 * 2 * 32 * 16)


@pytest.mark.parametrize("extra", [{}, {"optim.in_backward": True}, {"optim.name": "muon"}])
def test_diagnostics_are_the_rms_of_each_weight_gradient_and_update(text_file, extra):
    settings = {"optim.clip": 0} | extra
    plain = set_up(text_file, settings)
    gradients, _ = gradients_of(plain)
    ready = set_up(text_file, settings | {"train.diagnostics": True})
    metrics = stepper(ready)(1)
    for name, after in ready.model.named_parameters():
        update = after - plain.model.get_parameter(name)
        for kind, tensor in {"weight": after, "grad": gradients[name], "update": update}.items():
            assert metrics[f"{kind}_rms/{name}"] == pytest.approx(tensor.square().mean().sqrt().item(), rel=1e-4)


def test_the_largest_attention_logit_is_that_of_transformers(text_file, transformers):
    ready = set_up(text_file, {"train.diagnostics": True})
    logged = stepper(ready)(1)["max_attention_logit"]
    largest = []

    def attention(module, q, k, v, *_, scaling, **__):
        k, v = (x.repeat_interleave(module.num_key_value_groups, dim=1) for x in (k, v))
        scores = (q @ k.mT * scaling).masked_fill(torch.ones(16, 16).triu(1).bool(), -math.inf)
        largest.append(scores.max().item())
        return (scores.softmax(-1) @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("watched", attention)
    theirs = as_transformers(ready.model)
    theirs.set_attn_implementation("watched")
    theirs(torch.from_numpy(ready.plan.train.batch(step_rows(ready.plan.train, 0, 8, 0)[:1])[0]))
    assert len(largest) == 2 and logged == pytest.approx(max(largest), rel=1e-5)


def test_diagnostics_change_no_loss_and_are_the_same_when_sharded(tmp_path, text_file):
    settings = {"train.diagnostics": True, "train.log_every": 2, "optim.name": "muon", "model.ffn_dim": 33}
    one = run(tmp_path / "one", text_file, settings)
    assert column(one) == column(run(tmp_path / "off", text_file, settings | {"train.diagnostics": False}))
    on_ranks(2, [["run", tmp_path / str(size), text_file, settings | {"train.shard_size": size}] for size in (1, 2)])
    keys = [key for key in one[-1] if "_rms/" in key or key == "max_attention_logit"]
    assert len(keys) == 1 + 3 * len(list(load_model(tmp_path / "one")[0].parameters()))
    for size in "12":
        last = rows_of(tmp_path / size)[-1]
        assert [last[key] for key in keys] == pytest.approx([one[-1][key] for key in keys], rel=2e-3)


def test_a_private_run_logs_none_of_them(tmp_path):
    settings = {"privacy.epsilon": 8, "data.seq_len": 64, "train.diagnostics": True}
    rows = run(tmp_path / "run", write_examples(tmp_path / "rows.jsonl"), settings)
    assert {key for row in rows for key in row} == {"step", "lr", "epsilon", "version"}


def test_one_number_sets_the_size_and_one_the_length(text_file):
    settings = FROM_INIT | {"model.depth": 3, "train.steps": None, "train.tokens_per_parameter": 2}
    chosen, plan = resolved(text_file, settings)
    sizes = plan.model_config
    assert (sizes.n_layers, sizes.dim, sizes.n_heads, sizes.head_dim) == (3, 192, 3, 64)
    parameters = sum(p.numel() for p in train.model_on_meta(chosen, sizes, torch.device("cpu")).parameters())
    assert chosen.train.steps == math.ceil(2 * parameters / (8 * 16))


def test_typed_dials_replace_the_sizes_and_the_length_of_a_file():
    given = config.parse(["--config=tiny", "--model.depth=2", "--train.tokens_per_parameter=20"])
    assert (given.model.dim, given.model.n_kv_heads, given.train.steps) == (None, None, None)


def test_the_largest_attention_logit_follows_an_edit_of_attention():
    q = k = torch.ones(1, 1, 3, 4)
    with LargestAttentionLogit(q.device) as scaled:
        torch.nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True, scale=1 / 4)
    with LargestAttentionLogit(q.device) as written_out:
        torch.nn.functional.softmax(q @ k.mT, dim=-1)
    assert (scaled.value, written_out.value) == (1, 4)
