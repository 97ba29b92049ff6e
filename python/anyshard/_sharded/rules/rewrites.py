"""Operations that are only another way to write those that have rules."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard._sharded.registry import name_of
from anyshard._sharded.rules.moves import as_new
from anyshard._sharded.rules.reductions import dims_of
from anyshard._sharded.step import Function
from anyshard._torch.tensors import past_dispatch


def opened(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's own Python for this function is made of operations that have rules."""
    return past_dispatch(func)(*args, **kwargs)


def from_new(func: Function, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """An in-place method, from its form that gives a new tensor."""
    source = x.clone() if torch.is_grad_enabled() and x.requires_grad else x
    result = getattr(source, name_of(func)[:-1])(*args, **kwargs)
    if result.shape != x.shape or not torch.can_cast(result.dtype, x.dtype):
        raise RuntimeError(
            f"{name_of(func)} gives {tuple(result.shape)}, {result.dtype}, which cannot be "
            f"written to {tuple(x.shape)}, {x.dtype}"
        )
    return x.copy_(result)


def copy_of_view(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    name = name_of(func).removesuffix("_copy")
    if name == "alias":
        return input.clone()
    if name == "view" and not isinstance((*args, *kwargs.values())[0], torch.dtype):
        name, args, kwargs = "reshape", (*args, *kwargs.values()), {}
    result = (getattr(Tensor, name, None) or getattr(torch, name))(input, *args, **kwargs)
    return result.clone() if isinstance(result, Tensor) else tuple(y.clone() for y in result)


def adjoint(func: Function, input: Tensor) -> Tensor:
    """And H and mH."""
    if input.dim() == 1 or (name_of(func) == "H" and input.dim() > 2):
        raise RuntimeError(f"{name_of(func)} needs matrices, but got a {input.dim()}-D tensor")
    return (input.mT if input.dim() else input).conj()


def fill(func: Function, input: Tensor, value: Any) -> Tensor:
    return input.clone().fill_(value)


def contains(func: Function, x: Any, element: Any) -> bool:
    return bool((x == element).any())


def flip_of_matrix(func: Function, input: Tensor) -> Tensor:
    dim = int(name_of(func) == "fliplr")
    if input.dim() <= dim:
        raise RuntimeError(f"Input must be >= {dim + 1}-d.")
    return input.flip(dim)


def rot90(func: Function, input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Any:
    if len(dims_of(dims, input.dim())) != 2 or not dims:
        raise RuntimeError(f"expected two rotation dims, but got {dims}")
    flipped = input.flip(list([(), dims[1:], dims, dims[:1]][k % 4]))
    return as_new(flipped.transpose(*dims)) if k % 2 else flipped


def fftshift(func: Function, input: Tensor, dim: Any = None) -> Tensor:
    dims, up = dims_of(dim, input.dim()), "ifft" in name_of(func)
    return input.roll([(input.shape[d] + up) // 2 for d in dims], dims) if dims else input.clone()


def split_by_name(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """hsplit, vsplit and dsplit."""
    func(torch.empty(input.shape, device="meta"), *args, **kwargs)  # checks them
    dim = {"v": 0, "h": min(1, input.dim() - 1), "d": 2}[name_of(func)[0]]
    return input.tensor_split(*(*args, *kwargs.values(), dim))


def unsafe_split(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(input, name_of(func).removeprefix("unsafe_"))(*args, **kwargs)


def _one_or_several(tensors: Sequence[Any]) -> Sequence[Any]:
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors


def _at_least(ndim: int, x: Tensor) -> Tensor:
    if ndim == 3 and 0 < x.dim() < 3:
        x = x.unsqueeze(-1)
    return x if x.dim() >= ndim else x[(None,) * (ndim - x.dim())]


def at_least(func: Function, *tensors: Any) -> Any:
    results = tuple(_at_least(int(name_of(func)[-2]), x) for x in _one_or_several(tensors))
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else results


def stack_by_name(func: Function, tensors: Sequence[Tensor]) -> Tensor:
    """hstack, vstack, row_stack, dstack and column_stack."""
    kind = name_of(func)[0]
    if kind == "c":
        return torch.cat([_at_least(1, x)[:, None] if x.dim() < 2 else x for x in tensors], 1)
    ndim = {"h": 1, "d": 3}.get(kind, 2)
    tensors = [_at_least(ndim, x) for x in tensors]
    return torch.cat(tensors, {"h": min(1, tensors[0].dim() - 1), "d": 2}.get(kind, 0))


def meshgrid(func: Function, *tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    tensors, count = _one_or_several(tensors), len(_one_or_several(tensors))  # type: ignore[assignment]
    probes = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors]
    shape = torch.meshgrid(*probes, indexing=indexing or "ij")[0].shape
    dims = [1, 0, *range(2, count)] if indexing == "xy" and count > 1 else range(count)
    return tuple(
        _at_least(1, x)[tuple(slice(None) if d == dim else None for d in range(count))].expand(
            shape
        )
        for x, dim in zip(tensors, dims, strict=True)
    )


def cartesian_prod(func: Function, *tensors: Tensor) -> Tensor:
    if any(x.dim() != 1 for x in tensors):
        raise RuntimeError(f"Expect 1D vectors, but got shapes {[x.shape for x in tensors]}")
    if len(tensors) == 1:
        return tensors[0]
    return as_new(torch.stack(torch.meshgrid(*tensors, indexing="ij"), -1).flatten(0, -2))  # type: ignore[no-any-return]


def block_diag(func: Function, *tensors: Tensor) -> Tensor:
    if any(x.dim() > 2 for x in tensors):
        raise RuntimeError("torch.block_diag: Input tensors must have 2 or fewer dimensions.")
    blocks = [_at_least(2, x) for x in tensors]
    widths = [x.shape[1] for x in blocks]
    return torch.cat(
        [F.pad(x, (sum(widths[:i]), sum(widths[i + 1 :]))) for i, x in enumerate(blocks)]
    )


def diag(func: Function, input: Tensor, diagonal: int = 0) -> Tensor:
    if input.dim() not in (1, 2):
        raise RuntimeError(f"diag(): Supports 1D or 2D tensors. Got {input.dim()}D")
    return input.diag_embed(diagonal) if input.dim() == 1 else input.diagonal(diagonal).clone()


def diagflat(func: Function, input: Tensor, offset: int = 0) -> Tensor:
    return input.flatten().diag_embed(offset)


def trace(func: Function, input: Tensor) -> Tensor:
    if input.dim() != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {input.dim()}")
    return input.diagonal().sum()
