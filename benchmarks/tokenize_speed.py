"""How fast tokenizers open, encode text and lay out chats, one text at a time.

python benchmarks/tokenize_speed.py TEXT_FILE TOKENIZER... [--tree OTHER_CHECKOUT]
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path


def best_seconds(work: Callable[[], object], rounds: int = 3) -> float:
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def measure(source: str, text: str) -> str:
    from tokenizer import load_tokenizer

    tokenizer = load_tokenizer(source)
    chats = [
        [{"role": "user", "content": text[i : i + 250]}, {"role": "assistant", "content": text[i + 250 : i + 500]}]
        for i in range(0, len(text) - 500, 500)
    ]
    opening = best_seconds(lambda: load_tokenizer(source))
    megabytes = len(text.encode()) / 1e6 / best_seconds(lambda: tokenizer.encode_array(text))
    chat_rate = len(chats) / best_seconds(lambda: [tokenizer.encode_chat(chat) for chat in chats])
    return f"| {source} | {opening:.2f} | {megabytes:,.1f} | {chat_rate:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--tree", default=Path(__file__).resolve().parent.parent, help="measure this checkout's code")
    args = parser.parse_args()
    sys.path.insert(0, str(args.tree))
    text = args.text.read_text(encoding="utf-8")[: 2**18]  # as much as training hands over at a time
    print("| Tokenizer | Opening, s | Text, MB/s | Chats of 500 characters a second |\n|---|---|---|---|")
    for source in args.tokenizers:
        print(measure(source, text), flush=True)


if __name__ == "__main__":
    main()
