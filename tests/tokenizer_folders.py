"""Small tokenizers of every kind, in folders as people have them."""

import base64
import hashlib
import io
import json
from functools import cache

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from support.formats.tokenizer_export import tokenizer_files
from tokenizer import load_tokenizer, train_bpe

from helpers import SAMPLE_TEXT, oracle

TEXT = SAMPLE_TEXT[:20_000]
MARKERS = ["<|im_start|>", "<|im_end|>"]


def added(content, **flags):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"content": content, "special": True} | plain | flags


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def in_transformers(folder):
    """Without this argument, transformers would look for a Mistral's tokenizer in Mistral's own package."""
    return oracle("transformers").AutoTokenizer.from_pretrained(folder, fix_mistral_regex=False)


def export(tokenizer, folder):
    return write(folder, tokenizer_files(tokenizer))


@cache
def learnt_bpe():
    return train_bpe([TEXT], 500)


@cache
def learnt_sentencepiece(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        vocab_size=500,
        byte_fallback=True,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


@cache
def learnt_json(kind):
    """A tokenizer.json that the library has learnt, with <s>, </s> and the MARKERS."""
    options = {"vocab_size": 500, "special_tokens": ["<unk>", "<s>", "</s>", *MARKERS], "show_progress": False}
    if kind in ("byte_level", "prefixed"):
        made = tokenizers.Tokenizer(models.BPE())
        made.normalizer = normalizers.NFC()
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefixed")
        made.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    elif kind == "unigram":
        made = tokenizers.Tokenizer(models.Unigram())
        made.normalizer = normalizers.NFKC()
        made.pre_tokenizer = pre_tokenizers.Metaspace()
        made.decoder = decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        made = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        made.normalizer = normalizers.Lowercase()
        made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        made.decoder = decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**options)
    made.train_from_iterator([TEXT, "</s> <|im_end|> [INST]"], trainer)
    made.add_tokens(["<think>"])
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return made.to_str().encode()


def tiktoken_file(monkeypatch=None):
    """With `monkeypatch` it passes for Llama 3's, whose own file takes seconds to export."""
    pieces = [bytes([i]) for i in range(256)] + [b"th", b"he", b" t", b"the", b" the", b"\n\n", b"  ", b"is", b" is"]
    content = b"".join(base64.b64encode(piece) + b" %d\n" % i for i, piece in enumerate(pieces))
    if monkeypatch:
        monkeypatch.setattr("tokenizer.LLAMA3_CHECKSUM", hashlib.sha256(b"".join(content.split())).hexdigest())
    return content


def llama_settings(**more):
    tokens = {"500": added(MARKERS[0]), "501": added(MARKERS[1]), "502": added("<think>", special=False)}
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    return {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": tokens} | names | more


def make_folder(kind, folder, **settings):
    """The kinds in KINDS are folders that transformers reads by itself."""
    plain = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    if kind in ("byte_level", "prefixed", "unigram", "wordpiece"):
        return write(folder, {"tokenizer.json": learnt_json(kind), "tokenizer_config.json": plain | settings})
    if kind == "stripping":  # as in Phi-3, whose markers swallow the space beside them
        tokens = {"3": added(MARKERS[0], lstrip=True), "4": added(MARKERS[1], rstrip=True)}
        return make_folder("byte_level", folder, added_tokens_decoder=tokens, **settings)
    write(folder, {"tokenizer.model": learnt_bpe()})
    if kind.startswith("both"):  # the tokenizer.json of the Llama 2 era, which puts a space before every part
        write(folder, {"tokenizer.json": tokenizer_files(load_tokenizer(folder))["tokenizer.json"]})
    if kind == "both_mistral":
        write(folder, {"config.json": {"model_type": "mistral"}})
    return write(folder, {"tokenizer_config.json": llama_settings(legacy=kind.endswith("legacy"), **settings)})


KINDS = [
    *("byte_level", "prefixed", "unigram", "wordpiece", "stripping"),
    *("sentencepiece", "sentencepiece_legacy", "both", "both_legacy", "both_mistral"),
]
