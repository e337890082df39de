"""Sample text from a model, or chat with it.

    python generate.py MODEL --prompt "Once upon a time"
    python generate.py MODEL --chat

From Python, with any model in memory: `generate(model, tokenizer, "Once upon a time", max_new_tokens=50)`.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cli import add_model_arguments, clear_errors, printable
from convert_weights import load_model
from data import read_documents
from hardware import Compiler, find_compiler, tune_malloc
from model import Block, KVCache, Model, blocks_of, linear
from tokenizer import ByteTokenizer, Message, TextStream, Tokenizer, decode_text

PREFILL_CHUNK = 512  # a long prompt goes in by parts, which bounds the attention mask

Prompt = str | bytes | list[Message]


def pick(logits: Tensor, temperature: float, top_k: int, top_p: float, generator: torch.Generator) -> Tensor:
    """One token for each row of (batch, vocab) logits."""
    if temperature == 0:
        return logits.argmax(-1)
    logits, ids = logits.float(), None
    if top_k or top_p < 1:
        logits, ids = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = ((logits - logits.amax(-1, keepdim=True)) / max(temperature, 1e-30)).softmax(-1)
    if top_p < 1:  # keep the fewest likeliest tokens that add up to top_p
        probabilities *= probabilities.cumsum(-1) - probabilities < top_p
    cumulative = probabilities.cumsum(-1)
    draw = torch.rand(len(logits), 1, generator=generator, device=logits.device) * cumulative[:, -1:]
    choice = torch.searchsorted(cumulative, draw).clamp(max=logits.shape[-1] - 1)
    return (choice if ids is None else ids.gather(1, choice))[:, 0]


def _last_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return linear(hidden[:, -1], weight)


@contextmanager
def _decode_step(model: Model, cache: Any, compiler: Compiler | None) -> Iterator[Callable[[Tensor], Tensor]]:
    """A function from (batch, 1) tokens to the next logits. One compiled block serves all the layers."""
    if compiler is None:
        yield partial(model, cache=cache, head=_last_logits)
        return
    forward = compiler(Block.forward, dynamic=True)
    with ExitStack() as stack:
        for block in blocks_of(model):
            stack.callback(setattr, block, "forward", block.forward)
            block.forward = partial(forward, block)  # type: ignore[method-assign]
        step = partial(model, cache=cache, head=compiler(_last_logits))
        yield _graphed(step, cache) if isinstance(cache, KVCache) and cache.length.is_cuda else step


def _graphed(step: Callable[[Tensor], Tensor], cache: KVCache) -> Callable[[Tensor], Tensor]:
    """Record the whole step as a CUDA graph: launching its kernels one by one takes longer than running them."""
    tokens = torch.zeros_like(cache.padding)
    step(tokens)  # compiles; the real token will overwrite this one's slot
    cache.length -= 1
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step(tokens)

    def replay(new_tokens: Tensor) -> Tensor:
        tokens.copy_(new_tokens)
        graph.replay()
        return logits

    return replay


def _fill_window(
    model: Model, prompts: list[list[int]], count: int, choose: Callable[[Tensor], Tensor], compiler: Compiler | None
) -> Iterator[list[int]]:
    """Prompts are padded on the left by whole patches. One that is still longer than others is fed its own tokens."""
    device, longest, patch = next(model.parameters()).device, max(map(len, prompts)), model.config.patch_size
    padding = [(longest - len(prompt)) // patch * patch for prompt in prompts]
    rows = [[0] * pad + prompt for pad, prompt in zip(padding, prompts, strict=True)]
    ends, cache = list(map(len, rows)), model.new_cache(torch.tensor(padding, device=device), longest + count - 1)
    for chunk in torch.tensor([row[: min(ends)] for row in rows], device=device).split(PREFILL_CHUNK, dim=1):
        logits = model(chunk, cache, _last_logits)
    with ExitStack() as stack:
        step = None
        for slot in range(min(ends), longest + count):
            for row, token in zip(rows, choose(logits).tolist(), strict=True):
                if len(row) == slot:
                    row.append(token)
            if slot >= longest:
                yield [row[end + slot - longest] for row, end in zip(rows, ends, strict=True)]
            if slot + 1 < longest + count:
                step = step or stack.enter_context(_decode_step(model, cache, compiler))  # after the first token is out
                logits = step(torch.tensor([[row[slot]] for row in rows], device=device))


@torch.no_grad()
def stream_tokens(
    model: Model, prompts: list[list[int]], count: int, choose: Callable[[Tensor], Tensor],
    compiler: Compiler | None = None,
) -> Iterator[list[int]]:  # fmt: skip
    """The next token of each prompt, `count` times. When the context fills up, its older half is forgotten."""
    context, rows = model.config.max_seq_len, [list(prompt) for prompt in prompts]
    if (longest := max(map(len, rows))) > context:
        raise ValueError(f"the prompt is {longest:,} tokens long, but this model reads at most {context:,}; shorten it")
    while count > 0:
        steps = min(count, context - max(map(len, rows)) + 1)
        for tokens in _fill_window(model, rows, steps, choose, compiler):
            yield tokens
            for row, token in zip(rows, tokens, strict=True):
                row.append(token)
        count, rows = count - steps, [row[-max(1, context // 2) :] for row in rows]


class Continuation:
    """One answer as it grows. Text that may yet turn out to be the start of a stop text is held back."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stop: Sequence[str | int] | None) -> None:
        self.is_raw = isinstance(prompt, bytes)  # then the text is Latin-1, which has a character for each byte
        continues = isinstance(prompt, str) and prompt != ""
        self.stream = TextStream(tokenizer, continues, "latin-1" if self.is_raw else "utf-8")
        stops = [] if stop is None else [*tokenizer.stop_ids, *(tokenizer.special.get(str(s), s) for s in stop)]
        self.stop_ids, self.stop_texts = {*stops}, [text for text in stops if isinstance(text, str) and text]
        self.text, self.shown, self.done = "", 0, False

    def add(self, token: int, is_last: bool) -> Any:
        """Take a token, and return the text that has become final."""
        self.done = is_last or token in self.stop_ids
        if token not in self.stop_ids:
            self.text += self.stream.add(token)
        if self.done:
            self.text += self.stream.finish()
        if found := [at for text in self.stop_texts if (at := self.text.find(text, self.shown)) >= 0]:
            self.text, self.done = self.text[: min(found)], True
        starts = (n for text in self.stop_texts for n in range(len(text)) if self.text.endswith(text[:n]))
        shown, self.shown = self.shown, len(self.text) - (0 if self.done else max(starts, default=0))
        return self.result(shown)

    def result(self, start: int = 0) -> Any:
        return self.text[start : self.shown].encode("latin-1") if self.is_raw else self.text[start : self.shown]


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    if isinstance(prompt, bytes):
        if not isinstance(tokenizer, ByteTokenizer):
            raise ValueError("raw bytes need a model with the bytes tokenizer")
        return list(prompt) or [tokenizer.start_id]
    if not isinstance(prompt, str):
        return tokenizer.encode_chat(prompt)[0]
    ids = tokenizer.encode(prompt)
    return ids if ids and tokenizer.bos_id is None else [tokenizer.start_id, *ids]


def generate(
    model: Model, tokenizer: Tokenizer, prompts: str | bytes | Sequence[Prompt], max_new_tokens: int = 256,
    temperature: float = 0.8, top_k: int = 0, top_p: float = 1.0, seed: int | None = None,
    stop: Sequence[str | int] | None = (), on_text: Callable[[int, Any], object] | None = None,
    compiler: Compiler | None = None,
) -> Any:  # fmt: skip
    """Continue one text and return a string, or a list of texts and conversations and return a list of strings.

    `stop` adds texts, token ids and names of control tokens to the tokenizer's own stop tokens; with None, nothing
    stops. `on_text(row, text)` is called after every token, with whole characters only. With the bytes tokenizer,
    a prompt of bytes is answered in bytes.
    """
    if not (temperature >= 0 and top_k >= 0 and 0 < top_p <= 1 and max_new_tokens >= 0):
        raise ValueError("temperature, top_k and max_new_tokens cannot be negative, and top_p is above 0 and at most 1")
    rows = [prompts] if isinstance(prompts, str | bytes) else prompts
    answers = [Continuation(tokenizer, prompt, stop) for prompt in rows]
    generator = torch.Generator(next(model.parameters()).device)
    generator.seed() if seed is None else generator.manual_seed(seed % 2**63)

    def choose(logits: Tensor) -> Tensor:  # ids beyond the tokenizer's only pad the vocabulary
        return pick(logits[:, : tokenizer.vocab_size], temperature, top_k, top_p, generator)

    ids = [encode_prompt(tokenizer, prompt) for prompt in rows]
    for step, tokens in enumerate(stream_tokens(model, ids, max_new_tokens, choose, compiler), 1):
        for i, (answer, token) in enumerate(zip(answers, tokens, strict=True)):
            if not answer.done:
                text = answer.add(token, is_last=step == max_new_tokens)
                if on_text:
                    on_text(i, text)
        if all(answer.done for answer in answers):
            break
    return answers[0].result() if isinstance(prompts, str | bytes) else [answer.result() for answer in answers]


def _read_prompts(path: str) -> list[str]:
    """One prompt for each line of a text file, or for each "prompt" field of a JSONL file."""
    parts = [(str(text), closes) for _, text, closes in read_documents(Path(path), "prompt")]
    is_plain = not all(closes for _, closes in parts)
    prompts = "".join(text for text, _ in parts).split("\n") if is_plain else [text for text, _ in parts]
    if not (prompts := [prompt for prompt in prompts if prompt.strip()]):
        raise ValueError(f"{path}: there are no prompts in this file")
    return prompts


def _typed_turns() -> Iterator[str]:
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if turn := decode_text(line, "stdin").strip():
            yield turn


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Sample text from a model, or chat with it.")
    add_model_arguments(parser)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", help="default: read from stdin")
    source.add_argument("--prompts", metavar="FILE", help='one a line, or JSONL with a "prompt" field; writes JSONL')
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


def main() -> None:
    args = _arguments()
    with clear_errors():
        prompts = _read_prompts(args.prompts) if args.prompts else []
        tune_malloc()
        model, tokenizer = load_model(args.model, args.dtype, args.device, args.quant)
        device, weight_count = next(model.parameters()).device, sum(p.numel() for p in model.parameters())
        pays = device.type == "cuda" or (not prompts and weight_count * args.max_new_tokens > 2e11)
        compiler = find_compiler(device) if args.compile == "true" or (args.compile == "auto" and pays) else None
        history = [] if args.system is None else [{"role": "system", "content": args.system}]

        def answer(texts: list[Any]) -> list[str]:
            rows: list[Prompt] = [[*history, {"role": "user", "content": t}] if args.chat else t for t in texts]
            times = [time.perf_counter()]

            def on_text(_: int, text: Any) -> None:
                times.append(time.perf_counter())
                if args.raw:
                    sys.stdout.buffer.write(text)
                    sys.stdout.buffer.flush()
                elif not prompts:
                    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)

            options = args.max_new_tokens, args.temperature, args.top_k, args.top_p, args.seed, args.stop
            results: list[str] = generate(model, tokenizer, rows, *options, on_text, compiler)
            if not prompts and (args.chat or sys.stdout.isatty()):
                print(flush=True)
            if count := len(times) - 1:
                speed = f"{count / (times[-1] - times[0]):.1f} tokens/s"
                print(f"[{count} tokens, {speed}, the first after {times[1] - times[0]:.2f} s]", file=sys.stderr)
            return results

        if prompts:
            for batch in (prompts[i : i + args.batch_size] for i in range(0, len(prompts), args.batch_size)):
                for prompt, text in zip(batch, answer(batch), strict=True):
                    print(json.dumps({"prompt": prompt, "completion": text}, ensure_ascii=False), flush=True)
        elif args.raw:
            answer([sys.stdin.buffer.read() if args.prompt is None else os.fsencode(args.prompt)])
        elif args.prompt is not None:
            answer([decode_text(os.fsencode(args.prompt), "--prompt")])
        elif not args.chat:
            if sys.stdin.isatty():
                print("Type a prompt, and end it with Ctrl-D.", file=sys.stderr)
            answer([decode_text(sys.stdin.buffer.read(), "stdin").replace("\r\n", "\n")])
        else:
            for turn in _typed_turns():
                first, asked = int(args.system is not None), {"role": "user", "content": turn}
                while history[first:] and len(tokenizer.encode_chat([*history, asked])[0]) > model.config.max_seq_len:
                    print("note: the context is full, so the oldest exchange is forgotten", file=sys.stderr)
                    del history[first : first + 2]
                reply = answer([turn])[0]
                history += [asked, {"role": "assistant", "content": reply}]


if __name__ == "__main__":
    main()
