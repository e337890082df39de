"""A tokenizer as the files of a Hugging Face folder, which transformers and llama.cpp read to the same ids."""

import base64
import json
from collections import defaultdict
from typing import Any

from support.reading.chat import template_of
from support.running.messages import Mistake
from tokenizer import (
    BYTE_TO_CHAR,
    LLAMA3_SPLIT,
    ByteTokenizer,
    JsonTokenizer,
    SentencePiece,
    Tokenizer,
    any_of,
    metaspace,
    name_in,
)


def as_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode()


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """File name -> content. What the tokenizer came with is kept, except where it would give other ids than ours."""
    files = dict(tokenizer.files)
    spec = tokenizer.spec() if isinstance(tokenizer, JsonTokenizer) else _tokenizer_json(tokenizer)
    if "merges" in spec["model"]:
        spec["model"].setdefault("type", "BPE")  # GPT-2's file is older than this field, which llama.cpp needs
    if spec != json.loads(files.get("tokenizer.json", b"{}")):
        files["tokenizer.json"] = json.dumps(spec, ensure_ascii=False).encode()
    if isinstance(tokenizer, ByteTokenizer):
        files["tokenizer.model"] = _bytes_as_sentencepiece()
    elif not files.get("tokenizer.model", b"").startswith(b"\n"):
        files.pop("tokenizer.model", None)  # other tools take a file of that name for SentencePiece

    settings = _settings(tokenizer)
    files["tokenizer_config.json"] = as_json(settings)
    if "chat_template.jinja" in files:
        files["chat_template.jinja"] = template_of(tokenizer).encode()
    if "special_tokens_map.json" in files:
        listed = {key: value for key, value in settings.items() if key == "additional_special_tokens"}
        files["special_tokens_map.json"] = as_json(tokenizer.roles | listed)
    if "added_tokens.json" in files:
        later = {name: token["id"] for name, token in tokenizer.added.items() if name not in tokenizer.vocabulary}
        files["added_tokens.json"] = as_json(later)

    generation = json.loads(files.get("generation_config.json", b"{}"))
    for key, default in (("bos_token_id", tokenizer.start_id), ("pad_token_id", tokenizer.eos_id)):
        if generation.get(key) not in range(tokenizer.vocab_size):
            generation[key] = default
    if tokenizer.bos_id is not None:
        generation["bos_token_id"] = tokenizer.bos_id
    generation["eos_token_id"] = sorted(tokenizer.stop_ids)
    files["generation_config.json"] = as_json(generation)
    return files


def _settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """The tokenizer_config.json."""
    settings = {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
    settings |= json.loads(tokenizer.files.get("tokenizer_config.json", b"{}"))
    # Any other class would rebuild the tokenizer.json in its own way. This one runs it as it is.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings.pop("auto_map", None)
    settings["add_bos_token"] = tokenizer.bos_id is not None
    settings["add_prefix_space"] = tokenizer.adds_space  # for llama.cpp

    # transformers makes a new token of any name that it does not know, and the model has no row for that.
    settings = {key: value for key, value in settings.items() if not key.endswith("_token") or type(value) is bool}
    settings |= {"bos_token": None} | tokenizer.roles
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key)
        if isinstance(listed, list):
            settings[key] = [name_in(token) for token in listed if name_in(token) in tokenizer.added]
        elif isinstance(listed, dict):
            settings[key] = {
                role: name_in(token) for role, token in listed.items() if name_in(token) in tokenizer.added
            }
    settings["added_tokens_decoder"] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"} for token in _added(tokenizer)
    }

    template = template_of(tokenizer)
    others = settings.get("chat_template")
    if isinstance(others, list):  # a model may have further templates, such as one for tools
        others = [entry for entry in others if entry.get("name") != "default"]
        settings["chat_template"] = [{"name": "default", "template": template}, *others]
    else:
        settings["chat_template"] = template
    return settings


def _added(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    tokens = sorted(tokenizer.added.values(), key=lambda token: token["id"])
    if isinstance(tokenizer, JsonTokenizer):
        return tokens
    return [token | {"normalized": False} for token in tokens]  # the other kinds find them in the text as it comes


# A tokenizer.json for a tokenizer that came without one.


def _tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    spec = _sentencepiece(tokenizer) if isinstance(tokenizer, SentencePiece) else _byte_pairs(tokenizer)
    spec["added_tokens"] = _added(tokenizer)
    if tokenizer.bos_id is not None:
        bos = next(name for name, token in tokenizer.added.items() if token["id"] == tokenizer.bos_id)
        opening = {"SpecialToken": {"id": bos, "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [opening, first],
            "pair": [opening, first, opening, second],
            "special_tokens": {bos: {"id": bos, "ids": [tokenizer.bos_id], "tokens": [bos]}},
        }
    return {"version": "1.0", **spec}


def _merges(tokens: list[str]) -> list[list[str]]:
    """tiktoken and SentencePiece join any two pieces that make a token, so list every such pair, best token first."""
    known = set(tokens)
    pairs = ([token[:i], token[i:]] for token in tokens for i in range(1, len(token)))
    return [pair for pair in pairs if pair[0] in known and pair[1] in known]


def _byte_pairs(tokenizer: Tokenizer) -> dict[str, Any]:
    added_ids = {token["id"] for token in tokenizer.added.values()}
    vocab = {}
    for i, piece in enumerate(tokenizer.pieces):
        if i not in added_ids:
            vocab[piece.decode("latin-1").translate(BYTE_TO_CHAR)] = i
    pattern = getattr(tokenizer, "split_pattern", LLAMA3_SPLIT)
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": _merges(list(vocab)), "ignore_merges": True},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
    }


# SentencePiece keeps its model as a protobuf, and has no call that tells these things. The numbers are its schema's.
PIECES, TRAINER, NORMALIZER = 1, 2, 3  # fields of the model
NAME, KIND = 1, 3  # of a piece
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6  # kinds of piece
MODEL_TYPE, BYTE_FALLBACK = 3, 35  # of the trainer
BPE = 2  # a model type
CHARACTER_TABLE, ADDS_SPACE, REMOVES_SPACES = 2, 3, 4  # of the normalizer
_DAMAGED = "tokenizer.model is damaged; get that file again, or name another in data.tokenizer"


def _sentencepiece(tokenizer: SentencePiece) -> dict[str, Any]:
    try:
        fields = _read_protobuf(tokenizer.files["tokenizer.model"])
        trainer = _read_protobuf(b"".join(fields[TRAINER]))
        normalizer = _read_protobuf(b"".join(fields[NORMALIZER]))
        kinds = [(_read_protobuf(piece)[KIND] or [NORMAL])[-1] for piece in fields[PIECES]]
    except (IndexError, TypeError):
        raise Mistake(_DAMAGED) from None
    names = sorted(tokenizer.vocabulary, key=tokenizer.vocabulary.__getitem__)
    if len(names) != len(kinds):  # SentencePiece passes over what it cannot read, and every later id shifts
        raise Mistake(_DAMAGED)
    scores = [tokenizer.model.get_score(i) for i in range(len(names))]
    unknown_id = tokenizer.model.unk_id()

    model: dict[str, Any] = {"byte_fallback": BYTE in kinds}
    pre_tokenizers = [metaspace(tokenizer.space_scheme)] if tokenizer.space_scheme else []
    if trainer[MODEL_TYPE] == [BPE]:
        best_first = sorted(range(len(names)), key=lambda i: -scores[i])
        merges = _merges([names[i] for i in best_first if kinds[i] == NORMAL])
        model |= {"type": "BPE", "vocab": tokenizer.vocabulary, "merges": merges}
        model |= {"unk_token": names[unknown_id], "fuse_unk": True}
        user_defined = [name for name, kind in zip(names, kinds, strict=True) if kind == USER_DEFINED]
        if user_defined:  # these are cut out whole, and never merged
            pattern = {"Regex": any_of(tuple(user_defined)).pattern}
            pre_tokenizers.append({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False})
            model["ignore_merges"] = True
    else:
        # The library would take the name of a byte, where a text spells it, for the best piece of all.
        scores = [-1e4 if kind == BYTE else score for kind, score in zip(kinds, scores, strict=True)]
        model |= {"type": "Unigram", "vocab": list(zip(names, scores, strict=True)), "unk_id": unknown_id}

    def replace(pattern: str, content: str, kind: str = "String") -> dict[str, Any]:
        return {"type": "Replace", "pattern": {kind: pattern}, "content": content}

    steps: list[dict[str, Any]] = []
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if any(normalizer[CHARACTER_TABLE]):  # such as NFKC
        table = base64.b64encode(normalizer[CHARACTER_TABLE][-1]).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": table})
    if normalizer[REMOVES_SPACES] != [0]:
        steps.append(replace(r"\A +| +\z|(?<= ) +", "", "Regex"))
    if tokenizer.adds_space and not tokenizer.space_scheme:
        steps.append({"type": "Prepend", "prepend": "▁"})
    if tokenizer.adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": model,
        "normalizer": {"type": "Sequence", "normalizers": [*steps, replace(" ", "▁")]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers} if pre_tokenizers else None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _bytes_as_sentencepiece() -> bytes:
    """The bytes tokenizer as a tokenizer.model, for llama.cpp, whose converter knows no tokenizer.json like ours.

    llama.cpp writes a space as ▁ before it looks a token up, so id 32 gets that name. SentencePiece insists on an
    unknown token and on all 256 bytes, so two pieces follow that no text makes, and that the converter leaves out.
    """
    pieces = [(f"<0x{byte:02X}>", BYTE) for byte in range(256)]
    pieces[32] = ("▁", NORMAL)
    pieces += [("<|endoftext|>", CONTROL), ("<0x20>", BYTE), ("<unk>", UNKNOWN)]
    model = b"".join(_field(PIECES, _field(NAME, name.encode()) + _field(KIND, kind)) for name, kind in pieces)
    model += _field(TRAINER, _field(MODEL_TYPE, BPE) + _field(BYTE_FALLBACK, 1))
    return model + _field(NORMALIZER, _field(ADDS_SPACE, 0) + _field(REMOVES_SPACES, 0))


# The protobuf format: each field is a varint of (its number × 8 + its type), then a varint, or a length and bytes.
# A varint has seven bits in each byte, lowest first, and the eighth bit says that more follow.


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([128 + value % 128]) + _varint(value // 128)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number * 8) + _varint(value)
    return _varint(number * 8 + 2) + _varint(len(value)) + value


def _read_protobuf(message: bytes) -> dict[int, list[Any]]:
    """Field number -> its values."""
    fields: dict[int, list[Any]] = defaultdict(list)
    position = 0

    def varint() -> int:
        nonlocal position
        byte = message[position]
        position += 1
        return byte if byte < 128 else byte - 128 + 128 * varint()

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            fields[number].append(varint())
        else:
            size = {1: 8, 5: 4}.get(wire_type) or varint()
            fields[number].append(message[position : position + size])
            position += size
    return fields
