"""Inductor and `make_fx`."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from anyshard import _C
from anyshard._errors import NoRuleError
from anyshard._torch.dispatching import Function

_SPEC = "anyshard_spec"  # in the `meta` of a node whose value was a ShardedTensor
_traces = itertools.count(1)


def name_direct_calls(direct: Any) -> None:
    """Gives Inductor's code, also that from its cache, a name for each function of `direct`."""
    for name in (name for name in vars(direct) if not name.startswith("_")):
        getattr(torch.ops.anyshard, name).direct = getattr(direct, name)


def lower_in_inductor(overload: Any, is_ordered: bool, is_direct: Callable[..., bool]) -> None:
    """Call it while tracing. It does nothing unless Inductor is loaded. For arguments that
    `is_direct` accepts, the generated code skips torch's dispatcher.

    Inductor files the order of effects under buffers' names but looks it up by operations' names.
    It then orders each rank's collectives to suit that rank's memory, and the ranks disagree.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or overload in lowering.lowerings:
        return

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph, first = lowering.V.graph, len(lowering.V.graph.operations)
        result = lowering.fallback_handler(overload, add_to_fallback_set=False)(*args, **kwargs)
        for made in graph.operations[first:]:
            if isinstance(made, lowering.ir.FallbackKernel):
                if is_direct(*args) and not graph.cpp_wrapper:
                    made.python_kernel_name = f"torch.ops.{overload.overloadpacket}.direct"
                for previous in graph.effectful_ops.values() if is_ordered else ():
                    graph.additional_star_deps[made.get_operation_name()].add(previous.get_name())
        return result

    lowering.lowerings[overload] = lower


@functools.cache
def keep_collectives_out_of_recomputing() -> None:
    """Under activation checkpointing, the compiler would repeat a collective in backward, on the ranks
    that need its result there, and then fail over its effect. Its result is saved instead."""
    from torch._functorch import partitioners
    from torch.utils.checkpoint import CheckpointPolicy

    save_effects = partitioners.force_save_effectful_ops

    def save_ours_too(joint: torch.fx.GraphModule) -> None:
        effects = torch.ops.higher_order.with_effects
        for node in joint.graph.find_nodes(op="call_function", target=effects):
            if getattr(node.args[1], "namespace", "") == "anyshard" and "recompute" in node.meta:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        save_effects(joint)

    partitioners.force_save_effectful_ops = save_ours_too  # type: ignore[assignment]


def follow_make_fx(
    kind: type, spec_of: Function, for_input: Function, for_output: Function
) -> None:
    """A graph in which a tensor of this `kind` was used gets a call after each input, and before each
    such output: of `for_input(spec or None, requires_grad)`, and of `for_output(spec)`."""
    from torch.fx.experimental import proxy_tensor

    proxy_tensor.HANDLED_TYPES += (kind,)  # type: ignore[assignment]

    def enter() -> int:
        mode: Any = proxy_tensor.get_proxy_mode()
        if mode is None or mode.tracing_mode != "real" or mode.pre_dispatch:
            raise NoRuleError(
                "of torch's tracers only make_fx can follow a ShardedTensor, with its default "
                'tracing_mode="real". torch.compile runs it between graphs.'
            )
        if "anyshard_number" not in vars(mode):
            mode.anyshard_number = next(_traces)
            # From 2.14 on, make_fx would record `detach` as an alias. The rules' gradients need it.
            getattr(mode, "decomposition_table", {}).pop(torch.ops.aten.detach.default, None)
            _follow(mode.tracer, spec_of, for_input, for_output)
        return int(mode.anyshard_number)

    _C.follow_traces(enter)


def _follow(tracer: Any, spec_of: Function, for_input: Function, for_output: Function) -> None:
    """It changes only this tracer's own objects, so it works on a trace that is under way."""
    graph, tracker = tracer.graph, tracer.tensor_tracker
    inputs = {
        slot.proxy.node: for_input(spec_of(x), x.requires_grad)
        for x, slot in tracker.items()
        if slot.proxy.node.op == "placeholder"
    }

    class Noting(type(tracker)):  # type: ignore[misc]
        """Every tensor is looked up here before it is used or returned."""

        def get(self, x: Any, default: Any = None) -> Any:
            if spec_of(x) and (slot := super().get(x)):
                slot.proxy.node.meta[_SPEC] = spec_of(x)
            return super().get(x, default)

        def __getitem__(self, x: Any) -> Any:
            return self.get(x) or super().__getitem__(x)

    def relabelled(node: torch.fx.Node) -> torch.fx.Node:
        return (
            graph.call_function(for_output(node.meta[_SPEC]), (node,))
            if _SPEC in node.meta
            else node
        )

    def create_node(op: str, target: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        if op != "output":
            return torch.fx.Graph.create_node(graph, op, target, args, *rest, **options)
        del graph.create_node
        for node in graph.find_nodes(op="get_attr"):
            if spec := spec_of(x := operator.attrgetter(node.target)(tracer.root)):
                inputs[node], node.meta[_SPEC] = for_input(spec, x.requires_grad), spec
        args = torch.fx.map_arg(args, relabelled)
        output = graph.create_node(op, target, args, *rest, **options)
        first = next(node for node in graph.nodes if node.op != "placeholder")
        for node, function in inputs.items():
            with graph.inserting_before(first if node.op == "placeholder" else node.next):
                piece = graph.call_function(function, (node,))
            node.replace_all_uses_with(piece, lambda user, own=piece: user is not own)
        for node in graph.nodes:
            node.meta.pop(_SPEC, None)
        return output

    tracker.__class__, graph.create_node = Noting, create_node
