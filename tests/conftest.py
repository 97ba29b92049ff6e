import os

import hypothesis
import pytest
import torch

from anyshard import _C

hypothesis.settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("EXAMPLES", 40)),
    derandomize=True,
    deadline=None,
    database=None,
    # No shrinking: each failure on ranks costs a new pool.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.device_count():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["native", "aten"])
def kernels(request):
    """Runs a test on the CPU kernels, then on the ATen forms that other devices use."""
    _C.force_aten_kernels(request.param == "aten")
    yield request.param
    _C.force_aten_kernels(False)
