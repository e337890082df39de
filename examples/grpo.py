"""Group relative policy optimization, GRPO (arXiv 2402.03300): learn from rewards for the model's own answers.

    python examples/grpo.py --model.init runs/chat --data.train questions.jsonl [--section.key VALUE ...]

A row has a prompt and its right answer, as for SFT. The model never sees that answer: only `reward` does.

The idea. Sample a group of completions for each prompt. Make those that earn more than their group likelier, and the
others less likely. The group's mean is the baseline, for which PPO would train a second network.

    advantage = (reward - the group's mean) / the group's standard deviation
    loss = -advantage · (the mean over the completion's tokens of log p(token))

Two parts of the paper are left out. It may take several steps on one sample, and clips the ratio of new to old
probabilities; with one step that ratio is 1, and its gradient is that of log p. And it adds a KL penalty, which needs a
reference model.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from config import Config, key
from data import IGNORE, NO_EXAMPLE, Data, Rows, batch_of, evenly_spaced, micro_batches, parts_of
from evaluate import checked_pattern
from generate import complete, make_sampler
from model import blocks_of
from support.reading.answers import compared_part
from support.reading.prompts import generation_only_ids
from support.reading.questions import Fields, read_questions
from support.running.messages import UserError, clear_errors, say
from support.running.method import check_post_training, parse_flags
from support.running.monitor import Metrics
from support.running.streaming import answer_text
from train import Method, Run, accumulating, as_micro_batch, clip_gradients, eval_mode, get_batch, seed_for, train

WATCHED_STEPS = 10  # so many steps in which nearly all groups tie are worth a note


class Question(NamedTuple):
    prompt: list[int]
    answer: str


class Sample(NamedTuple):
    example: np.ndarray  # (2, length): the ids of the prompt and the completion, and labels for the completion alone
    length: int  # of the completion
    reward: float


@dataclass
class GRPO(Method):
    lr_factor = 0.1  # of SFT's learning rate: 2e-6 for a model of 100M weights or more, where the paper has 1e-6

    group_size: int = key(8, "completions for each prompt", least=2)
    max_new_tokens: int = key(256, "a longer completion is cut off, and rewarded as it is", least=1)
    pattern: str = key("", "as in evaluate.py: `number` compares the last numbers, a regular expression its matches")

    def reward(self, completion: str, answer: str) -> float:
        """Put your own here. This one is 1 if `evaluate.py --task answer` would count the completion as right."""
        return float(compared_part(completion, self.pattern) == compared_part(answer, self.pattern))

    def advantages(self, samples: list[Sample]) -> np.ndarray:
        """(groups, group_size). If a group's rewards tie, they are all 0, and it teaches nothing."""
        rewards = np.reshape([sample.reward for sample in samples], (-1, self.group_size))
        centered = rewards - rewards.mean(axis=1, keepdims=True)
        return centered / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4)

    def step(self, run: Run, step: int) -> Metrics:
        world = run.world
        batch = get_batch(run, step)  # only for its rows, since the model trains on its own samples
        with sampling(run):
            sampled = [self.sample_groups(run, step, micro_batch.rows) for micro_batch in batch.micro_batches]

        samples_per_rank = run.config.train.batch_size * self.group_size / world.size
        total_loss = torch.zeros((), device=world.device)
        for micro_batch, samples in zip(accumulating(run, batch), sampled, strict=True):
            advantages = self.advantages(samples).flatten()
            useful = np.flatnonzero(advantages)  # the others need not be computed
            # With none, this rank still makes its passes, on padding and for a gradient of 0: FSDP waits for them.
            examples = [samples[i].example for i in useful] or [NO_EXAMPLE]
            log_probs = as_micro_batch(run, micro_batch.rows, *batch_of(examples)).log_probs(run.model)[: len(useful)]
            weights = np.array([advantages[i] / samples[i].length for i in useful], np.float32)
            loss = -(world.to_device(weights) * log_probs).sum() / samples_per_rank
            loss.backward()  # the mean over the batch, once FSDP has averaged over the ranks
            total_loss += loss.detach()
        grad_norm = clip_gradients(run, run.config.optim.clip)
        run.optimizer.step()
        run.optimizer.zero_grad()
        metrics = self.summary(run, step, [sample for samples in sampled for sample in samples])
        return metrics | {"loss": world.mean(total_loss), "grad_norm": grad_norm}

    def sample_groups(self, run: Run, step: int, rows: Rows) -> list[Sample]:
        """A sample depends on the seed, the step and the row, and not on the rank that happens to draw it."""
        real_rows = [row for row in rows if row is not None]
        members = range(self.group_size)
        questions = [question for question in questions_of(run, run.plan.train, real_rows) for _ in members]
        seeds = [seed_for(run.config.train.seed, step, row, member) for row in real_rows for member in members]
        return self.sample(run, questions, temperature=1, seeds=seeds)

    def sample(self, run: Run, questions: list[Question], temperature: float, seeds: list[int]) -> list[Sample]:
        """A completion for each question, as far as the model's context has room for it."""
        tokenizer = run.plan.tokenizer
        prompts = [question.prompt for question in questions]
        sampler = make_sampler(tokenizer, temperature)
        completions = complete(run.model, prompts, self.max_new_tokens, sampler, tokenizer.stop_ids, seeds)
        samples = []
        for (prompt, answer), completion in zip(questions, completions, strict=True):
            ids = completion.ids[: run.model.config.max_seq_len + 1 - len(prompt)]  # the last token is no input
            example = np.array([prompt + ids, [IGNORE] * len(prompt) + ids])
            reward = self.reward(answer_text(tokenizer, ids, prompt), answer)
            if not math.isfinite(reward):
                raise ValueError(f"the reward is {reward} for a completion whose right answer is {answer!r:.80}")
            samples.append(Sample(example, len(ids), float(reward)))
        return samples

    def validate(self, run: Run) -> dict[str, float]:
        """The mean reward of greedy answers."""
        world = run.world
        rows = evenly_spaced(run.plan.val, run.config.train.eval_rows)
        at_once = run.config.rows_at_once(world.size) * self.group_size
        total = 0.0
        with sampling(run):
            for some_rows in micro_batches(rows, at_once, world.rank, world.size):
                real_rows = [row for row in some_rows if row is not None]
                samples = self.sample(run, questions_of(run, run.plan.val, real_rows), temperature=0, seeds=[])
                total += sum(sample.reward for sample in samples)
        (total,) = world.add_up(torch.tensor(total, device=world.device))
        return {"val_reward": total / len(rows)}

    def summary(self, run: Run, step: int, samples: list[Sample]) -> Metrics:
        """Over all ranks. `tied` is the share of the groups that teach nothing."""
        groups = run.config.train.batch_size
        mine = [
            sum(sample.reward for sample in samples) / (groups * self.group_size),
            sum(sample.length for sample in samples) / (groups * self.group_size),
            np.isclose(self.advantages(samples), 0).all(axis=1).sum() / groups,
            sum(sample.example.shape[1] - 1 for sample in samples),
        ]
        reward, length, tied, tokens = run.world.add_up(*run.world.to_device(np.array(mine, np.float32)))

        self.recent_ties.append(tied)
        if len(self.recent_ties) == WATCHED_STEPS or step == run.config.train.steps:
            if mean(self.recent_ties) >= 0.95:
                say(
                    f"note: in {mean(self.recent_ties):.0%} of the last groups all rewards were equal, so they taught "
                    f"nothing. The mean reward is {reward:.2f}; GRPO needs prompts that the model sometimes gets right"
                )
            self.recent_ties.clear()
        return {"reward": reward, "length": length, "tied": tied, "tokens": tokens}

    def check(self, config: Config) -> None:
        check_post_training(self, config)
        if config.train.tokens or config.train.tokens_per_parameter:
            raise UserError("GRPO cannot know its tokens before it samples them; set train.steps or train.epochs")
        data = config.data
        if data.train:  # each row must be a question that evaluate.py could score
            fields = Fields(data.prompt_field, data.response_field)
            options: dict[str, Any] = {"exclude": data.exclude, "encoding": data.encoding}
            questions, _ = read_questions(data.train + data.val, fields, has_choices=False, is_chat=True, **options)
            self.pattern = checked_pattern(questions, self.pattern) or ""

    def start(self, run: Run) -> None:
        self.recent_ties: list[float] = []
        for part in parts_of(run.plan.train) + parts_of(run.plan.val):
            if part.report.truncated:
                raise UserError("data.seq_len cuts some of the right answers short; raise it")
            if "answer" in part.report.unused and not run.config.data.response_field:
                raise UserError(
                    "the rows have two answers; name the right one with --prompt_field and --response_field"
                )


def questions_of(run: Run, data: Data, rows: list[int]) -> list[Question]:
    """Each row is an example as for SFT. Cut it where its last answer begins."""
    tokenizer = run.plan.tokenizer
    opening = generation_only_ids(tokenizer)  # such as <think>
    questions = []
    for row in rows:
        (inputs,), (targets,) = data.batch([row])
        start = max(np.flatnonzero(targets == IGNORE), default=-1) + 1  # the first target of that answer
        prompt = inputs[: start + 1].tolist() + opening  # input i comes just before target i
        answer = answer_text(tokenizer, targets[start:].tolist())
        questions.append(Question(prompt[: run.model.config.max_seq_len], answer))
    return questions


@contextmanager
def sampling(run: Run) -> Iterator[None]:
    """Answers differ in length, so FSDP's ranks cannot gather weights in lockstep. So each holds the whole model."""
    is_sharded = run.config.uses_fsdp(run.world.size)
    model: Any = run.model
    blocks: list[Any] = blocks_of(model) if is_sharded else []
    with eval_mode(run):
        if is_sharded:
            model.unshard()  # the embedding and the head, which eval_mode shards again
        for block in blocks:
            block.set_reshard_after_forward(False)
            block.unshard()
        yield
        for block in blocks:
            block.set_reshard_after_forward(True)
            block.reshard()


if __name__ == "__main__":
    with clear_errors():
        train(*parse_flags(GRPO))
