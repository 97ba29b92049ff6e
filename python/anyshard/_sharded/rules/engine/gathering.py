"""The last resort: an operation gets its operands whole, and the user a warning."""

import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._errors import GatherWarning
from anyshard._sharded.core.moves import as_copy, to_spec
from anyshard._sharded.core.registry import no_rule
from anyshard._sharded.core.seeds import seeding
from anyshard._sharded.core.spec import Spec, scalar_on
from anyshard._sharded.core.step import Function, Step, check_not_copied, composite, operands_within
from anyshard._sharded.core.tensor import ShardedTensor, call_again, mesh_among, spec_in
from anyshard._sharded.rules.engine import replicated
from anyshard._torch import dispatching
from anyshard._torch.dispatching import is_in_place, name_of
from anyshard._torch.tensors import version_of

_FOR_ANY = "If it can run on each piece alone, use local_map or register_rule."


def _depth_of_user() -> int:
    """The `stacklevel` of the nearest code that is neither anyshard's nor torch's."""
    frame, depth = inspect.currentframe(), 0
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("anyshard", "torch"):
        frame, depth = frame.f_back, depth + 1
    return depth


def warn(func: Function, operands: Sequence[Any], way_out: str = _FOR_ANY) -> None:
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in operands)
    listed = " and ".join(f"{tuple(x.shape)} as {list(x.placements)}" for x in operands)
    name = name_of(func) if name_of(func).endswith("__") else name_of(func).lstrip("_")
    message = f"{name} gathers {size} bytes to every rank, of shape {listed}. {way_out}"
    warnings.warn(GatherWarning(message), stacklevel=_depth_of_user())


def _is_spread(spec: Spec) -> bool:
    cutting = spec.cutting(*range(len(spec.shape)))
    return 0 not in spec.shape and any(spec.mesh.shape[m] > 1 for m in cutting)


def gathered(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Runs any function on whole operands. What it writes goes back to the pieces."""
    given = _C.tensors_in((args, kwargs))
    mesh = mesh_among(given)
    apart = {id(x): x for x in given if not spec_in(x, mesh).replicated}
    targets = dispatching.written_arguments(func, args, kwargs), args[: is_in_place(func, kwargs)]
    updated = [x for x in _C.tensors_in(targets) if id(x) in apart]
    for x in updated:
        check_not_copied(x._spec)
    if spread := [x for x in apart.values() if _is_spread(x._spec)]:
        warn(func, spread)

    def whole_of(x: Any) -> Any:
        target = x._spec.with_parts(mesh.whole)
        if x.is_sparse or any(x is y for y in updated):
            return to_spec(x, target)
        return as_copy(x, target, "an operation that gathered its operand")

    wholes = {key: whole_of(x) for key, x in apart.items()}
    before = {key: (_state(func, whole), whole.grad_fn) for key, whole in wholes.items()}
    args, kwargs = _C.substituted((args, kwargs), [wholes.get(id(x), x) for x in given])
    call = seeding(lambda *a, **k: call_again(func, a, k), scalar_on(mesh), given[0].device)
    result = call(*args, **kwargs)
    # Clone first: writing one operand back makes the gathered copies of its aliases stale.
    written = [
        (apart[key], whole.clone(), whole.grad_fn is not before[key][1])
        for key, whole in wholes.items()
        if any(apart[key] is y for y in updated) or _state(func, whole) != before[key][0]
    ]
    for x, values, has_history in written:
        with torch.set_grad_enabled(torch.is_grad_enabled() and has_history):
            _write_back(func, x, values)
    originals = {id(whole): apart[key] for key, whole in wholes.items()}
    return _C.substituted(result, [originals.get(id(y), y) for y in _C.tensors_in(result)])


def for_empty_result(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For a call that torch refuses or gives no elements. There is nothing to warn of."""
    given = _C.tensors_in((args, kwargs))
    wholes = [
        to_spec(x, x._spec.with_parts(x._spec.mesh.whole)) if type(x) is ShardedTensor else x
        for x in given
    ]
    return gathered(func, *(whole := _C.substituted((args, kwargs), wholes))[0], **whole[1])


def _state(func: Function, whole: Any) -> tuple[int, int]:
    """Changes if `func` writes to `whole`. A user's kernel may do so without bumping its version."""
    piece = whole.detach().to_local()
    is_read = piece.is_cpu or piece.is_inference() or not dispatching.is_torchs_own(func)
    is_readable = piece.layout == torch.strided and not piece.is_meta
    return version_of(whole), _C.checksum(piece, 0) if is_read and is_readable else 0


def _write_back(func: Function, x: ShardedTensor, whole: Tensor) -> None:
    if whole.shape == x.shape:
        x.copy_(whole)
    elif x._spec.partial or whole.requires_grad:
        way_out = "Use the form that returns a new tensor."
        no_rule(func, "to reshape in place on a Partial, or a tensor that requires grad", way_out)
    else:
        x.data = whole


def seeded_on_replicas(func: Function, *args: Any, **kwargs: Any) -> Step:
    """For a random function that has no rule for shards. Its replicas must still agree."""
    operands = operands_within((args, kwargs))
    if not all(x.spec.replicated for x in operands):
        return composite(gathered)
    step = replicated.on_replicas(func, args, kwargs, operands)
    return step._replace(call=seeding(func, step.result, operands[0].device))
