"""The fake forms of the operators that csrc/autograd defines, and which of them communicate."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._torch import compiler, patches

# The second argument of each of these is its result's shape.
_COLLECTIVES = ["all_gather", "all_reduce", "reduce_scatter", "all_to_all", "scatter", "gather"]
_COLLECTIVES += ["broadcast", "split", "sum_grad", "planned_move", "halo"]


def _of_shape(x: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty(shape)


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _wide(like: Tensor, shapes: Sequence[Any]) -> tuple[Tensor, ...]:
    """Empty gradients like these tensors, in float32 or wider. None stands for one that is not
    needed."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return tuple(like.new_empty(0 if shape is None else shape, dtype=dtype) for shape in shapes)


def _standardize_gradients(x: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    needs_x, rows = rest[2], x.shape[1:2]
    of_parameters = [None if each is None else rows for each in (weight, bias)]
    return _wide(x, [x.shape if needs_x else None, *of_parameters])


def _ring_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows = query.shape[:3]
    return query.new_empty((*rows, value.shape[3])), *_wide(query, [rows])


def _ring_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    keys_need_grad, mask_needs_grad = arguments[12:14]
    pairs = zip(arguments, [True, keys_need_grad, keys_need_grad, mask_needs_grad], strict=False)
    return _wide(arguments[0], [x.shape if is_needed else None for x, is_needed in pairs])


def _log_probs(like: Tensor, index: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _wide(like, [index.shape, *[index.shape[:1]] * 6])


def _head_gradients(head: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
    return [head[0].new_empty(head[i].shape if needs[i] else 0) for i in range(3)]


def codes_per_byte(code: int) -> int:
    """As in csrc/kernels/packed_matrix.h."""
    return 2 if code >= 2 else 1


def _unpack(codes: Tensor, scales: Tensor, zeros: Any, code: int, *rest: Any) -> Tensor:
    shape = *codes.shape[:-1], codes.shape[-1] * codes_per_byte(code)
    return codes.new_empty(shape, dtype=rest[-1])


def _packed_product(x: Tensor, codes: Tensor, *rest: Any) -> Tensor:
    code, is_turned = rest[2], rest[5]
    width = codes.shape[-1] * codes_per_byte(code) if is_turned else codes.shape[-2]
    return x.new_empty((*x.shape[:-1], width))


# Each takes the operator's arguments, and gives empty results.
_LOCAL: dict[str, Callable[..., Any]] = {
    "masked_gather": lambda shard, index, *_: shard.new_empty(index.shape),
    "masked_scatter_add": lambda values, index, dim, start, shape: values.new_empty(shape),
    "masked_embedding": lambda table, index, *_: table.new_empty((*index.shape, *table.shape[1:])),
    "masked_embedding_add": lambda values, *rest: values.new_empty((rest[-1], values.shape[-1])),
    "top_indices": lambda logits, k: logits.new_empty((*logits.shape[:-1], k), dtype=torch.int64),
    "log_probs_gradient": _like_first,
    "head_gradients": lambda *head: tuple(_head_gradients(head, head[-1])),
    "kl_divergence_gradients": lambda logits, *rest: tuple(
        logits.new_empty(logits.shape if needed else 0) for needed in rest[-2:]
    ),
    "unsaid_gradient": _of_shape,
    "resample": _of_shape,
    "keyed_draws": lambda key, rows, columns, dtype, _: key.new_empty(
        (*rows.shape, *columns.shape), dtype=dtype
    ),
    "with_gradient_of": _like_first,
    "with_compared_gradient": _like_first,
    "product": lambda x, weight: x.new_empty((x.shape[0], weight.shape[0])),
    "linear_of_few": lambda x, weights: x.new_empty(
        (x.shape[0], sum(each.shape[0] for each in weights)), dtype=torch.float32
    ),
    "attention_of_one": lambda q, k, v, *_: q.new_empty((*q.shape[:3], v.shape[3])),
    "unpack": _unpack,
    "packed_linear": _packed_product,
    "packed_experts": _packed_product,
}
_COMMUNICATING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_COLLECTIVES, _of_shape),
    "checked_index": _like_first,
    "compare": lambda x, *_: x.new_empty(0),
    "standardize": lambda x, *_: (_like_first(x), *_wide(x, [x.shape[1:2]] * 3)),
    "standardize_gradients": _standardize_gradients,
    "ring_attention": _ring_attention,
    "ring_attention_gradients": _ring_gradients,
    "log_probs": _log_probs,
    "kl_divergence": lambda logits, *_: _log_probs(logits, logits)[1:6],
    "head_chunks": lambda *head: (*_log_probs(head[0], head[3]), *_head_gradients(head, head[-5])),
}

# The calls for which Inductor's code takes the function of `_C.direct`, by their arguments.
_DIRECT: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(
        ["linear_of_few", "packed_linear", "attention_of_one", "checked_index"], lambda *_: True
    ),
    "all_reduce": lambda *arguments: arguments[9] == 0,  # its phase: it has no backward
}

_library = torch.library.Library("anyshard", "FRAGMENT")


def _fake(name: str, shapes: Callable[..., Any]) -> Callable[..., Any]:
    is_ordered, is_direct = name in _COMMUNICATING, _DIRECT.get(name, lambda *_: False)
    if is_ordered:
        compiler.keep_in_order(_library, f"anyshard::{name}")

    def traced(*arguments: Any) -> Any:
        patches.lower_in_inductor(getattr(torch.ops.anyshard, name).default, is_ordered, is_direct)
        return shapes(*arguments)

    return traced if is_ordered or name in _DIRECT else shapes


for _name, _shapes in (_LOCAL | _COMMUNICATING).items():
    torch.library.register_fake(f"anyshard::{_name}", _fake(_name, _shapes), lib=_library)
patches.name_direct_calls(_C.direct)
