"""Times anyshard beside its peers, and prints the ratios."""

import argparse
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

import anyshard
import collectives
import layouts
import loss
import sharded
from timing import Row


class Suite(NamedTuple):
    rows: Callable[[], Iterator[Row]]
    ranks: int = 2
    transport: str = "shm"


SUITES = {
    "all-gather": Suite(collectives.all_gather),
    "loss": Suite(loss.cross_entropy),
    "masked-gather": Suite(loss.masked_gather),
    "sharded": Suite(sharded.beside_dtensor),
    "layouts": Suite(layouts.scaling, ranks=1),
    "c10d": Suite(collectives.never_slower_than_gloo, transport="c10d"),
    "8-ranks": Suite(collectives.never_slower_than_gloo, ranks=8),
}


def on_rank(suite: Suite) -> list[Row]:
    os.environ["ANYSHARD_TRANSPORT"] = suite.transport
    torch.set_num_threads(1)
    torch.manual_seed(1 + dist.get_rank())
    return list(suite.rows())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    for name in names:
        anyshard.spawn(on_rank, SUITES[name].ranks, SUITES[name])


if __name__ == "__main__":
    main()
