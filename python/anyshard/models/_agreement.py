"""Keeps the ranks of a model alike where each works by itself: in errors, and in random numbers."""

import contextlib
import pickle
import random
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from anyshard import _C
from anyshard._sharded.mesh import Mesh
from anyshard._torch.compiler import never_compile

_T = TypeVar("_T")


@contextlib.contextmanager
def together(mesh: Mesh, name: str, settings: str = "") -> Iterator[None]:
    """If the block raises on any rank, all raise. They must agree on `settings`. It may be nested."""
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


@never_compile
def first_ranks(value: _T, mesh: Mesh) -> _T:
    """The first rank's `value`, on every rank."""
    box = [value]
    for m, group in enumerate(mesh.process_groups):
        line = [0 if other == m else at for other, at in enumerate(mesh.coordinates)]
        dist.broadcast_object_list(box, int(mesh.device_mesh.mesh[tuple(line)]), group)
    return box[0]


@never_compile
def _random_state(on_gpu: bool) -> Any:
    generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if on_gpu else [])]
    return random.getstate(), np.random.get_state(), [x.numpy().tobytes() for x in generators]


@never_compile
def _set_random_state(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    for setter, data in zip(
        (torch.set_rng_state, torch.cuda.set_rng_state), state[2], strict=False
    ):
        setter(torch.frombuffer(bytearray(data), dtype=torch.uint8))


@contextlib.contextmanager
def random_as_first_rank(mesh: Mesh, name: str) -> Iterator[None]:
    """Sampling, skipped layers and dropout on a plain tensor are then the same on every rank.

    A rank that was seeded otherwise has its own state back afterwards.
    """
    own = _random_state(mesh.device_mesh.device_type == "cuda")
    digests = _C.share(mesh.everyone[0], [digest := zlib.crc32(pickle.dumps(own))], name, "")
    first_digest = digest
    if len(set(digests)) > 1:
        first, first_digest = first_ranks((own, digest), mesh)
        _set_random_state(first)
    try:
        yield
    finally:
        if first_digest != digest:
            _set_random_state(own)
