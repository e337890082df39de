"""A run's plan: its tokenizer, its data, its length, the model's shape, and the weights that it starts from."""

import math
import os
import zlib
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lora
from config import Config
from data import Data, has_examples
from model import Model, ModelConfig, initial_weight
from privacy import epsilon_for, noise_for
from quant import former_norm
from support.formats.model_folders import Weights, check_adapter, fill, open_adapter, open_config, open_weights
from support.formats.peft_format import Adapter
from support.reading import chat
from support.reading.datasets import load_data
from support.reading.files import find_files
from support.running import hardware
from support.running.config_rules import model_config
from support.running.coordination import check_agreement
from support.running.messages import Mistake, as_mistake
from tokenizer import Tokenizer, load_tokenizer

MOST_DRAWN_ON_CPU = 10**9  # weights; a CPU takes about ten seconds to draw so many


@dataclass
class Plan:
    tokenizer: Tokenizer
    shape: ModelConfig
    train: Data
    val: Data
    steps: int
    tokens_per_step: float
    prompt: Any  # for samples: a text, or a conversation
    initial: Weights | None = None  # model.init
    adapter: Adapter | None = None  # lora.init

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must be the same for a run to resume, and on all of its ranks."""
        return {
            "the tokenizer": self.tokenizer.vocabulary_fingerprint,  # other ids show in the training data
            **{f"model.{key}": value for key, value in asdict(self.shape).items()},
            "the model to start from": self.initial and self.initial.fingerprint(),  # all that some stored runs know
            "the weights to start from": self.initial and _sampled_checksum(self.initial),
            "the adapter to start from": self.adapter and _sampled_checksum(self.adapter),
            "the training data": [self.train.fingerprint, len(self.train)],
        }


def _sampled_checksum(weights: Weights | Adapter) -> int:
    """Of about 16 rows of every tensor."""
    checksum = 0
    for name in sorted(weights.tensors):
        tensor = weights.tensors[name].read()
        rows = tensor[:: max(1, len(tensor) // 16)]
        checksum = zlib.crc32(rows.float().contiguous().numpy().tobytes(), checksum)
    return checksum


def make_plan(config: Config, is_new: bool = True) -> Plan:
    """Open all that the config names, and fill in the settings that only those files can tell."""
    adapter = _settle_adapter(config)
    initial = None
    if config.model.init and (not config.train.dry_run or Path(config.model.init).expanduser().exists()):
        is_first_rank = os.environ.get("RANK", "0") == "0"  # one rank is enough to check every byte of a checkpoint
        initial = open_weights(config.model.init, config.model.revision, verify=is_first_rank)
        config.model.revision = initial.revision
    if initial and initial.is_bitnet and config.quant.mode != "bitnet":
        raise Mistake("model.init is a BitNet; set quant.mode = bitnet")
    if initial and adapter:
        check_adapter(adapter, initial)
    tokenizer = _open_tokenizer(config, initial, is_new)
    train, val = load_data(config, tokenizer, shape_of(config, tokenizer, initial).max_seq_len)
    shape = shape_of(config, tokenizer, initial)  # again, now that data.seq_len is known
    if config.data.pack is None and has_examples(train):
        config.data.pack = shape.arch == "llama" and not config.privacy.is_on
    if config.data.pack and shape.arch != "llama":
        raise Mistake("an example must start on the edge of a patch, so MEGABYTE cannot pack; leave data.pack on auto")

    settings = config.train
    is_ragged = has_examples(train) and not config.privacy.is_on  # the lengths of private examples decide nothing
    tokens_per_step = settings.batch_size * (train.token_count / len(train) if is_ragged else config.seq_len)
    steps = settings.steps or math.ceil((settings.tokens or 0) / tokens_per_step)
    steps = steps or math.ceil((settings.epochs or 1) * len(train) / settings.batch_size)
    if config.privacy.is_on:
        _settle_noise(config, len(train), steps)
    prompt = _sample_prompt(config, tokenizer, shape, has_examples(train))
    return Plan(tokenizer, shape, train, val, steps, tokens_per_step, prompt, initial, adapter)


def plan_if_there_is_data(config: Config) -> Plan | None:
    """For a dry run, whose config may name files that are yet to come."""
    try:
        find_files([*config.data.train, *config.data.val])
    except (OSError, Mistake):
        _settle_adapter(config)
        return None
    return make_plan(config) if config.data.train else None


def shape_of(config: Config, tokenizer: Tokenizer | None, initial: Weights | None = None) -> ModelConfig:
    """A dry run does without the weights of a hub model, and without a tokenizer if the shape has its vocabulary."""
    trained = initial.config if initial else None
    if not trained and not config.model.preset:
        trained = open_config(config.model.init, config.model.revision)
    shape = model_config(config, tokenizer.vocab_size if tokenizer else 0, trained)
    return shape if shape.vocab_size else shape_of(config, _open_tokenizer(config, None))


def _open_tokenizer(config: Config, initial: Weights | None, is_new: bool = True) -> Tokenizer:
    """With the chat template and the spellable control tokens that the config asks for."""
    name = config.data.tokenizer
    with as_mistake():
        tokenizer = initial.tokenizer if initial and not name else load_tokenizer(name or config.model.init or "bytes")
        if initial and name and initial.has_tokenizer():
            if tokenizer.pieces[: initial.tokenizer.vocab_size] != initial.tokenizer.pieces:
                raise Mistake("data.tokenizer is not the one that model.init was trained with; set it to auto")
            tokenizer.fit_to(initial.config.vocab_size)
    if config.data.chat_template:
        chat.choose_template(tokenizer, config.data.chat_template, resumes=not is_new)
    with as_mistake("data.special_tokens"):
        tokenizer.allow(config.data.special_tokens)
    return tokenizer


def _sample_prompt(config: Config, tokenizer: Tokenizer, shape: ModelConfig, is_chat: bool) -> Any:
    """A run on examples is sampled with a question, if its template can lay one out."""
    text = config.train.sample_prompt
    prompt: Any = [{"role": "user", "content": text.strip() or "Hello!"}] if is_chat else text
    try:
        length = len(tokenizer.encode_chat(prompt)[0] if is_chat else [tokenizer.start_id, *tokenizer.encode(text)])
    except chat.Refused:
        return _sample_prompt(config, tokenizer, shape, is_chat=False)
    if config.train.sample_tokens and length > max(2, shape.max_seq_len):
        raise Mistake(f"train.sample_prompt is longer than the model's context of {shape.max_seq_len} tokens")
    return prompt


def _settle_noise(config: Config, examples: int, steps: int) -> None:
    """Choose the noise for the budget, or check that the given noise keeps to it."""
    privacy = config.privacy
    privacy.delta = privacy.delta or min(1e-5, 0.1 / examples)
    rate = config.train.batch_size / examples
    with as_mistake("privacy.epsilon"):
        noise = privacy.noise_multiplier or noise_for(privacy.epsilon or 0, privacy.delta, rate, steps)
    privacy.noise_multiplier = noise
    spent = epsilon_for(noise, privacy.delta, rate, steps)
    if privacy.epsilon and spent > privacy.epsilon:
        raise Mistake(
            f"{steps} steps would spend a privacy budget of {spent:.3f}, over privacy.epsilon. Train for fewer; "
            "only a run that has not begun can take more noise"
        )


def _settle_adapter(config: Config) -> Adapter | None:
    """An adapter to continue decides the shape of the adapters."""
    settings = config.lora
    if not settings.init:
        return None
    adapter = open_adapter(settings.init)
    settings.targets = sorted(settings.targets or ())
    for key, value in (("rank", adapter.rank), ("alpha", adapter.alpha), ("targets", sorted(adapter.targets))):
        if getattr(settings, key) and getattr(settings, key) != value:
            raise Mistake(f"lora.{key} is {value} in lora.init and cannot change; set it to that")
        setattr(settings, key, value)
    return adapter


def give_first_weights(model: Model, config: Config, plan: Plan) -> None:
    """From model.init and lora.init, or else fresh ones. Under FSDP each rank keeps its own rows."""
    settings = config.train
    adapter = plan.adapter.tensors if plan.adapter else {}
    device = torch.device("cpu")  # where a seed gives the same model on every machine
    if not plan.initial and sum(p.numel() for p in model.parameters()) > MOST_DRAWN_ON_CPU:
        device = next(model.parameters()).device
        check_agreement({"its kind of device, which would draw other first weights": hardware.describe(device)})
    is_rounded = torch.bfloat16 in (model.compute_dtype, model.head_weight.dtype)
    if config.has_lora and plan.initial and plan.initial.is_merged:  # only a stored run, whose base must stay as it was
        is_rounded = False

    def read(name: str) -> Tensor:
        shape = model.get_parameter(name).shape
        if name in adapter:
            return adapter[name].read()
        if name.endswith("lora_A"):
            return lora.initial_a(shape, torch.Generator().manual_seed(seed_for(settings.seed, name)))
        if name.endswith("lora_B"):
            return torch.zeros(shape)
        if not plan.initial:
            return initial_weight(model, name, settings.seed, device, settings.output_init)
        # A BitNet has norms that the Llama which it starts from has not.
        source = name if name in plan.initial.tensors else former_norm(name)
        if not source:
            return torch.ones(shape)
        return plan.initial.read_for(source, torch.bfloat16 if is_rounded else torch.float32)

    fill(model, read)


def seed_for(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())
