"""The cached path gives what a first call does, whatever has changed between the two."""

import itertools
import sys

import cloudpickle
import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import anyshard
import jobs
from anyshard import _C, Partial, Replicate, Shard, ShardedTensor
from anyshard._sharded.core import registry
from pool import mesh_of, on_ranks
from sharding import compare, counting, whole

pytestmark = pytest.mark.internals
on_two = on_ranks(2, transports=["shm"])


def python_calls(function):
    """The names of anyshard's Python functions that run during the call."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("anyshard"):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


@on_two
def test_a_known_call_runs_no_python(group):
    x, weight = counting(group, (5, 4), Shard(0)), counting(group, (3, 4), Replicate())

    def calls():
        (x + x).view(5, 2, 2)[:, 1].sum(1), F.linear(x, weight), torch.cat([x, x], 1)
        x.shape, x.size(0), x.dtype, x.mul_(1), (weight * 2).mean(-1, keepdim=True)

    _C.forget_steps()
    assert "_decide" in python_calls(calls)
    assert python_calls(calls) == []


@on_two
def test_a_step_that_fits_any_lengths_needs_no_rule_for_new_ones(group):
    def calls(x, y):
        return (x + x).detach().sum(), y.exp()

    calls(counting(group, (5, 4), Shard(0)), counting(group, (3,), Replicate()))
    x, y = counting(group, (7, 2), Shard(0, (0, 7))), counting(group, (11,), Replicate())
    assert "_decide" not in python_calls(lambda: calls(x, y))
    assert calls(x, y)[0].item() == 210 and calls(x, y)[1].shape == (11,)
    assert (x + counting(group, (7, 2), Shard(0))).sum().item() == 210  # its runs differ
    assert (x.T + x.T).is_contiguous()


ATEN_CALLS = [
    *(
        f"x {op} {y}"
        for op in "+-*"
        for y in ("x", "x[0]", "2", "0.1", "torch.tensor(0.1).double()")
    ),
    *(
        "x.pow(2)",
        "x.pow(0.5)",
        "x.pow(x)",
        "-x",
        "torch.rsqrt(x)",
        "F.silu(x)",
        "x.to(torch.half)",
    ),
    *("x.mean(-1, True)", "x.mean(1, keepdim=False)", "torch.cat([x, x], 1)", "x.view(2, 2, 3)"),
    *("torch.cat((x, x), dim=-1)", "x.transpose(0, 1)", "x[:, 1::2]", "x[1:]", "x[1:, :2]", "x[:]"),
    *("F.linear(x, x)", "F.linear(x, x, None)", "F.linear(x, x, x[:, 0])"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool], ids=str)
@on_two
def test_direct_calls_give_what_torchs_functions_do(group, dtype):
    def outcome(line, x):
        try:
            return whole(eval(line, {"torch": torch, "F": F, "x": x}))
        except RuntimeError:  # torch has no such operation on this dtype
            return None

    for placement, grad_mode in itertools.product((Shard(0), Replicate()), (True, False)):
        x = counting(group, (4, 3), placement).to(dtype)
        with torch.set_grad_enabled(grad_mode):
            for line in ATEN_CALLS:
                assert_close(outcome(line, x), outcome(line, x.full_tensor()), msg=line)


@on_two
def test_no_grad_hides_no_direct_call_from_what_looks_on(group):
    x, weight = counting(group, (4, 3), Shard(0)).float(), torch.ones(2, 3, requires_grad=True)
    with torch.no_grad():
        for _ in range(2):
            row = x[:, 1:]
            with FlopCounterMode(display=False) as counter:
                F.linear(x, weight)
        x.add_(1)
    assert row._version == x._version and counter.get_total_flops() == 2 * 2 * 3 * 2
    with torch.autocast("cpu"):  # which keeps the weight's cast for the second call
        with torch.no_grad():
            F.linear(x, weight)
        ours = F.linear(x, weight)
    with torch.autocast("cpu"):
        with torch.no_grad():
            F.linear(x.full_tensor(), weight)
        assert ours.requires_grad == F.linear(x.full_tensor(), weight).requires_grad


@on_two
def test_only_out_is_sharded(group):
    out = counting(group, (3,), Shard(0))
    assert torch.add(torch.ones(3), 1, out=out) is out and out.tolist() == [2, 2, 2]


@on_two
def test_the_meta_device_is_refused_only_where_data_would_move(group):
    x = counting(group, (4, 6), Shard(0)).to("meta")
    assert x.softmax(1).argmax(1).shape == (4,)
    for call in (lambda: x.argmax(0), lambda: x.softmax(0), lambda: x.sum().exp()):
        with pytest.raises(RuntimeError, match="meta device"):
            call()
    assert counting(group, (3,), Shard(0)).sum().item() == 6  # the group lives on


@on_two
def test_arguments_count_by_type_and_value(group):
    x = counting(group, (3,), Shard(0)).long()
    terms = x.sum()
    for _ in range(2):
        assert [(x * n).dtype for n in (1, 1.0, True)] == [torch.int64, torch.float32, torch.int64]
        assert [
            (1 / x.new_full((3,), z, dtype=torch.float32)).sum().item() for z in (0.0, -0.0)
        ] == [
            float("inf"),
            -float("inf"),
        ]
        results = terms * 1, terms * 1.0
        # Only to make floats must it add the terms first.
        assert [y.placements[0] for y in results] == [Partial(), Replicate()]
    shape = [3, 1]
    assert x.view(shape).shape == (3, 1)
    shape.reverse()
    assert x.view(shape).shape == (1, 3)


@on_two
def test_numbers_that_are_not_pythons_own(group):
    x = counting(group, (4, 2), Shard(0))
    for n in (1, 3):
        for number in (numpy.int64(n), torch.tensor(n), (x[:n, 0] > 0).sum()):
            assert x[:number].shape == x.narrow(0, 0, number).shape == (n, 2)
            assert x[number].tolist() == [2 * n + 1, 2 * n + 2]
        assert len(x.tensor_split(torch.tensor([n]))[0]) == n


@on_two
def test_a_plain_operands_shape_counts(group):
    x = counting(group, (4, 2), Shard(0))
    for shape in [(2,), (4, 2), (4, 1), (3, 1, 1)] * 2:
        other = torch.rand(shape)
        assert_close((x * other).full_tensor(), x.full_tensor() * other)


@on_two
def test_grad_mode_and_requires_grad(group):
    x, weight = counting(group, (4, 2), Shard(0)), torch.ones(3, 2)
    for wants, mode in [(False, True), (True, False), (True, True), (False, True), (True, True)]:
        with torch.set_grad_enabled(mode):
            y = F.linear(x, weight.requires_grad_(wants))
        assert y.requires_grad == (wants and mode)
        if y.requires_grad:
            assert torch.autograd.grad(y.sum(), weight)[0].tolist() == [[16, 20]] * 3


@on_two
def test_autocast(group):
    x, weight = counting(group, (2, 4), Shard(1)).half(), torch.ones(3, 4).half()
    heads = counting(group, (1, 1, 2, 2), Shard(1))  # the second rank has none
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            assert F.linear(x, weight).dtype == (dtype or torch.float16)
            attended = F.scaled_dot_product_attention(heads, heads, heads)
            assert attended.dtype == (dtype or torch.float32)


@on_two
def test_a_replicated_results_shape_may_depend_on_the_data(group):
    x = counting(group, (8,), Replicate())
    assert [(x > n).nonzero().shape for n in [*range(8), 0]] == [(8 - n, 1) for n in [*range(8), 0]]
    assert x.unsqueeze_(0).shape == (1, 8) and x.t_().shape == (8, 1)


@on_two
def test_a_rule_that_is_registered_late_replaces_the_known_step(group):
    x = counting(group, (4,), Shard(0))
    assert [(x + 1).tolist() for _ in range(2)] == [[2, 3, 4, 5]] * 2
    before = dict(registry.RULES)
    try:
        anyshard.register_rule(ShardedTensor.add, ShardedTensor.shape.__get__)(lambda *_: "mine")
        assert [x + 1, 1 + x, x.add(1), x.shape] == ["mine"] * 4
    finally:
        registry.RULES.update(before)
        _C.forget_steps()
    assert x.shape == (4,)


@on_two
def test_a_mode_sees_each_call_once(group):
    x, seen = counting(group, (4,), Shard(0)), []

    class Recording(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    def calls(x):
        return (x + x).view(2, 2).shape, torch.cat([x]).dtype, x[1:].is_contiguous()

    calls(x)
    with Recording():
        assert calls(x) == ((2, 2), torch.float32, True)
    ours, plain = seen.copy(), torch.ones(4)
    seen.clear()
    with Recording():
        calls(plain)
    assert ours == seen and len(seen) == 7


@on_two
def test_methods_and_operators_behave_as_torchs(group):
    x = counting(group, (4,), Shard(0))
    assert x.view.__name__ == "view"

    assert torch.tensor([x.sum(), x.max()]).tolist() == [10, 4]  # neither counts as a sequence

    class Other:
        def __radd__(self, _):
            return "reflected"

    for _ in range(2):
        assert x + Other() == "reflected"
        with pytest.raises(TypeError, match="view"):
            x.view("a")
    nested = []
    nested.append(nested)
    with pytest.raises(RecursionError):
        ShardedTensor.__torch_function__(torch.cat, (), ([x, nested],))
    assert ShardedTensor.__torch_function__(torch.sum, (), kwargs={"dim": 0}, args=[x]).item() == 10


@on_two
def test_the_cache_is_bounded_and_keeps_what_is_in_use(group):
    x = counting(group, (4,), Shard(0))
    for n in range(10_000):
        x * n, x.neg()
    assert 4096 <= _C.count_steps() <= 8192
    assert python_calls(x.neg) == [] and (x * 0).tolist() == [0] * 4


def test_a_function_that_meets_no_sharded_tensor_is_left_alone():
    def body(_):
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * 2

            @staticmethod
            def backward(ctx, g):
                return g - g.mean()

        def state():
            owners = Double, Double._backward_cls, *Double._backward_cls.__mro__[1:3]
            return [dict(vars(owner)) for owner in owners]

        before, x = state(), torch.ones(3, requires_grad=True)
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        anyshard.distribute(x, mesh, [Shard(0)])
        assert python_calls(lambda: Double.apply(x)) == []
        assert state() == before and vars(Double.apply(x).grad_fn) == {}
        compare(Double.apply, [torch.rand(3).double() * 0], mesh, [[Shard(0)]])
        assert vars(Double) == before[0] and type(Double.apply(x).grad_fn) is Double._backward_cls
        assert_close(cloudpickle.loads(cloudpickle.dumps(Double)).apply(x), x * 2)

    jobs.run(body, 2)


@on_two
def test_functions_that_make_write_to_or_name_a_sharded_tensor(group):
    mesh = mesh_of(group)

    class Centred(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, place, scale=None):
            return place(x.detach()) * 1 if scale is None else scale * x

        @staticmethod
        def backward(ctx, g):
            g = g - g.mean()
            return g.sum(0).expand(g.shape) + g, None, g * 2

    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.mul_(2))
            return x

        @staticmethod
        def backward(ctx, g):
            return g - g.mean()

    x = torch.rand(4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    compare(lambda x: InPlace.apply((x * 1)[1:]), [x], mesh, [[Shard(0)]])
    if torch.__version__ >= "2.13":  # before that, apply takes no keywords
        compare(lambda a, b: Centred.apply(a, None, scale=b), [x, x], mesh, [None, [Shard(0)]])

    def gradient(place):
        leaf = x.clone().requires_grad_()
        (Centred.apply(leaf, place, None) * x).sum().backward()
        return leaf.grad

    Centred.backward = staticmethod(lambda _, g: (g - g.mean(), None, None))
    assert_close(
        gradient(lambda x: anyshard.distribute(x, mesh, [Shard(0)])), gradient(torch.clone)
    )
