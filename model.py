"""Llama (arXiv 2302.13971, 2407.21783): RMSNorm, rotary positions, grouped-query attention, SwiGLU.

    model = Llama(LlamaConfig(vocab_size=257, dim=64, n_layers=2, n_heads=4))
    logits = model(torch.tensor([[72, 105]]))  # (batch, time, vocab)

Parameter names and the rotary layout are Hugging Face's, so a state dict differs from theirs by a prefix only.
Weights may be stored in one dtype and computed with in another: every layer follows the dtype of its input,
and `compute_dtype` sets that once, after the embedding.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretch to long contexts: slow rotations get `factor` times slower, and fast ones stay."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass
class LlamaConfig:
    vocab_size: int
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int = 0  # 0: one for each query head
    ffn_dim: int = 0  # 0: 8/3 of dim, rounded up to a multiple of 64
    head_dim: int = 0  # 0: dim / n_heads
    max_seq_len: int = 2048
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    tie_embeddings: bool = False

    def __post_init__(self) -> None:
        if min(self.dim, self.n_layers, self.n_heads) < 1:
            raise ValueError("dim, n_layers and n_heads must each be at least 1")
        if not self.head_dim and self.dim % self.n_heads:
            raise ValueError(f"dim ({self.dim}) must be a multiple of n_heads ({self.n_heads})")
        self.n_kv_heads = self.n_kv_heads or self.n_heads
        self.ffn_dim = self.ffn_dim or 64 * math.ceil(8 * self.dim / 3 / 64)
        self.head_dim = self.head_dim or self.dim // self.n_heads
        if self.n_heads % self.n_kv_heads:
            raise ValueError(f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.n_kv_heads})")
        if self.head_dim % 2:
            raise ValueError(f"a head's width ({self.head_dim}) must be even, because RoPE rotates pairs of channels")

    def describe(self) -> str:
        return f"{self.n_layers} layers of width {self.dim}, {self.n_heads} heads, vocabulary {self.vocab_size:,}"


_LLAMA2_7B = LlamaConfig(32000, 4096, 32, 32, 32, 11008, max_seq_len=4096)
_LLAMA3_8B = LlamaConfig(128256, 4096, 32, 32, 8, 14336, max_seq_len=8192, rope_theta=5e5)
_LLAMA3_70B = LlamaConfig(128256, 8192, 80, 64, 8, 28672, max_seq_len=8192, rope_theta=5e5)
_LLAMA32 = replace(_LLAMA3_8B, ffn_dim=8192, max_seq_len=131072, rope_scaling=RopeScaling(32), tie_embeddings=True)
PRESETS = {
    # Positional fields: vocabulary, width, layers, heads, KV heads, feed-forward width.
    # A vocabulary of 0 is for the user to fill in from their tokenizer.
    "tiny": LlamaConfig(0, 128, 4, 4, 2, 384),
    "mini": LlamaConfig(0, 256, 6, 4, 2, 704),
    "small": LlamaConfig(0, 768, 12, 12, 4, 2048, tie_embeddings=True),
    "smollm2-135m": LlamaConfig(49152, 576, 30, 9, 3, 1536, max_seq_len=8192, rope_theta=1e5, tie_embeddings=True),
    "llama1-7b": replace(_LLAMA2_7B, max_seq_len=2048, norm_eps=1e-6),
    "llama2-7b": _LLAMA2_7B,
    "llama2-13b": LlamaConfig(32000, 5120, 40, 40, 40, 13824, max_seq_len=4096),
    "llama2-70b": LlamaConfig(32000, 8192, 80, 64, 8, 28672, max_seq_len=4096),
    "llama3-8b": _LLAMA3_8B,
    "llama3-70b": _LLAMA3_70B,
    "llama3.1-8b": replace(_LLAMA3_8B, max_seq_len=131072, rope_scaling=RopeScaling(8)),
    "llama3.2-1b": replace(_LLAMA32, dim=2048, n_layers=16, head_dim=64),
    "llama3.2-3b": replace(_LLAMA32, dim=3072, n_layers=28, n_heads=24),
    "llama3.3-70b": replace(_LLAMA3_70B, max_seq_len=131072, rope_scaling=RopeScaling(8)),
}


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T in the dtype of x."""
    if hasattr(weight, "__tensor_flatten__"):  # a subclass, such as a quantized weight, does its own casting
        return F.linear(x, weight)
    if x.numel() == x.shape[-1] and not torch.is_grad_enabled():
        # Decoding one token is bound by memory, so read the weight as it is stored and never make a cast copy.
        if torch.compiler.is_compiling():
            # as_strided makes the compiler finish x first, and not fuse its norm or SwiGLU into every row's sum.
            row = x.float().flatten().clone().as_strided((x.shape[-1],), (1,))
            parts = weight.chunk(8 if x.is_cpu else 1)  # a core reads several streams faster than one
            return torch.cat([(row * part).sum(-1) for part in parts]).to(x.dtype).view(*x.shape[:-1], -1)
        if weight.itemsize < x.itemsize:
            return F.linear(x.to(weight.dtype), weight).to(x.dtype)
    return F.linear(x, weight.to(x.dtype))


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def rope_angles(config: LlamaConfig, positions: Tensor) -> Tensor:
    """RoPE (arXiv 2104.09864): at position p, channel pair i turns by p · theta^(-2i / head_dim).

    Always fp32: bf16 cannot tell position 256 from 257.
    """
    pairs = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device=positions.device)
    frequency = 1 / config.rope_theta ** (pairs / config.head_dim)
    if scaling := config.rope_scaling:
        turns = scaling.original_max_position_embeddings * frequency / (2 * math.pi)
        keep = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
        frequency = keep * frequency + (1 - keep) * frequency / scaling.factor
    return positions[..., None, None] * frequency  # (..., time, 1, head_dim / 2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)  # channel i is paired with channel i + head_dim / 2
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Places(NamedTuple):
    """Where the tokens of one forward pass stand. Computed once, and used by every layer."""

    cos: Tensor
    sin: Tensor
    mask: Tensor | None = None  # (batch, 1, time, keys): who may see whom; None is causal
    slots: Tensor | None = None  # (time,): where in the cache they go


class KVCache:
    """The keys and values of past tokens. Shapes and addresses never change, so a step can be a CUDA graph.

    Prompts of unequal length are padded on the left, and `padding` says by how much.
    """

    def __init__(self, config: LlamaConfig, padding: Tensor, capacity: int, dtype: torch.dtype) -> None:
        shape, device = (len(padding), config.n_kv_heads, capacity, config.head_dim), padding.device
        self.layers = [[torch.zeros(shape, dtype=dtype, device=device) for _ in "kv"] for _ in range(config.n_layers)]
        self.padding = padding[:, None]
        self.all_slots = torch.arange(capacity, device=device)
        self.length = torch.zeros((), dtype=torch.long, device=device)

    def advance(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Make room for `count` more tokens: their positions, their attention mask and their slots."""
        slots = self.length + self.all_slots[:count]
        self.length += count
        # A padding token sees itself, since a softmax over nothing would be NaN.
        first_visible = torch.minimum(self.padding, slots)  # (batch, time)
        mask = (first_visible[..., None] <= self.all_slots) & (self.all_slots <= slots[:, None])
        return slots - self.padding, mask[:, None], slots


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.q_proj = Linear(config.dim, config.n_heads * config.head_dim)
        self.k_proj = Linear(config.dim, config.n_kv_heads * config.head_dim)
        self.v_proj = Linear(config.dim, config.n_kv_heads * config.head_dim)
        self.o_proj = Linear(config.n_heads * config.head_dim, config.dim)

    def forward(self, x: Tensor, places: Places, cache: list[Tensor] | None) -> Tensor:
        batch, time, _ = x.shape
        q, k, v = (proj(x).view(batch, time, -1, self.head_dim) for proj in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotate(q, places.cos, places.sin), rotate(k, places.cos, places.sin)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (batch, heads, time, head_dim)
        if cache is not None:
            keys, values = cache
            keys[:, :, places.slots], values[:, :, places.slots] = k, v
            k, v = keys, values
        if time == 1:  # the heads that share a KV head pose as a short sequence, so that the cache is read once
            y = F.scaled_dot_product_attention(q.reshape(batch, k.shape[1], -1, self.head_dim), k, v, places.mask)
        else:
            y = F.scaled_dot_product_attention(q, k, v, places.mask, is_causal=places.mask is None, enable_gqa=True)
            y = y.transpose(1, 2)
        return self.o_proj(y.reshape(batch, time, -1))


class FeedForward(nn.Module):
    """SwiGLU (arXiv 2002.05202)."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.dim, config.ffn_dim)
        self.up_proj = Linear(config.dim, config.ffn_dim)
        self.down_proj = Linear(config.ffn_dim, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, places: Places, cache: list[Tensor] | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), places, cache)
        return x + self.mlp(self.post_attention_layernorm(x))

    def kept_per_token(self, is_compiled: bool) -> int:
        """Values kept for backward: the input, attention's result and the projections', and in eager mode more."""
        q, k, up = self.self_attn.q_proj, self.self_attn.k_proj, self.mlp.up_proj
        kept = 2 * (q.in_features + q.out_features + k.out_features + up.out_features)
        return kept if is_compiled else kept + 4 * q.in_features + 2 * up.out_features


class Llama(nn.Module):
    def __init__(self, config: LlamaConfig, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.compute_dtype = config, compute_dtype
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.dim, config.norm_eps)
        # A tied head has no parameter of its own, so no amount of moving or sharding can untie it.
        self.lm_head = None if config.tie_embeddings else Linear(config.dim, config.vocab_size)

    def forward(
        self, tokens: Tensor, cache: KVCache | None = None, head: Callable[[Tensor, Tensor], Tensor] = linear
    ) -> Tensor:
        """head(hidden states, output weight) for (batch, time) tokens: by default, the logits.

        Training passes a loss as `head`, so that the logits never exist all at once.
        """
        if cache is None:
            positions, mask, slots = torch.arange(tokens.shape[1], device=tokens.device), None, None
        else:
            positions, mask, slots = cache.advance(tokens.shape[1])
        angles = rope_angles(self.config, positions)
        places = Places(angles.cos(), angles.sin(), mask, slots)
        x = self.embed_tokens(tokens).to(self.compute_dtype)  # (batch, time, dim)
        for i, block in enumerate(self.layers):
            x = block(x, places, cache.layers[i] if cache else None)
        return head(self.norm(x), self.head_weight)

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def new_cache(self, padding: Tensor, capacity: int) -> KVCache:
        return KVCache(self.config, padding, capacity, self.compute_dtype)

    def initial_weight(self, name: str, seed: int, device: torch.device) -> Tensor:
        """The whole of one fresh parameter. It depends on the name and seed alone, not on how the model is sharded."""
        shape = self.get_parameter(name).shape
        if len(shape) == 1:
            return torch.ones(shape, device=device)
        std = math.sqrt(2 / (5 * self.config.dim))
        if name.endswith(("o_proj.weight", "down_proj.weight")):  # these all add up in the residual stream
            std /= math.sqrt(2 * self.config.n_layers)
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        return torch.empty(shape, device=device).normal_(0, std, generator=generator)

    def block_tokens(self, seq_len: int) -> dict[Any, int]:
        """Each block, and the number of tokens that it sees for one sequence."""
        return dict.fromkeys(self.layers, seq_len)

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, counted as in PaLM's MFU (arXiv 2204.02311): 6 for each weight, plus attention."""
        c = self.config
        weights = sum(p.numel() for p in self.layers.parameters() if p.ndim == 2) + c.vocab_size * c.dim
        return 6 * weights + 12 * c.n_layers * c.n_heads * c.head_dim * seq_len
