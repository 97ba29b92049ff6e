"""Random operations. Replicas agree and shards differ, however the ranks were seeded."""

import random
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.registry import name_of, no_rule
from anyshard._sharded.rules import casts, fallback, pointwise
from anyshard._sharded.spec import Spec
from anyshard._sharded.step import Function, Kind, Operand, Step, at, operands_in, write
from anyshard._sharded.tensor import ShardedTensor


def seeding(call: Function, spec: Spec, device: torch.device) -> Function:
    """The first rank draws a seed, and each mixes in its coordinates along the sharded dimensions.

    Every rank draws, so a recomputation under activation checkpointing gets the same seed again.
    """
    place = [at for at, part in zip(spec.mesh.coordinates, spec.parts, strict=True) if part]

    def seeded(*args: Any, generator: Any = None, **kwargs: Any) -> Any:
        source = generator.device if generator else "cpu"
        seed = int(torch.randint(2**62, (), generator=generator, device=source))
        for group in spec.mesh.groups:
            seed = _C.share(group, [seed], "a random seed", "")[0][0]
        own = torch.default_generator
        if device.type != "cpu":
            module = torch.get_device_module(device)
            index = module.current_device() if device.index is None else device.index
            own = module.default_generators[index]
        state = own.get_state()
        own.manual_seed(random.Random(f"{seed} {place}").getrandbits(63))
        try:
            return call(*args, **kwargs)
        finally:
            own.set_state(state)

    return call if device.type == "meta" else seeded


def fill(func: Function, x: Operand, *args: Any, **kwargs: Any) -> Step:
    if operands_in(*args, *kwargs.values()) or x.spec.partial:
        no_rule(func, "for a Partial, or with a tensor of parameters")
    pointwise.check_fits(x.spec, x.shape)
    return write(x, call=seeding(func, x.spec, x.device))


def like(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
    step, device = casts.like(func, input), torch.device(kwargs.get("device") or input.device)
    return step._replace(call=seeding(step.call or func, step.result, device))


def bernoulli(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
    spec = input.spec.reduced()
    return Step(Kind.NEW, spec, seeding(func, spec, input.device), placed=[at(input, spec)])


def on_replicas(func: Function, *args: Any, **kwargs: Any) -> Step:
    """These have no rule for shards, but their replicas must still agree."""
    operands = operands_in(*args, *kwargs.values())
    step = fallback.on_replicas(func, args, kwargs, operands)
    if step.kind is Kind.COMPOSITE:
        return step
    return step._replace(call=seeding(func, step.result, operands[0].device))


def dropout(
    func: Function, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if p == 0 or not training:
        return input
    kept = torch.empty_like(input).bernoulli_(1 - p).div_((1 - p) or 1)
    return input.mul_(kept) if inplace else input * kept


def native_dropout(func: Function, input: Any, p: float, train: bool) -> Any:
    return dropout(func, input, p, train, name_of(func).endswith("_"))


def initialize(func: Function, tensor: ShardedTensor, **kwargs: Any) -> Tensor:
    """These hand themselves over whole. The rest of `nn.init` is made of operations with rules."""
    name = name_of(func)
    with torch.no_grad():
        if name == "constant_":
            return tensor.fill_(kwargs["val"])
        generator = kwargs.pop("generator")
        if name != "kaiming_uniform_":
            return getattr(tensor, name)(*kwargs.values(), generator=generator)  # type: ignore[no-any-return]
        # The fans are those of the global shape.
        mode, shape = kwargs["mode"].lower(), tensor.shape
        if mode not in ("fan_in", "fan_out") or len(shape) < 2:
            raise ValueError(f"cannot compute the {mode} of a tensor of shape {tuple(shape)}")
        fan = shape[1 if mode == "fan_in" else 0] * shape[2:].numel()
        bound = (
            torch.nn.init.calculate_gain(kwargs["nonlinearity"], kwargs["a"])
            * (3 / max(fan, 1)) ** 0.5
        )
        return tensor.uniform_(-bound, bound, generator=generator)
