"""This build against the last release's, on whole models.

Two builds cannot share a process. So each gets ranks of its own, which sleep while the other's run.
"""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import anyshard
import llama
import long_inputs
from model import example
from timing import Contender, Row

COMMIT, RANKS, TARGET = "35a233d", 2, 1 / 1.03
ROOT = Path(__file__).resolve().parents[1]
# Where a process's memory lies can be worth a few percent, so the ranks are started several times.
LAUNCHES = 3


def _smollm2() -> tuple[torch.nn.Module, torch.Tensor]:
    model = example.load(llama.NAME, dist.init_device_mesh("cpu", (RANKS,)))
    torch.manual_seed(0)
    return model, torch.randint(model.config.vocab_size, (example.BATCH, example.LENGTH + 1))


def _tokens() -> Contender:
    model, batch = _smollm2()
    return llama.generate(model, batch[:1, : example.PROMPT])


def _resnet_step() -> Contender:
    step = long_inputs.resnet(long_inputs.SIDE, sharded=True)
    return lambda: step()[0]


# What makes each, how many of it a call does, and the rounds in a launch.
WORKS: dict[str, tuple[Callable[[], Contender], int, int]] = {
    "SmolLM2, a token of generate": (_tokens, llama.NEW_TOKENS, 8),
    "SmolLM2, a training step": (lambda: llama.step(*_smollm2(), by_hand=False), 1, 12),
    "ResNet-50, a training step": (_resnet_step, 1, 4),
}


def _serve(work: str, rank: str, store: str) -> None:
    """For each line that comes in, prints the time of one call and the norm of its result."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=RANKS)
    with contextlib.redirect_stdout(sys.stderr):
        contender = WORKS[work][0]()
    for _ in sys.stdin:
        anyshard.comm.all_reduce(torch.zeros(()))
        start = time.perf_counter()
        norm = contender().double().norm().item()
        print(json.dumps([time.perf_counter() - start, norm, anyshard.__file__]), flush=True)
    dist.destroy_process_group()


def _installed() -> Path:
    folder = ROOT / "build" / f"released-{COMMIT}"
    if not folder.exists():
        source = f"git+{ROOT.as_uri()}@{COMMIT}"
        options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder


@contextlib.contextmanager
def _ranks(work: str, folder: Path) -> Iterator[Callable[[], tuple[float, float]]]:
    """Of the anyshard in `folder`. Gives a function that runs the work once."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, work, str(rank), f"{scratch}/store"],
                    stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
                    env=os.environ | {"PYTHONPATH": str(folder)},
                )
            )
            for rank in range(RANKS)
        ]  # fmt: skip

        def once() -> tuple[float, float]:
            for each in processes:
                print(file=each.stdin, flush=True)
            replies = [json.loads(each.stdout.readline()) for each in processes if each.stdout]
            seconds, norm, file = max(replies)
            assert Path(file).is_relative_to(folder), f"it imported {file}"
            return seconds, norm

        yield once


def beside_the_release() -> Iterator[Row]:
    folders = Path(anyshard.__file__).parents[1], _installed()
    for work, (_, count, rounds) in WORKS.items():
        times = []
        for _ in range(LAUNCHES):
            with _ranks(work, folders[0]) as ours, _ranks(work, folders[1]) as theirs:
                norms = ours()[1], theirs()[1]
                assert math.isclose(*norms, rel_tol=1e-4), norms
                for _ in range(rounds // 2):
                    times.append((ours()[0], theirs()[0]))
                    times.append((theirs()[0], ours()[0])[::-1])
        own = statistics.median(each[0] for each in times) / count
        ratio = statistics.median(each[1] / each[0] for each in times)
        yield Row(work, f"the release, {COMMIT}", own, own * ratio, TARGET)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
