"""The changes in docs/changing.md, applied to a copy of the code, and held against plain formulas on transformers."""

import json
import re
import shlex
import shutil
import tomllib

import pytest
import torch
import torch.nn.functional as F

from convert_weights import load_model

from helpers import ROOT, SAMPLE_TEXT, as_transformers, cli, column, flags, random_llama, rows_of

SECTIONS = (ROOT / "docs/changing.md").read_text(encoding="utf-8").split("\n## ")[1:]
TRAIN, VAL = (SAMPLE_TEXT.encode("ascii", "ignore")[start : start + 127] for start in (0, 1000))  # 8 windows each
TOKENS = torch.tensor([list(VAL[:16]), list(VAL[16:32])])
KEPT = [*range(11), *range(16, 32)]  # as if the first row were padded after 11 tokens
SCRIPT = f"""
import os, sys, torch
os.chdir(os.path.dirname(__file__))
sys.path.insert(0, os.getcwd())
for name in list(sys.modules):  # this process was forked, which spares importing torch, and has the unchanged modules
    if name.partition(".")[0] == "support" or os.path.exists(name + ".py"):
        del sys.modules[name]
import config, train
from convert_weights import load_model
from generate import complete, generate
from model import Packing

if os.environ["WORLD_SIZE"] != "1":
    torch.distributed.init_process_group("gloo")
for more in ("--train.out_dir whole", "--train.out_dir resumed --train.max_minutes 1e-9", "--train.out_dir resumed"):
    result = train.train(config.parse([*sys.argv[1:], *more.split()]))
    if "max_minutes" in more:
        first = {{name: weight.clone() for name, weight in load_model(result, device="cpu")[0].state_dict().items()}}
if os.environ["RANK"] != "0":
    sys.exit()
model, tokenizer = load_model(result, device="cpu")
assert generate(model, tokenizer, b"def ", 5, stop=None)
tokens, decoded = torch.tensor({TOKENS.tolist()}), []

def choose(logits, _):
    decoded.append(logits)
    return torch.stack([tokens[0, 2 + len(decoded)], tokens[1, 6 + len(decoded)]])

prompts = tokens[0, :3].tolist(), tokens[1, :7].tolist()
complete(model, prompts, 8, choose)
found = dict(first=first, last=model.state_dict(), decoded=torch.stack(decoded, 1))
if model.config.arch == "llama":
    packing = Packing.of(torch.tensor({KEPT}), 2, 16)
    found["packed"] = model.logits(model.hidden(tokens, packing=packing), model.head_weight)[0]
torch.save(found, "found.pt")
"""


def apply(title, folder, settings=None):
    """Make the section's change in a copy of the code. Returns its command's flags, for a short run."""
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    for name in ("configs", "support"):
        shutil.copytree(ROOT / name, folder / name)
    (section,) = (section for section in SECTIONS if title in section.partition("\n")[0])
    for name, hunk in re.findall(r"^--- (\S+)\n((?:(?:[ +]|-(?!--)).*\n)+)", section, re.MULTILINE):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        source = (folder / name).read_text(encoding="utf-8")
        assert source.count(old) == 1, old
        (folder / name).write_text(source.replace(old, new), encoding="utf-8")
    (folder / "script.py").write_text(SCRIPT)
    (folder / "train.txt").write_bytes(TRAIN)
    (folder / "val.txt").write_bytes(VAL)
    arguments = shlex.split(re.search(r"^python train\.py (.*)", section, re.MULTILINE)[1])
    shorter = {"train.steps": 3, "data.val": "val.txt", "optim.lr": 0.03, "schedule.warmup": 1} | (settings or {})
    return [*arguments, *flags("unused", "train.txt", shorter)]


def apply_and_train(title, folder, settings=None, **options):
    result = cli(folder / "script.py", *apply(title, folder, settings), **options)
    assert result.returncode == 0 and "Resuming" in result.stderr, result.stderr
    assert column(rows_of(folder / "resumed")) == column(rows_of(folder / "whole"))
    return rows_of(folder / "resumed"), torch.load(folder / "found.pt")


def plain(model, tokens):
    return model(tokens).logits


def capped(model, tokens):
    return 30 * torch.tanh(model(tokens).logits / 30)


def windowed(model, tokens):
    return model(tokens, attention_mask=torch.ones(1, 1, 16, 16).tril().triu(-3).bool()).logits


def reference(weights):
    model = random_llama(dim=32, n_heads=4, rope_theta=300.0, attention_bias=True)
    model.load_state_dict(weights)
    return as_transformers(model)


def mean_loss(logits_of, model, text, z=0.0):
    windows = torch.tensor([256, *text, 256]).unfold(0, 17, 16)
    logits = logits_of(model, windows[:, :-1])
    return F.cross_entropy(logits.mT, windows[:, 1:]) + z * logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize(
    ("title", "settings", "logits_of", "z"),
    [("z-loss", {}, plain, 1e-4), ("soft cap", {}, capped, 0), ("window", {"model.window": 4}, windowed, 0)],
)
def test_a_change_trains_validates_resumes_and_generates_as_its_formula_says(tmp_path, title, settings, logits_of, z):
    rows, found = apply_and_train(title, tmp_path, settings)

    def second_step(*formula):  # every step takes all the windows
        model = reference(found["first"])
        loss = mean_loss(formula[0], model, TRAIN, formula[1])
        return loss.item(), torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters()))).item()

    logged = column(rows)[1], column(rows, "grad_norm")[1]
    assert logged == pytest.approx(second_step(logits_of, z), rel=1e-5)
    assert logged[1] != pytest.approx(second_step(plain, 0)[1], rel=2e-5)

    model = reference(found["last"])
    assert column(rows, "val_loss")[-1] == pytest.approx(mean_loss(logits_of, model, VAL).item(), rel=1e-5)
    expected = logits_of(model, TOKENS)
    torch.testing.assert_close(found["decoded"], torch.stack([expected[0, 2:10], expected[1, 6:14]]), atol=2e-5, rtol=0)
    torch.testing.assert_close(found["packed"], expected.flatten(0, 1)[KEPT], atol=2e-5, rtol=0)
    exported = json.loads((tmp_path / "resumed/model/config.json").read_text())
    assert (exported["model_type"] == "llama") == (logits_of is plain)


def test_a_new_layer_is_trained_and_saved_and_other_code_refuses_it(tmp_path):
    _, found = apply_and_train("new layer", tmp_path)
    assert 0 < (found["first"]["embed_norm.gain"] - 0.5).abs().max() < 0.04  # one step from its constructor's value
    assert found["last"]["embed_norm.eps"] == pytest.approx(1e-5)
    with pytest.raises(ValueError, match="belongs to other code"):
        load_model(tmp_path / "resumed")


class PlainExperts(torch.nn.Module):
    """Each token through its own expert, one at a time."""

    def __init__(self, weights, prefix):
        super().__init__()
        self.router, self.up, self.down = (
            torch.nn.Parameter(weights[f"{prefix}.{name}"].clone()) for name in ("router.weight", "up", "down")
        )

    def forward(self, x):
        tokens = x.flatten(0, 1)
        probabilities = (tokens @ self.router.T).softmax(-1)
        gates, experts = probabilities.max(-1)
        self.balance = 4 * (experts.bincount(minlength=4) / len(tokens)) @ probabilities.mean(0)
        outputs = [
            self.down[expert] @ F.silu(self.up[expert] @ token) for expert, token in zip(experts, tokens, strict=True)
        ]
        return (gates[:, None] * torch.stack(outputs)).view_as(x)


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, {}), (1, {"train.compile": True}), (2, {"train.activation_checkpointing": True})]
)
def test_experts_and_their_balance_loss_train_as_their_formula_says(tmp_path, ranks, settings):
    settings = settings | {"optim.name": "muon", "data.shuffle": False}
    rows, found = apply_and_train(
        "experts", tmp_path, settings, ranks=ranks, env={"TORCH_COMPILE_BACKEND": "aot_eager"}
    )
    dense = random_llama(dim=32, n_heads=4, rope_theta=300.0, attention_bias=True)
    dense.load_state_dict(found["first"], strict=False)
    model = as_transformers(dense)
    for i, layer in enumerate(model.model.layers):
        layer.mlp = PlainExperts(found["first"], f"layers.{i}.mlp")

    def second_step(weight):
        losses = []
        for windows in (torch.tensor([256, *TRAIN, 256]).unfold(0, 17, 16)[rank::ranks] for rank in range(ranks)):
            loss = F.cross_entropy(model(windows[:, :-1]).logits.mT, windows[:, 1:])
            losses.append(loss + weight * sum(layer.mlp.balance for layer in model.model.layers))
        loss = sum(losses) / ranks
        return loss.item(), torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters()))).item()

    logged = column(rows)[1], column(rows, "grad_norm")[1]
    assert logged == pytest.approx(second_step(0.01), rel=1e-5)
    assert logged[1] != pytest.approx(second_step(0)[1], rel=2e-5)


def test_an_added_optimizer_keeps_its_own_betas(tmp_path):
    smaller = {"model.dim": 8, "model.local_dim": 16, "model.local_layers": 1}
    apply_and_train("Lion", tmp_path, smaller | {"optim.name": None})
    settings = (tmp_path / "resumed/config.toml").read_text()
    assert 'name = "Lion"' in settings and tomllib.loads(settings)["optim"]["betas"] == [0.9, 0.99]


def test_a_variant_of_muon_trains_alike_on_one_rank_and_sharded(tmp_path):
    """tests/test_own_optimizers.py holds its step against the paper's formula."""
    losses = {}
    for ranks in (1, 2):
        (folder := tmp_path / str(ranks)).mkdir()
        rows, _ = apply_and_train("NorMuon", folder, {"optim.name": None}, ranks=ranks)
        losses[ranks] = column(rows)
    assert losses[2] == pytest.approx(losses[1], abs=1e-4)
    chosen = tomllib.loads((folder / "resumed/config.toml").read_text())["optim"]
    assert chosen.items() >= {"name": "NorMuon", "args": ["beta_rows=0.9"], "momentum": 0.9}.items()


def test_an_added_metric_is_logged(tmp_path):
    rows, found = apply_and_train("metric", tmp_path)
    after_step_1 = torch.nn.utils.get_total_norm(list(found["first"].values()))
    assert column(rows, "weight_norm")[0] == pytest.approx(after_step_1.item(), rel=1e-5)


def test_a_field_that_is_a_tuple_can_be_typed(tmp_path):
    arguments = apply("sliding window", tmp_path)
    source = (tmp_path / "model.py").read_text(encoding="utf-8")
    field = "    window: int = 0  # 0: no limit\n"
    (tmp_path / "model.py").write_text(source.replace(field, f"{field}    some: tuple[int, ...] = ()\n"), "utf-8")
    result = cli(tmp_path / "script.py", *arguments, "--model.some", "0,1")
    assert result.returncode == 0 and "Resuming" in result.stderr, result.stderr
    assert json.loads((tmp_path / "resumed/model/config.json").read_text())["flatllama_fields"]["some"] == [0, 1]
