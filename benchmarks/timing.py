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
    "perplexity": lambda value: f"{value:.2f}",
    "adds": lambda count: f"{count:.2f} adds",
}


def size_text(size: int) -> str:
    return f"{size / 2**20:.3g} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def _now() -> float:
    """The time, once the GPU, if one is in use, has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def rewriting(
    *inputs: torch.Tensor, line_up: Callable[[], object] = lambda: None
) -> Callable[[], None]:
    """For `compare`: writes the inputs anew, as real work would have, and then lines the ranks up.

    Gloo gets no `line_up`: a rank that spins in one keeps Gloo's threads from a core.
    """
    pairs = [(x, x.clone()) for x in inputs]

    def before_each() -> None:
        for x, values in pairs:
            x.copy_(values)
        line_up()

    return before_each


def _seconds_per_call(
    contender: Contender, calls: int, before_each: Callable[[], None] | None
) -> list[float]:
    """The slowest rank's time, without `before_each` and with it.

    A first call, not timed, lines the ranks up after the barrier.
    """
    dist.barrier()
    if calls > 0:
        contender()
    start, within, clock = _now(), 0.0, time.perf_counter
    for _ in range(max(calls, 1)):
        if before_each:
            before_each()
            began = clock()
            contender()
            within += clock() - began
        else:
            contender()
    total = _now() - start
    seconds = torch.tensor([within or total, total]) / max(calls, 1)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.tolist()


def _whole(output: Any) -> Any:
    return output.full_tensor() if hasattr(output, "full_tensor") else output


def _check_equal(
    ours: Contender, peers: dict[str, Contender], tolerance: float, before_each: Callable[[], None]
) -> None:
    """Each tensor may be off by `tolerance` times its largest value."""
    before_each()
    expected = _whole(ours())
    if isinstance(expected, torch.Tensor):
        expected = expected.clone()  # a peer may write the same tensor
    for name, peer in peers.items():
        before_each()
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
    before_each: Callable[[], None] | None = None,
) -> list[Row]:
    """The median of each contender's rounds. `limits` are timed too, but compute something else.

    `before_each` runs before every call, and is not timed.
    """
    _check_equal(ours, peers, tolerance, before_each or (lambda: None))
    timed = {OURS: ours, **peers, **(limits or {})}
    calls = {}
    for name, contender in timed.items():
        seconds = _seconds_per_call(contender, 0, before_each)[1]
        if seconds < 0.2:  # a longer call is timed by itself
            calls[name] = max(
                1, int(ROUND_SECONDS / _seconds_per_call(contender, 3, before_each)[1])
            )
    times = [
        {n: _seconds_per_call(c, calls.get(n, 0), before_each)[0] for n, c in timed.items()}
        for _ in range(rounds)
    ]
    medians = {name: statistics.median(each[name] for each in times) for name in timed}
    own = medians.pop(OURS)
    return [
        Row(work, name, own, theirs, (targets or {}).get(name)) for name, theirs in medians.items()
    ]
