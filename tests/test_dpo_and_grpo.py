"""examples/dpo.py against TRL, examples/grpo.py against its paper's formula, and both as commands."""

import json
import math
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

import config
import plot
import train
from model import Llama
from support.reading.prompts import encode_prompt
from support.running.method import parse_flags
from support.running.resolve import resolve

from dpo import DPO
from grpo import GRPO, questions_of
from helpers import (
    FROM_INIT,
    as_transformers,
    assert_same_weights,
    before_step,
    cli,
    column,
    flags,
    oracle,
    package_file,
    random_llama,
    rows_of,
    save_model,
    this_world,
    weights_of,
)

# It ends at the end-of-turn token. TRL would also score whatever a template writes after that.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SMALL = {"dim": 32, "n_heads": 4, "vocab_size": 257}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turn(role, content):
    return [{"role": role, "content": content}]


def some_pairs(count):
    rng = random.Random(0)
    words = [("".join(rng.choices("abcdef", k=rng.randint(1, 9))) + str(i)) for i in range(3 * count)]
    return [dict(zip(("prompt", "chosen", "rejected"), words[3 * i :], strict=False)) for i in range(count)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(random_llama(**SMALL), tmp_path_factory.mktemp("base") / "model")


@pytest.fixture
def pairs(tmp_path):
    return write(tmp_path / "pairs.jsonl", some_pairs(40))


@pytest.fixture
def questions(tmp_path):
    """With --pattern number, a random model is right now and then."""
    return write(tmp_path / "questions.jsonl", [{"prompt": "x" * (i % 5) + str(i), "answer": "7"} for i in range(40)])


def settings_for(base, more=None):
    return FROM_INIT | {"model.init": base, "data.seq_len": 48, "train.steps": 4, "train.batch_size": 5} | (more or {})


def started(method, data, settings):
    world = this_world()
    run = train.set_up(*resolve(config.parse(flags("unused", data, settings)), None, 1, world.device, method), world)
    method.start(run)
    return run


def gradients(method, run):
    """Of the first step, with its metrics. No weight moves."""
    untouched = SimpleNamespace(param_groups=run.optimizer.param_groups, step=lambda: None, zero_grad=lambda: None)
    metrics = method.step(replace(run, config=run.config.replace({"optim.clip": 0.0}), optimizer=untouched), 1)
    return {name: p.grad for name, p in run.model.named_parameters()}, metrics


def assert_same_gradients(ours, theirs):
    for name, gradient in ours.items():
        expected = theirs.get_parameter(name if "lm_head" in name else f"model.{name}").grad
        torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=1e-5 * expected.abs().max().item() + 1e-7)


@dataclass
class Letters(GRPO):
    max_new_tokens: int = 16

    def reward(self, completion, answer):
        return sum(map(str.isalpha, completion))


# DPO.


@pytest.mark.parametrize("micro_batch_size", [0, 2])
def test_the_loss_and_the_gradient_of_dpo_are_those_of_trl(base, tmp_path, micro_batch_size):
    trl = oracle("trl")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: turn(roles[key], text) for key, text in row.items()} for row in some_pairs(5)]
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    more = {"data.chat_template": tmp_path / "chat.jinja", "data.val_fraction": 0}
    method = DPO(beta=0.3)
    more |= {"train.micro_batch_size": micro_batch_size}
    run = started(method, write(tmp_path / "pairs.jsonl", rows), settings_for(base, more))
    reference = as_transformers(run.model)
    with torch.no_grad():  # as if it had been trained for a while
        for p in run.model.parameters():
            p.add_(0.02 * torch.randn(p.shape, generator=torch.Generator().manual_seed(1)))
    ours, metrics = gradients(method, run)

    tokenizer = oracle("transformers").AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = TEMPLATE
    options = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": []}
    trainer = trl.DPOTrainer(
        as_transformers(run.model),
        reference,
        args=trl.DPOConfig(tmp_path / "trl", beta=0.3, **options),
        train_dataset=oracle("datasets").Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert abs(loss.item() - math.log(2)) > 0.01
    assert metrics["loss"].item() == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["margin"].item() == pytest.approx(trainer._metrics["train"]["rewards/margins"][0], abs=1e-5)
    assert metrics["wins"].item() == pytest.approx(trainer._metrics["train"]["rewards/accuracies"][0])
    assert_same_gradients(ours, trainer.model)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"lora.rank": 2, "lora.dropout": 0.1},
        {"optim.in_backward": True, "train.diagnostics": True, "data.pack": False},
        {"optim.name": "muon", "train.activation_checkpointing": True, "data.weights": 1},
    ],
)
def test_dpo_starts_at_log_2_and_learns_its_pairs(base, pairs, tmp_path, more):
    more = more | {"train.steps": 24, "train.batch_size": 12, "optim.lr": 0.01}
    train.train(config.parse(flags(tmp_path / "run", pairs, settings_for(base, more))), DPO())
    rows = rows_of(tmp_path / "run")
    assert rows[0]["val_loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert rows[1]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert rows[-1]["wins"] > 0.8 and rows[-1]["margin"] > 0.2 and rows[-1]["loss"] < 0.6


def test_the_reference_of_a_continued_adapter_has_that_adapter(base, pairs, tmp_path):
    first = train.train(config.parse(flags(tmp_path / "a", pairs, settings_for(base, {"lora.rank": 2}))), DPO())
    train.train(config.parse(flags(tmp_path / "b", pairs, settings_for(base, {"lora.init": first}))), DPO())
    assert column(rows_of(tmp_path / "b"))[0] == pytest.approx(math.log(2), abs=1e-5)


def test_dpo_builds_no_second_model(base, pairs):
    method = DPO()
    run = started(method, pairs, settings_for(base))
    assert not any(isinstance(value, Llama) for value in vars(method).values())
    assert method.reference.shape == (len(run.plan.train), 2)
    assert method.reference.any(dim=1).sum() == 4 * 5  # only the rows that the steps will take


def test_texts_turns_and_whole_conversations_are_one_pair(base, tmp_path):
    asked = turn("user", "Hi")
    good, bad = turn("assistant", "Hello"), turn("assistant", "Go")
    spellings = [
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Go"},
        {"prompt": asked, "chosen": good, "rejected": bad},
        {"prompt": "Hi", "chosen": asked + good, "rejected": asked + bad, "messages": asked + good},
        {"chosen": asked + good, "rejected": asked + bad},
    ]
    settings = settings_for(base, {"data.val_fraction": 0, "train.batch_size": 1})
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\nHi,Hello,Go\n")
    files = [write(tmp_path / f"{i}.jsonl", [row]) for i, row in enumerate(spellings)] + [tmp_path / "pairs.csv"]
    alone = write(tmp_path / "sft.jsonl", [{"messages": asked + good}, {"messages": asked + bad}])
    expected = started(train.Method(), alone, settings).plan.train
    for file in files:
        data = started(DPO(), file, settings).plan.train
        assert [each.tolist() for each in data.batch([0, None])] == [
            each.tolist() for each in expected.batch([0, 1, None, None])
        ]
        assert data.count([0]) == expected.count([0, 1]) and data.token_count == expected.token_count


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, 'lacks "rejected"'),
        ({"prompt": "a", "chosen": " ", "rejected": "c"}, 'lacks "chosen"'),
        ({"chosen": "b", "rejected": "c"}, 'lacks "prompt"'),
        ({"prompt": "a", "completion": "b"}, 'lacks "chosen", "rejected"'),
        ({"prompt": "a", "chosen": {"b": 1}, "rejected": "c"}, '"chosen" must be text'),
        (
            {"chosen": turn("user", "a") + turn("assistant", "b"), "rejected": turn("user", "x") + turn("gpt", "c")},
            "different prompts",
        ),
    ],
)
def test_a_bad_pair_gets_its_file_and_line(base, tmp_path, row, message):
    data = write(tmp_path / "pairs.jsonl", [*some_pairs(20), row])
    with pytest.raises(ValueError, match=f"pairs.jsonl:21: .*{message}"):
        train.train(config.parse(flags(tmp_path / "run", data, settings_for(base))), DPO())
    assert not (tmp_path / "run").exists()


def test_a_pair_of_equal_answers_is_left_out_and_counted(base, tmp_path):
    data = write(tmp_path / "pairs.jsonl", [*some_pairs(20), {"prompt": "a", "chosen": "b", "rejected": "b"}])
    assert started(DPO(), data, settings_for(base)).plan.train.report.left_out["with the same answer twice"] == 1


# GRPO.


@pytest.mark.parametrize("micro_batch_size", [0, 2])
def test_the_gradient_of_grpo_is_that_of_the_papers_objective(base, questions, micro_batch_size):
    method = Letters(group_size=3)
    run = started(method, questions, settings_for(base, {"train.micro_batch_size": micro_batch_size}))
    rows = [row for part in train.get_batch(run, 1).micro_batches for row in part.rows if row is not None]
    groups = [method.sample_groups(run, 1, [row]) for row in rows]
    ours, metrics = gradients(method, run)

    theirs = as_transformers(run.model)
    objective = 0
    for group in groups:
        rewards = torch.tensor([sample.reward for sample in group])
        for sample, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            ids = torch.tensor(sample.example[0])
            log_probs = theirs(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[-sample.length :]
            ratio = (log_probs - log_probs.detach()).exp()  # equation 3, without its KL term
            objective += torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean() / (len(groups) * 3)
    (-objective).backward()
    assert_same_gradients(ours, theirs)
    assert metrics["reward"] == pytest.approx(sum(sample.reward for group in groups for sample in group) / 15)
    assert len({tuple(sample.example[0]) for group in groups for sample in group}) == 15


def test_grpo_asks_as_evaluate_does_and_rewards_by_its_comparison(base, tmp_path):
    talk = turn("user", "1 + 1?") + turn("assistant", "2") + turn("user", "And 3 + 4?")
    data = write(tmp_path / "sums.jsonl", [{"messages": talk + turn("assistant", "3 + 4 = 7\n#### 7")}])
    method = GRPO()
    run = started(method, data, settings_for(base, {"train.batch_size": 1, "data.seq_len": 100}))
    [(prompt, answer)] = questions_of(run, run.plan.train, [0])
    assert prompt == encode_prompt(run.plan.tokenizer, talk)
    assert (method.reward("It is 7.0.", answer), method.reward("7, or 8", answer)) == (1, 0)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "olmo3_think"])
def test_a_model_that_thinks_is_asked_as_when_served_and_earns_nothing_for_thinking(tmp_path, monkeypatch, name):
    template = package_file("trl", f"trl/chat_templates/{name}.jinja").read_text()
    for end in ("<|im_end|>", "<｜end▁of▁sentence｜>"):  # which the bytes tokenizer lacks
        template = template.replace(end, "<|endoftext|>")
    (tmp_path / "chat.jinja").write_text(template)
    base = save_model(random_llama(**SMALL, max_seq_len=512), tmp_path / "base")
    more = {"data.chat_template": tmp_path / "chat.jinja", "train.batch_size": 1, "data.seq_len": 512}
    method = GRPO(pattern="number")
    run = started(method, write(tmp_path / "a.jsonl", [{"prompt": "3 + 4?", "answer": "7"}]), settings_for(base, more))
    tokenizer = run.plan.tokenizer
    [question] = questions_of(run, run.plan.train, [0])
    assert question == (encode_prompt(tokenizer, turn("user", "3 + 4?")), "7")

    thought = tokenizer.encode("<think>Perhaps 7" if name == "qwen3" else "Perhaps 7")
    written = [thought, [*thought, *tokenizer.encode(" or 8</think>7"), tokenizer.eos_id]]
    monkeypatch.setattr("grpo.complete", lambda *_: [SimpleNamespace(ids=ids) for ids in written])
    assert [sample.reward for sample in method.sample(run, [question] * 2, 1, [])] == [0, 1]


def test_grpo_raises_a_reward_of_ones_own(base, questions, tmp_path):
    more = {"train.steps": 12, "optim.lr": 0.02, "data.seq_len": 32}
    train.train(config.parse(flags(tmp_path / "run", questions, settings_for(base, more))), Letters(group_size=6))
    rewards = column(rows_of(tmp_path / "run"), "reward")
    assert rewards[-1] > 1.5 * rewards[0]


def test_a_run_whose_groups_all_tie_says_so(base, questions, tmp_path, capsys):
    train.train(
        config.parse(flags(tmp_path / "run", questions, settings_for(base, {"train.steps": 2}))), GRPO(max_new_tokens=9)
    )
    assert "all rewards were equal, so they taught nothing" in capsys.readouterr().err
    assert column(rows_of(tmp_path / "run"), "tied") == [1, 1]


# Both.


@pytest.mark.parametrize(
    ("method", "more", "message"),
    [
        *((method, {"model.init": None}, "set model.init") for method in (DPO(), GRPO())),
        *((method, {"optim.name": "sophia"}, "cannot be combined with sophia") for method in (DPO(), GRPO())),
        *((method, {"privacy.epsilon": 8}, "privacy needs its own step") for method in (DPO(), GRPO())),
        (DPO(), {}, 'expected rows with "prompt", "chosen", "rejected"'),
        (DPO(), {"data.response_field": "answer"}, "remove data.response_field"),
        (GRPO(), {"train.steps": None, "train.tokens": 1000}, "set train.steps"),
        (GRPO(), {"data.seq_len": 18}, "cuts some of the right answers"),
        (GRPO(pattern="("), {}, "no regular expression"),
        (
            GRPO(pattern="number"),
            {"data.prompt_field": "answer", "data.response_field": "word"},
            r"jsonl:1: .*no number",
        ),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_nothing(base, tmp_path, method, more, message):
    data = write(tmp_path / "rows.jsonl", [{"prompt": f"{i}", "answer": "12345", "word": "no"} for i in range(9)])
    with pytest.raises(ValueError, match=message):
        train.train(config.parse(flags(tmp_path / "run", data, settings_for(base, more))), method)
    assert not (tmp_path / "run").exists()


def test_a_run_resumes_only_with_its_own_method_and_flags(base, questions, tmp_path):
    given = config.parse(flags(tmp_path / "run", questions, settings_for(base, {"train.steps": 1})))
    train.train(given, GRPO(group_size=2))
    with pytest.raises(ValueError, match="--group_size has changed from 2 to 3"):
        train.train(given, GRPO(group_size=3))
    with pytest.raises(ValueError, match='method has changed from "GRPO"'):
        train.train(given)


def test_plot_does_not_take_two_values_of_a_flag_for_two_seeds(base, pairs, tmp_path):
    for name in ("0.1", "0.5"):
        given = config.parse(flags(tmp_path / name, pairs, settings_for(base, {"train.steps": 1})))
        train.train(given, DPO(beta=float(name)))
    groups = plot.group_by_settings([plot.read_run(tmp_path / name) for name in ("0.1", "0.5")])
    assert list(groups) == ["method.beta=0.1", "method.beta=0.5"]


def test_a_method_of_ones_own_has_runs_of_its_own_and_typed_flags(base, questions, tmp_path, monkeypatch):
    @dataclass
    class Mine(train.Method):
        normalize: bool = config.key(True, "")

    given = flags(tmp_path / "plain", questions, settings_for(base, {"train.steps": 1}))
    monkeypatch.setattr("sys.argv", ["mine.py", "--normalize", "false", *given])
    settings, method = parse_flags(Mine)
    assert method.normalize is False
    train.train(settings)
    with pytest.raises(ValueError, match='method has changed from "Method" to "Mine"'):
        train.train(settings, method)
    train.train(settings.replace({"train.out_dir": str(tmp_path / "mine")}), method)
    assert len(plot.group_by_settings([plot.read_run(tmp_path / name) for name in ("plain", "mine")])) == 2


def test_grpo_does_not_guess_which_of_two_answers_is_right(base, tmp_path):
    data = write(
        tmp_path / "rows.jsonl", [{"prompt": f"{i}", "completion": "It is 7.", "answer": "7"} for i in range(9)]
    )
    with pytest.raises(ValueError, match="two answers"):
        started(GRPO(), data, settings_for(base))
    run = started(GRPO(), data, settings_for(base, {"data.prompt_field": "prompt", "data.response_field": "answer"}))
    assert questions_of(run, run.plan.train, [0])[0].answer == "7"


def test_neither_needs_a_learning_rate(base, pairs, questions):
    settings = settings_for(base, {"optim.lr": None})
    usual = started(train.Method(), questions, settings).config.optim.lr
    assert 0 < started(DPO(), pairs, settings).config.optim.lr < usual
    assert 0 < started(GRPO(), questions, settings).config.optim.lr < usual


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("method_class", [DPO, Letters])
def test_a_stopped_run_resumes_to_the_same_weights(base, pairs, questions, tmp_path, monkeypatch, method_class, rank):
    def run(name):
        data = pairs if method_class is DPO else questions
        settings = settings_for(base, {"lora.rank": rank, "train.micro_batch_size": 2, "data.seq_len": 40})
        return train.train(config.parse(flags(tmp_path / name, data, settings)), method_class())

    whole = run("whole")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        before_step(patch, 2, lambda run: setattr(run.world, "signal_seen", 15))
        run("resumed")
    assert run("resumed").name == whole.name
    assert column(rows_of(tmp_path / "resumed")) == column(rows_of(tmp_path / "whole"))
    if not rank:
        assert_same_weights(whole, tmp_path / "resumed/model")


@pytest.mark.parametrize("script", ["dpo", "grpo"])
def test_the_command_gives_one_run_on_one_and_on_two_ranks_and_resumes(base, pairs, questions, tmp_path, script):
    """Five rows in micro-batches of one leave rank 1 a micro-batch of padding."""

    def run(name, ranks, *more):
        data, own = (
            (pairs, ["--beta=0.2"]) if script == "dpo" else (questions, ["--pattern", "number", "--max_new_tokens=30"])
        )
        settings = settings_for(base, {"train.micro_batch_size": 1, "train.keep_every": 2, "optim.eps": 1e-4})
        result = cli(f"examples/{script}.py", *own, *flags(tmp_path / name, data, settings), *more, ranks=ranks)
        assert result.returncode == 0, result.stderr
        return tmp_path / name / "model"

    one, two = run("one", 1), run("two", 2)
    assert (weights_of(one)["norm.weight"] - weights_of(base)["norm.weight"]).abs().max() > 1e-3
    assert_same_weights(one, two, atol=1e-5)
    for key in ("loss", "val_loss", "val_reward", "tokens"):
        assert column(rows_of(two.parent), key) == pytest.approx(column(rows_of(one.parent), key), abs=1e-4)
    assert_same_weights(two, run("resumed", 2, f"--train.resume_from={tmp_path}/two/checkpoints/step_2"))


def test_train_names_the_example_for_preference_rows(base, pairs, tmp_path):
    with pytest.raises(ValueError, match="pairs.jsonl:1: .*examples/dpo.py"):
        train.train(config.parse(flags(tmp_path / "run", pairs, settings_for(base))))


@pytest.mark.parametrize(("words", "message"), [(["--beta=0"], "at least"), (["--train.dry_run=true"], "estimates")])
def test_a_bad_flag_is_refused(words, message):
    result = cli("examples/dpo.py", "--data.train=x", *words)
    assert result.returncode == 2 and message in result.stderr


def test_a_reward_that_is_not_finite_is_named_as_the_cause(base, questions, monkeypatch):
    monkeypatch.setattr(GRPO, "reward", lambda *_: math.nan)
    method = GRPO(max_new_tokens=1)
    with pytest.raises(ValueError, match="the reward is nan"):
        method.step(started(method, questions, settings_for(base)), 1)


def test_a_branch_of_dpo_keeps_its_reference(base, pairs, tmp_path):
    settings = settings_for(base, {"train.steps": 1})
    other = train.train(config.parse(flags(tmp_path / "a", pairs, settings)), DPO())
    branch = {"train.steps": 2, "train.resume_from": tmp_path / "a", "model.init": other}
    with pytest.raises(ValueError, match="to start from has changed"):
        train.train(config.parse(flags(tmp_path / "b", pairs, settings | branch)), DPO())


def test_the_config_of_a_run_repeats_its_method_and_flags_or_is_refused(base, pairs, tmp_path, monkeypatch):
    train.train(config.parse(flags(tmp_path / "a", pairs, settings_for(base, {"train.steps": 1}))), DPO(beta=0.5))
    words = ["--config", f"{tmp_path}/a/config.toml", f"--train.out_dir={tmp_path}/b"]
    for more, beta in ((["--beta=0.2"], 0.2), ([], 0.5)):
        monkeypatch.setattr("sys.argv", ["dpo.py", *words, *more])
        assert parse_flags(DPO)[1] == DPO(beta=beta)
    for read in (lambda: config.parse(words), lambda: parse_flags(GRPO)):
        with pytest.raises(ValueError, match="config.toml is for DPO"):
            read()


def test_a_run_keeps_the_source_of_a_method_from_outside(base, questions, tmp_path):
    given = config.parse(flags(tmp_path / "a", questions, settings_for(base, {"train.steps": 1})))
    train.train(given, Letters(group_size=2))
    assert "class Letters" in (tmp_path / "a/code/examples/test_dpo_and_grpo.py").read_text()
