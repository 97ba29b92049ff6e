"""Which inputs each output of an interpolation reads, along one dimension."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C

# How far from its position an output reads, unless it is antialiased.
REACH = {"nearest": 0, "nearest-exact": 0, "linear": 1, "bilinear": 1, "trilinear": 1}
REACH |= {"bicubic": 2, "lanczos": 3}


class Resampling(NamedTuple):
    """A sparse matrix, by ascending output and then input. Each output has an entry."""

    outputs: Tensor
    inputs: Tensor
    weights: Tensor
    centres: Tensor  # for each output, the input whose owner computes it

    def starts(self) -> Tensor:
        """Where each output's entries start, and then where the last one's end."""
        return torch.searchsorted(self.outputs, _counting(len(self.centres) + 1))

    def window(self, dim: int) -> _C.Window:
        """For each output, a range around its inputs. Neither end of those ever decreases."""
        starts = self.starts()
        begins = self.inputs[starts[:-1]].flip(0).cummin(0).values.flip(0)
        return _C.Window(
            dim, begins, self.inputs[starts[1:] - 1].cummax(0).values + 1, self.centres
        )

    def part(self, outputs: Tensor, inputs: Tensor) -> "Resampling":
        """The rows of these `outputs`, indexed by position among those and among these `inputs`."""
        own = torch.isin(self.outputs, outputs)
        rows = torch.searchsorted(outputs, self.outputs[own])
        columns = torch.searchsorted(inputs, self.inputs[own])
        return Resampling(rows, columns, self.weights[own], self.centres[outputs])

    def as_table(self, width: int) -> Tensor:
        """A row of `width` inputs for each output. One that has fewer repeats its last."""
        starts = self.starts()[:, None]
        return self.inputs[(starts[:-1] + _counting(width)).minimum(starts[1:] - 1)]


def _counting(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def of_interpolation(
    length: int, ndim: int, dtype: torch.dtype, options: dict[str, Any]
) -> Resampling:
    """Measures the weights from torch's own kernel, so that coordinates round as they do on a whole
    tensor. `options` have the size or the scale of this dimension alone.

    Interpolating 0, 1, 2... shows roughly where each output reads. Interpolating ones that are
    further apart than a window, with zeros between, then shows each weight by itself. The same with
    NaN in place of the ones shows the inputs whose weight is zero, through which NaN still spreads.
    """
    alone: dict[str, Any] = {
        name: [*[1] * (ndim - 3), options[name]]
        for name in ("size", "scale_factor")
        if options[name] is not None
    }

    def interpolated(rows: Tensor) -> Tensor:
        shape = [1, len(rows), *[1] * (ndim - 3), length]
        return F.interpolate(rows.to(dtype).view(shape), **options | alone).view(len(rows), -1)

    index = _counting(length)
    near = interpolated(index[None])[0].round().long()
    widening = max(length / len(near), 1) + 1 if options["antialias"] else 1
    reach = math.ceil(REACH[options["mode"]] * widening) + 1 + length // 2**20
    period = min(2 * reach + 1, length)
    combs = index % period == _counting(period)[:, None]
    inputs = (near - reach).clamp(0, length - period)[:, None] + _counting(period)
    weights, spread = (
        interpolated(teeth).T.gather(1, inputs % period)
        for teeth in (combs, torch.where(combs, math.nan, 0) if dtype.is_floating_point else combs)
    )
    outputs, columns = spread.nonzero(as_tuple=True)
    centres = (2 * _counting(len(near)) + 1) * length // (2 * len(near))
    return Resampling(outputs, inputs[outputs, columns], weights[outputs, columns], centres)
