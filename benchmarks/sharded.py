"""What one small operation costs on a ShardedTensor, beside its plain piece and beside DTensor."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import anyshard
from loss import ROWS, WORDS
from timing import Contender, Row, compare

DTENSOR = "DTensor"


def _both(
    mesh: DeviceMesh,
    work: str,
    function: Callable[..., Any],
    target: float,
    *operands: tuple[Tensor, Any],
) -> list[Row]:
    ours = [anyshard.distribute(x, mesh, [placement]) for x, placement in operands]
    theirs = [distribute_tensor(x, mesh, [placement]) for x, placement in operands]
    peers = {DTENSOR: lambda: function(*theirs)}
    return compare(work, lambda: function(*ours), peers, {DTENSOR: target}, tolerance=1e-4)


def _new_shapes(mesh: DeviceMesh, from_local: Callable[..., Any]) -> Callable[[], Any]:
    """Even pieces, so that DTensor need not be told the global shape."""
    data, counter = torch.ones(1 << 16), itertools.count()

    def step() -> Any:
        n = next(counter)
        shape = 2 + n % 11, 2 + n // 11 % 11, 2 + n // 121 % 11, 1 + n // 1331 % 11, 1 + n // 14641
        x = from_local(data[: torch.Size(shape).numel()].view(shape), mesh, [Shard(0)])
        return (x + x).sum()

    return step


# Each is an operation on two tensors and a weight, and the most plain adds that it may cost extra.
_SMALL: dict[str, tuple[Callable[..., Any], float]] = {
    "add": (lambda a, b, w: a + b, 1),
    "view": (lambda a, b, w: a.view(-1, 4, 4), 1),
    "sum": (lambda a, b, w: a.sum(), 1.5),
    "linear": (lambda a, b, w: F.linear(a, w), 1.5),
    "slice": (lambda a, b, w: a[:, :8], 1.5),
    "cat": (lambda a, b, w: torch.cat([a, b], 1), 1.5),
    "F.silu": (lambda a, b, w: F.silu(a), 3),
    ".shape": (lambda a, b, w: a.shape, 0.3),
    ".dtype": (lambda a, b, w: a.dtype, 0.3),
}


def extra_costs() -> Iterator[Row]:
    """Beyond the same operation on the piece, in units of a plain add of 8 x 16."""
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    plain = [torch.randn(8, 16), torch.randn(8, 16), torch.randn(4, 16)]
    ours = [anyshard.distribute(x, mesh, [Shard(0)]) for x in plain[:2]]
    pieces = [x.to_local() for x in ours]
    for name, (function, most) in _SMALL.items():
        on_ours = functools.partial(function, *ours, plain[2])
        result = on_ours()
        if isinstance(result, Tensor):
            torch.testing.assert_close(result.full_tensor(), function(*plain))  # type: ignore[attr-defined]
        else:
            assert result == function(*plain)
        others: dict[str, Contender] = {
            "piece": functools.partial(function, *pieces, plain[2]),
            "add": functools.partial(_SMALL["add"][0], *plain),
        }
        piece, add = compare(name, on_ours, {}, limits=others, rounds=15)
        extra = max((piece.ours - piece.theirs) / add.theirs, 0.01)
        yield Row(f"extra cost of {name}", "its target", extra, most, 1, "adds")


def beside_dtensor() -> Iterator[Row]:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    logits, index = torch.randn(ROWS, WORDS), torch.randint(WORDS, (ROWS, 8))
    yield from _both(
        mesh, f"gather of 8 a row from {ROWS} x {WORDS:,}, to a full result",
        lambda x, k: x.gather(1, k).full_tensor(), 500, (logits, Shard(1)), (index, Replicate()),
    )  # fmt: skip
    x, weight = (torch.randn(8, 16), Shard(0)), (torch.randn(4, 16), Replicate())
    yield from _both(mesh, "add, 8 x 16", lambda a, b: a + b, 1.5, x, x)
    yield from _both(mesh, "view, 8 x 16", lambda a: a.view(8, 4, 4), 1.5, x)
    yield from _both(mesh, "sum, 8 x 16", lambda a: a.sum(), 1.5, x)
    yield from _both(mesh, "linear, 8 x 16", F.linear, 1.5, x, weight)
    ours, theirs = (_new_shapes(mesh, f) for f in (anyshard.from_local, DTensor.from_local))
    yield from compare(
        "from_local, add and sum on a new shape", ours, {DTENSOR: theirs}, {DTENSOR: 100}
    )
