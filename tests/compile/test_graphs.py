"""`anyshard.compile` gives full graphs, with one process's values and gradients."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyshard
import jobs
import pool
from anyshard import Partial, Replicate, Shard, ShardedTensor, comm, sequence, vocab
from compiling import Counting, compiled, only_on_shards
from pool import mesh_of, on_ranks
from sharding import (
    TOKENS,
    both_models,
    compare,
    counting,
    kept_for_backward,
    loss_of,
    sharded,
    whole,
)

pytestmark = pytest.mark.internals
jobs.preload("torch._inductor.compile_fx", "torch._inductor.lowering")
TARGET = torch.tensor([0, 4, 2, -100, 1, 3] * 4)


def written(x):
    y = x.clone()
    y[:, :, 1:4] *= 2
    y.transpose(2, 3).add_(x.transpose(2, 3).sin())
    return y


PROGRAMS = {
    "a planned move": lambda x: x.reshape(6, 5, 4).cos(),
    "a halo": lambda x: F.max_pool2d(F.conv2d(x, torch.ones(2, 3, 3, 3).to(x), padding=1), 2, 1),
    "a norm": lambda x: F.batch_norm(x, None, None, training=True),
    "a ring": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "a softmax": lambda x: x.softmax(2),
    "the fused loss": lambda x: F.cross_entropy(
        x.transpose(2, 3).reshape(24, 5), TARGET.to(x.device)
    ),
    "scans": lambda x: x.cumsum(2) + x.cummin(2)[0],
    "writes": written,
    "checkpointing": lambda x: checkpoint(
        lambda y: (y @ y.mT).softmax(-1) * torch.ones(5).to(y), x.sin(), use_reentrant=False
    ),
}


def all_programs(x):
    return [program(x) for program in PROGRAMS.values()]


@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(3, 4, transports=["shm", "c10d", pool.GPU])
def test_values_and_gradients(group, name):
    mesh, program = mesh_of(group), PROGRAMS[name]
    layout = [Shard(2, [4, 0, 1])] if mesh.ndim == 1 else [Shard(3), Shard(2)]
    function = only_on_shards(compiled(program), program)
    for _ in range(2):
        compare(function, [torch.randn(2, 3, 5, 4).double()], mesh, [layout])


@on_ranks(3, transports=["shm"])
def test_inductor(group):
    function = only_on_shards(compiled(all_programs, "inductor"), all_programs)
    for _ in range(2):
        compare(
            function, [torch.randn(2, 3, 5, 4).double()], mesh_of(group), [[Shard(2, [4, 0, 1])]]
        )


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@on_ranks(3, 4, transports=["shm", "backend", pool.GPU])
def test_a_module_trains_and_the_backend_gets_one_graph_with_the_collectives(group, backend):
    model, plain = (each.to(pool.device()) for each in both_models(mesh_of(group)))
    counted = Counting(backend)
    fast = anyshard.compile(model, backend=counted, fullgraph=True)
    assert fast.table is model.table and all(
        a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True)
    )
    optimizers = [torch.optim.AdamW(each.parameters(), 0.1) for each in (model, plain)]
    for step in range(3):
        tokens = pool.on_device(TOKENS.roll(step))
        losses = [loss_of(each, tokens) for each in (fast, plain)]
        assert_close(*map(whole, losses))
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (len(counted.graphs), counted.runs) == (1, 3)
    assert "anyshard.all_reduce.default" in counted.operators()


@on_ranks(3, transports=["shm"])
def test_anyshards_own_calls_stay_in_the_graph(group):
    mesh, target = mesh_of(group), torch.tensor([0, 6, 3])

    def program(x, table):
        logits = F.linear(x, table)
        assert isinstance(logits, ShardedTensor) and not isinstance(x, ShardedTensor)
        assert logits.placements[0].dim == 1 and logits.device_mesh is mesh
        rows = logits.redistribute([Shard(0)])
        own = comm.all_reduce(rows.to_local().square().sum(), grad="local", group=group)
        q = rows[None, None]
        packed = sequence.attention(q, q, q, documents=[1, 2], causal=True)
        losses = vocab.cross_entropy(logits, target), vocab.linear_log_probs(x, table, target)
        return [
            own,
            rows.full_tensor().sin(),
            packed,
            *losses,
            *vocab.topk(logits, 2),
            vocab.embedding(target, table),
        ]

    def outcome(function):
        torch.manual_seed(0)
        x, table = (torch.randn(n, 4, dtype=torch.float64, requires_grad=True) for n in (3, 7))
        results = whole(function(x, sharded(table, mesh, [Shard(0, [5, 0, 2])])))
        sum(y.square().sum() for y in results).backward()
        return results, x.grad, table.grad

    assert_close(outcome(compiled(program)), outcome(program))


@on_ranks(2, transports=["shm", pool.GPU])
def test_dropout_draws_anew_agrees_between_replicas_and_differs_between_shards(group):
    pool.seed_apart()
    mesh, ones = mesh_of(group), pool.on_device(torch.ones(2, 2, 200, 1))

    def dropped(x):
        # Torch cannot recompute a draw on the stand-in.
        again = checkpoint(F.dropout, x, use_reentrant=False) if x.is_cpu else F.dropout(x)
        attended = [
            F.scaled_dot_product_attention(y, y, y, dropout_p=0.5)
            for y in (x, x.view(4, 1, 200, 1))
        ]
        return F.dropout(x), again, *attended

    function = compiled(dropped)
    for placement in (Replicate(), Shard(1), Shard(2)):
        x = anyshard.distribute(ones, mesh, [placement]).requires_grad_()
        first, second = function(x), function(x)
        for a, b in zip(first, second, strict=True):
            piece = a.detach().to_local()
            assert not torch.equal(piece, b.detach().to_local()) and 0.8 < piece.mean() < 1.2
            assert torch.equal(*comm.all_gather_list(piece, group=group)) == (
                placement == Replicate()
            )
        first[1].sum().backward()
        assert_close(
            x.grad.full_tensor(), first[1].full_tensor()
        )  # it is recomputed with the same mask


@pytest.mark.parametrize("inside", [False, True])
@on_ranks(3, transports=["shm", pool.GPU])
def test_autocast(group, inside):
    model = both_models(mesh_of(group))[0].to(pool.device(), torch.float32)
    tokens, casting = pool.on_device(TOKENS), torch.autocast(pool.device(), torch.bfloat16)

    def program():
        with torch.autocast(
            tokens.device.type,
            torch.bfloat16,
            enabled=inside or torch.is_autocast_enabled(tokens.device.type),
        ):
            return model(tokens), loss_of(model, tokens)

    def outcome(function):
        with torch.autocast(pool.device(), torch.bfloat16, enabled=not inside):
            logits, loss = function()
        return whole([logits, loss, *torch.autograd.grad(loss, list(model.parameters()))])

    expected = outcome(program)
    assert expected[0].dtype == casting.fast_dtype
    assert_close(outcome(compiled(program)), expected, rtol=0.02, atol=0.02)


@on_ranks(2, transports=["shm"])
def test_checkpointing_saves_memory(group):
    x = anyshard.distribute(torch.randn(64, 64), mesh_of(group), [Shard(0)]).requires_grad_()

    def block(y):
        return ((y @ y).tanh() @ y).tanh() @ y

    forms = block, lambda y: checkpoint(block, y, use_reentrant=False)
    (a, kept), (b, fewer) = (kept_for_backward(lambda f=f: compiled(f)(x)) for f in forms)
    assert fewer < kept
    assert_close(*(torch.autograd.grad(y.sum(), x)[0].full_tensor() for y in (a, b)))


@on_ranks(3, transports=["shm"])
def test_writes_reach_the_inputs_and_views_follow_their_bases(group):
    def program(x, total):
        total += x.sum(0)
        x[1:].mul_(2)
        return x, x.t(), x[0], x[0][:2], x + 0

    def outcome(function, x, total):
        follower = x[2]  # a copy here, made before the call
        results = function(x, total)
        assert results[0] is x
        before = copy.deepcopy(whole(results))
        x.add_(100)
        results[1][0].neg_()
        return before, whole([*results, total, follower])

    x = counting(group, (4, 3), Shard(0))
    total = anyshard.distribute(torch.ones(3), mesh_of(group), [Partial()])
    expected = outcome(program, x.full_tensor(), total.full_tensor())
    assert_close(outcome(compiled(program), x, total), expected)


@on_ranks(2, transports=["shm"])
def test_a_write_to_an_input_changes_its_history(group):
    leaf = counting(group, (3,), Shard(0)).requires_grad_()
    x = leaf.clone()
    compiled(lambda x: x.mul_(3)[1:].zero_())(x)
    x.sum().backward()
    assert leaf.grad.tolist() == [3, 0, 0]


@on_ranks(2, transports=["shm"])
def test_a_result_that_was_written_through_a_view_takes_writes_as_do_its_views(group):
    def program(x):
        y = x * 2
        y[x > 2] = 1
        return y[:, 1:], y

    def outcome(function, x):
        part, y = function(x.requires_grad_())
        part.mul_(3)
        y.add_(x)
        (part.sum() + y.square().sum()).backward()
        return whole([part, y, x.grad])

    x = counting(group, (3, 2), Shard(0))
    expected = outcome(program, x.full_tensor())
    assert_close(outcome(compiled(program), x), expected)


VIEWS_OF_ONE_BASE = {
    "a result": lambda x: ((y := x * 2), y[:, 1:]),
    "an input": lambda x: (x, x[:, 1:]),
    "neither": lambda x: ((y := x * 2).t(), y[:, 1:]),
    "but detached": lambda x: ((y := x * 2), y.detach()[:, 1:]),
}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@on_ranks(3, transports=["shm"])
def test_a_view_among_the_results_gains_the_history_of_a_later_write(group, backend):
    def outcome(function, x):
        scale, (written, part) = torch.tensor(3.0, requires_grad=True), function(x)
        written.mul_(scale)
        (part.sum() + written.sum()).backward()
        return whole(part), scale.grad

    for name, program in VIEWS_OF_ONE_BASE.items():
        x = counting(group, (2, 3), Shard(0))  # the last rank has nothing
        expected = outcome(program, x.full_tensor())
        assert_close(outcome(compiled(program, backend), x), expected, msg=f"{name}: {{}}".format)


@on_ranks(2, transports=["shm"])
def test_inputs_on_one_memory_are_right_or_refused(group):
    def program(a, b):
        return a.add_(1) + b

    x = counting(group, (2, 2), Shard(0))
    with pytest.raises(Exception, match="shares its memory"):
        compiled(program)(x[:], x[:])
    assert compiled(program, fullgraph=False)(x[:], x[:]).tolist() == [[4, 6], [8, 10]]
    through_piece = compiled(lambda a, piece: (piece.add_(1), a * 1)[1], fullgraph=False)
    assert through_piece(x, x.to_local()).tolist() == [[3, 4], [5, 6]]


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g - g.mean()


def hooked(x):
    y = x * 2
    y.register_hook(lambda g: g - g.mean())
    return y.square()


BREAKING = {
    "a branch on a value": lambda x: x * 2 if x.sum() > 0 else x,
    "a mask": lambda x: (x * 2)[x > 0].sum() * x,
    "a custom Function": lambda x: Centred.apply(x.sin()).square(),
    "a hook": hooked,
}


@pytest.mark.parametrize("name", BREAKING)
@on_ranks(3, transports=["shm"])
def test_what_no_graph_can_hold_runs_between_graphs(group, name):
    backend, program = Counting(), BREAKING[name]
    function = only_on_shards(anyshard.compile(program, backend=backend), program)
    for _ in range(2):
        compare(function, [torch.randn(5, 3).double()], mesh_of(group), [[Shard(0)]])
    assert backend.runs >= 2
    with pytest.raises((torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError)):
        compiled(program)(counting(group, (5, 3), Shard(0)).requires_grad_())


@on_ranks(2, transports=["shm"])
def test_an_error_is_the_eager_one_and_a_gather_still_warns(group):
    x = counting(group, (5, 4), Shard(1))
    with pytest.raises(anyshard.ViewError):
        compiled(lambda x: (x * 2).view(4, 5), fullgraph=False)(x)
    with pytest.raises(IndexError):
        compiled(lambda x, i: x.index_select(1, i))(x, torch.tensor([4]))
    with pytest.raises(TypeError, match="to_local"):
        compiled(lambda x: comm.all_reduce(x * 2, group=group), fullgraph=False)(x)
    with pytest.warns(anyshard.GatherWarning):
        assert compiled(lambda x: x.as_strided((3,), (5,)) * 1)(x).tolist() == [1, 6, 11]
    with pytest.raises(TypeError, match="a function or a module"):
        anyshard.compile(x)


@on_ranks(2, transports=["shm"])
def test_torch_compile_leaves_other_programs_between_its_graphs(group):
    x, backend = counting(group, (4,), Shard(0)), Counting()

    def program(x):
        return (x * 2).sum()

    assert torch.compile(program, backend=backend)(x).item() == 20
    assert not backend.graphs
    assert anyshard.compile(backend=backend)(program)(x).item() == 20
    assert len(backend.graphs) == 1


@on_ranks(2, transports=["shm"])
def test_an_optimizers_step_inference_mode_and_another_layout(group):
    mesh = mesh_of(group)
    model, plain = both_models(mesh)
    optimizers = [torch.optim.Adam(each.parameters(), 0.1) for each in (model, plain)]
    steps = compiled(optimizers[0].step, fullgraph=False), optimizers[1].step
    for _ in range(3):
        for each, step in zip((model, plain), steps, strict=True):
            each.zero_grad()
            loss_of(each).backward()
            with warnings.catch_warnings(action="ignore"):
                step()
    fast = compiled(model)
    with torch.inference_mode():
        assert_close(fast(TOKENS).full_tensor(), plain(TOKENS), rtol=1e-5, atol=1e-5)
    weight = model.block[1].weight
    weight.data = weight.data.redistribute([Shard(1)])
    with torch.inference_mode():
        assert_close(fast(TOKENS).full_tensor(), plain(TOKENS), rtol=1e-5, atol=1e-5)
