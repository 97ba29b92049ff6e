"""`quantization_config`: rounds a float weight to the nearest codes, as it is read."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.models._quantized.formats.bitsandbytes import BNB_CODES, table_of
from anyshard.models._quantized.formats.checkpoint import group_size
from anyshard.models._quantized.packing import CODES, Box, Matrix, Packing, Parts, from_nibbles

_DEFAULTS = {"bits": None, "group_size": 32, "embeddings": False, "skip": ()}


@dataclasses.dataclass(frozen=True)
class Rounding:
    code: str
    group: int
    scale_dtype: torch.dtype
    embeddings: bool = False  # the table of tokens, and the head
    skip: tuple[str, ...] = ()

    def packing(self, width: int) -> Packing:
        return Packing.of(self.code, group_size(self.group, width), self.scale_dtype)


def rounding_for(config: Any) -> Rounding:
    given = config.to_dict() if hasattr(config, "to_dict") else config
    method = given.get("quant_method") if isinstance(given, dict) else type(config).__name__
    if method == "bitsandbytes" and (given.get("load_in_4bit") or given.get("load_in_8bit")):
        skip = tuple(given.get("llm_int8_skip_modules") or ())
        if given.get("load_in_8bit"):
            return Rounding("int8", -1, torch.float32, skip=skip)
        code = BNB_CODES[given.get("bnb_4bit_quant_type", "fp4")]
        return Rounding(code, 64, torch.float32, skip=skip)
    if method is not None:
        raise ValueError(
            f"anyshard does not quantize with {getattr(method, 'value', method)!a}. As "
            'quantization_config it takes a dict such as {"bits": 8}, or a BitsAndBytesConfig. It '
            "loads checkpoints that other methods have written."
        )
    options = _DEFAULTS | given
    if (
        len(options) > len(_DEFAULTS)
        or type(options["bits"]) is not int
        or options["bits"] not in (4, 8)
    ):
        raise ValueError(
            f"quantization_config takes bits, which is 4 or 8, and {', '.join(list(_DEFAULTS)[1:])}. "
            f"It is {given!a}."
        )
    group_size(options["group_size"], 1)
    names = [options["skip"]] if isinstance(options["skip"], str) else options["skip"]
    return Rounding(
        f"int{options['bits']}", options["group_size"], torch.float16, bool(options["embeddings"]),
        tuple(names),
    )  # fmt: skip


def _rounded(values: Tensor, packing: Packing) -> Parts:
    width, code = values.shape[-1], CODES[packing.code]
    groups = F.pad(values.float(), (0, -width % packing.group)).unflatten(-1, (-1, packing.group))
    least, most = groups.aminmax(dim=-1, keepdim=True)
    extreme = torch.where(-least > most, least, most)
    # In 4 bits the extreme weight becomes -8, so that all 16 codes are used.
    scales = extreme / -8 if code == "int4" else extreme.abs() / (127 if code == "int8" else 1)
    scales = scales.to(packing.scale_dtype)
    scaled = (groups / scales.masked_fill(scales == 0, 1)).flatten(-2)[..., :width]
    if code == "int8":
        codes = scaled.round().clamp(-127, 127).to(torch.int8).view(torch.uint8)
    elif code == "int4":
        codes = from_nibbles(scaled.round().add(8).clamp(0, 15).to(torch.uint8))
    else:
        table, order = table_of(code).sort(stable=True)
        nearest = torch.bucketize(scaled.contiguous(), (table[1:] + table[:-1]) / 2)
        codes = from_nibbles(order.to(torch.uint8)[nearest])
    return Parts(codes, scales[..., 0])


def matrix_of(
    name: str, shape: tuple[int, ...], packing: Packing, values_in: Callable[[Box], Tensor]
) -> Matrix:
    """Whole groups are rounded, so the result does not depend on the ranks."""

    def read(box: Box) -> Parts:
        span = packing.groups_in(box[-1])
        first, end = span.start * packing.group, min(span.stop * packing.group, shape[-1])
        codes, scales, _ = _rounded(values_in((*box[:-1], slice(first, end))), packing)
        start, stop = ((at - first) // packing.per_byte for at in (box[-1].start, box[-1].stop))
        return Parts(codes[..., start:stop], scales)

    return Matrix(name, shape, packing, read)
