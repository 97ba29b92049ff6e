"""embedding_bag. Where the table's rows or the indices are sharded, each rank adds up its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.moves import to_spec, whole_of
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.step import Function, Operand, Step, operands_in
from anyshard._sharded.core.tensor import ShardedTensor, sharded_in
from anyshard._sharded.rules.engine import batched, gathering, roles
from anyshard._sharded.rules.engine.indices import check_index, locator
from anyshard._sharded.rules.index.gather import prepared_table
from anyshard._vocab.lookups import padding_row


@operation
def _sums(
    table: Operand, index: Operand, factors: Operand | None, starts: Operand | None, padding: int,
    sparse: bool,
) -> Step:  # fmt: skip
    """The bags are the rows of `index`, or begin at `starts`."""
    bags = "b n" if starts is None else "n"
    operands, result = operands_in(table, index, factors), "b h" if starts is None else "bag h"
    signature = roles.parse(f"row h, {bags}, {bags} -> {result}", roles.ndims(operands))
    if starts is not None:
        operands, inputs = [*operands, starts], (*signature.inputs, ("bag",))
        signature = signature._replace(inputs=inputs, whole=("bag",))
    step = roles.step(signature._replace(in_place=sparse), operands)
    locate, of_index = locator(step.placed[0].target, 0), step.placed[1].target

    def call(table: Tensor, index: Tensor, factors: Any, starts: Any, *_: Any) -> Tensor:
        if starts is None:
            starts = torch.arange(len(index), device=index.device) * index.shape[1]
        else:
            starts = torch.searchsorted(of_index.indices(0, index.device), starts.contiguous())
        rows, first = locate(index := index.flatten())
        rows = rows - first
        kept = ((rows >= 0) & (rows < len(table)) & (index != padding)).nonzero().flatten()
        factors = None if factors is None else factors.flatten()[kept]
        if table.shape[1] == 0:  # the kernel refuses that
            nothing = F.embedding(rows[kept], table, sparse=sparse).sum()
            return (nothing if factors is None else nothing * factors.sum()).expand(len(starts), 0)
        return F.embedding_bag(
            rows[kept].long(), table, torch.searchsorted(kept, starts), mode="sum", sparse=sparse,
            per_sample_weights=factors,
        )  # fmt: skip

    return step._replace(call=call)


def _greatest_locally(rows: Tensor, counts: Tensor, starts: Tensor) -> Tensor:
    """The maximum of each bag, over the rows where `counts` is true."""
    kept = counts.flatten().nonzero().flatten()
    table = rows.flatten(0, -2)
    if rows.dim() == 3:
        starts = torch.arange(len(rows), device=rows.device) * rows.shape[1]
    return F.embedding_bag(kept, table, torch.searchsorted(kept, starts), mode="max")


@operation
def _greatest(rows: Operand, counts: Operand, starts: Operand | None) -> Step:
    notation = "b _ h, b _ -> b h | _ h, _ -> _ h"
    return batched.notated(_greatest_locally, notation, (rows, counts), (rows, counts, starts))


def _checked_starts(offsets: Tensor, count: int, has_end: bool) -> Tensor:
    _C.refuse_tracers("embedding_bag with offsets")
    bounds = torch.cat([offsets, offsets.new_full((1,), count)]) if offsets.dim() == 1 else None
    if bounds is None or offsets[:1].any() or (bounds.diff() < 0).any():
        raise RuntimeError(f"offsets must be a vector that rises from 0 to at most {count}")
    if has_end and offsets[-1:].tolist() != [count]:
        raise RuntimeError(f"with include_last_offset, the last offset must be {count}")
    return offsets[:-1] if has_end else offsets


def embedding_bag(func: Function, input: Tensor, weight: Tensor, **options: Any) -> Any:
    starts, mode, factors = options["offsets"], options["mode"], options["per_sample_weights"]
    is_valid = (
        weight.dim() == 2
        and input.dim() == (2 if starts is None else 1)
        and (starts is None or not starts.is_floating_point())
        and (mode == "sum" or (mode in ("mean", "max") and factors is None))
        and (factors is None or factors.shape == input.shape)
        and not (mode == "max" and (options["sparse"] or options["scale_grad_by_freq"]))
    )
    if not is_valid or options["scale_grad_by_freq"]:  # torch raises, or counts in its own way
        return gathering.gathered(func, input, weight, **options)
    check_index(input, len(weight))
    padding = padding_row(options["padding_idx"], len(weight))
    if starts is not None:
        starts = _checked_starts(
            whole_of(starts).long(), len(input), options["include_last_offset"]
        )
    table = prepared_table(input, weight, options)
    if not sharded_in((table, input, factors)):
        return func(input, weight, **options | {"offsets": whole_of(options["offsets"])})
    if mode == "max":  # a bag's indices must be on one rank
        if type(input) is ShardedTensor:
            input = to_spec(input, input._spec.without_cuts(input.dim() - 1))
        return _greatest(F.embedding(input, table), input != padding, starts)
    sums = _sums(table, input, factors, starts, padding, options["sparse"])
    if mode == "sum":
        return sums
    counts = input != padding
    if starts is None:
        return sums / counts.sum(1, True).clamp(min=1)
    places = torch.arange(len(input), device=starts.device)
    bags = torch.searchsorted(starts, places, right=True) - 1
    return sums / torch.zeros_like(starts).index_add(0, bags, counts.long()).clamp(min=1)[:, None]
