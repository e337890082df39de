"""Turns the flat files into the package `flatllama`, when pip builds a wheel.

In a checkout they import each other by their plain names. Installed, those names would collide with the user's own
model.py or data.py, so here `from model import Llama` becomes `from flatllama.model import Llama`.
"""

import ast
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "flatllama"
ALIAS = """

# With the package's own folder on sys.path, the plain name gives the same module as flatllama.{name}.
if __name__ == "{name}":
    import importlib
    import os
    import sys

    if os.path.basename(os.path.dirname(os.path.realpath(__file__))) == "flatllama":  # and not a copy of this file
        sys.modules[__name__] = importlib.import_module("flatllama.{name}")
"""


def _qualified(node: ast.Import | ast.ImportFrom, modules: set[str]) -> str | None:
    """The statement that takes the place of an import of ours."""
    if isinstance(node, ast.ImportFrom):
        if node.module not in modules:
            return None
        return f"from {PACKAGE}.{node.module} import {', '.join(map(ast.unparse, node.names))}"
    if not any(alias.name in modules for alias in node.names):
        return None
    starts = [f"from {PACKAGE} import" if alias.name in modules else "import" for alias in node.names]
    return "; ".join(f"{start} {ast.unparse(alias)}" for start, alias in zip(starts, node.names, strict=True))


def rewrite(source: str, modules: set[str]) -> str:
    """Every import of one of `modules`, at any depth, from the package. Line numbers stay as they are."""
    lines = source.encode().splitlines(keepends=True)  # ast counts columns in bytes
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        statement = _qualified(node, modules)
        if statement:
            first, last = node.lineno - 1, node.end_lineno - 1
            line = lines[first][: node.col_offset] + statement.encode() + lines[last][node.end_col_offset :]
            lines[first : last + 1] = [line] + [b"\n"] * (last - first)
    return b"".join(lines).decode()


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise ValueError("flatllama has no editable install: run the checkout's files, or `pip install .` again")
        self.scratch = tempfile.TemporaryDirectory()
        paths = sorted(Path(self.root).glob("*.py"))
        modules = {path.stem for path in paths} - {"__main__"}
        sources = {"__init__.py": f'"""{self.metadata.core.description}."""\n'}
        for path in paths:
            sources[path.name] = rewrite(path.read_text(encoding="utf-8"), modules)
            if path.stem in modules:
                sources[path.name] += ALIAS.format(name=path.stem)
        for name, source in sources.items():
            Path(self.scratch.name, name).write_text(source, encoding="utf-8")
            build_data["force_include"][str(Path(self.scratch.name, name))] = name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
