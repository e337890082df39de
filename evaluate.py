"""Score a model on text or examples: loss in nats per token, perplexity, and bits per byte.

    python evaluate.py MODEL --data FILE... [--seq_len N]

The text is cut into windows that do not overlap, and every token is a target exactly once, end-of-text included.
"""

import json
import math

import numpy as np
import torch
from tqdm import tqdm

from convert_weights import load_model
from data import IGNORE, Data, Examples, Mixture, micro_batches
from loss import summed_cross_entropy
from model import Model
from support.reading.datasets import open_data
from support.reading.kinds import Reading
from support.reading.report import notes
from support.running.coordination import World
from support.running.messages import Mistake, as_mistake, clear_errors, say
from support.running.session import model_parser
from tokenizer import Tokenizer


def evaluate(
    model: Model, tokenizer: Tokenizer, data: Data, batch_size: int = 1, limit: int = 0, world: World | None = None
) -> dict[str, float]:
    """Over all of `data`, or over `limit` evenly spaced rows of it. The ranks of `world` share the rows."""
    return _scores(*_totals(model, tokenizer, data, batch_size, limit, world))


@torch.no_grad()
def _totals(model: Model, tokenizer: Tokenizer, data: Data, batch_size: int, limit: int, world: World | None) -> list:
    world = world or World(next(model.parameters()).device, rank=0, size=1)
    count = min(limit or len(data), len(data))
    indices = [i * len(data) // count for i in range(count)]
    losses = []
    byte_count = 0  # of the text that the targets stand for
    for rows in tqdm(micro_batches(indices, batch_size, world.rank, world.size), leave=False, delay=2, disable=None):
        inputs, targets = data.batch(rows)
        byte_count += tokenizer.count_bytes(targets[targets != IGNORE], previous=inputs[targets != IGNORE])
        hidden = model.hidden(world.to_device(inputs))
        losses.append(summed_cross_entropy(hidden, model.head_weight, world.to_device(targets), model.logits))
    nats, text_bytes = world.add_up(torch.stack(losses).sum(), losses[0].new_tensor(byte_count))
    return [nats, data.count(indices)[1], text_bytes]


def _scores(nats: float, tokens: float, size: float) -> dict[str, float]:
    loss = nats / tokens
    bpb = nats / math.log(2) / (size or tokens)
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "bpb": bpb, "tokens": tokens}


def validation_scores(
    model: Model, tokenizer: Tokenizer, val: Data, batch_size: int = 1, limit: int = 0, world: World | None = None
) -> dict[str, float]:
    """A run's val_loss and val_bpb, and val_loss/NAME for each of several sources."""
    parts = val.parts if isinstance(val, Mixture) else {"": val}
    totals = {name: _totals(model, tokenizer, part, batch_size, limit, world) for name, part in parts.items()}
    # Together, as if the rows were drawn by the weights, as training draws them, or else were all scored.
    sizes = np.array([len(part) for part in parts.values()])
    scales = np.array(getattr(val, "weights", ()) or sizes) / np.minimum(limit or sizes, sizes)
    together = _scores(*(scales @ list(totals.values())).tolist())
    own = {f"val_loss/{name}": nats / tokens for name, (nats, tokens, _) in totals.items() if name}
    return {"val_loss": together["loss"], "val_bpb": together["bpb"]} | own


def main() -> None:
    parser = model_parser("Print a model's loss, perplexity and bits per byte as JSON.")
    add = parser.add_argument
    add("--data", nargs="+", action="extend", required=True, metavar="FILE", help="files, folders or globs")
    add("--seq_len", type=int, help="default: the model's context, and for text at most 2048")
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
    args = parser.parse_args()
    with clear_errors():
        fields = tuple(name for name in (args.prompt_field, args.response_field) if name)
        if len(fields) == 1 or (fields and args.raw):
            raise Mistake("give both --prompt_field and --response_field, or neither; --raw reads no fields")
        model, tokenizer = load_model(args.model, args.dtype, args.device, args.quant, args.base)
        with as_mistake("--special_tokens"):
            tokenizer.allow(args.special_tokens or tokenizer.allowed)
        reading = Reading(fields, args.text_field, args.encoding, args.token_dtype, args.raw, tuple(args.exclude))
        context = model.config.max_seq_len
        if args.seq_len is not None and not 1 <= args.seq_len <= context:
            raise Mistake(f"--seq_len must be from 1 to this model's context, which is {context:,}")
        seq_len = args.seq_len or context
        window = args.seq_len or min(context, 2048)
        data = open_data(args.data, tokenizer, seq_len, reading, args.cache_dir)
        if window < seq_len and not isinstance(data, Examples):  # text loses nothing by it, and is cached by now
            data = open_data(args.data, tokenizer, window, reading, args.cache_dir)
        for line in notes([data.report]):
            say(line)
        scores = evaluate(model, tokenizer, data, max(1, args.batch_size or 4096 // window))
        if not math.isfinite(scores["loss"]):
            raise Mistake(f"{args.model}: the loss is not finite; its weights are damaged, or need --dtype fp32")
        counts = {  # with what the score does not cover
            "examples": len(data) if isinstance(data, Examples) else 0,
            "left_out_files": len(data.report.skipped),
            "left_out_rows": data.report.left_out.total(),
            "truncated": data.report.truncated,
        }
        print(json.dumps(scores | {key: count for key, count in counts.items() if count}))


if __name__ == "__main__":
    main()
