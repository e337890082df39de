import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import config
import lora
import privacy
import train
from privacy import ORDERS, PrivateGradient, epsilon_for, noise_for

from helpers import (
    FROM_INIT,
    column,
    flags,
    on_ranks,
    oracle,
    random_llama,
    rows_of,
    run,
    save_model,
    set_up,
    weights_of,
    write_examples,
)

PRIVATE = {"privacy.epsilon": 8, "data.seq_len": 64}


@pytest.fixture
def data(tmp_path):
    return write_examples(tmp_path / "rows.jsonl")


def test_epsilon_matches_opacus_fractional_orders_included():
    rdp, rng = oracle("opacus.accountants.analysis.rdp"), random.Random(0)
    assert epsilon_for(1, 1e-5, 0.01, 1000) == pytest.approx(2.101365, abs=1e-6)
    cases = [(0.6, 0.01, 1000), (2, 1.0, 10), (0.3, 0.001, 5)]
    cases += [(10 ** rng.uniform(-0.5, 1), 10 ** rng.uniform(-4, -0.3), rng.randint(1, 20_000)) for _ in range(20)]
    for sigma, rate, steps in cases:
        spent = rdp.compute_rdp(q=rate, noise_multiplier=sigma, steps=steps, orders=list(ORDERS))
        assert epsilon_for(sigma, 1e-5, rate, steps) == pytest.approx(
            rdp.get_privacy_spent(orders=ORDERS, rdp=spent, delta=1e-5)[0], rel=1e-3
        )


def test_the_noise_for_a_budget_is_the_least_that_keeps_it():
    sigma = noise_for(3, 1e-5, 0.02, 500)
    assert epsilon_for(sigma, 1e-5, 0.02, 500) <= 3 < epsilon_for(sigma * 0.999, 1e-5, 0.02, 500)
    with pytest.raises(ValueError, match="no amount of noise"):
        noise_for(1e-3, 1e-5, 0.02, 500)


def test_1000_rows_with_an_expected_batch_of_300_are_drawn_at_0_3():
    private = PrivateGradient(nn.Linear(1, 1), 1000, 300, 1.0, 1.0)
    private.random = np.random.default_rng(0)
    sizes = np.array([len(private.sample()) for _ in range(1000)])
    assert sizes.mean() == pytest.approx(300, abs=1.5) and sizes.var() == pytest.approx(1000 * 0.3 * 0.7, rel=0.15)
    assert private.epsilon(7, 1e-5) == epsilon_for(1.0, 1e-5, 0.3, 7)


def test_an_empty_step_is_noise_of_the_right_deviation_over_the_expected_batch():
    private = PrivateGradient(layer := nn.Linear(500, 400), 1000, 10, clip=0.5, noise_multiplier=3)
    private.finish()
    first = layer.weight.grad
    private.finish()
    assert first.std().item() == pytest.approx(0.15, rel=0.01) and not first.equal(layer.weight.grad)


@pytest.mark.parametrize(
    "extra",
    [
        {"lora.rank": 0},
        {"train.micro_batch_size": 2},
        {"train.activation_checkpointing": True},
        pytest.param({"train.compile": True}, marks=pytest.mark.exhaustive),
    ],
    ids=["full-and-tied", "lora", "lora-recomputed", "lora-compiled"],
)
def test_clipped_gradients_match_a_loop_over_unpadded_examples(tmp_path, data, extra, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "aot_eager")
    base = save_model(random_llama(tie_embeddings=True), tmp_path / "base")
    ready = set_up(data, FROM_INIT | PRIVATE | {"model.init": base, "lora.rank": 2} | extra)
    trained = [p for p in ready.model.parameters() if p.requires_grad]
    for p in trained:
        p.data += 0.05 * torch.randn(p.shape, generator=torch.Generator().manual_seed(0))
    singles = []
    for row in range(5):
        inputs, targets = map(torch.from_numpy, ready.plan.train.batch([row]))
        with torch.compiler.set_stance("force_eager"):
            gradients = torch.autograd.grad(F.cross_entropy(ready.model(inputs)[0], targets[0]), trained)
        singles.append(torch.cat([g.flatten() for g in gradients]))
    norms = (singles := torch.stack(singles)).norm(dim=1, keepdim=True)
    private = private_gradient_of(ready)
    private.clip, private.noise_multiplier = norms.median().item(), 0  # some are clipped, and some not
    monkeypatch.setattr(private, "sample", lambda: list(range(5)))
    monkeypatch.setattr(private, "epsilon", lambda *_: 0)
    monkeypatch.setattr(ready.optimizer, "zero_grad", lambda: None)
    train.private_step(private, ready, 1)
    expected = (singles * (norms.median() / norms).clamp(max=1)).sum(0) / 8
    torch.testing.assert_close(torch.cat([p.grad.flatten() for p in trained]), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize("together", [False, True])
def test_an_example_whose_gradient_is_not_finite_counts_as_zero(together, bad):
    def gradient(examples):
        torch.manual_seed(0)
        lora.attach(model := nn.ModuleDict({"q": nn.Linear(4, 4)}), 2, 2, ["q"])
        private = PrivateGradient(model, 100, 10, 1.0, 1.0)
        private.random = np.random.default_rng(0)
        if together:
            private.add_batch(lambda: model.q(examples).square().sum(), torch.ones(len(examples)))
        else:
            for x in examples:
                private.add_example(model.q(x).square().sum())
        private.finish()
        return model.q.lora_A.grad, model.q.lora_B.grad

    good = torch.randn(2, 4)
    torch.testing.assert_close(gradient(torch.cat([good, torch.tensor([[bad, 1, 2, 3]])])), gradient(good))


def test_a_parameter_that_an_example_does_not_use_gets_a_gradient_of_zero():
    private = PrivateGradient(model := nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)]), 10, 1, 9.0, 0.0)
    private.add_example(model[0](torch.ones(2)).sum())
    private.finish()
    assert [p.grad.flatten().tolist() for p in model.parameters()] == [[1, 1], [1], [0, 0], [0]]


def test_a_layer_that_keeps_statistics_of_the_examples_is_refused_unless_they_are_frozen():
    private = PrivateGradient(model := nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)), 3, 3, 1.0, 1.0)
    with pytest.raises(ValueError, match="1 keeps statistics"):
        private.sample()
    model[1].eval()
    assert private.sample() == [0, 1, 2]


def test_empty_steps_still_update_and_spend_and_a_resume_keeps_what_was_spent(tmp_path, data, monkeypatch, capsys):
    monkeypatch.setattr(PrivateGradient, "sample", lambda self: [])
    run(tmp_path, data, PRIVATE, stop_after=3)
    before = weights_of(tmp_path)
    rows = run(tmp_path, data, PRIVATE)
    sigma = noise_for(8, 1e-5, 8 / 40, 6)
    assert column(rows, "epsilon") == [epsilon_for(sigma, 1e-5, 8 / 40, step) for step in range(1, 7)]
    assert 7.99 < rows[-1]["epsilon"] <= 8 and not column(rows) and "[INST]" not in capsys.readouterr().err
    assert all(not tensor.equal(before[name]) for name, tensor in weights_of(tmp_path).items())
    with pytest.raises(ValueError, match="privacy budget"):
        run(tmp_path, data, PRIVATE | {"train.steps": 7})
    with pytest.raises(ValueError, match="over privacy.epsilon"):
        run(tmp_path, data, PRIVATE | {"train.steps": 7, "privacy.noise_multiplier": sigma})
    with pytest.raises(ValueError, match="cannot resume"):
        run(tmp_path, data, {"train.steps": 7, "data.seq_len": 64, "data.val_fraction": 0})


def test_the_same_seed_gives_another_private_run(tmp_path, data):
    for name in "ab":
        run(tmp_path / name, data, PRIVATE)
    first, second = weights_of(tmp_path / "a"), weights_of(tmp_path / "b")
    assert not any(first[name].equal(second[name]) for name in first)


def test_two_ranks_add_the_right_noise_and_agree_when_one_draws_nothing(tmp_path, data):
    settings = PRIVATE | {"train.batch_size": 1, "train.dtype": "bf16", "train.steps": 10}
    on_ranks(
        2,
        [
            ["private_noise", tmp_path / "noise"],
            ["run", tmp_path / "run", data, settings, 4],
            ["run", tmp_path / "run", data, settings],
        ],
    )
    first, second = (torch.load(tmp_path / f"noise{rank}") for rank in (0, 1))
    assert first.equal(second) and first.std().item() == pytest.approx(0.15, rel=0.01)
    assert len(column(rows_of(tmp_path / "run"), "epsilon")) == 10


@pytest.mark.parametrize(
    "extra",
    [{"optim.name": "sophia"}, {"quant.mode": "int8_mixed"}, {"data.val_fraction": 0.1}, {"optim.in_backward": True},
     {"data.pack": True}, {"data.shuffle": False}],
)  # fmt: skip
def test_what_would_break_the_guarantee_is_refused(tmp_path, data, extra):
    with pytest.raises(ValueError, match="privacy cannot be combined"):
        run(tmp_path / "run", data, PRIVATE | extra)


def test_running_text_is_refused(text_file):
    with pytest.raises(ValueError, match="not examples"):
        set_up(text_file, PRIVATE)


def test_no_seed_predicts_the_dropout_of_a_private_step(tmp_path, data):
    base = save_model(random_llama(), tmp_path / "base")
    ready = set_up(data, FROM_INIT | PRIVATE | {"model.init": base, "lora.rank": 2, "lora.dropout": 0.5})
    masks = []
    for _ in range(2):
        torch.manual_seed(0)
        private_gradient_of(ready).sample()
        masks.append(F.dropout(torch.ones(200)))
    torch.manual_seed(torch.initial_seed())  # nor would it help to guess the 32 bits that a CPU keeps of a seed
    assert not masks[1].equal(masks[0]) and not masks[1].equal(F.dropout(torch.ones(200)))


def test_a_small_epsilon_is_reached_and_a_resume_keeps_the_noise_that_it_began_with(tmp_path, data, monkeypatch):
    settings = PRIVATE | {"privacy.epsilon": 0.15}
    with monkeypatch.context() as patch:  # an accountant without the higher orders needs more noise
        patch.setattr(privacy, "ORDERS", ORDERS[ORDERS < 64])
        stored = noise_for(0.15, 1e-5, 8 / 40, 6)
        run(tmp_path, data, settings, stop_after=3)
    assert noise_for(0.15, 1e-5, 8 / 40, 6) < 0.95 * stored
    assert run(tmp_path, data, settings)[-1]["epsilon"] == epsilon_for(stored, 1e-5, 8 / 40, 6) < 0.15
    assert epsilon_for(noise_for(0.05, 1e-5, 0.01, 100), 1e-5, 0.01, 100) <= 0.05


def test_a_private_run_cannot_branch(tmp_path, data):
    run(tmp_path / "a", data, PRIVATE, stop_after=2)
    for settings in (PRIVATE, {"data.seq_len": 64}):
        with pytest.raises(ValueError, match="budget.* twice"):
            run(tmp_path / "b", data, settings | {"train.resume_from": tmp_path / "a"})


def private_gradient_of(ready):
    return train.with_techniques(ready, train.train_step).args[0]


def test_a_metric_that_is_added_to_the_loop_is_neither_logged_nor_stored(tmp_path, data, monkeypatch):
    step = train.private_step
    monkeypatch.setattr(train, "private_step", lambda *given: step(*given) | {"secret": 12345.0})
    rows = run(tmp_path, data, PRIVATE)
    assert {key for row in rows for key in row} == {"step", "lr", "epsilon", "version"}
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.glob("checkpoints/*/checkpoint.json"))


def test_a_step_of_ones_own_is_refused_since_it_would_not_be_private(data, tmp_path):
    with pytest.raises(ValueError, match="privacy needs its own step"):
        train.train(config.parse(flags(tmp_path, data, PRIVATE)), train.Method())


def audited_epsilon(data, base, monkeypatch, noise=1.0, clip=1.0, trials=1200):
    """A lower bound on epsilon at 99.9% confidence, from how well one step's gradient tells whether a canary was in it.

    The canary is an example whose gradient is huge, in a known direction. All others have none.
    """
    settings = {"model.init": base, "lora.rank": 1, "lora.targets": "q_proj", "privacy.noise_multiplier": 1}
    ready = set_up(data, FROM_INIT | {"data.seq_len": 64, "train.batch_size": 40} | settings)  # every row, every step
    private = private_gradient_of(ready)
    stated = private.epsilon(1, 1e-5)
    private.clip = clip
    private.noise_multiplier = noise / clip
    monkeypatch.setattr(private, "epsilon", lambda *_: stated)
    layer = ready.model.layers[0].self_attn.q_proj
    canary = torch.from_numpy(ready.plan.train.batch([0])[0][0])
    scores = {False: [], True: []}
    seen = []  # the inputs of the latest forward pass
    monkeypatch.setattr(ready.model, "hidden", lambda inputs: seen.insert(0, inputs) or inputs)
    for is_in in scores:

        def loss(*_, is_in=is_in):
            is_canary = (seen.pop()[:, : len(canary)] == canary).all(1) & is_in
            return 1e4 * (is_canary * layer.lora_A[:, 0, 0]).sum() + 0 * layer.lora_B.sum()

        monkeypatch.setattr(train, "summed_loss", loss)
        monkeypatch.setattr(
            ready.optimizer, "step", lambda seen=scores[is_in]: seen.append(layer.lora_A.grad[0, 0].item())
        )
        for _ in range(trials):
            train.private_step(private, ready, 1)
    beta = oracle("scipy.stats").beta
    threshold = 0.9 / 40  # a little under what a clipped canary adds
    hits, false_alarms = (sum(score > threshold for score in scores[is_in]) for is_in in (True, False))
    true_rate = beta.ppf(0.0005, hits, trials - hits + 1)  # Clopper-Pearson
    false_rate = beta.ppf(0.9995, false_alarms + 1, trials - false_alarms)
    missed_rate, passed_rate = 1 - true_rate, 1 - false_rate
    return max(np.log((true_rate - 1e-5) / false_rate), np.log((passed_rate - 1e-5) / missed_rate)), stated


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "holds"),
    [({}, True), ({"noise": 0.0}, False), ({"clip": 1e9}, False)],
    ids=["whole", "no noise", "no clip"],
)
def test_an_audit_stays_below_the_stated_epsilon_unless_a_part_is_removed(tmp_path, data, monkeypatch, fault, holds):
    base = save_model(random_llama(n_layers=1), tmp_path / "base")
    measured, stated = audited_epsilon(data, base, monkeypatch, **fault)
    print(f"measured {measured:.2f}, stated {stated:.2f}")
    assert measured > 0.5  # the audit does see the canary
    assert (measured < stated) == holds
