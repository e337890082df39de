"""Score a model on text: loss in nats per token, perplexity, and bits per byte.

    python evaluate.py MODEL --data FILE... [--seq_len N]

The text is cut into windows that do not overlap, and every token is a target exactly once, end-of-text included.
"""

import argparse
import json
import math
from collections.abc import Iterable
from functools import partial

import torch
from tqdm import tqdm

from cli import add_model_arguments, clear_errors
from convert_weights import load_model
from data import IGNORE, Corpus, load_corpus, micro_batches
from examples import Examples, holds_examples, load_examples
from hardware import World
from loss import summed_cross_entropy
from model import Model
from tokenizer import Tokenizer


@torch.no_grad()
def evaluate(
    model: Model, tokenizer: Tokenizer, data: Corpus | Examples, batch_size: int = 1, limit: int = 0,
    world: World | None = None,
) -> dict[str, float]:  # fmt: skip
    """Over all of `data`, or over `limit` evenly spaced rows of it. The ranks of `world` share the rows."""
    world, count = world or World(next(model.parameters()).device), min(limit or len(data), len(data))
    indices = [i * len(data) // count for i in range(count)]
    batches: Iterable[list[int | None]] = micro_batches(indices, batch_size, world.rank, world.size)
    losses, byte_count = [], 0
    for rows in tqdm(batches, desc="evaluating", leave=False, delay=2, disable=None):
        inputs, targets = data.batch(rows)
        byte_count += tokenizer.count_bytes(targets[targets != IGNORE], previous=inputs[targets != IGNORE])
        loss = partial(summed_cross_entropy, targets=world.to_device(targets))
        losses.append(model(world.to_device(inputs), head=loss))
    total = torch.stack(losses).sum()
    (nats, text_bytes), tokens = world.add_up(total, total.new_tensor(byte_count)), data.count(indices)[1]
    return {
        "loss": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, 700)),
        "bpb": nats / math.log(2) / max(1, text_bytes),
        "tokens": tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Print a model's loss, perplexity and bits per byte as JSON.")
    add_model_arguments(parser)
    add = parser.add_argument
    add("--data", nargs="+", required=True, metavar="FILE", help="files, folders or globs")
    add("--seq_len", type=int, help="default: the model's context, up to 2048")
    add("--batch_size", type=int, help="default: about 4096 tokens' worth")
    add("--text_field", default="text", help="default: %(default)s")
    add("--prompt_field", help="for examples, of which only the responses are scored")
    add("--response_field")
    add("--raw", action="store_true", help="score the files as bytes, unchanged")
    args = parser.parse_args()
    with clear_errors():
        model, tokenizer = load_model(args.model, args.dtype, args.device, args.quant)
        context = model.config.max_seq_len
        seq_len = min(context, 2048) if args.seq_len is None else args.seq_len
        if not 1 <= seq_len <= context:
            raise ValueError(f"--seq_len must be from 1 to this model's context, which is {context:,}")
        fields = tuple(filter(None, (args.prompt_field, args.response_field)))
        if len(fields) == 1 or (fields and args.raw):
            raise ValueError("give both --prompt_field and --response_field, or neither; --raw reads no fields")
        data: Corpus | Examples
        if not args.raw and holds_examples(args.data, fields, args.text_field):
            data = load_examples(args.data, tokenizer, seq_len, fields)
        else:
            data = load_corpus(args.data, tokenizer, seq_len, None if args.raw else args.text_field)
        print(json.dumps(evaluate(model, tokenizer, data, max(1, args.batch_size or 4096 // seq_len))))


if __name__ == "__main__":
    main()
