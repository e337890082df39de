"""Text to ids and back: bytes, SentencePiece and byte-level BPE, with the chat formats that go with them.

    tokenizer = load_tokenizer("bytes")  # or a tokenizer file, or a model's folder
    assert tokenizer.decode(tokenizer.encode("naïve")) == "naïve"

Text never becomes a control token, whatever it spells. Control ids come only from `bos_id`, `eos_id` and
`encode_chat`.

    python tokenizer.py encode|decode TOKENIZER     # stdin to stdout; ids are a JSON list
    python tokenizer.py train FILE... --vocab_size N --out DIR
"""

import argparse
import base64
import codecs
import glob
import gzip
import hashlib
import io
import itertools
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import regex
import sentencepiece
import tiktoken

GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGITS_THEN_GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?=\p{N})|\s+(?!\S)|\s+"
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_SPECIALS = {0: "begin_of_text", 1: "end_of_text", 4: "finetune_right_pad_id", 6: "start_header_id",
                   7: "end_header_id", 8: "eom_id", 9: "eot_id", 10: "python_tag"}  # fmt: skip
LONGEST_RUN = 25_000  # longer runs of space, or of non-space, overflow tiktoken's stack; Meta cuts them here too
END_OF_TEXT = ("<|end_of_text|>", "<|endoftext|>", "</s>")
CHAT_MARKERS = {"llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
                "chatml": ("<|im_start|>", "<|im_end|>")}  # fmt: skip
COMPANION_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "generation_config.json")

# tokenizer.json spells bytes as printable characters: these keep their code point, and the rest take 256 upwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_TO_CHAR = {b: b for b in _PRINTABLE} | {b: 256 + i for i, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}

Message = dict[str, Any]  # {"role": "system", "user" or "assistant", "content": text}


class Tokenizer:
    """What the three kinds share. Each fills in `pieces` and `special`, and implements `encode_array`."""

    def __init__(self, pieces: list[bytes], special: dict[str, int], files: dict[str, bytes]) -> None:
        self.pieces = pieces  # id -> the bytes that it stands for; empty for a control token
        self.special = special  # a control token's name -> its id
        self.files = files  # what it was read from, so that it can be passed on unchanged
        self.bos_id: int | None = None  # opens every document, if the model expects that
        self.eos_id = next((special[name] for name in END_OF_TEXT if name in special), -1)  # closes every document
        self.stop_ids: set[int] = set()  # these end generation
        self.adds_space = False  # whether a text gains a leading space when it is encoded
        self.chat_template = ""  # the model's own Jinja source, which is read but never run
        self.allowed: list[str] = []  # the control tokens that text may spell

    def count_controls(self, text: str) -> Counter[str]:
        """How often `text` spells each control token that stays text."""
        return Counter({name: text.count(name) for name in self.special if name in text and name not in self.allowed})

    def fit_to(self, rows: int) -> None:
        """Drop the added tokens that an embedding of this many rows has no place for."""
        if any(self.pieces[rows:]) or max(self.stop_ids, default=0) >= rows:
            raise ValueError(f"the tokenizer has {self.vocab_size} tokens, but the model only {rows}")
        self.special = {name: i for name, i in self.special.items() if i < rows}
        del self.pieces[rows:]

    @property
    def chat_fingerprint(self) -> str:
        return hashlib.sha256((self.fingerprint + self.chat_template).encode()).hexdigest()

    def encode_array(self, text: str, continues: bool = False) -> np.ndarray:
        """Ids without BOS or EOS. `continues` marks the rest of a text, which must not gain a leading space."""
        raise NotImplementedError

    def encode(self, text: str, continues: bool = False) -> list[int]:
        return self.encode_array(text, continues).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        if bad := [i for i in ids if type(i) is not int or not 0 <= i < self.vocab_size]:
            raise ValueError(f"{bad[0]!r} is not a token id: this tokenizer has 0 to {self.vocab_size - 1}")
        stream = TextStream(self, continues=False)
        return "".join(map(stream.add, ids)) + stream.finish()

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def start_id(self) -> int:
        """What the model saw just before each document, and so the context for a first token."""
        return self.eos_id if self.bos_id is None else self.bos_id

    @cached_property
    def fingerprint(self) -> str:
        definition = self.files.get("tokenizer.model") or self.files.get("tokenizer.json", b"")
        return hashlib.sha256(definition + f"{self.vocab_size} {self.bos_id} {self.eos_id}".encode()).hexdigest()

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.array([len(piece) for piece in self.pieces])

    def count_bytes(self, ids: np.ndarray, previous: np.ndarray) -> int:
        """The bytes of text that `ids` stand for, given the id before each."""
        lengths = self._lengths[ids]
        return int(lengths.sum() - self.adds_space * ((previous == self.start_id) & (lengths > 0)).sum())

    @cached_property
    def chat_format(self) -> str | None:
        """llama2, llama3 or chatml; None for a template that is none of them."""
        for name, markers in CHAT_MARKERS.items():
            if all(marker in self.chat_template and marker in self.special for marker in markers):
                return name
        if not self.chat_template:  # Llama 2's markers are plain text, so they suit any model that has no format
            return "llama3" if "tokenizer.model" in self.files and "<|eot_id|>" in self.special else "llama2"
        return "llama2" if "<<SYS>>" in self.chat_template else None

    def encode_chat(self, messages: list[Message]) -> tuple[list[int], list[bool]]:
        """A conversation's ids, and which of them the assistant says. After a user's turn, the answer is left open."""
        if self.chat_format is None:
            raise ValueError("this model's chat template is not Llama 2's, Llama 3's or ChatML; use a plain prompt")
        if messages[-1]["role"] != "assistant":
            ids, spoken = self.encode_chat([*messages, {"role": "assistant", "content": ""}])
            end = max(i for i in range(1, len(ids)) if spoken[i] and not spoken[i - 1])
            return ids[:end], spoken[:end]
        turns = {"llama2": _llama2_turns, "llama3": _llama3_turns, "chatml": _chatml_turns}[self.chat_format]
        parts = list(turns(self, messages))
        weights = (message.get("weight", 1) for message in messages if message["role"] == "assistant")
        parts = [(ids, spoken and next(weights) != 0) for ids, spoken in parts]
        return [i for ids, _ in parts for i in ids], [spoken for ids, spoken in parts for _ in ids]


class TextStream:
    """Decodes one id at a time, and holds back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, continues: bool, encoding: str = "utf-8") -> None:
        self.pieces, self.drop_space = tokenizer.pieces, tokenizer.adds_space and not continues
        self.decoder = codecs.getincrementaldecoder(encoding)("replace")

    def add(self, token: int) -> str:
        piece = self.pieces[token]
        if piece and self.drop_space:
            piece, self.drop_space = piece.removeprefix(b" "), False
        return self.decoder.decode(piece)

    def finish(self) -> str:
        return self.decoder.decode(b"", final=True)


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are bytes, and 256 ends a text."""

    def __init__(self) -> None:
        super().__init__([bytes([i]) for i in range(256)] + [b""], {"<|endoftext|>": 256}, {})

    def encode_array(self, text: str, continues: bool = False) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)


class SentencePiece(Tokenizer):
    def __init__(self, model: bytes) -> None:
        self.model = sp = sentencepiece.SentencePieceProcessor(model_proto=model)
        # Appending to a protobuf overrides its fields. These bytes say normalizer_spec.add_dummy_prefix = false.
        self.model_without_space = sentencepiece.SentencePieceProcessor(model_proto=model + b"\x1a\x02\x18\x00")
        pieces, special = [], {}
        for i, name in enumerate(sp.id_to_piece(list(range(sp.vocab_size())))):
            if sp.is_control(i) or sp.is_unknown(i):
                special[name], name = i, ""
            pieces.append(bytes([int(name[3:5], 16)]) if sp.is_byte(i) else name.replace("▁", " ").encode())
        super().__init__(pieces, special, {"tokenizer.model": model})
        self.bos_id, self.eos_id = sp.bos_id() if sp.bos_id() >= 0 else None, sp.eos_id()
        self.adds_space = sp.encode("a") != self.model_without_space.encode("a")

    def encode_array(self, text: str, continues: bool = False) -> np.ndarray:
        return np.array((self.model_without_space if continues else self.model).encode(text), np.uint32)


class BytePairs(Tokenizer):
    """Byte-level BPE, run by tiktoken: split by a regex, then join the neighbours that make the lowest id."""

    def __init__(self, ranks: dict[bytes, int], split: str, special: dict[str, int], files: dict[str, bytes]) -> None:
        by_id = {i: piece for piece, i in ranks.items()} | dict.fromkeys(special.values(), b"")
        if len(by_id) != len(ranks) + len(special) or by_id.keys() != set(range(len(by_id))):
            raise ValueError("its ids do not count from 0 without gaps or repeats")
        super().__init__([by_id[i] for i in range(len(by_id))], special, files)
        # Some vocabularies lack a few bytes. tiktoken needs them all, so they get ids that only show that they came.
        absent = {bytes([b]): len(by_id) + b for b in range(256) if bytes([b]) not in ranks}
        self.split, self.absent = split, b"".join(absent)
        self.encoding = tiktoken.Encoding("bpe", pat_str=split, mergeable_ranks=ranks | absent, special_tokens={})

    def encode_array(self, text: str, continues: bool = False) -> np.ndarray:
        runs = re.finditer(rf"(?<!\S)\S{{{LONGEST_RUN + 1},}}|(?<!\s)\s{{{LONGEST_RUN + 1},}}", text)
        cuts = [0, *(cut for run in runs for cut in range(*run.span(), LONGEST_RUN)[1:]), len(text)]
        parts = [self.encoding.encode_to_numpy(text[a:b], disallowed_special=()) for a, b in itertools.pairwise(cuts)]
        ids = np.concatenate(parts)
        if ids.max(initial=0) < self.vocab_size:
            return ids
        # Their makers' library drops such a byte after splitting and before merging, so its neighbours may join.
        words = (word.encode().translate(None, self.absent) for word in regex.findall(self.split, text))
        return np.array([i for word in words if word for i in self.encoding._encode_single_piece(word)], np.uint32)


# Chat formats. Each yields (ids, whether the assistant says them) for a conversation that ends with an answer.


def _llama2_turns(tokenizer: Tokenizer, messages: list[Message]) -> Iterator[tuple[list[int], bool]]:
    system = ""
    if messages[0]["role"] == "system":
        system, messages = f"<<SYS>>\n{messages[0]['content']}\n<</SYS>>\n\n", messages[1:]
    if [message["role"] for message in messages] != ["user", "assistant"] * (len(messages) // 2):
        from chat import Refused

        raise Refused("in Llama 2's chat format, user and assistant take turns, after at most one system message")
    for question, answer in zip(messages[::2], messages[1::2], strict=True):
        yield [] if tokenizer.bos_id is None else [tokenizer.bos_id], False
        yield tokenizer.encode(f"[INST] {(system + question['content']).strip()} [/INST]"), False
        yield [*tokenizer.encode(f" {answer['content'].strip()} ", continues=True), tokenizer.eos_id], True
        system = ""


def _llama3_turns(tokenizer: Tokenizer, messages: list[Message]) -> Iterator[tuple[list[int], bool]]:
    start, end, end_of_turn = (tokenizer.special[marker] for marker in CHAT_MARKERS["llama3"])
    yield [tokenizer.start_id], False
    for message in messages:
        yield [start, *tokenizer.encode(message["role"]), end, *tokenizer.encode("\n\n")], False
        yield [*tokenizer.encode(message["content"].strip()), end_of_turn], message["role"] == "assistant"


def _chatml_turns(tokenizer: Tokenizer, messages: list[Message]) -> Iterator[tuple[list[int], bool]]:
    start, end = (tokenizer.special[marker] for marker in CHAT_MARKERS["chatml"])
    default = re.search(r"<\|im_start\|>system(?:\n|\\n)([^{}+~<]+)<\|im_end\|>", tokenizer.chat_template)
    if default and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": default[1].replace("\\n", "\n").replace("\\'", "'")}, *messages]
    if tokenizer.bos_id is not None and "bos_token" in tokenizer.chat_template:
        yield [tokenizer.bos_id], False
    for message in messages:
        if message["role"] == "assistant":  # cut where a prompt ends, so that training sees what generation will
            yield [start, *tokenizer.encode("assistant\n")], False
            yield [*tokenizer.encode(message["content"], continues=True), end], True
        else:
            yield [start, *tokenizer.encode(f"{message['role']}\n{message['content']}"), end], False
        yield tokenizer.encode("\n", continues=True), False


# Reading tokenizer files.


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


def _split_pattern(pre_tokenizer: dict[str, Any]) -> str:
    match pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        case [*first, {"type": "ByteLevel", "add_prefix_space": False} as last]:
            match first, last.get("use_regex", True):
                case [], True:
                    return GPT2_SPLIT
                case [{"type": "Digits", "individual_digits": True}], True:
                    return DIGITS_THEN_GPT2_SPLIT
                case [{"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": split}}], False:
                    if split in (GPT2_SPLIT, LLAMA3_SPLIT, LLAMA3_SPLIT.replace("{1,3}", "")):
                        return split
    raise ValueError(f"its pre-tokenizer cannot be reproduced exactly: {json.dumps(pre_tokenizer)[:200]}")


def _check_merges(vocab: dict[str, int], merges: list[tuple[str, str]], whole_words_first: bool) -> None:
    """tiktoken joins any two pieces that make a token, lowest id first. The file's merges must come to the same."""
    made = [vocab[left + right] for left, right in merges]
    if made != sorted(made):
        raise ValueError("its ids do not follow the order of its merges, so it cannot be reproduced exactly")
    listed = set(merges)
    for token, rank in vocab.items():
        if whole_words_first and all(
            (token[:i], token[i:]) in listed for i in range(1, len(token)) if token[:i] in vocab and token[i:] in vocab
        ):
            continue
        parts = list(token)
        while len(parts) > 2:
            lowest, i = min((vocab.get(a + b, rank), i) for i, (a, b) in enumerate(itertools.pairwise(parts)))
            if lowest >= rank:
                break
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
        if len(parts) > 1 and tuple(parts) not in listed:
            raise ValueError(f"its merges do not lead to the token {token!r}, so it cannot be reproduced exactly")


def _from_json(content: bytes) -> Tokenizer:
    """Hugging Face's format, where it is a byte-level BPE that tiktoken runs to the same ids."""
    spec = json.loads(content)
    model, added = spec["model"], spec.get("added_tokens") or []
    if model.get("type", "BPE") != "BPE" or model.get("byte_fallback") or not spec.get("pre_tokenizer"):
        raise ValueError("it is not a byte-level BPE; for a SentencePiece model, give its tokenizer.model")
    options = [key for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix") if model.get(key)]
    options += ["normalizer"] if spec.get("normalizer") else []
    options += [f"added token {token['content']!r}" for token in added if not token["special"]]
    special = {token["content"]: token["id"] for token in added}
    vocab = {token: i for token, i in model["vocab"].items() if token not in special}
    if model.get("unk_token") and not all(chr(char) in vocab for char in BYTE_TO_CHAR.values()):
        options.append("unk_token")
    if options:
        raise ValueError(f"its {options[0]} cannot be reproduced exactly")
    merges = [(a, b) for a, b in (m.split(" ") if isinstance(m, str) else m for m in model["merges"])]
    _check_merges(vocab, merges, model.get("ignore_merges", False))
    to_byte = {char: byte for byte, char in BYTE_TO_CHAR.items()}
    ranks = {token.translate(to_byte).encode("latin-1"): i for token, i in vocab.items()}
    tokenizer: Tokenizer = BytePairs(ranks, _split_pattern(spec["pre_tokenizer"]), special, {"tokenizer.json": content})
    if tokenizer.pieces == ByteTokenizer().pieces and special == ByteTokenizer().special:
        tokenizer = ByteTokenizer()
    post_processor = spec.get("post_processor") or {}
    for processor in post_processor.get("processors", [post_processor]):
        if first := (processor.get("single") or [{}])[0].get("SpecialToken"):
            tokenizer.bos_id = special[first["id"]]
    return tokenizer


def _from_content(content: bytes) -> Tokenizer:
    head = content[:200].removeprefix(codecs.BOM_UTF8)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if re.match(rb'\s*\{\s*"', head):
        return _from_json(content)
    if re.match(rb"[\w+/]+=* \d+\r?\n", head):
        return _from_tiktoken(content)
    if not head.startswith(b"\n"):
        raise ValueError("it is not a SentencePiece model, a tiktoken file or a tokenizer.json")
    return SentencePiece(content)


def _apply_companions(tokenizer: Tokenizer) -> None:
    """Take the chat template and the control tokens from the other files of a Hugging Face folder."""
    settings = json.loads(tokenizer.files.get("tokenizer_config.json", b"{}"))
    generation = json.loads(tokenizer.files.get("generation_config.json", b"{}"))
    for i, token in sorted((int(i), token) for i, token in settings.get("added_tokens_decoder", {}).items()):
        if i == tokenizer.vocab_size:
            if not token["special"]:
                raise ValueError(f"its added token {token['content']!r} cannot be reproduced exactly")
            tokenizer.special[token["content"]] = i
            tokenizer.pieces.append(b"")
    template = tokenizer.files.get("chat_template.jinja", b"").decode() or settings.get("chat_template") or ""
    tokenizer.chat_template = template if isinstance(template, str) else template[0]["template"]
    if settings.get("add_bos_token") is False and isinstance(tokenizer, SentencePiece):
        tokenizer.bos_id = None
    eos = settings.get("eos_token")
    eos = tokenizer.special.get(eos["content"] if isinstance(eos, dict) else eos, tokenizer.eos_id)
    if eos < 0:
        raise ValueError("it has no end-of-text token; name one as eos_token in a tokenizer_config.json beside it")
    tokenizer.eos_id = tokenizer.eos_id if tokenizer.eos_id >= 0 else eos
    listed = generation.get("eos_token_id")
    listed = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if not all(type(i) is int for i in listed):
        raise ValueError("eos_token_id in its generation_config.json must be an id, or a list of ids")
    tokenizer.stop_ids = {tokenizer.eos_id, eos, *listed}
    ends = {"llama3": ["<|eot_id|>", "<|eom_id|>"], "chatml": ["<|im_end|>"]}.get(tokenizer.chat_format or "", [])
    tokenizer.stop_ids |= {tokenizer.special[name] for name in ends if name in tokenizer.special}


def load_tokenizer(source: str | Path) -> Tokenizer:
    """`source` is "bytes", a tokenizer file of any of the three formats, or a folder that holds one."""
    if source == "bytes":
        _apply_companions(tokenizer := ByteTokenizer())
        return tokenizer
    path = Path(source).expanduser()
    found = [p for p in (path, path / "tokenizer.model", path / "tokenizer.json") if p.is_file()]
    if not found:
        raise FileNotFoundError(f"{source}: no tokenizer here; give `bytes`, a tokenizer file or a model's folder")
    if len(found) == 2 and not found[0].read_bytes().startswith(b"\n"):
        del found[0]  # beside a tiktoken file, tokenizer.json knows more: the names of the control tokens
    try:
        loaded = _from_content(found[0].read_bytes())
        if found[0].name in ("tokenizer.model", "tokenizer.json"):
            beside = [*found[1:], *(found[0].with_name(name) for name in COMPANION_FILES)]
            loaded.files |= {file.name: file.read_bytes() for file in beside if file.is_file()}
        _apply_companions(loaded)
    except ValueError as error:
        raise ValueError(f"{found[0]}: cannot use this tokenizer: {error}") from None
    except (LookupError, TypeError, AttributeError, RuntimeError, OSError) as error:
        raise ValueError(f"{found[0]}: this tokenizer, or a settings file beside it, is damaged: {error!r}") from None
    return loaded


# Learning a vocabulary.


def train_bpe(texts: Iterable[str], vocab_size: int) -> bytes:
    """A SentencePiece BPE in Llama 2's style: it changes no text, and spells what it has not seen in bytes."""
    failures: list[Exception] = []

    def lines() -> Iterator[str]:
        try:  # the trainer skips long lines, and swallows what its iterator raises
            for line in (line for text in texts for line in text.split("\n")):
                yield from (line[start : start + 1000] for start in range(0, len(line), 1000))
        except (ValueError, OSError) as error:
            failures.append(error)

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines(), model_writer=model, model_type="bpe", vocab_size=vocab_size,
            byte_fallback=True, split_digits=True, allow_whitespace_only_pieces=True, remove_extra_whitespaces=False,
            normalization_rule_name="identity", input_sentence_size=5_000_000, minloglevel=2,
        )  # fmt: skip
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2] or "there is no text"
        failures.append(ValueError(f"cannot learn {vocab_size} tokens from this text: {reason}"))
    if failures:
        raise failures[0]
    return model.getvalue()


def decode_text(content: bytes, name: object) -> str:
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name}: byte {error.start} is not UTF-8 text; save the file as UTF-8") from None
    return text


def _read_texts(paths: list[Path]) -> Iterator[str]:
    """Plain text and JSONL, gzipped or not. For the other formats, give `data.read_documents` to `train_bpe`."""
    inside = (sorted(glob.glob(f"{glob.escape(str(p))}/**", recursive=True)) if p.is_dir() else [p] for p in paths)
    for path in (Path(name) for names in inside for name in names if not Path(name).is_dir()):
        content = path.read_bytes()
        try:
            text = decode_text(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content, path)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise ValueError(f"{path}: this compressed file is damaged or cut short") from None
        is_jsonl = re.match(r'\s*(\[\s*)?\{\s*"', text)
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            try:
                yield json.loads(line)["text"] + "" if is_jsonl and line.strip() else line
            except (ValueError, LookupError, TypeError, RecursionError):
                raise ValueError(f'{path}:{number}: not one JSON object with a "text" field') from None


def main() -> None:
    parser = argparse.ArgumentParser(description="Encode or decode text, or learn a BPE vocabulary.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (("encode", "text on stdin to a JSON list of ids"), ("decode", "a JSON list of ids to text")):
        commands.add_parser(name, help=summary).add_argument("tokenizer", help="`bytes`, a file or a model's folder")
    train = commands.add_parser("train", help="learn a vocabulary from text or JSONL files")
    train.add_argument("files", nargs="+", type=Path)
    train.add_argument("--vocab_size", type=int, required=True)
    train.add_argument("--out", type=Path, required=True, help="the folder for tokenizer.model")
    args = parser.parse_args()
    try:
        if args.command == "train":
            if (target := args.out / "tokenizer.model").exists():
                raise FileExistsError(f"{target} exists, and a model may depend on it; choose another --out")
            model = train_bpe(_read_texts(args.files), args.vocab_size)
            args.out.mkdir(parents=True, exist_ok=True)
            target.write_bytes(model)
            print(f"Wrote {target}. Train with --data.tokenizer {args.out}", file=sys.stderr)
            return
        tokenizer, text = load_tokenizer(args.tokenizer), decode_text(sys.stdin.buffer.read(), "stdin")
        if args.command == "encode":
            print(json.dumps(tokenizer.encode(text)))
        elif re.fullmatch(r"\s*\[[-\d,\s]*\]\s*", text):
            sys.stdout.buffer.write(tokenizer.decode(json.loads(text)).encode())
        else:
            raise ValueError("stdin must hold a JSON list of ids, such as [72, 105]")
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
