"""The host's own time for a step of fineweb-124m.toml: python benchmarks/host_time.py

This process is rank 0 of 8, and the other ranks are faked. The model has all its tensors, but is so narrow that
computing takes no time, and what is left is Python and torch's dispatch.
"""

import tempfile
import time
from itertools import pairwise
from unittest import mock

import numpy as np
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from harness import our_run, table

# isort: split
import train
from optim import grad_of, local

SETTINGS = {
    "config": "fineweb-124m",
    "model.dim": 8,
    "model.n_heads": 2,
    "model.n_kv_heads": 2,
    "model.ffn_dim": 16,
    "model.vocab_size": 320,
    "data.tokenizer": "bytes",
    "data.token_dtype": "uint16",
    "data.seq_len": 4,
    "train.recipe": "auto",
    "train.compile": False,
    "train.dtype": "fp32",
    "train.device": "cpu",
    "optim.clip": 1e-3,
}
PARTS = ("the batch", "the norm, the clip and Muon", "those two together", "forward and backward, eager")
ROUNDS = 5
STEPS = 20  # in a round


def time_step(run: train.Run, step: int) -> list[float]:
    """The milliseconds of each of PARTS."""
    get_batch = train.get_batch
    clip_gradients = train.clip_gradients
    times = []

    def get_batch_timed(run: train.Run, step: int) -> train.StepBatch:
        batch = get_batch(run, step)
        times.append(time.perf_counter())
        return batch

    def clip_gradients_timed(run: train.Run, max_norm: float) -> torch.Tensor:
        times.append(time.perf_counter())
        for p in run.model.parameters():  # the faked ranks leave rubbish in these
            grad_of(p).normal_()
            local(p.detach()).fill_(0.1)
        times.append(time.perf_counter())
        return clip_gradients(run, max_norm)

    with mock.patch.multiple(train, get_batch=get_batch_timed, clip_gradients=clip_gradients_timed):
        times.append(time.perf_counter())
        train.train_step(run, step)
        times.append(time.perf_counter())
    batch, passes, _rubbish, update = (1000 * (end - start) for start, end in pairwise(times))
    return [batch, update, batch + update, passes]


def main() -> None:
    torch.set_num_threads(1)
    torch.Tensor.is_cpu = False  # type: ignore[assignment]  # so that a GPU's branches are taken
    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    with tempfile.TemporaryDirectory() as folder:
        files = {"data.train": f"{folder}/train.bin", "data.val": f"{folder}/val.bin"}
        ids = np.random.default_rng(0).integers(256, size=4 * 10**7, dtype=np.uint16)  # as many sequences as FineWeb
        ids.tofile(files["data.train"])
        np.arange(256, dtype=np.uint16).tofile(files["data.val"])
        run = our_run(SETTINGS | files, train.World(torch.device("cpu"), rank=0, size=8))
        times = np.array([time_step(run, step) for step in range(1, ROUNDS * STEPS + 1)])

    fastest = times.reshape(ROUNDS, STEPS, len(PARTS)).min(axis=1)  # of each round
    rows = [
        [part, f"{np.median(rounds):.1f}", f"{rounds.min():.1f} to {rounds.max():.1f}"]
        for part, rounds in zip(PARTS, fastest.T, strict=True)
    ]
    table(["", "ms a step", "over the rounds"], *rows)


if __name__ == "__main__":
    main()
