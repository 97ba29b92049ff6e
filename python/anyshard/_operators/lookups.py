"""The masked lookups and their adjoints, each the other's backward."""

from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._operators.library import define


def _keep_gather(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.dim, index, ctx.start = inputs[:4]
    ctx.shape = x.shape
    ctx.save_for_backward(index)


masked_gather = define(
    "masked_gather(Tensor shard, int dim, Tensor index, SymInt start) -> Tensor",
    lambda *args: _C.masked_gather(*args).contiguous(),
    lambda shard, dim, index, start: shard.new_empty(index.shape),
    lambda ctx, g: (
        masked_scatter_add(g, ctx.dim, *ctx.saved_tensors, ctx.start, ctx.shape),
        *[None] * 3,
    ),
    _keep_gather,
)

masked_scatter_add: Any = define(
    "masked_scatter_add(Tensor values, int dim, Tensor index, SymInt start, SymInt[] shape)"
    " -> Tensor",
    lambda *args: _C.masked_scatter_add(*args).contiguous(),
    lambda values, dim, index, start, shape: values.new_empty(shape),
    lambda ctx, g: (masked_gather(g, ctx.dim, *ctx.saved_tensors, ctx.start), *[None] * 4),
    _keep_gather,
)


def _keep_embedding(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    index, x, ctx.start, ctx.padding = inputs[:4]
    ctx.rows = x.shape[0]
    ctx.save_for_backward(index)


def _embedding_backward(ctx: Any, g: Tensor) -> tuple[Any, ...]:
    (index,) = ctx.saved_tensors
    return None, masked_embedding_add(index, g, ctx.start, ctx.padding, ctx.rows), None, None


def _embedding_add_backward(ctx: Any, g: Tensor) -> tuple[Any, ...]:
    (index,) = ctx.saved_tensors
    rows = masked_embedding(index, g, ctx.start, -1)
    return None, rows.masked_fill((index == ctx.padding).unsqueeze(-1), 0), None, None, None


masked_embedding = define(
    "masked_embedding(Tensor index, Tensor weight, SymInt start, SymInt padding) -> Tensor",
    lambda *args: _C.masked_embedding(*args).contiguous(),
    lambda index, weight, start, padding: weight.new_empty((*index.shape, *weight.shape[1:])),
    _embedding_backward,
    _keep_embedding,
)

masked_embedding_add = define(
    "masked_embedding_add(Tensor index, Tensor values, SymInt start, SymInt padding, SymInt rows)"
    " -> Tensor",
    lambda *args: _C.masked_embedding_add(*args).contiguous(),
    lambda index, values, start, padding, rows: values.new_empty((rows, values.shape[-1])),
    _embedding_add_backward,
    _keep_embedding,
)

top_indices = define(
    "top_indices(Tensor logits, SymInt k) -> Tensor",
    lambda logits, k: _C.top_indices(logits, k).contiguous(),
    lambda logits, k: logits.new_empty((*logits.shape[:-1], k), dtype=torch.int64),
)
