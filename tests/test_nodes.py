"""Runs that are too large to make: two nodes on loopback, and the big configs on fake tensors."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed import device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import config
import train
from convert_weights import load_model
from support.running.resolve import resolve

from helpers import ROOT, column, command, flags, launch, rows_of, run

pytestmark = pytest.mark.exhaustive


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker in /proc")
def test_two_nodes_resume_after_a_worker_is_killed(tmp_path, text_file):
    settings = {"train.steps": 40, "train.checkpoint_every": 5}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = f"-m torch.distributed.run --nnodes 2 --nproc_per_node 1 --max_restarts 3 --rdzv_backend c10d --rdzv_id 1 --rdzv_endpoint 127.0.0.1:{port} --local_addr 127.0.0.1"  # noqa: E501
    arguments = [sys.executable, *launch.split(), ROOT / "train.py", *flags(tmp_path / "run", text_file, settings)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with (tmp_path / "log").open("w") as log:
        agents = [subprocess.Popen(arguments, stderr=log, env=environment) for _ in "ab"]
    try:
        while len(rows_of(tmp_path / "run")) < 8:
            assert all(agent.poll() is None for agent in agents), (tmp_path / "log").read_text()
            time.sleep(0.01)
        (worker,) = Path(f"/proc/{agents[1].pid}/task/{agents[1].pid}/children").read_text().split()
        os.kill(int(worker), signal.SIGKILL)
        assert [agent.wait(150) for agent in agents] == [0, 0], (tmp_path / "log").read_text()
    finally:
        for agent in agents:
            agent.terminate()
    assert "Resuming" in (tmp_path / "log").read_text()
    expected = column(run(tmp_path / "alone", text_file, settings))
    assert column(rows_of(tmp_path / "run")) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "ranks", "weights"),
    [
        ("llama3-8b", 8, 8_030_261_248),
        ("llama3-8b", 64, 8_030_261_248),
        ("llama3-70b", 8, 70_553_706_496),
        ("llama3-70b", 64, 70_553_706_496),
    ],
)
def test_a_step_of_a_big_config_traces_on_fake_tensors(tmp_path, monkeypatch, name, ranks, weights):
    (tmp_path / "ids.jsonl").write_text(f"{json.dumps({'token_ids': [1] * 8193})}\n" * ranks)
    world = train.World(torch.device("cpu"), 0, ranks)
    words = ["--config", name, f"--train.batch_size={ranks}", "--train.compile=false", "--data.val_fraction=0"]
    given = config.parse([*words, f"--data.train={tmp_path}/ids.jsonl"])
    settings, plan = resolve(given, None, ranks, world.device, train.Method())
    shapes = train.model_on_meta(settings, plan.model_config, world.device)
    # Fake tensors have no values, so take the branches of a GPU, which never look at any.
    monkeypatch.setattr(FakeTensor, "is_cpu", False, raising=False)
    monkeypatch.setattr("loss.LOGITS_PER_CHUNK", {"cpu": 2**28})
    monkeypatch.setattr(world, "on_any_rank", lambda *flags: flags)
    monkeypatch.setattr(train, "model_on_meta", lambda *_: shapes)
    monkeypatch.setattr(train.weights, "initialize", lambda *_: None)
    monkeypatch.setattr(train.memory, "check_fits", lambda *_: None)  # no machine here holds it
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        mesh = device_mesh.init_device_mesh("cpu", (1, ranks), mesh_dim_names=("replicate", "shard"))  # needs values
        monkeypatch.setattr(device_mesh, "init_device_mesh", lambda *_, **__: mesh)
        with FakeTensorMode(allow_non_fake_inputs=True):
            ready = train.set_up(settings, plan, world)
            train.train_step(ready, 1)
    finally:
        dist.destroy_process_group()
    parameters = list(ready.model.parameters())
    assert sum(p.to_local().numel() for p in parameters) == weights / ranks
    assert all(ready.optimizer.state[p]["exp_avg"].to_local().shape == p.to_local().shape for p in parameters)
    assert all(p.grad is None and p.dtype == torch.float32 for p in parameters)


def test_the_8b_config_in_small_stops_on_8_ranks_resumes_on_4_and_opens_in_transformers(
    tmp_path, text_file, llama3_file, transformers
):
    sizes = "--model.dim 32 --model.n_layers 2 --model.n_heads 4 --model.n_kv_heads 1 --model.ffn_dim 112"
    sizes += " --data.seq_len 16 --train.batch_size 16 --train.steps 8 --schedule.warmup 2 --train.sample_tokens 2"
    arguments = ["--config", "llama3-8b", *sizes.split(), "--data.train", text_file, "--data.tokenizer", llama3_file]
    arguments += ["--train.log_every", 1, "--train.compile"]
    with (tmp_path / "log").open("w") as log:
        line = command("train.py", *arguments, "true", "--train.out_dir", tmp_path / "run", ranks=8)
        process = subprocess.Popen(line, stderr=log, env=os.environ | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "300"})
    while len(rows_of(tmp_path / "run")) < 2:
        assert process.poll() is None, (tmp_path / "log").read_text()
        time.sleep(0.05)
    process.terminate()
    process.wait(400)
    said = (tmp_path / "log").read_text()
    assert "8 × " in said and "bfloat16 compute, compiled" in said and "Stopped and saved" in said, said
    resumed = launch("train.py", *arguments, "true", "--train.out_dir", tmp_path / "run", ranks=4)
    assert resumed.returncode == 0 and "Resuming" in resumed.stderr, resumed.stderr

    train.train(config.parse([*map(str, arguments), "false", f"--train.out_dir={tmp_path}/alone"]))
    assert column(rows_of(tmp_path / "run")) == pytest.approx(column(rows_of(tmp_path / "alone")), abs=0.01)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")("The end", return_tensors="pt").input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    model, tokenizer = load_model(tmp_path / "run", device="cpu")
    assert ids[0].tolist() == [128000, *tokenizer.encode("The end")]
    torch.testing.assert_close(model(ids), theirs(ids).logits, atol=1e-4, rtol=0)
