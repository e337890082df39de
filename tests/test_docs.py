"""The tables that restate config.py. To rewrite them: PYTHONPATH=. python tests/test_docs.py"""

import ast
import graphlib
import importlib
import re
import subprocess
from functools import reduce

import config

from helpers import ROOT

PAGE, MARK = ROOT / "docs/config.md", "## Refused pairs\n"


def tables():
    lines = [MARK, "| This | With this | Why, and the way out |", "|---|---|---|"]
    lines += [f"| {first} | {second} | {reason[0].upper()}{reason[1:]}. |" for first, second, reason in config.REFUSED]
    for section, settings in vars(config.Config()).items():
        lines += ["", f"## `[{section}]`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, default in vars(settings).items():
            lines.append(f"| `{key}` | `{config.show(default)}` | {config.explain(f'{section}.{key}')} |")
    return "\n".join(lines) + "\n"


def test_the_config_reference_says_what_config_py_does():
    assert MARK + PAGE.read_text(encoding="utf-8").partition(MARK)[2] == tables()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, heading in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            assert (target := page.parent / (file or page.name)).exists(), (page.name, file)
            if heading:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (
                    page.name,
                    heading,
                )


def test_the_readme_maps_every_source_file():
    section = (ROOT / "README.md").read_text(encoding="utf-8").partition("## The files")[2]
    named = set(re.findall(r"`(\w+\.py)`", section))
    assert named == {path.name for path in ROOT.glob("*.py")}


def test_every_name_in_the_tour_exists():
    page = (ROOT / "docs/tour.md").read_text(encoding="utf-8")
    paths = set(re.findall(r"`(\w+(?:\.\w+)+)`", page)) - set(config.KEYS)
    assert len(paths) > 30
    for path in paths:
        module, *names = path.split(".")
        reduce(getattr, names, importlib.import_module(module))
    core = "".join((ROOT / f"{name}.py").read_text(encoding="utf-8") for name in ("model", "train", "data", "loss"))
    for name in re.findall(r"\w+[_.]\w+", page.split("```")[1]):
        assert name.rpartition(".")[2] in core, name


def test_no_import_runs_in_a_circle():
    imports = {}
    for path in ROOT.glob("[a-z]*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        imports[path.stem] = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        imports[path.stem] |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("inputs") < order.index("assemble") < order.index("run_folder") < order.index("train")


def test_the_slurm_script_is_valid_shell():
    assert subprocess.run(["bash", "-n", ROOT / "configs/train.slurm"]).returncode == 0


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + tables(), encoding="utf-8")
