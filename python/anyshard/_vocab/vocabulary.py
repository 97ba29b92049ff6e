"""One call on a sharded vocabulary: checks its arguments on all ranks alike, and communicates."""

import zlib
from collections.abc import Sequence
from operator import index as as_int
from typing import Any, Protocol

import torch
from torch import Tensor

from anyshard._errors import MismatchError
from anyshard._ranks import calls
from anyshard._torch import compiler
from anyshard._vocab.scores import Link, Options, Rows, Scores, divergences


class Vocabulary(Protocol):
    """What a loss needs to know of where the classes are. `Pieces` serves plain tensors, and
    _sharded/rules/nn/vocab.py serves ShardedTensors. Indices and class weights are global."""

    def __enter__(self) -> None:
        """An error within the block reaches every rank."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None: ...

    def check_tensor(self, x: Any, name: str) -> None: ...

    def locate(self, width: int, settings: str, *shared: Tensor | None) -> int:
        """Gives the number of classes. The ranks are to agree on `settings` and on `shared`."""

    def in_range(self, what: str, index: Tensor, ignored: int | None = None) -> Tensor: ...

    def log_probs(
        self, scores: Scores, index: Tensor, class_weight: Tensor | None, options: Options
    ) -> Sequence[Tensor]: ...

    def total(
        self, scores: Scores, index: Tensor, class_weight: Tensor | None, options: Options,
        factors: Sequence[Tensor],
    ) -> Tensor: ...  # fmt: skip

    def divergences(self, logits: Tensor, target: Tensor, scale: float, settings: str) -> Tensor:
        """KL(target || logits) of each row. It needs no `locate`."""


class Pieces:
    """A vocabulary in plain tensors: each rank of a group holds the next range of classes."""

    link: Link
    start: int
    width: int
    classes: int

    def __init__(self, name: str, sizes: Sequence[int] | None, group: Any) -> None:
        self._name, self._given, self._group = name, sizes, group
        self.rank, self.ranks = calls.place_in(group)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if kind is not None and issubclass(kind, Exception):
            calls.refuse(self._group, error)

    def check_tensor(self, x: Any, name: str) -> None:
        calls.check_plain(x, name)

    def agree(self, width: int, settings: str, *shared: Tensor | None) -> list[int] | None:
        """As `locate`, but without communicating. Gives the sizes if the caller passed them, and
        otherwise None."""
        with self:
            sizes = None if self._given is None else self._checked_sizes(self._given, width)
            if sizes is not None and self.ranks > 1:
                listed = str(tuple(sizes))
                if len(listed) > 200:  # a header's text is bounded
                    listed = f"{listed[:200]}... (digest {_digest(listed)})"
                settings += f", sizes={listed}"
        self.link = self._group, self._name, settings, [x for x in shared if x is not None]
        return sizes

    def locate(self, width: int, settings: str, *shared: Tensor | None) -> int:
        sizes = self.agree(width, settings, *shared) or calls.discover_sizes(self.link, width)
        self.start, self.width, self.classes = sum(sizes[: self.rank]), width, sum(sizes)
        return self.classes

    def _checked_sizes(self, given: Sequence[int], width: int) -> list[int]:
        sizes = [as_int(size) for size in given]
        if len(sizes) != self.ranks or min(sizes) < 0:
            raise ValueError(
                f"sizes must give each of the {self.ranks} ranks a length of 0 or more, "
                f"but is {tuple(sizes)}"
            )
        if sizes[self.rank] != width:
            raise MismatchError(
                f"sizes {tuple(sizes)} give rank {self.rank} {sizes[self.rank]} "
                f"classes, but its shard has {width}"
            )
        return sizes

    def in_range(self, what: str, index: Tensor, ignored: int | None = None) -> Tensor:
        return calls.checked_index(self._group, index, self.classes, ignored, what, "a vocabulary")

    def log_probs(
        self, scores: Scores, index: Tensor, class_weight: Tensor | None, options: Options
    ) -> Sequence[Tensor]:
        return self._summing(scores).log_probs(self.link, self._rows(index, class_weight, options))

    def total(
        self, scores: Scores, index: Tensor, class_weight: Tensor | None, options: Options,
        factors: Sequence[Tensor],
    ) -> Tensor:  # fmt: skip
        rows = self._rows(index, class_weight, options)
        return self._summing(scores).total(self.link, rows, factors)

    def divergences(self, logits: Tensor, target: Tensor, scale: float, settings: str) -> Tensor:
        self.agree(logits.shape[-1], settings, logits.new_empty((*logits.shape[:-1], 0)))
        return divergences(self.link, logits, target, scale)

    def _rows(self, index: Tensor, class_weight: Tensor | None, options: Options) -> Rows:
        own = None if class_weight is None else class_weight.narrow(0, self.start, self.width)
        return index, own, self.start, *options

    def _summing(self, scores: Scores) -> Scores:
        """Sums the gradient of a head's input over the ranks, since every rank's logits depend on
        it."""
        if not scores.is_head:
            return scores
        return Scores(calls.sum_grad(self.link, scores.tensors[0], False), *scores.tensors[1:])


@compiler.constant_result
def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode()):x}"


def as_index(vocabulary: Vocabulary, index: Tensor, name: str, shard: Tensor) -> Tensor:
    vocabulary.check_tensor(index, name)
    if index.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise RuntimeError(f"{name} must hold indices, as int64 or int32, but is {index.dtype}")
    if index.device != shard.device:
        raise RuntimeError(f"{name} is on {index.device}, but the shard is on {shard.device}")
    return index.long()
