"""One call on a sharded vocabulary: checks its arguments on all ranks alike, and communicates."""

import zlib
from collections.abc import Sequence
from operator import index as as_int
from typing import Any

import torch
from torch import Tensor

from anyshard import _C, _groups, _private
from anyshard._errors import MismatchError
from anyshard._operators import callers, collectives, losses
from anyshard._operators.library import check_plain, compiling


class Vocabulary:
    """Within `with vocabulary:`, an error reaches every rank."""

    sizes: list[int]
    start: int
    total: int
    caller: callers.Caller  # for `_C`, when eager
    meeting: tuple[str, str, str, list[Tensor]]  # for an operator, when compiled

    def __init__(
        self, name: str, shard: Tensor, sizes: Sequence[int] | None, group: _groups.GroupLike
    ) -> None:
        self._name, self._shard, self._given = name, shard, sizes
        self._discovers_next = sizes is None
        if compiling():
            self._key, self.rank, self.ranks = _groups.describe(group)
            if sizes is None and self.ranks > 1:
                _private.leave_graph(f"anyshard.{name} needs `sizes` to be compiled")
        else:
            self.group = _groups.native(group)
            self.rank, self.ranks = self.group.rank, self.group.size
            self._may_wait = sizes is None or callers.is_checked(shard)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if kind is None or not issubclass(kind, Exception):
            return
        if compiling():
            _private.leave_graph(f"anyshard.{self._name} got an invalid argument")
        assert error is not None
        _C.refuse(self.group, error, None if self._discovers_next else self._shard)

    def agree(self, width: int, settings: str, *shared: Tensor | None) -> list[int] | None:
        """The ranks are to agree on `settings` and on `shared`. Gives the sizes, if known."""
        tensors = [tensor for tensor in shared if tensor is not None]
        with self:
            sizes = self._checked_sizes(width)
            if sizes is not None and self.ranks > 1:
                listed = str(tuple(sizes))
                if len(listed) > 200:  # a header's text is bounded
                    listed = f"{listed[:200]}... (digest {_digest(listed)})"
                settings += f", sizes={listed}"
            if compiling():
                self.meeting = self._key, self._name, settings, tensors
            else:
                self.caller = callers.caller_of(self._name, settings, tensors, self._may_wait)
        return sizes

    def locate(self, width: int, settings: str, *shared: Tensor | None) -> None:
        """As `agree`, and finds this rank's range."""
        sizes = self.agree(width, settings, *shared)
        self.sizes = sizes or _C.discover_sizes(self.group, width, self.caller)
        self._discovers_next = False
        self.start, self.total = sum(self.sizes[: self.rank]), sum(self.sizes)

    def _checked_sizes(self, width: int) -> list[int] | None:
        if self._given is None:
            return [width] if compiling() else None
        sizes = [as_int(size) for size in self._given]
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
        if compiling():
            return losses.checked_index(index, self.total, ignored, what, self._key)  # type: ignore[no-any-return]
        with self:
            losses.check_range(index, self.total, ignored, what, self._may_wait)
        return index

    def collective(
        self, name: str, x: Tensor, shape: Sequence[int], sizes: list[int] | None = None
    ) -> tuple[Tensor, Any]:
        """Along dimension 0, for a loss that all ranks compute. Also gives the sizes."""
        grad = None if name == "sum_grad" else "local"
        if not compiling():
            return _C.collective(
                self.group, name, x, (0, 0, 0), sizes, None, "sum", grad, self.caller, None
            )
        phase = collectives.phase_of(x)
        call = collectives.Call(shape, 0, 0, 0, sizes, None, "sum", grad, phase, *self.meeting)
        return collectives.OPERATORS[name](x, *call), sizes


@_private.constant_result
def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode()):x}"


def as_index(index: Tensor, name: str, shard: Tensor) -> Tensor:
    check_plain(index, name)
    if index.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise RuntimeError(f"{name} must hold indices, as int64 or int32, but is {index.dtype}")
    if index.device != shard.device:
        raise RuntimeError(f"{name} is on {index.device}, but the shard is on {shard.device}")
    return index.long()
