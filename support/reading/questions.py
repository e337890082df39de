"""Rows to ask a model: questions with their right answers for evaluate.py, and prompts for generate.py.

A row becomes the conversation that training would make of it, and is cut before its last answer. Beyond training's
layouts, a row may have any of the PROMPT_FIELDS with any of the ANSWER_FIELDS, and a prompt needs no answer.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from support.reading import layouts
from support.reading.choices import (
    LABEL,
    ONE_CHOICE,
    Choices,
    Readings,
    choice_columns,
    choices_of,
    readings_of,
    right_choices,
)
from support.reading.fields import LeftOut, Row, filled, is_empty, quoted
from support.reading.files import find_files, has_suffix, text_blocks
from support.reading.layouts import Layout
from support.reading.prompts import Prompt, split_thinking
from support.reading.rows import RowsOrErrors, lines_of, read_numbered_rows, read_rows_or_errors, stop_at_error
from support.reading.turns import Turn, holds_turns
from support.running.messages import UserError, as_user_error, say

TURNS_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = (*TURNS_FIELDS, "prompt", "instruction", "question", "ctx", "input")  # ctx is HellaSwag's
ANSWER_FIELDS = ("answer", "completion", "output", "response", "answerKey")  # answerKey is ARC's
TEXT_LAYOUTS = [layout for layout in layouts.ALL_LAYOUTS if "input_ids" not in layout]
MAX_PIPE = 2**29  # bytes of prompts


class Fields(NamedTuple):
    """The columns that the user has named. Each may be left out."""

    prompt: str = ""
    answer: str = ""
    choices: Sequence[str] = ()  # one column that holds them all, or a column for each


class Question(NamedTuple):
    where: str
    prompt: Prompt
    answer: str  # without thinking
    choices: list[str]
    right_choice: int | None


class PromptRow(NamedTuple):
    where: str
    prompt: Prompt | None
    error: str = ""
    is_text: bool = False  # a line, or a "text" column: something to continue, and no question


class Exchange(NamedTuple):
    """A row's conversation, cut before its last answer."""

    prompt: list[Turn]
    answer: str
    needs_chat: bool  # the row has turns, a system message or a history, which no plain text can hold
    unused: list[str]  # fields that nothing reads


class QuestionRow(NamedTuple):
    """A question, before the whole file has shown how its answers name a choice."""

    where: str
    exchange: Exchange
    choices: list[str]
    readings: Readings


class AnswerableRow(NamedTuple):
    where: str
    exchange: Exchange | UserError
    is_text: bool = False


# evaluate.py


def read_questions(
    sources: Sequence[str],
    fields: Fields,
    *,
    has_choices: bool,
    is_chat: bool,
    exclude: Sequence[str] = (),
    encoding: str = "",
) -> tuple[list[Question], int]:
    """The questions, and the count of rows that are left out, as training leaves them out. A bad row is an error.

    The prompts are conversations if `is_chat` or if any row needs that, and otherwise texts.
    """
    fields = fields._replace(choices=[name.strip() for names in fields.choices for name in names.split(",") if name])
    rows: list[QuestionRow] = []
    rights: list[int] = []
    left_out = 0
    for path in find_files(sources, exclude):
        file_rows, file_fields = _open_questions(path, fields, has_choices, encoding)
        first = len(rows)
        for where, row in stop_at_error(file_rows):
            try:
                if row:  # and not an empty row of a table
                    with as_user_error(where):
                        rows.append(_read_question(where, row, file_fields, has_choices))
            except LeftOut:
                left_out += 1
        if has_choices:
            rights += right_choices([(row.where, row.readings) for row in rows[first:]])
    if not rows:
        raise UserError(f"{', '.join(sources)}: there are no rows to score, with both a prompt and an answer")

    _name_unused({name for row in rows for name in row.exchange.unused})
    is_chat = is_chat or any(row.exchange.needs_chat for row in rows)
    questions = []
    for number, (where, exchange, choices, _) in enumerate(rows):
        prompt = _as_prompt(exchange.prompt, is_chat)
        if has_choices:
            questions.append(_multiple_choice(where, prompt, choices, rights[number]))
        else:
            questions.append(Question(where, prompt, exchange.answer, [], None))
    return questions, left_out


def _open_questions(path: Path, fields: Fields, has_choices: bool, encoding: str) -> tuple[RowsOrErrors, Fields]:
    if has_choices and has_suffix(path, "csv|tsv"):
        first_rows = (row for _, row in read_numbered_rows(path, encoding) if row and isinstance(row, dict))
        first_cells = [cell.strip() for cell in next(first_rows, {}).values()]
        while first_cells and not first_cells[-1]:
            first_cells.pop()
        if _lacks_header(first_cells, fields):
            return read_numbered_rows(path, encoding), _numbered_fields(path, first_cells, fields)
    rows = _open_rows(path, fields, encoding)
    if rows is None:
        raise UserError(
            f'{path}: expected rows of JSON, CSV or Parquet, as with "prompt" and "answer"; or --exclude it'
        )
    return rows, fields


def _lacks_header(first_cells: list[str], fields: Fields) -> bool:
    """MMLU's files have none: each line is a question, its choices, and a letter."""
    names = {name.lower() for name in (fields.prompt, *PROMPT_FIELDS) if name and not name.isdecimal()}
    if not names.isdisjoint(cell.lower() for cell in first_cells):
        return False
    if fields.choices:
        return all(name.isdecimal() for name in fields.choices)
    return len(first_cells) >= 4 and all(first_cells[:2]) and bool(LABEL.fullmatch(first_cells[-1]))


def _numbered_fields(path: Path, first_cells: list[str], fields: Fields) -> Fields:
    """Unless they are named, the prompt is the column before the choices, and the answer the one after."""
    if not fields.choices:
        prompt_column = 2 if first_cells[0].isdecimal() else 1  # after an id
        columns = ",".join(map(str, range(prompt_column + 1, len(first_cells))))
        raise UserError(
            f"{path}: this table seems to have no header. If its choices stand between the question and the answer, "
            f"add --choices_field {columns}"
        )
    numbers = [int(name) for name in fields.choices]
    return Fields(fields.prompt or str(min(numbers) - 1), fields.answer or str(max(numbers) + 1), fields.choices)


def _read_question(where: str, row: Row, fields: Fields, has_choices: bool) -> QuestionRow:
    row = _unnest_arc(row)
    layout = _layout_of(row, fields)
    other_fields = {key: value for key, value in filled(row).items() if key not in layout}
    if has_choices:  # where "label" may be the right choice's index, and is no verdict on an answer
        layouts.check_is_wanted({key: other_fields[key] for key in other_fields if key not in layouts.VERDICTS})
    else:
        layouts.check_is_wanted(other_fields)

    has_blank = any(key in row and is_empty(row[key]) for key in layout)
    if has_blank and not has_choices:
        raise LeftOut("with an empty prompt or answer")

    exchange = _exchange(row, layout, fields, keeps_open_question=False)
    if not all(turn["content"].strip() for turn in exchange.prompt if turn["role"] == "user"):
        raise UserError("the prompt must have some words of the user")
    if not has_choices:
        _check_has_answer(exchange, row, layout)
        turns = [*exchange.prompt, {"role": "assistant", "content": exchange.answer}]
        layouts.check_answer_stands_alone(filled(row), layout, turns)
        return QuestionRow(where, exchange, [], {})

    columns = fields.choices or ["choices"]
    choices = _choices_of(row, other_fields, columns, exchange.answer)
    if choices.marked is None:
        _check_has_answer(exchange, row, layout)
    is_json_number = type(row.get(layout[1])) in (int, float)
    unused = [name for name in exchange.unused if name not in columns]
    readings = readings_of(exchange.answer, choices, is_json_number)
    return QuestionRow(where, exchange._replace(unused=unused), choices.texts, readings)


def _unnest_arc(row: Row) -> Row:
    """ARC's own files have {"question": {"stem": ..., "choices": ...}}."""
    question = row.get("question")
    if isinstance(question, dict) and question.keys() == {"stem", "choices"}:
        return row | {"question": question["stem"], "choices": question["choices"]}
    return row


def _check_has_answer(exchange: Exchange, row: Row, layout: Layout) -> None:
    if not exchange.answer.strip():
        raise UserError(
            f'"{layout[1]}" is missing or empty, or only thinking (found {quoted(filled(row))}); '
            "--response_field names another column"
        )


def _choices_of(row: Row, other_fields: Row, columns: Sequence[str], answer: str) -> Choices:
    # An empty cell still counts as a column: the next row may have a fifth choice.
    likely = choice_columns(key for key in row if key in other_fields or is_empty(row[key]))
    unread = [column for column in likely if column in other_fields and column not in columns]
    advice = f"add --choices_field {','.join(likely)}" if unread else "--choices_field names their column or columns"

    if not any(column in other_fields for column in columns):
        if not unread and answer.strip().lower() in ("true", "false"):
            return Choices(["False", "True"] if answer.istitle() else ["false", "true"])
        raise UserError(
            f"{quoted(columns)} is missing or empty (found {quoted(filled(row))}); for the choices, {advice}"
        )
    if unread and columns[0] in likely and not columns[0].isdecimal():  # without a header, all columns are numbers
        raise UserError(f"{quoted(unread)} would be left out of the choices; to read them all, {advice}")
    if misspelt := [column for column in columns if column not in row and not ONE_CHOICE.fullmatch(column)]:
        raise UserError(f"there is no column {quoted(misspelt)} (found {quoted(row)})")
    choices = choices_of(row, columns)
    if sum(map(bool, choices.texts)) < 2:
        raise UserError(f"{quoted(columns)} must hold two or more texts")
    return choices


def _multiple_choice(where: str, prompt: Prompt, choices: list[str], right: int) -> Question:
    """An empty text is no choice: a table may have more columns than a row has choices."""
    kept = [i for i, text in enumerate(choices) if text]
    return Question(where, prompt, choices[right], [choices[i] for i in kept], kept.index(right))


# generate.py


def read_prompts(path: Path, fields: Fields, *, is_chat: bool) -> Iterator[PromptRow]:
    """A prompt or an error for each line of a text file, even a blank one, or for each row.

    The prompts are conversations if `is_chat` or if any row needs that. So a file of rows is read twice.
    """
    with _readable_twice(path) as file:
        if _open_rows(file, fields) is None:
            for number, line in enumerate(lines_of(text_blocks(file), path), 1):
                turns = [{"role": "user", "content": line.removesuffix("\n")}]
                yield PromptRow(f"{path}:{number}", _as_prompt(turns, is_chat), is_text=True)
            return

        unused: set[str] = set()
        for _, exchange, _ in _answerable_rows(file, fields):
            if isinstance(exchange, Exchange):
                unused.update(exchange.unused)
                is_chat = is_chat or exchange.needs_chat
        _name_unused(unused)

        for where, exchange, is_text in _answerable_rows(file, fields):
            where = where.replace(str(file), str(path))
            if isinstance(exchange, Exchange):
                yield PromptRow(where, _as_prompt(exchange.prompt, is_chat), is_text=is_text)
            else:
                yield PromptRow(where, None, f"{where}: {exchange}")


def _answerable_rows(path: Path, fields: Fields) -> Iterator[AnswerableRow]:
    for where, row in _open_rows(path, fields) or ():
        if isinstance(row, UserError):
            yield AnswerableRow(where, row)
        elif row or has_suffix(path, "json|jsonl|ndjson"):  # in a table, {} is an empty row or the header again
            yield _read_prompt(where, _unnest_arc(row), fields)


def _read_prompt(where: str, row: Row, fields: Fields) -> AnswerableRow:
    try:
        layout = _layout_of(row, fields)
        return AnswerableRow(where, _exchange(row, layout, fields, keeps_open_question=True), layout[0] == "text")
    except UserError as error:
        return AnswerableRow(where, error)
    except LeftOut as reason:
        return AnswerableRow(where, UserError(f"a row {reason} cannot be answered"))


@contextmanager
def _readable_twice(path: Path) -> Iterator[Path]:
    """The file itself, or a copy of what comes through a pipe."""
    if path.is_file() or not path.exists():
        yield path
        return
    with TemporaryDirectory() as folder, path.open("rb") as pipe:
        copy = Path(folder, path.name)
        if copy.write_bytes(pipe.read(MAX_PIPE + 1)) > MAX_PIPE:
            raise UserError(f"{path}: a pipe may hold {MAX_PIPE:,} bytes of prompts; save these to a file")
        yield copy


# What both share.


def _open_rows(path: Path, fields: Fields, encoding: str = "") -> RowsOrErrors | None:
    prompt_fields = [fields.prompt] if fields.prompt else [*PROMPT_FIELDS, "text"]
    named = [name for name in (fields.answer, *fields.choices) if name]
    known = [*named, *ANSWER_FIELDS, *layouts.OTHER_FIELDS]
    return read_rows_or_errors(path, [[name] for name in prompt_fields], known, encoding=encoding)


def _layout_of(row: Row, fields: Fields) -> Layout:
    """The prompt's field, and the answer's, which the row need not have."""
    full = filled(row)
    usual = layouts.layout_of(full, TEXT_LAYOUTS) or layouts.layout_of(row, TEXT_LAYOUTS) or ()
    if "prompt" in usual and "answer" in full:  # beside a "completion", that is the one to score
        usual = ("prompt", "answer")
    prompt = fields.prompt or _first([*usual[:1], *PROMPT_FIELDS], full) or _first([*PROMPT_FIELDS, "text"], row)
    if prompt not in row:
        expected = fields.prompt or "prompt"
        raise UserError(f'no "{expected}" field (found {quoted(row)}); --prompt_field names another column')
    answer = fields.answer or _first([*usual[1:], *ANSWER_FIELDS], full) or _first([*ANSWER_FIELDS, "label"], row)
    return prompt, answer if answer not in ("", prompt) else "answer"


def _first(names: Sequence[str], row: Row) -> str:
    return next((name for name in names if name in row), "")


def _exchange(row: Row, layout: Layout, fields: Fields, keeps_open_question: bool) -> Exchange:
    """Where a conversation ends in a question, either that is asked, or the last one that has an answer."""
    prompt_key, answer_key = layout
    row = filled(row)
    layouts.check_is_supported({key: value for key, value in row.items() if key not in layout})

    if prompt_key in TURNS_FIELDS:
        turns = layouts.own_turns(row, (prompt_key,))
        ends_in_answer = bool(turns) and turns[-1]["role"] == "assistant"
        has_verdict = answer_key in layouts.VERDICTS and any(turn["role"] == "assistant" for turn in turns)
        if fields.answer or (answer_key in row and not ends_in_answer and not has_verdict):
            turns = (turns[:-1] if ends_in_answer else turns) + layouts.turns_or_text(row, answer_key, "assistant")
        else:
            layout = (prompt_key,)
    else:
        turns = layouts.own_turns(row, layout)
    turns = layouts.with_system_and_history(row, layout, turns)

    cut = _last_answer(turns, keeps_open_question)
    prompt = turns[:cut]
    if not prompt or prompt[-1]["role"] == "assistant":
        raise UserError("the prompt must end with some words of the user")
    answer = split_thinking(turns[cut]["content"]).answer if cut < len(turns) else ""
    needs_chat = len(prompt) > 1 or prompt_key in TURNS_FIELDS or holds_turns(row.get(prompt_key))
    return Exchange(prompt, answer, needs_chat, layouts.unused_fields(row, layout))


def _last_answer(turns: list[Turn], keeps_open_question: bool) -> int:
    """The index of the turn that the model is to write. It is past the end if that turn is not there."""
    answers = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
    if not answers or (keeps_open_question and turns[-1]["role"] != "assistant"):
        return len(turns)
    if keeps_open_question:
        return answers[-1]
    learnt = [i for i in answers if turns[i].get("weight") != 0]
    if not learnt and turns[-1]["role"] != "assistant":
        return len(turns)
    return (learnt or answers)[-1]


def _as_prompt(turns: list[Turn], is_chat: bool) -> Prompt:
    return turns if is_chat else turns[0]["content"]


def _name_unused(names: set[str]) -> None:
    if names:
        say("note    fields that are not used: " + ", ".join(f'"{name[:40]}"' for name in sorted(names)[:20]))
