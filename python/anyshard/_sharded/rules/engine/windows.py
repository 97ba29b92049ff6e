"""Windows that slide along sharded dimensions. csrc/layout/halo.h has the plan.

An output belongs to the rank that has the middle of its window. Only the halo moves: the inputs under
a rank's windows that other ranks hold.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._sharded.core.spec import Spec, spec_of
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at
from anyshard._sharded.rules.engine.empty_pieces import cropped, or_zeros
from anyshard._sharded.rules.engine.grouping import merged, regrouped
from anyshard._torch.dispatching import name_of


class Halo:
    """What a rank lacks of a tensor with `spec` to compute its `windows`. `result` is their spec."""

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
        """Runs `kernel` on the piece joined with its halo, and keeps this rank's outputs."""
        if not self.dims:
            return kernel(piece)
        computed = _without_keeping(self.join(piece), kernel)
        return _C.substituted(computed, [self._plan.pick(y) for y in _C.tensors_in(computed)])


def _without_keeping(joined: _C.Joined, kernel: Callable[[Tensor], Any]) -> Any:
    """Has autograd save the piece and its halo, and not their joined copy, which halves the memory."""
    if not torch.is_grad_enabled() or _C.is_traced():
        return kernel(joined.tensor)
    boxes: list[list[Any]] = []

    def pack(needed: Tensor) -> list[Any]:
        boxes.append([needed])
        return boxes[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box[0].unpack()):
        result = kernel(joined.tensor)
    # Saved outside the block above, so that the user's own hooks, as for checkpointing, see them.
    for box in boxes:
        box[0] = joined.save(box[0])
    boxes.clear()  # the graph refers to `pack`, and must be able to free each box
    return result


def empty_batch(x: Operand, spatial: int) -> Tensor:
    """Torch's own kernel can check its arguments on this, and give the output's lengths."""
    if x.ndim not in (spatial + 1, spatial + 2):
        raise RuntimeError(f"expected a {spatial + 1}D or {spatial + 2}D input, but got {x.shape}")
    return torch.empty(0, *x.shape[-spatial - 1 :], dtype=torch.float32, device="cpu")


def with_windows_of(halo: Halo, spec: Spec, lengths: Sequence[int]) -> Spec:
    """`spec` with these last lengths, and the outputs' runs along them."""
    for dim, length in enumerate(lengths, len(spec.shape) - len(lengths)):
        spec = spec.recut(dim, length, halo.result.cuts_along(dim))
    return spec


def over_channels(
    func: Function, x: Operand, rows: Sequence[Sequence[int]], kind: _C.WindowKind,
    kernel: Callable[[Halo, Tensor], Any], channels: int = 1,
) -> Step:  # fmt: skip
    """For a kernel that makes `channels` output channels of each input channel. `rows` have the
    output length, stride, padding and span for each spatial dimension."""
    spec, first = x.spec.reduced(), x.ndim - len(rows)
    windows = [_C.Window(kind, d, *row) for d, row in enumerate(rows, first) if spec.cutting(d)]
    halo = Halo(spec, windows, name_of(func))
    result = with_windows_of(halo, spec, [row[0] for row in rows])
    if channels > 1:
        unfolded = regrouped(result, first - 1, 1, (x.shape[first - 1], 1))
        result = merged(unfolded.recut(first, channels, {}), first - 1)
    leading, shape = [max(n, 1) for n in spec.local_shape()[:first]], result.local_shape()

    def call(piece: Tensor) -> Any:
        y = halo.apply(lambda joined: kernel(halo, joined), or_zeros(piece, leading))
        return _C.substituted(y, [cropped(each, shape) for each in _C.tensors_in(y)])

    return Step(Kind.NEW, result, call, (), [at(x, spec)])


def has_sharded_space(x: Operand, spatial: int) -> bool:
    return x.ndim > spatial and 0 not in x.shape and bool(x.spec.cutting(*range(x.ndim)[-spatial:]))
