"""The places where autograd would show a user's code the gradient of a piece."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from anyshard import _C
from anyshard._torch.compiler import inline_only, never_compile
from anyshard._torch.dispatching import Function

# The native `apply` behind every custom Function, and the attributes of its `ctx` that
# `save_for_backward` and `mark_dirty` set.
FUNCTION_APPLY, TO_SAVE, DIRTY_TENSORS = (
    vars(torch._C._FunctionBase)[name] for name in ("apply", "to_save", "dirty_tensors")
)
_wrapped: set[type] = set()


def before_seeding_backward(convert: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
    """Passes the gradients that `backward` and `grad` are given through `convert`."""
    make = torch.autograd._make_grads

    @functools.wraps(make)
    def converted(outputs: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        return make(outputs, convert(grads), *args, **kwargs)

    torch.autograd._make_grads = inline_only(converted)


def watch_functions(after_apply: Function, on_save: Function, on_dirty: Function) -> None:
    """For calls of a custom `autograd.Function` that take, give, save or write a ShardedTensor."""
    _C.watch_results(FUNCTION_APPLY, after_apply)
    _C.intercept(TO_SAVE, on_save)
    _C.intercept(DIRTY_TENSORS, on_dirty)


def wrap_node_hooks(kind: Any, after: Function, before: Function, on_edges: Function) -> None:
    """For a class of autograd nodes, `after` and `before` stand in for `register_hook` and
    `register_prehook`, and get the original first. `on_edges` sees each `next_functions`."""
    kind = next(each for each in kind.__mro__ if "next_functions" in vars(each))
    if kind in _wrapped:
        return
    _wrapped.add(kind)
    register_hook, register_prehook = kind.register_hook, kind.register_prehook
    edges_of = kind.next_functions.__get__

    def next_functions(node: Any) -> Any:
        on_edges(node, edges := edges_of(node))
        return edges

    members = {
        "register_hook": never_compile(lambda node, hook: after(register_hook, node, hook)),
        "register_prehook": never_compile(lambda node, hook: before(register_prehook, node, hook)),
        "next_functions": property(never_compile(next_functions)),
    }
    for name, member in members.items():
        _C.replace_member(kind, name, member)


def keep_inputs_of_checkpoints(remember: Callable[[Any], Callable[[Any], Any]]) -> None:
    """Under hooks for saved tensors, a checkpoint's inputs come back as new, plain tensors.
    `remember(input)` gives the function that makes one what it was."""
    frame: Any = torch.utils.checkpoint._CheckpointFrame
    if not hasattr(frame, "save_inputs"):  # older releases save them in a custom Function
        return
    save, get = frame.save_inputs, frame.get_inputs

    def save_inputs(self: Any, *args: Any) -> None:
        self._anyshard = list(map(remember, args))
        save(self, *args)

    def get_inputs(self: Any) -> list[Any]:
        return [restore(x) for restore, x in zip(self._anyshard, get(self), strict=True)]

    frame.save_inputs, frame.get_inputs = never_compile(save_inputs), never_compile(get_inputs)
