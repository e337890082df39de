"""From a run's data settings to its training set and its validation set."""

import codecs
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data import Corpus, Data, Mixture, has_examples, parts_of
from support.reading.cache import Request, cache_root, drop_older
from support.reading.corpus import load_text
from support.reading.examples import TOO_LONG, load_examples
from support.reading.files import absolute, as_list, find_files, has_suffix, is_excluded
from support.reading.hold_out import FRACTION, Part, divide, hashes_of, split_at_end, without_repeats
from support.reading.kinds import TABLES, Reading, Survey, survey
from support.reading.layouts import LAYOUTS, WEAK_LAYOUTS, layout_of
from support.reading.token_files import load_token_files
from support.running.messages import Mistake
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from config import Config

TEXT_LENGTH = 256  # the automatic data.seq_len, unless examples are longer
PRIVATE_LENGTH = 2048  # under privacy, where it must not follow the rows
MOST_CUT = 0.05  # the share of examples that may lose their end to a length that nobody typed
MOST_SCORED_ALONE = 10  # entries of data.val
SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")
LOADERS: dict[str, Callable[[Request], Part]] = {
    "text": load_text,
    "tokens": load_token_files,
    "examples": load_examples,
}

Group = tuple[list[str], Survey]  # some sources, and their files


def load_data(config: "Config", tokenizer: Tokenizer, context: int) -> tuple[Data, Data]:
    """The training and the validation set. This settles data.seq_len, at no more than the model's `context`."""
    settings = config.data
    reading = _reading(config)
    train_groups = _survey([[source] for source in settings.train] if settings.weights else [settings.train], reading)
    val_groups = _survey_validation(settings.val, reading)
    if reading.is_private and any(found.kind != "examples" for _, found in train_groups + val_groups):
        raise Mistake("privacy protects examples, and windows of text are not examples; give prompts and responses")
    splits = [] if settings.hold_out == "end" else [_set_aside(group, val_groups) for group in train_groups]

    def load(group: Group, seq_len: int) -> Part:
        cache_dir = None if reading.is_private else settings.cache_dir
        allow_lossy = bool(settings.allow_lossy_tokenizer)
        return _load(Request(group[0], group[1].files, tokenizer, seq_len, reading, cache_dir, allow_lossy), group[1])

    # Examples come first, since the longest decides how long a window of text is.
    groups = train_groups + val_groups
    if reading.is_private:
        settings.seq_len = settings.seq_len or min(context, PRIVATE_LENGTH)
    limit = settings.seq_len or context
    examples = {i: load(group, limit) for i, group in enumerate(groups) if group[1].kind == "examples"}
    if not settings.seq_len:
        for i, part in examples.items():
            _check_cuts(groups[i][0], part, context)
        settings.seq_len = max([min(TEXT_LENGTH, context), *(part.report.longest for part in examples.values())])
    parts = [examples.get(i) or load(group, settings.seq_len) for i, group in enumerate(groups)]
    train, val = parts[: len(train_groups)], parts[len(train_groups) :]

    if reading.is_private and np.isin(hashes_of(val), hashes_of(train)).any():
        raise Mistake("data.val has examples of data.train, and validation loss has no noise; give public examples")
    fraction = 0 if settings.val or reading.is_private else settings.val_fraction
    if settings.hold_out == "end":
        halves = [split_at_end(part, FRACTION if fraction is None else fraction) for part in train]
        train, held = [first for first, _ in halves], [last for _, last in halves]
    else:
        barred = list(val)
        for group in (group for group in splits if group[0]):
            with suppress(Mistake):  # a test split may have no answers
                barred.append(load(group, limit if group[1].kind == "examples" else settings.seq_len))
        train = [without_repeats(part) if reading.is_private else part for part in train]
        train, held = divide(train, barred, fraction, least=config.train.batch_size)

    data = _mix(settings.train, train, settings.weights) if settings.weights else train[0]
    _check_size(config, train_groups, train, data)
    if settings.val:
        return data, _mix([sources[0] for sources, _ in val_groups], val) if val[1:] else val[0]
    return data, _mix(settings.train, held, settings.weights) if settings.weights else held[0]


def open_data(sources: list[str], tokenizer: Tokenizer, seq_len: int, reading: Reading, cache_dir: str = "") -> Part:
    """All of some files, to score. Nothing says whether examples are private, so they never reach the disk."""
    ((sources, found),) = _survey([as_list(sources)], reading)
    folder = None if found.kind == "examples" else cache_dir
    data = _load(Request(sources, found.files, tokenizer, seq_len, reading, folder), found)
    drop_superseded(data)
    return data


def open_text(
    sources: Sequence[str], tokenizer: Tokenizer, seq_len: int, text_field: str | None, cache_dir: str, encoding: str
) -> Corpus:
    reading = Reading(text_field=text_field or "text", encoding=encoding, raw=text_field is None)
    corpus = load_text(Request(as_list(sources), find_files(sources), tokenizer, seq_len, reading, cache_dir))
    drop_superseded(corpus)
    return corpus


def file_digests(train: Data) -> dict[str, str]:
    """A checksum of each training file's tokens, so that a refused resume can name the file that has changed."""
    return {name: f"{digest:08x}" for part in parts_of(train) for name, digest in part.report.digests.items()}


def drop_superseded(*sets: Data) -> None:
    """Delete the tokens of earlier states of these files. Call it once the run has accepted the present ones."""
    for entry in {part.report.cache for data in sets for part in parts_of(data)} - {""}:
        drop_older(Path(entry))


# Which files are read, and how.


def _reading(config: "Config") -> Reading:
    settings = config.data
    if settings.weights and len(settings.weights) != len(settings.train):
        raise Mistake(f"data.weights needs one number for each of the {len(settings.train)} entries of data.train")
    if settings.weights and (min(settings.weights) < 0 or not any(settings.weights)):
        raise Mistake("data.weights must not be negative, and not all 0")
    if settings.raw and settings.token_dtype:
        raise Mistake("data.raw reads every file as bytes; remove data.token_dtype")
    return Reading(
        fields=(settings.prompt_field, settings.response_field) if settings.prompt_field else (),
        text_field=settings.text_field,
        encoding=settings.encoding,
        token_dtype=settings.token_dtype,
        raw=settings.raw,
        exclude=tuple(settings.exclude),
        ours=(absolute(cache_root(settings.cache_dir)), absolute(config.train.out_dir or "runs")),
        is_private=config.privacy.is_on,
    )


def _survey(groups: list[list[str]], reading: Reading) -> list[Group]:
    """A column that the user has named must be somewhere, or a misspelling would pass."""
    try:
        codecs.getincrementaldecoder(reading.encoding or "utf-8")
        b"a".decode(reading.encoding or "utf-8", "ignore")  # refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise Mistake(f"data.encoding must name an encoding, such as cp1250, and not {reading.encoding!r}") from None
    surveys = [survey(sources, reading) for sources in groups]
    names = ", ".join(source for sources in groups for source in sources)
    columns = {name for found in surveys for name in found.columns}
    if not columns.issuperset(reading.fields):
        raise Mistake(f"{names}: no rows have {' and '.join(reading.fields)}, the prompt_field and response_field")
    is_unused = reading.text_field not in ("text", *columns) and not reading.fields
    if is_unused and any(found.kind == "examples" for found in surveys):
        raise Mistake(f'{names}: no rows have "{reading.text_field}", which is data.text_field')
    return list(zip(groups, surveys, strict=True))


def _survey_validation(sources: list[str], reading: Reading) -> list[Group]:
    sources = list(dict.fromkeys(sources))
    groups = [[source] for source in sources] if len(sources) <= MOST_SCORED_ALONE else [sources]
    # A glob that takes the validation files out of data.train must not take them out of data.val too.
    exclude = [glob for glob in reading.exclude if not any(is_excluded(absolute(name), [glob]) for name in sources)]
    return [(group, survey(group, replace(reading, exclude=tuple(exclude)))) for group in groups]


def _set_aside(group: Group, val_groups: list[Group]) -> Group:
    """Take the files of data.val out of a group, and the splits that are not for training, which are returned."""
    sources, found = group
    validated = {path.resolve() for _, other in val_groups for path in other.files}
    aside = {path: "in data.val" for path in found.files if path.resolve() in validated}
    splits = _splits(sources, [path for path in found.files if path not in aside])
    aside |= dict.fromkeys(splits, "a test or validation split, trained on only if it is named")
    found.files = [path for path in found.files if path not in aside]
    found.skipped |= {str(path): reason for path, reason in aside.items()}
    if not found.files:
        raise Mistake(f"{', '.join(sources)}: all of this is in data.val too, so nothing is left to train on")
    return list(map(str, splits)), replace(found, files=splits, skipped={})


def _splits(sources: list[str], files: list[Path]) -> list[Path]:
    """The files like test.txt or val/1.csv, and those like wiki.valid.raw that have a twin with `train`."""
    paths = {str(file).lower(): file for file in files}
    named = [str(absolute(source)).lower() for source in sources]
    before_train = {path[: match.start()] for path in paths for match in re.finditer("train", path)}
    shared = len(os.path.commonprefix(list(paths)).rpartition("/")[0])

    def is_split(path: str, match: re.Match[str]) -> bool:
        is_file = re.fullmatch(rf"{match[0]}([-_\d]|of|set|data)*(\..*)?", os.path.basename(path))
        is_folder = f"/{match[0]}/" in path[shared:] and has_suffix(Path(path), TABLES)
        is_named = any(source.startswith(path[: match.end()]) for source in named)
        looks_so = bool(is_file or is_folder or path[: match.start()] in before_train)
        return looks_so and not is_named and not path.endswith(".py")

    splits = [file for path, file in paths.items() if any(is_split(path, m) for m in SPLIT.finditer(path, shared))]
    return splits if len(splits) < len(files) else []


def _load(request: Request, found: Survey) -> Part:
    data = LOADERS[found.kind](request)
    data.report.skipped = found.skipped
    # Text was told by the first rows of each file. Now that all rows are read, none may have been an example.
    layout = layout_of(data.report.unused, LAYOUTS + WEAK_LAYOUTS)
    if found.kind == "text" and layout and request.reading.text_field == "text" and data.report.left_out:
        raise Mistake(
            f"{', '.join(request.sources)}: rows of text are followed by examples with {' and '.join(layout)}. "
            "Put them in two files, and mix those with data.weights"
        )
    return data


def _mix(sources: list[str], parts: list[Part], weights: Sequence[float] = ()) -> Mixture:
    """Of the parts that have rows. Each is named for its file, with as much of the path as tells it from the others."""
    paths = [absolute(source).parts for source in sources]
    named = {}
    for number, (path, part) in enumerate(zip(paths, parts, strict=True), 1):
        depth = 2 if path and "*" in path[-1] else 1
        while depth < len(path) and any(other != path and other[-depth:] == path[-depth:] for other in paths):
            depth += 1
        name = Path(*path[-depth:]).as_posix()
        if len(part):
            named[f"{name}#{number}" if name in named else name] = part
    weights = [weight for weight, part in zip(weights, parts, strict=False) if len(part)]
    return Mixture(named, weights if any(weights) else ())


# Enough of it, and whole.


def _check_cuts(sources: list[str], examples: Part, context: int) -> None:
    """An example that loses its end teaches the model not to stop."""
    dropped = examples.report.left_out[TOO_LONG]
    cut, total = examples.report.truncated + dropped, len(examples) + dropped
    if cut > MOST_CUT * total:
        raise Mistake(
            f"{', '.join(sources)}: {cut:,} of {total:,} examples are longer than the model's context of {context:,} "
            f"tokens. Shorten them, take a model that reads more, or cut them with --data.seq_len {context}"
        )


def _check_size(config: "Config", groups: list[Group], parts: list[Part], train: Data) -> None:
    for (sources, _), part in zip(groups, parts, strict=True):
        if len(part) == 0:
            raise Mistake(f"{', '.join(sources)}: all of this is in data.val or in a test split too; add to it")
    batch_size = config.train.batch_size
    if len(train) < batch_size and has_examples(train):
        raise Mistake(f"{len(train)} training examples are too few for one batch; lower train.batch_size")
    if len(train) < batch_size:
        raise Mistake(
            f"there is too little text for one batch: {train.token_count:,} training tokens, against "
            f"{batch_size} sequences of {config.data.seq_len}. Add text, or lower train.batch_size or data.seq_len"
        )
