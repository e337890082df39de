"""Causal attention as plain matmuls, for compiled training on a CPU. It changes only speed and rounding.

torch's CPU kernel works in tiles so small that setting up each product takes longer than computing it. A few large
products are two or three times as fast in bf16, once the compiler has fused the softmax between them.

The model does not know of this. In the runs for which it pays, the model's call of F.scaled_dot_product_attention is
replaced in the compiler's graph. If that call has a mask, or has been edited in any way, it is left alone.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F


def pays(length: int, scores: int) -> bool:
    """Shorter rows do not repay the compiling, and longer ones gain little. A micro-batch holds all its `scores`."""
    return 256 <= length <= 1024 and scores <= 2**25


def causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, slices: int) -> torch.Tensor:
    """Each slice of the queries skips the keys after it, so four slices have 5/8 of the work of one."""
    _, heads, time, head_dim = q.shape
    results = []
    for i in range(slices):
        start, end = time * i // slices, time * (i + 1) // slices
        keys, values = (x[:, :, :end].repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
        scores = (q[:, :, start:end] @ keys.mT).float() / head_dim**0.5  # (batch, heads, queries, keys)
        is_later = torch.arange(start, end)[:, None] < torch.arange(end)
        results.append(scores.masked_fill(is_later, -torch.inf).softmax(-1).to(q.dtype) @ values)
    return torch.cat(results, dim=2)


@cache  # blocks share their compiled code only if they share their backend
def wrap_backend(backend: str, slices: int) -> Any:
    """A backend for torch.compile, which puts this attention into the graph, and hands that on to `backend`."""

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        for module in (module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)):
            for node in module.graph.nodes:
                is_unmasked = node.target is F.scaled_dot_product_attention and node.args[3:] == (None,)
                if is_unmasked and node.kwargs == {"is_causal": True, "enable_gqa": True}:
                    node.target = causal_attention
                    node.args = (*node.args[:3], slices)
                    node.kwargs = {}
            module.recompile()
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return compile_graph
