"""What a run starts from: the tokenizer, the model's shape, perhaps its first weights, and the data."""

import math
import os
import re
import sys
import zlib
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from data import Data, has_examples
from generate import Prompt, encode_prompt
from model import PRESETS, ModelConfig
from privacy import epsilon_for, noise_for
from support.formats.model_folders import Weights, check_adapter, open_adapter, open_config, open_weights
from support.formats.peft_format import Adapter
from support.formats.tensor_files import Stored
from support.reading import chat
from support.reading.datasets import load_data
from support.reading.files import read_text
from support.running.config_keys import Config
from support.running.config_rules import model_config
from support.running.messages import Mistake
from tokenizer import CHAT_MARKERS, Tokenizer, load_tokenizer

STARTING_POINT = ("the model to start from", "the weights to start from")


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
        """What must be the same for a run to resume, and on all of its ranks."""
        return {
            "the tokenizer": self.tokenizer.vocabulary_fingerprint,  # other ids show in the training data
            **{f"model.{key}": value for key, value in asdict(self.shape).items()},
            **self._starting_point,
            "the training data": [self.train.fingerprint, len(self.train)],
        }

    def validation_identity(self) -> list[Any]:
        return [self.val.fingerprint, len(self.val)]

    @cached_property
    def _starting_point(self) -> dict[str, int | None]:
        initial = self.initial
        quick, thorough = STARTING_POINT  # the first is all that some stored runs know
        return {
            quick: initial.fingerprint() if initial else None,
            thorough: _sampled_checksum(initial.tensors) if initial else None,
            "the adapter to start from": _sampled_checksum(self.adapter.tensors) if self.adapter else None,
        }


def _sampled_checksum(tensors: dict[str, Stored]) -> int:
    """Of about 16 rows of every tensor."""
    checksum = 0
    for name in sorted(tensors):
        tensor = tensors[name].read()
        rows = tensor[:: max(1, len(tensor) // 16)]
        checksum = zlib.crc32(rows.float().contiguous().numpy().tobytes(), checksum)
    return checksum


def open_inputs(config: Config) -> Inputs:
    """This also fills in the settings that only the files can tell."""
    adapter = settle_adapter(config)
    initial = _open_initial(config)
    if adapter and initial:
        check_adapter(adapter, initial)
    tokenizer = open_tokenizer(config, initial)
    shape = model_config(config, tokenizer.vocab_size, initial.config if initial else None)
    train, val = load_data(config, tokenizer, shape)
    prompt = sample_prompt(config.train.sample_prompt, tokenizer, is_chat=has_examples(train))
    if config.train.sample_tokens and len(encode_prompt(tokenizer, prompt)) > shape.max_seq_len:
        raise Mistake(f"train.sample_prompt is longer than the model's context of {shape.max_seq_len} tokens")
    steps = _count_steps(config, train)
    if config.privacy.is_on:
        settle_noise(config, config.train.batch_size / len(train), steps)
    return Inputs(initial, tokenizer, shape, train, val, steps, prompt, adapter)


def _open_initial(config: Config) -> Weights | None:
    if not config.model.init:
        return None
    is_first_rank = int(os.environ.get("RANK", 0)) == 0  # one rank is enough to check every byte of a checkpoint
    initial = open_weights(config.model.init, config.model.revision, verify=is_first_rank)
    if initial.is_bitnet and config.quant.mode != "bitnet":
        raise Mistake("model.init is a BitNet; set quant.mode = bitnet")
    config.model.revision = initial.revision
    return initial


def _count_steps(config: Config, train: Data) -> int:
    settings = config.train
    if settings.steps:
        return settings.steps
    if settings.tokens:
        tokens_in_a_row = train.token_count / len(train) if has_examples(train) else config.data.seq_len
        return math.ceil(settings.tokens / (settings.batch_size * tokens_in_a_row))
    return math.ceil((settings.epochs or 1) * len(train) / settings.batch_size)


def open_tokenizer(config: Config, initial: Weights | None) -> Tokenizer:
    """The run's tokenizer, with the chat template and the spellable control tokens that the config asks for."""
    if initial and not config.data.tokenizer:
        tokenizer = initial.tokenizer
    else:
        tokenizer = load_tokenizer(config.data.tokenizer or "bytes")
    if initial and config.data.tokenizer and initial.has_tokenizer():
        theirs = initial.tokenizer
        if tokenizer.pieces[: theirs.vocab_size] != theirs.pieces:
            raise Mistake("data.tokenizer is not the one that model.init was trained with; set it to auto")
        tokenizer.fit_to(initial.config.vocab_size)
    if config.data.chat_template:
        choose_chat_template(tokenizer, config.data.chat_template)
    try:
        tokenizer.allow(config.data.special_tokens)
    except ValueError as error:
        raise Mistake(f"data.special_tokens: {error}") from None
    return tokenizer


def choose_chat_template(tokenizer: Tokenizer, choice: str) -> None:
    """`choice` is the name of a format, or a Jinja file."""
    path = Path(choice).expanduser()
    if choice in chat.CHAT_TEMPLATES:
        template = chat.format_template(tokenizer, choice)
    elif path.is_file():
        template = read_text(path)
        if "messages" not in template or re.match(r'\s*\{\s*"', template):  # the second is a tokenizer_config.json
            raise Mistake(f"data.chat_template: {choice} is not a Jinja template that lays out `messages`")
        chat.compile_template(template)
    else:
        formats = ", ".join(chat.CHAT_TEMPLATES)
        raise Mistake(f"data.chat_template: {choice!r} is not one of {formats}, and there is no such Jinja file")
    tokenizer.set_chat_template(template)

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
    privacy = config.privacy
    if not privacy.noise_multiplier:
        privacy.noise_multiplier = noise_for(privacy.epsilon or 0, privacy.delta, rate, steps)
    spent = epsilon_for(privacy.noise_multiplier, privacy.delta, rate, steps)
    if privacy.epsilon and spent > privacy.epsilon:
        raise Mistake(
            f"{steps} steps would spend a privacy budget of {spent:.3f}, over privacy.epsilon. Train for fewer; "
            "only a run that has not begun can take more noise"
        )


def settle_adapter(config: Config) -> Adapter | None:
    """An adapter to continue decides the shape of the adapters."""
    settings = config.lora
    if not settings.init:
        return None
    adapter = open_adapter(settings.init)
    if "lm_head" in adapter.targets:
        raise Mistake("lora.init adapts lm_head, which can be merged but not trained on; use it as model.init")
    settings.targets = sorted(settings.targets or ())
    for key, value in (("rank", adapter.rank), ("alpha", adapter.alpha), ("targets", sorted(adapter.targets))):
        if getattr(settings, key) and getattr(settings, key) != value:
            raise Mistake(f"lora.{key} is {value} in lora.init and cannot change; set it to that")
        setattr(settings, key, value)
    return adapter


def planned_shape(config: Config) -> ModelConfig:
    """The model's shape, from as few files as will tell it."""
    settle_adapter(config)
    if not config.model.preset:
        return model_config(config, 0, open_config(config.model.init, config.model.revision))
    if config.model.vocab_size or PRESETS[config.model.preset].vocab_size:
        return model_config(config, 0, None)
    return model_config(config, load_tokenizer(config.data.tokenizer or "bytes").vocab_size, None)
