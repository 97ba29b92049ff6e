"""`vocab` on ShardedTensors, against plain PyTorch on the whole."""

import random

import pytest
import torch
import torch.nn.functional as F

import anyshard
import pool
from anyshard import MismatchError, Replicate, Shard, ShardedTensor, vocab
from pool import mesh_of, on_ranks
from sharding import compare, counting, random_placements

_generator = torch.Generator().manual_seed(0)
LOGITS, HIDDEN, TABLE, BIAS = (
    torch.randn(shape, dtype=torch.float64, generator=_generator)
    for shape in [(2, 3, 8), (2, 3, 4), (8, 4), (8,)]
)
TARGET = torch.tensor([[0, 7, -100], [3, 3, 5]])
INDEX, WEIGHT = TARGET.clamp(min=0), BIAS.abs()
PICKS = torch.stack([INDEX, 7 - INDEX], -1)


def loss(logits, target, **options):
    return F.cross_entropy(logits.movedim(-1, 1), target, **options)


def scores(logits, index):
    logp = (2 * logits).log_softmax(-1)
    return logp.gather(-1, index), -(logp.exp() * logp).sum(-1), (2 * logits).logsumexp(-1)


EXTRAS = {"temperature": 0.5, "return_entropy": True, "return_lse": True}
# Ours, torch's, and the operands, of which the first has the classes.
CALLS = {
    "embedding": (
        lambda w, i: vocab.embedding(i, w, padding_idx=3),
        lambda w, i: F.embedding(i, w, 3),
        [TABLE, INDEX],
    ),
    "cross_entropy": (
        lambda x, t, w: vocab.cross_entropy(
            x, t, weight=w.detach(), label_smoothing=0.1, softcap=2
        ),
        lambda x, t, w: loss(2 * (x / 2).tanh(), t, weight=w.detach(), label_smoothing=0.1),
        [LOGITS, TARGET, WEIGHT],
    ),
    "log_probs": (lambda x, i: vocab.log_probs(x, i, **EXTRAS), scores, [LOGITS, PICKS]),
    "topk": (
        lambda x: vocab.topk(x, 5),
        lambda x: [y[..., :5] for y in x.sort(dim=-1, descending=True, stable=True)],
        [LOGITS.round()],  # with ties
    ),
    "linear_cross_entropy": (
        lambda w, x, b, t: [
            vocab.linear_cross_entropy(x, w, t, linear_bias=b, reduction=r)
            for r in ("mean", "none")
        ],
        lambda w, x, b, t: [loss(F.linear(x, w, b), t, reduction=r) for r in ("mean", "none")],
        [TABLE, HIDDEN, BIAS, TARGET],
    ),
    "linear_log_probs": (
        lambda w, x, i: vocab.linear_log_probs(x, w, i, **EXTRAS),
        lambda w, x, i: scores(F.linear(x, w), i),
        [TABLE, HIDDEN, PICKS],
    ),
}


@pytest.mark.parametrize("name", CALLS)
@on_ranks(3, 4, transports=pool.EVERYWHERE)
def test_any_layout(group, name):
    (ours, theirs, operands), mesh, rng = CALLS[name], mesh_of(group), random.Random(name)

    def call(*operands):
        if type(operands[0]) is not ShardedTensor:
            return theirs(*operands)
        results = ours(*operands)
        listed = results if isinstance(results, tuple | list) else [results]
        assert {type(y) for y in listed} == {ShardedTensor}
        return results

    for trial in range(20 if pool.transport() == "shm" else 2):
        placements = [random_placements(rng, x.shape, mesh) for x in operands]
        if trial % 2:
            placements[1:] = [None] * (len(operands) - 1)
        compare(call, operands, mesh, placements)


@on_ranks(3, transports=["shm"])
def test_one_collective_each_and_whole_results(group):
    logits, table = counting(group, (2, 7), Shard(1)), counting(group, (7, 2), Shard(0))
    index = torch.tensor([6, 0])
    for call in (
        lambda: vocab.cross_entropy(logits, index),
        lambda: vocab.log_probs(logits, index),
        lambda: vocab.embedding(index, table),
        lambda: vocab.topk(logits, 3)[1],
        lambda: logits.topk(3).values,
    ):
        with anyshard.trace() as trace:
            assert call().placements == (Replicate(),)
        assert len(trace.calls) == 1
    assert vocab.topk(logits, 3)[1].tolist() == [[6, 5, 4]] * 2


@on_ranks(2)
def test_bad_arguments(group):
    logits, index = counting(group, (2, 7), Shard(1)), torch.tensor([6, 0])
    own = torch.ones(7) + group.rank()
    for loss in (vocab.cross_entropy, F.cross_entropy):
        with pytest.raises(IndexError, match="Target 7 is out of bounds for a vocabulary of 7"):
            loss(logits, index + 1)
        with pytest.raises(
            MismatchError, match=r"of cross_entropy, a plain tensor of shape \(7,\)|class weights"
        ):
            loss(logits, index, weight=own)
    with pytest.raises(RuntimeError, match="k is 8, but the vocabulary has only 7"):
        vocab.topk(logits, 8)
    # Plain logits would be this rank's piece to `vocab`, and the whole to a ShardedTensor.
    with pytest.raises(TypeError, match="to_local"):
        vocab.cross_entropy(logits.to_local(), logits.argmax(1), group=group)
