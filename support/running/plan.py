"""A run's plan: what the files that its config names turn out to hold."""

import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property

import torch

from config import Config, Settings
from data import Data
from model import ModelConfig
from support.formats.peft_adapter import Adapter
from support.formats.weights import Weights
from support.reading import chat
from support.running import hardware
from support.running.coordination import World, check_agreement
from support.running.messages import UserError, as_user_error
from support.running.method import AnyMethod, identity_of
from tokenizer import Message, Tokenizer, load_tokenizer

PRETRAINED_KEY = "flatllama_pretrained"  # in the config.json of a model that train.py has pretrained
# Nodes may keep their files in different places. What the files hold is compared.
PATH_KEYS = {"model.init", "lora.init", "train.out_dir", "train.resume_from"}
PATH_KEYS |= {f"data.{name}" for name in ("train", "val", "exclude", "tokenizer", "chat_template", "cache_dir")}


@dataclass(frozen=True)
class Plan:
    tokenizer: Tokenizer
    model_config: ModelConfig
    train: Data
    val: Data
    tokens_per_step: float  # on average, since examples vary in length
    flops: float  # of the whole run
    sample_prompt: str | list[Message]
    pretrained: Weights | None  # model.init
    adapter: Adapter | None  # lora.init
    is_ours: bool  # whether the model is pretrained by train.py, in this run or an earlier one
    method: AnyMethod

    @cached_property
    def identity(self) -> Settings:
        """What must be the same for a run to resume, and on all of its ranks. Checkpoints store these keys."""
        return {
            **identity_of(self.method),
            "the tokenizer": self.tokenizer.vocabulary_fingerprint,  # other ids show in the training data
            **{f"model.{key}": value for key, value in asdict(self.model_config).items()},
            "the model to start from": self.pretrained and self.pretrained.fingerprint(),  # all that some runs store
            "the weights to start from": self.pretrained and _sampled_checksum(self.pretrained),
            "the adapter to start from": self.adapter and _sampled_checksum(self.adapter),
            "the training data": [self.train.fingerprint, len(self.train)],
        }


def _sampled_checksum(weights: Weights | Adapter) -> int:
    checksum = 0
    for name in sorted(weights.tensors):
        stored = weights.tensors[name]
        tensor = torch.atleast_1d(stored.peek() if stored.peek else stored.read())
        rows = tensor[:: max(1, len(tensor) // 16)]  # about 16 of them
        checksum = zlib.crc32(rows.float().contiguous().numpy().tobytes(), checksum)
    return checksum


def check_ranks_agree(config: Config, plan: Plan, world: World) -> None:
    facts = {key: value for key, value in config.flat().items() if key not in PATH_KEYS}
    facts |= plan.identity
    facts["the validation data"] = [plan.val.fingerprint, len(plan.val)]
    facts["the dtype that train.dtype = auto chooses"] = hardware.training_dtypes(config.train.dtype, world.device)
    check_agreement(facts)


def open_tokenizer(config: Config, pretrained: Weights | None, is_new: bool = True) -> Tokenizer:
    name = config.data.tokenizer
    with as_user_error():
        if pretrained and not name:
            tokenizer = pretrained.tokenizer
        else:
            tokenizer = load_tokenizer(name or config.model.init or "bytes")
        if pretrained and name and pretrained.has_tokenizer():
            _check_against(pretrained, tokenizer, config, is_new)
    if config.data.chat_template:
        chat.choose_template(tokenizer, config.data.chat_template, resumes=not is_new)
    with as_user_error("data.special_tokens"):
        tokenizer.allow(config.data.special_tokens)
    chat.set_defaults(tokenizer, config.data.system or None, config.data.template_args)
    return tokenizer


def _check_against(pretrained: Weights, tokenizer: Tokenizer, config: Config, is_new: bool) -> None:
    """A tokenizer that is typed beside model.init must be that model's own, perhaps with tokens added."""
    own = pretrained.tokenizer
    if tokenizer.pieces[: own.vocab_size] != own.pieces:
        raise UserError("data.tokenizer is not the one that model.init was trained with; set it to auto")
    if not is_new:  # a run that has begun keeps its vocabulary
        tokenizer.fit_to(config.model.vocab_size or pretrained.config.vocab_size)
    elif config.has_lora and tokenizer.vocab_size > own.vocab_size:
        added = tokenizer.names.get(own.vocab_size, own.vocab_size)
        raise UserError(
            f"data.tokenizer has added tokens, such as {added!r}, and LoRA freezes the embedding, so they could not be "
            "learnt. Train all the weights with --lora.rank 0, or set data.tokenizer to auto"
        )


def sample_prompt(config: Config, tokenizer: Tokenizer, model: ModelConfig, is_chat: bool) -> str | list[Message]:
    """A run on examples is sampled with a question, if its chat template takes one."""
    text = config.train.sample_prompt
    prompt: str | list[Message] = text
    length = 1 + len(tokenizer.encode(text))
    if is_chat:
        question = [{"role": "user", "content": text.strip() or "Hello!"}]
        with suppress(chat.Refused):
            length = len(tokenizer.encode_chat(question)[0])
            prompt = question
    if config.train.sample_tokens and length > max(2, model.max_seq_len):
        raise UserError(f"train.sample_prompt is longer than the model's context of {model.max_seq_len} tokens")
    return prompt
