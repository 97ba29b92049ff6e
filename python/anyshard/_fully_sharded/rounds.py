"""Moves weights and gradients by collectives, in rounds, on any transport and device.

In a round each rank says which layer it wants, and for which it has gradients. All then serve all.
So a rank that is at another layer, or that is done, never leaves one waiting.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from anyshard import _C
from anyshard._fully_sharded import signals
from anyshard._fully_sharded.signals import NONE
from anyshard._fully_sharded.weights import Layer, Weight
from anyshard._torch.tensors import backward_id

_ALIGNMENT = 64  # bytes, at which each gathered weight starts


def _flat(x: Tensor, weight: Weight) -> Tensor:
    return x.movedim(weight.dim or 0, 0).reshape(-1)


def _shaped(flat: Tensor, shape: list[int], weight: Weight) -> Tensor:
    """The inverse of `_flat`, as a view."""
    dim = weight.dim or 0
    return flat.view(shape[dim], *shape[:dim], *shape[dim + 1 :]).movedim(0, dim)


class _Packing:
    """Weights one after another in a vector. Each is a run for each rank."""

    def __init__(self, runs: dict[Weight, list[int]], ranks: int) -> None:
        self.weights, self._ranks = list(runs), ranks
        self.runs = [n for each in runs.values() for n in each]
        self.totals = [sum(self.runs[rank::ranks]) for rank in range(ranks)]
        self.lengths = [sum(each) for each in runs.values()]

    def by_rank(self, flat: Tensor) -> Tensor:
        parts = flat.split(self.runs)
        return torch.cat([x for rank in range(self._ranks) for x in parts[rank :: self._ranks]])

    def by_weight(self, flat: Tensor) -> Tensor:
        count = len(self.weights)
        parts = flat.split([n for r in range(self._ranks) for n in self.runs[r :: self._ranks]])
        return torch.cat([x for i in range(count) for x in parts[i::count]])


@dataclasses.dataclass
class _Outbox:
    """One layer's whole gradients, in one vector, until the next round."""

    layer: Layer
    flat: Tensor
    places: dict[Weight, Tensor]
    filled: set[Weight] = dataclasses.field(default_factory=set)

    def add(self, weight: Weight, grad: Tensor, scale: float) -> None:
        place = self.places[weight]
        if weight in self.filled:
            place.add_(grad, alpha=scale)
        elif grad.dtype == place.dtype and not grad.is_sparse:
            torch.mul(grad, scale, out=place)
        else:
            place.zero_().add_(grad, alpha=scale)
        self.filled.add(weight)

    def sealed(self) -> Tensor:
        for weight in self.places.keys() - self.filled:
            self.places[weight].zero_()
        return self.flat


class Rounds:
    """An exchange, as `SharedMemory` is."""

    copies = True

    def __init__(
        self, group: _C.Group, layers: Sequence[Layer], trained: set[Weight],
        caller: str,
    ) -> None:  # fmt: skip
        self._group, self._trained, self._caller = group, trained, caller
        self._layers = {layer.number: layer for layer in layers}
        self._latest: tuple[Layer, tuple[int, ...]] | None = None
        self._held: dict[Layer, dict[Weight, Tensor]] = {}
        self._in_flight: list[Callable[[], None]] = []
        self._outbox: _Outbox | None = None
        self._totals: dict[Weight, Tensor] = {}
        self._in_bytes = functools.cache(self._packing_of_values)
        self._in_sums = functools.cache(self._packing_of_gradients)
        self.has_told_all = False  # of an error

    # Weights

    def turn_to(self, layer: Layer | None, kept: Sequence[Layer] = ()) -> None:
        """Fetches `layer`, starts on the next, and frees all others but those to be `kept`. None
        ends a pass."""
        wanted = list(filter(None, (layer, self._likely_after(layer))))
        self._held = {x: self._held[x] for x in (*kept, *wanted) if x in self._held}
        for each in wanted:
            if each not in self._held:
                self._round(each)

    def _likely_after(self, layer: Layer | None) -> Layer | None:
        """The layer that followed this one and the one before it the last time, forward or backward.
        At first that is its neighbour in the module."""
        is_backward, before = backward_id() >= 0, NONE
        if self._latest:
            latest, key = self._latest
            goes_on = layer is not None and layer.order is latest.order and key[0] == is_backward
            latest.order[key] = layer.index if layer and goes_on else NONE
            before = latest.index if goes_on else NONE
        if layer is None:
            self._latest = None
            return None
        self._latest = layer, (is_backward, before, layer.index)
        index = layer.order.get(self._latest[1], layer.index + (-1 if is_backward else 1))
        found = self._layers.get(layer.number - layer.index + index)
        return found if found and found.order is layer.order else None

    def values(self, weight: Weight) -> tuple[Tensor, bool]:
        """The whole weight, and whether that is a copy."""
        if weight not in self._held[weight.layer]:
            self._land()
        return self._held[weight.layer][weight], True

    def _packing_of_values(self, layer: Layer) -> _Packing:
        runs = {}
        for x in (x for x in layer.weights if x.dim is not None):
            runs[x] = [n * x.seen_dtype.itemsize for n in x.counts]
            runs[x][-1] += -sum(runs[x]) % _ALIGNMENT
        return _Packing(runs, self._group.size)

    def _own_bytes(self, layer: Layer) -> Tensor:
        packing, parts = self._in_bytes(layer), []
        for x, length in zip(
            packing.weights, packing.runs[self._group.rank :: self._group.size], strict=True
        ):
            own = _flat(x.piece.to(x.seen_dtype), x)
            if own.numel():
                parts.append(own.contiguous().view(torch.uint8))
            parts.append(own.new_zeros(length - own.nbytes, dtype=torch.uint8))
        return torch.cat(parts)

    def _gather(self, wishes: Sequence[int]) -> None:
        group, layer = self._group, self._layers.get(wishes[self._group.rank])
        own = {n: self._own_bytes(self._layers[n]) for n in set(wishes) - {NONE}}
        is_in_step = len(set(wishes)) == 1
        if is_in_step and layer:
            runs = self._in_bytes(layer).runs
            call = _C.all_gather(group, own[layer.number], 0, runs, None, None, False, True)
        else:
            sent = torch.cat([own[n] for n in wishes if n != NONE])
            sizes = [0 if n == NONE else len(own[n]) for n in wishes]
            arriving = self._in_bytes(layer).totals if layer else [0] * group.size
            call = _C.all_to_all(group, sent, 0, 0, sizes, arriving, None, False, True)
        wholes: dict[Weight, Tensor] = {}

        def land() -> None:
            flat = call.wait()
            if layer is None:
                return
            packing = self._in_bytes(layer)
            parts = (flat if is_in_step else packing.by_weight(flat)).split(packing.lengths)
            for x, part in zip(packing.weights, parts, strict=True):
                values = part.view(x.seen_dtype)[: sum(x.counts)]
                wholes[x] = _shaped(values, x.shape, x).contiguous()

        self._in_flight.append(land)
        if layer:
            self._held[layer] = wholes

    # Gradients

    def _packing_of_gradients(self, layer: Layer) -> _Packing:
        runs = {x: x.counts for x in layer.weights if x in self._trained and x.dim is not None}
        return _Packing(runs, self._group.size)

    def _dtype_of_sums(self, layer: Layer) -> torch.dtype:
        dtypes = (x.sum_dtype for x in self._in_sums(layer).weights)
        return functools.reduce(torch.promote_types, dtypes)

    def add(self, weight: Weight, grad: Tensor, scale: float) -> None:
        layer = weight.layer
        if self._outbox and self._outbox.layer is not layer:
            self._round(None)
        if self._outbox is None:
            packing, dtype = self._in_sums(layer), self._dtype_of_sums(layer)
            flat = torch.empty(sum(packing.runs), dtype=dtype, device=weight.device)
            pairs = zip(packing.weights, flat.split(packing.lengths), strict=True)
            self._outbox = _Outbox(layer, flat, {x: _shaped(part, x.shape, x) for x, part in pairs})
        self._outbox.add(weight, grad, scale)

    def _reduce(self, offers: Sequence[int]) -> None:
        group, outbox, self._outbox = self._group, self._outbox, None
        layers = [self._layers[n] for n in offers if n != NONE]
        if outbox and len(set(offers)) == 1:
            runs = self._in_sums(layers[0]).runs
            call = _C.reduce_scatter(group, outbox.sealed(), 0, runs, "sum", None, True)
            self._in_flight.append(lambda: self._keep(layers[0], call.wait()))
            return
        # As bytes, since the layers may differ in dtype.
        sent, sizes = torch.empty(0, device=layers[0].weights[0].device), [0] * group.size
        if outbox:
            packing = self._in_sums(outbox.layer)
            sent = packing.by_rank(outbox.sealed())
            sizes = [n * sent.itemsize for n in packing.totals]
        dtypes = {x: self._dtype_of_sums(x) for x in set(layers)}
        lengths = {
            x.number: self._in_sums(x).totals[group.rank] * dtypes[x].itemsize for x in dtypes
        }
        arriving = [lengths.get(n, 0) for n in offers]
        call = _C.all_to_all(
            group, _as(sent, torch.uint8), 0, 0, sizes, arriving, None, False, True
        )

        def land() -> None:
            parts = call.wait().split([lengths[x.number] for x in layers])
            for layer, part in zip(layers, parts, strict=True):
                self._keep(layer, _as(part.clone(), dtypes[layer]))  # the copy is aligned

        self._in_flight.append(land)

    def _keep(self, layer: Layer, flat: Tensor) -> None:
        weights, rank = self._in_sums(layer).weights, self._group.rank
        for x, part in zip(weights, flat.split([x.counts[rank] for x in weights]), strict=True):
            piece = _shaped(part if x.dtype.is_complex else part.real, x.shape_on(rank), x)
            if x in self._totals:
                self._totals[x] += piece
            else:
                self._totals[x] = piece.clone(memory_format=torch.contiguous_format)

    def total(self, weight: Weight) -> Tensor:
        """This rank's piece of the sum."""
        return self._totals.pop(weight)

    # Rounds

    @contextlib.contextmanager
    def _own_calls(self) -> Iterator[None]:
        was_barred, self._group.is_barred = self._group.is_barred, False
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            self._group.is_barred = was_barred

    def _land(self) -> None:
        with self._own_calls():
            while self._in_flight:
                self._in_flight.pop(0)()

    def _round(self, wanted: Layer | None, is_done: bool = False) -> bool:
        """Gives whether all ranks are done."""
        self._land()
        if self.has_told_all:
            raise RuntimeError(f"{self._caller} cannot go on after an error on another rank")
        wish, offer = (
            wanted.number if wanted else NONE,
            self._outbox.layer.number if self._outbox else NONE,
        )
        with self._own_calls():
            self.has_told_all = True
            are_done, wishes, offers = signals.exchange(
                self._group, self._caller, is_done=is_done, wish=wish, offer=offer
            )
            self.has_told_all = False
            try:
                if max(wishes) != NONE:
                    self._gather(wishes)
                if max(offers) != NONE:
                    self._reduce(offers)
            except BaseException as error:  # out of memory, say, while the others go on
                self._group.abandon_soon(f"{self._caller} raised {error!r}")
                raise
        return are_done

    def finish(self) -> None:
        """Serves the other ranks until all are done."""
        self._held = {}
        while not self._round(None, is_done=True):
            pass
        self._land()


def _as(flat: Tensor, dtype: torch.dtype) -> Tensor:
    return flat.view(dtype) if flat.numel() else flat.new_empty(0, dtype=dtype)
