"""`multinomial` on a sharded dimension. A rank sends a few numbers for each sample of a row.

Each rank draws its own candidates, and gives each a wait: an exponential random number divided by
a weight. Of several waits, each is the shortest with a chance in proportion to its weight.
Waits are kept as logarithms, since that of a tiny weight would overflow.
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

# A random number for each class would take most of the time. So a draw picks a block of this many
# classes by their sum, and looks only into that.
_BLOCK = 256
_LAST = torch.finfo(torch.float64).max  # the wait of a class with no weight


def _waits(weights: Tensor) -> Tensor:
    noise = torch.empty(weights.shape, dtype=weights.dtype, device=weights.device).exponential_()
    return noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_().sub_(weights.log())


def _draw(weights: Tensor, count: int) -> Tensor:
    """Indices along the last dimension, each drawn by itself."""
    running = weights.cumsum(-1)
    marks = 1 - running.new_empty(*running.shape[:-1], count).uniform_()
    shares = (running / running[..., -1:]).nan_to_num_(1, 1, 1)  # a row of zeros gives its first
    return torch.searchsorted(shares, marks).clamp_(max=weights.shape[-1] - 1)


def _candidates(weights: Tensor, count: int, independent: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Their waits and their indices, and each row's total weight."""
    width, wide = weights.shape[-1], torch.promote_types(weights.dtype, torch.float32)
    block = _BLOCK if count * _BLOCK < width else 1
    whole, rest = weights.split([width - width % block, width % block], -1)
    sums = whole.unflatten(-1, (width // block, block)).sum(-1, dtype=wide)
    if width % block:
        sums = torch.cat([sums, rest.sum(-1, True, dtype=wide)], -1)
    sums = sums.double()
    total = sums.sum(-1, True)
    if independent:  # a sample's wait stands for all of this rank's weight
        waits, blocks = _waits(total.expand(*total.shape[:-1], count)), _draw(sums, count)
    else:  # the first classes to arrive lie in the first blocks to
        waits, blocks = _waits(sums).topk(min(count, sums.shape[-1]), largest=False)
    classes = blocks[..., None] * block + torch.arange(block, device=blocks.device)
    inside = weights.gather(-1, classes.flatten(-2).clamp(max=width - 1)).view(classes.shape)
    inside = inside.double().masked_fill(classes >= width, 0)
    if independent:
        return waits, classes.gather(-1, _draw(inside, 1))[..., 0], total
    # A block arrives with its first class. The others wait on from then, as if they had just begun.
    own = _waits(inside)
    further = own + (own.amin(-1, True) - own).expm1_().neg_().log_()
    own = torch.logaddexp(further, waits[..., None]).nan_to_num(_LAST, _LAST)
    own = own.masked_fill(classes >= width, math.inf).flatten(-2)
    waits, where = own.topk(min(count, own.shape[-1]), largest=False)
    return waits, classes.flatten(-2).gather(-1, where), total


def _check(totals: Tensor, groups: list[_C.Group]) -> None:
    """`groups` part the rows. All their ranks are to raise."""
    faults = torch.stack([~totals.isfinite().all(), (totals == 0).any()]).int()
    for group in groups:
        faults = _C.all_reduce(group, faults, "max", None, None, False)
    is_invalid, is_zero = faults.tolist()
    if is_invalid:
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
    if is_zero:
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
        # A row has its total, the waits and the indices. Float64 holds all of them exactly.
        row = weights.new_full((*weights.shape[:-1], 1 + 2 * count), math.inf, dtype=torch.float64)
        row[..., 0] = 0
        if weights.shape[-1]:
            waits, picks, total = _candidates(weights, count, independent)
            row[..., :1] = total.masked_fill(weights.amin(-1, True) < 0, math.nan)
            row[..., 1 : 1 + waits.shape[-1]] = waits
            row[..., 1 + count :][..., : waits.shape[-1]] = spec.indices(dim, row.device)[picks]
        for group in groups:
            rows = _C.all_gather(group, row[None], 0, [1] * group.size, None, None, False, False)
            row = _winners(rows, count, independent)
        _check(row[..., 0], [spec.mesh.groups[m] for m in spec.cutting(*range(dim))])
        return row[..., 1 + count :].long()

    result = spec.without_cuts(dim).dense((*input.shape[:-1], count))
    return Step(Kind.NEW, result, seeding(call, spec, input.device), placed=[at(input, spec)])


def _winners(rows: Tensor, count: int, independent: bool) -> Tensor:
    totals, waits, picks = rows.split([1, count, count], -1)
    if independent:
        waits, where = waits.min(0)
        picks = picks.gather(0, where[None])[0]
    else:
        waits, where = waits.movedim(0, -2).flatten(-2).topk(count, largest=False)
        picks = picks.movedim(0, -2).flatten(-2).gather(-1, where)
    return torch.cat([totals.sum(0), waits, picks], -1)
