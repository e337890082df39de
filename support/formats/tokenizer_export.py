"""A tokenizer as the files of a Hugging Face folder, which transformers and llama.cpp read to the same ids."""

import base64
import json
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

from support.formats.tokenizer_folder import metaspace, name_in
from support.reading.chat import template_of
from tokenizer import BYTE_TO_CHAR, LLAMA3_SPLIT, ByteTokenizer, JsonTokenizer, SentencePiece, Tokenizer, any_of

NOW_IN_SETTINGS = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")

Piece = ModelProto.SentencePiece


def as_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode()


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """File name -> content. What the tokenizer came with is kept, except where it would give other ids than ours."""
    files = {name: content for name, content in tokenizer.files.items() if name not in NOW_IN_SETTINGS}
    spec = tokenizer.spec() if isinstance(tokenizer, JsonTokenizer) else _tokenizer_json(tokenizer)
    if "merges" in spec["model"]:
        spec["model"].setdefault("type", "BPE")  # GPT-2's file is older than this field, which llama.cpp needs
    if spec != json.loads(files.get("tokenizer.json", b"{}")):
        files["tokenizer.json"] = json.dumps(spec, ensure_ascii=False).encode()
    if isinstance(tokenizer, ByteTokenizer):
        files["tokenizer.model"] = _bytes_as_sentencepiece()
    elif not files.get("tokenizer.model", b"").startswith(b"\n"):
        files.pop("tokenizer.model", None)  # other tools take a file of that name for SentencePiece

    files["tokenizer_config.json"] = as_json(_settings(tokenizer))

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
        if isinstance(listed := settings.pop(key, None), list):
            settings[key] = [name for name in map(name_in, listed) if name in tokenizer.added]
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
        bos = tokenizer.names[tokenizer.bos_id]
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


def _cut_at(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _byte_pairs(tokenizer: Tokenizer) -> dict[str, Any]:
    names = (piece.decode("latin-1").translate(BYTE_TO_CHAR) for piece in tokenizer.pieces)
    vocab = {name: i for i, name in enumerate(names) if i not in tokenizer.names}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": _merges(list(vocab)), "ignore_merges": True},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [_cut_at(LLAMA3_SPLIT), byte_level]},
        "decoder": byte_level,
    }


def _sentencepiece(tokenizer: SentencePiece) -> dict[str, Any]:
    proto = ModelProto.FromString(tokenizer.files["tokenizer.model"])
    names = sorted(tokenizer.vocabulary, key=tokenizer.vocabulary.__getitem__)  # the folder may have renamed some
    kinds = [piece.type for piece in proto.pieces]
    scores = [piece.score for piece in proto.pieces]
    model: dict[str, Any] = {"byte_fallback": Piece.BYTE in kinds}
    pre_tokenizers = [metaspace(tokenizer.space_scheme)] if tokenizer.space_scheme else []
    if proto.trainer_spec.model_type == TrainerSpec.BPE:
        best_first = sorted(range(len(names)), key=lambda i: -scores[i])
        merges = _merges([names[i] for i in best_first if kinds[i] == Piece.NORMAL])
        model |= {"type": "BPE", "vocab": tokenizer.vocabulary, "merges": merges}
        model |= {"unk_token": names[tokenizer.model.unk_id()], "fuse_unk": True}
        user_defined = [name for name, kind in zip(names, kinds, strict=True) if kind == Piece.USER_DEFINED]
        if user_defined:  # these are cut out whole, and never merged
            pre_tokenizers.append(_cut_at(any_of(tuple(user_defined)).pattern))
            model["ignore_merges"] = True
    else:
        # The library would take the name of a byte, where a text spells it, for the best piece of all.
        scores = [-1e4 if kind == Piece.BYTE else score for kind, score in zip(kinds, scores, strict=True)]
        model |= {"type": "Unigram", "vocab": list(zip(names, scores, strict=True)), "unk_id": tokenizer.unk_id}

    def replace(pattern: str, content: str, kind: str = "String") -> dict[str, Any]:
        return {"type": "Replace", "pattern": {kind: pattern}, "content": content}

    steps: list[dict[str, Any]] = []
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if table := proto.normalizer_spec.precompiled_charsmap:  # such as NFKC
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    if proto.normalizer_spec.remove_extra_whitespaces:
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
    pieces = [(f"<0x{byte:02X}>", Piece.BYTE) for byte in range(256)]
    pieces[32] = ("▁", Piece.NORMAL)
    pieces += [("<|endoftext|>", Piece.CONTROL), ("<0x20>", Piece.BYTE), ("<unk>", Piece.UNKNOWN)]
    return ModelProto(
        pieces=[Piece(piece=name, type=kind) for name, kind in pieces],
        trainer_spec={"model_type": TrainerSpec.BPE, "byte_fallback": True},
        normalizer_spec={"add_dummy_prefix": False, "remove_extra_whitespaces": False},
    ).SerializeToString()
