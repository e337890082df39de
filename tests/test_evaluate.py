import json
import math

import pytest
import torch
import torch.nn.functional as F

from data import load_corpus
from evaluate import evaluate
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
