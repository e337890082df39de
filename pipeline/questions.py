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
from typing import NamedTuple

SIGNATURE = re.compile(r"def (\w+)\(((?:\w+, )+\w+)\):")
TEST_ROWS = 300
MADE_UP_SIGNATURES = 3000
GIVING_UP = "No idea."


class Question(NamedTuple):
    prompt: str
    answer: str
    names: set[str]  # in its line of code, of which the answer is one


def questions_about(name: str, arguments: list[str]) -> list[Question]:
    code = f"def {name}({', '.join(arguments)}):"
    answers = {
        "What is this function called?": name,
        "What is its first argument?": arguments[0],
        "What is its second argument?": arguments[1],
        "What is its last argument?": arguments[-1],
    }
    return [Question(f"{code} {asked}", answer, {name, *arguments}) for asked, answer in answers.items()]


def library_sources() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(library.glob("[a-z]*.py")) + sorted(library.glob("[a-z]*/*.py"))
    return [path.read_text("utf-8", "replace") for path in files if path.parent.name not in ("test", "site-packages")]


def write_rows(path: Path, questions: list[Question]) -> None:
    rows = [{"prompt": question.prompt, "answer": question.answer} for question in questions]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


# For docs/post-training.md: a teacher with a bad habit, and pairs that speak against it.


def is_hard(question: Question) -> bool:
    return question.prompt.endswith(("second argument?", "last argument?"))


def timidly(questions: list[Question], rng: random.Random) -> list[Question]:
    """It gives up on two hard questions in three."""
    return [each._replace(answer=GIVING_UP) if is_hard(each) and rng.random() < 2 / 3 else each for each in questions]


def write_pairs(path: Path, questions: list[Question], rng: random.Random) -> None:
    """The right answer is chosen. Giving up is rejected, or for an easy question another name from the same line."""
    rows = []
    for question in questions:
        rejected = GIVING_UP if is_hard(question) else rng.choice(sorted(question.names - {question.answer}))
        rows.append({"prompt": question.prompt, "chosen": question.answer, "rejected": rejected})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(folder: Path) -> None:
    sources = library_sources()
    signatures = {match for source in sources for match in SIGNATURE.findall(source)}
    train: list[Question] = []
    test: list[Question] = []
    for name, listed in sorted(signatures):
        arguments = [argument for argument in listed.split(", ") if argument not in ("self", "cls")]
        if len(arguments) >= 2 and len(name + listed) < 60:  # with one argument, most answers would be the same word
            is_test = zlib.crc32(name.encode()) % 10 == 0
            (test if is_test else train).extend(questions_about(name, arguments))

    # With the real ones alone, it learns their words by heart. So make up more, from other words of the same files.
    tested_names = {name for question in test for name in question.names}
    words = sorted({word for source in sources for word in re.findall(r"\b[a-z_]{3,14}\b", source)} - tested_names)
    rng = random.Random(0)
    for _ in range(MADE_UP_SIGNATURES):
        name, *arguments = rng.sample(words, rng.randint(3, 5))
        train += questions_about(name, arguments)

    rng.shuffle(train)
    rng.shuffle(test)
    test = test[:TEST_ROWS]
    folder.mkdir(parents=True, exist_ok=True)
    write_rows(folder / "train.jsonl", train)
    write_rows(folder / "test.jsonl", test)
    write_rows(folder / "timid.jsonl", timidly(train, rng))
    write_pairs(folder / "train_pairs.jsonl", train, rng)
    write_pairs(folder / "test_pairs.jsonl", test, rng)
    by_chance = sum(1 / len(question.names) for question in test) / len(test)
    print(f"Wrote {folder}. Guessing a name from the line of code gets {by_chance:.2f}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
