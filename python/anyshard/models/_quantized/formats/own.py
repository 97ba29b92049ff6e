"""The folder that `save` writes for a quantized model: its state dict, and each weight's packing in
the configuration."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.models._quantized.formats.checkpoint import (
    Checkpoint,
    Config,
    ceil_div,
    require,
    weight_text,
)
from anyshard.models._quantized.layers import packed_weights
from anyshard.models._quantized.packing import CODES, PARTS, Box, Matrix, Packing, Parts

METHOD, VERSION = "anyshard", 1
_SCALE_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def as_saved(model: nn.Module, state: dict[str, Tensor]) -> tuple[dict[str, Tensor], Config]:
    """Takes the packed weights out of `state`. Gives them as they are saved, and their configuration.

    Under a weight's own name goes an empty tensor. `from_pretrained` then refuses the folder, where
    it would leave the weight random.
    """
    saved, forms, seen = dict[str, Tensor](), dict[Any, list[str]](), set[Tensor]()
    for key, (module, name) in packed_weights(model).items():
        parts = {f"{key}_{x}": state.pop(f"{key}_{x}") for x in PARTS if f"{key}_{x}" in state}
        state.pop(f"{key.removesuffix(name)}like_weights", None)
        if (codes := getattr(module, f"{name}_codes")) not in seen and parts:  # it may be tied
            seen.add(codes)
            saved |= parts | {key: torch.empty(0, device=codes.device)}
            forms.setdefault(module.packings[name], []).append(key)
    described = [
        {
            "code": CODES[packing.code],
            "group_size": packing.group,
            "scale_dtype": str(packing.scale_dtype).removeprefix("torch."),
            "has_zeros": packing.has_zeros,
            "is_transposed": is_transposed,
            "weights": keys,
        }
        for (packing, is_transposed), keys in forms.items()
    ]
    return saved, {"quant_method": METHOD, "version": VERSION, "forms": described}


def packings_in(config: Config) -> dict[str, tuple[Packing, bool]]:
    require(config, "version", [VERSION])
    found: dict[str, tuple[Packing, bool]] = {}
    for form in config["forms"]:
        code, dtype = require(form, "code", CODES), require(form, "scale_dtype", _SCALE_DTYPES)
        if type(group := form["group_size"]) is not int or group < 1:
            raise ValueError(f"group_size must be a positive number, not {group!a}")
        packing = Packing.of(code, group, _SCALE_DTYPES[dtype], form["has_zeros"])
        found |= dict.fromkeys(form["weights"], (packing, form["is_transposed"]))
    return found


def matrices(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    for key, (packing, _) in packings_in(config).items():
        yield _matrix(checkpoint, key, packing)


def _matrix(checkpoint: Checkpoint, key: str, packing: Packing) -> Matrix:
    checkpoint.take(key)
    codes = checkpoint.take(f"{key}_codes", [torch.uint8])
    shape = *codes.shape[:-1], codes.shape[-1] * packing.per_byte
    grid = *shape[:-1], ceil_div(shape[-1], packing.group)
    why = weight_text(shape, packing.group)
    scales = checkpoint.take(f"{key}_scales", [packing.bits_dtype], grid, why)
    zeros = checkpoint.take(f"{key}_zeros", [torch.int8], grid, why) if packing.has_zeros else None
    order = None
    if f"{key}_order" in checkpoint.tensors:
        order = checkpoint.take(f"{key}_order", [torch.int64], (*shape[:-2], shape[-1])).mapped()
        if not order.sort().values.eq(torch.arange(shape[-1], device="cpu")).all():
            raise ValueError(f"{key}_order is no order of {shape[-1]} inputs")

    def read(box: Box) -> Parts:
        span = slice(box[-1].start // packing.per_byte, box[-1].stop // packing.per_byte)
        groups = *box[:-1], packing.groups_in(box[-1])
        return Parts(
            codes.mapped()[(*box[:-1], span)],
            scales.mapped()[groups].view(packing.scale_dtype),
            None if zeros is None else zeros.mapped()[groups],
        )

    return Matrix(key, shape, packing, read, order)
