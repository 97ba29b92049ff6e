"""The functions on lists of tensors that optimizers and gradient clipping call."""

import itertools
from typing import Any

from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.registry import no_rule
from anyshard._sharded.core.step import Function, Kind, Operand, Step, check_writable, composite
from anyshard._sharded.core.tensor import spec_or_none
from anyshard._torch.dispatching import is_in_place


def foreach(func: Function, *args: Any, single: Function, **kwargs: Any) -> Any:
    """Calls `single` on each entry, so that the entries may be plain or on different meshes."""
    count = len(next(x for x in args if isinstance(x, list | tuple)))
    if len(args) > 3:  # only addcmul and addcdiv have a fourth, which `single` takes by name
        if isinstance(scalars := args[3], Tensor):
            _C.refuse_tracers("a tensor of scalars")
            scalars = scalars.tolist()
        args, kwargs = args[:3], {"value": scalars}

    def entry(value: Any, i: int) -> Any:
        return value[i] if isinstance(value, list | tuple) else value

    results = tuple(
        single(*(entry(x, i) for x in args), **{key: entry(x, i) for key, x in kwargs.items()})
        for i in range(count)
    )
    return args[0] if is_in_place(func, kwargs) else results


def fused(func: Function, params: list[Operand], *args: Any, **kwargs: Any) -> Step:
    """A parameter's gradient and state are sharded as it is, so each rank steps its own piece."""

    def place(x: Operand) -> Any:
        spec = x.own_spec
        return (x.shape, spec.mesh, spec.parts) if spec and not spec.replicated else x.shape

    for others in (x for x in args if isinstance(x, list | tuple) and x):
        for param, other in zip(params, others, strict=True):
            check_writable(param)
            is_partial = param.own_spec and param.own_spec.partial
            if is_partial or (other.ndim > 0 and place(other) != place(param)):
                no_rule(
                    func, "for a Partial, or for state that is not sharded as its parameter is",
                    "Redistribute those, or pass fused=False.",
                )  # fmt: skip
    if len({x.own_spec.mesh for x in params if x.own_spec}) > 1:
        return composite(_one_mesh_at_a_time)  # a call can set origins on one mesh only
    return Step(Kind.PLAIN, written=tuple(x.index for x in params))


def _one_mesh_at_a_time(func: Function, *lists: Any, **options: Any) -> None:
    meshes = [spec and spec.mesh for spec in map(spec_or_none, lists[0])]
    for mesh in dict.fromkeys(meshes):
        chosen = [each is mesh for each in meshes]
        func(*(list(itertools.compress(values, chosen)) for values in lists), **options)


def unscale(func: Function, grads: list[Operand], found_inf: Operand, *_: Any) -> Step:
    """GradScaler's step. All ranks learn of an infinite gradient, and so skip the update alike."""
    specs = [x.own_spec for x in grads if x.own_spec]
    groups = {
        id(s.mesh.groups[m]): s.mesh.groups[m] for s in specs for m, p in enumerate(s.parts) if p
    }
    for x in grads:
        check_writable(x)

    def call(grads: Any, found_inf: Tensor, inv_scale: Tensor) -> None:
        func(grads, found_inf, inv_scale)
        for group in groups.values():
            found_inf.copy_(_C.all_reduce(group, found_inf, "max", None, None, False))

    return Step(Kind.PLAIN, call=call, written=tuple(x.index for x in grads))
