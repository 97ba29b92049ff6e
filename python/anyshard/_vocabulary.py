"""What every call on a sharded vocabulary does first: check its arguments, on all ranks alike."""

import contextlib
import os
import zlib
from collections.abc import Iterator, Sequence
from operator import index as as_int

import torch
from torch import Tensor

from anyshard import _C, _private
from anyshard._errors import MismatchError
from anyshard._groups import GroupLike, native


class Vocabulary:
    """One call's view of the vocabulary. Within `checking()`, an error reaches every rank."""

    start: int
    total: int
    caller: tuple[str, str, int]  # for the header: name, settings and checksum

    def __init__(
        self, name: str, shard: Tensor, sizes: Sequence[int] | None, group: GroupLike
    ) -> None:
        self.group = native(group)
        self._name = name
        self._shard = shard
        self._sizes = sizes
        self._located = False
        self._may_wait = (
            sizes is None
            or getattr(shard, "is_cpu", True)
            or os.environ.get("ANYSHARD_CHECK") == "1"
        )

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            discovers_next = self._sizes is None and not self._located
            _C.refuse(self.group, error, None if discovers_next else self._shard)

    def locate(self, width: int, settings: str, *shared: Tensor | None) -> None:
        """Finds this rank's range. The ranks must agree on `settings` and on `shared`."""
        with self.checking():
            sizes = self._checked_sizes(width)
            checksum = 0
            for tensor in shared:
                if tensor is not None and self._may_wait:
                    checksum = _C.checksum(tensor, checksum)
        if sizes is not None:
            listed = str(tuple(sizes))
            if len(listed) > 200:  # a header's text is bounded
                listed = f"{listed[:200]}... (digest {zlib.crc32(listed.encode()):x})"
            settings += f", sizes={listed}"
        self.caller = (self._name, f"({settings})", checksum)
        if sizes is None:
            sizes = _C.discover_sizes(self.group, width, self.caller)
        self._located = True
        self.start, self.total = sum(sizes[: self.group.rank]), sum(sizes)

    def _checked_sizes(self, width: int) -> list[int] | None:
        if self._sizes is None:
            return None
        sizes = [as_int(size) for size in self._sizes]
        if len(sizes) != self.group.size or min(sizes) < 0:
            raise ValueError(
                f"sizes must give each of the {self.group.size} ranks a length of 0 or more, "
                f"but is {tuple(sizes)}"
            )
        if sizes[self.group.rank] != width:
            raise MismatchError(
                f"sizes {tuple(sizes)} give rank {self.group.rank} {sizes[self.group.rank]} "
                f"classes, but its shard has {width}"
            )
        return sizes

    def check_range(self, what: str, index: Tensor, ignored: Tensor | None = None) -> None:
        outside = (index < 0) | (index >= self.total)
        if ignored is not None:
            outside &= ~ignored
        bounds = f"out of bounds for a vocabulary of {self.total}"
        if not self._may_wait:
            _private.assert_on_device(~outside.any(), f"{self._name}: {what} is {bounds}")
        elif outside.any():
            raise IndexError(f"{what} {index[outside][0].item()} is {bounds}")


def as_index(index: Tensor, name: str, shard: Tensor) -> Tensor:
    _C.check_plain(index, name)
    if index.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise RuntimeError(f"{name} must hold indices, as int64 or int32, but is {index.dtype}")
    if index.device != shard.device:
        raise RuntimeError(f"{name} is on {index.device}, but the shard is on {shard.device}")
    return index.long()
