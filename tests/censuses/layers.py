"""Random windows, norms and attention in random layouts, beside plain torch."""

import collections
import contextlib
import functools
import itertools
import math
import random
import warnings

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import anyshard
import pool
from anyshard import GatherWarning, Partial, Replicate, Shard, ShardedTensor
from sharding import sharded, whole


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def shard_of(rng, dim, length, ranks):
    """Even, ragged with empty ranks, in several runs, or index by index."""
    kind = rng.randrange(8)
    if kind < 2:
        return Shard(dim)
    if kind == 2 and length and length % ranks == 0:
        return Shard(dim, [1] * ranks, length // ranks)
    ends = sorted(rng.randint(0, length) for _ in range(ranks * rng.choice([1, 1, 2, 3]) - 1))
    return Shard(dim, [b - a for a, b in itertools.pairwise([0, *ends, length])])


def placed(rng, mesh, shape, favoured, others):
    """Mostly along the `favoured` dimensions."""

    def one(ranks):
        dim = rng.choice(favoured if favoured and rng.random() < 0.75 else [*others, None, "sum"])
        if isinstance(dim, int):
            return shard_of(rng, dim, shape[dim], ranks)
        return Partial() if dim else Replicate()

    return [one(ranks) for ranks in mesh.shape]


class Case:
    def __init__(self, rng, mesh):
        self.rng, self.mesh, self.tensors, self.placements = rng, mesh, [], []

    def image(self, channels=None, spatial=None, batched=False, most=13):
        """Adds the input, and gives its number of spatial dimensions."""
        rng = self.rng
        spatial = spatial or rng.choice([1, 1, 2, 2, 3])
        batch = [rng.randint(1, 2)] * (batched or rng.random() < 0.8)
        space = self.each(spatial, 1, most if spatial < 3 else 7)
        shape = [*batch, channels or rng.randint(1, 3), *space]
        dims = list(range(len(shape)))
        self.add(randn(*shape), placed(rng, self.mesh, shape, dims[-spatial:], dims))
        return spatial

    def parameter(self, *shape):
        placements = placed(self.rng, self.mesh, shape, [], range(min(len(shape), 2)))
        self.add(randn(*shape), placements if self.rng.random() < 0.3 else None)

    def add(self, tensor, placements):
        self.tensors.append(tensor)
        self.placements.append(placements)

    def each(self, count, least, most):
        return [self.rng.randint(least, most) for _ in range(count)]

    def coin(self):
        return self.rng.random() < 0.5


def convolution(case):
    rng, transposed = case.rng, case.rng.random() < 0.4
    groups, inputs, outputs = rng.choice([1, 1, 2, 3]), rng.randint(1, 3), rng.randint(1, 3)
    n = case.image(groups * inputs)
    matrix = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    case.parameter(*matrix, *case.each(n, 1, 5 if n == 1 else 3))
    if case.coin():
        case.parameter(groups * outputs)
    options = {"stride": case.each(n, 1, 3), "padding": case.each(n, 0, 4), "groups": groups}
    options["dilation"] = case.each(n, 1, 3)
    if transposed:
        options["output_padding"] = [rng.randrange(stride) for stride in options["stride"]]
    elif rng.random() < 0.2:
        options |= {"stride": 1, "padding": rng.choice(["same", "valid"])}
    return functools.partial(getattr(F, f"conv{'_transpose' * transposed}{n}d"), **options)


def pooling(case):
    rng, n = case.rng, case.image()
    kind, kernel = rng.choice(["max", "max", "avg", "avg", "lp"]), case.each(n, 1, 4)
    options = {"kernel_size": kernel, "ceil_mode": case.coin()}
    options |= {"stride": case.each(n, 1, 4)} if rng.random() < 0.8 else {}
    if kind == "lp":
        options |= {"norm_type": 2, "kernel_size": kernel if n > 1 else kernel[0]}
    else:
        options["padding"] = [rng.randint(0, size // 2) for size in kernel]
    if kind == "max":
        # A dilated window can miss a short input altogether, and torch then writes out of bounds.
        lengths = case.tensors[0].shape[-n:]
        options |= {"dilation": [rng.randint(1, min(3, m)) for m in lengths]}
        options |= {"return_indices": case.coin()}
        case.tensors[0].round_()  # for ties
    if kind == "avg":
        options["count_include_pad"] = case.coin()
        options |= {"divisor_override": 5} if n > 1 and rng.random() < 0.2 else {}
    return functools.partial(getattr(F, f"{kind}_pool{n}d"), **options)


def adaptive(case):
    rng, n = case.rng, case.image(most=30)
    sizes = [rng.choice([1, 2, 3, 5, 17, *[None] * (n > 1)]) for _ in range(n)]
    if case.coin():
        return functools.partial(getattr(F, f"adaptive_avg_pool{n}d"), output_size=sizes)
    case.tensors[0].round_()
    function = getattr(F, f"adaptive_max_pool{n}d")
    return functools.partial(function, output_size=sizes, return_indices=case.coin())


def interpolation(case):
    rng, n = case.rng, case.image(batched=True, most=20)
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][n - 1]
    options = {"mode": rng.choice(["nearest", "nearest-exact", "area", *smooth, *smooth])}
    if options["mode"] in smooth:
        # Antialiased to a width of 1, torch's own result is wrong.
        is_wide = n == 2 and case.tensors[0].shape[-1] > 1
        options |= {"align_corners": case.coin(), "antialias": is_wide and case.coin()}
    if case.coin():
        options["size"] = case.each(n, 1 + options.get("antialias", 0), 24 if n < 3 else 9)
    else:
        # Where another scale rounds to the length or twice that, torch's own kernels disagree.
        lengths, scales = case.tensors[0].shape[2:], [0.5, 0.75, 1.0, 1.5, 2.0, 2.25, 4.0]
        options["scale_factor"] = [
            rng.choice(scales if m > 3 else [1.0, 2.0, 3.0]) for m in lengths
        ]
        options["recompute_scale_factor"] = case.coin()
    return functools.partial(F.interpolate, **options)


def rearranging(case):
    rng, kind, r = case.rng, case.rng.randrange(5), case.rng.randint(1, 3)
    if kind == 0:
        n, mode = case.image(), rng.choice(["constant", "reflect", "replicate", "circular"])
        return functools.partial(F.pad, pad=case.each(2 * n, 0, 3), mode=mode)
    if kind == 1:
        case.image(spatial=2)
        names = {"kernel_size": (1, 3), "dilation": (1, 2), "padding": (0, 2), "stride": (1, 3)}
        return functools.partial(F.unfold, **{k: case.each(2, *v) for k, v in names.items()})
    if kind == 2:
        dim = -rng.randint(1, case.image())
        return functools.partial(torch.Tensor.unfold, dimension=dim, size=rng.randint(1, 5), step=r)
    if kind == 3:
        case.image(2 * r * r, 2)
        return functools.partial(F.pixel_shuffle, upscale_factor=r)
    case.image(spatial=2)
    r = min(r, *case.tensors[0].shape[-2:])
    return lambda x: F.pixel_unshuffle(x[..., x.shape[-2] % r :, x.shape[-1] % r :], r)


def normalization(case):
    rng, kind = case.rng, case.rng.choice(["batch", "instance", "group", "layer", "rms"])
    n = case.image(6, batched=True)
    shape = case.tensors[0].shape[-rng.randint(1, n + 1) :] if kind in ("layer", "rms") else (6,)
    for _ in range(rng.randint(0, 1 if kind == "rms" else 2)):
        case.parameter(*shape)
    if kind in ("group", "layer", "rms"):
        second = rng.choice([1, 2, 6]) if kind == "group" else shape
        return lambda x, *given: getattr(F, f"{kind}_norm")(x, second, *given, eps=0.1)

    def with_statistics(x, weight=None, bias=None):
        running = list(torch.ones(2, 6, dtype=torch.float64, device=x.device))
        return getattr(F, f"{kind}_norm")(x, *running, weight, bias, True, eps=0.1), *running

    return with_statistics


def visible(length, documents=None, causal=False, window=None, **_):
    index = torch.arange(length)
    document = torch.repeat_interleave(torch.tensor(documents or [length]))
    gap = index[:, None] - index
    near = (gap.abs() < (window or length)) & ((gap >= 0) | (not causal))
    return near & (document[:, None] == document)


def attend_in_documents(q, k, v, **options):
    if isinstance(q, ShardedTensor):
        y = anyshard.sequence.attention(q, k, v, **options)
        assert y.shape != q.shape or y.sharding == q.sharding
        return y
    mask = visible(q.shape[2], **options).to(q.device)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=options["scale"], enable_gqa=True)


def attention(case):
    """A few are long enough for whole tiles, and for several rounds in a step."""
    rng, in_documents = case.rng, case.rng.random() < 0.4
    keys = rng.choice([rng.randint(1, 12)] * 4 + [rng.randint(100, 400), rng.randint(600, 1300)])
    queries = keys if in_documents or case.coin() else rng.choice([1, rng.randint(1, keys + 3)])
    groups, per = rng.choice([1, 2, 3, 4] if keys < 600 else [1, 2]), rng.choice([1, 1, 2])
    batch = [rng.randint(1, 2)] if in_documents else rng.choice([[], [1], [2], [2], [2, 1]])
    batch = batch if keys < 600 else [1]
    widths = [4, 4, rng.choice([4, 4, 3])]
    for heads, length, width in zip(
        [groups * per, groups, groups], [queries, keys, keys], widths, strict=True
    ):
        shape = [*batch, heads, length, width]
        placements = placed(rng, case.mesh, shape, [len(shape) - 2], range(len(shape)))
        is_alike = case.tensors and case.tensors[-1].shape == tuple(shape) and case.coin()
        case.add(randn(*shape), case.placements[-1] if is_alike else placements)
    scale = rng.choice([None, 0.3])
    if in_documents:
        ends = sorted(rng.randint(0, keys) for _ in range(rng.choice([0, 1, 3, 20])))
        documents = [b - a for a, b in itertools.pairwise([0, *ends, keys])]
        window = rng.choice([None, rng.randint(1, keys)])
        options = {"documents": documents, "causal": case.coin(), "window": window, "scale": scale}
        return functools.partial(attend_in_documents, **options)
    options = {"scale": scale, "enable_gqa": per > 1, "is_causal": rng.random() < 0.4}
    if not options["is_causal"] and rng.random() < 0.6:
        shape = [rng.choice([n, 1]) for n in (*batch, groups * per, queries)] + [keys]
        mask = randn(*shape[rng.randrange(len(shape) - 1) :])
        placements = [
            p if p != Partial() else Replicate()
            for p in placed(rng, case.mesh, mask.shape, [], range(mask.dim()))
        ]
        mask = mask > -0.3 if case.coin() else mask.masked_fill(mask < -0.5, -math.inf)
        case.add(mask, placements if case.coin() else None)
    return functools.partial(F.scaled_dot_product_attention, **options)


KINDS = convolution, pooling, adaptive, interpolation, rearranging, normalization, attention


def inputs_of(case, shard):
    leaves = [pool.on_device(x).clone().requires_grad_(x.is_floating_point()) for x in case.tensors]
    inputs = [
        sharded(x, case.mesh, p, terms=False) if shard and p else x
        for x, p in zip(leaves, case.placements, strict=True)
    ]
    return inputs, [x for x in leaves if x.requires_grad]


def with_gradients(results, leaves, twice):
    results = results if isinstance(results, list) else [results]
    y = results[0]
    if y.numel() == 0:  # torch has no backward for some of these
        return results
    weights = torch.linspace(0.5, 2, y.numel()).to(y).view(y.shape)
    gradients = torch.autograd.grad((y * weights).sin().sum(), leaves, create_graph=twice)
    if twice:
        gradients += torch.autograd.grad(sum(g.sin().sum() for g in gradients), leaves)
    return results, gradients


def check(group, kind, seed):
    """Gives "right", or "refused" where torch refuses too. Nothing may gather."""
    torch.manual_seed(seed)
    case = Case(random.Random(seed), pool.mesh_of(group))
    function = kind(case)
    twice = case.rng.random() < 0.3 and case.tensors[0].numel() < 2000
    (plain, leaves), (inputs, own_leaves) = inputs_of(case, False), inputs_of(case, True)
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", GatherWarning)
        # As documented, these gather a shard of their one normalised dimension if they have a weight.
        warnings.filterwarnings("ignore", r"(layer|rms)_norm .* needs dim \d whole", GatherWarning)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                expected = whole(function(*plain))
        except (RuntimeError, ValueError) as error:
            with pytest.raises(type(error)) as caught:
                function(*inputs)
            assert not isinstance(caught.value, GatherWarning | anyshard.MismatchError)
            return "refused"
        # Torch's fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH) if twice else contextlib.nullcontext():
            actual = with_gradients(whole(function(*inputs)), own_leaves, twice)
        assert_close(actual, with_gradients(expected, leaves, twice), rtol=1e-6, atol=1e-6)
    return "right"


def on_rank(group, kind, seeds):
    counts = collections.Counter()
    for seed in seeds:
        try:
            counts[check(group, kind, seed)] += 1
        except BaseException as error:
            case = Case(random.Random(seed), pool.mesh_of(group))
            error.add_note(f"{kind.__name__}, seed {seed}, on {group.size()} ranks: {kind(case)}")
            error.add_note(f"of {[tuple(x.shape) for x in case.tensors]} as {case.placements}")
            raise
    return counts


def run_many(kind, count, transport, seed=None):
    """Without a seed, the cases are the same each time."""
    counts = collections.Counter()

    @hypothesis.settings(
        max_examples=count, derandomize=seed is None, deadline=None, database=None,
        phases=[hypothesis.Phase.generate], suppress_health_check=list(hypothesis.HealthCheck),
    )  # fmt: skip
    @hypothesis.given(st.sampled_from([3, 4, 2, 4, 5]), st.integers(0, 2**31))
    def run(ranks, number):
        counts.update(
            pool.run(on_rank, ranks, transport, kind=kind, seeds=[number + (seed or 0)])[0]
        )

    (run if seed is None else hypothesis.seed(seed)(run))()
    return counts
