"""The functions on lists of tensors that optimizers and gradient clipping call."""

from typing import Any

import torch
from torch import Tensor

from anyshard import _private
from anyshard._sharded import writes
from anyshard._sharded.registry import ALWAYS, Function, name_of, no_rule
from anyshard._sharded.tensor import ShardedTensor

_OTHER_NAMES = {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}


def _foreach(func: Function, *args: Any, **kwargs: Any) -> Any:
    """One call for each entry, so that the entries may be plain or on different meshes."""
    name = name_of(func).removeprefix("_foreach_")
    count = len(next(x for x in args if isinstance(x, list | tuple)))
    if name.startswith("addc") and len(args) > 3:
        scalars = args[3].tolist() if isinstance(args[3], Tensor) else args[3]
        args, kwargs = args[:3], {"value": scalars}
    single: Any = {"norm": torch.linalg.vector_norm, "pow": torch.pow}.get(name)
    single = single or getattr(Tensor, _OTHER_NAMES.get(name, name), None) or no_rule(func)

    def entry(value: Any, i: int) -> Any:
        return value[i] if isinstance(value, list | tuple) else value

    results = tuple(
        single(*(entry(x, i) for x in args), **{key: entry(x, i) for key, x in kwargs.items()})
        for i in range(count)
    )
    return args[0] if name.endswith("_") else results


def _fused(func: Function, params: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """A parameter's gradient and state lie as it does, so the step is a local one."""

    def place(x: Tensor) -> Any:
        if type(x) is not ShardedTensor or x._spec.replicated:
            return x.shape
        return x._spec.mesh, x._spec.shape, x._spec.parts

    for others in (x for x in args if isinstance(x, list | tuple) and x):
        for param, other in zip(params, others, strict=True):
            writes.announce(param)
            partial = type(param) is ShardedTensor and param._spec.partial
            if partial or (other.dim() > 0 and place(other) != place(param)):
                no_rule(func, "for a Partial, or for state that is not sharded as its parameter is")
    with _private.as_pieces():
        return func(params, *args, **kwargs)


ALWAYS.update(dict.fromkeys(_private.functions_named("_foreach_"), _foreach))
for _kind in ("adam", "sgd", "adagrad"):
    ALWAYS.update(dict.fromkeys(_private.functions_named(f"_fused_{_kind}"), _fused))
