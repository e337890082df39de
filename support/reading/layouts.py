"""What each field of a row means: from a row in any of the usual layouts to a conversation, a text, or ids.

A field that changes a row's meaning is honoured or refused. Any other is counted as unused, for start-up to name.
No message here quotes a row, which may be private.
"""

import json
import math
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

from support.running.messages import Mistake

Row = dict[str, Any]
Layout = tuple[str, ...]
IGNORE = -100  # a label without loss

# A row has the first of these layouts whose fields it fills.
LAYOUTS: list[Layout] = [
    ("input_ids", "labels"),
    ("messages",),  # turns with role and content
    ("conversations",),  # ShareGPT: turns with from and value
    ("instruction", "output"),  # Alpaca
    ("prompt", "completion"),  # two texts, or two lists of turns
    ("input_ids", "completion_mask"),  # TRL
    ("input_ids", "assistant_masks"),
    ("input_ids", "loss_mask"),
]
# These follow. Corpora keep such columns beside their text, so they do not make examples of a file that has text.
WEAK_LAYOUTS: list[Layout] = [
    ("conversation",),
    ("instruction", "response"),  # Dolly
    ("prompt", "response"),
    ("input", "output"),
    ("input_ids",),
    ("question", "answer"),
]
SYSTEM = ("system", "system_prompt")  # a system turn
HISTORY = ("history",)  # earlier exchanges, which have no loss
PASSAGES = ("input", "context", "passage")  # follow the prompt, after a blank line
MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # 1 where there is a loss
PLACES = ("attention_mask", "position_ids", "seq_lengths")  # padding is removed, and packed rows are refused
WEIGHTS = ("weight", "sample_weight", "loss_weight")  # 0 leaves the row out
VERDICTS = ("label", "kto_tag")  # false marks an answer to avoid
PREFERENCES = ("chosen", "rejected", "rejected_response")
TOOLS = ("tools", "functions")  # leave the row out
UNSUPPORTED = ("shift_labels", "cu_seqlens", "document_ids", "loss_weights", "documents", "images", "image")
CHOICES = ("choices", "options")  # which an "answer" may only point at
OTHER_FIELDS = SYSTEM + HISTORY + PASSAGES + PLACES + WEIGHTS + VERDICTS + PREFERENCES + TOOLS + UNSUPPORTED + CHOICES

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant"),
}
TOOL_ROLES = ("tool", "function", "function_call", "observation", "ipython")
TURN_WEIGHTS = (*WEIGHTS, "train", "training", "loss", "loss_mask")  # 0 or false: the turn is context only
TURN_FIELDS = ("role", "from", "content", "value", "masked", *TURN_WEIGHTS)
# The keys of a turn or a part that change nothing of what was said, or of what is to be learnt.
BOOKKEEPING = re.compile(
    r"(.*_)?(name|u?u?id|identifier|index|idx|number|turn|time|timestamp|date|at|created|lang|language|model|source"
    r"|author|annotator|meta|metadata|annotations|tags|tokens|count|length|score|rating|moderation|toxic|redacted"
    r"|country|state|ip|header|eot)|finish_reason|cache_control"
)
# A CSV cell with a list of turns in it, as JSON or in Python's quotes.
TURNS_IN_A_CELL = re.compile(
    rf"""\s*\[\s*\{{(?=.*["'](role|from)["']\s*:\s*["'](?i:{"|".join([*ROLES, *TOOL_ROLES])})["'])"""
    r"""(?=.*["'](content|value)["']\s*:).*\}\s*\]\s*""",
    re.DOTALL,
)

HINT = "data.prompt_field and data.response_field name any two columns"
KNOWN = "messages, prompt and completion, instruction and output, question and answer, or input_ids"


class LeftOut(Exception):
    """A row that teaches nothing, or cannot be laid out. The message is the reason under which it is counted."""


def is_empty(value: Any) -> bool:
    """Null, NaN, an absent key and an empty cell are one thing. A string such as "None" is text."""
    return value is None or value == "" or value == [] or (isinstance(value, float) and math.isnan(value))


def filled(row: Row) -> Row:
    return {key: value for key, value in row.items() if not is_empty(value)}


def layout_of(names: Container[str], layouts: Sequence[Layout]) -> Layout | None:
    return next((layout for layout in layouts if all(key in names for key in layout)), None)


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name[:30]}"' for name in list(names)[:10]) or "none"


def text_of(row: Row, key: str) -> str:
    """A field as text, which a number is too, since a CSV cannot tell them apart."""
    value = row.get(key)
    if is_empty(value):
        return ""
    if type(value) not in (str, int, float):
        raise Mistake(f'"{key}" must be text')
    if not str(value).isascii() and re.search("[\ud800-\udfff]", str(value)):
        raise Mistake(f'"{key}" holds half of a surrogate pair, which is not a character')
    return str(value)


def list_of(row: Row, key: str) -> list[Any]:
    """A field as a list, which a CSV cell holds as JSON."""
    value = row.get(key)
    if is_empty(value):
        return []
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise Mistake(f'"{key}" must be a list, or in a CSV cell the JSON of one; from pandas, use to_json()')
    return value


def interpret(row: Row, fields: Layout, text_field: str, unused: list[str]) -> list[Row] | str | tuple[list, list]:
    """A row as a conversation, a text, or (ids, labels). The names of fields that nothing reads go to `unused`."""
    is_named = bool(fields) and all(key in row for key in fields)
    row = filled(row)
    if not row:
        raise LeftOut("empty, or a repeated header")
    _check_verdicts(row, fields if is_named else ())
    layout = fields if is_named else layout_of(row, LAYOUTS + WEAK_LAYOUTS)
    if not layout and any(key in row for keys in LAYOUTS + WEAK_LAYOUTS for key in keys):
        raise LeftOut("with an empty prompt or answer")
    if not layout and "token_ids" in row:
        layout = ("token_ids",)
    used: Layout
    result: list[Row] | str | tuple[list, list]
    if layout and layout[0] in ("input_ids", "token_ids"):
        used = (layout[0], "labels", *MASKS, *PLACES)
        result = _ids_and_labels(row, layout[0])
    elif layout:
        used = (*layout, *SYSTEM, *HISTORY, *PASSAGES)
        _refuse(row, MASKS, 'marks tokens, and this row has text; give its "input_ids"')
        if layout == ("question", "answer") and not is_named:
            _refuse(row, CHOICES, "would not be shown to the model; write them into the question")
        result = _conversation(row, layout)
    else:
        used = (text_field,)
        result = text_of(row, text_field)
    unused += [key for key in row if key not in used + WEIGHTS]
    if not result:
        raise LeftOut("without any known field")
    return result


def _refuse(row: Row, keys: Sequence[str], problem: str) -> None:
    for key in keys:
        if key in row:
            raise Mistake(f'"{key}" {problem}, or remove that field')


def _is_on(value: Any, key: str) -> bool:
    """A weight of 0 or 1, however the file's format spells it."""
    spelling = str(value).strip().lower()
    if spelling not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise Mistake(f'"{key}" must be 0 or 1, since every target counts alike; repeat a row to stress it')
    return spelling in ("1", "1.0", "true")


def _check_verdicts(row: Row, named: Layout) -> None:
    """The fields that say whether a row is to be learnt at all."""
    others = {key: value for key, value in row.items() if key not in named}
    has_chosen_messages = "messages" in row and row["messages"] == row.get("chosen")  # as UltraFeedback has
    if not named and not has_chosen_messages:
        advice = "learn the good answers with --data.prompt_field prompt --data.response_field chosen"
        _refuse(row, PREFERENCES[::-1], f"belongs to preference training, which TRL does; {advice}")
    for key in VERDICTS:
        if str(others.get(key)).strip().lower() in ("false", "0", "0.0", "-1"):
            raise Mistake(f'"{key}" marks this answer as one to avoid; remove such rows, or rename the field')
    _refuse(others, UNSUPPORTED, "changes what this row means, and cannot be honoured; write it into the row")
    if not all(_is_on(others[key], key) for key in WEIGHTS if key in others):
        raise LeftOut("with a weight of 0")
    if any(others.get(key, "[]") != "[]" for key in TOOLS):
        raise LeftOut("with tool calls")


# Conversations.


def _conversation(row: Row, layout: Layout) -> list[Row]:
    turns = _turns(row, layout[0]) if len(layout) == 1 else _exchange(row, layout[0], layout[1])
    questions = [turn for turn in turns if turn["role"] == "user"]
    passages = _passages(row, layout, turns)
    if questions:
        questions[0]["content"] = "\n\n".join(text for text in [questions[0]["content"], *passages] if text)
    has_answer = any(turn["role"] == "assistant" and turn["content"].strip() for turn in turns)
    if not has_answer or not all(turn["content"] for turn in questions) or (passages and not questions):
        raise LeftOut("with an empty prompt or answer")
    opening = turns[:1] if turns[0]["role"] == "system" else []
    system = [_turn("system", _text(row, key)) for key in SYSTEM if key in row and key not in layout]
    system = [turn for turn in system if turn["content"] not in [first["content"] for first in opening]]
    return system + opening + _without_loss(_history(row)) + turns[len(opening) :]


def _exchange(row: Row, prompt: str, answer: str) -> list[Row]:
    """Each of the two columns holds a text or some turns."""
    asked = _turns(row, prompt) if _holds_turns(row, prompt) else [_turn("user", _text(row, prompt))]
    said = _turns(row, answer) if _holds_turns(row, answer) else [_turn("assistant", _text(row, answer))]
    questions = {turn["content"] for turn in asked if turn["role"] == "user"}
    repeats_prompt = any(turn["role"] == "user" and turn["content"] in questions for turn in said)
    return said if repeats_prompt else _without_loss(asked) + said


def _passages(row: Row, layout: Layout, turns: list[Row]) -> list[str]:
    """Many data sets keep the columns that their conversations were made from, and those must not come twice."""
    passages = []
    for key in PASSAGES:
        text = "" if key in layout else _text(row, key)
        is_quoted = any(text in turn["content"] for turn in turns if turn["role"] != "assistant")
        is_own = len(layout) == 2 and (layout[0] == "instruction" or len(text) < 20)  # a short match is chance
        if text and (is_own or not is_quoted):
            passages.append(text)
    return passages


def _turn(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def _without_loss(turns: list[Row]) -> list[Row]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def _text(row: Row, key: str) -> str:
    """Text may come as a list of parts."""
    parts = row.get(key)
    if not isinstance(parts, list) or not all(isinstance(part, dict) and "type" in part for part in parts):
        return text_of(row, key)
    if any(part["type"] != "text" for part in parts):
        raise LeftOut("with content that is not text")
    for name in {name for part in parts for name in filled(part)} - {"type", "text", "value", "content"}:
        if not BOOKKEEPING.fullmatch(name):
            raise Mistake(f'"{name[:30]}" cannot be honoured in a part of a turn; give it to the turn, or remove it')
    return "".join(text_of(part, _one_of(part, ("text", "value", "content"))) for part in parts)


def _one_of(given: Row, keys: Layout) -> str:
    """Which of these spellings holds the text."""
    found = [key for key in keys if not is_empty(given.get(key))] or keys[:1]
    if any(given[key] != given[found[0]] for key in found[1:]):
        raise Mistake(f"{quoted(found)} hold different texts for one turn; keep one of them")
    return found[0]


def _holds_turns(row: Row, key: str) -> bool:
    value = row.get(key)
    if isinstance(value, str):
        return bool(TURNS_IN_A_CELL.fullmatch(value))
    return isinstance(value, list) and all(isinstance(turn, dict) and "type" not in turn for turn in value)


def _turns(row: Row, key: str) -> list[Row]:
    turns = []
    for number, given in enumerate(list_of(row, key), 1):
        if not isinstance(given, dict) or is_empty(given.get("role") or given.get("from")):
            raise Mistake(f'"{key}" must be a list of turns, and turn {number} needs a role and content')
        given = filled(given)
        role = str(given.get("role") or given["from"]).lower()
        if role in TOOL_ROLES or "tool_calls" in given or "function_call" in given:
            raise LeftOut("with tool calls")
        if role not in ROLES:
            raise LeftOut("with a role other than system, user and assistant")
        turn = _turn(ROLES[role], _text(given, _one_of(given, ("content", "value"))))
        weights = {name: _is_on(given[name], name) for name in TURN_WEIGHTS if name in given}
        has_loss = all(weights.values()) and not _is_on(given.get("masked", False), "masked")
        if turn["role"] != "assistant" and has_loss:
            _refuse(given, list(weights), f"asks for a loss on turn {number}, and only answers have one; set it to 0")
        if turn["role"] == "assistant" and not (has_loss and turn["content"].strip()):
            turn["weight"] = 0  # a blank answer would teach the model to stop at once
        turns.append(turn | {name: value for name, value in given.items() if name not in TURN_FIELDS})
    return turns


def check_turn_keys(turns: list[Row], template: str) -> list[str]:
    """A turn's other keys are for the chat template, whose source this is. Returns those that change nothing."""
    keys = dict.fromkeys(key for turn in turns for key in turn if key not in TURN_FIELDS)
    unread = [key for key in keys if not re.search(rf"""\.{re.escape(key)}\b|['"]{re.escape(key)}['"]""", template)]
    for key in unread:
        if not BOOKKEEPING.fullmatch(key):
            advice = "write it into the turn's content, choose a template that reads it, or remove it"
            raise Mistake(f'a turn has "{key[:30]}", which the chat template does not read; {advice}')
    return unread


def _history(row: Row) -> list[Row]:
    """A list of turns, or of [question, answer] pairs."""
    items = list_of(row, "history")
    if not all(isinstance(item, list) and len(item) == 2 for item in items):
        return _turns(row, "history")
    pairs = (zip(("user", "assistant"), item, strict=True) for item in items)
    return [_turn(role, text_of({"history": text}, "history")) for pair in pairs for role, text in pair]


# Rows that are tokenized already.


def _numbers(row: Row, key: str, length: int) -> list[int]:
    values = list_of(row, key)
    if len(values) != length:
        raise Mistake(f'"{key}" and the ids must be lists of one length')
    is_mask = "mask" in key
    if set(map(type, values)) - ({int, bool, float} if is_mask else {int}) or (is_mask and set(values) - {0, 1}):
        raise Mistake(f'"{key}" must hold {"0 and 1" if is_mask else "whole numbers"}')
    return values


def _ids_and_labels(row: Row, key: str) -> tuple[list[int], list[int]]:
    length = len(list_of(row, key))
    ids = _numbers(row, key, length)
    labels = _numbers(row, "labels", length) if "labels" in row else ids
    if _is_shifted(ids, labels):
        raise Mistake('each of these "labels" is the next input id, so they are shifted already; give them unshifted')
    for mask in MASKS:
        if mask in row:
            labels = [label if on else IGNORE for label, on in zip(labels, _numbers(row, mask, length), strict=True)]
    attended = _numbers(row, "attention_mask", length) if "attention_mask" in row else [1] * length
    start = attended.index(1) if 1 in attended else 0
    real = slice(start, start + attended.count(1))
    if not all(attended[real]):
        raise Mistake('"attention_mask" has a gap, and only padding at the ends can be removed')
    positions = _numbers(row, "position_ids", length)[real] if "position_ids" in row else []
    if positions and positions != list(range(positions[0], positions[0] + len(positions))):
        raise Mistake('"position_ids" restart or jump, as in a packed row; give each example a row of its own')
    if len(list_of(row, "seq_lengths")) > 1:
        raise Mistake('"seq_lengths" shows a packed row; give each example a row of its own')
    return ids[real], labels[real]


def _is_shifted(ids: list[int], labels: list[int]) -> bool:
    places = [i for i in range(len(ids) - 1) if labels[i] != IGNORE]
    return all(labels[i] == ids[i + 1] for i in places) and any(labels[i] != ids[i] for i in places)
