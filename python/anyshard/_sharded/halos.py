"""Runs a kernel on a piece and its halo. csrc/layout/halo.h has the plan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._sharded.spec import Spec, spec_of


class Halo:
    """For a tensor of `spec` under `windows`. `result` has the outputs' lengths and runs there."""

    def __init__(self, spec: Spec, windows: Sequence[_C.Window], caller: str) -> None:
        mesh, lengths = spec.mesh, {window.dim: window.outputs for window in windows}
        self._plan = _C.Halo(spec.shape, mesh.shape, spec.layout._cuts, mesh.coordinates, windows)
        self._call = tuple(self._plan.crossed), caller, f"{spec.layout} to lengths {lengths}"
        self.spec, self.dims = spec, list(lengths)
        cuts = zip(self._plan.cuts, spec.parts, strict=True)
        parts = tuple(Cut(*cut) if cut else part for cut, part in cuts)
        self.result = spec_of(mesh, tuple(lengths.get(*at) for at in enumerate(spec.shape)), parts)

    def sources(self, dim: int) -> Tensor:
        """The global index of each position of the joined tensor along `dim`."""
        return self._plan.sources(self.dims.index(dim))

    def join(self, piece: Tensor) -> _C.Joined:
        _C.check_plain(piece, "an operand")
        return self._plan.join(piece, self.spec.mesh.neighbours(*self._call))

    def apply(self, kernel: Callable[[Tensor], Any], piece: Tensor) -> Any:
        """This rank's outputs, of each tensor that `kernel` makes of the joined one."""
        if not self.dims:
            return kernel(piece)
        computed = _without_keeping(self.join(piece), kernel)
        return _C.substituted(computed, [self._plan.pick(y) for y in _C.tensors_in(computed)])


def _without_keeping(joined: _C.Joined, kernel: Callable[[Tensor], Any]) -> Any:
    """Autograd would keep the joined tensor for backward, beside the piece: twice the memory."""
    if not torch.is_grad_enabled():
        return kernel(joined.tensor)
    boxes: list[list[Any]] = []

    def pack(needed: Tensor) -> list[Any]:
        boxes.append([needed])
        return boxes[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box[0].unpack()):
        result = kernel(joined.tensor)
    # Only now, so that the user's own hooks, as for checkpointing, get what is kept instead.
    for box in boxes:
        box[0] = joined.save(box[0])
    boxes.clear()  # the graph refers to `pack`, and must be able to free each box
    return result
