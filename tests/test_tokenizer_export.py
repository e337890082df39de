import pytest
import sentencepiece
from tokenizer_folders import export, learnt_sentencepiece, write

from support.formats.tokenizer_export import tokenizer_files
from tokenizer import load_tokenizer, train_bpe

from helpers import SAMPLE_TEXT, SCRIPTS

CHAT = [{"role": role, "content": f"the {role} says so"} for role in ("system", "user", "assistant", "user")]


@pytest.fixture
def trained_here(tmp_path):
    (tmp_path / "bpe").write_bytes(train_bpe([SAMPLE_TEXT], 600))
    return tmp_path / "bpe"


@pytest.fixture
def unigram_with_nfkc(tmp_path):
    return write(tmp_path, {"unigram": learnt_sentencepiece()}) / "unigram"


@pytest.fixture
def user_defined(tmp_path):
    return write(tmp_path, {"bpe": learnt_sentencepiece(model_type="bpe", user_defined_symbols="tate,(x)")}) / "bpe"


@pytest.mark.parametrize(
    "source",
    ["bytes", "smollm", "llama3_file", "sentencepiece_file", "trained_here", "unigram_with_nfkc", "user_defined"],
)
def test_transformers_and_we_read_an_exported_tokenizer_to_the_same_ids(tmp_path, request, transformers, source):
    ours = load_tokenizer(source if source == "bytes" else request.getfixturevalue(source))
    export(ours, tmp_path)
    theirs, again = transformers.AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(tmp_path)
    for text in [*SCRIPTS, "the statement is evaluated when a class is called", "▁ <0x41>"]:
        assert theirs.encode(text) == [ours.bos_id] * (ours.bos_id is not None) + ours.encode(text)
        assert theirs.decode(ours.encode(text)) == ours.decode(ours.encode(text))
    assert again.encode(SCRIPTS[0]) == ours.encode(SCRIPTS[0])
    assert (again.bos_id, again.eos_id, again.stop_ids) == (ours.bos_id, ours.eos_id, ours.stop_ids)
    for chat in (CHAT, CHAT[1:]):
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert ours.encode_chat(chat)[0] == again.encode_chat(chat)[0] == expected


def test_a_tokenizer_json_that_is_run_as_it_is_passes_through(smollm):
    assert tokenizer_files(load_tokenizer(smollm))["tokenizer.json"] == (smollm / "tokenizer.json").read_bytes()


def test_the_sentencepiece_model_that_llama_cpp_reads_gives_the_bytes():
    model = sentencepiece.SentencePieceProcessor(
        model_proto=tokenizer_files(load_tokenizer("bytes"))["tokenizer.model"]
    )
    for text in [*SCRIPTS, "<|endoftext|><unk>"]:
        assert model.encode(text) == list(text.encode())
    assert model.id_to_piece(256) == "<|endoftext|>"


@pytest.mark.parametrize("damage", [b"\x0d\x0a\x02ab", b"\x10\x01"], ids=["a piece", "the trainer"])
def test_a_field_of_the_wrong_type_that_sentencepiece_passes_over_is_refused(tmp_path, damage):
    (tmp_path / "tokenizer.model").write_bytes(train_bpe([SAMPLE_TEXT], 400) + damage)
    with pytest.raises(ValueError, match=r"tokenizer\.model: .* damaged"):
        load_tokenizer(tmp_path)
