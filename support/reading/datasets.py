"""From a run's data settings to its training set and its validation set."""

import codecs
import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from config import Config
from data import Corpus, Data, Examples, Mixture, has_examples, parts_of
from model import ModelConfig
from support.reading.cache import cache_root, drop_older
from support.reading.corpus import load_corpus
from support.reading.examples import load_examples
from support.reading.files import absolute, is_excluded
from support.reading.kinds import Reading, Survey, survey
from support.reading.layouts import LAYOUTS, WEAK_LAYOUTS, layout_of
from support.reading.report import describe_data
from support.reading.token_files import load_token_files
from support.running.messages import Mistake
from tokenizer import Tokenizer

MAX_SCORED_ALONE = 10  # entries of data.val


def open_data(
    sources: list[str],
    tokenizer: Tokenizer,
    seq_len: int,
    reading: Reading,
    cache_dir: str = "",
    keep_old: bool = False,
    found: Survey | None = None,
) -> Corpus | Examples:
    """Text, token ids or examples, as the files' content says. Training and evaluate.py both choose here."""
    if not found:
        check_encoding(reading.encoding)
        found = survey(sources, reading)
        check_reading(reading, [found], ", ".join(sources))
    data: Corpus | Examples
    if found.kind == "tokens":
        vocab_size = tokenizer.vocab_size
        data = load_token_files(sources, found.files, vocab_size, seq_len, reading.token_dtype, cache_dir, keep_old)
    elif found.kind == "text":
        text_field = None if reading.raw else reading.text_field
        data = load_corpus(sources, tokenizer, seq_len, text_field, cache_dir, reading.encoding, found.files, keep_old)
        _check_documents(data, sources, reading)
    else:
        folder = None if reading.is_private else cache_root(cache_dir)
        data = load_examples(
            sources, tokenizer, seq_len, reading.fields, folder, reading.encoding, found.files, keep_old
        )
    data.report.skipped = found.skipped
    return data


def _check_documents(corpus: Corpus, sources: list[str], reading: Reading) -> None:
    """Text was told by the first rows of each file. Now that all rows are read, none may have been an example."""
    layout = layout_of(corpus.report.unused, LAYOUTS + WEAK_LAYOUTS)
    if layout and reading.text_field == "text" and corpus.report.left_out:
        raise Mistake(
            f"{', '.join(sources)}: rows of text are followed by examples with {' and '.join(layout)}. Put them in "
            "two files, and mix those with data.weights"
        )


def check_reading(reading: Reading, surveys: list[Survey], names: str) -> None:
    """A column that the user has named must be somewhere, or a misspelling would pass."""
    columns = {name for found in surveys for name in found.columns}
    if not columns.issuperset(reading.fields):
        raise Mistake(f"{names}: no rows have {' and '.join(reading.fields)}, the prompt_field and response_field")
    has_examples = any(found.kind == "examples" for found in surveys)
    if reading.text_field != "text" and reading.text_field not in columns and has_examples and not reading.fields:
        raise Mistake(f'{names}: no rows have "{reading.text_field}", which is data.text_field')


def check_encoding(encoding: str) -> None:
    try:
        codecs.getincrementaldecoder(encoding or "utf-8")
        b"a".decode(encoding or "utf-8", "ignore")  # refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise Mistake(f"data.encoding must name an encoding such as cp1250 or shift_jis, not {encoding!r}") from None


def load_data(config: Config, tokenizer: Tokenizer, context: int) -> tuple[Data, Data]:
    """The training and the validation set."""
    settings = config.data
    reading = _reading(config)
    groups = [[source] for source in settings.train] if settings.weights else [settings.train]
    surveys = [survey(group, reading) for group in groups]
    check_reading(reading, surveys, ", ".join(settings.train))
    if not isinstance(context, int):
        _settle_packing(config, context, has_examples=any(found.kind == "examples" for found in surveys))
    settings.seq_len = settings.seq_len or min(256, context)

    def load(sources: list[str], found: Survey) -> Corpus | Examples:
        if config.privacy.is_on and found.kind != "examples":
            raise Mistake("privacy protects examples, and windows of text are not examples; give prompts and responses")
        return open_data(sources, tokenizer, settings.seq_len, reading, settings.cache_dir, True, found)

    parts = [load(group, found) for group, found in zip(groups, surveys, strict=True)]
    train: Data = parts[0]
    if settings.weights:
        train = Mixture(dict(zip(_names(settings.train), parts, strict=True)), settings.weights)
    val: Data
    if not settings.val:
        train, val = train.split(0.05 if settings.val_fraction is None else settings.val_fraction)
    else:
        # A glob that takes the validation files out of data.train must not take them out of data.val too.
        named = [absolute(source) for source in settings.val]
        exclude = [glob for glob in reading.exclude if not any(is_excluded(path, [glob]) for path in named)]
        val = _load_validation(settings.val, replace(reading, exclude=tuple(exclude)), load)
    if config.privacy.is_on and settings.val:
        _check_public(train, val)
    _check_size(config, train)
    return train, val


def _reading(config: Config) -> Reading:
    settings = config.data
    check_encoding(settings.encoding)
    if settings.weights and len(settings.weights) != len(settings.train):
        raise Mistake(f"data.weights needs one number for each of the {len(settings.train)} entries of data.train")
    if settings.weights and (min(settings.weights) < 0 or not any(settings.weights)):
        raise Mistake("data.weights must not be negative, and not all 0")
    if settings.weights and config.privacy.is_on:
        raise Mistake("privacy cannot be combined with data.weights: it samples all examples alike. Remove them")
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


def _settle_packing(config: Config, shape: ModelConfig, has_examples: bool) -> None:
    can_pack = has_examples and shape.arch == "llama"
    if config.data.pack and not can_pack:
        raise Mistake("data.pack is for a Llama on examples: text has no padding, and patches cannot be packed")
    if config.data.pack is None and has_examples:
        config.data.pack = can_pack and not config.privacy.is_on


def _names(sources: list[str]) -> list[str]:
    """Each source's file name, with as much of its path as tells it from the others."""
    paths = [absolute(source).parts for source in sources]
    names = []
    for number, path in enumerate(paths, 1):
        depth = 2 if path and "*" in path[-1] else 1
        while depth < len(path) and any(other != path and other[-depth:] == path[-depth:] for other in paths):
            depth += 1
        name = Path(*path[-depth:]).as_posix()
        names.append(f"{name}#{number}" if name in names else name)
    return names


def _load_validation(sources: list[str], reading: Reading, load: Callable[..., Corpus | Examples]) -> Data:
    sources = list(dict.fromkeys(sources))
    if not 1 < len(sources) <= MAX_SCORED_ALONE:
        return load(sources, survey(sources, reading))
    surveys = [survey([source], reading) for source in sources]
    parts = [load([source], found) for source, found in zip(sources, surveys, strict=True)]
    is_one_kind = len({found.kind for found in surveys}) == 1
    joined = load(sources, survey(sources, reading)) if is_one_kind else None
    return Mixture(dict(zip(_names(sources), parts, strict=True)), joined=joined)


def _check_public(train: Data, val: Data) -> None:
    """By content, since a copy may have another name, order or format."""

    def hashes(data: Data) -> set[bytes]:
        sets = [part for part in parts_of(data) if isinstance(part, Examples)]
        return {hashlib.sha256(ids.tobytes()).digest() for part in sets for ids in part.ids}

    shared = hashes(train) & hashes(val)
    if shared:
        raise Mistake(
            f"data.val is part of data.train ({len(shared):,} examples are in both), and validation loss has no "
            "noise; give public examples"
        )


def _check_size(config: Config, train: Data) -> None:
    batch_size = config.train.batch_size
    if isinstance(train, Mixture):
        for name, part in train.parts.items():
            if len(part) == 0:
                raise Mistake(f"nothing of {name} is left after its hold-out; add to it, or give data.val")
    if len(train) < batch_size and has_examples(train):
        raise Mistake(f"{len(train)} training examples are too few for one batch; lower train.batch_size")
    if len(train) < batch_size:
        raise Mistake(
            f"there is too little text for one batch: {train.token_count:,} training tokens, against "
            f"{batch_size} sequences of {config.data.seq_len}. Add text, or lower train.batch_size or data.seq_len"
        )


# What a run asks about its data.


def describe(config: Config, train: Data, val: Data, tokenizer: Tokenizer, steps: int = 0) -> str:
    """What start-up says about the data. Given the run's `steps`, that includes each source's epochs."""
    return describe_data(config, train, val, tokenizer, steps or config.train.steps or 0)


def file_digests(train: Data) -> dict[str, str]:
    """A checksum of each training file's tokens, so that a refused resume can name the file that has changed."""
    return {name: f"{digest:08x}" for part in parts_of(train) for name, digest in part.report.digests.items()}


def drop_superseded(train: Data, val: Data) -> None:
    """Delete the tokens of earlier states of these files. Call it once the run has accepted the present ones."""
    joined = [val.joined] if isinstance(val, Mixture) and val.joined else []
    in_use = [Path(part.report.cache) for part in [*parts_of(train), *parts_of(val), *joined] if part.report.cache]
    for entry in in_use:
        drop_older(entry, in_use)
