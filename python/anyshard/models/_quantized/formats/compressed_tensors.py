"""compressed-tensors: 4 or 8 bits in words, int8 and FP8."""

from collections.abc import Iterator

import torch

from anyshard.models._quantized.formats.blocks import by_rows, grid_of, has_grid, in_bytes
from anyshard.models._quantized.formats.checkpoint import (
    FLOATS,
    Checkpoint,
    Config,
    ceil_div,
    group_size,
    require,
)
from anyshard.models._quantized.formats.words import centred, codes_in, numbers_in, order_in
from anyshard.models._quantized.packing import Box, Matrix, Packing, Parts


def schemes_in(config: Config) -> list[Config]:
    """compressed-tensors' settings for weights."""
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("this checkpoint is compressed as sparse, which anyshard does not read")
    if config.get("transform_config"):
        raise ValueError("this checkpoint has a transform_config, which anyshard does not apply")
    kinds = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
    require(config, "format", [*kinds, "mixed-precision"])
    groups = [each for each in (config.get("config_groups") or {}).values() if each.get("weights")]
    for each in groups:
        require(each, "format", [*kinds, None])
        scheme = each["weights"]
        is_float = require(scheme, "type", ["int", "float"], "int") == "float"
        require(scheme, "num_bits", [8] if is_float else [4, 8], 8)
        require(scheme, "strategy", ["tensor", "channel", "group", "block"])
    return [{"num_bits": 8, "symmetric": True} | each["weights"] for each in groups]


def block_of(scheme: Config, shape: tuple[int, ...]) -> tuple[int, int]:
    if scheme["strategy"] == "block":
        return scheme["block_structure"][0], scheme["block_structure"][1]
    if scheme["strategy"] == "group":
        return 1, group_size(scheme.get("group_size"), shape[-1])
    return 1 if scheme["strategy"] == "channel" else shape[-2], shape[-1]


def matrices(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    schemes = schemes_in(config)
    of_activations = ".input", ".output", ".k", ".v", ".q"
    checkpoint.drop(*(x + y for x in of_activations for y in ("_scale", "_zero_point")))
    for name in checkpoint.prefixes(".weight_packed"):
        checkpoint.expect(f"{name}.weight_scale")
    for name in checkpoint.prefixes(".weight_scale"):
        yield _matrix(checkpoint, f"{name}.weight", schemes)


def _matrix(checkpoint: Checkpoint, key: str, schemes: list[Config]) -> Matrix:
    """Its scheme is the one that its tensors' shapes fit."""
    scales = checkpoint.take(f"{key}_scale", FLOATS)
    if is_packed := f"{key}_packed" in checkpoint.tensors:
        weight = checkpoint.take(f"{key}_packed", [torch.int32], [None, None])
        shape = tuple(checkpoint.take(f"{key}_shape", None, [2]).mapped().tolist())
        schemes = [
            x for x in schemes if weight.shape == (shape[0], ceil_div(shape[1] * x["num_bits"], 32))
        ]
    else:
        weight = checkpoint.take(key, [torch.int8, torch.float8_e4m3fn], [None, None])
        shape = tuple(weight.shape)
    fitting = [each for each in schemes if has_grid(scales, shape, block_of(each, shape))]
    if not fitting:
        raise ValueError(
            f"{key}_scale has shape {tuple(scales.shape)}, and the weight {shape}, stored as "
            f"{tuple(weight.shape)}. No scheme in the configuration's config_groups gives those."
        )
    bits, block = fitting[0]["num_bits"], block_of(fitting[0], shape)
    has_zeros = f"{key}_zero_point" in checkpoint.tensors or not any(
        x["symmetric"] for x in fitting
    )
    zeros = checkpoint.take(f"{key}_zero_point") if has_zeros else None
    if zeros is not None and zeros.is_floating_point():
        if zeros.mapped().float().any():
            raise ValueError(
                f"{key}_zero_point shifts a float8 weight, which anyshard does not read"
            )
        zeros = None
    grid = grid_of(shape, block)
    is_in_words = zeros is not None and zeros.dtype == torch.int32 and is_packed
    if zeros is not None and not (
        zeros.shape == (ceil_div(grid[0] * bits, 32), grid[1])
        if is_in_words
        else zeros.dtype == torch.int8 and has_grid(zeros, shape, block)
    ):
        raise ValueError(
            f"{key}_zero_point of {tuple(zeros.shape)} and {zeros.dtype} does not fit scales of {grid}"
        )
    order = order_in(checkpoint, f"{key}_g_idx", shape[1], block[1])
    if not is_packed and order is None:
        return in_bytes(key, weight, scales, block, zeros)
    if not is_packed:
        raise ValueError(
            f"{key} has an activation order, which anyshard reads only for packed weights"
        )

    def read(box: Box) -> Parts:
        grids = [x.mapped() for x in (scales, zeros) if x is not None]
        if is_in_words:
            grids[1] = centred(numbers_in(grids[1].t(), bits).t()[: grid[0]], bits)
        codes = codes_in(lambda at: weight.mapped()[box[0], at], bits, box[1], order)
        return Parts(codes, *(by_rows(x.reshape(grid), box, block) for x in grids))

    packing = Packing.of(f"int{bits}", block[1], scales.dtype, zeros is not None)
    return Matrix(key, shape, packing, read, order)
