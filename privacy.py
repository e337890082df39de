"""DP-SGD (arXiv 1607.00133) and its accountant. For any nn.Module; this file works when copied alone.

    model = nn.Linear(4, 1)
    data = torch.randn(100, 4)
    noise = noise_for(epsilon=8, delta=1e-5, rate=0.1, steps=50)
    private = PrivateGradient(model, len(data), expected_batch=10, clip=1.0, noise_multiplier=noise)
    for i in private.sample():
        private.add_example(model(data[i]).square().sum())
    private.finish()  # .grad is now private, and any optimizer may use it

Each example joins a step on its own coin flip, its gradient is scaled down to a norm of at most `clip`, and the sum
gets Gaussian noise of standard deviation noise_multiplier · clip. So no one example can move the result by much
more than the noise does. The accountant, at the end of the file, turns that into the guarantee (ε, δ).
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

# The orders of Rényi divergence that the accountant tries: Opacus's, and higher ones, which a small ε needs.
ORDERS = np.array([*(1 + tenths / 10 for tenths in range(1, 100)), *range(12, 64), 80, 96, 128, 192, 256, 512, 1024])


class PrivateGradient:
    """Draws each step's examples and turns their gradients into a private one. Each rank takes its own examples.

    The random bits come from the operating system and are never stored: whoever knows them can remove the noise.
    """

    def __init__(
        self, model: nn.Module, examples: int, expected_batch: int, clip: float, noise_multiplier: float
    ) -> None:
        self.model = model
        self.expected_batch = expected_batch
        self.rate = expected_batch / examples
        self.clip = clip
        self.noise_multiplier = noise_multiplier
        self.random = np.random.default_rng()
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        self.my_examples = np.arange(dist.get_rank() if self.ranks > 1 else 0, examples, self.ranks)
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.sums = [torch.zeros(p.shape, device=p.device) for p in self.parameters.values()]  # of clipped gradients

    def sample(self) -> list[int]:
        """Begin a step by Poisson sampling. It may draw no example, and that is still a step."""
        for name, layer in self.model.named_modules():
            if layer.training and getattr(layer, "track_running_stats", False):
                raise ValueError(f"{name} keeps statistics of the examples, without noise; use GroupNorm or LayerNorm")
        # Dropout masks go by the place in the batch. If they could be predicted, one more example would give all those
        # after it other masks, and so move the sum by many times the clip. So seed torch's own generators in secret.
        torch.manual_seed(int(self.random.integers(2**63)))
        state = torch.get_rng_state()  # on a CPU: 24 bytes of header, then the Mersenne Twister's 624 words of 8 bytes
        state[24:].view(torch.int64)[:624] = torch.from_numpy(self.random.integers(2**32, size=624))
        torch.set_rng_state(state)
        return self.my_examples[self.random.random(len(self.my_examples)) < self.rate].tolist()

    def add_example(self, loss: Tensor) -> None:
        """Add the clipped gradient of one example's loss."""
        found = torch.autograd.grad(loss, list(self.parameters.values()), allow_unused=True)
        gradients = [torch.zeros_like(total) if g is None else g for g, total in zip(found, self.sums, strict=True)]
        self._clip_and_add(gradients, loss.new_ones(1))

    def _clip_and_add(self, gradients: Sequence[Tensor], weights: Tensor) -> None:
        """sum += gᵢ · min(1, clip / ‖gᵢ‖), where gᵢ is weights[i] times example i's gradient of all the parameters.

        A gradient that is not finite counts as zero. Otherwise it would spoil the sum, and so show that it was drawn.
        """
        flat = [gradient.contiguous().view(len(weights), -1) for gradient in gradients]  # each (examples, values)
        norms = weights * torch.stack([gradient.norm(dim=1, dtype=torch.float32) for gradient in flat]).norm(dim=0)
        factors = (weights * (self.clip / (norms + 1e-6)).clamp(max=1)).nan_to_num(0)  # (examples,)
        for total, gradient in zip(self.sums, flat, strict=True):
            total.view(-1).addmv_(gradient.nan_to_num_().float().T, factors)  # 0 · NaN would be NaN

    def finish(self) -> None:
        """Add the noise, once, and set each .grad. Dividing by the real count of examples would give that away."""
        deviation = self.noise_multiplier * self.clip / self.ranks**0.5  # the ranks' variances add up
        for p, total in zip(self.parameters.values(), self.sums, strict=True):
            total.add_(self._gaussian(total), alpha=deviation)
            if self.ranks > 1:
                dist.all_reduce(total)
            p.grad = (total / self.expected_batch).to(p.dtype)
            total.zero_()

    def epsilon(self, steps: int, delta: float) -> float:
        return epsilon_for(self.noise_multiplier, delta, self.rate, steps)

    def add_batch(self, summed_loss: Callable[[], Tensor], weights: Tensor) -> None:
        """As `add_example` for weights[i] times the loss of each example i, but from one pass.

        Each example gets its own view of each trained parameter, and so its own gradient. That needs layers that
        broadcast over a leading batch dimension of their parameters, as the adapters of lora.py do.
        """
        views = [p.detach().expand(len(weights), *p.shape).requires_grad_() for p in self.parameters.values()]
        with ExitStack() as undo:
            for path, view in zip(self.parameters, views, strict=True):
                layer, _, name = path.rpartition(".")
                attributes = vars(self.model.get_submodule(layer))
                attributes[name] = view  # the layer finds a plain attribute before a parameter
                undo.callback(attributes.pop, name)
            self._clip_and_add(torch.autograd.grad(summed_loss(), views), weights)

    def _gaussian(self, like: Tensor) -> Tensor:
        if like.is_cuda:
            generator = torch.Generator(like.device).manual_seed(int(self.random.integers(2**63)))
            return torch.randn(like.shape, generator=generator, device=like.device)
        # Not torch's CPU generator: it keeps only 32 bits of a seed, few enough to try them all.
        return torch.from_numpy(self.random.standard_normal(tuple(like.shape), np.float32)).to(like.device)


# The accountant.


def epsilon_for(noise_multiplier: float, delta: float, rate: float, steps: int) -> float:
    """The ε that `steps` steps spend. Rényi divergences add up, and each order gives a bound (arXiv 1905.09982)."""
    if noise_multiplier < 0.05:
        raise ValueError("a noise multiplier below 0.05 protects nothing")
    divergences = steps * np.array([_step_divergence(noise_multiplier, rate, order) for order in ORDERS])
    bounds = divergences + np.log1p(-1 / ORDERS) - np.log(delta * ORDERS) / (ORDERS - 1)
    return max(0.0, float(bounds.min()))


def noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """The least noise multiplier, to four digits, that spends at most `epsilon`."""
    low, high = 0.1, 1000.0
    if epsilon_for(high, delta, rate, steps) > epsilon:
        raise ValueError(f"no amount of noise reaches epsilon {epsilon} at delta {delta}; raise one of them")
    while high / low > 1.0001:
        middle = (low * high) ** 0.5
        if epsilon_for(middle, delta, rate, steps) > epsilon:
            low = middle
        else:
            high = middle
    return high


@cache
def _step_divergence(sigma: float, rate: float, order: float) -> float:
    """The Rényi divergence of one step at the order α and the sampling rate q (arXiv 1908.10530).

    It is log E[(1 - q + q·exp((2z - 1) / 2σ²))^α] / (α - 1) for z ~ N(0, σ²). The integrand is smooth, with bumps of
    width σ between 0 and α, so a sum over a fine grid gives it to many digits, and for fractional orders too.
    """
    if rate >= 1:  # without sampling, it is that of two Gaussians
        return order / (2 * sigma**2)
    z = np.arange(-12 * sigma, order + 12 * sigma, sigma * min(1, max(sigma, 0.1)) / 8)
    log_density = -(z**2) / (2 * sigma**2)
    log_ratio = np.logaddexp(np.log1p(-rate), np.log(rate) + (2 * z - 1) / (2 * sigma**2))
    log_mean = np.logaddexp.reduce(log_density + order * log_ratio) - np.logaddexp.reduce(log_density)
    return log_mean / (order - 1)
