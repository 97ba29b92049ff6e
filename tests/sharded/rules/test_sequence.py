"""Attention over a sharded sequence, and `anyshard.sequence`."""

import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyshard
import layers
from anyshard import Layout, MismatchError, Replicate, Shard, sequence
from layers import randn, visible
from pool import EVERYWHERE, GATEWAYS, mesh_of, on_device, on_ranks
from sharding import compare, kept_for_backward, sharded

sdpa = F.scaled_dot_product_attention
SHM = ["shm"]


@pytest.mark.parametrize("transport", [*EVERYWHERE, "hosts", GATEWAYS])
def test_random_attention_matches_plain_torch(transport):
    count = {"shm": 50, "gpu": 30}.get(transport, 8)
    assert layers.run_many(layers.attention, count, transport) == {"right": count}


def operands(group, length, placement, heads=1, key_heads=1, dtype=torch.float32):
    wholes = [torch.randn(1, n, length, 8).to(dtype) for n in (heads, key_heads, key_heads)]
    return [sharded(on_device(x), mesh_of(group), [placement]).requires_grad_() for x in wholes]


def keys_received(function, *tensors, **options):
    """For one key head of 8 floats, with its values."""
    with anyshard.trace() as trace:
        function(*tensors, **options)
    return trace.received_bytes // 64, max((n for _, n in trace.calls), default=0) // 64


@on_ranks(3)
def test_a_token_attends_within_its_document_and_window(group):
    v = sharded(torch.arange(1.0, 8).view(1, 1, 7, 1), mesh_of(group), [Shard(2, (3, 0, 4))])
    q = torch.zeros_like(v)
    y = sequence.attention(q, q, v, documents=[4, 3], causal=True, window=3)
    assert_close(y.flatten().tolist(), [1, 1.5, 2, 3, 5, 5.5, 6], check_dtype=False)
    y = sequence.attention(q, q, v, documents=torch.tensor([4, 0, 3]), window=2)
    assert_close(y.flatten().tolist(), [1.5, 2, 3, 3.5, 5.5, 6, 6.5], check_dtype=False)


@on_ranks(3, transports=SHM)
def test_hidden_keys_are_not_sent_and_others_come_a_block_at_a_time(group):
    tensors, rank = operands(group, 6000, Shard(2)), group.rank()
    assert keys_received(sdpa, *tensors) == (4000, 500)
    assert keys_received(sdpa, *tensors, is_causal=True)[0] == 2000 * rank
    assert keys_received(sequence.attention, *tensors, window=11)[0] == [10, 20, 10][rank]
    packed = {"documents": [1993, 2007, 2000], "causal": True}
    assert keys_received(sequence.attention, *tensors, **packed)[0] == [0, 7, 0][rank]


@pytest.mark.parametrize("key_heads", [1, 3], ids=["ring", "swap"])
@on_ranks(3, transports=SHM)
def test_a_rank_keeps_only_its_share_for_backward(group, key_heads):
    q, k, v = operands(group, 300, sequence.balance(2, [300], 3, causal=True), 3, key_heads)
    y, kept = kept_for_backward(lambda: sdpa(q, k, v, is_causal=True, enable_gqa=True))
    assert y.sharding == q.sharding
    assert kept == (2 * q.nbytes + 2 * k.nbytes + q.nbytes // 8) // 3  # with a log-sum-exp a row


@on_ranks(3, transports=SHM)
def test_in_decoding_no_key_moves(group):
    q, (_, k, v) = torch.randn(1, 1, 1, 8), operands(group, 900, Shard(2))
    with anyshard.trace() as trace:
        y = sdpa(q, k, v)
    assert y.placements == (Replicate(),) and trace.received_bytes <= 2 * (1 + 9) * 4
    assert_close(y.full_tensor(), sdpa(q, k.full_tensor(), v.full_tensor()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@on_ranks(3, transports=["shm", EVERYWHERE[-1]])
def test_fused_kernels_in_each_dtype(group, dtype):
    documents = [700, 31, 1502]
    options = {"documents": documents, "causal": True, "window": 900, "scale": None}
    tensors = operands(group, 2233, sequence.balance(2, documents, 3, causal=True), 4, 2, dtype)
    exact = [x.full_tensor().detach().double().requires_grad_() for x in tensors]
    found = []
    for inputs in (tensors, exact):
        y = layers.attend_in_documents(*inputs, **options)
        found.append([y, *torch.autograd.grad(y.double().sin().sum(), inputs)])
    for actual, expected in zip(*found, strict=True):
        error = (actual.full_tensor().double() - expected).norm() / expected.norm()
        assert actual.dtype == dtype and error < 8 * torch.finfo(dtype).eps


@on_ranks(3, transports=SHM)
def test_strided_operands_and_a_gradient_that_is_one_number(group):
    def attend(x):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        return sdpa(q, k.mT.contiguous().mT, v.detach(), is_causal=True).sum()

    compare(attend, [randn(2, 150, 3, 2, 4)], mesh_of(group), [[Shard(1)]])


@on_ranks(3, transports=SHM)
def test_with_autocast_and_checkpointing(group):
    def attend(q, k, v):
        with torch.autocast("cpu"):
            return checkpoint(lambda: sdpa(q * 2, k, v, is_causal=True).tanh(), use_reentrant=False)

    tensors = operands(group, 11, Shard(2, (7, 0, 4)))
    plain = [x.full_tensor().detach().requires_grad_() for x in tensors]
    y, expected = attend(*tensors), attend(*plain)
    assert_close(y.full_tensor(), expected, rtol=0, atol=0.02)
    gradients = [g.full_tensor() for g in torch.autograd.grad(y.sum(), tensors)]
    assert_close(gradients, torch.autograd.grad(expected.sum(), plain), rtol=0, atol=0.1)


@on_ranks(3, transports=SHM)
def test_a_row_that_a_finite_mask_hides_weighs_all_keys_alike(group):
    mask = torch.zeros(7, 7).masked_fill(~visible(7, causal=True), torch.finfo().min)
    mask[:, :2], mask[4] = torch.finfo().min, mask[4] - 1e3
    wholes = torch.randn(3, 1, 1, 7, 4)
    q, k, v = (sharded(x, mesh_of(group), [Shard(2)]) for x in wholes)
    assert_close(sdpa(q, k, v, mask).full_tensor(), sdpa(*wholes, mask), rtol=0, atol=1e-3)


@pytest.mark.parametrize("queries", [Shard(2), Replicate()], ids=["ring", "merged"])
@on_ranks(3, transports=SHM)
def test_dropout_draws_the_same_again_in_backward(group, queries):
    """With the identity for values, the result shows which weights were kept."""
    mesh, wholes = mesh_of(group), [randn(1, 2, 60, 4), randn(1, 2, 60, 4)]
    wholes.append(torch.eye(60).double().expand(1, 2, 60, 60))

    def attend(q, k, v):
        if isinstance(q, anyshard.ShardedTensor):
            torch.manual_seed(group.rank())
            return sdpa(q, k, v, dropout_p=0.25)
        return ((q @ k.mT / 2).softmax(-1) * kept / 0.75) @ v

    placements = [[queries], [Shard(2)], [Shard(2)]]
    kept = (
        attend(
            *(sharded(x, mesh, p) for x, p in zip(wholes, placements, strict=True))
        ).full_tensor()
        != 0
    )
    assert 0.7 < kept.double().mean() < 0.8
    blocks = [block for rows in kept.split(20, 2) for block in rows.split(20, 3)]
    assert not any(a.equal(b) for a, b in itertools.combinations(blocks, 2))
    compare(attend, wholes, mesh, placements)


@on_ranks(3)
def test_bad_input(group):
    q, k, v = operands(group, 7, Shard(2, (7, 0, 0)), 4, 2)
    for error, message, options in [
        (ValueError, "add up to 6 tokens, but the sequence has 7", {"documents": [3, 3]}),
        (ValueError, "documents must be 0 or more", {"documents": [8, -1]}),
        (TypeError, "documents must be an int", {"documents": [3.5, 3.5]}),
        (TypeError, "documents must be a sequence", {"documents": 7}),
        (ValueError, "window must be 1 or more", {"window": 0}),
    ]:
        with pytest.raises(error, match=message):
            sequence.attention(q, k, v, **options)
    for error, message, tensors in [
        (TypeError, "k must be a ShardedTensor", (q, k.full_tensor(), v)),
        (ValueError, "q must be .batch, heads", (q[0], k, v)),
        (ValueError, "3, 2 and 2 heads", (q[:, :3], k, v)),
        (ValueError, "as many queries as keys", (q[:, :, :3], k, v)),
        (RuntimeError, "do not match", (q[..., :3], k, v)),
        (RuntimeError, "one floating dtype", (q.double(), k, v)),
    ]:
        with pytest.raises(error, match=message):
            sequence.attention(*tensors, window=2)
    with pytest.raises(RuntimeError, match=r"a mask of \(7, 6\) does not fit"):
        sdpa(q, q, q, torch.ones(7, 6))
    q, k, v = operands(group, 7, Shard(2))
    with pytest.raises(MismatchError, match="documents"):
        sequence.attention(q, k, v, documents=[[3, 3, 1], [6, 1], [6, 1]][group.rank()])
    assert sequence.attention(q, k, v, window=2).shape == q.shape


def test_one_causal_document_is_dealt_in_zigzag():
    assert sequence.balance(2, [16], 2, causal=True) == Shard(2, (4, 8, 4, 0))
    assert sequence.balance(1, [5, 5, 5], 3) == Shard(1, (5, 5, 5))
    assert sequence.balance(0, [], 2) == Shard(0, (0, 0))
    picture = io.StringIO()
    anyshard.visualize(
        Layout((16,), (2,), [sequence.balance(0, [16], 2, causal=True)]), file=picture
    )
    assert all(f"[{run}]" in picture.getvalue() for run in ("0:4", "4:12", "12:16"))


@settings(max_examples=150)
@given(
    st.lists(st.integers(0, 30) | st.integers(0, 1500), max_size=12), st.integers(1, 8),
    st.booleans(), st.none() | st.integers(1, 600), st.sampled_from([1, 1, 4]),
)  # fmt: skip
def test_balance_is_within_five_percent_in_few_runs(documents, ranks, causal, window, unit):
    documents = [*documents, 40 * ranks * unit]
    shard = sequence.balance(0, documents, ranks, causal=causal, window=window, unit=unit)
    pairs = torch.cat([visible(n, None, causal, window).sum(1) for n in documents if n])
    pieces = [Layout(pairs.shape, (ranks,), [shard]).take(pairs, rank) for rank in range(ranks)]
    for loads in (torch.tensor([[len(x), x.sum()] for x in pieces]).double()).T:
        assert (loads / loads.mean() - 1).abs().max() <= 0.05
    assert all(end % unit == 0 or end == len(pairs) for end in itertools.accumulate(shard.sizes))
    assert sum(map(bool, shard.sizes)) <= 4 * ranks


def test_the_limits_of_balance():
    assert sum(sequence.balance(0, [10**15, 3], 64, causal=True).sizes) == 10**15 + 3
    with pytest.raises(ValueError, match="at most 1024 ranks"):
        sequence.balance(0, [10**6], 10**9)
    with pytest.raises(ValueError, match="64 bits"):
        sequence.balance(0, [2**62] * 2, 2)
    with pytest.raises(ValueError, match="world_size must be 1 or more"):
        sequence.balance(0, [4], 0)
