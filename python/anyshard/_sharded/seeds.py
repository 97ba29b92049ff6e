"""Random numbers that agree between replicas and differ between shards, however ranks were seeded."""

import random
from typing import Any

import torch

from anyshard import _C
from anyshard._sharded.spec import Spec
from anyshard._sharded.step import Function


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]  # type: ignore[no-any-return]


def seeding(call: Function, spec: Spec, device: torch.device, *, maybe: bool = False) -> Function:
    """The first rank draws a seed, and each mixes in its coordinates along the sharded dimensions.

    Every rank draws, so a recomputation under activation checkpointing gets the same seed again.
    With `maybe`, the draw is taken back if `call` turns out to use no random number.
    """
    place = [at for at, part in zip(spec.mesh.coordinates, spec.parts, strict=True) if part]

    def seeded(*args: Any, **kwargs: Any) -> Any:
        own = _default_generator(device)
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        source = given[0] if given else torch.default_generator
        if given:
            args = tuple(own if x is source else x for x in args)
            kwargs = {key: own if x is source else x for key, x in kwargs.items()}
        undrawn = source.get_state() if maybe else None
        seed = int(torch.randint(2**62, (), generator=source, device=source.device))
        for group in spec.mesh.groups:
            seed = _C.share(group, [seed], "a random seed", "")[0][0]
        state = own.get_state()
        own.manual_seed(random.Random(f"{seed} {place}").getrandbits(63))
        unused = own.get_state() if maybe else None
        try:
            return call(*args, **kwargs)
        finally:
            is_unused = unused is not None and torch.equal(own.get_state(), unused)
            own.set_state(state)
            if is_unused and undrawn is not None:
                source.set_state(undrawn)

    return call if device.type == "meta" else seeded
