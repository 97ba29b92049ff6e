"""Results whose length depends on the data. Each element stays with the rank that had its source,
so only counts move: one for each segment, a longest stretch of indices with one owner."""

from typing import Any

from anyshard import _C
from anyshard._layouts.segments import sums_by_segment
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.step import Kind, Operand, Step, at
from anyshard._sharded.core.tensor import ShardedTensor


@operation
def _segment_sums(counts: Operand, target: Spec) -> Step:
    segments = target.segments(0)
    result = target.recut(0, len(segments.lengths), segments.resized(segments.lengths.sign()))
    return Step(
        Kind.NEW, result, sums_by_segment, (segments.lengths[segments.own],), [at(counts, target)]
    )


def stretched(spec: Spec, dim: int, counts: Any) -> Spec:
    """The spec after each index along `dim` is repeated as often as the vector `counts` says."""
    _C.refuse_tracers("a sharded result whose length depends on the data")
    segments = spec.segments(dim)
    if type(counts) is ShardedTensor and not counts._spec.replicated:
        sums = _segment_sums(counts, spec.only(dim)).full_tensor()
    else:
        whole = counts.to_local() if type(counts) is ShardedTensor else counts
        sums = sums_by_segment(whole, segments.lengths)
    sums = sums.cpu()
    if (sums < 0).any():
        raise RuntimeError("repeats can not be negative")
    return spec.recut(dim, int(sums.sum()), segments.resized(sums))
