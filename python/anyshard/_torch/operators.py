"""What the compiler must know of the operators that csrc/autograd defines: their results' shapes,
and which of them communicate."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C  # noqa: F401  # it defines the operators
from anyshard._torch import compiler

COLLECTIVES = (
    "all_gather all_reduce reduce_scatter all_to_all scatter gather broadcast split sum_grad"
).split()


def _log_probs(like: Tensor, index: Tensor) -> list[Tensor]:
    dtype = torch.promote_types(like.dtype, torch.float32)
    return [like.new_empty(shape, dtype=dtype) for shape in [index.shape, *[index.shape[:1]] * 6]]


def _head_gradients(head: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
    return [head[0].new_empty(head[i].shape if needs[i] else 0) for i in range(3)]


# Each takes the operator's arguments, and gives empty results.
_LOCAL: dict[str, Callable[..., Any]] = {
    "masked_gather": lambda shard, index, *_: shard.new_empty(index.shape),
    "masked_scatter_add": lambda values, index, dim, start, shape: values.new_empty(shape),
    "masked_embedding": lambda table, index, *_: table.new_empty((*index.shape, *table.shape[1:])),
    "masked_embedding_add": lambda values, *rest: values.new_empty((rest[-1], values.shape[-1])),
    "top_indices": lambda logits, k: logits.new_empty((*logits.shape[:-1], k), dtype=torch.int64),
    "log_probs_gradient": lambda logits, *_: logits.new_empty(logits.shape),
    "head_gradients": lambda *head: tuple(_head_gradients(head, head[-1])),
    "kl_divergence_gradients": lambda logits, *rest: tuple(
        logits.new_empty(logits.shape if needed else 0) for needed in rest[-2:]
    ),
    "unsaid_gradient": lambda g, shape, _: g.new_empty(shape),
}
_COMMUNICATING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(COLLECTIVES, lambda x, shape, *_: x.new_empty(shape)),
    "checked_index": lambda index, *_: index.new_empty(index.shape),
    "log_probs": lambda logits, index, *_: tuple(_log_probs(logits, index)),
    "kl_divergence": lambda logits, *_: tuple(_log_probs(logits, logits)[1:6]),
    "head_chunks": lambda *head: (*_log_probs(head[0], head[3]), *_head_gradients(head, head[-5])),
}

_library = torch.library.Library("anyshard", "FRAGMENT")


def _in_order(name: str, shapes: Callable[..., Any]) -> Callable[..., Any]:
    compiler.keep_in_order(_library, f"anyshard::{name}")

    def traced(*arguments: Any) -> Any:
        compiler.keep_in_order_in_inductor(getattr(torch.ops.anyshard, name).default)
        return shapes(*arguments)

    return traced


for _name, _shapes in (_LOCAL | _COMMUNICATING).items():
    _shapes = _in_order(_name, _shapes) if _name in _COMMUNICATING else _shapes
    torch.library.register_fake(f"anyshard::{_name}", _shapes, lib=_library)
