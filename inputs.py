"""What a run starts from: the tokenizer, the model's shape, perhaps its first weights, and the data."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from config import Config, model_config
from convert_weights import Weights, check_adapter, open_adapter, open_config, open_weights
from data import Corpus, find_files, load_corpus
from examples import Examples, holds_examples, load_examples
from generate import Prompt, encode_prompt
from model import PRESETS, ModelConfig
from privacy import epsilon_for, noise_for
from tokenizer import Tokenizer, load_tokenizer
from weight_formats import Adapter

Data = Corpus | Examples


@dataclass
class Inputs:
    initial: Weights | None
    tokenizer: Tokenizer
    shape: ModelConfig
    train: Data
    val: Data
    steps: int
    prompt: Prompt = ""  # for samples: a text, or a conversation
    adapter: Adapter | None = None  # to continue from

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
    train, val = load_data(config, tokenizer, shape)
    is_chat = isinstance(train, Examples) and tokenizer.chat_format is not None
    question = [{"role": "user", "content": settings.sample_prompt.strip() or "Hello!"}]
    prompt: Prompt = question if is_chat else settings.sample_prompt
    if settings.sample_tokens and len(encode_prompt(tokenizer, prompt)) > shape.max_seq_len:
        raise ValueError(f"train.sample_prompt is longer than the model's context of {shape.max_seq_len} tokens")
    steps = settings.steps or math.ceil((settings.epochs or 1) * len(train) / settings.batch_size)
    if config.privacy.is_on:
        settle_noise(config, settings.batch_size / len(train), steps)
    if adapter := settle_adapter(config):
        assert initial
        check_adapter(adapter, initial)
    return Inputs(initial, tokenizer, shape, train, val, steps, prompt, adapter)


def settle_noise(config: Config, rate: float, steps: int) -> None:
    """Choose the noise for the budget, or check that the given noise keeps to it."""
    p = config.privacy
    p.noise_multiplier = p.noise_multiplier or noise_for(p.epsilon or 0, p.delta, rate, steps)
    if p.epsilon and (spent := epsilon_for(p.noise_multiplier, p.delta, rate, steps)) > p.epsilon:
        raise ValueError(f"{steps} steps would spend {spent:.3f}, over privacy.epsilon; train for fewer, or add noise")


def settle_adapter(config: Config) -> Adapter | None:
    """An adapter to continue decides the shape of the adapters."""
    if not (settings := config.lora).init:
        return None
    adapter = open_adapter(settings.init)
    for key, value in (("rank", adapter.rank), ("alpha", adapter.alpha), ("targets", sorted(adapter.targets))):
        if (given := getattr(settings, key)) and (sorted(given) if key == "targets" else given) != value:
            raise ValueError(f"lora.{key} is {value} in lora.init and cannot change; set it to that")
        setattr(settings, key, value)
    if "lm_head" in adapter.targets:
        raise ValueError("lora.init adapts lm_head, which can be merged but not trained on; use it as model.init")
    return adapter


def planned_shape(config: Config) -> ModelConfig:
    """The model's shape, from as few files as will tell it."""
    settle_adapter(config)
    if not config.model.preset:
        return model_config(config, 0, open_config(config.model.init))
    is_known = config.model.vocab_size or PRESETS[config.model.preset].vocab_size
    return model_config(config, 0 if is_known else load_tokenizer(config.data.tokenizer or "bytes").vocab_size, None)


def load_data(config: Config, tokenizer: Tokenizer, shape: ModelConfig) -> tuple[Data, Data]:
    """The training and the validation set. Whether they are text or examples is told by their content."""
    d, batch_size = config.data, config.train.batch_size
    fields = (d.prompt_field, d.response_field) if d.prompt_field else ()
    is_examples = not d.raw and holds_examples(d.train, fields, d.text_field)
    if config.privacy.is_on and not is_examples:
        raise ValueError("privacy protects examples, and windows of text are not examples; give prompts and responses")
    if config.privacy.is_on and {*map(Path.resolve, find_files(d.train))} & {*map(Path.resolve, find_files(d.val))}:
        raise ValueError("data.val is part of data.train, and validation loss has no noise; give public examples")
    if d.pack and not (is_examples and shape.arch == "llama"):
        raise ValueError("data.pack is for a Llama on examples: text has no padding, and patches cannot be packed")
    if d.pack is None and is_examples:
        d.pack = shape.arch == "llama" and not config.privacy.is_on

    def load(sources: list[str]) -> Data:
        if is_examples:
            return load_examples(sources, tokenizer, d.seq_len, fields)
        return load_corpus(sources, tokenizer, d.seq_len, None if d.raw else d.text_field, d.cache_dir)

    train, val = (load(d.train), load(d.val)) if d.val else load(d.train).split(d.val_fraction or 0)
    if len(train) < batch_size and is_examples:
        raise ValueError(f"{len(train)} training examples are too few for one batch; lower train.batch_size")
    if len(train) < batch_size:
        raise ValueError(
            f"there is too little text for one batch: {train.token_count:,} training tokens, against "
            f"{batch_size} sequences of {d.seq_len}. Add text, or lower train.batch_size or data.seq_len"
        )
    return train, val
