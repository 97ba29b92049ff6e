"""Scatter and gather between the devices of one process. Each is the other's backward."""

from __future__ import annotations

import typing as _t
import warnings as _warnings

import torch as _torch

from anyshard import _C
from anyshard._torch.compiler import never_compile as _never_compile

if _t.TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from torch import Tensor

    _Device = _torch.device | str | int

__all__ = ["gather", "scatter"]


@_never_compile
def scatter(
    x: Tensor,
    devices: Iterable[_Device],
    *,
    sizes: Sequence[int] | None = None,
    dim: int = 0,
    streams: Sequence[_torch.Stream | None] | None = None,
) -> tuple[Tensor, ...]:
    """Cuts `x` along `dim`, and copies one piece to each device. An integer names a GPU.

    Without `sizes` the pieces are those of `torch.chunk`, with empty ones at the end. A piece with
    an entry in `streams` is copied on that stream, and its device's current stream waits for it.
    """
    if isinstance(devices, str | int | _torch.device):
        raise TypeError(f"devices must be a sequence of devices, as in [{devices!r}]")
    targets = [_device(device) for device in devices]
    if streams is not None and len(streams) != len(targets):
        raise ValueError(
            f"streams has {len(streams)} entries, but there are {len(targets)} devices"
        )
    for i, stream in enumerate(streams or ()):
        if stream is not None and not isinstance(stream, _torch.Stream):
            raise TypeError(f"stream {i} must be a stream or None, not {type(stream).__name__}")
    return tuple(_C.devices_scatter(x, targets, sizes, dim, list(streams or ())))


@_never_compile
def gather(tensors: Iterable[Tensor], device: _Device, *, dim: int = 0) -> Tensor:
    """Joins tensors from any devices along `dim`, on `device`. Scalars give a vector."""
    pieces = list(tensors)
    whole = _C.devices_gather(pieces, _device(device), dim)
    if pieces[0].dim() == 0:
        _warnings.warn(
            "gather was asked to join scalars along dimension 0, and returns a vector of them",
            stacklevel=2,
        )
    return whole


def _device(device: _Device) -> _torch.device:
    accelerator = _torch.accelerator.current_accelerator(check_available=True)
    if isinstance(device, int) and accelerator is None:
        raise RuntimeError(f"there is no device {device}: torch sees no GPU")
    result = _torch.device(device)
    if result.type in ("cpu", "meta"):
        return result
    count = _torch.accelerator.device_count() if accelerator == _torch.device(result.type) else 0
    if (result.index or 0) >= count:
        raise RuntimeError(f"there is no device {result}: torch sees {count} of that kind")
    _torch.accelerator.current_stream(result.index)  # starts the runtime, as native code does not
    return result
