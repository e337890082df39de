"""Causal attention as plain matmuls, for compiled training on a CPU. It changes only speed and rounding.

torch's CPU kernel works in tiles so small that setting up each product takes longer than computing it. A few large
products are two or three times as fast in bf16, once the compiler has fused the softmax between them.

The model does not know of this. In the runs for which it pays, the model's call of F.scaled_dot_product_attention is
replaced in the compiler's graph. If that call has a mask, or has been edited in any way, it is left alone.
"""

import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node


def pays(length: int, scores: int) -> bool:
    """Shorter rows do not repay the compiling, and longer ones gain little. A micro-batch holds all its `scores`."""
    return 256 <= length <= 1024 and scores <= 2**25


def causal_attention(q: Tensor, k: Tensor, v: Tensor, slices: int) -> Tensor:
    """For q of (batch, heads, time, head_dim), and k and v of (batch, kv_heads, time, head_dim).

    Each slice of the queries skips the keys after it, so four slices have 5/8 of the work of one.
    """
    bounds = [q.shape[2] * i // slices for i in range(slices + 1)]
    results = [_attend_last(q[:, :, start:end], k[:, :, :end], v[:, :, :end]) for start, end in pairwise(bounds)]
    return torch.cat(results, dim=2)


def _attend_last(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries belong to the last of the keys' tokens."""
    heads, queries, head_dim = q.shape[1:]
    kv_heads, keys = k.shape[1:3]
    k = k.repeat_interleave(heads // kv_heads, dim=1)
    v = v.repeat_interleave(heads // kv_heads, dim=1)
    scores = (q @ k.mT).float() / math.sqrt(head_dim)  # (batch, heads, queries, keys)
    is_later = torch.arange(keys - queries, keys)[:, None] < torch.arange(keys)
    return scores.masked_fill(is_later, -math.inf).softmax(-1).to(q.dtype) @ v


@cache  # blocks share their compiled code only if they share their backend
def wrap_backend(backend: str, slices: int) -> Callable[..., Any]:
    """A backend for torch.compile, which puts this attention into the graph, and hands that on to `backend`."""

    def compile_graph(graph: GraphModule, inputs: list[Any]) -> Any:
        for module in graph.modules():
            if isinstance(module, GraphModule):
                for node in filter(_is_plain_causal_attention, module.graph.nodes):
                    node.target = causal_attention
                    node.args = node.args[:3]
                    node.kwargs = {"slices": slices}
                module.recompile()
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return compile_graph


def _is_plain_causal_attention(node: Node) -> bool:
    is_attention = node.target is F.scaled_dot_product_attention
    return is_attention and node.args[3:] == (None,) and node.kwargs == {"is_causal": True, "enable_gqa": True}
