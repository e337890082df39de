"""A conversation to ids and a loss mask, by the model's own chat template.

    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    ids, loss_mask = encode_chat(tokenizer, turns)

A model must train on the ids that it will be served. So the whole conversation is rendered and tokenized just as
transformers' `apply_chat_template` does it, and only then do we look for the answers:

    <|im_start|>user⏎Hi<|im_end|>⏎<|im_start|>assistant⏎Hello<|im_end|>⏎
    └────────────── the generation prompt ─────────────┘└──── loss ───┘

There is one difference: a message that spells a special token stays text.
"""

import bisect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from support.reading.chat_template import (
    BREAK,
    Rendered,
    apply_template,
    apply_template_in_worker,
    shared_prefix_length,
    variables_of,
)
from support.reading.files import read_text
from support.running.messages import UserError, as_user_error
from tokenizer import Message, Tokenizer, any_of

CHOOSE = "set data.chat_template to llama2, llama3, chatml, or a Jinja file with {{ eos_token }} after each answer"
QUESTION = {"role": "user", "content": "Hello"}  # with which to try a template
SYSTEM = {"role": "system", "content": "Hello"}
ANSWER = {"role": "assistant", "content": "Hello"}


class Refused(UserError):
    """The template cannot render this conversation, though it may suit others."""


def encode_chat(tokenizer: Tokenizer, messages: list[Message]) -> tuple[list[int], list[bool]]:
    """The ids, and which of them have a loss: each answer, from the generation prompt through its end-of-turn token."""
    text, answers = render(tokenizer, messages)
    encoded = EncodedText(tokenizer, text)
    loss_mask = [False] * len(encoded.ids)
    for answer in answers:
        end_of_turn = _find_end_of_turn(tokenizer, text[answer.end : answer.turn_end])
        end = answer.end + end_of_turn.end() if end_of_turn else answer.turn_end
        first, last = encoded.tokens_before(answer.start), encoded.tokens_before(end)
        loss_mask[first:last] = [True] * (last - first)
    return encoded.ids, loss_mask


def render(tokenizer: Tokenizer, messages: list[Message]) -> Rendered:
    """Apply the chat template. Training, scoring and generation all come through here."""
    if not messages or not all(map(_is_text_message, messages)):
        raise Refused('give a list of messages, each with a "role", text as "content" and no tool calls')
    source = template_of(tokenizer)
    apply = apply_template if _is_built_in(tokenizer, source) else apply_template_in_worker
    try:
        return apply(source, tokenizer.roles, _break_special_tokens(tokenizer, messages))
    except ValueError as error:
        raise Refused(str(error)) from None
    except RuntimeError as error:
        raise UserError(f"{error}; mend it, or for training {CHOOSE}") from None


def _is_text_message(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    return bool(message.get("role")) and isinstance(message.get("content"), str) and not message.get("tool_calls")


def _break_special_tokens(tokenizer: Tokenizer, value: object) -> Any:
    """`value` as plain JSON, with a BREAK after each character of each special token that a string in it spells."""
    special_token = any_of(tuple(name for name in tokenizer.special if name not in tokenizer.allowed))

    def broken(value: object) -> object:
        if isinstance(value, dict):
            return {broken(str(key)): broken(item) for key, item in value.items() if item is not None}
        if isinstance(value, list | tuple):
            return [broken(item) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        text = str(value).encode().decode()  # which fails on half of a surrogate pair, such as a BREAK
        return special_token.sub(lambda match: BREAK.join(match[0]) + BREAK, text)

    return broken(value)


class EncodedText:
    """The ids of a rendered text. It is cut at the template's special tokens, and each part is encoded alone."""

    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self.tokenizer = tokenizer
        self.parts = tokenizer.split(text, tokenizer.special)  # (position, a token's id or the text between two)
        self.part_ids = [_encode_part(tokenizer, part, position > 0) for position, part in self.parts]
        self.part_offsets = [0, *accumulate(map(len, self.part_ids))]  # where each part starts in `ids`
        self.ids = list(chain.from_iterable(self.part_ids))

    def tokens_before(self, place: int) -> int:
        """A token that lies across `place`, such as a space joined to the first word of an answer, comes after it."""
        index = bisect.bisect_left(self.parts, place, key=lambda entry: entry[0]) - 1
        if index < 0:
            return 0
        position, part = self.parts[index]
        if isinstance(part, str):
            part = part[: place - position]
        ids_up_to_place = _encode_part(self.tokenizer, part, position > 0)
        return self.part_offsets[index] + shared_prefix_length(ids_up_to_place, self.part_ids[index])


@lru_cache(32)  # most parts are the template's own words
def _encode_part(tokenizer: Tokenizer, part: str | int, is_later: bool) -> list[int]:
    if isinstance(part, int):
        return [part]
    with as_user_error("a conversation"):
        return tokenizer.encode_part(part.replace(BREAK, ""), is_later).tolist()


# The token that ends a turn.


def _find_end_of_turn(tokenizer: Tokenizer, closing: str) -> re.Match[str] | None:
    """The first special token in the text that closes a turn, or failing that, the first added token."""
    for names in (tokenizer.special, tokenizer.added):
        for match in any_of(tuple(names)).finditer(closing):
            if match[0].strip():
                return match
    return None


def end_of_turn_id(tokenizer: Tokenizer) -> int | None:
    for system in ([], [SYSTEM]):  # some templates insist on one
        with suppress(Refused):
            text, [answer] = render(tokenizer, [*system, QUESTION, ANSWER])
            end_of_turn = _find_end_of_turn(tokenizer, text[answer.end : answer.turn_end])
            return tokenizer.added[end_of_turn[0]]["id"] if end_of_turn else None
    return None


def turn_ends(tokenizer: Tokenizer) -> set[int]:
    """The ids at which an answer stops."""
    try:
        end = end_of_turn_id(tokenizer)
    except UserError:  # a model whose template is broken can still continue a text
        return set()
    if end is None:
        return set()
    if end == tokenizer.special.get("<|eot_id|>"):  # Llama 3 has a second end, which leaves a message for a tool
        return {end, tokenizer.special.get("<|eom_id|>", end)}
    return {end}


def check_can_stop(tokenizer: Tokenizer) -> None:
    if end_of_turn_id(tokenizer) is None:
        raise UserError(f"the chat template ends no answer with a token, so the model cannot learn to stop; {CHOOSE}")


# A default system message, and the template's variables.


def set_defaults(
    tokenizer: Tokenizer, system: str | None, template_args: Sequence[str], prompts_only: bool = False
) -> None:
    """Give every conversation that has none a system message, and set variables such as "enable_thinking=false".

    Both become lines of Jinja in front of the template. So they go wherever it goes: into the token cache's key, and
    into a fine-tuned model, which every tool then asks as it was taught. What is given later wins over them.
    `prompts_only` says that no answered conversation will be trained on or scored.
    """
    if system is None and not template_args:
        return
    with suppress(Refused):
        render(tokenizer, [QUESTION])  # a template that is broken or unsafe is refused here
    # Of two lines that set one thing, the first wins. Jinja drops the newline after each.
    for argument in template_args:
        tokenizer.chat_template = f"{_set_variable(tokenizer, argument)}\n{template_of(tokenizer)}"
    if system is not None:
        _check_shows_system(tokenizer, [QUESTION] if prompts_only else [QUESTION, ANSWER])
        tokenizer.chat_template = f"{_add_system(tokenizer, system)}\n{template_of(tokenizer)}"


def _add_system(tokenizer: Tokenizer, system: str) -> str:
    turn = _jinja_literal(tokenizer, {"role": "system", "content": system})
    return f"{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = [{turn}] + messages %}}{{%- endif %}}"


def _set_variable(tokenizer: Tokenizer, argument: str) -> str:
    name, equals, text = (part.strip() for part in argument.partition("="))
    if not equals:
        raise UserError(f"template_args takes name=value, such as enable_thinking=false, and not {argument!r}")
    source = template_of(tokenizer)
    settable = variables_of(source) - {"messages", "add_generation_prompt", *tokenizer.roles}
    if name not in settable:
        known = ", ".join(sorted(settable)) or "none"
        raise UserError(f"template_args: this chat template never reads {name!r}; its variables are: {known}")
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text), parse_constant=str)
    except ValueError:
        value = text
    if not isinstance(value, bool) and re.search(rf"\b{name} is (not )?(true|false)\b", source):
        raise UserError(f"template_args: {name} must be true or false, and not {text!r}")
    literal = _jinja_literal(tokenizer, value)
    return f"{{%- if {name} is not defined %}}{{%- set {name} = {literal} %}}{{%- endif %}}"


def _jinja_literal(tokenizer: Tokenizer, value: object) -> str:
    """JSON is Jinja too, but for null. A BREAK is written as a variable, which in other tools is empty."""
    if value is None:
        return "none"
    with as_user_error("system and template_args must be text"):
        literal = json.dumps(_break_special_tokens(tokenizer, value), ensure_ascii=False)
    return literal.replace(BREAK, '" ~ keep_as_text ~ "')


def _check_shows_system(tokenizer: Tokenizer, messages: list[Message]) -> None:
    words = "Any words at all."
    with suppress(Refused):
        if words in render(tokenizer, [{"role": "system", "content": words}, *messages]).text:
            return
    raise UserError(
        "this chat template refuses or drops a system message; write it into the prompts, or for training set "
        "data.chat_template"
    )


# Which template a tokenizer has.


def template_of(tokenizer: Tokenizer) -> str:
    if tokenizer.chat_template:
        return tokenizer.chat_template
    is_llama3 = "tokenizer.model" in tokenizer.files and "<|eot_id|>" in tokenizer.special
    # Llama 2's markers are plain text, so they suit any model that has no format.
    return format_template(tokenizer, "llama3" if is_llama3 else "llama2")


def choose_template(tokenizer: Tokenizer, choice: str, resumes: bool = False) -> None:
    """`choice` is the name of a format, or a Jinja file. A run that `resumes` keeps the template that it began with."""
    source = format_template(tokenizer, choice) if choice in FORMATS else _read_template(choice)
    tokenizer.declared_stop_ids |= tokenizer.stop_ids  # the model may still end a turn as it first learnt to
    tokenizer.chat_template = source
    del tokenizer.stop_ids  # a cached property
    if not resumes:
        check_can_stop(tokenizer)


def _read_template(file: str) -> str:
    path = Path(file).expanduser()
    source = read_text(path) if path.is_file() else ""
    is_json = re.match(r'\s*\{\s*"', source)  # such as a tokenizer_config.json
    if "messages" not in source or is_json:
        raise UserError(f"{file} is no format, and not a Jinja template that reads `messages`; {CHOOSE}")
    return source


def format_template(tokenizer: Tokenizer, name: str) -> str:
    """One of the FORMATS for this tokenizer. Where it lacks the format's end-of-turn token, EOS closes a turn."""
    opening = "" if tokenizer.bos_id is None else tokenizer.names[tokenizer.bos_id]
    end_of_turn = {"llama3": "<|eot_id|>", "chatml": "<|im_end|>"}.get(name, "")
    closing = end_of_turn if end_of_turn in tokenizer.added else tokenizer.names[tokenizer.eos_id]
    # As a JSON string, a name is a Jinja string too, whatever quotes it holds.
    opening, closing = (json.dumps(token, ensure_ascii=False) for token in (opening, closing))
    return f"{{%- set opening = {opening} %}}\n{{%- set closing = {closing} %}}{FORMATS[name]}"


def _is_built_in(tokenizer: Tokenizer, source: str) -> bool:
    """Our own templates are safe, and run faster without a worker."""
    return any(source.endswith(body) and source == format_template(tokenizer, name) for name, body in FORMATS.items())


FORMATS = {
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
