"""A result that torch gives as a view, but that has to be a copy here, must follow later writes to
its base. A graph cannot arrange that. So if the caller has the base, the view is taken eagerly, after
the graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from anyshard._compile import nodes
from anyshard._compile.nodes import LATE, REFRESHED, SEEN
from anyshard._sharded.core.executor import moving_views
from anyshard._sharded.core.tensor import ShardedTensor, sharded_in
from anyshard._torch.tensors import as_pieces, identity_of_storage


def _late_nodes(graph: fx.Graph, stand_in_of: Callable[[fx.Node], Any]) -> list[fx.Node]:
    def copies_in(node: fx.Node) -> list[ShardedTensor]:
        return [x for x in sharded_in(stand_in_of(node)) if x._copy not in (None, REFRESHED)]

    results: Any = graph.output_node().args[0]
    with as_pieces():
        given = [stand_in_of(node) for node in (*graph.find_nodes(op="placeholder"), *results)]
        visible = set(map(identity_of_storage, sharded_in(given)))
        pending = [
            node
            for node in results
            if any(visible & x._copy.storages_of_bases() for x in copies_in(node))
        ]
    late: set[fx.Node] = set()
    while pending:
        late.add(node := pending.pop())
        pending += filter(copies_in, node.all_input_nodes)
    return [node for node in graph.nodes if node in late]


def split_off(graph: fx.Graph, stand_in_of: Callable[[fx.Node], Any]) -> Callable[..., Any] | None:
    """Makes the graph give the bases of such views. The function that it returns, if any, turns those
    results into the graph's earlier ones."""
    if not (late := _late_nodes(graph, stand_in_of)):
        return None
    results: Any = graph.output_node().args[0]
    needed = (each for node in late for each in node.all_input_nodes)
    early = [node for node in dict.fromkeys([*results, *needed]) if node not in late]
    graph.output_node().args = (tuple(early),)
    for node in reversed(late):
        if all(LATE in user.meta for user in node.users):
            node.meta[LATE] = True

    def finish(*values: Any) -> tuple[Any, ...]:
        known = dict(zip(early, values, strict=True))
        for node in late:
            seen = node.meta.get(SEEN)
            with (
                torch.set_grad_enabled(seen.has_grad if seen else True),
                moving_views(bool(seen and seen.views_may_move)),
            ):
                args, kwargs = nodes.thawed(fx.map_arg((node.args, node.kwargs), known.__getitem__))
                known[node] = nodes.call(node, args, kwargs)
        return tuple(known[node] for node in results)

    return finish
