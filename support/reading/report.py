"""What start-up says about the data: what is used, what is left out and why, and where validation comes from."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from config import Config
from data import Corpus, Examples, Mixture, parts_of
from support.reading.tally import Report
from support.running.messages import printable
from tokenizer import Tokenizer

Data = Corpus | Examples | Mixture
HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")


def describe_data(config: Config, train: Data, val: Data, tokenizer: Tokenizer, steps: int) -> str:
    lines = [f"data    {train.token_count:,} training and {val.token_count:,} validation tokens"]
    reports = [part.report for part in parts_of(train)]
    if isinstance(train, Mixture):
        for (name, part), share in zip(train.parts.items(), train.shares, strict=True):
            epochs = f", {float(share) * steps * config.train.batch_size / len(part):.2f} epochs" if steps else ""
            lines.append(f"source  {name}: {float(share):.1%} of the sequences{epochs}; {_extent(part.report)}")
    else:
        lines.append(f"files   {_extent(train.report)}")
    trained = [name for report in reports for name in report.digests]
    if config.data.val:
        held = [part.report for part in parts_of(val)]
        lines.append(f"val     {'; '.join(map(_extent, held))}")
        both = sorted({name for report in held for name in report.digests}.intersection(trained))
        if both:
            lines.append(f"note    {_some(both)}: in data.train too, so not held out; data.exclude mends that")
        reports += held
    elif len(val):
        lines += _hold_out(val)
    lines += _splits(trained)
    if config.data.exclude and not any("in data.exclude" in report.skipped.values() for report in reports):
        lines.append("note    data.exclude matches no file")
    lines += notes(reports, config.privacy.is_on)
    examples = [part for part in parts_of(train) if isinstance(part, Examples)]
    if examples and config.privacy.is_on:
        lines += _private_notes(examples[0])
    elif examples:
        lines.append(examples[0].describe(tokenizer))
    return printable("\n".join(lines))


def _some(names: Iterable[str], most: int = 3) -> str:
    shown = [Path(name).name for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _extent(report: Report) -> str:
    rows = report.rows.total()
    noun = "document" if report.tokens else "row"
    content = _counted(rows, noun) if rows else "token ids"
    cut = f", {report.truncated:,} of them truncated" if report.truncated else ""
    return f"{content} in {_counted(len(report.digests), 'file')} ({_some(report.digests)}){cut}"


def _tail(sizes: Counter[str], amount: int) -> dict[str, bool]:
    """The files that hold the last `amount` of these sizes, and for each whether that is all of it."""
    files = {}
    for name in reversed(sizes):
        if amount > 0 and sizes[name]:
            files[name] = sizes[name] <= amount
            amount -= sizes[name]
    return dict(reversed(files.items()))


def _hold_out(val: Data) -> list[str]:
    files: dict[str, bool] = {}
    for part in parts_of(val):
        if isinstance(part, Examples):
            files |= _tail(part.report.sequences, len(part))
        else:
            files |= _tail(part.report.sequences, len(part.rows)) | _tail(part.report.tokens, len(part.stream) - 1)
    lines = [f"val     held out from the end of {_some(files)}"]
    whole = [name for name, is_whole in files.items() if is_whole]
    if whole:
        advice = "with data.weights, each entry of data.train has its own hold-out"
        lines.append(f"note    {_some(whole)}: held out whole for validation, and never trained on; {advice}")
    return lines


def _splits(files: list[str]) -> list[str]:
    """A data set's folder holds its test split beside its training split."""
    if len(files) < 2:
        return []
    common = os.path.commonpath(files)
    below = {name: os.path.relpath(name, common).lower() for name in files}
    held = [name for name in files if HELD_OUT_NAME.search(below[name])]
    if not held or not any("train" in name for name in below.values()):
        return []
    return [f"note    {_some(held)}: read as training data, despite the name; see data.exclude and data.val"]


def notes(reports: list[Report], is_private: bool = False) -> list[str]:
    """All that was left out, or stayed unused."""
    lines = []
    used = {name for report in reports for name in report.digests}
    by_reason = defaultdict(list)
    for name, reason in {name: reason for report in reports for name, reason in report.skipped.items()}.items():
        if name not in used or "twice" in reason:
            by_reason[reason].append(name)
    if by_reason:
        groups = [f"{reason} ({_some(names)})" for reason, names in by_reason.items()]
        lines.append(f"left out {_counted(sum(map(len, by_reason.values())), 'file')}: {'; '.join(groups)}")
    rows: Counter[str] = sum((report.left_out for report in reports), Counter())
    if rows:
        groups = [f"{count:,} {reason}" for reason, count in rows.most_common()]
        lines.append(f"left out {_counted(rows.total(), 'row')}: {'; '.join(groups)}")
    unused = list(dict.fromkeys(name for report in reports for name in sorted(report.unused)))
    if unused:
        names = ", ".join(f'"{name[:40]}"' for name in unused[:20]) + (", ..." if unused[20:] else "")
        lines.append(f"note    fields that are not used: {names}")
    controls: Counter[str] = sum((report.controls for report in reports), Counter())
    if controls:
        spelt = ", ".join(f"{name} {_counted(count, 'time')}" for name, count in controls.most_common(5))
        spelt = f"control tokens {_counted(controls.total(), 'time')}" if is_private else spelt
        lines.append(f"note    the data spells {spelt}. That stays text, unless data.special_tokens names the token")
    return lines


def _private_notes(examples: Examples) -> list[str]:
    """Counts only, and no content."""
    lines = [f"private {_counted(len(examples), 'example')}, which are neither shown nor written to disk"]
    copies = Counter(ids.tobytes() for ids in examples.ids)
    repeats = len(examples) - len(copies)
    if repeats:
        most = max(copies.values())
        lines.append(
            f"warning {_counted(repeats, 'example')} repeated: the guarantee is for one row, and a row that is "
            f"there {most} times can spend {most} times the epsilon or more. Remove the duplicates"
        )
    return lines
