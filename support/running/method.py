"""What a way to train tells the rest of a run, and its flags. `Method` in train.py adds the step to this."""

import argparse
import shlex
import sys
from dataclasses import asdict, dataclass, fields
from typing import ClassVar, TypeVar

from config import Config, Settings, checked_value, explain, parse, show
from optim import Sophia, optimizer_class
from support.running.messages import UserError, command


@dataclass
class MethodSettings:
    """A subclass that is a dataclass gets a flag for each field that it declares with config.key."""

    answer_fields: ClassVar[tuple[str, ...]] = ()  # if a row has several answers: each becomes a sequence of the batch
    lr_factor: ClassVar[float] = 1.0  # times the automatic learning rate

    def __post_init__(self) -> None:
        self.command = command("train")  # what starts it, for advice

    def check(self, config: Config) -> None:
        """Before any work: refuse what cannot work, and settle any flag that depends on the config."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def identity(self) -> Settings:
        """A run resumes only with the same."""
        return {"method": self.name} | {f"--{name}": value for name, value in asdict(self).items()}


def check_post_training(method: MethodSettings, config: Config) -> None:
    """For a method that goes on from a trained model, with another loss than the cross-entropy."""
    if not config.model.init:
        raise UserError(f"{method.name} goes on from a fine-tuned model; set model.init")
    if config.optim.name and issubclass(optimizer_class(config.optim.name), Sophia):
        raise UserError(f"{method.name} cannot be combined with sophia, whose curvature is the cross-entropy's")


AnyMethod = TypeVar("AnyMethod", bound=MethodSettings)


def parse_flags(method_class: type[AnyMethod]) -> tuple[Config, AnyMethod]:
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
    values = {name: checked_value(name, keys[name], typed[name], "command line", is_typed=True) for name in typed}
    method = method_class(**values)
    method.command = shlex.join(["python", sys.argv[0], *(f"--{name}={word}" for name, word in typed.items())])

    config = parse(others or ["--config="], unnamed=method.name.lower())
    if config.train.dry_run:
        raise UserError(f"train.dry_run estimates train.py alone, and not {method.name}")
    return config, method
