"""Llama (arXiv 2302.13971), and after it MEGABYTE (arXiv 2305.07185), which is made of the same blocks.

    model = Llama(LlamaConfig(vocab_size=257, dim=64, n_layers=2, n_heads=4))
    logits = model(torch.tensor([[72, 105]]))  # (batch, time, vocab)

This file works when copied alone. It reads from the top: the layers, Llama, and the recipe; then what generation
and packed examples add, MEGABYTE, the presets and the workarounds for kernels. Parameters have Hugging Face's names.
"""

import math
import zlib
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretch to long contexts: slow rotations get `factor` times slower, and fast ones stay."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192  # 0 makes every rotation count as slow, which is linear scaling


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
    tie_embeddings: bool = False  # whether the embedding is the output head too
    attention_bias: bool = False  # a bias on each of attention's four projections
    qkv_bias: bool = False  # or on the first three alone, which makes it a Qwen2
    qk_norm: bool = False  # an RMSNorm on each head's query and key, which makes it a Qwen3
    arch: ClassVar[str] = "llama"
    patch_size: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if min(self.dim, self.n_layers, self.n_heads) < 1:
            raise ValueError("dim, n_layers and n_heads must each be at least 1")
        self.n_kv_heads = self.n_kv_heads or self.n_heads
        self.ffn_dim = self.ffn_dim or 64 * math.ceil(8 * self.dim / 3 / 64)
        width = self.head_dim or self.dim / self.n_heads
        if width % 2 or self.n_heads % self.n_kv_heads:  # RoPE rotates pairs of channels
            raise ValueError(
                f"a head's width (head_dim, or dim / n_heads: {width}) must be an even number, "
                f"and n_heads ({self.n_heads}) a multiple of n_kv_heads ({self.n_kv_heads})"
            )
        self.head_dim = int(width)
        if self.qkv_bias and (self.attention_bias or self.qk_norm):
            raise ValueError("qkv_bias must go without attention_bias and qk_norm, or no other tool opens the model")

    def describe(self) -> str:
        return f"{self.n_layers} layers of width {self.dim}, {self.n_heads} heads, vocabulary {self.vocab_size:,}"


# The layers. Each computes in the dtype of its input, so weights can be kept in fp32 and used in bf16.


class RMSNorm(nn.RMSNorm):
    """x / √(mean(x²) + eps) · weight, over each token's channels (arXiv 1910.07467)."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def rope_angles(config: LlamaConfig, positions: Tensor) -> Tensor:
    """RoPE (arXiv 2104.09864): at position p, channel pair i turns by the angle p · theta^(-2i / head_dim).

    Queries and keys both turn, so their dot product depends on how far apart they are, and not on where.
    """
    # Always in fp32: bf16 cannot tell position 256 from 257.
    pairs = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device=positions.device)
    frequency = 1 / config.rope_theta ** (pairs / config.head_dim)
    scaling = config.rope_scaling
    if scaling:
        turns = scaling.original_max_position_embeddings * frequency / (2 * math.pi)  # within the original context
        keep = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
        frequency = keep * frequency + (1 - keep) * frequency / scaling.factor
    return positions[..., None, None] * frequency  # (..., time, 1, head_dim / 2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)  # channel i is paired with channel i + head_dim / 2
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def attention_mask(config: LlamaConfig, query: Tensor, key: Tensor, has_cache: bool) -> Tensor | None:
    """Who attends to whom, in training, scoring and generation. `query` is a column of positions, and `key` a row."""
    rules: list[Tensor] = []  # what a key must meet, besides coming no later than its query
    if has_cache:  # padding lies before position 0, and sees only itself, since a softmax over nothing would be NaN
        rules.append((key >= 0) | (key == query))
    return reduce(torch.logical_and, rules, key <= query) if rules else None  # the fastest kernels take no mask


class Places(NamedTuple):
    """Where the tokens of one forward pass stand. Computed once, and used by every layer."""

    cos: Tensor  # of RoPE's angles
    sin: Tensor
    mask: Tensor | None = None  # from attention_mask
    slots: Tensor | None = None  # in generation, (time,): where in the cache the tokens go
    packing: "Packing | None" = None  # in fine-tuning: which example each token belongs to


class Attention(nn.Module):
    """Each token takes a weighted mean of earlier tokens' values: softmax(Q·Kᵀ / √head_dim)·V (arXiv 1706.03762).

    In grouped-query attention (arXiv 2305.13245) several query heads share one key and value head, which makes the
    cache of keys and values that many times smaller.
    """

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.max_seq_len = config.max_seq_len
        bias = config.attention_bias or config.qkv_bias
        self.q_proj = Linear(config.dim, config.n_heads * config.head_dim, bias)
        self.k_proj = Linear(config.dim, config.n_kv_heads * config.head_dim, bias)
        self.v_proj = Linear(config.dim, config.n_kv_heads * config.head_dim, bias)
        self.o_proj = Linear(config.n_heads * config.head_dim, config.dim, config.attention_bias, 2 * config.n_layers)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None

    def forward(self, x: Tensor, places: Places, cache: list[Tensor] | None) -> Tensor:
        batch, time, _ = x.shape
        q = self.q_proj(x).view(batch, time, -1, self.head_dim)  # (batch, time, heads, head_dim)
        k = self.k_proj(x).view(batch, time, -1, self.head_dim)  # (batch, time, kv_heads, head_dim)
        v = self.v_proj(x).view(batch, time, -1, self.head_dim)
        if self.q_norm and self.k_norm:  # which bounds the scores
            q, k = self.q_norm(q), self.k_norm(k)
        q = rotate(q, places.cos, places.sin)
        k = rotate(k, places.cos, places.sin)
        if places.packing:  # each example gets a row of its own again, so that it cannot see the others
            q, k, v = places.packing.unpack(q), places.packing.unpack(k), places.packing.unpack(v)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (batch, heads, time, head_dim)
        if cache and places.slots is not None:  # add the new keys and values to the earlier ones
            k = cache[0].index_copy_(2, places.slots, k)
            v = cache[1].index_copy_(2, places.slots, v)
        y = attend(q, k, v, places.mask, self.max_seq_len).transpose(1, 2)  # (batch, time, heads, head_dim)
        if places.packing:
            y = places.packing.pack(y)
        return self.o_proj(y.reshape(batch, time, -1))  # (batch, time, dim)


class FeedForward(nn.Module):
    """SwiGLU (arXiv 2002.05202): down(silu(gate(x)) · up(x)), on each token alone."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.dim, config.ffn_dim)
        self.up_proj = Linear(config.dim, config.ffn_dim)
        self.down_proj = Linear(config.ffn_dim, config.dim, branches=2 * config.n_layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """Attention lets tokens exchange, and the feed-forward layer works on each. Both add to x, the residual stream."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, places: Places, cache: list[Tensor] | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), places, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, in the dtype of x."""
    if hasattr(type(weight), "__tensor_flatten__"):  # a tensor subclass, such as a quantized weight, casts itself
        return F.linear(x, weight)
    if x.numel() == x.shape[-1] and not torch.is_grad_enabled():
        return linear_for_one_token(x, weight)
    return F.linear(x, weight.to(x.dtype))


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int, bias: bool = False, branches: int = 0) -> None:
        super().__init__(in_features, out_features, bias)
        self.branches = branches  # if it adds to the residual stream: how many layers do, which sets its first values

    def forward(self, x: Tensor) -> Tensor:
        y = linear(x, self.weight)
        return y if self.bias is None else y + self.bias.to(x.dtype)


class Transformer(nn.Module):
    """A stack of blocks and a last norm: vectors in, vectors out. Llama is one of these, and MEGABYTE has two."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.dim, config.norm_eps)

    def transform(self, x: Tensor, cache: "KVCache | None" = None, kept: Tensor | None = None) -> Tensor:
        """(batch, time, dim) to the same. Pretraining passes neither `cache` nor `kept`: see KVCache and Packing."""
        batch, time, _ = x.shape
        positions = key_positions = torch.arange(time, device=x.device)
        slots = packing = None
        if cache is not None:
            slots, positions, key_positions = cache.advance(time)
        key = key_positions.view(-1, 1, 1, key_positions.shape[-1])  # a mask is (batch, heads, queries, keys)
        mask = attention_mask(self.config, positions.view(-1, 1, time, 1), key, cache is not None)
        if mask is not None:  # as a term to add to the scores, which attention would otherwise make in every layer
            mask = torch.where(mask, 0, -math.inf).to(x.dtype)
        if kept is not None:
            packing = Packing.of(kept, batch, time)
            positions = kept % time
            x = packing.pack(x)
        angles = rope_angles(self.config, positions)
        places = Places(angles.cos(), angles.sin(), mask, slots, packing)
        for i, block in enumerate(self.layers):
            x = block(x, places, cache.layers[i] if cache else None)
        return self.norm(x)

    def block_flops(self, length: int) -> int:
        """For one token of `length`, forward and backward, as PaLM counts them for MFU (arXiv 2204.02311)."""
        attention = 12 * self.config.n_layers * self.config.n_heads * self.config.head_dim * length
        return attention + sum(matmul_flops(p) for p in self.layers.parameters() if p.ndim == 2)


class Llama(Transformer):
    def __init__(self, config: LlamaConfig, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(config)
        self.compute_dtype = compute_dtype
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        # A tied head has no parameter of its own, so no amount of moving or sharding can untie it.
        self.lm_head = None if config.tie_embeddings else Linear(config.dim, config.vocab_size)
        init_weights(self)

    def forward(self, tokens: Tensor, cache: "KVCache | None" = None) -> Tensor:
        """The logits of each next token: (batch, time) to (batch, time, vocab).

        Training, scoring and generation call the two halves themselves, so that they need not hold every token's
        logits at once. So a change belongs in one of those, and not here.
        """
        return self.logits(self.hidden(tokens, cache), self.head_weight)

    def hidden(self, tokens: Tensor, cache: "KVCache | None" = None, kept: Tensor | None = None) -> Tensor:
        x = self.embed_tokens(tokens).to(self.compute_dtype)  # (batch, time, dim)
        return self.transform(x, cache, kept)

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """(..., dim) to (..., vocab), for each token alone. `weight` is head_weight, which the loss casts only once."""
        return linear(hidden, weight)

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight  # (vocab, dim)

    def new_cache(self, padding: Tensor, capacity: int) -> "KVCache":
        return KVCache(self.config, padding, capacity, self.compute_dtype)

    def flops_per_token(self, seq_len: int) -> float:
        return self.block_flops(seq_len) + matmul_flops(self.head_weight)


def matmul_flops(weight: Tensor) -> int:
    """For one token: 2 a weight in each of the output, the input's gradient and, if it trains, its own gradient."""
    return (6 if weight.requires_grad else 4) * weight.numel()


# The recipe: how each kind of parameter starts and learns. docs/benchmarks.md has what each choice is worth.


class Kind(NamedTuple):
    deviation: float  # of its first values, which are normal
    rate: float  # times optim.lr
    decay: float  # times optim.weight_decay


def recipe(name: str, width: int, is_tied: bool) -> dict[str, Kind]:
    """The recipe "by_kind" is for a new model. "uniform" has one rate for all, as fine-tuning or a plain loop wants."""
    # "Small init" (arXiv 1910.05895): the scale of a matrix's output does not grow with its width.
    small = math.sqrt(2 / (5 * width))
    # Hidden matrices start smaller still, so that what they learn soon outweighs the noise that they began with.
    hidden = Kind(small / 2, rate=1, decay=1)
    # A norm's gain starts at 1, and decay would only pull it away. The deviation is for the biases of queries and keys,
    # which start equal. RoPE then makes each head favour near tokens in a way of its own, which takes long to learn.
    vector = Kind(1, rate=1, decay=0)
    # The embedding starts large, or the blocks' first updates would drown out which token is which. It is some √width
    # times as large as a matrix, and so are its steps. Decay would wear away the rows of rare tokens.
    embedding = Kind(0.5, rate=math.isqrt(width), decay=0.01)
    # The head starts near 0, where all tokens are as likely. It has all its growing to do, so it gets twice the rate.
    head = Kind(0.001, rate=2, decay=0.01)
    if is_tied:  # one table must be small enough for logits, and large enough to tell tokens apart
        embedding = head = head._replace(deviation=small)
    if name == "uniform":
        hidden = embedding = head = Kind(small, rate=1, decay=1)
    return {"hidden": hidden, "vector": vector, "embedding": embedding, "head": head}


def initial_weight(
    model: "Model", name: str, seed: int, device: torch.device, output_init: float = 0.1, recipe_name: str = "uniform"
) -> Tensor:
    """The whole of one fresh parameter. It depends on the name and the seed alone, not on how the model is sharded."""
    path, _, role = name.rpartition(".")
    layer = model.get_submodule(path)
    shape = layer.get_parameter(role).shape
    kinds = recipe(recipe_name, shape[-1], model.config.tie_embeddings)

    def normal(size: Any, deviation: float, key: str = name) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {key}".encode()))
        return torch.empty(size, device=device).normal_(0, deviation, generator=generator)

    if isinstance(layer, nn.RMSNorm | nn.LayerNorm) and role == "weight":
        return torch.ones(shape, device=device)
    if name.endswith(("q_proj.bias", "k_proj.bias")):  # one draw for both, with a row for each key head
        attention = path.rpartition(".")[0]
        heads: Any = model.get_submodule(attention)
        rows = normal(heads.k_proj.out_features, kinds["vector"].deviation, attention).view(-1, heads.head_dim)
        return rows.repeat_interleave(shape[0] // rows.numel(), dim=0).flatten()
    if role == "bias" or path == "position_embed":
        return torch.zeros(shape, device=device)
    if isinstance(layer, Linear) and layer.branches and role == "weight":  # small, so a block starts near the identity
        return normal(shape, output_init * math.sqrt(2 / (5 * layer.out_features) / layer.branches))
    if role not in ("weight", "global_pad", "local_pad"):
        raise NotImplementedError(f"{name} is a new kind of parameter: give it its first value in initial_weight")
    kind = "embedding" if isinstance(layer, nn.Embedding) else "head" if path == "lm_head" else "hidden"
    return normal(shape, kinds[kind].deviation)


@torch.no_grad()
def init_weights(model: "Model", seed: int | None = None) -> None:
    """Give the model fresh weights: those of a "uniform" run with that train.seed. By default, torch draws a seed."""
    if model.head_weight.is_meta:  # it has shapes and no values
        return
    seed = int(torch.randint(2**31, ())) if seed is None else seed
    for name, parameter in model.named_parameters():
        parameter.copy_(initial_weight(model, name, seed, parameter.device))


# What generation and fine-tuning add.


class KVCache:
    """The keys and values of past tokens, so that generating a token does not compute the earlier ones again.

    Shapes and addresses never change, so a step can be a CUDA graph. Prompts of unequal length are padded on the left,
    and `padding` says by how much.
    """

    def __init__(self, config: LlamaConfig, padding: Tensor, capacity: int, dtype: torch.dtype) -> None:
        shape = (len(padding), config.n_kv_heads, capacity, config.head_dim)
        self.layers = [[padding.new_zeros(shape, dtype=dtype) for _ in ("k", "v")] for _ in range(config.n_layers)]
        self.padding = padding[:, None]  # (batch, 1)
        self.all_slots = torch.arange(capacity, device=padding.device)
        self.length = padding.new_zeros(())

    def advance(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Make room for `count` more tokens: their slots, their positions, and the position of every slot."""
        slots = self.length + self.all_slots[:count]
        self.length += count
        return slots, slots - self.padding, self.all_slots - self.padding  # (time,), (batch, time), (batch, capacity)


class Packing(NamedTuple):
    """Examples differ in length. Every layer but attention takes their tokens in one row, and skips the padding."""

    kept: Tensor  # (tokens,): where each packed token stands in the padded rows, flattened
    source: Tensor  # (examples, time): the inverse of `kept`. Padding gets any token, since no real one looks ahead

    @staticmethod
    def of(kept: Tensor, examples: int, time: int) -> "Packing":
        source = torch.searchsorted(kept, torch.arange(examples * time, device=kept.device))
        return Packing(kept, source.clamp(max=len(kept) - 1).view(examples, time))

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.kept)[None]  # (1, tokens, ...)

    def unpack(self, x: Tensor) -> Tensor:
        return x[0].index_select(0, self.source.flatten()).unflatten(0, self.source.shape)  # (examples, time, ...)


# MEGABYTE. docs/tour.md has a diagram.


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
        outer = level(self.patch_size * self.dim, self.n_layers, self.n_heads, self.n_kv_heads, self.ffn_dim)
        inner = level(self.local_dim, self.local_layers, self.local_heads, self.local_kv_heads, self.local_ffn_dim)
        return outer, replace(inner, max_seq_len=self.patch_size)

    def describe(self) -> str:
        return f"{self.n_layers} global layers of width {self.patch_size} × {self.dim}, {self.local_layers} local ones"


class PatchCache:
    def __init__(self, config: MegabyteConfig, padding: Tensor, capacity: int, dtype: torch.dtype) -> None:
        """`padding` must be whole patches."""
        outer, inner = config.levels()
        size = config.patch_size
        self.global_cache = KVCache(outer, padding // size, capacity // size + 1, dtype)  # a slot for each patch
        self.local_cache = KVCache(inner, 0 * padding, size, dtype)  # the slots of the patch that is still open
        self.tokens = padding.new_zeros(len(padding), 0)  # all the bytes so far
        self.slices = padding.new_zeros(len(padding), 0, config.local_dim, dtype=dtype)  # those of the open patch


class Megabyte(nn.Module):
    """A global model reads patches of bytes and tells a small local model, which spells out each next patch."""

    def __init__(self, config: MegabyteConfig, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype = compute_dtype
        self.global_embed = nn.Embedding(config.vocab_size, config.dim)
        self.position_embed = nn.Embedding(config.max_seq_len, config.dim)
        self.local_embed = nn.Embedding(config.vocab_size, config.local_dim)
        self.global_pad = nn.Parameter(torch.empty(config.patch_size * config.dim))  # stands before the first patch
        self.local_pad = nn.Parameter(torch.empty(config.local_dim))  # stands before each patch's first byte
        self.global_model, self.local_model = map(Transformer, config.levels())
        self.slice_proj = Linear(config.dim, config.local_dim)
        init_weights(self)

    forward: Any = Llama.forward
    logits: Any = Llama.logits

    def hidden(self, tokens: Tensor, cache: PatchCache | None = None) -> Tensor:
        """As for Llama: the result at t is about byte t + 1."""
        if cache:
            return self.extend(tokens, cache)
        hidden = self.spell(self.local_inputs(tokens, self.global_slices(tokens)))  # at t, about byte t
        return hidden[:, 1 : tokens.shape[1] + 1]

    def global_slices(self, tokens: Tensor, start: int = 0, cache: KVCache | None = None) -> Tensor:
        """What the global model, having read each patch, says about each byte of the next: (batch, bytes, local_dim).

        It reads the whole patches from byte `start` on.
        """
        size = self.config.patch_size
        end = tokens.shape[1] // size * size
        text_start = 0 if cache is None else cache.padding * size  # (batch, 1): short prompts are padded on the left
        positions = torch.arange(start, end, device=tokens.device) - text_start
        x = self.global_embed(tokens[:, start:end]) + self.position_embed(positions.clamp(min=0))
        x = x.unflatten(1, (-1, size)).flatten(2)  # (batch, patches, patch_size · dim)
        # Each vector speaks about the patch after it. Nothing comes before a text's first patch, so global_pad does.
        if cache is None or cache.length == 0:
            x = F.pad(x, (0, 0, 1, 0))  # a slot for it
        spoken_of = end - size * torch.arange(x.shape[1], device=x.device).flip(0)  # the first byte of each such patch
        x = torch.where((spoken_of == text_start)[..., None], self.global_pad, x).to(self.compute_dtype)
        return self.slice_proj(self.global_model.transform(x, cache).reshape(len(x), -1, self.config.dim))

    def local_inputs(self, tokens: Tensor, slices: Tensor) -> Tensor:
        """Each byte's slice, plus the byte before it in its patch: (batch, patches, patch_size, local_dim)."""
        size = self.config.patch_size
        shifted = F.pad(tokens, (1, size - 1 - tokens.shape[1] % size))  # by one byte, and filled up to whole patches
        before = self.local_embed(shifted).unflatten(1, (-1, size))
        is_first = torch.arange(size, device=tokens.device)[:, None] == 0
        return torch.where(is_first, self.local_pad, before).to(self.compute_dtype) + slices.view(before.shape)

    def spell(self, x: Tensor) -> Tensor:
        """The local model on each patch alone, as (batch, bytes, local_dim)."""
        return self.local_model.transform(x.flatten(0, 1)).reshape(len(x), -1, self.config.local_dim)

    def extend(self, new: Tensor, cache: PatchCache) -> Tensor:
        """For generation: the hidden states of `new` bytes.

        Both caches work as Llama's does. The global model's grows only when the new bytes fill a patch, and the local
        model's is then emptied, since it sees one patch at a time.
        """
        size = self.config.patch_size
        old = cache.tokens.shape[1]
        cache.tokens = torch.cat([cache.tokens, new], dim=1)
        start = old // size * size  # of the patch that was open
        tokens = cache.tokens[:, start:]
        cached = 1 + old % size  # what the local model has seen: local_pad, and the open patch's bytes
        if tokens.shape[1] >= size or not old:
            later = self.global_slices(cache.tokens, start, cache.global_cache)
            cache.slices = torch.cat([cache.slices, later], dim=1)
            cached = 0
        x = self.local_inputs(tokens, cache.slices)
        cache.slices = cache.slices[:, -size:]
        cache.local_cache.length.fill_(cached)
        hidden = self.local_model.transform(x[:, -1, cached : tokens.shape[1] % size + 1], cache.local_cache)
        if hidden.shape[1] < new.shape[1]:  # a prompt, which reaches back into closed patches
            hidden = torch.cat([self.spell(x[:, :-1]), hidden], dim=1)
        return hidden[:, -new.shape[1] :]

    @property
    def head_weight(self) -> Tensor:
        return self.local_embed.weight

    def new_cache(self, padding: Tensor, capacity: int) -> PatchCache:
        return PatchCache(self.config, padding, capacity, self.compute_dtype)

    def flops_per_token(self, seq_len: int) -> float:
        size = self.config.patch_size
        patches = seq_len // size + 1
        per_byte = self.local_model.block_flops(size) + matmul_flops(self.slice_proj.weight)
        per_patch = self.global_model.block_flops(patches) + size * per_byte
        return patches * per_patch / seq_len + matmul_flops(self.head_weight)


# Either model, by its shape.

Model = Llama | Megabyte
ModelConfig = LlamaConfig | MegabyteConfig
_LLAMA2_7B = LlamaConfig(32000, 4096, 32, 32, 32, 11008, max_seq_len=4096)
_LLAMA3_8B = LlamaConfig(128256, 4096, 32, 32, 8, 14336, max_seq_len=8192, rope_theta=5e5)
_LLAMA3_70B = LlamaConfig(128256, 8192, 80, 64, 8, 28672, max_seq_len=8192, rope_theta=5e5)
_LLAMA32 = replace(_LLAMA3_8B, ffn_dim=8192, max_seq_len=131072, rope_scaling=RopeScaling(32), tie_embeddings=True)
PRESETS: dict[str, ModelConfig] = {
    # Vocabulary, width, layers, heads, KV heads, feed-forward width. A vocabulary of 0 comes from the tokenizer.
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


def build(config: ModelConfig, compute_dtype: torch.dtype = torch.float32) -> Model:
    return Llama(config, compute_dtype) if isinstance(config, LlamaConfig) else Megabyte(config, compute_dtype)


def blocks_of(model: nn.Module) -> list[Block]:
    return [module for module in model.modules() if isinstance(module, Block)]


# Workarounds for kernels and compilers. They change speed, memory and rounding, and no formula.


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, max_seq_len: int) -> Tensor:
    """softmax(Q·Kᵀ / √head_dim)·V over the keys that `mask` allows, laid out as the fast kernels want it."""
    batch, heads, time, head_dim = q.shape
    if mask is not None and time == 1:
        # The heads that share a KV head pose as a short sequence, so that the cache is read once.
        q = q.reshape(batch, k.shape[1], -1, head_dim)
    elif heads > k.shape[1] and not q.is_cpu and (mask is not None or q.dtype == torch.float32):
        # Flash attention takes no mask and no fp32. The memory-efficient kernel does, but cannot share KV heads.
        k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    kernels = None
    if max_seq_len <= 32:  # a GPU's flash attention pads each sequence to 128 rows, and MEGABYTE's patches are short
        kernels = [SDPBackend.MATH]
    elif mask is not None and q.requires_grad:  # with a mask, cuDNN's gradient can be NaN (pytorch#196678)
        kernels = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(kernels) if kernels and not q.is_cpu else nullcontext():
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return y.reshape(batch, heads, time, head_dim)


def linear_for_one_token(x: Tensor, weight: Tensor) -> Tensor:
    """Decoding one token is bound by memory, so read the weight as it is stored, and never make a cast copy."""
    if torch.compiler.is_compiling():
        # as_strided makes the compiler finish x first, and not fuse its norm or SwiGLU into every row's sum.
        row = x.float().flatten().clone().as_strided((x.shape[-1],), (1,))
        parts = weight.chunk(8 if x.is_cpu else 1)  # a core reads several streams faster than one
        return torch.cat([(row * part).sum(-1) for part in parts]).to(x.dtype).view(*x.shape[:-1], -1)
    if weight.itemsize < x.itemsize:
        return F.linear(x.to(weight.dtype), weight).to(x.dtype)
    return F.linear(x, weight.to(x.dtype))
