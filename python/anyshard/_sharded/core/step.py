"""What a rule is given, and what it decides. Neither holds a tensor.

A rule is called as `rule(func, *args, **kwargs)`, with the arguments bound by _torch/arguments.py and an
Operand in place of each tensor. It may also read grad mode and whether autocast is on. csrc/dispatch
caches its Step, and runs it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from anyshard import _C
from anyshard._sharded.core.mesh import Mesh
from anyshard._sharded.core.spec import Ints, Spec, spec_on
from anyshard._torch.dispatching import Function as Function
from anyshard._torch.tensors import tree_map_only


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
    """The operands at any depth of lists, tuples and dicts."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [x for item in items for x in operands_within(item)]
    return operands_in(value)


def with_operands(value: Any, change: Callable[[Operand], Any]) -> Any:
    """`value`, with `change(x)` in place of each operand x at any depth."""
    return tree_map_only(Operand, change, value)


class Placed(NamedTuple):
    """Where an operand must be for the local call."""

    operand: int
    source: Spec
    target: Spec
    shared: Ints = ()  # the mesh dimensions along which its gradient is summed
    is_fresh: bool = False  # if not, the all-reduce of a Partial is cached for its next use


def at(x: Operand, target: Spec, shared: Ints = (), *, is_fresh: bool = False) -> Placed:
    return Placed(
        x.index, spec_on(target.mesh, x.own_spec, x.kind, x.shape), target, shared, is_fresh
    )


Kind = _C.Kind  # csrc/dispatch/steps.h explains each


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
    communicates: bool = False  # for a COPY: whether its call has a collective inside
    is_tracked: bool = True  # False if the call leaves origins alone, or its inner calls set them


def composite(body: Function) -> Step:
    """Runs `body(func, *args, **kwargs)` on the ShardedTensors themselves."""
    return Step(Kind.COMPOSITE, call=body)


def calling(body: Function, *arguments: Any) -> Step:
    """A composite that runs `body(*operands, *arguments)`."""
    return Step(Kind.COMPOSITE, None, body, arguments)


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


# As a spec's `copied`, for the unpacked copy of a weight. It is also the error for a write to one.
UNPACKED = "this is a copy of a quantized weight. To write to it, call model.dequantize() first."


def check_not_copied(spec: Spec) -> None:
    if spec.copied == UNPACKED:
        raise RuntimeError(UNPACKED)
    if spec.copied:
        raise RuntimeError(
            f"this tensor comes from {spec.copied}, so a write to it would not reach its base. "
            "Assign to the base, as in base[index] = value, or write to a clone."
        )


def check_fits(target: Spec, shape: Ints) -> None:
    """Torch's checks of an in-place result, on global shapes. On pieces, an empty rank would pass."""
    if shape != target.shape:
        raise RuntimeError(
            f"output with shape {target.shape} doesn't match the broadcast shape {shape}"
        )
    if any(n > 1 and step == 0 for n, step in zip(shape, target.strides or (), strict=False)):
        raise RuntimeError("more than one element of the written-to tensor is one memory location")
