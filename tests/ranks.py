"""Jobs that `helpers.on_ranks` runs in every process of a torchrun launch."""

import datetime
import json
import sys

import torch
import torch.distributed as dist

import train
from data import IGNORE
from privacy import PrivateGradient

from helpers import run, set_up


def run_afresh(folder, data, settings):
    """An unbroken run, and one that is stopped and resumed. Code compiled for other models would fill the cache."""
    print(folder, file=sys.stderr)
    torch.compiler.reset()
    if not settings["privacy.epsilon"]:
        run(f"{folder}/whole", data, settings)
    for stop in (1, None):
        run(f"{folder}/resumed", data, settings, stop)


def uneven_targets(ready, counts):
    """Make the batch one row for each count, with only that many targets in it."""
    whole = ready.train_data

    class Uneven:
        def batch(self, rows):
            inputs, targets = whole.batch(rows)
            for i, row in enumerate(rows):
                targets[i, 0 if row is None else counts[row] :] = IGNORE
            return inputs, targets

    ready.train_data, world = Uneven(), ready.world
    parts = train.micro_batches(range(len(counts)), ready.config.train.micro_batch_size, world.rank, world.size)
    return train.Batch(1, parts, 0, sum(counts))


def gradients(out, data, settings, counts):
    ready = set_up(data, settings, train.World.find("cpu"))
    train.backward(ready, uneven_targets(ready, counts))
    whole = {name: p.grad.full_tensor() for name, p in ready.model.named_parameters()}
    if dist.get_rank() == 0:
        torch.save(whole, out)


def hessian(out, data, settings):
    ready = set_up(data, settings, train.World.find("cpu"))
    train.choose_step(ready)(train.get_batch(ready, 1))
    whole = ready.optimizer.state[ready.model.lm_head.weight]["h"].full_tensor()
    if dist.get_rank() == 0:
        torch.save(whole, out)


def private_noise(out):
    private = PrivateGradient(layer := torch.nn.Linear(500, 400), 1000, 10, clip=0.5, noise_multiplier=3)
    if dist.get_rank() == 0:
        private.add_example(layer(torch.ones(500)).sum())
    private.finish()
    torch.save(layer.weight.grad, f"{out}{dist.get_rank()}")


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    for name, *arguments in json.loads(sys.argv[1]):
        globals()[name](*arguments)
        dist.barrier()
    dist.destroy_process_group()
