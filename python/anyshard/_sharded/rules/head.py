"""F.linear_cross_entropy, on the chunked head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._layout import Cut
from anyshard._private import as_pieces
from anyshard._sharded import moving, placing
from anyshard._sharded.registry import COMPOSITE, Function, rule
from anyshard._sharded.rules import losses
from anyshard._sharded.rules.lookups import within_piece
from anyshard._sharded.spec import spec_of
from anyshard._sharded.tensor import ShardedTensor, alias, label, mesh_among, spec_in
from anyshard._vocab import head, sources
from anyshard._vocab.chunks import Head
from anyshard._vocab.losses import counts_of, factors_of


def _linear_cross_entropy(
    func: Function, input: Tensor, linear_weight: Tensor, target: Tensor, *,
    linear_bias: Tensor | None = None, weight: Any = None, reduction: str = "mean",
    ignore_index: int | None = None, label_smoothing: float = 0.0, options: Any = None,
) -> Any:  # fmt: skip
    if input.dim() not in (1, 2) or linear_weight.dim() < 2:
        raise RuntimeError(
            "linear_cross_entropy expected an input of 1 or 2 dimensions and a linear_weight of 2 "
            f"or more, not {input.dim()} and {linear_weight.dim()}"
        )
    ignore_index = -100 if ignore_index is None else ignore_index
    given = [x for x in (input, linear_weight, linear_bias, target) if x is not None]
    sharded = ShardedTensor in map(type, given)
    if linear_weight.dim() > 2 or target.is_floating_point() or input.dim() == 1 or not sharded:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = F.linear(input, linear_weight.flatten(0, -2), bias)
        return F.cross_entropy(
            logits.unflatten(-1, linear_weight.shape[:-1]), target, weight, reduction=reduction,
            ignore_index=ignore_index, label_smoothing=label_smoothing,
        )  # fmt: skip

    x, table, bias = map(sources.autocast, (input, linear_weight, linear_bias))
    sources.check_head(x, table, bias)
    classes, wide = table.shape[0], torch.promote_types(x.dtype, torch.float32)
    weight = losses.checked_options(func, x, classes, weight, reduction, label_smoothing)
    target = losses.checked_target(func, (len(x), classes), target, ignore_index, reduction)
    ignored = target == ignore_index
    counted = counts_of(target, ignored, weight).to(wide)
    factors, nan = factors_of(
        counted, ignored, label_smoothing, label_smoothing / max(classes, 1), reduction
    )
    if not label_smoothing:
        weight = None
    elif weight is None:
        weight = torch.ones(classes, dtype=wide, device=x.device)
    index = target.long().masked_fill(ignored, -1)
    loss = _on_pieces(x, table, bias, index, factors, weight, reduction == "none") + nan
    return loss if torch.is_autocast_enabled(x.device.type) else loss.to(x.dtype)


def _on_pieces(
    x: Tensor, table: Tensor, bias: Tensor | None, index: Tensor, factors: head.Factors,
    weight: Tensor | None, by_row: bool,
) -> Tensor:  # fmt: skip
    mesh = mesh_among((table, x, index, bias))
    # The head stays where it is along the first mesh dimension that cuts its classes, and along
    # any other the rows decide.
    m = next(iter(spec_in(table, mesh).cutting(0)), None)
    cut = None if m is None else spec_in(table, mesh).parts[m]
    rows: list[Any] = []
    for i, parts in enumerate(zip(spec_in(x, mesh).parts, spec_in(index, mesh).parts, strict=True)):
        found = [part for part in parts if type(part) is Cut and part.dim == 0 and i != m]
        rows.append(found[0] if found else None)
    classes = [cut if i == m else None for i in range(len(rows))]
    over_rows = tuple(i for i, part in enumerate(rows) if part is not None)

    def piece(t: Any, parts: list[Any], summed: tuple[int, ...] = ()) -> Any:
        spec = spec_in(t, mesh)
        return alias(moving.place(t, spec, spec.with_parts(parts), summed))

    group = _C.Group() if m is None else mesh.groups[m]
    caller = "linear_cross_entropy", "", 0
    with as_pieces():
        held = spec_in(table, mesh).with_parts(classes)
        where, start = within_piece(piece(index, rows).unsqueeze(1), held, 0)
        if weight is not None:
            weight = weight[held.indices(0, weight.device)]
        own = Head(
            piece(x, rows, () if m is None else (m,)), piece(table, classes, over_rows),
            None if bias is None else piece(bias, classes, over_rows), where, weight,
            (start, 0.0, 1.0, False, True),
        )  # fmt: skip
        factors = piece(factors[0], rows), piece(factors[1], rows)
        if by_row:
            loss = head.terms(head.log_probs(own, group, caller), where, factors)
            return label(loss, spec_in(index, mesh).with_parts(rows))
        total = head.total(own, factors, group, caller)
        total = label(alias(total), spec_of(mesh, (), tuple(p and "sum" for p in rows)))
    return placing.reduced(total)


if hasattr(F, "linear_cross_entropy"):  # torch 2.11 has none
    rule("F.linear_cross_entropy", COMPOSITE)(_linear_cross_entropy)
