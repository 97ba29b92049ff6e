"""Compiled ranks that disagree get their error, and those that only compile apart stay together."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyshard
import pool
from anyshard import _C, MismatchError, Replicate, Shard
from compiling import Counting, compiled, recompiling_at_most
from pool import mesh_of, on_ranks
from sharding import TOKENS, both_models, counting, loss_of, whole

pytestmark = pytest.mark.internals


def ones(x, n):
    return torch.ones(3, device=x.device) + n


# Each gets a cut tensor of (4, 3), and a number that is 0 on all ranks or differs.
HABITS = {
    "a plain input": lambda f, x, n: f(lambda x, y: (x * y).sum(0))(x, ones(x, n)),
    "a plain value of the graph": lambda f, x, n: f(lambda x, y: (x * y.cos()).full_tensor())(
        x, ones(x, n)
    ),
    "a plain value that is written later": lambda f, x, n: f(lambda x, y: (x * y, y.zero_())[0])(
        x, ones(x, n)
    ),
    "a number": lambda f, x, n: f(lambda x: (x * (1.5 + n)).softmax(0))(x),
    "a number, with no collective": lambda f, x, n: f(lambda x: x * (1.5 + n))(x),
    "an operation": lambda f, x, n: f(lambda x: (x.sin() if n else x.cos()).softmax(0))(x),
    "an input's history": lambda f, x, n: f(lambda x: x.softmax(0))(x.roll(n, 1)),
    "an input's claim": lambda f, x, n: f(lambda x: x.softmax(0))(x * ones(x, n)),
    "a write": lambda f, x, n: (f(lambda x: x.mul_(2 + n))(y := x.clone()), y)[1],
    "a value under checkpointing": lambda f, x, n: f(
        lambda x, y: checkpoint(lambda x: x * y.cos(), x, use_reentrant=False)
    )(x, ones(x, n)),
}


@pytest.mark.parametrize("name", HABITS)
@on_ranks(2, transports=["shm", "c10d", pool.GPU])
def test_they_raise_before_a_value_is_read_and_the_group_goes_on(group, name):
    x, habit = counting(group, (4, 3), Shard(0)), HABITS[name]
    with pytest.raises(MismatchError):
        whole(habit(compiled, x, group.rank()))
    assert_close(whole(habit(compiled, x, 0)), whole(habit(lambda f: f, x, 0)))


@on_ranks(2, transports=["shm"])
def test_plain_dropout_a_new_head_and_a_written_replica(group):
    x = counting(group, (4, 30), Shard(0)).requires_grad_()
    replica = counting(group, (30,), Replicate())
    pool.seed_apart()
    head = torch.nn.Linear(30, 1)
    replica.to_local().add_(group.rank())
    for program in (
        lambda: (x * F.dropout(torch.ones(30))).sum(),
        lambda: head(x.full_tensor()).sum(),
        lambda: (x * replica).sum(),
    ):
        with pytest.raises(MismatchError):
            loss = compiled(program)()
            loss.backward()
            loss.item()


@on_ranks(2, transports=["shm"])
def test_a_graph_break_on_one_rank_is_named(group):
    x, rank = counting(group, (4, 3), Shard(0)), group.rank()

    def program(x):
        y = x.softmax(0)
        if rank == 0:
            torch._dynamo.graph_break()
        return y.cumsum(0)

    with pytest.raises(MismatchError, match="graph break on some ranks"):
        compiled(program, fullgraph=False)(x)


@on_ranks(3, transports=["shm", "c10d"])
def test_one_rank_may_compile_again_alone(group):
    (model, plain), backend = both_models(mesh_of(group)), Counting()
    function = anyshard.compile(lambda t: loss_of(model, t), backend=backend, fullgraph=True)
    for n in range(3, 9):
        if group.rank() == 1 and n == 6:
            torch.compiler.reset()  # so its next graph is for fixed lengths, and the others' is not
        tokens = torch.randint(7, (2, n))
        loss = function(tokens)
        loss.backward()
        assert_close(loss.full_tensor(), loss_of(plain, tokens))
    assert len(backend.graphs) == (4 if group.rank() == 1 else 2)


@pytest.mark.parametrize("fullgraph", [False, True])
@on_ranks(2, transports=["shm"])
def test_when_one_rank_reaches_the_limit_all_stop_together(group, fullgraph):
    (model, plain), backend = both_models(mesh_of(group)), Counting("eager")

    @anyshard.compile(backend=backend, fullgraph=fullgraph)
    def function(note):
        return loss_of(model), note.upper()

    told = (
        pytest.raises(RuntimeError, match="recompile_limit")
        if fullgraph
        else pytest.warns(UserWarning, match="eagerly")
    )
    with recompiling_at_most(3), told:
        for step in range(6):
            loss = function(f"step {step * group.rank()}")[0]
            loss.backward()
            assert_close(loss.full_tensor(), loss_of(plain))
    assert backend.runs == (3 if fullgraph else 4)


@on_ranks(2, transports=["shm"])
def test_a_rank_may_run_alone_what_needs_no_other(group):
    x, backend = counting(group, (4, 3), Shard(0)), Counting("eager")
    double = anyshard.compile(lambda x, note: (x * 2, note.upper())[0], backend=backend)
    if group.rank() == 0:
        for step in range(10):  # past the limit, for a reason of its own
            assert double(x, str(step)).to_local()[0].tolist() == [2, 4, 6]
    assert double(x, "last").sum().item() == 156
    scaled = anyshard.compile(lambda x, n: x * n, backend=backend)
    with pytest.warns(UserWarning, match="eagerly"):
        assert [scaled(x, n + 0.5).sum().item() for n in range(12)] == [
            78 * n + 39 for n in range(12)
        ]


@on_ranks(4, transports=["shm"])
def test_under_ddp_each_replica_has_its_own_batch_and_lengths(group):
    mesh = mesh_of(group)
    replicas, row = mesh.get_group(0), mesh.get_local_rank(0)
    torch.manual_seed(0)
    plain = both_models(mesh)[1]
    plan = {"table.weight": [Replicate(), Shard(0)], "block.1.*": [Replicate(), Shard(0)]}
    model = anyshard.shard_module(both_models(mesh)[1], mesh, plan)
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model, process_group=replicas, bucket_cap_mb=1
    )
    fast = compiled(wrapped, fullgraph=False)
    for step in range(3):
        batches = [TOKENS[:, : 3 + step * i].roll(i) for i in range(2)]
        loss_of(fast, batches[row]).backward()
        (sum(loss_of(plain, each) for each in batches) / 2).backward()
    assert_close(*([whole(x.grad) for x in each.parameters()] for each in (model, plain)))
    _C.await_verdicts()


@on_ranks(3)
def test_a_backend_that_fails_on_one_rank_makes_all_raise(group):
    def backend(graph, examples):
        if group.rank() == 1:
            raise ValueError("no compiler here")
        return graph

    x = counting(group, (4, 3), Shard(0))
    cause = "no compiler here" if group.rank() == 1 else "another rank failed to compile"
    with pytest.raises(RuntimeError, match=cause):
        compiled(lambda x: x.softmax(0), backend)(x)
    assert_close(whole(x.softmax(0)), whole(x).softmax(0))
