"""evaluate.py --task, against lm-eval's rules applied to transformers' logits and generation."""

import json
import statistics
import sys
from fractions import Fraction
from itertools import chain, repeat

import pytest
import torch

import evaluate
import generate
import model as model_module
from model import MegabyteConfig, build
from support.reading.answers import compared_part
from support.reading.prompts import ChoiceIds
from support.reading.questions import Question
from support.running.messages import UserError

from helpers import cli, random_llama, run, save_model

ROWS = [
    {"prompt": "The capital of France is", "choices": ["Paris", "Rome", "a small town"], "answer": 0},
    {"prompt": "Two and two: ", "choices": ["five", "four"], "answer": "B"},
    {"prompt": "Say it\n", "choices": ["it", "something else", "<|endoftext|>"], "answer": "something else"},
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("is_chat", [False, True])
def test_choices_are_ranked_as_lm_eval_ranks_them(tmp_path, sentencepiece_file, transformers, is_chat):
    folder = save_model(random_llama(vocab_size=32000), tmp_path / "model", sentencepiece_file)
    words = "--data", write(tmp_path / "rows.jsonl", ROWS), "--task", "choice", "--out", tmp_path / "out.jsonl"
    result = cli("evaluate.py", folder, *words, *["--chat"] * is_chat)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    right = {"accuracy": [], "accuracy_norm": []}
    for row, ours, answer in zip(ROWS, results_in(tmp_path / "out.jsonl"), [0, 1, 1], strict=True):
        turns = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        prompt = prompt if is_chat else row["prompt"]
        before = tokenizer.encode(prompt.rstrip(), add_special_tokens=not is_chat)
        sums = []
        for choice in row["choices"]:
            whole = f"{prompt} {choice}"
            if is_chat:  # the training example, without what closes the answer
                example = [*turns, {"role": "assistant", "content": choice}]
                whole = tokenizer.apply_chat_template(example, tokenize=False).removesuffix(" </s>")
            after = tokenizer.encode(whole, add_special_tokens=not is_chat)[len(before) :]
            scores = model(torch.tensor([before + after])).logits[0, len(before) - 1 : -1].log_softmax(-1)
            sums.append(scores[range(len(after)), after].sum().item())
        assert ours["log_probabilities"] == pytest.approx(sums, abs=1e-3) and ours["answer"] == answer
        right["accuracy"].append(torch.tensor(sums).argmax().item() == answer)
        lengths = torch.tensor([len(choice) for choice in row["choices"]])
        right["accuracy_norm"].append((torch.tensor(sums) / lengths).argmax().item() == answer)
    expected = {key: statistics.mean(values) for key, values in right.items()} | {"count": 3}
    expected |= {f"{key}_stderr": statistics.stdev(values) / 3**0.5 for key, values in right.items()}
    assert json.loads(result.stdout) == pytest.approx(expected)


def test_answers_are_the_greedy_ones_of_transformers_in_any_batch(tmp_path, sentencepiece_file, transformers):
    folder = save_model(random_llama(vocab_size=32000), tmp_path / "model", sentencepiece_file)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = []
    for number, prompt in enumerate(["One", "A longer question than that", "Why?", "And a fourth"]):
        ids = tokenizer.encode(prompt, return_tensors="pt")
        said = tokenizer.decode(model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :])
        rows.append({"q": prompt, "a": said if number else "not what it says"})
    words = "--task", "answer", "--prompt_field", "q", "--response_field", "a", "--max_new_tokens", 4, "--batch_size", 3
    result = cli("evaluate.py", folder, "--data", write(tmp_path / "rows.jsonl", rows), *words)
    assert json.loads(result.stdout) == {"count": 4, "accuracy": 0.75, "accuracy_stderr": 0.25, "cut_off": 4}
    assert "rows.jsonl:1: 'One'" in result.stderr and "expected 'not what it says'" in result.stderr
    words = "--prompts", tmp_path / "rows.jsonl", "--prompt_field", "q", "--max_new_tokens", 4, "--temperature", 0
    assert json.loads(cli("generate.py", folder, *words).stdout.splitlines()[1])["completion"].strip() == rows[1]["a"]


def random_megabyte():
    torch.manual_seed(0)
    model = build(MegabyteConfig(257, 4, 8, 1, 2, 16, 1, 2, max_seq_len=32))
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def random_rows():
    """The last two fit a context of 32 alone, and would not if they were padded to each other."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, [1, 3]), (5, [9, 1, 2]), (9, [1, 1]), (8, [4, 2, 6, 1, 5]), (13, [2, 2]), (29, [3, 1]), (25, [7, 2])]

    def ids(length):
        return torch.randint(256, (length,), generator=generator).tolist()

    return [ChoiceIds(ids(length), [ids(n) for n in choices]) for length, choices in shapes]


@pytest.mark.parametrize("batch_size", [1, 3, None])
@pytest.mark.parametrize("kind", ["llama", "megabyte", "window", "no cache"])
def test_a_choice_has_the_log_probability_that_one_plain_forward_pass_gives(monkeypatch, kind, batch_size):
    model = random_megabyte() if kind == "megabyte" else random_llama(max_seq_len=32)
    if kind == "window":

        def window(config, query, key, has_cache):
            return ((key <= query) & (key > query - 3) & (key >= 0)) | (key == query)

        monkeypatch.setattr(model_module, "attention_mask", window)
    if kind == "no cache":  # each token also sees the one before it, which no cache keeps

        def refuse(config):
            raise UserError("model.py computes other logits with its cache than without")

        model.embed_tokens.register_forward_hook(lambda _, __, x: x + torch.nn.functional.pad(x, (0, 0, 1, -1)))
        monkeypatch.setattr(evaluate, "check_cache", refuse)
    monkeypatch.setattr("loss.chunk_size", lambda _: 5)
    rows = random_rows()
    for row, sums in zip(rows, evaluate.choice_log_probabilities(model, rows, batch_size), strict=True):
        expected = []
        for choice in row.choices:
            logits = model(torch.tensor([row.prompt + choice[:-1]]))[0, len(row.prompt) - 1 :]
            expected.append(logits.log_softmax(-1)[range(len(choice)), choice].sum().item())
        assert sums == pytest.approx(expected, abs=1e-4)


def test_a_prompt_is_computed_once_and_no_batch_is_larger_than_asked():
    model, shapes = random_llama(), []
    model.embed_tokens.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    rows = [ChoiceIds([7] * 100, [[i, i] for i in range(20)])] * 5
    evaluate.choice_log_probabilities(model, rows, batch_size=2)
    assert max(shape[0] for shape in shapes) == 2
    assert sum(shape.numel() for shape in shapes) == 5 * (100 + 20)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("We pay $29.00.", 29),
        ("There are 72, so", 72),
        ("3 + 4 = 7, so it is $1,250,000.50", 1_250_000.5),
        ("1,2,3", 3),
        ("1,2345", 2345),
        ("It falls to -5.", -5),
        ("a loss of −$1,000", -1000),
        ("答案是-5", -5),
        ("10-4", 4),
        ("(9)-4", 4),
        ("COVID-19", 19),
        ("about .5", 0.5),
        ("Done.5", 5),
        ("3/4", 0.75),
        ("7/0", 0),
        (r"\boxed{-\frac{1}{4}}", -0.25),
        (r"\boxed{1{,}000}", 1000),
        (r"\boxed{70,\!000}", 70_000),
        (r"70\,000", 70_000),
        (r"x = \frac{-3}{4}", -0.75),
        (r"-2\frac{1}{2}", -2.5),
        ("2 1/2 cups", 2.5),
        ("step 2 5/4", 1.25),
        ("2.5e-1 m", 0.25),
        ("12345678901234567891", 12345678901234567891),
        ("none", None),
    ],
)
def test_the_last_number_is_compared_by_value(text, value):
    assert compared_part(text, "number") == (None if value is None else Fraction(value))


@pytest.mark.parametrize(
    ("text", "pattern", "expected"),
    [
        (" 1,000 \n", None, "1,000"),
        ("3 + 4 = 7, so it is $1,250.00.", r"-?\d[\d,]*(?:\.\d+)?", 1250),
        ("72, then", r"-?\d[\d,]*", 72),
        ("2 * 9 = 18\n#### 18", r"#### (\S+)", 18),
        ("(A) or rather (C)", r"\((\w)\)", "C"),
        ("C", r"\((\w)\)", "C"),
    ],
)
def test_what_a_pattern_compares(text, pattern, expected):
    assert compared_part(text, pattern) == expected


@pytest.fixture
def score_script(tmp_path, monkeypatch, capsys):
    """evaluate.py --task answer on one row, with a model that says `script` to any prompt and then ends its turn."""
    folder = save_model(random_llama(dim=16, n_layers=1, n_heads=2, max_seq_len=4096), tmp_path / "model")
    decode = generate.decode

    def call(script, answer, *flags):
        def scripted_decode(model, rows, sampler, *more):
            tokens = chain(script.encode()[len(rows[0].ids) :], repeat(256))
            decode(model, rows, lambda *_: torch.tensor([next(tokens)]), *more)

        monkeypatch.setattr(generate, "decode", scripted_decode)
        rows = write(tmp_path / "rows.jsonl", [{"question": "Well?", "answer": answer}])
        arguments = ["evaluate.py", folder, "--data", rows, "--task", "answer", "--device", "cpu", *flags]
        monkeypatch.setattr(sys, "argv", [str(argument) for argument in arguments])
        monkeypatch.setattr(evaluate, "tune_malloc", lambda: None)
        evaluate.main()
        scores = json.loads(capsys.readouterr().out)
        return scores["accuracy"], scores["cut_off"]

    return call


@pytest.mark.parametrize(
    ("script", "answer", "flags", "expected"),
    [
        (" oak\n\nAnd now?", "oak", [], (1, 0)),
        ("oak\n\nOr not.", "oak", ["--chat"], (0, 0)),
        (" red,\n\nblue.\n\n\nMore", "red,\n\nblue.", [], (1, 0)),
        ("long " * 80, "long " * 80, ["--chat"], (1, 0)),
        ("oak tree", "oak tree", ["--max_new_tokens", 4], (0, 1)),
        ("oak---ash", "oak", ["--stop", "---"], (1, 0)),
        ("<think>\n\n</think>\n\noak", "oak", ["--chat", "--stop", "\n"], (1, 0)),
        (f"<think>{'hm ' * 100}</think>oak", "<think>I know</think> oak", ["--chat"], (1, 0)),
        ("<think>It is 7, or 7", "7", ["--chat", "--pattern", "number", "--max_new_tokens", 15], (0, 1)),
        ("We pay $46.00.", "Add up 40 and 6.\n#### 46", [], (1, 0)),
        ("It is -3", "-3", ["--pattern", r"-?\d+"], (1, 0)),
        ("\n\noak\n\nAnd now?", "oak", [], (1, 0)),
        ("\noak\nQ: And now?", "oak", ["--stop", r"\n"], (1, 0)),
    ],
    ids=range(13),
)
def test_limits_follow_from_the_answer_and_thinking_is_not_compared(score_script, script, answer, flags, expected):
    assert score_script(script, answer, *flags) == expected


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--stop", "k t"], "holds 'k t'"), (["--pattern", "number"], "holds no number")]
)
def test_flags_by_which_a_row_cannot_be_right_are_refused(score_script, capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        score_script("oak tree", "oak tree", *flags)
    assert cause in capsys.readouterr().err


def test_one_plain_answer_does_not_change_how_worked_solutions_are_compared():
    questions = [Question(f"a:{i}", "", text, [], None) for i, text in enumerate(["3 + 4\n#### 7", "8"])]
    with pytest.raises(UserError, match="a:1: other answers end in ####"):
        evaluate.checked_pattern(questions, None)
    assert evaluate.checked_pattern(questions, "number") == "number"


def test_a_model_is_asked_as_it_was_taught_with_no_flag(tmp_path):
    homes = {"bee": "hive", "fox": "den", "hen": "coop"}
    rows = [{"question": animal, "answer": home} for animal, home in homes.items()]
    settings = {"train.steps": 80, "data.seq_len": 32, "data.val_fraction": 0, "optim.lr": 1e-2}
    run(tmp_path / "run", write(tmp_path / "train.jsonl", rows * 4), settings)
    quiz = write(tmp_path / "quiz.jsonl", [row | {"choices": list(homes.values())} for row in rows])
    for task in ("answer", "choice"):
        scored = cli("evaluate.py", tmp_path / "run", "--data", quiz, "--task", task)
        assert json.loads(scored.stdout)["accuracy"] == 1 and "asked in the model's chat template" in scored.stderr
    plain = cli("evaluate.py", tmp_path / "run", "--data", quiz, "--task", "answer", "--no-chat")
    assert json.loads(plain.stdout)["accuracy"] < 1
    answered = cli("generate.py", tmp_path / "run", "--prompts", quiz, "--temperature", 0)
    assert [json.loads(line)["completion"].strip() for line in answered.stdout.splitlines()] == list(homes.values())


def test_a_system_message_by_flag_scores_as_one_in_the_row(tmp_path):
    folder = save_model(random_llama(), tmp_path / "model")
    sums = []
    for number, (more, flags) in enumerate([({"system": "Hush"}, []), ({}, ["--system", "Hush"]), ({}, ["--chat"])]):
        rows, out = write(tmp_path / "rows.jsonl", [ROWS[0] | more]), tmp_path / f"{number}.jsonl"
        cli("evaluate.py", folder, "--data", rows, "--task", "choice", "--out", out, *flags)
        sums.append(results_in(out)[0]["log_probabilities"])
    assert sums[0] == sums[1] != sums[2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": 7}, "no choice, letter or index"),
        ({"answer": None}, '"answer" is missing'),
        ({"prompt": " "}, "some words"),
        ({"choices": ["only"]}, "two or more"),
        ({"choices": "a, b"}, "must be a list"),
        ({"prompt": "long " * 40}, "at most 128 tokens"),
    ],
)
def test_a_bad_row_is_named_before_any_work(tmp_path, change, cause):
    words = "--data", write(tmp_path / "rows.jsonl", [*ROWS, ROWS[0] | change]), "--out", tmp_path / "out.jsonl"
    result = cli("evaluate.py", save_model(random_llama(), tmp_path / "model"), "--task", "choice", *words)
    assert (
        (result.returncode, result.stdout) == (2, "") and "rows.jsonl:4: " in result.stderr and cause in result.stderr
    )
    assert not (tmp_path / "out.jsonl").exists()


def test_out_never_replaces_a_file(tmp_path):
    path = write(tmp_path / "rows.jsonl", ROWS)
    assert "exists" in cli("evaluate.py", "unused", "--task", "choice", "--data", path, "--out", path).stderr
    assert results_in(path) == ROWS


def test_the_pipelines_check_sizes_the_run_for_the_users_rows_and_names_a_bad_one(tmp_path):
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So. " * 200}]
    chats = write(tmp_path / "chats.jsonl", [{"messages": turns}] * 10)
    questions = write(tmp_path / "test.jsonl", [{"instruction": "How?", "output": "Thus."}])
    checked = cli("pipeline/check.py", chats, questions, "bytes", tmp_path / "asked.jsonl")
    context, batch_size = map(int, checked.stdout.split())
    assert context > 800 and batch_size == 5
    assert results_in(tmp_path / "asked.jsonl") == [{"messages": [{"role": "user", "content": "How?"}]}]
    refused = cli("pipeline/check.py", chats, write(questions, [{"prompt": "How?"}]), "bytes", tmp_path / "asked.jsonl")
    assert refused.returncode == 2 and "test.jsonl:1" in refused.stderr
