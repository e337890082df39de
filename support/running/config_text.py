"""Settings as text: reading and writing a config file, and checking a value against its key."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import Field
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from support.reading.files import decode_text
from support.reading.kinds import HEADER
from support.running.messages import Mistake

VERSION = 1
MAX_BYTES = 8 * 2**20  # room for a list of 100,000 files
# tomllib needs memory by the square of a dotted key's parts, so one of over 32 is refused before it is parsed.
TOO_DEEP = re.compile(r"""(?m)(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){32}""")
SYNONYMS = {"float32": "fp32", "bfloat16": "bf16"}
KINDS_IN_WORDS = {
    "list[str]": "a list of texts",
    "list[float]": "a list of numbers",
    "bool": "true or false",
    "float": "a number",
    "int": "a whole number",
    "str": "one text",
}


def read_config(path: Path) -> dict[str, Any]:
    """Each section.key of a TOML file, with its value."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise Mistake(f"{path} is over {MAX_BYTES // 2**20} MB, the limit for a config; is it a data file?")
    text = decode_text(content, path)
    if TOO_DEEP.search(text):
        raise Mistake(f"{path}: a key nests over 32 levels deep, which is the limit; ours are section.key")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise Mistake(f"{path} is not valid TOML: {error}") from None
    if document.pop("version", VERSION) not in range(1, VERSION + 1):
        raise Mistake(f"{path}: this flatllama reads configs up to version {VERSION}; upgrade it")

    settings = {}
    for section, keys in document.items():
        is_table = isinstance(keys, dict)
        settings |= {f"{section}.{name}": value for name, value in keys.items()} if is_table else {section: keys}
    if text.startswith(HEADER) and path.name == "config.toml":  # a run's own, wherever that has been copied or moved
        settings["train.out_dir"] = str(path.parent)
    is_chosen = {name for name, value in settings.items() if settings.get(f"auto.{name}") == value}
    return {name: value for name, value in settings.items() if name not in is_chosen and not name.startswith("auto.")}


def as_toml(settings: dict[str, Any], on_auto: Iterable[str]) -> str:
    """A run's config.toml. It repeats what `auto` chose in a last table, so that a branch can choose anew."""
    tables: dict[str, list[str]] = {}
    for name, value in settings.items():
        section, short = name.split(".")
        if value is not None:
            tables.setdefault(section, []).append(f"{short} = {show(value)}\n")
    tables["auto"] = ["# These were chosen, and not typed. Change a value above, and it counts as typed.\n"]
    tables["auto"] += [f'"{name}" = {show(settings[name])}\n' for name in on_auto if settings[name] is not None]
    return f"{HEADER}\nversion = {VERSION}\n" + "".join(f"\n[{name}]\n{''.join(rows)}" for name, rows in tables.items())


def show(value: Any) -> str:
    return "auto" if value is None else json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def explain(key: Field) -> str:
    choices = key.metadata["choices"]
    return key.metadata["help"] + (f" ({', '.join(choices)})" if choices else "")


def nearest(word: str, known: Iterable[str], is_key: bool = True) -> str:
    """A suggestion for a mistyped name. The right key in the wrong section counts as close."""
    same_key = [name for name in known if is_key and name.rpartition(".")[2] == word.rpartition(".")[2]]
    matches = difflib.get_close_matches(word, same_key or list(known), n=1, cutoff=0 if same_key else 0.5)
    return f"; did you mean {matches[0]}?" if matches else ""


def checked(keys: dict[str, Field], name: str, value: Any, where: object, is_typed: bool = False) -> Any:
    """`value` as the key `name` takes it. If it `is_typed`, it is a list of words from the command line."""
    if name not in keys:
        raise Mistake(f"{where}: there is no key {name:.80}{nearest(name[:80], keys) or '; --help lists them'}")
    kind = keys[name].type
    rules = keys[name].metadata
    wanted = next((text for word, text in KINDS_IN_WORDS.items() if word in str(kind)), str(kind))
    if is_typed and not value:
        raise Mistake(f"--{name} needs one value: {wanted}")
    value = value[0] if is_typed and len(value) == 1 else value
    try:
        value = _convert(value, kind, is_typed)
    except (TypeError, ValueError, OverflowError):
        raise Mistake(f"{where}: {name} must be {wanted}, not {value!r:.60}") from None
    if rules["choices"] and value is not None:
        value = SYNONYMS.get(value, value)
        if value not in rules["choices"]:
            known = ", ".join(rules["choices"])
            raise Mistake(f"{where}: {name} is one of {known}, not {value!r}{nearest(value, rules['choices'])}")
    for item in value if isinstance(value, list) else [value]:
        if type(item) in (int, float) and not (rules["least"] <= item < rules["below"] and abs(item) < 2**63):
            upper = f" and below {rules['below']}" if rules["below"] < 2**63 else ", and finite"
            raise Mistake(f"{where}: {name} must be at least {rules['least']}{upper}, not {item}")
        if isinstance(item, str) and re.search("[\0\ud800-\udfff]", item):  # config.toml could not hold it
            raise Mistake(f"{where}: {name} holds a zero byte, or bytes that are not UTF-8: {item:.200}")
    return value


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
    if is_typed_text and kind is bool:
        value = {"true": True, "false": False}.get(value.lower())
    elif is_typed_text and kind is not str:
        value = int(value) if re.fullmatch(r"-?[\d_]+", value) else float(value)
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value > 1 and value.is_integer():  # such as 1e5
        return int(value)
    if type(value) is not kind:
        raise TypeError
    return value
