"""Matrix products."""

import string
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from anyshard import _C
from anyshard._sharded.rules import gathering, roles, views
from anyshard._sharded.rules.roles import Signature
from anyshard._sharded.step import Function, Operand, Step, composite, operands_in


def _product(func: Function, signature: Signature, operands: Sequence[Operand]) -> Step:
    return widened(func, roles.step(signature, operands), operands)


def widened(func: Function, step: Step, operands: Sequence[Operand]) -> Step:
    """Terms overflow easily in float16, so there they are made in float32. Not on a GPU, where the
    wider product would take many times as long."""
    halves = all(x.dtype == torch.float16 and x.device.type == "cpu" for x in operands)
    if not (step.result.partial and halves) or torch.is_autocast_enabled("cpu"):
        return step

    def call(*args: Any, **kwargs: Any) -> Any:
        args = _C.substituted((args, kwargs), [x.float() for x in _C.tensors_in((args, kwargs))])
        return func(*args[0], **args[1])

    return step._replace(call=call, then=lambda terms: terms.half())


def by_roles(notation: str, parameters: str, added: str | None = None) -> Function:
    """`parameters` names the terms of `notation`. Those at the end may be left out of a call."""
    names = parameters.split()

    def rule(func: Function, *args: Any, **kwargs: Any) -> Step:
        operands = operands_in(*args, *(kwargs.get(name) for name in names[len(args) :]))
        signature = roles.parse(notation, roles.ndims(operands), added=added and names.index(added))
        return _product(func, signature, operands)

    return rule


def addmm(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
    named = (kwargs.get(name) for name in ("mat1", "batch1", "mat2", "batch2"))
    a, b = operands_in(*args, *named)[:2]
    batch = (-3,) if func in (torch.baddbmm, torch.Tensor.baddbmm) else ()
    output = (*batch, -2, -1)
    if not a.ndim == b.ndim == len(output) >= input.ndim or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"cannot multiply shapes {a.shape} and {b.shape}, and add {input.shape}")
    input.probe().expand(*a.shape[:-1], b.shape[-1])  # checks it
    inputs = output[len(output) - input.ndim :], (*batch, -2, "i"), (*batch, "i", -1)
    return _product(func, Signature(inputs, output, added=0), (input, a, b))


def matmul(func: Function, input: Operand, other: Operand) -> Step:
    a, b = (other, input) if func is torch.Tensor.__rmatmul__ else (input, other)
    left, rows = ("i", "") if a.ndim == 1 else ("... n i", "n")
    right, columns = ("i", "") if b.ndim == 1 else ("... i o", "o")
    signature = roles.parse(f"{left}, {right} -> ... {rows} {columns}", (a.ndim, b.ndim))
    return _product(func, signature, (a, b))


def grouped_mm(
    func: Function, input: Operand, mat2: Operand, offs: Operand | None = None, **options: Any
) -> Step:
    """Runs of rows, each with a matrix of its own, as tokens are for experts."""
    if (input.ndim, mat2.ndim) != (2, 3) or offs is None or any(options.values()):
        return composite(gathering.gathered)
    signature = roles.parse("t i, e i o, e -> t o", (2, 3, 1), whole=("t", "e"))
    placing = roles.step(signature, (input, mat2, offs))

    def on_pieces(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> Any:
        if all(n and n * x.itemsize % 16 == 0 for n in weights.shape[1:]):  # as the kernel demands
            return func(x, weights, offs=ends)
        *runs, rest = x.tensor_split(ends.tolist())
        products = [run @ weight for run, weight in zip(runs, weights.unbind(), strict=True)]
        return torch.cat([*products, products[0].new_zeros(len(rest), weights.shape[2])])

    return placing._replace(call=on_pieces, arguments=())


def einsum(func: Function, equation: Any, *given: Any) -> Step:
    if not isinstance(equation, str):
        return composite(gathering.gathered)
    operands = tuple(given[0]) if isinstance(given[0], list | tuple) else given
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        output = "." + "".join(sorted(c for c in string.ascii_letters if inputs.count(c) == 1))
    torch.einsum(equation, *(x.probe().float() for x in operands))  # checks it
    spelled = ", ".join(" ".join(term) for term in inputs.split(",")) + " -> " + " ".join(output)
    parsed = roles.parse(spelled.replace(".", "..."), roles.ndims(operands))

    def numbered(labels: Sequence[Hashable]) -> tuple[Hashable, ...]:  # any of them may broadcast
        return tuple(ord(x) if isinstance(x, str) else x for x in labels)

    terms, result = tuple(map(numbered, parsed.inputs)), numbered(parsed.output)
    diagonals = tuple(x for term in terms for x in term if term.count(x) > 1)
    if len(terms) == 1 and set(terms[0]) == set(result):  # torch gives a view here
        if diagonals:
            return composite(gathering.gathered)
        return views.permuted(operands[0].spec, tuple(terms[0].index(x) for x in result))
    return _product(func, Signature(terms, result, diagonals), operands)
