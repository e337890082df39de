"""Text to ids and back. Copied alone, it opens `bytes` and a bare tokenizer file; all else needs support/.

    tokenizer = load_tokenizer("bytes")  # or a tokenizer file, a model's folder or a hub name
    assert tokenizer.decode(tokenizer.encode("naïve")) == "naïve"

Each kind of file is run by its makers' library: Llama 2's tokenizer.model by sentencepiece, Llama 3's by tiktoken, and
a tokenizer.json by tokenizers. What we add is one rule: text never becomes a control token, whatever it spells.
Control ids come only from `bos_id`, `eos_id`, a chat's template, and the names in `allowed`.

    python tokenizer.py encode|decode TOKENIZER     # stdin to stdout; ids are a JSON list
    python tokenizer.py train FILE... --vocab_size N --out DIR [--special_tokens NAME...]
"""

import argparse
import base64
import codecs
import hashlib
import heapq
import io
import json
import random
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import tiktoken
import tokenizers
from google.protobuf.unknown_fields import UnknownFieldSet
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

END_OF_TEXT = ("<|end_of_text|>", "<|endoftext|>", "</s>")
ANCHOR = "\U0010fffd"  # a private-use character, which no vocabulary joins to its neighbours
# Not worth keeping: control characters but for tab and newline, a byte order mark, and Unicode's empty planes.
NOISE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\U00040000-\U000dffff]")

Message = dict[str, Any]  # {"role": "system", "user" or "assistant", "content": text}


class Tokenizer:
    """What all kinds share. Each fills in `pieces` and `special`, and has its own `encode_text`.

    An added token is found by its name before the text is cut into pieces. It is a control token if it is "special",
    and otherwise, like <think>, a piece of text.
    """

    encode_text: Callable[..., np.ndarray]  # (text, continues) -> ids, none of them a control token
    adds_space = False  # whether a text gains a leading space when it is encoded
    # Which text gains it. "": all, also after an added token. "always": the same, unless it starts with a space.
    # "first": only the start of the whole text, unless that is a space. "never": none.
    space_scheme = ""
    space = " "  # or ▁, SentencePiece's sign for it, in a vocabulary that must spell that sign in three bytes
    bos_id: int | None = None  # opens every document, if the model expects that
    eos_id = -1  # closes every document
    unk_id: int | None = None  # stands for a character that has no token
    chat_template = ""  # Jinja source

    def __init__(self, pieces: list[bytes], special: dict[str, int], files: dict[str, bytes]) -> None:
        self.pieces = pieces  # id -> the bytes that it stands for; empty for a control token
        self.special = special  # a control token's name -> its id
        self.files = files  # what it was read from, so that it can be passed on
        self.vocabulary = dict(special)  # name -> id, before any token is added
        self.added: dict[str, dict[str, Any]] = {}  # an added token's name -> its entry, as a tokenizer.json lists it
        self.names: dict[int, str] = {}  # an added token's id -> its name
        self.allowed: list[str] = []  # the control tokens that text may spell
        for name, i in special.items():
            self.add_token(name, i, {})

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """Ids without BOS or EOS. `continues` marks the rest of a text, which must not gain a leading space."""
        return self.encode_array(text, continues).tolist()

    def decode(self, ids: Any) -> str:
        ids = [i.tolist() if hasattr(i, "tolist") else i for i in ids]  # of a list, an array or a tensor
        if bad := [i for i in ids if type(i) is not int or not 0 <= i < self.vocab_size]:
            raise ValueError(f"{bad[0]!r:.40} is not a token id: give one row of ids from 0 to {self.vocab_size - 1}")
        text = b"".join(self.pieces[i] for i in ids).decode(errors="replace").replace(self.space, " ")
        return text.removeprefix(" ") if self.adds_space else text

    def encode_chat(self, messages: list[Message]) -> tuple[list[int], list[bool]]:
        """A conversation's ids, and which of them the assistant says. After a user's turn, the answer is left open."""
        from support.reading import chat

        return chat.encode_chat(self, messages)

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def start_id(self) -> int:
        return self.eos_id if self.bos_id is None else self.bos_id  # what the model saw just before each document

    @cached_property
    def stop_ids(self) -> set[int]:
        from support.reading import chat

        return {self.eos_id, *self.declared_stop_ids, *chat.turn_ends(self)}

    def allow(self, names: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in self.added]:
            raise ValueError(f"{unknown[0]!r} is not a control token here; some are {[*self.special][:12]}")
        self.allowed = [name for name in self.special if name in names]

    # Encoding: cut the text at added tokens, and give what lies between them to the library.

    def encode_array(self, text: str, continues: bool = False) -> np.ndarray:
        parts = [self.encode_part(part, start > 0, continues) for start, part in self.split(text, self.allowed)]
        return np.concatenate(parts) if parts else np.zeros(0, np.uint32)

    def split(self, text: str, controls: Iterable[str]) -> list[tuple[int, str | int]]:
        """(position, part): the id of each plain added token and each of `controls`, and the text between them."""
        finds_plain = len(self.added) > len(self.special) and not isinstance(self, JsonTokenizer)  # whose library does
        plain = [name for name in self.added if name not in self.special] if finds_plain else []
        parts: list[tuple[int, str | int]] = []
        position = 0
        for match in any_of((*controls, *plain)).finditer(text):
            token = self.added[match[0]]
            start, end = match.span()
            if token["single_word"] and re.search(r"\w", text[start - 1 : start] + text[end : end + 1]):
                continue
            before = text[position:start].rstrip() if token["lstrip"] else text[position:start]
            parts += [(position, before), (start, token["id"])]
            position = end
            while token["rstrip"] and text[position : position + 1].isspace():
                position += 1
        return [(start, part) for start, part in [*parts, (position, text[position:])] if part != ""]

    def encode_part(self, part: str | int, is_later: bool, continues: bool = False) -> np.ndarray:
        continues = self.space_scheme == "first" if is_later else continues
        return np.array([part], np.uint32) if isinstance(part, int) else self.encode_text(part, continues)

    def _without_controls(self, ids: list[int], spell: Callable[[str], list[int]]) -> np.ndarray:
        """A control token can be a piece of the vocabulary too, which a library makes from text. Spell it out."""
        for control in self.names.keys() & ids:
            if not self.pieces[control] and control != self.unk_id:
                letters = [letter for char in self.names[control] for letter in spell(char)]
                ids = [letter for i in ids for letter in (letters if i == control else [i])]
        return np.array(ids, np.uint32)

    def loses(self, text: str) -> str:
        """What `text` may lose on its way to ids and back, in words that do not quote it. Empty if it comes back."""
        for part in any_of(tuple(self.added)).split(NOISE.sub("", text)):  # an added token may move the space beside it
            versions = (part, self.decode(self.encode(part)))
            given, back = (unicodedata.normalize("NFC", each).replace("▁", " ").strip(" ") for each in versions)
            if back != given:
                return "line breaks, spaces, capital letters or other characters"
        return ""

    def count_bytes(self, ids: np.ndarray, previous: np.ndarray) -> int:
        """The bytes of text that `ids` stand for, given the id before each."""
        count = sum(len(self.pieces[i]) for i in ids.tolist())
        if self.adds_space:  # that space is no part of the text. E2 is the first byte of ▁
            openers = [self.start_id] if self.space_scheme else list(self.names)
            count -= sum(self.pieces[i].startswith((b" ", b"\xe2")) for i in ids[np.isin(previous, openers)])
        if self.space != " ":  # three tokens for one byte. A row may end before the third
            first, second, third = (self.pieces.index(bytes([byte])) for byte in self.space.encode())
            following = np.append(np.where(previous[1:] == ids[:-1], ids[1:], third), third)
            count -= 2 * ((previous == first) & (ids == second) & (following == third)).sum()
        return int(count)

    def count_controls(self, text: str) -> Counter[str]:
        return Counter(name for name in any_of(tuple(self.special)).findall(text) if name not in self.allowed)

    # Fingerprints: what an id means, which ids a text gets, and which ids a conversation gets.

    @property
    def vocabulary_fingerprint(self) -> str:
        definition = self.files.get("tokenizer.model") or self.files.get("tokenizer.json", b"")
        return hashlib.sha256(definition + f"{self.vocab_size} {self.bos_id} {self.eos_id}".encode()).hexdigest()

    @property
    def fingerprint(self) -> str:
        spellable = [token for name, token in self.added.items() if name in self.allowed or not token["special"]]
        plain = self.vocabulary_fingerprint
        return _digest([plain, spellable, self.space_scheme]) if spellable or self.space_scheme else plain

    @property
    def chat_fingerprint(self) -> str:
        from support.reading import chat

        return _digest([self.fingerprint, chat.template_of(self), self.roles, self.added])

    # Putting a tokenizer together.

    def add_token(self, name: str, i: int, flags: dict[str, Any]) -> None:
        i = self.added[name]["id"] if name in self.added else self.vocabulary.get(name, i)  # a known name keeps its id
        if not name or not 0 <= i < self.vocab_size + 100_000:
            raise ValueError(f"its added token {name!r} with id {i} cannot be right")
        while self.vocab_size < i:
            self.add_token(f"<|unused_{self.vocab_size}|>", self.vocab_size, {"special": True})
        self.pieces += [b""] * (i + 1 - self.vocab_size)
        # A single character is text whatever its flags say, since there would be no other way to spell it.
        is_control = name in self.special or (len(name) > 1 and bool(flags.get("special")))
        rules = {flag: bool(flags.get(flag)) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
        self.added[name] = {"id": i, "content": name, "special": is_control, **rules}
        self.names[i] = name
        self.pieces[i] = b"" if is_control else self.pieces[i] or name.encode()
        if is_control:
            self.special[name] = i
            self.added[name] |= {"single_word": False, "normalized": False}  # found wherever a template puts it
        vars(self).pop("library", None)  # a JsonTokenizer builds it again

    def remove_token(self, i: int) -> None:
        name = self.names.pop(i, "")
        self.added.pop(name, None)
        self.special.pop(name, None)
        self.pieces[i] = b""
        vars(self).pop("library", None)

    def make_control(self, name: str) -> None:
        if name and name not in self.special and (name in self.added or name in self.vocabulary):
            self.add_token(name, -1, self.added.get(name, {}) | {"special": True})

    def finish(self, roles: dict[str, str], stop_ids: list[int]) -> None:
        """Once all tokens are there: settle which open and close a text, and how a space is spelt."""
        ends = [self.names.get(self.eos_id), *END_OF_TEXT, roles.get("eos_token"), *map(self.names.get, stop_ids)]
        end = next((name for name in ends if name in self.added), None)
        if end is None:
            raise ValueError("it has no end-of-text token; name one as eos_token in a tokenizer_config.json beside it")
        self.make_control(end)
        self.eos_id = self.added[end]["id"]
        usual = {role: name for role, name in (("bos_token", "<s>"), ("unk_token", "<unk>")) if name in self.special}
        if self.bos_id is not None:
            usual["bos_token"] = self.names.get(self.bos_id) or {i: n for n, i in self.vocabulary.items()}[self.bos_id]
            self.make_control(usual["bos_token"])
        self.roles = {"eos_token": end, "pad_token": end} | usual | roles  # names that a chat template sees
        self.declared_stop_ids = {*stop_ids, self.added[self.roles["eos_token"]]["id"]}
        if b"\xe2" in self.pieces and "▁".encode() in b"".join(self.pieces[i] for i in self.encode(f"a {ANCHOR}")):
            self.space = "▁"

    def fit_to(self, rows: int) -> None:
        """Drop the added tokens that an embedding of this many rows has no place for, such as a late <pad>."""
        for i in reversed(range(rows, self.vocab_size)):
            name = self.names.get(i)
            if not name or name in self.vocabulary or name in self.chat_template or i in (self.bos_id, *self.stop_ids):
                raise ValueError(f"the model has only {rows} tokens, but the tokenizer needs {name or i!r} too")
            self.remove_token(i)
        del self.pieces[rows:]
        self.roles = {role: name for role, name in self.roles.items() if name in self.added}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@lru_cache
def any_of(names: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or r"\A(?!)")  # longest first


class TextStream:
    """Decodes one id at a time, and holds back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, continues: bool, encoding: str = "utf-8") -> None:
        self.tokenizer = tokenizer
        self.drop_space = tokenizer.adds_space and not continues
        self.decoder = codecs.getincrementaldecoder(encoding)("replace")

    def add(self, token: int) -> str:
        text = self.decoder.decode(self.tokenizer.pieces[token]).replace(self.tokenizer.space, " ")
        shown = text.removeprefix(" ") if self.drop_space else text
        self.drop_space = self.drop_space and not text
        return shown

    def finish(self) -> str:
        return self.decoder.decode(b"", final=True)


class ByteTokenizer(Tokenizer):
    def __init__(self) -> None:
        super().__init__([bytes([i]) for i in range(256)] + [b""], {"<|endoftext|>": 256}, {})

    def encode_text(self, text: str, continues: bool) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def loses(self, text: str) -> str:
        return ""


class SentencePiece(Tokenizer):
    def __init__(self, content: bytes) -> None:
        proto = ModelProto.FromString(content if content.startswith(b"\n") else b"")
        # SentencePiece would pass over a damaged piece, and shift every later id.
        if not proto.pieces or {f.field_number for f in UnknownFieldSet(proto)} & {*proto.DESCRIPTOR.fields_by_number}:
            raise ValueError("it is damaged, or no tokenizer; if it is a Git LFS pointer, run `git lfs pull`")
        self.model = sentencepiece.SentencePieceProcessor(model_proto=content)
        names = self.model.id_to_piece(list(range(self.model.vocab_size())))
        special = {name: i for i, name in enumerate(names) if self.model.is_control(i) or self.model.is_unknown(i)}
        pieces = [b"" if name in special else name.replace("▁", " ").encode() for name in names]
        for i in filter(self.model.is_byte, range(len(names))):
            pieces[i] = bytes.fromhex(names[i][3:5])  # <0x0A>
        super().__init__(pieces, special, {"tokenizer.model": content})
        self.vocabulary = {name: i for i, name in enumerate(names)}
        self.bos_id = self.model.bos_id() if self.model.bos_id() >= 0 else None
        self.eos_id = self.model.eos_id()
        self.unk_id = self.model.unk_id()
        proto.normalizer_spec.add_dummy_prefix = False
        self.model_without_space = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self.adds_space = self.model.encode("a") != self.model_without_space.encode("a")

    def encode_text(self, text: str, continues: bool) -> np.ndarray:
        gains_none = self.space_scheme == "never" or (self.space_scheme and text.startswith((" ", "▁")))
        model = self.model_without_space if continues or gains_none else self.model
        return self._without_controls(model.encode(text.encode()), self.model_without_space.encode)


LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_CONTROLS = {0: "begin_of_text", 1: "end_of_text", 4: "finetune_right_pad_id", 6: "start_header_id"}
LLAMA3_CONTROLS |= {7: "end_header_id", 8: "eom_id", 9: "eot_id", 10: "python_tag"}
LLAMA3_CHECKSUM = "ae376a89b6127d20"  # how the SHA-256 of its file begins, without the white space
LONGEST_RUN = 25_000  # longer runs of space, or of non-space, overflow tiktoken's stack; Meta cuts them here too


class Llama3(Tokenizer):
    def __init__(self, content: bytes) -> None:
        words = content.removeprefix(codecs.BOM_UTF8).split()  # a base64 token and its id on each line
        if not hashlib.sha256(b"".join(words)).hexdigest().startswith(LLAMA3_CHECKSUM):
            raise ValueError("it is not Llama 3's tiktoken file, and holds no split pattern; give its tokenizer.json")
        ranks = {base64.b64decode(word): i for i, word in enumerate(words[::2])}
        self.encoding = tiktoken.Encoding("llama3", pat_str=LLAMA3_SPLIT, mergeable_ranks=ranks, special_tokens={})
        reserved = (f"reserved_special_token_{k}" for k in range(256))
        special = {f"<|{LLAMA3_CONTROLS.get(i) or next(reserved)}|>": len(ranks) + i for i in range(256)}
        super().__init__([*ranks] + [b""] * len(special), special, {"tokenizer.model": content})
        self.bos_id = special["<|begin_of_text|>"]

    def encode_text(self, text: str, continues: bool) -> np.ndarray:
        runs = re.finditer(rf"(?<!\S)\S{{{LONGEST_RUN + 1},}}|(?<!\s)\s{{{LONGEST_RUN + 1},}}", text)
        cuts = [cut for run in runs for cut in range(run.start() + LONGEST_RUN, run.end(), LONGEST_RUN)]
        parts = (text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))
        return np.concatenate([self.encoding.encode_to_numpy(part, disallowed_special=()) for part in parts])


# tokenizer.json spells bytes as printable characters: these keep their code point, and the rest take 256 upwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_TO_CHAR = {b: b for b in _PRINTABLE} | {b: 256 + i for i, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_CHAR_TO_BYTE = {char: byte for byte, char in BYTE_TO_CHAR.items()}
LONGEST_TEXT = 2**19  # the library needs over 100 bytes for each character, so longer texts are cut between words


class JsonTokenizer(Tokenizer):
    def __init__(self, content: bytes) -> None:
        super().__init__([], {}, {"tokenizer.json": content})
        spec = json.loads(content)
        vocab = spec["model"]["vocab"]  # a Unigram model has a list of [name, score]
        self.vocabulary = vocab if isinstance(vocab, dict) else {entry[0]: i for i, entry in enumerate(vocab)}
        self.is_byte_level = '"ByteLevel"' in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])

        only_decoder = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "decoder": spec.get("decoder")}
        decoder = tokenizers.Tokenizer.from_str(json.dumps(only_decoder)).decoder
        decode = " ".join if decoder is None else decoder.decode
        ending = decode(["a", "a"])[1:]
        self.pieces = [b""] * (min(max(self.vocabulary.values()), len(vocab) + 100_000) + 1)  # a wild id fails below
        for name, i in self.vocabulary.items():
            if self.is_byte_level and _CHAR_TO_BYTE.keys() >= set(map(ord, name)):
                self.pieces[i] = name.translate(_CHAR_TO_BYTE).encode("latin-1")
            elif spec["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", name):
                self.pieces[i] = bytes.fromhex(name[3:5])
            else:  # a decoder treats the ends of a text specially, so ask it about a token between two others
                self.pieces[i] = decode(["a", name, "a"])[1:].removesuffix(ending).encode()

        for token in spec.get("added_tokens") or []:
            self.add_token(token["content"], token["id"], token)
        self.eos_id = next((self.special[name] for name in END_OF_TEXT if name in self.special), -1)
        self.unk_id = self.vocabulary.get(spec["model"].get("unk_token"), spec["model"].get("unk_id"))
        self.replaced_steps: dict[str, Any] = {}
        for step in re.findall(r'\{[^{}]*"Metaspace"[^{}]*\}', json.dumps(spec.get("pre_tokenizer"))):  # however nested
            self.space_scheme = json.loads(step).get("prepend_scheme", "always")

    def finish(self, roles: dict[str, str], stop_ids: list[int]) -> None:
        encoding = self.library.encode("a")  # to see what it puts before a text: a BOS, a space, both or neither
        self.bos_id = encoding.ids[0] if encoding.special_tokens_mask[:1] == [1] else None
        super().finish(roles, stop_ids)
        self.adds_space = b"".join(self.pieces[i] for i in self.encode("a")).startswith((b" ", "▁".encode()))

    def spec(self) -> dict[str, Any]:
        spec = json.loads(self.files["tokenizer.json"]) | self.replaced_steps  # as its folder amends it
        spec["added_tokens"] = sorted(self.added.values(), key=lambda token: token["id"])
        spec["model"] |= {"dropout": None} if spec["model"].get("dropout") else {}
        return spec | {setting: None for setting in ("truncation", "padding") if spec.get(setting)}

    @cached_property
    def library(self) -> tokenizers.Tokenizer:
        spec = self.spec()
        vocab = spec["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram takes the pieces that score best, and control tokens have the best
            spec["model"]["vocab"] = [[name, -1e4 if name in self.special else score] for name, score in vocab]
        library = tokenizers.Tokenizer.from_str(json.dumps(spec))
        library.encode_special_tokens = True  # as text
        if any(library.token_to_id(name) != token["id"] for name, token in self.added.items()):
            raise ValueError("its added tokens cannot have the ids that it gives them, as its ids have gaps")
        return library

    def __getstate__(self) -> dict[str, Any]:
        return {k: value for k, value in vars(self).items() if k != "library"}  # a copy forgets encode_special_tokens

    def encode_text(self, text: str, continues: bool) -> np.ndarray:
        parts = re.findall(rf"(?s).{{{LONGEST_TEXT},}}?(?<=\S)(?= \S)|.+", text) or [""]
        return np.concatenate([self._run(part, continues or i > 0) for i, part in enumerate(parts)])

    def _run(self, text: str, continues: bool) -> np.ndarray:
        if continues and self.adds_space:  # the library always opens a text, so let it open with something else
            return self._run(ANCHOR + text, False)[len(self._run(ANCHOR, False)) :]
        with explained("the tokenizer.json cannot encode a text"):
            # Unlike `encode`, this call computes no offsets, and lets other threads run.
            (encoding,) = self.library.encode_batch_fast([text], add_special_tokens=False)
            return self._without_controls(encoding.ids, lambda char: [t.id for t in self.library.model.tokenize(char)])


TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
SETTINGS_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "generation_config.json", "config.json"),
)


def load_tokenizer(source: str | Path) -> Tokenizer:
    path = Path(source).expanduser()
    has_settings = path.name in TOKENIZER_FILES and any(path.with_name(name).exists() for name in SETTINGS_FILES)
    if source != "bytes" and (has_settings or not path.is_file()):
        from support.formats import tokenizer_folder

        return tokenizer_folder.open_folder(source)
    with explained(f"{path}: cannot use this tokenizer"):
        tokenizer = ByteTokenizer() if source == "bytes" else from_content(path.read_bytes())
        tokenizer.finish({}, [])
    return tokenizer


def from_content(content: bytes) -> Tokenizer:
    head = content[:200].removeprefix(codecs.BOM_UTF8)  # all three formats go by the name tokenizer.model
    if re.match(rb"[\w+/]+=* \d+\r?\n", head):
        return Llama3(content)
    if not re.match(rb'\s*\{\s*"', head):
        return SentencePiece(content)
    tokenizer = JsonTokenizer(content)
    if tokenizer.pieces == ByteTokenizer().pieces and list(tokenizer.added) == ["<|endoftext|>"]:
        tokenizer.finish({}, [])
        if tokenizer.bos_id is None and not tokenizer.adds_space and not tokenizer.spec().get("normalizer"):
            return ByteTokenizer()  # this is the export of a model that was trained on `bytes`
    return tokenizer


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Any value in a stranger's file can be wrong. Libraries raise bare Exceptions, and a panic is not even that."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        reason = error if isinstance(error, ValueError | OSError) else f"something in it is damaged: {error!r}"
        raise ValueError(f"{what}: {reason}") from None


SAMPLE_LINES = 1_000_000  # the trainer holds its text in memory, so of more lines it gets a random sample


def train_bpe(texts: Iterable[str], vocab_size: int, special_tokens: Sequence[str] = ()) -> bytes:
    """Learn a SentencePiece BPE in Llama 2's style: it changes no text, and spells what it has not seen in bytes.

    It holds words of the text and ships with every model that uses it, so never learn one from private data.
    """
    if bad := [name for name in special_tokens if not re.fullmatch(r"[<\[][^\s▁]+[>\]]", name)]:
        raise ValueError(f"a control token's name has brackets and no space, as <|im_end|> has; not {bad[0]!r:.40}")
    lines = (line for text in texts for line in re.findall(".{1,1000}", text))  # it would skip longer ones
    chance = random.Random(0)
    sample = heapq.nlargest(SAMPLE_LINES, lines, key=lambda line: chance.random())
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            control_symbols=list(special_tokens),
            byte_fallback=True,
            split_digits=True,
            allow_whitespace_only_pieces=True,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        reason = str(error).rpartition("] ")[2] or "there is no text, or that number is out of range"
        raise ValueError(f"cannot learn {vocab_size} tokens from this text: {reason}") from None
    return model.getvalue()


def _train_command(args: argparse.Namespace) -> None:
    from support.formats.tokenizer_export import tokenizer_files
    from support.reading import chat, documents, kinds
    from support.running.messages import say, writing
    from tokenizer import SentencePiece  # the class that support/ knows, and not that of __main__

    if any((args.out / name).exists() for name in TOKENIZER_FILES):
        raise FileExistsError(f"a tokenizer exists in {args.out}, and a model may depend on it; choose another --out")
    fields = tuple(filter(None, (args.prompt_field, args.response_field)))
    reading = kinds.Reading(fields, args.text_field, args.encoding, exclude=tuple(args.exclude))
    tokenizer = SentencePiece(train_bpe(documents.texts_of(args.files, reading), args.vocab_size, args.special_tokens))
    tokenizer.finish({}, [])
    if {"<|im_start|>", "<|im_end|>"} <= tokenizer.special.keys():
        chat.choose_template(tokenizer, "chatml")
    files = tokenizer_files(tokenizer) if args.special_tokens else tokenizer.files
    with writing(args.out):
        args.out.mkdir(parents=True, exist_ok=True)
        for name in sorted(
            files, key=lambda name: name in TOKENIZER_FILES
        ):  # those last, since they say that it is whole
            (args.out / "tokenizer.partial").write_bytes(files[name])
            (args.out / "tokenizer.partial").rename(args.out / name)
    say(f"Wrote {args.out / 'tokenizer.model'}. Train with --data.tokenizer {args.out}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Encode or decode text, or learn a BPE vocabulary.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (("encode", "text on stdin to a JSON list of ids"), ("decode", "a JSON list of ids to text")):
        commands.add_parser(name, help=summary).add_argument("tokenizer", help="as data.tokenizer")
    train = commands.add_parser("train", help="learn a vocabulary", description=train_bpe.__doc__)
    train.add_argument("files", nargs="+", help="files, folders or globs, as data.train")
    train.add_argument("--vocab_size", type=int, required=True)
    train.add_argument("--out", type=Path, required=True, help="the folder for tokenizer.model")
    for name, default in (("text_field", "text"), ("prompt_field", ""), ("response_field", ""), ("encoding", "")):
        train.add_argument(f"--{name}", default=default, help=f"as data.{name}")
    train.add_argument("--special_tokens", nargs="+", default=[], metavar="NAME", help="control tokens to reserve")
    train.add_argument("--exclude", nargs="+", action="extend", default=[], help="as data.exclude")
    args = parser.parse_args()
    try:
        if args.command == "train":
            return _train_command(args)
        tokenizer = load_tokenizer(args.tokenizer)
        content = sys.stdin.buffer.read()
        with explained("stdin must hold text to encode, or a JSON list of ids to decode"):
            text = content.decode(json.detect_encoding(content))  # UTF-8, 16 or 32
            result = f"{tokenizer.encode(text)}\n" if args.command == "encode" else tokenizer.decode(json.loads(text))
        sys.stdout.buffer.write(result.encode())
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {NOISE.sub('', str(error))}\n")


if __name__ == "__main__":
    main()
