"""Files from the Hugging Face hub: downloading them, and telling a file from the pointer that a clone leaves."""

import re
from collections.abc import Iterable
from pathlib import Path

from support.running.messages import Mistake

LFS_POINTER = b"version https://git-lfs"


def download(name: str, revision: str, patterns: Iterable[str]) -> Path:
    """The files at the top of a hub model that match, in the hub's cache. The folder is named after their commit.

    `name` is what the user gave, once it has turned out to be no path. An empty `revision` is the newest.
    """
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise FileNotFoundError(f"{name}: no such folder or file, and it is no hub name such as owner/model")
    from huggingface_hub import errors, snapshot_download

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    try:
        found = snapshot_download(name, revision=revision or None, allow_patterns=[*patterns], ignore_patterns=["*/*"])
        return Path(found)
    except errors.GatedRepoError:
        reason = f"it is gated. Ask for access on its page there, and {log_in}"
    except errors.RepositoryNotFoundError:
        reason = f"it has no such model. If it is private, {log_in}"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r} of it"
    except Exception as error:  # the hub's client has errors of many kinds
        reason = str(error).strip().partition("\n")[0]
    raise FileNotFoundError(f"{name}: no such folder, and the Hugging Face hub did not serve it: {reason}")


def check_present(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise Mistake(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
