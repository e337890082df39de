"""What a model's folder says about its tokenizer. Where it says one thing twice, we take what transformers takes."""

import json
from pathlib import Path
from typing import Any

from support.formats.hub import download
from tokenizer import SETTINGS_FILES, TOKENIZER_FILES, JsonTokenizer, SentencePiece, Tokenizer, explained, from_content

MARKERS = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|im_start|>", "<|im_end|>")


def open_folder(source: str | Path) -> Tokenizer:
    path = Path(source).expanduser()
    if isinstance(source, str) and not path.exists() and path.suffix not in (".json", ".model"):
        path = download("openai-community/gpt2" if source == "gpt2" else source, "", TOKENIZER_FILES + SETTINGS_FILES)
    found = [file for file in (path, *(path / name for name in TOKENIZER_FILES)) if file.is_file()]
    if not found:
        raise FileNotFoundError(f"{source}: no tokenizer here; give `bytes`, a file, a model's folder or a hub name")
    others = found[1:] + [found[0].with_name(name) for name in SETTINGS_FILES]
    with explained(f"{found[0]}: cannot use this tokenizer"):
        tokenizer = from_content(found[0].read_bytes())
        _apply(tokenizer, {other.name: other.read_bytes() for other in others if other.is_file()})
    return tokenizer


def _apply(tokenizer: Tokenizer, files: dict[str, bytes]) -> None:
    def read(name: str) -> dict[str, Any]:
        with explained(f"the {name} beside it"):
            return {**json.loads(files.get(name, b"{}"))}

    settings = read("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # which took the place of these two files
        settings |= read("special_tokens_map.json")
        taken = tokenizer.names if isinstance(tokenizer, JsonTokenizer) else {}
        new = {i: k for k, i in read("added_tokens.json").items() if k not in tokenizer.added and i not in taken}
        settings["added_tokens_decoder"] = {i: {"content": name, "normalized": True} for i, name in new.items()}
    ends = read("generation_config.json" if "generation_config.json" in files else "config.json").get("eos_token_id")
    stop_ids = [int(i) for i in (ends if isinstance(ends, list) else [ends]) if i is not None]
    # Beside a tokenizer.json, only a real SentencePiece model says more. `bytes` has no files of its own.
    if not tokenizer.files or not files.get("tokenizer.model", b"").startswith(b"\n"):
        files.pop("tokenizer.model", None)
    tokenizer.files = {name: content for name, content in files.items() if name != "config.json"} | tokenizer.files

    template = files.get("chat_template.jinja", b"").decode("utf-8-sig") or settings.get("chat_template") or ""
    if not isinstance(template, str):  # a model may have further templates, such as one for tools
        named = template if isinstance(template, dict) else {entry.get("name"): entry["template"] for entry in template}
        template = named.get("default", next(iter(named.values())))
    tokenizer.chat_template = "" + template  # which fails unless it is text

    _add_tokens(tokenizer, settings)
    roles = {key: _name_in(value) for key, value in settings.items() if key.endswith("_token")}
    lists = [settings.get(key) or [] for key in ("additional_special_tokens", "extra_special_tokens")]
    listed = [_name_in(entry) for each in lists for entry in (each.values() if isinstance(each, dict) else each)]
    markers = [name for name in (*MARKERS, *map(tokenizer.names.get, stop_ids)) if name in tokenizer.added]
    for name in (*roles.values(), *listed, *(name for name in markers if name in tokenizer.chat_template)):
        tokenizer.make_control(name)
    _choose_space_scheme(tokenizer, settings, read("config.json").get("model_type"))

    if isinstance(tokenizer, SentencePiece) and settings.get("add_bos_token") is False:
        tokenizer.bos_id = None
    if "tokenizer.model" in files and "</s>" in tokenizer.added:
        tokenizer.eos_id = tokenizer.added["</s>"]["id"]  # SentencePiece ended documents so, whatever was added later
    tokenizer.finish({role: name for role, name in roles.items() if name in tokenizer.added}, stop_ids)
    if tokenizer.bos_id is None and "bos_token" in roles and roles["bos_token"] not in tokenizer.added:
        tokenizer.roles.pop("bos_token", None)  # the folder says that there is none


def _name_in(setting: Any) -> str:
    name = setting.get("content") if isinstance(setting, dict) else setting  # a token is a name, or an object
    return name if isinstance(name, str) else ""


def _add_tokens(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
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
                tokenizer.remove_token(i)
                if tokenizer.vocabulary.pop(old_name, None) is not None:
                    tokenizer.vocabulary[name] = i
        tokenizer.add_token(name, i, token)


def _choose_space_scheme(tokenizer: Tokenizer, settings: dict[str, Any], model_type: Any) -> None:
    """SentencePiece puts a space before every text. transformers' LlamaTokenizer has a rule of its own for that."""
    uses_llama_class = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer") and model_type != "mistral"
    scheme = "always" if settings.get("legacy") else "first"
    if uses_llama_class and settings.get("add_prefix_space") is False:
        scheme = "never"
    # A base model was trained by SentencePiece's rule. A template or added tokens came later, in transformers.
    is_tuned = tokenizer.chat_template or len(tokenizer.added) > len(tokenizer.special)
    if isinstance(tokenizer, JsonTokenizer) and uses_llama_class and not tokenizer.is_byte_level:
        tokenizer.space_scheme = scheme  # that class keeps only the vocabulary and the merges of the file
        tokenizer.replaced_steps = {"normalizer": None, "pre_tokenizer": metaspace(scheme)}
    elif tokenizer.adds_space and is_tuned and (uses_llama_class or settings.get("legacy") is False):
        tokenizer.space_scheme = scheme
        tokenizer.adds_space = scheme != "never"


def metaspace(space_scheme: str) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": space_scheme, "split": False}
