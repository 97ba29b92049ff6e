"""Compiled calls give what eager ones do, and every operator passes opcheck."""

from functools import partial

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import anyshard
import jobs
import oracle
import pool
import sharding
from anyshard import MismatchError, Shard, comm, ops, vocab
from pool import on_ranks

COMPILABLE = [name for name in oracle.Case.NAMES if name != "all_gather_list"]
jobs.preload("torch._inductor.compile_fx", "torch._inductor.lowering")


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    torch.compiler.reset()
    torch._inductor.config.fx_graph_cache = False  # its key leaves out the operators' own code
    torch._functorch.config.enable_autograd_cache = False
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


def outcome(function, *inputs):
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    with anyshard.trace() as t:
        results = function(*leaves)
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        sum(y.square().sum() for y in results if y.requires_grad).backward()
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    return (results, grads), [call.name for call in t.calls]


def same(function, *inputs, on_this_rank=True, in_order=True, **options):
    """Values, gradients and the order of the collectives."""
    expected, order = outcome(function, *inputs)
    result, calls = outcome(compiled(function, **options) if on_this_rank else function, *inputs)
    assert_close(result, expected)
    assert calls == order if in_order else set(order) <= set(calls)


def random_call(name, seed, group):
    case, rank = oracle.Case(name, seed, group.size()), group.rank()
    xs, options = case.inputs(), case.options(rank)
    if "gather" in name and options.get("sizes") is None:
        options["sizes"] = [x.shape[case.dim] for x in xs]
    x = xs[case.root] * 0 if xs[rank] is None else xs[rank]  # it gives the shape
    function = getattr(comm, name)
    return lambda x: function(x * 2, group=group, **options) + 1, x


@pytest.mark.parametrize("name", COMPILABLE)
@on_ranks(3)
def test_collectives(group, name):
    for seed in range(2 if pool.transport() == "shm" else 1):
        call = random_call(name, seed, group)
        if name == "all_to_all":  # without recv_sizes it takes one more exchange
            same(*call, in_order=False)
        else:
            same(*call, on_this_rank=(group.rank(), seed) != (1, 0))


def vocabulary_calls(group, sizes, dtype=torch.float64):
    rank, where = group.rank(), {"sizes": sizes, "group": group}
    hidden, target = torch.randn(2, 3, 4, dtype=dtype), torch.tensor([[0, 6, -100], [3, 3, 5]])
    table, bias = (torch.randn(7, *n, dtype=dtype).split(sizes)[rank] for n in ([4], []))
    index, weight, start = target.clamp(min=0), torch.rand(7) + 0.5, sum(sizes[:rank])
    loss = {"weight": weight, "label_smoothing": 0.1, "softcap": 4.0, **where}
    extras = {"temperature": 0.7, "return_entropy": True, "return_lse": True, **where}

    def calls(hidden, table, bias):
        logits = F.linear(comm.sum_grad(hidden, group=group), table, bias)
        head = {"linear_bias": bias}
        return (
            vocab.embedding(index, table, padding_idx=3, **where),
            vocab.cross_entropy(logits, target, **loss),
            *vocab.log_probs(logits, target, **extras),
            *vocab.topk(logits, 4, **where),
            vocab.linear_cross_entropy(hidden, table, target, **head, **loss),
            vocab.linear_cross_entropy(hidden, table, target, reduction="none", **where),
            *vocab.linear_log_probs(hidden, table, target, **head, **extras),
            ops.masked_gather(logits, -1, index.unsqueeze(-1), start),
            ops.masked_embedding(index, table, start),
        )

    return calls, hidden, table, bias


@pytest.mark.internals
@pytest.mark.parametrize("dynamic", [False, True])
@on_ranks(3, transports=["shm"])
def test_vocab_and_ops(group, dynamic):
    same(*vocabulary_calls(group, [4, 0, 3]), dynamic=dynamic, on_this_rank=group.rank() != 0)


@on_ranks(2, transports=["shm"])
def test_inductor(group):
    same(*vocabulary_calls(group, [5, 2], torch.float32), backend="inductor")
    rank = group.rank()

    def calls(x):
        comm.all_reduce(x.detach()[0], group=group)  # nothing uses it, but the other rank waits
        first = comm.all_gather(x, sizes=[2, 3], grad="sum", group=group)
        twice = [comm.all_reduce(x[0], "max", grad="sum", group=group) for _ in range(2)]
        return *twice, comm.reduce_scatter(first.cos(), group=group)

    def dispatch(x):
        return comm.all_to_all(x, sizes=[[2, 0], [1, 2]][rank], group=group).sin()

    x = torch.randn(2, 5, 4)[rank, : 2 + rank]
    same(calls, x, backend="inductor")
    same(dispatch, x, backend="inductor", in_order=False)


@pytest.mark.internals
@on_ranks(2, transports=["shm"])
def test_inductor_keeps_the_order_whatever_each_ranks_memory_needs(group):
    def calls(*xs):
        return [comm.all_reduce((x @ x.T).sum(0)[:2], grad="sum", group=group) for x in xs]

    lengths = [[2, 300, 40, 100], [300, 2, 100, 40]][group.rank()]
    same(calls, *(torch.randn(n, 3, dtype=torch.float64) for n in lengths), backend="inductor")


class OpCheck(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "anyshard":
            self.calls[operator] = args
        return operator(*args, **(kwargs or {}))


def call_products(x):
    """Those that only a graph for Inductor calls."""
    torch.ops.anyshard.product(x[0, 0], x[0, 1])
    torch.ops.anyshard.linear_of_few(x[0, 0], [x[0, 1]])
    torch.ops.anyshard.attention_of_one(x, x, x, None, 1.0)


def call_packed(x):
    codes, scales = (
        torch.randint(256, (1, 3, 2), dtype=torch.uint8),
        torch.rand(1, 3, 1).view(torch.int32),
    )
    form = None, 2, 4, torch.float32
    torch.ops.anyshard.unpack(codes, scales, *form, torch.float32)
    torch.ops.anyshard.packed_linear(x, codes[0], scales[0], *form, False)
    torch.ops.anyshard.packed_experts(x, codes, scales, *form, False, torch.tensor([1]))


def sharded_calls(mesh, whole):
    """Those whose operators only a ShardedTensor calls."""
    x = anyshard.distribute(whole, mesh, [anyshard.Shard(2)])
    results = (
        F.avg_pool2d(x, 3, 1),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        F.instance_norm(x) * whole.detach(),
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.dropout(x).amax(2),
        x.redistribute([anyshard.Shard(3)]),
    )
    return tuple(y.full_tensor() for y in results)


@on_ranks(2, transports=["shm"])
def test_opcheck(group):
    seen = OpCheck()
    cases = [random_call(name, 1, group) for name in COMPILABLE]
    logits = torch.randn(2, 3, 4, dtype=torch.float64)
    cases.append((lambda x, y: vocab.kl_div(x, y, group=group), *logits))
    cases.append((partial(sharded_calls, pool.mesh_of(group)), torch.randn(2, 3, 6, 4).double()))
    for function, *inputs in [*cases, vocabulary_calls(group, [5, 2])]:

        def both_ways(*leaves, function=function):
            results = function(*leaves)
            total = sum(y.sum() for y in (results if type(results) is tuple else [results]))
            return torch.autograd.grad(total, leaves, allow_unused=True)

        leaves = [x.clone().requires_grad_() for x in inputs]
        graph = make_fx(lambda *xs: both_ways(*xs))(*leaves)
        with seen:
            graph(*leaves)
    unused = compiled(lambda x: comm.all_reduce(x, group=group) * 0, "aot_eager")
    result = unused(torch.randn(2, requires_grad=True))
    with seen:
        result.sum().backward()
    with seen:
        x = torch.randn(1, 2, 1, 4)
        call_products(x)
        call_packed(x[0, 0])
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("anyshard::")}
    assert {operator.name() for operator in seen.calls} == registered
    for operator in sorted(seen.calls, key=str):
        last = any(
            word in operator.name() for word in ("gradient", "top", "chunks", "_of_few", "_of_one")
        )
        args = [
            x.detach().requires_grad_(x.is_floating_point() and i < 3)
            if isinstance(x, torch.Tensor)
            else x
            for i, x in enumerate(seen.calls[operator])
        ]
        args = tree_map_only(torch.Tensor, torch.detach, args) if last else args
        if operator.name() == "anyshard::log_probs":
            args[2] = None  # class weights get no gradient
        torch.library.opcheck(operator, args)


@on_ranks(3, transports=["shm"])
def test_without_sizes_the_call_runs_between_graphs(group):
    rank = group.rank()

    def calls(x):
        whole = comm.all_gather(x * 2, grad="sum", group=group)
        root = comm.broadcast(whole if rank == 2 else None, group_src=2, grad="sum", group=group)
        later = comm.all_reduce(whole, grad="sum", group=group, async_op=True).wait()
        moved, sizes = comm.all_to_all(whole, return_sizes=True, group=group)
        loss = vocab.cross_entropy(x.T, torch.tensor([0, 2]), group=group)
        return (
            root + later,
            moved * sum(sizes),
            loss,
            *comm.all_gather_list(x, grad="sum", group=group),
        )

    same(calls, torch.randn(rank, 2) + rank, fullgraph=False)


@on_ranks(2, transports=["shm"])
def test_groups_out_and_changing_shapes(group):
    mesh, rank = pool.mesh_of(group), group.rank()

    @compiled
    def call(x, sizes, temperature):
        whole, told = comm.all_gather(x, 1, sizes=sizes, return_sizes=True, group=mesh)
        comm.all_reduce(whole, torch.distributed.ReduceOp.SUM, out=whole, group=mesh)
        index = torch.zeros(len(x), dtype=torch.int64)
        return (
            whole,
            told,
            vocab.log_probs(x, index, temperature=temperature, sizes=sizes, group=mesh),
        )

    for rows, sizes, temperature in [(2, [2, 3], 1.0), (4, [5, 2], 0.5), (3, [0, 4], 2.0)]:
        whole = torch.randn(rows, sum(sizes))
        result = call(whole.split(sizes, 1)[rank].clone(), sizes, temperature)
        assert_close(result, (2 * whole, sizes, (whole / temperature).log_softmax(1)[:, 0]))


def test_without_a_process_group():
    logits, target = torch.randn(3, 5), torch.tensor([0, 4, 2])
    assert_close(compiled(vocab.cross_entropy)(logits, target), F.cross_entropy(logits, target))
    assert_close(compiled(comm.all_reduce)(logits), logits)
    assert_close(compiled(ops.masked_embedding)(target, logits, 0)[0], logits[0])


@on_ranks(2, transports=["shm"])
def test_errors_reach_every_rank(group):
    rank, x = group.rank(), torch.ones(2, 3)
    loss = compiled(lambda t: vocab.cross_entropy(x, t, sizes=[3, 3], group=group))
    with pytest.raises(IndexError, match="6 is out of bounds"):
        loss(torch.tensor([0, 6]))
    with pytest.raises(MismatchError, match="checksum"):
        loss(torch.tensor([0, rank]))
    for error, call in [
        (IndexError, lambda x: comm.all_gather(x, 5 * rank, sizes=[2, 2], group=group)),
        (
            ValueError,
            lambda x: vocab.log_probs(
                x, x[0].long()[:2], temperature=1 - rank, sizes=[3, 3], group=group
            ),
        ),
    ]:
        with pytest.raises(error if rank else MismatchError):
            compiled(call, fullgraph=False)(x)

    total = compiled(lambda x: (comm.all_reduce(x, group=group), x * 2))
    with pytest.raises(MismatchError, match="torch.compile.*requires_grad"):
        total(x.clone().requires_grad_(rank == 0))
    leaf = x.clone().requires_grad_()
    total(leaf)[1].sum().backward()
    assert_close(leaf.grad, x * 2)
    errors = []
    for result in (total(leaf)[0], comm.all_reduce(leaf, group=group)):
        with pytest.raises(RuntimeError, match="without `grad`") as caught:
            result.sum().backward()
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.internals
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@on_ranks(3, transports=["shm"])
def test_a_sharded_model(group, backend):
    mesh = pool.mesh_of(group)
    model, plain = sharding.both_models(mesh)
    losses = (
        compiled(lambda: sharding.loss_of(model), backend, fullgraph=False)(),
        sharding.loss_of(plain),
    )
    for loss in losses:
        loss.backward()
    assert_close(sharding.whole(losses[0]), losses[1])
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(sharding.whole(ours.grad), theirs.grad)

    def placing(x):
        t = anyshard.from_local(x * 2, mesh, [Shard(0)])
        scaled = (t * t.shape[0]).softmax(0).redistribute([Shard(1)])
        return scaled.full_tensor().sin(), (t - t.mean(0)).to_local()

    def top(x):
        t = anyshard.from_local(x, mesh, [Shard(1)])
        return vocab.topk(t * 2, 2)[0].full_tensor() + t.shape[1]

    for width in (1, 2):
        same(top, torch.rand(2, width) + group.rank(), backend=backend, fullgraph=False)
    same(placing, torch.randn(group.rank(), 4) + group.rank(), backend=backend, fullgraph=False)
    with pytest.raises(TypeError, match="to_local"):
        compiled(lambda: comm.all_reduce(model.table.weight, group=group), fullgraph=False)()
