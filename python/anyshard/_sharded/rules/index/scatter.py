"""scatter, index_add, put and the other functions that write by index, in place or to a copy."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.moves import as_new, as_tensor_like, is_partial, reduced, whole_of
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import HALVES, wrap_dim
from anyshard._sharded.core.step import Function, Operand, Step, check_fits, write
from anyshard._sharded.core.tensor import ShardedTensor, sharded_in, spec_or_none
from anyshard._sharded.rules.engine import batched, roles
from anyshard._sharded.rules.engine.indices import check_index, corner, labels, locator, wrapped
from anyshard._sharded.rules.engine.roles import Signature
from anyshard._sharded.rules.engine.writes import on_total
from anyshard._sharded.rules.index import masks
from anyshard._sharded.rules.index.index_put import ACCUMULATE, ASSIGN, How, put_entries
from anyshard._torch.dispatching import is_in_place


def writing(
    func: Function, input: Tensor, *args: Any, body: Function, method: str, **kwargs: Any
) -> Any:
    """Calls `body` with the name of the `method` that writes in place, and whether this call does."""
    in_place = is_in_place(func, kwargs)
    if in_place and is_partial(input):
        return on_total(func, input, *args, **kwargs)
    result = body(method, in_place, reduced(input), *args, **kwargs)
    return input if in_place else result


def _flatly(x: Tensor, in_place: bool, change: Callable[[Tensor, bool], Tensor]) -> Any:
    """Applies `change(vector, in_place)` to `x` flattened, and gives the result in x's shape."""
    if in_place and x.is_contiguous():
        return change(x.view(-1), True)
    result = as_new(change((x.clone() if in_place else x).reshape(-1), False).reshape(x.shape))
    return x.copy_(result) if in_place else result


def by_slices(
    method: str, in_place: bool, x: Tensor, dim: int, index: Tensor, source: Any,
    reduce: str | None = None, **options: Any,
) -> Any:  # fmt: skip
    """index_add, index_copy, index_fill and index_reduce."""
    dim, source = wrap_dim(dim, x.dim()), as_tensor_like(source, x)
    how = method, tuple((options | ({"reduce": reduce} if reduce else {})).items())
    if index.dim() > 1:
        raise IndexError(
            f"{method}(): Index is supposed to be a vector, but has {index.dim()} dims"
        )
    if x.dim() == 0:
        index, source = index.flatten(), source if method == "index_fill_" else source.flatten()
        return _flatly(x, in_place, lambda y, now: _slices(y, 0, index, source, how, now))
    return _slices(x, dim, index.flatten(), source, how, in_place)


def _slices(x: Tensor, dim: int, index: Tensor, source: Tensor, how: How, in_place: bool) -> Any:
    if how[0] == "index_fill_":
        if source.dim():
            raise RuntimeError(f"index_fill_ takes a 0-d value, but got a {source.dim()}-D one")
        return put_entries(x, dim, [wrapped(index, x.shape[dim], True)], source, how, in_place)
    source = source if source.dim() else source[None]
    if source.shape != (expected := (*x.shape[:dim], len(index), *x.shape[dim + 1 :])):
        raise RuntimeError(f"{how[0]}(): source must have shape {expected}, not {source.shape}")
    check_index(index, x.shape[dim], True)
    return put_entries(x, dim, [index], source, how, in_place)


def put(
    method: str, in_place: bool, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
) -> Any:
    if index.numel() != source.numel():
        raise IndexError(f"put_(): got {index.numel()} indices for {source.numel()} values")
    rows = [wrapped(index, x.numel(), True).flatten()]
    how = ACCUMULATE if accumulate else ASSIGN
    return _flatly(x, in_place, lambda y, now: put_entries(y, 0, rows, source.flatten(), how, now))


def _scatter_locally(x: Tensor, index: Tensor, src: Tensor, dim: int, how: How, now: bool) -> Any:
    return getattr(x, how[0] if now else how[0][:-1])(dim, index, src, **dict(how[1]))


@operation
def _scatter(x: Operand, index: Operand, src: Operand, dim: int, how: How, now: bool) -> Step:
    """A scatter along a dimension that is not sharded. `now` means in place."""
    rows, picks = (labels(x.ndim, dim, name) for name in ("row", "pick"))
    if not now:
        inputs, output = [(x, rows), (index, picks), (src, picks)], labels(x.ndim, dim, None)
        return batched.step(_scatter_locally, inputs, [output], pads=False)
    check_fits(x.spec, x.shape)
    signature = roles.Signature((rows, picks, picks), rows, ("pick",), in_place=True)
    return write(x, roles.step(signature, (x, index, src)).placed[1:], _scatter_locally)


def scatter(
    method: str, in_place: bool, x: Tensor, dim: int, index: Tensor, src: Any,
    reduce: str | None = None, **options: Any,
) -> Any:  # fmt: skip
    """scatter and scatter_reduce."""
    dim = wrap_dim(dim, x.dim())
    if method == "scatter_" and reduce not in (None, "add", "multiply"):
        raise RuntimeError(f"scatter's reduce must be either add or multiply, not {reduce}")
    how = method, tuple((options | ({"reduce": reduce} if reduce else {})).items())
    if not isinstance(src, Tensor):
        src = torch.full_like(index, src, dtype=x.dtype)
        if reduce:  # the form of `scatter` that reduces a tensor is deprecated
            how = "scatter_reduce_", (("reduce", {"add": "sum", "multiply": "prod"}[reduce]),)
    if index.numel() == 0:
        return x.copy_(_unchanged(x, src)) if in_place else _unchanged(x, src)
    index, src = (y if y.dim() else y[None] for y in (index, src))
    if x.dim() == 0:
        return _flatly(x, in_place, lambda y, now: _elements(y, 0, index, src, how, now))
    return _elements(x, dim, index, src, how, in_place)


def _is_cut(x: Tensor, dim: int) -> bool:
    return type(x) is ShardedTensor and bool(x._spec.cutting(dim))


def _elements(x: Tensor, dim: int, index: Tensor, src: Tensor, how: How, in_place: bool) -> Any:
    region, src = corner(x, index, dim), corner(src, index, None)
    alike = [spec and spec.parts for spec in map(spec_or_none, (region, index))]
    is_local = alike[0] == alike[1] or (alike[0] is None and not in_place and region is x)
    check_index(index, x.shape[dim], not is_local or _is_cut(index, dim))
    if _is_cut(x, dim):
        flat: Any = 0
        for d, length in enumerate(x.shape):
            along = torch.arange(index.shape[d], device=x.device).view(-1, *[1] * (x.dim() - 1 - d))
            flat = flat * length + (index if d == dim else along)
        rows = [flat.long().flatten()]
        return _flatly(x, in_place, lambda y, now: put_entries(y, 0, rows, src.flatten(), how, now))
    apply = _scatter if sharded_in((x, index, src)) else _scatter_locally
    if in_place or region is x:
        return apply(region, index, src, dim, how, in_place)
    whole = x.clone()
    apply(corner(whole, index, dim), index, src, dim, how, True)
    return whole


def masked_scatter(method: str, in_place: bool, x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if mask.dtype != torch.bool or source.dtype != x.dtype:
        raise RuntimeError(
            f"masked_scatter needs a boolean mask and a source of {x.dtype}, "
            f"but got {mask.dtype} and {source.dtype}"
        )
    x = x if in_place else torch.where(mask, x, x)  # a copy, in the shape and the layout of both
    if type(x) is not ShardedTensor or x._spec.replicated:
        return x.masked_scatter_(whole_of(mask), whole_of(source))
    _C.refuse_tracers("masked_scatter")
    mask = mask.expand(x.shape)
    if (count := int(mask.sum())) > source.numel():
        raise RuntimeError(f"the mask picks {count} elements, but source has {source.numel()}")
    masks.put_masked(x, 0, mask, source.flatten()[:count])
    return x


def _written_into(x: Tensor, src: Tensor, index: Any, order: Function = lambda y: y) -> Tensor:
    """A copy of `x`, with `src` assigned to `order(x)[index]`."""
    if src.shape != (shape := order(torch.empty(x.shape, device="meta"))[index].shape):
        raise RuntimeError(f"expected src of shape {tuple(shape)}, but got {tuple(src.shape)}")
    order(result := x.clone())[index] = src.to(x.dtype)
    return result


def slice_scatter(
    func: Function, input: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None,
    step: int = 1,
) -> Tensor:  # fmt: skip
    """Torch's decomposition would all-reduce a sharded `src`."""
    before = [slice(None)] * wrap_dim(dim, input.dim())
    return _written_into(input, src, (*before, slice(start, end, step)))


def diagonal_scatter(
    func: Function, input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    length = torch.empty(input.shape, device="meta").diagonal(offset, dim1, dim2).shape[-1]
    along = torch.arange(length, device="cpu")
    index = ..., along + max(-offset, 0), along + max(offset, 0)
    return _written_into(input, src, index, lambda y: y.movedim((dim1, dim2), (-2, -1)))


@operation
def _scatter_added(x: Operand, index: Operand, src: Operand, dim: int) -> Step:
    rows, picks = labels(x.ndim, dim, "row"), labels(x.ndim, dim, "pick")
    step = roles.step(Signature((rows, picks, picks), rows, added=0), (x, index, src))
    locate, dtype = locator(step.placed[0].target, dim), x.dtype
    in_float32 = dtype == src.dtype in HALVES

    def call(piece: Tensor, index: Tensor, values: Tensor) -> Tensor:
        # What another rank owns goes to one spare row, which is then dropped.
        (index, start), length = locate(index), piece.shape[dim]
        index = index.long() - start
        index = index.masked_fill((index < 0) | (index > length), length)
        spare = F.pad(piece, [0, 0] * (piece.dim() - 1 - dim) + [0, 1])
        spare, values = (spare.float(), values.float()) if in_float32 else (spare, values)
        return spare.scatter_add(dim, index, values).narrow(dim, 0, length)

    return step._replace(call=call, arguments=(), then=lambda terms: terms.to(dtype))


def _unchanged(x: Tensor, src: Tensor) -> Tensor:
    """A copy of `x` for a scatter with no indices. As in torch, it needs a gradient if `src` does."""
    if not src.requires_grad:
        return x.clone()
    return x - (src if src.numel() == 0 else src.flatten()[:0]).sum().to(x.dtype)


def scatter_add(func: Function, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    dim = wrap_dim(dim, input.dim())
    if index.numel() == 0:
        return _unchanged(input, src)
    index, src = (x if x.dim() else x[None] for x in (index, src))
    if input.dim() == 0:
        return input[None].scatter_add(0, index, src).sum(dtype=input.dtype)
    region = corner(input, index, dim)
    check_index(index, input.shape[dim])
    result = _scatter_added(region, index, corner(src, index, None), dim)
    if region is input:
        return result
    whole = input.clone()
    corner(whole, index, dim).copy_(result)
    return whole
