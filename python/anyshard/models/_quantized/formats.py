"""Reads the published formats of quantized checkpoints as packed matrices, without changing a value.

A format takes its tensors out of a checkpoint, and gives a `Matrix` for each weight's name.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from anyshard.models._files.stored import Stored
from anyshard.models._quantized.packing import (
    Box,
    Matrix,
    Packing,
    Parts,
    bytes_of,
    from_nibbles,
    nibbles_of,
    unpacked,
)

Config = dict[str, Any]
_FLOATS = torch.float32, torch.float16, torch.bfloat16
_POWERS_OF_TWO = torch.uint8, torch.float8_e8m0fnu
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs, within their word


class Checkpoint:
    def __init__(self, tensors: dict[str, Stored]) -> None:
        self.tensors = tensors

    def prefixes(self, suffix: str) -> list[str]:
        return [key.removesuffix(suffix) for key in self.tensors if key.endswith(suffix)]

    def expect(self, key: str) -> None:
        if key not in self.tensors:
            raise ValueError(f"the quantized checkpoint lacks {key}")

    def take(self, key: str, dtypes: Any = None, shape: Any = None, why: str = "") -> Stored:
        self.expect(key)
        x = self.tensors.pop(key)
        if dtypes and x.dtype not in dtypes:
            raise ValueError(
                f"{key} is {x.dtype}, but its format has {', '.join(map(str, dtypes))}"
            )
        if shape is not None and not _fits(x.shape, shape):
            needed = ", ".join("any" if n is None else str(n) for n in shape)
            raise ValueError(
                f"{key} has shape {tuple(x.shape)}, but {why or 'it'} needs ({needed})"
            )
        return x

    def drop(self, *suffixes: str) -> None:
        for key in [key for key in self.tensors if key.endswith(suffixes)]:
            del self.tensors[key]


def _fits(shape: Any, pattern: Any) -> bool:
    return len(shape) == len(pattern) and all(
        wanted in (None, n) for n, wanted in zip(shape, pattern, strict=True)
    )


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _over(columns: slice, n: int) -> slice:
    return slice(columns.start // n, _ceil(columns.stop, n))


def _weight_text(shape: tuple[int, ...], group: Any) -> str:
    return f"a weight of {shape} in groups of {group}"


def require(config: Config, key: str, allowed: Any, default: Any = None) -> Any:
    value = config.get(key, default)
    if (value.lower() if isinstance(value, str) else value) not in list(allowed):
        choices = ", ".join(repr(each) for each in allowed if each is not None)
        raise ValueError(
            f"this checkpoint is quantized with {key}={value!a}, and anyshard reads only {choices}"
        )
    return value


def group_size(value: Any, width: int) -> int:
    if value in (None, -1):
        return width
    if type(value) is not int or value < 1 or value % 8:
        raise ValueError(
            f"group_size must be a multiple of 8, or -1 for a whole row, not {value!a}"
        )
    return min(value, width)


def _numbers_in(words: Tensor, bits: int) -> Tensor:
    return nibbles_of(words) if bits == 4 else bytes_of(words)


def _centred(numbers: Tensor, bits: int) -> Tensor:
    """Unsigned numbers, less the middle of their range."""
    return (numbers - (1 << bits - 1)).view(torch.int8)


def _codes_of(numbers: Tensor, bits: int) -> Tensor:
    return from_nibbles(numbers) if bits == 4 else numbers ^ 128


def _codes_in(words: Callable[[slice], Tensor], bits: int, columns: slice, order: Any) -> Tensor:
    """`words(span)` gives int32 of (rows, span), each with the numbers of neighbouring inputs."""
    if order is not None:
        return _codes_of(_numbers_in(words(slice(None)), bits)[:, order[columns]], bits)
    count = (columns.stop - columns.start) * bits // 8
    codes = bytes_of(words(_over(columns, 32 // bits)))[:, :count]
    return codes if bits == 4 else codes ^ 128


def _order_in(checkpoint: Checkpoint, key: str, width: int, group: int) -> Tensor | None:
    if key not in checkpoint.tensors:
        return None
    given = checkpoint.take(key, (torch.int32, torch.int64), [width]).mapped().long()
    groups, order = given.sort(stable=True)
    if not torch.equal(groups, torch.arange(width, device="cpu") // group):
        raise ValueError(f"{key} does not put {width} inputs into groups of {group}")
    return None if torch.equal(groups, given) else order


def gptq(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    version = config.get("checkpoint_format") or config.get("format") or "gptq"
    require({"format": version}, "format", ["gptq", "gptq_v2"])
    require(config, "pack_dtype", ["int32"], "int32")
    require(config, "is_marlin_format", [False], False)
    for name in checkpoint.prefixes(".qweight"):
        own = config | _overrides(config, name)
        yield _gptq(checkpoint, name, own, has_offset=version == "gptq")


def _overrides(config: Config, name: str) -> Config:
    """GPTQModel's `dynamic` gives some layers settings of their own."""
    for pattern, settings in (config.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("+:").removeprefix("-:"), name):
            return settings or {}
    return {}


def _gptq(checkpoint: Checkpoint, name: str, config: Config, has_offset: bool) -> Matrix:
    bits = require(config, "bits", [4, 8])
    words = checkpoint.take(f"{name}.qweight", [torch.int32], [None, None])
    shape = rows, width = words.shape[1], words.shape[0] * 32 // bits
    group = group_size(config.get("group_size"), width)
    groups, why = _ceil(width, group), _weight_text(shape, group)
    scales = checkpoint.take(f"{name}.scales", _FLOATS, [groups, rows], why)
    zeros = checkpoint.take(f"{name}.qzeros", [torch.int32], [groups, _ceil(rows * bits, 32)], why)
    if config.get("desc_act") and not config.get("static_groups") and groups > 1:
        checkpoint.expect(f"{name}.g_idx")
    order = _order_in(checkpoint, f"{name}.g_idx", width, group)
    packing = Packing.of(f"int{bits}", group, scales.dtype, has_zeros=True)
    # The first version stores each zero less 1.
    offset = has_offset * (0x11111111 if bits == 4 else 0x01010101)

    def read(box: Box) -> Parts:
        own, span = box[0], packing.groups_in(box[1])
        return Parts(
            _codes_in(lambda at: words.mapped()[at, own].t(), bits, box[1], order),
            scales.mapped()[span, own].t(),
            _centred(_numbers_in(zeros.mapped()[span] + offset, bits)[:, own].t(), bits),
        )

    return Matrix(f"{name}.weight", shape, packing, read, order)


def awq(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    require({"version": config.get("version") or config.get("format", "gemm")}, "version", ["gemm"])
    require(config, "bits", [4], config.get("w_bit"))
    require(config, "zero_point", [True], True)
    for key in checkpoint.prefixes(".act.scales"):
        raise ValueError(
            f"this AWQ checkpoint scales the activation {key}, which anyshard does not"
        )
    for name in checkpoint.prefixes(".qweight"):
        yield _awq(checkpoint, name, config.get("group_size", config.get("q_group_size")))


def _awq(checkpoint: Checkpoint, name: str, size: Any) -> Matrix:
    words = checkpoint.take(f"{name}.qweight", [torch.int32], [None, None])
    shape = rows, width = words.shape[1] * 8, words.shape[0]
    group = group_size(size, width)
    groups, why = _ceil(width, group), _weight_text(shape, group)
    scales = checkpoint.take(f"{name}.scales", _FLOATS, [groups, rows], why)
    zeros = checkpoint.take(f"{name}.qzeros", [torch.int32], [groups, rows // 8], why)
    packing = Packing.of("int4", group, scales.dtype, has_zeros=True)

    def read(box: Box) -> Parts:
        own, span = box[0], packing.groups_in(box[1])

        def by_output(x: Tensor) -> Tensor:
            numbers = nibbles_of(x[:, _over(own, 8)]).unflatten(1, (-1, 8))[..., _AWQ_PLACES]
            return numbers.flatten(1).narrow(1, own.start % 8, own.stop - own.start).t()

        return Parts(
            from_nibbles(by_output(words.mapped()[box[1]])),
            scales.mapped()[span, own].t(),
            _centred(by_output(zeros.mapped()[span]), 4),
        )

    return Matrix(f"{name}.weight", shape, packing, read)


def _as_floats(scales: Tensor) -> Tensor:
    if scales.dtype not in _POWERS_OF_TWO:
        return scales
    return scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return *shape[:-2], _ceil(shape[-2], block[0]), _ceil(shape[-1], block[1])


def _by_rows(grid: Tensor, box: Box, block: tuple[int, int]) -> Tensor:
    """Each row of `box` gets the entries of the blocks that it crosses."""
    rows = torch.arange(box[-2].start, box[-2].stop, device="cpu") // block[0]
    return grid[(*box[:-2], slice(None), _over(box[-1], block[1]))].index_select(-2, rows)


def _in_bytes(
    name: str, weight: Stored, scales: Stored, block: tuple[int, int], zeros: Stored | None = None
) -> Matrix:
    """A weight that is stored as int8 or float8, with a scale for each block."""
    shape, is_float = tuple(weight.shape), weight.dtype.is_floating_point
    scale_dtype = scales.dtype if scales.dtype in _FLOATS else torch.bfloat16
    packing = Packing.of("float8" if is_float else "int8", block[1], scale_dtype, zeros is not None)

    def read(box: Box) -> Parts:
        codes = weight.mapped().view(torch.uint8)[box]
        if is_float and bool((codes & 127).max() == 127):
            raise ValueError(f"{name} holds NaN")
        grids = [x.mapped().reshape(_grid(shape, block)) for x in (scales, zeros) if x is not None]
        return Parts(codes, *(_by_rows(_as_floats(x), box, block) for x in grids))

    return Matrix(name, shape, packing, read)


def _has_grid(scales: Tensor, shape: tuple[int, ...], block: tuple[int, int]) -> bool:
    grid = _grid(shape, block)
    return scales.shape == grid or (grid[-2:] == (1, 1) and scales.numel() == math.prod(grid))


def fp8(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    checkpoint.drop("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".kv_scale")
    size = config.get("weight_block_size")
    if size is not None and not (len(size) == 2 and all(type(n) is int and n > 0 for n in size)):
        raise ValueError(f"weight_block_size must be two positive numbers, not {size!a}")
    for key in [key for key, x in checkpoint.tensors.items() if x.dtype == torch.float8_e4m3fn]:
        weight = checkpoint.take(key)
        suffix = "_scale" if f"{key}_scale" in checkpoint.tensors else "_scale_inv"
        scales = checkpoint.take(key + suffix, _FLOATS + _POWERS_OF_TWO)
        shape, block = tuple(weight.shape), tuple(size or weight.shape[-2:])
        if len(shape) < 2 or not _has_grid(scales, shape, block):
            raise ValueError(
                f"{key}{suffix} has shape {tuple(scales.shape)}, which does not fit a weight of "
                f"{shape} in blocks of {block}"
            )
        yield _in_bytes(key, weight, scales, block)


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


def compressed_tensors(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    schemes = schemes_in(config)
    of_activations = ".input", ".output", ".k", ".v", ".q"
    checkpoint.drop(*(x + y for x in of_activations for y in ("_scale", "_zero_point")))
    for name in checkpoint.prefixes(".weight_packed"):
        checkpoint.expect(f"{name}.weight_scale")
    for name in checkpoint.prefixes(".weight_scale"):
        yield _compressed(checkpoint, f"{name}.weight", schemes)


def _compressed(checkpoint: Checkpoint, key: str, schemes: list[Config]) -> Matrix:
    """Its scheme is the one that its tensors' shapes fit."""
    scales = checkpoint.take(f"{key}_scale", _FLOATS)
    if is_packed := f"{key}_packed" in checkpoint.tensors:
        weight = checkpoint.take(f"{key}_packed", [torch.int32], [None, None])
        shape = tuple(checkpoint.take(f"{key}_shape", None, [2]).mapped().tolist())
        schemes = [
            x for x in schemes if weight.shape == (shape[0], _ceil(shape[1] * x["num_bits"], 32))
        ]
    else:
        weight = checkpoint.take(key, [torch.int8, torch.float8_e4m3fn], [None, None])
        shape = tuple(weight.shape)
    fitting = [each for each in schemes if _has_grid(scales, shape, block_of(each, shape))]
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
    grid = _grid(shape, block)
    is_in_words = zeros is not None and zeros.dtype == torch.int32 and is_packed
    if zeros is not None and not (
        zeros.shape == (_ceil(grid[0] * bits, 32), grid[1])
        if is_in_words
        else zeros.dtype == torch.int8 and _has_grid(zeros, shape, block)
    ):
        raise ValueError(
            f"{key}_zero_point of {tuple(zeros.shape)} and {zeros.dtype} does not fit scales of {grid}"
        )
    order = _order_in(checkpoint, f"{key}_g_idx", shape[1], block[1])
    if not is_packed and order is None:
        return _in_bytes(key, weight, scales, block, zeros)
    if not is_packed:
        raise ValueError(
            f"{key} has an activation order, which anyshard reads only for packed weights"
        )

    def read(box: Box) -> Parts:
        grids = [x.mapped() for x in (scales, zeros) if x is not None]
        if is_in_words:
            grids[1] = _centred(_numbers_in(grids[1].t(), bits).t()[: grid[0]], bits)
        codes = _codes_in(lambda at: weight.mapped()[box[0], at], bits, box[1], order)
        return Parts(codes, *(_by_rows(x.reshape(grid), box, block) for x in grids))

    packing = Packing.of(f"int{bits}", block[1], scales.dtype, zeros is not None)
    return Matrix(key, shape, packing, read, order)


def mxfp4(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    for name in checkpoint.prefixes("_blocks"):
        yield _mxfp4(checkpoint, name)


def _mxfp4(checkpoint: Checkpoint, name: str) -> Matrix:
    blocks = checkpoint.take(f"{name}_blocks", [torch.uint8], [None, None, None, 16])
    shape = *blocks.shape[:2], blocks.shape[2] * 32
    why = _weight_text(shape, 32)
    scales = checkpoint.take(f"{name}_scales", _POWERS_OF_TWO, blocks.shape[:3], why)

    def read(box: Box) -> Parts:
        own = *box[:2], _over(box[2], 32)
        return Parts(blocks.mapped()[own].flatten(2), _as_floats(scales.mapped()[own]))

    return Matrix(name, shape, Packing.of("e2m1", 32, torch.bfloat16), read)


BNB_CODES = {"nf4": "nf4", "fp4": "bnb_fp4"}


def table_of(code: str) -> Tensor:
    codes = from_nibbles(torch.arange(16, dtype=torch.uint8, device="cpu"))[None]
    ones = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    return unpacked(Parts(codes, ones), Packing.of(code, 16, torch.float32))[0]


def bitsandbytes(checkpoint: Checkpoint, config: Config) -> Iterator[Matrix]:
    if not config.get("load_in_4bit"):
        raise ValueError("this checkpoint is quantized with bitsandbytes' LLM.int8, not in 4 bits")
    for kind in BNB_CODES:
        for key in checkpoint.prefixes(f".quant_state.bitsandbytes__{kind}"):
            yield _bitsandbytes(checkpoint, key, kind)


def _bitsandbytes(checkpoint: Checkpoint, key: str, kind: str) -> Matrix:
    """Its blocks run through the flattened weight, so a group is what a block and a row share."""
    text = checkpoint.take(f"{key}.quant_state.bitsandbytes__{kind}", [torch.uint8], [None])
    state = json.loads(text.mapped().numpy().tobytes())
    shape, block, nested = tuple(state["shape"]), state["blocksize"], state.get("nested_blocksize")
    weight, count, why = checkpoint.take(key), math.prod(shape), _weight_text(shape, block)
    if len(shape) != 2 or shape[1] % 2 or 2 * weight.nbytes != count:
        raise ValueError(f"{key} has {weight.nbytes} bytes, which are not the even rows of {shape}")
    table = checkpoint.take(f"{key}.quant_map", _FLOATS, [16]).mapped()
    if not torch.allclose(table.float(), table_of(BNB_CODES[kind]), rtol=0, atol=1e-6):
        raise ValueError(f"{key}.quant_map does not hold the values of {kind}")
    blocks = _ceil(count, block)
    absmax = checkpoint.take(f"{key}.absmax", [torch.uint8] if nested else _FLOATS, [blocks], why)
    if nested:
        outer = checkpoint.take(f"{key}.nested_absmax", _FLOATS, [_ceil(blocks, nested)], why)
        values = checkpoint.take(f"{key}.nested_quant_map", _FLOATS, [256])
    packing = Packing.of(BNB_CODES[kind], math.gcd(shape[1], block), torch.float32)

    def read(box: Box) -> Parts:
        pairs = bytes_of(weight.mapped()).view(shape[0], -1)[box[0], _over(box[1], 2)]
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
