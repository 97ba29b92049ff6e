"""Matrix products."""

import string
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.step import Kind, Operand, Step, calling, composite, operands_in
from anyshard._sharded.rules.engine import gathering, precision, roles
from anyshard._sharded.rules.engine.roles import Signature
from anyshard._torch.dispatching import Function


def _product(signature: Signature, operands: Sequence[Operand]) -> Step:
    return precision.for_product(roles.step(signature, operands), operands)


def by_roles(func: Function, *args: Any, notation: str, bias: Any = None, **kwargs: Any) -> Step:
    """`notation` has a term for each operand. A third one is a bias, and may be left out."""
    operands = operands_in(*args, bias)
    step = _product(roles.parse(notation, roles.ndims(operands), added=2), operands)
    return _with_copied_batches(func, step, *operands[:2]) if "..." in notation else step


def addmm(
    func: Function, input: Operand, a: Operand, b: Operand, *_: Any, has_batch: bool, **__: Any
) -> Step:
    batch = (-3,) if has_batch else ()
    output = (*batch, -2, -1)
    if not a.ndim == b.ndim == len(output) >= input.ndim or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"cannot multiply shapes {a.shape} and {b.shape}, and add {input.shape}")
    input.probe().expand(*a.shape[:-1], b.shape[-1])  # checks it
    inputs = output[len(output) - input.ndim :], (*batch, -2, "i"), (*batch, "i", -1)
    return _product(Signature(inputs, output, added=0), (input, a, b))


def matmul(func: Function, input: Operand, other: Operand) -> Step:
    a, b = (other, input) if func is torch.Tensor.__rmatmul__ else (input, other)
    left, rows = ("i", "") if a.ndim == 1 else ("... n i", "n")
    right, columns = ("i", "") if b.ndim == 1 else ("... i o", "o")
    signature = roles.parse(f"{left}, {right} -> ... {rows} {columns}", (a.ndim, b.ndim))
    return _with_copied_batches(func, _product(signature, (a, b)), a, b)


def _with_copied_batches(func: Function, step: Step, a: Operand, b: Operand) -> Step:
    copied = [x.index for x, other in ((a, b), (b, a)) if _would_be_copied(x, other)]

    def call(*args: Any, **kwargs: Any) -> Any:
        pieces = _C.tensors_in((args, kwargs))
        for index in copied:
            pieces[index] = pieces[index].clone(memory_format=torch.contiguous_format)
        args, kwargs = _C.substituted((args, kwargs), pieces)
        return func(*args, **kwargs)

    return step._replace(call=call) if copied and step.kind is Kind.NEW else step


def _would_be_copied(x: Operand, other: Operand) -> bool:
    """Whether torch would save a copy of `x`, because its batch cannot be viewed as one dimension.
    A program may then write to `x` before backward, so every piece must be copied, even a thin one."""
    if x.ndim < 3 or not (x.spec.strides and other.requires_grad and torch.is_grad_enabled()):
        return False
    probe = x.spec.probe()
    batch = probe.flatten(0, -2 if other.ndim < 3 else -3)
    return batch.untyped_storage() is not probe.untyped_storage()


def grouped_mm(
    func: Function, input: Operand, mat2: Operand, offs: Operand | None = None, **options: Any
) -> Step:
    """Multiplies each run of rows by a matrix of its own, as a mixture of experts does."""
    if (input.ndim, mat2.ndim) != (2, 3) or offs is None or any(options.values()):
        return composite(gathering.gathered)

    def on_pieces(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> Any:
        unit = 16 // x.itemsize  # the kernel demands rows of a multiple of 16 bytes
        inner, outer = (-n % unit if n else unit for n in weights.shape[1:])
        if not (inner or outer):
            return func(x, weights, offs=ends)
        if _C.is_traced():  # which cannot read `ends`
            padded = F.pad(x, (0, inner)), F.pad(weights, (0, outer, 0, inner))
            return func(*padded, offs=ends)[:, : weights.shape[2]]
        *runs, rest = x.tensor_split(ends.tolist())
        products = [run @ weight for run, weight in zip(runs, weights.unbind(), strict=True)]
        return torch.cat([*products, products[0].new_zeros(len(rest), weights.shape[2])])

    return by_groups(func, input, mat2, offs)._replace(call=on_pieces, arguments=())


def by_groups(func: Function, input: Operand, weight: Operand, offs: Operand) -> Step:
    signature = roles.parse("t i, e i o, e -> t o", (2, 3, 1), whole=("t", "e"))
    return roles.step(signature, (input, weight, offs))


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
        return calling(Tensor.permute, tuple(terms[0].index(x) for x in result))
    return _product(Signature(terms, result, diagonals), operands)


def bilinear(
    func: Function, input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None
) -> Any:
    result = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return result if bias is None else result + bias


def addbmm(
    func: Function, input: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """One product, with the batch as a part of the summed dimension."""
    if not a.dim() == b.dim() == 3 or (a.shape[0], a.shape[2]) != b.shape[:2]:
        raise RuntimeError(f"addbmm cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    return input.addmm(a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)
