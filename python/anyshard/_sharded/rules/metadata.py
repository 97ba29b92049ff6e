"""What a tensor says of itself: global where that differs from its piece."""

import math
from typing import Any

import torch
from torch import Tensor

from anyshard import _private
from anyshard._private import as_pieces
from anyshard._sharded import placing
from anyshard._sharded.registry import ALWAYS, COMPOSITE, Function, rule
from anyshard._sharded.spec import wrap_dim
from anyshard._sharded.tensor import ShardedTensor, spec_in

_SAME_AS_THE_PIECE = """
    dtype device layout ndim dim ndimension itemsize element_size requires_grad requires_grad_
    is_leaf grad_fn retain_grad retains_grad output_nr _version is_cpu is_cuda is_meta is_xpu is_mps
    is_xla is_sparse is_sparse_csr is_quantized is_nested is_mkldnn is_floating_point is_complex
    is_signed is_conj is_neg is_inference is_pinned is_shared get_device
    storage_offset register_post_accumulate_grad_hook _backward_hooks _post_accumulate_grad_hooks
    _is_view _base record_stream __hash__ __dir__ result_type detach_ grad_dtype _is_zerotensor
"""


@rule(_SAME_AS_THE_PIECE, ALWAYS, listed=False)
def _of_the_piece(func: Function, *args: Any, **kwargs: Any) -> Any:
    with as_pieces():
        return func(*args, **kwargs)


ALWAYS[_private.MODULE_CONVERSION_CHECK] = _of_the_piece
for _name in ("requires_grad", "grad_dtype", "_backward_hooks", "_post_accumulate_grad_hooks"):
    ALWAYS[getattr(Tensor, _name).__set__] = _of_the_piece


@rule("Tensor.shape Tensor.size", ALWAYS, listed=False)
def _size(func: Function, x: ShardedTensor, dim: int | None = None) -> Any:
    shape = x._spec.shape
    return torch.Size(shape) if dim is None else shape[wrap_dim(dim, len(shape))]


@rule("Tensor.stride", ALWAYS, listed=False)
def _stride(func: Function, x: ShardedTensor, dim: int | None = None) -> Any:
    strides = x._spec.global_strides()
    return strides if dim is None else strides[wrap_dim(dim, len(strides))]


@rule("numel nelement", ALWAYS, listed=False)
def _numel(func: Function, input: ShardedTensor) -> int:
    return math.prod(input._spec.shape)


@rule("Tensor.nbytes", ALWAYS, listed=False)
def _nbytes(func: Function, x: ShardedTensor) -> int:
    return x.numel() * x.element_size()


@rule("Tensor.__len__", ALWAYS, listed=False)
def _length(func: Function, x: ShardedTensor) -> int:
    if not x._spec.shape:
        raise TypeError("len() of a 0-d tensor")
    return x._spec.shape[0]


@rule("Tensor.is_contiguous", ALWAYS, listed=False)
def _is_contiguous(
    func: Function, x: ShardedTensor, memory_format: Any = torch.contiguous_format
) -> Any:
    if memory_format == torch.contiguous_format:
        return x._spec.strides is None
    return func(x._spec.probe(), memory_format=memory_format)


@rule("is_same_size", ALWAYS, listed=False)
def _is_same_size(func: Function, x: Tensor, other: Tensor) -> bool:
    return x.shape == other.shape


@rule("item tolist is_nonzero __bool__ __int__ __float__ __complex__ __index__", ALWAYS)
def _value(func: Function, x: ShardedTensor) -> Any:
    if func is not Tensor.tolist and x.numel() != 1:  # raises as torch does, and gathers nothing
        func(torch.zeros(()).expand(x.shape))
    with torch.no_grad():
        return func(x.full_tensor().detach())


@rule("Tensor.__format__", ALWAYS)
def _format(func: Function, x: ShardedTensor, spec: str) -> str:
    is_number = x.dim() == 0 and not x.is_meta and (spec or x._spec.replicated)
    return format(x.item() if is_number else repr(x), spec)


@rule("equal", COMPOSITE)
def _equal(func: Function, input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


@rule("allclose", COMPOSITE)
def _allclose(func: Function, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


def _set_data(func: Function, x: ShardedTensor, data: Tensor) -> None:
    if type(data) is not ShardedTensor and data.shape == x.shape:
        data = placing.moved(data, x._spec.with_parts(x._spec.parts))
    with as_pieces():
        func(x, data)
    x._spec = data._spec if type(data) is ShardedTensor else spec_in(data, x._spec.mesh)
    x._copy = getattr(data, "_copy", None)
    vars(x).pop("_memo", None)


ALWAYS[Tensor.data.__set__] = _set_data  # type: ignore[attr-defined]
