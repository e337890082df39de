import json
import math

import pytest
import torch
import torch.nn.functional as F

from data import Corpus, Mixture, load_corpus
from evaluate import evaluate, validation_scores
from tokenizer import load_tokenizer

from helpers import as_transformers, cli, random_llama, save_model

DOCUMENTS = ["naïve café, 中文 and more words than fit in a window", " short"]


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in DOCUMENTS))
    return tmp_path / "rows.jsonl"


def test_the_command_scores_every_token_once_as_transformers_would(tmp_path, rows):
    theirs = as_transformers(model := random_llama())
    ids = torch.tensor([256, *DOCUMENTS[0].encode(), 256, *DOCUMENTS[1].encode(), 256])
    windows = (ids[start : start + 17] for start in range(0, len(ids) - 1, 16))
    nats = sum(F.cross_entropy(theirs(w[None, :-1]).logits[0], w[1:], reduction="sum").item() for w in windows)
    result = cli(
        "evaluate.py", save_model(model, tmp_path / "model"), "--data", rows, "--seq_len", 16, "--batch_size", 3
    )
    loss, size = nats / (len(ids) - 1), len("".join(DOCUMENTS).encode())
    expected = {"loss": loss, "perplexity": math.exp(loss), "bpb": nats / math.log(2) / size, "tokens": len(ids) - 1}
    assert json.loads(result.stdout) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("source", ["sentencepiece_file", "smollm"])
def test_bits_per_byte_count_the_bytes_of_the_text_exactly(rows, request, source):
    tokenizer = load_tokenizer(request.getfixturevalue(source))
    scores = evaluate(random_llama(vocab_size=tokenizer.vocab_size), tokenizer, load_corpus([str(rows)], tokenizer, 4))
    size = scores["loss"] * scores["tokens"] / math.log(2) / scores["bpb"]
    assert size == pytest.approx(len("".join(DOCUMENTS).encode()))


def test_the_result_counts_what_it_does_not_cover(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/README.md").write_text("# A card")
    (tmp_path / "set/a.csv").write_text(f"prompt,completion\na,b\na,{'b' * 99}\n" + f"{'a' * 99},b\n" * 3)
    result = cli("evaluate.py", save_model(random_llama(), tmp_path / "m"), "--data", tmp_path / "set", "--seq_len", 32)
    counts = {"examples": 2, "truncated": 1, "left_out_rows": 3, "left_out_files": 1}
    assert json.loads(result.stdout).items() >= counts.items() and "3 with no answer within" in result.stderr


def test_by_default_examples_get_the_whole_context_and_text_windows_of_2048(tmp_path):
    model = random_llama(dim=16, n_layers=1, n_heads=2, max_seq_len=4096)
    folder = save_model(model, tmp_path / "model")
    (tmp_path / "long.csv").write_text(f"prompt,completion\n{'a' * 2100},b\n")
    scores = json.loads(cli("evaluate.py", folder, "--data", tmp_path / "long.csv").stdout)
    assert scores["examples"] == 1 and not {"truncated", "left_out_rows"} & set(scores)
    (tmp_path / "long.txt").write_text("abc" * 800)
    tokenizer = load_tokenizer("bytes")
    expected = evaluate(model, tokenizer, load_corpus([str(tmp_path / "long.txt")], tokenizer, 2048))
    assert json.loads(cli("evaluate.py", folder, "--data", tmp_path / "long.txt").stdout) == pytest.approx(expected)


def test_a_loss_that_overflows_is_an_error_and_not_a_score(tmp_path, rows):
    model = random_llama()
    model.norm.weight.data.fill_(3e38)
    result = cli("evaluate.py", save_model(model, tmp_path / "model"), "--data", rows)
    assert (result.returncode, result.stdout) == (2, "") and "not finite" in result.stderr


def test_sources_are_scored_alone_and_together_by_their_weights():
    model, tokenizer = random_llama(), load_tokenizer("bytes")
    streams = {"a": torch.arange(41), "b": torch.arange(100, 109)}
    with torch.no_grad():
        theirs = as_transformers(model)
        windows = {name: ids.unfold(0, 5, 4) for name, ids in streams.items()}
        a, b = (F.cross_entropy(theirs(w[:, :-1]).logits.mT, w[:, 1:]).item() for w in windows.values())
    parts = {name: Corpus(ids.numpy(), 4) for name, ids in streams.items()}
    for weights, together in (((1, 3), (a + 3 * b) / 4), ((), (40 * a + 8 * b) / 48)):
        scores = validation_scores(model, tokenizer, Mixture(parts, weights), 4)
        assert [scores[key] for key in ("val_loss/a", "val_loss/b", "val_loss")] == pytest.approx([a, b, together])
