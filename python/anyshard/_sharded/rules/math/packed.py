"""Quantized weights, as csrc/kernels/packed.h has them. A group of weights stays on one rank."""

from typing import Any

import torch
from torch import Tensor

from anyshard._layouts.layout import Cut, Part
from anyshard._sharded.core.spec import Spec, spec_of
from anyshard._sharded.core.step import Kind, Operand, Placed, Step, at, composite, operands_in
from anyshard._torch.dispatching import Function
from anyshard._torch.operators import codes_per_byte


def _keeps_groups(cut: Cut, group: int) -> bool:
    *others, last = [n for n in cut.runs.sizes() if n] or [0]
    return all(n % group == 0 for n in others) and (cut.runs.repeat == 1 or last % group == 0)


def specs_of_parts(weight: Spec, code: int, group: int) -> tuple[Spec, Spec, Spec]:
    """`weight` without the cuts that would part a group or a byte, and the specs of its codes and of
    its scales. Where a whole row is one group, each rank has the row's scale."""
    *rows, width = weight.shape
    per_byte, groups = codes_per_byte(code), -(-width // group)
    parts: list[tuple[Part, Part, Part]] = []
    for part in weight.parts:
        if type(part) is Cut and part.dim < len(rows):
            parts.append((part, part, part))
        elif type(part) is Cut and _keeps_groups(part, group if groups > 1 else per_byte):
            of_scales = Cut(part.dim, part.runs.sliced(0, groups, group)) if groups > 1 else None
            parts.append((part, Cut(part.dim, part.runs.scaled(1, per_byte)), of_scales))
        else:
            parts.append((None, None, None))
    lengths = zip((width, width // per_byte, groups), zip(*parts, strict=True), strict=True)
    kept, codes, scales = (spec_of(weight.mesh, (*rows, n), each) for n, each in lengths)
    return kept, codes, scales


def _weight_of(codes: Operand, code: int) -> Spec:
    last, per_byte = codes.ndim - 1, codes_per_byte(code)
    parts = [
        Cut(last, p.runs.scaled(per_byte, 1)) if type(p) is Cut and p.dim == last else p
        for p in codes.spec.parts
    ]
    return spec_of(codes.mesh, (*codes.shape[:-1], codes.shape[-1] * per_byte), tuple(parts))


def _placed(weight: Spec, parts: list[Operand], code: int, group: int) -> tuple[Spec, list[Placed]]:
    weight, codes, scales = specs_of_parts(weight, code, group)
    if any(x.shape != scales.shape for x in parts[1:]):
        raise RuntimeError(
            f"a weight of {weight.shape} in groups of {group} needs scales and zeros of "
            f"{scales.shape}, not {parts[-1].shape}"
        )
    return weight, [at(parts[0], codes), *(at(x, scales) for x in parts[1:])]


def unpack(
    func: Function, codes: Operand, scales: Operand, zeros: Any, code: int, length: int, *_: Any,
    **__: Any,
) -> Step:  # fmt: skip
    parts = operands_in(codes, scales, zeros)
    weight, placed = _placed(_weight_of(codes, code), parts, code, length)
    return Step(Kind.NEW, weight, placed=placed)


def product(
    func: Function, x: Operand, codes: Operand, scales: Operand, zeros: Any, code: int, length: int,
    scale_dtype: Any, is_turned: bool, ends: Operand | None = None,
) -> Step:  # fmt: skip
    """The weight stays where it is, and the input moves."""
    weight = _weight_of(codes, code).without_cuts(*range(codes.ndim - 2))
    weight, placed = _placed(weight, operands_in(codes, scales, zeros), code, length)
    last, (kept, summed) = x.ndim - 1, (codes.ndim - 2, codes.ndim - 1)[:: -1 if is_turned else 1]
    if x.shape[-1:] != (weight.shape[summed],):
        raise RuntimeError(f"cannot multiply {x.shape} by a packed weight of {weight.shape}")
    pairs: list[tuple[Part, Part]] = []  # the input's and the result's
    for own, part in zip(x.spec.parts, weight.parts, strict=True):
        if type(part) is Cut:
            cut = Cut(last, part.runs)
            pairs.append((cut, "sum") if part.dim == summed else (None, cut))
        else:
            stays = type(own) is Cut and own.dim < last and ends is None
            pairs.append((own, own) if stays else (None, None))
    of_input, of_result = zip(*pairs, strict=True)
    result = spec_of(x.mesh, (*x.shape[:-1], weight.shape[kept]), of_result)
    if result.partial and x.dtype == torch.float16 and x.device.type == "cpu":
        return composite(_in_float32)  # since a term may overflow where the sum does not
    placed = [at(x, x.spec.with_parts(of_input), tuple(weight.cutting(kept))), *placed]
    whole = [at(each, each.spec.with_parts(x.mesh.whole)) for each in operands_in(ends)]
    return Step(Kind.NEW, result, placed=placed + whole)


def _in_float32(func: Function, x: Tensor, /, *args: Any) -> Any:
    return func(x.float(), *args).half()
