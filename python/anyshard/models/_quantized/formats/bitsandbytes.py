"""bitsandbytes' 4-bit codes, NF4 and FP4."""

import json
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from anyshard.models._quantized.formats.checkpoint import (
    FLOATS,
    Checkpoint,
    Config,
    ceil_div,
    over,
    weight_text,
)
from anyshard.models._quantized.packing import (
    Box,
    Matrix,
    Packing,
    Parts,
    bytes_of,
    from_nibbles,
    unpacked,
)

BNB_CODES = {"nf4": "nf4", "fp4": "bnb_fp4"}


def table_of(code: str) -> Tensor:
    codes = from_nibbles(torch.arange(16, dtype=torch.uint8, device="cpu"))[None]
    ones = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    return unpacked(Parts(codes, ones), Packing.of(code, 16, torch.float32))[0]


def matrices(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    if not config.get("load_in_4bit"):
        raise ValueError("this checkpoint is quantized with bitsandbytes' LLM.int8, not in 4 bits")
    for kind in BNB_CODES:
        for key in checkpoint.prefixes(f".quant_state.bitsandbytes__{kind}"):
            yield _matrix(checkpoint, key, kind)


def _matrix(checkpoint: Checkpoint, key: str, kind: str) -> Matrix:
    """Its blocks run through the flattened weight, so a group is what a block and a row share."""
    text = checkpoint.take(f"{key}.quant_state.bitsandbytes__{kind}", [torch.uint8], [None])
    state = json.loads(text.mapped().numpy().tobytes())
    shape, block, nested = tuple(state["shape"]), state["blocksize"], state.get("nested_blocksize")
    weight, count, why = checkpoint.take(key), math.prod(shape), weight_text(shape, block)
    if len(shape) != 2 or shape[1] % 2 or 2 * weight.nbytes != count:
        raise ValueError(f"{key} has {weight.nbytes} bytes, which are not the even rows of {shape}")
    table = checkpoint.take(f"{key}.quant_map", FLOATS, [16]).mapped()
    if not torch.allclose(table.float(), table_of(BNB_CODES[kind]), rtol=0, atol=1e-6):
        raise ValueError(f"{key}.quant_map does not hold the values of {kind}")
    blocks = ceil_div(count, block)
    absmax = checkpoint.take(f"{key}.absmax", [torch.uint8] if nested else FLOATS, [blocks], why)
    if nested:
        outer = checkpoint.take(f"{key}.nested_absmax", FLOATS, [ceil_div(blocks, nested)], why)
        values = checkpoint.take(f"{key}.nested_quant_map", FLOATS, [256])
    packing = Packing.of(BNB_CODES[kind], math.gcd(shape[1], block), torch.float32)

    def read(box: Box) -> Parts:
        pairs = bytes_of(weight.mapped()).view(shape[0], -1)[box[0], over(box[1], 2)]
        rows = torch.arange(box[0].start, box[0].stop, device="cpu")[:, None]
        span = packing.groups_in(box[1])
        columns = torch.arange(span.start, span.stop, device="cpu") * packing.group
        own = (rows * shape[1] + columns) // block
        scales = absmax.mapped()[own]
        if nested:  # the scales are quantized themselves
            scales = values.mapped()[scales.long()].float() * outer.mapped()[own // nested]
            scales += state["nested_offset"]
        return Parts(pairs << 4 | pairs >> 4, scales.float())

    return Matrix(key, shape, packing, read)
