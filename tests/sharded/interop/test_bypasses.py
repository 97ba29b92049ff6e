"""Calls that never reach __torch_function__: each is right, or refuses with the way out."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import tensor as theirs
from torch.testing import assert_close

from anyshard import NoRuleError, Replicate, Shard
from pool import mesh_of, on_ranks
from sharding import counting, whole

pytestmark = pytest.mark.internals

ONES = torch.ones(8)


def seeded_with(x, how):
    leaf = torch.ones(x.shape, requires_grad=True)
    if how == "grad":
        return torch.autograd.grad(leaf * 2, leaf, x)
    (leaf * 2).backward(x) if how == "backward" else setattr(leaf, "grad", x)
    (leaf * 2).sum().backward()
    return leaf.grad


# Each is given a vector, its sum and its count, which are Partial.
RIGHT = {
    "tensor": lambda x, p, n: (torch.tensor(x), torch.tensor(data=x, dtype=torch.int64)),
    "as_tensor": lambda x, p, n: (torch.as_tensor(x), torch.as_tensor(x, dtype=torch.float64)),
    "asarray": lambda x, p, n: (torch.asarray(x, copy=True), torch.asarray(p, dtype=torch.int32)),
    "new_tensor": lambda x, p, n: (ONES.new_tensor(x), ONES.new_tensor(*[p], dtype=None)),
    "a list": lambda x, p, n: (torch.tensor([p, p]), torch.as_tensor([[n]])),
    "factories": lambda x, p, n: (torch.arange(n), torch.full((2,), p), torch.eye(n)),
    "numbers": lambda x, p, n: (ONES.add(ONES, alpha=p), F.pad(ONES, (0, n), value=p), ONES[n]),
    "lengths": lambda x, p, n: (ONES.narrow(0, 1, n), ONES.topk(n)[0], ONES.new_zeros(n)),
    "in rules": lambda x, p, n: (
        torch.full_like(x, p),
        x.topk(n)[0],
        x.view(n),
        x.new_full((n,), p),
    ),
    "gradients": lambda x, p, n: [
        seeded_with(y, how) for y in (x, p) for how in ("backward", "grad", "attribute")
    ],
    "collate": lambda x, p, n: torch.utils.data.default_collate([x, x]),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", RIGHT)
@on_ranks(3, transports=["shm"])
def test_what_is_right(group, name):
    x = counting(group, (5,), Shard(0, (3, 0, 2)))
    ours, expected = (RIGHT[name](y, y.sum(), (y > 0).sum()) for y in (x, x.full_tensor()))
    assert_close(whole(ours), whole(expected))


@on_ranks(2, transports=["shm"])
def test_conversions_copy_and_keep_history_as_torch_does(group):
    x = counting(group, (5,), Shard(0)).requires_grad_()
    assert torch.as_tensor(x) is x and torch.as_tensor(x, dtype=torch.float64).requires_grad
    torch.tensor(x).zero_()
    assert x.sum().item() == 15 and torch.tensor(x, requires_grad=True).is_leaf
    with pytest.raises(ValueError, match="cannot alias"):
        torch.asarray(x, dtype=torch.float64, copy=False)


def doubled(x):
    return x * 2


def holding(x):
    module = torch.nn.Tanh()
    module.register_buffer("x", x)
    return module


def hot_vmap(x):
    """Python specialises a call that it has made often."""
    for _ in range(200):
        torch.vmap(doubled)(ONES)
    return torch.vmap(doubled)(x)


REFUSED = {
    "Tensor": lambda x, group: Tensor(x),
    "FloatTensor": lambda x, group: torch.FloatTensor(x),
    "Variable": lambda x, group: torch.autograd.Variable(x),
    "new": lambda x, group: ONES.new(x),
    "set_": lambda x, group: torch.ones(5).set_(*[x]),
    "as_subclass": lambda x, group: x.as_subclass(Tensor),
    "_make_subclass": lambda x, group: Tensor._make_subclass(torch.nn.Parameter, x),
    "sparse": lambda x, group: torch.sparse_coo_tensor([range(5)], x),
    "nested": lambda x, group: torch.nested.nested_tensor([x]),
    "to_dlpack": lambda x, group: torch.utils.dlpack.to_dlpack(x),
    "from_dlpack": lambda x, group: (torch.from_dlpack(x), np.from_dlpack(x)),
    "vmap": lambda x, group: hot_vmap(x),
    "func.grad": lambda x, group: torch.func.grad(torch.sum)(x),
    "a script": lambda x, group: torch.jit.script(doubled)(x),
    "a scripted module": lambda x, group: torch.jit.script(torch.nn.Tanh())(x),
    "a scripted module's buffer": lambda x, group: torch.jit.script(holding(x)),
    "DTensor": lambda x, group: theirs.DTensor.from_local(x, mesh_of(group)),
    "all_reduce": lambda x, group: dist.all_reduce(x, group=group),
    "all_reduce of a sum": lambda x, group: dist.all_reduce(x.sum(), group=group),
    "broadcast": lambda x, group: dist.broadcast(x, 0, group=group),
    "all_gather": lambda x, group: dist.all_gather([torch.ones(5), torch.ones(5)], x, group=group),
    "a group's method": lambda x, group: group.allreduce([x]).wait(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", REFUSED)
@on_ranks(2, transports=["shm"])
def test_what_is_refused_unless_it_is_replicated(group, name):
    x = counting(group, (5,), Shard(0))
    with pytest.raises(NoRuleError, match=r"full_tensor\(\).*to_local\(\)"):
        REFUSED[name](x, group)
    assert x.tolist() == [1, 2, 3, 4, 5]
    for fine in (x.full_tensor(), x.redistribute([Replicate()])):
        REFUSED[name](fine, group)


@on_ranks(2, transports=["shm"])
def test_a_plain_parameter_cannot_take_a_piece(group):
    x, weight = counting(group, (5,), Shard(0)), torch.nn.Parameter(torch.zeros(5))
    with pytest.raises(NoRuleError, match="shard_module"):
        weight.data = x
    assert weight.tolist() == [0] * 5
    assert not hasattr(type(x), "__dlpack_c_exchange_api__")


@on_ranks(2, transports=["shm"])
def test_intercepted_functions_are_still_torchs_own(group):
    counting(group, (5,), Shard(0))
    with torch.device("meta"):
        assert torch.tensor([1.0]).is_meta
    compiled = torch.compile(lambda x: x + torch.tensor(2.0), backend="eager", fullgraph=True)
    assert compiled(ONES).tolist() == [3] * 8
    with pytest.raises(TypeError, match="bogus"):
        torch.tensor(1, bogus=2)
