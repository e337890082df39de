"""From a run's data settings to its training set and its validation set."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from data import Data, Mixture, has_examples, parts_of
from support.reading.files import absolute, as_list, has_suffix, is_excluded, private_reading
from support.reading.hold_out import Part, Split, hashes_of, hold_out, hold_out_end, without_repeats
from support.reading.kinds import TABLES, Reading, Survey, reading_of, survey
from support.reading.tokenizing import TOO_LONG, Request, load
from support.running.messages import UserError
from tokenizer import Tokenizer

if TYPE_CHECKING:  # config.py imports torch, which reading data does not need
    from config import Config

PRIVATE_SEQ_LEN = 2048  # under privacy, where a length that followed the examples would leak the longest
MAX_SCORED_ALONE = 10  # of more entries in data.val, only the loss of all together is logged


class Source(NamedTuple):
    """Files that are tokenized into one part: all of data.train, or with data.weights one entry of it."""

    entries: list[str]  # files, folders and globs, as the user gave them
    found: Survey  # their files, and which kind those are

    @property
    def name(self) -> str:
        return ", ".join(self.entries)


class Datasets(NamedTuple):
    train: Data
    val: Data
    seq_len: int


Tokenize = Callable[[Source, int], Part]  # a source and a seq_len -> its tokens


def load_data(config: "Config", tokenizer: Tokenizer, context: int, answer_fields: tuple[str, ...] = ()) -> Datasets:
    """The training set, the validation set and the sequence length. `context` is the model's longest sequence."""
    settings = config.data
    reading = reading_of(config, answer_fields)

    def tokenize(source: Source, seq_len: int) -> Part:
        cache_dir, allow_lossy = settings.cache_dir, bool(settings.allow_lossy_tokenizer)
        return load(Request(source.entries, source.found, tokenizer, seq_len, reading, cache_dir, allow_lossy))

    with private_reading(reading.is_private):
        # 1. Find the files. Those of data.val, and any test split, are not for training.
        train_sources = _train_sources(config, reading)
        val_sources = _val_sources(config, reading)
        test_sources: list[Source] = []
        if settings.hold_out != "end":
            train_sources, test_sources = _set_aside(train_sources, val_sources)

        # 2. Tokenize them.
        seq_len = settings.seq_len
        if reading.is_private:
            _check_all_are_examples(train_sources + val_sources)
            seq_len = seq_len or min(context, PRIVATE_SEQ_LEN)
        parts, seq_len = _tokenize_all(train_sources + val_sources, tokenize, seq_len, settings.text_seq_len, context)
        train_parts, val_parts = parts[: len(train_sources)], parts[len(train_sources) :]
        test_parts = []
        for source in test_sources:
            with suppress(UserError):  # a test split may have no answers
                test_parts.append(tokenize(source, seq_len))

    # 3. Hold out rows for validation, and take out of training what validation or a test has.
    train_parts, held_parts = _split(config, train_parts, val_parts, test_parts)
    for source, part in zip(train_sources, train_parts, strict=True):
        if len(part) == 0:
            raise UserError(f"{source.name}: all of this is in data.val or in a test split too; add to it")

    # 4. Mix the sources.
    train: Data = train_parts[0]
    val: Data = held_parts[0]
    if settings.weights:
        train = _mix(settings.train, train_parts, settings.weights)
        val = _mix(settings.train, held_parts, settings.weights)
    if len(val_parts) == 1:
        val = val_parts[0]
    elif val_parts:
        val = _mix([source.name for source in val_sources], val_parts)
    _check_fills_a_batch(train, config.train.batch_size, seq_len)
    return Datasets(train, val, seq_len)


def open_data(
    sources: Sequence[str], tokenizer: Tokenizer, seq_len: int, reading: Reading, cache_dir: str = ""
) -> Part:
    """All of some files, to score. Nothing says whether examples are private, so they never reach the disk."""
    entries = as_list(sources)
    found = survey(entries, reading)
    _check_named_columns([Source(entries, found)], reading)
    cache = None if found.kind == "examples" else cache_dir
    return load(Request(entries, found, tokenizer, seq_len, reading, cache, allow_lossy=True))


def file_digests(train: Data) -> dict[str, str]:
    """A checksum of each training file's tokens, so that a refused resume can name the file that has changed."""
    return {name: f"{digest:08x}" for part in parts_of(train) for name, digest in part.report.digests.items()}


# Finding the files.


def _train_sources(config: "Config", reading: Reading) -> list[Source]:
    entries = list(config.data.train)
    groups = [[entry] for entry in entries] if config.data.weights else [entries]
    sources = [Source(group, survey(group, reading)) for group in groups]
    _check_named_columns(sources, reading)
    return sources


def _val_sources(config: "Config", reading: Reading) -> list[Source]:
    entries = list(dict.fromkeys(config.data.val))
    groups = [[entry] for entry in entries] if len(entries) <= MAX_SCORED_ALONE else [entries]

    # A glob that takes the validation files out of data.train must not take them out of data.val too.
    def excludes_an_entry(glob: str) -> bool:
        return any(is_excluded(absolute(entry), [glob]) for entry in entries)

    reading = replace(reading, exclude=tuple(glob for glob in reading.exclude if not excludes_an_entry(glob)))
    return [Source(group, survey(group, reading)) for group in groups]


def _check_named_columns(sources: list[Source], reading: Reading) -> None:
    """A column that the user has named must be somewhere, or a misspelling would pass."""
    named = reading.fields
    if not named and reading.text_field != "text" and any(source.found.kind == "examples" for source in sources):
        named = (reading.text_field,)  # with that misspelt, the same rows are still read, as examples
    columns = {column for source in sources for column in source.found.columns}
    if not columns.issuperset(named):
        names = ", ".join(source.name for source in sources)
        raise UserError(f"{names}: no rows have {' and '.join(named)}; name fields that they have")


def _set_aside(sources: list[Source], val_sources: list[Source]) -> tuple[list[Source], list[Source]]:
    """The sources without the files of data.val and without their test splits; and those splits."""
    val_files = {path.resolve() for source in val_sources for path in source.found.files}
    train_sources, test_sources = [], []
    for entries, found in sources:
        left_out = {path: "in data.val" for path in found.files if path.resolve() in val_files}
        test_files = _test_splits(entries, [path for path in found.files if path not in left_out])
        left_out |= dict.fromkeys(test_files, "a test or validation split, trained on only if it is named")
        files = [path for path in found.files if path not in left_out]
        if not files:
            raise UserError(f"{', '.join(entries)}: all of this is in data.val too; add to it")
        skipped = found.skipped | {str(path): reason for path, reason in left_out.items()}
        train_sources.append(Source(entries, replace(found, files=files, skipped=skipped)))
        if test_files:
            test_sources.append(Source(list(map(str, test_files)), replace(found, files=test_files, skipped={})))
    return train_sources, test_sources


SPLIT_WORD = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")


def _test_splits(entries: list[str], files: list[Path]) -> list[Path]:
    """The files whose paths mark them as a test or validation split. If all do, they are what the user means."""
    paths = {str(file).lower(): file for file in files if file.suffix != ".py"}
    typed = [str(absolute(entry)).lower() for entry in entries]
    before_train = {path[: match.start()] for path in paths for match in re.finditer("train", path)}
    common_folder = os.path.commonprefix([str(file).lower() for file in files]).rpartition("/")[0]

    def marks_a_split(path: str, word: re.Match[str]) -> bool:
        if any(entry.startswith(path[: word.end()]) for entry in typed):  # the user has named it
            return False
        if re.fullmatch(rf"{word[0]}([-_\d]|of|set|data)*(\..*)?", os.path.basename(path)):  # test-1-of-2.txt
            return True
        if f"/{word[0]}/" in path[len(common_folder) :] and has_suffix(Path(path), TABLES):  # val/1.csv
            return True
        return path[: word.start()] in before_train  # wiki.valid.raw, beside wiki.train.raw

    splits = []
    for path, file in paths.items():
        if any(marks_a_split(path, word) for word in SPLIT_WORD.finditer(path, len(common_folder))):
            splits.append(file)
    return splits if len(splits) < len(files) else []


# Tokenizing.


def _check_all_are_examples(sources: list[Source]) -> None:
    if any(source.found.kind != "examples" for source in sources):
        raise UserError("privacy protects examples, and windows of text are not examples; give prompts and responses")


def _tokenize_all(
    sources: list[Source], tokenize: Tokenize, seq_len: int | None, text_seq_len: int, context: int
) -> tuple[list[Part], int]:
    """Each source's part, and the sequence length. If that is None, it becomes long enough for every example."""
    parts: dict[int, Part] = {}
    if seq_len is None:
        seq_len = min(text_seq_len, context)
        for i, source in enumerate(sources):  # examples first, since the longest sets the windows of text
            if source.found.kind == "examples":
                parts[i] = tokenize(source, context)
                _check_none_is_cut(source, parts[i], context)
                seq_len = max(seq_len, parts[i].report.longest)
    return [parts[i] if i in parts else tokenize(source, seq_len) for i, source in enumerate(sources)], seq_len


def _check_none_is_cut(source: Source, examples: Part, context: int) -> None:
    """An example that loses its end teaches the model not to stop, so only a typed data.seq_len may cut one."""
    dropped = examples.report.left_out[TOO_LONG]
    if too_long := examples.report.truncated + dropped:
        raise UserError(
            f"{source.name}: {too_long:,} of {len(examples) + dropped:,} examples are longer than the model's context. "
            f"Shorten them, take a model that reads more, or cut them with --data.seq_len {context}"
        )


# Splitting and mixing.


def _split(config: "Config", train: list[Part], val: list[Part], tests: list[Part]) -> Split:
    fraction = config.data.val_fraction
    if val or config.privacy.is_on:
        fraction = 0
    if config.privacy.is_on and np.isin(hashes_of(val), hashes_of(train)).any():
        raise UserError("data.val has examples of data.train, and validation loss has no noise; give public examples")
    if config.data.hold_out == "end":
        return hold_out_end(train, fraction)
    if config.privacy.is_on:
        return without_repeats(train, val + tests)
    return hold_out(train, val + tests, fraction, min_rows=config.train.batch_size)


def _mix(entries: Sequence[str], parts: list[Part], weights: Sequence[float] = ()) -> Mixture:
    """A mixture of those parts that have rows."""
    names = _short_names(entries)
    used = [i for i, part in enumerate(parts) if len(part) > 0]
    used_weights = [weights[i] for i in used] if weights else []
    return Mixture({names[i]: parts[i] for i in used}, used_weights if any(used_weights) else ())


def _short_names(entries: Sequence[str]) -> list[str]:
    """For the log: each entry's last name, with its folder where that is needed, and failing that with its number."""
    paths = [absolute(entry) for entry in entries]
    last_names = [path.name for path in paths]
    names = []
    for path in paths:
        needs_folder = "*" in path.name or last_names.count(path.name) > 1
        names.append(f"{path.parent.name}/{path.name}" if needs_folder else path.name)
    return [f"{name}#{i + 1}" if name in names[:i] else name for i, name in enumerate(names)]


def _check_fills_a_batch(train: Data, batch_size: int, seq_len: int) -> None:
    if len(train) >= batch_size:
        return
    if has_examples(train):
        raise UserError(f"{len(train)} training examples are too few for one batch; lower train.batch_size")
    raise UserError(
        f"there is too little text for one batch: {train.token_count:,} training tokens, against {batch_size} "
        f"sequences of {seq_len}. Lower train.batch_size or data.seq_len"
    )
