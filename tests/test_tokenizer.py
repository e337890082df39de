import gzip
import json
import shutil

import pytest
import sentencepiece

from tokenizer import TextStream, load_tokenizer, train_bpe

from helpers import SAMPLE_TEXT, SCRIPTS, cli, launch, oracle

hypothesis, st = oracle("hypothesis"), oracle("hypothesis.strategies")
# Characters that are assigned in every Unicode version in use, and dense in the classes that split patterns test.
TEXTS = st.text(st.characters(max_codepoint=0x4FF) | st.sampled_from(" \n\r\t\u3000'sdLT019²٣.!中🔥"), max_size=40)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hi there "},
    {"role": "assistant", "content": "Hello!"},
    {"role": "user", "content": "2 + 2?"},
]


@pytest.fixture(scope="module")
def pairs(smollm, llama3_file, sentencepiece_file):
    """Kind -> our tokenizer, and the encode function of its makers' library."""
    meta = oracle("llama_models.llama3.tokenizer").Tokenizer(llama3_file)
    fast = oracle("tokenizers").Tokenizer.from_file(str(smollm / "tokenizer.json"))
    fast.encode_special_tokens = True  # as text, which is all that we ever do
    return {
        "json": (load_tokenizer(smollm), lambda text: fast.encode(text).ids),
        "tiktoken": (load_tokenizer(llama3_file), lambda text: meta.encode(text, bos=False, eos=False)),
        "sentencepiece": (
            load_tokenizer(sentencepiece_file),
            sentencepiece.SentencePieceProcessor(str(sentencepiece_file)).encode,
        ),
        "bytes": (load_tokenizer("bytes"), lambda text: list(text.encode())),
    }


def test_ids_match_the_makers_libraries_on_real_text(pairs):
    assert pairs["json"][0].encode("Hello world 123") == [19556, 905, 216, 33, 34, 35]
    for kind, (ours, theirs) in pairs.items():
        for text in [*SCRIPTS, SAMPLE_TEXT]:
            assert ours.encode(text) == theirs(text), kind


@hypothesis.settings(max_examples=1500)
@hypothesis.given(text=TEXTS)
def test_ids_match_the_makers_libraries_on_any_text(pairs, text):
    for kind, (ours, theirs) in pairs.items():
        assert ours.encode(text) == theirs(text), kind
        assert kind == "json" or ours.decode(ours.encode(text)) == text  # SmolLM2 has no tokens for some bytes


@pytest.mark.parametrize("unit", ["a", " ", "\n", "中"])
def test_a_megabyte_of_one_character_comes_back(pairs, unit):
    for ours, _ in pairs.values():
        assert ours.decode(ours.encode(text := unit * (2**20 // len(unit.encode())))) == text


def test_text_that_spells_a_control_token_stays_text(pairs):
    for ours, _ in pairs.values():
        text, control = "".join(ours.special), set(ours.special.values())
        assert not control & set(ours.encode(text)) and ours.decode(ours.encode(text)) == text
        chats = (ours.encode_chat([{"role": "user", "content": content}])[0] for content in (text, "plain"))
        assert len({tuple(i for i in ids if i in control) for ids in chats}) == 1


@pytest.mark.parametrize("text", ["This is a test", "é中🔥"])
def test_streaming_gives_whole_characters_and_the_same_text(pairs, text):
    for ours, _ in pairs.values():
        stream = TextStream(ours, continues=False)
        assert "".join(stream.add(i) for i in ours.encode(text)) == text


def test_the_kind_comes_from_the_content_and_not_the_name(tmp_path, pairs, smollm, llama3_file, sentencepiece_file):
    for kind, path in {
        "json": smollm / "tokenizer.json",
        "tiktoken": llama3_file,
        "sentencepiece": sentencepiece_file,
    }.items():
        assert load_tokenizer(shutil.copy(path, tmp_path / "x.txt")).encode(SCRIPTS[0]) == pairs[kind][1](SCRIPTS[0])


def test_chatml_matches_the_models_own_template(pairs, smollm, transformers):
    theirs = transformers.AutoTokenizer.from_pretrained(smollm)
    for chat in (CHAT, CHAT[1:], CHAT[1:3]):
        is_open = chat[-1]["role"] == "user"
        expected = theirs.apply_chat_template(chat, add_generation_prompt=is_open, return_dict=False)
        assert pairs["json"][0].encode_chat(chat)[0] == expected


def test_llama3_chat_has_metas_layout(pairs):
    ours, encode = pairs["tiktoken"]
    expected = [128000]
    for message in CHAT:
        expected += [128006, *encode(message["role"]), 128007, 271, *encode(message["content"].strip()), 128009]
    assert ours.encode_chat(CHAT)[0] == [*expected, 128006, *encode("assistant"), 128007, 271]
    assert ours.stop_ids == {128001, 128008, 128009}


def test_llama2_chat_has_metas_layout(pairs):
    ours, encode = pairs["sentencepiece"]
    first = encode("[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\n Hi there [/INST] Hello! ")
    assert ours.encode_chat(CHAT)[0] == [1, *first, 2, 1, *encode("[INST] 2 + 2? [/INST]")]


def test_only_answers_and_their_end_tokens_are_spoken(pairs):
    for ours, _ in pairs.values():
        ids, spoken = ours.encode_chat([*CHAT, {"role": "assistant", "content": "Four."}])
        answers = [i for i, is_spoken in zip(ids, spoken, strict=True) if is_spoken]
        assert ours.decode(answers).replace(" ", "") == "Hello!Four."
        assert sum(i in ours.stop_ids for i in answers) == 2 and answers[-1] in ours.stop_ids
        assert ours.bos_id is None or ours.encode_chat(CHAT[1:2])[0].count(ours.bos_id) == 1


def swap_merges(spec):
    merges = spec["model"]["merges"]
    merges[0], merges[1] = merges[1], merges[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: spec.update(normalizer={"type": "NFC"}), "normalizer"),
        (lambda spec: spec.update(pre_tokenizer={"type": "Whitespace"}), "pre-tokenizer"),
        (lambda spec: spec["model"].update(type="Unigram"), "not a byte-level BPE"),
        (lambda spec: spec["model"].update(dropout=0.1), "dropout"),
        (lambda spec: spec["added_tokens"][3].update(special=False), "added token"),
        (lambda spec: spec["model"]["merges"].pop(5), "do not lead to"),
        (swap_merges, "order of its merges"),
        (lambda spec: spec["model"].pop("vocab"), "damaged"),
    ],
)
def test_a_tokenizer_json_that_we_cannot_reproduce_is_refused(tmp_path, smollm, change, message):
    change(spec := json.loads((smollm / "tokenizer.json").read_bytes()))
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(ValueError, match=f"tokenizer.json.*{message}"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"", "not a"),
        (b"\n\xff\xff", "damaged"),
        (b"IQ== 0\n?\n", "line 2"),
    ],
)
def test_a_file_that_is_no_tokenizer_is_explained(tmp_path, content, message):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_tokenizer(tmp_path)


def test_an_unknown_chat_template_is_refused_only_for_chat(tmp_path, sentencepiece_file):
    shutil.copy(sentencepiece_file, tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "<|user|>"}')
    with pytest.raises(ValueError, match="chat template"):
        load_tokenizer(tmp_path).encode_chat(CHAT)


def test_the_command_learns_a_vocabulary_and_encodes_in_any_locale(tmp_path):
    rows = "\n".join(json.dumps({"text": line}) for line in SAMPLE_TEXT.split("\n\n"))
    (tmp_path / "rows.gz").write_bytes(gzip.compress(rows.encode("utf-16")))
    arguments = "train", tmp_path / "rows.gz", "--vocab_size", 600, "--out", tmp_path / "bpe"
    assert [cli("tokenizer.py", *arguments).returncode for _ in range(2)] == [0, 2]  # and does not overwrite it
    text, locale = "the statement  é中🔥\n", {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    ids = launch("tokenizer.py", "encode", tmp_path / "bpe", stdin=text, env=locale).stdout
    assert len(json.loads(ids)) < len(text.encode()) - 8 and load_tokenizer(tmp_path / "bpe").vocab_size == 600
    assert launch("tokenizer.py", "decode", tmp_path / "bpe", stdin=ids, env=locale).stdout == text
    assert "600 is not a token id" in cli("tokenizer.py", "decode", tmp_path / "bpe", stdin="[600]").stderr


def test_a_vocabulary_too_large_for_the_text_is_explained():
    with pytest.raises(ValueError, match="cannot learn 5000 tokens"):
        train_bpe(["a few words"], 5000)


def test_learning_skips_hidden_folders_and_names_a_cut_archive(tmp_path):
    (tmp_path / "text/.git").mkdir(parents=True)
    (tmp_path / "text/.git/index").write_bytes(b"\xff\0")
    (tmp_path / "text/z.gz").write_bytes(gzip.compress(SAMPLE_TEXT.encode())[:-50])
    result = cli("tokenizer.py", "train", tmp_path / "text", "--vocab_size", 400, "--out", tmp_path / "out")
    assert result.returncode == 2 and "z.gz: this compressed file is damaged" in result.stderr
