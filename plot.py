"""A picture of one or several runs: python plot.py runs/a runs/b/metrics.jsonl --x tokens --out loss.png"""

import argparse
from pathlib import Path
from typing import Any

from support.running.messages import Mistake, clear_errors, printable, require, say, writing
from support.running.metrics import read_metrics

Runs = dict[str, list[dict[str, Any]]]  # a name -> the rows of its metrics.jsonl


def _points(rows: list[dict[str, Any]], x: str, key: str) -> list[Any]:
    pairs: list[Any] = [(row.get(x), row.get(key)) for row in rows]
    return [pair for pair in pairs if all(type(value) in (int, float) and abs(value) < 2**63 for value in pair)]


def _label(text: str) -> str:
    return printable(text).replace("$", r"\$")  # matplotlib takes what lies between two dollars for a formula


def plot(runs: Runs, out: Path, keys: list[str], x: str = "step", title: str = "") -> None:
    """One colour for each run. The last key is drawn in full, and any others faintly."""
    logged = ", ".join(dict.fromkeys(key for rows in runs.values() for row in rows for key in row if key != "version"))
    for key in keys:
        if not any(_points(rows, x, key) for rows in runs.values()):
            raise Mistake(f'no run has logged a number as "{key}" together with {x}; they have {logged or "nothing"}')
    figure = require("matplotlib.figure", "matplotlib").Figure(figsize=(7, 4), dpi=110, layout="tight")
    if Path(out).suffix[1:].lower() not in ("", *figure.canvas.get_supported_filetypes()):
        raise Mistake(f"{out}: cannot write this kind of picture; end its name in .png, .svg or .pdf")
    axes = figure.subplots()
    for i, (name, rows) in enumerate(runs.items()):
        for key in keys:
            points = _points(rows, x, key)
            if not points:
                say(f"note: {name} has no row with both {x} and {key}")
                continue
            label = _label(f"{name}: {key}" if len(keys) > 1 else name)
            style = {"marker": "."} if key == keys[-1] else {"alpha": 0.35}
            # The space keeps a name that begins with an underscore in the legend.
            axes.plot(*zip(*points, strict=True), color=f"C{i}", label=f" {label}", **style)
    axes.set(xlabel=x, ylabel=_label(", ".join(keys)), title=title)
    axes.grid(alpha=0.2)
    axes.legend(frameon=False)
    with writing(out):
        figure.savefig(out)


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
        usual = [key for key in ("loss", "val_loss") if any(_points(rows, args.x, key) for rows in runs.values())]
        plot(runs, args.out, args.keys or usual or ["loss"], args.x)
        say(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
