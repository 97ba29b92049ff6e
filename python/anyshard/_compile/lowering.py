"""From Dynamo's graph on global shapes to this rank's compiled function."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from anyshard import _C
from anyshard._compile import kernels, lengths, limits, nodes, progress
from anyshard._compile.digests import Digest
from anyshard._compile.edges import CALLER, Edges, OnMesh
from anyshard._compile.lengths import Lengths
from anyshard._compile.local_graph import COMPARE, LocalGraph
from anyshard._compile.nodes import INPUT, REFRESHED, SEEN
from anyshard._compile.recorder import mapped
from anyshard._compile.replay import Replay
from anyshard._errors import NoRuleError
from anyshard._sharded.core import origins
from anyshard._sharded.core.executor import moving_views
from anyshard._sharded.core.mesh import Mesh
from anyshard._sharded.core.tensor import ShardedTensor, sharded_in
from anyshard._torch import graphs, patches
from anyshard._torch.patches.dynamo import Frame
from anyshard._torch.tensors import as_pieces, identity_of_storage

Contexts = list[Callable[[], Any]]


def compiled(frame: Frame, module: fx.GraphModule, examples: list[Any], backend: Any, contexts: Contexts, stand_in_of: Callable[[fx.Node], Any]) -> Callable[..., Any]:
    inputs = module.graph.find_nodes(op="placeholder")
    if not any(INPUT in node.meta for node in inputs):
        return functools.partial(_within, contexts, backend(module, examples))
    patches.keep_collectives_out_of_recomputing()
    first_mesh = next(node.meta[INPUT].spec.mesh for node in inputs if INPUT in node.meta)
    with progress.shown(f"a graph of {len(module.graph.nodes):,} operations", first_mesh.position == 0):
        early, late = _without_late_copies(module, stand_in_of)
        try:
            function = _lowered(frame, early, examples, backend, contexts)
        except NoRuleError as error:
            if frame.is_whole:
                frame.leave_graph(str(error))
            return functools.partial(_within, [*contexts, _moving(module)], module)
    return function if late is None else lambda *given: _within([_moving(module)], late, *function(*given))


def _within(contexts: Contexts, function: Callable[..., Any], /, *args: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        return function(*args)


def _moving(module: fx.GraphModule) -> Callable[[], Any]:
    may_move = any(node.meta[SEEN].views_may_move for node in module.graph.nodes if SEEN in node.meta)
    return functools.partial(moving_views, may_move)


def _without_late_copies(module: fx.GraphModule, stand_in_of: Callable[[fx.Node], Any]) -> tuple[fx.GraphModule, Callable[..., Any] | None]:
    """A result that torch gives as a view, but that has to be a copy here, must follow later writes to
    its base. If the caller has that base, the view is taken eagerly, by the second function."""
    output = module.graph.output_node()
    results: Any = output.args[0]

    def copies_in(node: fx.Node) -> list[ShardedTensor]:
        return [x for x in sharded_in(stand_in_of(node)) if x._copy not in (None, REFRESHED)]

    with as_pieces():
        given = sharded_in([stand_in_of(node) for node in (*module.graph.find_nodes(op="placeholder"), *results)])
        visible = set(map(identity_of_storage, given))
        pending = [node for node in results if any(visible & x._copy.storages_of_bases() for x in copies_in(node))]
    late: set[fx.Node] = set()
    while pending:
        late.add(node := pending.pop())
        pending += filter(copies_in, node.all_input_nodes)
    if not late:
        return module, None
    needed = (each for node in module.graph.nodes if node in late for each in node.all_input_nodes)
    early = [node for node in dict.fromkeys([*results, *needed]) if node not in late]
    steps = [(node, node.args, node.kwargs) for node in module.graph.nodes if node in late]

    def finish(*values: Any) -> tuple[Any, ...]:
        known = dict(zip(early, values, strict=True))
        for node, *arguments in steps:
            with torch.set_grad_enabled(node.meta[SEEN].has_grad if SEEN in node.meta else True):
                known[node] = nodes.call(node, *nodes.thawed(fx.map_arg(arguments, known.__getitem__)))
        return tuple(known[node] for node in results)

    module.recompile()
    _ = module.code  # Dynamo's module writes its code lazily, and the eager one needs all results
    output.args = (tuple(early),)
    for node, *_ in reversed(steps):
        if not node.users:
            node.meta.pop(SEEN, None)
            node.meta[nodes.LATE] = True
    return module, finish


def _lowered(frame: Frame, module: fx.GraphModule, examples: list[Any], backend: Any, contexts: Contexts) -> Callable[..., Any]:
    general, replay, symbols = lengths.generalized(module, frame)
    inputs, digest = replay.inputs, Digest(replay)
    sharded = [i for i, node in enumerate(inputs) if INPUT in node.meta]
    with as_pieces():
        handed_out = [i for i in sharded if _C.is_handed_out(replay.values[inputs[i]]) and _hands_out(replay)]
    written = [i for i in sharded if replay.is_written(inputs[i]) or i in handed_out]
    _check_writes([inputs[i].meta[INPUT] for i in sharded], [inputs[i].meta[INPUT] for i in written])
    calls = [call for entry in general.entries.values() for call in entry.calls]
    wants_grad = any(getattr(graphs.example_of(node), "requires_grad", False) for node in inputs)
    has_backward = wants_grad and (torch.is_grad_enabled() or any(call.has_grad for call in calls) or bool(module.graph.find_nodes(op="call_function", target=graphs.SET_GRAD_ENABLED)))
    entries, decodes = general.entries, False
    if frame.uses_inductor:
        entries, decodes = kernels.with_own(general, replay, has_backward)
    local = LocalGraph(module, entries, replay.values)
    local.write({node for node in module.graph.nodes if nodes.LATE in node.meta})
    results = [None if output and output.is_base else local.nodes[node] for node, output in zip(replay.results, general.outputs, strict=True)]
    meshes = {inputs[i].meta[INPUT].spec.mesh: OnMesh(inputs[i].meta[INPUT].spec.mesh) for i in sharded}
    for node in digest.inputs:
        given, at = node.meta[INPUT], inputs.index(node)
        meshes[given.spec.mesh].inputs.append(at)
        if given.spec.replicated and at not in written and any(x._spec.is_cut for x in sharded_in(list(replay.values.values()))):
            dims = given.spec.mesh.native.dims & ~given.origin.data_parallel
            meshes[given.spec.mesh].compared.append(_C.Compared(at, CALLER, dims, None))
    for claim in local.claims.values():
        if claim.node.op == "placeholder":
            at = local.inputs.index(claim.node)
        else:
            at = len(inputs) + len(results)
            results.append(claim.node)
        meshes[claim.mesh].compared.append(_C.Compared(at, claim.operation, claim.dims, claim.autocast))
    for i in written:
        x = replay.values[inputs[i]]
        facts = origins.of(x).spanned, origins.of(x).data_parallel
        meshes[x._spec.mesh].written.setdefault(facts, []).append(i)
    for each in meshes.values():
        each.dims = _communicating(each.mesh, replay)
    plain = [len(inputs) + i for i, node in enumerate(replay.results) if node not in replay.values and isinstance(graphs.example_of(node), Tensor)]
    at_first = Lengths({s: graphs.example_of(inputs[i]).node.hint for s, i in symbols.items()})
    communicates = any(each.dims for each in meshes.values())
    edges = Edges(
        frame.code, frame.is_whole,
        limits.wants_to_stop(frame.code, frame.is_first, digest.at(at_first), communicates),
        list(meshes.values()), digest, symbols, general.outputs, tuple(local.added), sharded,
        [i for i in sharded if inputs[i].meta[INPUT].is_copy],
        handed_out + (plain if _hands_out(replay) else []), bool(plain) and replay.uses("full_tensor", "to_local"), has_backward, decodes, contexts,
    )  # fmt: skip
    examples = list(examples)
    for i in sharded:
        piece = inputs[i].meta[INPUT].piece
        examples[i] = graphs.fake_like(piece, piece.shape, piece.strides)
        local.inputs[i].meta["example_value"] = examples[i]
    for node, x in zip(local.inputs[len(inputs) :], local.added, strict=True):
        examples.append(graphs.fake_like(x, x.shape, x.stride()))
        node.meta["example_value"] = examples[-1]
    return functools.partial(edges.run, backend(local.finish(results), examples))


def _hands_out(replay: Replay) -> bool:
    """Whether a plain value of the graph may be on the memory of a ShardedTensor."""
    return replay.uses("to_local", "full_tensor")


def _check_writes(given: list[nodes.Input], written: list[nodes.Input]) -> None:
    """The backend sees each piece as memory of its own."""
    if written and any(each.is_copy for each in given):
        raise NoRuleError("a graph cannot both write to an input and take a view that is a copy")
    storages = [each.storage for each in given]
    if any(storages.count(each.storage) > 1 for each in written):
        raise NoRuleError("a graph cannot write to an input that shares its memory with another")


def _communicating(mesh: Mesh, replay: Replay) -> int:
    """The mesh dimensions along which the graph exchanges anything, or reads a replicated value."""
    bits = {group.name: 1 << m for m, group in enumerate(mesh.groups)}
    if mesh.native.dims.bit_count() > 1:
        bits |= dict.fromkeys(mesh.names_of_spans() - bits.keys(), mesh.native.dims)
    found: list[int] = []
    is_read = replay.uses("full_tensor")
    for entry in replay.entries.values():
        for call in entry.calls:
            if call.operator.namespace == "anyshard" and (is_read or call.operator is not COMPARE) and not _is_silent(call):
                named = zip(graphs.names_of_arguments(call.operator), call.args, strict=False)
                groups = tuple(value for name, value in named if name.startswith("group"))
                mapped(groups, str, lambda name: found.append(bits.get(name, 0)))
    return functools.reduce(int.__or__, found, 0) & mesh.native.dims


def _is_silent(call: Any) -> bool:
    """A split or a sum_grad that the executor makes exchanges nothing in forward."""
    named = dict(zip(graphs.names_of_arguments(call.operator), call.args, strict=False))
    return bool(named.get("trusted"))
