"""What a rule is given, and what it decides. Neither holds a tensor.

A rule is called as `rule(func, *args, **kwargs)`, with the arguments bound by arguments.py and an
Operand in place of each tensor. It may also read grad mode and whether autocast is on. csrc/dispatch
caches its Step, and runs it.
"""

import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from anyshard._sharded.mesh import Mesh
from anyshard._sharded.spec import Ints, Spec, spec_on

Function = Callable[..., Any]


class Operand:
    """All that a rule may know of a tensor. `own_spec` is None for a plain one."""

    __slots__ = (
        "device", "dtype", "index", "is_copy", "kind", "mesh", "ndim", "own_spec", "reader",
        "requires_grad", "shape",
    )  # fmt: skip

    def __init__(
        self, index: int, mesh: Any, kind: type, own_spec: Any, shape: Ints, dtype: torch.dtype,
        device: torch.device, requires_grad: bool, is_copy: bool,
    ) -> None:  # fmt: skip
        self.index, self.kind, self.own_spec = index, kind, own_spec
        self.mesh: Mesh = mesh  # the call's
        self.shape: Ints = own_spec.shape if own_spec else shape
        self.ndim, self.dtype, self.device = len(self.shape), dtype, device
        self.requires_grad, self.is_copy = requires_grad, is_copy
        self.reader: Function | None = None

    @property
    def spec(self) -> Spec:
        return spec_on(self.mesh, self.own_spec, self.kind, self.shape)

    def probe(self) -> torch.Tensor:
        """A tensor of this shape and dtype with no data, to ask torch about."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def ask_for_value(self, reader: Function) -> NoReturn:
        """Ends the rule. The executor calls it again with `reader(tensor)` in this one's place."""
        self.reader = reader
        raise TypeError("a rule cannot read a tensor's values")

    def __index__(self) -> int:
        self.ask_for_value(operator.index)


def operands_in(*values: Any) -> list[Operand]:
    return [x for x in values if type(x) is Operand]


def operands_within(value: Any) -> list[Operand]:
    """At any depth of lists, tuples and dicts."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [x for item in items for x in operands_within(item)]
    return operands_in(value)


class Placed(NamedTuple):
    """Where an operand must be for the local call."""

    operand: int
    source: Spec
    target: Spec
    shared: Ints = ()  # the mesh dimensions along which its gradient is summed
    is_fresh: bool = (
        False  # if not, a Partial's reduction is remembered, and serves its next use too
    )


def at(x: Operand, target: Spec, shared: Ints = (), *, is_fresh: bool = False) -> Placed:
    return Placed(
        x.index, spec_on(target.mesh, x.own_spec, x.kind, x.shape), target, shared, is_fresh
    )


class Kind(enum.IntEnum):
    """What the executor makes of the local call's result. csrc/dispatch/steps.h has the same list."""

    NEW = 0  # `result` is its spec or a function from its piece to that, or a tuple of those
    VIEW = 1  # `result` is the spec of a tensor on the memory of the first operand
    WRITE = 2  # the first operand was written to, and `result` is its new spec or None
    WHOLE = 3  # all are replicated, with whatever shapes they turn out to have
    PLAIN = 4  # it stays as it is
    CONSTANT = 5  # there is no call, and `result` is the answer
    SAME = 6  # there is no call, and the first operand is the result
    COMPOSITE = 7  # the call gets the ShardedTensors themselves, and is made of other operations
    REBIND = 8  # the same call again, in the form that arguments.py gives it
    COPY = 9  # torch gives a view, but it has to be a copy here: see copies.py


class Step(NamedTuple):
    kind: Kind
    result: Any = None
    call: Function | None = None  # None for the function that the user called
    # With None, `call` gets the user's own arguments, and a composite `func` before them. Otherwise
    # it gets the placed operands, or all if none is placed, and then these.
    arguments: tuple[Any, ...] | None = None
    placed: Sequence[Placed] = ()
    written: Ints = ()  # operands
    then: Function | None = None  # gets the labelled result, and gives the one that the user sees
    # Whether the step also serves operands that differ from these only in their lengths: those of
    # the same `Spec.form`. Nothing may move then. A `result` of None is the first operand's spec.
    fits_any_lengths: bool = False
    communicates: bool = False  # of a COPY: whether its call does


def composite(body: Function) -> Step:
    return Step(Kind.COMPOSITE, call=body)


def constant(value: Any) -> Step:
    return Step(Kind.CONSTANT, value)


def view(spec: Spec, call: Function, *arguments: Any) -> Step:
    return Step(Kind.VIEW, spec, call, arguments)


def write(x: Operand, placed: Sequence[Placed] = (), call: Function | None = None) -> Step:
    check_writable(x)
    return Step(Kind.WRITE, None, call, None, placed, (x.index,))


def check_writable(x: Operand) -> None:
    if x.own_spec:
        check_not_copied(x.own_spec)


def check_not_copied(spec: Spec) -> None:
    if spec.copied:
        raise RuntimeError(
            f"this tensor comes from {spec.copied}, so a write to it would not reach its base. "
            "Assign to the base, as in base[index] = value, or write to a clone."
        )
