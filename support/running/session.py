"""The session of generate.py: where its prompts come from, and how its answers are shown."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from support.reading.files import decode_text
from support.reading.prompts import Row
from support.running.messages import Mistake, printable, say
from tokenizer import Message


@dataclass
class Session:
    args: Namespace
    encode: Callable[[Any], list[int]]  # encode_prompt, with the tokenizer and the context filled in
    limit: int  # of a prompt on stdin, in bytes
    generate: Callable[..., list[str]]  # likewise, with the model and the ways of sampling

    def run(self, rows: list[Row]) -> None:
        args = self.args
        if rows:
            self.answer_rows(rows)
        elif args.prompt is not None:
            content = os.fsencode(args.prompt)
            self.answer([content if args.raw else self.prompt(decode_text(content, "--prompt"))])
        elif args.chat:
            self.chat()
        else:
            content = self.read(sys.stdin.buffer.read, "Type a prompt, and end it with Ctrl-D.\n")
            self.answer([content if args.raw else decode_text(content, "stdin").replace("\r\n", "\n")])

    def read(self, reader: Callable[[int], bytes], invitation: str) -> bytes:
        if sys.stdin.isatty():
            os.write(2, invitation.encode())  # stdout holds only the answers
        content = reader(self.limit + 1)
        if len(content) > self.limit:
            raise Mistake(f"stdin: the prompt is over {self.limit:,} bytes long, too long for this model; shorten it")
        return content

    def prompt(self, text: str, history: Sequence[Message] = ()) -> Any:
        turns = [*history, {"role": "user", "content": text}]
        if self.args.system is not None:
            turns.insert(0, {"role": "system", "content": decode_text(os.fsencode(self.args.system), "--system")})
        return turns if self.args.chat else text

    def answer(self, prompts: list[Any], numbers: Sequence[int] = (0,)) -> list[str]:
        """Shows the text as it comes, unless it is for a file's rows, and then the speed."""
        times = [time.perf_counter()]

        def on_text(_: int, text: Any) -> None:
            times.append(time.perf_counter())
            if self.args.raw:
                sys.stdout.buffer.write(text)
                sys.stdout.buffer.flush()
            elif not self.args.prompts:
                print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)

        results = self.generate(prompts, on_text=on_text, row_numbers=numbers)
        if not self.args.prompts and (self.args.chat or sys.stdout.isatty()):
            print(flush=True)
        if count := len(times) - 1:
            speed = count / (times[-1] - times[0])
            say(f"[{count} tokens, {speed:.1f} tokens/s, the first after {times[1] - times[0]:.2f} s]")
        return results

    def answer_rows(self, rows: list[Row]) -> None:
        """One line of JSON for each row, in order. A row that cannot be answered says why, and the others go on."""
        for start in range(0, len(rows), self.args.batch_size):
            batch = dict(enumerate(rows[start : start + self.args.batch_size], start))
            for row in batch.values():
                row.error = row.error or self.problem(self.prompt(row.prompt))
            prompts = {number: self.prompt(row.prompt) for number, row in batch.items() if not row.error}
            answers = dict(zip(prompts, self.answer(list(prompts.values()), list(prompts)), strict=True))
            for number, row in batch.items():
                print(row.as_json(answers.get(number)), flush=True)
        if failed := [row for row in rows if row.error]:
            problem = f"{len(failed):,} of {len(rows):,} rows have no completion. {failed[0].where}: {failed[0].error}"
            if len(failed) == len(rows):
                raise Mistake(problem)
            say(f"warning: {problem}")

    def problem(self, prompt: Any) -> str:
        try:
            self.encode(prompt)
        except ValueError as error:
            return str(error)
        return ""

    def chat(self) -> None:
        history: list[Message] = []
        lines: Iterator[bytes] = iter(lambda: self.read(sys.stdin.buffer.readline, "> "), b"")
        for number, turn in enumerate(filter(None, (decode_text(line, "stdin").strip() for line in lines))):
            while history and self.problem(self.prompt(turn, history)) and not self.problem(self.prompt(turn)):
                say("note: the context is full, so the oldest exchange is forgotten")
                del history[:2]
            (reply,) = self.answer([self.prompt(turn, history)], [number])
            history += [{"role": "user", "content": turn}, {"role": "assistant", "content": reply}]
