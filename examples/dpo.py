"""Direct preference optimization, DPO (arXiv 2305.18290): learn from pairs of a better and a worse answer.

    python examples/dpo.py --model.init runs/chat --data.train pairs.jsonl [--beta 0.1] [--section.key VALUE ...]

A row has a `prompt`, a `chosen` answer and a `rejected` one, as texts or as turns.

The idea. RLHF fits a reward to the pairs, and then trains the model to earn it while staying near a reference model.
But the best model for a reward r is p(y|x) ∝ p_ref(y|x) · exp(r(x, y) / β). So any model implies a reward,

    r(x, y) = β · log( p(y|x) / p_ref(y|x) )

up to a term that is the same for all answers y to a prompt x. Fitting that reward to the pairs trains the model itself:

    margin = r(x, chosen) - r(x, rejected)
    loss = -log sigmoid(margin)

The reference is model.init, which the run starts from. So each margin starts at 0, and the loss at log 2.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from config import Config, key
from data import Data, evenly_spaced, micro_batches, step_rows
from support.running.messages import clear_errors, say
from support.running.method import check_post_training, parse_flags
from support.running.monitor import Metrics
from train import Method, Run, accumulating, as_micro_batch, clip_gradients, eval_mode, get_batch, train


@dataclass
class DPO(Method):
    answer_fields = ("chosen", "rejected")  # so a batch has two sequences for each row, in this order
    lr_factor = 0.1  # of SFT's learning rate: 2e-6 for a model of 100M weights or more, where the paper has 1e-6

    beta: float = key(0.1, "a larger one keeps the model nearer to its reference", least=1e-9)

    def margins(self, log_probs: Tensor, reference: Tensor) -> Tensor:
        """Both are (pairs, 2): log p(chosen | prompt) and log p(rejected | prompt)."""
        rewards = self.beta * (log_probs - reference)
        return rewards[:, 0] - rewards[:, 1]

    def start(self, run: Run) -> None:
        """All that the loss needs of the reference is two numbers for each pair. So no second model is kept."""
        settings = run.config.train
        batches = (
            step_rows(run.plan.train, step, settings.batch_size, settings.seed, run.config.data.shuffle)
            for step in range(settings.steps)
        )
        train_rows = sorted({row for rows in batches for row in rows})
        self.val_rows = evenly_spaced(run.plan.val, settings.eval_rows)

        say(f"Scoring {len(train_rows) + len(self.val_rows):,} pairs with the reference model.")
        self.reference = score_pairs(run, run.plan.train, train_rows)
        self.val_reference = score_pairs(run, run.plan.val, self.val_rows)

    def step(self, run: Run, step: int) -> Metrics:
        world = run.world
        batch = get_batch(run, step)
        pairs_per_rank = run.config.train.batch_size / world.size
        totals = torch.zeros(3, device=world.device)
        for micro_batch in accumulating(run, batch):
            rows = [row for row in micro_batch.rows if row is not None]  # any rows of padding come last
            log_probs = micro_batch.log_probs(run.model).view(-1, 2)[: len(rows)]
            margins = self.margins(log_probs, self.reference[rows])
            losses = -F.logsigmoid(margins)
            (losses.sum() / pairs_per_rank).backward()  # the mean over the batch, once FSDP has averaged over the ranks
            totals += torch.stack([losses, margins, margins > 0]).detach().sum(dim=1)
        grad_norm = clip_gradients(run, run.config.optim.clip)
        run.optimizer.step()
        run.optimizer.zero_grad()
        loss, margin, wins = world.mean(totals / pairs_per_rank)
        return {"loss": loss, "margin": margin, "wins": wins, "grad_norm": grad_norm, "tokens": batch.token_count}

    def validate(self, run: Run) -> dict[str, float]:
        log_probs = score_pairs(run, run.plan.val, self.val_rows)
        margins = self.margins(log_probs, self.val_reference)[self.val_rows]
        scores = {"val_loss": -F.logsigmoid(margins), "val_margin": margins, "val_wins": (margins > 0).float()}
        return {name: values.mean().item() for name, values in scores.items()}

    def check(self, config: Config) -> None:
        check_post_training(self, config)


@torch.no_grad()
def score_pairs(run: Run, data: Data, rows: list[int]) -> Tensor:
    """(len(data), 2): the log-probabilities of both answers of these rows, and 0 for any other row."""
    world = run.world
    table = torch.zeros(len(data), 2, device=world.device)
    if not rows:
        return table
    with eval_mode(run):
        for some_rows in micro_batches(rows, run.config.rows_at_once(world.size), world.rank, world.size):
            log_probs = as_micro_batch(run, some_rows, *data.batch(some_rows)).log_probs(run.model).view(-1, 2)
            real_rows = [row for row in some_rows if row is not None]
            table[real_rows] = log_probs[: len(real_rows)]
    return world.sum(table)  # each rank has filled in its share


if __name__ == "__main__":
    with clear_errors():
        train(*parse_flags(DPO))
