"""softmax and logsumexp, on the fused kernel where their dimension is sharded."""

from typing import Any

import torch
from torch import Tensor

from anyshard._sharded.core.moves import as_new, reduced, with_gradient_of
from anyshard._sharded.core.spec import Dims, dims_of, wrap_dim
from anyshard._sharded.core.step import Function, Operand, Step, composite
from anyshard._sharded.rules.engine import gathering, roles
from anyshard._sharded.rules.engine.roles import reducing
from anyshard._sharded.rules.nn.vocab import ShardedVocabulary
from anyshard._vocab.scores import Scores, check_floating


def _normalizer(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's greatest logit, and the log of the sum of exponentials after taking that off."""
    no_index = torch.empty((*x.shape[:-1], 0), dtype=torch.int64, device=x.device)
    vocabulary, options = ShardedVocabulary("logsumexp"), (0.0, 1.0, False, False)
    _, lse, _, _, top, log_sum, _ = vocabulary.log_probs(Scores(x), no_index, None, options)
    return top.unsqueeze(-1), with_gradient_of(log_sum, lse).unsqueeze(-1)


def softmax(
    func: Function, input: Operand, dim: Any = None, dtype: Any = None, *, is_log: bool = False,
    _stacklevel: int = 3,
) -> Step:  # fmt: skip
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1  # torch's deprecated choice
    check_floating(torch.empty(0, dtype=dtype or input.dtype, device="meta"), "input")
    dim, every = wrap_dim(dim, input.ndim), tuple(range(input.ndim))
    if not input.spec.cutting(dim):
        return roles.step(roles.Signature((every,), every), [input])

    def across_ranks(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        rows = reduced(input.to(dtype or input.dtype)).movedim(dim, -1)
        top, log_sum = _normalizer(rows)
        result = rows - top - log_sum
        result = result if is_log else result.exp()
        return as_new(result.to(rows.dtype).movedim(-1, dim))

    return composite(across_ranks)


def aten_softmax(func: Function, x: Tensor, dim: int, widens: bool, *, method: Function) -> Any:
    return method(x, dim, dtype=torch.float32 if widens else None)


def logsumexp(func: Function, input: Operand, dim: Dims, keepdim: bool = False) -> Step:
    if input.dtype.is_complex:
        return composite(gathering.gathered)
    dims = dims_of(dim, input.ndim)
    if not input.spec.cutting(*dims):
        return reducing(input, dims, keepdim)

    def across_ranks(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        x = reduced(input if input.is_floating_point() else input.to(torch.get_default_dtype()))
        dtype = x.dtype
        for d in dims:
            if x._spec.cutting(d):
                top, log_sum = _normalizer(x.movedim(d, -1))
                x = torch.where(top.isinf(), top, top + log_sum).movedim(-1, d)
            else:
                x = x.logsumexp(d, True)
        return (x if keepdim else x.squeeze(dims)).to(dtype, copy=True)

    return composite(across_ranks)
