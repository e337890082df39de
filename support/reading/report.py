"""What became of the files, counted as they are read, and what start-up says about that."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from data import IGNORE, Data, Examples, Mixture, parts_of
from tokenizer import Tokenizer


@dataclass(eq=False)
class Report:
    documents: Counter[str] = field(default_factory=Counter)  # a file -> its documents, which joined the stream
    sequences: Counter[str] = field(default_factory=Counter)  # a file -> its examples or ready-made rows
    digests: dict[str, int] = field(default_factory=dict)  # a file -> a checksum of its tokens
    left_out: Counter[str] = field(default_factory=Counter)  # a reason -> rows
    unused: Counter[str] = field(default_factory=Counter)  # a field that nothing reads -> rows that fill it
    controls: Counter[str] = field(default_factory=Counter)  # a control token -> times it is spelt and stays text
    chats: int = 0  # examples that the chat template laid out
    truncated: int = 0  # examples that lost some targets to seq_len
    longest: int = 0  # the tokens that the longest example feeds to a model
    only_for: int = 0  # the seq_len, if another would have given other tokens
    fingerprint: str = ""
    # These are filled in after the cache.
    skipped: dict[str, str] = field(default_factory=dict)  # a file that is left out -> the reason
    index: dict[str, Any] = field(default_factory=dict)  # "documents" and "sequences" -> each row's (length, hash)

    def add(self, other: "Report") -> None:
        for name in ("left_out", "unused", "controls", "chats", "truncated"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.longest = max(self.longest, other.longest)
        self.only_for = self.only_for or other.only_for


def describe_data(config: Any, train: Data, val: Data, tokenizer: Tokenizer, steps: int) -> str:
    if config.privacy.is_on:  # of the rows, only their count is public
        return (
            f"private {_counted(len(train), 'example')}, which are neither shown nor written to disk. "
            f"Each is cut at {config.data.seq_len:,} tokens, and {len(val):,} public ones are validated on"
        )
    lines = [f"data    {train.token_count:,} training and {val.token_count:,} validation tokens"]
    reports = [part.report for part in parts_of(train) + (parts_of(val) if config.data.val else [])]
    if isinstance(train, Mixture):
        for (name, part), share in zip(train.parts.items(), map(float, train.shares), strict=True):
            epochs = share * steps * config.train.batch_size / len(part)
            lines.append(f"source  {name}: {share:.1%} of the sequences, {epochs:.2f} epochs; {_extent(part.report)}")
    else:
        lines.append(f"files   {_extent(train.report)}")
    if config.data.val:
        lines.append(f"val     {'; '.join(_extent(part.report) for part in parts_of(val))}")
    elif len(val) == 0 and config.data.val_fraction != 0:
        lines.append("val     none: there are too few different rows, or one text repeats another, as an all.txt does")
    examples = [_first_example(part, tokenizer) for part in parts_of(train) if isinstance(part, Examples)]
    return "\n".join(lines + notes(reports) + examples[:1])


def notes(reports: list[Report]) -> list[str]:
    """All that was left out, or stayed unused."""
    total = Report()
    for report in reports:
        total.add(report)
    files = {name: why for report in reports for name, why in report.skipped.items()}
    lines = {
        f"left out {_counted(len(files), 'file')}: ": [
            f"{why} ({_some([Path(name).name for name in files if files[name] == why], 3)})"
            for why in dict.fromkeys(files.values())
        ],
        f"left out {_counted(total.left_out.total(), 'row')}: ": [f"{n:,} {why}" for why, n in total.left_out.items()],
        "note    fields that are not used: ": [f'"{name[:40]}"' for name in sorted(total.unused)],
        "note    control tokens that stay text, unless data.special_tokens names them: ": [
            f"{name} {_counted(count, 'time')}" for name, count in total.controls.most_common()
        ],
    }
    return [opening + _some(items, 20) for opening, items in lines.items() if items]


def _first_example(examples: Examples, tokenizer: Tokenizer) -> str:
    shown = f"{_counted(len(examples), 'example')}. The first, with its ⟦trained part⟧:\n"
    for is_trained, stretch in groupby(examples[0].T, lambda pair: pair[1] != IGNORE):
        pieces = (tokenizer.pieces[token] or tokenizer.names.get(token, "").encode() for token, _ in stretch)
        text = b"".join(pieces).decode(errors="replace")
        shown += f"⟦{text}⟧" if is_trained else text
    return shown


def _extent(report: Report) -> str:
    rows = _counted(report.documents.total() + report.sequences.total(), "document" if report.documents else "row")
    files = f"{_counted(len(report.digests), 'file')} ({_some([Path(name).name for name in report.digests], 3)})"
    return f"{rows} in {files}" + (f", {report.truncated:,} of them truncated" if report.truncated else "")


def _some(items: list[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if items[most:] else "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
