"""The flags of a way to train. A subclass of train.Method gets one for each field that it declares with config.key."""

import argparse
import shlex
import sys
from dataclasses import Field, asdict, fields
from typing import Any, ClassVar, Protocol, TypeVar

from config import Config, Settings, checked_value, explain, parse, show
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
    own, others = parser.parse_known_args(sys.argv[1:] or ["--help"])
    typed = vars(own)
    values = {name: checked_value(name, keys[name], typed[name], "command line", is_from_cli=True) for name in typed}

    config = parse(others or ["--config="], unnamed=method_class.__name__.lower())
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


def command_for(method: AnyMethod) -> str:
    """What the user would type to train in this way, for advice."""
    if is_plain(method):
        return command("train")
    values = {flag.name: getattr(method, flag.name) for flag in fields(method) if flag.metadata}
    flags = [f"--{name}={value if isinstance(value, str) else show(value)}" for name, value in values.items()]
    return shlex.join(["python", sys.argv[0], *flags])
