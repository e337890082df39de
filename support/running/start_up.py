"""A run's start: refusing a job that cannot be the one that was meant, and saying what will happen."""

import os
import shutil
from typing import Any

import torch
import torch.nn.functional as F

import quant
from config import Config
from data import parts_of
from model import PRESETS, Model
from privacy import epsilon_for
from support.formats.model_mark import check_cache
from support.reading import chat
from support.reading.report import describe_data
from support.running import hardware, memory
from support.running.config_rules import idle_settings
from support.running.coordination import World, check_agreement
from support.running.messages import Mistake, command, say
from support.running.plan import Plan

DAYS_ON_A_CPU = 3e16  # FLOPs
# Nodes may keep their files in different places. What the files hold is compared.
PATH_KEYS = {"model.init", "lora.init", "train.out_dir", "train.resume_from"}
PATH_KEYS |= {f"data.{name}" for name in ("train", "val", "exclude", "tokenizer", "chat_template", "cache_dir")}


def check_ranks_agree(config: Config, world: World, plan: Plan) -> None:
    facts = {key: value for key, value in config.flat().items() if key not in PATH_KEYS} | plan.identity
    facts["the validation data"] = [plan.val.fingerprint, len(plan.val)]
    facts["the dtype that train.dtype = auto chooses"] = hardware.training_dtypes(config.train.dtype, world.device)
    check_agreement(facts)


def check_machine(
    config: Config, world: World, model: Model, flops: float, is_compiled: bool, stored: dict[str, Any]
) -> None:
    """A run falls back to the CPU only where nothing suggests that a GPU was meant. `stored` is its last manifest."""
    memory.check_fits(config, world, model, is_compiled)
    if config.train.device != "auto" or world.device.type != "cpu" or (stored and stored.get("device") != "cuda"):
        return
    advice = "To train on the CPU all the same, add --train.device cpu"
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        raise Mistake(f"torch cannot use this machine's GPU; check the driver and the build of torch. {advice}")
    if flops > DAYS_ON_A_CPU:
        raise Mistake(f"there is no GPU, and this job of {flops:.2g} FLOPs would take a CPU days or years. {advice}")


def check_new_run(config: Config, plan: Plan) -> None:
    """A run that has begun goes on as it began, so these hold for new ones only."""
    if config.train.sample_tokens:
        check_cache(plan.shape)
    preset = PRESETS.get(config.model.preset or "")
    if preset and preset.vocab_size and not (config.data.tokenizer or config.model.init or config.model.vocab_size):
        raise Mistake(f"{config.model.preset} has a vocabulary of its own; set data.tokenizer to it, or to bytes")
    if config.privacy.is_on and (config.privacy.delta or 0) * len(plan.train) >= 1:
        raise Mistake(f"a privacy.delta of 1 / {len(plan.train):,} or more would give examples away; leave it on auto")
    has_chats = any(part.report.chats for part in parts_of(plan.train))
    if has_chats:
        chat.check_can_stop(plan.tokenizer)
    if not config.has_lora or not plan.initial:
        return
    if plan.initial.is_merged:
        raise Mistake(
            "model.init is an adapter, and PEFT would put the new one on the bare base. Continue that adapter with "
            f"lora.init, or first merge it with `{command('convert_weights')}`"
        )
    end = chat.end_of_turn_id(plan.tokenizer) if has_chats else None
    if end is not None and end != plan.tokenizer.eos_id and _is_untrained(plan, end):
        raise Mistake(
            "model.init never learnt the token that ends a turn, and LoRA leaves the head as it is, so the model could "
            "not learn to stop. Add --data.chat_template llama2, which ends turns with EOS, or train all the weights"
        )


def _is_untrained(plan: Plan, token: int) -> bool:
    """A token that never came up has no embedding to speak of, or the same row in the head as other such tokens."""
    assert plan.initial
    names = [name for name in ("embed_tokens.weight", "lm_head.weight") if name in plan.initial.tensors]
    if not names:
        return False
    embedding, head = (plan.initial.read(name) for name in (names[0], names[-1]))
    is_blank = embedding[token].float().norm() < 0.01 * embedding[:1000].float().norm(dim=1).median()
    others = head[[i for i in plan.tokenizer.special.values() if i != token]].float()
    return bool(is_blank or (F.cosine_similarity(others, head[token].float()) > 0.999).any())


def announce(config: Config, world: World, plan: Plan, model: Model, is_compiled: bool) -> None:
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    frozen = sum(p.numel() for p in model.parameters()) - trainable
    computed = "TF32" if model.compute_dtype == torch.float32 and world.device.type == "cuda" else model.compute_dtype
    dtypes = f"{next(model.parameters()).dtype} weights, {computed} compute".replace("torch.", "")
    rate = config.train.batch_size / len(plan.train)
    privacy = config.privacy
    say(
        f"model   {config.model.init or config.model.preset}: {model.config.describe()}; "
        f"{trainable:,} trainable and {frozen:,} frozen parameters\n"
        f"plan    {plan.steps:,} steps of {config.train.batch_size} × {config.seq_len} tokens "
        f"({plan.steps * rate:.2f} epochs) with {config.optim.name} at a rate of {config.optim.lr:g}\n"
        f"device  {world.size} × {hardware.describe(world.device)}; {dtypes}, "
        f"{'compiled (the first step is slow)' if is_compiled else 'eager'}"
    )
    if config.quant.mode != "none":
        kernel, top = quant.choose_kernel(world.device)
        say(f"quant   {config.quant.mode}, with the {kernel} kernel on {top.bit_length() + 1} bits")
    if privacy.noise_multiplier and privacy.delta:
        spent = f"ε {epsilon_for(privacy.noise_multiplier, privacy.delta, rate, plan.steps):.3f} at δ {privacy.delta:g}"
        say(f"privacy {spent}: noise {privacy.noise_multiplier:.4f}, sampling rate {rate:.4g}")
    say(describe_data(config, plan.train, plan.val, plan.tokenizer, plan.steps))
    for note in idle_settings(config, plan.steps, has_validation=len(plan.val) > 0):
        say(f"note: {note}")
