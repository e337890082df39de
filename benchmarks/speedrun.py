"""Time to a given loss, beside a peer's command: python benchmarks/speedrun.py tinyshakespeare.txt PEER_DIR COMMAND...

The peer's COMMAND runs in PEER_DIR, where you have prepared its data. Each time is that of a whole process. Ours
starts with an empty token cache and compiler cache, and ends with its model exported. ROUNDS in the environment
sets the number of seeds, which is 3 by default.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import ROOT, flags, table


def timed(command: list[Any], **options: Any) -> tuple[float, str]:
    started = time.perf_counter()
    output = subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout
    return time.perf_counter() - started, output


def ours(name: str, data: Path, seed: int) -> tuple[float, float]:
    """Seconds, and nats per byte over the whole validation split."""
    from support.running.metrics import read_metrics

    with tempfile.TemporaryDirectory() as folder:
        settings = {"config": name, "data.train": data, "train.seed": seed, "train.out_dir": f"{folder}/run"}
        cold = os.environ | {"XDG_CACHE_HOME": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        seconds, _ = timed([sys.executable, ROOT / "train.py", *flags(settings)], env=cold)
        return seconds, read_metrics(Path(folder, "run/metrics.jsonl"))[-1]["val_loss"]


def main(data: str, peer_folder: str, *peer_command: str) -> None:
    names = ["shakespeare", "shakespeare-long"]
    rows = []
    for seed in range(int(os.environ.get("ROUNDS", 3))):
        results = [ours(name, Path(data), seed) for name in names]
        print("ours:", results, flush=True)
        peer_seconds, output = timed(list(peer_command), cwd=peer_folder)
        print("the peer:", [line for line in output.splitlines() if "val" in line][-1:], flush=True)
        row = [seed, f"{peer_seconds:.1f}"]
        for seconds, loss in results:
            row += [f"{loss:.3f}", f"{seconds:.1f}", f"{peer_seconds / seconds:.1f}"]
        print(row, flush=True)
        rows.append(row)
    table(["seed", "peer, s", *(cell for name in names for cell in (f"{name}: loss", "s", "times as fast"))], *rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
