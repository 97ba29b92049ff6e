"""Runs a model without its weights, and follows each weight's axes through the operators."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyshard import _C
from anyshard._fully_sharded.team import MARKS
from anyshard._torch.dispatching import Watching, arguments_by_name, writes_first
from anyshard._torch.tensors import tree_map_only
from anyshard.models import _private
from anyshard.models._planning import flow
from anyshard.models._planning.axes import Axes, Axis, Relations, keep_whole
from anyshard.models._planning.samples import samples_for, tables_of_hand_written
from anyshard.models._quiet import quiet

_LARGE = 2**15  # elements, beyond which only a result's shape is worked out


class Trace(NamedTuple):
    weights: dict[Tensor, Axes]  # the model's own parameters, as far as the call used them
    relations: Relations


def _blank(like: Tensor) -> Tensor:
    """A tensor of zeros. A large one is expanded from a single element, and so takes no memory."""
    zeros = torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)
    return zeros if like.numel() > _LARGE else zeros.clone()


def _is_blank(x: Tensor) -> bool:
    return x.is_floating_point() and x.numel() > 1 and (x.numel() > _LARGE or not any(x.stride()))


class _Follower(Watching):
    """Follows the axes through each operator. Small tensors keep real values, so that masks,
    routers and `item()` work as usual."""

    def __init__(self, originals: dict[Tensor, Tensor], shapes: dict[str, Any]) -> None:
        super().__init__()
        self.trace, self._originals, self._shapes = Trace({}, Relations()), originals, shapes

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        operands = _C.tensors_in((args, kwargs))
        for x in operands:
            if x in self._originals and self._originals[x] not in self.trace.weights:
                axes: Axes = [Axis(n) if n > 1 else None for n in x.shape]
                self.trace.weights[self._originals[x]] = axes
                vars(x).update(axes=axes, is_weight=True)
        result = self._run(func, args, kwargs, operands)
        if any(any(flow.axes_of(x)) for x in operands):
            named = arguments_by_name(func, args, kwargs)
            self._follow(func, flow.Call(named, operands, _C.tensors_in(result), self.trace[1]))
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        if func.is_view or not any(map(_is_blank, operands)):
            return func(*args, **kwargs)
        if writes_first(func):
            return args[0]
        key = repr((func, _C.substituted((args, kwargs), [(x.shape, x.dtype) for x in operands])))
        if key not in self._shapes:
            probes = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in operands]
            on_meta = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
            meta_args, meta_kwargs = _C.substituted((args, on_meta), probes)
            try:
                self._shapes[key] = func(*meta_args, **meta_kwargs)
            except RuntimeError:  # its shape depends on values
                return func(*args, **kwargs)
        result = self._shapes[key]
        return _C.substituted(result, list(map(_blank, _C.tensors_in(result))))

    def _follow(self, func: Any, call: flow.Call) -> None:
        name = func.overloadpacket.__name__.removesuffix("_")
        usual = flow.along if {"dim", "dims"} & set(call.named) else flow.unknown
        rule = flow.RULES.get(name, flow.pointwise if torch.Tag.pointwise in func.tags else usual)
        of_weights = rule is not flow.embedding and all(
            flow.is_weight(x) for x in call.operands if x.is_floating_point()
        )
        for y, axes in zip(call.results, rule(call), strict=False):
            if len(axes) != y.dim():
                keep_whole(axes)
                continue
            vars(y)["axes"] = [
                axis if n > 1 else None for axis, n in zip(axes, y.shape, strict=True)
            ]
            if of_weights:
                vars(y)["is_weight"] = True


def _without_weights(model: nn.Module) -> tuple[Any, dict[Tensor, Tensor]]:
    """A copy of the model on the CPU with blank weights, and a map from its parameters to the
    original ones."""
    memo: dict[int, Any] = {}
    for x in (*model.parameters(), *model.buffers()):
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        zeros = torch.zeros((), dtype=dtype, device="cpu").expand(x.shape)
        is_parameter = isinstance(x, nn.Parameter)
        memo[id(x)] = nn.Parameter(zeros, False) if is_parameter else _blank(zeros)
    originals: dict[Tensor, Tensor] = {memo[id(x)]: x for x in model.parameters()}
    for module in model.modules():  # a copy would join the ranks of a fully sharded module
        memo |= {id(x): () for name, x in vars(module).items() if name in MARKS}
    twin = copy.deepcopy(model, memo).eval()
    for module in twin.modules():
        for name in MARKS:
            vars(module).pop(name, None)
    _private.make_plain(twin)
    for (
        module
    ) in twin.modules():  # the forward of a model that is sharded already would communicate
        if "_anyshard" in vars(module):
            del module.forward
    for layers in (each for each in twin.modules() if isinstance(each, nn.ModuleList)):
        # A list of unlike parts may be one MLP, as in diffusers: a projection, dropout and another.
        are_alike = len(set(map(type, layers))) == 1
        for layer in (x for x in filter(None, layers) if are_alike or any(x.children())):
            layer.register_forward_pre_hook(_keep_stream_whole, with_kwargs=True)
    for table in tables_of_hand_written(twin):  # whose layers need not be in a list
        table.register_forward_hook(_keep_tokens_whole)
    return twin, originals


def _keep_stream_whole(_: nn.Module, args: Any, kwargs: Any) -> None:
    """Keeps the hidden states that pass from layer to layer replicated, so that each layer is cut
    only between its own projections."""
    for x in _C.tensors_in((args, kwargs))[:1]:
        keep_whole(flow.axes_of(x))


def _keep_tokens_whole(_: nn.Module, args: Any, result: Tensor) -> None:
    """One row for each example, such as a class's, starts no stream."""
    if result.dim() != 2:
        keep_whole(flow.axes_of(result))


def _head_of(model: Any) -> nn.Module | None:
    """The layer that scores a vocabulary."""
    if not (sizes := [table.num_embeddings for table in tables_of_hand_written(model)]):
        return getattr(model, "get_output_embeddings", lambda: None)()
    layers = reversed([each for each in model.modules() if isinstance(each, nn.Linear)])
    return next((each for each in layers if each.out_features in sizes), None)


def _keep_results_whole(module: nn.Module, result: Any, head: nn.Module | None) -> None:
    """Keeps the model's outputs replicated, except for the logits of a vocabulary."""
    scores = head is not None and head in module.modules()
    if isinstance(result, dict):
        found = [x for key, x in result.items() if not (scores and key.endswith("logits"))]
    else:
        found = [] if scores else _C.tensors_in(result)[:1]
    keep_whole(axis for x in found if isinstance(x, Tensor) for axis in flow.axes_of(x))


def _example_call(twin: nn.Module, example_inputs: Any) -> Callable[[], Any]:
    if not isinstance(example_inputs, tuple | list | Mapping):
        kind = type(example_inputs).__name__
        raise TypeError(f"example_inputs must be a tuple or a dict for forward, not {kind}")

    def as_for_twin(x: Tensor) -> Tensor:
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        return (
            torch.zeros(x.shape, dtype=dtype)
            if x.is_meta
            else x.detach().to("cpu", dtype, copy=True)
        )

    is_named = isinstance(example_inputs, Mapping)
    given = ((), dict(example_inputs)) if is_named else (tuple(example_inputs), {})
    args, kwargs = tree_map_only(Tensor, as_for_twin, given)
    return lambda: twin(*args, **kwargs)


def traces_of(model: nn.Module, example_inputs: Any = None) -> list[Trace]:
    """Traces the model, and then each part that its call did not reach, such as an idle expert or a
    vision tower."""
    twin, originals = _without_weights(model)
    head = _head_of(twin)
    shapes: dict[str, Any] = {}
    seen: set[Tensor] = set()

    def traced(module: nn.Module, call: Callable[[], Any]) -> Trace:
        with _Follower(originals, shapes) as follower:
            _keep_results_whole(module, call(), head)
        return follower.trace  # type: ignore[no-any-return]

    def attempt(module: nn.Module, call: Callable[[], Any]) -> Trace | None:
        # The sample may not suit it. Half a trace would miss what it needs whole.
        with contextlib.suppress(Exception):
            return traced(module, call)
        return None

    def visit(module: nn.Module, config: Any) -> Iterator[Trace]:
        config = getattr(module, "config", config)
        weights = [originals[x] for x in module.parameters() if x.dim() > 1 and x in originals]
        if seen.issuperset(weights):
            return
        if seen.isdisjoint(weights):
            attempts = (attempt(module, call) for call in samples_for(module, config))
            if trace := next(filter(None, attempts), None):
                seen.update(trace.weights)
                yield trace
        for child in module.children():
            yield from visit(child, config)

    with (
        torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), torch.random.fork_rng([]),
        sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(action="ignore"),
        quiet(),
    ):  # fmt: skip
        traces = []
        if example_inputs is not None:
            call = _example_call(twin, example_inputs)
            try:
                traces.append(traced(twin, call))
            except Exception as error:
                raise ValueError(
                    f"the module's forward fails on example_inputs: {error!r}"
                ) from error
            seen.update(traces[0].weights)
        return [*traces, *visit(twin, None)]
