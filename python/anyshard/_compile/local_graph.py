"""Writes this rank's graph: Dynamo's, with the recorded operators in place of each node that has a
sharded operand."""

import operator
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from anyshard._compile.lengths import Formula
from anyshard._compile.nodes import SEEN
from anyshard._compile.recorder import Call, Constant, Ref
from anyshard._compile.replay import Entry, body_of
from anyshard._sharded.core.mesh import Mesh
from anyshard._torch import graphs

_aten = torch.ops.aten
COMPARE = torch.ops.anyshard.compare.default


@dataclass
class Claim:
    """A plain value that the program takes to be the same on all ranks along `dims`."""

    node: fx.Node
    mesh: Mesh
    dims: int
    operation: str
    autocast: torch.dtype | None


class LocalGraph:
    """`outer` is the graph that runs this one under activation checkpointing."""

    def __init__(
        self,
        module: fx.GraphModule,
        entries: dict[fx.Node, Entry],
        sharded: Container[fx.Node],
        outer: "LocalGraph | None" = None,
    ) -> None:
        self._module, self._entries, self._outer = module, entries, outer
        self.graph, self.bodies = fx.Graph(), dict[str, fx.GraphModule]()
        self.nodes: dict[fx.Node, Any] = {}  # for each of Dynamo's
        self.inputs: list[fx.Node] = []
        self.added: list[Any] = []  # for each input after Dynamo's: a constant, or the outer node
        self.claims: dict[Any, Claim] = {}
        self._refs: dict[Ref, fx.Node] = {}
        self._expressions: dict[Any, fx.Node] = {}
        self._sharded = sharded
        for node in module.graph.find_nodes(op="placeholder"):
            self.inputs.append(self.graph.node_copy(node))
            self._bind(node, self.inputs[-1])

    def write(self, left_out: set[fx.Node]) -> None:
        for node in self._module.graph.nodes:
            if node.op == "placeholder" or node in left_out:
                continue
            if node in self._entries:
                self._write_entry(node, self._entries[node])
            elif any(each in self._sharded for each in node.all_input_nodes):
                self.nodes[node] = self._value(graphs.example_of(node))  # a global length
            elif node.op != "output":
                self.nodes[node] = self.graph.node_copy(node, self.nodes.__getitem__)

    def finish(self, results: list[Any]) -> fx.GraphModule:
        self.graph.output(tuple(results))
        # Autograd makes a `detach` of each result that it saves.
        for node in reversed(self.graph.nodes):
            if not node.users and graphs.is_overload(node.target) and node.target.is_view:
                self.graph.erase_node(node)
        attributes = {
            str(node.target): operator.attrgetter(node.target)(self._module)
            for node in self._module.graph.find_nodes(op="get_attr")
        }
        made = fx.GraphModule(attributes | self.bodies, self.graph)
        made.meta.update(self._module.meta)
        return made

    def _bind(self, node: fx.Node, own: fx.Node) -> None:
        self.nodes[node] = own
        if isinstance(example := graphs.example_of(node), torch.SymInt):
            self._expressions[example.node.expr] = own
        if node in self._entries:
            self._name(self._entries[node].results, own)

    def _name(self, results: Any, node: fx.Node) -> None:
        if type(results) is Ref:
            self._refs[results] = node
        elif type(results) is tuple:
            for i, each in enumerate(results):
                if each is not None:
                    self._name(each, self.graph.call_function(operator.getitem, (node, i)))

    def _write_entry(self, node: fx.Node, entry: Entry) -> None:
        seen = node.meta.get(SEEN)
        self._refs.update({ref: self.nodes[each] for each, ref in entry.plain})
        # The recording has autocast's casts in it already.
        casting = [
            self.graph.call_function(graphs.ENTER_AUTOCAST, (device, dtype, False, None))
            for device, dtype in (seen.autocast if seen and entry.calls else ())
        ]
        has_grad = usual = seen.has_grad if seen else None
        for call in entry.calls:
            if call.operator is COMPARE:
                self._claim(call, node, entry)
                continue
            if usual is not None and call.has_grad != has_grad:
                self.graph.call_function(graphs.SET_GRAD_ENABLED, (has_grad := call.has_grad,))
            self._write_call(call, node)
        if has_grad != usual:
            self.graph.call_function(graphs.SET_GRAD_ENABLED, (usual,))
        for mode in reversed(casting):
            self.graph.call_function(graphs.EXIT_AUTOCAST, (mode,))
        if node.op == "call_function" and graphs.is_checkpoint(node.target):
            self._write_checkpoint(node)
        elif node.op != "output":
            self.nodes[node] = own = self._value(entry.results)
            if isinstance(own, fx.Node) and own.op != "placeholder":
                own.meta.setdefault("example_value", graphs.example_of(node))

    def _write_call(self, call: Call, origin: fx.Node) -> None:
        kwargs = {name: self._value(value) for name, value in call.kwargs}
        made = self.graph.call_function(call.operator, tuple(self._value(call.args)), kwargs)
        made.meta.update(
            {
                key: origin.meta[key]
                for key in ("stack_trace", "nn_module_stack")
                if key in origin.meta
            }
        )
        self._name(call.results, made)

    def _value(self, value: Any) -> Any:
        if type(value) is Ref:
            return self._refs[value]
        if type(value) is Constant:
            return self._added(value.value, None)
        if type(value) is Formula:
            node = self._expression(value.expression)
            if value.kind == "int":
                return node
            return (
                self.graph.call_function(torch.sym_float, (node,))
                if value.kind == "float"
                else self.graph.call_function(operator.truediv, (1, node))
            )
        if isinstance(value, torch.SymInt | torch.SymBool):
            expression = value.node.expr
            return self._expression(expression) if expression.free_symbols else value.node.hint
        return [self._value(each) for each in value] if isinstance(value, tuple | list) else value

    def _expression(self, expression: Any) -> fx.Node:
        if expression not in self._expressions:
            if expression.is_symbol:
                made = self._added(None, lambda outer: outer._expression(expression))
            else:
                made = graphs.expression_in(self.graph, expression, self._expression)
            self._expressions[expression] = made
        return self._expressions[expression]

    def _added(
        self, constant: Tensor | None, of_outer: Callable[["LocalGraph"], fx.Node] | None
    ) -> fx.Node:
        """A new input, for a constant or for a value of the outer graph."""
        if self._outer is None:
            assert constant is not None
            self.added.append(constant)
        else:
            self.added.append(
                of_outer(self._outer) if of_outer else self._outer._added(constant, None)
            )
        with self.graph.inserting_after(self.inputs[-1]):
            self.inputs.append(self.graph.placeholder(f"anyshard_input_{len(self.added)}"))
        return self.inputs[-1]

    def _claim(self, call: Call, node: fx.Node, entry: Entry) -> None:
        """The value becomes a further result of the graph, whose fingerprint is taken afterwards."""
        ref, _, operation, group = call.args
        source = next((each for each, own in entry.plain if own == ref), None)
        if source is not None and not graphs.was_written(graphs.example_of(source)):
            key = value = self.nodes[_before_views(source)]
        else:
            key, value = ref, self._refs[ref]
        assert entry.mesh is not None
        if (key, entry.mesh) not in self.claims:
            if value.op != "placeholder" or key is ref:
                value = self.graph.call_function(_aten.detach.default, (value,))
            if key is ref:
                value = self.graph.call_function(_aten.clone.default, (value,))
            dtypes = [dtype for _, dtype in node.meta[SEEN].autocast]
            self.claims[key, entry.mesh] = Claim(
                value, entry.mesh, 0, operation, next(iter(dtypes), None)
            )
        names = [each.name for each in entry.mesh.groups]
        self.claims[key, entry.mesh].dims |= 1 << names.index(group)

    def _write_checkpoint(self, node: fx.Node) -> None:
        body = body_of(self._module, node)
        inner = LocalGraph(body, self._entries, self._sharded, self)
        inner.write(set())
        results = list(fx.map_arg(body.graph.output_node().args[0], inner.nodes.__getitem__))  # type: ignore[arg-type]
        given = fx.map_arg(node.args, self.nodes.__getitem__)
        computed = [claim.node for claim in inner.claims.values() if claim.node.op != "placeholder"]
        self.bodies[str(node.args[0].target)] = inner.finish(results + computed)  # type: ignore[union-attr]
        made = self.graph.call_function(node.target, (*given, *inner.added), dict(node.kwargs))  # type: ignore[arg-type]
        self._bind(node, made)
        for claim in inner.claims.values():
            if claim.node.op == "placeholder":
                claim.node = given[1 + inner.inputs.index(claim.node)]  # type: ignore[assignment]
                key: Any = claim.node
                if claim.node.op != "placeholder":
                    claim.node = self.graph.call_function(_aten.detach.default, (claim.node,))
            else:
                key = claim.node = self.graph.call_function(
                    operator.getitem, (made, len(results) + computed.index(claim.node))
                )
            self.claims.setdefault((key, claim.mesh), claim).dims |= claim.dims


def _before_views(node: fx.Node) -> fx.Node:
    """The plain value that this one only reshapes, so that many uses of it are compared once."""
    while node.op == "call_method" and node.target in ("unsqueeze", "squeeze"):
        node = node.args[0]  # type: ignore[assignment]
    return node
