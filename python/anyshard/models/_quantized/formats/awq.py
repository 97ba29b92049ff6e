"""AWQ's GEMM layout, whose words hold neighbouring outputs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anyshard.models._quantized.formats.checkpoint import (
    FLOATS,
    Checkpoint,
    Config,
    ceil_div,
    group_size,
    over,
    require,
    weight_text,
)
from anyshard.models._quantized.formats.words import centred
from anyshard.models._quantized.packing import Box, Matrix, Packing, Parts, from_nibbles, nibbles_of

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs, within their word


def matrices(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    require({"version": config.get("version") or config.get("format", "gemm")}, "version", ["gemm"])
    require(config, "bits", [4], config.get("w_bit"))
    require(config, "zero_point", [True], True)
    for key in checkpoint.prefixes(".act.scales"):
        raise ValueError(
            f"this AWQ checkpoint scales the activation {key}, which anyshard does not"
        )
    for name in checkpoint.prefixes(".qweight"):
        yield _matrix(checkpoint, name, config.get("group_size", config.get("q_group_size")))


def _matrix(checkpoint: Checkpoint, name: str, size: Any) -> Matrix:
    words = checkpoint.take(f"{name}.qweight", [torch.int32], [None, None])
    shape = rows, width = words.shape[1] * 8, words.shape[0]
    group = group_size(size, width)
    groups, why = ceil_div(width, group), weight_text(shape, group)
    scales = checkpoint.take(f"{name}.scales", FLOATS, [groups, rows], why)
    zeros = checkpoint.take(f"{name}.qzeros", [torch.int32], [groups, rows // 8], why)
    packing = Packing.of("int4", group, scales.dtype, has_zeros=True)

    def read(box: Box) -> Parts:
        own, span = box[0], packing.groups_in(box[1])

        def by_output(x: Tensor) -> Tensor:
            numbers: Tensor = nibbles_of(x[:, over(own, 8)]).unflatten(1, (-1, 8))[..., _AWQ_PLACES]
            return numbers.flatten(1).narrow(1, own.start % 8, own.stop - own.start).t()

        return Parts(
            from_nibbles(by_output(words.mapped()[box[1]])),
            scales.mapped()[span, own].t(),
            centred(by_output(zeros.mapped()[span]), 4),
        )

    return Matrix(f"{name}.weight", shape, packing, read)
