"""What a run starts from: the tokenizer, the model's shape, perhaps its first weights, and the data."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from config import Config, model_config
from convert_weights import Weights, check_adapter, open_adapter, open_config, open_weights
from examples import Examples
from generate import Prompt, encode_prompt
from model import PRESETS, ModelConfig
from privacy import epsilon_for, noise_for
from sources import Data, load_data
from tokenizer import Tokenizer, load_tokenizer
from weight_formats import Adapter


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
