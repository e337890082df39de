"""Score a model: by its loss on text or examples, or by how many questions it gets right.

    python evaluate.py MODEL --data FILE... [--seq_len N]
    python evaluate.py MODEL --data FILE... --task choice|answer

For the loss, the text is cut into windows that do not overlap, and every token is a target exactly once. For multiple
choice, the choice with the highest log-probability wins, as in lm-eval. Written answers are decoded greedily.
"""

import copy
import json
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from convert_weights import load_model
from data import IGNORE, Data, Examples, Mixture, evenly_spaced, has_examples, micro_batches, pad_to_bucket
from generate import complete_streams, make_sampler, prefill
from loss import summed_cross_entropy, token_log_probs
from model import Model
from support.formats.fingerprint import check_cache
from support.reading.answers import NUMBER_PATTERN, compared_part, is_worked_solution, paragraph_break
from support.reading.datasets import open_data
from support.reading.kinds import Reading
from support.reading.prompts import ChoiceIds
from support.reading.questions import Fields, Question, read_questions
from support.reading.report import notes
from support.running import model_flags
from support.running.coordination import World
from support.running.hardware import tune_malloc
from support.running.messages import UserError, as_user_error, clear_errors, say
from support.running.prompt_checks import checked_choice_ids, checked_prompt_ids
from support.running.prompt_file import completion_fields
from support.running.streaming import WrittenAnswer
from support.running.task_report import Result, explain, progress_bar, record_results, summarize
from tokenizer import Tokenizer

BATCH_TOKENS = 4096  # the default batch, for the loss and for choices
BATCH_ANSWERS = 8
TEXT_WINDOW = 2048  # the default window of text, if the model's context is longer
SPARE_TOKENS = 256  # a completion may have this many, and twice as many as the longest right answer
THINKING_TOKENS = 4096  # and this many more if it thinks first


# The loss.


class LossSums(NamedTuple):
    nats: float  # the cross-entropy, summed over the targets
    tokens: float  # how many targets
    text_bytes: float  # the size of the text that they stand for


def evaluate(
    model: Model, tokenizer: Tokenizer, data: Data, batch_size: int = 1, limit: int = 0, world: World | None = None
) -> dict[str, float]:
    """Over all of `data`, or over `limit` evenly spaced rows of it. The ranks of `world` share the rows."""
    return loss_scores(sum_losses(model, tokenizer, data, batch_size, limit, world))


@torch.no_grad()
def sum_losses(
    model: Model, tokenizer: Tokenizer, data: Data, batch_size: int, limit: int, world: World | None
) -> LossSums:
    world = world or World(next(model.parameters()).device, rank=0, size=1)
    rows = evenly_spaced(data, limit)
    losses = []
    text_bytes = 0
    for batch in tqdm(micro_batches(rows, batch_size, world.rank, world.size), leave=False, delay=2, disable=None):
        inputs, targets = data.batch(batch)
        is_target = targets != IGNORE
        text_bytes += tokenizer.count_bytes(targets[is_target], previous=inputs[is_target])
        if has_examples(data) and world.device.type != "cpu":
            inputs, targets = pad_to_bucket(inputs, targets, model.config.max_seq_len)
        target_indices = np.flatnonzero(targets != IGNORE)  # the head skips prompts and padding
        hidden = model.hidden(world.to_device(inputs)).flatten(0, 1)  # (batch · time, dim)
        hidden = hidden[world.to_device(target_indices)]
        labels = world.to_device(targets.flatten()[target_indices])
        losses.append(summed_cross_entropy(hidden, model.head_weight, labels, model.logits))
    own_nats = torch.stack(losses).sum()
    nats, all_bytes = world.add_up(own_nats, own_nats.new_tensor(text_bytes))  # an all-reduce
    _, target_count = data.count(rows)
    return LossSums(nats, target_count, all_bytes)


def loss_scores(sums: LossSums) -> dict[str, float]:
    loss = sums.nats / sums.tokens
    perplexity = math.exp(min(loss, 700))  # a float ends at e^709
    bits_per_byte = sums.nats / math.log(2) / (sums.text_bytes or sums.tokens)  # special tokens have no bytes
    return {"loss": loss, "perplexity": perplexity, "bpb": bits_per_byte, "tokens": sums.tokens}


def validation_scores(
    model: Model, tokenizer: Tokenizer, val: Data, batch_size: int = 1, limit: int = 0, world: World | None = None
) -> dict[str, float]:
    """A run's val_loss and val_bpb, and val_loss/NAME for each of several sources."""
    if not isinstance(val, Mixture):
        scores = evaluate(model, tokenizer, val, batch_size, limit, world)
        return {"val_loss": scores["loss"], "val_bpb": scores["bpb"]}
    # A source counts by its weight, as in training, or else by its size, however many of its rows are scored.
    weights = val.weights or [len(source) for source in val.parts.values()]
    weighted_sums = np.zeros(3)
    source_losses = {}
    for (name, source), weight in zip(val.parts.items(), weights, strict=True):
        sums = sum_losses(model, tokenizer, source, batch_size, limit, world)
        rows_scored = min(limit or len(source), len(source))
        weighted_sums += weight / rows_scored * np.array(sums)
        source_losses[f"val_loss/{name}"] = sums.nats / sums.tokens
    scores = loss_scores(LossSums(*weighted_sums.tolist()))
    return {"val_loss": scores["loss"], "val_bpb": scores["bpb"]} | source_losses


# Multiple choice.


def choose(model: Model, questions: list[Question], rows: list[ChoiceIds], batch_size: int | None) -> Iterator[Result]:
    """The likeliest choice wins. That favours short ones, so accuracy_norm divides by their length in characters."""
    for question, sums in zip(questions, choice_log_probabilities(model, rows, batch_size), strict=True):
        check_finite(*sums)
        per_character = [total / len(choice) for total, choice in zip(sums, question.choices, strict=True)]
        best = int(np.argmax(sums))
        yield {
            "choice": best,
            "log_probabilities": sums,
            "accuracy": best == question.right_choice,
            "accuracy_norm": int(np.argmax(per_character)) == question.right_choice,
        }


@torch.no_grad()
def choice_log_probabilities(model: Model, rows: list[ChoiceIds], batch_size: int | None = None) -> list[list[float]]:
    """log p(choice | prompt), for each choice of each row."""
    longest = max(len(row.prompt) + longest_choice(row) for row in rows)
    batch_size = batch_size or max(1, BATCH_TOKENS // longest)
    score_batch = choices_with_cache if can_use_cache(model) else choices_without_cache
    results: dict[int, list[float]] = {}
    with progress_bar(len(rows)) as bar:
        for indices in choice_batches(model, rows, batch_size):
            batch = [rows[index] for index in indices]
            results.update(zip(indices, score_batch(model, batch), strict=True))
            bar.update(len(batch))
    return [results[index] for index in range(len(rows))]


def choices_with_cache(model: Model, rows: list[ChoiceIds]) -> list[list[float]]:
    """Prefill the prompts once. Then go on from a copy of the cache with every row's first choice, its second, ..."""
    room = max(longest_choice(row) for row in rows) - 1  # a choice's last token is only a target
    prompt_hidden, cache = prefill(model, [row.prompt for row in rows], room)
    # (rows, the most choices). It is filled in place: a small tensor kept for each choice would fragment the heap.
    table = torch.zeros(len(rows), max(len(row.choices) for row in rows), device=prompt_hidden.device)
    for column, choices in enumerate(zip_longest(*(row.choices for row in rows), fillvalue=[])):
        length = max(len(ids) for ids in choices)
        targets = torch.tensor([ids + [IGNORE] * (length - len(ids)) for ids in choices], device=prompt_hidden.device)
        hidden = prompt_hidden[:, None]  # which predicts a choice's first token
        if length > 1:
            inputs = targets[:, :-1].clamp(min=0)  # any token can pad, since no real one looks ahead
            later = model.hidden(inputs, copy.deepcopy(cache))  # type: ignore[arg-type]
            hidden = torch.cat([hidden, later], dim=1)
        table[:, column] = sum_log_probabilities(model, hidden, targets)
    return [sums[: len(row.choices)] for row, sums in zip(rows, table.tolist(), strict=True)]


def choices_without_cache(model: Model, rows: list[ChoiceIds]) -> list[list[float]]:
    """The same by its definition, with one forward pass for each choice."""

    def log_probability(prompt: list[int], choice: list[int]) -> float:
        tokens = torch.tensor([prompt + choice], device=next(model.parameters()).device)
        hidden = model.hidden(tokens[:, :-1])
        return sum_log_probabilities(model, hidden[:, -len(choice) :], tokens[:, -len(choice) :]).item()

    return [[log_probability(row.prompt, choice) for choice in row.choices] for row in rows]


def sum_log_probabilities(model: Model, hidden: Tensor, targets: Tensor) -> Tensor:
    """Each row's Σ log p(target), from the (batch, time, dim) states that predict the (batch, time) targets."""
    log_probs = token_log_probs(hidden.flatten(0, 1), model.head_weight, targets.flatten(), model.logits)
    return log_probs.view_as(targets).sum(dim=1)


def choice_batches(model: Model, rows: list[ChoiceIds], batch_size: int) -> list[list[int]]:
    """The rows' indices, in batches of about one length, so that little is padding."""
    patch_size = model.config.patch_size
    lengths = [len(row.prompt) for row in rows]

    def can_share(batch: list[int]) -> bool:
        is_aligned = len({lengths[i] % patch_size for i in batch}) == 1  # MEGABYTE pads only by whole patches
        padded_length = max(lengths[i] for i in batch) + max(longest_choice(rows[i]) for i in batch)
        return len(batch) <= batch_size and is_aligned and padded_length <= model.config.max_seq_len

    batches: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lambda i: (lengths[i] % patch_size, -lengths[i])):
        if batches and can_share([*batches[-1], index]):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def longest_choice(row: ChoiceIds) -> int:
    return max(len(choice) for choice in row.choices)


def can_use_cache(model: Model) -> bool:
    """False after an edit of model.py that computes other logits with the cache than without."""
    try:
        check_cache(model.config)
    except UserError:
        return False
    return True


# Written answers.


def answer(
    model: Model, tokenizer: Tokenizer, questions: list[Question], pattern: str | None, args: Namespace
) -> Iterator[Result]:
    """Unless flags say otherwise, where a completion must end follows from the right answers."""
    answers = [question.answer for question in questions]
    limit = args.max_new_tokens or SPARE_TOKENS + 2 * max(len(tokenizer.encode(text)) for text in answers)
    stop = args.stop
    if not stop and isinstance(questions[0].prompt, str):
        stop = [paragraph_break(answers)]  # a base model has no turn to end, and would go on to a question of its own
    greedy = make_sampler(tokenizer, temperature=0)

    def ask(batch: list[Question], max_new_tokens: int) -> list[WrittenAnswer]:
        streams = [WrittenAnswer(tokenizer, question.prompt, model.config.max_seq_len, stop) for question in batch]
        complete_streams(model, streams, max_new_tokens, greedy)
        return streams

    batch_size = args.batch_size or BATCH_ANSWERS
    with progress_bar(len(questions)) as bar:
        for start in range(0, len(questions), batch_size):
            batch = questions[start : start + batch_size]
            streams = ask(batch, limit)
            # Room to think makes a large cache, which slows every step. So only a model that needs it gets it.
            if not args.max_new_tokens and any(stream.reply.thinking and not stream.has_stopped for stream in streams):
                streams = ask(batch, limit + THINKING_TOKENS)
            bar.update(len(batch))
            for question, stream in zip(batch, streams, strict=True):
                is_right = compared_part(stream.reply.answer, pattern) == compared_part(question.answer, pattern)
                yield completion_fields(stream) | {"accuracy": is_right, "cut_off": not stream.has_stopped}


def checked_pattern(questions: list[Question], pattern: str | None, stops: Sequence[str] = ()) -> str | None:
    """How to compare these questions' answers, if `pattern` is what the user has given."""
    check_is_regex(pattern)
    if not pattern and any(is_worked_solution(question.answer) for question in questions):
        for question in questions:
            if not is_worked_solution(question.answer):
                raise UserError(
                    f"{question.where}: other answers end in #### and a number, and this one does not. Say what to "
                    "compare: --pattern number, or for the whole text --pattern '(?s).+'"
                )
        say("note: each answer ends in #### and a number, so the last numbers are compared")
        pattern = NUMBER_PATTERN
    for question in questions:
        with as_user_error(question.where):
            check_answerable(question, pattern, stops)
    return pattern


def check_is_regex(pattern: str | None) -> None:
    try:
        re.compile(pattern or "")
    except re.error as error:
        raise UserError(f"--pattern is no regular expression: {error}") from None


def check_answerable(question: Question, pattern: str | None, stops: Sequence[str]) -> None:
    """No row may be lost by the flags alone."""
    if compared_part(question.answer, pattern) is None:
        raise UserError("the answer holds no number, which --pattern number would compare")
    for stop in stops:
        if not pattern and stop and stop in question.answer.strip():
            raise UserError(f"the answer holds {stop!r}, at which --stop ends every completion; choose another")


# The command.


def score_task(model: Model, tokenizer: Tokenizer, questions: list[Question], args: Namespace) -> dict[str, float]:
    """Every row is checked before any is scored."""
    max_seq_len = model.config.max_seq_len
    if args.task == "choice":
        rows = []
        for question in questions:
            with as_user_error(question.where):
                rows.append(checked_choice_ids(tokenizer, question.prompt, question.choices, max_seq_len))
        work = choose(model, questions, rows, args.batch_size)
    else:
        pattern = checked_pattern(questions, args.pattern, args.stop)
        for question in questions:
            with as_user_error(question.where):
                checked_prompt_ids(tokenizer, question.prompt, max_seq_len)
        work = answer(model, tokenizer, questions, pattern, args)
    results = record_results(questions, work, args.out)
    explain(questions, results)
    return summarize(results)


def score_loss(model: Model, tokenizer: Tokenizer, args: Namespace) -> dict[str, float]:
    max_seq_len = model.config.max_seq_len
    if args.seq_len is not None and not 1 <= args.seq_len <= max_seq_len:
        raise UserError(f"--seq_len must be from 1 to this model's context, which is {max_seq_len:,}")
    fields = tuple(name for name in (args.prompt_field, args.response_field) if name)
    reading = Reading(fields, args.text_field, args.encoding, args.token_dtype, args.raw, tuple(args.exclude))
    longest_example = args.seq_len or max_seq_len
    window = args.seq_len or min(max_seq_len, TEXT_WINDOW)
    data = open_data(args.data, tokenizer, longest_example, reading, args.cache_dir)
    if window < longest_example and not isinstance(data, Examples):  # it is text, whose tokens are cached by now
        data = open_data(args.data, tokenizer, window, reading, args.cache_dir)
    if model_flags.has_template_flags(args) and not data.report.chats:
        raise UserError("--system and --template_args are for conversations, and this data has none")
    for line in notes([data.report]):
        say(line)

    scores = evaluate(model, tokenizer, data, args.batch_size or max(1, BATCH_TOKENS // window))
    check_finite(scores["loss"])
    counts = {  # with what the score does not cover
        "examples": len(data) if isinstance(data, Examples) else 0,
        "left_out_files": len(data.report.skipped),
        "left_out_rows": data.report.left_out.total(),
        "truncated": data.report.truncated,
    }
    return scores | {key: count for key, count in counts.items() if count}


def check_finite(*scores: float) -> None:
    if not all(math.isfinite(score) for score in scores):
        raise UserError("a score is not finite; the model's weights are damaged, or need --dtype fp32")


def parse_args() -> Namespace:
    summary = "Print a model's loss, perplexity and bits per byte, or its accuracy on a task, as JSON."
    parser = model_flags.model_parser(summary)
    add = parser.add_argument
    add("--data", nargs="+", action="extend", required=True, metavar="FILE", help="files, folders or globs")
    add("--task", choices=["loss", "choice", "answer"], default="loss", help="default: %(default)s")
    add("--choices_field", nargs="+", default=[], metavar="NAME", help="the column of the choices, or their columns")
    add("--pattern", help="for answer: `number` compares the last numbers, and a regular expression its last matches")
    add("--max_new_tokens", type=int, help="for answer; default: by the longest answer, with room to think")
    add("--out", metavar="FILE", help="for choice and answer: a new file for each row's result, as JSONL")
    add("--seq_len", type=int, help=f"for loss; default: the model's context, and for text at most {TEXT_WINDOW}")
    add("--batch_size", type=int, help=f"in rows; default: {BATCH_TOKENS} tokens' worth, or {BATCH_ANSWERS} answers")
    add("--raw", action="store_true", help="score the files as bytes, unchanged")
    add("--exclude", nargs="+", action="extend", default=[], metavar="GLOB", help="files to leave out")
    add("--encoding", default="", help="of text files, where it cannot be told")
    add("--token_dtype", choices=["uint16", "uint32"], help="the type of the ids in .bin files without a header")
    add("--special_tokens", nargs="+", default=[], metavar="NAME", help="special tokens that the data may spell")
    add("--cache_dir", default="", help="where the tokens of text are kept; default: ~/.cache/flatllama")
    return model_flags.parse_flags(parser)


def check_args(args: Namespace) -> None:
    if args.task != "answer" and (args.pattern or args.stop):
        raise UserError("--pattern and --stop need --task answer")
    if args.task != "choice" and args.choices_field:
        raise UserError("--choices_field needs --task choice")
    if args.task == "loss" and (args.out or args.chat is False):
        raise UserError("--out and --no-chat need --task choice or --task answer")
    if any(count is not None and count < 1 for count in (args.batch_size, args.max_new_tokens)):
        raise UserError("--batch_size and --max_new_tokens are at least 1")
    if args.out and os.path.isfile(args.out):
        raise UserError(f"{args.out} exists; remove it, or choose another --out")
    check_is_regex(args.pattern)


def open_model(args: Namespace) -> tuple[Model, Tokenizer]:
    model, tokenizer = load_model(args.model, args.dtype, args.device, args.quant, args.base)
    with as_user_error("--special_tokens"):
        tokenizer.allow(args.special_tokens or tokenizer.allowed)
    model_flags.apply_template_flags(args, tokenizer)
    return model, tokenizer


def main() -> None:
    args = parse_args()
    with clear_errors():
        check_args(args)
        if args.task == "loss":
            model, tokenizer = open_model(args)
            print(json.dumps(score_loss(model, tokenizer, args)))
            return
        questions, left_out = read_questions(  # before the model, which may take minutes to load
            args.data,
            Fields(args.prompt_field, args.response_field, args.choices_field),
            has_choices=args.task == "choice",
            is_chat=bool(args.chat),
            exclude=args.exclude,
            encoding=args.encoding,
        )
        model, tokenizer = open_model(args)
        tune_malloc()
        in_template = model_flags.asks_in_template(args, tokenizer)
        questions = [row._replace(prompt=model_flags.as_asked(row.prompt, args, in_template)) for row in questions]
        scores = score_task(model, tokenizer, questions, args)
        if left_out:
            scores["left_out_rows"] = left_out
        print(json.dumps(scores))


if __name__ == "__main__":
    main()
