"""Random numbers that agree between replicas and differ between shards, however ranks were seeded."""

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
from anyshard._sharded.core.spec import Spec
from anyshard._torch import dispatching
from anyshard._torch.dispatching import Function

_MOST_KEYS = 2**62
_NO_REPLAY = (
    "this operation on a ShardedTensor is random, or has no rule and may be. It reseeds a generator, "
    "which a CUDA graph or a traced graph cannot replay. The dropouts and bernoulli_(p) can be "
    "captured. Attention with dropout_p can be traced where torch has no fused kernel for it."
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


def _key(spec: Spec, device: torch.device) -> tuple[Tensor, int]:
    """A seed as a tensor, so that a graph draws anew at each replay, and a number for this shard. The
    seed comes from the default generator, which activation checkpointing restores. Replicas take the
    first one's."""
    key = torch.randint(_MOST_KEYS, (1,), device=device)
    for group in _groups_of_replicas(spec):
        key = _C.all_gather(group, key, 0, [1] * group.size, None, None, False, False)[:1]
    return key, zlib.crc32(str(_place(spec)).encode())


def _by_key(spec: Spec, device: torch.device, operator: Any, *args: Any) -> Any:
    """What a graph holds for the draws that dropout within attention makes."""
    if operator is torch.ops.aten.bernoulli_.float:
        x, *chance = args
        return x.copy_(_C.keyed_bernoulli(*_key(spec, device), x.shape, *chance or [0.5]))
    if operator is torch.ops.aten.native_dropout.default and args[2] and args[1] < 1:
        kept = _C.keyed_bernoulli(*_key(spec, device), args[0].shape, 1 - args[1])
        return args[0] * kept / (1 - args[1]), kept
    if operator is torch.ops.aten.randint.default and args == (_MOST_KEYS, [1]):  # the ring's seed
        key, shard = _key(spec, device)
        return key ^ shard << 29
    raise NoRuleError(_NO_REPLAY)


def seeding(call: Function, spec: Spec, device: torch.device) -> Function:
    """The first rank draws a seed, and each mixes in its coordinates along the sharded dimensions.

    Every rank draws, so a recomputation under activation checkpointing gets the same seed again.
    On a GPU, unless a generator is given, only replicas share a seed: shards wait for no one.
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
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        if not place:
            with _in_first_ranks_state(given[0] if given else own, spec):
                return call(*args, **kwargs)
        source = given[0] if given else torch.default_generator
        if given:
            args = tuple(own if x is source else x for x in args)
            kwargs = {key: own if x is source else x for key, x in kwargs.items()}
        seed = int(torch.randint(2**62, (), generator=source, device=source.device))
        is_own = not given and spec.mesh.goes_by_backend(device)
        for group in _groups_of_replicas(spec) if is_own else spec.mesh.groups:
            seed = _C.share(group, [seed], "a random seed", "")[0][0]
        state = own.get_state()
        own.manual_seed(random.Random(f"{seed} {place}").getrandbits(63))
        try:
            return call(*args, **kwargs)
        finally:
            own.set_state(state)

    return call if device.type == "meta" else seeded


def bernoulli_fill(call: Function, spec: Spec, device: torch.device) -> Function:
    """`x.bernoulli_(p)`, of which every dropout is made. On a GPU and in a graph it draws by key."""
    seeded = seeding(call, spec, device)

    def fill(piece: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Any:
        is_on_gpu = spec.mesh.goes_by_backend(device) and _C.can_draw_by_key(piece)
        if generator or not (is_on_gpu or _C.is_traced()):
            return seeded(piece, p, generator=generator)
        return piece.copy_(_C.keyed_bernoulli(*_key(spec, piece.device), piece.shape, p))

    return call if device.type == "meta" else fill
