"""The collectives against Open MPI, which gets NumPy views and count arrays made beforehand."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import deepspeed_shm
from anyshard import comm
from collectives import SIZES, uneven_lengths, uneven_piece
from timing import Contender, Row, compare, size_text

PLAIN, IN_PLACE = "Open MPI", "Open MPI, copy and in place"


def _all_gather(mpi: Any, size: int, target: float) -> list[Row]:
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
    return compare(work, lambda: comm.all_gather(x), peers, dict.fromkeys(peers, target))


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
    targets = dict.fromkeys(peers, 1.3 if size >= 256 << 10 else 1.0)
    return compare(f"all-reduce {size_text(size)}", lambda: comm.all_reduce(x), peers, targets)


def _all_reduce_in_place(mpi: Any, size: int, deepspeed: Any) -> list[Row]:
    ours = torch.rand(size // 4)  # it grows to inf, which adds as fast as any number
    theirs, third = ours.clone(), ours.clone()
    array = theirs.numpy()
    peers: dict[str, Contender] = {
        PLAIN: lambda: mpi.COMM_WORLD.Allreduce(mpi.IN_PLACE, array) or theirs
    }
    if deepspeed:
        peers["DeepSpeed"] = lambda: deepspeed(third)
    work = f"all-reduce {size_text(size)} in place"
    return compare(work, lambda: comm.all_reduce(ours, out=ours), peers, dict.fromkeys(peers, 1.0))


def _reduce_scatter(mpi: Any, size: int) -> list[Row]:
    x, lengths = torch.rand(size // 4), uneven_lengths(size)
    array, own = x.numpy(), lengths[dist.get_rank()]

    def plain() -> Tensor:
        out = np.empty(own, np.float32)
        mpi.COMM_WORLD.Reduce_scatter(array, out, lengths)
        return torch.from_numpy(out)

    work = f"reduce-scatter {size_text(size)}"
    return compare(work, lambda: comm.reduce_scatter(x, sizes=lengths), {PLAIN: plain}, {PLAIN: 1})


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
    return compare(work, lambda: comm.all_to_all(x, sizes=lengths), {PLAIN: plain}, {PLAIN: 1})


def collectives() -> Iterator[Row]:
    from mpi4py import MPI

    for size, target in zip(SIZES, (2, 2, 1.3, 1.1), strict=True):
        yield from _all_gather(MPI, size, target)
    for measure in (_all_reduce, _reduce_scatter, _all_to_all):
        for size in SIZES:
            yield from measure(MPI, size)
    with deepspeed_shm.all_reduce() as deepspeed:
        for size in SIZES:
            yield from _all_reduce_in_place(MPI, size, deepspeed)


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


def launcher(ranks: int, single_copy: bool) -> tuple[list[str], dict[str, str]]:
    """The command and environment: each rank on a core, and shared memory only."""
    settings = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
        "OMPI_MCA_smsc": "cma" if single_copy else "^cma,xpmem,knem",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return [*ONLY_LOOPBACK, "mpiexec", "-n", str(ranks), "--bind-to", "core"], {
        **os.environ,
        **settings,
    }
