"""A picture of one or several runs: python plot.py runs/a runs/b/metrics.jsonl --out loss.png"""

import argparse
import sys
from pathlib import Path
from typing import Any

from metrics import read_metrics, require


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63


def plot(runs: dict[str, list[dict[str, Any]]], out: Path, keys: list[str], x: str = "step", title: str = "") -> None:
    """One colour for each run. The last key is drawn in full, and any others faintly."""
    figure = require("matplotlib.figure", "matplotlib").Figure(figsize=(7, 4), dpi=110, layout="tight")
    axes, values = figure.subplots(), []
    for i, (name, rows) in enumerate(runs.items()):
        for key in keys:
            if points := [(row[x], row[key]) for row in rows if _is_number(row.get(x)) and _is_number(row.get(key))]:
                label = (f"{name}: {key}" if keys[1:] else name).replace("$", r"\$")
                style = {"marker": "."} if key == keys[-1] else {"alpha": 0.35}
                axes.plot(*zip(*points, strict=True), color=f"C{i}", label=" " + label, **style)
                values += [value for _, value in points]
    if not values:
        raise ValueError(f"no row has both {x} and {' or '.join(keys)}")
    axes.set(xlabel=x, ylabel=", ".join(keys), title=title)
    axes.grid(alpha=0.2)
    axes.legend(frameon=False)
    figure.savefig(out)


def main() -> None:
    parser = argparse.ArgumentParser(description="Plot the metrics of one or several runs.")
    parser.add_argument("runs", nargs="+", type=Path, help="run folders or metrics.jsonl files")
    parser.add_argument("--keys", nargs="+", default=["loss", "val_loss"], help="default: loss val_loss")
    parser.add_argument("--out", type=Path, default=Path("loss.png"), help="default: %(default)s")
    args = parser.parse_args()
    try:
        files = [path / "metrics.jsonl" if path.is_dir() else path for path in args.runs]
        plot({str(file).removesuffix("/metrics.jsonl"): read_metrics(file) for file in files}, args.out, args.keys)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Wrote {args.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
