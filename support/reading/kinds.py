"""Which of the files that a user points at are the data, and of which kind: text, examples or token ids.

What is plainly not data is left out with a reason, and a mix of kinds is refused.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from support.reading.fields import Row, filled, quoted
from support.reading.files import (
    HEADER,
    NotData,
    Progress,
    absolute,
    as_list,
    byte_blocks,
    find_files,
    has_suffix,
    text_blocks,
)
from support.reading.layouts import ALL_LAYOUTS, LAYOUTS, OTHER_FIELDS, Layout, layout_of
from support.reading.rows import Rows, read_rows
from support.reading.several_answers import AnswerFields
from support.reading.token_store import cache_root
from support.running.messages import UserError

if TYPE_CHECKING:
    from config import Config

SAMPLE_ROWS = 200  # a later row that does not suit the file is caught when the file is tokenized
TABLES = "jsonl|ndjson|csv|tsv|parquet"
KINDS = ("text", "documents", "examples", "tokens")  # documents are rows of text
EXAMPLE_LAYOUTS = [*ALL_LAYOUTS, ("chosen", "rejected")]  # preferences are examples, if only to be refused with advice
# llm.c's two magic numbers, or an .npy file unless its header shows floats or several dimensions.
TOKEN_FILE = re.compile(rb"\x88\xd8\x34\x01|\xa1\xd9\x34\x01|\x93NUMPY(?!.{4}[^}]*('.f\d'|\(\d+, \d))", re.DOTALL)
PAPERWORK = re.compile(
    r"(?i)(readme|licen[cs]e|citation|changelog|notice|copying|data(set)?_?card)([-_.].*)?"
    r"|.*\.(ya?ml|toml|cff|bib|md5|sha256)"
)
HUB_CARD = re.compile(rb"---\s(.*\n)*?(dataset_info|configs|task_categories|size_categories|pretty_name|license):")
RUN_FILES = re.compile(
    r"config.*\.(toml|partial)|metrics\..*|checkpoints|best|(model|adapter|code)(_after.*)?|tensorboard|wandb(_id)?"
    r"|private_data\.json|[0-9a-f]{16}[-.].*"  # the last are the token cache's
)


@dataclass(frozen=True)
class Reading:
    """The settings that say how files are to be read."""

    fields: tuple[str, ...] = ()  # the columns of the prompt and the response, if the user has named them
    text_field: str = "text"
    encoding: str = ""
    token_dtype: str | None = None
    raw: bool = False
    exclude: tuple[str, ...] = ()
    ours: tuple[Path, ...] = ()  # the run's folder and the cache, which are never data
    is_private: bool = False
    answer_fields: AnswerFields | None = None  # if each row has several answers

    def __post_init__(self) -> None:
        if len(self.fields) == 1 or (self.fields and self.raw):
            raise UserError("give both prompt_field and response_field, or neither; raw bytes have no fields")
        try:
            b"a".decode(self.encoding or "utf-8", "ignore")  # refuses codecs that are not for text too, such as base64
        except (LookupError, ValueError):
            raise UserError(f"data.encoding must name an encoding, such as cp1250, and not {self.encoding!r}") from None

    @property
    def named(self) -> Layout:
        """The columns that make examples of a file, whatever others it has."""
        return self.answer_fields.answers if self.answer_fields else self.fields

    @property
    def wanted(self) -> list[Layout]:
        """Each set of columns that makes a row of use."""
        named = [self.named] if self.named else []
        return [*named, (self.text_field,), ("token_ids",), *EXAMPLE_LAYOUTS]

    def rows(self, path: Path, progress: Progress = int) -> Rows | None:
        return read_rows(path, self.wanted, OTHER_FIELDS, progress, self.encoding)


def reading_of(config: "Config", answers: Layout = ()) -> Reading:
    data = config.data
    if data.weights and (len(data.weights) != len(data.train) or min(data.weights) < 0 or not any(data.weights)):
        raise UserError("data.weights needs one number for each entry of data.train, none negative and not all 0")
    fields = tuple(name for name in (data.prompt_field, data.response_field) if name)
    answer_fields = None
    if answers:
        if data.response_field:
            raise UserError(f"the answers are in {quoted(answers)}; remove data.response_field")
        fields = ()
        answer_fields = AnswerFields(data.prompt_field or "prompt", answers)
    return Reading(
        fields=fields,
        answer_fields=answer_fields,
        text_field=data.text_field,
        encoding=data.encoding,
        token_dtype=data.token_dtype,
        raw=data.raw,
        exclude=tuple(data.exclude),
        ours=(absolute(cache_root(data.cache_dir)), absolute(config.train.out_dir or "runs")),
        is_private=config.privacy.is_on,
    )


# Some sources.


@dataclass
class Survey:
    kind: str  # "text", "examples" or "tokens"
    files: list[Path]
    skipped: dict[str, str]  # a file that is left out -> the reason
    columns: set[str]  # of the first rows


def survey(sources: Sequence[str], reading: Reading) -> Survey:
    """The files of `sources` that are to be read, which are all of one kind. A named file is used or refused."""
    sources = as_list(sources)
    named = set(map(absolute, sources))
    source_of = {path: absolute(source) for source in reversed(sources) for path in find_files([source])}
    written_by_runs = _written_by_runs(source_of, reading) - named

    kinds: dict[Path, str] = {}
    skipped: dict[str, str] = {}
    not_data: dict[Path, str] = {}  # -> its error
    columns: set[str] = set()
    for path in find_files(sources, reading.exclude, skipped):
        if path in written_by_runs:
            skipped[str(path)] = "written by a run"
            continue
        try:
            kind = classify(path, reading, columns)
        except NotData as error:
            is_surely_meant = has_suffix(path, f"{TABLES}|arrow|feather") and not path.match("metadata.*")
            if path in named or is_surely_meant:
                raise
            skipped[str(path)] = "metadata, or not text"
            not_data[path] = str(error)
            continue
        if kind == "empty":
            skipped[str(path)] = "empty"
        else:
            kinds[path] = kind

    for path in _paperwork(kinds, named, has_other_files=bool(not_data)):
        skipped[str(path)] = "cards, licences and settings"
        del kinds[path]
    if not kinds and not_data:  # the largest was probably meant
        raise UserError(not_data[max(not_data, key=lambda path: path.stat().st_size)])
    if not kinds:
        reasons = ", ".join(sorted(set(skipped.values())))
        raise UserError(f"{', '.join(sources)}: there is no text to read, since every file is left out ({reasons})")
    return Survey(_the_one_kind(kinds, source_of), list(kinds), skipped, columns)


def _paperwork(kinds: dict[Path, str], named: set[Path], has_other_files: bool) -> list[Path]:
    """The READMEs, licences and settings that lie beside the data, and are no part of it."""
    papers = [path for path in kinds if kinds[path] == "text" and PAPERWORK.fullmatch(path.name) and path not in named]
    other_kinds = {kinds[path] for path in kinds.keys() - papers}
    if other_kinds == {"text"}:  # among plain texts a README is one more, unless it is a data set's card from the hub
        return [path for path in papers if HUB_CARD.match(next(byte_blocks(path), b""))]
    if not other_kinds and not has_other_files:  # they are all that there is
        return []
    return papers


def _the_one_kind(kinds: dict[Path, str], source_of: dict[Path, Path]) -> str:
    first_file: dict[str, Path] = {}  # of each kind
    for path, kind in kinds.items():
        first_file.setdefault("text" if kind == "documents" else kind, path)

    # Code beside rows of text may be a data set's loader, or else the code is the data and the rows are a test's.
    rows_in = {source_of[path]: path for path in kinds if kinds[path] == "documents"}
    code = [path for path in kinds if has_suffix(path, "py|sh") and source_of[path] in rows_in]
    if code:
        first_file = {"rows": rows_in[source_of[code[0]]], "source code": code[0]}

    if len(first_file) > 1:
        (kind, path), (other_kind, other), *_ = sorted(first_file.items())
        to_exclude = path if kind == "text" else other
        raise UserError(
            f"{path} holds {kind}, and {other} holds {other_kind}. Leave one kind out, as with --data.exclude "
            f"'{to_exclude.name}', or make each an entry of data.train and give data.weights"
        )
    return next(iter(first_file))


def _written_by_runs(source_of: dict[Path, Path], reading: Reading) -> set[Path]:
    """All files in a run's folder. But if their source lies in that folder, it may hold the user's files too."""
    folders = {folder for path in source_of for folder in path.parents}
    runs = {*reading.ours, *filter(_is_run_folder, folders)}
    written = set()
    for path, source in source_of.items():
        for run in runs.intersection(path.parents):
            if not source.is_relative_to(run) or RUN_FILES.fullmatch(path.relative_to(run).parts[0]):
                written.add(path)
    return written


def _is_run_folder(folder: Path) -> bool:
    config = folder / "config.toml"
    return os.path.isfile(config) and os.access(config, os.R_OK) and config.read_bytes().startswith(HEADER.encode())


# One file.


def classify(path: Path, reading: Reading, columns: set[str]) -> str:
    """One of KINDS, or "empty". Adds the file's `columns`."""
    if reading.raw:
        return "text"
    start = next(byte_blocks(path, raw=True), b"")
    if not start:
        return "empty"
    if start.startswith(b"version https://git-lfs.github.com/spec/v1"):
        raise UserError(f"{path}: this is a Git LFS pointer; run `git lfs pull`, or leave it out with data.exclude")
    if TOKEN_FILE.match(start) or (reading.token_dtype and path.suffix.lower() == ".bin"):
        return "tokens"
    if has_suffix(path, "bin|npy") and re.search(rb"[\0-\x08]", start):  # 16-bit ids would pass for UTF-16
        raise NotData(f"{path}: token ids are whole numbers in one dimension; for a .bin file, set data.token_dtype")
    rows = reading.rows(path)
    if rows is None:
        return "text"

    sample = _sample(path, rows, reading)
    names = list(dict.fromkeys(chain(*sample)))
    if not names:
        return "empty"
    if not layout_of(names, reading.wanted):
        raise _no_known_fields(path, names, len(sample), reading)
    columns.update(names)
    if reading.named and layout_of(names, [reading.named]):
        return "examples"
    full_rows = [filled(row) for row in sample]
    if any(reading.text_field in row or "token_ids" in row for row in full_rows):
        outranks_text = reading.text_field == "text" and any(layout_of(row, LAYOUTS) for row in full_rows)
        return "examples" if outranks_text else "documents"
    return "examples" if layout_of(names, EXAMPLE_LAYOUTS) else "documents"


def _sample(path: Path, rows: Rows, reading: Reading) -> list[Row]:
    """The first rows. Only which fields they fill matters, so a value that may be large is kept as True."""
    try:
        return [{key: True if value else value for key, value in row.items()} for _, row in islice(rows, SAMPLE_ROWS)]
    except UserError as error:
        if has_suffix(path, "json"):
            head = next(text_blocks(path, encoding=reading.encoding))
            if not any(f'"{layout[-1]}"' in head for layout in reading.wanted):
                raise NotData(error) from None  # such as a list of names, or settings with comments
        if has_suffix(path, f"json|{TABLES}"):
            raise
        raise UserError(f"{error}. If this file is text, and not rows, name it *.md") from None


def _no_known_fields(path: Path, names: list[str], row_count: int, reading: Reading) -> UserError:
    expected = " and ".join(reading.named) or f'"{reading.text_field}", "messages", or "prompt" and "completion"'
    found = "" if reading.is_private else f" (found {quoted(names)})"  # without a header, these are a row's cells
    message = (
        f"{path}: expected {expected}{found}; data.text_field names a column of text, and data.prompt_field and "
        "data.response_field name any two columns. Or leave it out with data.exclude"
    )
    # One small JSON object is metadata. More may be the very data that the user means, so it is never left out.
    is_one_small_object = row_count == 1 and path.stat().st_size < 2**20 and not has_suffix(path, TABLES)
    return NotData(message) if is_one_small_object or path.match("metadata.*") else UserError(message)
