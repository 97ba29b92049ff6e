"""GPTQ, whose words hold neighbouring inputs."""

import re
from collections.abc import Iterator

import torch

from anyshard.models._quantized.formats.checkpoint import (
    FLOATS,
    Checkpoint,
    Config,
    ceil_div,
    group_size,
    require,
    weight_text,
)
from anyshard.models._quantized.formats.words import centred, codes_in, numbers_in, order_in
from anyshard.models._quantized.packing import Box, Matrix, Packing, Parts


def matrices(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    version = require(
        config, "checkpoint_format", ["gptq", "gptq_v2"], config.get("format", "gptq")
    )
    require(config, "pack_dtype", ["int32"], "int32")
    require(config, "is_marlin_format", [False], False)
    for name in checkpoint.prefixes(".qweight"):
        own = config | _overrides(config, name)
        yield _matrix(checkpoint, name, own, has_offset=version == "gptq")


def _overrides(config: Config, name: str) -> Config:
    """GPTQModel's `dynamic` gives some layers settings of their own."""
    for pattern, settings in (config.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("+:").removeprefix("-:"), name):
            return settings or {}
    return {}


def _matrix(checkpoint: Checkpoint, name: str, config: Config, has_offset: bool) -> Matrix:
    bits = require(config, "bits", [4, 8])
    words = checkpoint.take(f"{name}.qweight", [torch.int32], [None, None])
    shape = rows, width = words.shape[1], words.shape[0] * 32 // bits
    group = group_size(config.get("group_size"), width)
    groups, why = ceil_div(width, group), weight_text(shape, group)
    scales = checkpoint.take(f"{name}.scales", FLOATS, [groups, rows], why)
    zeros = checkpoint.take(
        f"{name}.qzeros", [torch.int32], [groups, ceil_div(rows * bits, 32)], why
    )
    if config.get("desc_act") and not config.get("static_groups") and groups > 1:
        checkpoint.expect(f"{name}.g_idx")
    order = order_in(checkpoint, f"{name}.g_idx", width, group)
    packing = Packing.of(f"int{bits}", group, scales.dtype, has_zeros=True)
    # The first version stores each zero less 1.
    offset = has_offset * (0x11111111 if bits == 4 else 0x01010101)

    def read(box: Box) -> Parts:
        own, span = box[0], packing.groups_in(box[1])
        return Parts(
            codes_in(lambda at: words.mapped()[at, own].t(), bits, box[1], order),
            scales.mapped()[span, own].t(),
            centred(numbers_in(zeros.mapped()[span] + offset, bits)[:, own].t(), bits),
        )

    return Matrix(f"{name}.weight", shape, packing, read, order)
