"""On one host, a CPU weight's pieces lie end to end in memory that the ranks share. A forward reads
that as it is, and a backward adds to the gradient there, so no rank waits for another."""

import itertools
import math
import os
import secrets
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from anyshard import _C
from anyshard._fully_sharded import signals
from anyshard._fully_sharded.weights import Layer, Weight
from anyshard._torch.tensors import as_pieces

_NAME = "fully_shard's shared memory"
_NEW_VALUES, _NEW_SUM = 1, 2
_WORD = 8


def _allocated(group: _C.Group, size: int) -> _C.SharedMemory:
    """The first rank makes it, and the others open it."""
    address = [0, 0, 0]
    try:
        if group.rank == 0:
            number = secrets.randbits(63)
            memory = _C.SharedMemory(f"anyshard-weight-{number}", size)
            address = [number, os.getpid(), memory.fd]
    except OSError as error:
        _C.refuse(group, error)
    number, pid, fd = _C.share(group, address, _NAME, "")[0]
    try:
        if group.rank > 0:
            memory = _C.SharedMemory(f"anyshard-weight-{number}", size, pid, fd)
    except OSError as error:
        _C.refuse(group, error)
    _C.share(group, [], _NAME, "")
    memory.close_file()
    return memory


class _Pieces:
    """Room for all pieces of a weight, and after them a word for each."""

    def __init__(self, group: _C.Group, weight: Weight, dtype: torch.dtype) -> None:
        self._dtype, self._counts = dtype, weight.counts
        self._shapes = [weight.shape_on(rank) for rank in range(group.size)]
        self._starts = [n * dtype.itemsize for n in itertools.accumulate(weight.counts, initial=0)]
        end = -(-self._starts[-1] // _WORD) * _WORD
        self._memory = _allocated(group, end + _WORD * group.size)
        self.flat = self._memory.tensor(0, sum(weight.counts), dtype)
        self.words = self._memory.tensor(end, group.size, torch.int64)
        self.all = list(map(Tensor.view, self.flat.split(weight.counts), self._shapes))

    def of(self, rank: int) -> Tensor:
        """That piece, with a new storage that has nothing else."""
        flat = self._memory.tensor(self._starts[rank], self._counts[rank], self._dtype)
        return flat.view(self._shapes[rank]).detach()


class _Memory:
    """What a weight keeps from one session to the next."""

    values: _Pieces | None = None
    sums: _Pieces | None = None
    adder: _C.SharedSum
    given: weakref.ref[torch.UntypedStorage] | None = None  # the last gradient's

    def needs(self, weight: Weight, rank: int, is_trained: bool) -> int:
        piece = weight.piece
        is_in_place = self.values and (
            piece.numel() == 0
            or (piece.is_contiguous() and piece.data_ptr() == self.values.all[rank].data_ptr())
        )
        is_free = self.sums and not (self.given and self.given() is not None)
        return _NEW_VALUES * (not is_in_place) + _NEW_SUM * (is_trained and not is_free)

    def move_in(self, weight: Weight, group: _C.Group) -> None:
        """Always to new memory, since the user may have kept a tensor on the old."""
        self.values = _Pieces(group, weight, weight.dtype)
        place = self.values.of(group.rank).copy_(weight.piece)
        if not _C.move_storage(weight.piece, place):
            with as_pieces():
                weight.param.data = place

    def make_sum(self, weight: Weight, group: _C.Group) -> None:
        self.sums, self.given = _Pieces(group, weight, weight.sum_dtype), None
        self.adder = _C.SharedSum(group, self.sums.words, self.sums.all)


class SharedMemory:
    """An exchange, as `Rounds` is. Making one is a collective."""

    has_told_all = False

    def __init__(
        self,
        group: _C.Group,
        weights: Sequence[Weight],
        trained: set[Weight],
        step: int,
        caller: str,
    ) -> None:
        self._group, self._step, self._caller = group, step, caller
        self.copies = any(x.seen_dtype != x.dtype or not _is_end_to_end(x) for x in weights)
        for x in weights:
            x.memory = x.memory or _Memory()
        needs = [x.memory.needs(x, group.rank, x in trained) for x in weights]
        columns = list(zip(*_C.share(group, needs, caller, ""), strict=True))
        with torch.inference_mode(False), torch.no_grad():
            for x, column in zip(weights, columns, strict=True):
                if any(each & _NEW_VALUES for each in column):
                    with torch.inference_mode(x.param.is_inference()), torch.no_grad():
                        x.memory.move_in(x, group)
                if any(each & _NEW_SUM for each in column):
                    x.memory.make_sum(x, group)
        if any(map(any, columns)):  # no rank may read a piece before its owner has moved it
            _C.share(group, [], caller, "")

    def turn_to(self, layer: Layer | None, kept: Sequence[Layer] = ()) -> None:
        pass

    def values(self, weight: Weight) -> tuple[Tensor, bool]:
        """The whole weight, and whether that is a copy."""
        pieces = weight.memory.values
        if not _is_end_to_end(weight):
            return torch.cat(pieces.all, weight.dim or 0).to(weight.seen_dtype), True
        whole = pieces.flat.view(weight.shape).to(weight.seen_dtype)
        return whole, weight.seen_dtype != weight.dtype

    def add(self, weight: Weight, grad: Tensor, scale: float) -> None:
        if not (grad.is_sparse and weight.dim == 0 and grad.sparse_dim() == 1):
            terms = grad.to_dense().split(weight.lengths, weight.dim or 0)
            weight.memory.adder.add(self._step, terms, scale, [])
            return
        grad, starts = grad.coalesce(), list(itertools.accumulate(weight.lengths, initial=0))
        rows = grad.indices()[0]
        counts = torch.searchsorted(rows, rows.new_tensor(starts)).diff().tolist()
        own_rows = [each - start for each, start in zip(rows.split(counts), starts, strict=False)]
        weight.memory.adder.add(self._step, grad.values().split(counts), scale, own_rows)

    def finish(self) -> None:
        """Waits until all ranks are done."""
        signals.exchange(self._group, self._caller, is_done=True)

    def total(self, weight: Weight) -> Tensor:
        """This rank's piece of the sum. While the caller keeps it, later sessions use other memory."""
        piece: Tensor = weight.memory.sums.of(self._group.rank)
        weight.memory.given = weakref.ref(piece.untyped_storage())
        return piece


def _is_end_to_end(weight: Weight) -> bool:
    return math.prod(weight.shape[: weight.dim]) == 1
