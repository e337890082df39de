"""How fast tokenizers open, encode text and lay out chats, one text at a time; and whole files beside a library.

python benchmarks/tokenize_speed.py TEXT_FILE TOKENIZER... [--tree OTHER_CHECKOUT]
"""

import argparse
import json
import statistics
import sys
import tempfile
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


def against_the_library(source: str, text: str, length: int) -> str:
    """From a JSONL file to the token cache, against one batch call on the same documents. Both take all cores."""
    from data import load_corpus
    from tokenizer import load_tokenizer

    tokenizer = load_tokenizer(source)
    library = tokenizer.library  # type: ignore[attr-defined]
    documents = [text[start : start + length] for start in range(0, len(text), length)] * 6
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))

        def theirs() -> object:
            texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
            return [encoding.ids for encoding in library.encode_batch_fast(texts, add_special_tokens=False)]

        def ours() -> object:
            return load_corpus([str(path)], tokenizer, 256, cache_dir=tempfile.mkdtemp(dir=folder))

        ratios = [best_seconds(theirs, 1) / best_seconds(ours, 1) for _ in range(5)]
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{source}, documents of {length:,} characters: {spread} times the library's speed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--tree", default=Path(__file__).resolve().parent.parent, help="measure this checkout's code")
    args = parser.parse_args()
    sys.path.insert(0, str(args.tree))
    text = args.text.read_text(encoding="utf-8")
    print("| Tokenizer | Opening, s | Text, MB/s | Chats of 500 characters a second |\n|---|---|---|---|")
    for source in args.tokenizers:
        print(measure(source, text[: 2**18]), flush=True)  # as much as training hands over at a time

    from tokenizer import JsonTokenizer, load_tokenizer

    for source in args.tokenizers:
        for length in (300, 4000) if isinstance(load_tokenizer(source), JsonTokenizer) else ():
            print(against_the_library(source, text, length), flush=True)


if __name__ == "__main__":
    main()
