"""The changes in docs/changing.md, applied to a copy of the code."""

import re
import shlex
import shutil

import pytest
import torch

from helpers import ROOT, cli, column, launch, rows_of, weights_of

SECTIONS = (ROOT / "docs/changing.md").read_text(encoding="utf-8").split("\n## ")[1:]
SHORTER = "--data.seq_len 16 --train.steps 4 --train.log_every 1 --train.eval_rows 4 --train.sample_tokens 0"
# One process for all of it, since importing torch takes longer than the rest.
SCRIPT = """
import sys, config, train, generate, convert_weights
for more in ("--train.out_dir whole", "--train.out_dir resumed --train.max_minutes 1e-9", "--train.out_dir resumed"):
    result = train.train(config.parse([*sys.argv[1:], *more.split()]))
print(len(generate.generate(*convert_weights.load_model(result), "def ", 5, stop=None)))
"""


def apply_and_train(section, folder, text_file):
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    shutil.copytree(ROOT / "configs", folder / "configs")
    for name, hunk in re.findall(r"^--- (\S+)\n((?:(?:[ +]|-(?!--)).*\n)+)", section, re.MULTILINE):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        source = (folder / name).read_text(encoding="utf-8")
        assert source.count(old) == 1, old
        (folder / name).write_text(source.replace(old, new), encoding="utf-8")
    (folder / "script.py").write_text(SCRIPT)
    arguments = shlex.split(re.search(r"^python train\.py (.*)", section, re.MULTILINE)[1])
    result = launch(folder / "script.py", *arguments, *SHORTER.split(), "--data.train", text_file, cwd=folder)
    assert result.returncode == 0 and "Resuming" in result.stderr and int(result.stdout) > 0, result.stderr
    assert column(rows_of(folder / "resumed")) == column(rows_of(folder / "whole"))
    return rows_of(folder / "resumed")


def test_qk_norm_is_saved_and_other_code_refuses_it(tmp_path, text_file):
    apply_and_train(SECTIONS[0], tmp_path, text_file)
    assert '"qk_norm": true' in (tmp_path / "resumed/model/config.json").read_text()
    assert '"model_type": "llama"' not in (tmp_path / "resumed/model/config.json").read_text()
    assert cli("generate.py", tmp_path / "resumed", "--prompt", "a").returncode == 2


def test_an_added_optimizer_keeps_its_own_betas(tmp_path, text_file):
    apply_and_train(SECTIONS[1], tmp_path, text_file)
    settings = (tmp_path / "resumed/config.toml").read_text()
    assert 'name = "Lion"' in settings and "betas" not in settings


def test_an_added_metric_is_logged(tmp_path, text_file):
    rows = apply_and_train(SECTIONS[2], tmp_path, text_file)
    after_step_1 = torch.nn.utils.get_total_norm(list(weights_of(tmp_path / "resumed/checkpoints/step_1").values()))
    assert rows[1]["weight_norm"] == pytest.approx(after_step_1.item(), rel=1e-5)
