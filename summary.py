"""What a run says about itself before its first step."""

from typing import TYPE_CHECKING

import hardware
import quant
from cli import printable
from examples import Examples

if TYPE_CHECKING:
    from train import Run


def summarize(run: "Run") -> str:
    config, world, model = run.config, run.world, run.model
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    frozen = sum(p.numel() for p in model.parameters()) - trainable
    stored, computed = (str(t).removeprefix("torch.") for t in (next(model.parameters()).dtype, model.compute_dtype))
    computed = "TF32" if computed == "float32" and world.device.type == "cuda" else computed
    lines = [
        f"model   {config.model.init or config.model.preset}: {model.config.describe()}; "
        f"{trainable:,} trainable and {frozen:,} frozen parameters",
        f"data    {run.train_data.token_count:,} training and {run.val_data.token_count:,} validation tokens",
        f"plan    {run.steps:,} steps of {config.train.batch_size} × {config.data.seq_len} tokens "
        f"({run.steps * config.train.batch_size / len(run.train_data):.2f} epochs) with {config.optim.name}",
        f"device  {world.size} × {hardware.describe(world.device)}; {stored} weights, {computed} compute, "
        f"{'compiled (the first step is slow)' if run.compiler else 'eager'}",
    ]
    kernel, top = quant.choose_kernel(world.device)
    if config.quant.mode != "none":
        lines.append(f"quant   {config.quant.mode}, with the {kernel} kernel")
    if top < 127 and config.quant.mode.startswith("int8"):
        lines.append("note    this CPU has no VNNI, so activations and gradients get 7 bits")
    if "paged" in config.optim.name.lower() and world.device.type != "cuda":
        lines.append("note    paging needs CUDA, so this optimizer's state stays in ordinary memory")
    if private := run.private:  # which shows no example
        spent = f"ε {private.epsilon(run.steps, config.privacy.delta):.3f} at δ {config.privacy.delta:g}"
        lines.append(f"privacy {spent}: noise {private.noise_multiplier:.4f}, sampling rate {private.rate:.4g}")
    elif isinstance(run.train_data, Examples):
        lines.append(printable(run.train_data.describe(run.tokenizer)))
    return "\n".join(lines)
