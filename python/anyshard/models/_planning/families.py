"""Groups a trace's axes into families that are cut together, and their indices into units.

A unit is what must stay on one rank: a hidden neuron's rows and column, or all the rows and columns
of a key head and its query heads. Nothing here knows what a head is. Indices that meet in a view or
a slice are linked, and a unit is what hangs together.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.models._planning.axes import Axis, Product, Slice
from anyshard.models._planning.tracing import Trace

# The attribute of a weight that will be packed. It has its `nbytes`, and a `unit(dim)` of neighbours
# that must stay on one rank.
PACKED = "_packed"


def bytes_of(weight: Tensor) -> int:
    return int(vars(weight).get(PACKED, weight).nbytes)


class Member(NamedTuple):
    weight: Tensor
    dim: int
    units: Tensor  # for each index along `dim`, the number of its unit


class Family(NamedTuple):
    members: list[Member]
    costs: Tensor  # the bytes of each unit
    # If the family has key heads: the family that its other members would form, in finer units, if
    # the key heads were replicated.
    without_keys: "Family | None" = None

    @property
    def nbytes(self) -> int:
        return int(self.costs.sum())


Relation = Product | Slice
_Weights = dict[Axis, list[tuple[Tensor, int]]]


def _ends(relation: Relation) -> list[Axis]:
    """The axes of a relation that may be cut, the outer one first."""
    inner = relation.factors if isinstance(relation, Product) else [relation.part]
    return [axis.root for axis in (relation[0], *inner) if not axis.whole]


def _connected(
    axes: list[Axis], relations: list[Relation]
) -> Iterator[tuple[list[Axis], list[Relation]]]:
    touching: dict[Axis, list[Relation]] = {}
    for relation in relations:
        for axis in _ends(relation):
            touching.setdefault(axis, []).append(relation)
    done: set[Axis] = set()
    for first in (axis for axis in axes if axis not in done):
        found, links = [first], []
        done.add(first)
        for axis in found:  # which grows
            links += [each for each in touching.get(axis, []) if _ends(each)[0] is axis]
            for other in (x for each in touching.get(axis, []) for x in _ends(each)):
                if other not in done:
                    done.add(other)
                    found.append(other)
        yield found, links


def _linked_indices(relation: Relation, numbers: dict[Axis, Tensor]) -> tuple[Tensor, Tensor]:
    outer = numbers[relation[0].root]
    if isinstance(relation, Slice):
        region = outer[relation.start :: relation.step][: relation.part.length]
        # A part that is needed whole is a single unit.
        return region, region[:1].expand_as(region) if relation.part.whole else numbers[
            relation.part.root
        ]
    shape = [factor.length for factor in relation.factors]
    ((dim, cut),) = [(dim, x) for dim, x in enumerate(relation.factors) if not x.whole]
    inner = numbers[cut.root].view(-1, *[1] * (len(shape) - dim - 1))
    return outer, inner.expand(shape).flatten()


def _family(axes: list[Axis], relations: list[Relation], weights: _Weights) -> Family:
    starts = list(itertools.accumulate((axis.length for axis in axes), initial=0))
    lowest = torch.arange(
        starts[-1], device="cpu"
    )  # for each index, the lowest that it is linked to
    numbers = dict(zip(axes, lowest.split([axis.length for axis in axes]), strict=True))
    pairs = [_linked_indices(relation, numbers) for relation in relations]
    for axis, own in numbers.items():
        for weight, dim in weights.get(axis, []):
            if PACKED in vars(weight) and (unit := vars(weight)[PACKED].unit(dim)) > 1:
                pairs.append((own, own - (own - own[0]) % unit))
    if pairs:
        a, b = (torch.cat(side) for side in zip(*pairs, strict=True))
        while not torch.equal(left := lowest[a], right := lowest[b]):
            lowest = lowest.scatter_reduce(0, left.maximum(right), left.minimum(right), "amin")
            while not torch.equal(lower := lowest[lowest], lowest):
                lowest = lower
    is_first = lowest == torch.arange(len(lowest), device="cpu")
    units = (is_first.cumsum(0) - 1)[lowest]
    costs, members = units.new_zeros(int(is_first.sum())), []
    for axis, start in zip(axes, starts, strict=False):
        own = units[start : start + axis.length]
        for weight, dim in weights.get(axis, []):
            members.append(Member(weight, dim, own))
            costs.index_add_(0, own, own.new_full(own.shape, bytes_of(weight) // axis.length))
    return Family(members, costs)


def families_in(trace: Trace) -> Iterator[Family]:
    trace.relations.settle()
    weights: _Weights = {}
    for weight, axes in trace.weights.items():
        for dim, axis in enumerate(axes):
            if axis and not axis.whole:
                weights.setdefault(axis.root, []).append((weight, dim))
    relations: list[Relation] = [*trace.relations.products, *trace.relations.slices]
    for found, links in _connected(list(weights), [r for r in relations if not r[0].whole]):
        family = _family(found, links, weights)
        fewer = [each for each in links if not (isinstance(each, Product) and each.repeats)]
        if len(fewer) < len(links):
            parts = _connected([axis for axis in found if axis in weights], fewer)
            finer = (_family(*part, weights) for part in parts)
            family = family._replace(without_keys=max(finer, key=lambda each: each.nbytes))
        yield family
