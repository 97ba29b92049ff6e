"""PyTorch's own samples for every operation with a rule: the right value, or NoRuleError.

Each operation gets a spread of its samples. SAMPLES=1000 runs them all.
"""

import functools
import os
import random
import warnings

import pytest
import torch
from torch.testing import assert_close

import pool
from anyshard import NoRuleError, ViewError
from anyshard._sharded.fallback import map_tensors
from anyshard._sharded.registry import NAMES
from sharding import random_placements, sharded, whole

SAMPLES = int(os.environ.get("SAMPLES", 12))
UNCHECKED = {"empty_like", "new_empty"}  # their values are not defined


@functools.cache
def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def outcome(op, sample, place, gradients):
    leaves = []

    def operand(x):
        leaves.append(x.detach().clone().requires_grad_(gradients and x.requires_grad))
        return place(leaves[-1])

    first, args, kwargs = map_tensors([sample.input, sample.args, sample.kwargs], operand)
    results = whole(op(first, *args, **kwargs))
    results = results if isinstance(results, list) else [results]
    wanted = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    weights = [torch.linspace(0.5, 2, y.numel()).to(y.dtype).view(y.shape) for y in wanted]
    if wanted:
        torch.autograd.backward(wanted, weights)
    return results, [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]


def check(group, names):
    mesh, failures, matched = pool.mesh_of(group), [], 0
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
        for sample in rng.sample(samples, min(SAMPLES, len(samples))):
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
                    matched += 1
                except NoRuleError:
                    pass
                except Exception as error:
                    if not (
                        isinstance(error, ViewError) and name in ("view", "view_as", "unflatten")
                    ):
                        failures.append(
                            f"{op.full_name} {sample.summary()} {chosen}: {error!r}"[:600]
                        )
    assert not failures, "\n".join(failures)
    assert matched > 0


@pytest.mark.parametrize("kind", sorted(set(NAMES) - {"random"}))
@pytest.mark.parametrize("ranks", [2, 4])
def test_samples(ranks, kind):
    names = {
        name.removeprefix("F.").removeprefix("Tensor.").removeprefix("torch.")
        for name in NAMES[kind]
    }
    pool.run(check, ranks, "shm", names=names)
