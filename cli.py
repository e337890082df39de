"""What the commands share: the arguments that name a model, what they may print, and how they end on a mistake."""

import dis
import os
import re
import sys
import time
import traceback
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, TextIO

from hardware import DTYPES


def add_model_arguments(parser: ArgumentParser) -> None:
    """The arguments of `load_model`."""
    parser.add_argument("model", help="a model's folder, a run's folder, a Meta folder or a hub name")
    parser.add_argument("--dtype", choices=["auto", *DTYPES], default="auto", help="default: as stored")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    parser.add_argument("--quant", choices=["none", "int8"], default="none", help="quantize the weights on loading")
    parser.add_argument("--base", default="", help="for an adapter: its base model, in place of the one that it names")


def command(name: str) -> str:
    """What this user would type to run a command: in a checkout, or with flatllama installed."""
    if sys.argv[0].startswith("flatllama ") or __package__:
        return f"flatllama {name.removesuffix('_weights')}"
    return f"python {name}.py"


def printable(text: str) -> str:
    """A model or a file name can hold anything, so keep the characters that command a terminal away from one."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def clear_errors() -> Iterator[None]:
    """For a command's `main`: a user's mistake ends with one message and exit status 2, a fault with a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="replace")  # whatever the locale
    rank = int(os.environ.get("RANK", 0))
    has_ranks = int(os.environ.get("WORLD_SIZE", 1)) > 1
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        _discard(sys.stdout)
        sys.exit(141)
    except Exception as error:
        origin = f"rank {getattr(error, 'rank', rank)}"
        if not is_mistake(error):
            if has_ranks:
                error.add_note(f"This happened on {origin}.")
            raise
        if rank:
            time.sleep(10)  # if the first rank has met the same error, it speaks, and torchrun ends this process
        with lasting_stderr():
            say(f"error: {origin}: {error}" if has_ranks else f"error: {error}")
        sys.exit(2)


def is_mistake(error: Exception) -> bool:
    """Whether the machine or the user is the cause. A ValueError says so only if one of our `raise` lines made it."""
    if not isinstance(error, ValueError):
        return isinstance(error, OSError | FloatingPointError | MemoryError)
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    is_ours = Path(frame.f_code.co_filename).resolve().parent == Path(__file__).resolve().parent
    steps = dis.get_instructions(frame.f_code)
    return is_ours and any(s.opname == "RAISE_VARARGS" and s.positions and s.positions.lineno == line for s in steps)


@contextmanager
def lasting_stderr() -> Iterator[None]:
    """A terminal that closes, a pipe that breaks or a log that fills its disk must not end a run."""
    with open(os.devnull, "w", encoding="utf-8") as nowhere:
        stream: Any = _Lasting(sys.stderr or nowhere)
        with redirect_stderr(stream):
            yield


class _Lasting:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            _discard(self.stream)
        return len(text)


def _discard(stream: TextIO) -> None:
    """Send the rest to nowhere, with what is still in the buffer: flushing that at exit would fail too."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
