"""Weights with a scale for each block: FP8, and MXFP4's experts."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from anyshard.models._files.stored import Stored
from anyshard.models._quantized.formats.checkpoint import (
    FLOATS,
    POWERS_OF_TWO,
    Checkpoint,
    Config,
    ceil_div,
    over,
    weight_text,
)
from anyshard.models._quantized.packing import Box, Matrix, Packing, Parts


def as_floats(scales: Tensor) -> Tensor:
    if scales.dtype not in POWERS_OF_TWO:
        return scales
    return scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)


def grid_of(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return *shape[:-2], ceil_div(shape[-2], block[0]), ceil_div(shape[-1], block[1])


def by_rows(grid: Tensor, box: Box, block: tuple[int, int]) -> Tensor:
    """Each row of `box` gets the entries of the blocks that it crosses."""
    rows = torch.arange(box[-2].start, box[-2].stop, device="cpu") // block[0]
    return grid[(*box[:-2], slice(None), over(box[-1], block[1]))].index_select(-2, rows)


def in_bytes(
    name: str, weight: Stored, scales: Stored, block: tuple[int, int], zeros: Stored | None = None
) -> Matrix:
    """A weight that is stored as int8 or float8, with a scale for each block."""
    shape, is_float = tuple(weight.shape), weight.dtype.is_floating_point
    scale_dtype = scales.dtype if scales.dtype in FLOATS else torch.bfloat16
    packing = Packing.of("float8" if is_float else "int8", block[1], scale_dtype, zeros is not None)

    def read(box: Box) -> Parts:
        codes = weight.mapped().view(torch.uint8)[box]
        if is_float and bool((codes & 127).max() == 127):
            raise ValueError(f"{name} holds NaN")
        grids = [
            x.mapped().reshape(grid_of(shape, block)) for x in (scales, zeros) if x is not None
        ]
        return Parts(codes, *(by_rows(as_floats(x), box, block) for x in grids))

    return Matrix(name, shape, packing, read)


def has_grid(scales: Tensor, shape: tuple[int, ...], block: tuple[int, int]) -> bool:
    grid = grid_of(shape, block)
    return scales.shape == grid or (grid[-2:] == (1, 1) and scales.numel() == math.prod(grid))


def fp8(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    checkpoint.drop("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".kv_scale")
    size = config.get("weight_block_size")
    if size is not None and not (len(size) == 2 and all(type(n) is int and n > 0 for n in size)):
        raise ValueError(f"weight_block_size must be two positive numbers, not {size!a}")
    matrices = {key: x for key, x in checkpoint.tensors.items() if x.dim() > 1}
    for key in (key for key, x in matrices.items() if x.dtype == torch.float8_e4m3fn):
        weight = checkpoint.take(key)
        suffix = "_scale" if f"{key}_scale" in checkpoint.tensors else "_scale_inv"
        scales = checkpoint.take(key + suffix, FLOATS + POWERS_OF_TWO)
        shape = tuple(weight.shape)
        block = (size[0], size[1]) if size else (shape[-2], shape[-1])
        if not has_grid(scales, shape, block):
            raise ValueError(
                f"{key}{suffix} has shape {tuple(scales.shape)}, which does not fit a weight of "
                f"{shape} in blocks of {block}"
            )
        yield in_bytes(key, weight, scales, block)


def mxfp4(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    for name in checkpoint.prefixes("_blocks"):
        yield _mxfp4(checkpoint, name)


def _mxfp4(checkpoint: Checkpoint, name: str) -> Matrix:
    blocks = checkpoint.take(f"{name}_blocks", [torch.uint8], [None, None, None, 16])
    shape = *blocks.shape[:2], blocks.shape[2] * 32
    why = weight_text(shape, 32)
    scales = checkpoint.take(f"{name}_scales", POWERS_OF_TWO, blocks.shape[:3], why)

    def read(box: Box) -> Parts:
        own = *box[:2], over(box[2], 32)
        return Parts(blocks.mapped()[own].flatten(2), as_floats(scales.mapped()[own]))

    return Matrix(name, shape, Packing.of("e2m1", 32, torch.bfloat16), read)
