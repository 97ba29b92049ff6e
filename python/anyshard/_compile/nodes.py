"""Runs a node of Dynamo's graph on stand-ins: tensors that have shapes and layouts, but no data."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from anyshard import _C
from anyshard._compile.recorder import Recorder
from anyshard._errors import NoRuleError
from anyshard._sharded.core.executor import moving_views
from anyshard._sharded.core.registry import RULES
from anyshard._sharded.core.spec import Ints, Spec
from anyshard._sharded.core.tensor import ShardedTensor, label
from anyshard._torch import dispatching, graphs
from anyshard._torch.compiler import as_one_node

# The keys of a node's `meta`.
INPUT, SEEN, LATE = "anyshard_input", "anyshard_seen", "anyshard_late"

Valuing = Callable[[Any], Any]  # gives the value of a number that may be symbolic


class Plain(NamedTuple):
    """A tensor as it was when a node used it. Its lengths may be symbolic."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool

    @staticmethod
    def of(x: Tensor) -> "Plain":
        return Plain(tuple(x.shape), x.stride(), x.dtype, x.device, x.requires_grad, x.is_leaf)

    def stand_in(self, value_of: Valuing) -> Tensor:
        shape, strides = ([value_of(n) for n in each] for each in (self.shape, self.strides))
        x = graphs.unfilled(shape, strides, self.dtype, self.device)
        return graphs.with_history(x, is_leaf=self.is_leaf) if self.requires_grad else x


class _Refreshed:
    """Stands for the `Copy` of an input, which is brought up to date before the graph runs."""

    def refresh(self, *_: Any) -> None:
        pass

    def storages_of_bases(self) -> set[int]:
        return set()


REFRESHED = _Refreshed()


@dataclass(frozen=True)
class Input:
    """A sharded input of a graph. Only lengths that are not cut may be symbolic."""

    spec: Spec  # at the lengths of the first call
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    piece: Plain
    origin: _C.Origin  # without its digest and claims
    is_copy: bool
    storage: int

    def stand_in(self, value_of: Valuing) -> ShardedTensor:
        spec = self.spec
        if (shape := tuple(map(value_of, self.shape))) != spec.shape:
            spec = spec.viewed(shape, spec.parts, tuple(map(value_of, self.strides)))
        piece = self.piece.stand_in(value_of)
        _C.set_origin(x := label(piece, spec), self.origin)
        if self.is_copy:
            x._copy = REFRESHED
        return x


@dataclass(frozen=True)
class Seen:
    """The circumstances in which Dynamo met a node with a sharded operand."""

    has_grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]  # for each type of device where it is on
    views_may_move: bool
    plain: dict[fx.Node, Plain]

    @staticmethod
    def now(operands: list[fx.Node], sharded: list[fx.Node], may_move: bool) -> "Seen":
        examples = {each: graphs.example_of(each) for each in operands}
        tensors = {each: x for each, x in examples.items() if isinstance(x, Tensor)}
        devices = sorted({x.device.type for x in tensors.values()})
        casting = [
            d
            for d in devices
            if torch.amp.is_autocast_available(d) and torch.is_autocast_enabled(d)
        ]
        return Seen(
            torch.is_grad_enabled(), tuple((d, torch.get_autocast_dtype(d)) for d in casting),
            may_move, {each: Plain.of(x) for each, x in tensors.items() if each not in sharded},
        )  # fmt: skip

    def enter(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(torch.set_grad_enabled(self.has_grad))
        casting = dict(self.autocast)
        for device in {"cpu", *casting, *(x.device.type for x in self.plain.values())} - {"meta"}:
            # Autocast's cache would hand a cast from one graph to another.
            if device in casting or torch.is_autocast_enabled(device):
                stack.enter_context(
                    torch.autocast(
                        device, casting.get(device), device in casting, cache_enabled=False
                    )
                )
        stack.enter_context(moving_views(self.views_may_move))


# Calls that change a tensor or hide a derivative, where no operator shows it.
_UNSEEN = Tensor.set_, Tensor.requires_grad_, Tensor.detach_
_UNSEEN_MODULES = (
    "torch._functorch",
    "torch._C._functorch",
    "torch._dynamo",
    "torch.autograd",
    "torch.distributed",
)


def _is_followed(target: Any) -> bool:
    """Whether all that a call does shows in its operators."""
    if dispatching.is_operator(target):
        return target in RULES or getattr(target, "namespace", "") != "anyshard"
    home = str(getattr(target, "__module__", ""))
    if graphs.is_higher_order(target) or target in _UNSEEN or home.startswith(_UNSEEN_MODULES):
        return False
    is_known = dispatching.is_torchs_own(target) or home in (
        "_operator",
        "builtins",
        "einops.einops",
    )
    return is_known or target is as_one_node


def name_of(node: fx.Node) -> str:
    if node.target is as_one_node:
        return str(node.args[0])
    return node.target if isinstance(node.target, str) else dispatching.name_of(node.target)


def call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    if node.target is graphs.GET_DATA:
        return args[0].data
    return node.target(*args, **kwargs)  # type: ignore[operator]


def run(
    recorder: Recorder,
    node: fx.Node,
    seen: Seen,
    value_of: Callable[[fx.Node], Any],
    *,
    warns: bool = False,
) -> Any:
    """`value_of` gives a stand-in or a number for each of the node's operands."""
    if node.op != "call_method" and not _is_followed(node.target):
        raise NoRuleError(f"a graph cannot follow {name_of(node)} on a ShardedTensor")
    args, kwargs = thawed(fx.map_arg((node.args, node.kwargs), value_of))
    with contextlib.ExitStack() as stack:
        seen.enter(stack)
        if not warns:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        with recorder.running():
            return call(node, args, kwargs)


def thawed(value: Any) -> Any:
    """A graph has lists and dicts of its own classes."""
    if isinstance(value, dict):
        return {key: thawed(item) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(thawed, value))
    return value


def numbers_in(example: Any, value_of: Valuing) -> Any:
    """The value of a node that gives no tensor, such as a shape."""
    if isinstance(example, list | tuple):
        return tuple(numbers_in(item, value_of) for item in example)
    return value_of(example)


def shape_of(x: Any) -> Ints:
    return x._spec.shape if type(x) is ShardedTensor else tuple(x.shape)
