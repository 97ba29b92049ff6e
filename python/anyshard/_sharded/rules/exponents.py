"""Running products that cannot overflow or underflow, as a mantissa and a power of two.

A rank's own product may leave the range of floats, though other ranks' factors bring the whole back.
"""

import torch
from torch import Tensor

_MOST = 2046  # twice the greatest exponent of a float64


def times_power_of_two(x: Tensor, exponents: Tensor) -> Tensor:
    """By two finite factors, so that 0 stays 0 however great the power is."""
    exponents = exponents.clamp(-_MOST, _MOST)
    first = (exponents / 2).floor()
    return x * first.exp2() * (exponents - first).exp2()


def running_product(piece: Tensor, dim: int) -> list[Tensor]:
    """Each factor is scaled, exactly, so that the product so far stays near 1."""
    exponents = piece.detach().abs().log2().nan_to_num(0, 0, 0).cumsum(dim).round()
    before = torch.cat([torch.zeros_like(exponents.sum(dim, True)), exponents], dim)
    return [times_power_of_two(piece, -before.diff(dim=dim)).cumprod(dim), exponents]
