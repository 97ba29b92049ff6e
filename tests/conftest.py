import contextlib
import gc
import io
import os
import subprocess

import hypothesis
import pytest
import torch

import anyshard
import gpus
import jobs
import tiers
from anyshard import _C

# Inductor would spend most of its time on vector headers, and on finding out which ones work.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report to the hub

hypothesis.settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("EXAMPLES", 12)),
    derandomize=True,
    deadline=None,
    database=None,
    # No shrinking: each failure on ranks costs a new pool.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-ranks", action="store_true", help="only the tests that start no process")


@pytest.fixture(autouse=True)
def _without_ranks(request, monkeypatch):
    """For the tests that are not marked `ranks`, and turn out to start some."""
    if request.config.option.no_ranks:
        for owner, name in ((jobs, "started"), (subprocess, "Popen")):
            monkeypatch.setattr(owner, name, lambda *_, **__: pytest.skip("starts processes"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in tiers.long_among(items):
        item.add_marker(pytest.mark.long)


def pytest_collection_finish():
    gc.freeze()  # else each collection walks all that the test files imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpus.COUNT:
        pytest.skip("needs a GPU, or STAND_IN=1")
    if item.get_closest_marker("cuda") and not torch.cuda.device_count():
        pytest.skip("needs CUDA itself")


@pytest.fixture
def forked_spawn(monkeypatch):
    """Has `anyshard.spawn` fork its ranks, which spares each of them seconds of imports."""

    def spawn(fn, ranks, *args):
        def body(_):
            with contextlib.redirect_stdout(io.StringIO()) as output:
                return fn(*args), output.getvalue()

        results, outputs = zip(*jobs.run(body, ranks), strict=True)
        print(*outputs, sep="", end="")
        return list(results)

    monkeypatch.setattr(anyshard, "spawn", spawn)


@pytest.fixture(params=["native", "aten"])
def kernels(request):
    """Runs a test on the CPU kernels, then on the ATen forms that other devices use."""
    _C.force_aten_kernels(request.param == "aten")
    yield request.param
    _C.force_aten_kernels(False)


@pytest.fixture(params=["cpu", pytest.param(gpus.TYPE, marks=pytest.mark.gpu, id="gpu")])
def device(request):
    """Makes the test's new tensors on the CPU, then on a GPU."""
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param
