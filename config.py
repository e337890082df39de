"""From a TOML file and a command line to a Config. config_keys.py has the keys, and config_rules.py the rules."""

import json
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from support.reading.files import decode_text
from support.running.config_keys import KEYS, VERSION, Config, explain, nearest, show
from support.running.messages import Mistake, command, say

SHIPPED = Path(__file__).parent / "configs"
SYNONYMS = {"float32": "fp32", "bfloat16": "bf16"}
# Of two keys that stand for each other, one that is typed on the command line replaces the one in the file.
RIVALS = [
    ("train.steps", "train.epochs"),
    ("train.steps", "train.tokens"),
    ("train.epochs", "train.tokens"),
    ("data.val", "data.val_fraction"),
    ("model.init", "model.preset"),
    ("privacy.epsilon", "privacy.noise_multiplier"),
]
MAX_BYTES = 8 * 2**20  # room for a list of 100,000 files
# tomllib needs memory by the square of a dotted key's parts, so one of over 32 is refused before it is parsed.
TOO_DEEP = re.compile(r"""(?m)(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){32}""")


def parse(arguments: list[str]) -> Config:
    """The defaults, changed by the file after --config, changed by each --section.key VALUE."""
    if not arguments or {"-h", "--help"} & set(arguments):
        print(help_text())
        sys.exit(0)
    typed = _split_flags(arguments)
    path = Path(typed.pop("config", [""])[0])
    config = _from_file(path) if path.name else Config()
    if "model.init" in typed and typed["model.init"] != [config.model.init]:
        config.model.revision = ""  # the file's belongs to the file's model
    for name, values in typed.items():
        _set(config, name, values[0] if len(values) == 1 else values, "command line", is_typed=True)
    for mine, other in [*RIVALS, *map(reversed, RIVALS)]:
        if mine in typed and other not in typed and config.flat()[mine]:
            section, short = other.split(".")
            setattr(getattr(config, section), short, Config().flat()[other])
    names = [path.name.removesuffix(".toml") or "run"]
    names += [re.sub(r"[^\w-]+", "", Path(source).name.split(".")[0]) for source in typed.get("data.train", [])[:1]]
    config.train.out_dir = config.train.out_dir or f"runs/{'-'.join(filter(None, names))}"
    return config


def help_text() -> str:
    names = ", ".join(sorted(path.stem for path in SHIPPED.glob("*.toml")))
    lines = [f"usage: {command('train')} --config FILE.toml [--section.key VALUE ...]"]
    lines += [f"FILE may also be the name of a shipped config: {names}", ""]
    lines += [f"  {f'--{name} {show(default)}':<41} {explain(name)}" for name, default in Config().flat().items()]
    return "\n".join(lines)


def _split_flags(arguments: list[str]) -> dict[str, list[str]]:
    """Each flag's name, and the values that follow it."""
    typed: dict[str, list[str]] = {}
    for argument in arguments:
        if flag := re.fullmatch(r"--([\w.-]+)(?:=(.*))?", argument, re.DOTALL):
            name = flag[1].replace("-", "_")
            if name in typed and name in KEYS and "list[str]" in str(KEYS[name].type):
                say(f"note: --{name} is typed twice, so {' '.join(typed[name])} is left out; one flag takes several")
            values = typed[name] = [] if flag[2] is None else [flag[2]]
        elif typed:
            values.append(argument)
        else:
            raise Mistake(f"{argument}: expected --config FILE or --section.key VALUE")
    for name, values in typed.items():
        if (name == "config" and len(values) != 1) or (name in KEYS and not values):
            is_bool = name in KEYS and "bool" in str(KEYS[name].type)
            raise Mistake(f"--{name} needs one value{' (true or false)' if is_bool else ''}")
    return typed


def _from_file(path: Path) -> Config:
    if not path.is_file() and str(path) == path.name:
        path = next((file for file in SHIPPED.glob("*.toml") if path.name in (file.name, file.stem)), path)
    config = Config()
    for name, value in _read_toml(path):
        _set(config, name, value, str(path), is_typed=False)
    for sources in (config.data.train, config.data.val):  # a config may bring its data, in a file beside it
        for i, source in enumerate(sources):
            if not os.path.exists(source) and os.path.isfile(path.parent / source):
                sources[i] = str(path.parent / source)
    template = config.data.chat_template
    if template and not os.path.exists(template) and os.path.isfile(path.parent / template):
        config.data.chat_template = str(path.parent / template)
    if _is_in_moved_run(path, config):
        config.train.out_dir = str(path.parent)
    return config


def _is_in_moved_run(path: Path, config: Config) -> bool:
    """Whether this is a run's own config.toml, whose out_dir still names the folder that it was copied from."""
    if path.name != "config.toml" or config.folder.resolve() == path.parent.resolve():
        return False
    for manifest in path.parent.glob("checkpoints/step_*/checkpoint.json"):
        with suppress(ValueError, LookupError, TypeError):
            if json.loads(manifest.read_bytes())["settings"]["train.out_dir"] == config.train.out_dir:
                return True
    return False


def _read_toml(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        known = [*map(str, path.parent.glob("*.toml")), *(shipped.stem for shipped in SHIPPED.glob("*.toml"))]
        raise FileNotFoundError(f"{path}: no such config{nearest(str(path), known, is_key=False)}") from None
    if len(content) > MAX_BYTES:
        raise Mistake(f"{path} is over {MAX_BYTES // 2**20} MB, the limit for a config; is it a data file?")
    text = decode_text(content, path)
    if TOO_DEEP.search(text):
        raise Mistake(f"{path}: a key nests over 32 levels deep, which is the limit; ours are section.key")
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise Mistake(f"{path}: its values nest too deep; none of ours is more than a list") from None
    except ValueError as error:
        raise Mistake(f"{path} is not valid TOML: {error}") from None
    if document.pop("version", VERSION) not in range(1, VERSION + 1):
        raise Mistake(f"{path}: this flatllama reads configs up to version {VERSION}; upgrade it")
    for section, keys in document.items():
        if isinstance(keys, dict):
            yield from ((f"{section}.{name}", value) for name, value in keys.items())
        else:
            yield section, keys


def _set(config: Config, name: str, value: Any, where: str, is_typed: bool) -> None:
    if name not in KEYS:
        raise Mistake(f"{where}: there is no key {name:.80}{nearest(name[:80], KEYS) or '; --help lists them'}")
    kind = KEYS[name].type
    rules = KEYS[name].metadata
    try:
        value = _convert(value, kind, is_typed)
    except (TypeError, ValueError, OverflowError):
        raise Mistake(f"{where}: {name} must be {_in_words(kind)}, not {value!r:.60}") from None
    if rules["choices"] and value is not None:
        value = SYNONYMS.get(value, value)
        if value not in rules["choices"]:
            known = ", ".join(rules["choices"])
            raise Mistake(f"{where}: {name} is one of {known}, not {value!r}{nearest(value, rules['choices'])}")
    for item in value if isinstance(value, list) else [value]:
        if type(item) in (int, float) and not (rules["least"] <= item < rules["below"] and abs(item) < 2**63):
            upper = f" and below {rules['below']}" if rules["below"] < 2**63 else ", and finite"
            raise Mistake(f"{where}: {name} must be at least {rules['least']}{upper}, not {item}")
        if isinstance(item, str) and "\0" in item:
            raise Mistake(f"{where}: {name} holds a zero byte")
    section, _, short = name.partition(".")
    setattr(getattr(config, section), short, value)


def _in_words(kind: Any) -> str:
    words = {
        "list[str]": "a list of texts",
        "list[float]": "a list of numbers",
        "bool": "true or false",
        "float": "a number",
        "int": "a whole number",
        "str": "one text",
    }
    return next((text for word, text in words.items() if word in str(kind)), str(kind))


def _convert(value: Any, kind: Any, is_typed: bool) -> Any:
    """`value` as a `kind`, or a TypeError. Text that was typed on the command line is parsed first."""
    is_typed_text = is_typed and isinstance(value, str)
    if isinstance(kind, UnionType):
        if value == "auto" and NoneType in get_args(kind):
            return None
        for option in get_args(kind):
            with suppress(TypeError, ValueError):
                return _convert(value, option, is_typed)
        raise TypeError
    if get_origin(kind) is list:
        if is_typed_text and re.fullmatch(r'\[\s*(".*"|[\d.,\se-]*)\s*\]', value):
            return _convert(json.loads(value), kind, is_typed=False)
        if is_typed_text and get_args(kind) == (float,):
            value = value.split(",")
        items = value if isinstance(value, list) else [value]
        return [_convert(item, get_args(kind)[0], is_typed) for item in items if item != ""]
    if is_typed_text and kind is not str:
        value = _typed_scalar(value)
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value > 1 and value.is_integer():  # such as 1e5
        return int(value)
    if type(value) is not kind:
        raise TypeError
    return value


def _typed_scalar(text: str) -> bool | int | float:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return int(text) if re.fullmatch(r"-?[\d_]+", text) else float(text)
