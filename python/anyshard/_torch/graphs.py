"""Dynamo's graphs: their nodes, their symbols, and tensors that stand in for their values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from anyshard._torch.dispatching import Function

_native: Any = torch._C

SET_GRAD_ENABLED = _native._set_grad_enabled
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
GET_DATA = _native._autograd._get_data_attr  # how a graph reads `x.data`
LAZY_CLONE, UNSAFE_VIEW = torch.ops.aten._lazy_clone.default, torch.ops.aten._unsafe_view.default
TO_COPY = torch.ops.aten._to_copy.default
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def is_checkpoint(target: Any) -> bool:
    """Whether a node with this target runs a graph under activation checkpointing."""
    return is_higher_order(target) and target.name() == "tag_activation_checkpoint"


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_overload(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def names_of_arguments(overload: Any) -> list[str]:
    return [each.name for each in overload._schema.arguments]


def example_of(node: fx.Node) -> Any:
    """The node's value on global shapes: fake tensors, and numbers that may be symbolic."""
    return node.meta.get("example_value", node.meta.get("val"))


def was_written(fake: Tensor) -> bool:
    """Whether the graph writes to the memory of this value, anywhere."""
    return fake.is_inference() or fake._version > 0


@contextlib.contextmanager
def outside_compiler() -> Iterator[None]:
    """Within it, operations run as they do eagerly, though Dynamo is tracing or checking guards."""
    with (
        _disable_current_modes(),
        _native._DisablePythonDispatcher(),
        _native._EnableTorchFunction(),
        torch.inference_mode(False),
        torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing(),
    ):
        yield


def unfilled(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device,
    *, is_readable: bool = True,
) -> Tensor:  # fmt: skip
    """A tensor that takes no memory as long as nothing writes to it. On a GPU, or unless it
    `is_readable`, it has no address."""
    if device.type == "meta" or (device.type == "cpu" and is_readable):
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    size = 0 if 0 in shape else (last + 1) * dtype.itemsize
    storage = _native._construct_storage_from_data_pointer(0, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def with_history(x: Tensor, *, is_leaf: bool) -> Tensor:
    """`x` as a tensor that needs a gradient. No operator runs."""
    x.requires_grad_()
    return x if is_leaf else _native._functions.DelayedError("it has no data", 1)(x)


def run_on_fakes(
    mode: FakeTensorMode, operator: Any, args: Any, kwargs: Any
) -> tuple[Any, list[Any]]:
    """The operator's result for tensors like these, and the fake tensors that stood for them."""
    fakes: list[Any] = []

    def fake(x: Tensor) -> Tensor:
        like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        fakes.append(FakeTensor(mode, like, x.device))
        return fakes[-1]  # type: ignore[no-any-return]

    args, kwargs = torch.utils._pytree.tree_map_only(Tensor, fake, (args, kwargs))
    with mode:
        return operator(*args, **kwargs), fakes


def fake_like(
    example: Any, shape: Sequence[Any], strides: Sequence[Any], mode: Any = None
) -> Tensor:
    """A fake tensor of another shape, which may be symbolic. By default it is for the backend."""
    mode = mode or torch._guards.TracingContext.get().fake_mode
    with mode:
        x = torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)
        return with_history(x, is_leaf=example.is_leaf) if example.requires_grad else x


def expression_in(graph: fx.Graph, expression: Any, node_of: Callable[[Any], fx.Node]) -> Any:
    """Adds the nodes that compute an expression of symbols, and gives the last."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {each: fx.Proxy(node_of(each), tracer) for each in expression.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, proxies, expression).node


def stop_compiling(code: CodeType, *, also_within: bool) -> None:
    """From its next call on, this function runs eagerly."""
    frames = _native._dynamo.eval_frame
    within = frames._FrameAction.SKIP if also_within else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, within))


def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit


def backend_like(compiled: torch.nn.Module) -> Function:
    """A decorator that compiles with the arguments that `compiled` was compiled with."""
    return compiled.dynamo_ctx  # type: ignore[return-value]


def gives_list(overload: Any) -> bool:
    return len(overload._schema.returns) == 1


def backend_failure() -> type[Exception]:
    """What a backend raises when Dynamo neither tries again nor runs the frame eagerly."""
    return torch._dynamo.exc.ShortenTraceback


def without_size_checks() -> Any:
    """Inductor's code would check the shape of each input again after Dynamo's guards, and of each
    operator's result. That is about 900 calls in a step of decoding."""
    from torch._inductor import config

    return config.patch(size_asserts=False)
