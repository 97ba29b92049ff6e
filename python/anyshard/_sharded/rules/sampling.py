"""`multinomial` on a sharded dimension. A rank sends a few numbers for each sample of a row.

Each rank draws its own candidates, and gives each a key: a weight divided by an exponential random
number. Of several such keys, each is the greatest with a chance in proportion to its weight.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.rules import random
from anyshard._sharded.seeds import seeding
from anyshard._sharded.step import Function, Kind, Operand, Step, at


def _race(weights: Tensor) -> Tensor:
    noise = torch.empty_like(weights).exponential_()
    return weights / noise.clamp_(min=torch.finfo(noise.dtype).tiny)


def _with_replacement(weights: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """A sample's key stands for all of this rank's weight. So one pass serves, and no noise."""
    running = weights.cumsum(-1, dtype=torch.float64)
    total = running[..., -1:]
    draws = total * (1 - total.new_empty(*total.shape[:-1], count).uniform_())
    picks = torch.searchsorted(running, draws).clamp_(max=weights.shape[-1] - 1)
    return _race(total.expand(draws.shape).contiguous()), picks, total


def _without_replacement(weights: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    wide = weights.to(torch.promote_types(weights.dtype, torch.float32))
    keys, picks = _race(wide).topk(min(count, weights.shape[-1]))
    return keys, picks, weights.sum(-1, True, dtype=torch.float64)


def _check(totals: Tensor) -> None:
    if not totals.isfinite().all():
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
    if not (totals > 0).all():
        raise RuntimeError("invalid multinomial distribution (sum of probabilities <= 0)")


def multinomial(
    func: Function, input: Operand, num_samples: int, replacement: bool = False, *,
    generator: Any = None,
) -> Step:  # fmt: skip
    spec, dim, count = input.spec.reduced(), input.ndim - 1, operator.index(num_samples)
    if not spec.cutting(*range(input.ndim)):
        return random.on_replicas(func, input, count, replacement, generator=generator)
    if input.ndim > 2 or not input.dtype.is_floating_point:
        raise RuntimeError("multinomial takes floating point weights, of 1 or 2 dimensions")
    if not 0 < count <= (input.shape[dim] * count if replacement else input.shape[dim]):
        raise RuntimeError(
            f"cannot sample {count} of {input.shape[dim]} categories "
            f"with{'' if replacement else 'out'} replacement"
        )
    groups = [input.mesh.groups[m] for m in spec.cutting(dim)]
    independent = replacement or count == 1

    def call(input: Tensor, *_: Any, **__: Any) -> Tensor:
        weights = input.detach()
        # A row has its total, the keys and the indices. Float64 holds all of them exactly.
        row = weights.new_full((*weights.shape[:-1], 1 + 2 * count), -1, dtype=torch.float64)
        row[..., 0] = 0
        if weights.shape[-1]:
            draw = _with_replacement if independent else _without_replacement
            keys, picks, total = draw(weights, count)
            row[..., :1] = total.masked_fill(weights.amin(-1, True) < 0, math.nan)
            row[..., 1 : 1 + keys.shape[-1]] = keys
            row[..., 1 + count :][..., : keys.shape[-1]] = spec.indices(dim, row.device)[picks]
        for group in groups:
            rows = _C.all_gather(group, row[None], 0, [1] * group.size, None, None, False, False)
            row = _winners(rows, count, independent)
        _check(row[..., 0])
        return row[..., 1 + count :].long()

    result = spec.without_cuts(dim).dense((*input.shape[:-1], count))
    return Step(Kind.NEW, result, seeding(call, spec, input.device), placed=[at(input, spec)])


def _winners(rows: Tensor, count: int, independent: bool) -> Tensor:
    totals, keys, picks = rows.split([1, count, count], -1)
    if independent:
        keys, where = keys.max(0)
        picks = picks.gather(0, where[None])[0]
    else:
        keys, where = keys.movedim(0, -2).flatten(-2).topk(count)
        picks = picks.movedim(0, -2).flatten(-2).gather(-1, where)
    return torch.cat([totals.sum(0), keys, picks], -1)
