"""What `torch.compile` is told about functions, classes and operators."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])

# What `torch.compiler.is_compiling` reads outside Dynamo, as under `torch.export`.
COMPILING_FLAG = vars(torch.compiler), "_is_compiling_flag"


def hide_from_dynamo(kind: type) -> None:
    import torch._dynamo

    torch._dynamo.config.nontraceable_tensor_subclasses.add(kind)


def inline_only(function: _F) -> _F:
    """`torch.compile` may trace it as a part of its caller, but else runs it eagerly."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def trace_instead(stand_in: object, function: Callable[..., Any]) -> None:
    """Where `torch.compile` meets `stand_in`, it traces `function`."""
    stand_in._torchdynamo_inline = function  # type: ignore[attr-defined]


def never_compile(function: _F) -> _F:
    """`torch.compiler.disable`, without its second of imports and its cost on each call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return inline_only(function)


def constant_result(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without its imports."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


assume = torch._check  # tells the compiler a fact about a number that depends on data


def leave_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def keep_in_order(library: torch.library.Library, operator: str) -> None:
    """The operator is then never moved past another such, repeated or dropped."""
    library._register_effectful_op(operator, torch._library.effects.EffectType.ORDERED)


def keep_in_order_in_inductor(operator: Any) -> None:
    """Call it while tracing. It does nothing unless Inductor is loaded.

    Inductor files the order of effects under buffers' names but looks it up by operations' names.
    It then orders each rank's collectives to suit that rank's memory, and the ranks disagree.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or operator in lowering.lowerings:
        return

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph, first = lowering.V.graph, len(lowering.V.graph.operations)
        result = lowering.fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)
        for previous in graph.effectful_ops.values():
            for made in graph.operations[first:]:
                if isinstance(made, lowering.ir.FallbackKernel):
                    graph.additional_star_deps[made.get_operation_name()].add(previous.get_name())
        return result

    lowering.lowerings[operator] = lower
