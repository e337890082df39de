"""Sample text from a model, or chat with it.

    python generate.py MODEL --prompt "Once upon a time"
    python generate.py MODEL --chat

From Python, with any model in memory: `generate(model, tokenizer, "Once upon a time", max_new_tokens=50)`.
"""

import argparse
import os
import secrets
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convert_weights import load_model
from model import KVCache, Model, blocks_of, linear
from support.reading.files import decode_text
from support.reading.prompts import Row, read_prompts
from support.running.flags import add_model_arguments
from support.running.hardware import Compiler, find_compiler, tune_malloc
from support.running.messages import Mistake, clear_errors, printable
from tokenizer import ByteTokenizer, Message, TextStream, Tokenizer

PREFILL_CHUNK = 512  # a long prompt goes in by parts, which bounds the attention mask
COMPILE_PAYS_FROM = 2e11  # weights × new tokens, on a CPU

Prompt = str | bytes | list[Message]
Choose = Callable[[Tensor, list[int]], Tensor]  # (logits, how many tokens each row has so far) -> a token for each row


# From logits to a token.


def pick(logits: Tensor, temperature: float, top_k: int, top_p: float, generator: torch.Generator | Tensor) -> Tensor:
    """One token for each row of (batch, vocab) logits. `generator` may also be its (batch, 1) uniform numbers."""
    if temperature == 0:
        return logits.argmax(-1)
    logits = logits.float()
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))  # likeliest first
    probabilities = ((logits - logits.amax(-1, keepdim=True)) / max(temperature, 1e-30)).softmax(-1)
    if top_p < 1:  # keep the fewest likeliest tokens that add up to top_p
        likelier = probabilities.cumsum(-1) - probabilities
        probabilities.masked_fill_(likelier >= top_p, 0)
    if isinstance(generator, Tensor):
        uniform = generator.to(logits.device)
    else:
        uniform = torch.rand(len(logits), 1, generator=generator, device=logits.device)
    # Lay the probabilities end to end, and see in whose stretch the number falls.
    cumulative = probabilities.cumsum(-1)
    choice = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=logits.shape[-1] - 1)
    return (choice if ids is None else ids.gather(1, choice))[:, 0]


class _Draws:
    """The uniform number for each new token of one row. They depend on the seed and the row, and not on its batch."""

    def __init__(self, seed: int, row: int) -> None:
        self.generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {row}".encode()) if row else seed % 2**63)
        self.numbers: list[float] = []

    def __getitem__(self, index: int) -> float:
        while len(self.numbers) <= index:
            self.numbers += torch.rand(256, generator=self.generator).tolist()
        return self.numbers[index]


# From prompts to tokens.


def _fill_window(
    model: Model, prompts: list[list[int]], done: int, count: int, choose: Choose, compiler: Compiler | None
) -> Iterator[list[int]]:
    """`count` more tokens for each prompt, which all fit the context. `done` were generated before these.

    Prompts are padded on the left, so that they end together. MEGABYTE can only pad by whole patches, so there a
    prompt may end a few slots early, and begins its answer while the others are still fed their own tokens.
    """
    device = next(model.parameters()).device
    patch = model.config.patch_size
    longest = max(map(len, prompts))
    padding = [(longest - len(prompt)) // patch * patch for prompt in prompts]
    rows = [[0] * pad + prompt for pad, prompt in zip(padding, prompts, strict=True)]
    ends = [len(row) for row in rows]
    cache = model.new_cache(torch.tensor(padding, device=device), longest + count - 1)
    for chunk in torch.tensor([row[: min(ends)] for row in rows], device=device).split(PREFILL_CHUNK, dim=1):
        logits = model(chunk, cache, _last_logits)  # (batch, vocab)
    with ExitStack() as stack:
        step = None
        for slot in range(min(ends), longest + count):
            tokens = choose(logits, [done + max(0, slot - end) for end in ends])
            for row, token in zip(rows, tokens.tolist(), strict=True):
                if len(row) == slot:
                    row.append(token)
            if slot >= longest:
                yield [row[end + slot - longest] for row, end in zip(rows, ends, strict=True)]
            if slot + 1 < longest + count:
                if step is None:  # only now, so that the first token does not wait for the compiler
                    step = stack.enter_context(_decode_step(model, cache, compiler))
                logits = step(torch.tensor([[row[slot]] for row in rows], device=device))


def _check_fits(model: Model, length: int) -> None:
    context = model.config.max_seq_len
    if length > context:
        raise Mistake(f"the prompt is {length:,} tokens long, but this model reads at most {context:,}; shorten it")


@torch.no_grad()
def _stream(
    model: Model, prompts: list[list[int]], count: int, choose: Choose, compiler: Compiler | None
) -> Iterator[list[int]]:
    context = model.config.max_seq_len
    rows = [list(prompt) for prompt in prompts]
    _check_fits(model, max(map(len, rows)))
    done = 0
    while done < count:
        steps = min(count - done, context - max(map(len, rows)) + 1)
        for tokens in _fill_window(model, rows, done, steps, choose, compiler):
            yield tokens
            for row, token in zip(rows, tokens, strict=True):
                row.append(token)
        done += steps
        rows = [row[-max(1, context // 2) :] if len(row) > context else row for row in rows]


def stream_tokens(
    model: Model,
    prompts: list[list[int]],
    count: int,
    choose: Callable[[Tensor], Tensor],
    compiler: Compiler | None = None,
) -> Iterator[list[int]]:
    """The next token of each prompt, `count` times. A row that fills the context forgets its older half."""
    return _stream(model, prompts, count, lambda logits, _: choose(logits), compiler)


# From text to text.


class Continuation:
    """One answer as it grows. Text that may yet turn out to be the start of a stop text is held back."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stop: Sequence[str | int] | None) -> None:
        self.is_raw = isinstance(prompt, bytes)  # then the text is Latin-1, which has a character for each byte
        continues = isinstance(prompt, str) and prompt != ""
        self.stream = TextStream(tokenizer, continues, "latin-1" if self.is_raw else "utf-8")
        stops = [] if stop is None else [*tokenizer.stop_ids, *(tokenizer.special.get(str(s), s) for s in stop)]
        self.stop_ids = set(stops)
        self.stop_texts = [text for text in stops if isinstance(text, str) and text]
        self.text = ""
        self.shown = 0  # so many characters of the text are final
        self.done = False

    def add(self, token: int, is_last: bool) -> Any:
        """Take a token, and return the text that has become final."""
        self.done = is_last or token in self.stop_ids
        if token not in self.stop_ids:
            self.text += self.stream.add(token)
        if self.done:
            self.text += self.stream.finish()
        start = self.shown
        found = [self.text.index(text, start) for text in self.stop_texts if text in self.text[start:]]
        if found:
            self.text = self.text[: min(found)]
            self.done = True
        beginnings = (n for text in self.stop_texts for n in range(len(text)) if self.text.endswith(text[:n]))
        held_back = 0 if self.done else max(beginnings, default=0)
        self.shown = len(self.text) - held_back
        return self.result(start)

    def result(self, start: int = 0) -> Any:
        text = self.text[start : self.shown]
        return text.encode("latin-1") if self.is_raw else text


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    if isinstance(prompt, bytes):
        if not isinstance(tokenizer, ByteTokenizer):
            raise Mistake("raw bytes need a model with the bytes tokenizer")
        return list(prompt) or [tokenizer.start_id]
    if not isinstance(prompt, str):
        return tokenizer.encode_chat(prompt)[0]
    ids = tokenizer.encode(prompt)
    return ids if ids and tokenizer.bos_id is None else [tokenizer.start_id, *ids]


def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompts: str | bytes | Sequence[Prompt],
    max_new_tokens: int = 256,
    temperature: float = 0.8,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: Sequence[str | int] | None = (),
    on_text: Callable[[int, Any], object] | None = None,
    compiler: Compiler | None = None,
    row_numbers: Sequence[int] | None = None,
) -> Any:
    """Continue one text and return a string, or a list of texts and conversations and return a list of strings.

    `stop` adds texts, token ids and names of control tokens to the tokenizer's own stop tokens; with None, nothing
    stops. `on_text(row, text)` is called after every token, with whole characters only. With the bytes tokenizer,
    a prompt of bytes is answered in bytes. A sample depends on `seed` and on its row's number, which is its place in
    `prompts` unless `row_numbers` gives another.
    """
    if not (temperature >= 0 and top_k >= 0 and 0 < top_p <= 1 and max_new_tokens >= 0):
        raise Mistake("temperature, top_k and max_new_tokens cannot be negative, and top_p is above 0 and at most 1")
    rows = [prompts] if isinstance(prompts, str | bytes) else prompts
    if not rows:
        return []
    answers = [Continuation(tokenizer, prompt, [stop] if isinstance(stop, str) else stop) for prompt in rows]
    seed = secrets.randbits(63) if seed is None else seed
    draws = [_Draws(seed, number) for number in row_numbers or range(len(rows))]

    def choose(logits: Tensor, counts: list[int]) -> Tensor:
        uniform = torch.tensor([[row[count]] for row, count in zip(draws, counts, strict=True)])
        logits = logits[:, : tokenizer.vocab_size]  # ids beyond the tokenizer's only pad the vocabulary
        return pick(logits, temperature, top_k, top_p, uniform)

    ids = [encode_prompt(tokenizer, prompt) for prompt in rows]
    for step, tokens in enumerate(_stream(model, ids, max_new_tokens, choose, compiler), 1):
        for i, (answer, token) in enumerate(zip(answers, tokens, strict=True)):
            if not answer.done:
                text = answer.add(token, is_last=step == max_new_tokens)
                if on_text:
                    on_text(i, text)
        if all(answer.done for answer in answers):
            break
    return answers[0].result() if isinstance(prompts, str | bytes) else [answer.result() for answer in answers]


# One decoding step.


def _last_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return linear(hidden[:, -1], weight)


def _eager_step(model: Model, cache: Any, tokens: Tensor) -> Tensor:
    """A CPU's bf16 matmuls go to oneDNN, but for one row torch's own kernel is faster. Nothing else minds the flag."""
    onednn: Any = torch.backends.mkldnn
    was_enabled = onednn.enabled
    onednn.enabled = was_enabled and len(tokens) > 1
    try:
        return model(tokens, cache, _last_logits)
    finally:
        onednn.enabled = was_enabled


@contextmanager
def _decode_step(model: Model, cache: Any, compiler: Compiler | None) -> Iterator[Callable[[Tensor], Tensor]]:
    """A function from (batch, 1) tokens to the next logits. One compiled block serves all the layers."""
    if compiler is None:
        yield partial(_eager_step, model, cache)
        return
    with ExitStack() as stack:
        for block in blocks_of(model):
            stack.callback(setattr, block, "forward", block.forward)
            forward = compiler(type(block).forward, dynamic=True)  # without the wrappers of a run that is training
            block.forward = partial(forward, block)  # type: ignore[method-assign]
        step = partial(model, cache=cache, head=compiler(_last_logits))
        yield _graphed(step, cache) if isinstance(cache, KVCache) and cache.length.is_cuda else step


def _graphed(step: Callable[[Tensor], Tensor], cache: KVCache) -> Callable[[Tensor], Tensor]:
    """Record the whole step as a CUDA graph: launching its kernels one by one takes longer than running them."""
    tokens = torch.zeros_like(cache.padding)
    step(tokens)  # compiles; the real token will overwrite this one's slot
    cache.length -= 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step(tokens)

    def replay(new_tokens: Tensor) -> Tensor:
        tokens.copy_(new_tokens)
        graph.replay()
        return logits

    return replay


# The command.


@dataclass
class _Session:
    args: argparse.Namespace
    model: Model
    tokenizer: Tokenizer
    compiler: Compiler | None

    def prompt(self, text: str, history: Sequence[Message] = ()) -> Any:
        if not self.args.chat:
            return text
        system = [] if self.args.system is None else [{"role": "system", "content": self.args.system}]
        return [*system, *history, {"role": "user", "content": text}]

    def length(self, prompt: Prompt) -> int:
        return len(encode_prompt(self.tokenizer, prompt))

    def answer(self, prompts: list[Prompt], row_numbers: Sequence[int] = (0,)) -> list[str]:
        """Shows the text as it comes, unless it is for a file's rows, and then the speed."""
        args = self.args
        times = [time.perf_counter()]

        def on_text(_: int, text: Any) -> None:
            times.append(time.perf_counter())
            if args.raw:
                sys.stdout.buffer.write(text)
                sys.stdout.buffer.flush()
            elif not args.prompts:
                print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)

        options = {
            key: getattr(args, key) for key in ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop")
        }
        options |= {"on_text": on_text, "compiler": self.compiler, "row_numbers": row_numbers}
        results = generate(self.model, self.tokenizer, prompts, **options)
        if not args.prompts and (args.chat or sys.stdout.isatty()):
            print(flush=True)
        count = len(times) - 1
        if count:
            speed = f"{count / (times[-1] - times[0]):.1f} tokens/s"
            print(f"[{count} tokens, {speed}, the first after {times[1] - times[0]:.2f} s]", file=sys.stderr)
        return results


def _answer_rows(session: _Session, rows: list[Row]) -> None:
    """One line of JSON for each row, in order. A row that cannot be answered says why, and the others go on."""
    for start in range(0, len(rows), session.args.batch_size):
        batch = dict(enumerate(rows[start : start + session.args.batch_size], start))
        for row in batch.values():
            try:
                if not row.error:
                    _check_fits(session.model, session.length(session.prompt(row.prompt)))
            except ValueError as error:
                row.error = str(error)
        numbers = [number for number, row in batch.items() if not row.error]
        completions = session.answer([session.prompt(batch[number].prompt) for number in numbers], numbers)
        answered = dict(zip(numbers, completions, strict=True))
        for number, row in batch.items():
            print(row.as_json(answered.get(number)), flush=True)
    blank = [row for row in rows if not row.error and not row.prompt.strip()]
    if blank:
        note = f"note: {len(blank):,} blank prompts were answered like the others; the first is {blank[0].where}"
        print(printable(note), file=sys.stderr)
    failed = [row for row in rows if row.error]
    if failed:
        problem = f"{len(failed):,} of {len(rows):,} rows have no completion. {failed[0].where}: {failed[0].error}"
        if len(failed) == len(rows):
            raise Mistake(problem)
        print(printable(f"warning: {problem}"), file=sys.stderr)


def _typed_turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline()
        if not line:
            return
        turn = decode_text(line, "stdin").strip()
        if turn:
            yield turn


def _chat(session: _Session) -> None:
    history: list[Message] = []
    for number, turn in enumerate(_typed_turns()):
        while history and session.length(session.prompt(turn, history)) > session.model.config.max_seq_len:
            print("note: the context is full, so the oldest exchange is forgotten", file=sys.stderr)
            del history[:2]
        (reply,) = session.answer([session.prompt(turn, history)], [number])
        history += [{"role": "user", "content": turn}, {"role": "assistant", "content": reply}]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Sample text from a model, or chat with it.")
    add_model_arguments(parser)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", help="default: read from stdin")
    source.add_argument("--prompts", metavar="FILE", help='one a line, or rows with a "prompt"; writes JSONL')
    add("--chat", action="store_true", help="use the model's chat format; without a prompt, each line is a turn")
    add("--raw", action="store_true", help="read and write bytes, unchanged, and not text")
    add("--system", help="the system message of a chat")
    add("--max_new_tokens", type=int, default=256, help="default: %(default)s")
    add("--temperature", type=float, default=0.8, help="0 always takes the likeliest token; default: %(default)s")
    add("--top_k", type=int, default=0, help="default: off")
    add("--top_p", type=float, default=1.0, help="default: off")
    add("--seed", type=int, help="default: a new one each time")
    add("--stop", action="append", default=[], help="a text or a control token's name to stop at; may be repeated")
    add("--batch_size", type=int, default=8, help="for --prompts; default: %(default)s")
    add("--compile", choices=["auto", "true", "false"], default="auto", help="default: on CUDA, and for long jobs")
    args = parser.parse_args()
    if (args.system is not None and not args.chat) or args.batch_size < 1:
        parser.error("--system needs --chat, and --batch_size is at least 1")
    if args.raw and (args.chat or args.prompts or sys.stdout.isatty()):
        parser.error("--raw takes one plain prompt, and writes to a file or a pipe")
    return args


def _load(args: argparse.Namespace) -> _Session:
    tune_malloc()
    model, tokenizer = load_model(args.model, args.dtype, args.device, args.quant, args.base)
    device = next(model.parameters()).device
    is_long = not args.prompts and sum(p.numel() for p in model.parameters()) * args.max_new_tokens > COMPILE_PAYS_FROM
    is_compiled = args.compile == "true" or (args.compile == "auto" and (device.type == "cuda" or is_long))
    return _Session(args, model, tokenizer, find_compiler(device, decoding=True) if is_compiled else None)


def main() -> None:
    args = _arguments()
    with clear_errors():
        rows = read_prompts(Path(args.prompts)) if args.prompts else []
        if args.system is not None:
            args.system = decode_text(os.fsencode(args.system), "--system")
        session = _load(args)
        if rows:
            _answer_rows(session, rows)
        elif args.raw:
            session.answer([sys.stdin.buffer.read() if args.prompt is None else os.fsencode(args.prompt)])
        elif args.prompt is not None:
            session.answer([session.prompt(decode_text(os.fsencode(args.prompt), "--prompt"))])
        elif args.chat:
            _chat(session)
        else:
            if sys.stdin.isatty():
                print("Type a prompt, and end it with Ctrl-D.", file=sys.stderr)
            session.answer([decode_text(sys.stdin.buffer.read(), "stdin").replace("\r\n", "\n")])


if __name__ == "__main__":
    main()
