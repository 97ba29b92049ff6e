"""Random operations. Replicas agree and shards differ, however the ranks were seeded."""

from typing import Any, cast

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.seeds import key_for, keyed_draws, seeding, state_kept
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.step import (
    Kind,
    Operand,
    Step,
    check_fits,
    composite,
    operands_in,
    write,
)
from anyshard._sharded.rules.engine import decomposition, gathering, pointwise
from anyshard._sharded.rules.tensor import casts, distributions
from anyshard._torch.dispatching import Function, without_modes

_SCRATCH = torch.Generator()


def _draws(spec: Spec, device: torch.device, generator: Any) -> distributions.Draw:
    return lambda *args: keyed_draws(key_for(spec, device, generator), spec, *args)


def _filling(method: Function, distribution: Function, spec: Spec) -> Function:
    def call(piece: Tensor, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
        if piece.is_meta or (piece.requires_grad and torch.is_grad_enabled() and piece.is_leaf):
            return method(piece, *args, **kwargs)  # it draws nothing, or raises
        with without_modes():  # torch checks the arguments
            probe = torch.empty(1, dtype=piece.dtype, device="cpu")
            method(probe, *args, **kwargs, generator=_SCRATCH)
        draw = _draws(spec, piece.device, generator)
        return piece.copy_(distribution(draw, piece.dtype, *args, **kwargs))

    return call


def fill(func: Function, x: Operand, *args: Any, distribution: Function, **kwargs: Any) -> Step:
    check_fits(x.spec, x.shape)
    parameters = operands_in(*args, *kwargs.values())
    if parameters and distribution is distributions.bernoulli:
        return composite(_fill_by_chances)
    if x.spec.partial:
        return composite(lambda f, x, *a, **k: x.copy_(f(torch.empty_like(x), *a, **k)))
    for parameter in parameters:
        parameter.ask_for_value(Tensor.item)
    return write(x, call=_filling(func, distribution, x.spec))


def _fill_by_chances(func: Function, x: Tensor, p: Tensor, *, generator: Any = None) -> Tensor:
    chances = torch.empty_like(x, dtype=p.dtype).copy_(p.detach())
    return x.copy_(torch.bernoulli(chances, generator=generator))


def like(
    func: Function, input: Operand, *args: Any, method: Function, distribution: Function,
    **kwargs: Any,
) -> Step:  # fmt: skip
    for parameter in operands_in(*args, *kwargs.values()):
        parameter.ask_for_value(Tensor.item)
    step = casts.like(torch.empty_like, input)
    empty, filled = cast(Function, step.call), _filling(method, distribution, step.result)

    def call(piece: Tensor, *ends: Any, generator: Any = None, **options: Any) -> Any:
        ends += tuple(options.pop(name) for name in ("low", "high") if name in options)
        wants = options.pop("requires_grad", False)
        result = filled(empty(piece, **options), *ends, generator=generator)
        return result.requires_grad_() if wants else result

    return step._replace(call=call)


def by_chances(draw: Function, dtype: torch.dtype, input: Tensor, p: float | None = None) -> Any:
    """`torch.bernoulli`."""
    return draw(torch.float64) < input if p is None else draw(torch.bool, p)


def around_means(draw: Function, dtype: torch.dtype, mean: Any, std: Any = 1.0) -> Any:
    """`torch.normal`."""
    return distributions.normal(draw, dtype) * std + mean


def keyed(func: Function, *args: Any, distribution: Function, **kwargs: Any) -> Step:
    """As `elementwise`, for a distribution that can be drawn by key."""
    step = pointwise.elementwise(func, *args, **kwargs)
    if step.kind is Kind.COMPOSITE:
        return step
    spec = step.result or operands_in(*args, *kwargs.values())[0].spec

    def call(*args: Any, **kwargs: Any) -> Any:
        # Torch's own call checks the operands, and gives the result its dtype and its history.
        if (device := _C.tensors_in((args, kwargs))[0].device).type == "meta":
            return func(*args, **kwargs)
        draw = _draws(spec, device, kwargs.pop("generator", None))
        with state_kept(device):
            result = func(*args, **kwargs)
        with torch.no_grad():
            return result.copy_(distribution(draw, result.dtype, *args, **kwargs))

    return step._replace(call=call, fits_any_lengths=False)


def elementwise(func: Function, *args: Any, **kwargs: Any) -> Step:
    """Each element is drawn from a distribution that the operands' elements describe."""
    operands = operands_in(*args, *kwargs.values())
    step = pointwise.elementwise(func, *args, **kwargs)
    if step.kind is Kind.COMPOSITE or kwargs.get("training") is False:
        return step
    call = seeding(func, step.result or operands[0].spec, operands[0].device)
    return step._replace(call=call, fits_any_lengths=False)


def opened(func: Function, *args: Any, **kwargs: Any) -> Step:
    """For a Python function of torch's, whose random operations have rules."""
    if all(x.spec.replicated for x in operands_in(*args, *kwargs.values())):
        return gathering.seeded_on_replicas(func, *args, **kwargs)
    return composite(decomposition.opened)


def dropout(
    func: Function, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if p == 0 or not training:
        return input
    kept = torch.empty_like(input).bernoulli_(1 - p).div_(1 - p) if p < 1 else input.new_zeros(())
    return input.mul_(kept) if inplace else input * kept


def native_dropout(func: Function, input: Any, p: float, train: bool | None) -> Any:
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    kept = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    return input * kept * (1 / (1 - p) if p < 1 else 0), kept


@operation
def _one_for_each_channel(x: Operand) -> Step:
    spec = x.spec.reduced().without_cuts(*range(2, x.ndim))
    spec = spec.dense((*x.shape[:2], *[1] * (x.ndim - 2)))
    return Step(Kind.NEW, spec, Tensor.new_empty, (spec.local_shape(),))


_ALPHA = 1.7580993408473766  # minus SELU's lower bound, which a dropped element is set to


def other_dropout(
    func: Function, input: Any, p: float, train: bool, *, by_channel: bool, is_alpha: bool,
    inplace: bool = False,
) -> Any:  # fmt: skip
    """The native functions behind `F.dropout2d`, `F.alpha_dropout` and their like."""
    if not (0 < p < 1 and train):
        return dropout(func, input, p, train, inplace)
    if by_channel and input.dim() < 2:
        raise RuntimeError("Feature dropout requires at least 2 dimensions in the input")
    kept = _one_for_each_channel(input) if by_channel else torch.empty_like(input)
    kept.bernoulli_(1 - p)
    times = input.mul_ if inplace else input.mul
    if not is_alpha:
        return times(kept / (1 - p))
    scale = ((_ALPHA**2 * p + 1) * (1 - p)) ** -0.5
    return times(kept * scale).add_((kept - 1 + p) * (_ALPHA * scale))


@torch.no_grad()
def initialize(
    func: Function, tensor: Tensor, *, method: Function, generator: Any = None, **numbers: Any
) -> Any:
    """For the few functions of `nn.init` that hand themselves over. The rest call methods."""
    return method(tensor, *numbers.values(), **{"generator": generator} if generator else {})


def kaiming_uniform(x: Tensor, a: float, mode: str, nonlinearity: Any, **options: Any) -> Tensor:
    if mode.lower() not in ("fan_in", "fan_out") or x.dim() < 2:
        raise ValueError(f"cannot compute the {mode} of a tensor of shape {tuple(x.shape)}")
    fan = x.shape[int(mode.lower() == "fan_in")] * x.shape[2:].numel()
    bound = torch.nn.init.calculate_gain(nonlinearity, a) * (3 / max(fan, 1)) ** 0.5
    return x.uniform_(-bound, bound, **options)
