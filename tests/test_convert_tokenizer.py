import io

import pytest
import sentencepiece

from convert_tokenizer import tokenizer_files
from tokenizer import load_tokenizer, train_bpe

from helpers import SAMPLE_TEXT, SCRIPTS

CHAT = [{"role": role, "content": f"the {role} says so"} for role in ("system", "user", "assistant", "user")]


@pytest.fixture
def trained_here(tmp_path):
    (tmp_path / "bpe").write_bytes(train_bpe([SAMPLE_TEXT], 600))
    return tmp_path / "bpe"


@pytest.fixture
def unigram_with_nfkc(tmp_path):
    model, lines = io.BytesIO(), iter(SAMPLE_TEXT.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=600, byte_fallback=True, minloglevel=2
    )
    (tmp_path / "unigram").write_bytes(model.getvalue())
    return tmp_path / "unigram"


@pytest.mark.parametrize(
    "source", ["bytes", "smollm", "llama3_file", "sentencepiece_file", "trained_here", "unigram_with_nfkc"]
)
def test_transformers_and_we_read_an_exported_tokenizer_to_the_same_ids(tmp_path, request, transformers, source):
    ours = load_tokenizer(source if source == "bytes" else request.getfixturevalue(source))
    for name, content in tokenizer_files(ours).items():
        (tmp_path / name).write_bytes(content)
    theirs, again = transformers.AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(tmp_path)
    if source == "smollm":  # AutoTokenizer rebuilds this one from its class name, so ask the file, which is unchanged
        assert (tmp_path / "tokenizer.json").read_bytes() == ours.files["tokenizer.json"]
    for text in [] if source == "smollm" else [*SCRIPTS, "the statement is evaluated when a class is called"]:
        assert theirs.encode(text) == [ours.bos_id] * (ours.bos_id is not None) + ours.encode(text)
        assert theirs.decode(ours.encode(text)) == ours.decode(ours.encode(text))
    assert again.encode(SCRIPTS[0]) == ours.encode(SCRIPTS[0])
    assert (again.bos_id, again.eos_id, again.stop_ids) == (ours.bos_id, ours.eos_id, ours.stop_ids)
    for chat in [] if source == "unigram_with_nfkc" else [CHAT, CHAT[1:]]:
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert ours.encode_chat(chat)[0] == again.encode_chat(chat)[0] == expected
