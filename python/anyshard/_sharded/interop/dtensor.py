"""To and from DTensor, on the same memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from anyshard._layouts.layout import dtensor_placement
from anyshard._sharded.core import origins
from anyshard._sharded.core.mesh import mesh_of
from anyshard._sharded.core.moves import reduced
from anyshard._sharded.core.spec import spec_for
from anyshard._sharded.core.tensor import ShardedTensor, alias
from anyshard._torch.compiler import never_compile

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@never_compile
def from_dtensor(dtensor: DTensor) -> ShardedTensor:
    """The same tensor, with no copy. DTensor's own kinds of `Partial` are reduced first."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if not isinstance(dtensor, DTensor):
        raise TypeError(f"expected a DTensor, not {type(dtensor).__name__}")

    def is_ours(placement: Any) -> bool:
        ops = ("sum",) if dtensor.requires_grad else ("sum", "avg", "max", "min")
        return not placement.is_partial() or (
            type(placement) is Partial and placement.reduce_op in ops
        )

    if not all(map(is_ours, dtensor.placements)):
        kept = [Replicate() if p.is_partial() else p for p in dtensor.placements]
        dtensor = dtensor.redistribute(placements=kept)
    spec = spec_for(mesh_of(dtensor.device_mesh), dtensor.shape, dtensor.placements)
    of_gradient = [Replicate() if p.is_partial() else p for p in dtensor.placements]
    piece = dtensor.to_local(grad_placements=of_gradient)
    if list(piece.shape) != spec.local_shape():
        raise ValueError(
            f"this DTensor's shape, {spec.shape}, gives this rank {tuple(spec.local_shape())}, but "
            f"it holds {tuple(piece.shape)}. For ragged pieces use anyshard.from_local."
        )
    spec = spec.viewed(spec.shape, spec.parts, dtensor.stride())
    piece = alias(piece.contiguous() if spec.strides is None else piece)
    return origins.adopted(piece, spec, "from_dtensor")


def to_dtensor(x: ShardedTensor) -> DTensor:
    from torch.distributed.tensor import DTensor

    spec = x._spec
    if x.requires_grad and spec.of_gradient().partial:  # DTensor has only a sum's gradient
        return to_dtensor(reduced(x))
    origin = origins.of(x)  # DTensor's own collectives will compare nothing
    origins.compare(origin, spec.mesh, origin.open_values, "to_dtensor")
    return DTensor.from_local(
        x.to_local(grad="local"),
        x.device_mesh,
        [dtensor_placement(spec.layout, m) for m in range(len(spec.parts))],
        shape=torch.Size(spec.shape),
        stride=spec.global_strides(),
    )
