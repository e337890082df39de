"""Score a model on text or examples: loss in nats per token, perplexity, and bits per byte.

    python evaluate.py MODEL --data FILE... [--seq_len N]

The text is cut into windows that do not overlap, and every token is a target exactly once, end-of-text included.
"""

import argparse
import json
import math
import sys
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from tqdm import tqdm

from convert_weights import load_model
from data import IGNORE, Corpus, Data, Examples, Mixture, micro_batches
from loss import summed_cross_entropy
from model import Model
from support.reading.datasets import check_encoding, check_reading, open_data
from support.reading.kinds import Reading, survey
from support.reading.report import notes
from support.running.flags import add_model_arguments
from support.running.hardware import World
from support.running.messages import Mistake, clear_errors, printable
from tokenizer import Tokenizer


class _Totals(NamedTuple):
    nats: float
    tokens: float
    text_bytes: float
    rows: float


@torch.no_grad()
def _add_up(
    model: Model, tokenizer: Tokenizer, data: Data, batch_size: int, limit: int, world: World | None
) -> _Totals:
    world = world or World(next(model.parameters()).device)
    count = min(limit or len(data), len(data))
    indices = [i * len(data) // count for i in range(count)]
    batches = micro_batches(indices, batch_size, world.rank, world.size)
    losses = []
    byte_count = 0
    for rows in tqdm(batches, desc="evaluating", leave=False, delay=2, disable=None):
        inputs, targets = data.batch(rows)
        byte_count += tokenizer.count_bytes(targets[targets != IGNORE], previous=inputs[targets != IGNORE])
        loss = partial(summed_cross_entropy, targets=world.to_device(targets))
        losses.append(model(world.to_device(inputs), head=loss))
    total = torch.stack(losses).sum()
    nats, text_bytes = world.add_up(total, total.new_tensor(byte_count))
    return _Totals(nats, data.count(indices)[1], text_bytes, count)


def _scores(totals: _Totals) -> dict[str, float]:
    loss = totals.nats / totals.tokens
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bpb": totals.nats / math.log(2) / max(1, totals.text_bytes),
        "tokens": totals.tokens,
    }


def evaluate(
    model: Model, tokenizer: Tokenizer, data: Data, batch_size: int = 1, limit: int = 0, world: World | None = None
) -> dict[str, float]:
    """Over all of `data`, or over `limit` evenly spaced rows of it. The ranks of `world` share the rows."""
    return _scores(_add_up(model, tokenizer, data, batch_size, limit, world))


def validation_scores(
    model: Model, tokenizer: Tokenizer, val: Data, batch_size: int = 1, limit: int = 0, world: World | None = None
) -> dict[str, float]:
    """A run's val_loss and val_bpb, and val_loss/NAME for each of several sources."""
    add_up = partial(_add_up, model, tokenizer, batch_size=batch_size, limit=limit, world=world)
    if not isinstance(val, Mixture):
        scores = _scores(add_up(val))
        return {"val_loss": scores["loss"], "val_bpb": scores["bpb"]}
    each = {name: add_up(part) for name, part in val.parts.items()}
    if val.joined is not None:
        scores = _scores(add_up(val.joined))
    else:  # as if the rows were drawn by the weights, as training draws them, or else were all scored
        rows = [float(share) * len(val) for share in val.shares] or [len(part) for part in val.parts.values()]
        scaled = [
            [value * count / totals.rows for value in totals] for totals, count in zip(each.values(), rows, strict=True)
        ]
        scores = _scores(_Totals(*map(sum, zip(*scaled, strict=True))))
    own = {f"val_loss/{name}": totals.nats / totals.tokens for name, totals in each.items()}
    return {"val_loss": scores["loss"], "val_bpb": scores["bpb"]} | own


def left_out(data: Corpus | Examples) -> dict[str, int]:
    """What a score does not cover."""
    counts = {
        "left_out_files": len(data.report.skipped),
        "left_out_rows": data.report.left_out.total(),
        "truncated": data.report.truncated,
    }
    counts = {key: count for key, count in counts.items() if count}
    return {"examples": len(data)} | counts if isinstance(data, Examples) else counts


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Print a model's loss, perplexity and bits per byte as JSON.")
    add_model_arguments(parser)
    add = parser.add_argument
    add("--data", nargs="+", action="extend", required=True, metavar="FILE", help="files, folders or globs")
    add("--seq_len", type=int, help="default: the model's context, up to 2048")
    add("--batch_size", type=int, help="default: about 4096 tokens' worth")
    add("--text_field", default="text", help="default: %(default)s")
    add("--prompt_field", help="for examples, of which only the responses are scored")
    add("--response_field")
    add("--raw", action="store_true", help="score the files as bytes, unchanged")
    add("--exclude", nargs="+", action="extend", default=[], metavar="GLOB", help="files to leave out")
    add("--encoding", default="", help="of text files, where it cannot be told")
    add("--token_dtype", choices=["uint16", "uint32"], help="the type of the ids in .bin files without a header")
    add("--special_tokens", nargs="+", default=[], metavar="NAME", help="control tokens that the data may spell")
    add("--cache_dir", default="", help="where the tokens of text are kept; default: ~/.cache/flatllama")
    return parser.parse_args()


def main() -> None:
    args = _parse()
    with clear_errors():
        fields = tuple(name for name in (args.prompt_field, args.response_field) if name)
        if len(fields) == 1 or (fields and args.raw):
            raise Mistake("give both --prompt_field and --response_field, or neither; --raw reads no fields")
        check_encoding(args.encoding)
        reading = Reading(fields, args.text_field, args.encoding, args.token_dtype, args.raw, tuple(args.exclude))
        found = survey(args.data, reading)
        check_reading(reading, [found], ", ".join(args.data))

        model, tokenizer = load_model(args.model, args.dtype, args.device, args.quant, args.base)
        if args.special_tokens:
            tokenizer.allow(args.special_tokens)
        context = model.config.max_seq_len
        seq_len = min(context, 2048) if args.seq_len is None else args.seq_len
        if not 1 <= seq_len <= context:
            raise Mistake(f"--seq_len must be from 1 to this model's context, which is {context:,}")
        # Nothing says here whether examples are private, so they are never written to disk.
        data = open_data(args.data, tokenizer, seq_len, replace(reading, is_private=True), args.cache_dir, found=found)
        for line in notes([data.report]):
            print(printable(line), file=sys.stderr)

        scores = evaluate(model, tokenizer, data, max(1, args.batch_size or 4096 // seq_len))
        if not math.isfinite(scores["loss"]):
            raise Mistake(f"{args.model}: the loss is not finite; its weights are damaged, or need --dtype fp32")
        print(json.dumps(scores | left_out(data)))


if __name__ == "__main__":
    main()
