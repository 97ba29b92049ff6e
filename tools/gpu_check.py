"""Builds anyshard for the GPU that is present, then tests and times it there, within ten minutes.

It fetches nothing, and uses the torch of the Python that runs it.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
MODULES = (
    "torch cloudpickle hypothesis numpy pip pytest pytest_timeout rich setuptools transformers"
)
PROGRAMS = "cmake ninja nvcc"

# In seconds from the start. The benchmarks come last, because they need the GPU to themselves.
TESTS_END, ALL_ENDS = 440, 580

# The files in tests/ that have tests marked `gpu`, with the most basic first in each stage.
ONE_PROCESS = {"kernels and devices": "kernels packed ops devices"}
OVER_NCCL = {
    "collectives": "comm backend_route pairs vocab deferred_checks head kl_div nests cuda_graphs",
    "first calls": "first_calls",  # each of which starts its own ranks
    "models": "training model_files models_on_gpus peft",
    "quantized and served": "quantized batching serve",
    "fully sharded": "fully_shard accumulate parallel compiled_layers",
    "compiled": "graphs compiled_models lengths ranks_that_differ",
    "halos and the ring": "windows sequence",
}
# Ranks that share a GPU take turns on it, and each of NCCL's kernels spins through a turn. So these,
# which make very many small calls, go over NCCL only where each rank has a GPU.
SMALL_CALLS = {
    "ShardedTensor": "late_verdicts origins precision saving checkpoint gathering sampling "
    "vocab_sharded rules packed_layouts algorithms programs make_fx opinfo"
}
SANITIZERS = "memcheck", "racecheck", "synccheck"
PATIENCE = 60  # seconds for one test on ranks, their start included


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    log: str

    @property
    def summary(self) -> str:
        last_line = self.log.strip().rpartition("\n")[2]
        return f"{self.name:36} {self.verdict:12} {self.seconds:4.0f} s  {last_line[:90]}"


class Check:
    def __init__(self, scratch: Path, output: Path, *, rehearses: bool) -> None:
        self.start, self.output, self.rehearses = time.monotonic(), output, rehearses
        self.site, self.failures = scratch / "site", output / "failures.txt"
        self.outcomes: list[Outcome] = []

    def run(self, name: str, command: list[str], until: float, **environment: str) -> Outcome:
        began = time.monotonic()
        limit = None if self.rehearses else max(self.start + until - began, 0)
        path = os.pathsep.join(map(str, (self.site, ROOT / "tests" / "support")))
        env = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **environment}
        env["STAND_IN"] = str(int(self.rehearses))
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
            )
            try:
                verdict = "FAILED" if process.wait(limit) else "passed"
            except subprocess.TimeoutExpired:
                verdict = "OUT OF TIME"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its ranks too
            log.seek(0)
            return Outcome(name, verdict, time.monotonic() - began, log.read())

    def record(self, outcome: Outcome) -> bool:
        self.outcomes.append(outcome)
        print(outcome.summary, flush=True)
        with (self.output / "log.txt").open("a") as log:
            log.write(f"\n### {outcome.name}: {outcome.verdict}\n\n{outcome.log}")
        return outcome.verdict == "passed"

    def build(self, capability: str) -> bool:
        install = "-m pip install --no-build-isolation --no-deps --no-index --no-cache-dir --target"
        command = [sys.executable, *install.split(), str(self.site), "."]
        cmake = (
            f"-DANYSHARD_CUDA=ON -DCMAKE_CUDA_FLAGS=-lineinfo {os.environ.get('CMAKE_ARGS', '')}"
        )
        options = {"TORCH_CUDA_ARCH_LIST": capability, "CMAKE_ARGS": cmake}
        return self.record(self.run(f"build for {capability}", command, TESTS_END, **options))

    def test(self, name: str, files: str, before: str = "", **environment: str) -> None:
        command = [*before.split(), sys.executable, "-m", "pytest", "-m", "gpu and not long"]
        command += "-v -p no:cacheprovider -p early_reports --continue-on-collection-errors".split()
        command += ["--tb=short", f"--timeout={3 * PATIENCE}", f"--failures-to={self.failures}"]
        command += [str(next(ROOT.glob(f"tests/**/test_{x}.py"))) for x in files.split()]
        outcome = self.run(name, command, TESTS_END, PATIENCE=str(PATIENCE), **environment)
        if outcome.verdict == "passed" and " PASSED" not in outcome.log:
            outcome = outcome._replace(verdict="NONE RAN")
        self.record(outcome)

    def sanitize(self, tool: str) -> None:
        # Importing torch takes longer than the sanitizer would wait. Without its cache, each tensor
        # is an allocation, so that a stray access lands outside one.
        sanitizer = f"compute-sanitizer --tool {tool} --kernel-name kns=anyshard --error-exitcode 1"
        sanitizer += " --launch-timeout 0 --report-api-errors no"
        self.test(tool, "kernels packed", sanitizer, PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    def nccl_works(self) -> bool:
        probe = self.run("NCCL alone", [sys.executable, "tests/support/nccl_probe.py"], TESTS_END)
        return self.record(
            probe if probe.verdict == "passed" else probe._replace(verdict="unavailable")
        )

    def on_ranks(self, what: str, files: str, may_use_nccl: Callable[[], bool]) -> None:
        backend = "NCCL" if may_use_nccl() else "Gloo"
        label = "the stand-in" if self.rehearses else backend
        self.test(f"{what} over {label}", files, TEST_GPU_BACKEND=backend.lower())

    def tests(self, gpus: int, is_wanted: Callable[[str], bool]) -> None:
        with ThreadPoolExecutor(1 if self.rehearses else 16) as threads:
            has_nccl = threads.submit(self.nccl_works).result
            has_own = has_nccl if gpus >= 5 or self.rehearses else lambda: False
            stages: dict[str, Callable[[], None]] = {
                **{name: partial(self.test, name, files) for name, files in ONE_PROCESS.items()},
                **{
                    name: partial(self.on_ranks, name, x, has_nccl) for name, x in OVER_NCCL.items()
                },
                **{
                    name: partial(self.on_ranks, name, x, has_own)
                    for name, x in SMALL_CALLS.items()
                },
                **{name: partial(self.sanitize, name) for name in SANITIZERS if not self.rehearses},
            }
            running = [threads.submit(stage) for name, stage in stages.items() if is_wanted(name)]
        for stage in running:
            stage.result()

    def benchmarks(self) -> None:
        suite = "gpu-rehearsal" if self.rehearses else "gpu"
        command = [sys.executable, "benchmarks/run.py", suite, "--json", f"{self.output}/gpu.json"]
        outcome = self.run("benchmarks", command, ALL_ENDS)
        print(outcome.log)
        self.record(outcome)


def _require(modules: str, programs: str) -> None:
    missing = [name for name in modules.split() if importlib.util.find_spec(name) is None]
    missing += [name for name in programs.split() if shutil.which(name) is None]
    if missing:
        raise SystemExit(
            f"gpu-check installs nothing, and {sys.executable} lacks: {', '.join(missing)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument(
        "--rehearse", action="store_true",
        help="without a GPU: build for an H100, and run the stages on the stand-in, one at a time",
    )  # fmt: skip
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="the stages whose names match"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(Path(scratch), args.output.resolve(), rehearses=args.rehearse)
        cuda_bin = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        folders = Path(sys.executable).parent, os.environ["PATH"], cuda_bin
        os.environ["PATH"] = os.pathsep.join(map(str, folders))
        _require(MODULES, PROGRAMS if args.rehearse else f"{PROGRAMS} compute-sanitizer")
        import torch

        if args.rehearse:
            device, capability = "no GPU (a rehearsal)", "9.0"
        elif torch.cuda.is_available():
            device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
            capability = "{}.{}".format(*torch.cuda.get_device_capability())
        else:
            raise SystemExit(f"torch {torch.__version__} sees no GPU. ARGS=--rehearse needs none.")
        heading = f"{device}, torch {torch.__version__}, Python {sys.version.split()[0]}"
        print(heading, flush=True)
        check.output.mkdir(parents=True, exist_ok=True)
        (check.output / "log.txt").write_text(heading + "\n")
        check.failures.write_text("")
        if check.build(capability):
            check.tests(torch.cuda.device_count(), lambda name: bool(re.search(args.only, name)))
            if re.search(args.only, "benchmarks"):
                check.benchmarks()
    print(f"\n{heading}", *(outcome.summary for outcome in check.outcomes), sep="\n")
    print(f"{time.monotonic() - check.start:.0f} s in all.")
    print(f"The log is {check.output / 'log.txt'}, and the tracebacks are in {check.failures}.")
    sys.exit(any(each.verdict not in ("passed", "unavailable") for each in check.outcomes))


if __name__ == "__main__":
    main()
