"""Bad input: a clear error on every rank, after which the group still works."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import empty, ones
from torch.distributed.tensor import DTensor, Replicate

import pool
from anyshard import MismatchError, comm

on_ranks = functools.partial(pool.on_ranks, transports=pool.ROUTES)


def still_works(group):
    assert comm.all_reduce(ones(()), group=group).item() == group.size()


# Each is (the collective, the arguments of ranks 0 and 2, those of rank 1, the message).
DISAGREEMENTS = {
    "other dimension": (
        "all_gather", {"x": ones(2, 8)}, {"x": ones(2, 6)},
        "dim 1 is 8 on ranks 0 and 2, and 6 on rank 1. For tensors of unrelated shapes, use all_g",
    ),
    "ndim": ("all_gather", {"x": ones(2, 8)}, {"x": ones(2)}, "2 on ranks 0 and 2, and 1 on rank 1"),
    "scalar": ("gather", {"x": ones(1)}, {"x": ones(())}, "number of dimensions"),
    "dtype": (
        "all_reduce", {"x": ones(2)}, {"x": ones(2).int()},
        "torch.float32 on ranks 0 and 2, and torch.int32 on rank 1",
    ),
    "list dtype": ("all_gather_list", {"x": ones(2)}, {"x": ones(3).half()}, "torch.float16"),
    "dim": ("all_gather", {"x": ones(2, 2)}, {"x": ones(2, 2), "dim": 1}, "dim to agree.*1 on rank 1"),
    "shape": ("all_reduce", {"x": ones(2, 3)}, {"x": ones(3, 2)}, r"\(3, 2\) on rank 1"),
    "large shape": ("all_reduce", {"x": ones(300_000)}, {"x": ones(3)}, r"\(3,\) on rank 1"),
    "op": ("all_reduce", {"x": ones(2)}, {"x": ones(2), "op": "max"}, "max on rank 1"),
    "grad": ("all_reduce", {"x": ones(2), "grad": "sum"}, {"x": ones(2)}, "None on rank 1"),
    "sizes": (
        "reduce_scatter", {"x": ones(3), "sizes": [1, 1, 1]}, {"x": ones(3), "sizes": [3, 0, 0]},
        r"\(1, 1, 1\) on ranks 0 and 2, and \(3, 0, 0\) on rank 1",
    ),
    "late in long sizes": (
        "split", {"x": ones(300), "sizes": [1] * 300}, {"x": ones(300), "sizes": [1] * 298 + [2, 0]},
        "sizes",
    ),
    "sizes left out": ("all_gather", {"x": ones(1), "sizes": [1] * 3}, {"x": ones(1)}, "None on"),
    "piece and sizes": (
        "all_gather", {"x": ones(1), "sizes": [1] * 3}, {"x": ones(4), "sizes": [1] * 3},
        "give rank 1 a length of 1 along dim 0, but its piece has 4",
    ),
    "shape under sizes": (
        "reduce_scatter", {"x": ones(3), "sizes": [1] * 3}, {"x": ones(4), "sizes": [1] * 3},
        r"\(4,\) on rank 1",
    ),
    "source": ("broadcast", {"x": ones(1)}, {"x": ones(1), "group_src": 1}, "group_src.*1 on rank 1"),
    "destination": ("gather", {"x": ones(1)}, {"x": ones(1), "group_dst": 2}, "group_dst"),
    "scatter dim": ("scatter", {"x": ones(3, 3)}, {"x": None, "dim": 1}, "dim to agree"),
    "recv_sizes": (
        "all_to_all", {"x": ones(3)}, {"x": ones(3), "recv_sizes": [1, 2, 1]},
        r"\(1, 2, 1\) on rank 1, but the ranks send it \(1, 1, 1\)",
    ),
    "sum of sizes": ("all_to_all", {"x": ones(3)}, {"x": ones(3), "sizes": [1, 1, 5]}, "add up to 7"),
    "swap sizes": (
        "all_to_all", {"x": ones(3, 2), "cat_dim": 1},
        {"x": ones(3, 2), "cat_dim": 1, "sizes": [3, 0, 0]}, "where cat_dim is not dim",
    ),
    "sum_grad": ("sum_grad", {"x": ones(2)}, {"x": ones(3)}, r"\(3,\) on rank 1"),
}  # fmt: skip


@pytest.mark.parametrize("case", DISAGREEMENTS)
@on_ranks(3)
def test_ranks_disagree(group, case):
    name, usual, odd, message = DISAGREEMENTS[case]
    with pytest.raises(MismatchError, match=message):
        getattr(comm, name)(**(odd if group.rank() == 1 else usual), group=group)
    still_works(group)


# Each is (the collective, rank 1's arguments, its error, the message on every rank).
INVALID = {
    "dim": ("all_gather", {"dim": 2}, IndexError, "Dimension out of range"),
    "huge dim": ("split", {"dim": 2**70}, ValueError, "index-sized"),
    "cat_dim": ("all_to_all", {"cat_dim": -2}, IndexError, "Dimension out of range"),
    "dim type": ("gather", {"dim": 0.5}, TypeError, "dim must be an int"),
    "list for x": ("all_reduce", {"x": [1.0]}, TypeError, "x must be a tensor, not list"),
    "None for x": ("all_reduce", {"x": None}, TypeError, "needs a tensor on rank 1"),
    "sparse": ("all_gather", {"x": ones(3).to_sparse()}, TypeError, "dense"),
    "meta": ("all_gather", {"x": ones(3, device="meta")}, RuntimeError, "meta"),
    "op": ("all_reduce", {"op": "prod"}, ValueError, "op must be"),
    "avg of ints": ("all_reduce", {"x": ones(3).int(), "op": "avg"}, RuntimeError, "torch.int32"),
    "grad": ("broadcast", {"grad": True}, ValueError, "grad must be"),
    "few sizes": ("reduce_scatter", {"sizes": [1, 2]}, ValueError, "2 entries"),
    "negative size": ("split", {"sizes": [4, -1, 0]}, ValueError, "negative"),
    "overflowing sizes": ("split", {"sizes": [2**62] * 3}, ValueError, "64 bits"),
    "float sizes": ("all_gather", {"sizes": [3.0] * 3}, TypeError, "must hold ints"),
    "source": ("scatter", {"group_src": 3}, ValueError, "group_src is 3"),
    "out shape": ("all_gather", {"out": empty(8)}, RuntimeError, r"\(9,\).*out is \(8,\)"),
    "out dtype": ("reduce_scatter", {"out": empty(1).double()}, RuntimeError, "torch.float64"),
    "expanded out": ("all_reduce", {"out": empty(1).expand(3)}, RuntimeError, "single memory"),
    "leaf out": ("all_to_all", {"out": empty(3).requires_grad_()}, RuntimeError, "leaf"),
}


@pytest.mark.parametrize("case", INVALID)
@on_ranks(3)
def test_one_rank_has_an_invalid_argument(group, case):
    name, arguments, error, message = INVALID[case]
    guilty = group.rank() == 1
    with pytest.raises(error if guilty else MismatchError, match=message) as caught:
        getattr(comm, name)(**{"x": ones(3), **(arguments if guilty else {})}, group=group)
    assert guilty or "rank 1" in str(caught.value)
    still_works(group)


@on_ranks(2)
def test_different_collectives(group):
    call = comm.all_gather if group.rank() == 0 else comm.all_reduce
    with pytest.raises(MismatchError, match="all_gather on rank 0, and all_reduce on rank 1"):
        call(ones(100_000), group=group)
    still_works(group)


@on_ranks(1, 2)
def test_all_ranks_pass_none(group):
    with pytest.raises(ValueError, match="all passed None"):
        comm.all_gather(None, group=group)
    still_works(group)


@on_ranks(2)
def test_an_async_call_raises_from_wait_each_time(group):
    guilty = group.rank() == 1
    failing = comm.all_gather(ones(1), 2**70 if guilty else 0, async_op=True, group=group)
    following = comm.all_reduce(ones(()), async_op=True, group=group)
    for _ in range(2):
        with pytest.raises(ValueError if guilty else MismatchError, match="index-sized"):
            failing.wait()
    assert following.wait().item() == 2


@on_ranks(2)
def test_backward_without_grad_explains_the_choice(group):
    x = ones(2, requires_grad=True)
    for call in (comm.all_gather, comm.all_reduce, comm.broadcast, comm.all_gather_list):
        with pytest.raises(RuntimeError, match='grad="sum".*grad="local"'):
            call(x, group=group)[0].sum().backward()
    still_works(group)


@on_ranks(2)
def test_one_rank_skips_backward(group):
    x = ones(2, requires_grad=True)
    # The adjoint of this call is the same collective on the same shape.
    first = comm.all_reduce(x, grad="sum", group=group)
    with pytest.raises(MismatchError, match="all_reduce in the backward of call .* on rank 0"):
        first.sum().backward() if group.rank() == 0 else comm.all_reduce(x, grad="sum", group=group)
    both = [comm.sum_grad(x, group=group) for _ in range(2)]
    with pytest.raises(MismatchError, match="backward of call .* on rank 0, and .* backward of"):
        both[group.rank()].sum().backward()
    assert x.grad is None
    comm.all_reduce(x, grad="sum", group=group).sum().backward()
    assert x.grad.tolist() == [2, 2]


@on_ranks(2)
def test_a_dtensor_is_refused(group):
    tensor = DTensor.from_local(ones(2), dist.DeviceMesh.from_group(group, "cpu"), [Replicate()])
    with pytest.raises(TypeError, match="to_local"):
        comm.all_gather(tensor, group=group)
    still_works(group)


def test_writing_to_the_result_of_sum_grad_cannot_drop_its_node():
    y = comm.sum_grad(ones(2, requires_grad=True) * 1)
    with pytest.raises(RuntimeError, match="view"):
        y.mul_(2)


def test_derivatives_that_do_not_exist_are_not_silently_zero():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        comm.all_reduce(torch.autograd.forward_ad.make_dual(ones(2), ones(2)))
    with pytest.raises(RuntimeError, match="torch.func"):
        torch.vmap(comm.all_reduce)(ones(2, 2))


def test_a_group_of_the_wrong_kind():
    with pytest.raises(TypeError, match="not list"):
        comm.all_reduce(ones(1), group=[0, 1])


@on_ranks(pool.SIZE, transports=["shm"])
def test_a_bad_transport_setting_fails_everywhere_and_can_be_put_right(_):
    group, rank = dist.new_group(), dist.get_rank()
    for mine, others, error in [("tcp", "auto", ValueError), ("shm", "c10d", MismatchError)]:
        setting = pool.environment(ANYSHARD_TRANSPORT=mine if rank == 2 else others)
        with setting, pytest.raises(error, match=f"{mine}'? on rank 2"):
            still_works(group)
    with pool.environment(ANYSHARD_TRANSPORT="c10d" if rank == 2 else "auto"):
        assert comm.transport(group) == "c10d"
    still_works(group)
    dist.destroy_process_group(group)
