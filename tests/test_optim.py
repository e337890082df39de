import copy
import math
import pickle

import pytest
import torch
from torch import nn

import optim
import train
from optim import AdamW, AdamW8bit, Muon, Rounded, Sophia, build_optimizer, lr_factor, parameter_groups

from helpers import (
    assert_same_weights,
    before_step,
    column,
    on_ranks,
    oracle,
    rows_of,
    run,
    set_up,
    stepper,
    weights_of,
)

OURS = ["adamw", "adamw8bit", "sophia", "muon"]
WIDE = {"model.dim": 96, "model.n_layers": 1, "optim.hessian_every": 2, "optim.lr": 1e-3}  # wide enough for 8 bits
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def trajectory(make, shape=(40, 256), steps=20, dtype=torch.float32, device="cpu", gradient=None):
    """Where the weights have moved after `steps` seeded gradients that share a direction, and the optimizer."""
    generator = torch.Generator().manual_seed(0)
    start, drift = torch.randn(2, *shape, generator=generator) * 0.1
    p = nn.Parameter(start.to(device, dtype, copy=True))
    optimizer = make([p])
    for step in range(steps):
        p.grad = (gradient(step) if gradient else drift + 0.1 * torch.randn(shape, generator=generator)).to(p)
        optimizer.step()
    return p.detach().cpu().float() - start.to(dtype).float(), optimizer


def distance(ours, theirs):
    return ((ours[0] - theirs[0]).norm() / theirs[0].norm()).item()


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("constant", {}, lambda t, o: t.get_constant_schedule(o)),
        (
            "cosine",
            {"final": 0.1},
            lambda t, o: t.optimization.get_cosine_with_min_lr_schedule_with_warmup(o, 10, 100, min_lr_rate=0.1),
        ),
        (
            "polynomial",
            {"final": 0.1, "power": 2},
            lambda t, o: t.get_polynomial_decay_schedule_with_warmup(o, 10, 100, 0.1, 2),
        ),
        ("linear", {}, lambda t, o: t.get_linear_schedule_with_warmup(o, 10, 100)),
        ("wsd", {"decay": 30}, lambda t, o: t.get_wsd_schedule(o, 10, 30, 100, decay_type="linear")),
        ("wsd", {"decay": 0.3, "tail": "cosine"}, lambda t, o: t.get_wsd_schedule(o, 10, 30, 100, decay_type="cosine")),
    ],
)
def test_schedules_match_transformers_after_a_linear_warm_up(transformers, name, options, reference):
    (theirs,) = reference(transformers, torch.optim.SGD([torch.ones(1)], lr=1)).lr_lambdas
    expected = [(step + 1) / 10 for step in range(10)] + [theirs(step) for step in range(10, 100)]
    for warmup in (10, 0.1):
        assert [lr_factor(name, step, 100, warmup, **options) for step in range(100)] == pytest.approx(expected)


@pytest.mark.parametrize("options", [{"name": "cosin"}, {"name": "wsd", "tail": "sqrt"}])
def test_an_unknown_schedule_is_refused_already_in_the_warm_up(options):
    with pytest.raises(ValueError, match="constant, cosine, linear"):
        lr_factor(step=0, steps=100, warmup=10, **options)


def test_norms_do_not_decay_and_the_head_is_not_hidden():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.RMSNorm(4), nn.Linear(4, 9, bias=False))
    groups = {
        g["kind"]: ([tuple(p.shape) for p in g["params"]], g["weight_decay"]) for g in parameter_groups(model, 0.1)
    }
    assert groups == {
        "embedding": ([(9, 4)], 0.1),
        "hidden": ([(4, 4)], 0.1),
        "vector": ([(4,), (4,)], 0),
        "head": ([(9, 4)], 0.1),
    }


@pytest.mark.parametrize("shape", [(), (7,), (1100, 256), (8, 3, 3, 3)])
def test_adamw_matches_torch(shape):
    torch.testing.assert_close(trajectory(AdamW, shape)[0], trajectory(torch.optim.AdamW, shape)[0], atol=1e-6, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", [1, 5, 100])
def test_8bit_is_as_close_to_adamw_as_bitsandbytes_is(device, steps):
    kinds = AdamW8bit, oracle("bitsandbytes").optim.AdamW8bit, torch.optim.AdamW
    ours, theirs, exact = (trajectory(kind, steps=steps, device=device) for kind in kinds)
    assert distance(ours, exact) <= distance(theirs, exact) + 1e-5 and distance(ours, theirs) < 0.05


@pytest.mark.parametrize("device", DEVICES)
def test_the_compiled_8bit_step_matches_eager(device):
    compiled = trajectory(lambda p: AdamW8bit(p, compiler=torch.compile), steps=5, device=device)
    assert distance(compiled, trajectory(AdamW8bit, steps=5, device=device)) < 1e-3


@pytest.mark.parametrize("columns", [80, 96, 257, 576, 1536, 11008])
def test_8bit_state_takes_at_most_2_1_bytes_a_weight(columns):
    (state,) = trajectory(AdamW8bit, (64, columns), 1)[1].state.values()
    assert sum(t.nbytes for t in state.values() if torch.is_tensor(t)) <= 2.1 * 64 * columns


def test_a_block_with_gradients_of_0_a_millionth_and_1_stays_bounded():
    gradient = torch.tensor([0, 1e-6, 1, 1e-3]).repeat(32, 32)
    for flicker in (lambda step: gradient, lambda step: gradient * (step % 7 == 0)):
        moved, _ = trajectory(lambda p: AdamW8bit(p, weight_decay=0), (32, 128), 50, gradient=flicker)
        assert (
            not moved[gradient == 0].any() and moved.abs().max() <= 50 * 1e-3 * 1.02 and (moved[gradient > 0] < 0).all()
        )


def test_a_rare_embedding_row_tracks_fp32_adam():
    def gradient(step):
        return torch.ones(40, 256).index_fill(0, torch.tensor(3), float(step == 5))

    ours = trajectory(lambda p: AdamW8bit([{"params": p, "kind": "embedding"}]), steps=200, gradient=gradient)
    torch.testing.assert_close(
        ours[0], trajectory(torch.optim.AdamW, steps=200, gradient=gradient)[0], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("kind", [AdamW, AdamW8bit, Sophia, Muon])
def test_state_reloaded_for_a_bf16_model_keeps_its_dtypes_and_its_next_step(kind):
    first = trajectory(kind, steps=3, dtype=torch.bfloat16)[1]
    (p,) = first.state
    second = kind([q := nn.Parameter(p.detach().clone())])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    q.grad = p.grad
    first.step()
    second.step()
    torch.testing.assert_close([q, second.state[q]], [p, first.state[p]], atol=0, rtol=0)


@pytest.mark.parametrize("name", ["adamw", "adamw8bit", "torch.optim.Adam", "bnb_adamw8bit"])
def test_small_updates_to_bf16_weights_add_up(name):
    p = nn.Parameter(torch.ones(32, 128, dtype=torch.bfloat16))
    optimizer = build_optimizer(name, [{"params": [p], "weight_decay": 0}], lr=1e-4)
    for _ in range(1000):
        p.grad = torch.ones_like(p)
        optimizer.step()
    assert p.float().mean().item() == pytest.approx(0.9, abs=0.003)


def test_stochastic_rounding_is_exactly_unbiased():
    for value in (1.001, -0.3337, 1e-20, 0.0):
        x = torch.full((65536,), value)
        assert optim.round_to_bf16(x, torch.arange(65536, dtype=torch.int32)).double().mean() == x[0].double()


def test_sophia_follows_its_formula():
    torch.manual_seed(0)
    p = nn.Parameter(torch.randn(5, 7))
    optimizer, theta, m, h = Sophia([p], lr=0.01), p.detach().clone(), 0, 0
    for step in range(12):
        if step % 5 == 0:
            p.grad = torch.randn(5, 7)
            h = 0.99 * h + 0.01 * p.grad**2
            with optimizer.estimating_hessian(tokens=256):
                optimizer.step()
        p.grad = torch.randn(5, 7)
        optimizer.step()
        m = 0.965 * m + 0.035 * p.grad
        theta = theta * (1 - 0.01 * 0.1) - 0.01 * (ratio := m / (0.04 * 256 * h + 1e-15)).clamp(-1, 1)
        torch.testing.assert_close(p.detach(), theta)
    assert 0 < optimizer.count_clipped()[0] == (ratio.abs() > 1).sum() < optimizer.count_clipped()[1] == 35


@pytest.mark.parametrize("shape", [(64, 256), (256, 64)])
def test_muon_matches_torch(shape):
    theirs = trajectory(lambda p: torch.optim.Muon(p, adjust_lr_fn="match_rms_adamw"), shape, 5)
    assert distance(trajectory(Muon, shape, 5), theirs) < 0.02  # torch's own bf16 is this far from exact
    assert distance(trajectory(lambda p: Muon(p, compute_dtype=torch.bfloat16), shape, 5), theirs) < 0.01


def test_muon_leaves_the_head_to_adamw():
    gradient = torch.randn(48, 32, generator=torch.Generator().manual_seed(0))
    moved, _ = trajectory(
        lambda p: Muon([{"params": p, "kind": "head"}], weight_decay=0), (48, 32), 1, gradient=lambda _: gradient
    )
    torch.testing.assert_close(moved, -1e-3 * gradient.sign(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "message"),
    [("torch.optim.AdamX", "one of .*torch.optim.AdamW"), ("torch.optim.LBFGS", "not 'torch.optim.LBFGS'"),
     ("os.Path", "one of adamw, adamw8bit"), ("Sophia", "one of .*sophia"),
     ("torch.optim.Rprop", "no weight decay")],
)  # fmt: skip
def test_an_optimizer_that_cannot_work_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        build_optimizer(name, parameter_groups(nn.Linear(2, 2), 0.1), lr=0.1)


def test_a_wrapped_optimizer_takes_the_steps_of_the_bare_one():
    assert distance(trajectory(lambda p: Rounded(torch.optim.RMSprop(p))), trajectory(torch.optim.RMSprop)) == 0


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", [*OURS, "bnb_adamw8bit", "bnb_paged_adamw", "torch.optim.NAdam"])
def test_each_optimizer_resumes_exactly_and_in_backward_takes_the_ordinary_step(tmp_path, text_file, name, dtype):
    settings = WIDE | {"optim.name": name, "train.dtype": dtype, "optim.clip": 0, "model.tie_embeddings": True}
    rows = run(tmp_path / "a", text_file, settings)
    for stop in (3, None):
        hooked = run(
            tmp_path / "b",
            text_file,
            settings | {"optim.in_backward": True, "train.activation_checkpointing": True},
            stop,
        )
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    assert column(hooked, "grad_norm") == pytest.approx(
        column(rows, "grad_norm"), rel=0.01 if dtype == "bf16" else 1e-5
    )
    assert rows[-1]["loss"] < rows[0]["loss"] and ("clipped_share" in rows[-1]) == (name == "sophia")


def test_in_backward_holds_one_gradient_at_a_time(text_file):
    ready, alive = set_up(text_file, {"optim.in_backward": True}), []
    ready.optimizer.register_step_pre_hook(
        lambda *_: alive.append(sum(p.grad is not None for p in ready.model.parameters()))
    )
    stepper(ready)(1)
    assert alive == [1] * len(list(ready.model.parameters()))


def test_a_non_finite_gradient_in_backward_stops_the_run_and_saves_finite_weights(tmp_path, text_file, monkeypatch):
    summed_loss = train.summed_loss
    before_step(
        monkeypatch, 3, lambda _: monkeypatch.setattr(train, "summed_loss", lambda *a: summed_loss(*a) * math.inf)
    )
    with pytest.raises(ValueError, match="not finite at step 3"):
        run(tmp_path, text_file, {"optim.in_backward": True})
    assert [path.name for path in tmp_path.glob("checkpoints/step*")] == ["step_3"]
    assert all(weight.isfinite().all() for weight in weights_of(tmp_path).values())


def test_ours_train_alike_on_1_and_2_ranks_and_their_state_moves_between_them(tmp_path, text_file):
    cases = {name: WIDE | {"optim.name": name} for name in OURS}
    cases["sophia"] |= {"train.batch_size": 16, "train.micro_batch_size": 4}
    cases["hooked"] = WIDE | {"optim.in_backward": True, "model.tie_embeddings": True, "train.compile": True}
    cases["hooked-muon"] = WIDE | {"optim.in_backward": True, "optim.name": "muon"}
    cases["bf16"] = WIDE | {"optim.name": "adamw8bit", "train.dtype": "bf16"}
    jobs = [["hessian", tmp_path / "hessian.pt", text_file, cases["sophia"]]]
    for name, settings in cases.items():
        jobs += [
            ["run", tmp_path / f"{name}-whole", text_file, settings],
            ["run", tmp_path / f"{name}-moved", text_file, settings, 3],
        ]
        jobs += [["run", tmp_path / f"{name}-resumed", text_file, settings, stop] for stop in (3, None)]
    on_ranks(2, jobs, env={"TORCH_COMPILE_BACKEND": "aot_eager"})
    for name, settings in cases.items():
        plain = (
            settings
            | {"optim.in_backward": False, "train.compile": False}
            | ({"optim.clip": 0} if "hooked" in name else {})
        )
        expected = pytest.approx(column(run(tmp_path / name, text_file, plain)), abs=0.02 if name == "bf16" else 1e-4)
        assert column(rows_of(tmp_path / f"{name}-whole")) == expected, name
        assert column(run(tmp_path / f"{name}-moved", text_file, plain)) == expected, name
        assert_same_weights(tmp_path / f"{name}-whole", tmp_path / f"{name}-resumed")

    # 2 ranks × 2 micro-batches × 4 rows × 16 targets: h is 256 times the square of the mean gradient.
    ready = set_up(text_file, cases["sophia"])
    micro_batches = train.get_batch(ready, 1).micro_batches
    logits = ready.model(torch.cat([each.inputs for each in micro_batches])).flatten(0, 1)
    uniforms = torch.cat([train.uniform_for_each_target(ready, 1, each) for each in micro_batches])
    labels = (logits.softmax(-1).cumsum(-1) < uniforms[:, None]).sum(-1)
    nn.functional.cross_entropy(logits, labels).backward()
    expected = 0.01 * 256 * ready.model.lm_head.weight.grad**2
    torch.testing.assert_close(torch.load(tmp_path / "hessian.pt"), expected, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("name", ["Adafactor", "Adadelta", "SGD"])
def test_a_named_class_gets_only_the_options_that_mean_the_same_to_it(text_file, name):
    ready = set_up(text_file, {"optim.name": f"torch.optim.{name}", "optim.momentum": 0.95})
    train.train_step(ready, 1)
    assert ready.optimizer.defaults.get("rho", 0.9) == 0.9 and ready.optimizer.defaults.get("momentum", 0.95) == 0.95


@pytest.mark.parametrize("name", ["adamw8bit", "sophia", "muon", "torch.optim.RMSprop"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_copy_of_an_optimizer_takes_the_same_next_step(name, duplicate):
    def step(layer, optimizer):
        layer.weight.grad = torch.full_like(layer.weight, 0.5).tril()
        optimizer.step()

    layer = torch.nn.Linear(128, 64, bias=False).bfloat16()
    optimizer = optim.build_optimizer(name, optim.parameter_groups(layer, 0.1), lr=0.01)
    step(layer, optimizer)
    twin = duplicate((layer, optimizer))
    step(layer, optimizer)
    step(*twin)
    assert twin[0].weight.equal(layer.weight)


def test_stepping_in_backward_keeps_one_pass_of_norms_and_can_be_undone():
    layer = nn.Linear(4, 4)
    frozen = nn.Parameter(torch.ones(1), requires_grad=False)
    hooks = optim.step_in_backward(torch.optim.SGD([*layer.parameters(), frozen], 0.1))
    for _ in range(3):
        layer(torch.ones(4)).sum().backward()
    assert sorted(map(float, hooks.norms)) == [2, 4] and layer.weight.grad is None
    hooks.detach()
    before = layer.weight.clone()
    layer(torch.ones(4)).sum().backward()
    assert layer.weight.equal(before) and layer.weight.grad is not None


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, AdamW8bit, Muon])
def test_in_backward_a_gradient_that_is_not_finite_counts_as_zero_and_shows_in_the_norms(kind, bad):
    p, twin = (nn.Parameter(torch.ones(32, 128)) for _ in range(2))
    hooks = optim.step_in_backward(kind([p]))
    plain = kind([twin])
    good = torch.randn(32, 128)
    for gradient, counted in ((good, good), (good.index_fill(0, torch.tensor(0), bad), 0 * good), (good, good)):
        (p * gradient).sum().backward()
        twin.grad = counted
        plain.step()
        assert p.equal(twin) and hooks.norms[0].isfinite() == (counted is good)


def test_muon_refuses_a_whole_model_without_groups():
    with pytest.raises(ValueError, match="pass parameter_groups"):
        Muon(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)).parameters())


def test_sophia_stops_without_a_hessian_but_not_for_one_parameter_that_has_none():
    layer = nn.Linear(4, 4)
    layer(torch.ones(4)).sum().backward()
    without, partly = Sophia(layer.parameters()), Sophia(layer.parameters())
    layer.weight.grad.zero_()
    with partly.estimating_hessian(1):
        partly.step()
    with pytest.raises(ValueError, match="use estimating_hessian"):
        for _ in range(11):
            partly.step()
            without.step()
    assert partly.state[layer.weight]["steps"] == 11


@pytest.mark.parametrize(("given", "expected"), [(None, (0.8, 0.98, 0.9999)), ("0.8,0.9,0.99", (0.8, 0.9, 0.99))])
def test_ademamix_gets_three_betas(text_file, given, expected):
    oracle("bitsandbytes")
    ready = set_up(text_file, {"optim.name": "bitsandbytes.optim.AdEMAMix", "optim.betas": given})
    assert ready.optimizer.param_groups[0]["betas"] == expected


@pytest.mark.parametrize("shard_size", [0, 1])
def test_on_several_ranks_each_of_muons_matrices_is_orthogonalized_by_one(tmp_path, text_file, shard_size):
    settings = {"optim.name": "muon", "model.n_layers": 3, "model.ffn_dim": 50, "train.steps": 2}
    on_ranks(3, [["count_orthogonalized", tmp_path / "three", text_file, settings | {"train.shard_size": shard_size}]])
    assert [int((tmp_path / f"three/count{rank}").read_text()) for rank in range(3)] == [2 * 7] * 3
    run(tmp_path / "one", text_file, settings)
    assert_same_weights(tmp_path / "three", tmp_path / "one", atol=1e-4)


def test_muon_in_two_sharded_copies_trains_as_one_process(tmp_path, text_file):
    settings = {"optim.name": "muon", "model.n_layers": 3, "model.ffn_dim": 51, "train.steps": 3}  # all shares uneven
    on_ranks(4, [["run", tmp_path / "four", text_file, settings | {"train.shard_size": 2}]])
    run(tmp_path / "one", text_file, settings)
    assert_same_weights(tmp_path / "four", tmp_path / "one", atol=1e-4)


@pytest.mark.parametrize("length", [1.5, 2.5, 3.2])
def test_a_length_between_two_steps_neither_passes_the_peak_nor_hides_the_start_of_the_decay(length):
    assert max(optim.lr_factor("wsd", step, 20, warmup=length, decay=length) for step in range(20)) == 1
    assert optim.stable_until(20, length, length) in range(20)
