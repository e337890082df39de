"""What became of the files, counted as they are read, and what start-up says about that."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data import IGNORE, Data, Examples, Mixture, parts_of
from support.reading.several_answers import MultiAnswerExamples
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from config import Config


@dataclass(eq=False)
class Report:
    """The counts of one source. The token cache stores them, so raise its VERSION when a field changes."""

    documents: Counter[str] = field(default_factory=Counter)  # a file -> its documents, which joined the stream
    sequences: Counter[str] = field(default_factory=Counter)  # a file -> its examples or ready-made sequences
    digests: dict[str, int] = field(default_factory=dict)  # a file -> a checksum of its tokens
    left_out: Counter[str] = field(default_factory=Counter)  # a reason -> the rows that it left out
    unused: Counter[str] = field(default_factory=Counter)  # a field that nothing reads -> the rows that fill it
    spelt_special: Counter[str] = field(default_factory=Counter)  # how often each special token stays text
    chats: int = 0  # examples that went through the chat template
    truncated: int = 0  # examples that lost some targets to seq_len
    longest: int = 0  # the tokens that the longest example feeds to a model
    only_for: int = 0  # the seq_len, if another would have given other tokens
    fingerprint: str = ""  # a hash of all tokens
    # These are not cached, but filled in at each start.
    skipped: dict[str, str] = field(default_factory=dict)  # a file that is left out -> the reason
    # "documents" and "sequences" -> (rows, 2): the length and the hash of each
    index: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, other: "Report") -> None:
        """Take in what was counted while other rows were tokenized."""
        self.left_out += other.left_out
        self.unused += other.unused
        self.spelt_special += other.spelt_special
        self.chats += other.chats
        self.truncated += other.truncated
        self.longest = max(self.longest, other.longest)
        self.only_for = self.only_for or other.only_for


def describe_data(config: "Config", train: Data, val: Data, tokenizer: Tokenizer, steps: int) -> str:
    """Start-up's lines about the data."""
    if config.privacy.is_on:  # of the examples, only their number is public
        return (
            f"private {_counted(len(train), 'example')}, which are neither shown nor written to disk. "
            f"Each is cut at {config.data.seq_len:,} tokens, and {len(val):,} public ones are validated on"
        )
    lines = [f"data    {train.token_count:,} training and {val.token_count:,} validation tokens"]
    if isinstance(train, Mixture):
        lines += _describe_sources(train, steps * config.train.batch_size)
    else:
        lines.append(f"files   {_describe_files(train.report)}")

    reports = [part.report for part in parts_of(train)]
    if config.data.val:
        val_reports = [part.report for part in parts_of(val)]
        lines.append(f"val     {'; '.join(map(_describe_files, val_reports))}")
        reports += val_reports
    elif len(val) == 0 and config.data.val_fraction != 0:
        lines.append("val     none: there are too few different rows, or one text repeats another, as an all.txt does")
    lines += notes(reports)

    examples = next((part for part in parts_of(train) if isinstance(part, Examples)), None)
    if examples is not None:
        lines.append(f"{_counted(len(examples), 'example')}. The first, with its ⟦trained part⟧:")
        first = examples.examples_of(0) if isinstance(examples, MultiAnswerExamples) else [examples[0]]
        lines += [_show_example(example, tokenizer) for example in first]
    return "\n".join(lines)


def notes(reports: list[Report]) -> list[str]:
    """All that was left out, or stayed unused."""
    total = Report()
    for report in reports:
        total.add(report)
        total.skipped |= report.skipped
    lines = []
    if total.skipped:
        names_by_reason: dict[str, list[str]] = {}
        for path, reason in total.skipped.items():
            names_by_reason.setdefault(reason, []).append(Path(path).name)
        reasons = [f"{reason} ({_first_few(names, 3)})" for reason, names in names_by_reason.items()]
        lines.append(f"left out {_counted(len(total.skipped), 'file')}: {'; '.join(reasons)}")
    if total.left_out:
        reasons = [f"{count:,} {reason}" for reason, count in total.left_out.items()]
        lines.append(f"left out {_counted(total.left_out.total(), 'row')}: {_first_few(reasons)}")
    if total.unused:
        fields = [f'"{name[:40]}"' for name in sorted(total.unused)]
        lines.append(f"note    fields that are not used: {_first_few(fields)}")
    if total.spelt_special:
        spelt = [f"{name} {_counted(count, 'time')}" for name, count in total.spelt_special.most_common()]
        lines.append(
            f"note    special tokens that stay text, unless data.special_tokens names them: {_first_few(spelt)}"
        )
    return lines


def _describe_sources(mixture: Mixture, sequences: int) -> list[str]:
    """A line for each source of a run that takes this many sequences."""
    lines = []
    for (name, part), share in zip(mixture.parts.items(), map(float, mixture.shares), strict=True):
        epochs = share * sequences / len(part)
        files = _describe_files(part.report)
        lines.append(f"source  {name}: {share:.1%} of the sequences, {epochs:.2f} epochs; {files}")
    return lines


def _describe_files(report: Report) -> str:
    rows = _counted(report.documents.total() + report.sequences.total(), "document" if report.documents else "row")
    names = [Path(path).name for path in report.digests]
    description = f"{rows} in {_counted(len(names), 'file')} ({_first_few(names, 3)})"
    if report.truncated:
        description += f", {report.truncated:,} of them truncated"
    return description


def _show_example(example: np.ndarray, tokenizer: Tokenizer) -> str:
    """Its text with the names of its special tokens, and with ⟦brackets⟧ around each stretch that has a loss."""
    ids, labels = example.tolist()
    shown = ""
    for has_loss, positions in groupby(range(len(ids)), lambda position: labels[position] != IGNORE):
        stretch = [ids[position] for position in positions]
        spelt = b"".join(tokenizer.pieces[i] or tokenizer.names.get(i, "").encode() for i in stretch)
        text = spelt.decode(errors="replace")
        shown += f"⟦{text}⟧" if has_loss else text
    return shown


def _first_few(items: list[str], limit: int = 20) -> str:
    if len(items) <= limit:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {len(items) - limit:,} more"


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
