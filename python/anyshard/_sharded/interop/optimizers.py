"""The two of torch's optimizers that do more than work element by element, and need help.

Muon's products need a matrix whole, so each rank takes other matrices, and they all work at once.
LBFGS views parts of one long vector as the parameters, a scalar among them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from anyshard._layouts.layout import Cut
from anyshard._layouts.segments import held_by
from anyshard._sharded.core.executor import moving_views
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._sharded.core.moves import to_spec
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._torch import patches
from anyshard._torch.compiler import never_compile
from anyshard._torch.tensors import as_pieces


def _all_on(spec: Spec, position: int) -> Spec:
    pairs = zip(spec.layout._coordinates(position), spec.mesh.shape, strict=True)
    return spec.with_parts([Cut(0, held_by(at, spec.shape[0], ranks)) for at, ranks in pairs])


@never_compile
def _for_each_matrix(
    params: list[Any], start: Callable[[int], Any], orthogonalize: Callable[[Tensor], Tensor],
    finish: Callable[[int, Tensor], None],
) -> None:  # fmt: skip
    """In waves of like matrices, one for each rank, so a rank holds only one whole at a time."""
    specs: list[Spec] = [x._spec for x in params]
    for mesh in dict.fromkeys(spec.mesh for spec in specs):
        order = [i for i, spec in enumerate(specs) if spec.mesh is mesh]
        order.sort(key=lambda i: min(specs[i].shape) ** 2 * max(specs[i].shape))
        for first in range(0, len(order), len(mesh.ranks)):
            wave = order[first : first + len(mesh.ranks)]
            updates = [to_spec(start(i), _all_on(specs[i], at)) for at, i in enumerate(wave)]
            if mesh.position < len(wave):
                with as_pieces():
                    whole = updates[mesh.position].detach()
                    whole.copy_(orthogonalize(whole.clone()))
            for i, update in zip(wave, updates, strict=True):
                finish(i, to_spec(update, specs[i].reduced()))


on_first_mesh.append(lambda: patches.share_out_muon(ShardedTensor, _for_each_matrix))
on_first_mesh.append(lambda: patches.around_lbfgs_update(moving_views))
