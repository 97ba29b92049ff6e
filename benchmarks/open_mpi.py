"""The collectives against Open MPI, which gets NumPy views and count arrays made beforehand."""

import os
import subprocess
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import deepspeed_shm
from anyshard import comm
from collectives import SIZES, uneven_lengths, uneven_piece
from timing import Contender, Row, compare, rewriting, size_text

PLAIN, IN_PLACE = "Open MPI", "Open MPI, copy and in place"
GATHER_TARGETS = dict(zip(SIZES, (2, 2, 1.3, 1.1), strict=True))


def _compare(
    mpi: Any, work: str, x: Tensor, ours: Contender, peers: dict[str, Contender], target: float
) -> list[Row]:
    if os.environ.get("ANYSHARD_CACHE_MIB") == "0":
        work += ", no cache"
    targets = {name: target if name.startswith(PLAIN) else 1 for name in peers}
    before_each = rewriting(x, line_up=mpi.COMM_WORLD.Barrier)
    return compare(work, ours, peers, targets, before_each=before_each, rounds=15)


def _all_gather(mpi: Any, size: int) -> list[Row]:
    x, world = uneven_piece(size), mpi.COMM_WORLD
    array, own, counts = x.numpy(), np.array([len(x)]), np.empty(world.size, np.int64)

    def gathered(in_place: bool) -> Tensor:
        world.Allgather(own, counts)
        lengths = counts.tolist()
        out = np.empty(sum(lengths), np.float32)
        if in_place:
            start = sum(lengths[: world.rank])
            out[start : start + len(array)] = array
        world.Allgatherv(mpi.IN_PLACE if in_place else array, (out, lengths))
        return torch.from_numpy(out)

    peers = {PLAIN: lambda: gathered(False), IN_PLACE: lambda: gathered(True)}
    work = f"all-gather {size_text(size)}"
    return _compare(mpi, work, x, lambda: comm.all_gather(x), peers, GATHER_TARGETS[size])


def _all_reduce(mpi: Any, size: int) -> list[Row]:
    x = torch.rand(size // 4)
    array = x.numpy()

    def plain() -> Tensor:
        out = np.empty_like(array)
        mpi.COMM_WORLD.Allreduce(array, out)
        return torch.from_numpy(out)

    def in_place() -> Tensor:
        out = array.copy()
        mpi.COMM_WORLD.Allreduce(mpi.IN_PLACE, out)
        return torch.from_numpy(out)

    peers = {PLAIN: plain, IN_PLACE: in_place}
    return _compare(mpi, f"all-reduce {size_text(size)}", x, lambda: comm.all_reduce(x), peers, 1.2)


def _all_reduce_in_place(mpi: Any, size: int, deepspeed: Any) -> list[Row]:
    x = torch.rand(size // 4)
    array, world, in_place = x.numpy(), mpi.COMM_WORLD, mpi.IN_PLACE
    peers: dict[str, Contender] = {PLAIN: lambda: world.Allreduce(in_place, array) or x}
    if deepspeed:
        peers["DeepSpeed"] = lambda: deepspeed(x)
    work = f"all-reduce {size_text(size)} in place"
    return _compare(mpi, work, x, lambda: comm.all_reduce(x, out=x), peers, 1.2)


def _reduce_scatter(mpi: Any, size: int) -> list[Row]:
    x, lengths = torch.rand(size // 4), uneven_lengths(size)
    array, own = x.numpy(), lengths[dist.get_rank()]

    def plain() -> Tensor:
        out = np.empty(own, np.float32)
        mpi.COMM_WORLD.Reduce_scatter(array, out, lengths)
        return torch.from_numpy(out)

    work = f"reduce-scatter {size_text(size)}"
    return _compare(mpi, work, x, lambda: comm.reduce_scatter(x, sizes=lengths), {PLAIN: plain}, 1)


def _all_to_all(mpi: Any, size: int) -> list[Row]:
    x, lengths, world = torch.rand(size // 4), uneven_lengths(size), mpi.COMM_WORLD
    array, sent, counts = x.numpy(), np.array(lengths), np.empty(world.size, np.int64)

    def plain() -> Tensor:
        world.Alltoall(sent, counts)
        arriving = counts.tolist()
        out = np.empty(sum(arriving), np.float32)
        world.Alltoallv((array, lengths), (out, arriving))
        return torch.from_numpy(out)

    work = f"all-to-all {size_text(size)}"
    return _compare(mpi, work, x, lambda: comm.all_to_all(x, sizes=lengths), {PLAIN: plain}, 1)


def collectives() -> Iterator[Row]:
    from mpi4py import MPI

    for measure in (_all_gather, _all_reduce, _reduce_scatter, _all_to_all):
        for size in SIZES:
            yield from measure(MPI, size)
    with deepspeed_shm.all_reduce() as deepspeed:
        for size in SIZES:
            yield from _all_reduce_in_place(MPI, size, deepspeed)


def largest() -> Iterator[Row]:
    """For a launch in which anyshard keeps no freed results."""
    from mpi4py import MPI

    for measure in (_all_gather, _all_reduce, _reduce_scatter, _all_to_all):
        yield from measure(MPI, SIZES[-1])


# mpiexec refuses loopback while there is any other interface, so it gets a network of its own.
ONLY_LOOPBACK = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def launch(ranks: int, single_copy: bool, command: list[str]) -> None:
    """Each rank on a core, and shared memory only."""
    settings = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
        "OMPI_MCA_smsc": "cma" if single_copy else "^cma,xpmem,knem",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    mpiexec = [*ONLY_LOOPBACK, "mpiexec", "-n", str(ranks), "--bind-to", "core"]
    subprocess.run([*mpiexec, *command], env={**os.environ, **settings}, check=True)
