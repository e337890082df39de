"""A conversation to ids and a loss mask, by the model's own Jinja template.

    ids, spoken = encode_chat(tokenizer, [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}])

A model must train on the ids that it will be served. So the whole conversation is rendered and tokenized just as
transformers' `apply_chat_template` does it, and only then do we look for the answers:

    <|im_start|>user⏎Hi<|im_end|>⏎<|im_start|>assistant⏎Hello<|im_end|>⏎
    └────────────── the generation prompt ─────────────┘└─── spoken ──┘

There is one difference: a message that spells a control token stays text.
"""

import bisect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn, Protocol

import jinja2
import jinja2.ext
import jinja2.sandbox

from support.reading.files import read_text
from support.running.messages import Mistake

Message = dict[str, Any]  # {"role": "user", "content": text}; an answer with "weight": 0 is context, and not spoken

TODAY = datetime(2024, 7, 26)  # for templates that print the date. Llama 3.1's has this one written in
# Halves of surrogate pairs are not characters, so no text holds them.
BREAK = "\ud800"  # put inside a control token's name in a message, until the template's own tokens have been found
HOLE = "\ud801"  # put in place of an answer, to see what the template writes around it


class Refused(Mistake):
    """The template cannot lay out this conversation, though it may suit others."""


class Tokenizer(Protocol):
    """What this file needs of tokenizer.py, which imports it."""

    special: dict[str, int]
    added: dict[str, dict[str, Any]]
    roles: dict[str, str]
    allowed: list[str]
    bos_id: int | None
    eos_id: int
    chat_template: str

    @property
    def chat_format(self) -> str | None: ...
    def split(self, text: str, controls: Iterable[str]) -> Iterator[tuple[int, str | int]]: ...
    def encode_part(self, part: str | int, position: int) -> Any: ...


def encode_chat(tokenizer: Tokenizer, messages: list[Message]) -> tuple[list[int], list[bool]]:
    """A conversation's ids, and which of them the assistant says. After a user's turn, the answer is left open."""
    if not messages:
        raise Refused("a conversation needs at least one message")
    forbidden = _first_characters(tuple(tokenizer.special), tuple(tokenizer.allowed))
    messages = [_as_text(message, forbidden) for message in messages]
    template = Template(template_of(tokenizer), tokenizer.roles)
    text = template.render(messages)
    encoded = EncodedText(tokenizer, text)
    spoken = [False] * len(encoded.ids)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight") != 0:
            start = encoded.tokens_before(_answer_start(template, messages, turn, text))
            end = encoded.tokens_before(_answer_end(tokenizer, template, messages, turn, text))
            spoken[start:end] = [True] * (end - start)
    return encoded.ids, spoken


def _as_text(message: Message, forbidden: re.Pattern[str]) -> Message:
    """The message, with a BREAK after the first character of each control token that it spells."""
    safe: Message = {}
    for key, value in message.items():
        if isinstance(value, str):
            if re.search("[\ud800-\udfff]", value):
                raise Mistake(f'the "{key}" of a message holds half of a surrogate pair, which is not a character')
            safe[key] = forbidden.sub(rf"\g<0>{BREAK}", value)
        elif isinstance(value, int | float):
            safe[key] = value
        elif value and key in ("content", "tool_calls"):
            raise Refused(f'the "{key}" of a message is not text')
    return safe


@lru_cache
def _first_characters(controls: tuple[str, ...], allowed: tuple[str, ...]) -> re.Pattern[str]:
    names = [name for name in controls if name not in allowed]
    return re.compile("|".join(f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in names) or "(?!)")


class EncodedText:
    """The ids of a rendered conversation, and the way from a place in its text to a place in its ids."""

    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self.tokenizer = tokenizer
        self.parts = list(tokenizer.split(text, tokenizer.special))  # (position, a token's id or the text between)
        self.ids: list[int] = []
        self.first_tokens = []  # where each part starts in the ids
        for position, part in self.parts:
            self.first_tokens.append(len(self.ids))
            self.ids += self._encode(part, position)

    def _encode(self, part: str | int, position: int) -> list[int]:
        part = part.replace(BREAK, "") if isinstance(part, str) else part
        return self.tokenizer.encode_part(part, position).tolist()

    def tokens_before(self, place: int) -> int:
        """A token that lies across `place`, such as a space joined to the first word of an answer, comes after it."""
        index = bisect.bisect_left(self.parts, place, key=lambda entry: entry[0]) - 1
        if index < 0:
            return 0
        position, part = self.parts[index]
        first = self.first_tokens[index]
        alone = self._encode(part[: place - position] if isinstance(part, str) else part, position)
        return first + _shared_start(alone, self.ids[first : first + len(alone)])


def _shared_start(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the longest start that two sequences share."""
    length = min(len(a), len(b))
    if a[:length] == b[:length]:
        return length
    return next(i for i in range(length) if a[i] != b[i])


# Finding an answer in the rendered text. A template is a program, so we ask it, by rendering variants of the chat.


def _answer_start(template: "Template", messages: list[Message], turn: int, text: str) -> int:
    """Where the generation prompt for this answer ends."""
    try:
        prompt = template.render(messages[:turn]) if turn else None
    except Refused:
        prompt = None
    if prompt is not None and text.startswith(prompt) and messages[turn - 1]["role"] != "assistant":
        return len(prompt)
    # Some templates write a turn differently once it is answered, so the prompt is not the start of the text.
    for earlier in messages[:turn]:
        said = str(earlier.get("content", "")).strip()
        if earlier["role"] != "assistant" and prompt is not None and said in prompt and said not in text:
            advice = "move its text into the user's turn, or set data.chat_template"
            raise Refused(f"the chat template drops a {earlier['role']} message once it is answered; {advice}")
    before, _ = _around_answer(template, messages, turn)
    return _shared_start(text, before)


def _answer_end(tokenizer: Tokenizer, template: "Template", messages: list[Message], turn: int, text: str) -> int:
    """Where the end-of-turn token after this answer ends, or without such a token, what closes the turn."""
    _, after = _around_answer(template, messages, turn)
    content_end = len(text) - _shared_start(text[::-1], after[::-1])
    closing = after if turn == len(messages) - 1 else _around_answer(template, messages[: turn + 1], turn)[1]
    closing = text[content_end : content_end + len(closing)]
    end_of_turn = _end_of_turn(tokenizer, closing)
    return content_end + (closing.index(end_of_turn) + len(end_of_turn) if end_of_turn else len(closing))


def _around_answer(template: "Template", messages: list[Message], turn: int) -> tuple[str, str]:
    """All that the template writes before the content of an answer, and all that it writes after."""
    hollow = [*messages[:turn], messages[turn] | {"content": HOLE}, *messages[turn + 1 :]]
    before, hole, after = template.render(hollow).rpartition(HOLE)
    if not hole:
        raise Refused("the chat template leaves an answer out")
    return before, after


def _end_of_turn(tokenizer: Tokenizer, closing: str) -> str | None:
    """The first control token in the text that closes a turn, or failing that, the first added token."""
    found = [name for name in tokenizer.added if name in closing and name.strip()]
    controls = [name for name in found if name in tokenizer.special]
    return min(controls or found, key=lambda name: (closing.index(name), -len(name)), default=None)


def turn_ends(tokenizer: Tokenizer) -> list[str]:
    """The token at which generation must stop, if the template closes an answer with one."""
    exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
    template = Template(template_of(tokenizer), tokenizer.roles)
    for messages in (exchange, [{"role": "system", "content": "Hello"}, *exchange]):
        try:
            _, closing = _around_answer(template, messages, len(messages) - 1)
        except ValueError:  # a model whose template is broken can still continue a text
            continue
        end_of_turn = _end_of_turn(tokenizer, closing)
        return [end_of_turn] if end_of_turn else []
    return []


# Running a template.


class Template:
    """A Jinja template, with the variables, functions and settings that transformers gives it."""

    def __init__(self, source: str, roles: dict[str, str]) -> None:
        self.source = source
        self.roles = roles  # bos_token, eos_token and so on

    def render(self, messages: list[Message]) -> str:
        """The text of a conversation. Unless the assistant spoke last, it ends with the generation prompt."""
        compiled = compile_template(self.source)
        is_open = messages[-1]["role"] != "assistant"
        try:
            return compiled.render(
                self.roles, messages=messages, add_generation_prompt=is_open, tools=None, documents=None
            )
        except jinja2.sandbox.SecurityError as error:
            raise Mistake(f"the chat template is not safe to run ({error}); {_CHOOSE_ANOTHER}") from None
        except Exception as error:  # a template can fail in any way that Python can
            reason = str(error).replace(BREAK, "").replace(HOLE, "")
            raise Refused(f"the chat template refuses this conversation: {reason:.200}") from None


_CHOOSE_ANOTHER = "mend it, or for training set data.chat_template to llama2, llama3, chatml or a Jinja file"


@lru_cache
def compile_template(source: str) -> jinja2.Template:
    """A template is a stranger's code, so it runs in Jinja's sandbox."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: TODAY.strftime(format)
    try:
        return environment.from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        raise Mistake(f"line {line} of the chat template is not valid Jinja ({error}); {_CHOOSE_ANOTHER}") from None


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class GenerationTag(jinja2.ext.Extension):
    """Some templates mark the answers with {% generation %}. We find them without it, so it only passes text on."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


# Formats for a model that has none. `template_of` gives `opening` and `closing` their values.

CHAT_TEMPLATES = {
    "llama2": """
{%- set has_system = messages[0]['role'] == 'system' %}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if message['role'] != ('user' if loop.index0 % 2 == 0 else 'assistant') %}
        {{- raise_exception('in the llama2 format, user and assistant take turns, after at most one system message') }}
    {%- elif message['role'] == 'assistant' %}
        {{- ' ' + message['content'] | trim + ' ' + closing }}
    {%- elif has_system and loop.first %}
        {%- set system = '<<SYS>>\\n' + messages[0]['content'] + '\\n<</SYS>>\\n\\n' %}
        {{- opening + '[INST] ' + (system + message['content']) | trim + ' [/INST]' }}
    {%- else %}
        {{- opening + '[INST] ' + message['content'] | trim + ' [/INST]' }}
    {%- endif %}
{%- endfor %}
{%- if has_system and messages | length == 1 %}
    {{- raise_exception('in the llama2 format, a user must speak after the system message') }}
{%- endif %}""",
    "llama3": """
{{- opening }}
{%- for message in messages %}
    {{- '<|start_header_id|>' + message['role'] + '<|end_header_id|>\\n\\n' }}
    {{- message['content'] | trim + closing }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}
{%- endif %}""",
    "chatml": """
{{- opening }}
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\\n' + message['content'] + closing + '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}""",
}
CLOSING_TOKENS = {"llama3": "<|eot_id|>", "chatml": "<|im_end|>"}


def template_of(tokenizer: Tokenizer) -> str:
    """The Jinja source that lays out this tokenizer's chats, and that its exports carry."""
    return tokenizer.chat_template or format_template(tokenizer, tokenizer.chat_format or "llama2")


def format_template(tokenizer: Tokenizer, name: str) -> str:
    """One of CHAT_TEMPLATES for this tokenizer. Where it lacks the format's end-of-turn token, EOS closes a turn."""
    names = {token["id"]: content for content, token in tokenizer.added.items()}
    opening = names.get(tokenizer.bos_id, "")
    closing = CLOSING_TOKENS.get(name)
    if closing not in tokenizer.added:
        closing = names[tokenizer.eos_id]
    # As a JSON string, a name is a Jinja string too, whatever quotes it holds.
    opening, closing = (json.dumps(token, ensure_ascii=False) for token in (opening, closing))
    return f"{{%- set opening = {opening} %}}\n{{%- set closing = {closing} %}}{CHAT_TEMPLATES[name]}"


def choose_template(tokenizer: Any, choice: str, resumes: bool = False) -> None:
    """`choice` is the name of a format, or a Jinja file. A run that `resumes` keeps the template that it began with."""
    path = Path(choice).expanduser()
    if choice in CHAT_TEMPLATES:
        template = format_template(tokenizer, choice)
    elif path.is_file():
        template = read_text(path)
        if "messages" not in template or re.match(r'\s*\{\s*"', template):  # the second is a tokenizer_config.json
            raise Mistake(f"data.chat_template: {choice} is not a Jinja template that lays out `messages`")
        compile_template(template)
    else:
        formats = ", ".join(CHAT_TEMPLATES)
        raise Mistake(f"data.chat_template: {choice!r} is not one of {formats}, and there is no such Jinja file")
    tokenizer.set_chat_template(template)
    if not resumes:
        check_can_stop(tokenizer)


def check_can_stop(tokenizer: Tokenizer) -> None:
    if end_of_turn_id(tokenizer) is None:
        raise Mistake(
            "the chat template closes an answer with no control token, so the model cannot learn to stop; set "
            "data.chat_template to llama2, llama3, chatml, or a Jinja file with {{ eos_token }} after each answer"
        )


def end_of_turn_id(tokenizer: Tokenizer) -> int | None:
    """The token with which the template closes an answer."""
    ends = turn_ends(tokenizer)
    return tokenizer.added[ends[0]]["id"] if ends else None
