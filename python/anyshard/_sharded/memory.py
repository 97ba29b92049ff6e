"""A piece's raw memory."""

import inspect
from collections.abc import Iterator
from typing import Any

from anyshard._sharded import copies
from anyshard._sharded.registry import no_rule
from anyshard._sharded.rules.moves import to_spec
from anyshard._sharded.spec import scalar_on
from anyshard._sharded.step import Function
from anyshard._sharded.tensor import ShardedTensor
from anyshard._torch.hooks import STAGERS
from anyshard._torch.tensors import as_pieces

# These take a tensor's address and its global shape, and write that much memory to a file. They ask
# for the address before they touch any file, to find tied weights.
_SAVERS = ("safetensors", "huggingface_hub.serialization")


def _callers() -> Iterator[str]:
    """The modules of the code on the stack, nearest first."""
    frame = inspect.currentframe()
    while frame is not None:
        if not (module := str(frame.f_globals.get("__name__"))).startswith("anyshard."):
            yield module
        frame = frame.f_back


def address(func: Function, x: ShardedTensor) -> Any:
    caller = next((module for module in _callers() if not module.startswith("torch.")), "")
    if x._spec.replicated:
        copies.refresh(x)
    elif caller.startswith(_SAVERS):
        # Not a NoRuleError, which those callers would take for a tensor without memory.
        raise RuntimeError(
            f"{caller} would save this rank's piece of a ShardedTensor as if it were the whole. "
            "Call state = anyshard.full_state_dict(model) on every rank and save that, as in "
            "model.save_pretrained(folder, state_dict=state)."
        )
    with as_pieces():
        found = func(x)
    # An empty piece has the address 0. The stagers of checkpoints take that for a tensor with no
    # data, and would then leave out of their gather the ranks that hold nothing.
    return 1 if found == 0 and not x.is_meta and next(_callers()) == STAGERS else found


def export(func: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    if not x._spec.replicated:
        no_rule(func, "for a tensor that is not replicated", "Use full_tensor() or to_local().")
    return func(x.to_local(), *args, **kwargs)


def assign_data(func: Function, x: ShardedTensor, data: Any) -> None:
    """`x.data = data`. A plain tensor of x's shape is cut as x is, and any other replicates x."""
    if type(data) is not ShardedTensor and data.shape == x.shape:
        data = to_spec(data, x._spec.dense())
    with as_pieces():
        func(x, data)
    if type(data) is ShardedTensor:
        x._spec, x._copy = data._spec, data._copy
    else:
        scalar = scalar_on(x._spec.mesh)
        x._spec, x._copy = scalar.viewed(data.shape, scalar.parts, data.stride()), None
