"""Most rules only give each dimension a role, and this works out where the operands must be.

A dimension corresponds to others (nothing moves if it is sharded), or is summed (the result is a
Partial), or is needed whole (the shard goes: to a dimension that corresponds, or to all ranks).
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from anyshard import _C
from anyshard._layouts.layout import Cut, Part
from anyshard._sharded.core.caches import cached
from anyshard._sharded.core.spec import Ints, Spec, spec_of
from anyshard._sharded.core.step import Kind, Operand, Placed, Step

Labels = tuple[Hashable, ...]


class Signature(NamedTuple):
    """Dimensions with one label correspond, and a label that the output lacks is summed away.

    An integer label may be broadcast from length 1. None labels a dimension of length 1.
    """

    inputs: tuple[Labels, ...]
    output: Labels
    whole: Labels = ()  # labels that no rank may hold only a part of
    added: int | None = None  # an operand such as a bias, which only one rank adds to a sum
    linear: bool = False  # if all operands are partial sums, so is the result
    in_place: bool = False  # the first operand is the output, and cannot move
    swaps: bool = False  # whether a shard along a whole label moves to a label of the output


class Decision(NamedTuple):
    targets: tuple[Spec, ...]
    shared: tuple[tuple[int, ...], ...]  # mesh dimensions along which each gradient is summed
    output: Spec


@cached
def parse(notation: str, ndims: tuple[int, ...], **options: Any) -> Signature:
    """As in "... i, o i -> ... o". The dimensions of "..." broadcast from the right."""
    inputs, _, output = notation.partition("->")
    terms = [term.split() for term in inputs.split(",")][: len(ndims)]

    def expand(term: list[str], extra: int) -> Labels:
        return tuple(x for word in term for x in (range(-extra, 0) if word == "..." else [word]))

    extras = [ndim - len(term) + ("..." in term) for term, ndim in zip(terms, ndims, strict=True)]
    for term, ndim, extra in zip(terms, ndims, extras, strict=True):
        if extra < 0 or (extra > 0 and "..." not in term):
            raise RuntimeError(f"expected a tensor like ({', '.join(term)}), but it is {ndim}-D")
    return Signature(
        tuple(map(expand, terms, extras)), expand(output.split(), max(extras)), **options
    )


def decide(signature: Signature, specs: tuple[Spec, ...]) -> Decision:
    mesh, lengths = specs[0].mesh, _lengths(signature, specs)
    # For each operand, where each label lies, unless it is broadcast there.
    dims = [
        {x: d for d, x in enumerate(labels) if spec.shape[d] == lengths[x]}
        for labels, spec in zip(signature.inputs, specs, strict=True)
    ]
    targets: list[list[Part]] = [[] for _ in specs]
    shared: list[list[int]] = [[] for _ in specs]
    output: list[Part] = []
    choices = [
        _choose(signature, specs, [spec.parts[m] for spec in specs], dims)
        for m in range(len(mesh.shape))
    ]
    for m in range(len(mesh.shape)):
        parts = [spec.parts[m] for spec in specs]
        if signature.linear and parts[0] in ("sum", "avg") and parts.count(parts[0]) == len(parts):
            for target in (*targets, output):
                target.append(parts[0])
            continue
        if choices[m] is None and signature.swaps:
            choices[m] = _taker(signature, specs, m, dims, choices)
        chosen = choices[m]
        if chosen is None:
            for target in (*targets, output):
                target.append(None)
            continue
        name, runs = chosen
        summed = name not in signature.output
        output.append("sum" if summed else Cut(signature.output.index(name), runs))
        for i, where in enumerate(dims):
            if name in where:
                targets[i].append(Cut(where[name], runs))
            elif summed and i == signature.added:
                targets[i].append("sum")
            else:
                targets[i].append(None)
                shared[i].append(m)
    return Decision(
        tuple([spec.with_parts(parts) for spec, parts in zip(specs, targets, strict=True)]),
        tuple(map(tuple, shared)),
        spec_of(mesh, tuple([lengths[x] for x in signature.output]), tuple(output)),
    )


def _lengths(signature: Signature, specs: tuple[Spec, ...]) -> dict[Hashable, int]:
    lengths: dict[Hashable, int] = {None: 1}
    for labels, spec in zip(signature.inputs, specs, strict=True):
        for name, length in zip(labels, spec.shape, strict=True):
            known = lengths.setdefault(name, length)
            if known != length:
                if 1 not in (known, length) or not isinstance(name, int):
                    shapes = " and ".join(str(spec.shape) for spec in specs)
                    raise RuntimeError(f"shapes {shapes} do not match: {known} against {length}")
                lengths[name] = length if known == 1 else known
    return lengths


def _choose(
    signature: Signature,
    specs: tuple[Spec, ...],
    parts: list[Part],
    dims: list[dict[Hashable, int]],
) -> tuple[Hashable, Any] | None:
    """The cut along one mesh dimension that keeps the most elements where they are."""
    kept: dict[tuple[Hashable, Any], int] = {}
    for i, part in enumerate(parts[:1] if signature.in_place else parts):
        if type(part) is Cut:
            name = signature.inputs[i][part.dim]
            if name in dims[i] and name not in signature.whole:
                kept[name, part.runs] = kept.get((name, part.runs), 0) + math.prod(specs[i].shape)
    return max(kept, key=kept.__getitem__, default=None)


def _cuts_whole(signature: Signature, operand: int, spec: Spec, m: int) -> bool:
    part = spec.parts[m]
    is_whole = type(part) is Cut and signature.inputs[operand][part.dim] in signature.whole
    return is_whole and spec.mesh.shape[m] > 1


def _taker(
    signature: Signature, specs: tuple[Spec, ...], m: int, dims: list[dict[Hashable, int]],
    choices: list[Any],
) -> tuple[Hashable, Any] | None:  # fmt: skip
    """Where a shard goes when its label is needed whole: the longest free label of that operand."""
    losing = [i for i, spec in enumerate(specs) if _cuts_whole(signature, i, spec, m)]
    if not losing:
        return None
    i = max(losing, key=lambda i: math.prod(specs[i].shape))
    free = [name for name in dims[i] if name in signature.output and name not in signature.whole]
    earlier = {name: [c[1] for c in choices if c and c[0] == name] for name in free}
    length = {name: specs[i].shape[dims[i][name]] for name in free}
    room = {name: length[name] / math.prod(runs.ranks for runs in earlier[name]) for name in free}
    name = max(free, key=room.__getitem__, default=None)
    if not free or room[name] <= 1:  # one rank would get it all
        return None
    return name, _C.deal(length[name], specs[i].mesh.shape[m], 1, 1, 1, earlier[name])


def gathered_in(signature: Signature, placed: Sequence[Placed]) -> list[int]:
    """The operands that get gathered: their shard is along a whole label, and no other takes it."""
    return [
        i
        for i, (_, source, target, _, _) in enumerate(placed)
        if math.prod(source.shape) > 0
        and any(_cuts_whole(signature, i, source, m) and not p for m, p in enumerate(target.parts))
    ]


@cached
def broadcasting(ndims: tuple[int, ...], linear: bool = False, in_place: bool = False) -> Signature:
    inputs = tuple(tuple(range(-ndim, 0)) for ndim in ndims)
    return Signature(inputs, max(inputs, key=len), linear=linear, in_place=in_place)


def step(signature: Signature, operands: Sequence[Operand]) -> Step:
    specs = tuple([x.spec for x in operands])
    targets, shared, output = decide(signature, specs)
    placed = list(map(Placed, [x.index for x in operands], specs, targets, shared))
    return Step(Kind.NEW, output, placed=placed)


def ndims(operands: Sequence[Operand]) -> tuple[int, ...]:
    return tuple([x.ndim for x in operands])


def reducing(x: Operand, dims: Ints, keepdim: bool, op: str = "sum", linear: bool = False) -> Step:
    """A reduction over `dims`. If one is sharded, the result is a Partial of `op`. If `linear`, an
    operand that is a partial sum stays one."""
    spec = x.spec
    kept = [d for d in range(x.ndim) if keepdim or d not in dims]
    source = [p if type(p) is Cut or (linear and p in ("sum", "avg")) else None for p in spec.parts]
    parts: list[Part] = [
        p if type(p) is not Cut else op if p.dim in dims else Cut(kept.index(p.dim), p.runs)
        for p in source
    ]
    shape = tuple([1 if d in dims else x.shape[d] for d in kept])
    target = spec.with_parts(source) if spec.partial else spec
    return Step(
        Kind.NEW, spec_of(x.mesh, shape, tuple(parts)), placed=[Placed(x.index, spec, target)]
    )
