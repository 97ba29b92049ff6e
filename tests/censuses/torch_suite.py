"""Runs PyTorch's own distributed_test.py on the backend, and on Gloo whatever does not pass.

    make census OF=torch_suite ARGS="[name ...]"

The file picks its tests by the backend's name as it is imported. So it is imported as for Gloo, and
then told the name of the backend to use. The exit status is 1 unless the tests that pass only on
Gloo are exactly those that docs/guides/backend.md lists.
"""

import collections
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

RANKS, PATIENCE = 3, 60
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")

import torch  # noqa: E402
import torch._dynamo  # noqa: E402
from torch.testing._internal.common_distributed import TEST_SKIPS  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

import anyshard  # noqa: E402, F401


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def run_test(self, *arguments):
        assert torch.distributed.get_backend() == os.environ["BACKEND"]
        super().run_test(*arguments)


class AlsoGloo(str):
    """A backend's name that takes a test's branches for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))


def on_rank(rank, name, backend, folder, pipe):
    with open(f"{folder}/log{rank}", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    os.environ["BACKEND"] = suite.BACKEND = AlsoGloo(backend)
    Tests._run(rank, name, f"{folder}/store", pipe)


def outcome(name, backend):
    """ "passed", "skipped" or "failed", and what the ranks printed."""
    if getattr(getattr(Tests, name), "__unittest_skip__", False):
        return "skipped", ""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        for part in ("barrier", "test_dir"):
            os.mkdir(f"{folder}/{part}")
        os.environ["TEMP_DIR"], suite.INIT_METHOD = folder, f"file://{folder}/init"
        pipes = [context.Pipe() for _ in range(RANKS)]
        ranks = [
            context.Process(target=on_rank, args=(rank, name, backend, folder, pipes[rank][1]))
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + PATIENCE
        while any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
            if any(rank.exitcode for rank in ranks):
                deadline = min(deadline, time.monotonic() + 0.5)
            time.sleep(0.005)
        codes = {rank.exitcode for rank in ranks}
        for rank in ranks:
            rank.kill()
            rank.join()
        printed = "".join(path.read_text() for path in sorted(Path(folder).glob("log*")))
    if codes <= {skip.exit_code for skip in TEST_SKIPS.values()}:
        return "skipped", printed
    return "passed" if codes == {0} else "failed", printed


def main(names):
    listed = set(
        re.findall(
            r"`(test_\w+)`", (Path(__file__).parents[2] / "docs/guides/backend.md").read_text()
        )
    )
    counts, surprises = collections.Counter(), 0
    for name in names or [name for name in dir(Tests) if name.startswith("test_")]:
        result, printed = outcome(name, "anyshard")
        if result != "passed":
            on_gloo = outcome(name, "gloo")[0]
            result = "passed only on Gloo" if on_gloo == "passed" else f"{on_gloo} on Gloo too"
        counts[result] += 1
        if (result == "passed only on Gloo") != (name in listed):
            surprises += 1
            print(f"{name} {result}, which the docs do not say\n{printed[-1500:]}", flush=True)
    print(dict(counts))
    return surprises > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
