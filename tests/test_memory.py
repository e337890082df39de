import re

import pytest
import torch

import config
import memory
import train

from helpers import ROOT, flags, set_up


def dry_run(capsys, *arguments):
    train.dry_run(config.parse([*map(str, arguments)]))
    found = re.findall(r"  (\w[\w, ]*?) +([\d,]+) MB", capsys.readouterr().out)
    return {name: int(size.replace(",", "")) for name, size in found}


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_every_shipped_config_has_a_dry_run(capsys, path):
    ranks = 64 if "64 GPUs" in path.read_text() else 8 if "torchrun" in path.read_text() else 1
    sizes = dry_run(capsys, "--config", path, "--train.device=cuda", f"--train.dry_run_ranks={ranks}")
    assert sizes["weights"] < sizes["peak"] < (24 if "24 GB" in path.read_text() else 80) * 1024


def test_llama_3_70b_on_64_ranks_takes_16_bytes_a_weight(capsys):
    sizes = dry_run(capsys, "--data.train=x", "--model.preset=llama3-70b", "--train.dry_run_ranks=64")
    share = 70_553_706_496 / 64 / 2**20
    assert [sizes[key] for key in ("weights", "gradients", "optimizer")] == pytest.approx(
        [4 * share, 4 * share, 8 * share], abs=1
    )


@pytest.mark.parametrize("name", ["adamw", "adamw8bit", "muon", "sophia", "torch.optim.SGD"])
def test_the_estimate_of_the_state_is_what_a_step_allocates(text_file, name):
    ready = set_up(text_file, {"optim.name": name, "model.dim": 128})
    train.choose_step(ready)(train.get_batch(ready, 1))
    real = sum(t.nbytes for state in ready.optimizer.state.values() for t in state.values() if torch.is_tensor(t))
    parts = memory.estimate(
        ready.config, ready.model, ready.world.device, 1, lambda g: train.make_optimizer(ready.config, g)
    )
    assert parts["optimizer"] == pytest.approx(real, rel=0.01)


def test_running_out_of_memory_ends_with_the_settings_that_are_still_off():
    settings = config.parse(flags("unused", "unused", {"train.activation_checkpointing": True}))
    with (
        pytest.raises(MemoryError, match="micro_batch_size 4\n.*adamw8bit") as caught,
        memory.advice_when_out(settings),
    ):
        torch.empty(2**60, dtype=torch.uint8)
    assert "activation_checkpointing" not in str(caught.value)
