"""Random operations. Replicas agree and shards differ, however the ranks were seeded."""

from typing import Any, cast

import torch
from torch import Tensor

from anyshard._sharded.registry import name_of, operation
from anyshard._sharded.rules import casts, fallback, gathering, pointwise, rewrites
from anyshard._sharded.seeds import bernoulli_fill, seeding
from anyshard._sharded.step import (
    Function,
    Kind,
    Operand,
    Step,
    composite,
    operands_in,
    operands_within,
    write,
)
from anyshard._sharded.tensor import ShardedTensor


def fill(func: Function, x: Operand, *args: Any, **kwargs: Any) -> Step:
    pointwise.check_fits(x.spec, x.shape)
    if operands_in(*args, *kwargs.values()) and name_of(func) == "bernoulli_":
        return composite(_fill_by_chances)
    if x.spec.partial:
        return composite(lambda f, x, *a, **k: x.copy_(f(torch.empty_like(x), *a, **k)))
    for parameter in operands_in(*args, *kwargs.values()):
        parameter.ask_for_value(Tensor.item)
    drawing = bernoulli_fill if name_of(func) == "bernoulli_" else seeding
    return write(x, call=drawing(func, x.spec, x.device))


def _fill_by_chances(func: Function, x: Tensor, p: Tensor, *, generator: Any = None) -> Tensor:
    chances = torch.empty_like(x, dtype=p.dtype).copy_(p.detach())
    return x.copy_(torch.bernoulli(chances, generator=generator))


def like(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
    step, device = casts.like(func, input), torch.device(kwargs.get("device") or input.device)
    return step._replace(call=seeding(cast(Function, step.call), step.result, device))


def elementwise(func: Function, *args: Any, **kwargs: Any) -> Step:
    """Each element is drawn from a distribution that the operands' elements describe."""
    operands = operands_in(*args, *kwargs.values())
    is_in_place = kwargs.get("inplace") or name_of(func).endswith("_")
    step = (pointwise.in_place if is_in_place else pointwise.elementwise)(func, *args, **kwargs)
    if step.kind is Kind.COMPOSITE or kwargs.get("training") is False:
        return step
    call = seeding(func, step.result or operands[0].spec, operands[0].device)
    return step._replace(call=call, fits_any_lengths=False)


def on_replicas(func: Function, *args: Any, **kwargs: Any) -> Step:
    """These have no rule for shards, but their replicas must still agree."""
    operands = operands_within((args, kwargs))
    if not all(x.spec.replicated for x in operands):
        return composite(gathering.gathered)
    step = fallback.on_replicas(func, args, kwargs, operands)
    return step._replace(call=seeding(func, step.result, operands[0].device))


def opened(func: Function, *args: Any, **kwargs: Any) -> Step:
    """For a Python function of torch's, whose random operations have rules."""
    if all(x.spec.replicated for x in operands_in(*args, *kwargs.values())):
        return on_replicas(func, *args, **kwargs)
    return composite(rewrites.opened)


def dropout(
    func: Function, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if p == 0 or not training:
        return input
    kept = torch.empty_like(input).bernoulli_(1 - p).div_((1 - p) or 1)
    return input.mul_(kept) if inplace else input * kept


@operation
def _one_for_each_channel(x: Operand) -> Step:
    spec = x.spec.reduced().without_cuts(*range(2, x.ndim))
    spec = spec.dense((*x.shape[:2], *[1] * (x.ndim - 2)))
    return Step(Kind.NEW, spec, Tensor.new_empty, (spec.local_shape(),))


_ALPHA = 1.7580993408473766  # minus SELU's lower bound, which a dropped element is set to


def native_dropout(func: Function, input: Any, p: float, train: bool) -> Any:
    """Torch's own functions behind all the dropouts of `F`."""
    name = name_of(func)
    if name.rstrip("_") == "dropout" or not (0 < p < 1 and train):
        return dropout(func, input, p, train, name.endswith("_"))
    if "feature" in name and input.dim() < 2:
        raise RuntimeError("Feature dropout requires at least 2 dimensions in the input")
    kept = _one_for_each_channel(input) if "feature" in name else torch.empty_like(input)
    kept.bernoulli_(1 - p)
    if "alpha" not in name:
        return input.mul_(kept / (1 - p)) if name.endswith("_") else input * (kept / (1 - p))
    scale = ((_ALPHA**2 * p + 1) * (1 - p)) ** -0.5
    shift = (kept - 1 + p) * (_ALPHA * scale)
    return (input.mul_(kept * scale) if name.endswith("_") else input * (kept * scale)).add_(shift)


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
