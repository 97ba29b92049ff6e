"""Watching communication."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from anyshard import _C


class Call(NamedTuple):
    name: str
    received_bytes: int


class Trace:
    def __init__(self, record: _C.Trace) -> None:
        self._record = record

    @property
    def calls(self) -> list[Call]:
        """One for each collective that has finished, in backward too."""
        return [Call(*entry) for entry in self._record.entries()]

    @property
    def received_bytes(self) -> int:
        """The payload that this rank received from the others."""
        return sum(call.received_bytes for call in self.calls)

    def __repr__(self) -> str:
        return f"Trace(calls={len(self.calls)}, received_bytes={self.received_bytes})"


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Records the collectives that this process issues within the block. Traces may nest."""
    record = _C.Trace()
    record.start()
    try:
        yield Trace(record)
    finally:
        record.stop()
