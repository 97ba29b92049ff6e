"""Runs PyTorch's own samples of every operation (OpInfo) on sharded operands, beside plain torch.

As a script it prints the figures and the list of docs/reference/operations.md:

    make census ARGS="[--dtensor] [--samples 6] [NAME ...]"
"""

import argparse
import collections
import functools
import math
import random
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor, placement_types
from torch.testing import assert_close

import anyshard
import jobs
import pool
from anyshard import _C, GatherWarning, NoRuleError, Shard, ViewError
from sharding import random_placements, sharded, whole
from spellings import Respelled

jobs.preload("torch.testing._internal.common_methods_invocations")

# Their values are random or not defined, so only the results' shapes and dtypes are compared.
NO_VALUES = """
    bernoulli cauchy exponential geometric log_normal multinomial normal uniform rand_like
    randint_like randn_like svd_lowrank pca_lowrank empty_like new_empty new_empty_strided
    alpha_dropout dropout dropout2d dropout3d feature_alpha_dropout rrelu fractional_max_pool2d
    fractional_max_pool3d multi_head_attention_forward resize_ resize_as_
""".split()


# A lenient call gives a value where torch raises.
KINDS = ["right", "lenient", "refused", "wrong"]


class Verdict(NamedTuple):
    kind: str  # one of KINDS
    detail: str = ""
    gathers: bool = False
    communicates_needlessly: bool = False


@functools.cache
def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if op.supported_dtypes("cpu")}


def is_small_and_dense(x):
    return x.layout == torch.strided and x.numel() <= 100_000


def samples_of(op, count, rng):
    samples = all_samples_of(op.full_name)
    chosen = rng.sample(samples, min(count, len(samples)))
    return [_C.substituted(x, list(map(pool.on_device, _C.tensors_in(x)))) for x in chosen]


def _seed_all():
    """Samples draw from each of these, and every rank must make the same ones."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)


@functools.cache
def all_samples_of(name):
    """At most 100 of them."""
    op = operations()[name]
    kinds = torch.float64, torch.int64, torch.complex128, torch.float32, torch.bool
    if (dtype := next((k for k in kinds if op.supports_dtype(k, "cpu")), None)) is None:
        return []
    _seed_all()
    gradients = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    # `op.sample_inputs` would inspect the call stack for each, which takes longer than the census.
    samples = [
        (sample.input, sample.args, sample.kwargs)
        for sample in op.sample_inputs_func(op, "cpu", dtype, requires_grad=gradients)
        if _C.tensors_in(sample.input)
    ]
    samples = [s for s in samples if all(map(is_small_and_dense, _C.tensors_in(s)))]
    return random.Random(name).sample(samples, min(100, len(samples)))


def call(function, sample, operands):
    first, args, kwargs = _C.substituted(sample, operands)
    result = function(first, *args, **kwargs)
    return list(result) if isinstance(result, tuple | list) else [result]


def gathered(y):
    y = y.full_tensor() if isinstance(y, DTensor) else whole(y)
    return y.to_dense() if isinstance(y, torch.Tensor) else y


def outcome(function, sample, place, order):
    """Gives the results, the operands afterwards, and the gradients. Also gives the collectives."""
    leaves = [
        x.detach().clone().requires_grad_(order > 0 and x.requires_grad)
        for x in _C.tensors_in(sample)
    ]
    operands = [place(x, i) for i, x in enumerate(leaves)]
    with anyshard.trace() as trace:
        results = call(function, sample, operands)
    results = [gathered(y) for y in results]
    wanted = [y for y in _C.tensors_in(results) if y.requires_grad]
    weights = [torch.linspace(0.5, 2, y.numel()).to(y).view(y.shape) for y in wanted]
    if wanted and order == 2:
        inputs = [x for x in leaves if x.requires_grad]
        found = torch.autograd.grad(wanted, inputs, weights, create_graph=True, allow_unused=True)
        found = [g.abs().square().sum() for g in found if g is not None and g.requires_grad]
        wanted, weights = wanted + found, weights + [None] * len(found)
    if wanted:
        torch.autograd.backward(wanted, weights)
    needs = [y.requires_grad for y in _C.tensors_in(results)]
    grads = [torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in leaves]
    return [results, needs, [gathered(x.detach()) for x in operands], grads], trace.calls


def expected_of(function, sample, highest=1):
    """Also how many derivatives torch has of it. None if torch refuses the sample."""
    for order in range(highest, -1, -1):
        try:
            return outcome(function, sample, lambda x, _: x.clone(), order)[0], order
        except Exception:
            continue
    return None


def error_of(function, sample, place=lambda x, _: x.clone()):
    try:
        outcome(function, sample, place, 0)
    except Exception as error:
        return error
    return None


def judge_error(function, sample, place):
    """For a sample that torch refuses. A program may catch torch's kind of error."""
    expected, actual = error_of(function, sample), error_of(function, sample, place)
    if isinstance(actual, type(expected)):
        return Verdict("right")
    kind = "wrong" if actual else "lenient"
    return Verdict(kind, f"torch raises {expected!r:.150}, and this gave {actual!r:.150}")


def assert_rounded_as_well(actual, theirs, exact, epsilon):
    """Our error against float64 is at most 8 times torch's own, or 8 roundings.

    Each rank rounds its own term of a sum, where torch rounds only the total.
    """
    is_float = lambda x: x.is_floating_point() or x.is_complex()  # noqa: E731
    ours, theirs, exact = map(_C.tensors_in, (actual, theirs, exact))
    for x, y, z in zip(ours, theirs, exact, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), f"{x.dtype} {x.shape}"
        if not is_float(y) or y.shape != z.shape:
            assert torch.equal(x, y) or torch.equal(x, z), f"{x} is not {y}"
            continue
        x, y = x.to(torch.complex128), y.to(torch.complex128)
        finite = y.isfinite() & z.isfinite()
        same = [torch.isclose(x, each.to(x), equal_nan=True) for each in (y, z)]
        assert (finite | same[0] | same[1] | z.isfinite() & x.isfinite()).all(), f"{x} is not {y}"
        if finite.any():
            error, own, size = (v[finite].abs().max().item() for v in (x - z, y - z, z))
            assert error <= 8 * max(own, epsilon / 2 * size), (
                f"the error is {error}, and torch's {own}"
            )


def judge(op, function, sample, expected, place, refusals=(NoRuleError, ViewError), close=None):
    values, order = expected
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            actual, calls = outcome(function, sample, place, order)
        except Exception as error:
            return Verdict("refused" if isinstance(error, refusals) else "wrong", repr(error)[:300])
    if op.name.rpartition(".")[2] in NO_VALUES or sample[2].get("dropout_p"):
        actual, values = ([y.to("meta") for y in _C.tensors_in(v[0])] for v in (actual, values))
        calls, close = [], None  # they have to agree on a seed
    try:
        close(actual, values) if close else assert_close(actual, values, equal_nan=True)
    except Exception as error:
        return Verdict("wrong", " ".join(str(error).split())[:300])
    return Verdict("right", "", any(w.category is GatherWarning for w in caught), bool(calls))


def pieces_would_do(op, sample, dim, ranks, results):
    """Whether the results of the input's pieces, each alone, join up to the right ones."""
    first, *others = (x.detach() for x in _C.tensors_in(sample))
    if not first.is_cpu:  # where a piece is bad input, a device would assert
        return False
    if first.shape[dim] < 2 or not results or not all(y.numel() for y in _C.tensors_in(results)):
        return False

    def join_up(parts, y):
        for d in range(y.dim()):
            if sum(part.shape[d] for part in parts) == y.shape[d]:
                joined = torch.cat(parts, d)
                if joined.shape == y.shape and torch.allclose(joined, y, equal_nan=True):
                    return True
        return False

    try:
        pieces = first.chunk(ranks, dim)
        each = [call(op, sample, [x.clone() for x in (piece, *others)]) for piece in pieces]
        return all(map(join_up, zip(*each, strict=True), results))
    except Exception:
        return False


def along_each_dim(group, name, count, dtensor=False):
    """The input is cut as `chunk` cuts it, which DTensor can express too. The rest is replicated."""
    op, mesh, verdicts = operations()[name], pool.mesh_of(group), []
    for sample in samples_of(op, count, random.Random(name)):
        expected = expected_of(op, sample)
        for dim in range(_C.tensors_in(sample)[0].dim() if expected else 0):

            def place(x, i, dim=dim):
                if not dtensor:
                    return x.clone() if i else sharded(x, mesh, [Shard(dim)])
                everywhere = DTensor.from_local(x.clone(), mesh, [placement_types.Replicate()])
                return (
                    everywhere if i else everywhere.redistribute(mesh, [placement_types.Shard(dim)])
                )

            found = judge(op, op, sample, expected, place, *[Exception] * dtensor)
            needless = found.communicates_needlessly and pieces_would_do(
                op, sample, dim, group.size(), expected[0][0]
            )
            where = f"dim {dim} of {summary(sample)}: {found.detail}"
            verdicts.append(found._replace(detail=where, communicates_needlessly=needless))
    return verdicts


def _extent(shape):
    """The number of elements, if no dimension were empty."""
    return math.prod(max(length, 1) for length in shape)


def in_any_layouts(group, name, count, seed=0, order=1):
    """Every operand gets a layout at random, or stays plain. The form in place runs too."""
    op, mesh, rng, verdicts = (
        operations()[name],
        pool.mesh_of(group),
        random.Random(f"{name}{seed}"),
        [],
    )
    for sample in samples_of(op, count, rng):
        for function in filter(None, (op, op.inplace_variant)):
            if (expected := expected_of(function, sample, order)) is None:
                continue
            shapes = [x.shape for x in _C.tensors_in(sample)]
            if function is not op and _extent(expected[0][2][0].shape) > _extent(shapes[0]):
                continue  # torch lets a few of them grow their operand
            chosen = [random_placements(rng, shape, mesh) for shape in shapes]
            if len(shapes) > 1 and rng.random() < 0.5:
                chosen[rng.randrange(len(shapes))] = None

            def place(x, i, chosen=chosen):
                return (
                    x.clone() if chosen[i] is None else sharded(x, mesh, chosen[i], False).clone()
                )

            found = judge(op, function, sample, expected, place)
            form = "" if function is op else "in place, "
            where = f"{form}{chosen} of {summary(sample)}: {found.detail}"
            verdicts.append(found._replace(detail=where, communicates_needlessly=False))
    return verdicts


def judge_each_dim(op, function, sample, expected, shard, note=""):
    """`shard(x, [Shard(dim)])` places the first operand, and the others stay plain."""
    for dim in range(_C.tensors_in(sample)[0].dim()):

        def place(x, i, dim=dim):
            return x.clone() if i else shard(x, [Shard(dim)])

        found = judge(op, function, sample, expected, place)
        where = f"{note}dim {dim} of {summary(sample)}: {found.detail}"
        yield found._replace(detail=where, communicates_needlessly=False)


def by_name(group, name, count):
    """With the arguments under torch's names and under NumPy's, as a function and as a method."""
    op, mesh, rng, verdicts = operations()[name], pool.mesh_of(group), random.Random(name), []
    for sample in samples_of(op, count, rng):
        for function in filter(None, (op, op.method_variant)):
            for mode in (Respelled(numpy=False), Respelled(numpy=True)):

                def respelled(*args, function=function, mode=mode, **kwargs):
                    with mode:
                        return function(*args, **kwargs)

                if (expected := expected_of(respelled, sample)) and mode.count:
                    verdicts += judge_each_dim(
                        op,
                        respelled,
                        sample,
                        expected,
                        lambda x, cuts: sharded(x, mesh, cuts),
                        f"{mode.renamed}, ",
                    )
    return verdicts


def with_the_result_written(group, name, count):
    """Backward works after a write to the result, wherever torch's does."""
    op, mesh, rng, verdicts = operations()[name], pool.mesh_of(group), random.Random(name), []

    def then_written(*args, **kwargs):
        results = op(*args, **kwargs)
        for y in _C.tensors_in(results):
            if y.requires_grad and not any(y is x for x in _C.tensors_in(args)):
                y.mul_(2)
        return results

    for sample in samples_of(op, count, rng):
        expected = expected_of(then_written, sample)
        if not expected or not expected[1] or not any(expected[0][1]):
            continue
        results = call(op, sample, [x.clone() for x in _C.tensors_in(sample)])
        if any(y._is_view() for y in _C.tensors_in(results)):
            continue  # ours may be a copy, which takes no write
        verdicts += judge_each_dim(
            op, then_written, sample, expected, lambda x, cuts: sharded(x, mesh, cuts).clone()
        )
    return verdicts


def after_a_write(group, name, count):
    """A result follows a later write to the input exactly if torch's does."""
    op, mesh, rng, verdicts = operations()[name], pool.mesh_of(group), random.Random(name), []

    def then_written(*args, **kwargs):
        results = op(*args, **kwargs)
        _C.tensors_in(args)[0].zero_()
        return results

    for sample in samples_of(op, count, rng):
        if expected := expected_of(then_written, sample, 0):
            chosen = random_placements(rng, _C.tensors_in(sample)[0].shape, mesh)

            def place(x, i, chosen=chosen):
                return x.clone() if i else sharded(x, mesh, chosen, False)

            found = judge(op, then_written, sample, expected, place)
            verdicts.append(found._replace(detail=f"{chosen} of {summary(sample)}: {found.detail}"))
    return verdicts


def at_special_values(group, name, count):
    """With ties and zeros, where a function's gradient is a matter of convention."""
    op, mesh, verdicts = operations()[name], pool.mesh_of(group), []
    for sample in samples_of(op, count, random.Random(name)):
        given = _C.tensors_in(sample)
        sample = _C.substituted(
            sample, [(x / 6).round() if x.is_floating_point() else x for x in given]
        )
        if expected := expected_of(op, sample):
            verdicts += judge_each_dim(
                op, op, sample, expected, lambda x, cuts: sharded(x, mesh, cuts)
            )
    return verdicts


def on_bad_input(group, name, count):
    """Where torch raises, so does every rank."""
    op, mesh, verdicts = operations()[name], pool.mesh_of(group), []
    _seed_all()
    for error in list(op.error_inputs_func(op, "cpu") if op.error_inputs_func else ())[:count]:
        sample = error.sample_input.input, error.sample_input.args, error.sample_input.kwargs
        given = _C.tensors_in(sample)
        if not given or not all(map(is_small_and_dense, given)) or not error_of(op, sample):
            continue
        for dim in range(given[0].dim() * (given[0].dim() <= 64)):

            def place(x, i, dim=dim):  # some samples are unfilled, and so differ between ranks
                return x.clone() if i else anyshard.distribute(x, mesh, [Shard(dim)])

            found = judge_error(op, sample, place)
            verdicts.append(
                found._replace(detail=f"dim {dim} of {summary(sample)}: {found.detail}")
            )
    return verdicts


def with_dtype(sample, dtype):
    given = [x.detach() for x in _C.tensors_in(sample)]
    return _C.substituted(sample, [x.to(dtype) if x.is_floating_point() else x for x in given])


def in_another_dtype(group, name, count, dtype, autocast=False):
    """The sample's floats get this dtype. Where torch then raises, so does every rank."""
    op, mesh, verdicts = operations()[name], pool.mesh_of(group), []
    function = torch.autocast(pool.device(), torch.bfloat16, autocast)(op)
    half = torch.bfloat16 if autocast else dtype if dtype in (torch.half, torch.bfloat16) else None
    for sample in samples_of(op, count, random.Random(name)):
        sample, close = with_dtype(sample, dtype), None
        expected = expected_of(function, sample, 0)
        if expected and half:
            exact = (expected_of(op, with_dtype(sample, torch.float64), 0) or expected)[0]
            epsilon = torch.finfo(half).eps
            close = functools.partial(assert_rounded_as_well, exact=exact, epsilon=epsilon)
        for dim in range(_C.tensors_in(sample)[0].dim()):

            def place(x, i, dim=dim):
                return x.clone() if i else sharded(x, mesh, [Shard(dim)])

            if expected:
                found = judge(op, function, sample, expected, place, close=close)
            else:
                found = judge_error(function, sample, place)
            where = f"dim {dim} of {summary(sample)}: {found.detail}"
            verdicts.append(found._replace(detail=where, communicates_needlessly=False))
    return verdicts


def summary(sample):
    shapes = [f"<{list(x.shape)}>" for x in _C.tensors_in(sample)]
    return repr(_C.substituted(sample, shapes))[:200]


def _quietly(group, check, **options):
    with warnings.catch_warnings(action="ignore"):
        return check(group, **options)


def take(check, ranks, transport, names, **options):
    """The verdicts on each operation that has samples, as all the ranks found them."""
    found = {}
    for name in names:
        try:
            each = pool.run(_quietly, ranks, transport, check=check, name=name, **options)
        except (AssertionError, EOFError, ConnectionError) as error:  # a hang or a crash
            each = [[Verdict("wrong", repr(error)[-300:])]]
        if each[0]:
            kinds = {tuple(verdict.kind for verdict in theirs) for theirs in each}
            found[name] = each[0] + [Verdict("wrong", "the ranks disagree")] * (len(kinds) > 1)
    return found


def names_of_operations():
    return pool.run(lambda _: list(operations()), 1, "shm")[0]


def worst(verdicts):
    return max((verdict.kind for verdict in verdicts), key=KINDS.index)


def needless(found):
    return [name for name, each in found.items() if any(v.communicates_needlessly for v in each)]


def that_gather(found):
    """The public ones, without the names of their variants."""
    names = {operation_of(name) for name, each in found.items() if any(v.gathers for v in each)}
    return sorted(name for name in names if not name.startswith(("_", "torch.", "native_")))


def operation_of(name):
    words = name.replace("nn.functional.", "F.").split(".")
    return ".".join(words[: 1 + (words[0] in ("F", "fft", "linalg", "masked", "special", "torch"))])


def main(*more_checks):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="of OpInfo's operations; all if none is given")
    parser.add_argument("--samples", type=int, default=6, help="of each operation")
    parser.add_argument("--dtensor", action="store_true", help="take DTensor's census instead")
    parser.add_argument("--layouts", type=int, metavar="RANKS", help="place all operands at random")
    parser.add_argument("--seed", type=int, default=0, help="of those layouts")
    parser.add_argument("--order", type=int, default=1, help="of the derivatives, in those layouts")
    parser.add_argument("--dtype", help="give the samples' floats this one, such as int64")
    parser.add_argument("--autocast", action="store_true", help="with that dtype")
    others = by_name, on_bad_input, after_a_write, with_the_result_written, at_special_values
    checks = {f.__name__: f for f in (*others, *more_checks)}
    parser.add_argument("--check", choices=checks, help="take this census instead")
    parser.add_argument("--transport", default="shm", help="as in pool.py, such as gpu")
    args = parser.parse_args()
    names = args.names or names_of_operations()
    if args.check:
        found = take(checks[args.check], 3, args.transport, names, count=args.samples)
    elif args.dtype:
        options = {"dtype": getattr(torch, args.dtype), "autocast": args.autocast}
        found = take(in_another_dtype, 3, args.transport, names, count=args.samples, **options)
    elif args.layouts:
        found = take(
            in_any_layouts,
            args.layouts,
            args.transport,
            names,
            count=args.samples,
            seed=args.seed,
            order=args.order,
        )
    else:
        found = take(
            along_each_dim, 3, args.transport, names, count=args.samples, dtensor=args.dtensor
        )
    for name, verdicts in found.items():
        faults = [v for v in verdicts if v.kind != "right" or v.communicates_needlessly]
        for v in faults[:2]:
            print(f"{name}: {'communicates' if v.kind == 'right' else v.kind} on {v.detail}")
    print(f"{len(found)} operations:", dict(collections.Counter(map(worst, found.values()))))
    print(len(needless(found)), "communicate where the pieces alone would do:", *needless(found))
    print("These gather:", *that_gather(found))


if __name__ == "__main__":
    import census  # the ranks find its functions by this name
    import census_of_tracing as more

    census.main(
        more.when_traced, more.by_overloads, more.when_compiled, more.when_compiled_in_any_layouts,
        more.when_compiled_by_inductor,
    )  # fmt: skip
