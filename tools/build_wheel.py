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


def _qualified(node: ast.Import | ast.ImportFrom, modules: set[str]) -> str | None:
    """The statement that takes the place of an import of ours."""
    if isinstance(node, ast.ImportFrom):
        if str(node.module).partition(".")[0] not in modules:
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
        root = Path(self.root)
        modules = {path.stem for path in root.glob("*.py")} | {"support"}
        sources = {"__init__.py": f'"""{self.metadata.core.description}."""\n'}
        for path in [*root.glob("*.py"), *root.glob("support/**/*.py")]:
            sources[path.relative_to(root).as_posix()] = rewrite(path.read_text(encoding="utf-8"), modules)
        sources["__main__.py"] = (root / "tools/wheel_main.py").read_text(encoding="utf-8")
        for name, source in sources.items():
            (path := Path(self.scratch.name, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, encoding="utf-8")
            build_data["force_include"][str(path)] = name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
