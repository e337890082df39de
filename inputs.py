"""What a run starts from: the tokenizer, the model's shape, perhaps its first weights, and the data."""

import math
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from config import Config, model_config
from convert_weights import Weights, open_config, open_weights
from data import Corpus, load_corpus
from model import PRESETS, ModelConfig
from tokenizer import Tokenizer, load_tokenizer


@dataclass
class Inputs:
    initial: Weights | None
    tokenizer: Tokenizer
    shape: ModelConfig
    train: Corpus
    val: Corpus
    steps: int

    def identity(self) -> dict[str, Any]:
        """What must be the same for a run to resume."""
        return {
            "the tokenizer": self.tokenizer.fingerprint,
            **{f"model.{key}": value for key, value in asdict(self.shape).items()},
            "the model to start from": self.initial and self.initial.fingerprint(),
            "the training data": [self.train.fingerprint, len(self.train)],
        }


def open_inputs(config: Config) -> Inputs:
    initial, settings = open_weights(config.model.init) if config.model.init else None, config.train
    if initial and initial.is_bitnet and config.quant.mode != "bitnet":
        raise ValueError("model.init is a BitNet; set quant.mode = bitnet")
    tokenizer = load_tokenizer(config.data.tokenizer) if config.data.tokenizer else None
    if initial and tokenizer and initial.has_tokenizer() and tokenizer.pieces != initial.tokenizer.pieces:
        raise ValueError("data.tokenizer is not the one that model.init was trained with; set it to auto")
    tokenizer = tokenizer or (initial.tokenizer if initial else load_tokenizer("bytes"))
    shape = model_config(config, tokenizer.vocab_size, initial.config if initial else None)
    train, val = load_text(config, tokenizer)
    steps = settings.steps or math.ceil((settings.epochs or 1) * len(train) / settings.batch_size)
    return Inputs(initial, tokenizer, shape, train, val, steps)


def planned_shape(config: Config) -> ModelConfig:
    """The model's shape, from as few files as will tell it."""
    if not config.model.preset:
        return model_config(config, 0, open_config(config.model.init))
    is_known = config.model.vocab_size or PRESETS[config.model.preset].vocab_size
    return model_config(config, 0 if is_known else load_tokenizer(config.data.tokenizer or "bytes").vocab_size, None)


def load_text(config: Config, tokenizer: Tokenizer) -> tuple[Corpus, Corpus]:
    d = config.data
    field = None if d.raw else d.text_field
    load = partial(load_corpus, tokenizer=tokenizer, seq_len=d.seq_len, text_field=field, cache_dir=d.cache_dir)
    train, val = (load(d.train), load(d.val)) if d.val else load(d.train).split(d.val_fraction or 0)
    if len(train) < config.train.batch_size:
        raise ValueError(
            f"there is too little text for one batch: {train.token_count:,} training tokens, against "
            f"{config.train.batch_size} sequences of {d.seq_len}. Add text, or lower train.batch_size or data.seq_len"
        )
    return train, val
