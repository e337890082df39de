"""Text to ids and back. It works when copied alone; only a chat needs chat.py, and learning a vocabulary files.py.

    tokenizer = load_tokenizer("bytes")  # or a tokenizer file, a model's folder or a hub name
    assert tokenizer.decode(tokenizer.encode("naïve")) == "naïve"

Each kind of file is run by its makers' library: sentencepiece, tiktoken or tokenizers. What we add is one rule: text
never becomes a control token, whatever it spells. Control ids come only from `bos_id`, `eos_id`, a chat's template,
and the names in `allowed`.

    python tokenizer.py encode|decode TOKENIZER     # stdin to stdout; ids are a JSON list
    python tokenizer.py train FILE... --vocab_size N --out DIR
"""

import argparse
import base64
import codecs
import hashlib
import io
import itertools
import json
import re
import secrets
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import tiktoken
import tokenizers

END_OF_TEXT = ("<|end_of_text|>", "<|endoftext|>", "</s>")
CHAT_MARKERS = {
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "chatml": ("<|im_start|>", "<|im_end|>"),
}
TURN_ENDS = {"llama3": ("<|eot_id|>", "<|eom_id|>"), "chatml": ("<|im_end|>",)}
TOKEN_FLAGS = ("special", "single_word", "lstrip", "rstrip", "normalized")

Message = dict[str, Any]  # {"role": "system", "user" or "assistant", "content": text}
AddedToken = dict[str, Any]  # as in a tokenizer.json: "id", "content" and the TOKEN_FLAGS


class Tokenizer:
    """What all kinds share. Each fills in `pieces` and `special`, and implements `encode_text`.

    An added token is found by its name before the text is cut into pieces. It is a control token if it is "special",
    and otherwise, like <think>, a piece of text.
    """

    adds_space = False  # whether a text gains a leading space when it is encoded
    # Which text gains it. "": all, also after an added token. "always": the same, unless it starts with a space.
    # "first": only the start of the whole text, unless that is a space. "never": none.
    space_scheme = ""

    def __init__(self, pieces: list[bytes], special: dict[str, int], files: dict[str, bytes]) -> None:
        self.pieces = pieces  # id -> the bytes that it stands for; empty for a control token
        self.special = special  # a control token's name -> its id
        self.files = files  # what it was read from, so that it can be passed on
        self.vocabulary = dict(special)  # name -> id, before any token is added
        self.added = {name: _added_token(name, i, special=True) for name, i in special.items()}
        self.roles: dict[str, str] = {}  # such as "eos_token" -> its name; a chat template sees these
        self.allowed: list[str] = []  # the control tokens that text may spell
        self.bos_id: int | None = None  # opens every document, if the model expects that
        self.eos_id = next((special[name] for name in END_OF_TEXT if name in special), -1)  # closes every document
        self.declared_stop_ids: set[int] = set()
        self.chat_template = ""  # Jinja source; without one, a chat is laid out in `chat_format`

    def encode_text(self, text: str, continues: bool) -> np.ndarray:
        """The ids of text in which nothing is a control token."""
        if type(self).encode_array is Tokenizer.encode_array:
            raise NotImplementedError
        return self.encode_array(text, continues)

    def encode_array(self, text: str, continues: bool = False) -> np.ndarray:
        """Ids without BOS or EOS. `continues` marks the rest of a text, which must not gain a leading space."""
        parts = [self.encode_part(part, start, continues) for start, part in self.split(text, self.allowed)]
        return np.concatenate(parts) if parts else np.zeros(0, np.uint32)

    def encode(self, text: str, continues: bool = False) -> list[int]:
        return self.encode_array(text, continues).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        for i in ids:
            if type(i) is not int or not 0 <= i < self.vocab_size:
                raise ValueError(f"{i!r} is not a token id: this tokenizer has 0 to {self.vocab_size - 1}")
        stream = TextStream(self, continues=False)
        return "".join(map(stream.add, ids)) + stream.finish()

    def split(self, text: str, controls: Iterable[str]) -> Iterator[tuple[int, str | int]]:
        """(position, part): the id of each plain added token and each of `controls`, and the text between them."""
        position = 0
        for match in any_of((*controls, *self._plain_added)).finditer(text):
            token = self.added[match[0]]
            start, end = match.span()
            if token["single_word"] and re.search(r"\w", text[start - 1 : start] + text[end : end + 1]):
                continue
            before = text[position:start].rstrip() if token["lstrip"] else text[position:start]
            if before:
                yield position, before
            yield start, token["id"]
            position = end
            while token["rstrip"] and text[position : position + 1].isspace():
                position += 1
        if position < len(text):
            yield position, text[position:]

    def encode_part(self, part: str | int, position: int, continues: bool = False) -> np.ndarray:
        """The ids of one of the parts from `split`."""
        if isinstance(part, int):
            return np.array([part], np.uint32)
        return self.encode_text(part, continues if position == 0 else self.space_scheme == "first")

    @cached_property
    def _plain_added(self) -> list[str]:
        return [name for name in self.added if name not in self.special]

    def count_controls(self, text: str) -> Counter[str]:
        """How often `text` spells each control token that stays text."""
        return Counter(name for name in any_of(tuple(self.special)).findall(text) if name not in self.allowed)

    def count_bytes(self, ids: np.ndarray, previous: np.ndarray) -> int:
        """The bytes of text that `ids` stand for, given the id before each."""
        lengths = self._lengths[ids]
        added_spaces = ((previous == self.start_id) & (lengths > 0)).sum() if self.adds_space else 0
        return int(lengths.sum() - added_spaces)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.array([len(piece) for piece in self.pieces])

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def start_id(self) -> int:
        """What the model saw just before each document, and so the context for a first token."""
        return self.eos_id if self.bos_id is None else self.bos_id

    def loses(self, text: str) -> str:
        """What is lost of `text` on its way to ids and back, in words that do not quote it. Empty if nothing is."""
        return "" if self.decode(self.encode(text)) == text else "some characters"

    # Chats.

    def encode_chat(self, messages: list[Message]) -> tuple[list[int], list[bool]]:
        """A conversation's ids, and which of them the assistant says. After a user's turn, the answer is left open."""
        from support.reading import chat

        return chat.encode_chat(self, messages)

    @property
    def chat_format(self) -> str | None:
        """The family of the chat template: llama2, llama3 or chatml, or None for any other."""
        if not self.chat_template:  # Llama 2's markers are plain text, so they suit any model that has no format
            return "llama3" if "tokenizer.model" in self.files and "<|eot_id|>" in self.special else "llama2"
        for name, markers in CHAT_MARKERS.items():
            if all(marker in self.chat_template and marker in self.special for marker in markers):
                return name
        return "llama2" if "<<SYS>>" in self.chat_template else None

    @cached_property
    def stop_ids(self) -> set[int]:
        """These end generation: the end of a text, the end of a turn, and what the model's folder declares."""
        ends = [name for name in TURN_ENDS.get(self.chat_format or "", ()) if name in self.special]
        if self.chat_template and not ends:
            from support.reading import chat

            ends = chat.turn_ends(self)
        return {self.eos_id, *self.declared_stop_ids, *(self.added[name]["id"] for name in ends)}

    # Fingerprints: what an id means, which ids a text gets, and which ids a conversation gets.

    @property
    def vocabulary_fingerprint(self) -> str:
        definition = self.files.get("tokenizer.model") or self.files.get("tokenizer.json", b"")
        return hashlib.sha256(definition + f"{self.vocab_size} {self.bos_id} {self.eos_id}".encode()).hexdigest()

    @property
    def fingerprint(self) -> str:
        spellable = [token for name, token in self.added.items() if name in self.allowed or not token["special"]]
        if not spellable and not self.space_scheme:
            return self.vocabulary_fingerprint
        return _digest([self.vocabulary_fingerprint, spellable, self.space_scheme])

    @property
    def chat_fingerprint(self) -> str:
        from support.reading import chat

        return _digest([self.fingerprint, chat.template_of(self), str(chat.TODAY), self.roles, self.added])

    # Changing a tokenizer.

    def allow(self, names: Sequence[str]) -> None:
        """Let text spell these control tokens."""
        for name in names:
            if name not in self.added:
                known = ", ".join(list(self.special)[:12])
                raise ValueError(f"{name!r} is not a control token of this tokenizer, which has {known}")
        self.allowed = [name for name in self.special if name in names]

    def set_chat_template(self, template: str) -> None:
        self.declared_stop_ids |= self.stop_ids  # the model may still end a turn as it first learnt to
        self.chat_template = template
        self._forget_derived()

    def id_of(self, name: str) -> int | None:
        return self.added[name]["id"] if name in self.added else self.vocabulary.get(name)

    def add_token(self, token: AddedToken) -> None:
        """Take a token as a folder declares it. A name that is known keeps its id."""
        name = token["content"]
        known_id = self.id_of(name)
        i = token["id"] if known_id is None else known_id
        if not name or not 0 <= i < self.vocab_size + 100_000:
            raise ValueError(f"its added token {name!r} with id {i} cannot be right")
        while self.vocab_size < i:
            self.add_token(_added_token(f"<|unused_{self.vocab_size}|>", self.vocab_size, special=True))
        if i == self.vocab_size:
            self.pieces.append(b"")
        elif known_id is None:
            self._free_id(i, name)
        # A single character is text whatever the folder says, since there would be no other way to spell it.
        is_control = len(name) > 1 and (token.get("special", False) or name in self.special)
        self.added[name] = _added_token(name, i, **{flag: token.get(flag, False) for flag in TOKEN_FLAGS})
        self.added[name]["special"] = is_control
        if is_control:  # it is found wherever a template puts it
            self.added[name] |= {"single_word": False, "normalized": False}
            self.special[name] = i
            self.pieces[i] = b""
        elif not self.pieces[i]:
            self.pieces[i] = name.encode()
        self._forget_derived()

    def _free_id(self, i: int, new_name: str) -> None:
        """Fine-tunes give new names to reserved tokens. A piece of text cannot be renamed."""
        old_name = next((name for name, token in self.added.items() if token["id"] == i), "")
        if self.pieces[i] and not old_name:
            raise ValueError(f"its added token {new_name!r} has id {i}, which stands for {self.pieces[i]!r}")
        self.added.pop(old_name, None)
        self.special.pop(old_name, None)
        self.pieces[i] = b""
        if self.vocabulary.pop(old_name, None) is not None:
            self.vocabulary[new_name] = i

    def fit_to(self, rows: int) -> None:
        """Drop the added tokens that an embedding of this many rows has no place for, such as a late <pad>."""
        if self.vocab_size <= rows:
            return
        extra = [name for name, token in self.added.items() if token["id"] >= rows and name not in self.vocabulary]
        sizes = f"the tokenizer has {self.vocab_size} tokens, but the model only {rows}"
        if len(extra) < self.vocab_size - rows:
            raise ValueError(sizes)
        for name in extra:
            if self.id_of(name) in (self.bos_id, *self.stop_ids) or name in self.chat_template:
                raise ValueError(f"{sizes}, and {name!r} is needed; give the model a row for it")
        for name in extra:
            del self.added[name]
            self.special.pop(name, None)
        del self.pieces[rows:]
        self.roles = {role: name for role, name in self.roles.items() if name not in extra}
        self._forget_derived()

    def _forget_derived(self) -> None:
        """After a change, what was computed from the old tokens or template is computed anew."""
        for name in ("_plain_added", "_lengths", "_spellings", "library", "stop_ids"):
            vars(self).pop(name, None)


def _added_token(name: str, i: int, **flags: bool) -> AddedToken:
    return {"id": i, "content": name, **{flag: bool(flags.get(flag)) for flag in TOKEN_FLAGS}}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@lru_cache
def any_of(names: tuple[str, ...]) -> re.Pattern[str]:
    """Finds any of these names, and the longest where several start together."""
    if not names:
        return re.compile(r"\A(?!)")
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))


class TextStream:
    """Decodes one id at a time, and holds back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, continues: bool, encoding: str = "utf-8") -> None:
        self.pieces = tokenizer.pieces
        self.drop_space = tokenizer.adds_space and not continues
        self.decoder = codecs.getincrementaldecoder(encoding)("replace")

    def add(self, token: int) -> str:
        piece = self.pieces[token]
        if piece and self.drop_space:
            piece = piece.removeprefix(b" ")
            self.drop_space = False
        return self.decoder.decode(piece)

    def finish(self) -> str:
        return self.decoder.decode(b"", final=True)


# The four kinds.


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are bytes, and 256 ends a text."""

    def __init__(self) -> None:
        super().__init__([bytes([i]) for i in range(256)] + [b""], {"<|endoftext|>": 256}, {})

    def encode_text(self, text: str, continues: bool) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)


class SentencePiece(Tokenizer):
    """The tokenizer.model of Llama 1 and 2, and what `train_bpe` writes."""

    def __init__(self, model: bytes) -> None:
        self.model = sentencepiece.SentencePieceProcessor(model_proto=model)
        # Appending to a protobuf overrides its fields. These bytes say normalizer_spec.add_dummy_prefix = false.
        self.model_without_space = sentencepiece.SentencePieceProcessor(model_proto=model + b"\x1a\x02\x18\x00")
        names = self.model.id_to_piece(list(range(self.model.vocab_size())))
        pieces = []
        special = {}
        for i, name in enumerate(names):
            if self.model.is_control(i) or self.model.is_unknown(i):
                special[name] = i
                pieces.append(b"")
            elif self.model.is_byte(i):
                pieces.append(bytes.fromhex(name[3:5]))  # <0x0A>
            else:
                pieces.append(name.replace("▁", " ").encode())
        super().__init__(pieces, special, {"tokenizer.model": model})
        self.vocabulary = {name: i for i, name in enumerate(names)}
        self.bos_id = self.model.bos_id() if self.model.bos_id() >= 0 else None
        self.eos_id = self.model.eos_id()
        self.adds_space = self.model.encode("a") != self.model_without_space.encode("a")

    def encode_text(self, text: str, continues: bool) -> np.ndarray:
        if self.space_scheme == "never" or (self.space_scheme and text.startswith((" ", "▁"))):
            continues = True
        ids = (self.model_without_space if continues else self.model).encode(text)
        if self._spellings:
            ids = [letter for i in ids for letter in self._spellings.get(i, [i])]
        return np.array(ids, np.uint32)

    @cached_property
    def _spellings(self) -> dict[int, list[int]]:
        """A folder may declare a piece to be a control token, and the library would still make it from text."""
        spellings = {}
        for name, i in self.special.items():
            if name in self.vocabulary and not self.model.is_control(i) and not self.model.is_unknown(i):
                spellings[i] = [letter for char in name for letter in self.model_without_space.encode(char)]
        return spellings


GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGITS_THEN_GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?=\p{N})|\s+(?!\S)|\s+"
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_SPECIALS = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}
LONGEST_RUN = 25_000  # longer runs of space, or of non-space, overflow tiktoken's stack; Meta cuts them here too


class BytePairs(Tokenizer):
    """The tokenizer.model of Llama 3, run by tiktoken: split by a regex, then join the pair with the lowest id."""

    def __init__(self, ranks: dict[bytes, int], split: str, special: dict[str, int], files: dict[str, bytes]) -> None:
        by_id = {i: piece for piece, i in ranks.items()} | dict.fromkeys(special.values(), b"")
        if len(by_id) != len(ranks) + len(special) or by_id.keys() != set(range(len(by_id))):
            raise ValueError("its ids do not count from 0 without gaps or repeats")
        super().__init__([by_id[i] for i in range(len(by_id))], special, files)
        self.split_pattern = split
        self.first_absent_id = len(by_id)  # tiktoken needs every byte, so absent ones get ids that are then dropped
        absent = {bytes([b]): self.first_absent_id + b for b in range(256) if bytes([b]) not in ranks}
        self.encoding = tiktoken.Encoding("bpe", pat_str=split, mergeable_ranks=ranks | absent, special_tokens={})

    def encode_text(self, text: str, continues: bool) -> np.ndarray:
        cuts = [0]
        for run in re.finditer(rf"(?<!\S)\S{{{LONGEST_RUN + 1},}}|(?<!\s)\s{{{LONGEST_RUN + 1},}}", text):
            cuts += range(run.start() + LONGEST_RUN, run.end(), LONGEST_RUN)
        parts = (text[start:end] for start, end in itertools.pairwise([*cuts, len(text)]))
        ids = np.concatenate([self.encoding.encode_to_numpy(part, disallowed_special=()) for part in parts])
        return ids[ids < self.first_absent_id]


# tokenizer.json spells bytes as printable characters: these keep their code point, and the rest take 256 upwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_TO_CHAR = {b: b for b in _PRINTABLE} | {b: 256 + i for i, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_CHAR_TO_BYTE = {char: byte for byte, char in BYTE_TO_CHAR.items()}
LONGEST_TEXT = 2**19  # the library needs over 100 bytes for each character, so longer texts are cut between words
ANCHOR = "\U0010fffd"  # a private-use character, which no vocabulary joins to what follows


class JsonTokenizer(Tokenizer):
    """Hugging Face's tokenizer.json, run by the tokenizers library, whatever its model and its normalizer."""

    _plain_added: list[str] = []  # the library finds these itself, which it must do after normalizing

    def __init__(self, content: bytes) -> None:
        super().__init__([], {}, {"tokenizer.json": content})
        spec = json.loads(content)
        vocab = spec["model"]["vocab"]  # a Unigram model has a list of [name, score]
        self.vocabulary = vocab if isinstance(vocab, dict) else {entry[0]: i for i, entry in enumerate(vocab)}
        if not all(0 <= i < len(vocab) + 100_000 for i in self.vocabulary.values()):
            raise ValueError("the ids of its vocabulary cannot be right")
        self.is_byte_level = bool(_steps([spec.get("pre_tokenizer"), spec.get("decoder")], "ByteLevel"))
        self.has_byte_fallback = bool(spec["model"].get("byte_fallback"))
        self.pieces = self._decode_pieces(spec)
        for token in spec.get("added_tokens") or []:
            self.add_token(token)
        self.eos_id = next((self.special[name] for name in END_OF_TEXT if name in self.special), -1)
        self.replaced_steps: dict[str, Any] = {}
        for step in _steps(spec.get("pre_tokenizer"), "Metaspace"):
            self.space_scheme = step.get("prepend_scheme", "always")

    def _decode_pieces(self, spec: dict[str, Any]) -> list[bytes]:
        empty_model = {"type": "BPE", "vocab": {}, "merges": []}
        decoder = _open_library({"model": empty_model, "decoder": spec.get("decoder")}).decoder
        decode = " ".join if decoder is None else decoder.decode
        ending = decode(["a", "a"])[1:]
        pieces = [b""] * (max(self.vocabulary.values()) + 1)
        for name, i in self.vocabulary.items():
            if self.is_byte_level and _CHAR_TO_BYTE.keys() >= set(map(ord, name)):
                pieces[i] = name.translate(_CHAR_TO_BYTE).encode("latin-1")
            elif self.has_byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", name):
                pieces[i] = bytes.fromhex(name[3:5])
            else:  # a decoder treats the ends of a text specially, so ask it about a token between two others
                pieces[i] = decode(["a", name, "a"])[1:].removesuffix(ending).encode()
        return pieces

    def replace_space_rule(self, space_scheme: str) -> None:
        """As transformers' LlamaTokenizer does, which keeps only the vocabulary and the merges of the file."""
        self.space_scheme = space_scheme
        self.replaced_steps = {"normalizer": None, "pre_tokenizer": metaspace(space_scheme)}
        self._forget_derived()

    def spec(self) -> dict[str, Any]:
        """The tokenizer.json, with what the other files of its folder say."""
        spec = json.loads(self.files["tokenizer.json"]) | self.replaced_steps
        spec["added_tokens"] = sorted(self.added.values(), key=lambda token: token["id"])
        _name_tokens(spec["model"], {token["id"]: name for name, token in self.added.items()})
        for setting, place in (("truncation", spec), ("padding", spec), ("dropout", spec["model"])):
            if place.get(setting):
                place[setting] = None
        return spec

    @cached_property
    def library(self) -> tokenizers.Tokenizer:
        """In here the control tokens have secret names, so that no text can spell one."""
        spec = self.spec()
        secret = secrets.token_hex(16)
        hidden = {i: f"{secret}{i}" for i in self.special.values()}
        _name_tokens(spec["model"], hidden)
        spec["added_tokens"] = [t | {"content": hidden.get(t["id"], t["content"])} for t in spec["added_tokens"]]
        library = _open_library(spec)
        for name, token in self.added.items():
            if library.token_to_id(hidden.get(token["id"], name)) != token["id"]:
                raise ValueError(f"its added token {name!r} cannot have id {token['id']}, as its ids have gaps")
        return library

    def encode_text(self, text: str, continues: bool) -> np.ndarray:
        parts = []
        start = 0
        between_words = re.compile(r"(?<=\S) \S")
        while cut := between_words.search(text, start + LONGEST_TEXT):
            parts.append(self._run(text[start : cut.start()], continues or start > 0))
            start = cut.start()
        return np.concatenate([*parts, self._run(text[start:], continues or start > 0)])

    def _run(self, text: str, continues: bool) -> np.ndarray:
        if continues and self.adds_space:  # the library always opens a text, so let it open with something else
            return self._run(ANCHOR + text, False)[len(self._run(ANCHOR, False)) :]
        library = self.library
        with _library_errors("the tokenizer.json cannot encode a text"):
            # Unlike `encode`, this call computes no offsets, and lets other threads run.
            (encoding,) = library.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.uint32)

    def probe(self) -> None:
        """Ask the library what it puts before a text: a BOS, a space, both or neither."""
        library = self.library
        with _library_errors("it is damaged"):
            encoding = library.encode("a")
        is_added = encoding.special_tokens_mask
        self.bos_id = encoding.ids[0] if is_added[:1] == [1] else None
        self.adds_space = b"".join(self.pieces[i] for i in self.encode("a")).startswith(b" ")


def metaspace(space_scheme: str) -> dict[str, Any]:
    """The step of a tokenizer.json that writes a space as ▁, and puts one before a text."""
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": space_scheme, "split": False}


@contextmanager
def _library_errors(explanation: str) -> Iterator[None]:
    """The tokenizers library raises bare Exceptions, and a panic in its Rust is not even that."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise ValueError(f"{explanation}: {error}") from None


def _open_library(spec: dict[str, Any]) -> tokenizers.Tokenizer:
    with _library_errors("it is damaged"):
        return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _steps(part: Any, kind: str) -> list[dict[str, Any]]:
    """The steps of this type in a part of a tokenizer.json, however they are nested."""
    if isinstance(part, dict):
        return [part] if part.get("type") == kind else _steps(list(part.values()), kind)
    return [step for item in part for step in _steps(item, kind)] if isinstance(part, list) else []


def _name_tokens(model: dict[str, Any], names: dict[int, str]) -> None:
    """Give these ids these names, in the "model" of a tokenizer.json."""
    vocab = model["vocab"]
    if isinstance(vocab, list):
        model["vocab"] = [[names.get(i, name), score] for i, (name, score) in enumerate(vocab)]
        return
    renamed = {name: names[i] for name, i in vocab.items() if names.get(i, name) != name}
    if not renamed:
        return
    model["vocab"] = {renamed.get(name, name): i for name, i in vocab.items()}
    if model.get("unk_token") in renamed:
        model["unk_token"] = renamed[model["unk_token"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [[a, b] for a, b in pairs if a not in renamed and b not in renamed and a + b not in renamed]


# Reading a tokenizer's files.

COMPANION_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "added_tokens.json",
)


def load_tokenizer(source: str | Path) -> Tokenizer:
    """`source` is "bytes", a tokenizer file of any of the three formats, a folder that holds one, or a hub name."""
    if source == "bytes":
        return _with_folder(ByteTokenizer(), {}, {})
    path = Path(source).expanduser()
    if isinstance(source, str) and not path.exists():
        path = _download(source)
    found = [file for file in (path, path / "tokenizer.json", path / "tokenizer.model") if file.is_file()]
    if not found:
        raise FileNotFoundError(f"{source}: {_NO_TOKENIZER}")
    file = found[0]
    beside = {}
    if file.name in ("tokenizer.model", "tokenizer.json"):
        others = [*found[1:], *(file.with_name(name) for name in (*COMPANION_FILES, "config.json"))]
        beside = {other.name: other.read_bytes() for other in others if other.is_file()}
    try:
        model_config = _settings_in(beside, "config.json")
        beside.pop("config.json", None)
        return _with_folder(_from_content(file.read_bytes()), beside, model_config)
    except ValueError as error:
        raise ValueError(f"{file}: cannot use this tokenizer: {error}") from None
    except (LookupError, TypeError, AttributeError, RuntimeError, OSError) as error:
        raise ValueError(f"{file}: this tokenizer, or a settings file beside it, is damaged: {error!r}") from None


_NO_TOKENIZER = "no tokenizer here; give `bytes`, a tokenizer file, a model's folder or a hub name"


def _download(name: str) -> Path:
    name = "openai-community/gpt2" if name == "gpt2" else name
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or name.endswith((".json", ".model")):
        raise FileNotFoundError(f"{name}: {_NO_TOKENIZER}")
    from huggingface_hub import snapshot_download

    wanted = ["tokenizer.json", "tokenizer.model", "config.json", *COMPANION_FILES]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # the hub's client has errors of many kinds
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"{name} is not a file or a folder, and the Hugging Face hub did not serve it ({reason}). "
            "If it is a gated or private model, get access on its page, then run `hf auth login`"
        ) from None


def _from_content(content: bytes) -> Tokenizer:
    head = content[:200].removeprefix(codecs.BOM_UTF8)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if re.match(rb'\s*\{\s*"', head):
        return JsonTokenizer(content)
    if re.match(rb"[\w+/]+=* \d+\r?\n", head):
        return _from_tiktoken(content)
    if not head.startswith(b"\n"):
        raise ValueError("it is not a SentencePiece model, a tiktoken file or a tokenizer.json")
    return SentencePiece(content)


def _from_tiktoken(content: bytes) -> Tokenizer:
    """Llama 3's format: a base64 token and its id on each line. 256 control tokens follow those."""
    ranks = {}
    for number, line in enumerate(content.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if match := re.fullmatch(rb"((?:[\w+/]{4})*(?:[\w+/]{4}|[\w+/]{3}=|[\w+/]{2}==)) (\d{1,9})\s*", line):
            ranks[base64.b64decode(match[1])] = int(match[2])
        elif line.strip():
            raise ValueError(f"line {number} is not a base64 token and an id")
    reserved = (f"reserved_special_token_{k}" for k in itertools.count())
    special = {f"<|{LLAMA3_SPECIALS.get(i) or next(reserved)}|>": len(ranks) + i for i in range(256)}
    tokenizer = BytePairs(ranks, LLAMA3_SPLIT, special, {"tokenizer.model": content})
    tokenizer.bos_id = special["<|begin_of_text|>"]
    return tokenizer


def _settings_in(files: dict[str, bytes], name: str) -> dict[str, Any]:
    try:
        settings = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise ValueError(f"the {name} beside it is not a JSON object")
    return settings


def name_in(setting: Any) -> str:
    """A settings file gives a token as its name, or as an object. Anything else names no token."""
    name = setting.get("content") if isinstance(setting, dict) else setting
    return name if isinstance(name, str) else ""


def _with_folder(tokenizer: Tokenizer, files: dict[str, bytes], model_config: dict[str, Any]) -> Tokenizer:
    """Apply the other files of a Hugging Face folder, as transformers does."""
    settings = _settings_in(files, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= _settings_in(files, "special_tokens_map.json")
    if isinstance(tokenizer, JsonTokenizer) and _is_bytes(tokenizer):
        tokenizer = ByteTokenizer()
    if isinstance(tokenizer, ByteTokenizer) or not files.get("tokenizer.model", b"").startswith(b"\n"):
        files.pop("tokenizer.model", None)  # beside a tokenizer.json, only a real SentencePiece model says more
    tokenizer.files = files | tokenizer.files
    tokenizer.chat_template = _declared_template(files, settings)
    stop_ids = _declared_stop_ids(files, model_config)
    _add_declared_tokens(tokenizer, settings, stop_ids)
    _choose_space_scheme(tokenizer, settings, model_config)
    _choose_roles(tokenizer, settings, stop_ids)
    return tokenizer


def _declared_template(files: dict[str, bytes], settings: dict[str, Any]) -> str:
    if files.get("chat_template.jinja"):
        return files["chat_template.jinja"].decode("utf-8-sig")
    template = settings.get("chat_template") or ""
    if isinstance(template, list):
        by_name = {entry.get("name"): entry["template"] for entry in template}
        template = by_name.get("default", template[0]["template"])
    if not isinstance(template, str):
        raise ValueError("the chat_template in its tokenizer_config.json must be text")
    return template


def _declared_stop_ids(files: dict[str, bytes], model_config: dict[str, Any]) -> list[int]:
    generation = _settings_in(files, "generation_config.json") if "generation_config.json" in files else model_config
    declared = generation.get("eos_token_id")
    if declared is None:
        return []
    stop_ids = declared if isinstance(declared, list) else [declared]
    if not all(type(i) is int for i in stop_ids):
        raise ValueError("eos_token_id in its generation_config.json or config.json must be an id, or a list of ids")
    return stop_ids


def _is_bytes(tokenizer: JsonTokenizer) -> bool:
    """Whether this is the tokenizer.json of one of our own byte models."""
    if tokenizer.pieces != ByteTokenizer().pieces or list(tokenizer.added) != ["<|endoftext|>"]:
        return False
    tokenizer.probe()
    return tokenizer.bos_id is None and not tokenizer.adds_space and not tokenizer.spec().get("normalizer")


def _add_declared_tokens(tokenizer: Tokenizer, settings: dict[str, Any], stop_ids: list[int]) -> None:
    declared = {}
    for name, i in _settings_in(tokenizer.files, "added_tokens.json").items():
        if name not in tokenizer.added:
            declared[i] = _added_token(name, i, normalized=True)
    for key, token in (settings.get("added_tokens_decoder") or {}).items():
        declared[int(key)] = token | {"id": int(key)}
    for i in sorted(declared):
        if declared[i]["content"]:
            tokenizer.add_token(declared[i])

    # A token that has a role is a control token, and so is one with which the template opens or closes a turn.
    controls = [name_in(value) for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        controls += map(name_in, listed.values() if isinstance(listed, dict) else listed)
    for name, token in tokenizer.added.items():
        is_marker = token["id"] in stop_ids or any(name in markers for markers in CHAT_MARKERS.values())
        if is_marker and name in tokenizer.chat_template:
            controls.append(name)
    for name in controls:
        _make_control(tokenizer, name)


def _make_control(tokenizer: Tokenizer, name: str) -> None:
    if name and name not in tokenizer.special and tokenizer.id_of(name) is not None:
        tokenizer.add_token(tokenizer.added.get(name, {}) | {"content": name, "special": True})


def _choose_space_scheme(tokenizer: Tokenizer, settings: dict[str, Any], model_config: dict[str, Any]) -> None:
    """SentencePiece puts a space before every text. transformers' LlamaTokenizer has a rule of its own for that."""
    names_llama_class = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    uses_llama_class = names_llama_class and model_config.get("model_type") != "mistral"
    scheme = "always" if settings.get("legacy") else "first"
    if uses_llama_class and settings.get("add_prefix_space") is False:
        scheme = "never"
    if isinstance(tokenizer, JsonTokenizer):
        if uses_llama_class and not tokenizer.is_byte_level:
            tokenizer.replace_space_rule(scheme)
        tokenizer.probe()
    elif isinstance(tokenizer, SentencePiece) and tokenizer.adds_space:
        # A base model was trained by SentencePiece's rule. A template or added tokens came later, in transformers.
        is_tuned = tokenizer.chat_template or len(tokenizer.added) > len(tokenizer.special)
        if is_tuned and (uses_llama_class or settings.get("legacy") is False):
            tokenizer.space_scheme = scheme
            tokenizer.adds_space = scheme != "never"


def _choose_roles(tokenizer: Tokenizer, settings: dict[str, Any], stop_ids: list[int]) -> None:
    """Settle which tokens open and close a text, and the names that a chat template will see."""
    roles = {key: name_in(value) for key, value in settings.items() if key.endswith("_token")}
    roles = {role: name for role, name in roles.items() if name in tokenizer.added}
    if isinstance(tokenizer, SentencePiece) and settings.get("add_bos_token") is False:
        tokenizer.bos_id = None

    names = {token["id"]: name for name, token in tokenizer.added.items()}
    ends = [names.get(tokenizer.eos_id, ""), *END_OF_TEXT, roles.get("eos_token", "")]
    if isinstance(tokenizer, JsonTokenizer) and "tokenizer.model" in tokenizer.files:
        ends.insert(0, "</s>")  # a SentencePiece model ended its documents so, whatever was added later
    ends += [names.get(i, "") for i in stop_ids]
    end = next((name for name in ends if name in tokenizer.added), None)
    if end is None:
        raise ValueError("it has no end-of-text token; name one as eos_token in a tokenizer_config.json beside it")
    _make_control(tokenizer, end)
    tokenizer.eos_id = tokenizer.added[end]["id"]

    if tokenizer.bos_id is not None:
        names = {i: name for name, i in tokenizer.vocabulary.items()} | names
        _make_control(tokenizer, names[tokenizer.bos_id])
        roles.setdefault("bos_token", names[tokenizer.bos_id])
    elif "<s>" in tokenizer.special and "bos_token" not in settings:
        roles["bos_token"] = "<s>"
    if "<unk>" in tokenizer.special:
        roles.setdefault("unk_token", "<unk>")
    roles.setdefault("eos_token", end)
    roles.setdefault("pad_token", end)
    tokenizer.roles = roles
    tokenizer.declared_stop_ids = {*stop_ids, tokenizer.added[roles["eos_token"]]["id"]}


# Learning a vocabulary.

SAMPLE_CHARS = 200_000_000  # the trainer holds all of its text in memory


def train_bpe(texts: Iterable[str], vocab_size: int) -> bytes:
    """A SentencePiece BPE in Llama 2's style: it changes no text, and spells what it has not seen in bytes."""
    lines = _sample_lines(texts)
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            byte_fallback=True,
            split_digits=True,
            allow_whitespace_only_pieces=True,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            input_sentence_size=5_000_000,
            minloglevel=2,
        )
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2] or "there is no text"
        raise ValueError(f"cannot learn {vocab_size} tokens from this text: {reason}") from None
    return model.getvalue()


def _sample_lines(texts: Iterable[str]) -> list[str]:
    """Every line, or if that is too much text, every second, fourth or eighth, and so on."""
    lines = (line for text in texts for line in text.split("\n"))
    short_lines = (line[i : i + 1000] for line in lines for i in range(0, len(line), 1000))  # it skips long ones
    overhead = 64  # of a string in memory
    kept: list[str] = []
    size = 0
    stride = 1
    for number, line in enumerate(short_lines):
        if number % stride == 0:
            kept.append(line)
            size += len(line) + overhead
        if size > SAMPLE_CHARS:
            del kept[1::2]
            size = sum(len(line) + overhead for line in kept)
            stride *= 2
    if stride > 1:
        print(f"note: this is much text, so the vocabulary is learnt from one line in {stride}", file=sys.stderr)
    return kept


def _read_texts(sources: list[str], text_field: str, encoding: str) -> Iterator[str]:
    from support.reading import files

    for path in files.find_files(sources):
        unfinished_line = ""  # a text file comes in parts
        for where, text, is_last in files.read_documents(path, text_field, encoding=encoding):
            if not isinstance(text, str):
                raise ValueError(f"{where}: these are token ids, and a vocabulary is learnt from text")
            text = unfinished_line + text
            cut = len(text) if is_last or "\n" not in text else text.rfind("\n") + 1
            yield text[:cut]
            unfinished_line = text[cut:]


# The command.


def decode_text(content: bytes, name: object) -> str:
    """What a pipe brings: UTF-8, or from PowerShell UTF-16. Files go through files.py."""
    is_utf16 = content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name}: byte {error.start} is not UTF-8 text; save the file as UTF-8") from None


def _train_command(args: argparse.Namespace) -> None:
    target = args.out / "tokenizer.model"
    for existing in (target, args.out / "tokenizer.json"):
        if existing.exists():
            raise FileExistsError(f"{existing} exists, and a model may depend on it; choose another --out")
    model = train_bpe(_read_texts(args.files, args.text_field, args.encoding), args.vocab_size)
    args.out.mkdir(parents=True, exist_ok=True)
    target.write_bytes(model)
    print(f"Wrote {target}. Train with --data.tokenizer {args.out}", file=sys.stderr)


def _code_command(args: argparse.Namespace) -> None:
    tokenizer = load_tokenizer(args.tokenizer)
    text = decode_text(sys.stdin.buffer.read(), "stdin")
    if args.command == "encode":
        print(json.dumps(tokenizer.encode(text)))
    elif re.fullmatch(r"\s*\[[-\d,\s]*\]\s*", text):
        sys.stdout.buffer.write(tokenizer.decode(json.loads(text)).encode())
    else:
        raise ValueError("stdin must hold a JSON list of ids, such as [72, 105]")


def main() -> None:
    parser = argparse.ArgumentParser(description="Encode or decode text, or learn a BPE vocabulary.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (("encode", "text on stdin to a JSON list of ids"), ("decode", "a JSON list of ids to text")):
        command = commands.add_parser(name, help=summary)
        command.add_argument("tokenizer", help="`bytes`, a file, a model's folder or a hub name")
    train = commands.add_parser(
        "train",
        help="learn a vocabulary from text",
        description="Learn a BPE vocabulary. It holds words of the text, and ships with every model that uses it. "
        "Differential privacy does not cover that, so never learn one from private data.",
    )
    train.add_argument("files", nargs="+", help="files, folders or globs: text, JSON, CSV or Parquet")
    train.add_argument("--vocab_size", type=int, required=True)
    train.add_argument("--out", type=Path, required=True, help="the folder for tokenizer.model")
    train.add_argument("--text_field", default="text", help="as data.text_field")
    train.add_argument("--encoding", default="", help="as data.encoding")
    args = parser.parse_args()
    try:
        if args.command == "train":
            _train_command(args)
        else:
            _code_command(args)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
