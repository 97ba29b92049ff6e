"""Which inputs each output of an interpolation or an adaptive pool reads, along one dimension."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# How far from its position an output reads, unless it is antialiased.
REACH = {"nearest": 0, "nearest-exact": 0, "linear": 1, "bilinear": 1, "trilinear": 1}
REACH |= {"bicubic": 2, "lanczos": 3}


class Taps(NamedTuple):
    """A sparse matrix, by ascending output and then input. Each output has an entry."""

    outputs: Tensor
    inputs: Tensor
    weights: Tensor
    centres: Tensor  # for each output, the input that it lies with


def _counting(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _centres(length: int, outputs: int) -> Tensor:
    return (2 * _counting(outputs) + 1) * length // (2 * outputs)


def _spelled_out(begins: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """For each index of each of these ranges: the range's number, and the index."""
    lengths = ends - begins
    which = torch.repeat_interleave(lengths)
    return which, _counting(len(which)) + (ends - lengths.cumsum(0))[which]


def of_interpolation(length: int, ndim: int, dtype: torch.dtype, options: dict[str, Any]) -> Taps:
    """Read off torch's own kernel, so that its coordinates round as they do on a whole tensor.

    `options` have the size or the scale of this dimension alone. A ramp shows about where each
    output reads. Combs whose teeth are further apart than that then show each weight by itself.
    Teeth of NaN show the weights of zero that torch multiplies by, and through which NaN spreads.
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
    centres = _centres(length, len(near))
    return Taps(outputs, inputs[outputs, columns], weights[outputs, columns], centres)


def of_adaptive_pool(length: int, outputs: int, segments: Tensor) -> list[Taps]:
    """`segments` has the lengths of the stretches with one owner.

    Where windows are wide there are two stages, so that no halo is. In the first each segment
    reduces its own part of each window, and in the second those parts meet.
    """
    begins = _counting(outputs) * length // outputs
    ends = -(-(_counting(outputs) + 1) * length // outputs)
    shares, centres = 1 / (ends - begins).double(), _centres(length, outputs)
    if len(segments) < 2 or length <= 2 * outputs:
        which, inputs = _spelled_out(begins, ends)
        return [Taps(which, inputs, shares[which], centres)]
    stops = segments.cumsum(0)
    starts = stops - segments
    segment, window = _spelled_out(
        torch.searchsorted(ends, starts, right=True), torch.searchsorted(begins, stops)
    )
    first, last = begins[window].maximum(starts[segment]), ends[window].minimum(stops[segment])
    part, inputs = _spelled_out(first, last)
    window_of, parts = window.sort(stable=True)
    has_centre = (first <= centres[window]) & (centres[window] < last)
    return [
        Taps(part, inputs, shares[window][part], first),
        Taps(window_of, parts, shares.new_ones(len(parts)), has_centre.nonzero().flatten()),
    ]
