"""Keeps a model's ranks in agreement where each works by itself: on errors, on new weights, and on
random numbers."""

import contextlib
import pickle
import random
import time
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from anyshard import _C
from anyshard._errors import MismatchError
from anyshard._fully_sharded.forward import cut_new_weights
from anyshard._sharded import ShardedTensor, shard_module
from anyshard._sharded.core.mesh import Mesh
from anyshard._sharded.core.seeds import default_generator
from anyshard._torch.compiler import never_compile
from anyshard._torch.modules import modules_of, parameters_of

_T = TypeVar("_T")
PATIENCE = 20.0  # seconds for which the first rank waits for the others to begin a save


@contextlib.contextmanager
def together(mesh: Mesh | None, name: str, settings: str = "") -> Iterator[None]:
    """If the block raises on any rank, all raise. They must agree on `settings`. It may be nested."""
    if mesh is None:
        yield
        return
    group = mesh.everyone[0]
    try:
        try:
            yield
        except Exception as error:
            if "_is_shared" in vars(error):
                raise
            _C.refuse(group, error)
        _C.share(group, [], name, settings)
    except Exception as error:
        vars(error)["_is_shared"] = True
        raise


def expect_all_ranks(mesh: Mesh | None, name: str) -> None:
    """Raises after a short wait if only the first rank has made a call, as is usual for a save
    under DDP.

    The other ranks may be doing anything, so they are counted through the store and not by a
    collective, which leaves the group usable. They themselves wait for the group's whole timeout,
    since the first rank often has other work.
    """
    if mesh is None:
        return
    assert dist.group.WORLD is not None
    store, group, others = dist.group.WORLD.get_group_store(), mesh.everyone[0], len(mesh.ranks) - 1
    key, end = (
        f"anyshard-arrived-{zlib.crc32(repr(mesh.ranks).encode())}",
        time.monotonic() + PATIENCE,
    )
    pause = 0.0005
    store.add(key, int(mesh.position > 0))
    try:
        while mesh.position == 0 and (arrived := store.add(key, 0)) < others:
            if any(group.has_lost(rank) for rank in range(group.size) if rank != group.rank):
                break
            if time.monotonic() > end:
                raise MismatchError(
                    f"rank {mesh.ranks[0]} called {name}, and {others - arrived} of the other "
                    f"{others} ranks did not within {PATIENCE:g} s. Each holds a part of the model, "
                    "so every rank must make the call, and only the first writes. If they are just "
                    "late, put dist.barrier() before it."
                )
            time.sleep(pause := min(2 * pause, 0.1))
        _C.share(group, [], name, "")
    finally:
        store.add(key, -int(mesh.position > 0))


@never_compile
def agree_on_new_weights(model: nn.Module, mesh: Mesh, *, for_good: bool = True) -> None:
    """Gives all ranks the first rank's values of new weights, such as an adapter or a new head,
    which each rank has drawn for itself."""
    cut_new_weights(model)
    if has_new_weights(modules_of(model)):
        new = nn.ParameterList(filter(_is_new, model.parameters()))
        for i, x in enumerate(filter(_is_new, model.buffers())):
            new.register_buffer(f"buffer{i}", x)
        shard_module(new, mesh.device_mesh, {})
        if for_good:
            mark_as_agreed(model)


def _is_new(x: torch.Tensor) -> bool:
    return type(x) is not ShardedTensor and "_is_agreed" not in vars(x)


def has_new_weights(modules: list[nn.Module]) -> bool:
    return any(map(_is_new, parameters_of(modules)))


def mark_as_agreed(model: nn.Module) -> None:
    for x in (*model.parameters(), *model.buffers()):
        vars(x)["_is_agreed"] = True


@never_compile
def first_ranks(value: _T, mesh: Mesh | None) -> _T:
    """The first rank's `value`, on every rank."""
    if mesh is None:
        return value
    box = [value]
    for m, group in enumerate(mesh.process_groups):
        line = [0 if other == m else at for other, at in enumerate(mesh.coordinates)]
        dist.broadcast_object_list(box, int(mesh.device_mesh.mesh[tuple(line)]), group)
    return box[0]


@never_compile
def _random_state(generators: list[torch.Generator]) -> Any:
    states = [each.get_state().numpy().tobytes() for each in generators]
    return random.getstate(), np.random.get_state(), states


@never_compile
def _set_random_state(generators: list[torch.Generator], state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    for generator, data in zip(generators, state[2], strict=True):
        generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))


@contextlib.contextmanager
def random_as_first_rank(mesh: Mesh | None, name: str) -> Iterator[None]:
    """Gives every rank the first rank's random state within the block, so that sampling, skipped
    layers and dropout on plain tensors agree.

    A rank that was seeded differently gets its own state back afterwards.
    """
    if mesh is None:
        yield
        return
    generators = list(map(default_generator, dict.fromkeys([torch.device("cpu"), mesh.device])))
    own = _random_state(generators)
    digests = _C.share(mesh.everyone[0], [digest := zlib.crc32(pickle.dumps(own))], name, "")
    first_digest = digest
    if len(set(digests)) > 1:
        first, first_digest = first_ranks((own, digest), mesh)
        _set_random_state(generators, first)
    try:
        yield
    finally:
        if first_digest != digest:
            _set_random_state(generators, own)


def on_device_of(mesh: Mesh | None) -> contextlib.AbstractContextManager[Any]:
    """A context that selects this rank's device, for a thread other than the one that set it."""
    index = mesh.device.index if mesh else None
    return contextlib.nullcontext() if index is None else torch.accelerator.device_index(index)
