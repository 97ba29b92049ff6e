"""`multinomial`, the other samplers on shards, and `generate` on a sharded vocabulary."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import anyshard
from anyshard import GatherWarning, Partial, Replicate, Shard, comm
from pool import EVERYWHERE, ROUTES, mesh_of, on_device, on_ranks
from sharding import sharded

WEIGHTS = torch.tensor([4.0, 0, 1, 2, 0, 3])
# Without replacement, the chance of each ordered pair.
PAIRS = WEIGHTS[:, None] * WEIGHTS / (WEIGHTS.sum() - WEIGHTS[:, None]) * (1 - torch.eye(6))
ROWS = 6000


def layouts(mesh):
    if mesh.ndim == 2:
        return [[Shard(1), Shard(1)], [Shard(0), Shard(1, repeat=3)], [Partial(), Shard(1)]]
    return [[Shard(1)], [Shard(1, (5, 0, 1))], [Shard(1, repeat=2)], [Shard(0)]]


def assert_frequencies(samples, chances):
    """Within five standard deviations, and never what has no chance."""
    counts = samples.flatten().cpu().bincount(minlength=len(chances))
    expected = samples.numel() * chances / chances.sum()
    assert ((counts - expected).abs() <= 5 * expected.sqrt()).all(), (counts, expected)


@pytest.mark.parametrize("seeds", ["alike", "apart"])
@on_ranks(3, 4, transports=EVERYWHERE)
def test_multinomial(group, seeds):
    mesh = mesh_of(group)
    torch.manual_seed(dist.get_rank() if seeds == "apart" else 0)
    for placements in layouts(mesh):
        x = sharded(on_device(WEIGHTS).repeat(ROWS, 1), mesh, placements)
        with warnings.catch_warnings(action="error"):
            draws = x.multinomial(1), torch.multinomial(x, 2, True), x.multinomial(2)
        one, two, distinct = (each.full_tensor() for each in draws)
        assert (one.shape, one.dtype) == ((ROWS, 1), torch.int64)
        assert_frequencies(one, WEIGHTS)
        assert_frequencies(two[:, 0] * 6 + two[:, 1], WEIGHTS.outer(WEIGHTS).flatten())
        assert_frequencies(distinct[:, 0] * 6 + distinct[:, 1], PAIRS.flatten())
        tokens = torch.cat([one, two, distinct], 1).cpu()
        assert all(torch.equal(tokens, each) for each in comm.all_gather_list(tokens, group=group))


@on_ranks(2, transports=["shm"])
def test_multinomial_of_long_rows_which_it_searches_by_blocks(group):
    places = torch.tensor([0, 1, 255, 600, 1198, 1199])
    weights = torch.zeros(1200).index_copy(0, places, WEIGHTS)
    x = sharded(weights.repeat(ROWS, 1), mesh_of(group), [Shard(1, (599, 601))])
    two, distinct = (x.multinomial(2, each).full_tensor() for each in (True, False))
    assert torch.isin(two, places).all() and torch.isin(distinct, places).all()
    for samples, chances in ((two, WEIGHTS.outer(WEIGHTS)), (distinct, PAIRS)):
        first, second = torch.searchsorted(places, samples).T
        assert_frequencies(first * 6 + second, chances.flatten())
    certain = sharded(torch.eye(1200)[:1], mesh_of(group), [Shard(1)])
    assert certain.multinomial(1).item() == 0  # the other rank has no weight
    lone = certain.multinomial(2).tolist()[0]
    assert lone[0] == 0 < lone[1] < 1200  # as in torch, what has no weight comes last


@pytest.mark.parametrize("scale", [5e-324, 1e300])
@on_ranks(3, transports=["shm"])
def test_multinomial_of_extreme_weights(group, scale):
    x = sharded(WEIGHTS.double().repeat(ROWS, 1) * scale, mesh_of(group), [Shard(1)])
    for replacement, chances in ((True, WEIGHTS.outer(WEIGHTS)), (False, PAIRS)):
        first, second = x.multinomial(2, replacement).full_tensor().T
        assert_frequencies(first * 6 + second, chances.flatten())


@on_ranks(3, transports=ROUTES)
def test_multinomial_moves_a_few_numbers_a_row_and_follows_its_generator(group):
    x = sharded(torch.rand(4, 9000).bfloat16(), mesh_of(group), [Shard(1)])
    with anyshard.trace() as trace:
        first = x.multinomial(1, generator=torch.Generator().manual_seed(dist.get_rank()))
    assert trace.received_bytes <= 2 * (4 * 3 * 8 + 8)
    again = x.multinomial(1, generator=torch.Generator().manual_seed(0))
    assert first.tolist() == again.tolist() != x.multinomial(1).tolist()
    assert sorted(x[0, :5].multinomial(5).tolist()) == [0, 1, 2, 3, 4]


@on_ranks(3)
def test_bad_weights_raise_on_every_rank(group):
    cases = {torch.nan: "nan", torch.inf: "inf", -1.0: "element < 0", 0.0: "sum of probabilities"}
    for (value, words), count in itertools.product(cases.items(), (1, 2)):
        x = sharded(
            torch.tensor([[1.0, 1, 1], [0, 0, value]]), mesh_of(group), [Shard(1, (2, 0, 1))]
        )
        with pytest.raises(RuntimeError, match=words):
            x.multinomial(count)
    with pytest.raises(RuntimeError, match="cannot sample 4 of 3"):
        x.multinomial(4)


@on_ranks(4, transports=["shm"])
def test_samplers_agree_between_replicas_and_differ_between_shards(group):
    torch.manual_seed(dist.get_rank())
    x = sharded(torch.full((2, 200, 4), 0.5), mesh_of(group), [Replicate(), Shard(0)])
    for draw in (
        torch.poisson, lambda x: torch.normal(x, x), lambda x: F.rrelu(-x, training=True),
        lambda x: F.alpha_dropout(x, 0.5, True), F.dropout1d, lambda x: x.clone().bernoulli_(x),
        lambda x: F.gumbel_softmax(x, hard=True),
        # torch.compile turns validation off by default, and so only on the ranks that have run it.
        lambda x: torch.distributions.Dirichlet(x, validate_args=True).sample(),
        lambda x: torch.distributions.Categorical(x, validate_args=True).sample(),
    ):  # fmt: skip
        with warnings.catch_warnings(action="error"):
            a, b, c, d = comm.all_gather_list(draw(x).to_local(), group=group)
        assert torch.equal(a, c) and torch.equal(b, d) and not torch.equal(a, b)


@on_ranks(2)
def test_dropout_of_channels_drops_them_on_all_ranks_alike(group):
    x = sharded(torch.ones(30, 30, 4), mesh_of(group), [Shard(2)])
    y = F.dropout1d(x, 0.25).full_tensor()
    assert torch.equal(y, y[..., :1].expand(y.shape)) and y.unique().tolist() == [
        0,
        pytest.approx(4 / 3),
    ]
    y = F.alpha_dropout(torch.randn_like(x), 0.3, True)
    assert abs(y.mean().item()) < 0.1 and abs(y.std().item() - 1) < 0.1


def models(group):
    config = transformers.LlamaConfig(
        vocab_size=37, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, initializer_range=0.5, pad_token_id=0,
    )  # fmt: skip
    plain = transformers.LlamaForCausalLM(config).eval()
    plan = {"lm_head.weight": [Shard(0)], "model.embed_tokens.weight": [Shard(0)]}
    return anyshard.shard_module(copy.deepcopy(plain), mesh_of(group), plan), plain


PROMPTS = torch.tensor([[1, 5, 9, 5], [1, 30, 36, 4]])
WARPERS = [
    {"temperature": 0.7, "top_k": 0}, {"top_k": 5}, {"top_p": 0.6, "top_k": 0}, {"min_p": 0.2},
    {"typical_p": 0.5}, {"epsilon_cutoff": 0.02}, {"eta_cutoff": 0.05},
    {"repetition_penalty": 1.8, "no_repeat_ngram_size": 1, "bad_words_ids": [[3], [4, 7]]},
    {"min_new_tokens": 3, "suppress_tokens": [8], "sequence_bias": [[[6], 2.0]]},
]  # fmt: skip


@on_ranks(3, transports=["shm"])
def test_generate_samples_from_the_scores_of_one_process(group):
    model, plain = models(group)
    torch.manual_seed(dist.get_rank())
    # torch.compile turns this off for good, on the ranks of the pool that have run it.
    torch.distributions.Distribution.set_default_validate_args(True)
    for options, prompts in itertools.product(WARPERS, (PROMPTS, PROMPTS[:1])):
        options = options | {
            "do_sample": True,
            "output_scores": True,
            "return_dict_in_generate": True,
        }
        # One row has no other dimension to take the shard while it is sorted.
        action = "error" if len(prompts) > 1 else "ignore"
        with warnings.catch_warnings(action=action, category=GatherWarning):
            result = model.generate(prompts, max_new_tokens=3, **options)
        tokens = torch.tensor(result.sequences.tolist())
        assert all(torch.equal(tokens, each) for each in comm.all_gather_list(tokens, group=group))
        expected = plain.generate(prompts, max_new_tokens=3, **options).scores[0]
        assert_close(result.scores[0].full_tensor(), expected)
        assert expected.gather(1, tokens[:, 4:5]).isfinite().all()


@on_ranks(3, transports=["shm"])
def test_generate_with_beams(group):
    model, plain = models(group)
    for options in (
        {},
        {"repetition_penalty": 1.5, "length_penalty": 2.0, "num_return_sequences": 2},
    ):
        with warnings.catch_warnings(action="error", category=GatherWarning):
            ours, theirs = (
                each.generate(PROMPTS, max_new_tokens=5, num_beams=3, **options).tolist()
                for each in (model, plain)
            )
        assert ours == theirs
    torch.manual_seed(dist.get_rank())
    tokens = model.generate(PROMPTS, max_new_tokens=5, num_beams=3, do_sample=True, top_p=0.9)
    tokens = torch.tensor(tokens.tolist())
    assert all(torch.equal(tokens, each) for each in comm.all_gather_list(tokens, group=group))
