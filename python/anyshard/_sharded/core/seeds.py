"""Random numbers that depend on an element's global index, and not on the layout or on how the other
ranks were seeded."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._errors import NoRuleError
from anyshard._sharded.core.spec import Spec, spec_of
from anyshard._torch import dispatching
from anyshard._torch.dispatching import Function

_MOST_KEYS = 2**62
_MOST_RUNS = 8
_NO_REPLAY = (
    "this operation on a ShardedTensor is random, or has no rule and may be. It reseeds a generator, "
    "which a CUDA graph or a traced graph cannot replay. The dropouts, fills such as normal_, and "
    "rand_like and its like can be captured, unless they are given a generator."
)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]  # type: ignore[no-any-return]


def _place(spec: Spec) -> list[int]:
    return [at for at, part in zip(spec.mesh.coordinates, spec.parts, strict=True) if part]


def _groups_of_replicas(spec: Spec) -> list[_C.Group]:
    pairs = zip(spec.mesh.groups, spec.parts, strict=True)
    return [group for group, part in pairs if not part and group.size > 1]


@contextlib.contextmanager
def _in_first_ranks_state(generator: torch.Generator, spec: Spec) -> Iterator[None]:
    """Gives `generator` the first rank's state within the block, and then its own back."""
    own = generator.get_state()
    words = first = tuple(own.view(torch.int64).tolist())
    for group in spec.mesh.groups:
        first = _C.share(group, first, "a random seed", "")[0]
    if first == words:
        yield
        return
    generator.set_state(torch.tensor(first, device="cpu").view(torch.uint8))
    try:
        yield
    finally:
        generator.set_state(own)


@contextlib.contextmanager
def state_kept(device: torch.device) -> Iterator[torch.Generator]:
    """Gives the device's generator, and puts its state back afterwards."""
    if _C.is_traced() or _C.is_capturing(device):
        raise NoRuleError(_NO_REPLAY)
    generator = default_generator(device)
    state = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(state)


def _seed(spec: Spec, device: torch.device, generator: torch.Generator | None) -> int:
    """Every rank draws one, so that a recomputation under activation checkpointing gets the same
    again, and the first rank's counts. On a GPU, unless a generator is given, only replicas share a
    seed: shards wait for no one."""
    if _C.is_traced() or _C.is_capturing(device):
        raise NoRuleError(_NO_REPLAY)
    source = generator or torch.default_generator
    seed = int(torch.randint(_MOST_KEYS, (), generator=source, device=source.device))
    is_own = not generator and spec.mesh.goes_by_backend(device)
    for group in _groups_of_replicas(spec) if is_own else spec.mesh.groups:
        seed = _C.share(group, [seed], "a random seed", "")[0][0]
    return seed


def key_for(spec: Spec, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """A seed as a tensor, for `keyed_draws`. On a GPU and in a graph the host never reads it, so
    each replay draws anew."""
    if generator or not (_C.is_traced() or spec.mesh.goes_by_backend(device)):
        return torch.full((1,), _seed(spec, device, generator), device=device)
    key = torch.randint(_MOST_KEYS, (1,), device=device)
    for group in _groups_of_replicas(spec):
        key = _C.all_gather(group, key, 0, [1] * group.size, None, None, False, False)[:1]
    return key


def _held(spec: Spec, dim: int, device: torch.device) -> Tensor:
    """This rank's indices. A few runs are made on the device, which a CUDA graph can capture."""
    runs = spec.stretches(dim) if spec.cutting(dim) else [(0, spec.shape[dim])]
    if len(runs) > _MOST_RUNS:
        return spec.indices(dim, device)
    parts = [torch.arange(start, start + n, device=device) for start, n in runs or [(0, 0)]]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def starts_of_rows(spec: Spec, width: int, device: torch.device) -> Tensor:
    """The global index of each row's first element, if the last dimension had this `width`."""
    rows = torch.zeros((), dtype=torch.int64, device=device)
    for dim, length in enumerate(spec.shape[:-1]):
        rows = rows.unsqueeze(-1) * length + _held(spec, dim, device)
    return rows * width


def keyed_draws(key: Tensor, spec: Spec, dtype: torch.dtype, chance: float = 0.0) -> Tensor:
    """This rank's piece of the tensor that `key` stands for: see csrc/kernels/keyed_draws.h."""
    if not spec.shape:
        return keyed_draws(key, spec.dense((1,)), dtype, chance).view(())
    rows = starts_of_rows(spec, spec.shape[-1], key.device)
    return _C.keyed_draws(key, rows, _held(spec, len(spec.shape) - 1, key.device), dtype, chance)


def _by_key(spec: Spec, device: torch.device, operator: Any, *args: Any) -> Any:
    """What a graph holds for the dropout in a GPU's unfused attention. Each shard has its own key."""

    def kept(like: Tensor, chance: float) -> Tensor:
        key = key_for(spec, device) ^ zlib.crc32(str(_place(spec)).encode()) << 29
        own = spec_of(spec.mesh, tuple(like.shape), spec.mesh.whole)
        return keyed_draws(key, own, torch.bool, chance)

    if operator is torch.ops.aten.bernoulli_.float:
        x, *chance = args
        return x.copy_(kept(x, *chance or [0.5]))
    if operator is torch.ops.aten.native_dropout.default and args[2] and args[1] < 1:
        mask = kept(args[0], 1 - args[1])
        return args[0] * mask / (1 - args[1]), mask
    raise NoRuleError(_NO_REPLAY)


def seeding(call: Function, spec: Spec, device: torch.device) -> Function:
    """For an operation that cannot draw by key: runs it on a generator whose seed has this rank's
    coordinates along the sharded dimensions mixed in.

    A replicated result needs no seed: it is what the first rank would draw in one process.
    """
    place = _place(spec)

    def seeded(*args: Any, **kwargs: Any) -> Any:
        if _C.is_capturing(device):
            raise NoRuleError(_NO_REPLAY)
        if _C.is_traced():
            with dispatching.ReplacingRandom(partial(_by_key, spec, device)):
                return call(*args, **kwargs)
        own = default_generator(device)
        given = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)), None)
        if not place:
            with _in_first_ranks_state(given or own, spec):
                return call(*args, **kwargs)
        if given:
            args = tuple(own if x is given else x for x in args)
            kwargs = {key: own if x is given else x for key, x in kwargs.items()}
        seed = _seed(spec, device, given)
        with state_kept(device):
            own.manual_seed(random.Random(f"{seed} {place}").getrandbits(63))
            return call(*args, **kwargs)

    return call if device.type == "meta" else seeded
