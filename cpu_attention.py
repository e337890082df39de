"""Causal attention as plain matmuls, for compiled training on a CPU. It changes only speed and rounding.

torch's CPU kernel works in tiles so small that setting up each product takes longer than computing it. A few large
products are two or three times as fast in bf16, once the compiler has fused the softmax between them.

The model does not know of this. Its call of F.scaled_dot_product_attention is replaced in the compiler's graph, and
only if it asks for plain causal attention, so a changed model gets what it asks for.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

LENGTHS = range(256, 1025)  # shorter rows gain too little to repay the compiling, and longer ones fall out of the cache
MOST_SCORES = 2**25  # in a micro-batch, since they are held at once


def causal_attention(q: Tensor, k: Tensor, v: Tensor, parts: int) -> Tensor:
    """For q of (batch, heads, time, head_dim), and k and v of (batch, kv_heads, time, head_dim).

    Each part of the queries skips the keys after it, so four parts have 5/8 of the work of one.
    """
    time = q.shape[2]
    results = []
    for i in range(parts):
        start = time * i // parts
        end = time * (i + 1) // parts
        results.append(_attend_last(q[:, :, start:end], k[:, :, :end], v[:, :, :end]))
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
def before(backend: str, parts: int) -> Callable[..., Any]:
    """A backend for torch.compile, which puts this attention into the graph, and hands that on to `backend`."""

    def compile_graph(graph: GraphModule, inputs: list[Any]) -> Any:
        for module in graph.modules():
            if isinstance(module, GraphModule):
                for node in filter(_is_plain_causal_attention, module.graph.nodes):
                    node.target = causal_attention
                    node.args = node.args[:3]
                    node.kwargs = {"parts": parts}
                module.recompile()
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return compile_graph


def _is_plain_causal_attention(node: Node) -> bool:
    is_attention = node.target is F.scaled_dot_product_attention
    return is_attention and node.args[3:] == (None,) and node.kwargs == {"is_causal": True, "enable_gqa": True}
