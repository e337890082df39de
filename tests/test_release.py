"""The two promises, against the first release as git has it: its names still work, and what it stored still opens."""

import ast
import importlib
import inspect
import shutil
import subprocess

import pytest

import config
import train
from convert_weights import load_model

from helpers import ROOT, assert_same_weights, column, flags, launch, missing, rows_of

RELEASE = "e8d2b4d"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"the commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def test_released_functions_take_the_calls_that_they_took(release):
    for path in release.glob("[a-z]*.py"):
        module = importlib.import_module(path.stem)
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
                continue
            assert hasattr(module, node.name), f"{path.stem}.{node.name}"
            if isinstance(node, ast.FunctionDef):
                names = [argument.arg for argument in node.args.args]
                signature = inspect.signature(getattr(module, node.name))
                assert list(signature.parameters)[: len(names)] == names, f"{path.stem}.{node.name}"
                signature.bind(*names[: len(names) - len(node.args.defaults)])


def test_a_released_run_resumes_to_its_own_losses_and_weights(release, tmp_path, text_file):
    settings = {"train.checkpoint_every": 3, "optim.name": "muon", "data.cache_dir": tmp_path / "cache"}
    stored = launch(release / "train.py", *flags(tmp_path / "old", text_file, settings))
    assert stored.returncode == 0, stored.stderr
    shutil.copytree(tmp_path / "old", tmp_path / "new", ignore=shutil.ignore_patterns("step_6", "best", "model"))
    train.train(config.parse(["--config", str(tmp_path / "old/config.toml"), "--train.out_dir", str(tmp_path / "new")]))
    assert column(rows_of(tmp_path / "new")) == pytest.approx(column(rows_of(tmp_path / "old")), abs=1e-5)
    assert_same_weights(tmp_path / "old", tmp_path / "new", atol=1e-5)
    assert load_model(tmp_path / "old")[1].encode("a") == [97]
