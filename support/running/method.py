"""The flags of a way to train. A subclass of train.Method gets one for each field that it declares with config.key."""

import argparse
import shlex
import sys
from dataclasses import Field, asdict, fields
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from config import Config, Settings, checked_value, explain, method_flags, parse, show
from optim import Sophia, optimizer_class
from support.running.messages import UserError, command


class AnyMethod(Protocol):
    """What support/ needs of train.Method, which it cannot import."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    lr_factor: ClassVar[float]

    @property
    def answer_fields(self) -> tuple[str, ...]: ...

    def check(self, config: Config) -> None: ...


Subclass = TypeVar("Subclass", bound=AnyMethod)


def parse_flags(method_class: type[Subclass]) -> tuple[Config, Subclass]:
    """The command line: the method's own flags, and all of train.py's."""
    parser = argparse.ArgumentParser(
        description=sys.modules[method_class.__module__].__doc__,
        epilog="It also takes every flag of `python train.py --help`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    keys = {flag.name: flag for flag in fields(method_class) if flag.metadata}
    for name, flag in keys.items():
        text = f"{explain(flag)} [{show(flag.metadata['default'])}]".replace("%", "%%")
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=text)
    parser.add_argument("--config", default="", metavar="FILE", help="its table [method] may hold the flags above")
    own, others = parser.parse_known_args(sys.argv[1:] or ["--help"])
    typed = vars(own)
    file = typed.pop("config")
    config = parse([f"--config={file}", *others], method_class.__name__)

    in_file = method_flags(file) if file else {}
    values = {}
    for name, value in in_file.items():
        if name in keys:
            values[name] = checked_value(name, keys[name], value, file, is_from_cli=False)
        elif name != "class":  # which `parse` has checked
            raise UserError(f"{file}: {method_class.__name__} has no flag {name}")
    for name, word in typed.items():  # the command line overrides the file
        values[name] = checked_value(name, keys[name], word, "command line", is_from_cli=True)
    return config, method_class(**values)


def check_post_training(method: AnyMethod, config: Config) -> None:
    """For a method that goes on from a trained model, with another loss than the cross-entropy."""
    name = type(method).__name__
    if not config.model.init:
        raise UserError(f"{name} goes on from a fine-tuned model; set model.init")
    if config.optim.name and issubclass(optimizer_class(config.optim.name), Sophia):
        raise UserError(f"{name} cannot be combined with sophia, whose curvature is the cross-entropy's")


def is_plain(method: AnyMethod) -> bool:
    """Whether it is train.py's own."""
    return type(method).__name__ == "Method"


def identity_of(method: AnyMethod) -> Settings:
    """A run resumes only with the same."""
    return {"method": type(method).__name__} | {f"--{name}": value for name, value in asdict(method).items()}


def settings_of(method: AnyMethod) -> Settings:
    """For a run's config.toml, so that the file repeats the run."""
    if is_plain(method):
        return {}
    flags = {f"method.{flag.name}": getattr(method, flag.name) for flag in fields(method) if flag.metadata}
    return {"method.class": type(method).__name__} | flags


def command_for(method: AnyMethod) -> str:
    """What the user would type to train in this way, for advice."""
    return command("train") if is_plain(method) else shlex.join(["python", sys.argv[0]])


def source_of(method: AnyMethod) -> dict[str, bytes]:
    """For a run's copy of its code, in which the file of a subclass stands among the examples, wherever it lies."""
    if is_plain(method):
        return {}
    module = sys.modules.get(type(method).__module__)
    file = Path(getattr(module, "__file__", None) or "")
    if file.suffix != ".py":  # as in a notebook
        return {}
    return {f"examples/{file.name}": file.read_bytes()}
