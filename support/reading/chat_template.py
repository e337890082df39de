"""Running a chat's Jinja template: the text of a conversation, and where in it the answers lie.

A template is a stranger's program. Jinja's sandbox keeps it away from files, but not from looping for ever or filling
the memory. So this file also runs as a process of its own, under limits, and imports nothing of ours.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

SECONDS = 3  # of CPU time for one conversation, and one more for every hundred turns
MEMORY = 2**30
LONG_CHAT = 128  # turns
TODAY = datetime(2024, 7, 26)  # for templates that print the date. Llama 3.1's has this one written in
# Halves of surrogate pairs are not characters, so no text holds them.
BREAK = "\ud800"  # put inside a control token's name in a message, until the template's own tokens have been found
HOLE = "\ud801"  # put in place of an answer, to see what the template writes around it

Messages = list[dict[str, Any]]  # an answer with "weight": 0 is context, and not spoken
Render = Callable[[Messages], str]
Layout = tuple[str, list[tuple[int, int, int]]]  # the text, and where each answer starts, ends, and its turn ends


class Refusal(Exception):
    """Of one conversation."""


class Unusable(Exception):
    """For any conversation."""


def lay_out(source: str, roles: dict[str, str], messages: Messages) -> Layout:
    """Unless the assistant spoke last, the text ends with the generation prompt."""
    render = partial(_render, _compile(source), roles)
    text = render(messages)
    spoken = [turn for turn, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0]
    if len(messages) <= LONG_CHAT:
        return text, [_find_answer(render, messages, turn, text) for turn in spoken]
    # To render it all for each answer takes quadratic time. So keep only the first turns, those from the answer
    # before, and the next question, by which some templates tell that an answer is not the last.
    answers: list[tuple[int, int, int]] = []
    for previous, turn in zip([0, *spoken], spoken, strict=False):
        skipped = max(0, previous - 5) // 2 * 2  # an even number, so that the roles still take turns
        later = messages[turn + 1 :]
        question = next(([m] for m in later if m["role"] == "user"), later[:1])
        near = messages[: min(3, turn + 1)] + messages[3 + skipped : turn + 1] + question
        shown = render(near)
        shift = answers[-1][1] - _find_answer(render, near, previous - skipped, shown)[1] if skipped else 0
        start, end, turn_end = _find_answer(render, near, turn - skipped, shown)
        if text[start + shift : end + shift] != shown[start:end]:
            raise Refusal(f"the chat template writes a turn by its number, so it can have at most {LONG_CHAT}")
        answers.append((start + shift, end + shift, turn_end + shift))
    return text, answers


def _find_answer(render: Render, messages: Messages, turn: int, text: str) -> tuple[int, int, int]:
    """A template is a program, so we ask it, by rendering variants of the chat."""
    before, after = _around_answer(render, messages, turn)
    end = len(text) - shared_start(text[::-1], after[::-1])
    closing = after if turn == len(messages) - 1 else _around_answer(render, messages[: turn + 1], turn)[1]
    prompt = ""
    with suppress(Refusal):
        prompt = render(messages[:turn]) if turn else ""
    if prompt and text.startswith(prompt) and messages[turn - 1]["role"] != "assistant":
        return len(prompt), end, end + len(closing)
    # Some templates write a turn differently once it is answered, so the prompt is not the start of the text.
    for earlier in messages[:turn]:
        said = earlier["content"].strip()
        if earlier["role"] != "assistant" and said in prompt and said not in text:
            advice = "move its text into the user's turn, or set data.chat_template"
            raise Refusal(f"the chat template drops a {earlier['role']} message once it is answered; {advice}")
    return shared_start(text, before), end, end + len(closing)


def _around_answer(render: Render, messages: Messages, turn: int) -> tuple[str, str]:
    """All that the template writes before an answer, and all that it writes after. Its reasoning is part of it."""
    hollow = {key: value for key, value in messages[turn].items() if not re.search("reason|think|thought", key)}
    before, hole, after = render([*messages[:turn], hollow | {"content": HOLE}, *messages[turn + 1 :]]).rpartition(HOLE)
    if not hole:
        raise Refusal("the chat template leaves an answer out")
    return before, after


def shared_start(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the longest start that two sequences share."""
    length = min(len(a), len(b))
    return length if a[:length] == b[:length] else next(i for i in range(length) if a[i] != b[i])


# Jinja, with the variables, functions and settings that transformers gives it.


def _render(template: jinja2.Template, roles: dict[str, str], messages: Messages) -> str:
    is_open = messages[-1]["role"] != "assistant"
    try:
        return template.render(roles, messages=messages, add_generation_prompt=is_open, tools=None, documents=None)
    except SecurityError as error:
        raise Unusable(f"the chat template is not safe to run ({error})") from None
    except (MemoryError, OverflowError, RecursionError):
        raise Unusable(_TOO_MUCH) from None
    except Exception as error:  # a template can fail in any way that Python can
        reason = str(error).replace(BREAK, "").replace(HOLE, "")
        raise Refusal(f"the chat template refuses this conversation: {reason:.200}") from None


@lru_cache
def _compile(source: str) -> jinja2.Template:
    # Some templates mark the answers with {% generation %}. We find them without it, so it is a plain block.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda format: TODAY.strftime(format)}
    try:
        template = sandbox.from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise Unusable(
            f"line {getattr(error, 'lineno', 1)} of the chat template is not valid Jinja ({error})"
        ) from None
    template.globals = dict(template.globals)  # each render copies them, which is slow from a ChainMap
    return template


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)  # Jinja's own would escape HTML


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# The process of its own. It answers a line of JSON with a line of JSON, and ends when its stdin closes.

_TOO_MUCH = f"the chat template takes over {SECONDS} s or 1 GB for a conversation, or writes over ten times its size"
_idle: dict[int, list[subprocess.Popen]] = {}  # by the process that started them, since a fork must not share one


def lay_out_apart(source: str, roles: dict[str, str], messages: Messages) -> Layout:
    idle = _idle.setdefault(os.getpid(), [])
    worker: Any = idle.pop() if idle else None
    if worker is None or worker.poll() is not None:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        worker = subprocess.Popen([sys.executable, "-P", __file__], **pipes, start_new_session=True)  # deaf to Ctrl-C
    with suppress(BrokenPipeError):
        worker.stdin.write(json.dumps([source, roles, messages]).encode() + b"\n")
        worker.stdin.flush()
    reply = worker.stdout.readline()
    if not reply:
        raise Unusable(_TOO_MUCH)
    idle.append(worker)
    error, result = json.loads(reply)
    if error:
        raise (Refusal if error == "Refusal" else Unusable)(result)
    return result


def _serve() -> None:
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    for request in sys.stdin.buffer:
        source, roles, messages = json.loads(request)
        signal.setitimer(signal.ITIMER_PROF, SECONDS + len(messages) / 100)  # its signal ends this process
        try:
            text, answers = lay_out(source, roles, messages)
            reply = ["", [text, answers]] if len(text) < 10 * len(request) + 100_000 else ["Unusable", _TOO_MUCH]
        except (Refusal, Unusable) as error:
            reply = [type(error).__name__, str(error)]
        sys.stdout.buffer.write(json.dumps(reply).encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
