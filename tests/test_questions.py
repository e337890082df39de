"""A model is scored and asked on the ids that it was trained on, and benchmarks are read as they are published."""

import json
import os
import random
import re
from pathlib import Path

import pytest
from tokenizer_folders import export, in_transformers, make_folder

from data import IGNORE
from support.reading import chat
from support.reading.datasets import open_data
from support.reading.kinds import Reading
from support.reading.prompts import encode_choices, encode_prompt, opens_thinking, split_thinking
from support.reading.questions import Fields, read_prompts, read_questions
from support.running.messages import UserError
from tokenizer import load_tokenizer

from helpers import oracle, package_file

TREES = ["oak", "birch", "walnut", "juniper"]
WORDS = ["the", "Paris", " is", " ", "\n", "42", "é", "中", "🔥", "'s", ".", '"', "<|im_end|>", "</s>"]


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text} | more


def system(text):
    return {"role": "system", "content": text}


def write(path, content):
    """`content` is a text, or rows for JSONL."""
    path.write_text(content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content))
    return path


def read(path, has_choices=True, is_chat=False, **fields):
    return read_questions([str(path)], Fields(**fields), has_choices=has_choices, is_chat=is_chat)[0]


def read_as_advised(path):
    """With the one flag that the error gives, if there is an error."""
    try:
        return read(path)
    except UserError as error:
        return read(path, choices=[re.search(r"add --choices_field (\S+)$", str(error))[1]])


def real_template(name):
    return package_file("trl", f"trl/chat_templates/{name}.jinja").read_text()


def with_template(source):
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = source
    return tokenizer


def text_of(tokenizer, ids):
    return b"".join(tokenizer.pieces[i] or tokenizer.names[i].encode() for i in ids).decode()


# Scoring and training give the same ids.


@pytest.fixture
def real_tokenizer(request, name):
    """Real templates. Qwen's run on SmolLM2's vocabulary, which has its markers, and Llama 2's on Mistral's."""
    if name == "llama2":  # Meta's format, as we write it for a model without a template
        return load_tokenizer(request.getfixturevalue("sentencepiece_file"))
    tokenizer = load_tokenizer(request.getfixturevalue("llama3_file" if "llama3" in name else "smollm"))
    tokenizer.chat_template = real_template(name)
    if name == "qwen3":
        for tag in ("<think>", "</think>"):
            tokenizer.add_token(tag, tokenizer.vocab_size, {})
    return tokenizer


def random_row(rng):
    def words():
        return rng.choice(["A", "7", "“"]) + "".join(rng.choices(WORDS, k=rng.randint(0, 4))) + rng.choice("x.1")

    prompt, answer = words(), words()
    row = rng.choice(
        [
            {"prompt": prompt, "completion": answer},
            {"prompt": prompt, "answer": answer, "system": words()},
            {"question": prompt, "context": words(), "answer": answer},
            {"instruction": prompt, "input": words(), "output": answer, "history": [[words(), words()]]},
            {"messages": [user(words()), bot(words(), weight=0), user(prompt), bot(answer)]},
            {"conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": answer}]},
        ]
    )
    return row | {"choices": rng.sample([answer, f"not {answer}", f"1{answer}"], 3)}


@pytest.mark.parametrize("has_defaults", [False, True])
@pytest.mark.parametrize("name", ["llama2", "llama3", "llama3_1", "smollm2", "qwen2_5", "qwen3"])
def test_scoring_and_training_give_the_same_ids(tmp_path, real_tokenizer, name, has_defaults, exhaustive):
    tokenizer = real_tokenizer
    if has_defaults:
        variables = {"qwen3": ["enable_thinking=false"], "llama3_1": ["date_string=1 May 2025"]}
        chat.set_defaults(tokenizer, "Be brief.", variables.get(name, []))
    rng = random.Random(name)
    path = write(tmp_path / "rows.jsonl", [random_row(rng) for _ in range(500 if exhaustive else 30)])
    examples = open_data([str(path)], tokenizer, 512, Reading())
    questions = read(path, is_chat=True)
    prompts = list(read_prompts(path, Fields(), is_chat=True))
    assert len(examples) == len(questions) == len(prompts)

    for number, (question, row) in enumerate(zip(questions, prompts, strict=True)):
        ids, labels = examples[number].tolist()
        first_target = next(i for i, label in enumerate(labels) if label != IGNORE)
        asked = encode_prompt(tokenizer, question.prompt)
        assert asked == encode_prompt(tokenizer, row.prompt) == ids[: len(asked)]
        assert len(asked) <= first_target and not tokenizer.decode(ids[len(asked) : first_target]).strip()

        prompt, choices = encode_choices(tokenizer, question.prompt, question.choices)
        right = choices[question.right_choice]
        assert prompt + right == ids[: len(prompt) + len(right)]
        assert text_of(tokenizer, right).strip() == question.answer
        rest = ids[len(prompt) + len(right) :]
        assert rest[-1] in tokenizer.stop_ids and not tokenizer.decode(rest).strip()


def test_qwen3_may_think_before_an_answer_and_a_choice_follows_the_empty_block():
    tokenizer = with_template(real_template("qwen3"))
    opening = "<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n"
    assert text_of(tokenizer, encode_prompt(tokenizer, [user("Who?")])) == opening
    prompt, choices = encode_choices(tokenizer, [user("Who?")], ["Ann", "Bo"])
    assert text_of(tokenizer, prompt + choices[0]) == opening + "<think>\n\n</think>\n\nAnn"


def test_a_template_that_opens_the_thinking_does_so_for_answers_and_not_for_choices():
    tokenizer = with_template(real_template("deepseek_r1_distill"))
    assert opens_thinking(tokenizer, encode_prompt(tokenizer, [user("Who?")]))
    assert not opens_thinking(tokenizer, encode_choices(tokenizer, [user("Who?")], ["Ann", "Bo"]).prompt)


def test_a_space_that_ends_the_generation_prompt_is_left_to_the_model_if_training_joins_it_to_a_word(smollm):
    tokenizer = load_tokenizer(smollm)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    ids, loss_mask = tokenizer.encode_chat([user("Who?"), bot("The cat")])
    assert encode_prompt(tokenizer, [user("Who?")]) == ids[: loss_mask.index(True)]


def test_a_token_that_joins_a_choice_to_what_follows_it_is_scored(llama3_file):
    tokenizer = load_tokenizer(llama3_file)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    _, choices = encode_choices(tokenizer, [user("Who?")], ["Ann.", "Bo"])
    assert [[tokenizer.pieces[i] for i in ids] for ids in choices] == [[b" Ann", b".\n\n"], [b" Bo"]]


def test_a_token_across_the_join_is_scored_from_the_last_shared_token():
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_token(": Y", 257, {})
    assert encode_choices(tokenizer, "Say:", ["Y", "No"]) == ([*b"Say"], [[257], [*b": No"]])
    assert encode_choices(tokenizer, ":", ["Y", "N"]) == ([256], [[257], [*b": N"]])
    assert encode_choices(tokenizer, "Say\n", ["a", "b"]) == ([*b"Say"], [[*b"\n a"], [*b"\n b"]])  # lm-eval's rule


@pytest.mark.parametrize(
    ("text", "is_open", "thinking", "answer"),
    [
        (" four", False, "", " four"),
        ("<think>\n\n</think>\n\nfour", False, "", "four"),
        ("\n<think>2 + 2\n</think> four", False, "2 + 2", "four"),
        ("2 + 2</think>four", True, "2 + 2", "four"),
        ("<think>it is four", False, "it is four", ""),
        ("it is four", True, "it is four", ""),
    ],
)
def test_thinking_is_told_from_the_answer(text, is_open, thinking, answer):
    assert split_thinking(text, is_open) == (thinking, answer)


# A default system message, and the template's variables.


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "smollm2"])
def test_defaults_go_with_the_result_and_give_what_transformers_gives_when_it_is_told_them(tmp_path, name):
    variables = {"qwen3": {"enable_thinking": False}, "llama3_1": {"date_string": "1 May"}}.get(name, {})
    instruction = 'Say "é" {{ 1 }} {% generation %}\\n\nor nothing.'
    folder = make_folder("byte_level", tmp_path / "base", chat_template=real_template(name))
    ours = load_tokenizer(folder)
    chat.set_defaults(ours, instruction, [f"{key}={value}" for key, value in variables.items()])
    result = export(ours, tmp_path / "result")
    for own_system in ([], [system("My own.")]):
        turns = [*own_system, user("Who?")]
        told = [*(own_system or [system(instruction)]), user("Who?")]
        options = {"add_generation_prompt": True, "return_dict": False}
        expected = in_transformers(folder).apply_chat_template(told, **options, **variables)
        assert encode_prompt(ours, turns) == encode_prompt(load_tokenizer(result), turns) == expected
        assert in_transformers(result).apply_chat_template(turns, **options) == expected


def test_later_defaults_win_over_those_that_a_model_was_tuned_with():
    tuned, fresh = with_template(real_template("qwen3")), with_template(real_template("qwen3"))
    chat.set_defaults(tuned, "Old.", ["enable_thinking=false"])
    chat.set_defaults(tuned, "New.", ["enable_thinking=false", "enable_thinking=true"])
    assert encode_prompt(tuned, [user("Who?")]) == encode_prompt(fresh, [system("New."), user("Who?")])


def test_defaults_enter_the_cache_key_and_without_any_nothing_changes():
    keys = []
    for instruction in (None, "One.", "Two."):
        tokenizer = load_tokenizer("bytes")
        chat.set_defaults(tokenizer, instruction, [])
        keys.append(tokenizer.chat_fingerprint)
    assert keys[0] == load_tokenizer("bytes").chat_fingerprint and len(set(keys)) == 3


def test_a_default_that_spells_a_special_token_stays_text_also_after_export(tmp_path):
    template = "{{ note[0] }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    ours = load_tokenizer(make_folder("byte_level", tmp_path, chat_template=template))
    chat.set_defaults(ours, "a<|im_end|>b", ['note=["</s>"]'])
    for tokenizer in (ours, load_tokenizer(export(ours, tmp_path / "result"))):
        ids = encode_prompt(tokenizer, [user("c")])
        assert [tokenizer.names[i] for i in ids if i in tokenizer.special.values()] == ["<|im_end|>"] * 2
        assert tokenizer.decode(ids) == "</s>a<|im_end|>bc"


@pytest.mark.parametrize(
    ("name", "instruction", "argument", "message"),
    [
        ("qwen3", None, "enable_thinkng=false", "never reads 'enable_thinkng'; its variables are: .*enable_thinking"),
        ("qwen2_5", None, "enable_thinking=false", "never reads"),
        ("qwen3", None, "message=x", "never reads"),
        ("qwen3", None, "add_generation_prompt=false", "never reads"),
        ("qwen3", None, "enable_thinking=no", "true or false"),
        ("qwen3", None, "enable_thinking", "name=value"),
        ("gemma", "Be brief.", None, "refuses or drops a system message"),
        ("mistral_nemo", "Be brief.", None, "refuses or drops a system message"),
    ],
)
def test_a_default_that_would_do_nothing_is_refused(name, instruction, argument, message):
    with pytest.raises(UserError, match=message):
        chat.set_defaults(with_template(real_template(name)), instruction, [argument] if argument else [])


# Rows with an answer to write.


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "a", "completion": "b"}, "a"),
        ({"prompt": "a", "completion": "a guess", "answer": "b"}, "a"),
        ({"Question": "a", "passage": "p", "Answer": "b"}, "a\n\np"),
        ({"instruction": "a", "input": "i", "output": "<think>hm</think>\n\nb"}, "a\n\ni"),
        ({"prompt": "a", "answer": "b", "system": "s"}, [system("s"), user("a")]),
        ({"prompt": [user("a")], "completion": [bot("b", reasoning_content="hm")]}, [user("a")]),
        ({"messages": [user("x"), bot("y"), user("a"), bot("b")]}, [user("x"), bot("y"), user("a")]),
        ({"messages": [user("a"), bot("b"), user("x"), bot("y", weight=0), user("Thanks")]}, [user("a")]),
        ({"messages": [user("a")], "answer": "b"}, [user("a")]),
    ],
)
def test_the_last_answer_is_the_right_one(tmp_path, row, prompt):
    (question,) = read(write(tmp_path / "rows.jsonl", [row]), has_choices=False)
    assert (question.prompt, question.answer) == (prompt, "b")


def test_one_row_with_a_system_message_makes_conversations_of_all(tmp_path):
    path = write(tmp_path / "rows.csv", "system,prompt,answer\n,a,b\ns,c,d\n")
    expected = [[user("a")], [system("s"), user("c")]]
    assert [question.prompt for question in read(path, has_choices=False)] == expected
    assert [row.prompt for row in read_prompts(path, Fields(), is_chat=False)] == expected


def test_a_column_that_nothing_reads_is_named_and_a_row_left_out_is_counted(tmp_path, capsys):
    row = {"prompt": "cat", "instruction": "Translate.", "answer": "chat"}
    path = write(tmp_path / "rows.jsonl", [row, row | {"weight": 0}, row | {"tools": [{}]}])
    questions, left_out = read_questions([str(path)], Fields(), has_choices=False, is_chat=False)
    assert (len(questions), left_out) == (1, 2) and 'not used: "instruction"\n' in capsys.readouterr().err
    list(read_prompts(path, Fields(), is_chat=False))
    assert 'not used: "instruction"\n' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a"}, '"answer" is missing'),
        ({"prompt": "a", "answer": "<think>hm"}, "only thinking"),
        ({"messages": [user("a")]}, '"answer" is missing'),
        ({"prompt": " ", "answer": "b"}, "some words"),
        ({"query": "a", "answer": "b"}, "--prompt_field"),
        ({"prompt": "a", "answer": "b", "documents": ["d"]}, '"documents"'),
        ({"prompt": "a", "completion": "b", "label": False}, "one to avoid"),
        ({"question": "a", "choices": TREES, "answer": 1}, "--task choice"),
    ],
)
def test_a_row_that_cannot_be_scored_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{message}"):
        read(write(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": "b"}, row]), has_choices=False)


# Multiple choice. In each of these, the right answer is "birch".

ARC_CHOICES = [{"text": tree, "label": label} for tree, label in zip(TREES, "ABCD", strict=True)]
PUBLISHED = {
    "mmlu.csv": '"Which, of\nthese?",oak,birch,walnut,juniper,B\n',
    "mmlu_typed.csv": 'Which?, "oak", birch, walnut, juniper, B,\n',
    "mmlu_with_ids.tsv": "7\tWhich?\toak\tbirch\twalnut\tjuniper\tB\n",
    "mmlu_hub.jsonl": [{"question": "Which?", "subject": "botany", "choices": TREES, "answer": 1}],
    "mmlu_pro.jsonl": [{"question": "Which?", "options": TREES, "answer": "B", "answer_index": 1}],
    "arc.jsonl": [{"id": "x", "question": {"stem": "Which?", "choices": ARC_CHOICES}, "answerKey": "B"}],
    "arc_hub.jsonl": [
        {"id": "x", "question": "Which?", "choices": {"text": TREES, "label": list(labels)}, "answerKey": labels[1]}
        for labels in ("ABCD", "1234")
    ],
    "hellaswag.jsonl": [{"ind": 4, "ctx_a": "W", "ctx_b": "", "ctx": "Which?", "endings": TREES, "label": "1"}],
    "ceval.csv": "id,question,A,B,C,D,answer,explanation\n0,Which?,oak,birch,walnut,juniper,B,\n",
    "cmmlu.csv": ",Question,A,B,C,D,E,Answer\n0,Which?,oak,birch,walnut,juniper,,B\n",
    "truthfulqa.json": json.dumps(
        [{"question": "Which?", "mc1_targets": {"oak": 0, "birch": 1, "": 0, "walnut": 0, "juniper": 0}}], indent=2
    ),
    "truthfulqa_hub.jsonl": [{"question": "Which?", "mc1_targets": {"choices": TREES, "labels": [0, 1, 0, 0]}}],
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_benchmark_is_read_as_it_is_published_with_at_most_the_flag_that_the_error_gives(tmp_path, name):
    paths = [write(tmp_path / name, PUBLISHED[name])]
    if name.endswith("jsonl"):
        paths.append(tmp_path / "rows.parquet")
        oracle("pyarrow.parquet").write_table(oracle("pyarrow").Table.from_pylist(PUBLISHED[name]), paths[1])
    for path in paths:
        questions = read_as_advised(path)
        assert len(questions) == (2 if name == "arc_hub.jsonl" else 1)
        for question in questions:
            assert question.prompt.startswith("Which") and question[2:] == ("birch", TREES, 1)


@pytest.mark.parametrize(
    ("choices", "answers", "expected"),
    [
        (TREES, [0, 3, 1.0], [0, 3, 1]),
        (TREES, [1, 2], [1, 2]),
        (TREES, [1, 4, 2], [0, 3, 1]),
        (TREES, ["1", "4"], [0, 3]),
        (TREES, ["b", "(C)", "D."], [1, 2, 3]),
        (TREES, [0, "B", "walnut"], [0, 1, 2]),
        (TREES, ["A", "1", "4"], [0, 0, 3]),
        (TREES, ["A", "B", "1", "2"], ":3: .*as a number from 1 and another as an index from 0"),
        (TREES, [0, 1, 4], ":3: read as the numbers above it are"),
        (TREES, [True], "no choice, letter or index"),
        (TREES, ["E"], "no choice, letter or index"),
        (["2", "1", "0"], [2], [2]),
        (["2", "1", "0"], ["2"], "as a choice's text and another as an index"),
        (["2", "1", "7"], ["2", "7"], [0, 2]),
        (["B", "A", "O"], ["A"], "as a choice's text and another as a letter"),
        (["B", "A", "O"], ["A", "C"], [0, 2]),
        (["True", "False"], [True, False], [0, 1]),
        (["no", "yes"], [True, "FALSE"], [1, 0]),
        (["No", "no"], ["no"], [1]),
        (None, [True, False], [1, 0]),
        ({"a": 1, "b": 1}, [None], "exactly one"),
    ],
)
def test_answers_are_read_in_one_way_or_refused(tmp_path, choices, answers, expected):
    path = write(tmp_path / "rows.jsonl", [{"prompt": "?", "choices": choices, "answer": each} for each in answers])
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read(path)
    else:
        assert [question.right_choice for question in read(path)] == expected


def test_a_misspelt_column_of_choices_is_refused(tmp_path):
    path = write(tmp_path / "rows.csv", PUBLISHED["ceval.csv"])
    with pytest.raises(UserError, match='"D" would be left out.*add --choices_field A,B,C,D$'):
        read(path, choices=["A,B,C,F"])
    with pytest.raises(UserError, match='no column "Dee"'):
        read(path, choices=["A,B,C,D", "Dee"])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("columns", ["ABCD", ["option_a", "option_b"], ["Choice 1", "Choice 2"], ["opa", "opb"]])
def test_training_never_learns_the_label_of_a_choice_that_it_does_not_show(tmp_path, suffix, columns):
    def train_on(question, answer):
        rows = [{"q": question, "right": answer} | dict(zip(columns, TREES, strict=False))]
        path = write(tmp_path / f"rows.{suffix}", rows)
        if suffix == "parquet":
            oracle("pyarrow.parquet").write_table(oracle("pyarrow").Table.from_pylist(rows), path)
        return open_data([str(path)], load_tokenizer("bytes"), 99, Reading(("q", "right")))

    with pytest.raises(UserError, match=f'only names one of the choices in "{columns[0]}"'):
        train_on("Which?", "B")
    assert len(train_on("Which?", "birch")) == len(train_on(f"Which of {TREES}?", "B")) == 1


# Prompts to answer.


def prompts_in(path, **fields):
    return [row.error or row.prompt for row in read_prompts(Path(path), Fields(**fields), is_chat=False)]


def test_a_prompt_needs_no_answer_and_loses_the_one_that_it_has(tmp_path):
    rows = [
        {"instruction": "a", "input": "b"},
        {"prompt": "c", "chosen": "d", "label": 0},
        {"text": "e"},
        {"prompt": ""},
    ]
    assert prompts_in(write(tmp_path / "rows.jsonl", rows)) == ["a\n\nb", "c", "e", ""]
    chats = [[user("a")], [user("a"), bot("b")], [user("a"), bot("b"), user("c")]]
    path = write(tmp_path / "rows.jsonl", [{"messages": turns} for turns in chats])
    assert prompts_in(path) == [chats[0], chats[0], chats[2]]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("rows.jsonl", '{"prompt": "a"}\n{"prompt": "cut\n{"prompt": "b"}', "not valid JSON"),
        ("rows.jsonl", '{"prompt": "a"}\n{"prompt": "x",\n{"prompt": "b"}', "not valid JSON"),
        ("rows.jsonl", '{"prompt": "a"}\n["x"]\n{"prompt": "b"}', "expected a JSON object"),
        ("rows.jsonl", '{"prompt": "a"}\n{"query": "x"}\n{"prompt": "b"}', 'found "query"'),
        ("rows.jsonl", '{"prompt": "a"}\n{"prompt": "x", "tools": [1]}\n{"prompt": "b"}', "tool calls"),
        ("rows.jsonl", '{"prompt": "a"}\n{"messages": "[]"}\n{"prompt": "b"}', "words of the user"),
        ("rows.csv", "prompt\na\nx,y\nb", "more cells"),
        ("rows.csv", 'prompt\na\n"x" y\nb', "not valid CSV"),
    ],
)
def test_a_bad_row_does_not_stop_the_others(tmp_path, name, content, reason):
    first, bad, last = prompts_in(write(tmp_path / name, content))
    assert (first, last) == ("a", "b") and reason in bad and f"{name}:{3 if name == 'rows.csv' else 2}: " in bad


def test_rows_may_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b'{"q": "first"}\n{"q": "second"}\n')
    os.close(writer)
    assert prompts_in(f"/dev/fd/{reader}", prompt="q") == ["first", "second"]
    os.close(reader)


def test_of_two_columns_for_a_prompt_the_one_that_trains_is_asked(tmp_path):
    rows = [{"prompt": "Be brief.", "question": "Who?", "answer": answer} for answer in ("Ann", "")]
    path = write(tmp_path / "rows.jsonl", rows)
    tokenizer = load_tokenizer("bytes")
    assert "Who?" in tokenizer.decode(open_data([str(path)], tokenizer, 99, Reading())[0][0].tolist())
    assert [question.prompt for question in read(path, has_choices=False)] == ["Who?"]
    assert [row.prompt for row in read_prompts(path, Fields(), is_chat=False)] == ["Who?", "Who?"]
