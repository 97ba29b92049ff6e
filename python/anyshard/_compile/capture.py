"""Follows Dynamo through a frame, and runs each operation on stand-ins as Dynamo meets it.

So the traced program may ask for a layout, and what no graph can hold ends the graph just there.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

from anyshard import _C
from anyshard._compile import limits, lowering, members, nodes
from anyshard._compile.nodes import INPUT, SEEN, Input, Plain, Seen
from anyshard._compile.recorder import Recorder
from anyshard._errors import NoRuleError
from anyshard._sharded.core import origins
from anyshard._sharded.core.contexts import holding
from anyshard._sharded.core.executor import views_may_move
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._sharded.core.spec import Spec, contiguous_strides
from anyshard._sharded.core.tensor import ShardedTensor, sharded_in
from anyshard._torch import graphs, patches
from anyshard._torch.compiler import as_one_node, never_compile
from anyshard._torch.patches.dynamo import Frame
from anyshard._torch.tensors import as_pieces, identity_of_storage

# Set while a function from `anyshard.compile`, or a model from `anyshard.models`, runs. Elsewhere
# `torch.compile` runs ShardedTensors between its graphs.
is_wanted = contextvars.ContextVar("is_wanted", default=False)


def wanted() -> contextlib.AbstractContextManager[None]:
    return holding(is_wanted, True)


def _hint(number: Any) -> Any:
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    if free_unbacked_symbols(number) or number.node.hint is None:
        raise NoRuleError("a ShardedTensor met a length or a number that depends on the data")
    return number.node.hint if isinstance(number, torch.SymInt) else guard_scalar(number)


class Capture:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.views_may_move = frame, views_may_move.get()
        self.contexts: dict[Any, Callable[[], Any]] = {}  # in which the graph is to run
        self._recorder = Recorder()
        self._stand_ins: dict[fx.Node, Any] = {}
        # For nodes that Dynamo makes without running them, as for the inputs of an inner graph.
        self._of_fakes: dict[int, tuple[Tensor, ShardedTensor]] = {}

    def can_take(self, x: ShardedTensor) -> bool:
        with as_pieces():
            is_plain = x.layout == torch.strided and not (x.is_meta or x.is_conj() or x.is_neg())
        return is_plain and not _C.checks_every_call()

    def whole_like(self, x: ShardedTensor) -> tuple[Tensor, set[int]]:
        """A tensor of the global shape, and the dimensions whose lengths must not vary."""
        spec, every = x._spec, range(len(x._spec.shape))
        whole = graphs.unfilled(
            spec.shape, spec.global_strides(), x.dtype, x.device, is_readable=not every
        )
        is_fixed = spec.seams or spec.copied or 0 in spec.shape
        static = {d for d in every if is_fixed or spec.cutting(d)}
        return graphs.with_history(whole, is_leaf=x.is_leaf) if x.requires_grad else whole, static

    def add_input(self, node: fx.Node, x: ShardedTensor, static: set[int]) -> tuple[Any, Any, Any]:
        """Gives the shape and strides of the piece, which may be symbolic, and a guard for it."""
        spec, fake = x._spec, graphs.example_of(node)
        with graphs.outside_compiler(), as_pieces():
            piece, storage = Plain.of(x), identity_of_storage(x)
        shape = tuple(piece.shape[d] if d in static else n for d, n in enumerate(fake.shape))
        piece = piece._replace(shape=shape, strides=_strides_of_piece(piece, shape, spec, fake))
        full = origins.of(x)
        origin = _C.Origin(spec.mesh.native, 0, full.spanned, full.data_parallel)
        node.meta[INPUT] = given = Input(
            spec,
            tuple(fake.shape),
            fake.stride(),
            piece,
            origin,
            x._copy is not None,
            storage,
        )
        with graphs.outside_compiler():
            self._remember(node, fake, given.stand_in(_hint))
        self._recorder.add(self._stand_ins[node])
        is_fixed = [not isinstance(n, torch.SymInt) for n in (*fake.shape, *fake.stride())]
        return piece.shape, piece.strides, _C.layout_guard(spec, origin, _fitting(spec, is_fixed))

    def _remember(self, node: fx.Node, example: Any, value: Any) -> None:
        self._stand_ins[node] = value
        for fake, x in zip(_C.tensors_in(example), _C.tensors_in(value), strict=True):
            if type(x) is ShardedTensor:
                self._of_fakes.setdefault(id(fake), (fake, x))

    def stand_in_of(self, node: fx.Node) -> Any:
        """None for a node whose value holds no ShardedTensor."""
        if node in self._stand_ins:
            return self._stand_ins[node] if sharded_in(self._stand_ins[node]) else None
        return self._of_fakes.get(id(graphs.example_of(node)), (None, None))[1]

    def member_of(self, x: ShardedTensor, name: str) -> Any:
        """What the traced program gets for an attribute of `x`, or None where Dynamo knows best."""
        if name in members.EAGER:
            self.frame.leave_graph(f"a graph cannot hold `{name}` of a ShardedTensor")
        if name in members.PROPERTIES:
            if name != "device_mesh":  # the runs of a cut may depend on any length
                fake = next(fake for fake, each in self._of_fakes.values() if each is x)
                for dim, length in enumerate(fake.shape):
                    if name == "sharding" or x._spec.cutting(dim):
                        guard_scalar(length)
            return getattr(x, name)
        return members.METHODS.get(name)

    def run(self, node: fx.Node, run_on_fakes: Callable[[], Any]) -> Any:
        sharded = [each for each in node.all_input_nodes if self.stand_in_of(each) is not None]
        if not sharded or graphs.is_checkpoint(node.target):
            return run_on_fakes()
        if self.frame.is_in_foreign_graph():
            self.frame.leave_graph(
                "a custom autograd Function, a hook or `cond` uses a ShardedTensor"
            )
        seen = Seen.now(node.all_input_nodes, sharded, self.views_may_move)
        example = run_on_fakes()
        if (
            example is not None
            and not _C.tensors_in(example)
            and not free_unbacked_symbols(
                example if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool) else 0
            )
        ):
            return example  # a length or another fact, which is global

        def value_of(each: fx.Node) -> Any:
            if each in seen.plain:
                self._recorder.add(x := seen.plain[each].stand_in(_hint))
                return x
            if each in sharded:
                return self.stand_in_of(each)
            return nodes.numbers_in(graphs.example_of(each), _hint)

        with self._leaving_on_errors(), graphs.outside_compiler():
            value = nodes.run(self._recorder, node, seen, value_of)
            self._recorder.take()
        if node.target is as_one_node and node.args[0] == "to_local":
            example = _cut_like(example, value, self.stand_in_of(sharded[0])._spec)
        with self._leaving_on_errors():
            example = _as_we_give(
                example, value, [graphs.example_of(x) for x in node.all_input_nodes]
            )
        node.meta[SEEN] = seen
        self._remember(node, example, value)
        return example

    @contextlib.contextmanager
    def _leaving_on_errors(self) -> Iterator[None]:
        """The eager call then gives its result, or raises as it always does."""
        try:
            yield
        except Exception as error:
            self.frame.leave_graph(f"{type(error).__name__}: {error}")

    def compile(self, graph: fx.GraphModule, inputs: list[Any], backend: Any) -> Any:
        return lowering.compiled(
            self.frame, graph, inputs, backend, list(self.contexts.values()), self.stand_in_of
        )


def _strides_of_piece(
    piece: Plain, shape: tuple[Any, ...], spec: Spec, fake: Tensor
) -> tuple[Any, ...]:
    """Each is a fixed fraction of the global stride, since the lengths that are cut are fixed."""
    if piece.strides == contiguous_strides(piece.shape) and spec.strides is None:
        return _dense_strides(shape)
    lengths = {str(n) for n in fake.shape}
    strides: list[Any] = []
    for own, whole, symbolic in zip(
        piece.strides, spec.global_strides(), fake.stride(), strict=True
    ):
        if (
            isinstance(symbolic, torch.SymInt)
            and not set(map(str, symbolic.node.expr.free_symbols)) <= lengths
        ):
            symbolic = guard_scalar(symbolic)
        strides.append(symbolic * own // whole if whole else own)
    return tuple(strides)


def _dense_strides(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    strides: list[Any] = [1]
    for length in reversed(shape[1:]):
        strides.append(
            strides[-1] * (length if isinstance(length, torch.SymInt) else max(length, 1))
        )
    return tuple(reversed(strides))[: len(shape)]


def _fitting(spec: Spec, is_fixed: list[bool]) -> Callable[[ShardedTensor], bool]:
    """Whether an input's spec is this one, but for the lengths and strides that may vary. Dynamo
    checks those, on the piece."""

    def facts(each: Spec) -> Any:
        numbers = [
            n
            for n, kept in zip((*each.shape, *each.global_strides()), is_fixed, strict=False)
            if kept
        ]
        return each.mesh, each.parts, each.copied, each.seams, each.strides is None, numbers

    expected = facts(spec)
    return never_compile(lambda x: facts(x._spec) == expected)


def _cut_like(whole: Tensor, piece: Tensor, spec: Spec) -> Tensor:
    for dim, length in enumerate(piece.shape):
        if spec.cutting(dim):
            guard_scalar(whole.shape[dim])
            whole = whole.narrow(dim, 0, length)
    return whole.clone(memory_format=torch.contiguous_format)


def _as_we_give(example: Any, value: Any, operands: list[Any]) -> Any:
    """Checks Dynamo's result against ours. It gets our strides, where torch would keep those of a
    permuted operand."""
    theirs, ours, given = (_C.tensors_in(each) for each in (example, value, operands))
    for i, (fake, x) in enumerate(zip(theirs, ours, strict=True)):
        facts = tuple(map(_hint, fake.shape)), fake.dtype
        if facts != (nodes.shape_of(x), x.dtype):
            raise NoRuleError(
                f"torch expects a result of {facts}, and not {nodes.shape_of(x), x.dtype}"
            )
        is_new = not any(fake.untyped_storage() is each.untyped_storage() for each in given)
        if is_new and type(x) is ShardedTensor and x._spec.strides is None:
            theirs[i] = fake.contiguous()
    return _C.substituted(example, theirs)


@never_compile
def around_graph(key: Any, context: Callable[[], Any], *, views_may_move: bool) -> None:
    """Call it while Dynamo traces. The graph is then one of ours, and runs within `context()`."""
    frame = Frame.current()
    frame.follower = frame.follower or Capture(frame)
    frame.follower.contexts[key] = context
    frame.follower.views_may_move |= views_may_move


on_first_mesh.append(
    lambda: patches.follow_dynamo(
        ShardedTensor, Capture, is_wanted.get, lambda code: limits.is_final(code, is_wanted.get())
    )
)
