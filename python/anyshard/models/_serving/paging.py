"""Attention over a paged cache, of which each rank has the key heads that its queries need."""

import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import moved_dims, spec_of
from anyshard._sharded.core.step import Kind, Operand, Step, at
from anyshard._sharded.core.tensor import sharded_in

_MOST_SCORES = 2**22  # for each head, in one call of attention


class Request(NamedTuple):
    past: int  # its tokens that are in the cache
    tokens: list[int]
    pages: list[int]


class Batch(NamedTuple):
    requests: list[Request]
    scored: list[int]  # the requests whose last token needs logits
    copies: list[tuple[int, int]]  # pages to copy beforehand: from, to


class Cache:
    """For each layer, keys and values of (slots, key heads, width). A page is consecutive slots."""

    def __init__(self, page_size: int) -> None:
        self.page_size, self.layers = page_size, list[tuple[Tensor, Tensor]]()

    @property
    def bytes_per_token(self) -> int:
        return sum(x[0].nbytes for pair in self.layers for x in pair)

    def resize(self, pages: int) -> None:
        slots = pages * self.page_size
        self.layers = [
            (keys.new_zeros(slots, *keys.shape[1:]), values.new_zeros(slots, *values.shape[1:]))
            for keys, values in self.layers
        ]

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        for x in itertools.chain(*self.layers):
            pages = x.unflatten(0, (-1, self.page_size))
            for source, target in pairs:
                pages[target] = pages[source]


class _Group(NamedTuple):
    """Requests with as many queries each, and their keys padded to one length."""

    rows: Tensor  # (requests, queries), in the batch
    slots: Tensor  # (requests, keys)
    visible: Tensor  # (requests, 1, queries, keys)


@dataclasses.dataclass
class _Layer:
    scale: float
    window: int
    softcap: float | None


class Pass:
    """One call of the model on a batch. Its layers take their places in the cache in order."""

    def __init__(self, batch: Batch, cache: Cache, device: torch.device) -> None:
        self.cache, self.device, self.calls = cache, device, 0
        self.layer = _Layer(1, 0, None)
        self._requests, size = batch.requests, cache.page_size
        self._slots = [
            (np.array(each.pages)[:, None] * size + np.arange(size)).ravel()[
                : each.past + len(each.tokens)
            ]
            for each in batch.requests
        ]
        self.starts = [0, *itertools.accumulate(len(each.tokens) for each in batch.requests)]
        new = [slots[each.past :] for slots, each in zip(self._slots, batch.requests, strict=True)]
        self._written = self._tensor(np.concatenate(new))
        self._indices: dict[Any, Any] = {}

    def _once(self, find: Callable[..., Any], *args: int) -> Any:
        """Layers with the same window share their indices."""
        if (key := (find.__name__, args)) not in self._indices:
            self._indices[key] = find(*args)
        return self._indices[key]

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(self.device, non_blocking=True)

    def _first_seen(self, position: int, window: int) -> int:
        return max(position + 1 - window, 0) if window else 0

    def _find_decoding(self, window: int) -> tuple[Tensor, Tensor, list[int]]:
        """Of the requests with one query: their rows, all their slots, and where each one's start."""
        own = [i for i, each in enumerate(self._requests) if len(each.tokens) == 1]
        slots = [self._slots[i][self._first_seen(self._requests[i].past, window) :] for i in own]
        starts = [0, *itertools.accumulate(map(len, slots))]
        rows = self._tensor([self.starts[i] for i in own])
        return rows, self._tensor(np.concatenate(slots or [[]])), starts

    def _stretches(self, window: int, least: int) -> Iterator[tuple[int, int, int, Any]]:
        """Queries that go together: the first one's row and position, their count, and their slots."""
        for row, each, slots in zip(self.starts, self._requests, self._slots, strict=False):
            step = max(_MOST_SCORES // len(slots), 1)
            for done in range(0, len(each.tokens) if len(each.tokens) >= least else 0, step):
                position, count = each.past + done, min(step, len(each.tokens) - done)
                seen = slots[self._first_seen(position, window) : position + count]
                yield row + done, position, count, seen

    def _find_groups(self, window: int, least: int) -> list[_Group]:
        """Of the requests with at least so many queries."""
        alike: dict[tuple[int, int, int], list[Any]] = {}
        for i, (row, _, count, seen) in enumerate(self._stretches(window, least)):
            key = count, len(seen).bit_length(), i if count > 1 else 0
            alike.setdefault(key, []).append((row, seen))
        groups = []
        for (count, _, _), members in alike.items():
            longest = max(len(seen) for _, seen in members)
            # The padding is a request's own keys, since another's might hold NaN.
            slots = [np.pad(seen, (0, longest - len(seen)), "edge") for _, seen in members]
            queries = np.arange(count)
            own = self._tensor([len(seen) - count + queries for _, seen in members])
            behind = own[:, None, :, None] - torch.arange(longest, device=self.device)
            visible = (behind >= 0) & (behind < (window or longest))
            rows = self._tensor([row + queries for row, _ in members])
            groups.append(_Group(rows, self._tensor(slots), visible))
        return groups

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, heads: "_Heads"
    ) -> Tensor:
        """From this rank's (1, heads, tokens, width) to (1, tokens, heads, width)."""
        new = [x[0].transpose(0, 1) for x in (key, value)]
        if len(heads.used) < key.shape[1]:
            new = [x[:, list(heads.used)] for x in new]
        if self.calls == len(self.cache.layers):  # the first pass, which is of one token
            self.cache.layers.append(
                (new[0].new_empty(new[0].shape), new[1].new_empty(new[1].shape))
            )
        keys, values = self.cache.layers[self.calls]
        self.calls += 1
        rows = query[0].transpose(0, 1).to(keys.dtype)
        result = rows.new_empty(*rows.shape[:2], values.shape[2])
        if not heads.used:
            return result[None].to(query.dtype)
        keys.index_copy_(0, self._written, new[0].to(keys.dtype))
        values.index_copy_(0, self._written, new[1].to(values.dtype))
        layer, least = self.layer, 1
        is_plain = (
            sinks is None and not layer.softcap and keys.dtype == values.dtype != torch.float64
        )
        if keys.is_cpu and is_plain:
            (own, slots, starts), least = self._once(self._find_decoding, layer.window), 2
            given = rows if len(own) == len(rows) else rows[own]
            found = _C.attention_over_slots(
                given, keys, values, slots, starts, heads.of, layer.scale
            )
            result = found if given is rows else result.index_copy_(0, own, found)
        for group in self._once(self._find_groups, layer.window, least):
            operands = rows[group.rows], keys[group.slots], values[group.slots]
            result[group.rows] = _attention(*operands, group.visible, sinks, heads.of, layer)
        return result[None].to(query.dtype)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, sinks: Tensor | None,
    key_of: tuple[int, ...], layer: _Layer,
) -> Tensor:  # fmt: skip
    """Each is (requests, tokens, heads, width). Heads that share a key head go as more queries."""
    requests, count, heads, _ = query.shape
    repeats = heads // key.shape[2]
    if key_of != tuple(head // repeats for head in range(heads)) or heads % key.shape[2]:
        key, value, repeats = key[:, :, list(key_of)], value[:, :, list(key_of)], 1
    query = query.transpose(1, 2).reshape(requests, -1, repeats * count, query.shape[3])
    key, value = key.transpose(1, 2), value.transpose(1, 2).to(query.dtype)
    visible = visible if count == 1 else visible.repeat(1, 1, repeats, 1)
    if sinks is None and not layer.softcap:
        result = F.scaled_dot_product_attention(query, key, value, visible, scale=layer.scale)
    else:
        scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * layer.scale
        if layer.softcap:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:  # a score that takes its share, and has no value
            total = total.logaddexp(
                sinks.repeat_interleave(count).view(-1, repeats * count, 1).to(total)
            )
        result = (scores - total).exp().to(value.dtype) @ value
    return result.reshape(requests, heads, count, -1).transpose(1, 2)


class _Heads(NamedTuple):
    used: tuple[int, ...]  # those of a rank's key heads that its queries need
    of: tuple[int, ...]  # for each of its query heads, the place of its key head among those

    @staticmethod
    def among(queries: Any, keys: Any, repeats: int) -> "_Heads":
        """From the global numbers of the heads that a rank holds."""
        needed = sorted({head // repeats for head in queries})
        places = tuple(needed.index(head // repeats) for head in queries)
        return _Heads(tuple(map(list(keys).index, needed)), places)


current = contextvars.ContextVar[Pass]("current")


def _rule(query: Operand, key: Operand, value: Operand, sinks: Operand | None) -> Step:
    """The queries' heads stay where they are, and the keys' do if they are with their queries."""
    repeats = query.shape[1] // key.shape[1]
    parts = [p if type(p) is Cut and p.dim == 1 else None for p in query.spec.parts]
    of_keys = [
        k if type(k) is Cut and k.dim == 1 and q and k.runs.scaled(repeats, 1) == q.runs else None
        for q, k in zip(parts, key.spec.parts, strict=True)
    ]
    placed = [at(query, query.spec.with_parts(parts))]
    placed += [at(x, x.spec.with_parts(of_keys)) for x in (key, value)]
    if sinks is not None:
        placed.append(at(sinks, placed[0].target.only(1)))
    held = (each.target.indices(1, torch.device("cpu")).tolist() for each in placed[:2])
    heads = _Heads.among(next(held), next(held), repeats)

    def on_pieces(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        return current.get().attend(query, key, value, sinks, heads)

    shape = 1, query.shape[2], query.shape[1], value.shape[3]
    result = spec_of(query.mesh, shape, moved_dims(tuple(parts), {1: 2}))
    return Step(Kind.NEW, result, on_pieces, (), placed)


_sharded_attention = operation(_rule)


def _window_of(config: Any, layer: int) -> int:
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or kinds[layer] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or 0) if slides else 0


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None,
    *_: Any, scaling: float | None = None, sliding_window: int | None = None,
    softcap: float | None = None, s_aux: Tensor | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """For `transformers`' table of attention functions."""
    given = {"a mask": attention_mask} | options
    for name in given.keys() - {"position_ids", "cache_position"}:
        if isinstance(given[name], Tensor):
            raise ValueError(f"its attention takes {name}, which attention over pages does not")
    own = current.get()
    window = sliding_window or _window_of(getattr(module, "config", None), own.calls)
    own.layer = _Layer(query.shape[3] ** -0.5 if scaling is None else scaling, window, softcap)
    if sharded_in((query, key, value, s_aux)):
        return _sharded_attention(query, key, value, s_aux), None
    heads = _Heads.among(range(query.shape[1]), range(key.shape[1]), query.shape[1] // key.shape[1])
    return own.attend(query, key, value, s_aux, heads), None
