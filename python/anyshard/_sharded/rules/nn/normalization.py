"""Batch, group, instance and layer norms. Only statistics move, a few numbers for each channel."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.moves import reduced
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.step import Kind, Operand, Step, composite, operands_in, operands_within
from anyshard._sharded.core.tensor import spec_or_none
from anyshard._sharded.rules.engine import batched, roles
from anyshard._sharded.rules.engine.precision import exact_mean, wide_total
from anyshard._torch.arguments import bound
from anyshard._torch.dispatching import Function

_PARAMETERS = "input weight bias running_mean running_var training momentum eps cudnn_enabled"


def _check(x: Tensor, *parameters: Tensor | None, by_channel: bool = True) -> None:
    given = [each for each in parameters if each is not None]
    if not x.is_floating_point():
        raise NotImplementedError(f"a normalisation needs a floating point input, not {x.dtype}")
    for each in given:
        if each.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
            raise RuntimeError(
                f"cannot normalise an input of {x.dtype} with parameters of {each.dtype}"
            )
        if by_channel and each.shape != x.shape[1:2]:
            raise RuntimeError(
                f"an input of shape {tuple(x.shape)} has {x.shape[1]} channels, but a weight, "
                f"a bias or a running statistic has shape {tuple(each.shape)}"
            )


@partial(operation, is_wide=True)
def _standardized(
    x: Operand, weight: Any, bias: Any, first: int, last: int, pooled: int, eps: float
) -> Step:
    """Gives the result, the mean and the variance. Each index of the dimensions from `first` up to
    `last` has its own statistics, but `pooled` consecutive channels share theirs."""
    operands, every = operands_in(x, weight, bias), tuple(f"d{d}" for d in range(x.ndim))
    step = roles.step(
        roles.Signature((every, *[every[1:2]] * (len(operands) - 1)), every), operands
    )
    spec, others = step.result, [d for d in range(x.ndim) if not first <= d < last]
    kept = spec.without_cuts(*others).dense(
        tuple(1 if d in others else n for d, n in enumerate(x.shape))
    )
    shape, kept_shape, sharing = spec.local_shape(), kept.local_shape(), spec.cutting(*others)
    flat = [math.prod(part) for part in (shape[:first], shape[first:last], shape[last:])]
    given = weight is not None, bias is not None

    def call(piece: Tensor, *parameters: Tensor) -> Any:
        # `expand`, since `repeat` would leave a rank with an empty batch out of a second backward.
        by_row = (each if first else each.expand(shape[0], -1).flatten() for each in parameters)
        weight, bias = (next(by_row) if is_given else None for is_given in given)
        links = spec.mesh.links([] if piece.is_meta else sharing, "a normalisation")
        y, *statistics = _C.standardize(links, piece.reshape(flat), weight, bias, pooled, eps)
        return y.view(shape), *(each.view(kept_shape) for each in statistics)

    return Step(Kind.NEW, (spec, kept, kept), call, (), step.placed)


def batch_norm(
    func: Function,
    *args: Any,
    per_sample: bool = False,
    with_statistics: bool = False,
    **kwargs: Any,
) -> Step:
    """batch_norm, or if `per_sample`, instance_norm."""
    given = bound(_PARAMETERS, args, kwargs)
    training = given["training"]
    x, running = given["input"], operands_within((given["running_mean"], given["running_var"]))
    dims = [d for d in range(x.ndim) if d > 1 or (d == 0 and not per_sample)]
    if with_statistics or (training and (running or x.spec.cutting(*dims))):
        return composite(partial(_normalize_channels, int(not per_sample), with_statistics))
    notation = "b c ..., c, c, c, c -> b c ..."
    if training:
        notation = "b c *, c, c -> b c" if per_sample else "_ c *, c, c -> _ c"
    return batched.notated(func, notation, list(given.values()), (args, kwargs))


def _normalize_channels(
    first: int, with_statistics: bool, _: Any, *args: Any, **kwargs: Any
) -> Any:
    x, weight, bias, *running, training, momentum, eps, _ = bound(
        _PARAMETERS, args, kwargs
    ).values()
    if not training:
        result = F.batch_norm(x, running[0], running[1], weight, bias, False, momentum, eps)
        return result, x.new_empty(0), x.new_empty(0)
    _check(x, weight, bias, *running)
    result, mean, variance = _standardized(x, weight, bias, first, 2, 1, eps)
    result = result.to(x.dtype)
    count = math.prod(x.shape[:first] + x.shape[2:])
    others = [d for d in range(x.dim()) if d != 1]
    with torch.no_grad():
        unbiased = variance + variance / (count - 1) if count > 1 else variance * math.nan
        for kept, new in zip(running, (mean, unbiased), strict=True):
            if kept is not None and x.numel():
                # Through `.data`, so that an earlier graph that saved it stays valid, as in torch.
                kept.data.lerp_(new.mean(others).to(kept.dtype), momentum)
    if not with_statistics:
        return result
    saved = [mean.sum(others), (variance + eps).rsqrt().sum(others)]
    if x.is_cpu and all(y is None or y.dtype == x.dtype for y in (weight, bias, *running)):
        saved = [each.to(x.dtype) for each in saved]  # only a GPU's kernel keeps them wide
    return result, *saved


def group_norm(func: Function, *args: Any, **kwargs: Any) -> Step:
    given = bound("input num_groups weight bias eps=1e-5 cudnn_enabled", args, kwargs)
    x: Operand = given["input"]
    if x.ndim < 2 or given["num_groups"] < 1 or x.shape[1] % given["num_groups"]:
        raise RuntimeError(
            f"cannot part the channels of {x.shape} into {given['num_groups']} groups"
        )
    if any(y.spec.cutting(*range(y is x, y.ndim)) for y in operands_within((args, kwargs))):
        return composite(_normalize_groups)
    return batched.notated(func, "b * -> b", [x], (args, kwargs))


def _normalize_groups(func: Function, *args: Any, **kwargs: Any) -> Any:
    given = bound("input num_groups weight bias eps=1e-5 cudnn_enabled", args, kwargs)
    input, groups, weight, bias, eps = list(given.values())[:5]
    _check(input, weight, bias)
    parameters = [y for y in (weight, bias) if y is not None]
    specs = [(spec_or_none(y), int(y is input)) for y in (input, *parameters)]
    if input.shape[1] and not any(spec and spec.cutting(channel) for spec, channel in specs):
        pooled = input.shape[1] // groups
        return _standardized(input, weight, bias, 0, 2, pooled, eps)[0].to(input.dtype)
    x = wide_total(input)

    def mean_of_group(y: Tensor) -> Tensor:
        """For each channel, its group's mean. Nothing moves if each group is on one rank."""
        means = exact_mean(y, range(2, y.dim()))
        grouped = means.reshape(len(y), groups, y.shape[1] // groups)
        return exact_mean(grouped, [2]).expand(grouped.shape).reshape(means.shape)  # type: ignore[no-any-return]

    centred = x - mean_of_group(x)
    scale = (mean_of_group(centred.square()) + eps).rsqrt()
    by_channel = (None, slice(None), *[None] * (x.dim() - 2))
    scale = scale if weight is None else scale * weight[by_channel]
    result = centred * scale if bias is None else torch.addcmul(bias[by_channel], centred, scale)
    return result.to(input.dtype)


def layer_norm(func: Function, *args: Any, is_rms: bool = False, **kwargs: Any) -> Step:
    """A shard stays if several dimensions are normalised or there is no weight, as for an image.
    Otherwise it is a shard of features, and is gathered, as the next layer would do anyway."""
    last = "eps" if is_rms else "bias eps=1e-5 cudnn_enable"
    given = bound(f"input normalized_shape weight {last}", args, kwargs)
    x, shape = given["input"], given["normalized_shape"]
    shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    operands = operands_in(x, given["weight"], given.get("bias"))
    whole, first = tuple(f"d{i}" for i in range(len(shape))), x.ndim - len(shape)
    fits = all(y.shape[first * (y is x) :] == shape for y in operands)
    if fits and x.spec.cutting(*range(first, x.ndim)) and (len(shape) > 1 or len(operands) == 1):
        return composite(partial(_normalize_space, first, last))
    notation = "... {0}, {0}, {0} -> ... {0}".format(" ".join(whole))
    signature = roles.parse(notation, roles.ndims(operands), whole=whole)
    step = roles.step(signature, operands)
    return batched.gathering_step(signature, step) or step


def _normalize_space(first: int, last: str, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = bound(f"input normalized_shape weight {last}", args, kwargs)
    input, weight, bias, eps = given["input"], given["weight"], given.get("bias"), given["eps"]
    _check(input, weight, bias, by_channel=False)
    x = wide_total(input)
    if "bias" in given:
        y = _standardized(x, None, None, 0, first, 1, eps)[0]
    else:
        eps = torch.finfo(x.dtype).eps if eps is None else eps
        y = x * (reduced(x.square().mean(tuple(range(first, x.dim())), True)) + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(input.dtype)


def native_layer_norm(func: Function, x: Operand, shape: Any, *args: Any, **kwargs: Any) -> Step:
    return batched.notated(func, f"...{' _' * len(shape)} -> ...", [x], (x, args, kwargs))


def legit_batch_norm(func: Function, input: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """ATen's `_native_batch_norm_legit`, whose running statistics may be left out."""
    arguments: Any = (None,) * (5 - len(rest)) + rest
    return torch.native_batch_norm(input, weight, bias, *arguments)
