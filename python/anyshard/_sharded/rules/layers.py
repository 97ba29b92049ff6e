"""Layers and transforms whose batch dimensions depend on their arguments."""

from typing import Any

import torch
from torch import Tensor

from anyshard._sharded.arguments import peeked
from anyshard._sharded.registry import name_of
from anyshard._sharded.rules import batched, gathering
from anyshard._sharded.rules.moves import as_new
from anyshard._sharded.rules.reductions import dims_of
from anyshard._sharded.step import Function, Operand, Step, composite, operands_within


def fractional_max_pool(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
    space, samples = " _" * (3 if "3d" in name_of(func) else 2), kwargs.get("_random_samples")
    notation = f"b c{space}, b c _ -> b c | c{space}, _ c _ -> c"
    arguments = input, args, kwargs
    return batched.notated(func, notation, (input, samples), arguments, random=samples is None)


def recurrent(func: Function, input: Operand, *args: Any) -> Step:
    """lstm, gru and the plain RNNs. A packed sequence has no batch dimension."""
    if input.ndim != 3:
        return composite(gathering.gathered)
    states, _, _, _, dropout, training, _, batch_first = args
    sequence, states = "b _ _" if batch_first else "_ b _", operands_within(states)
    terms = ", ".join([sequence, *["_ b _"] * len(states)])
    is_random = bool(dropout and training)
    return batched.notated(
        func, f"{terms} -> {terms}", (input, *states), (input, args), random=is_random
    )


def cell(func: Function, input: Operand, hx: Any, *args: Any, **kwargs: Any) -> Step:
    values = input, *operands_within(hx)
    return batched.notated(func, "b _, b _, b _ -> b", values, (values, args, kwargs))


def fft_over_several(func: Function, *args: Any, **kwargs: Any) -> Step:
    """fftn and its like. Without `dim`, `s` tells how many of the last dimensions they take."""
    x, lengths, dim = list(peeked("input s dim", args, kwargs).values())[:3]
    dim = tuple(range(-len(lengths), 0)) if dim is None and lengths else dim
    return batched.along_dims(func, [x], dims_of(dim, x.ndim), True, ())


def quantile(func: Function, *args: Any, **kwargs: Any) -> Step:
    x, q, dim, keepdim = list(peeked("input q dim keepdim=False", args, kwargs).values())[:4]
    leading = q.ndim if type(q) is Operand else 0
    return batched.along_dims(func, [x], dims_of(dim, x.ndim), keepdim, q, leading=leading)


def prelu(func: Function, input: Tensor, weight: Tensor) -> Tensor:
    if weight.dim() > 1 or weight.numel() not in (1, *input.shape[1:2]):
        raise RuntimeError(f"prelu has {weight.numel()} weights for an input of {input.shape}")
    slope = weight.reshape([-1, *[1] * (input.dim() - 2)] if input.dim() > 1 else ())
    return torch.where(input > 0, input, input * slope)


def pixel_shuffle(func: Function, input: Tensor, upscale_factor: int) -> Any:
    r, (*batch, c, h, w) = upscale_factor, input.shape
    if r < 1 or c % r**2:
        raise RuntimeError(f"pixel_shuffle cannot part {c} channels by the square of {r}")
    x = input.reshape(*batch, c // r**2, r, r, h, w).movedim((-4, -3), (-3, -1))
    return as_new(x.clone().reshape(*batch, c // r**2, h * r, w * r))


def pixel_unshuffle(func: Function, input: Tensor, downscale_factor: int) -> Any:
    r, (*batch, c, h, w) = downscale_factor, input.shape
    if r < 1 or h % r or w % r:
        raise RuntimeError(f"pixel_unshuffle cannot divide {h} by {w} pixels by {r}")
    x = input.reshape(*batch, c, h // r, r, w // r, r).movedim((-3, -1), (-4, -3))
    return as_new(x.clone().reshape(*batch, c * r**2, h // r, w // r))
