import io
import zipfile

import numpy as np
import pytest

from support.reading.kinds import Reading, survey
from support.running.config_keys import HEADER

EXAMPLES = "prompt,completion\n" + "a,b\n" * 50
DOCUMENTS = '{"text": "a"}\n' * 50
UNKNOWN = '{"question": "a", "answer": "b"}\n' * 50
PNG = b"\x89PNG\r\n\x1a\n" + bytes(5000)
PAPERS = {
    "README.md": "# A card\n" * 500,
    "LICENSE": "MIT",
    "dataset_infos.json": '{"default": {"description": "x", "features": {"text": {"dtype": "string"}}}}',
    "names.json": '["a", "b"]',
    "load.py": "import datasets",
    "logo.png": PNG,
    ".gitattributes": "*",
}


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [str(folder)]


def zipped():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("a.txt", "text")
    return content.getvalue()


@pytest.mark.parametrize(("name", "content", "kind"), [("z.csv", EXAMPLES, "examples"), ("z.jsonl", DOCUMENTS, "text")])
def test_a_data_sets_folder_gives_its_rows_and_counts_the_rest(tmp_path, name, content, kind):
    found = survey(write(tmp_path, PAPERS | {name: content}), Reading())
    assert (found.kind, found.files) == (kind, [tmp_path / name])
    assert set(found.skipped) == {str(tmp_path / name) for name in PAPERS}


def test_a_repository_gives_its_texts(tmp_path):
    code = {"README.md": "# A tool", "a.py": "f(\n    prompt, completion\n)\n", "b.c": "input, output\n"}
    rest = {"logo.png": PNG, "__pycache__/a.pyc": b"\xa7\r\r\n" + bytes(99), "tsconfig.json": "{ // hm\n}", "empty": ""}
    found = survey(write(tmp_path, code | rest), Reading())
    assert (found.kind, [path.name for path in found.files], len(found.skipped)) == ("text", list(code), len(rest))


def test_a_hubs_card_is_not_one_of_the_texts(tmp_path):
    found = survey(write(tmp_path, {"README.md": "---\nlicense: mit\n---\n# Poems", "a.txt": "A poem"}), Reading())
    assert found.files == [tmp_path / "a.txt"]


@pytest.mark.parametrize(
    ("contents", "advice"),
    [
        ({"a.jsonl": UNKNOWN, "load.py": "import x"}, 'found "question", "answer".*data.prompt_field'),
        ({"a.csv": "question,answer\na,b\n"}, "data.prompt_field"),
        ({"a.parquet": "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 999\n"}, "git lfs pull"),
        ({"a.zip": zipped()}, "unpack"),
        ({"train.bin": np.arange(32, 127, dtype="<u2").tobytes()}, "data.token_dtype"),
        ({"a.csv": EXAMPLES, "b.jsonl": DOCUMENTS}, "data.exclude.*data.weights"),
        ({"a.csv": EXAMPLES, "b.txt": "A book. " * 999}, "data.exclude.*data.weights"),
    ],
)
def test_a_folder_whose_data_cannot_be_read_does_not_train_on_its_card(tmp_path, contents, advice):
    with pytest.raises(ValueError, match=advice):
        survey(write(tmp_path, {"README.md": "# A card"} | contents), Reading())


def test_a_file_that_is_named_is_used_or_refused(tmp_path):
    write(tmp_path, {"README.md": "x", "a.jsonl": DOCUMENTS, "a.png": PNG})
    named = [tmp_path / "README.md", tmp_path / "a.jsonl"]
    assert survey(named, Reading()).files == named
    with pytest.raises(ValueError, match="a.png: this is a binary file"):
        survey([*named, tmp_path / "a.png"], Reading())


def test_the_first_row_does_not_decide(tmp_path):
    rows = '{"prompt": null, "completion": null, "text": "a"}\n{"prompt": "a", "completion": "b"}'
    assert survey(write(tmp_path, {"a.jsonl": rows}), Reading()).kind == "examples"


@pytest.mark.parametrize("run", ["runs/one/", ""])
def test_what_a_run_or_the_cache_wrote_is_not_data(tmp_path, run):
    written = {f"{run}config.toml": HEADER, f"{run}metrics.jsonl": "{}", f"{run}model/a.txt": "x", "cache/a": "x"}
    found = survey(write(tmp_path, written | {"a.txt": "x"}), Reading(ours=(tmp_path / "cache",)))
    assert found.files == [tmp_path / "a.txt"]


def test_a_private_file_without_a_header_is_not_quoted(tmp_path):
    with pytest.raises(ValueError, match="expected") as caught:
        survey(write(tmp_path, {"a.csv": "Alice,measles\nBob,mumps\n"}), Reading(is_private=True))
    assert "Alice" not in str(caught.value)
