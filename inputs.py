"""What a run starts from: the tokenizer, the model's shape, perhaps its first weights, and the data."""

import math
import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import chat
from config import Config, model_config
from convert_weights import Weights, check_adapter, open_adapter, open_config, open_weights
from examples import Examples
from files import read_text
from generate import Prompt, encode_prompt
from model import PRESETS, ModelConfig
from privacy import epsilon_for, noise_for
from sources import Data, load_data
from tokenizer import CHAT_MARKERS, Tokenizer, load_tokenizer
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
            "the tokenizer": self.tokenizer.vocabulary_fingerprint,  # other ids show in the training data
            **{f"model.{key}": value for key, value in asdict(self.shape).items()},
            "the model to start from": self.initial and self.initial.fingerprint(),
            "the training data": [self.train.fingerprint, len(self.train)],
        }


def open_inputs(config: Config) -> Inputs:
    initial, settings = open_weights(config.model.init) if config.model.init else None, config.train
    if initial and initial.is_bitnet and config.quant.mode != "bitnet":
        raise ValueError("model.init is a BitNet; set quant.mode = bitnet")
    tokenizer = open_tokenizer(config, initial)
    shape = model_config(config, tokenizer.vocab_size, initial.config if initial else None)
    train, val = load_data(config, tokenizer, shape)
    prompt = sample_prompt(settings.sample_prompt, tokenizer, is_chat=isinstance(train, Examples))
    if settings.sample_tokens and len(encode_prompt(tokenizer, prompt)) > shape.max_seq_len:
        raise ValueError(f"train.sample_prompt is longer than the model's context of {shape.max_seq_len} tokens")
    steps = settings.steps or math.ceil((settings.epochs or 1) * len(train) / settings.batch_size)
    if config.privacy.is_on:
        settle_noise(config, settings.batch_size / len(train), steps)
    if adapter := settle_adapter(config):
        assert initial
        check_adapter(adapter, initial)
    return Inputs(initial, tokenizer, shape, train, val, steps, prompt, adapter)


def open_tokenizer(config: Config, initial: Weights | None) -> Tokenizer:
    """The run's tokenizer, with the chat template and the spellable control tokens that the config asks for."""
    if initial and not config.data.tokenizer:
        tokenizer = initial.tokenizer
    else:
        tokenizer = load_tokenizer(config.data.tokenizer or "bytes")
    if initial and config.data.tokenizer and initial.has_tokenizer():
        theirs = initial.tokenizer
        if tokenizer.pieces[: theirs.vocab_size] != theirs.pieces:
            raise ValueError("data.tokenizer is not the one that model.init was trained with; set it to auto")
        tokenizer.fit_to(initial.config.vocab_size)
    if config.data.chat_template:
        choose_chat_template(tokenizer, config.data.chat_template)
    try:
        tokenizer.allow(config.data.special_tokens)
    except ValueError as error:
        raise ValueError(f"data.special_tokens: {error}") from None
    return tokenizer


def choose_chat_template(tokenizer: Tokenizer, choice: str) -> None:
    """`choice` is the name of a format, or a Jinja file."""
    path = Path(choice).expanduser()
    if choice in chat.CHAT_TEMPLATES:
        template = chat.format_template(tokenizer, choice)
    elif path.is_file():
        template = read_text(path)
        if "messages" not in template or re.match(r'\s*\{\s*"', template):  # the second is a tokenizer_config.json
            raise ValueError(f"data.chat_template: {choice} is not a Jinja template that lays out `messages`")
        chat.compile_template(template)
    else:
        formats = ", ".join(chat.CHAT_TEMPLATES)
        raise ValueError(f"data.chat_template: {choice!r} is not one of {formats}, and there is no such Jinja file")
    tokenizer.chat_template = template
    tokenizer.forget_derived()

    absent = ", ".join(marker for marker in CHAT_MARKERS.get(choice, ()) if marker not in tokenizer.added)
    ends = chat.turn_ends(tokenizer)
    if absent:
        print(f"note: the tokenizer has no {absent}, so markers are text, and {ends[0]} ends a turn", file=sys.stderr)
    if not ends:
        advice = "so the model cannot learn to stop; write {{ eos_token }} after each answer"
        print(f"note: data.chat_template closes an answer with no control token, {advice}", file=sys.stderr)


def sample_prompt(text: str, tokenizer: Tokenizer, is_chat: bool) -> Prompt:
    """A run on examples is sampled with a question, if its template can lay one out."""
    if not is_chat:
        return text
    question = [{"role": "user", "content": text.strip() or "Hello!"}]
    try:
        tokenizer.encode_chat(question)
    except ValueError:
        return text
    return question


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
