"""Random operations. Replicas agree and shards differ, however the ranks were seeded."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._private import as_pieces
from anyshard._sharded import copies, fallback, placing, writes
from anyshard._sharded.registry import ALWAYS, Function, name_of, no_rule, rule
from anyshard._sharded.rules.casts import like
from anyshard._sharded.spec import Spec
from anyshard._sharded.tensor import ShardedTensor, label_new, mesh_among, sharded_in, spec_in


@contextlib.contextmanager
def seeded(
    spec: Spec, device: torch.device, generator: torch.Generator | None = None
) -> Iterator[None]:
    """The first rank draws a seed, and each mixes in its coordinates along the sharded dimensions.

    Every rank draws, so a recomputation under activation checkpointing gets the same seed again.
    """
    if device.type == "meta":
        yield
        return
    seed = int(
        torch.randint(
            2**62, (), generator=generator, device=generator.device if generator else "cpu"
        )
    )
    for group in spec.mesh.groups:
        seed = _C.share(group, [seed], ("a random seed", "", 0))[0][0]
    place = [at for at, part in zip(spec.mesh.coordinates, spec.parts, strict=True) if part]
    on_cpu = device.type == "cpu"
    own = (
        torch.default_generator
        if on_cpu
        else torch.get_device_module(device).default_generators[device.index]
    )
    state = own.get_state()
    own.manual_seed(random.Random(f"{seed} {place}").getrandbits(63))
    try:
        yield
    finally:
        own.set_state(state)


@rule("normal_ uniform_ random_ bernoulli_ exponential_ geometric_ cauchy_ log_normal_", ALWAYS)
def _fill(func: Function, x: Any, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
    if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())) or x._spec.partial:
        no_rule(func, "for a Partial, or with a tensor of parameters")
    writes.announce(x)
    writes.check_no_overlap(x._spec)
    with as_pieces(), seeded(x._spec, x.device, generator):
        return func(x, *args, **kwargs)


@rule("rand_like randn_like randint_like", ALWAYS)
def _like(func: Function, input: Any, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
    device = torch.empty(0, device=kwargs.get("device") or input.device).device
    with as_pieces(), seeded(input._spec.reduced(), device, generator):
        return like(func, input, *args, **kwargs)


@rule("F.dropout", ALWAYS)
def _dropout(
    func: Function, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if p == 0 or not training:
        return input
    kept = torch.empty_like(input).bernoulli_(1 - p).div_((1 - p) or 1)
    return input.mul_(kept) if inplace else input * kept


@rule("torch.dropout torch.dropout_", ALWAYS, listed=False)
def _native_dropout(func: Function, input: Any, p: float, train: bool) -> Any:
    return _dropout(func, input, p, train, name_of(func).endswith("_"))


@rule("bernoulli", ALWAYS)
def _bernoulli(func: Function, input: Any, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
    copies.refresh(input)
    x = placing.reduced(input)
    with as_pieces(), seeded(x._spec, x.device, generator):
        return label_new(func(x, *args, **kwargs), x._spec.reduced())


_ONLY_WHOLE = """
    multinomial normal poisson binomial F.dropout1d F.dropout2d F.dropout3d alpha_dropout
    feature_alpha_dropout feature_dropout native_dropout rrelu F.gumbel_softmax
    F.multi_head_attention_forward _standard_gamma _sample_dirichlet
"""


@rule(_ONLY_WHOLE, ALWAYS, listed=False)
def on_replicas(func: Function, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
    """These have no rule for shards, but their replicas must still agree."""
    operands = sharded_in((*args, *kwargs.values()))
    copies.refresh(*operands)
    spec = spec_in(torch.empty(()), mesh_among(operands))
    with seeded(spec, operands[0].device, generator):
        return fallback.run_whole(func, args, kwargs, operands)


@rule("init.normal_ init.uniform_ init.constant_ init.kaiming_uniform_", ALWAYS)
def _initialize(func: Function, tensor: ShardedTensor, **kwargs: Any) -> Tensor:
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
