"""PyTorch's own samples for every operation with a rule: the right value, or a listed refusal.

Each operation gets a spread of its samples. SAMPLES=1000 runs them all.
"""

import collections
import functools
import os
import random
import re
import warnings

import pytest
import torch
from torch.testing import assert_close

import jobs
import pool
from anyshard import _C, NoRuleError, ViewError
from operations_page import listed_names
from sharding import random_placements, sharded, whole

SAMPLES = int(os.environ.get("SAMPLES", 6))
NAMES = {kind.__name__.rpartition(".")[2]: names for kind, names in listed_names().items()}
UNCHECKED = {"empty_like", "new_empty"}  # their values are not defined
jobs.preload("torch.testing._internal.common_methods_invocations")

# How many samples of each operation are refused, on 2 ranks and on 2 x 2, and words of the reason.
# The counts are those of torch 2.13 with the usual SAMPLES. Otherwise only the reasons are checked.
REFUSED = {
    "tensor_split": (2, 2, "sizes in a ShardedTensor"),
    "gather": (1, 1, "an empty index of another number of dimensions"),
    "scatter_add": (0, 1, "for a scalar"),
    "norm": (2, 2, "the nuclear norm"),
    "linalg.norm": (2, 2, "matrix norms"),
    "unflatten": (2, 1, "without moving data"),
}
COUNTED = SAMPLES == 6 and torch.__version__.startswith("2.13.")


@functools.cache
def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def outcome(op, sample, place, gradients):
    leaves = []

    def operand(x):
        leaves.append(x.detach().clone().requires_grad_(gradients and x.requires_grad))
        return place(leaves[-1])

    given = sample.input, sample.args, sample.kwargs
    first, args, kwargs = _C.substituted(given, [operand(x) for x in _C.tensors_in(given)])
    results = whole(op(first, *args, **kwargs))
    results = results if isinstance(results, list) else [results]
    wanted = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    weights = [torch.linspace(0.5, 2, y.numel()).to(y.dtype).view(y.shape) for y in wanted]
    if wanted:
        torch.autograd.backward(wanted, weights)
    needs = [getattr(y, "requires_grad", False) for y in results]
    return results, needs, [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]


def check(group, names, count):
    """Gives the reasons for which each operation that ran was refused, and None for each match."""
    mesh, failures, verdicts = pool.mesh_of(group), [], collections.defaultdict(list)
    for op in operations():
        name = op.name.replace("nn.functional.", "")
        if name not in names or name in UNCHECKED:
            continue
        dtype = torch.float64 if op.supports_dtype(torch.float64, "cpu") else torch.int64
        if not op.supports_dtype(dtype, "cpu"):
            dtype = (
                torch.complex128 if op.supports_dtype(torch.complex128, "cpu") else torch.float32
            )
        gradients = op.supports_autograd and dtype.is_floating_point
        samples, rng = (
            list(op.sample_inputs("cpu", dtype, requires_grad=gradients)),
            random.Random(name),
        )
        for sample in rng.sample(samples, min(count, len(samples))):
            if sample.kwargs.get("dropout_p"):
                continue
            chosen = []

            def place(x, rng=rng, chosen=chosen):
                chosen.append(random_placements(rng, x.shape, mesh))
                return sharded(x, mesh, chosen[-1], terms=False)

            with warnings.catch_warnings(action="ignore"):
                expected = outcome(op, sample, torch.clone, gradients)
                try:
                    actual = outcome(op, sample, place, gradients)
                    assert_close(actual, expected, equal_nan=True)
                    verdicts[name].append(None)
                except (NoRuleError, ViewError) as error:
                    verdicts[name].append(str(error))
                except Exception as error:
                    failures.append(f"{op.full_name} {sample.summary()} {chosen}: {error!r}"[:600])
    assert not failures, "\n".join(failures)
    return verdicts


@pytest.mark.parametrize("kind", sorted(set(NAMES) - {"random", "vocabulary"}))
@pytest.mark.parametrize("ranks", [2, 4])
def test_samples(ranks, kind):
    names = {
        name.removeprefix("F.").removeprefix("Tensor.").removeprefix("torch.")
        for name in NAMES[kind]
    }
    count = SAMPLES // 3 if kind == "pointwise" else SAMPLES  # they are many, and have one rule
    verdicts, *others = pool.run(check, ranks, "shm", names=names, count=count)
    assert verdicts and all(theirs == verdicts for theirs in others)
    wrong = {}
    for name, reasons in verdicts.items():
        *counts, words = REFUSED.get(name, (0, 0, "nothing of it is refused"))
        refusals = [reason for reason in reasons if reason is not None]
        miscounted = COUNTED and len(refusals) != counts[ranks == 4]
        if miscounted or not all(re.search(words, reason) for reason in refusals):
            wrong[name] = len(refusals), len(reasons), {reason[:110] for reason in refusals}
    assert not wrong, "\n".join(f"{name}: {found}" for name, found in wrong.items())
