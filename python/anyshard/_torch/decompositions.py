"""Records a function as calls of simpler operators, by torch's own decompositions."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_map_only

from anyshard import _C
from anyshard._torch import dispatching
from anyshard._torch.dispatching import Function, is_operator, is_property, is_torchs_own

_Key: Any = torch._C.DispatchKey
_AUTOGRAD = torch._C.DispatchKeySet(_Key.AutogradFunctionality).add(_Key.ADInplaceOrView)
_FOR_ANY_DEVICE = _Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional


class _Call(NamedTuple):
    function: Function
    arguments: tuple[Any, dict[str, Any]]
    results: list[Tensor]
    has_gradient: bool


class Program(NamedTuple):
    """The meta tensors that it was recorded on stand for its values."""

    operands: list[Tensor]
    calls: list[_Call]
    result: Any

    def run(self, operands: Sequence[Tensor], as_new: Callable[[Tensor], Tensor]) -> Any:
        """`as_new` gets each result that shares no memory with an operand."""
        values = dict(zip(map(id, self.operands), operands, strict=True))
        for function, arguments, results, has_gradient in self.calls:
            given = [values.get(id(x), x) for x in _C.tensors_in(arguments)]
            args, kwargs = _C.substituted(arguments, given)
            with contextlib.nullcontext() if has_gradient else torch.no_grad():
                made = _C.tensors_in(function(*args, **kwargs))
            values.update(zip(map(id, results), made, strict=True))
        results = [
            values[id(y)] if _shares_memory(y, self.operands) else as_new(values[id(y)])
            for y in _C.tensors_in(self.result)
        ]
        return _C.substituted(self.result, results)


def _shares_memory(x: Tensor, others: Any) -> bool:
    return any(torch._C._is_alias_of(x, y) for y in _C.tensors_in(others))  # type: ignore[attr-defined]


class _Recorder(dispatching.Watching):
    def __init__(self, operands: list[Tensor], served_as: Function, device: torch.device) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.known = set(map(id, operands))
        self._served_as, self._device = served_as, device
        # A write to a view may be refused on replay, and one to a new plain tensor would gather.
        self._writable = set(self.known)
        # The open operators that autograd differentiates as a whole. What is inside each has the
        # grad mode that it had itself.
        self._open: dict[Any, bool] = {}

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = _C.tensors_in((args, kwargs))
        written = _C.tensors_in(dispatching.written_arguments(func, args, kwargs))
        is_known = all(id(x) in self.known or not x.is_meta for x in given)
        if not is_known or dispatching.is_random(func) or set(map(id, written)) - self._writable:
            raise NotImplementedError(func)
        if func is torch.ops.aten.lift_fresh.default:  # it marks a constant
            return args[0]
        function = self._served_as(func) if given else func
        if not function or "out" in kwargs:
            return self._decomposed(func, args, kwargs)
        result = func(*args, **kwargs)
        self._record(function, func, (args, kwargs), _C.tensors_in(result))
        return result

    def _record(self, function: Function, func: Any, arguments: Any, results: list[Tensor]) -> None:
        if func is torch.ops.aten.view.default:  # a view that torch can make may have to move data
            function = Tensor.reshape
        elif function is not func:
            function = functools.partial(dispatching.call_as, function, func)
        arguments = tree_map_only(
            torch.device, lambda x: self._device if x.type == "meta" else x, arguments
        )
        has_gradient = next(iter(self._open.values()), torch.is_grad_enabled())
        self.calls.append(_Call(function, arguments, results, has_gradient))
        self.known.update(map(id, results))
        if _C.tensors_in(arguments):
            self._writable.update(id(y) for y in results if not _shares_memory(y, arguments))

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func._can_decompose():  # autograd itself sees the parts of such an operator
            with self:
                return func.decompose(*args, **kwargs)
        body = _definition_of(func)
        if body is None or func in self._open or not func._schema.returns:
            raise NotImplementedError(func)
        self._open[func] = torch.is_grad_enabled()
        with self:
            result = body(*args, **kwargs)
            if not any(each.alias_info for each in func._schema.returns):
                made = [y.clone() if _shares_memory(y, args) else y for y in _C.tensors_in(result)]
                result = _C.substituted(result, made)
        del self._open[func]
        return result


def _definition_of(operator: Any) -> Function | None:
    if operator.namespace != "aten":
        return getattr(operator, "impl_aten", None)  # which the primitives of `torch._refs` have
    keys = filter(operator.has_kernel_for_dispatch_key, _FOR_ANY_DEVICE)
    kernels = (functools.partial(operator._op_dk, key) for key in keys)
    return decomposition_table.get(operator) or next(kernels, None)


def record(
    func: Function, args: Any, kwargs: Any, served_as: Function, device: torch.device
) -> Program | None:
    """Runs `func` on meta tensors, and decomposes each operator until `served_as` gives a function
    to call in its place. None if that fails, or if `func` is neither torch's nor an operator."""
    if not (is_torchs_own(func) or is_operator(func) or is_property(func)):
        return None
    operands = _C.tensors_in((args, kwargs))
    recorder = _Recorder(operands, served_as, device)
    try:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD), torch.enable_grad(), recorder:
            result = func(*args, **kwargs)
    except Exception:  # if the arguments are wrong, the caller's own call will say so
        return None
    results = set(map(id, _C.tensors_in(result)))
    is_skipped = dispatching.is_in_place(func, kwargs) and not recorder.calls  # as `apply_` is
    is_complete = results and results <= recorder.known and not is_skipped
    return Program(operands, recorder.calls, result) if is_complete else None
