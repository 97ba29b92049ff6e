"""Runs a whole graph of Dynamo's on stand-ins, at given lengths, and keeps this rank's operators."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from anyshard import _C
from anyshard._compile import nodes
from anyshard._compile.nodes import INPUT, REFRESHED, SEEN, Seen, Valuing
from anyshard._compile.recorder import Call, Recorder, Ref, mapped
from anyshard._errors import NoRuleError
from anyshard._layouts.layout import Cut
from anyshard._sharded.core import copies, origins
from anyshard._sharded.core.mesh import Mesh
from anyshard._sharded.core.spec import Spec, scalar_on
from anyshard._sharded.core.tensor import ShardedTensor, alias, label, sharded_in
from anyshard._torch import graphs
from anyshard._torch.compiler import as_one_node
from anyshard._torch.tensors import as_pieces, base_of, identity_of_storage, is_view


class Entry(NamedTuple):
    """What one node of Dynamo's graph comes to on this rank."""

    calls: tuple[Call, ...]
    results: Any  # a Ref for each tensor
    plain: tuple[tuple[fx.Node, Ref], ...] = ()  # its plain operands
    mesh: Mesh | None = None


class Output(NamedTuple):
    """A sharded result of the graph."""

    spec: Any  # as `numbers_of` gives it
    spanned: int
    data_parallel: int
    # The first input or result on the same memory, counting the inputs first, or None.
    base: int | None
    is_base: bool  # that one is this very tensor
    is_shared: bool  # it is a view, or another result is on its memory
    # The results that are views of it. If their base is no result, the first of them has the list.
    views: tuple[int, ...]


def numbers_of(spec: Spec) -> Any:
    """The spec in tuples of plain values, in which a number can be replaced by a formula."""
    parts = [
        (p.dim, tuple(p.runs.sizes()), p.runs.repeat, p.runs.ranks) if type(p) is Cut else p
        for p in spec.parts
    ]
    return spec.mesh, spec.shape, tuple(parts), spec.global_strides(), spec.copied, spec.seams


def spec_from(numbers: Any) -> Spec:
    mesh, shape, parts, strides, copied, seams = numbers
    parts = [Cut(p[0], _C.Runs(*p[1:])) if type(p) is tuple else p for p in parts]
    return scalar_on(mesh).viewed(shape, parts, strides, copied, seams)


def body_of(module: fx.GraphModule, node: fx.Node) -> fx.GraphModule:
    """The graph that a node runs under activation checkpointing."""
    body: Any = node.args[0]
    return module.get_submodule(body.target)  # type: ignore[return-value]


class Replay:
    def __init__(self, module: fx.GraphModule, value_of: Valuing, *, warns: bool = False) -> None:
        self._warns = warns
        self.entries: dict[fx.Node, Entry] = {}
        self.values: dict[fx.Node, Any] = {}  # those that hold a ShardedTensor
        self.recorder, self._value_of = Recorder(), value_of
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.results: list[Any] = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
        with graphs.outside_compiler():
            for node in self.inputs:
                if INPUT in node.meta:
                    self._give(node, node.meta[INPUT].stand_in(value_of))
            self._run(module)
            self.outputs = self._outputs()

    def _give(self, node: fx.Node, x: Any) -> None:
        self.values[node] = x
        self.entries[node] = Entry((), mapped(x, Tensor, self.recorder.add))

    def _run(self, module: fx.GraphModule) -> None:
        for node in module.graph.nodes:
            operands = [self.values[each] for each in node.all_input_nodes if each in self.values]
            if nodes.LATE in node.meta:
                continue
            if node.op == "output":
                self._refresh(node, operands)
            elif operands and graphs.is_checkpoint(node.target):
                self._refresh(node, operands)
                self._run_body(node, body_of(module, node))
            elif SEEN in node.meta or (
                operands
                and node.target is operator.getitem
                and type(operands[0]) is not ShardedTensor
            ):
                self._run_node(node, sharded_in(operands)[0]._spec.mesh)
            elif operands and (
                graphs.example_of(node) is None or _C.tensors_in(graphs.example_of(node))
            ):
                raise NoRuleError(f"a graph cannot follow {node.target} on a ShardedTensor")

    def _run_node(self, node: fx.Node, mesh: Mesh) -> None:
        seen = node.meta.get(SEEN) or Seen(True, (), False, {})
        plain = {each: x.stand_in(self._value_of) for each, x in seen.plain.items()}
        refs = tuple((each, self.recorder.add(x)) for each, x in plain.items())

        def value_of(each: fx.Node) -> Any:
            if each in plain or each in self.values:
                return plain[each] if each in plain else self.values[each]
            return nodes.numbers_in(graphs.example_of(each), self._value_of)

        value = nodes.run(self.recorder, node, seen, value_of, warns=self._warns)
        results = mapped(value, Tensor, self.recorder.ref_of)
        if sharded_in(value):
            self.values[node] = value
        self.entries[node] = Entry(self.recorder.take(), results, refs, mesh)

    def _refresh(self, node: fx.Node, operands: list[Any]) -> None:
        """Brings views that are copies up to date, where they leave a graph or enter one."""
        with self.recorder.running():
            copies.refresh(*sharded_in(operands))
        self.entries[node] = Entry(self.recorder.take(), None)

    def _run_body(self, node: fx.Node, body: fx.GraphModule) -> None:
        for inner, outer in zip(
            body.graph.find_nodes(op="placeholder"), node.args[1:], strict=True
        ):
            if outer in self.values:
                self._give(inner, _afresh(self.values[outer]))  # type: ignore[index]
        self._run(body)
        results: Any = body.graph.output_node().args[0]
        values = tuple(
            _afresh(self.values[each]) if each in self.values else None for each in results
        )
        if any(x._copy for x in sharded_in(values)):
            raise NoRuleError("a checkpointed function gives a view that has to be a copy")
        if sharded_in(values):
            self.values[node] = values
        self.entries[node] = self.entries[node]._replace(
            results=mapped(values, Tensor, self.recorder.add)
        )

    def _outputs(self) -> tuple[Output | None, ...]:
        every = [self.values.get(node) for node in (*self.inputs, *self.results)]
        with as_pieces():
            storages = [x is not None and identity_of_storage(x) for x in every]
            bases = [None if x is None else base_of(x) for x in every]
        families: dict[int, list[int]] = {}  # by the base, or else by its first view
        for at, base in enumerate(bases):
            if base is not None and storages.index(storages[at]) >= len(self.inputs):
                head = next(
                    i for among in (every, bases) for i, each in enumerate(among) if each is base
                )
                families.setdefault(head, []).append(at)

        def output(at: int, x: ShardedTensor) -> Output:
            same = next(i for i, each in enumerate(every) if each is x)
            base = same if same < at else storages.index(storages[at])
            origin = origins.of(x)
            return Output(
                numbers_of(x._spec),
                origin.spanned,
                origin.data_parallel,
                base if base < at else None,
                same < at,
                is_view(x) or storages.count(storages[at]) > 1,
                tuple(families.get(at, ())),
            )

        return tuple(
            None if x is None else output(at, x)
            for at, x in enumerate(every)
            if at >= len(self.inputs)
        )

    def uses(self, *names: str) -> bool:
        """Whether the graph calls any of these members of members.py."""
        return any(node.target is as_one_node and node.args[0] in names for node in self.entries)

    def is_written(self, node: fx.Node) -> bool:
        with as_pieces():
            return identity_of_storage(self.values[node]) in self.recorder.written


def _afresh(x: ShardedTensor) -> ShardedTensor:
    """The same tensor for another graph, which cannot reach what `x` remembers, such as its sum."""
    with as_pieces(), torch.enable_grad():
        fresh = label(_C.without_base(alias(x)), x._spec)
    _C.share_origin(fresh, x)
    if x._copy:
        fresh._copy = REFRESHED
    return fresh
