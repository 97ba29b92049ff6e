"""What a CUDA graph needs. On the CPU the same steps run again in place of a replay."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyshard
import gpus
import pool
from anyshard import NoRuleError, Replicate, Shard, comm, vocab
from anyshard._torch import operators
from pool import mesh_of, on_device, on_ranks

CAPTURABLE = (
    "backend",
    pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.cuda, gpus.needs_nccl]),
)


def captured(step):
    """Gives a function that runs `step` again, and gives its result."""
    if pool.device() == "cpu":
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = step()
    return lambda: (graph.replay(), result)[1]


@pytest.mark.internals
def test_operators_that_wait_are_tagged_and_no_others():
    names = [*operators._LOCAL, *operators._COMMUNICATING]
    tags = {name: getattr(torch.ops.anyshard, name).default.tags for name in names}
    unsafe = {name for name in names if torch.Tag.cudagraph_unsafe in tags[name]}
    assert unsafe == {
        "unsaid_gradient",
        "with_compared_gradient",
        "packed_experts",
        *operators._COMMUNICATING,
    }


@on_ranks(2, transports=CAPTURABLE)
def test_collectives_and_the_loss_replay_on_new_values(group):
    whole, target = on_device(torch.zeros(4, 7)), on_device(torch.tensor([0, 6, -100, 3]))

    def step():
        logits = whole.split([3, 4], 1)[group.rank()].clone().requires_grad_()
        loss = vocab.cross_entropy(logits, target, group=group)
        (grad,) = torch.autograd.grad(loss, logits)
        total = comm.all_reduce(whole.bfloat16(), async_op=True, group=group)
        return loss, comm.all_gather(grad, 1, group=group), total.wait()

    replay = captured(step)
    for _ in range(2):
        leaf = whole.copy_(torch.randn(4, 7)).clone().requires_grad_()
        loss = F.cross_entropy(leaf, target)
        assert_close(replay(), (loss, *torch.autograd.grad(loss, leaf), 2 * whole.bfloat16()))


@on_ranks(4, transports=CAPTURABLE)
def test_dropout_draws_anew_at_each_replay_and_replicas_agree(group):
    x = anyshard.distribute(torch.ones(400, 50), mesh_of(group), [Shard(0), Replicate()])
    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        replay = captured(lambda: F.dropout(x, 0.25).to_local())
        draws = [torch.stack(comm.all_gather_list(replay(), group=group)) > 0 for _ in range(2)]
        for kept in draws:
            assert torch.equal(kept[0], kept[1]) and torch.equal(kept[2], kept[3])
            assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
        for pair in (draws[0][0] & draws[0][2], draws[0][0] & draws[1][0]):  # independent
            assert pair.float().mean().item() == pytest.approx(0.75**2, abs=0.02)


@on_ranks(3, transports=pool.BACKENDS)
def test_dropout_of_shards_meets_nobody_and_is_recomputed_alike(group):
    full = torch.ones(40, 50)
    x = anyshard.distribute(full, mesh_of(group), [Shard(0, [30, 0, 10])]).requires_grad_()
    with anyshard.trace() as trace:
        y = checkpoint(F.dropout, x, use_reentrant=False)
        y.backward(torch.ones_like(y))
    assert trace.calls == []
    assert_close(x.grad.full_tensor(), y.detach().full_tensor())
    assert y.detach().full_tensor().unique().tolist() == [0, 2]


@pytest.mark.cuda
@on_ranks(1, transports=[pool.GPU])
def test_a_draw_that_cannot_be_replayed_is_refused(group):
    x = anyshard.distribute(torch.ones(4), mesh_of(group), [Shard(0)])
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        x.add_(1)
        with pytest.raises(NoRuleError, match="cannot replay"):
            torch.poisson(x)
