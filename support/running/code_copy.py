"""A run keeps the source that made it, in RUN/code/. That is a record, and nothing is ever imported from it."""

import hashlib
import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from support.running.messages import say, writing

VERSION = 1  # of ABOUT
ABOUT = "about.json"
ROOT = Path(__file__).resolve().parents[2]


def _sources(root: Path) -> dict[str, bytes]:
    paths = [*root.glob("*.py"), *root.glob("examples/*.py"), *root.glob("support/**/*.py")]
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(paths) if path.is_file()}


SOURCES = _sources(ROOT)  # read now, since a file may be edited while the data is being tokenized


def _copies(run: Path) -> list[Path]:
    """Oldest first: code/, and code_after_step_N/ for each resume whose source was another."""
    later = [path for path in run.glob("code_after_step_*") if path.name.rpartition("_")[2].isdigit()]
    later.sort(key=lambda path: int(path.name.rpartition("_")[2]))
    return [path for path in (run / "code", *later) if (path / ABOUT).exists()]


def report_changes(run: Path, sources: dict[str, bytes]) -> bool:
    """Say which files differ from those that took the run's last steps. Returns whether this source is on record."""
    copies = _copies(run)
    if not copies:
        return False
    stored = _sources(copies[-1])
    changed = [name for name in sorted(stored.keys() | sources.keys()) if stored.get(name) != sources.get(name)]
    if changed:
        more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
        say(f"note: this run was made by other code. These differ from {copies[-1]}: {', '.join(changed[:5])}{more}")
    return not changed


def keep(run: Path, step: int, sources: dict[str, bytes]) -> None:
    """Before the steps that follow `step`."""
    if step > 0 and report_changes(run, sources):
        return
    folder = run / f"code_after_step_{step}" if step else run / "code"
    if (folder / ABOUT).exists():  # of a start that never got to a checkpoint
        shutil.rmtree(folder)
    about = {"version": VERSION, "commit": _commit(), "torch": torch.__version__}
    with writing(folder):
        for name, content in ({ABOUT: json.dumps(about, indent=1).encode()} | sources).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def digest(run: Path) -> str:
    """Tells the runs of one source from those of another. Empty if a run has kept none."""
    sources = [_sources(folder) for folder in _copies(run)]
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:6] if sources else ""


def _commit() -> str | None:
    """Of a checkout. Edits since that commit are in the copy alone."""
    if (ROOT / ".git").exists():
        with suppress(OSError):
            done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
            return done.stdout.strip() if done.returncode == 0 else None
    return None
