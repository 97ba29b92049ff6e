"""Convolutions, pools, interpolation and norms along sharded dimensions."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyshard
import layers
from anyshard import MismatchError, Partial, Replicate, Shard
from layers import randn
from pool import EVERYWHERE, GATEWAYS, mesh_of, on_ranks
from sharding import compare, counting, kept_for_backward, sharded, whole

SHM = ["shm"]


@pytest.mark.parametrize("kind", layers.KINDS[:-1], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("transport", [*EVERYWHERE, "hosts", GATEWAYS])
def test_random_windows_match_plain_torch(transport, kind):
    count = 40 if transport in ("shm", "gpu") else 4
    counts = layers.run_many(kind, count, transport)
    assert counts.total() == count and counts["right"] >= count / 2


@on_ranks(3)
def test_literal_values(group):
    y = F.conv1d(counting(group, (1, 1, 7), Shard(2)), torch.ones(1, 1, 3), stride=2, padding=1)
    assert y.tolist() == [[[3, 9, 15, 13]]] and y.sharding.local_shape(0) == (1, 1, 2)
    x = counting(group, (1, 1, 5), Shard(2, (1, 0, 4)))
    assert F.pad(x, (2, 2), "circular").tolist() == [[[4, 5, 1, 2, 3, 4, 5, 1, 2]]]
    values, indices = F.max_pool1d(-x, 3, 2, 1, return_indices=True)
    assert (values.tolist(), indices.tolist()) == ([[[-1, -2, -4]]], [[[0, 1, 3]]])
    assert F.interpolate(x, 9, mode="linear", align_corners=True).tolist() == [
        [[1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5]]
    ]
    # This halo passes over a rank with one element.
    wide = F.conv1d(counting(group, (1, 1, 5), Shard(2, (2, 1, 2))), torch.ones(1, 1, 7), padding=3)
    assert wide.tolist() == [[[10, 15, 15, 15, 14]]]


WEIGHT = torch.ones(2, 2, 3, 3)
# The rows of the input that an inner rank gets, and its own of the result.
MOVES = {
    "3 x 3": (lambda x: F.conv2d(x, WEIGHT, padding=1), 2, 20),
    "dilated": (lambda x: F.conv2d(x, WEIGHT, padding="same", dilation=3), 6, 20),
    "stride 2": (lambda x: F.conv2d(x, WEIGHT, stride=2, padding=1), 1, 10),
    "1 x 1": (lambda x: F.conv2d(x, WEIGHT[..., :1, :1], stride=2), 0, 10),
    "transposed": (lambda x: F.conv_transpose2d(x, WEIGHT, None, 2, 1, 1), 1, 40),
    "circular": (lambda x: F.conv2d(F.pad(x, (0, 0, 1, 1), "circular"), WEIGHT), 2, 20),
    "pool": (lambda x: F.max_pool2d(x, 3, 2, 1), 1, 10),
    "aligned pool": (lambda x: F.avg_pool2d(x, 2), 0, 10),
    "nearest": (lambda x: F.interpolate(x, scale_factor=(2, 1)), 0, 40),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=(2, 1), mode="bilinear"), 2, 40),
    "wide adaptive": (lambda x: F.adaptive_avg_pool2d(x, (3, None)), 0, None),
    "unshuffle": (lambda x: F.pixel_unshuffle(x, 2), 0, 10),
    "shuffle": (lambda x: F.pixel_shuffle(x.repeat(1, 2, 1, 1), 2), 0, 40),
}


@on_ranks(5, transports=SHM)
def test_only_halos_move_and_results_stay_even(group):
    x = counting(group, (1, 2, 100, 8), Shard(2))
    for name, (function, rows, own) in MOVES.items():
        with anyshard.trace() as trace:
            y = function(x)
        if own is None:  # a window of 34 rows takes one row of sums from each other rank under it
            assert trace.received_bytes <= 2 * 2 * 8 * 4, name
            continue
        assert y.sharding.local_shape(group.rank())[2] == own, name
        assert len(trace.calls) == bool(rows), name
        assert trace.received_bytes == rows * 2 * 8 * 4 or group.rank() in (0, 4), name


@on_ranks(3, transports=SHM)
def test_the_joined_tensor_is_not_kept(group):
    x = counting(group, (1, 2, 30, 8), Shard(2)).requires_grad_()
    weight, own = WEIGHT.clone().requires_grad_(), 2 * 10 * 8 * 4
    assert kept_for_backward(lambda: F.conv2d(x, weight, padding=1))[1] == own + weight.nbytes
    assert kept_for_backward(lambda: F.avg_pool2d(x, 3, 1, 1))[1] == own
    kept = [  # only its weights, whose number does not depend on the batch
        kept_for_backward(lambda y=y: F.interpolate(y, (50, 9), mode="bicubic"))[1]
        for y in (x, x.repeat(7, 1, 1, 1))
    ]
    assert kept[0] == kept[1]
    inner = x * 1
    y = F.conv2d(inner, weight, padding=1)
    inner.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_ranks(3, transports=SHM)
def test_by_channel(group):
    mesh, x = mesh_of(group), randn(1, 2, 5, 5)
    first, second, grouped = randn(7, 2, 3, 3), randn(2, 7, 3, 3), randn(8, 2, 3, 3)
    cut = [sharded(w, mesh, [Shard(d)]) for w, d in [(first, 0), (second, 1)]]
    by_group = [
        sharded(y, mesh, [Shard(d, unit=2)]) for y, d in [(randn(1, 8, 5, 5), 1), (grouped, 0)]
    ]
    with anyshard.trace() as trace:
        y = F.conv2d(F.conv2d(x, cut[0]).relu(), cut[1], torch.ones(2).double())
        assert F.conv2d(*by_group, groups=4).placements == by_group[0].placements
    assert not trace.calls and y.placements == (Partial(),)
    assert_close(y.full_tensor(), F.conv2d(F.conv2d(x, first).relu(), second) + 1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(2, 4, 3, padding=1, padding_mode="circular")
        self.down = nn.Sequential(
            nn.MaxPool2d(3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True),
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=2), nn.GroupNorm(2, 4),
        )  # fmt: skip
        self.up = nn.ConvTranspose2d(4, 4, 3, 2, 1)
        self.last = nn.Sequential(nn.Conv2d(12, 2, 2, padding="same"), nn.AdaptiveMaxPool2d(3))

    def forward(self, x):
        x = self.first(x)
        low = self.down(x)
        smooth = F.interpolate(low, x.shape[2:], mode="bilinear")
        return self.last(torch.cat([x, self.up(low, output_size=x.shape), smooth], 1))


@pytest.mark.parametrize("how", ["plain", "checkpoint", "offload", "autocast", "inference"])
@on_ranks(3, 4, transports=SHM)
def test_a_model(group, how):
    mesh, model, x = mesh_of(group), UNet(), torch.randn(2, 2, 11, 9)
    placements = [Shard(2, (7, 0, 4))] if mesh.ndim == 1 else [Shard(2), Shard(3)]

    def outcome(x):
        with (
            torch.autocast("cpu", enabled=how == "autocast"),
            torch.inference_mode(how == "inference"),
        ):
            if how == "offload":
                with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
                    y = model(x)
            else:
                y = checkpoint(model, x, use_reentrant=False) if how == "checkpoint" else model(x)
        gradients = y.requires_grad and torch.autograd.grad(y.square().mean(), model.parameters())
        return y.full_tensor() if hasattr(y, "full_tensor") else y, gradients

    tolerance = 0.05 if how == "autocast" else 1e-5
    assert_close(outcome(sharded(x, mesh, placements)), outcome(x), rtol=tolerance, atol=tolerance)


@on_ranks(3, transports=SHM)
def test_a_recomputation_may_stop_within_the_last_layer(group):
    for layer in (
        lambda x: F.conv2d(x, WEIGHT.double(), padding=1),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.adaptive_max_pool2d(x, 2),
        lambda x: F.interpolate(x.sin(), (5, 5), mode="bilinear"),
        F.instance_norm,
        lambda x: F.scaled_dot_product_attention(x, x, x),
    ):
        again = functools.partial(checkpoint, layer, use_reentrant=False)
        compare(again, [randn(1, 2, 9, 4)], mesh_of(group), [[Shard(2, (4, 0, 5))]])


@on_ranks(3, transports=SHM)
def test_float32_coordinates_round_as_torchs_do(group):
    mesh, x = mesh_of(group), torch.randn(1, 1, 100_003)
    for mode in ("nearest", "nearest-exact", "linear"):
        for how in ({"size": 270_001}, {"scale_factor": 0.37}):
            y = F.interpolate(sharded(x, mesh, [Shard(2)]), mode=mode, **how)
            assert_close(y.full_tensor(), F.interpolate(x, mode=mode, **how))


@on_ranks(3, transports=SHM)
def test_special_values_and_dtypes(group):
    mesh, x = mesh_of(group), randn(1, 2, 9, 4)
    x[0, 0, 3, 1], x[0, 1, :4] = math.nan, -math.inf
    for function in (
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
        lambda x: F.adaptive_max_pool2d(x, (2, 3), return_indices=True),
        lambda x: F.interpolate(x, (14, 5)),
        lambda x: F.interpolate(x.nan_to_num(0, 0, 0).abs().mul(50).byte(), (14, 5)),
        lambda x: F.interpolate(x.nan_to_num(0, 0, 0).bfloat16(), (18, 8), mode="bilinear"),
        lambda x: F.conv2d(x.nan_to_num(0, 0, 0) * 1j, WEIGHT.to(torch.cdouble), padding=1),
        lambda x: x.isnan().unfold(2, 4, 2),
    ):
        compare(function, [x], mesh, [[Shard(2)]], gradients=False)


@on_ranks(3, transports=SHM)
def test_nan_spreads_as_far_as_in_torch(group):
    mesh, x = mesh_of(group), randn(1, 3, 9, 5)
    x[0, 0, 3, 1] = x[0, 0, 4, 3] = x[0, 0, 3, 2] = x[0, 1, 0, 0] = x[0, 2, 8, 4] = math.nan
    for size in [(17, 9), (9, 10), (27, 5), (3, 3), (5, 2), (9, 5)]:
        pool = functools.partial(F.adaptive_max_pool2d, output_size=size, return_indices=True)
        compare(pool, [x], mesh, [[Shard(2)]])
        for mode, corners, antialias in itertools.product(
            ["bilinear", "bicubic"], *[[False, True]] * 2
        ):
            how = {"size": size, "mode": mode, "align_corners": corners, "antialias": antialias}
            compare(functools.partial(F.interpolate, **how), [x], mesh, [[Shard(2)]])


@on_ranks(3, transports=SHM)
def test_a_second_derivative_of_a_norm_with_an_empty_batch(group):
    def curvature(x, weight):
        running = list(torch.ones(2, 3).double())
        y = whole(F.instance_norm(x, *running, weight))
        return torch.autograd.grad(y.sin().sum(), weight, create_graph=True)

    compare(curvature, [randn(2, 3, 5), randn(3)], mesh_of(group), [[Shard(0)], [Shard(0)]])


@on_ranks(3, transports=SHM)
def test_statistics_far_from_zero(group):
    x = 1000 + torch.randn(2, 3, 3000) / 10
    y = F.batch_norm(sharded(x, mesh_of(group), [Shard(2)]), None, None, training=True)
    assert_close(
        y.full_tensor().double(),
        F.batch_norm(x.double(), None, None, training=True),
        rtol=0,
        atol=2e-3,
    )


@on_ranks(3, transports=SHM)
def test_unfolded_windows_follow_their_base(group):
    x = counting(group, (5,), Shard(0))
    windows = x.unfold(0, 3, 2)
    x.mul_(2)
    assert windows.tolist() == [[2, 4, 6], [6, 8, 10]]
    with pytest.raises(RuntimeError, match="would not reach its base"):
        windows.zero_()


@on_ranks(3, transports=SHM)
def test_on_the_meta_device(group):
    with torch.device("meta"), torch.no_grad():
        y = UNet()(anyshard.distribute(torch.empty(2, 2, 11, 9), mesh_of(group), [Shard(2)]))
    assert y.is_meta and y.shape == (2, 2, 3, 3)


@on_ranks(3)
def test_bad_input_gives_torchs_error_on_every_rank(group):
    x = counting(group, (1, 1, 4, 4), Shard(2, (4, 0, 0)))
    for function in (
        lambda x: F.conv2d(x, torch.ones(1, 1, 7, 1), padding=1),
        lambda x: F.conv2d(x, torch.ones(1, 1, 3, 1), stride=0),
        lambda x: F.conv2d(x, torch.ones(1, 1, 3, 1), stride=2, padding="same"),
        lambda x: F.max_pool2d(x, 7, padding=1),
        lambda x: F.avg_pool2d(x, 3, padding=2),
        lambda x: F.unfold(x, 5),
        lambda x: x.unfold(2, 5, 1),
        lambda x: F.interpolate(x, 5, mode="linear"),
    ):
        with pytest.raises(RuntimeError) as expected:
            function(torch.ones(x.shape))
        with anyshard.trace() as trace, pytest.raises(type(expected.value)) as found:
            function(x)
        assert str(found.value) == str(expected.value) and not trace.calls
    with pytest.raises(RuntimeError, match="(?i)double"):
        F.conv2d(x, torch.ones(1, 1, 3, 1).double())


@on_ranks(2)
def test_ranks_that_disagree(group):
    x, weight = counting(group, (1, 1, 8), Shard(2)), torch.ones(1, 1, 3)
    with pytest.raises(MismatchError):
        F.conv1d(x, weight, padding=1 + group.rank())
    assert F.conv1d(x, weight).redistribute([Replicate()]).tolist() == [[[6, 9, 12, 15, 18, 21]]]
