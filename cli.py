"""What the commands share: the arguments that name a model, what they may print, and how they end on a mistake."""

import os
import re
import sys
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager

from hardware import DTYPES


def add_model_arguments(parser: ArgumentParser) -> None:
    """The arguments of `load_model`."""
    parser.add_argument("model", help="a model's folder, a run's folder, a Meta folder or a hub name")
    parser.add_argument("--dtype", choices=["auto", *DTYPES], default="auto", help="default: as stored")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    parser.add_argument("--quant", choices=["none", "int8"], default="none", help="quantize the weights on loading")


def command(name: str) -> str:
    """What this user would type to run a command: in a checkout, or with flatllama installed."""
    return f"flatllama {name}" if sys.argv[0].startswith("flatllama ") else f"python {name}.py"


def printable(text: str) -> str:
    """A model can write anything, so keep the characters that command a terminal away from one."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


@contextmanager
def clear_errors() -> Iterator[None]:
    """For a command's `main`: a user's mistake ends with one message and exit status 2, and not with a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="replace")  # whatever the locale
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        if int(os.environ.get("RANK", 0)):
            time.sleep(10)  # if the first rank has met the same error, it speaks, and torchrun ends this process
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
