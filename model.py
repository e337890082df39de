"""Llama (arXiv 2302.13971), and after it MEGABYTE (arXiv 2305.07185), which is made of the same blocks.

    model = Llama(LlamaConfig(vocab_size=257, dim=64, n_layers=2, n_heads=4))
    logits = model(torch.tensor([[72, 105]]))  # (batch, time, vocab)

This file works when copied alone. It reads from the top: the config, the layers and Llama; then the KV cache, packing,
MEGABYTE, the presets and the fused attention kernel. Parameters have Hugging Face's names.

Add layers as in any PyTorch model: what a constructor sets, in a parameter or a buffer, is what training starts from.
A field that you add to LlamaConfig is a flag of train.py at once: --model.NAME.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import ClassVar, NamedTuple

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
        if min(self.dim, self.n_layers, self.n_heads, self.max_seq_len) < 1:
            raise ValueError("dim, n_layers, n_heads and max_seq_len must each be at least 1")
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


class Init(NamedTuple):
    """The initialization. These defaults suit a loop with one learning rate; train.py takes its own from recipe.py."""

    hidden_scale: float = 1.0  # a hidden matrix has this times the small_std of its input's width
    output_scale: float = 0.1  # scales output_std, of the projections that add to the residual stream
    embedding_std: float | None = None  # None is small_std, which a tied embedding always has
    head_std: float | None = None

    def hidden_std(self, width: int) -> float:
        return self.hidden_scale * small_std(width)

    def output_std(self, config: LlamaConfig) -> float:
        """2 · n_layers branches add to the residual stream. Each starts small, so a block starts near the identity."""
        return self.output_scale * small_std(config.dim) / math.sqrt(2 * config.n_layers)


DEFAULT_INIT = Init()


def small_std(width: int) -> float:
    """With this std, the scale of a matrix's output does not grow with its width (arXiv 1910.05895)."""
    return math.sqrt(2 / (5 * width))


# The layers. Each computes in the dtype of its input, so weights can be kept in fp32 and used in bf16.


class Linear(nn.Linear):
    """With normal initial weights, of small_std unless `std` is given, and by default no bias."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False, std: float | None = None) -> None:
        self.std = small_std(in_features) if std is None else std
        super().__init__(in_features, out_features, bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = linear(x, self.weight)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, in the dtype of x."""
    if hasattr(type(weight), "__tensor_flatten__"):  # a tensor subclass, such as a quantized weight, casts itself
        return F.linear(x, weight)
    return F.linear(x, weight.to(x.dtype))


def embedding(rows: int, dim: int, std: float | None = None) -> nn.Embedding:
    table = nn.Embedding.from_pretrained(torch.empty(rows, dim), freeze=False)  # which draws no weights of its own
    nn.init.normal_(table.weight, std=small_std(dim) if std is None else std)
    return table


class RMSNorm(nn.RMSNorm):
    """x / √(mean(x²) + eps) · weight, over each token's channels (arXiv 1910.07467)."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(x.dtype)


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
    rules: list[Tensor] = []  # what a key must meet, besides coming no later than its query. Add a window here
    if has_cache:  # padding lies before position 0, and sees only itself, since a softmax over nothing would be NaN
        rules.append((key >= 0) | (key == query))
    if not rules:
        return None  # plain causal attention, for which the fastest kernels take no mask
    return reduce(torch.logical_and, rules, key <= query)


def softmax_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """softmax(Q·Kᵀ / √head_dim + mask)·V, written out. Each of q, k and v is (batch, heads, time, head_dim).

    `Attention` gets the same result from fused_attention. To change the formula, call this function there instead.
    """
    _, heads, time, head_dim = q.shape
    k = k.repeat_interleave(heads // k.shape[1], dim=1)  # a key and value head for each query head
    v = v.repeat_interleave(heads // v.shape[1], dim=1)
    if mask is None:  # causal: no query sees a later key
        mask = torch.full((time, time), -math.inf, device=q.device).triu(1)
    scores = (q @ k.mT).float() / math.sqrt(head_dim)  # (batch, heads, queries, keys)
    probabilities = (scores + mask).softmax(-1)
    return probabilities.to(v.dtype) @ v


class Positions(NamedTuple):
    """Where the tokens of one forward pass stand. Computed once, and used by every layer's attention."""

    cos: Tensor  # of RoPE's angles
    sin: Tensor
    mask: Tensor | None = None  # 0 where attention_mask allows a key, and -inf elsewhere
    slots: Tensor | None = None  # in generation, (time,): where in the KV cache the tokens go
    packing: "Packing | None" = None  # in fine-tuning: which example each token belongs to


class Attention(nn.Module):
    """Each token takes a weighted mean of earlier tokens' values: see softmax_attention (arXiv 1706.03762).

    In grouped-query attention (arXiv 2305.13245) several query heads share one key and value head, which makes the
    KV cache that many times smaller.
    """

    def __init__(self, config: LlamaConfig, init: Init = DEFAULT_INIT) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        q_dim = config.n_heads * config.head_dim
        kv_dim = config.n_kv_heads * config.head_dim
        has_bias = config.attention_bias or config.qkv_bias
        self.q_proj = Linear(config.dim, q_dim, has_bias, init.hidden_std(config.dim))
        self.k_proj = Linear(config.dim, kv_dim, has_bias, init.hidden_std(config.dim))
        self.v_proj = Linear(config.dim, kv_dim, has_bias, init.hidden_std(config.dim))
        self.o_proj = Linear(q_dim, config.dim, config.attention_bias, init.output_std(config))
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None
        if has_bias:
            # A head's query and key start with the same bias. RoPE then makes it favour near tokens, in a way of its
            # own, which would take long to learn.
            bias = torch.randn(config.n_kv_heads, config.head_dim)
            self.k_proj.bias = nn.Parameter(bias.flatten())
            self.q_proj.bias = nn.Parameter(bias.repeat_interleave(q_dim // kv_dim, dim=0).flatten())

    def forward(self, x: Tensor, positions: Positions, cache: list[Tensor] | None) -> Tensor:
        batch, time, _ = x.shape
        q = self.q_proj(x).view(batch, time, -1, self.head_dim)  # (batch, time, heads, head_dim)
        k = self.k_proj(x).view(batch, time, -1, self.head_dim)  # (batch, time, kv_heads, head_dim)
        v = self.v_proj(x).view(batch, time, -1, self.head_dim)
        if self.q_norm and self.k_norm:  # QK-norm, which bounds the scores
            q, k = self.q_norm(q), self.k_norm(k)
        q = rotate(q, positions.cos, positions.sin)
        k = rotate(k, positions.cos, positions.sin)
        packing = positions.packing
        if packing:  # each example gets a sequence of its own again, so that it cannot see the others
            q, k, v = packing.unpack(q), packing.unpack(k), packing.unpack(v)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (batch, heads, time, head_dim)
        if cache and positions.slots is not None:  # add the new keys and values to the earlier ones
            k = cache[0].index_copy_(2, positions.slots, k)
            v = cache[1].index_copy_(2, positions.slots, v)
        y = fused_attention(q, k, v, positions.mask)
        y = y.transpose(1, 2)  # (batch, time, heads, head_dim)
        if packing:
            y = packing.pack(y)
        return self.o_proj(y.reshape(batch, time, -1))  # (batch, time, dim)


class FeedForward(nn.Module):
    """SwiGLU (arXiv 2002.05202): down(silu(gate(x)) · up(x)), on each token alone."""

    def __init__(self, config: LlamaConfig, init: Init = DEFAULT_INIT) -> None:
        super().__init__()
        self.gate_proj = Linear(config.dim, config.ffn_dim, std=init.hidden_std(config.dim))
        self.up_proj = Linear(config.dim, config.ffn_dim, std=init.hidden_std(config.dim))
        self.down_proj = Linear(config.ffn_dim, config.dim, std=init.output_std(config))

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """Attention mixes the tokens, and the feed-forward layer works on each. Both add to x, the residual stream."""

    def __init__(self, config: LlamaConfig, init: Init = DEFAULT_INIT) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config, init)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = FeedForward(config, init)

    def forward(self, x: Tensor, positions: Positions, cache: list[Tensor] | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    """A stack of blocks and a last norm: vectors in, vectors out. Llama is one of these, and MEGABYTE has two."""

    def __init__(self, config: LlamaConfig, init: Init = DEFAULT_INIT) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(Block(config, init) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.dim, config.norm_eps)

    def transform(self, x: Tensor, cache: "KVCache | None" = None, packing: "Packing | None" = None) -> Tensor:
        """(batch, time, dim) to the same. Pretraining passes neither a `cache` nor a `packing`."""
        positions = self.positions_of(x, cache, packing)
        if packing:
            x = packing.pack(x)  # (1, tokens, dim)
        for i, block in enumerate(self.layers):
            x = block(x, positions, cache.layers[i] if cache else None)
        return self.norm(x)

    def positions_of(self, x: Tensor, cache: "KVCache | None", packing: "Packing | None") -> Positions:
        time = x.shape[1]
        queries = keys = torch.arange(time, device=x.device)  # the position of each
        slots = None
        if cache:
            slots, queries, keys = cache.advance(time)
        column = queries.view(-1, 1, time, 1)  # a mask is (batch, heads, queries, keys)
        row = keys.view(-1, 1, 1, keys.shape[-1])
        mask = attention_mask(self.config, column, row, has_cache=cache is not None)
        if mask is not None:  # as a term to add to the scores, which attention would otherwise make in every layer
            mask = torch.where(mask, 0, -math.inf).to(x.dtype)
        if packing:
            queries = packing.token_indices % time
        angles = rope_angles(self.config, queries)
        return Positions(angles.cos(), angles.sin(), mask, slots, packing)

    def block_flops(self, length: int) -> int:
        """For one token of `length`, forward and backward, as PaLM counts them for MFU (arXiv 2204.02311)."""
        attention = 12 * self.config.n_layers * self.config.n_heads * self.config.head_dim * length
        return attention + sum(matmul_flops(p) for p in self.layers.parameters() if p.ndim >= 2)


class Llama(Transformer):
    def __init__(
        self, config: LlamaConfig, compute_dtype: torch.dtype = torch.float32, init: Init = DEFAULT_INIT
    ) -> None:
        super().__init__(config, init)
        self.compute_dtype = compute_dtype
        embedding_std = None if config.tie_embeddings else init.embedding_std
        self.embed_tokens = embedding(config.vocab_size, config.dim, embedding_std)
        # A tied head has no parameter of its own, so no amount of moving or sharding can untie it.
        self.lm_head = None if config.tie_embeddings else Linear(config.dim, config.vocab_size, std=init.head_std)

    def forward(self, tokens: Tensor, cache: "KVCache | None" = None) -> Tensor:
        """The logits of each next token: (batch, time) to (batch, time, vocab).

        Training, scoring and generation call the two halves themselves, so that they need not hold every token's
        logits at once. So a change belongs in one of those, and not here.
        """
        return self.logits(self.hidden(tokens, cache), self.head_weight)

    def hidden(self, tokens: Tensor, cache: "KVCache | None" = None, packing: "Packing | None" = None) -> Tensor:
        with mixed_precision(tokens.device, self.compute_dtype):
            x = self.embed_tokens(tokens).to(self.compute_dtype)  # (batch, time, dim)
            return self.transform(x, cache, packing)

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


def mixed_precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Our layers cast their own weights. Autocast does so for any matmul that you add, such as an nn.Linear's.

    A bare `x * self.gain` gives fp32, which is right but slower from there on; `self.gain.to(x.dtype)` avoids that.
    """
    if dtype == torch.float32 or device.type == "meta":
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)


def matmul_flops(weight: Tensor) -> int:
    """For one token: 2 a weight in each of the output, the input's gradient and, if it trains, its own gradient."""
    return (6 if weight.requires_grad else 4) * weight.numel()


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
    """Examples differ in length. Every layer but attention takes their tokens as one sequence, without the padding."""

    token_indices: Tensor  # (tokens,): where each packed token stands in the padded (examples, time), flattened
    inverse: Tensor  # (examples, time): the packed token of each place. Padding gets any, as no real token sees it

    @staticmethod
    def of(token_indices: Tensor, examples: int, time: int) -> "Packing":
        places = torch.arange(examples * time, device=token_indices.device)
        inverse = torch.searchsorted(token_indices, places).clamp(max=len(token_indices) - 1)
        return Packing(token_indices, inverse.view(examples, time))

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.token_indices)[None]  # (1, tokens, ...)

    def unpack(self, x: Tensor) -> Tensor:
        return x[0].index_select(0, self.inverse.flatten()).unflatten(0, self.inverse.shape)  # (examples, time, ...)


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
        """The global model's config and the local model's."""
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
    """A global model reads patches of bytes. From its output, a small local model predicts each next patch's bytes."""

    def __init__(
        self, config: MegabyteConfig, compute_dtype: torch.dtype = torch.float32, init: Init = DEFAULT_INIT
    ) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype = compute_dtype
        outer, inner = config.levels()
        self.global_embed = embedding(config.vocab_size, config.dim)
        self.position_embed = embedding(config.max_seq_len, config.dim, std=0)
        self.local_embed = embedding(config.vocab_size, config.local_dim)
        self.global_pad = nn.Parameter(init.hidden_std(outer.dim) * torch.randn(outer.dim))  # before the first patch
        self.local_pad = nn.Parameter(init.hidden_std(inner.dim) * torch.randn(inner.dim))  # before each first byte
        self.global_model = Transformer(outer, init)
        self.local_model = Transformer(inner, init)
        self.slice_proj = Linear(config.dim, config.local_dim, std=init.hidden_std(config.dim))

    def forward(self, tokens: Tensor, cache: PatchCache | None = None) -> Tensor:
        return self.logits(self.hidden(tokens, cache), self.head_weight)

    def hidden(self, tokens: Tensor, cache: PatchCache | None = None, packing: Packing | None = None) -> Tensor:
        """As for Llama: the result at t is about byte t + 1."""
        assert packing is None, "an example must start on the edge of a patch"
        with mixed_precision(tokens.device, self.compute_dtype):
            if cache:
                return self.extend(tokens, cache)
            slices = self.global_slices(tokens)
            hidden = self.local_hidden(self.local_inputs(tokens, slices))  # at t, about byte t
        return hidden[:, 1 : tokens.shape[1] + 1]

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return linear(hidden, weight)

    def global_slices(self, tokens: Tensor, start: int = 0, cache: KVCache | None = None) -> Tensor:
        """The global model's output for each patch, in a slice for each byte of the next: (batch, bytes, local_dim).

        It reads the whole patches from byte `start` on.
        """
        size = self.config.patch_size
        end = tokens.shape[1] // size * size
        text_start = 0 if cache is None else cache.padding * size  # (batch, 1): short prompts are padded on the left
        positions = torch.arange(start, end, device=tokens.device) - text_start
        x = self.global_embed(tokens[:, start:end]) + self.position_embed(positions.clamp(min=0))
        x = x.unflatten(1, (-1, size)).flatten(2)  # (batch, patches, patch_size · dim)
        # Each patch's output predicts the patch after it. Nothing comes before a text's first, so global_pad does.
        if cache is None or cache.length == 0:
            x = F.pad(x, (0, 0, 1, 0))  # a slot for it
        predicted = end - size * torch.arange(x.shape[1], device=x.device).flip(0)  # the first byte of each such patch
        x = torch.where((predicted == text_start)[..., None], self.global_pad, x).to(self.compute_dtype)
        slices = self.global_model.transform(x, cache).reshape(len(x), -1, self.config.dim)
        return self.slice_proj(slices)

    def local_inputs(self, tokens: Tensor, slices: Tensor) -> Tensor:
        """Each byte's slice, plus the byte before it in its patch: (batch, patches, patch_size, local_dim)."""
        size = self.config.patch_size
        shifted = F.pad(tokens, (1, size - 1 - tokens.shape[1] % size))  # by one byte, and filled up to whole patches
        before = self.local_embed(shifted).unflatten(1, (-1, size))
        is_first = torch.arange(size, device=tokens.device)[:, None] == 0
        return torch.where(is_first, self.local_pad, before).to(self.compute_dtype) + slices.view(before.shape)

    def local_hidden(self, x: Tensor) -> Tensor:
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
        unseen = x[:, -1, cached : tokens.shape[1] % size + 1]  # of the patch that is open now
        hidden = self.local_model.transform(unseen, cache.local_cache)
        if hidden.shape[1] < new.shape[1]:  # a prompt, which reaches back into closed patches
            hidden = torch.cat([self.local_hidden(x[:, :-1]), hidden], dim=1)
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


# Either model, by its config.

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


def build(config: ModelConfig, compute_dtype: torch.dtype = torch.float32, init: Init = DEFAULT_INIT) -> Model:
    if isinstance(config, LlamaConfig):
        return Llama(config, compute_dtype, init)
    return Megabyte(config, compute_dtype, init)


def init_weights(model: Model, seed: int | None = None) -> None:
    """Give a model the weights of a new one. By default, torch draws the seed."""
    seed = int(torch.randint(2**31, ())) if seed is None else seed
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        model.load_state_dict(build(model.config).state_dict())


def blocks_of(model: nn.Module) -> list[Block]:
    return [module for module in model.modules() if isinstance(module, Block)]


# The attention kernel. It changes speed, memory and rounding, and no formula.


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """As softmax_attention, by a kernel that never holds all the scores, such as flash attention (arXiv 2205.14135)."""
    batch, heads, time, head_dim = q.shape
    is_gpu = not q.is_cpu
    if is_gpu and k.shape[2] <= 32:  # flash attention pads each sequence to 128, and MEGABYTE's patches are short
        return softmax_attention(q, k, v, mask)
    if mask is not None and time == 1:
        # In decoding, the heads that share a KV head pose as a short sequence, so that the cache is read once.
        q = q.reshape(batch, k.shape[1], -1, head_dim)
    elif is_gpu and heads > k.shape[1] and (mask is not None or q.dtype == torch.float32):
        # Flash attention takes no mask and no fp32. The memory-efficient kernel does, but cannot share KV heads.
        k = k.repeat_interleave(heads // k.shape[1], dim=1)
        v = v.repeat_interleave(heads // v.shape[1], dim=1)
    kernels: AbstractContextManager[object] = nullcontext()
    if is_gpu and mask is not None:  # with a mask, cuDNN can give wrong results (pytorch#196678, pytorch#193893)
        kernels = sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    with kernels:
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return y.reshape(batch, heads, time, head_dim)
