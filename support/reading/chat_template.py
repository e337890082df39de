"""Running a chat's Jinja template: the text of a conversation, and where in it the answers lie.

A template is a stranger's program. Jinja's sandbox keeps it away from files, but not from looping for ever or filling
the memory. So this file also runs as a process of its own, under limits, and imports nothing of ours.

A ValueError refuses one conversation. A RuntimeError says that the template is of no use for any.
"""

import json
import os
import re
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, ext, sandbox

SECONDS = 3  # of CPU time for one conversation, and one more for every ten turns
LONG_CHAT = 128  # turns
UNSAFE = f"the chat template leaves its sandbox, takes over {SECONDS} s or 1 GB, or writes over ten times a chat's size"
# Halves of surrogate pairs are not characters, so no text holds them.
BREAK = "\ud800"  # put inside a control token's name in a message, until the template's own tokens have been found
HOLE = "\ud801"  # put in place of an answer, to see what the template writes around it

Messages = list[dict[str, Any]]  # an answer with "weight": 0 is context, and not spoken
Layout = tuple[str, list[tuple[int, int, int]]]  # the text, and where each answer starts, ends, and its turn ends

Render = Callable[[Messages], str]


def lay_out(source: str, roles: dict[str, str], messages: Messages) -> Layout:
    render = partial(_render, source, roles)
    text = render(messages)
    spoken = [turn for turn, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0]
    answers = _find_nearby(render, messages, spoken, text) if len(messages) > LONG_CHAT else []
    return text, answers or [_find_answer(render, messages, turn, text) for turn in spoken]


def _find_answer(render: Render, messages: Messages, turn: int, text: str) -> tuple[int, int, int]:
    """A template is a program, so we ask it where an answer lies, by rendering variants of the chat."""

    def around(later: Messages) -> list[str]:  # all that is written before the answer and its reasoning, and after
        hollow = {key: value for key, value in messages[turn].items() if not re.search("reason|think|thought", key)}
        shown = render([*messages[:turn], hollow | {"content": HOLE}, *later])
        if HOLE not in shown:
            raise ValueError("the chat template leaves an answer out")
        return shown.rsplit(HOLE, 1)

    before, after = around(messages[turn + 1 :])
    end = len(text) - shared_start(text[::-1], after[::-1])
    closing = after if turn == len(messages) - 1 else around([])[1]
    prompt = ""
    with suppress(ValueError):
        prompt = render(messages[:turn]) if turn else ""
    # Some templates write a turn differently once it is answered, so the prompt is not the start of the text.
    follows_prompt = prompt and text.startswith(prompt) and messages[turn - 1]["role"] != "assistant"
    said = (m["content"].strip() for m in messages[:turn] if m["role"] != "assistant")
    if not follows_prompt and any(words in prompt and words not in text for words in said):
        raise ValueError("the chat template drops a system message or a question later on; set data.chat_template")
    return len(prompt) if follows_prompt else shared_start(text, before), end, end + len(closing)


def _find_nearby(render: Render, messages: Messages, spoken: list[int], text: str) -> list[tuple[int, int, int]]:
    """The same without quadratic time: render only the first turns, those from the answer before, and a question."""
    answers: list[tuple[int, int, int]] = []
    for previous, turn in zip([0, *spoken], spoken, strict=False):
        skipped = max(0, previous - 5) // 2 * 2  # an even number, so that the roles still take turns
        question = next(([m] for m in messages[turn + 1 :] if m["role"] == "user"), messages[turn + 1 : turn + 2])
        near = messages[: min(3, turn + 1)] + messages[3 + skipped : turn + 1] + question
        shown = render(near)
        shift = answers[-1][1] - _find_answer(render, near, previous - skipped, shown)[1] if skipped else 0
        start, end, turn_end = _find_answer(render, near, turn - skipped, shown)
        if text[start + shift : end + shift] != shown[start:end]:  # the template numbers its turns
            return []
        answers.append((start + shift, end + shift, turn_end + shift))
    return answers


def _render(source: str, roles: dict[str, str], messages: Messages) -> str:
    is_open = messages[-1]["role"] != "assistant"
    try:
        return _compile(source).render(roles, messages=messages, add_generation_prompt=is_open)
    except (sandbox.SecurityError, MemoryError, OverflowError, RecursionError):
        raise RuntimeError(UNSAFE) from None
    except (TemplateSyntaxError, SyntaxError) as error:
        raise RuntimeError(f"line {error.lineno} of the chat template is not valid Jinja ({error})") from None
    except Exception as error:  # a template can fail in any way that Python can
        raise ValueError(f"the chat template refuses this conversation: {str(error)!r:.200}") from None


def shared_start(a: str | list[int], b: str | list[int]) -> int:
    length = min(len(a), len(b))
    return length if a[:length] == b[:length] else next(i for i in range(length) if a[i] != b[i])


@lru_cache
def _compile(source: str) -> Template:
    # The variables, functions and settings are those that transformers gives a template.
    jinja = sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols])
    jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own would escape HTML
    # Some templates mark the answers with {% generation %}. We find them without it, so it is a plain block.
    template = jinja.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))
    template.globals = {  # a plain dict, since each render copies them, which is slow from Jinja's ChainMap
        **jinja.globals,
        "tools": None,
        "documents": None,
        "raise_exception": _raise_exception,
        "strftime_now": datetime(2024, 7, 26).strftime,  # a run's data must not change. Llama 3.1's template has it too
    }
    return template


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


# The process of its own. It answers each line of JSON with a layout or an error, and ends when its stdin closes.

_idle: dict[int, list[Popen]] = {}  # by the process that started them, since a fork must not share one


def lay_out_apart(source: str, roles: dict[str, str], messages: Messages) -> Layout:
    idle = _idle.setdefault(os.getpid(), [])
    options: Any = {"stdin": PIPE, "stdout": PIPE, "stderr": DEVNULL, "start_new_session": True}  # deaf to Ctrl-C
    worker: Any = idle.pop() if idle else Popen([sys.executable, "-P", __file__], **options, text=True)
    try:
        print(json.dumps([source, roles, messages]), file=worker.stdin, flush=True)
        reply = json.loads(worker.stdout.readline())
    except (BrokenPipeError, ValueError):  # it met a limit
        raise RuntimeError(UNSAFE) from None
    idle.append(worker)
    if isinstance(reply, dict):
        raise (ValueError if reply["is_refusal"] else RuntimeError)(reply["error"])
    return reply


if __name__ == "__main__":
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    for line in sys.stdin:
        request = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, SECONDS + len(request[-1]) / 10)  # its signal ends this process
        try:
            reply: Any = lay_out(*request)
            if len(reply[0]) > 10 * len(line) + 100_000:
                raise RuntimeError(UNSAFE)
        except (ValueError, RuntimeError) as error:
            reply = {"error": str(error), "is_refusal": isinstance(error, ValueError)}
        print(json.dumps(reply), flush=True)
