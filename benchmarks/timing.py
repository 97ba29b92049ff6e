"""Times anyshard and its peers in one run: interleaved, after checking that their outputs agree."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

OURS = "anyshard"
ROUND_SECONDS = 0.03

Contender = Callable[[], Any]


@dataclass
class Row:
    """anyshard against one peer or limit. `target` is the least ratio that the project aims for."""

    work: str
    peer: str
    ours: float
    theirs: float
    target: float | None = None
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def cells(self) -> list[str]:
        show = _UNITS[self.unit]
        missed = "" if self.ratio >= (self.target or 0) else " MISSED"
        target = f"{self.target:.3g}x{missed}" if self.target else ""
        ratio = f"{self.ratio:.3g}x" if self.ratio < 999 else f"{self.ratio:.0f}x"
        return [self.work, show(self.ours), self.peer, show(self.theirs), ratio, target]


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.3g} {unit}" if value < 999 else f"{value:.0f} {unit}"


_UNITS: dict[str, Callable[[float], str]] = {
    "s": duration,
    "bytes": lambda size: f"{size / 2**20:.1f} MiB" if size >= 2**16 else f"{size:.0f} B",
    "adds": lambda count: f"{count:.2f} adds",
}


def size_text(size: int) -> str:
    return f"{size / 2**20:.3g} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def _now() -> float:
    """The time, once the GPU, if one is in use, has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _seconds_per_call(contender: Contender, calls: int) -> float:
    """The slowest rank's time. A first call, not timed, lines the ranks up after the barrier."""
    dist.barrier()
    if calls > 0:
        contender()
    start = _now()
    for _ in range(max(calls, 1)):
        contender()
    seconds = torch.tensor((_now() - start) / max(calls, 1))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def _whole(output: Any) -> Any:
    return output.full_tensor() if hasattr(output, "full_tensor") else output


def _check_equal(ours: Contender, peers: dict[str, Contender], tolerance: float) -> None:
    """Each tensor may be off by `tolerance` times its largest value."""
    expected = _whole(ours())
    for name, peer in peers.items():
        actual = _whole(peer())
        pairs = (
            zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
        )
        for a, b in pairs:
            atol = tolerance and tolerance * b.abs().max().item()
            torch.testing.assert_close(
                a, b, rtol=0, atol=atol, check_dtype=False, msg=f"{name} differs: {{}}".format
            )


def compare(
    work: str,
    ours: Contender,
    peers: dict[str, Contender],
    targets: Mapping[str, float | None] | None = None,
    *,
    limits: dict[str, Contender] | None = None,
    tolerance: float = 0.0,
    rounds: int = 9,
) -> list[Row]:
    """The median of each contender's rounds. `limits` are timed too, but compute something else."""
    _check_equal(ours, peers, tolerance)
    timed = {OURS: ours, **peers, **(limits or {})}
    calls = {}
    for name, contender in timed.items():
        seconds = _seconds_per_call(contender, 0)
        if seconds < 0.2:  # a longer call is timed by itself
            calls[name] = max(1, int(ROUND_SECONDS / _seconds_per_call(contender, 3)))
    times = [
        {n: _seconds_per_call(c, calls.get(n, 0)) for n, c in timed.items()} for _ in range(rounds)
    ]
    medians = {name: statistics.median(each[name] for each in times) for name in timed}
    own = medians.pop(OURS)
    return [
        Row(work, name, own, theirs, (targets or {}).get(name)) for name, theirs in medians.items()
    ]
