"""A picture and a table of several runs: python plot.py runs/ablation/* --x tokens --out loss.png

Runs that differ only in their seed form a group, which is drawn as its mean, in a band of one standard deviation.
"""

import argparse
import statistics
import tomllib
from pathlib import Path
from typing import NamedTuple

from config import show
from support.running import checkpoint, code_copy
from support.running.messages import UserError, as_user_error, clear_errors, printable, require, say, writing
from support.running.metrics import Record, read_metrics

ATTENTION_KEYS = ("model.attention_bias", "model.qk_norm")  # always named, since typing one turns the other off
Seeds = list[list[Record]]  # the records of each run of a group


class Run(NamedTuple):
    path: Path
    records: list[Record]
    settings: dict[str, str]  # all but its seed and its folder, and its code's digest. Empty without a config.toml
    typed: set[str]  # the keys that `auto` did not choose
    seed: str = ""


class Point(NamedTuple):
    step: float
    x: float
    mean: float
    std: float  # over the seeds; 0 for a single one


def read_run(path: Path) -> Run:
    if not path.is_dir():
        return Run(path, read_metrics(path), {}, set())
    records = read_metrics(path / "metrics.jsonl")
    if not (path / "config.toml").exists():
        return Run(path, records, {}, set())
    with as_user_error(path / "config.toml"):
        document = tomllib.loads((path / "config.toml").read_text(encoding="utf-8"))
    chosen = document.pop("auto", {})
    settings = {"code": code_copy.digest(path)}
    for section, keys in document.items():
        if isinstance(keys, dict):
            settings |= {f"{section}.{name}": show(value).strip('"') for name, value in keys.items()}
    seed = settings.pop("train.seed", "")
    settings.pop("train.out_dir", None)
    typed = settings.keys() - chosen.keys()
    manifests = checkpoint.manifests(path)
    if manifests:  # the hash of its tokens, since a file may have been written again under the same name
        newest = manifests[max(manifests)]
        settings["data"] = str(newest["identity"].get("the training data"))
    return Run(path, records, settings, typed, seed)


def group_by_settings(runs: list[Run]) -> dict[str, Seeds]:
    """Each group is named by the typed keys in which the runs differ. What follows from those is left out."""
    known = [run for run in runs if run.settings]
    keys = sorted({key for run in known for key in run.settings})
    differing = [key for key in keys if len({run.settings.get(key) for run in known}) > 1]
    typed = [key for key in differing if key in ATTENTION_KEYS or any(key in run.typed for run in known)]

    names: dict[object, str] = {}  # by all the settings
    groups: dict[str, Seeds] = {}
    seeds_seen = set()
    for run in runs:
        identity = frozenset(run.settings.items()) or run.path
        if (identity, run.seed) in seeds_seen:  # then they differ in something that no setting shows
            identity = run.path
        seeds_seen.add((identity, run.seed))
        if identity not in names:
            name = ", ".join(f"{key}={run.settings.get(key, 'auto')}" for key in typed) if run.settings else ""
            names[identity] = name if name and name not in groups else str(run.path)
        groups.setdefault(names[identity], []).append(run.records)
    return groups


def curve(seeds: Seeds, key: str, x: str) -> list[Point]:
    """At the steps that all the seeds have logged."""
    by_step = [{r["step"]: r for r in records if _can_draw(r.get(x)) and _can_draw(r.get(key))} for records in seeds]
    points = []
    for step in by_step[0]:
        if all(step in records for records in by_step):
            values = [records[step][key] for records in by_step]
            std = statistics.stdev(values) if len(values) > 1 else 0.0
            mean_x = statistics.fmean(records[step][x] for records in by_step)
            points.append(Point(step, mean_x, statistics.fmean(values), std))
    return points


def _can_draw(value: object) -> bool:
    """A number that is finite, and that NumPy can hold."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def plot(groups: dict[str, Seeds], out: Path, keys: list[str], x: str = "step", title: str = "") -> None:
    """One colour for each group. The last key is drawn in full, and any others faintly."""
    figure = require("matplotlib.figure", "matplotlib").Figure(figsize=(7, 4), dpi=110, layout="tight")
    axes = figure.subplots(subplot_kw={"xlabel": x, "ylabel": _as_label(keys[-1]), "title": title})
    ends = []
    for number, (name, seeds) in enumerate(groups.items()):
        for key in keys:
            points = curve(seeds, key, x)
            if not points:
                say(f"note: {name} has no record with both {x} and {key}")
                continue
            xs = [point.x for point in points]
            means = [point.mean for point in points]
            if key != keys[-1]:
                axes.plot(xs, means, color=f"C{number}", alpha=0.35)
                continue
            axes.plot(xs, means, color=f"C{number}", marker=".", label=_as_label(name))
            lows = [point.mean - point.std for point in points]
            highs = [point.mean + point.std for point in points]
            axes.fill_between(xs, lows, highs, color=f"C{number}", alpha=0.2, linewidth=0)
            ends.append((xs[-1], means[-1]))
    if not axes.lines:
        raise UserError("there is nothing to draw; give --keys that the records of metrics.jsonl have")
    if x == "flops":  # the scaling curve joins the ends of the runs
        axes.set_xscale("log")
        ends.sort()
        axes.plot([end[0] for end in ends], [end[1] for end in ends], color="black", linestyle="--", marker="o")
    axes.grid(alpha=0.2)
    if ends:
        axes.legend(frameon=False)
    with writing(out), as_user_error(out):  # its suffix may name no kind of picture
        figure.savefig(out)


def _as_label(text: str) -> str:
    """matplotlib would skip a name that begins with an underscore, and take $...$ for a formula."""
    return printable(f" {text}").replace("$", r"\$")


def table(groups: dict[str, Seeds], key: str, x: str) -> str:
    """In Markdown: each group's last value of `key`, at a step that all its seeds have reached."""
    lines = [f"| | seeds | {x} | {key} | std |", "|---|---|---|---|---|"]
    for name, seeds in groups.items():
        for end in curve(seeds, key, x)[-1:]:
            if any(curve([records], key, x)[-1].step > end.step for records in seeds):
                say(f"note: {name} is cut at step {end.step}, the last that all its seeds have logged")
            std = _as_number(end.std) if len(seeds) > 1 else ""
            cell = printable(name).replace("|", r"\|")
            lines.append(f"| {cell} | {len(seeds)} | {end.x:.4g} | {_as_number(end.mean)} | {std} |")
    return "\n".join(lines)


def _as_number(value: float) -> str:
    return f"{value:.2e}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Plot the metrics of one or several runs, and print their last values."
    )
    add = parser.add_argument
    add("runs", nargs="+", type=Path, help="run folders or metrics.jsonl files")
    add("--keys", nargs="+", default=["loss", "val_loss"], help="default: loss and val_loss")
    add("--x", choices=["step", "tokens", "seconds", "flops"], default="step", help="default: %(default)s")
    add("--out", type=Path, default=Path("loss.png"), help="default: %(default)s")
    args = parser.parse_args()
    with clear_errors():
        groups = group_by_settings([read_run(path) for path in dict.fromkeys(args.runs)])
        logged = {key for seeds in groups.values() for records in seeds for record in records for key in record}
        keys = sorted(args.keys, key=lambda key: key in logged)  # so that the last is one that the runs have
        plot(groups, args.out, keys, args.x)
        print(table(groups, keys[-1], args.x))
        say(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
