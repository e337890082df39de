import ast
import re
import shutil
import textwrap

import pytest

from helpers import ROOT, launch

# What a leaf's example takes for granted.
GIVEN = {
    "data.py": "import os, types, numpy\n"
    "os.mkdir('my_files'); open('my_files/a.txt', 'w').write('some text ' * 500)\n"
    "encode = lambda text, continues: numpy.frombuffer(text.encode(), 'uint8')\n"
    "tokenizer = types.SimpleNamespace(bos_id=None, eos_id=256, vocab_size=257, fingerprint='', encode_array=encode)\n"
}


@pytest.mark.parametrize(
    "name", ["model", "tokenizer", "optim", "quant", "data", "lora", "privacy", "loss", "metrics", "files"]
)
def test_a_leaf_runs_its_example_alone_in_an_empty_folder(tmp_path, name):
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    if name == "data":
        shutil.copy(ROOT / "files.py", tmp_path)
    docstring = ast.get_docstring(ast.parse((ROOT / f"{name}.py").read_text(encoding="utf-8")), clean=False)
    example = textwrap.dedent(re.search(r"\n\n((?:    .*\n)+)", docstring)[1])
    (tmp_path / "example.py").write_text(
        f"from {name} import *\n{GIVEN.get(f'{name}.py', '')}{example}", encoding="utf-8"
    )
    result = launch(tmp_path / "example.py", cwd=tmp_path, env={"PYTHONPATH": ""})
    assert result.returncode == 0, result.stderr
