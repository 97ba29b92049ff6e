"""torch.distributed's functions on a group whose backend is "anyshard"."""

import functools
import random
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import ReduceOp
from torch.testing import assert_close

import anyshard
import jobs
import pool
from anyshard import MismatchError, comm
from oracle import scrambled
from pool import OURS, on_ranks

pytestmark = pytest.mark.internals
FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int16, torch.uint8]


class Program:
    """Random arguments, which every rank can make for every other. Each call checks its result."""

    def __init__(self, group, seed, async_op):
        self.group, self.rank, self.ranks = group, group.rank(), range(group.size())
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.async_op, self.dtype = async_op, self.rng.choice(DTYPES)
        self.root, self.scale = self.rng.choice(self.ranks), self.rng.choice([1, 1, 9001])
        self.strided = random.Random(seed + self.rank).random() < 0.3
        ops = [op for op in FOLDS if op[0] != "B" or not self.dtype.is_floating_point]
        self.op = self.rng.choice(ops)

    def lengths(self):
        return [self.rng.choice([0, 1, 2, 5]) * self.scale for _ in self.ranks]

    def tensors(self, lengths):
        return [torch.randint(3, (n, 2), generator=self.generator).to(self.dtype) for n in lengths]

    def own(self, tensor):
        return scrambled(tensor) if self.strided else tensor.clone()

    def room(self, like):
        return self.own(torch.full_like(like, 77))

    def reduced(self, terms):
        total = functools.reduce(FOLDS[self.op], terms)
        mode = None if self.dtype.is_floating_point else "trunc"
        return total.div(len(terms), rounding_mode=mode) if self.op == "AVG" else total

    def call(self, function, *args, **options):
        work = function(*args, group=self.group, async_op=self.async_op, **options)
        assert not self.async_op or work.wait() is not False

    def broadcast(self):
        xs = self.tensors(self.lengths()[:1] * len(self.ranks))
        self.call(dist.broadcast, x := self.own(xs[self.rank]), group_src=self.root)
        assert_close(x, xs[self.root])

    def all_reduce(self):
        xs = self.tensors(self.lengths()[:1] * len(self.ranks))
        self.call(dist.all_reduce, x := self.own(xs[self.rank]), getattr(ReduceOp, self.op))
        assert_close(x, self.reduced(xs))

    def all_reduce_coalesced(self):
        lists = [self.tensors([n] * len(self.ranks)) for n in self.lengths()]
        own = [self.own(xs[self.rank]) for xs in lists]
        self.call(dist.all_reduce_coalesced, own, getattr(ReduceOp, self.op))
        assert_close(own, [self.reduced(xs) for xs in lists])

    def reduce(self):
        xs = self.tensors(self.lengths()[:1] * len(self.ranks))
        x = self.own(xs[self.rank])
        self.call(dist.reduce, x, op=getattr(ReduceOp, self.op), group_dst=self.root)
        assert_close(x, self.reduced(xs) if self.rank == self.root else xs[self.rank])

    def all_gather(self):
        xs = self.tensors(self.lengths())
        self.call(dist.all_gather, out := [self.room(x) for x in xs], self.own(xs[self.rank]))
        assert_close(out, xs)

    def all_gather_coalesced(self):
        lists = [self.tensors(self.lengths()[:1] + self.lengths()[:1]) for _ in self.ranks]
        out = [[self.room(x) for x in xs] for xs in lists]
        self.call(dist.all_gather_coalesced, out, [self.own(x) for x in lists[self.rank]])
        assert_close(out, lists)

    def all_gather_into_tensor(self):
        xs = self.tensors(self.lengths()[:1] * len(self.ranks))
        out, x = self.room(torch.cat(xs)), self.own(xs[self.rank])
        if len(x) and self.rng.random() < 0.6:  # a part of the output: its own, as in FSDP, or not
            x = out.split(len(x))[self.rng.choice([self.rank, 0])].copy_(x)
        self.call(dist.all_gather_into_tensor, out, x)
        assert_close(out, torch.cat(xs))

    def gather(self):
        xs = self.tensors(self.lengths())
        out = [self.room(x) for x in xs] if self.rank == self.root else None
        self.call(dist.gather, self.own(xs[self.rank]), out, group_dst=self.root)
        assert_close(out or xs, xs)

    def scatter(self):
        xs = self.tensors(self.lengths())
        given = [self.own(x) for x in xs] if self.rank == self.root else None
        self.call(dist.scatter, out := self.room(xs[self.rank]), given, group_src=self.root)
        assert_close(out, xs[self.rank])

    def reduce_scatter(self):
        lengths = self.lengths()
        lists = [self.tensors(lengths) for _ in self.ranks]
        out, given = self.room(lists[0][self.rank]), [self.own(x) for x in lists[self.rank]]
        self.call(dist.reduce_scatter, out, given, getattr(ReduceOp, self.op))
        assert_close(out, self.reduced([xs[self.rank] for xs in lists]))

    def reduce_scatter_tensor(self):
        length = self.lengths()[0]
        xs = self.tensors([length * len(self.ranks)] * len(self.ranks))
        x, out = self.own(xs[self.rank]), self.room(xs[0][:length])
        if length and self.rng.random() < 0.6:
            out = x.split(length)[self.rng.choice([self.rank, 0])]
        self.call(dist.reduce_scatter_tensor, out, x, getattr(ReduceOp, self.op))
        assert_close(out, self.reduced(xs).narrow(0, self.rank * length, length))

    def all_to_all(self):
        lists = [self.tensors(self.lengths()) for _ in self.ranks]
        arriving = [xs[self.rank] for xs in lists]
        out = [self.room(x) for x in arriving]
        self.call(dist.all_to_all, out, [self.own(x) for x in lists[self.rank]])
        assert_close(out, arriving)

    def all_to_all_single(self):
        even = self.lengths()[:1] * len(self.ranks) if self.rng.random() < 0.4 else None
        lists = [self.tensors(even or self.lengths()) for _ in self.ranks]
        arriving = [xs[self.rank] for xs in lists]
        x = self.own(torch.cat(lists[self.rank]))
        out = x if even else self.room(torch.cat(arriving))
        splits = [] if even else [[len(x) for x in xs] for xs in (arriving, lists[self.rank])]
        self.call(dist.all_to_all_single, out, x, *splits)
        assert_close(out, torch.cat(arriving))

    def messages(self):
        lists = [self.tensors(self.lengths()) for _ in self.ranks]
        peers = [peer for peer in self.ranks if peer != self.rank]
        out = {peer: self.room(lists[peer][self.rank]) for peer in peers}
        op = functools.partial(dist.P2POp, group=self.group)
        ops = [op(dist.isend, self.own(lists[self.rank][peer]), group_peer=peer) for peer in peers]
        ops += [op(dist.irecv, out[peer], group_peer=peer) for peer in peers]
        random.Random(self.rank).shuffle(ops)
        for work in dist.batch_isend_irecv(ops) if ops else []:
            work.wait()
        assert_close(out, {peer: lists[peer][self.rank] for peer in peers})


CALLS = list(vars(Program))[list(vars(Program)).index("broadcast") :]
CALLS = [name for name in CALLS if not name.startswith("_")]


@pytest.mark.parametrize("transport", OURS)
@given(ranks=st.integers(1, 5), seed=st.integers(0, 2**31), async_op=st.booleans())
def test_every_call_on_uneven_empty_strided_and_overlapping_tensors(
    transport, ranks, seed, async_op
):
    def body(group):
        for i, name in enumerate(CALLS):
            getattr(Program(group, seed + i, async_op), name)()

    pool.run(body, ranks, transport)


@on_ranks(3, transports=OURS)
def test_the_other_reductions(group):
    rank = group.rank()

    def reduced(x, op):
        dist.all_reduce(x, op, group)
        return x

    for factor in (0.5, torch.tensor([0.5])):
        x = torch.full((2,), rank + 1, dtype=torch.bfloat16)
        assert reduced(x, dist._make_nccl_premul_sum(factor)).tolist() == [3, 3]
    flags = torch.tensor([True, rank == 1, False])
    for op, middle in {"SUM": True, "PRODUCT": False, "BXOR": True, "BAND": False}.items():
        assert reduced(flags.clone(), getattr(ReduceOp, op)).tolist() == [True, middle, False]
    assert reduced(torch.tensor([1j]), ReduceOp.SUM).tolist() == [3j]
    assert reduced(torch.tensor([1, float("nan")][rank == 1]).float(), ReduceOp.MAX).isnan()
    # In bfloat16 itself, 256 + 1 + 1 is 256.
    halves = torch.full((40_000,), 1 if rank else 256, dtype=torch.bfloat16)
    assert reduced(halves, ReduceOp.SUM).eq(258).all()
    with pytest.raises(RuntimeError, match='"band" is not defined for torch.float32'):
        reduced(torch.ones(1), ReduceOp.BAND)


@on_ranks(3, transports=OURS)
def test_sparse_all_reduce(group):
    def part(rank):
        rows = torch.tensor([[4, 0, 4], [], [0]][rank], dtype=torch.int64)
        return torch.sparse_coo_tensor(rows[None], torch.ones(len(rows), 2) + rank, (6, 2))

    x = part(group.rank())
    result = dist.all_reduce(x, group=group, async_op=True).get_future().wait()
    assert_close(
        [x.to_dense(), result[0].to_dense()], [sum(part(r).to_dense() for r in range(3))] * 2
    )
    assert not x._values().is_inference()
    with pytest.raises(MismatchError, match="of a sparse tensor on rank 0"):
        dist.all_reduce(x.to_dense() if group.rank() else x, group=group)


@on_ranks(3, transports=OURS)
def test_objects(group):
    rank, gathered, scattered = group.rank(), [None] * 3, [None]
    dist.all_gather_object(gathered, "x" * rank, group)
    assert gathered == ["", "x", "xx"]
    dist.gather_object({rank}, gathered if rank == 1 else None, group=group, group_dst=1)
    assert rank != 1 or gathered == [{0}, {1}, {2}]
    dist.broadcast_object_list(gathered, group=group, group_src=1)
    dist.scatter_object_list(scattered, gathered if rank == 2 else None, group=group, group_src=2)
    assert scattered == [{rank}]
    if rank == 0:
        dist.send_object_list([b"y" * 10**6], group=group, group_dst=2)
    elif rank == 2:
        assert dist.recv_object_list(scattered, group=group, group_src=0) == 0
        assert scattered == [b"y" * 10**6]
    dist.barrier(group)


@on_ranks(3, transports=OURS)
def test_tags_and_any_source(group):
    rank, lengths = group.rank(), {-1: 200_000, 0: 3, 7: 200_000}
    if rank > 0:
        sent = {tag: torch.full((n,), 10 * rank + tag) for tag, n in lengths.items()}
        for work in [dist.isend(x, 0, group, tag) for tag, x in sent.items()]:
            work.wait()
        return
    for tag in reversed(lengths):
        sources = set()
        for _ in range(2):
            x = torch.empty(lengths[tag], dtype=torch.int64)
            sources.add(source := dist.recv(x, None, group, tag))
            assert x.eq(10 * source + tag).all()
        assert sources == {1, 2}


def _ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


# What rank `r` of three calls, and what every rank's error says.
MISMATCHES = [
    (
        lambda r, **o: dist.all_reduce(_ones(4 + (r == 1)), **o),
        r"\(4,\) on ranks 0 and 2, and \(5,\)",
    ),
    (lambda r, **o: dist.all_reduce(_ones(*[(2, 3), (3, 2)][r % 2]), **o), "the shape"),
    (lambda r, **o: dist.all_reduce(_ones(2, dtype=DTYPES[r]), **o), "dtype"),
    (lambda r, **o: dist.all_reduce(_ones(2), [ReduceOp.SUM, ReduceOp.PRODUCT][r % 2], **o), "op"),
    (lambda r, **o: dist.barrier(**o) if r else dist.all_reduce(_ones(1), **o), "different calls"),
    (lambda r, **o: dist.barrier(**o) if r else comm.all_gather(_ones(1), **o), "dist.barrier on"),
    (lambda r, **o: dist.broadcast(_ones(2), group_src=r // 2, **o), "the root"),
    (lambda r, **o: dist.broadcast(_ones(2 + r), group_src=0, **o), "the shape"),
    (lambda r, **o: dist.reduce(_ones(2 + r), group_dst=0, **o), "the shape"),
    (
        lambda r, **o: dist.all_gather([_ones(2)] * 3, _ones(2 + r // 2), **o),
        "rank 2 sends 3 elements to rank 0, which has room for 2",
    ),
    (lambda r, **o: dist.all_gather_into_tensor(_ones(6), _ones(2 + r % 2), **o), "sends 3"),
    (
        lambda r, **o: dist.all_gather_into_tensor(_ones(6 + r // 2), _ones(2), **o),
        "the 7 elements",
    ),
    (lambda r, **o: dist.reduce_scatter_tensor(_ones(1 + r), _ones(3 + 3 * r), **o), "sends 1"),
    (
        lambda r, **o: dist.all_to_all_single(
            _ones(3), _ones(3), [1] * 3, [1, r % 2, 2 - r % 2], **o
        ),
        "rank 0 sends 0 elements to rank 1, which has room for 1",
    ),
    (lambda r, **o: dist.all_to_all_single(_ones(3), _ones(3 + r // 2), **o), "4 rows"),
    (lambda r, **o: dist.all_reduce_coalesced([_ones(1 + r), _ones(3 - r)], **o), r"\(2, 2\)"),
]


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(3, transports=OURS)
def test_a_mismatch_is_an_error_on_every_rank_and_the_group_lives_on(group, async_op):
    for call, message in MISMATCHES:
        with pytest.raises(MismatchError, match=message):
            call(group.rank(), group=group, async_op=async_op).wait()
        dist.all_reduce(x := torch.ones([(), (1,), (1, 1)][group.rank()]), group=group)
        assert x.item() == 3


@on_ranks(2, transports=OURS)
def test_a_message_that_does_not_fit_is_an_error_on_both_ranks(group):
    for sent, room in [(_ones(10**6), _ones(3)), (_ones(2), _ones(3)), (_ones(3).int(), _ones(3))]:
        with pytest.raises(MismatchError, match=f"rank 0 sends {len(sent)} .* has room for 3"):
            dist.recv(room, 0, group) if group.rank() else dist.send(sent * 5, 1, group)
        assert room.eq(1).all()
    dist.recv(room, 0, group) if group.rank() else dist.send(5 * _ones(1, 3), 1, group)
    assert group.rank() == 0 or room.eq(5).all()


@on_ranks(2, transports=["ours"])
def test_one_ranks_invalid_argument_is_told_to_the_other(group):
    with pytest.raises([ValueError, MismatchError][group.rank()], match="has 1 entries"):
        dist.all_to_all([_ones(1)] * (1 + group.rank()), [_ones(1), _ones(1)], group)
    with pytest.raises([RuntimeError, MismatchError][group.rank()], match="single memory location"):
        dist.all_reduce(_ones(2) if group.rank() else _ones(1).expand(2), group=group)


@on_ranks(2, transports=OURS)
def test_futures_and_works(group):
    rank = group.rank()

    def again(future):
        """A callback may make calls, and wait for them."""
        x = dist.all_reduce(future.value()[0], group=group, async_op=True).get_future().wait()[0]
        return [comm.all_reduce(x, group=group)]

    futures = []
    for i in range(20):
        work = dist.all_reduce(_ones(i + 1), group=group, async_op=True)
        time.sleep(0.002 * (i % 3 == rank))  # the work ends before it gets its callback, or after
        futures.append(work.get_future().then(again).then(again))
    assert all(future.wait()[0].eq(32).all() for future in futures)
    assert work.is_completed() and work.result()[0].shape == (20,)
    with pytest.raises(MismatchError):
        dist.all_reduce(_ones(1 + rank), group=group, async_op=True).get_future().wait()

    x = torch.tensor([rank])
    work = dist.irecv(x, 1, group) if rank == 0 else dist.isend(x, 0, group)
    assert work.get_future().wait()[0].item() == 1
    if rank == 0:
        work = dist.barrier(group, async_op=True)
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=30))
        assert not work.is_completed()
    comm.shift(x, group=group)
    work.wait() if rank == 0 else dist.barrier(group)


@on_ranks(2, transports=["ours"])
def test_parameters_inference_tensors_and_strided_views_are_written_as_on_gloo(group):
    with torch.inference_mode():
        frozen = torch.ones(2)
    for x in (torch.nn.Parameter(torch.ones(2)), frozen, torch.ones(4)[::2]):
        dist.all_reduce(x, group=group)
        dist.broadcast(x, 0, group)
        assert x.tolist() == [2, 2]


@on_ranks(3, transports=OURS)
def test_coalesced_functional_collectives(group):
    xs = [torch.arange(3.0 * n) + group.rank() for n in (1, 0, 2)]
    totals = [3 * (x - group.rank() + 1) for x in xs]
    waited = lambda results: [functional.wait_tensor(each) for each in results]  # noqa: E731
    assert_close(waited(functional.all_reduce_coalesced(xs, "sum", group)), totals)
    wholes = [torch.cat([x - group.rank() + r for r in range(3)]) for x in xs]
    assert_close(waited(functional.all_gather_into_tensor_coalesced(xs, group)), wholes)
    pieces = functional.reduce_scatter_tensor_coalesced(xs, "avg", [0] * 3, group)
    assert_close(waited(pieces), [total.tensor_split(3)[group.rank()] / 3 for total in totals])


@on_ranks(2, 4, transports=OURS)
def test_comm_and_sharded_tensors_work_on_such_a_group(group):
    mesh, whole = pool.mesh_of(group), torch.arange(35.0).view(5, 7)
    x = anyshard.distribute(whole, mesh, [anyshard.Shard(d) for d in range(mesh.ndim)])
    pending = dist.all_reduce(count := torch.ones(()), group=group, async_op=True)
    assert_close((x @ x.T).full_tensor(), whole @ whole.T)
    assert len(comm.all_gather(torch.ones(group.rank()), group=group)) == sum(range(group.size()))
    assert pending.wait() and count == group.size()


def test_a_group_can_be_split_as_a_mesh_on_gpus_does():
    def body(rank):
        half = dist.group.WORLD.split_group([[0, 2], [1]][rank % 2], group_name=f"half{rank % 2}")
        dist.all_reduce(x := torch.tensor(rank), group=half)
        return half.rank(), x.item(), comm.all_gather(x, group=half).tolist()

    assert jobs.run(body, 3, backend="anyshard") == [(0, 2, [2, 2]), (0, 1, [1]), (1, 2, [2, 2])]


def test_registering_the_backend_leaves_other_groups_as_they_were():
    script = """
import anyshard, torch.distributed as dist
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
assert dist.group.WORLD.name() == "gloo" and "ANYSHARD" in dist.Backend._plugins
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("backend", ["anyshard", "cpu:anyshard"])
def test_as_the_default_group_with_subgroups(backend):
    def body(rank):
        from test_faults import segments_of

        dist.all_reduce(x := torch.ones(()))
        assert comm.all_reduce(x) == 9 and len(segments_of("self")) == 1  # the two share it
        outer, gloo = dist.new_group([0, 2]), dist.new_group(backend="gloo")
        if rank != 1:
            dist.broadcast(x := torch.tensor(rank), 2, outer)
            dist.destroy_process_group(outer)
            assert x == 2 and len(segments_of("self")) == 1
        dist.barrier(gloo)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(rank)])).backward()
        assert model.module.weight.grad == 1
        name = dist.get_backend()
        dist.all_reduce(x := torch.ones(()), async_op=True)  # it is never waited for
        dist.destroy_process_group()
        return name, x.item(), segments_of("self")

    assert jobs.run(body, 3, backend=backend) == [(backend, 3, [])] * 3
