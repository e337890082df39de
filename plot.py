"""A picture of one or several runs: python plot.py runs/a runs/b/metrics.jsonl --x tokens --out loss.png"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from support.running.messages import Mistake, clear_errors, printable
from support.running.metrics import read_metrics, require

Runs = dict[str, list[dict[str, Any]]]  # a name -> the rows of its metrics.jsonl


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63


def _points(rows: list[dict[str, Any]], x: str, key: str) -> list[tuple[float, float]]:
    return [(row[x], row[key]) for row in rows if _is_number(row.get(x)) and _is_number(row.get(key))]


def _label(text: str) -> str:
    return printable(text).replace("$", r"\$")  # matplotlib takes what lies between two dollars for a formula


def plot(runs: Runs, out: Path, keys: list[str], x: str = "step", title: str = "") -> None:
    """One colour for each run. The last key is drawn in full, and any others faintly."""
    if not any(_points(rows, x, key) for rows in runs.values() for key in keys):
        raise Mistake(f"no row has both {x} and {' or '.join(keys)}")
    figure = require("matplotlib.figure", "matplotlib").Figure(figsize=(7, 4), dpi=110, layout="tight")
    formats = figure.canvas.get_supported_filetypes()
    if Path(out).suffix[1:].lower() not in ("", *formats):
        raise Mistake(f"{out}: cannot write this kind of picture; end its name in .png, .svg or .pdf")
    axes = figure.subplots()
    for i, (name, rows) in enumerate(runs.items()):
        for key in keys:
            points = _points(rows, x, key)
            if points:
                label = _label(f"{name}: {key}" if len(keys) > 1 else name)
                style = {"marker": "."} if key == keys[-1] else {"alpha": 0.35}
                # The space keeps a name that begins with an underscore in the legend.
                axes.plot(*zip(*points, strict=True), color=f"C{i}", label=f" {label}", **style)
    axes.set(xlabel=x, ylabel=_label(", ".join(keys)), title=title)
    axes.grid(alpha=0.2)
    axes.legend(frameon=False)
    figure.savefig(out)


def _check_keys(runs: Runs, keys: list[str], x: str) -> None:
    """Nothing that was asked for may be left out of the picture in silence."""
    logged = list(dict.fromkeys(key for rows in runs.values() for row in rows for key in row if key != "version"))
    for key in [x, *keys]:
        if key not in logged:
            raise Mistake(f"no run has logged {json.dumps(key)}; they have {', '.join(logged) or 'nothing'}")
    for name, rows in runs.items():
        for key in keys:
            if not _points(rows, x, key):
                print(printable(f"warning: {name} has no row with both {x} and {key}"), file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description="Plot the metrics of one or several runs.")
    parser.add_argument("runs", nargs="+", type=Path, help="run folders or metrics.jsonl files")
    parser.add_argument("--keys", nargs="+", help="default: loss, and val_loss if there is one")
    parser.add_argument("--x", choices=["step", "tokens", "seconds"], default="step", help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("loss.png"), help="default: %(default)s")
    args = parser.parse_args()
    with clear_errors():
        files = [path / "metrics.jsonl" if path.is_dir() else path for path in args.runs]
        runs = {str(file).removesuffix("/metrics.jsonl"): read_metrics(file) for file in files}
        logged = {key for rows in runs.values() for row in rows for key in row}
        keys = args.keys or [key for key in ("loss", "val_loss") if key in logged] or ["loss"]
        _check_keys(runs, keys, args.x)
        plot(runs, args.out, keys, args.x)
        print(f"Wrote {args.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
