"""Integers that are packed in 32-bit words, and the order of activations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyshard.models._quantized.formats.checkpoint import Checkpoint, over
from anyshard.models._quantized.packing import bytes_of, from_nibbles, nibbles_of


def numbers_in(words: Tensor, bits: int) -> Tensor:
    return nibbles_of(words) if bits == 4 else bytes_of(words)


def centred(numbers: Tensor, bits: int) -> Tensor:
    """Unsigned numbers, less the middle of their range."""
    return (numbers - (1 << bits - 1)).view(torch.int8)


def _codes_of(numbers: Tensor, bits: int) -> Tensor:
    return from_nibbles(numbers) if bits == 4 else numbers ^ 128


def codes_in(words: Callable[[slice], Tensor], bits: int, columns: slice, order: Any) -> Tensor:
    """`words(span)` gives int32 of (rows, span), each with the numbers of neighbouring inputs."""
    if order is not None:
        return _codes_of(numbers_in(words(slice(None)), bits)[:, order[columns]], bits)
    count = (columns.stop - columns.start) * bits // 8
    codes = bytes_of(words(over(columns, 32 // bits)))[:, :count]
    return codes if bits == 4 else codes ^ 128


def order_in(checkpoint: Checkpoint, key: str, width: int, group: int) -> Tensor | None:
    if key not in checkpoint.tensors:
        return None
    given = checkpoint.take(key, (torch.int32, torch.int64), [width]).mapped().long()
    groups, order = given.sort(stable=True)
    if not torch.equal(groups, torch.arange(width, device="cpu") // group):
        raise ValueError(f"{key} does not put {width} inputs into groups of {group}")
    return None if torch.equal(groups, given) else order
