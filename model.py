"""Llama (arXiv 2302.13971) and MEGABYTE (arXiv 2305.07185), from the same blocks: RMSNorm, RoPE, GQA, SwiGLU.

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
from functools import partial
from typing import Any, ClassVar, NamedTuple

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
    arch: ClassVar[str] = "llama"
    patch_size: ClassVar[int] = 1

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


@dataclass
class MegabyteConfig:
    vocab_size: int
    patch_size: int
    dim: int  # of the global model for each byte, so that it is patch_size · dim wide
    n_layers: int
    n_heads: int
    local_dim: int
    local_layers: int
    local_heads: int
    n_kv_heads: int = 0  # 0 is derived, as in LlamaConfig
    local_kv_heads: int = 0
    ffn_dim: int = 0
    local_ffn_dim: int = 0
    max_seq_len: int = 8192
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5
    arch: ClassVar[str] = "megabyte"
    tie_embeddings: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.levels()  # checks the shapes

    def levels(self) -> tuple[LlamaConfig, LlamaConfig]:
        """The global model's shape and the local model's."""
        level = partial(LlamaConfig, 0, rope_theta=self.rope_theta, norm_eps=self.norm_eps)
        return (
            level(self.patch_size * self.dim, self.n_layers, self.n_heads, self.n_kv_heads, self.ffn_dim),
            level(self.local_dim, self.local_layers, self.local_heads, self.local_kv_heads, self.local_ffn_dim),
        )

    def describe(self) -> str:
        outer = f"{self.n_layers} global layers of width {self.patch_size} × {self.dim}"
        return f"{outer}, {self.local_layers} local layers of width {self.local_dim}"


ModelConfig = LlamaConfig | MegabyteConfig
_LLAMA2_7B = LlamaConfig(32000, 4096, 32, 32, 32, 11008, max_seq_len=4096)
_LLAMA3_8B = LlamaConfig(128256, 4096, 32, 32, 8, 14336, max_seq_len=8192, rope_theta=5e5)
_LLAMA3_70B = LlamaConfig(128256, 8192, 80, 64, 8, 28672, max_seq_len=8192, rope_theta=5e5)
_LLAMA32 = replace(_LLAMA3_8B, ffn_dim=8192, max_seq_len=131072, rope_scaling=RopeScaling(32), tie_embeddings=True)
PRESETS: dict[str, ModelConfig] = {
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
    # Vocabulary and patch size; then width, layers and heads of the global model, and of the local one.
    "megabyte-tiny": MegabyteConfig(0, 4, 32, 2, 4, 96, 2, 2),
    "megabyte-mini": MegabyteConfig(0, 8, 48, 6, 6, 192, 3, 3),
    "megabyte-small": MegabyteConfig(0, 8, 48, 24, 16, 384, 12, 16),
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


class Packing(NamedTuple):
    """Between examples in padded rows, and the same tokens in one row without padding."""

    kept: Tensor  # (tokens,): the flat index in the padded rows of each packed token
    source: Tensor  # (examples, time): the packed token at each place; for padding, any

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.kept)[None]

    def unpack(self, x: Tensor) -> Tensor:
        return x[0].index_select(0, self.source.flatten()).unflatten(0, self.source.shape)


class Places(NamedTuple):
    """Where the tokens of one forward pass stand. Computed once, and used by every layer."""

    cos: Tensor
    sin: Tensor
    mask: Tensor | None = None  # (batch, 1, time, keys): who may see whom; None is causal
    slots: Tensor | None = None  # (time,): where in the cache they go
    packing: Packing | None = None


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
        if places.packing:  # each example gets its own row again, so attention is block-diagonal without a mask
            q, k, v = places.packing.unpack(q), places.packing.unpack(k), places.packing.unpack(v)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (batch, heads, time, head_dim)
        if cache is not None:
            keys, values = cache
            keys[:, :, places.slots], values[:, :, places.slots] = k, v
            k, v = keys, values
        if cache is not None and time == 1:
            # The heads that share a KV head pose as a short sequence, so that the cache is read once.
            y = F.scaled_dot_product_attention(q.reshape(batch, k.shape[1], -1, self.head_dim), k, v, places.mask)
        else:
            y = F.scaled_dot_product_attention(q, k, v, places.mask, is_causal=places.mask is None, enable_gqa=True)
            y = y.transpose(1, 2)
        if places.packing:
            y = places.packing.pack(y)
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


def matmul_flops(weight: Tensor) -> int:
    """For one token: 2 a weight in each of the output, the input's gradient and, if it trains, its own gradient."""
    return (6 if weight.requires_grad else 4) * weight.numel()


Head = Callable[[Tensor, Tensor], Tensor]


class Transformer(nn.Module):
    """Causal blocks and a last norm: vectors in, vectors out."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.dim, config.norm_eps)

    def transform(self, x: Tensor, cache: KVCache | None = None, kept: Tensor | None = None) -> Tensor:
        """(batch, time, dim) to the same. With `kept`, flat indices, only those tokens go on, packed in one row."""
        positions, mask, slots, packing = torch.arange(x.shape[1], device=x.device), None, None, None
        if cache is not None:
            positions, mask, slots = cache.advance(x.shape[1])
        if kept is not None:
            source = torch.searchsorted(kept, torch.arange(x.shape[0] * x.shape[1], device=x.device))
            packing = Packing(kept, source.clamp(max=len(kept) - 1).view(x.shape[:2]))
            x, positions = packing.pack(x), kept % x.shape[1]
        angles = rope_angles(self.config, positions)
        places = Places(angles.cos(), angles.sin(), mask, slots, packing)
        for i, block in enumerate(self.layers):
            x = block(x, places, cache.layers[i] if cache else None)
        return self.norm(x)

    def block_flops(self, length: int) -> int:
        """For one token, forward and backward, as in PaLM's MFU (arXiv 2204.02311)."""
        c, matrices = self.config, [p for p in self.layers.parameters() if p.ndim == 2]
        return sum(map(matmul_flops, matrices)) + 12 * c.n_layers * c.n_heads * c.head_dim * length


class Llama(Transformer):
    def __init__(self, config: LlamaConfig, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(config)
        self.compute_dtype = compute_dtype
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        # A tied head has no parameter of its own, so no amount of moving or sharding can untie it.
        self.lm_head = None if config.tie_embeddings else Linear(config.dim, config.vocab_size)

    def forward(
        self, tokens: Tensor, cache: KVCache | None = None, head: Head = linear, kept: Tensor | None = None
    ) -> Tensor:
        """head(hidden states, output weight) for (batch, time) tokens: by default, the logits of each next token.

        Training passes a loss as `head`, so that the logits never exist all at once. It may also pass `kept`, the
        flat indices of the tokens that are not padding on the right; the hidden states are then those of `kept`.
        """
        return head(self.transform(self.embed_tokens(tokens).to(self.compute_dtype), cache, kept), self.head_weight)

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def new_cache(self, padding: Tensor, capacity: int) -> KVCache:
        return KVCache(self.config, padding, capacity, self.compute_dtype)

    def flops_per_token(self, seq_len: int) -> float:
        return self.block_flops(seq_len) + matmul_flops(self.head_weight)


@dataclass
class PatchCache:
    global_cache: KVCache  # one slot for each patch
    local_cache: KVCache  # the slots of the patch that is still open
    open_patch: Tensor  # (batch, under patch_size): its bytes so far
    slices: Tensor  # (batch, patch_size, local_dim): what the global model said about it
    length: int = 0


class Megabyte(nn.Module):
    """A global model reads patches of bytes and tells a small local model, which spells out each patch."""

    def __init__(self, config: MegabyteConfig, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.compute_dtype = config, compute_dtype
        self.global_embed = nn.Embedding(config.vocab_size, config.dim)
        self.position_embed = nn.Embedding(config.max_seq_len, config.dim)
        self.local_embed = nn.Embedding(config.vocab_size, config.local_dim)
        self.global_pad = nn.Parameter(torch.randn(config.patch_size * config.dim))
        self.local_pad = nn.Parameter(torch.randn(config.local_dim))
        self.global_model, self.local_model = map(Transformer, config.levels())
        self.slice_proj = Linear(config.dim, config.local_dim)

    def global_slices(self, patches: Tensor, start: int, cache: KVCache | None) -> Tensor:
        """For each byte of the patches after `patches`, which begin at byte `start`, its slice of the global output."""
        size, (batch, length) = self.config.patch_size, patches.shape
        padding = 0 if cache is None else cache.padding * size  # (batch, 1)
        positions = torch.arange(start, start + length, device=patches.device) - padding
        x = self.global_embed(patches) + self.position_embed(positions.clamp(min=0))
        x = x.view(batch, length // size, size * self.config.dim)
        if cache is None or cache.length == 0:  # shift by one patch, so that no patch hears of itself
            x, start = F.pad(x, (0, 0, 1, 0)), -size
        is_first = start + size * torch.arange(1, x.shape[1] + 1, device=x.device) == padding
        x = torch.where(is_first[..., None], self.global_pad, x).to(self.compute_dtype)
        return self.slice_proj(self.global_model.transform(x, cache).reshape(batch, -1, self.config.dim))

    def local_inputs(self, tokens: Tensor, slices: Tensor) -> Tensor:
        """(batch, patches, patch_size, local_dim). Shifted by one in each patch: the byte before, or else the pad."""
        size, length = self.config.patch_size, tokens.shape[1]
        before = self.local_embed(F.pad(tokens, (1, size - 1 - length % size))).unflatten(1, (-1, size))
        before = torch.where(torch.arange(size, device=tokens.device)[:, None] == 0, self.local_pad, before)
        return before.to(self.compute_dtype) + slices.view(before.shape)

    def spell(self, x: Tensor) -> Tensor:
        """The local model on each patch alone, as (batch, bytes, local_dim)."""
        return self.local_model.transform(x.flatten(0, 1)).reshape(len(x), -1, self.config.local_dim)

    def forward(self, tokens: Tensor, cache: PatchCache | None = None, head: Head = linear) -> Tensor:
        """As for Llama: the result at t is about byte t + 1."""
        if cache:
            return head(self.extend(tokens, cache), self.head_weight)
        length = tokens.shape[1]
        slices = self.global_slices(tokens[:, : length - length % self.config.patch_size], 0, None)
        return head(self.spell(self.local_inputs(tokens, slices))[:, 1 : length + 1], self.head_weight)

    def extend(self, new: Tensor, cache: PatchCache) -> Tensor:
        """The hidden states of `new` bytes. The global model runs only if they close a patch."""
        size, count, tokens = self.config.patch_size, new.shape[1], torch.cat([cache.open_patch, new], dim=1)
        closed, rest = tokens.shape[1] // size * size, tokens.shape[1] % size
        slices, done = cache.slices, cache.length % size + 1  # done: the open patch's slots that are in the cache
        if closed or cache.length == 0:
            later = self.global_slices(tokens[:, :closed], cache.length // size * size, cache.global_cache)
            slices, done = torch.cat([slices, later], dim=1) if cache.length else later, 0
        x = self.local_inputs(tokens, slices)
        cache.local_cache.length.fill_(done)
        hidden = self.local_model.transform(x[:, -1, done : rest + 1], cache.local_cache)
        if hidden.shape[1] < count:  # a prompt, which reaches back into closed patches
            hidden = torch.cat([self.spell(x[:, :-1]), hidden], dim=1)
        cache.open_patch, cache.slices, cache.length = tokens[:, closed:], slices[:, -size:], cache.length + count
        return hidden[:, -count:]

    @property
    def head_weight(self) -> Tensor:
        return self.local_embed.weight

    def new_cache(self, padding: Tensor, capacity: int) -> PatchCache:
        """`padding` must be whole patches."""
        size, empty = self.config.patch_size, padding.new_zeros(len(padding), 0)
        global_cache = KVCache(self.global_model.config, padding // size, capacity // size + 1, self.compute_dtype)
        local_cache = KVCache(self.local_model.config, padding * 0, size, self.compute_dtype)
        return PatchCache(global_cache, local_cache, empty, empty)

    def flops_per_token(self, seq_len: int) -> float:
        size, patches = self.config.patch_size, seq_len // self.config.patch_size + 1
        per_byte = self.local_model.block_flops(size) + matmul_flops(self.slice_proj.weight)
        per_patch = self.global_model.block_flops(patches) + size * per_byte
        return patches * per_patch / seq_len + matmul_flops(self.head_weight)


Model = Llama | Megabyte


def build(config: ModelConfig, compute_dtype: torch.dtype = torch.float32) -> Model:
    return Llama(config, compute_dtype) if isinstance(config, LlamaConfig) else Megabyte(config, compute_dtype)


def blocks_of(model: nn.Module) -> list[Block]:
    return [module for module in model.modules() if isinstance(module, Block)]


def initial_weight(model: Model, name: str, seed: int, device: torch.device, output_init: float = 0.1) -> Tensor:
    """The whole of one fresh parameter. It depends on the name and the seed alone, not on how the model is sharded."""
    shape = model.get_parameter(name).shape
    if name.endswith("norm.weight"):
        return torch.ones(shape, device=device)
    std = math.sqrt(2 / (5 * shape[-1]))
    if name.endswith(("o_proj.weight", "down_proj.weight")):  # with these small, each block starts near the identity
        stack: Any = model.get_submodule(name.partition("layers.")[0].rstrip("."))
        std = output_init * math.sqrt(2 / (5 * shape[0]) / (2 * stack.config.n_layers))
    elif name == "position_embed.weight":
        std = 0
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(shape, device=device).normal_(0, std, generator=generator)
