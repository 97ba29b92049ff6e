"""Stands for a checkpoint's tensor while `transformers` renames, casts, stacks and joins it.

Nothing is read until a rank knows its runs. Files are mapped, so what it skips costs no memory.
"""

import itertools
import json
import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from anyshard import _C
from anyshard._torch.dispatching import is_in_place, name_of

_Tile = tuple[list[int], Tensor]  # where it starts, and its values in any dtype
_Runs = Sequence[tuple[int, int]]  # each a start and a length
KEEP_VALUES = "to", "detach", "contiguous", "clone"


class Source(NamedTuple):
    file: str
    span: range  # of its bytes
    shape: torch.Size
    dtype: torch.dtype

    def mapped(self) -> Tensor:
        """Maps the tensor anew, so that its pages leave the process when it is freed. safetensors
        would parse the whole header each time, which has thousands of entries for experts."""
        if not self.span:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        skipped = self.span.start % mmap.ALLOCATIONGRANULARITY
        with open(self.file, "rb") as file:
            length, start = len(self.span) + skipped, self.span.start - skipped
            pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
        data = torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)
        is_aligned = skipped % self.dtype.itemsize == 0
        return (data if is_aligned else data.clone()).view(self.dtype).view(self.shape)


class Stored(Tensor):
    """A meta tensor that remembers where it is stored, or the call that made it."""

    probe: Tensor
    source: Any  # a Source, or another object with its `mapped` and `dtype`
    call: tuple[Any, Any, Any, int]  # the function, its arguments, and which of its results

    @classmethod
    def of(cls, probe: Tensor, source: Any = None, call: Any = None) -> "Stored":
        made = probe.detach().as_subclass(cls)
        made.probe, made.source, made.call = probe, source, call
        return made

    def mapped(self) -> Tensor:
        return self.source.mapped()  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name == "to":  # to a device that does not matter here
            dtypes = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)]
            return cls.of(
                args[0].probe.to(*dtypes or [args[0].probe.dtype]), call=(func, args, {}, 0)
            )
        if name == "requires_grad_" or (name == "__getitem__" and args[1] is ...):
            return args[0]
        if is_in_place(func, {}):
            raise NotImplementedError(f"this checkpoint's conversion writes in place, with {name}")
        probes = [getattr(x, "probe", x) for x in _C.tensors_in((args, kwargs))]
        on_probes = _C.substituted((args, kwargs), probes)
        result = func(*on_probes[0], **on_probes[1])
        made = [
            cls.of(y, call=(func, args, kwargs, i)) for i, y in enumerate(_C.tensors_in(result))
        ]
        return _C.substituted(result, made)


def stored_in(file: str) -> dict[str, Stored]:
    if not file.endswith(".safetensors"):
        raise ValueError(
            f"{file} is a pickle, of which a rank cannot read only its part. Convert it once, with "
            "from_pretrained and save_pretrained, or load it whole and use anyshard.models.shard."
        )
    try:
        mapped = safetensors.torch.load_file(file)
    except safetensors.SafetensorError as error:
        raise OSError(f"{file} is truncated or damaged: {error}") from None
    with open(file, "rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        spans = {
            key: range(*(opened.tell() + at for at in header[key]["data_offsets"]))
            for key in mapped
        }
    return {
        key: Stored.of(x.to("meta"), Source(file, spans[key], x.shape, x.dtype))
        for key, x in mapped.items()
    }


def sources_of(x: Tensor) -> list[Source]:
    if not isinstance(x, Stored):
        return []
    if x.source is not None:
        return [x.source]
    return [source for part in _C.tensors_in(x.call[1:3]) for source in sources_of(part)]


def _tiles(x: Tensor) -> Iterator[_Tile]:
    """Splits a stacked or concatenated tensor back into its stored parts, so that experts and fused
    projections are read from their files without a copy."""
    if not isinstance(x, Stored) or x.source is not None:
        yield [0] * x.dim(), x.source.mapped() if isinstance(x, Stored) and x.source else x
        return
    func, args, kwargs, which = x.call
    if name_of(func) in KEEP_VALUES:
        yield from _tiles(args[0])
    elif func in (torch.cat, torch.stack):
        dim, at = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % x.dim(), 0
        for part in args[0]:
            for starts, tile in _tiles(part):
                if func is torch.stack:
                    starts, tile = [*starts[:dim], 0, *starts[dim:]], tile.unsqueeze(dim)
                yield [start + at * (d == dim) for d, start in enumerate(starts)], tile
            at += 1 if func is torch.stack else part.shape[dim]
    else:
        args, kwargs = _C.substituted(
            (args, kwargs), list(map(_whole, _C.tensors_in((args, kwargs))))
        )
        yield [0] * x.dim(), _C.tensors_in(func(*args, **kwargs))[which]


def _whole(x: Tensor) -> Tensor:
    """Reads all of a tensor that goes into a conversion other than a stack or a concatenation. Such
    conversions only move values, so its cast can be applied afterwards."""
    tiles = list(_tiles(x))
    return tiles[0][1] if len(tiles) == 1 else read(x, "cpu")


def overlaps(runs: _Runs, start: int, length: int) -> Iterator[tuple[slice, slice]]:
    """Where the runs meet a tile: in the piece, and in the tile."""
    at = 0
    for run, count in runs:
        first, end = max(run, start), min(run + count, start + length)
        if first < end:
            yield slice(at + first - run, at + end - run), slice(first - start, end - start)
        at += count


def read(x: Tensor, device: str | torch.device, runs: Mapping[int, _Runs] | None = None) -> Tensor:
    """A new tensor with only these runs along some dimensions."""
    if x.dim() == 0:
        return _whole(x).to(device, x.dtype, copy=True)
    held = [(runs or {}).get(dim, [(0, length)]) for dim, length in enumerate(x.shape)]
    piece = torch.empty([sum(n for _, n in each) for each in held], dtype=x.dtype, device=device)
    for starts, tile in _tiles(x):
        for box in itertools.product(*map(overlaps, held, starts, tile.shape)):
            in_piece, in_tile = zip(*box, strict=True)
            piece[in_piece] = tile[in_tile]
    return piece
