"""Attention."""

import functools
from typing import Any

import torch

from anyshard import _C
from anyshard._layouts.layout import Cut, Part
from anyshard._sharded.rules import batched, gathering, roles
from anyshard._sharded.rules.moves import to_spec
from anyshard._sharded.seeds import seeding
from anyshard._sharded.spec import Ints, Spec, spec_of
from anyshard._sharded.step import Function, Kind, Operand, Step, at, composite, operands_in


def attention(
    func: Function, query: Operand, key: Operand, value: Operand, attn_mask: Any = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: Any = None, enable_gqa: bool = False,
) -> Step:  # fmt: skip
    if is_causal and attn_mask is not None:
        return composite(gathering.gathered)
    if is_causal and query.spec.cutting(query.ndim - 2):
        return composite(_with_causal_mask)
    operands = operands_in(query, key, value, attn_mask)
    specs = [x.spec for x in operands]
    grouped = enable_gqa and query.shape[-3] != key.shape[-3]
    if grouped:
        # Each query head must sit with its key head, so the group counts as a dimension of its own.
        heads, groups = query.shape[-3], key.shape[-3]
        if heads % groups or value.shape[-3] != groups:
            return composite(gathering.gathered)
        if _parts_a_group(specs[0], groups) and not any(
            s.cutting(len(s.shape) - 3) for s in specs[1:3]
        ):
            return composite(_with_a_key_for_each_head)
        specs = [_by_group(spec, heads, groups) for spec in specs]
    ndims = tuple(len(spec.shape) for spec in specs)
    signature = roles.parse("... l e, ... s e, ... s v -> ... l v", ndims[:3])
    rows, columns = 0, 1  # integers, since a mask may broadcast along them
    inputs = [(*signature.inputs[0][:-2], rows, "e"), *signature.inputs[1:]]
    inputs += [(*range(2 - n, 0), rows, columns)[-n:] if n else () for n in ndims[3:]]
    output = (*signature.output[:-2], rows, "v")
    targets, shared, result = roles.decide(
        roles.Signature(tuple(inputs), output, ("e", "s", "v", columns)), tuple(specs)
    )
    if grouped:
        targets, result = tuple(map(_by_head, targets)), _by_head(result)
    placed = [at(*each) for each in zip(operands, targets, shared, strict=True)]
    empty = batched.emptied(result)
    if grouped and len(result.shape) - 3 in empty:
        func = functools.partial(_with_one_key_head, func)
    call = batched.on_one_row(func, placed, [empty]) if empty else None
    if dropout_p:
        call = seeding(call or func, result, query.device)
    return Step(Kind.NEW, result, call, placed=placed)


def _with_causal_mask(
    func: Function, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """A piece does not know where its rows lie, but a mask does."""
    mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=key.device).tril()
    options = dict(zip(("attn_mask", "dropout_p"), args, strict=False)) | kwargs
    return func(query, key, value, **options | {"attn_mask": mask, "is_causal": False})


def _parts_a_group(query: Spec, groups: int) -> bool:
    heads = query.shape[-3]
    cuts = query.cuts_along(len(query.shape) - 3).values()
    viewed = (_C.view_cut((heads,), (0, runs), (groups, heads // groups)) for runs in cuts)
    return groups > 1 and any(isinstance(x, _C.Obstacle) or x[0] == 1 for x in viewed)


def _with_a_key_for_each_head(
    func: Function, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """Where every rank has all key heads, it picks those of its query heads, and no query moves."""
    heads = query._spec.only(query.dim() - 3)
    index = torch.arange(heads.shape[0], device=key.device) // (heads.shape[0] // key.shape[-3])
    key, value = (x.index_select(-3, to_spec(index, heads)) for x in (key, value))
    return func(query, key, value, *args, **kwargs)


def _with_one_key_head(
    func: Function, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """A rank with no query head computes a single one, though it may hold several key heads."""
    return func(query, key.narrow(-3, 0, 1), value.narrow(-3, 0, 1), *args, **kwargs)


def _by_group(spec: Spec, heads: int, groups: int) -> Spec:
    if len(spec.shape) < 3:
        return spec
    length = spec.shape[-3]
    return _regrouped(spec, 1, (groups, heads // groups) if length == heads else (length, 1))


def _by_head(spec: Spec) -> Spec:
    return _regrouped(spec, 2, (spec.shape[-4] * spec.shape[-3],)) if len(spec.shape) > 2 else spec


def _regrouped(spec: Spec, count: int, new: Ints) -> Spec:
    """With `new` in place of the `count` dimensions that come before the last two."""
    first = len(spec.shape) - 2 - count
    old = spec.shape[first:-2]
    parts: list[Part] = []
    for part, ranks in zip(spec.parts, spec.mesh.shape, strict=True):
        if type(part) is Cut and part.dim >= first + count:
            part = Cut(part.dim + len(new) - count, part.runs)
        elif type(part) is Cut and part.dim >= first:
            viewed = _C.view_cut(old, (part.dim - first, part.runs), new)
            if isinstance(viewed, _C.Obstacle):  # it parts the heads of a group, so those must move
                viewed = 0, _C.deal(new[0], ranks, 1, 1, 1, [])
            part = Cut(first + viewed[0], viewed[1])
        parts.append(part)
    return spec_of(spec.mesh, (*spec.shape[:first], *new, *spec.shape[-2:]), tuple(parts))
