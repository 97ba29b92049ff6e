"""The one packed form, which csrc/kernels/packed_matrix.h defines, and what is stored in it."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard._torch.operators import codes_per_byte

CODES = "int8", "float8", "int4", "nf4", "e2m1", "bnb_fp4"
PARTS = "codes", "scales", "zeros", "order"
_STEP = 32  # the quick kernels need rows of a multiple of this

Box = tuple[slice, ...]  # of a matrix or a batch. Its columns are whole groups.


@dataclasses.dataclass(frozen=True)
class Packing:
    code: int  # its place in CODES
    group: int
    scale_dtype: torch.dtype
    has_zeros: bool = False

    @staticmethod
    def of(code: str, group: int, scale_dtype: torch.dtype, has_zeros: bool = False) -> "Packing":
        return Packing(CODES.index(code), group, scale_dtype, has_zeros)

    @property
    def per_byte(self) -> int:
        return codes_per_byte(self.code)

    @property
    def bits_dtype(self) -> torch.dtype:
        """Scales are kept as integers, so that a cast of the model leaves them alone."""
        return torch.int32 if self.scale_dtype == torch.float32 else torch.int16

    def groups_in(self, columns: slice) -> slice:
        return slice(columns.start // self.group, -(-columns.stop // self.group))

    def unit(self, width: int) -> int:
        """The columns that stay on one rank."""
        return self.group if self.group < width else _STEP

    def groups_held(self, columns: int, width: int) -> int:
        """Where a whole row is one group, even a rank without columns has its scale."""
        return 1 if self.group >= width else -(-columns // self.group)

    def nbytes(self, shape: tuple[int, ...], width: int) -> int:
        """Of a piece of this shape, from rows of this width."""
        for_a_group = self.scale_dtype.itemsize + self.has_zeros
        groups = self.groups_held(shape[-1], width)
        return math.prod(shape[:-1]) * (shape[-1] // self.per_byte + groups * for_a_group)


class Parts(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """A quantized weight of (..., outputs, inputs), of which nothing has been read yet."""

    name: str
    shape: tuple[int, ...]
    packing: Packing
    read: Callable[[Box], Parts]
    # With activation order: the input that each column multiplies. The columns are sorted by group.
    order: Tensor | None = None


def nibbles_of(packed: Tensor) -> Tensor:
    """The 4-bit numbers along the last dimension, the low half of each byte first."""
    pairs = bytes_of(packed)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def bytes_of(x: Tensor) -> Tensor:
    return x.flatten().contiguous().view(torch.uint8).view(*x.shape[:-1], x.shape[-1] * x.itemsize)


def from_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def in_input_order(weight: Tensor, order: Tensor | None) -> Tensor:
    """Puts back the columns that activation order has sorted by group."""
    if order is None:
        return weight
    return weight.gather(-1, order.argsort()[..., None, :].expand(weight.shape))


def unpacked(parts: Parts, packing: Packing) -> Tensor:
    scales = parts.scales.contiguous().view(packing.bits_dtype)
    form = packing.code, packing.group, packing.scale_dtype
    return torch.ops.anyshard.unpack(parts.codes, scales, parts.zeros, *form, torch.float32)  # type: ignore[no-any-return]
