"""One graph for many lengths.

Rules work on plain integers. So a graph with symbolic lengths is replayed at three sets of them, and
each number that changes is matched with a formula. That formula is a guess, and a rule may also decide
otherwise at other lengths. Unless all operations are of kinds for which neither happens, each new
set of lengths is replayed too, and compared, before the graph may serve it.
"""

import contextlib
import functools
import itertools
import logging
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from anyshard import _C
from anyshard._compile import nodes
from anyshard._compile.nodes import INPUT, SEEN
from anyshard._compile.recorder import mapped
from anyshard._compile.replay import Entry, Output, Replay
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._torch import dispatching, graphs

# Along a dimension that is not cut, the rules of these pass a length on to the shapes of their
# results, and take no branch on it that Dynamo has not guarded. Pointwise operators do so too.
# fmt: off
_ANY_LENGTH = {
    "add", "addmm", "baddbmm", "bfloat16", "bmm", "cat", "chunk", "clone", "contiguous",
    "cross_entropy", "detach", "double", "dropout", "embedding", "expand", "flatten", "float",
    "full_tensor", "gelu", "getitem", "half", "iadd", "imul", "index_copy_", "layer_norm", "linear",
    "log_softmax", "masked_fill", "matmul", "mean", "mm", "mul", "neg", "permute", "pow", "relu",
    "reshape", "rms_norm", "scaled_dot_product_attention", "silu", "softmax", "split", "sub", "sum",
    "t", "to", "transpose", "truediv", "type_as", "unflatten", "unsqueeze", "view", "where",
}
# fmt: on
_log = logging.getLogger("anyshard.compile")
_PLANNED = "planned_move", "halo", "ring_attention", "resample"  # their plans have any numbers


@dataclass(frozen=True)
class Formula:
    expression: Any  # SymPy's, of Dynamo's symbols
    kind: str = "int"  # or "float", or "inverse" for one over it


class Lengths:
    """A value for each symbol."""

    def __init__(self, values: dict[Any, int]) -> None:
        self.values = values
        self.of = functools.cache(lambda expression: int(expression.xreplace(values)))

    def __call__(self, number: Any) -> Any:
        if isinstance(number, torch.SymInt):
            expression = number.node.expr
            is_ours = expression.free_symbols <= self.values.keys()
            return self.of(expression) if is_ours else number.node.hint
        return (
            guard_scalar(number) if isinstance(number, torch.SymFloat | torch.SymBool) else number
        )

    def filled(self, value: Any) -> Any:
        """`value` with a number for each Formula."""
        if type(value) is Formula:
            n = self.of(value.expression)
            return n if value.kind == "int" else float(n) if value.kind == "float" else 1 / n
        return _rebuilt(value, map(self.filled, value)) if isinstance(value, tuple) else value


def _rebuilt(like: Any, items: Iterable[Any]) -> Any:
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items)


def symbolic_in(node: fx.Node) -> list[torch.SymInt]:
    """The symbolic lengths and numbers among a node's operands and results."""
    found: list[torch.SymInt] = []
    for each in (node, *node.all_input_nodes):
        shapes = mapped(graphs.example_of(each), Tensor, lambda x: tuple(x.shape))
        mapped(shapes, torch.SymInt, found.append)
    return [n for n in found if n.node.expr.free_symbols]


def _candidates(node: fx.Node) -> tuple[Any, ...]:
    """Products of the node's symbolic lengths, the simplest first."""
    factors = {
        factor.as_base_exp()[0]
        for n in symbolic_in(node)
        for factor in n.node.expr.factor().as_ordered_factors()
        if factor.free_symbols
    }
    return _products(tuple(sorted(factors, key=str)))


@functools.lru_cache(256)
def _products(factors: tuple[Any, ...]) -> tuple[Any, ...]:
    chosen = (c for n in (1, 2, 3) for c in itertools.combinations_with_replacement(factors, n))
    return tuple(functools.reduce(lambda a, b: a * b, each) for each in chosen)


class _NoFormulaError(Exception):
    pass


class General:
    """A recording with formulas for its numbers."""

    def __init__(self, replays: Sequence[Replay], points: Sequence[Lengths]) -> None:
        self.replays, self._points, self.is_sure = replays, points, True
        first = replays[0]
        if any(each.entries.keys() != first.entries.keys() for each in replays):
            raise _NoFormulaError
        self.entries: dict[fx.Node, Entry] = {
            node: self._merged([each.entries[node] for each in replays], node)
            for node in first.entries
        }
        self.outputs: tuple[Output | None, ...] = tuple(
            self._merged([each.outputs[i] for each in replays], node)
            for i, node in enumerate(first.results)
        )

    def _merged(self, values: Sequence[Any], node: fx.Node) -> Any:
        first = values[0]
        if all(type(each) is type(first) and each == first for each in values[1:]):
            return first
        with contextlib.suppress(_NoFormulaError):
            if isinstance(first, int | float) and all(type(each) is type(first) for each in values):
                return self._formula(values, _candidates(node))
        if isinstance(first, tuple) and all(
            type(x) is type(first) and len(x) == len(first) for x in values
        ):
            return _rebuilt(
                first, (self._merged(items, node) for items in zip(*values, strict=True))
            )
        raise _NoFormulaError(f"for {node.name}, no formula gives {str(values)[:500]}")

    def _formula(self, values: Sequence[Any], candidates: tuple[Any, ...]) -> Formula:
        if type(values[0]) is int:
            return Formula(self._fitted(tuple(values), candidates))
        if type(values[0]) is float and all(each.is_integer() for each in values):
            return Formula(self._fitted(tuple(map(int, values)), candidates), "float")
        if all(0 < x < 1 and 1 / round(1 / x) == x for x in values):
            return Formula(self._fitted(tuple(round(1 / x) for x in values), candidates), "inverse")
        raise _NoFormulaError

    def _fitted(self, values: tuple[int, ...], candidates: tuple[Any, ...]) -> Any:
        found = []
        for candidate in candidates:
            xs = [point.of(candidate) for point in self._points]
            slope = (values[1] - values[0]) // (xs[1] - xs[0]) if xs[1] != xs[0] else 0
            offset = values[0] - slope * xs[0]
            if all(slope * x + offset == y for x, y in zip(xs, values, strict=True)):
                found.append((slope, candidate, offset))
        if not found:
            raise _NoFormulaError
        self.is_sure &= len(found) == 1
        slope, candidate, offset = min(found, key=lambda each: abs(each[2]))
        return slope * candidate + offset

    def matches(self, replay: Replay, at: Lengths) -> bool:
        return (
            replay.entries.keys() == self.entries.keys()
            and all(
                at.filled(self.entries[node]) == entry for node, entry in replay.entries.items()
            )
            and at.filled(self.outputs) == replay.outputs
        )


def _fits_any_length(node: fx.Node, replay: Replay) -> bool:
    numbers = symbolic_in(node)
    if not numbers or SEEN not in node.meta:
        return True
    name = nodes.name_of(node)
    is_listed = name in _ANY_LENGTH or dispatching.is_pointwise(getattr(torch, name, print))
    has_fixed_cuts = all(
        not (isinstance(length, torch.SymInt) and length.node.expr.free_symbols)
        for each in (node, *node.all_input_nodes)
        if each in replay.values
        for fake, x in zip(
            _C.tensors_in(graphs.example_of(each)), _C.tensors_in(replay.values[each]), strict=False
        )
        if type(x) is ShardedTensor
        for dim, length in enumerate(fake.shape)
        if x._spec.cutting(dim)
    )
    is_planned = any(
        call.operator.name().partition("::")[2] in _PLANNED for call in replay.entries[node].calls
    )
    return (
        is_listed
        and has_fixed_cuts
        and not is_planned
        and all(n.node.expr.is_polynomial() for n in numbers)
    )


def _other_points(first: dict[Any, int], shape_env: Any) -> list[Lengths]:
    """Two more sets of lengths nearby, which meet Dynamo's guards."""
    guards = [shape_env.replace(each.expr) for each in shape_env.guards]
    guards = [each for each in guards if each.free_symbols and each.free_symbols <= first.keys()]
    rng, found = random.Random(0), [first]
    for attempt in range(400):
        reach = 16 + attempt // 4
        point = {
            s: n + rng.randint(1 if attempt < 100 else -reach, reach) for s, n in first.items()
        }
        is_new = all(point[s] != each[s] for each in found for s in first)
        is_allowed = all(n > 1 and n in shape_env.var_to_range[s] for s, n in point.items())
        if is_new and is_allowed and all(each.xreplace(point) for each in guards):
            found.append(point)
        if len(found) == 3:
            return [Lengths(each) for each in found[1:]]
    raise _NoFormulaError("its guards allow no lengths nearby")


def generalized(module: fx.GraphModule, frame: Any) -> tuple[General, Replay, dict[Any, int]]:
    """The recording for as many lengths as it can serve, the first call's replay, and the position
    among the inputs of each symbol that is left."""
    first = Replay(module, Lengths({}), warns=True)
    numbers = [
        n
        for node in first.entries
        if SEEN in node.meta or INPUT in node.meta
        for n in symbolic_in(node)
    ]
    symbols = sorted({s for n in numbers for s in n.node.expr.free_symbols}, key=str)
    examples = map(graphs.example_of, first.inputs)
    given = {
        n.node.expr: (i, n.node.hint) for i, n in enumerate(examples) if isinstance(n, torch.SymInt)
    }
    try:
        if not symbols or not set(symbols) <= given.keys():
            raise _NoFormulaError
        points = [Lengths({s: given[s][1] for s in symbols})]
        points += _other_points(points[0].values, frame.shape_env)
        general = General([first, *(_replay_at(module, each) for each in points[1:])], points)
    except _NoFormulaError as error:
        if symbols:
            _log.info("%s is compiled for fixed lengths: %s", frame.code.co_name, error)
        for number in numbers:
            guard_scalar(number)
        return General([first], []), first, {}
    if not (general.is_sure and all(_fits_any_length(node, first) for node in first.entries)):
        frame.guard_lengths(symbols, _checking(module, general, symbols, points))
    return general, first, {s: given[s][0] for s in symbols}


def _replay_at(module: fx.GraphModule, at: Lengths) -> Replay:
    try:
        return Replay(module, at)
    except Exception as error:  # the program need not be valid at these lengths
        raise _NoFormulaError(repr(error)) from error


def _checking(
    module: fx.GraphModule, general: General, symbols: list[Any], points: list[Lengths]
) -> Any:
    known = {tuple(each.values[s] for s in symbols) for each in points}

    @functools.lru_cache(4096)
    def accepts(*values: int) -> bool:
        at = Lengths(dict(zip(symbols, values, strict=True)))
        try:
            return values in known or general.matches(_replay_at(module, at), at)
        except _NoFormulaError:
            return False

    return accepts
