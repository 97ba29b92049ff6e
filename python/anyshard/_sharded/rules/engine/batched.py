"""Operations that need some dimensions whole, and treat the others as a batch.

A shard along a whole dimension moves to the batch. With no batch to take it, it is gathered. The
lengths of a result's whole dimensions are read off the local result, so a row need not give them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._sharded.core.moves import to_spec
from anyshard._sharded.core.seeds import seeding
from anyshard._sharded.core.spec import Spec, dims_of, moved_dims, spec_of
from anyshard._sharded.core.step import Function, Kind, Operand, Step, composite, operands_within
from anyshard._sharded.core.tensor import call_again
from anyshard._sharded.rules.engine import gathering, roles
from anyshard._sharded.rules.engine.empty_pieces import emptied, on_one_row, refusing_alike
from anyshard._sharded.rules.engine.roles import Labels, Signature
from anyshard._torch.arguments import peeked

_SOLVED = torch.float32, torch.float64, torch.complex64, torch.complex128


def step(
    func: Function, inputs: Sequence[tuple[Operand, Labels]], outputs: Sequence[Labels], *,
    pads: bool = True, random: bool = False,
) -> Step:  # fmt: skip
    """`outputs` has labels for the leading dimensions of each result, or one entry for all results.

    A label that the first result lacks is needed whole, and so is a dimension labelled None.
    """
    operands, labels = zip(*inputs, strict=True)
    whole = tuple({name for each in labels for name in each} - set(outputs[0]))
    signature = Signature(labels, outputs[0], whole, swaps=True)
    placing = roles.step(signature, operands)
    if gathers := gathering_step(signature, placing):
        return gathers
    spec, call = placing.result, func
    if pads and (empty := [outputs[0][d] for d in emptied(spec)]):
        outputs_at = [[each.index(name) for name in empty] for each in outputs]
        call = on_one_row(func, placing.placed, outputs_at)
    readers = tuple(partial(_spec_like, spec, outputs[0], each) for each in outputs)
    call = seeding(call, spec, operands[0].device) if random else call
    result = readers if len(readers) > 1 else readers[0]
    return Step(Kind.NEW, result, call, placed=placing.placed)


def _spec_like(first: Spec, first_labels: Labels, labels: Labels, piece: Tensor) -> Spec:
    shape = list(piece.shape)
    where = {p.dim: labels.index(first_labels[p.dim]) for p in first.parts if type(p) is Cut}
    for old, new in where.items():
        shape[new] = first.shape[old]
    return spec_of(first.mesh, tuple(shape), moved_dims(first.parts, where))


def gathering_step(signature: Signature, placing: Step) -> Step | None:
    """If `placing` gathers a shard along a whole label, a step that warns and then does so."""
    lost = roles.gathered_in(signature, placing.placed)
    return composite(partial(_after_gathering, signature, placing, lost)) if lost else None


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


def by_notation(
    func: Function, *args: Any, notation: str, parameters: str, pads: bool = True,
    random: bool = False, **kwargs: Any,
) -> Step:  # fmt: skip
    """`notation` is as in "... n _, ... _ -> ... n", with a term for each of the first `parameters`.

    "_" is a dimension that is needed whole, and "*" all that remain. So are a result's dimensions
    after its last label, and all those of a tensor with no term. "|" separates alternatives.
    """
    values = list(peeked(parameters, args, kwargs).values())
    return notated(func, notation, values, (args, kwargs), pads=pads, random=random)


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
        return found._replace(call=refusing_alike(func, found.placed))
    return found


def _fits(term: list[str], ndim: int) -> bool:
    return ndim >= len(term) - 1 if "..." in term or "*" in term else ndim == len(term)


def along(
    func: Function, *args: Any, parameters: str, across: Function | None = None, **kwargs: Any
) -> Step:
    """An operation on its first parameter along `dim`, or along all dimensions for None.

    If it has a parameter `keepdim`, it reduces them. `across` is a composite for a sharded `dim`.
    """
    given = peeked(parameters, args, kwargs)
    if type(x := args[0]) is not Operand:
        return composite(gathering.gathered)
    dims = dims_of(given["dim"], x.ndim)
    if across and x.spec.cutting(*dims):
        return composite(across)
    return along_dims(func, [x], dims, given.get("keepdim", True), (args, kwargs))


def along_dims(
    func: Function, main: Sequence[Operand], dims: Sequence[int], keepdim: bool, arguments: Any,
    leading: int = 0,
) -> Step:  # fmt: skip
    """`leading` counts the whole dimensions that the result has before those of its operand."""
    ndim = max(x.ndim for x in main)
    whole = [d - ndim for d in dims]
    inputs = {x.index: (x, _whole(x)) for x in operands_within(arguments)}
    for x in main:
        inputs[x.index] = x, tuple((x.index, d) if d in whole else d for d in range(-x.ndim, 0))
    kept = [None if d in whole else d for d in range(-ndim, 0) if keepdim or d not in whole]
    return step(func, list(inputs.values()), [(*[None] * leading, *kept)])
