"""Operations that need some dimensions whole, and treat the others as a batch.

A shard along a whole dimension moves to the batch. With no batch to take it, it is gathered. The
lengths of a result's whole dimensions are read off the local result, so a row need not give them.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._sharded.arguments import peeked
from anyshard._sharded.rules import gathering, roles
from anyshard._sharded.rules.fallback import call_again
from anyshard._sharded.rules.moves import to_spec
from anyshard._sharded.rules.reductions import dims_of
from anyshard._sharded.rules.roles import Labels, Signature
from anyshard._sharded.seeds import seeding
from anyshard._sharded.spec import Spec, moved_dims, spec_of
from anyshard._sharded.step import Function, Kind, Operand, Placed, Step, composite, operands_within

_SOLVED = torch.float32, torch.float64, torch.complex64, torch.complex128


def step(
    func: Function, inputs: Sequence[tuple[Operand, Labels]], outputs: Sequence[Labels], *,
    pads: bool = True, random: bool = False,
) -> Step:  # fmt: skip
    """`outputs` labels the first dimensions of each result, or with one entry of all alike.

    A label that the first result lacks is whole. In `outputs`, None stands for a whole dimension.
    """
    operands, labels = zip(*inputs, strict=True)
    whole = tuple({name for each in labels for name in each} - set(outputs[0]))
    signature = Signature(labels, outputs[0], whole, swaps=True)
    placing = roles.step(signature, operands)
    if lost := roles.gathered_in(signature, placing.placed):
        return composite(functools.partial(_after_gathering, signature, placing, lost))
    spec, call = placing.result, func
    if pads and (empty := [outputs[0][d] for d in emptied(spec)]):
        outputs_at = [[each.index(name) for name in empty] for each in outputs]
        call = on_one_row(func, placing.placed, outputs_at)
    readers = tuple(functools.partial(_spec_like, spec, outputs[0], each) for each in outputs)
    call = seeding(call, spec, operands[0].device) if random else call
    result = readers if len(readers) > 1 else readers[0]
    return Step(Kind.NEW, result, call, placed=placing.placed)


def _spec_like(first: Spec, first_labels: Labels, labels: Labels, piece: Tensor) -> Spec:
    shape = list(piece.shape)
    where = {p.dim: labels.index(first_labels[p.dim]) for p in first.parts if type(p) is Cut}
    for old, new in where.items():
        shape[new] = first.shape[old]
    return spec_of(first.mesh, tuple(shape), moved_dims(first.parts, where))


def emptied(spec: Spec) -> list[int]:
    """The dimensions of which there is something, but not on this rank."""
    return [d for d, own in enumerate(spec.local_shape()) if own == 0 < spec.shape[d]]


def on_one_row(func: Function, placed: Sequence[Placed], outputs_at: list[list[int]]) -> Function:
    """Many kernels refuse an empty batch, or leave it out of the graph. So a rank with nothing
    computes one row of ones, and drops it from the dimensions `outputs_at` of each result."""
    inputs_at = {each.operand: emptied(each.target) for each in placed}

    def call(*args: Any, **kwargs: Any) -> Any:
        pieces = _C.tensors_in((args, kwargs))
        for i, dims in inputs_at.items():
            if dims:
                zeros = pieces[i].sum(dims, True, dtype=pieces[i].dtype)
                pieces[i] = zeros + 1 if zeros.is_floating_point() or zeros.is_complex() else zeros
            elif pieces[i].requires_grad:  # that row may give NaN, which must not reach a weight
                never = pieces[i].new_zeros((), dtype=torch.bool)
                pieces[i] = torch.where(never, pieces[i], pieces[i].detach())
        args, kwargs = _C.substituted((args, kwargs), pieces)
        result = func(*args, **kwargs)
        results = _C.tensors_in(result)
        for i, dims in zip(range(len(results)), itertools.cycle(outputs_at)):
            for dim in dims:
                results[i] = results[i].narrow(dim, 0, 0)
        return _C.substituted(result, results)

    return call


def _after_gathering(
    signature: Signature, placing: Step, lost: list[int], func: Function, /, *args: Any,
    **kwargs: Any,
) -> Any:  # fmt: skip
    given = _C.tensors_in((args, kwargs))
    operands = [given[placing.placed[i].operand] for i in lost]
    gathering.warn(func, operands, way_out(signature, lost[0], operands[0].shape))
    for i in lost:
        placed = placing.placed[i]
        given[placed.operand] = to_spec(given[placed.operand], placed.target)
    return call_again(func, *_C.substituted((args, kwargs), given))


def way_out(signature: Signature, operand: int, shape: Sequence[int]) -> str:
    labels = signature.inputs[operand]
    whole = [d for d, name in enumerate(labels) if name in signature.whole]
    free = [d for d in range(len(labels)) if d not in whole]
    need = f"It needs dim {', '.join(map(str, whole))} whole"
    if not free:
        return f"{need}, and there is no other to take the shard."
    return f"{need}. Shard({max(free, key=shape.__getitem__)}) would avoid that."


def _whole(x: Operand) -> Labels:
    return tuple((x.index, d) for d in range(x.ndim))


def by_notation(notation: str, parameters: str, **options: bool) -> Function:
    """As in "... n _, ... _ -> ... n", with a term for each of the first `parameters`.

    "_" is a whole dimension, and "*" all that remain. So are a result's after its last label, and
    all those of a tensor with no term. "|" parts forms for different numbers of dimensions.
    """

    def rule(func: Function, *args: Any, **kwargs: Any) -> Step:
        given = peeked(parameters, args, kwargs)
        return notated(func, notation, list(given.values()), (args, kwargs), **options)

    return rule


def notated(
    func: Function, notation: str, values: Sequence[Any], arguments: Any, **options: bool
) -> Step:
    """`values` go with the terms of `notation`, and `arguments` are all that the call has."""
    for form in notation.split("|"):
        terms, _, results = form.partition("->")
        pairs = zip(values, map(str.split, terms.split(",")), strict=False)
        named = [(x, term) for x, term in pairs if type(x) is Operand]
        if named and all(_fits(term, x.ndim) for x, term in named):
            break
    else:
        return composite(gathering.gathered)
    inputs = {x.index: (x, _whole(x)) for x in operands_within(arguments)}
    batch = 0
    for x, term in named:
        extra = x.ndim - len(term) + 1
        batch = max(batch, extra) if "..." in term else batch
        spread = {"...": range(-extra, 0), "*": "_" * extra}
        names = [name for word in term for name in spread.get(word, [word])]
        inputs[x.index] = x, tuple((x.index, d) if n == "_" else n for d, n in enumerate(names))
    known = {name for _, names in inputs.values() for name in names}
    outputs = [
        tuple(
            name if name in known else None
            for word in term.split()
            for name in (range(-batch, 0) if word == "..." else [word])
        )
        for term in results.split(",")
    ]
    found = step(func, list(inputs.values()), outputs, **options)
    if found.call is func and options.get("pads") is False and named[0][0].dtype not in _SOLVED:
        return found._replace(call=_refusing_alike(func, found.placed))
    return found


def _refusing_alike(func: Function, placed: Sequence[Placed]) -> Function:
    """Solvers refuse another dtype only if they get a matrix, so a rank with none tries one."""
    inputs_at = {each.operand: emptied(each.target) for each in placed}

    def call(*args: Any, **kwargs: Any) -> Any:
        ones = [
            x.new_ones([n + (d in inputs_at[i]) for d, n in enumerate(x.shape)])
            for i, x in enumerate(_C.tensors_in((args, kwargs)))
        ]
        with contextlib.suppress(torch.linalg.LinAlgError):
            tried = _C.substituted((args, kwargs), ones)
            func(*tried[0], **tried[1])
        return func(*args, **kwargs)

    return call if any(inputs_at.values()) else func


def _fits(term: list[str], ndim: int) -> bool:
    return ndim >= len(term) - 1 if "..." in term or "*" in term else ndim == len(term)


def along(parameters: str, across: Function | None = None, *, count: int = 1) -> Function:
    """For an operation along the dimensions that its parameter `dim` names, or all for None.

    The first `count` parameters broadcast. With a parameter `keepdim`, those dimensions go unless
    that is true. `across` is a composite for where one of them is sharded.
    """

    def rule(func: Function, *args: Any, **kwargs: Any) -> Step:
        given = peeked(parameters, args, kwargs)
        main = list(given.values())[:count]
        if not all(type(x) is Operand for x in main):
            return composite(gathering.gathered)
        dims = dims_of(given["dim"], max(x.ndim for x in main))
        return along_dims(func, main, dims, given.get("keepdim", True), (args, kwargs), across)

    return rule


def along_dims(
    func: Function, main: Sequence[Operand], dims: Sequence[int], keepdim: bool, arguments: Any,
    across: Function | None = None, *, leading: int = 0,
) -> Step:  # fmt: skip
    """`leading` counts the whole dimensions that the result has before those of its operand."""
    ndim = max(x.ndim for x in main)
    whole = [d - ndim for d in dims]
    if across and any(x.spec.cutting(*(d + x.ndim for d in whole)) for x in main):
        return composite(across)
    inputs = {x.index: (x, _whole(x)) for x in operands_within(arguments)}
    for x in main:
        inputs[x.index] = x, tuple((x.index, d) if d in whole else d for d in range(-x.ndim, 0))
    kept = [None if d in whole else d for d in range(-ndim, 0) if keepdim or d not in whole]
    return step(func, list(inputs.values()), [(*[None] * leading, *kept)])
