"""What a way to train tells the rest of a run, and its flags. `Method` in train.py adds the step to this."""

import argparse
import shlex
import sys
from dataclasses import asdict, dataclass, fields
from typing import ClassVar, TypeVar, get_type_hints

from config import Config, Settings, parse
from optim import Sophia, optimizer_class
from support.running.messages import UserError, command


@dataclass
class MethodSettings:
    """Each field of a subclass is a flag, and is declared with config.key."""

    name: ClassVar[str] = "next-token prediction"
    answer_fields: ClassVar[tuple[str, ...]] = ()  # if a row has several answers: each becomes a sequence of the batch
    lr_factor: ClassVar[float] = 1.0  # times the automatic learning rate

    def __post_init__(self) -> None:
        self.command = command("train")  # what starts it, for advice

    def check(self, config: Config) -> None:
        """Refuse what cannot work, before any work."""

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
    types = get_type_hints(method_class)
    for flag in fields(method_class):
        rules = flag.metadata
        text = f"{rules['help']} [{rules['default']}]"
        parser.add_argument(f"--{flag.name}", type=types[flag.name], default=rules["default"], help=text)
    own, others = parser.parse_known_args()
    for flag in fields(method_class):
        value, least, below = vars(own)[flag.name], flag.metadata["least"], flag.metadata["below"]
        if isinstance(value, int | float) and not least <= value < below:
            raise UserError(f"--{flag.name} must be at least {least} and below {below}, not {value}")
    if not others:
        parser.parse_args(["--help"])

    config = parse(others, unnamed=method_class.name.lower())
    if config.train.dry_run:
        raise UserError(f"train.dry_run estimates train.py alone, and not {method_class.name}")
    method = method_class(**vars(own))
    method.command = shlex.join(["python", sys.argv[0], *(f"--{name}={value}" for name, value in vars(own).items())])
    return config, method
