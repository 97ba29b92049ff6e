"""Softmax and the losses, on the fused kernels where the classes are sharded."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._operators.callers import is_checked
from anyshard._private import as_pieces, snapshot
from anyshard._sharded import copies, engine, moving, placing
from anyshard._sharded.engine import Signature
from anyshard._sharded.registry import COMPOSITE, Function, name_of, no_rule, rule
from anyshard._sharded.rules.lookups import check_range, within_piece
from anyshard._sharded.rules.reductions import Dims, dims_of
from anyshard._sharded.spec import moved_dims, spec_of, wrap_dim
from anyshard._sharded.tensor import ShardedTensor, label, mesh_among, spec_in


def _classes_last(x: Any, dim: int) -> tuple[Any, int | None]:
    """The logits with no partial left, and the one mesh dimension that cuts their classes."""
    x = x.movedim(dim, -1)
    if type(x) is not ShardedTensor:
        return x, None
    spec = x._spec.reduced()
    cutting = spec.cutting(x.dim() - 1)
    parts = [None if m in cutting[1:] else part for m, part in enumerate(spec.parts)]
    return placing.moved(x, spec.with_parts(parts)), cutting[0] if cutting else None


def _to_keep(logits: Tensor) -> Tensor:
    """Backward reads the logits, where torch's reads its result. So a program may overwrite them."""
    return snapshot(logits) if logits.requires_grad and torch.is_grad_enabled() else logits


def _normalizer(x: ShardedTensor, m: int) -> tuple[ShardedTensor, ShardedTensor]:
    """Each row's greatest logit, and the log of the sum of exponentials after taking that off."""
    spec = x._spec
    parts = tuple(None if i == m else part for i, part in enumerate(spec.parts))
    rows = spec_of(spec.mesh, (*spec.shape[:-1], 1), moved_dims(parts, range(x.dim())))
    with as_pieces():
        shape = (*x.shape[:-1], 1)
        nothing = x.new_empty((math.prod(shape), 0), dtype=torch.int64)
        _, lse, _, _, top, log_sum, _ = _C.log_probs(
            spec.mesh.groups[m],
            _to_keep(x),
            nothing,
            None,
            (0, 0.0, 1.0, False, False),
            ("logsumexp", "", 0),
        )
        return label(top.view(shape), rows), label(
            moving.StandIn.apply(log_sum, lse).view(shape), rows
        )


def _check_floating(func: Function, x: Tensor) -> None:
    if x.dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        raise RuntimeError(f"{name_of(func)} is not implemented for {x.dtype}")


@rule("softmax log_softmax special.softmax special.log_softmax", COMPOSITE)
def _softmax(
    func: Function, input: Any, dim: int | None = None, dtype: Any = None, **_: Any
) -> Any:
    if dim is None:
        no_rule(func, "without dim")
    x, dim = input.to(dtype or input.dtype), wrap_dim(dim, input.dim())
    _check_floating(func, x)
    logarithm = "log" in name_of(func)
    if not x._spec.cutting(dim):
        every = tuple(range(x.dim()))
        with as_pieces():
            local = torch.log_softmax if logarithm else torch.softmax
            return engine.run(Signature((every,), every), [x], lambda piece: local(piece, dim))
    rows, m = _classes_last(x, dim)
    top, log_sum = _normalizer(rows, m or 0)
    result = rows - top - log_sum
    return copies.as_result((result if logarithm else result.exp()).to(x.dtype).movedim(-1, dim))


@rule("logsumexp special.logsumexp", COMPOSITE)
def _logsumexp(func: Function, input: Any, dim: Dims, keepdim: bool = False) -> Any:
    if input.is_complex():
        no_rule(func, "for complex numbers")
    x = placing.reduced(input if input.is_floating_point() else input.to(torch.get_default_dtype()))
    dims, dtype = dims_of(dim, x.dim()), x.dtype
    for d in dims:
        rows, m = _classes_last(x, d)
        if m is None:
            with as_pieces():
                signature = engine.parse("... c -> ...", (rows.dim(),))
                result: Any = engine.run(signature, [rows], lambda piece: piece.logsumexp(-1))
            result = result.unsqueeze(-1)
        else:
            top, log_sum = _normalizer(rows, m)
            result = torch.where(top.isinf(), top, top + log_sum)
        x = result.movedim(-1, d)
    return (x if keepdim else x.squeeze(dims)).to(dtype, copy=True)


def checked_options(
    func: Function, x: Tensor, classes: int, weight: Any, reduction: str, label_smoothing: float
) -> Any:
    """Gives the class weights, whole and in the loss's dtype."""
    if reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
        raise ValueError(f"invalid reduction {reduction!r} or label_smoothing {label_smoothing}")
    _check_floating(func, x)
    if weight is None:
        return None
    if weight.shape != (classes,):
        raise RuntimeError(f"weight must have shape ({classes},), not {tuple(weight.shape)}")
    weight = weight.full_tensor() if type(weight) is ShardedTensor else weight
    return weight.to(torch.promote_types(x.dtype, torch.float32))


def checked_target(
    func: Function, logits: Sequence[int], target: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    expected = (*logits[:1], *logits[2:]) if len(logits) > 1 else ()
    if len(logits) == 1 and target.shape == (1,):
        target = target.squeeze(0)
    if target.shape != expected:
        raise ValueError(
            f"{name_of(func)} expected a target of shape {expected}, not {tuple(target.shape)}"
        )
    classes = logits[min(1, len(logits) - 1)]
    # A mean communicates anyway, so every rank can learn of a target out of range.
    together = reduction == "mean" and type(target) is ShardedTensor and not target._spec.replicated
    together = together and is_checked(target)
    if together and (((target < 0) | (target >= classes)) & (target != ignore_index)).any():
        raise IndexError(f"a target is out of bounds for {classes} classes")
    check_range(target, classes, ignore_index)
    return target


def _log_probs(
    logits: Any, target: Tensor, ignore_index: int, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """log p of each target, and where `weight` is given the weighted sum of all of a row's."""
    logits, m = _classes_last(logits, min(1, logits.dim() - 1))
    mesh = mesh_among((logits, target))
    if m is not None:  # the classes stay where they are
        spec = spec_in(target, mesh)
        target = placing.moved(
            target, spec.with_parts([None if i == m else p for i, p in enumerate(spec.parts)])
        )
    with as_pieces():
        signature = engine.parse("... c, ... -> ... c", engine.ndims(logits, target))
        (piece, index), decision = engine.arrange(signature, (logits, target))
        spec, last = decision.output, piece.dim() - 1
        index = index.long().masked_fill(index == ignore_index, -1).reshape(-1, 1)
        index, start = within_piece(index, spec, last)
        if weight is not None:
            weight = weight[spec.indices(last, weight.device)]
        if m is None:
            every = piece.log_softmax(-1, dtype=torch.promote_types(piece.dtype, torch.float32))
            flat = every.reshape(len(index), piece.shape[-1])
            picked = flat.gather(1, index.clamp(min=0)).masked_fill(index < 0, 0)
            weighted = picked if weight is None else flat @ weight
        else:
            options, caller = (start, 0.0, 1.0, False, True), ("cross_entropy", "", 0)
            results = _C.log_probs(mesh.groups[m], _to_keep(piece), index, weight, options, caller)
            picked, weighted = results[0], results[3]
        parts = tuple(None if i == m else part for i, part in enumerate(spec.parts))
        rows = spec_of(mesh, spec.shape[:-1], parts)
        return label(picked.view(piece.shape[:-1]), rows), label(
            weighted.view(piece.shape[:-1]), rows
        )


@rule("F.cross_entropy F.nll_loss", COMPOSITE)
def _loss(
    func: Function, input: Tensor, target: Tensor, weight: Any = None, ignore_index: int = -100,
    reduction: str = "mean", label_smoothing: float = 0.0, **legacy: Any,
) -> Tensor:  # fmt: skip
    if any(value is not None for value in legacy.values()):
        no_rule(func, "with size_average or reduce")
    _check_floating(func, input)
    dim = min(1, input.dim() - 1)
    classes, wide = input.shape[dim], torch.promote_types(input.dtype, torch.float32)
    weight = checked_options(func, input, classes, weight, reduction, label_smoothing)
    if type(input) is not ShardedTensor and type(target) is not ShardedTensor:
        options = {"ignore_index": ignore_index, "reduction": reduction}
        options |= {"label_smoothing": label_smoothing} if label_smoothing else {}
        return func(input, target, weight.to(input.dtype), **options)  # type: ignore[no-any-return]

    if target.is_floating_point():
        if target.shape != input.shape or name_of(func) == "nll_loss":
            raise RuntimeError(f"{name_of(func)} expected class indices, but got {target.dtype}")
        terms = input.log_softmax(dim) * (
            target * (1 - label_smoothing) + label_smoothing / max(classes, 1)
        )
        terms = terms.movedim(dim, -1)
        loss = -(terms if weight is None else terms * weight).sum(-1)
        counted = torch.full_like(loss, classes > 0)  # as in torch, the mean over no classes is NaN
    else:
        target = checked_target(func, input.shape, target, ignore_index, reduction)
        ignored = target == ignore_index
        safe = target.masked_fill(ignored, 0)
        if name_of(func) == "nll_loss":
            picked = input.gather(dim, safe.unsqueeze(dim)).squeeze(dim).masked_fill(ignored, 0)
        else:
            spread = None
            if label_smoothing:
                spread = (
                    torch.ones(classes, dtype=wide, device=input.device)
                    if weight is None
                    else weight
                )
            picked, weighted = _log_probs(input, target, ignore_index, spread)
        loss, counted = -picked, ~ignored
        if weight is not None:
            counted = weight[safe].masked_fill(ignored, 0)
            loss = loss * counted
        if label_smoothing:
            loss = loss * (1 - label_smoothing) - weighted.masked_fill(ignored, 0) * (
                label_smoothing / max(classes, 1)
            )
    if reduction != "none":
        loss = loss.sum() if reduction == "sum" else loss.sum() / counted.sum()
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)


@rule("F.mse_loss F.l1_loss", COMPOSITE)
def _distance(
    func: Function, input: Tensor, target: Tensor, reduction: str = "mean", **others: Any
) -> Tensor:
    if reduction not in ("mean", "sum", "none") or any(x is not None for x in others.values()):
        no_rule(func, f"with reduction={reduction!r} and {others}")
    loss = (input - target).square() if name_of(func) == "mse_loss" else (input - target).abs()
    return loss if reduction == "none" else getattr(loss, reduction)()
