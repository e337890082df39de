"""Whole commands in this checkout and in another, such as a release, in turns: their seconds and their peak memory.

    python benchmarks/against_checkout.py OTHER_CHECKOUT TEXT_FILE EXAMPLES.jsonl [--rounds 3] [--only WORD]

The examples have a `question` and an `answer`, as GSM8K's do.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M"
TOKENIZE = (
    "import sys; from data import load_corpus; from tokenizer import load_tokenizer; "
    "load_corpus([sys.argv[1]], load_tokenizer(sys.argv[2]), 256, cache_dir=sys.argv[3])"
)


def jobs(text: Path, examples: Path, scratch: Path) -> dict[str, list[str]]:
    """Each job's arguments for Python. OUT stands for a new folder. Every default that decides the work is typed."""
    sizes = {"tokens": 6, "bytes": 200}  # times the text
    for name, times in sizes.items():
        (scratch / f"{name}.txt").write_bytes(text.read_bytes() * times)
    train = "train.py --train.out_dir OUT --data.cache_dir OUT/cache --train.compile false --train.sample_tokens 0"
    train += " --optim.lr 1e-4 --data.seq_len 256 --train.eval_rows 1 --schedule.name cosine"  # so, one save
    on_text = f"{train} --data.train {text}"
    on_examples = f"{train} --data.train {examples} --data.prompt_field question --data.response_field answer"
    on_examples += " --data.val_fraction 0"  # so that both take the same rows
    decode = f"generate.py {MODEL} --prompt Once --temperature 0 --max_new_tokens 128 --compile false"
    lines = {
        "Train `tiny` with Muon": f"{on_text} --config configs/tiny.toml --train.steps 60",
        "Train `mini` with a vocabulary of 49,152": (
            f"{on_text} --model.preset mini --data.tokenizer {MODEL} --train.batch_size 8 --train.steps 4"
            " --optim.name adamw"
        ),
        "Train LoRA on SmolLM2-135M": (
            f"{on_examples} --model.init {MODEL} --lora.rank 8 --train.batch_size 4 --train.steps 2"
        ),
        "Decode SmolLM2-135M": decode,
        "Decode it in int8": f"{decode} --quant int8",
    }
    return {name: line.split() for name, line in lines.items()} | {
        "Tokenize with SmolLM2's BPE": ["-c", TOKENIZE, f"{scratch}/tokens.txt", MODEL, "OUT"],
        "Tokenize as bytes": ["-c", TOKENIZE, f"{scratch}/bytes.txt", "bytes", "OUT"],
    }


def measure(checkout: Path, arguments: list[str]) -> tuple[float, float]:
    """Seconds, and the peak MB of the largest process."""
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile() as log:
        command = [sys.executable, *(word.replace("OUT", f"{out}/out") for word in arguments)]
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=checkout, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed in {checkout}:\n{log.read().decode()}")
    return seconds, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("other", "text", "examples"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a word of the jobs to run")
    args = parser.parse_args()
    print("| Work | s | against the other | MB | against the other |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, arguments in jobs(args.text, args.examples, Path(scratch)).items():
            if args.only not in name:
                continue
            results: dict[Path, list[tuple[float, float]]] = {ROOT: [], args.other: []}
            for number in range(args.rounds):
                for checkout in list(results)[:: (-1) ** number]:  # each goes first in turn
                    results[checkout].append(measure(checkout, arguments))
            cells = [name]
            for column, digits in ((0, 1), (1, 0)):
                ours, theirs = ([result[column] for result in side] for side in results.values())
                ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
                cells.append(f"{statistics.median(ours):,.{digits}f}")
                cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
