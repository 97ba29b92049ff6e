"""From Dynamo's graph on global shapes to this rank's compiled function."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from anyshard import _C
from anyshard._compile import kernels, late_views, lengths, limits, progress
from anyshard._compile.digests import Digest
from anyshard._compile.edges import CALLER, Edges, OnMesh
from anyshard._compile.lengths import Lengths
from anyshard._compile.local_graph import COMPARE, LocalGraph
from anyshard._compile.nodes import INPUT, LATE, SEEN, Input
from anyshard._compile.recorder import mapped
from anyshard._compile.replay import Replay
from anyshard._errors import NoRuleError
from anyshard._sharded.core import origins
from anyshard._sharded.core.executor import moving_views
from anyshard._sharded.core.mesh import Mesh
from anyshard._sharded.core.tensor import sharded_in
from anyshard._torch import graphs, patches
from anyshard._torch.patches.dynamo import Frame
from anyshard._torch.tensors import as_pieces, identity_of_storage

Contexts = list[Callable[[], Any]]


def compiled(
    frame: Frame, module: fx.GraphModule, examples: list[Any], backend: Any, contexts: Contexts,
    stand_in_of: Callable[[fx.Node], Any],
) -> Callable[..., Any]:  # fmt: skip
    """`backend(graph, examples)` compiles a graph of plain tensors."""
    graph = module.graph
    given = [node.meta[INPUT] for node in graph.find_nodes(op="placeholder") if INPUT in node.meta]
    if not given:
        return functools.partial(_within, contexts, backend(module, examples))
    patches.keep_collectives_out_of_recomputing()
    results, is_first = graph.output_node().args, given[0].spec.mesh.position == 0
    finish = late_views.split_off(graph, stand_in_of)
    try:
        with progress.shown(f"a graph of {len(graph.nodes):,} operations", is_first):
            function = _Lowering(frame, module).compiled(examples, backend, contexts)
    except NoRuleError as error:
        if frame.is_whole:
            frame.leave_graph(str(error))
        graph.output_node().args = results
        may_move = any(node.meta[SEEN].views_may_move for node in graph.nodes if SEEN in node.meta)
        return functools.partial(_within, [*contexts, lambda: moving_views(may_move)], module)
    return (lambda *inputs: finish(*function(*inputs))) if finish else function


def _within(contexts: Contexts, function: Callable[..., Any], /, *args: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        return function(*args)


class _Lowering:
    def __init__(self, frame: Frame, module: fx.GraphModule) -> None:
        self._frame, self._module = frame, module
        self._general, self._replay, self._symbols = lengths.generalized(module, frame)
        replay, self._digest = self._replay, Digest(self._replay)
        self._sharded: dict[int, Input] = {
            i: node.meta[INPUT] for i, node in enumerate(replay.inputs) if INPUT in node.meta
        }
        # These give plain tensors, through which the graph may write to a ShardedTensor's memory.
        self._hands_out = replay.uses("to_local", "full_tensor")
        with as_pieces():
            values = {i: replay.values[replay.inputs[i]] for i in self._sharded}
            self._handed_out = [
                i for i, x in values.items() if self._hands_out and _C.is_handed_out(x)
            ]
        self._written = {i: x for i, x in values.items() if replay.is_written(replay.inputs[i])}

    def _check_writes(self, examples: list[Any]) -> None:
        """The backend sees each piece as memory of its own."""
        storages = {i: each.storage for i, each in self._sharded.items()}
        written = {*self._written, *self._handed_out}
        for i, x in enumerate(examples):
            if i not in storages and isinstance(x, Tensor) and x.layout == torch.strided:
                storages[i] = identity_of_storage(x)
                if graphs.was_written(graphs.example_of(self._replay.inputs[i])):
                    written.add(i)
        if written and any(each.is_copy for each in self._sharded.values()):
            raise NoRuleError(
                "a graph cannot both write to an input and take a view that is a copy"
            )
        pairs = ((i, j) for i in written for j in storages if i != j and storages[i] == storages[j])
        if any(i in self._sharded or j in self._sharded for i, j in pairs):
            raise NoRuleError(
                "a graph cannot write to an input that shares its memory with another"
            )

    def _has_backward(self) -> bool:
        examples = map(graphs.example_of, self._replay.inputs)
        switches = self._module.graph.find_nodes(op="call_function", target=graphs.SET_GRAD_ENABLED)
        may_record = torch.is_grad_enabled() or any(node.args[0] for node in switches)
        return may_record and any(isinstance(x, Tensor) and x.requires_grad for x in examples)

    def compiled(self, examples: list[Any], backend: Any, contexts: Contexts) -> Callable[..., Any]:
        self._check_writes(examples)
        frame, general, replay = self._frame, self._general, self._replay
        entries, decodes, has_backward = general.entries, False, self._has_backward()
        if frame.uses_inductor:
            entries, decodes = kernels.with_own(general, replay, has_backward)
        local = LocalGraph(self._module, entries, replay.values)
        local.write({node for node in self._module.graph.nodes if LATE in node.meta})
        pairs = zip(replay.results, general.outputs, strict=True)
        results = [
            None if output and output.is_base else local.nodes[node] for node, output in pairs
        ]
        plain = [
            at
            for at, node in enumerate(replay.results, len(replay.inputs))
            if node not in replay.values and isinstance(graphs.example_of(node), Tensor)
        ]
        meshes = self._meshes()
        for claim in local.claims.values():
            is_input = claim.node.op == "placeholder"
            at = local.inputs.index(claim.node) if is_input else len(replay.inputs) + len(results)
            results += [] if is_input else [claim.node]
            meshes[claim.mesh].compared.append(
                _C.Compared(at, claim.operation, claim.dims, claim.autocast)
            )
        edges = Edges(
            code=frame.code,
            is_whole=frame.is_whole,
            is_repeatable=frame.is_only_its_graph(),
            wants_to_stop=self._wants_to_stop(any(each.dims for each in meshes.values())),
            meshes=list(meshes.values()),
            digest=self._digest,
            symbols=self._symbols,
            outputs=general.outputs,
            constants=tuple(local.added),
            sharded=list(self._sharded),
            copies=[i for i, each in self._sharded.items() if each.is_copy],
            handed_out=self._handed_out + plain if self._hands_out else [],
            gives_plain=self._hands_out and bool(plain),
            has_backward=has_backward,
            decodes=decodes,
            contexts=contexts,
        )
        try:
            with graphs.without_size_checks() if decodes else contextlib.nullcontext():
                function = backend(local.finish(results), self._examples(local, examples))
        except graphs.backend_failure():
            edges.report_failure()
            raise
        return functools.partial(edges.run, function)

    def _wants_to_stop(self, communicates: bool) -> bool:
        numbers = {s: graphs.example_of(self._replay.inputs[i]) for s, i in self._symbols.items()}
        program = self._digest.at(Lengths({s: n.node.hint for s, n in numbers.items()}))
        return limits.wants_to_stop(self._frame.code, self._frame.is_first, program, communicates)

    def _meshes(self) -> dict[Mesh, OnMesh]:
        replay = self._replay
        used = dict.fromkeys(each.spec.mesh for each in self._sharded.values())
        meshes = {mesh: OnMesh(mesh, _communicating(mesh, replay)) for mesh in used}
        has_cut = any(x._spec.is_cut for x in sharded_in(list(replay.values.values())))
        for at in map(replay.inputs.index, self._digest.inputs):
            given = self._sharded[at]
            own = meshes[given.spec.mesh]
            own.inputs.append(at)
            if given.spec.replicated and has_cut:  # a rank may have written to its own replica
                dims = own.mesh.native.dims & ~given.origin.data_parallel
                own.compared.append(_C.Compared(at, CALLER, dims, None))
        for at, x in self._written.items():
            facts = origins.of(x).spanned, origins.of(x).data_parallel
            meshes[x._spec.mesh].written.setdefault(facts, []).append(at)
        return meshes

    def _examples(self, local: LocalGraph, given: list[Any]) -> list[Any]:
        """Dynamo's, with fake tensors for the pieces and the constants."""
        examples = [*given, *(graphs.fake_like(x, x.shape, x.stride()) for x in local.added)]
        for i, each in self._sharded.items():
            examples[i] = graphs.fake_like(each.piece, each.piece.shape, each.piece.strides)
        for i in (*self._sharded, *range(len(given), len(examples))):
            local.inputs[i].meta["example_value"] = examples[i]
        return examples


def _communicating(mesh: Mesh, replay: Replay) -> int:
    """The mesh dimensions along which the graph exchanges anything, or reads a replicated value."""
    bits = dict.fromkeys(mesh.names_of_spans(), mesh.native.dims)
    bits |= {group.name: 1 << m for m, group in enumerate(mesh.groups)}
    names: list[str] = []
    is_read = replay.uses("full_tensor")
    for call in (call for entry in replay.entries.values() for call in entry.calls):
        if call.operator.namespace == "anyshard" and (is_read or call.operator is not COMPARE):
            named = dict(zip(graphs.names_of_arguments(call.operator), call.args, strict=False))
            # A trusted call is a split or a sum_grad, which exchanges nothing in forward.
            if not named.get("trusted"):
                groups = [x for name, x in named.items() if name.endswith(("group", "groups"))]
                mapped(groups, str, names.append)
    return functools.reduce(int.__or__, (bits.get(name, 0) for name in names), 0) & mesh.native.dims
