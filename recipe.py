"""The default hyperparameters, each with its reason. Where config.py has a key for one, the value that you set wins.

There are two recipes. "by_kind" is for a new model: each parameter group has an initialization, a learning rate and a
weight decay of its own. "uniform" treats all matrices alike, and is for a trained model, from model.init.
docs/benchmarks.md has what each choice is worth.
"""

import math
from typing import NamedTuple

from torch.optim import Optimizer

from model import Init
from optim import Muon, Sophia

BATCH_SIZE = 16  # sequences: enough for a laptop's models. A config for GPUs types its own
TEXT_SEQ_LEN = 256  # tokens: as far back as a small model makes use of
SCHEDULE = "wsd"  # warm-up, stable, decay: a longer run can go on from the last stable step
WARMUP = 0.05  # of the run, for the optimizer's averages to fill
DECAY = 0.5  # of the run, linearly to 0, which averages the noise out of the weights
WEIGHT_DECAY = 0.1  # Llama's. Vectors get none: a norm's gain starts at 1, and decay would only pull it away
LARGE = 768  # GPT-2's width. Below it the recipe rests on our own runs, and from it on, on public ones
CLIP = 1.0  # the largest gradient norm, so that one odd batch cannot undo the run
EPS = 1e-8  # Adam's
OUTPUT_INIT = 0.1  # projections into the residual stream start this small, so that a block starts near the identity
SOPHIA_RHO = 0.04  # as in its authors' code
SOPHIA_HESSIAN_EVERY = 10  # steps, as in its paper
LORA_ALPHA_PER_RANK = 2.0  # so an adapter's scale is 2 at any rank
PRIVACY_CLIP = 1.0  # the largest gradient norm of one example


class Recipe(NamedTuple):
    optimizer: str
    betas: list[float]  # Adam's
    sophia_betas: list[float]
    momentum: float  # Muon's
    init: Init
    embedding_decay_factor: float  # times the weight decay, for the embedding and the head


BY_KIND = Recipe(
    optimizer="muon",  # it needs far fewer tokens than AdamW for the same loss
    betas=[0.8, 0.98],  # a new model's gradient changes fast, so its average is short
    sophia_betas=[0.8, 0.99],
    momentum=0.9,
    init=Init(
        hidden_scale=0.5,  # so that what a matrix learns soon outweighs the noise that it began with
        embedding_std=0.5,  # large, or the blocks' first updates would drown out which token is which
        head_std=0.001,  # near 0, where all tokens are equally likely
    ),
    embedding_decay_factor=0.01,  # more would wear away the embeddings of rare tokens
)
UNIFORM = Recipe(  # as Llama was trained
    optimizer="adamw",
    betas=[0.9, 0.95],
    sophia_betas=[0.965, 0.99],
    momentum=0.95,
    init=Init(),
    embedding_decay_factor=1.0,
)
RECIPES = {"by_kind": BY_KIND, "uniform": UNIFORM}


def default_recipe(is_pretrained: bool) -> str:
    return "uniform" if is_pretrained else "by_kind"


def sizes_for(depth: int) -> dict[str, int]:
    """Width and depth grow together, with heads of 64, so that a depth of 12 has the sizes of GPT-2."""
    return {"model.n_layers": depth, "model.dim": 64 * depth, "model.n_heads": depth}


def attention_for(recipe: Recipe, dim: int) -> str | None:
    """The field of LlamaConfig that a new model turns on, unless it has the sizes of a published one."""
    if recipe is UNIFORM:
        return None
    if dim < LARGE:
        return "attention_bias"  # with biases, each head begins by attending to near tokens
    return "qk_norm"  # which keeps attention's logits from growing, as they do in a long run


# The peak learning rates. optim.lr is that of the hidden matrices and the vectors.


def pretraining_lr(recipe: Recipe, optimizer: type[Optimizer], width: int, tokens_per_step: float, steps: int) -> float:
    """Each output sums `width` updates that agree, so a wider model needs a smaller learning rate (arXiv 2203.03466).

    A larger batch has less noise and bears a larger one, up to a point. A longer run has the time for a smaller one.
    The power, the scales and both caps were fitted on small runs.
    """
    if recipe is UNIFORM:  # for a new model too, if it is given that recipe
        return 1e-3
    scale = 0.45  # AdamW's, and that of any optimizer that we know nothing of
    if issubclass(optimizer, Muon):
        scale = 1.2
    if issubclass(optimizer, Sophia):
        scale = 0.15
    batch_over_steps = min(32, tokens_per_step / max(steps, 50))
    lr = scale / width * batch_over_steps**0.25
    return float(f"{lr:.2g}")


def fine_tuning_lr(parameters: int, has_lora: bool, is_ours: bool) -> float:
    """More than 2e-5 makes a model of 100M weights or more forget. A smaller one has less to forget, and needs more.

    `is_ours` says that train.py pretrained it. Of other models we know too little to go above 1e-4.
    """
    lr = max(2e-5, 2e-5 * 1e8 / parameters)
    lr = min(lr, 5e-3 if is_ours else 1e-4)
    if has_lora:  # an adapter starts from nothing
        lr = min(10 * lr, 5e-3)
    return float(f"{lr:.2g}")


def embedding_lr(recipe: Recipe, lr: float, dim: int, is_tied: bool) -> float:
    """By kind, the embedding starts some √dim times as large as a matrix, and so its steps are that much larger too."""
    if recipe is UNIFORM or is_tied:
        return head_lr(recipe, lr)
    return lr * math.isqrt(dim)


def head_lr(recipe: Recipe, lr: float) -> float:
    """By kind, the head starts near 0, and has all its growing to do."""
    return lr if recipe is UNIFORM else 2 * lr


def warmup(recipe: Recipe, optimizer: type[Optimizer], steps: int) -> int | float:
    """In steps, or as a fraction. Without Muon, a new model of several layers needs a warm-up of about 200 steps."""
    if recipe is UNIFORM or issubclass(optimizer, Muon):
        return WARMUP
    needed = min(200, round(0.4 * steps))  # a short run gets what it can spare
    return needed if needed > WARMUP * steps else WARMUP


# Overfitting.


def weight_decay(width: int, tokens_per_step: float, steps: int, epochs: float) -> float:
    """For a new model by kind, on text. Weights forget an update in 1 / (lr · weight decay) steps (arXiv 2405.13698).

    If the text repeats, that timescale must be short, or the model overfits. It is one epoch in a run of 10 epochs,
    and half an epoch in a run of 40. A trained model keeps WEIGHT_DECAY. So do examples, often meant to be memorized.
    """
    if epochs <= 4:  # so few are about as good as new text (arXiv 2305.16264)
        return WEIGHT_DECAY
    lr = pretraining_lr(BY_KIND, Muon, width, tokens_per_step, steps)  # not a typed one, which may be near 0
    timescale = steps / epochs * math.sqrt(10 / epochs)  # in steps
    timescale = max(5, timescale)  # with less, a model learns little at all
    return max(WEIGHT_DECAY, float(f"{1 / (lr * timescale):.2g}"))


def eval_every(steps: int, epochs: float) -> int:
    """A run that repeats its data may overfit, so it is validated often, to find its best step."""
    if epochs <= 2:
        return 500
    every = min(500, steps // 10, round(4 * steps / epochs))  # ten times, and at least in every fourth epoch
    return max(10, every)


def has_overfit(best_val_loss: float, last_val_loss: float) -> bool:
    """Then the run's result is its best checkpoint, and not its last. A smaller rise can be the noise of a few rows."""
    return last_val_loss > best_val_loss + 0.1
