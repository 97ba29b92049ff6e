"""Hooks on autograd's nodes, which see the gradients of pieces, are right or refused.

A node is marked when `grad_fn` gives it out, or `next_functions` of a marked one does. Its class
then gets methods that look for the mark. All other nodes behave as before.
"""

from typing import Any

from anyshard._errors import NoRuleError
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.tensor import ShardedTensor, spec_or_none
from anyshard._sharded.interop.custom_functions import Labelling
from anyshard._sharded.interop.gradients import labelled, piece_of
from anyshard._torch import patches, tensors
from anyshard._torch.compiler import never_compile
from anyshard._torch.dispatching import Function
from anyshard._torch.tensors import as_pieces

# In a node's `metadata`: the spec of its one result, or _PLAIN, or None where that is not known.
_MARK, _PLAIN = "anyshard", "plain"


def grad_fn(func: Function, x: ShardedTensor) -> Any:
    with as_pieces():
        node = func(x)
    return node and mark(node, x._spec)


def mark(node: Any, spec: Spec | None = None) -> Any:
    if not isinstance(node, tensors.LEAF_NODE):  # a leaf's node needs no mark: it has its tensor
        has_one_result = spec is not None and tensors.count_results(node) == 1
        node.metadata[_MARK] = spec if has_one_result else node.metadata.get(_MARK)
        _guard(type(node))
    return node


def mark_as_gathered(node: Any) -> None:
    """For the node of `full_tensor()`: it gets a plain gradient, and gives that of a piece."""
    mark(node).metadata[_MARK] = _PLAIN


def _mark_of(node: Any) -> tuple[bool, Any]:
    if isinstance(node, tensors.LEAF_NODE):
        spec = spec_or_none(node.variable)
        return spec is not None and not spec.replicated, spec
    return _MARK in node.metadata, node.metadata.get(_MARK)


def _refuse(name: str) -> Any:
    raise NoRuleError(
        f"{name} on this autograd node would see the gradients of this rank's pieces. Use "
        "register_hook on the ShardedTensor itself, or a module's register_full_backward_hook."
    )


@never_compile
def _register_hook(register: Function, node: Any, hook: Function) -> Any:
    is_safe = isinstance(node, Labelling) or not _mark_of(node)[0]
    return register(node, hook) if is_safe else _refuse("register_hook")


@never_compile
def _register_prehook(register: Function, node: Any, hook: Function) -> Any:
    is_marked, spec = _mark_of(node)
    if isinstance(node, Labelling) or not is_marked or spec is _PLAIN:
        return register(node, hook)

    def labelled_hook(grads: tuple[Any, ...]) -> Any:
        result = hook((labelled(grads[0], spec),))
        return result and tuple(piece_of(grad, spec) for grad in result)

    return register(node, labelled_hook) if spec else _refuse("register_prehook")


@never_compile
def _mark_next(node: Any, edges: Any) -> None:
    for each, _ in edges if _mark_of(node)[0] else ():
        if each is not None:
            mark(each)


def _guard(kind: type) -> None:
    patches.wrap_node_hooks(kind, _register_hook, _register_prehook, _mark_next)


on_first_mesh.append(lambda: _guard(tensors.LEAF_NODE))
