"""Records the operators that the executor calls on this rank's pieces. The pieces have no data, so
nothing is computed and no rank waits for another."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard import _C
from anyshard._errors import NoRuleError
from anyshard._torch import dispatching, graphs
from anyshard._torch.tensors import as_pieces, identity_of_storage, without_data

_aten, _ours = torch.ops.aten, torch.ops.anyshard
_numbers = itertools.count(1)
_MOST_COMPUTED = 2**22  # elements of a result that follows from the shapes alone
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Ref:
    """A tensor within a recording."""

    index: int


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor that a rule has computed from the shapes, such as the indices that a rank holds."""

    value: Tensor

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or other.value.dtype != self.value.dtype:
            return False
        return torch.equal(self.value, other.value)


class Call(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: Any  # as the operator gives them, with a Ref for each tensor
    has_grad: bool


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: Tensor) -> "Geometry":
        return Geometry(tuple(x.shape), x.stride(), x.dtype, x.device)


def mapped(value: Any, kind: Any, change: Any) -> Any:
    """`value` with tuples for its lists, and `change(x)` for each x of this kind."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return tuple([mapped(item, kind, change) for item in value])
    return value


class Recorder(dispatching.Watching):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.tensors: list[Tensor] = []  # by their Ref
        self.written: set[int] = set()  # storages
        self._refs: dict[int, Ref] = {}
        self._computed: set[int] = set()  # the storages whose values are real
        self._results: dict[Any, Any] = {}
        self._fake_mode, self._number = without_data(allow_fallback_kernels=False), next(_numbers)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before = _C.set_recording(self._number)
        try:
            with self:
                yield
        finally:
            _C.set_recording(before)

    def take(self) -> tuple[Call, ...]:
        """The calls since the last time."""
        calls, self.calls = self.calls, []
        with as_pieces():
            return tuple(map(self._with_hidden_history, calls))

    def _with_hidden_history(self, call: Call) -> Call:
        """A custom Function runs its forward with grad mode off. An operator with such a derivative
        gets it again when the graph runs. Any other would lose it."""
        results: list[Tensor] = []
        mapped(call.results, Ref, lambda ref: results.append(self.tensors[ref.index]))
        new = [y for y in results if identity_of_storage(y) not in self.written]
        if call.has_grad or not any(y.requires_grad and not y.is_leaf for y in new):
            return call
        if call.operator.namespace in ("aten", "anyshard"):
            raise NoRuleError("a graph cannot follow the derivative of a custom autograd Function")
        return call._replace(has_grad=True)

    def add(self, x: Tensor) -> Ref:
        if id(x) not in self._refs:
            self._refs[id(x)] = Ref(len(self.tensors))
            self.tensors.append(x)
        return self._refs[id(x)]

    def ref_of(self, x: Tensor) -> Ref:
        """A tensor that no recorded operator gave is a constant. The graph starts from a copy of it,
        since a rule may write to it."""
        if id(x) not in self._refs:
            with as_pieces():
                self._computed.add(identity_of_storage(x))
                constant = Constant(x.detach().clone())
            self.calls.append(Call(_aten.clone.default, (constant,), (), self.add(x), False))
        return self._refs[id(x)]

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        with as_pieces():
            return self._record(func, args, kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        operands = _C.tensors_in((args, kwargs))
        if any(x.layout != torch.strided for x in operands):
            raise NoRuleError("a graph cannot hold a sparse tensor")
        is_new = bool(operands) and all(id(x) not in self._refs for x in operands)
        if is_new and func in (_aten.lift_fresh.default, graphs.TO_COPY):
            return func(*args, **kwargs)  # still a constant, so a GPU gets it once
        if func is graphs.LAZY_CLONE or (
            func is _ours.with_gradient_of.default and args[0] is args[1]
        ):
            func, args, kwargs = (
                _aten.clone.default,
                args[:1],
                {"memory_format": torch.contiguous_format},
            )
        if func.namespace == "anyshard":
            # Settings name lengths, for ranks to compare. Those of a graph have compared its digest.
            names = graphs.names_of_arguments(func)
            args = [
                "" if name.startswith("settings") else x
                for name, x in zip(names, args, strict=False)
            ]
        given, named = mapped((args, tuple(kwargs.items())), Tensor, self.ref_of)
        written = _C.tensors_in(dispatching.written_arguments(func, args, kwargs))
        storages = set(map(identity_of_storage, written))
        result = self._result_of(func, args, kwargs, operands, storages)
        if torch.Tag.inplace_view not in func.tags:
            self.written |= storages
        # What was computed from the values of constants is a constant itself, or a number.
        if not self._reads_constants(func, operands):
            results = mapped(result, Tensor, self.add)
            self.calls.append(Call(func, given, named, results, torch.is_grad_enabled()))
        return result

    def _result_of(
        self, func: Any, args: Any, kwargs: Any, operands: list[Tensor], written: set[int]
    ) -> Any:
        if func.is_view or func is graphs.UNSAFE_VIEW or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        is_known = (
            func.namespace == "aten"
            and torch.Tag.nondeterministic_seeded not in func.tags
            and all(identity_of_storage(x) in self._computed for x in operands)
        )
        if not self._reads_constants(func, operands):
            like = self._like_result(func, args, kwargs)
            found: list[Geometry] = []
            mapped(like, Geometry, found.append)
            is_known = is_known and all(
                x.device.type == "cpu" and torch.Size(x.shape).numel() <= _MOST_COMPUTED
                for x in found
            )
        if not is_known:
            self._computed -= written
            result = mapped(
                like,
                Geometry | Ref,
                lambda x: operands[x.index] if type(x) is Ref else graphs.unfilled(*x),
            )
            return list(result) if type(result) is tuple and graphs.gives_list(func) else result
        result = func(*args, **kwargs)
        self._computed.update(map(identity_of_storage, _C.tensors_in(result)))
        return result

    def _reads_constants(self, func: Any, operands: list[Tensor]) -> bool:
        are_known = all(identity_of_storage(x) in self._computed for x in operands)
        return are_known and not _DATA_DEPENDENT.isdisjoint(func.tags)

    def _like_result(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A Geometry for each new tensor, and a Ref with its position for an operand."""
        key = func, repr(mapped((args, tuple(kwargs.items())), Tensor, Geometry.of))
        if key not in self._results:
            result, fakes = graphs.run_on_fakes(self._fake_mode, func, args, kwargs)
            positions = {id(x): Ref(i) for i, x in enumerate(fakes)}
            self._results[key] = mapped(
                result, Tensor, lambda y: positions.get(id(y)) or Geometry.of(y)
            )
        return self._results[key]
