"""The checks of census.py that go below torch's Python functions: make_fx, `anyshard.compile`, and
ATen's overloads."""

import random
import re
from functools import partial

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import anyshard
import census
import pool
from anyshard import _C, NoRuleError, Shard, ViewError
from sharding import random_placements, sharded


def changed(x, rolls):
    """Other values that are most often still valid: scaled floats, and integers in another order."""
    if x.is_floating_point() or x.is_complex():
        return (x.detach() * 0.75).requires_grad_(x.requires_grad)
    return x.flatten().roll(1).view(x.shape) if rolls else x


def traced_on(stale, op, place):
    """`op` as the graph that make_fx records from the values `stale`."""

    def run(*args, **kwargs):
        def flat(*operands):
            given, named = _C.substituted((args, kwargs), list(operands))
            return op(*given, **named)

        fresh = _C.tensors_in((args, kwargs))
        pairs = enumerate(zip(stale, fresh, strict=True))
        old = [place(x.detach().requires_grad_(y.requires_grad), i) for i, (x, y) in pairs]
        return make_fx(flat)(*old)(*fresh)

    return run


def stale_values(op, sample, expected):
    """Values from which torch's own graph is right on the sample, or None if it has no such graph."""
    for rolls in (True, False):
        stale = [changed(x, rolls) for x in _C.tensors_in(sample)]
        function = traced_on(stale, op, lambda x, _: x.clone())
        try:
            found = census.outcome(function, sample, lambda x, _: x.clone(), expected[1])[0]
            assert_close(found, expected[0], equal_nan=True)
        except Exception:
            continue
        return stale
    return None


def when_traced(group, name, count):
    """A graph that was recorded on other values gives the right results and gradients."""
    op, mesh, verdicts = census.operations()[name], pool.mesh_of(group), []
    for sample in census.samples_of(op, count, random.Random(name)):
        expected = census.expected_of(op, sample)
        if not expected or (stale := stale_values(op, sample, expected)) is None:
            continue
        for dim in range(_C.tensors_in(sample)[0].dim()):

            def place(x, i, dim=dim):
                return x.clone() if i else sharded(x, mesh, [Shard(dim)])

            found = census.judge(op, traced_on(stale, op, place), sample, expected, place)
            where = f"dim {dim} of {census.summary(sample)}: {found.detail}"
            verdicts.append(found._replace(detail=where, communicates_needlessly=False))
    return verdicts


def compiled_on(stale, op, compiler, place=lambda x, _: x.clone()):
    """`op` as the full graph that `compiler` makes at a first call, on the values `stale`."""

    def run(*args, **kwargs):
        torch.compiler.reset()
        function = compiler(lambda args, kwargs: op(*args, **kwargs), fullgraph=True)
        fresh = _C.tensors_in((args, kwargs))
        pairs = enumerate(zip(stale, fresh, strict=True))
        old = [place(x.detach().requires_grad_(y.requires_grad), i) for i, (x, y) in pairs]
        function(*_C.substituted((args, kwargs), old))
        with torch.compiler.set_stance("fail_on_recompile"):
            return function(args, kwargs)

    return run


def when_compiled(group, name, count, backend="aot_eager", seed=None):
    """What torch compiles as a full graph is right on other values. With a `seed`, all operands get
    layouts at random. A sample counts as refused only if it is right with graph breaks."""
    op, mesh, verdicts = census.operations()[name], pool.mesh_of(group), []
    rng = random.Random(name if seed is None else f"{name}{seed}")
    ours, theirs = (partial(each, backend=backend) for each in (anyshard.compile, torch.compile))
    function = op.op
    for sample in census.samples_of(op, count, rng):
        given = _C.tensors_in(sample)
        if not (expected := census.expected_of(op, sample)):
            continue
        stale = [changed(x, rolls=False) for x in given]
        if (
            census.judge(
                op, compiled_on(stale, function, theirs), sample, expected, lambda x, _: x.clone()
            ).kind
            != "right"
        ):
            continue
        layouts = [[[Shard(dim)]] + [None] * len(given) for dim in range(given[0].dim())]
        if seed is not None:
            layouts = [[random_placements(rng, x.shape, mesh) for x in given]]
        for layout in layouts:

            def place(x, i, layout=layout):
                return sharded(x, mesh, layout[i], terms=False) if layout[i] else x.clone()

            refusals = torch._dynamo.exc.Unsupported, NoRuleError, ViewError
            found = census.judge(
                op, compiled_on(stale, function, ours, place), sample, expected, place, refusals
            )
            if found.kind == "refused":
                torch.compiler.reset()
                with_breaks = census.judge(
                    op, ours(lambda *a, **k: function(*a, **k)), sample, expected, place
                )
                found = with_breaks if with_breaks.kind == "wrong" else found
            where = f"{layout[: len(given)]} of {census.summary(sample)}: {found.detail}"
            verdicts.append(found._replace(detail=where, communicates_needlessly=False))
    return verdicts


def when_compiled_by_inductor(group, name, count):
    return when_compiled(group, name, count, "inductor", seed=0)


def when_compiled_in_any_layouts(group, name, count):
    return when_compiled(group, name, count, seed=0)


class FirstCalls(TorchDispatchMode):
    """Keeps the first call of each overload that has tensors and draws no random numbers."""

    def __init__(self):
        super().__init__()
        self.samples = {}

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        sample = args[:1], args[1:], kwargs or {}
        given = _C.tensors_in(sample)
        is_random = torch.Tag.nondeterministic_seeded in overload.tags
        if _C.tensors_in(args[:1]) and all(map(census.is_small_and_dense, given)) and not is_random:
            copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in given]
            first, *rest = _C.substituted(sample, copies)
            self.samples.setdefault(overload, (*first, *rest))
        return overload(*args, **(kwargs or {}))


def by_overloads(group, name, count):
    """Each overload of ATen that the operation calls, called by itself on a sharded operand."""
    op, mesh, verdicts = census.operations()[name], pool.mesh_of(group), []
    for sample in census.samples_of(op, count, random.Random(name)):
        if census.error_of(op, sample):
            continue
        operands = [x.clone() for x in _C.tensors_in(sample)]
        with FirstCalls() as calls:
            census.call(op, sample, operands)
        for overload, arguments in calls.samples.items():
            # Rounding differs in lower precision, and these leave some results unfilled.
            is_rough = any(
                x.is_floating_point() and x.itemsize < 8 for x in _C.tensors_in(arguments)
            )
            if is_rough or re.search("empty|ctc", str(overload)):
                continue
            if expected := census.expected_of(overload, arguments):
                verdicts += census.judge_each_dim(
                    op, overload, arguments, expected,
                    lambda x, cuts: sharded(x, mesh, cuts).clone(), f"{overload}, ",
                )  # fmt: skip
    return verdicts
