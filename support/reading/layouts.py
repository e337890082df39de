"""What each field of a row means: from a row in any of the usual layouts to a conversation, a text, or ids.

    {"instruction": "Add", "input": "2, 2", "output": "4"}
    -> [{"role": "user", "content": "Add\\n\\n2, 2"}, {"role": "assistant", "content": "4"}]

Training, evaluate.py and generate.py all get their conversations here. A field that changes a row's meaning is honoured
or refused. Any other is counted as unused, for start-up to name. No message here quotes a row, which may be private.
"""

import json
from collections.abc import Container, Sequence
from itertools import pairwise
from typing import NamedTuple

from support.reading.choices import check_choices_are_shown
from support.reading.fields import LeftOut, Row, filled, flag_of, list_of, quoted, refuse, text_of
from support.reading.turns import WEIGHTS, Turn, content_of, holds_turns, turns_of, without_loss
from support.running.messages import UserError

Layout = tuple[str, ...]  # the fields that it needs: a list of turns, a prompt and its answer, or ids and their labels
IGNORE = -100  # a label without loss
EMPTY = "with an empty prompt or answer"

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
    ("prompt", "answer"),
]
ALL_LAYOUTS = LAYOUTS + WEAK_LAYOUTS
LAYOUT_FIELDS = {key for layout in ALL_LAYOUTS for key in layout}

SYSTEM = ("system", "system_prompt")  # a system turn
PASSAGES = ("input", "context", "passage")  # follow the prompt, after a blank line
CONTEXT_FIELDS = (*SYSTEM, "history", *PASSAGES)  # all that joins the prompt
MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # 1 where there is a loss
PER_TOKEN = ("labels", "attention_mask", "position_ids", *MASKS)
PREFERENCES = ("rejected_response", "rejected", "chosen")
VERDICTS = ("label", "kto_tag")  # false: this answer is one to avoid
TOOLS = ("tools", "functions")
UNSUPPORTED = ("shift_labels", "cu_seqlens", "document_ids", "loss_weights", "documents", "images", "image")
OTHER_FIELDS = (
    *(CONTEXT_FIELDS + PER_TOKEN + WEIGHTS + PREFERENCES + VERDICTS + TOOLS + UNSUPPORTED),
    *("seq_lengths", "choices", "options"),
)


class TokenizedRow(NamedTuple):
    ids: list[int]
    labels: list[int]  # not shifted


def interpret(row: Row, fields: Layout, text_field: str, unused: list[str]) -> list[Turn] | str | TokenizedRow:
    """What a row teaches. `fields` are the columns that the user has named. Those that nothing reads go to `unused`."""
    named = fields if all(key in row for key in fields) else ()
    row = filled(row)
    other_fields = {key: value for key, value in row.items() if key not in named}
    if not named:
        _check_is_no_preference(row)
    check_is_wanted(other_fields)
    check_is_supported(other_fields)

    layout = named or layout_of(row, ALL_LAYOUTS)
    if layout is None:
        if not LAYOUT_FIELDS.isdisjoint(row):
            raise LeftOut(EMPTY)
        key = "token_ids" if "token_ids" in row else text_field
    else:
        key = layout[0]

    if key in ("input_ids", "token_ids"):
        unused += [name for name in row if name not in (key, "seq_lengths", *PER_TOKEN, *WEIGHTS)]
        return ids_and_labels(row, key)
    if layout is None:
        if key not in row:
            raise LeftOut("without any known field" if row else "empty, or a repeated header")
        unused += [name for name in row if name not in (key, *WEIGHTS)]
        return text_of(row, key)

    unused += unused_fields(row, layout)
    refuse(row, MASKS, 'marks tokens, and this row has text; give its "input_ids"')
    turns = own_turns(row, layout)
    has_answer = any(turn["role"] == "assistant" and turn["content"].strip() for turn in turns)
    has_empty_question = any(turn["role"] == "user" and not turn["content"] for turn in turns)
    if not has_answer or has_empty_question:
        raise LeftOut(EMPTY)
    turns = with_system_and_history(row, layout, turns)
    check_answer_stands_alone(row, layout, turns)
    return turns


def layout_of(names: Container[str], layouts: Sequence[Layout]) -> Layout | None:
    return next((layout for layout in layouts if all(key in names for key in layout)), None)


def unused_fields(row: Row, layout: Layout) -> list[str]:
    used = (*layout, *CONTEXT_FIELDS, *WEIGHTS)
    return [name for name in row if name not in used]


# The fields that say whether a row is to be used at all.


def _check_is_no_preference(row: Row) -> None:
    holds_the_chosen = "messages" in row and row["messages"] == row.get("chosen")  # as in UltraFeedback
    if not holds_the_chosen:
        advice = "train with examples/dpo.py, or set --data.prompt_field prompt --data.response_field chosen"
        refuse(row, PREFERENCES, f"marks a preference; {advice}")


def check_is_wanted(row: Row) -> None:
    """Whether the row's answer is one to learn."""
    negative = [key for key in VERDICTS if str(row.get(key)).strip().lower() in ("false", "0", "0.0", "-1")]
    refuse(row, negative, "marks this answer as one to avoid; remove such rows")
    if not all(flag_of(row, key) for key in WEIGHTS if key in row):
        raise LeftOut("with a weight of 0")


def check_is_supported(row: Row) -> None:
    """Whether the model can be shown all that the row holds."""
    refuse(row, UNSUPPORTED, "changes what this row means, and cannot be honoured; write it into the row")
    if any(row.get(key, "[]") != "[]" for key in TOOLS):
        raise LeftOut("with tool calls")


def check_answer_stands_alone(row: Row, layout: Layout, turns: list[Turn]) -> None:
    """The last answer must not be the mere label of a choice that lies in some other field."""
    if len(row) > len(layout) and turns[-1]["role"] == "assistant":
        other_fields = {key: value for key, value in row.items() if key not in layout}
        prompt = "\n".join(turn["content"] for turn in turns[:-1])
        check_choices_are_shown(other_fields, prompt, turns[-1]["content"])


# Conversations.


def own_turns(row: Row, layout: Layout) -> list[Turn]:
    """The turns in the layout's fields, with any passage joined to the first question."""
    turns = turns_of(row, layout[0]) if len(layout) == 1 else _exchange(row, *layout)
    if passages := _passages(row, layout, turns):
        question = next((turn for turn in turns if turn["role"] == "user"), None)
        if question is None:
            raise LeftOut(EMPTY)
        question["content"] = "\n\n".join(text for text in [question["content"], *passages] if text)
    return turns


def _exchange(row: Row, prompt_key: str, answer_key: str) -> list[Turn]:
    prompt = turns_or_text(row, prompt_key, "user")
    answer = turns_or_text(row, answer_key, "assistant")
    questions = {turn["content"] for turn in prompt if turn["role"] == "user"}
    repeats_prompt = any(turn["role"] == "user" and turn["content"] in questions for turn in answer)
    return answer if repeats_prompt else without_loss(prompt) + answer


def turns_or_text(row: Row, key: str, role: str) -> list[Turn]:
    value = row.get(key)
    if holds_turns(value):
        return turns_of(row, key)
    if role == "assistant" and isinstance(value, bool):
        return [{"role": role, "content": json.dumps(value)}]
    return [{"role": role, "content": content_of(row, key)}]


def _passages(row: Row, layout: Layout, turns: list[Turn]) -> list[str]:
    """Many data sets keep the columns that their conversations were made from, and those must not come twice."""
    passages = []
    for key in PASSAGES:
        if key in row and key not in layout and (text := content_of(row, key)):
            is_quoted = any(text in turn["content"] for turn in turns if turn["role"] != "assistant")
            # Alpaca's input is never such a copy, and a short text may be in a prompt by chance.
            is_needed_anyway = len(layout) == 2 and (layout[0] == "instruction" or len(text) < 20)
            if is_needed_anyway or not is_quoted:
                passages.append(text)
    return passages


def with_system_and_history(row: Row, layout: Layout, turns: list[Turn]) -> list[Turn]:
    own_system = [turn for turn in turns[:1] if turn["role"] == "system"]
    said_already = [turn["content"] for turn in own_system]
    texts = [content_of(row, key) for key in SYSTEM if key in row and key not in layout]
    system = [{"role": "system", "content": text} for text in texts if text not in said_already]
    return system + own_system + _history(row) + turns[len(own_system) :]


def _history(row: Row) -> list[Turn]:
    """Earlier turns, or pairs of question and answer."""
    history = list_of(row, "history")
    if all(isinstance(item, list) and len(item) == 2 for item in history):
        pairs, history = history, []
        for question, answer in pairs:
            history += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return without_loss(turns_of({"history": history}, "history"))


# Rows that are tokenized already.


def ids_and_labels(row: Row, key: str) -> TokenizedRow:
    """The ids under `key` without their padding, and labels that are IGNORE wherever a mask is 0."""
    lists = {name: list_of(row, name) for name in (key, *PER_TOKEN) if name in row}
    ids = lists.get(key, [])
    for name, values in lists.items():
        is_valid = all(value in (0, 1) for value in values) if "mask" in name else set(map(type, values)) <= {int}
        if not is_valid or len(values) != len(ids):
            raise UserError(f'"{name}" must hold whole numbers (0 and 1 in a mask), and such lists be of one length')

    labels = lists.get("labels", ids)
    if "labels" in lists and _are_shifted(ids, labels):
        raise UserError('each of these "labels" is the next input id, so they are shifted already; give them unshifted')
    for name in lists.keys() & MASKS:
        labels = [label if has_loss else IGNORE for label, has_loss in zip(labels, lists[name], strict=True)]

    attention_mask = lists.get("attention_mask", [1] * len(ids))
    start = attention_mask.index(1) if 1 in attention_mask else 0
    unpadded = slice(start, start + attention_mask.count(1))
    has_gap = not all(attention_mask[unpadded])
    positions_jump = any(b != a + 1 for a, b in pairwise(lists.get("position_ids", [])[unpadded]))
    if has_gap or positions_jump or len(list_of(row, "seq_lengths")) > 1:
        names = quoted(name for name in ("attention_mask", "position_ids", "seq_lengths") if name in row)
        raise UserError(f"a gap or a packed row shows in {names}; give each example a row, and pad only at its ends")
    return TokenizedRow(ids[unpadded], labels[unpadded])


def _are_shifted(ids: list[int], labels: list[int]) -> bool:
    targets = [i for i in range(len(ids) - 1) if labels[i] != IGNORE]
    return all(labels[i] == ids[i + 1] for i in targets) and any(labels[i] != ids[i] for i in targets)
