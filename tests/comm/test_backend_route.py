"""The route that a GPU's tensors take: which of the backend's collectives it calls, and its results."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import anyshard
import gpus
import jobs
import oracle
import pool
from anyshard import MismatchError, Replicate, Shard, comm, vocab
from pool import BACKENDS, on_device, on_ranks

LARGE = 3 * 2**16
NAN = float("nan")


@contextlib.contextmanager
def events_named(*prefixes, counts=bool):
    names = []
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield names
    names.extend(e.name for e in profiler.events() if e.name.startswith(prefixes) and counts(e))


def ones(length, dtype=torch.float32):
    return on_device(torch.ones(length, dtype=dtype))


# Each is (a call on 3 ranks, Gloo's operations, NCCL's). Gloo makes its reduce-scatter of all-reduces.
OPERATIONS = {
    "a sum": (lambda g: comm.all_reduce(ones(LARGE), group=g), "all_reduce", "all_reduce"),
    "an integer maximum": (
        lambda g: comm.all_reduce(ones(5, torch.int64), "max", group=g), "all_reduce", "all_reduce",
    ),
    "a small half sum": (
        lambda g: comm.all_reduce(ones(5, torch.bfloat16), group=g), "all_gather", "_all_gather_base",
    ),
    "a large float maximum": (
        lambda g: comm.all_reduce(ones(LARGE), "max", group=g),
        "all_to_all all_gather", "all_to_all _all_gather_base",
    ),
    "even pieces": (lambda g: comm.all_gather(ones(5), group=g), "all_gather", "_all_gather_base"),
    "an even list": (lambda g: comm.all_gather_list(ones(5), group=g), "all_gather", "all_gather"),
    "uneven pieces": (
        lambda g: comm.all_gather(ones(g.rank()), group=g), "broadcast broadcast", None,
    ),
    "an even reduce-scatter": (
        lambda g: comm.reduce_scatter(ones(6), group=g), "all_reduce", "_reduce_scatter_base",
    ),
    "an uneven reduce-scatter": (
        lambda g: comm.reduce_scatter(ones(5), group=g), "all_reduce all_reduce all_reduce", None,
    ),
    "a half reduce-scatter": (
        lambda g: comm.reduce_scatter(ones(5, torch.half), group=g), "all_to_all", "all_to_all",
    ),
}  # fmt: skip


@pytest.mark.internals
@pytest.mark.parametrize("case", OPERATIONS)
@on_ranks(3, transports=BACKENDS)
def test_the_backends_own_collectives_are_called(group, case):
    call, on_gloo, on_nccl = OPERATIONS[case]
    with events_named("gloo:", "nccl:") as names:
        call(group)
    if pool.device() == "cpu" or gpus.BACKEND == "gloo":
        assert names == [f"gloo:{name}" for name in on_gloo.split()]
    elif on_nccl:
        assert names == [f"nccl:{name}" for name in on_nccl.split()]
    else:  # torch names the parts of a coalesced launch differently in each release
        assert names and not {"nccl:broadcast", "nccl:all_to_all"} & set(names)


@pytest.mark.parametrize("length", [37, LARGE + 1])
@on_ranks(2, 3, transports=BACKENDS)
def test_all_ranks_get_the_same_bits_and_nan_propagates(group, length):
    ranks, rank = group.size(), group.rank()
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        xs = torch.randn(ranks, length).to(dtype)
        xs.diagonal().fill_(NAN)
        xs[:, -1] = torch.tensor([6e4, 6e4, -6e4][-ranks:])  # overflows float16 on the way
        for op in oracle.OPS:
            expected = oracle.reduce(list(xs.double()), op).to(dtype)
            result = comm.all_reduce(on_device(xs[rank]), op, group=group)
            assert_close(result.cpu(), expected, equal_nan=True)
            bits = comm.all_gather(result[None].view(torch.uint8), group=group)
            assert bits.eq(bits[0]).all()
            piece = comm.reduce_scatter(on_device(xs[rank]), op=op, group=group)
            assert_close(piece.cpu(), expected.chunk(ranks)[rank], equal_nan=True)


@on_ranks(3, transports=BACKENDS)
def test_every_other_dtype_is_reduced(group):
    for name in "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 complex64".split():
        dtype = getattr(torch, name)
        xs = torch.randint(2 if name == "bool" else 40, (3, 7))
        x = on_device(xs[group.rank()].to(dtype))
        for op in ("sum",) if dtype.is_complex else ("sum", "max", "min"):
            expected = oracle.reduce(list(xs), op).to(dtype).tolist()
            assert comm.all_reduce(x, op, group=group).tolist() == expected
            piece = comm.reduce_scatter(x, sizes=[7, 0, 0], op=op, group=group)
            assert piece.tolist() == (expected if group.rank() == 0 else [])


@pytest.mark.parametrize("nothing", [None, torch.empty(0), torch.empty(0, 2)], ids=str)
@on_ranks(3, transports=(*BACKENDS, *pool.ACROSS_HOSTS))
def test_a_rank_with_nothing_on_the_cpu_gets_the_others_device(group, nothing):
    piece = on_device(torch.ones(1, 2))
    for sizes in (None, [1, 0, 1]):
        for async_op in (False, True):
            x = nothing if group.rank() == 1 else piece
            x = None if x is None else x.clone().requires_grad_()
            whole = comm.all_gather(x, sizes=sizes, grad="sum", async_op=async_op, group=group)
            whole = whole.wait() if async_op else whole
            assert (whole.device, whole.shape) == (piece.device, (2, 2))
            whole.sum().backward()
            if x is not None:
                assert_close(x.grad, torch.full_like(x, 3))
    x = piece if group.rank() == 0 else nothing
    assert comm.broadcast(x, group=group).device == piece.device


def is_also_on_a_gpu(event):
    """These two read their operand only if it is on the CPU."""
    only_on_cpu = "aten::_assert_async", "anyshard::masked_embedding"
    return event is None or (event.name not in only_on_cpu and is_also_on_a_gpu(event.cpu_parent))


@contextlib.contextmanager
def host_never_waits(but=0):
    """On the CPU there is no device to wait for, so this looks for what would read from one."""
    if pool.device() != "cpu" and gpus.BACKEND == "nccl":
        with gpus.counting_waits() as waits:
            yield
        assert waits() <= but
        return
    with events_named("aten::item", "aten::nonzero", counts=is_also_on_a_gpu) as names:
        yield
    assert names == [], names


@on_ranks(3, transports=pool.ACROSS_HOSTS)
def test_vocab_without_sizes_never_reads_from_the_device(group):
    whole, target = on_device(torch.randn(4, 7)), on_device(torch.tensor([0, 6, -100, 3]))
    logits = whole.split([3, 0, 4], 1)[group.rank()].clone().requires_grad_()
    tokens = target.clamp(min=0)
    with host_never_waits(but=1):  # for the verdict on the targets, at the end of backward
        loss = vocab.cross_entropy(logits, target, group=group)
        loss.backward()
        rows = vocab.embedding(tokens, logits.T, group=group)
        _, best = vocab.topk(logits, 2, group=group)
    expected = F.cross_entropy(whole, target), whole.T[tokens], whole.topk(2).indices
    assert_close((loss, rows, best), expected)


@on_ranks(2, transports=pool.ACROSS_HOSTS)
def test_the_head_takes_few_large_chunks(group):
    x, table = (on_device(torch.randn(n, 8).bfloat16()).requires_grad_() for n in (8192, 9000))
    own, target = table.chunk(2)[group.rank()], on_device(torch.randint(9000, (8192,)))
    with events_named("aten::mm", "anyshard:all_gather") as names:
        loss = vocab.linear_cross_entropy(x, own, target, sizes=[4500] * 2, group=group)
    assert (names.count("anyshard:all_gather"), names.count("aten::mm")) == (4, 12)
    (ours,) = torch.autograd.grad(loss, own)
    some = table.detach().float().requires_grad_()
    expected = F.cross_entropy(x.detach().float() @ some.T, target)
    expected.backward()
    assert_close(loss, expected, rtol=1e-2, atol=0)
    assert_close(ours.float(), some.grad.chunk(2)[group.rank()], rtol=0.05, atol=1e-4)


@pytest.mark.internals
def test_a_mesh_of_some_ranks_makes_its_own_group_without_the_other_ranks():
    def body(rank):
        mesh = dist.DeviceMesh("cpu", [[0, 1], [2, 3]])
        if rank == 4:
            return None
        dist.new_group = None  # under device_id it would wait for rank 4
        full = torch.arange(30.0).view(5, 6)
        x = anyshard.distribute(full, mesh, [Shard(0), Shard(1)])
        with events_named("gloo:") as names:
            moved = x.redistribute([Shard(1), Shard(0)])
        assert names == ["gloo:all_to_all"]
        assert_close(moved.redistribute([Replicate()] * 2).to_local(), full)
        dist.destroy_process_group()
        return comm.transport()

    assert jobs.run(body, 5, "backend") == ["backend"] * 4 + [None]


@on_ranks(pool.SIZE, transports=["backend"])
def test_all_ranks_must_ask_for_the_backend_and_the_group_must_have_one(_):
    group, rank = dist.new_group(), dist.get_rank()
    setting = pool.environment(ANYSHARD_TRANSPORT="auto" if rank == 2 else "backend")
    with setting, pytest.raises(MismatchError, match="backend on rank 0, but auto on rank 2"):
        comm.transport(group)
    assert comm.transport(group) == "backend"
    bare = dist.ProcessGroup(dist.PrefixStore("bare", group.get_group_store()), rank, pool.SIZE)
    with pytest.raises(RuntimeError, match="own backend, but it has none for that device"):
        comm.all_reduce(torch.ones(1), group=bare)
    dist.destroy_process_group(group)
