from pathlib import Path

import numpy as np
import pytest

import config
from config import Config, as_toml, parse
from model import PRESETS, RopeScaling
from support.running.config_rules import idle_settings
from support.running.model_config import model_config
from support.running.resolve import from_other_keys


def resolved(*arguments, ranks=1):
    return from_other_keys(parse(["--data.train", "x", *arguments]), {}, ranks)


def notes(settings, steps):
    settings = settings.replace({"train.steps": steps, "schedule.warmup": settings.schedule.warmup or 0.05})
    return idle_settings(settings, PRESETS["tiny"], has_validation=True)


def test_a_config_is_frozen():
    with pytest.raises(AttributeError):
        resolved().optim.lr = 1


def test_the_command_line_overrides_the_file_and_the_resolved_file_reads_back(tmp_path):
    (tmp_path / "a.toml").write_bytes(
        '[train]\r\nsteps = 5\r\nsample_prompt = "é"\r\n[optim]\r\nlr = 1'.encode("utf-16")
    )
    first = resolved("--config", str(tmp_path / "a.toml"), "--train.epochs=2", "--optim.betas", "0.8", "0.9",
                     "--train.compile", "false", "--data.val", "a b", "2024", "--schedule.warmup", "7")  # fmt: skip
    assert (first.train.steps, first.train.epochs, first.optim.lr, first.optim.betas) == (None, 2, 1, [0.8, 0.9])
    assert (first.train.compile, first.data.val, first.train.out_dir) == (False, ["a b", "2024"], "runs/a-x")
    (tmp_path / "b.toml").write_text(as_toml(first.flat(), []), encoding="utf-8")
    assert parse(["--config", str(tmp_path / "b.toml")]) == first and type(first.schedule.warmup) is int


def test_help_lists_every_key_with_its_default(capsys):
    with pytest.raises(SystemExit):
        parse(["--help"])
    entries = {entry.split()[0]: " ".join(entry.split()) for entry in capsys.readouterr().out.split("\n  --")}
    assert all(entries[key].endswith(f"[{config.show(value)}]") for key, value in Config().flat().items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train.step 1", "did you mean train.steps"),
        ("--train.lr 1", "did you mean optim.lr"),
        ("--model.preset llama3-8B", "did you mean llama3-8b"),
        ("--optim.name adamw8", "optim.name.*adamw8bit"),
        ("--optim.name os.system", "optim.name"),
        ("--train.steps many", "train.steps must be a whole number"),
        ("--train.steps 0", "at least 1"),
        ("--train.compile yes", "true or false"),
        ("--train.compile", "needs one value"),
        ("--optim.lr nan", "optim.lr must be"),
        ("--optim.args nesterov", "NAME=VALUE"),
        ("--optim.args momentum=0.5", "set optim.momentum"),
        ("--optim.args no_such=1", "no_such"),
        ("--optim.betas 0.9", "two numbers"),
        ("--data.val_fraction 1", "below 1"),
        ("--train.steps 1 --train.epochs 1", "not both"),
        ("--privacy.delta 1e-6", "privacy is off"),
        ("--train.shard_size 3", "must divide"),
        ("--config nowhere.toml", "no such config"),
        ("--optim.in_backward true --train.micro_batch_size 2", "in_backward cannot be combined with gradient accum"),
        ("--optim.in_backward true --optim.clip 1", "in_backward cannot be combined with optim.clip"),
        ("--optim.name bnb_adamw8bit", "bitsandbytes cannot be combined with sharding"),
    ],
)
def test_a_mistake_names_the_key_and_the_way_out(arguments, message):
    with pytest.raises((ValueError, OSError), match=message):
        resolved(*arguments.split(), ranks=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [("[train\n", "not valid TOML.*line 1"), ("steps = 3", "did you mean train.steps"), ("version = 2", "upgrade"),
     ('[train]\nsteps = "3"', "whole number"), ("[train]\nsteps = true", "whole number")],
)  # fmt: skip
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "a.toml").write_text(content)
    with pytest.raises(ValueError, match=f"a.toml.*{message}"):
        parse(["--config", str(tmp_path / "a.toml")])


def test_clipping_defaults_to_off_in_backward():
    assert (resolved().optim.clip, resolved("--optim.in_backward", "true").optim.clip) == (1, 0)


def test_typing_a_default_does_not_turn_off_its_rival(tmp_path):
    (tmp_path / "a.toml").write_text("[privacy]\nepsilon = 8")
    arguments = ["--config", str(tmp_path / "a.toml"), "--privacy.noise_multiplier"]
    assert [parse([*arguments, value]).privacy.epsilon for value in ("auto", "2")] == [8, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a" + ".a" * 20_000 + " = 1", "over 32 levels"),
        ("[" + '"a" . ' * 20_000 + "a]", "over 32 levels"),
        ("a = " + "[" * 20_000, "not valid TOML"),
        ("#" * 2**23 + "\n", "over 8 MB"),
    ],
    ids=["dotted", "table", "arrays", "large"],
)
def test_a_config_has_limits(tmp_path, content, message):
    (tmp_path / "a.toml").write_text(content)
    with pytest.raises(ValueError, match=message):
        parse(["--config", str(tmp_path / "a.toml")])


def test_every_field_of_a_model_can_be_set():
    settings = resolved("--model.norm_eps=1e-3", "--model.head_dim=6", "--model.rope_scaling_factor=4")
    shape = model_config(settings, 257, None)
    assert (shape.norm_eps, shape.head_dim, shape.rope_scaling) == (1e-3, 6, RopeScaling(4))


@pytest.mark.parametrize(
    "arguments",
    [
        "--schedule.warmup 200",
        "--schedule.decay 99 --schedule.warmup 10",
        "--schedule.power 2",
        "--schedule.tail cosine --schedule.name constant",
        "--optim.rho 0.1",
        "--optim.momentum 0.5 --optim.name adamw",
        "--optim.betas 0.5,0.5 --optim.name torch.optim.SGD",
        "--train.keep_every 101",
    ],
)
def test_a_setting_that_cannot_take_effect_gets_a_note(arguments):
    (note,) = notes(resolved(*arguments.split()), steps=100)
    assert note.startswith(arguments.split()[0].removeprefix("--"))


@pytest.mark.parametrize("path", sorted(config.SHIPPED.glob("*.toml")), ids=lambda path: path.name)
def test_no_shipped_config_has_an_idle_setting(path):
    assert not notes(resolved("--config", str(path)), steps=100_000)


def test_a_list_that_is_typed_twice_is_noted(capsys):
    assert resolved("--data.train", "y").data.train == ["y"]
    assert "--data.train is typed twice, so x is left out" in capsys.readouterr().err


def test_a_value_from_python_is_checked_and_acts_as_its_flag():
    tiny = parse(["--config", "tiny"])
    assert tiny.replace({"model.depth": 4}) == parse(["--config", "tiny", "--model.depth", "4"])
    given = {"data.train": Path("a.txt"), "optim.lr": np.float32(0.5), "train.seed": np.int64(3)}
    words = "--config tiny --data.train a.txt --optim.lr 0.5 --train.seed 3 --train.out_dir runs/tiny"
    assert tiny.replace(given) == parse(words.split())
    with pytest.raises(ValueError, match="train.dtype is one of"):
        tiny.replace({"train.dtype": "bfloat16"})
