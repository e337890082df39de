import ast
import re
import shutil
import textwrap

import pytest

from helpers import ROOT, launch


@pytest.mark.parametrize("name", ["model", "tokenizer", "data", "optim", "quant", "loss", "lora", "privacy"])
def test_a_leaf_runs_its_example_alone_in_an_empty_folder(tmp_path, name):
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    docstring = ast.get_docstring(ast.parse((ROOT / f"{name}.py").read_text(encoding="utf-8")), clean=False)
    example = textwrap.dedent(re.search(r"\n\n((?:    .*\n)+)", docstring)[1])
    (tmp_path / "example.py").write_text(f"from {name} import *\n{example}", encoding="utf-8")
    result = launch(tmp_path / "example.py", cwd=tmp_path, env={"PYTHONPATH": ""})
    assert result.returncode == 0, result.stderr
