"""Which of the files that a user points at are the data, and whether they hold text, examples or token ids.

A data set's folder also holds a card, metadata and images, and a repository holds caches. So each file is classified
by its content. What is found in a folder or by a glob may be left out, with a reason that start-up shows. A file
that is named is used or refused.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path

from support.reading.files import (
    STDLIB,
    NotText,
    Progress,
    Rows,
    absolute,
    as_list,
    byte_blocks,
    find_files,
    has_suffix,
    read_rows,
    text_blocks,
)
from support.reading.layouts import (
    HINT,
    KNOWN,
    LAYOUTS,
    OTHER_FIELDS,
    PREFERENCES,
    TELLING_FIELDS,
    WEAK_LAYOUTS,
    Row,
    filled,
    layout_of,
)
from support.reading.token_files import open_shard
from support.running.config_keys import HEADER
from support.running.messages import Mistake

SAMPLE_ROWS = 200  # a later row that does not suit the file is caught when the file is tokenized
CARD = re.compile(r"(readme|licen[cs]e|citation|changelog|notice|copying|data(set)?_?card)([-_.].*)?", re.IGNORECASE)
HUB_CARD = re.compile(rb"---\s(.*\n)*?(dataset_info|configs|task_categories|size_categories|pretty_name|license):")
SCRIPTS = "py|sh|ipynb|ya?ml|toml|cff|bib|md5|sha256"
RUN_FILES = re.compile(
    r"config\.(toml|partial)|metrics\..*|checkpoints|best|(model|adapter)(_after.*)?|tensorboard|wandb|[0-9a-f]{16}[-.].*"
)

# The kinds of file that cannot be used: (what start-up calls them, the advice if there is nothing else).
UNUSABLE = {
    "table": ("rows or metadata without a known field", ""),
    "lfs": ("Git LFS pointers", "this is a Git LFS pointer, and not the data; run `git lfs pull`"),
    "archive": ("archives, to be unpacked first", "this is an archive; unpack it, and give the folder"),
    "bin": (".bin without data.token_dtype", "if these are token ids, set data.token_dtype to uint16 or uint32"),
    "npy": ("arrays that are not token ids", "token ids must be whole numbers in one dimension, and uncompressed"),
    "arrow": ("Arrow files", "this is an Arrow file; save the data set with to_parquet() or to_json()"),
    "binary": (
        "not text",
        "this is a binary file, or holds zero bytes; leave it out, or to model its very bytes set data.raw",
    ),
    "empty": ("empty", "there is no text in it"),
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

    def rows(self, path: Path, progress: Progress = int) -> Rows | None:
        return read_rows(path, [*self.fields, self.text_field, *TELLING_FIELDS], progress, self.encoding, OTHER_FIELDS)


@dataclass
class File:
    path: Path
    kind: str  # "text", "documents" (rows of text), "examples", "tokens", or a key of UNUSABLE
    size: int
    columns: list[str] = field(default_factory=list)


@dataclass
class Survey:
    kind: str  # "text", "examples" or "tokens"
    files: list[Path]
    skipped: dict[str, str]  # a file that is left out -> the reason
    columns: set[str]  # of the first rows


def classify(path: Path, reading: Reading) -> File:
    size = path.stat().st_size
    with path.open("rb") as file:
        pointer = re.match(rb"version https://git-lfs\S+\s+oid \S+\s+size (\d+)", file.read(300))
    if pointer:
        return File(path, "lfs", int(pointer[1]))
    if open_shard(path, reading.token_dtype):
        return File(path, "tokens", size)
    head = next(byte_blocks(path), b"")
    if not head:
        return File(path, "empty", size)
    kind = _binary_kind(path, head)
    if kind:
        return File(path, kind, size)
    try:
        rows = reading.rows(path)
    except NotText:
        if has_suffix(path, "jsonl|ndjson|csv|tsv"):  # it is data, and damaged
            raise
        return File(path, "binary", size)
    if rows is None:
        return File(path, "text", size)
    sample: list[Row] = []
    try:
        for _, row in islice(rows, SAMPLE_ROWS):
            sample.append({key: True if value else value for key, value in row.items()})  # only which are filled
    except ValueError:
        if not sample and not _is_settings(path, reading):
            raise
    kind = _kind_of_rows(sample, reading)
    if kind == "table" and not head.startswith(b"PAR1") and not has_suffix(path, "json|jsonl|ndjson|csv|tsv"):
        if not head.lstrip().startswith((b"{", b"[")):
            kind = "text"  # a line of prose has passed for a header
    if kind == "table" and len(sample) < 2 and size < 2**20:
        size = 0  # one object is metadata, and does not count as data that would be missed
    return File(path, kind, size, list(dict.fromkeys(key for row in sample for key in row)))


def _binary_kind(path: Path, head: bytes) -> str | None:
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith((b"PK\3\4", b"7z\xbc\xaf", b"Rar!\x1a")) or head[257:263] in (b"ustar\0", b"ustar "):
        return "archive"
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if has_suffix(path, "bin") and re.search(rb"[\0-\x08]", head):  # 16-bit ids can pass for UTF-16
        return "bin"
    return None


def _is_settings(path: Path, reading: Reading) -> bool:
    """Whether this is a .json file, such as a list of names or a config with comments, that was never meant as rows."""
    head = next(text_blocks(path, encoding=reading.encoding))
    answers = [*reading.fields, reading.text_field, *(layout[-1] for layout in LAYOUTS + WEAK_LAYOUTS)]
    return has_suffix(path, "json") and not any(f'"{name}"' in head for name in answers)


def _kind_of_rows(rows: list[Row], reading: Reading) -> str:
    full = [filled(row) for row in rows]
    columns = {key for row in rows for key in row}
    has_text = any(reading.text_field in row or "token_ids" in row for row in full)
    if reading.fields and columns.issuperset(reading.fields):
        return "examples"
    if has_text and reading.text_field != "text":
        return "documents"
    if any(layout_of(row, LAYOUTS) for row in full):
        return "examples"
    if has_text:
        return "documents"
    if layout_of(dict.fromkeys(columns), LAYOUTS + WEAK_LAYOUTS) or columns.issuperset(PREFERENCES[:2]):
        return "examples"
    return "documents" if columns & {reading.text_field, "token_ids"} else "table"


def _problem(file: File, reading: Reading) -> ValueError:
    if file.kind != "table":
        return Mistake(f"{file.path}: {UNUSABLE[file.kind][1]}")
    found = ", ".join(f'"{name[:30]}"' for name in file.columns[:10]) or "no rows"
    found = "" if reading.is_private else f" (found {found})"  # a CSV without a header would show its first row
    expected = " and ".join(reading.fields) or f'a "{reading.text_field}" field, or {KNOWN}'
    return Mistake(f"{file.path}: expected {expected}{found}; data.text_field names a column of text, and {HINT}")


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


def survey(sources: Sequence[str], reading: Reading) -> Survey:
    """The files of `sources` that are to be read, which are all of one kind."""
    sources = as_list(sources)
    skipped: dict[str, str] = {}
    is_run = cache(_is_run)
    origin: dict[Path, str] = {}  # a file -> the source that gives it
    named: set[Path] = set()
    for source in sources:
        for path in find_files([source]):
            origin.setdefault(path, source)
            if os.path.isfile(os.path.expanduser(source)):
                named.add(path)
    files = []
    for path in find_files(sources, reading.exclude, skipped):
        if path not in named and _is_ours(path, origin[path], reading, is_run):
            skipped[str(path)] = "written by a run"
        elif reading.raw or origin[path] == STDLIB:
            files.append(File(path, "text", path.stat().st_size))
        else:
            files.append(classify(path, reading))
    if not files:
        raise Mistake(f"{', '.join(sources)}: every file is left out ({', '.join(sorted(set(skipped.values())))})")
    files = _without_unusable(files, named, reading, skipped)
    kind, files = _of_one_kind(files, named, origin, reading, skipped)
    return Survey(kind, [file.path for file in files], skipped, {name for file in files for name in file.columns})


def _without_unusable(files: list[File], named: set[Path], reading: Reading, skipped: dict[str, str]) -> list[File]:
    """Leave out cards and what cannot be read, unless that seems to be the data that the user meant."""
    unusable = sorted((file for file in files if file.kind in UNUSABLE), key=lambda file: -file.size)
    usable = [file for file in files if file.kind not in UNUSABLE]
    cards = {file.path for file in usable if file.kind == "text" and CARD.fullmatch(file.path.name)}
    rest = sum(file.size for file in usable if file.path not in cards)
    hopeful = [file for file in unusable if file.kind not in ("binary", "empty")]
    for file in unusable:
        if file.path in named and file.size:
            raise _problem(file, reading)
    if not usable or (hopeful and not rest and not cards & named):
        raise _problem((hopeful or unusable)[0], reading)
    unread = [file for file in unusable if file.kind in ("table", "lfs", "arrow")]
    if sum(file.size for file in unread) > rest > 0:
        raise Mistake(f"{_problem(unread[0], reading)}. Or leave it out with data.exclude")
    skipped.update((str(file.path), UNUSABLE[file.kind][0]) for file in unusable)
    papers = _papers(usable, cards, named)
    skipped.update((str(file.path), "cards, licences and scripts") for file in usable if file.path in papers)
    return [file for file in usable if file.path not in papers]


def _papers(files: list[File], cards: set[Path], named: set[Path]) -> set[Path]:
    """The texts that describe the data, and are not part of it."""
    kinds = {file.kind for file in files}
    if kinds & {"examples", "tokens"}:
        return cards
    if "documents" not in kinds:  # among plain texts a README is one more, unless it says that it is a data set's
        return {card for card in cards - named if len(files) > len(cards) and HUB_CARD.match(next(byte_blocks(card)))}
    scripts = [file for file in files if file.kind == "text" and has_suffix(file.path, SCRIPTS)]
    if sum(file.size for file in scripts) > sum(file.size for file in files if file.kind == "documents"):
        scripts = []  # it is a repository, and they are its content
    return (cards | {file.path for file in scripts}) - named


def _of_one_kind(
    files: list[File], named: set[Path], origin: dict[Path, str], reading: Reading, skipped: dict[str, str]
) -> tuple[str, list[File]]:
    """Notes and scripts beside examples or token ids are left out. Any other mix is for the user to settle."""
    sizes: Counter[str] = Counter()
    for file in files:
        sizes[file.kind] += file.size
    kind = next((kind for kind in ("examples", "tokens") if kind in sizes), None)
    if kind is None:
        return "text", files
    chosen = [file for file in files if file.kind == kind]
    others = [file for file in files if file.kind != kind]
    is_asked_for = bool(reading.fields if kind == "examples" else reading.token_dtype)
    good_sources = {origin[file.path] for file in chosen}
    for file in others:
        is_aside = file.kind == "text" and (is_asked_for or sizes["text"] < sizes[kind])
        if not is_aside or file.path in named or origin[file.path] not in good_sources:
            theirs = "text" if file.kind == "documents" else file.kind
            raise Mistake(
                f"{chosen[0].path} holds {kind}, and {file.path} holds {theirs}. Leave one out with data.exclude, "
                "or make each an entry of data.train and give data.weights"
            )
        skipped[str(file.path)] = f"text beside {kind}"
    return kind, chosen
