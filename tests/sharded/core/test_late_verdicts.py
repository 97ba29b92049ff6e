"""Values on a device are compared in the background, and the verdict comes before any is read."""

import io
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyshard
import gpus
import jobs
import pool
from anyshard import MismatchError, Replicate, Shard, comm, vocab
from pool import GPU, mesh_of, on_device, on_ranks
from sharding import counting

DEVICES = [GPU, pool.ACROSS_HOSTS[1]]


def differing(group, *shape):
    """Ones, but for one element on the last rank."""
    x = torch.ones(shape)
    x.view(-1)[-1] += group.rank() == group.size() - 1
    return on_device(x)


READS = {
    "item": lambda y, _: y.item(),
    "bool": lambda y, _: bool(y),
    "tolist": lambda y, _: y.tolist(),
    "full_tensor": lambda y, _: y.detach().full_tensor(),
    "numpy": lambda y, _: y.detach().expand(3).redistribute([Shard(0)]).cpu().numpy(),
    "backward": lambda y, _: y.redistribute([Replicate()]).backward(),
    "backward from a plain result": lambda y, _: (y.full_tensor() * 2).backward(),
    "full_state_dict": lambda y, _: anyshard.full_state_dict({"y": y.detach()}),
    "a checkpoint": lambda y, save: save({"y": y.detach()}),
}


@pytest.mark.parametrize("name", READS)
@on_ranks(3, transports=DEVICES)
def test_each_rank_passes_its_own_floats(group, name, tmp_path):
    def save(state):
        try:
            dcp.save(state, checkpoint_id=tmp_path, process_group=group)
        except dcp.CheckpointException as error:
            raise error.failures[group.rank()][0] from None

    x = counting(group, (4, 2), Shard(0)).requires_grad_()
    with pytest.raises(MismatchError, match=r"operand 2 of mul, .* \(2,\), differs between ranks"):
        READS[name]((x * differing(group, 2)).sum(), save)
    assert not (tmp_path / ".metadata").exists()
    assert (x * on_device(torch.ones(2))).sum().item() == 36  # the group lives on


@pytest.mark.parametrize("dtype", "bool uint8 int32 int64 half bfloat16 double cfloat".split())
@on_ranks(2, transports=[GPU])
def test_one_element_of_any_dtype_counts_and_strides_do_not(group, dtype):
    x = counting(group, (2, 5, 3), Shard(0))
    same = on_device(torch.eye(5, 3).to(getattr(torch, dtype)))
    assert (x * (same.T.contiguous().T if group.rank() else same)).sum().item() == 75
    same[4, 2] = group.rank()
    with pytest.raises(MismatchError, match="operand 2 of mul"):
        (x * same).sum().item()


@on_ranks(2, transports=[GPU])
def test_rounding_passes_and_special_floats_count_by_their_places(group):
    x, rank = counting(group, (2, 1000), Shard(0)), group.rank()
    rounded = on_device(torch.randn(1000)) * (1 + rank * 1e-6)
    assert (x * rounded).sum().isfinite().item()
    for special in (torch.nan, -torch.inf, torch.finfo().min):
        mask = rounded.clone()
        mask[7] = special
        (x + mask).amax().item()
        mask[8 + rank] = special
        with pytest.raises(MismatchError, match="operand 2 of add"):
            (x + mask).amax().item()


@on_ranks(2, transports=[GPU])
def test_a_weight_that_drifts_by_rounding_raises_no_alarm(group):
    x, weight = counting(group, (4, 8), Shard(0)), nn.Parameter(on_device(torch.randn(8)))
    for _ in range(100):
        (x * weight).sum().item()
        weight.data.mul_(1 + group.rank() * 3e-6)
    weight.data.mul_(1 + group.rank() * 1e-3)
    with pytest.raises(MismatchError, match="a parameter of shape"):
        (x * weight).sum().item()


@on_ranks(2, 4, transports=[GPU])
def test_each_rank_passes_its_own_tokens(group):
    mesh = mesh_of(group)
    table = anyshard.distribute(torch.ones(8, 2), mesh, [Shard(0)] * mesh.ndim)
    tokens = on_device(torch.tensor([group.rank(), 3]))
    for lookup in (F.embedding, lambda i, x: F.cross_entropy(x.T, i), lambda i, x: x[i]):
        with pytest.raises(MismatchError, match="own tokens to from_local"):
            lookup(tokens, table).tanh().sum().item()


@on_ranks(2, transports=DEVICES)
def test_targets_of_a_loss_on_plain_tensors(group):
    logits = on_device(torch.zeros(1, 2)).requires_grad_()
    own, message = (
        on_device(torch.tensor([group.rank()])),
        "same indices, targets and class weights",
    )
    with pytest.raises(MismatchError, match=message):
        vocab.cross_entropy(logits, own, group=group).backward()
    with pytest.raises(MismatchError, match=message):
        vocab.embedding(own, logits.T, sizes=[2, 2], group=group).sum().backward()
    with pool.environment(ANYSHARD_CHECK="1"), pytest.raises(MismatchError, match="checksum"):
        vocab.cross_entropy(logits, own, group=group)
    vocab.cross_entropy(logits, own * 0, group=group).backward()


@on_ranks(2, transports=[GPU])
def test_a_program_that_never_asks_hears_at_a_later_call(group):
    logits, own, calls = on_device(torch.zeros(1, 2)), on_device(torch.tensor([group.rank()])), 0
    with pytest.raises(MismatchError, match="same indices"):
        for calls in range(200):  # noqa: B007
            vocab.cross_entropy(logits, own, group=group)
    assert 1 < calls <= 128
    assert comm.all_reduce(own, group=group).item() == 1


@on_ranks(2, transports=DEVICES)
def test_one_rank_alone_reads_a_result_and_gets_its_verdict(group):
    x = counting(group, (4, 2), Shard(0))
    right = (x * on_device(torch.ones(2))).sum().redistribute([Replicate()])
    if group.rank() == 0:
        assert right.item() == 36
    wrong = (x * differing(group, 2)).sum().redistribute([Replicate()])
    for reader in range(2):
        if group.rank() == reader:
            with pytest.raises(MismatchError, match="operand 2 of mul"):
                wrong.item()
        dist.all_reduce(torch.ones(1), group=group)  # here the other waits, outside anyshard


@on_ranks(2, transports=[GPU])
def test_an_operand_long_before_the_collective_and_one_in_a_pickle(group):
    for own in (False, True):
        y = counting(group, (4, 2), Shard(0)) * (differing(group, 2) if own else 1)
        for _ in range(300):
            y = y * on_device(torch.ones(2))
        with anyshard.saving_pieces():
            torch.save(y, file := io.BytesIO())
        for each in (y, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            if own:
                with pytest.raises(MismatchError, match="one of many operands"):
                    each.sum().item()
            else:
                assert each.sum().item() == 36


@on_ranks(2, transports=[GPU])
def test_a_gradient_a_replica_and_an_adapter_of_zeros(group):
    x = counting(group, (4, 2), Shard(0)).requires_grad_()
    with pytest.raises(MismatchError, match="same gradient on each"):
        (x.sum(0).full_tensor() * differing(group, 2)).sum().backward()

    replica = anyshard.distribute(torch.ones(2), mesh_of(group), [Replicate()])
    assert (x * replica + x * replica).sum().item() == 72
    if group.rank() == 0:
        replica.to_local().data.add_(1)
    with pytest.raises(MismatchError, match="written through to_local"):
        (x * replica).sum().item()

    own = nn.Parameter(differing(group, 2))
    assert (x + (own * 0 + 1)).sum().item() == 44
    with pytest.raises(MismatchError, match="behind an operand of zeros"):
        (x + own * 0).sum().item()


@on_ranks(2, transports=[GPU])
def test_an_operand_is_read_on_its_own_stream_and_before_it_is_overwritten(group):
    x, side = counting(group, (4, 2), Shard(0)), gpus.module.Stream()
    side.wait_stream(torch.accelerator.current_stream())
    with gpus.module.stream(side):
        gpus.stall()
        scale = torch.ones(2, device=x.device)
        y = x * scale
        scale.add_(group.rank())
    torch.accelerator.current_stream().wait_stream(side)
    assert y.sum().item() == 36


@gpus.needs_nccl
@pytest.mark.parametrize("reentrant", [None, False, True])
@on_ranks(2, transports=DEVICES)
def test_backward_waits_once_however_its_passes_nest(group, reentrant):
    weight = counting(group, (2, 2), Shard(0)).requires_grad_()
    scale = on_device(torch.ones(2))

    def layer(x):
        return (x * scale @ weight).tanh()

    def step():
        x = torch.ones(3, 2, device=scale.device, requires_grad=True)
        for _ in range(3):
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        x.sum().backward()

    step()
    with gpus.counting_waits() as waits:
        step()
        assert waits() <= 1


@pytest.mark.gpu
def test_a_verdict_that_nobody_asked_for_is_printed_at_the_end(tmp_path):
    def body(rank):
        os.dup2(os.open(tmp_path / str(rank), os.O_WRONLY | os.O_CREAT), 2)
        group = dist.new_group()
        own = torch.tensor([rank], device=gpus.TYPE)
        vocab.cross_entropy(torch.zeros(1, 2, device=gpus.TYPE), own, group=group)
        dist.destroy_process_group(group)

    jobs.run_on_gpus(body, 2)
    assert all("same indices" in (tmp_path / rank).read_text() for rank in "01")
