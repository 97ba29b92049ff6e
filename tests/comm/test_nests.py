"""Dicts, lists and tuples of tensors in all_gather and gather."""

import collections
import enum
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import anyshard
import pool
from anyshard import MismatchError, comm
from oracle import scrambled
from pool import EVERYWHERE, GATEWAYS, TRANSPORTS, on_device, on_ranks

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [torch.float64, torch.float32, torch.bool, torch.int16]
nests = st.recursive(
    st.integers(0, 1000),  # each leaf's seed
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["a", "b'", 3, (1, 2)]), inner, max_size=3)
    ),
    max_leaves=6,
).map(lambda nest: [nest])


def pieces(seed, ranks):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rest, dtype = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))], rng.choice(DTYPES)
    lengths = [rng.choice([0, 1, 3, 9001]) for _ in range(ranks)]
    tensors = [torch.randint(3, (*rest, n), generator=generator).to(dtype) for n in lengths]
    return [x.requires_grad_(x.is_floating_point()) for x in tensors]


@pytest.mark.parametrize("transport", [*EVERYWHERE, GATEWAYS])
@given(nest=nests, root=st.none() | st.integers(0, 2), async_op=st.booleans())
def test_each_leaf_is_gathered_as_it_would_be_alone(transport, nest, root, async_op):
    def body(group):
        rank = group.rank()
        own = tree_map(lambda seed: pieces(seed, 3)[rank], nest)
        x = tree_map(lambda leaf: scrambled(on_device(leaf)), own)
        expected = tree_map(lambda seed: torch.cat(pieces(seed, 3), -1), nest)
        if root is None:
            result = comm.all_gather(x, -1, grad="sum", group=group, async_op=async_op)
            result = result.wait() if async_op else result
        else:
            result = comm.gather(x, -1, group_dst=root, group=group)
            expected = tree_map(lambda y: y if rank == root else y[..., :0], expected)
        assert_close(result, expected, check_device=False)
        if losses := [y.square().sum().cpu() for y in tree_leaves(result) if y.requires_grad]:
            sum(losses).backward()
        for leaf in tree_leaves(own):
            if leaf.requires_grad:
                assert_close(leaf.grad, leaf * (6 if root is None else 2))

    pool.run(body, 3, transport)


@on_ranks(2, transports=TRANSPORTS)
def test_a_nest_is_one_call_and_keeps_its_own_order_and_types(group):
    rank = group.rank()
    items = [("loss", torch.tensor(rank / 2)), ("ids", Pair(torch.arange(rank + 1), None))]
    x = collections.OrderedDict(items[:: 1 - 2 * rank])
    with anyshard.trace() as t:
        whole, sizes = comm.all_gather(x, return_sizes=True, group=group)
    assert [call.name for call in t.calls] == ["all_gather"]
    assert type(whole) is collections.OrderedDict and list(whole) == list(x)
    assert whole["loss"].tolist() == [0, 0.5] and whole["ids"].left.tolist() == [0, 0, 1]
    assert whole["ids"].right is None and sizes["ids"].left == [1, 2]
    assert x["loss"].dim() == 0

    handle = comm.all_gather(x, async_op=True, group=group)
    x.clear()
    assert len(handle.wait()) == 2


@on_ranks(3, transports=EVERYWHERE)
def test_a_rank_with_nothing_passes_none_for_a_leaf_or_for_all(group):
    ones = on_device(torch.ones(2, 3)).requires_grad_()
    x = [None, {"a": ones, 1: (None,)}, {"a": torch.empty(0), 1: (ones,)}][group.rank()]
    for whole in (
        comm.all_gather(x, grad="local", group=group),
        comm.all_gather(x, grad="local", group=group, async_op=True).wait(),
    ):
        assert_close(whole, {"a": ones, 1: (ones,)})
    (whole["a"].sum() + whole[1][0].sum()).backward()
    assert group.rank() == 0 or ones.grad.eq(1).all()
    assert len(comm.gather(x, group=group)["a"]) == (0 if group.rank() else 2)
    lengths = [len(each) for each in comm.all_gather_list(x and ones.detach(), group=group)]
    assert lengths == [0, 2, 2]


@on_ranks(2, transports=["shm"])
def test_a_models_output_is_a_nest(group):
    from transformers.modeling_outputs import CausalLMOutput

    x = torch.ones(group.rank() + 1, 4)
    whole = comm.all_gather(CausalLMOutput(loss=x.sum(), logits=x, hidden_states=(x,)), group=group)
    assert (
        whole.loss.tolist() == [4, 8] and len(whole["logits"]) == len(whole.hidden_states[0]) == 3
    )


ONE = torch.ones(1)
MISMATCHES = {
    "keys": ({"a": ONE}, {"b": ONE}, r"\{'a': \.\.\.\} on rank 0, and \{'b': \.\.\.\} on rank 1"),
    "length": ([ONE], [ONE, ONE], "same keys and lengths"),
    "kind": ([ONE], ONE, "a dict, list or tuple on rank 0, and a tensor on rank 1"),
    "dtype": ({"a": [ONE]}, {"a": [ONE.int()]}, r"of x\['a'\]\[0\] needs dtype to agree"),
    "shape": ([torch.ones(1, 2)], [torch.ones(1, 3)], r"x\[0\].*dim 1 is 2 on rank 0"),
}


@pytest.mark.parametrize("name", ["all_gather", "gather"])
@on_ranks(2, transports=(*TRANSPORTS, "backend"))
def test_nests_that_differ_are_an_error_on_every_rank(group, name):
    function, rank = getattr(comm, name), group.rank()
    for *inputs, message in MISMATCHES.values():
        with pytest.raises(MismatchError, match=message):
            function(inputs[rank], group=group)
    with pytest.raises([TypeError, MismatchError][rank], match=r"x\['n'\] must be a tensor"):
        function({"n": ONE if rank else 3}, group=group)
    with pytest.raises(MismatchError, match="give rank 1 a length of 2"):
        function([ONE], sizes=[1, 2], group=group)
    with pytest.raises(IndexError):
        function([ONE], 1, group=group)
    assert len(comm.all_gather([ONE], sizes=[1, 1], group=group)[0]) == 2


@on_ranks(2, transports=["shm"])
def test_keys_that_are_no_literals(group):
    key = enum.Enum("Key", "LOSS").LOSS
    assert len(comm.all_gather({key: ONE}, group=group)[key]) == 2
    if group.rank() == 0:
        comm.all_gather({key: ONE}, group=group)
    else:
        with pytest.raises(TypeError, match="Pass a nest with the same keys"):
            comm.all_gather(None, group=group)
    with pytest.raises(TypeError, match="no `out`"):
        comm.all_gather([ONE], out=ONE, group=group)
