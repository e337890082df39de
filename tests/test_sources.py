import json

import pytest

import config
import data
from model import PRESETS
from support.reading import datasets as sources
from tokenizer import load_tokenizer

BYTES = load_tokenizer("bytes")
PRIVATE = ["--privacy.epsilon", "8"]


def chat(count, word="a", **more):
    return "".join(json.dumps({"prompt": f"{word}{i}", "completion": "b"} | more) + "\n" for i in range(count))


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Write some files and load them. Returns the two sets, and what start-up says."""
    monkeypatch.chdir(tmp_path)

    def start(files, *flags):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content)
        settings = config.parse(["--data.cache_dir=cache", "--train.batch_size=2", "--data.seq_len=40", *flags])
        config.resolve(settings, 1)
        train, val = sources.load_data(settings, BYTES, PRESETS["tiny"])
        return train, val, sources.describe(settings, train, val, BYTES)

    return start


def test_start_up_says_what_is_used_left_out_and_held_out(start):
    files = {"set/README.md": "# Card", "set/test.jsonl": chat(200, id=1) + chat(3, completion=None)}
    *_, said = start(files | {"set/train.jsonl": chat(10, "<|endoftext|>")}, "--data.train", "set")
    for part in (
        "210 rows in 2 files (test.jsonl, train.jsonl)",
        "held out from the end of test.jsonl, train.jsonl",
        "train.jsonl: held out whole",
        "test.jsonl: read as training data",
        "left out 1 file: cards, licences and scripts (README.md)",
        "left out 3 rows: 3 with an empty prompt or answer",
        'not used: "id"',
        "<|endoftext|> 10 times. That stays text, unless data.special_tokens",
        "[INST] a0 [/INST]⟦ b <|endoftext|>⟧",
    ):
        assert part in said
    assert start({}, "--data.train", "set")[2] == said  # from the cache


def test_with_weights_each_source_has_its_own_hold_out(start):
    files = {"x/a.txt": "x" * 3999, "y/a.txt": "y" * 399, "own.jsonl": chat(10)}
    train, val, said = start(files, "--data.train", *files, "--data.weights", "1,1,2", "--train.steps", "9")
    assert {name: len(part) for name, part in val.parts.items()} == {"x/a.txt": 5, "y/a.txt": 1, "own.jsonl": 1}
    assert "own.jsonl: 50.0% of the sequences, 1.00 epochs" in said and sources.has_examples(train)


def test_an_excluded_file_can_be_the_validation_set(start):
    files = {"set/train.jsonl": chat(8), "set/test.jsonl": chat(3, "z")}
    flags = ["--data.train", "set", "--data.val", "set/test.jsonl"]
    assert "test.jsonl: in data.train too" in start(files, *flags)[2]
    train, val, _ = start({}, *flags, "--data.exclude", "test*")
    assert (len(train), len(val)) == (8, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.weights", "1,2"], "one number for each"),
        (["--data.weights", "0"], "not all 0"),
        (["--data.weights", "1", *PRIVATE], "privacy cannot be combined with data.weights"),
        (["--data.encoding", "base64"], "data.encoding must name"),
        (["--data.prompt_field", "promt", "--data.response_field", "completion"], "no rows have promt"),
        (["--data.text_field", "body"], 'no rows have "body"'),
        (["--data.exclude", "*.jsonl"], r"every file is left out \(in data.exclude\)"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(start, flags, message):
    with pytest.raises(ValueError, match=message):
        start({"a.jsonl": chat(9)}, "--data.train", "a.jsonl", *flags)


def test_examples_far_down_a_file_of_text_are_not_dropped(start):
    with pytest.raises(ValueError, match="followed by examples with prompt and completion"):
        start({"a.jsonl": '{"text": "abc"}\n' * 300 + chat(1)}, "--data.train", "a.jsonl")


def test_a_private_run_shows_and_writes_no_content_and_counts_repeats(start, tmp_path):
    files = {"a.jsonl": chat(9, "secret") + chat(2, "secret"), "public.jsonl": chat(3)}
    *_, said = start(files, "--data.train", "a.jsonl", "--data.val", "public.jsonl", *PRIVATE)
    assert "secret" not in said and "2 examples repeated" in said and not (tmp_path / "cache").exists()
    with pytest.raises(ValueError, match=r"data.val is part of data.train \(1 examples"):
        start(
            {"b.csv": "completion,prompt\nb,secret4\nb,c"}, "--data.train", "a.jsonl", "--data.val", "b.csv", *PRIVATE
        )


@pytest.mark.parametrize("content", [chat(9), "text " * 99], ids=["examples", "text"])
def test_superseded_tokens_stay_until_the_run_has_accepted_the_new_ones(start, tmp_path, content):
    before = sources.file_digests(start({"set/0": content}, "--data.train", "set")[0])
    for number in (1, 2):
        train, val, _ = start({f"set/{number}": content}, "--data.train", "set")
    assert len(list(tmp_path.glob("cache/*/meta.json"))) == 3
    sources.drop_superseded(train, val)
    assert [str(path.parent.relative_to(tmp_path)) for path in tmp_path.glob("cache/*/meta.json")] == [
        train.report.cache
    ]
    assert {name for name, digest in sources.file_digests(train).items() if before.get(name) != digest} == {
        str(tmp_path / "set" / name) for name in "12"
    }


def test_a_cache_that_cannot_be_written_is_still_read(start, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    first = start({"a.jsonl": chat(9), "b.jsonl": chat(8)}, "--data.train", "a.jsonl")[0]
    monkeypatch.setattr(data, "FileLock", refuse)
    assert start({}, "--data.train", "a.jsonl")[0].fingerprint == first.fingerprint
    with pytest.raises(OSError, match="set data.cache_dir"):
        start({}, "--data.train", "b.jsonl")
