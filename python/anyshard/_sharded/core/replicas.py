"""ANYSHARD_CHECK=1: compares between the ranks every operand that is taken to be replicated."""

import zlib
from collections.abc import Sequence

from torch import Tensor

from anyshard import _C
from anyshard._errors import MismatchError
from anyshard._sharded.core.mesh import Mesh
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.tensor import ShardedTensor, mesh_among, spec_in
from anyshard._torch.tensors import as_pieces


def compare(
    name: str, operands: Sequence[Tensor], mesh: Mesh | None = None, *, skip_first: bool = False
) -> None:
    """Every rank of the mesh calls this. It communicates only if some operand has replicas."""
    if mesh is None and ShardedTensor not in map(type, operands):
        return
    mesh = mesh or mesh_among(operands)
    checked, sums = [], []
    with as_pieces():
        for number, x in list(enumerate(operands, 1))[skip_first:]:
            spec = spec_in(x, mesh)
            has_replicas = any(
                p is None and n > 1 for p, n in zip(spec.parts, mesh.shape, strict=True)
            )
            if has_replicas and not x.is_meta:
                kind = "a ShardedTensor" if type(x) is ShardedTensor else "a plain tensor"
                checked.append((f"operand {number} of {name}, {kind} of shape {spec.shape},", spec))
                seed = zlib.crc32(f"{spec.shape} {x.dtype}".encode())
                sums.append(_C.checksum(x.to_dense(), seed) >> 1)
    if not checked:
        return
    group, positions = mesh.everyone
    rows = _C.share(group, sums, f"ANYSHARD_CHECK of {name}", "")
    for (what, spec), column in zip(checked, zip(*rows, strict=True), strict=True):
        _require_equal(what, spec, dict(zip(positions, column, strict=True)))


def _require_equal(what: str, spec: Spec, sums: dict[int, int]) -> None:
    first_holder: dict[tuple[int, ...], int] = {}
    for position in sorted(sums):
        other = first_holder.setdefault(spec.place_of(position), position)
        if sums[other] != sums[position]:
            raise MismatchError(
                f"{what} is taken to be replicated, but differs between ranks "
                f"{spec.mesh.ranks[other]} and {spec.mesh.ranks[position]}. Give all ranks one "
                "value with distribute, or join each rank's own with from_local and a Shard."
            )
