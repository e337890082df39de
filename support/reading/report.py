"""What start-up says about the data: what is used, what is left out and why, and where validation comes from."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from data import IGNORE, Data, Examples, Mixture, parts_of
from support.reading.tally import Report
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from config import Config


def describe_data(config: "Config", train: Data, val: Data, tokenizer: Tokenizer, steps: int) -> str:
    if config.privacy.is_on:  # of the rows, only their count is public
        return (
            f"private {_counted(len(train), 'example')}, which are neither shown nor written to disk. "
            f"Each is cut at {config.data.seq_len:,} tokens, and {len(val):,} public ones are validated on"
        )
    lines = [f"data    {train.token_count:,} training and {val.token_count:,} validation tokens"]
    reports = [part.report for part in parts_of(train)]
    if isinstance(train, Mixture):
        for (name, part), share in zip(train.parts.items(), train.shares, strict=True):
            epochs = float(share) * steps * config.train.batch_size / len(part)
            size = f"{float(share):.1%} of the sequences, {epochs:.2f} epochs"
            lines.append(f"source  {name}: {size}; {_extent(part.report)}")
    else:
        lines.append(f"files   {_extent(train.report)}")
    if config.data.val:
        lines.append(f"val     {'; '.join(_extent(part.report) for part in parts_of(val))}")
        reports += [part.report for part in parts_of(val)]
    elif len(val):
        lines.append(f"val     held out from the end of {'the data' if config.data.hold_out == 'end' else 'each file'}")
    elif config.data.val_fraction != 0:
        lines.append(f"val     none: {reports[0].no_hold_out or 'there are too few different rows to spare any'}")
    if config.data.exclude and not any("in data.exclude" in report.skipped.values() for report in reports):
        lines.append("note    data.exclude matches no file")
    lines += notes(reports)
    lines += [_first_example(part, tokenizer) for part in parts_of(train) if isinstance(part, Examples)][:1]
    return "\n".join(lines)


def notes(reports: list[Report]) -> list[str]:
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
        lines.append(f"note    the data spells {spelt}. That stays text, unless data.special_tokens names the token")
    return lines


def _first_example(examples: Examples, tokenizer: Tokenizer) -> str:
    """As the model sees it."""
    names = {i: name.encode() for name, i in tokenizer.special.items()}
    shown = b""
    was_trained = False
    for token, label in examples[0].T:
        if (label != IGNORE) != was_trained:
            shown += ("⟧" if was_trained else "⟦").encode()
            was_trained = not was_trained
        shown += names.get(token, tokenizer.pieces[token])
    return (
        f"{_counted(len(examples), 'example')}. The first, with its ⟦trained part⟧:\n{shown.decode(errors='replace')}⟧"
    )


def _extent(report: Report) -> str:
    rows = _counted(report.documents.total() + report.sequences.total(), "document" if report.documents else "row")
    content = rows if "sequences" in report.index else "token ids"
    cut = f", {report.truncated:,} of them truncated" if report.truncated else ""
    return f"{content} in {_counted(len(report.digests), 'file')} ({_some(report.digests)}){cut}"


def _some(names: Iterable[str], most: int = 3) -> str:
    shown = [Path(name).name for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
