"""A view and a plan cost the number of runs, and not the tensor's size."""

import math
import resource
import timeit
from collections.abc import Iterator

from anyshard import Layout, Shard
from anyshard._layouts.plan import Plan
from timing import Row, duration


def _measure(side: int, ranks: int) -> None:
    rows, columns = (Layout((side, side), (ranks,), [Shard(dim)]) for dim in (0, 1))
    steps = [lambda: columns.view(-1), lambda: Plan(rows, columns, ranks // 2)]
    view, plan = (duration(min(timeit.repeat(step, number=1, repeat=9))) for step in steps)
    print(f"    {side * side:>10.1e}{ranks:>8}{view:>12}{plan:>12}", end="")


def scaling() -> Iterator[Row]:
    print("a column shard flattened, and one rank's plan from a row shard to a column shard")
    print(f"    {'elements':>10}{'ranks':>8}{'view':>12}{'plan':>12}   peak memory grew")
    start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    by_ranks = [(1 << 20, ranks) for ranks in (4, 41, 410)]
    for side, ranks in by_ranks + [(math.isqrt(2**40 // 10**k), 4096) for k in (4, 3, 2, 1, 0)]:
        _measure(side, ranks)
        print(f"{(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start) / 1024:>15.1f} MiB")
    return iter(())
