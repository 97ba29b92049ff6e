"""Arguments are bound as torch binds them. The census does so for every operation."""

import pytest
import torch
import torch.nn.functional as F

from anyshard import Shard
from anyshard._torch.arguments import bound
from pool import mesh_of, on_ranks
from sharding import compare
from spellings import Respelled

CALLS = {
    "softmax": lambda x: x.softmax(axis=-1),
    "argmax": lambda x: x.argmax(axis=-1, keepdims=True),
    "std": lambda x: torch.std(x, axis=0),
    "std without correction": lambda x: (x.std(False), torch.var(x, 0, False, True)),
    "sum": lambda x: torch.sum(a=x, keepdims=True, axis=(1,)),
    "sub": lambda x: torch.sub(x2=x, x1=x.square(), alpha=2),
    "cat": lambda x: torch.cat(axis=1, tensors=[x, x]),
    "a factor by position": lambda x: torch.addmm(2, x[:, :4], 3, x, x.T),
    "in place": lambda x: x.clone().cumsum_(axis=1),
    "a dtype": lambda x: F.softmax(x, 1, dtype=torch.float32),
    "out of a factory": lambda x: (
        torch.linspace(0, 0.1, 5, out=x.detach()[:1].clone().view(5)) * 1e9
    ),
    "gather": lambda x: x.gather(index=torch.tensor([[4], [0]]), axis=1),
}


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize("name", CALLS)
@on_ranks(3, transports=["shm"])
def test_any_spelling_gives_torchs_result(group, name):
    for dim in (0, 1):
        compare(CALLS[name], [torch.randn(4, 5).double()], mesh_of(group), [[Shard(dim)]])


def test_a_rule_swallows_no_argument():
    assert bound("input dim=-1", [7], {}) == {"input": 7, "dim": -1}
    for args, kwargs in [([7], {"axis": 0}), ([7, 0, True], {})]:
        with pytest.raises(TypeError, match="takes input, dim, and not"):
            bound("input dim=-1", args, kwargs)


@pytest.mark.internals
@pytest.mark.parametrize("numpy", [False, True])
def test_the_census_really_calls_by_name(numpy):
    class Echo(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return len(args), list(kwargs)

    x = torch.ones(2).as_subclass(Echo)
    names = ["keepdims", "axis", "x1"] if numpy else ["keepdim", "dim", "input"]
    with Respelled(numpy):
        assert torch.sum(x, 0, True) == (0, names)
        assert x.sum(0, True) == (1, names[:2])
