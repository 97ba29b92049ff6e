"""`multinomial`. A rank sends a few numbers for each sample: see csrc/kernels/sampling.h."""

import operator
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.seeds import seeding
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at
from anyshard._sharded.rules.engine import gathering


def _check(totals: Tensor, groups: list[_C.Group]) -> None:
    """Raises on every rank if any row is invalid. `groups` are those that the rows are cut over."""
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
        return gathering.seeded_on_replicas(func, input, count, replacement, generator=generator)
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
        row = _C.sample_candidates(
            input.detach(), spec.indices(dim, input.device), count, independent
        )
        for group in groups:
            rows = _C.all_gather(group, row[None], 0, [1] * group.size, None, None, False, False)
            row = _C.merge_candidates(rows, independent)
        _check(row[..., 0], [spec.mesh.groups[m] for m in spec.cutting(*range(dim))])
        return row[..., 1 + count :].long()

    result = spec.without_cuts(dim).dense((*input.shape[:-1], count))
    return Step(Kind.NEW, result, seeding(call, spec, input.device), placed=[at(input, spec)])
