"""A tokenizer as the files of a Hugging Face folder, which transformers and llama.cpp read to the same ids."""

import base64
import json
import re
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

from support.formats.tokenizer_folder import metaspace
from support.reading.chat import template_of
from tokenizer import BYTE_TO_CHAR, LLAMA3_SPLIT, ByteTokenizer, JsonTokenizer, SentencePiece, Tokenizer, any_of

Piece = ModelProto.SentencePiece


def as_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode()


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """File name -> content. What the tokenizer came with is kept, except where it would give other ids than ours."""
    spec = tokenizer.spec() if isinstance(tokenizer, JsonTokenizer) else _tokenizer_json(tokenizer)
    if "merges" in spec["model"]:
        spec["model"].setdefault("type", "BPE")  # GPT-2's file is older than this field, which llama.cpp needs
    given = tokenizer.files.get("tokenizer.json", b"{}")
    files = {"tokenizer.json": given if json.loads(given) == spec else json.dumps(spec, ensure_ascii=False).encode()}
    if isinstance(tokenizer, ByteTokenizer):
        files["tokenizer.model"] = _bytes_as_sentencepiece()
    elif tokenizer.files.get("tokenizer.model", b"").startswith(b"\n"):  # other tools expect SentencePiece by that name
        files["tokenizer.model"] = tokenizer.files["tokenizer.model"]

    generation = json.loads(tokenizer.files.get("generation_config.json", b"{}"))
    if tokenizer.bos_id is not None or generation.get("bos_token_id") not in range(tokenizer.vocab_size):
        generation["bos_token_id"] = tokenizer.start_id
    if generation.get("pad_token_id") not in range(tokenizer.vocab_size):
        generation["pad_token_id"] = tokenizer.eos_id
    return files | {
        "generation_config.json": as_json(generation | {"eos_token_id": sorted(tokenizer.stop_ids)}),
        "tokenizer_config.json": as_json(_settings(tokenizer, spec["added_tokens"])),
    }


def _settings(tokenizer: Tokenizer, added: list[dict[str, Any]]) -> dict[str, Any]:
    given = json.loads(tokenizer.files.get("tokenizer_config.json", b"{}"))
    # transformers makes a new token of any name that it does not know, and the model has no row for that.
    kept = {k: value for k, value in given.items() if not re.search("_tokens?$|auto_map", k) or type(value) is bool}
    template: Any = template_of(tokenizer)
    if isinstance(given.get("chat_template"), list):  # a model may have further templates, such as one for tools
        others = [entry for entry in given["chat_template"] if entry.get("name") != "default"]
        template = [{"name": "default", "template": template}, *others]
    return {
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "bos_token": None,
        **kept,
        **tokenizer.roles,
        "tokenizer_class": "PreTrainedTokenizerFast",  # any other would rebuild the tokenizer.json in its own way
        "add_bos_token": tokenizer.bos_id is not None,
        "add_prefix_space": tokenizer.adds_space,  # for llama.cpp
        "added_tokens_decoder": {token["id"]: {key: token[key] for key in token if key != "id"} for token in added},
        "chat_template": template,
    }


def _tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    spec = _sentencepiece(tokenizer) if isinstance(tokenizer, SentencePiece) else _byte_pairs(tokenizer)
    added = sorted(tokenizer.added.values(), key=lambda token: token["id"])
    if tokenizer.bos_id is not None:
        bos = tokenizer.names[tokenizer.bos_id]
        opening = {"SpecialToken": {"id": bos, "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [opening, first],
            "pair": [opening, first, opening, second],
            "special_tokens": {bos: {"id": bos, "ids": [tokenizer.bos_id], "tokens": [bos]}},
        }
    # These kinds find their added tokens in the text as it comes.
    return {"version": "1.0", **spec, "added_tokens": [token | {"normalized": False} for token in added]}


def _merges(tokens: dict[str, Any]) -> list[list[str]]:
    """tiktoken and SentencePiece join any two pieces that make a token, so list every such pair, best token first."""
    pairs = ([token[:i], token[i:]] for token in tokens for i in range(1, len(token)))
    return [pair for pair in pairs if pair[0] in tokens and pair[1] in tokens]


def _cut_at(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _byte_pairs(tokenizer: Tokenizer) -> dict[str, Any]:
    names = (piece.decode("latin-1").translate(BYTE_TO_CHAR) for piece in tokenizer.pieces)
    vocab = {name: i for i, name in enumerate(names) if i not in tokenizer.names}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": _merges(vocab), "ignore_merges": True},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [_cut_at(LLAMA3_SPLIT), byte_level]},
        "decoder": byte_level,
    }


def _sentencepiece(tokenizer: SentencePiece) -> dict[str, Any]:
    proto = ModelProto.FromString(tokenizer.files["tokenizer.model"])
    names = sorted(tokenizer.vocabulary, key=tokenizer.vocabulary.__getitem__)  # the folder may have renamed some
    pieces = list(zip(names, proto.pieces, strict=True))
    model: dict[str, Any] = {"byte_fallback": any(piece.type == Piece.BYTE for piece in proto.pieces)}
    pre_tokenizers = [metaspace(tokenizer.space_scheme)] if tokenizer.space_scheme else []
    if proto.trainer_spec.model_type == TrainerSpec.BPE:
        best_first = sorted(pieces, key=lambda pair: -pair[1].score)
        model |= {
            "type": "BPE",
            "vocab": tokenizer.vocabulary,
            "merges": _merges({name: piece for name, piece in best_first if piece.type == Piece.NORMAL}),
            "unk_token": names[tokenizer.model.unk_id()],
            "fuse_unk": True,
        }
        if user_defined := tuple(name for name, piece in pieces if piece.type == Piece.USER_DEFINED):
            pre_tokenizers.append(_cut_at(any_of(user_defined).pattern))  # these are cut out whole, and never merged
            model["ignore_merges"] = True
    else:
        # The library would take the name of a byte, where a text spells it, for the best piece of all.
        vocab = [(name, -1e4 if piece.type == Piece.BYTE else piece.score) for name, piece in pieces]
        model |= {"type": "Unigram", "vocab": vocab, "unk_id": tokenizer.unk_id}

    def replace(pattern: str, content: str, kind: str = "String") -> dict[str, Any]:
        return {"type": "Replace", "pattern": {kind: pattern}, "content": content}

    table = base64.b64encode(proto.normalizer_spec.precompiled_charsmap).decode()  # such as NFKC
    steps = [  # (whether it applies, the step)
        (table, {"type": "Precompiled", "precompiled_charsmap": table}),
        (proto.normalizer_spec.remove_extra_whitespaces, replace(r"\A +| +\z|(?<= ) +", "", "Regex")),
        (tokenizer.adds_space and not tokenizer.space_scheme, {"type": "Prepend", "prepend": "▁"}),
        (True, replace(" ", "▁")),
    ]
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    return {
        "model": model,
        "normalizer": {"type": "Sequence", "normalizers": [step for applies, step in steps if applies]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers} if pre_tokenizers else None,
        "decoder": {
            "type": "Sequence",
            "decoders": [*decoders, {"type": "Strip", "content": " ", "start": int(tokenizer.adds_space), "stop": 0}],
        },
    }


def _bytes_as_sentencepiece() -> bytes:
    """The bytes tokenizer as a tokenizer.model, for llama.cpp, whose converter knows no tokenizer.json like ours.

    llama.cpp writes a space as ▁ before it looks a token up, so id 32 gets that name. SentencePiece insists on an
    unknown token and on all 256 bytes, so two pieces follow that no text makes, and that the converter leaves out.
    """
    pieces = [("▁", Piece.NORMAL) if byte == 32 else (f"<0x{byte:02X}>", Piece.BYTE) for byte in range(256)]
    pieces += [("<|endoftext|>", Piece.CONTROL), ("<0x20>", Piece.BYTE), ("<unk>", Piece.UNKNOWN)]
    return ModelProto(
        pieces=[Piece(piece=name, type=kind) for name, kind in pieces],
        trainer_spec={"model_type": TrainerSpec.BPE, "byte_fallback": True},
        normalizer_spec={"add_dummy_prefix": False, "remove_extra_whitespaces": False},
    ).SerializeToString()
