"""Try flatllama on this machine before a long job: python benchmarks/check_device.py --out report.md

Each stage runs in a process of its own, and a failure does not stop the others. The exit status is 1 if any failed.
It needs no network, and only requirements.txt. On a CPU the same stages run at small shapes.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from device_stages import FEATURES, STAGES, Skipped
from harness import DEVICE

SKIPPED = 77
PATIENCE_S = 420 if DEVICE.type == "cuda" else 900  # for each stage


def run_here(name: str) -> None:
    """In the stage's own process. Its findings go to stdout, and everything else to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            for finding in STAGES[name](Path(folder)):
                print(f"finding: {finding}", flush=True)
        except Skipped as reason:
            print(f"finding: {reason}")
            sys.exit(SKIPPED)


def run_apart(name: str, cache: str) -> tuple[bool, str]:
    """Whether the stage failed, and its part of the report."""
    environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HUB_OFFLINE": "1"}
    if name in FEATURES:  # these run side by side
        environment |= {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        command = [sys.executable, __file__, "--stage", name]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        with suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE_S)
        verdict = {0: "passed", SKIPPED: "skipped", None: "FAILED to end in time"}.get(process.poll(), "FAILED")
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)  # with whatever it has started
            time.sleep(5)
            process.kill()
        log.seek(0)
        lines = log.read().splitlines()
    report = [f"## {name}: {verdict} ({time.perf_counter() - started:.0f} s)", ""]
    report += [f"- {line.removeprefix('finding: ')}" for line in lines if line.startswith("finding: ")]
    if "FAILED" in verdict:
        report += ["", *(f"    {line}" for line in lines[-40:])]
    return "FAILED" in verdict, "\n".join(report) + "\n\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--out", type=Path, default=Path("report.md"), help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=list(STAGES), metavar="STAGE", help="%(choices)s")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        run_here(args.stage)
        return

    from support.running import hardware

    started = time.perf_counter()
    failed = []
    with args.out.open("w", encoding="utf-8", buffering=1) as out, tempfile.TemporaryDirectory() as cache:

        def write(text: str) -> None:
            out.write(text)
            print(text, end="", flush=True)

        cards = f"{max(1, torch.cuda.device_count())} × {hardware.describe(DEVICE)}"
        write(f"# flatllama on {cards}\n\ntorch {torch.__version__}, Python {platform.python_version()}\n\n")
        # Compiling is most of a feature's time, so several go at once. What is timed has the machine to itself.
        features = [name for name in args.only if name in FEATURES]
        others = [name for name in args.only if name not in FEATURES]
        for names, at_once in ((features, min(7, max(1, (os.cpu_count() or 1) // 2))), (others, 1)):
            with ThreadPoolExecutor(at_once) as pool:
                results = pool.map(lambda name: run_apart(name, cache), names)
                for name, (has_failed, report) in zip(names, results, strict=True):
                    write(report)
                    if has_failed:
                        failed.append(name)
        outcome = f"FAILED: {', '.join(failed)}" if failed else "No stage failed"
        write(f"{outcome}. It took {time.perf_counter() - started:.0f} s.\n")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
