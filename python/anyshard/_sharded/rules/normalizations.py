"""Batch, group and instance norms. Only statistics move, a few numbers for each channel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard._sharded.arguments import bound
from anyshard._sharded.registry import name_of
from anyshard._sharded.rules import batched
from anyshard._sharded.rules.moves import reduced
from anyshard._sharded.step import Function, Kind, Operand, Step, operands_within

_PARAMETERS = "input weight bias running_mean running_var training momentum eps"


def _by_channel(vector: Tensor, like: Tensor) -> Tensor:
    if vector.shape != like.shape[1:2]:
        raise RuntimeError(
            f"an input of shape {tuple(like.shape)} has {like.shape[1]} channels, but a weight, "
            f"a bias or a running statistic has shape {tuple(vector.shape)}"
        )
    return vector[(None, slice(None), *[None] * (like.dim() - 2))]


def _scaled(centred: Tensor, scale: Tensor, weight: Any, bias: Any, dtype: torch.dtype) -> Tensor:
    scale = scale if weight is None else scale * _by_channel(weight, centred)
    if bias is None:
        return (centred * scale).to(dtype)
    return torch.addcmul(_by_channel(bias, centred), centred, scale).to(dtype)


def _widened(x: Tensor, *parameters: Tensor | None) -> Any:
    """An input in half precision may have parameters in float32."""
    if not x.is_floating_point():
        raise NotImplementedError(f"a normalisation needs a floating point input, not {x.dtype}")
    dtypes = {each.dtype for each in parameters if each is not None}
    if not dtypes <= {x.dtype, torch.promote_types(x.dtype, torch.float32)}:
        names = ", ".join(sorted(map(str, dtypes)))
        raise RuntimeError(f"cannot normalise an input of {x.dtype} with parameters of {names}")
    return reduced(x).to(torch.promote_types(x.dtype, torch.float32))


def _mean(x: Tensor, dims: Sequence[int]) -> Any:
    return reduced(x.mean(tuple(dims), True)) if dims else x


def batch_norm(func: Function, *args: Any, **kwargs: Any) -> Step:
    """And instance_norm, which has the same parameters."""
    given, name = bound(_PARAMETERS, args, kwargs), name_of(func)
    training = given.get("use_input_stats", given["training"])
    x, running = given["input"], operands_within((given["running_mean"], given["running_var"]))
    dims = [d for d in range(x.ndim) if d > 1 or (d == 0 and name != "instance_norm")]
    if name == "native_batch_norm" or (training and (running or x.spec.cutting(*dims))):
        return Step(Kind.COMPOSITE, None, _normalize_channels)
    notation = "b c ..., c, c, c, c -> b c ..."
    if training:
        notation = "b c *, c, c -> b c" if name == "instance_norm" else "_ c *, c, c -> _ c"
    return batched.notated(func, notation, list(given.values()), (args, kwargs))


def _normalize_channels(func: Function, *args: Any, **kwargs: Any) -> Any:
    given, name = bound(_PARAMETERS, args, kwargs), name_of(func)
    input, weight, bias, *running, training, momentum, eps = list(given.values())[:8]
    if not given.get("use_input_stats", training):
        result = F.batch_norm(input, running[0], running[1], weight, bias, False, momentum, eps)
        return result, input.new_empty(0), input.new_empty(0)
    x = _widened(input, weight, bias, *running)
    dims = [d for d in range(x.dim()) if d > 1 or (d == 0 and name != "instance_norm")]
    mean = _mean(x, dims)
    centred = x - mean
    variance, count = _mean(centred.square(), dims), math.prod(x.shape[d] for d in dims)
    scale = (variance + eps).rsqrt()
    result = _scaled(centred, scale, weight, bias, input.dtype)
    others = [d for d in range(x.dim()) if d != 1]
    with torch.no_grad():
        unbiased = variance * (count / (count - 1) if count > 1 else math.nan)
        for kept, new in zip(running, (mean, unbiased), strict=True):
            if kept is not None and x.numel():
                _by_channel(kept, x)
                # As torch's kernel does, this leaves the version alone: an earlier graph may have it.
                kept.data.lerp_(new.mean(others).to(kept.dtype), momentum)
        saved = [each.sum(others) for each in (mean, scale) if name == "native_batch_norm"]
    if x.is_cpu and all(y is None or y.dtype == input.dtype for y in (weight, bias, *running)):
        saved = [each.to(input.dtype) for each in saved]  # only a GPU's kernel keeps them wide
    return (result, *saved) if saved else result


def group_norm(func: Function, *args: Any, **kwargs: Any) -> Step:
    given = bound("input num_groups weight bias eps=1e-5", args, kwargs)
    x: Operand = given["input"]
    if x.ndim < 2 or given["num_groups"] < 1 or x.shape[1] % given["num_groups"]:
        raise RuntimeError(
            f"cannot part the channels of {x.shape} into {given['num_groups']} groups"
        )
    if any(y.spec.cutting(*range(y is x, y.ndim)) for y in operands_within((args, kwargs))):
        return Step(Kind.COMPOSITE, None, _normalize_groups)
    return batched.notated(func, "b * -> b", [x], (args, kwargs))


def _normalize_groups(func: Function, *args: Any, **kwargs: Any) -> Any:
    given = bound("input num_groups weight bias eps=1e-5", args, kwargs)
    input, groups, weight, bias, eps = list(given.values())[:5]
    x = _widened(input, weight, bias)

    def mean_of_group(y: Tensor) -> Tensor:
        """For each channel. Nothing moves where each group is on one rank."""
        means = _mean(y, range(2, y.dim()))
        grouped = means.reshape(len(y), groups, y.shape[1] // groups)
        return _mean(grouped, [2]).expand(grouped.shape).reshape(means.shape)  # type: ignore[no-any-return]

    centred = x - mean_of_group(x)
    scale = (mean_of_group(centred.square()) + eps).rsqrt()
    return _scaled(centred, scale, weight, bias, input.dtype)


def native_layer_norm(func: Function, *args: Any, **kwargs: Any) -> Step:
    x, shape = list(bound("input normalized_shape", args, kwargs).values())[:2]
    return batched.notated(func, f"...{' _' * len(shape)} -> ...", [x], (args, kwargs))


def legit_batch_norm(func: Function, input: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """It may be called without running statistics."""
    arguments: Any = (None,) * (5 - len(rest)) + rest
    return torch.native_batch_norm(input, weight, bias, *arguments)
