"""What a file is, and which of the files that a user points at are the data: text, examples or token ids.

A file's suffix says what it is. In a file of any other name, only the first line can show rows. What is plainly not
data is left out with a reason, and a mix of kinds is refused.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path

from support.reading import files, layouts
from support.reading.files import NotData, Progress, absolute, byte_blocks, has_suffix, text_blocks
from support.reading.layouts import HINT, KNOWN, LAYOUTS, PREFERENCES, WEAK_LAYOUTS, Layout, Row, layout_of
from support.reading.rows import Rows, csv_rows, find_header, json_rows, parquet_rows, speller
from support.running.messages import Mistake

HEADER = "# The settings of this run, written by flatllama."  # opens a run's config.toml
SAMPLE_ROWS = 200  # a later row that does not suit the file is caught when the file is tokenized
TABLES = "jsonl|ndjson|csv|tsv|parquet"
NEVER_ROWS = "md|markdown|rst|html?|py|js|ipynb"
OPENS_WITH_JSON = re.compile(r'\s*(\[\s*)?\{(?=\s*")((.*[,{}\[\]])?[ \t]*$|.{9999})', re.MULTILINE)  # and no prose
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1"
# llm.c's two magic numbers, or an .npy file unless its header shows floats or several dimensions.
TOKEN_FILE = re.compile(rb"\x88\xd8\x34\x01|\xa1\xd9\x34\x01|\x93NUMPY(?!.{4}[^}]*('.f\d'|\(\d+, \d))", re.DOTALL)
CARD = re.compile(r"(readme|licen[cs]e|citation|changelog|notice|copying|data(set)?_?card)([-_.].*)?", re.IGNORECASE)
HUB_CARD = re.compile(rb"---\s(.*\n)*?(dataset_info|configs|task_categories|size_categories|pretty_name|license):")
RUN_FILES = re.compile(
    r"config.*\.(toml|partial)|metrics\..*|checkpoints|best|(model|adapter)(_after.*)?|tensorboard|wandb(_id)?"
    r"|private_data\.json|[0-9a-f]{16}[-.].*"  # the last are the token cache's
)

# How a file opens -> (what start-up calls such files, the advice for one).
SIGNATURES = {
    rb"PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0": (
        "workbooks and office documents",
        "this is a workbook or an office document; save it as CSV, or as text",
    ),
    rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar(\0| +\0)": ("archives", "this is an archive; unpack it first"),
    rb"\x93NUMPY": ("arrays that are not token ids", "token ids must be whole numbers in one dimension, uncompressed"),
}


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

    @property
    def wanted(self) -> list[Layout]:
        """Each set of columns that makes a row of use."""
        named = [self.fields] if self.fields else []
        return [*named, (self.text_field,), ("token_ids",), *LAYOUTS, *WEAK_LAYOUTS, PREFERENCES[:2]]

    def rows(self, path: Path, progress: Progress = int) -> Rows | None:
        return read_rows(path, self.wanted, layouts.OTHER_FIELDS, progress, self.encoding)


@dataclass
class Survey:
    kind: str  # "text", "examples" or "tokens"
    files: list[Path]
    skipped: dict[str, str]  # a file that is left out -> the reason
    columns: set[str]  # of the first rows


def read_rows(
    path: Path, wanted: list[Layout], also: Sequence[str] = (), progress: Progress = int, encoding: str = ""
) -> Rows | None:
    """A file's rows, or None if it is plain text. A header has one of the `wanted` sets of columns."""
    known = [*chain(*wanted), *also]
    spelt = speller(known)

    def is_known(names: list[str]) -> bool:
        return bool(layout_of(set(map(spelt, names)), wanted))

    start = next(byte_blocks(path), b"")
    _check_readable(path, start)
    if re.match(rb"PAR1[^ -~]", start) or has_suffix(path, "parquet"):
        return parquet_rows(path, known, progress)
    rest = text_blocks(path, progress, encoding)
    head = next(rest)  # a binary file is found out here
    blocks = chain([head], rest)
    if has_suffix(path, NEVER_ROWS):
        return None
    if has_suffix(path, "json|jsonl|ndjson") or OPENS_WITH_JSON.match(head):
        return json_rows(blocks, path, known)
    is_table = has_suffix(path, "csv|tsv")
    line = head.partition("\n")[0]
    above, delimiter, names = find_header(head if is_table else line, is_known)
    is_bare = f"{delimiter} " not in line and not re.search(r"^\s|[={}]", line)  # as prose and code are not
    if is_table or (is_bare and len(names) > 1 and is_known(names)):
        return csv_rows(blocks, path, known, above, delimiter)
    return None


def _check_readable(path: Path, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise Mistake(f"{path}: this is a Git LFS pointer; run `git lfs pull`, or leave it out with data.exclude")
    if has_suffix(path, "arrow|feather"):
        raise Mistake(f"{path}: this is an Arrow file; save it with to_parquet(), and leave it out with data.exclude")
    for signature, (reason, advice) in SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            raise NotData(f"{path}: {advice}", reason)
    if has_suffix(path, "bin") and re.search(rb"[\0-\x08]", start):  # 16-bit ids would pass for UTF-16
        advice = "if these are token ids, set data.token_dtype to uint16 or uint32"
        raise NotData(f"{path}: {advice}", ".bin without data.token_dtype")


def classify(path: Path, reading: Reading, columns: set[str]) -> str:
    """One of "text", "documents" (rows of text), "examples", "tokens" and "empty". Adds the file's `columns`."""
    with path.open("rb") as file:
        start = file.read(256)
    is_bare_ids = reading.token_dtype and path.suffix.lower() == ".bin" and not start.startswith(LFS_POINTER)
    if not start or is_bare_ids or TOKEN_FILE.match(start):
        return "tokens" if start else "empty"
    rows = reading.rows(path)
    if rows is None:
        return "text"
    try:
        sample = [{key: bool(value) or value for key, value in row.items()} for _, row in islice(rows, SAMPLE_ROWS)]
    except Mistake as error:
        head = next(text_blocks(path, encoding=reading.encoding)) if has_suffix(path, "json") else ""
        if head and not any(f'"{layout[-1]}"' in head for layout in reading.wanted):
            raise NotData(str(error), "metadata") from None  # such as a list of names, or settings with comments
        hint = "" if has_suffix(path, f"json|{TABLES}") else ". If this file is text, and not rows, name it *.md"
        raise Mistake(f"{error}{hint}") from None
    names = list(dict.fromkeys(key for row in sample for key in row))
    if not layout_of(names, reading.wanted):
        return _without_known_columns(path, names, len(sample), reading)
    columns.update(names)
    return "examples" if _are_examples(sample, names, reading) else "documents"


def _are_examples(sample: list[Row], names: list[str], reading: Reading) -> bool:
    rows = [layouts.filled(row) for row in sample]
    has_text = any(reading.text_field in row or "token_ids" in row for row in rows)
    if reading.fields and layout_of(names, [reading.fields]):
        return True
    if has_text:
        return reading.text_field == "text" and any(layout_of(row, LAYOUTS) for row in rows)
    return bool(layout_of(names, [*LAYOUTS, *WEAK_LAYOUTS, PREFERENCES[:2]]))


def _without_known_columns(path: Path, names: list[str], rows: int, reading: Reading) -> str:
    """One small JSON object is metadata. More may be the very data that the user means, so it is never left out."""
    if not names:
        return "empty"
    found = "" if reading.is_private else f" (found {layouts.quoted(names)})"  # without a header, these are a row
    expected = " and ".join(reading.fields) or f'a "{reading.text_field}" field, or {KNOWN}'
    problem = f"{path}: expected {expected}{found}; data.text_field names a column of text, and {HINT}"
    is_one_object = rows == 1 and path.stat().st_size < 2**20 and not has_suffix(path, TABLES)
    if is_one_object or path.name.lower().startswith("metadata."):
        raise NotData(problem, "metadata")
    raise Mistake(f"{problem}. Or leave it out with data.exclude")


def survey(sources: Sequence[str], reading: Reading) -> Survey:
    """The files of `sources` that are to be read, which are all of one kind."""
    sources = files.as_list(sources)
    named = {absolute(source) for source in sources}
    origin = {path: source for source in reversed(sources) for path in files.find_files([source])}
    is_run = cache(_is_run)
    kinds: dict[Path, str] = {}
    skipped: dict[str, str] = {}
    columns: set[str] = set()
    problems = []  # of the files that may be the data, in a form that cannot be read
    for path in files.find_files(sources, reading.exclude, skipped):
        if path not in named and _is_ours(path, origin[path], reading, is_run):
            skipped[str(path)] = "written by a run"
            continue
        try:
            is_text = reading.raw or origin[path] == files.STDLIB
            kinds[path] = "text" if is_text else classify(path, reading, columns)
        except NotData as problem:
            if problem.reason != "metadata" and (path in named or has_suffix(path, TABLES)):
                raise
            skipped[str(path)] = problem.reason
            problems += [(path.stat().st_size, str(problem))] if problem.reason != "not text" else []
    asides = _asides(kinds, named, origin, reading)
    skipped |= {str(path): reason for path, reason in asides.items()}
    kinds = {path: kind for path, kind in kinds.items() if path not in asides}
    if problems and all(kinds[path] == "text" and CARD.fullmatch(path.name) and path not in named for path in kinds):
        raise Mistake(max(problems)[1])
    if not kinds:
        reasons = ", ".join(sorted(set(skipped.values())))
        raise Mistake(f"{', '.join(sources)}: there is no text to read, since every file is left out ({reasons})")
    return Survey(_the_one_kind(kinds, named, origin), list(kinds), skipped, columns)


def _asides(kinds: dict[Path, str], named: set[Path], origin: dict[Path, str], reading: Reading) -> dict[Path, str]:
    """The files that could be read and are not the data, each with the reason."""
    asides = {path: "empty" for path in kinds if kinds[path] == "empty"}
    present = set(kinds.values())
    asked_for = "examples" if reading.fields else "tokens" if reading.token_dtype else None
    good_sources = {origin[path] for path in kinds if kinds[path] == asked_for}
    for path in (path for path in kinds if kinds[path] == "text"):
        is_card = bool(CARD.fullmatch(path.name))
        if path in named:
            is_aside = is_card and not present.isdisjoint(["examples", "tokens"])  # as the shell's data/* names it
        elif present - {"text", "empty"}:
            is_aside = is_card or has_suffix(path, "ya?ml|toml|cff|bib|md5|sha256")
        else:  # among plain texts a README is one more, unless it says that it is a data set's
            is_aside = is_card and len(kinds) > 1 and bool(HUB_CARD.match(next(byte_blocks(path), b"")))
        if is_aside:
            asides[path] = "cards, licences and settings"
        elif origin[path] in good_sources and path not in named:
            asides[path] = f"text beside {asked_for}"
    return asides


def _the_one_kind(kinds: dict[Path, str], named: set[Path], origin: dict[Path, str]) -> str:
    first = {("text" if kind == "documents" else kind): path for path, kind in reversed(kinds.items())}
    with_rows = {origin[path]: path for path in kinds if kinds[path] == "documents"}
    for path in kinds:  # a data set with its loader, or a repository with a fixture?
        if has_suffix(path, "py|sh") and path not in named and origin[path] in with_rows:
            first = {"rows": with_rows[origin[path]], "source code": path}
    if len(first) > 1:
        (kind, path), (other_kind, other), *_ = sorted(first.items())
        raise Mistake(
            f"{path} holds {kind}, and {other} holds {other_kind}. Leave one kind out, as with --data.exclude "
            f"'{other.name}', or make each an entry of data.train and give data.weights"
        )
    return next(iter(first))


def _is_ours(path: Path, source: str, reading: Reading, is_run: Callable[[Path], bool]) -> bool:
    """Whether a run wrote this file. A run's folder that the source lies in may hold the user's files too."""
    for folder in path.parents:
        if folder in reading.ours or is_run(folder):
            holds_source = absolute(source).is_relative_to(folder)
            if not holds_source or RUN_FILES.fullmatch(path.relative_to(folder).parts[0]):
                return True
    return False


def _is_run(folder: Path) -> bool:
    try:
        with (folder / "config.toml").open("rb") as file:
            return file.read(len(HEADER)) == HEADER.encode()
    except OSError:
        return False
