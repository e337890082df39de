import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tracemalloc

import pytest

from support.reading import files
from support.reading.documents import read_documents
from support.reading.files import decode_text, find_files, read_rows, read_text

from helpers import oracle

TEXT = "“Déjà vu”, said Zoë.\n"


def rows_of(path, content, fields=("prompt", "completion")):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [row for _, row in read_rows(path, list(fields))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_bytes_become_the_text_that_they_were_made_from(encoding):
    assert decode_text(TEXT.encode(encoding), "name") == TEXT


@pytest.mark.parametrize("text", ["BMW café", "ID3 é", "a\x04b\x1b[31m", '<meta charset="latin-1"> é', ""])
def test_text_that_opens_like_another_format_is_text(text):
    assert decode_text(text.encode(), "name") == text


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, bz2.compress])
def test_compressed_text_is_read_and_a_cut_file_is_refused(tmp_path, compress):
    (tmp_path / "a").write_bytes(compress(TEXT.encode()))
    assert read_text(tmp_path / "a") == TEXT
    (tmp_path / "a").write_bytes(compress(TEXT.encode())[:-6])
    with pytest.raises(ValueError, match="cut short"):
        read_text(tmp_path / "a")


def test_a_code_page_is_named_by_the_user_and_unicode_is_still_told(tmp_path, capsys):
    polish = "Zażółć gęślą, był sobie król"
    assert decode_text(polish.encode("cp1250"), "a", "cp1250") == decode_text(polish.encode(), "a", "cp1250") == polish
    assert not capsys.readouterr().err
    decode_text("był król".encode("cp1250"), tmp_path)
    assert "data.encoding" in capsys.readouterr().err
    with pytest.raises(ValueError, match="a:2: .*data.encoding"):
        decode_text(TEXT.encode() + b"\xff", "a")


def test_a_character_across_the_first_block_that_is_not_ascii_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 8)
    (tmp_path / "a").write_bytes("123456789012345é".encode())
    assert read_text(tmp_path / "a") == "123456789012345é"


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_table_gives_back_the_cells_that_the_csv_module_wrote(tmp_path, delimiter, quoting):
    cells = [["def f(x):", "    return x"], ['"Hi", she said', "a\tb\nc;d|e"], ["None", "NaN"], ["", '"']]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([["prompt", "completion"], *cells])
    assert [list(row.values()) for row in rows_of(tmp_path / "table", text.getvalue())] == cells


def test_reading_a_table_keeps_none_of_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 2**12)
    (tmp_path / "a.csv").write_text("text,id\n" + "".join(f"{i:01000},{i}\n" for i in range(2000)))
    tracemalloc.start()
    count = sum(1 for _ in read_rows(tmp_path / "a.csv", ["text"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000 and peak < 500_000


def test_spaces_after_commas_are_layout_if_the_header_has_them(tmp_path):
    assert rows_of(tmp_path / "a.csv", 'prompt, completion\na, "b, c"') == [{"prompt": "a", "completion": "b, c"}]


def test_a_header_that_comes_again_is_an_empty_row(tmp_path):
    rows = rows_of(tmp_path / "a.csv", "\ufeffPrompt,completion\na,b\n" * 2)
    assert rows == [{"prompt": "a", "completion": "b"}, {}, {"prompt": "a", "completion": "b"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,completion,Prompt\na,b,c", 'two columns are named "prompt"'),
        ('prompt\tcompletion\n"Hello\ta\nb\tc\nbye"\td\n', r":2: .*quote"),
        ('prompt\tcompletion\na\t"Hello"\n', r":2: .*quote"),
        ('prompt\tcompletion\n"Hello" she said\tb\n', r":2: .*not valid CSV"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        rows_of(tmp_path / "a.csv", content)


@pytest.mark.parametrize("text", ["text\nis a word", "text, and more\n", "f(\n    text, token_ids\n)"])
def test_prose_and_code_are_not_tables(tmp_path, text):
    (tmp_path / "a").write_text(text)
    assert "".join(content for _, content, _ in read_documents(tmp_path / "a")) == text


@pytest.mark.parametrize(
    ("row", "name"),
    [({"text": "a", "weight": 0}, "weight"), ({"token_ids": [1, 2], "attention_mask": [1, 0]}, "attention_mask")],
)
def test_a_document_cannot_be_weighed_or_masked(tmp_path, row, name):
    (tmp_path / "a.jsonl").write_text('{"token_ids": [1], "attention_mask": [1], "weight": 1}\n' + json.dumps(row))
    with pytest.raises(ValueError, match=f'a.jsonl:2: "{name}"'):
        list(read_documents(tmp_path / "a.jsonl"))


@pytest.mark.parametrize(
    ("name", "opening", "filler"),
    [("a.jsonl", b'{"text": "', b"x"), ("a.csv", b"text\n", b"x"), ("a.csv", b'text\n"', b"xxx\n")],
)
@pytest.mark.parametrize("module", ["gzip", "zstandard"])
def test_a_compressed_row_past_the_limit_is_refused_in_little_memory(
    tmp_path, monkeypatch, name, opening, filler, module
):
    monkeypatch.setattr(files, "MAX_ROW_CHARS", 2**16)
    compress = oracle(module).compress
    (tmp_path / name).write_bytes(compress(opening) + compress(filler * 2**20) * 1000)
    tracemalloc.start()
    with pytest.raises(ValueError, match="this row is over 65,536 characters"):
        list(read_documents(tmp_path / name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * 2**20


@pytest.mark.parametrize("pattern", ["", "/**", "/**/*.txt"])
def test_links_are_followed_once_and_a_dangling_one_is_reported(tmp_path, pattern):
    (tmp_path / "outside.txt").write_text("x")
    folder = tmp_path / "data"
    (folder / "v3").mkdir(parents=True)
    (folder / "v3/a.txt").write_text("x")
    for link, target in {"w": "v3", "v3/up": "..", "v3/out": "../..", "v3/b.txt": "a.txt", "gone.txt": "no"}.items():
        (folder / link).symlink_to(target)
    skipped = {}
    assert find_files(f"{folder}{pattern}", skipped=skipped) == [folder / "v3/a.txt"]
    assert "nowhere" in skipped[str(folder / "gone.txt")] and "twice" in skipped[str(folder / "v3/b.txt")]


@pytest.mark.parametrize("pattern", ["b.md", "*.md", "sub", "sub/", "./sub/*", "**/*.md", "{}/sub/b.md"])
def test_a_glob_excludes_by_name_by_folder_or_by_path(tmp_path, pattern):
    (tmp_path / "sub").mkdir()
    for name in ("a.txt", "sub/b.md"):
        (tmp_path / name).write_text("x")
    assert find_files(tmp_path, [pattern.format(tmp_path)]) == [tmp_path / "a.txt"]


def test_a_glob_does_not_match_the_folders_above_the_data(tmp_path):
    (tmp_path / "tests/set").mkdir(parents=True)
    (tmp_path / "tests/set/a.txt").write_text("x")
    assert find_files(tmp_path / "tests/set", ["test*"]) == [tmp_path / "tests/set/a.txt"]


def test_a_pipe_is_named_as_one(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe.*save it to a file"):
        find_files([str(tmp_path / "pipe")])
