"""The ids with which a model is asked: a prompt to continue, or a prompt with its choices. And what it thought.

A model is asked as it was taught. For a conversation, these ids are the start of the training example:

    <|im_start|>user⏎2 + 2?<|im_end|>⏎<|im_start|>assistant⏎<think>⏎⏎</think>⏎⏎four<|im_end|>⏎
    └──────── to write an answer, and think first ─────────┘
    └──────── to score a choice ────────────────────────────────────────────┘└────┘
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from support.reading.chat import ANSWER, QUESTION, SYSTEM, EncodedText, Refused, render, template_of
from support.reading.chat_template import shared_prefix_length
from support.reading.fields import filled
from support.reading.turns import check_turn_keys, without_loss
from support.running.messages import as_user_error
from tokenizer import Message, Tokenizer

Prompt = str | list[Message]  # a text to continue, or a conversation that awaits its answer
THINK, END_THINK = "<think>", "</think>"


class ChoiceIds(NamedTuple):
    prompt: list[int]  # what all the choices share; never empty
    choices: list[list[int]]  # the ids that follow, and are scored; none is empty


class Reply(NamedTuple):
    thinking: str
    answer: str


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    """The ids after which a model writes. A conversation ends in its generation prompt, so the model may think."""
    if isinstance(prompt, str):
        return _encode_text(tokenizer, prompt)
    text = render(tokenizer, prompt).text
    _check_keys(tokenizer, prompt)
    ids = EncodedText(tokenizer, text).ids
    if not text[-1:].isspace():
        return ids
    # In training, the space of "Assistant: " may be one token with the answer's first word. Then the model writes it.
    before_a_word = shared_prefix_length(ids, EncodedText(tokenizer, text + "a").ids)
    without_space = len(EncodedText(tokenizer, text.rstrip()).ids)
    return ids[: max(before_a_word, without_space)]


def generation_only_ids(tokenizer: Tokenizer) -> list[int]:
    """What encode_prompt gives beyond a training example's prompt. Mostly nothing; for DeepSeek-R1, <think>."""
    for system in ([], [SYSTEM]):  # some templates insist on one
        with suppress(Refused):
            ids, loss_mask = tokenizer.encode_chat([*system, QUESTION, ANSWER])
            trained = ids[: loss_mask.index(True)]
            asked = encode_prompt(tokenizer, [*system, QUESTION])
            return asked[len(trained) :] if asked[: len(trained)] == trained else []
    return []


def encode_choices(tokenizer: Tokenizer, prompt: Prompt, choices: Sequence[str]) -> ChoiceIds:
    """A choice follows a text after a space, and in a conversation it stands where training puts an answer.

    As in lm-eval, white space at the end of the prompt counts as part of the choice.
    """
    if isinstance(prompt, str):
        context = _encode_text(tokenizer, prompt.rstrip())
        wholes = [_encode_text(tokenizer, f"{prompt} {choice}") for choice in choices]
    else:
        _check_keys(tokenizer, prompt)
        examples = [_cut_example(tokenizer, prompt, choice) for choice in choices]
        context = examples[0].before_answer
        wholes = [example.through_answer for example in examples]

    # One token may hold the prompt's end and a choice's start. Then all are scored from the last token that they share.
    shared = min(shared_prefix_length(context, whole[:-1]) for whole in wholes)
    return ChoiceIds(context[:shared] or [tokenizer.start_id], [whole[shared:] for whole in wholes])


def split_thinking(text: str, is_open: bool = False) -> Reply:
    """All up to </think> is thinking. Thinking that has begun, or `is_open` from the prompt, lasts until then."""
    thinking, has_ended, answer = text.rpartition(END_THINK)
    if not has_ended and (is_open or text.lstrip().startswith(THINK)):
        thinking, answer = text, ""
    if has_ended:
        answer = answer.lstrip()
    return Reply(thinking.strip().removeprefix(THINK).strip(), answer)


def opens_thinking(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> bool:
    """Whether the prompt ends in <think>, as DeepSeek-R1's does, so that the model's text starts as thinking."""
    last_ids = prompt_ids[-16:]  # even as single bytes, the tag and its newlines are fewer
    ending = b"".join(tokenizer.pieces[i] or tokenizer.names.get(i, "").encode() for i in last_ids)
    return ending.rstrip().endswith(THINK.encode())


def _encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """BOS comes first if the model expects it. An empty text needs some token to continue from."""
    with as_user_error("the prompt"):
        ids = tokenizer.encode(text)
    if ids and tokenizer.bos_id is None:
        return ids
    return [tokenizer.start_id, *ids]


class _CutExample(NamedTuple):
    before_answer: list[int]
    through_answer: list[int]


def _cut_example(tokenizer: Tokenizer, messages: list[Message], answer: str) -> _CutExample:
    """The ids of the training example with this answer, up to where the answer's text begins, and where it ends."""
    text, [span] = render(tokenizer, [*without_loss(messages), {"role": "assistant", "content": answer}])
    ids = EncodedText(tokenizer, text).ids

    # The answer's end may share a token with what the template writes next, as in ".\n". That token is the answer's.
    cut_at_end = EncodedText(tokenizer, text[: span.end]).ids
    length = shared_prefix_length(cut_at_end, ids)
    missing_bytes = sum(len(tokenizer.pieces[i]) for i in cut_at_end[length:])
    while missing_bytes > 0 and length < len(ids):
        missing_bytes -= len(tokenizer.pieces[ids[length]])
        length += 1
    return _CutExample(EncodedText(tokenizer, text[: span.content_start].rstrip()).ids, ids[:length])


def _check_keys(tokenizer: Tokenizer, messages: list[Message]) -> None:
    check_turn_keys([filled(message) for message in messages], template_of(tokenizer))
