"""Sample text from a model, or chat with it.

    python generate.py MODEL --prompt "Once upon a time"
    python generate.py MODEL --chat

From Python, with any model in memory: `generate(model, tokenizer, "Once upon a time", max_new_tokens=50)`.

Generation has two phases. `prefill` reads the prompts in parallel, and leaves their keys and values in a KV cache.
`decode` then samples one token at a time, and feeds it back. Around those, `complete` goes from ids to ids, and
`generate` from text to text.
"""

import sys
import zlib
from argparse import Namespace
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convert_weights import load_model
from model import KVCache, Model, PatchCache
from support.formats.fingerprint import check_cache
from support.running.console import answer_prompt, hold_chat
from support.running.fast_decoding import compiling_pays, decoding_step, next_logits
from support.running.hardware import Compiler, find_compiler, tune_malloc
from support.running.messages import UserError, clear_errors
from support.running.model_flags import apply_template_flags, model_parser, parse_flags
from support.running.prompt_file import answer_file
from support.running.streaming import Stops, StreamedText
from tokenizer import Tokenizer

PREFILL_CHUNK = 512  # a long prompt is read in chunks, which bounds the attention mask
CACHE_AHEAD = 2048  # a cache has room for this many new tokens, or for as many as its prompt has

# From (batch, vocab) logits and (batch, 1) uniform random numbers to (batch,) token ids.
Sampler = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Completion:
    """One row of a batch, as it grows."""

    context: list[int]  # the prompt and the new tokens, as far back as the model still sees them
    max_new_tokens: int
    generator: torch.Generator  # its own random numbers, so that the rest of its batch does not matter
    should_stop: Callable[[int], bool]  # is told each new token
    ids: list[int] = field(default_factory=list)  # the new tokens, with the one that stopped it
    has_stopped: bool = False

    @property
    def tokens_left(self) -> int:
        return 0 if self.has_stopped else self.max_new_tokens - len(self.ids)

    @property
    def is_cut_off(self) -> bool:
        return len(self.ids) == self.max_new_tokens and not self.has_stopped

    def add(self, token: int) -> None:
        self.context.append(token)
        self.ids.append(token)
        self.has_stopped = self.should_stop(token)


def prefill(model: Model, prompts: Sequence[list[int]], room: int) -> tuple[Tensor, KVCache | PatchCache]:
    """The hidden state of each prompt's last token, as (batch, dim), and a cache with `room` for more tokens."""
    device = next(model.parameters()).device
    longest = max(len(prompt) for prompt in prompts)
    padding = [longest - len(prompt) for prompt in prompts]  # on the left, so that the prompts end together
    tokens = torch.tensor([[0] * count + prompt for count, prompt in zip(padding, prompts, strict=True)], device=device)
    cache: Any = model.new_cache(torch.tensor(padding, device=device), longest + room)
    for chunk in tokens.split(PREFILL_CHUNK, dim=1):
        hidden = model.hidden(chunk, cache)
    return hidden[:, -1], cache


@torch.no_grad()
def decode(model: Model, rows: list[Completion], sampler: Sampler, room: int, compiler: Compiler | None) -> None:
    """Add tokens to the rows, until all have ended or the cache is full."""
    hidden, cache = prefill(model, [row.context for row in rows], room)
    logits = next_logits(model, hidden)  # (batch, vocab)
    with decoding_step(model, cache, compiler) as step:
        for slots_used in range(room + 1):
            uniform = torch.stack([torch.rand(1, generator=row.generator) for row in rows])
            tokens = sampler(logits, uniform)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                if row.tokens_left:  # a row that has ended stays in the batch, so that no shape changes
                    row.add(token)
            if slots_used == room or not any(row.tokens_left for row in rows):
                break
            logits = step(tokens[:, None])


def sample(
    logits: Tensor, uniform: Tensor, vocab_size: int, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0
) -> Tensor:
    """A Sampler, once its options are filled in: draws from softmax(logits / temperature)."""
    logits = logits[:, :vocab_size]  # ids beyond the tokenizer's only pad the embedding
    if temperature == 0:  # greedy decoding
        return logits.argmax(-1)
    logits = logits.float()
    sorted_ids = None
    if top_k or top_p < 1:
        logits, sorted_ids = logits.topk(min(top_k or vocab_size, logits.shape[-1]))  # likeliest first
    logits = logits - logits.amax(-1, keepdim=True)  # so that a tiny temperature cannot overflow
    probabilities = (logits / max(temperature, 1e-30)).softmax(-1)
    if top_p < 1:  # nucleus sampling: keep the fewest likeliest tokens that add up to top_p
        mass_before = probabilities.cumsum(-1) - probabilities
        probabilities.masked_fill_(mass_before >= top_p, 0)
    # Inverse transform sampling: the first token at which the cumulative probability reaches the random number.
    cumulative = probabilities.cumsum(-1)
    threshold = uniform.to(cumulative.device) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, threshold).clamp(max=cumulative.shape[-1] - 1)  # (batch, 1)
    if sorted_ids is not None:
        tokens = sorted_ids.gather(1, tokens)
    return tokens[:, 0]


def complete(
    model: Model,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampler: Sampler,
    stop_ids: Collection[int] = (),
    seeds: Sequence[int] | None = None,
    on_token: Callable[[int, int], bool] | None = None,
    compiler: Compiler | None = None,
) -> list[Completion]:
    """From the ids of each prompt to its new `ids`, and whether it `is_cut_off` by max_new_tokens.

    A row stops at one of `stop_ids`. Any other token goes to `on_token(row, token)`, which stops the row by returning
    True. `seeds` has one for each row. If nothing can stop a row, the number of forward passes follows from the
    prompts' lengths alone, as the ranks of a sharded model need.
    """
    if max_new_tokens < 0:
        raise UserError("max_new_tokens cannot be negative")
    check_cache(model.config)

    def should_stop(row: int, token: int) -> bool:
        return token in stop_ids or (on_token is not None and on_token(row, token))

    completions = []
    for row, prompt in enumerate(prompts):
        generator = torch.Generator()
        generator.manual_seed(seeds[row] if seeds else generator.seed())
        completions.append(Completion(list(prompt), max_new_tokens, generator, partial(should_stop, row)))

    # For a Llama this runs once, unless a completion outgrows its cache.
    while unfinished := [row for row in completions if row.tokens_left]:
        forget_if_full(unfinished, model.config.max_seq_len)
        rows = aligned_rows(unfinished, model.config.patch_size)
        decode(model, rows, sampler, cache_room(rows, model.config.max_seq_len), compiler)
    return completions


def forget_if_full(rows: list[Completion], max_seq_len: int) -> None:
    """A row that has outgrown the model's context goes on from the newer half."""
    for row in rows:
        if len(row.context) > max_seq_len:
            row.context = row.context[-max(1, max_seq_len // 2) :]


def aligned_rows(rows: list[Completion], patch_size: int) -> list[Completion]:
    """The rows that can share a batch with the first, since MEGABYTE pads only by whole patches. For a Llama, all."""
    return [row for row in rows if (len(row.context) - len(rows[0].context)) % patch_size == 0]


def cache_room(rows: list[Completion], max_seq_len: int) -> int:
    """Slots for new tokens. A huge max_new_tokens costs no memory: a cache that fills is replaced by a larger one."""
    longest = max(len(row.context) for row in rows)
    needed = max(row.tokens_left for row in rows) - 1  # the last token is never fed back
    return min(needed, max(CACHE_AHEAD, longest), max_seq_len - longest)


def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Any,
    max_new_tokens: int = 256,
    temperature: float = 0.8,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: Stops = (),
    on_text: Callable[[int, Any], object] | None = None,
    compiler: Compiler | None = None,
    row_numbers: Sequence[int] | None = None,
) -> Any:
    """Continue one text or conversation and return a string, or a list of them and return a list of strings.

    `stop` adds texts, token ids and names of special tokens to the tokenizer's own stop tokens; with None, nothing
    stops. `on_text(row, text)` is given the text as it comes, in whole characters. With the bytes tokenizer, a prompt
    of bytes is answered in bytes. A sample depends on `seed` and on its row's number, which is its place in `prompts`
    unless `row_numbers` gives another.
    """
    is_batch = isinstance(prompts, list | tuple) and not any(isinstance(turn, dict) for turn in prompts)
    streams = []
    for row, prompt in enumerate(prompts if is_batch else [prompts]):
        on_row_text = partial(on_text, row) if on_text else None
        streams.append(StreamedText(tokenizer, prompt, model.config.max_seq_len, stop, on_row_text))
    sampler = make_sampler(tokenizer, temperature, top_k, top_p)
    seeds = row_seeds(seed, row_numbers or range(len(streams)))
    complete_streams(model, streams, max_new_tokens, sampler, seeds, compiler)
    texts = [stream.result for stream in streams]
    return texts if is_batch else texts[0]


def complete_streams(
    model: Model,
    streams: Sequence[StreamedText],
    max_new_tokens: int,
    sampler: Sampler,
    seeds: Sequence[int] | None = None,
    compiler: Compiler | None = None,
) -> None:
    """Each stream turns its row's tokens into text, and says when it has ended."""

    def on_token(row: int, token: int) -> bool:
        return streams[row].add(token)

    prompts = [stream.prompt_ids for stream in streams]
    completions = complete(model, prompts, max_new_tokens, sampler, seeds=seeds, on_token=on_token, compiler=compiler)
    for stream, completion in zip(streams, completions, strict=True):
        if completion.is_cut_off:
            stream.finish()


def make_sampler(tokenizer: Tokenizer, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Sampler:
    if not (temperature >= 0 and top_k >= 0 and 0 < top_p <= 1):
        raise UserError("temperature and top_k cannot be negative, and top_p is above 0 and at most 1")
    return partial(sample, vocab_size=tokenizer.vocab_size, temperature=temperature, top_k=top_k, top_p=top_p)


def row_seeds(seed: int | None, row_numbers: Sequence[int]) -> list[int] | None:
    """Row 0 has the seed itself. The others have hashes, so that row 1 of seed 0 is not row 0 of seed 1."""
    if seed is None:
        return None
    return [zlib.crc32(f"{seed} {number}".encode()) if number else seed % 2**63 for number in row_numbers]


# The command.


def parse_args() -> Namespace:
    parser = model_parser("Sample text from a model, or chat with it.")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", help="default: read from stdin, where with --chat each line is a turn")
    source.add_argument("--prompts", metavar="FILE", help="one a line, or rows in any layout; writes JSONL")
    add = parser.add_argument
    add("--raw", action="store_true", help="read and write bytes, unchanged, and not text")
    add("--max_new_tokens", type=int, default=256, help="default: %(default)s")
    add("--temperature", type=float, default=0.8, help="0 always takes the likeliest token; default: %(default)s")
    add("--top_k", type=int, default=0, help="default: off")
    add("--top_p", type=float, default=1.0, help="default: off")
    add("--seed", type=int, help="default: a new one each time")
    add("--batch_size", type=int, default=8, help="for --prompts; default: %(default)s")
    add("--compile", choices=["auto", "true", "false"], default="auto", help="default: on CUDA, and for long jobs")
    args = parse_flags(parser)
    if args.batch_size < 1:
        parser.error("--batch_size is at least 1")
    if args.raw and (args.chat or args.prompts or sys.stdout.isatty()):
        parser.error("--raw takes one plain prompt, and writes to a file or a pipe")
    return args


def choose_compiler(model: Model, args: Namespace) -> Compiler | None:
    device = next(model.parameters()).device
    if args.compile == "auto":
        compiles = device.type == "cuda" or (not args.prompts and compiling_pays(model, args.max_new_tokens))
    else:
        compiles = args.compile == "true"
    return find_compiler(device, decoding=True) if compiles else None


def main() -> None:
    args = parse_args()
    with clear_errors():
        model, tokenizer = load_model(args.model, args.dtype, args.device, args.quant, args.base)
        tune_malloc()  # only now, or the heap would keep the temporaries of loading
        apply_template_flags(args, tokenizer, prompts_only=True)
        sampler = make_sampler(tokenizer, args.temperature, args.top_k, args.top_p)
        compiler = choose_compiler(model, args)

        def run(streams: list[StreamedText], row_numbers: list[int]) -> None:
            with torch.inference_mode(compiler is None):  # which spares each eager operation some bookkeeping
                seeds = row_seeds(args.seed, row_numbers)
                complete_streams(model, streams, args.max_new_tokens, sampler, seeds, compiler)

        if args.prompts:
            answer_file(args, tokenizer, model.config.max_seq_len, run)
        elif args.chat and args.prompt is None:
            hold_chat(args, tokenizer, model.config.max_seq_len, run)
        else:
            answer_prompt(args, tokenizer, model.config.max_seq_len, run)


if __name__ == "__main__":
    main()
