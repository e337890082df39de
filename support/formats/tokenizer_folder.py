"""What a model's folder says about its tokenizer. Where it says one thing twice, we take what transformers takes."""

import json
from pathlib import Path
from typing import Any

from support.formats.hub import check_present, download
from tokenizer import (
    SETTINGS_FILES,
    TOKENIZER_FILES,
    ByteTokenizer,
    JsonTokenizer,
    SentencePiece,
    Tokenizer,
    explained,
    from_content,
)

MARKERS = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|im_start|>", "<|im_end|>")

Settings = dict[str, Any]


def open_folder(source: str | Path) -> Tokenizer:
    """`source` is a folder, a tokenizer file in one, or a hub name."""
    path = Path(source).expanduser()
    if isinstance(source, str) and not path.exists() and path.suffix not in (".json", ".model"):
        path = download("openai-community/gpt2" if source == "gpt2" else source, "", TOKENIZER_FILES + SETTINGS_FILES)
    found = [file for file in (path, *(path / name for name in TOKENIZER_FILES)) if file.is_file()]
    if not found:
        raise FileNotFoundError(f"{source}: no tokenizer here; give `bytes`, a file, a model's folder or a hub name")
    file, *others = found
    check_present(file)
    others += [file.with_name(name) for name in SETTINGS_FILES]
    with explained(f"{file}: cannot use this tokenizer"):
        tokenizer = from_content(file.read_bytes())
        _apply(tokenizer, {other.name: other.read_bytes() for other in others if other.is_file()})
    return tokenizer


def _apply(tokenizer: Tokenizer, files: dict[str, bytes]) -> None:
    settings = _settings_in(files, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # which took the place of these two files
        settings |= _settings_in(files, "special_tokens_map.json")
        listed = _settings_in(files, "added_tokens.json").items()
        taken = tokenizer.names if isinstance(tokenizer, JsonTokenizer) else {}
        new = {i: name for name, i in listed if name not in tokenizer.added and i not in taken}
        settings["added_tokens_decoder"] = {i: {"content": name, "normalized": True} for i, name in new.items()}
    model_config = _settings_in(files, "config.json")
    generation = _settings_in(files, "generation_config.json") if "generation_config.json" in files else model_config
    declared = generation.get("eos_token_id")
    stop_ids = declared if isinstance(declared, list) else [] if declared is None else [declared]
    if not all(type(i) is int for i in stop_ids):
        raise ValueError("eos_token_id in its generation_config.json or config.json must be an id, or a list of ids")

    files.pop("config.json", None)
    if isinstance(tokenizer, ByteTokenizer) or not files.get("tokenizer.model", b"").startswith(b"\n"):
        files.pop("tokenizer.model", None)  # beside a tokenizer.json, only a real SentencePiece model says more
    tokenizer.files = files | tokenizer.files
    tokenizer.chat_template = files.get("chat_template.jinja", b"").decode("utf-8-sig") or _template_in(settings)
    _add_tokens(tokenizer, settings)
    roles = {key: name_in(value) for key, value in settings.items() if key.endswith("_token")}
    for name in (*roles.values(), *_other_controls(tokenizer, settings, stop_ids)):
        tokenizer.make_control(name)
    _choose_space_scheme(tokenizer, settings, model_config)

    if isinstance(tokenizer, SentencePiece) and settings.get("add_bos_token") is False:
        tokenizer.bos_id = None
    if "tokenizer.model" in files and "</s>" in tokenizer.added:
        tokenizer.eos_id = tokenizer.added["</s>"]["id"]  # SentencePiece ended documents so, whatever was added later
    tokenizer.finish({role: name for role, name in roles.items() if name in tokenizer.added}, stop_ids)
    if tokenizer.bos_id is None and "bos_token" in roles and roles["bos_token"] not in tokenizer.added:
        tokenizer.roles.pop("bos_token", None)  # the folder says that there is none


def _settings_in(files: dict[str, bytes], name: str) -> Settings:
    try:
        return {**json.loads(files.get(name, b"{}"))}
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"the {name} beside it is not a JSON object") from None


def name_in(setting: Any) -> str:
    """A settings file gives a token as its name, or as an object. Anything else names no token."""
    name = setting.get("content") if isinstance(setting, dict) else setting
    return name if isinstance(name, str) else ""


def _template_in(settings: Settings) -> str:
    template = settings.get("chat_template") or ""
    if isinstance(template, list):  # a model may have further templates, such as one for tools
        template = {entry.get("name"): entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default", next(iter(template.values())))
    if not isinstance(template, str):
        raise ValueError("the chat_template in its tokenizer_config.json must be text")
    return template


def _add_tokens(tokenizer: Tokenizer, settings: Settings) -> None:
    declared = {int(i): token for i, token in (settings["added_tokens_decoder"] or {}).items() if token["content"]}
    runs_as_it_is = settings.get("tokenizer_class") in (None, "PreTrainedTokenizerFast", "TokenizersBackend")
    for i, token in sorted(declared.items()):
        name = token["content"]
        if 0 <= i < tokenizer.vocab_size and name not in tokenizer.added and name not in tokenizer.vocabulary:
            old_name = tokenizer.names.get(i, "")
            if not old_name and tokenizer.pieces[i]:
                raise ValueError(f"its added token {name!r} has id {i}, which stands for {tokenizer.pieces[i]!r}")
            if isinstance(tokenizer, JsonTokenizer) and (runs_as_it_is or old_name in tokenizer.vocabulary):
                i = tokenizer.vocab_size  # the name in tokenizer.json keeps its id
            else:  # fine-tunes give new names to reserved tokens
                _remove(tokenizer, old_name)
                tokenizer.pieces[i] = b""
                if tokenizer.vocabulary.pop(old_name, None) is not None:
                    tokenizer.vocabulary[name] = i
        tokenizer.add_token(name, i, token)


def _other_controls(tokenizer: Tokenizer, settings: Settings, stop_ids: list[int]) -> list[str]:
    """The tokens that the settings list as special, and those with which the template opens or closes a turn."""
    controls: list[str] = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        controls += map(name_in, listed.values() if isinstance(listed, dict) else listed)
    markers = [*MARKERS, *map(tokenizer.names.get, stop_ids)]
    return controls + [name for name in tokenizer.added if name in markers and name in tokenizer.chat_template]


def _choose_space_scheme(tokenizer: Tokenizer, settings: Settings, model_config: Settings) -> None:
    """SentencePiece puts a space before every text. transformers' LlamaTokenizer has a rule of its own for that."""
    names_llama_class = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    uses_llama_class = names_llama_class and model_config.get("model_type") != "mistral"
    scheme = "always" if settings.get("legacy") else "first"
    if uses_llama_class and settings.get("add_prefix_space") is False:
        scheme = "never"
    if isinstance(tokenizer, JsonTokenizer) and uses_llama_class and not tokenizer.is_byte_level:
        tokenizer.space_scheme = scheme  # that class keeps only the vocabulary and the merges of the file
        tokenizer.replaced_steps = {"normalizer": None, "pre_tokenizer": metaspace(scheme)}
    elif isinstance(tokenizer, SentencePiece) and tokenizer.adds_space:
        # A base model was trained by SentencePiece's rule. A template or added tokens came later, in transformers.
        is_tuned = tokenizer.chat_template or len(tokenizer.added) > len(tokenizer.special)
        if is_tuned and (uses_llama_class or settings.get("legacy") is False):
            tokenizer.space_scheme = scheme
            tokenizer.adds_space = scheme != "never"
    tokenizer.forget_derived()


def metaspace(space_scheme: str) -> dict[str, Any]:
    """The step of a tokenizer.json that writes a space as ▁, and puts one before a text."""
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": space_scheme, "split": False}


def fit_to(tokenizer: Tokenizer, rows: int) -> None:
    if tokenizer.vocab_size <= rows:
        return
    extra = {i: name for i, name in tokenizer.names.items() if i >= rows and name not in tokenizer.vocabulary}
    sizes = f"the tokenizer has {tokenizer.vocab_size} tokens, but the model only {rows}"
    if len(extra) < tokenizer.vocab_size - rows:
        raise ValueError(sizes)
    for i, name in extra.items():
        if i in (tokenizer.bos_id, *tokenizer.stop_ids) or name in tokenizer.chat_template:
            raise ValueError(f"{sizes}, and {name!r} is needed; give the model a row for it")
    for name in extra.values():
        _remove(tokenizer, name)
    del tokenizer.pieces[rows:]


def _remove(tokenizer: Tokenizer, name: str) -> None:
    tokenizer.added.pop(name, None)
    tokenizer.special.pop(name, None)
    tokenizer.roles = {role: other for role, other in tokenizer.roles.items() if other != name}
    tokenizer.forget_derived()
