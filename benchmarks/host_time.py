"""The host's own time for a step of fineweb-124m.toml: python benchmarks/host_time.py [OTHER_CHECKOUT]

This process is rank 0 of 8, and the other ranks are make-believe. The model has all its tensors, but is so narrow that
computing takes no time, and what is left is Python and torch's dispatch. Each checkout runs its own config, in turns.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
NARROW = {"model.dim": 8, "model.n_heads": 2, "model.n_kv_heads": 2, "model.ffn_dim": 16, "model.vocab_size": 320}
SETTINGS: dict[str, Any] = NARROW | {"data.tokenizer": "bytes", "data.token_dtype": "uint16", "data.seq_len": 4}
SETTINGS |= {"train.compile": False, "train.dtype": "fp32", "train.device": "cpu", "optim.clip": 1e-3}
PARTS = ("the batch", "the norm, the clip and Muon", "those two together", "forward and backward, eager")
STEPS = 20


def serve(checkout: str, shard: str) -> None:
    """For each line of stdin, take some steps, and print the least milliseconds of each part."""
    sys.path[:0] = [f"{checkout}/benchmarks", checkout]
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    import config
    import train

    from harness import our_run

    trainer: Any = train  # of either checkout
    torch.set_num_threads(1)
    torch.Tensor.is_cpu = False  # type: ignore[assignment]  # so that a GPU's branches are taken
    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    settings = SETTINGS | {"config": f"{checkout}/configs/fineweb-124m.toml", "data.train": shard}
    settings |= {"train.recipe": "auto"} if hasattr(config.Config().train, "recipe") else {}
    run = our_run(settings | {"data.val": f"{shard}.val.bin"}, trainer.World(torch.device("cpu"), 0, 8))
    spent: dict[str, float] = {}

    def timed(name: str) -> None:
        function = getattr(trainer, name)

        def call(*args: Any) -> Any:
            began = time.perf_counter()
            result = function(*args)
            spent[name] += 1000 * (time.perf_counter() - began)
            return result

        setattr(trainer, name, call)

    def backward(*args: Any) -> torch.Tensor:
        """The make-believe ranks leave rubbish in the gradients."""
        passes(*args)
        for p in run.model.parameters():
            p.grad.to_local().normal_()
            p.detach().to_local().fill_(0.1)
        return torch.ones(())

    passes, trainer.backward = trainer.backward, backward
    names = ["get_batch", "load_rows", "backward", "ordinary_step"]
    for name in names:
        timed(name)
    for _ in sys.stdin:
        rows = []
        for step in range(2, 2 + STEPS):
            spent.update(dict.fromkeys(names, 0.0))
            trainer.ordinary_step(run, trainer.get_batch(run, step))
            batch = spent["get_batch"] + spent["load_rows"]
            rest = spent["ordinary_step"] - spent["backward"]
            rows.append([batch, rest, batch + rest, spent["backward"] - spent["load_rows"]])
        print(json.dumps(np.min(rows, axis=0).tolist()), flush=True)


def main(*others: str) -> None:
    from harness import table

    with tempfile.TemporaryDirectory() as folder:
        shard = f"{folder}/ids.bin"
        np.random.default_rng(0).integers(256, size=4 * 10**7, dtype=np.uint16).tofile(shard)  # as many rows as FineWeb
        np.arange(256, dtype=np.uint16).tofile(f"{shard}.val.bin")
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        checkouts = [str(Path(checkout).resolve()) for checkout in (ROOT, *others)]
        servers: Any = [subprocess.Popen([sys.executable, __file__, "--serve", c, shard], **pipes) for c in checkouts]
        rounds = np.zeros((5, len(servers), len(PARTS)))
        for turn, number in np.ndindex(rounds.shape[:2]):
            print(file=servers[number].stdin)
            rounds[turn, number] = json.loads(servers[number].stdout.readline())
        for server in servers:
            server.communicate()
    lines = []
    for part, times in zip(PARTS, rounds.T, strict=True):
        ratios = times[0] / times[-1]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        lines.append([part, *(f"{median(own):.1f}" for own in times), spread])
    table(["ms a step", "this checkout", *others, "ratio"], *lines)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main(*sys.argv[1:])
