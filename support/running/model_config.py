"""From the keys of [model] to the config of model.py: a preset or a pretrained model, with what is typed."""

import math
from dataclasses import replace

from config import AUTO, ROPE_PREFIX, Config, Settings
from model import PRESETS, ModelConfig, RopeScaling
from support.running.messages import UserError, as_user_error

# When one of these is typed, those that follow from it are derived afresh, which a 0 asks for.
DERIVED = {"dim": ["ffn_dim", "head_dim"], "n_heads": ["n_kv_heads", "head_dim"]}


def model_config(config: Config, tokens: int, pretrained: ModelConfig | None) -> ModelConfig:
    """For a tokenizer of `tokens` ids."""
    start = pretrained or PRESETS[config.model.preset]
    if config.model.arch not in (AUTO, start.arch):
        raise UserError(f"model.arch is {config.model.arch}, but model.init or model.preset is a {start.arch}")
    changes = _typed_changes(start, config)
    if pretrained:
        _check_changes(pretrained, changes, config)
    else:
        changes = _implied_changes(start, changes, config, tokens) | changes
    with as_user_error("[model]"):
        result = replace(start, **{name: value for name, value in changes.items() if name in vars(start)})

    if result.vocab_size < tokens:
        raise UserError(f"the tokenizer has {tokens:,} ids, but the model {result.vocab_size:,}; set model.vocab_size")
    if config.data.seq_len and config.data.seq_len > result.max_seq_len:
        advice = _advice_for_a_longer_context(config, pretrained)
        raise UserError(f"data.seq_len is past the model's context of {result.max_seq_len:,}; {advice}")
    return result


def _typed_changes(start: ModelConfig, config: Config) -> Settings:
    changes: Settings = {}
    rope: Settings = {}
    for name, value in vars(config.model).items():
        if value is AUTO or name in ("init", "preset", "arch", "revision", "depth"):
            continue
        if name.startswith(ROPE_PREFIX):
            rope[name.removeprefix(ROPE_PREFIX)] = value
        else:
            changes[name] = tuple(value) if isinstance(getattr(start, name, None), tuple) else value
    if rope:
        scaling = replace(getattr(start, "rope_scaling", None) or RopeScaling(0), **rope)
        if scaling.factor <= 0 or scaling.high_freq_factor <= scaling.low_freq_factor:
            raise UserError(f"set model.{ROPE_PREFIX}factor above 0, and the high_freq_factor above the low one")
        changes["rope_scaling"] = scaling
    for name, value in changes.items():
        if name not in vars(start) and value != getattr(start, name, None):
            raise UserError(f"model.{name} does not apply to a {start.arch}; remove it, or change model.arch")
    return changes


def _implied_changes(preset: ModelConfig, typed: Settings, config: Config, tokens: int) -> Settings:
    implied = {name: 0 for changed in typed for name in DERIVED.get(changed, [])}
    if not preset.vocab_size:  # a small preset fits itself to the tokenizer and to the data
        implied["vocab_size"] = tokens
        implied["max_seq_len"] = config.data.seq_len or preset.max_seq_len
    return implied


def _check_changes(pretrained: ModelConfig, changes: Settings, config: Config) -> None:
    """A pretrained model can get a longer context and more tokens, and only if all its weights train."""
    preset = PRESETS.get(config.model.preset, pretrained)
    if (preset.dim, preset.n_layers, preset.ffn_dim) != (pretrained.dim, pretrained.n_layers, pretrained.ffn_dim):
        raise UserError(f"model.init does not have the sizes of {config.model.preset}; remove model.preset")
    free = {"rope_theta"}
    if pretrained.arch == "llama":
        free |= {"rope_scaling", "max_seq_len"}
    if changes.get("vocab_size", 0) > pretrained.vocab_size:
        free.add("vocab_size")
    for name, value in changes.items():
        old = getattr(pretrained, name)
        if value != old and name not in free:
            raise UserError(f"model.{name} is {old} in model.init and cannot change; remove it")
        if value != old and config.has_lora:
            raise UserError(
                f"model.{name} is {old} in model.init and cannot change under LoRA, since an adapter does not record "
                "it; remove it, or train all the weights with --lora.rank 0"
            )


def _advice_for_a_longer_context(config: Config, pretrained: ModelConfig | None) -> str:
    if not pretrained:
        return "set model.max_seq_len"
    if pretrained.arch != "llama":
        return "lower it, since a MEGABYTE has a weight for each position"
    scaling = getattr(pretrained, "rope_scaling", None) or RopeScaling(1)
    flag = f"--model.rope_scaling_factor {scaling.factor * math.ceil(config.data.seq_len / pretrained.max_seq_len):g}"
    if config.has_lora:
        return f"lower it, or train all the weights for a longer context, with --lora.rank 0 {flag}"
    return f"lower it, or train for a longer context with {flag}"
