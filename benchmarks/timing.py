"""Times anyshard and its peers in one run: interleaved, after checking that their outputs agree."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

OURS = "anyshard"
ROUNDS = 9
ROUND_SECONDS = 0.03

Contender = Callable[[], Any]


@dataclass
class Row:
    """`targets` holds the least ratio of a peer's time to anyshard's that the project aims for."""

    work: str
    seconds: dict[str, float]
    targets: dict[str, float] = field(default_factory=dict)

    def lines(self) -> list[str]:
        ours = self.seconds[OURS]
        lines = [f"{self.work}: {duration(ours)}"]
        for peer, seconds in self.seconds.items():
            if peer != OURS:
                line = f"    {peer:<36}{duration(seconds):>10}{seconds / ours:>9.2f}x"
                if target := self.targets.get(peer):
                    line += (
                        f"  target {target:.3g}x{'' if seconds / ours >= target else ': MISSED'}"
                    )
                lines.append(line)
        return lines


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.3g} {unit}" if value < 999 else f"{value:.0f} {unit}"


def size_text(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def _seconds_per_call(contender: Contender, calls: int) -> float:
    """The slowest rank's time. The first call, not timed, lines the ranks up after the barrier."""
    dist.barrier()
    contender()
    start = time.perf_counter()
    for _ in range(calls):
        contender()
    seconds = torch.tensor((time.perf_counter() - start) / calls)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def _whole(output: Any) -> Any:
    return output.full_tensor() if hasattr(output, "full_tensor") else output


def compare(
    work: str,
    contenders: dict[str, Contender],
    targets: dict[str, float] | None = None,
    *,
    limits: dict[str, Contender] | None = None,
    tolerance: float = 0.0,
) -> Row:
    """The median of each contender's rounds. `limits` are timed too, but compute something else."""
    expected = _whole(contenders[OURS]())
    for name in (name for name in contenders if name != OURS):
        actual = _whole(contenders[name]())
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance / 1000, check_dtype=False
        )
        del actual
    del expected
    timed = contenders | (limits or {})
    calls = {n: max(1, int(ROUND_SECONDS / _seconds_per_call(c, 2))) for n, c in timed.items()}
    rounds = [{n: _seconds_per_call(c, calls[n]) for n, c in timed.items()} for _ in range(ROUNDS)]
    row = Row(work, {n: statistics.median(r[n] for r in rounds) for n in timed}, targets or {})
    if dist.get_rank() == 0:
        print("\n".join(row.lines()), flush=True)
    return row
