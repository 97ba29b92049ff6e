"""The job "sequence": a model deals its tokens to the ranks, and its attention builds no mask.

It is an attention implementation of `transformers`. Where a model asks for a mask that documents and a
window describe, it gets that description, which its attention takes to `sequence.attention`.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from anyshard import sequence
from anyshard._fully_sharded.team import place_of
from anyshard._layouts.placements import Replicate, Shard
from anyshard._sharded import ShardedTensor, distribute
from anyshard._sharded.core.contexts import holding
from anyshard._sharded.rules.nn.attention import within_documents
from anyshard._torch.compiler import never_compile
from anyshard.models import _private

NAME = "anyshard_sdpa"
_INPUTS = "input_ids", "inputs_embeds"
_PARTS = 32  # into which the tokens are balanced, for ranks with unequal shares

# Within a model's forward: the lengths of the documents in each row.
Documents = list[tuple[int, ...]]
_documents = contextvars.ContextVar[Documents | None]("documents", default=None)
_is_dealing = contextvars.ContextVar("is_dealing", default=True)


def not_dealing() -> contextlib.AbstractContextManager[None]:
    """For `generate`, whose steps have one token each."""
    return holding(_is_dealing, False)


def deal_tokens(
    model: nn.Module, device_mesh: DeviceMesh, mesh_dim: int, shares: tuple[float, ...] | None
) -> None:
    """From now on the model cuts its input along `mesh_dim`. The hooks are on its backbone, which
    some trainers call directly."""
    backbone = backbone_of(model)
    hooks = _Hooks(device_mesh, mesh_dim, shares)
    backbone.register_forward_pre_hook(hooks.before, with_kwargs=True)
    backbone.register_forward_hook(hooks.after, always_call=True)
    transformers.AttentionInterface.register(NAME, _attention)
    transformers.AttentionMaskInterface.register(NAME, _mask)
    _private.replace_sdpa(backbone, NAME)


def backbone_of(model: nn.Module) -> Any:
    found = next((x for x in model.modules() if isinstance(x, transformers.PreTrainedModel)), None)
    if found is None or "input_ids" not in inspect.signature(found.forward).parameters:
        raise ValueError(
            f'the job "sequence" needs a transformers model that takes input_ids, not '
            f"{type(model).__name__}. For another, distribute the input with sequence.balance."
        )
    if found.config.is_encoder_decoder:
        raise ValueError('the job "sequence" does not take a model with an encoder and a decoder')
    is_multimodal = found.config.get_text_config() is not found.config
    return found.get_decoder() if is_multimodal else found.base_model


def _documents_in(position_ids: Tensor | None, mask: Any, rows: int, length: int) -> Documents:
    """As in `transformers`, a document starts wherever a position does not follow the one before.
    The positions of padding say nothing."""
    is_padding = isinstance(mask, Tensor) and mask.shape == (rows, length)
    if position_ids is None or position_ids.dim() != 2 or not (mask is None or is_padding):
        return [(length,)] * rows
    found, starts = [], position_ids.cpu().expand(rows, length).diff() != 1
    if is_padding:
        starts &= (mask[:, 1:] * mask[:, :-1]).bool().cpu()
    for row in starts:
        ends = [0, *(row.nonzero().flatten() + 1).tolist(), length]
        found.append(tuple(b - a for a, b in itertools.pairwise(ends)))
    return found


def _balanced(
    documents: tuple[int, ...], ranks: int, shares: tuple[float, ...] | None, **visibility: Any
) -> Shard:
    if shares is None:
        return sequence.balance(1, documents, ranks, **visibility)
    count = max(_PARTS, 4 * ranks)
    bounds = [round(count * x / sum(shares)) for x in itertools.accumulate(shares, initial=0)]
    sizes = sequence.balance(1, documents, count, **visibility).sizes or ()
    turns = (sizes[at : at + count] for at in range(0, len(sizes), count))
    return Shard(1, tuple(sum(turn[a:b]) for turn in turns for a, b in itertools.pairwise(bounds)))


@dataclasses.dataclass
class _Hooks:
    device_mesh: DeviceMesh
    mesh_dim: int
    shares: tuple[float, ...] | None

    def __deepcopy__(self, _: Any) -> "_Hooks":
        return self

    @never_compile
    def before(self, backbone: Any, args: Any, kwargs: Any) -> Any:
        given = (
            dict(zip(inspect.signature(backbone.forward).parameters, args, strict=False)) | kwargs
        )
        name = next((name for name in _INPUTS if given.get(name) is not None), None)
        if name is None or given.get("past_key_values") is not None or not _is_dealing.get():
            return None
        x, mask = given[name], given.get("attention_mask")
        if x.dim() < 2 or 0 in x.shape:
            return None
        if isinstance(mask, Tensor) and mask.dim() == 2 and mask.all():
            given["attention_mask"] = mask = None
        documents = _documents_in(given.get("position_ids"), mask, *x.shape[:2])
        if given.get("use_cache") is None and getattr(backbone.config, "use_cache", False):
            given["use_cache"] = False
        if type(x) is not ShardedTensor:
            given[name] = self._dealt(backbone, x, documents)
        _documents.set(documents)
        return (), given

    def _dealt(self, backbone: Any, x: Tensor, documents: Documents) -> Tensor:
        mesh, m, config = self.device_mesh, self.mesh_dim, backbone.config
        if place := place_of(backbone):
            assert place.settings.mesh_of_copy
            mesh, m = place.settings.mesh_of_copy, place.settings.others.index(m)
        kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if kinds == {"sliding_attention"} else None
        placements: list[Any] = [Replicate()] * mesh.ndim
        placements[m] = _balanced(
            documents[0] if len(set(documents)) == 1 else (x.shape[1],), mesh.shape[m], self.shares,
            causal=any(getattr(each, "is_causal", False) for each in backbone.modules()),
            window=window or None,
        )  # fmt: skip
        return distribute(x, mesh, placements, src_data_rank=None)

    @never_compile
    def after(self, *_: Any) -> None:
        _documents.set(None)


@dataclasses.dataclass
class _Visible:
    """In place of a mask. `window` is 0 for none, and `built()` makes the mask after all."""

    documents: Documents
    causal: bool
    window: int
    built: Callable[[], Tensor]


def _numbers(documents: Documents, device: Any) -> Tensor:
    """The number of each token's document."""
    rows = [torch.repeat_interleave(torch.tensor(each, device="cpu")) for each in documents]
    return torch.stack(rows).to(device)


@never_compile
def _mask(**given: Any) -> Any:
    documents, length = _documents.get(), given.get("kv_length")
    is_ours = documents and len(documents) == given["batch_size"] and sum(documents[0]) == length
    if not (documents and is_ours and given.get("q_length") == length):
        return masking_utils.sdpa_mask(**given)
    numbers = _numbers(documents, given.get("device", "cpu"))
    allowed = masking_utils.and_masks(
        given.get("mask_function", masking_utils.causal_mask_function),
        masking_utils.packed_sequence_mask_function(numbers),
    )
    exact = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    built = functools.partial(masking_utils.sdpa_mask, **given | exact | {"mask_function": allowed})
    if given.get("attention_mask") is None and not given.get("use_vmap"):
        for causal in (True, False):
            # A window that looks both ways has `local_size` tokens on each side.
            window = size + (not causal) if (size := given.get("local_size")) else 0
            if _describes(allowed, numbers, causal, window):
                return _Visible(documents, causal, window, built)
    return built()


def _describes(allowed: Callable[..., Tensor], numbers: Tensor, causal: bool, window: int) -> bool:
    """Whether the model's mask is this one, at the edges of what each token would see. That tells a
    window from chunks, and finds blocks of tokens that see each other."""
    rows, length = numbers.shape
    row = torch.arange(rows, device=numbers.device)[:, None, None]
    query = torch.arange(length, device=numbers.device)[None, :, None]
    first, end = (torch.searchsorted(numbers, numbers, right=x)[..., None] for x in (False, True))
    steps = [-1, 0, 1, -window, 1 - window, window - 1, window]
    near = (query + query.new_tensor(steps)).expand(rows, -1, -1)
    key = torch.cat([near, first, end - 1], 2).clamp(0, length - 1)
    expected = (first <= key) & (key < end) & ((query - key).abs() < (window or length))
    expected &= (key <= query) | (not causal)
    return bool((allowed(row, row.new_zeros(()), query, key) == expected).all())


@never_compile
def _attention(
    module: nn.Module, query: Any, key: Any, value: Any, attention_mask: Any, dropout: float = 0.0,
    scaling: float | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    mask = attention_mask
    has_bias = any(options.get(name) is not None for name in ("position_bias", "softcap"))
    if isinstance(mask, _Visible) and (has_bias or type(query) is not ShardedTensor):
        mask = mask.built()
    if not isinstance(mask, _Visible):
        return sdpa_attention_forward(  # type: ignore[no-any-return]
            module, query, key, value, mask, dropout=dropout, scaling=scaling, **options
        )
    window = mask.window if mask.window < query.shape[2] else 0

    def attend(rows: slice, documents: tuple[int, ...]) -> Tensor:
        operands = [x[rows] for x in (query, key, value)]
        if dropout:
            return within_documents(*operands, mask.causal, scaling, dropout, documents, window)  # type: ignore[no-any-return]
        return sequence.attention(
            *operands, documents=documents, causal=mask.causal, window=window or None, scale=scaling
        )

    parts, row = [], 0
    for documents, alike in itertools.groupby(mask.documents):
        parts.append(attend(slice(row, row := row + len(list(alike))), documents))
    result = torch.cat(parts) if len(parts) > 1 else parts[0]
    return result.transpose(1, 2).contiguous(), None
