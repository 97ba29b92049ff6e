"""Gives a forward its whole weights, and keeps autograd from holding on to them."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard import _C
from anyshard._fully_sharded.gradients import give_history, open_session, session_of_backward
from anyshard._fully_sharded.session import Kind, Session, unobserved
from anyshard._fully_sharded.weights import Layer, Weight
from anyshard._sharded.core import origins
from anyshard._sharded.core.tensor import label
from anyshard._torch.compiler import never_compile
from anyshard._torch.tensors import (
    as_pieces,
    backward_id,
    identity_of_storage,
    no_torch_function,
    version_of,
)

_COPY_OF = "_anyshard_weights"  # on a storage: the weights that it has copies of, by offset


class WholeWeight(Tensor):
    """A plain tensor, except that a write through `.data` is noticed. It would be lost."""

    __torch_function__ = no_torch_function

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise RuntimeError("a fully sharded weight cannot be assigned to within a forward")


def _writes_to(x: Tensor) -> object:
    """Changes with any write to a ShardedTensor, also one through `.data`."""
    with as_pieces():
        return identity_of_storage(x), _C.state_of(x)[0]


def turn_to(session: Session, layer: Layer | None) -> None:
    """None ends a pass."""
    if layer is not session.layer:
        written = [x.name for x, whole, before in session.writes if _writes_to(whole) != before]
        session.wholes, session.layer, session.writes = {}, None, []
        if written:
            raise RuntimeError(f"{written[0]} was written to within a fully sharded forward")
        with unobserved():
            session.exchange.turn_to(layer, [x.layer for x in session.calls if x.layer])
        session.layer = layer


def _values(session: Session, weight: Weight, dtype: torch.dtype) -> Tensor:
    if weight.device.type == "meta":
        raise RuntimeError(
            f"{weight.name} is on the meta device. Call to_empty(device=...) after fully_shard, "
            "and then initialise or load the weights."
        )
    if weight.dim is not None:
        turn_to(session, weight.layer)
    with unobserved():
        if weight.dim is None:
            return _C.versioned_as(weight.piece.to(dtype), weight.param)
        values, is_copy = session.exchange.values(weight)
        if is_copy or values.dtype != dtype:
            values = values.to(dtype)
            offset = values.storage_offset() * values.itemsize
            vars(values.untyped_storage()).setdefault(_COPY_OF, {})[offset] = weight, dtype
        return _C.versioned_as(values, weight.param)


def whole_of(
    session: Session, weight: Weight, dtype: torch.dtype | None = None, *, for_graph: bool = False
) -> Tensor:
    """The weight without its fully sharded cut. A compiled graph takes no subclass of ours."""
    wants_grad = torch.is_grad_enabled() and weight.param.requires_grad
    key = weight, dtype, wants_grad, for_graph
    if (whole := session.wholes.get(key)) is not None:
        return whole
    whole = _values(session, weight, dtype or weight.seen_dtype)
    if wants_grad:
        give_history(whole, weight, session)
    if spec := weight.seen_spec:
        _C.set_origin(label(whole, spec), origins.new(spec.mesh, zlib.crc32(weight.name.encode())))
        session.writes.append((weight, whole, _writes_to(whole)))
    elif not for_graph:
        whole.__class__ = WholeWeight
    if weight.dim is not None:
        session.wholes[key] = whole
    return whole


class _Saved(NamedTuple):
    """In place of a view of a whole weight that autograd has saved."""

    weight: Weight
    dtype: torch.dtype
    geometry: tuple[torch.Size, tuple[int, ...], int]
    version: int

    def again(self) -> Tensor:
        weight, settings = self.weight, self.weight.settings
        with as_pieces():
            _check_version(weight.param, self.version, weight.name)
        if backward_id() < 0 and open_session(settings) is None:
            raise RuntimeError(
                f"{weight.name} was freed after its use, and returns only in backward"
            )
        session = session_of_backward(settings)
        if session.weights.get(id(weight.param)) is not weight:
            raise RuntimeError(f"{weight.name} was replaced or converted since the forward")
        values, (shape, strides, offset) = _values(session, weight, self.dtype), self.geometry
        with unobserved():
            return values.as_strided(shape, strides, values.storage_offset() + offset)


def _check_version(x: Tensor, version: int, name: str) -> None:
    """Autograd leaves this check out where there are hooks for saved tensors."""
    if version_of(x) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: {name} is at version {version_of(x)}; expected version {version} instead."
        )


@never_compile
def _pack(outer: Callable[[Tensor], Any] | None, x: Tensor) -> Any:
    with as_pieces():
        is_dense = x.layout == torch.strided and not (x.is_nested or x.is_conj() or x.is_neg())
        if is_dense and (copies := vars(x.untyped_storage()).get(_COPY_OF)):
            offset = x.storage_offset() * x.itemsize
            start = max((each for each in copies if each <= offset), default=None)
            if start is not None and copies[start][1] == x.dtype:
                geometry = x.shape, x.stride(), (offset - start) // x.itemsize
                return _Saved(copies[start][0], x.dtype, geometry, version_of(x))
        if outer is None:
            return x.detach(), version_of(x)
    return outer(x)


@never_compile
def _unpack(outer: Callable[[Any], Tensor] | None, packed: Any) -> Tensor:
    if type(packed) is _Saved:
        return packed.again()
    if outer:
        return outer(packed)
    x, version = packed
    _check_version(x, version, f"a tensor of shape {tuple(x.shape)}")
    return x  # type: ignore[no-any-return]


def hooks_that_free_weights(session: Session, outer: Any) -> Any:
    """A context in which autograd saves no copy of a whole weight, and gathers it again. `outer` are
    the hooks that are active."""
    pack, unpack = outer or (None, None)
    # Checkpointing saves nothing, and counts the tensors that it is asked to.
    is_checkpoint = getattr(pack, "__module__", "") == "torch.utils.checkpoint"
    is_ours = getattr(pack, "func", None) is _pack
    if is_checkpoint or is_ours or session.kind is Kind.BACKWARD or backward_id() >= 0:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        functools.partial(_pack, pack), functools.partial(_unpack, unpack)
    )
