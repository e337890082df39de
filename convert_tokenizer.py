"""A tokenizer as the files of a Hugging Face folder, which `AutoTokenizer` reads to the same ids."""

import base64
import json
from collections import defaultdict
from typing import Any

from tokenizer import BYTE_TO_CHAR, LLAMA3_SPLIT, ByteTokenizer, SentencePiece, Tokenizer

# The Jinja twins of the formats in tokenizer.py. A ChatML model always brings its own.
CHAT_TEMPLATES = {
    "llama2": (
        "{% set has_system = messages[0].role == 'system' %}"
        "{% for m in (messages[1:] if has_system else messages) %}"
        "{% if m.role == 'assistant' %}{{ ' ' + m.content | trim + ' EOS' }}{% else %}"
        "{% set system = '<<SYS>>\\n' + messages[0].content + '\\n<</SYS>>\\n\\n'"
        " if has_system and loop.first else '' %}"
        "{{ 'BOS[INST] ' + (system + m.content) | trim + ' [/INST]' }}{% endif %}{% endfor %}"
    ),
    "llama3": (
        "{{ 'BOS' }}{% for m in messages %}"
        "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim + '<|eot_id|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
    ),
}


def as_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode()


def _merges(vocab: dict[str, int], tokens: list[str]) -> list[list[str]]:
    """Both of our BPEs join any two pieces that make a token, so list every such pair, best token first."""
    splits = ([token[:i], token[i:]] for token in tokens for i in range(1, len(token)))
    return [pair for pair in splits if pair[0] in vocab and pair[1] in vocab]


def _byte_pairs(tokenizer: Tokenizer) -> dict[str, Any]:
    vocab = {piece.decode("latin-1").translate(BYTE_TO_CHAR): i for i, piece in enumerate(tokenizer.pieces) if piece}
    split = {"type": "Split", "pattern": {"Regex": LLAMA3_SPLIT}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": _merges(vocab, list(vocab)), "ignore_merges": True},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
    }


def _protobuf_fields(message: bytes) -> dict[int, list[Any]]:
    """Field number -> values. SentencePiece has no call that tells a model's type or its normalizer."""
    fields: dict[int, list[Any]] = defaultdict(list)
    position = 0

    def varint() -> int:
        nonlocal position
        position += 1
        byte = message[position - 1]
        return byte if byte < 128 else byte - 128 + (varint() << 7)

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            fields[number].append(varint())
        else:
            size = {1: 8, 5: 4}.get(wire_type) or varint()
            fields[number].append(message[position : position + size])
            position += size
    return fields


def _sentencepiece(tokenizer: SentencePiece) -> dict[str, Any]:
    sp, fields = tokenizer.model, _protobuf_fields(tokenizer.files["tokenizer.model"])
    trainer, normalizer = _protobuf_fields(b"".join(fields[2])), _protobuf_fields(b"".join(fields[3]))
    names = sp.id_to_piece(list(range(sp.vocab_size())))
    model: dict[str, Any] = {"byte_fallback": any(map(sp.is_byte, range(len(names))))}
    if trainer[3] == [2]:  # model_type is BPE
        vocab = {name: i for i, name in enumerate(names)}
        ordinary = [i for i, name in enumerate(names) if name not in tokenizer.special and not sp.is_byte(i)]
        merges = _merges(vocab, [names[i] for i in sorted(ordinary, key=sp.get_score, reverse=True)])
        model |= {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": names[sp.unk_id()], "fuse_unk": True}
    else:
        scored = [[name, sp.get_score(i)] for i, name in enumerate(names)]
        model |= {"type": "Unigram", "vocab": scored, "unk_id": sp.unk_id()}

    def replace(pattern: str, content: str, kind: str = "String") -> dict[str, Any]:
        return {"type": "Replace", "pattern": {kind: pattern}, "content": content}

    steps: list[dict[str, Any]] = []
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if any(normalizer[2]):  # a table of character replacements, such as NFKC
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(normalizer[2][-1]).decode()})
    if normalizer[4] != [0]:  # remove_extra_whitespaces
        steps.append(replace(r"\A +| +\z|(?<= ) +", "", "Regex"))
    if tokenizer.adds_space:
        steps.append({"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": model,
        "normalizer": {"type": "Sequence", "normalizers": [*steps, replace(" ", "▁")]},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _tokenizer_json(tokenizer: Tokenizer, bos: str) -> dict[str, Any]:
    spec = _sentencepiece(tokenizer) if isinstance(tokenizer, SentencePiece) else _byte_pairs(tokenizer)
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    spec["added_tokens"] = [{"id": i, "content": name, **flags} for name, i in tokenizer.special.items()]
    if bos:
        opening = {"SpecialToken": {"id": bos, "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [opening, first],
            "pair": [opening, first, opening, second],
            "special_tokens": {bos: {"id": bos, "ids": [tokenizer.bos_id], "tokens": [bos]}},
        }
    return {"version": "1.0", **spec}


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """File name -> content. What the tokenizer came with passes through, and what it lacks is written."""
    names: dict[int | None, str] = {i: name for name, i in tokenizer.special.items()}
    bos, eos = names.get(tokenizer.bos_id, ""), names[tokenizer.eos_id]
    files = {} if isinstance(tokenizer, ByteTokenizer) else dict(tokenizer.files)
    settings = json.loads(files.get("tokenizer_config.json", b"{}"))
    if not isinstance(tokenizer, SentencePiece):
        files.pop("tokenizer.model", None)  # other tools take a file of that name for SentencePiece
    if "tokenizer.json" not in files:
        files["tokenizer.json"] = json.dumps(_tokenizer_json(tokenizer, bos), ensure_ascii=False).encode()
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": bool(bos)}
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos or None, "eos_token": eos}
    settings = defaults | {"pad_token": eos, "clean_up_tokenization_spaces": False} | settings
    if tokenizer.chat_template:
        settings.setdefault("chat_template", tokenizer.chat_template)
    else:
        settings["chat_template"] = CHAT_TEMPLATES[tokenizer.chat_format or ""].replace("BOS", bos).replace("EOS", eos)
    generation: dict[str, Any] = {"bos_token_id": tokenizer.start_id, "pad_token_id": tokenizer.eos_id}
    generation |= json.loads(files.get("generation_config.json", b"{}"))
    generation["eos_token_id"] = sorted(tokenizer.stop_ids)
    return files | {"tokenizer_config.json": as_json(settings), "generation_config.json": as_json(generation)}
