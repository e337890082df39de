"""Write questions about Python's own function signatures: python pipeline/questions.py FOLDER

A model of a million weights cannot know facts, but it can learn to read a question and find its answer in a line of
code. No function's name is in both train.jsonl and test.jsonl, so remembering does not help.
"""

import json
import random
import re
import sys
import sysconfig
import zlib
from pathlib import Path
from typing import Any

SIGNATURE = re.compile(r"def (\w+)\(((?:\w+, )+\w+)\):")
TEST_ROWS = 300
MADE_UP = 3000  # signatures


def questions(name: str, arguments: list[str]) -> list[dict[str, Any]]:
    code = f"def {name}({', '.join(arguments)}):"
    answers = {
        "What is this function called?": name,
        "What is its first argument?": arguments[0],
        "What is its second argument?": arguments[1],
        "What is its last argument?": arguments[-1],
    }
    choices = sorted({name, *arguments})
    return [{"prompt": f"{code} {asked}", "answer": answer, "choices": choices} for asked, answer in answers.items()]


def main(folder: Path) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(library.glob("[a-z]*.py")) + sorted(library.glob("[a-z]*/*.py"))
    texts = [path.read_text("utf-8", "replace") for path in files if path.parent.name not in ("test", "site-packages")]
    signatures = sorted({match for text in texts for match in SIGNATURE.findall(text) if len("".join(match)) < 60})
    rows: dict[str, list[dict[str, Any]]] = {"train": [], "test": []}
    for name, listed in signatures:
        arguments = [argument for argument in listed.split(", ") if argument not in ("self", "cls")]
        if len(arguments) >= 2:  # or most answers would be the same word
            rows["test" if zlib.crc32(name.encode()) % 10 == 0 else "train"] += questions(name, arguments)
    # With the real ones alone, it learns their words by heart. So make up more, from other words of the same files.
    tested = {choice for row in rows["test"] for choice in row["choices"]}
    words = sorted({word for text in texts for word in re.findall(r"\b[a-z_]{3,14}\b", text)} - tested)
    chance = random.Random(0)
    for _ in range(MADE_UP):
        name, *arguments = chance.sample(words, chance.randint(3, 5))
        rows["train"] += questions(name, arguments)
    folder.mkdir(parents=True, exist_ok=True)
    for split, limit in (("train", None), ("test", TEST_ROWS)):
        chance.shuffle(rows[split])
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[split][:limit]))
    guessed = sum(1 / len(row["choices"]) for row in rows["test"][:TEST_ROWS]) / TEST_ROWS
    print(f"{len(rows['train']):,} questions to learn from, {TEST_ROWS} to score on. A guess gets {guessed:.2f}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
