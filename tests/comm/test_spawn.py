import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard import comm


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def test_results_come_back_in_rank_order():
    def body(x):
        rank = dist.get_rank()
        assert torch.backends.cudnn.enabled  # a module of a class of its own
        return rank, comm.all_gather(x[: rank + 1]), torch.get_num_threads()

    x = torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn)
    results = anyshard.spawn(body, 2, x)
    assert [(rank, y.float().tolist()) for rank, y, _ in results] == [
        (0, [1, 1, 2]),
        (1, [1, 1, 2]),
    ]
    assert results[0][2] <= max(1, len(os.sched_getaffinity(0)) // 2)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", r"(?s)rank 1 of 2 failed.*in body.*KeyError: 'oops'"),
        ("dies", "rank 1 .*SIGKILL"),
    ],
)
def test_a_failure_names_the_rank_that_caused_it(how, message):
    def body():
        comm.transport()
        if dist.get_rank() == 1:
            if how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("oops")
        comm.all_reduce(torch.ones(1))

    with pytest.raises(RuntimeError, match=message):
        anyshard.spawn(body, 2)


def test_timeout_ends_the_ranks():
    with pytest.raises(TimeoutError, match="rank 0"):
        anyshard.spawn(time.sleep, 1, 600, timeout=0.5)


def test_from_a_repl_and_the_ranks_end_with_their_parent():
    session = """
import anyshard, os, time
def report():
    print(os.getpid(), flush=True)
    time.sleep(600)

anyshard.spawn(report, 1)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-i"], **pipes) as repl:
        repl.stdin.write(session)
        repl.stdin.flush()
        rank = int(repl.stdout.readline())
        assert is_running(rank)
        repl.kill()
    deadline = time.monotonic() + 10
    while is_running(rank) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(rank)


def test_bad_arguments():
    with pytest.raises(ValueError, match="world_size"):
        anyshard.spawn(print, 0)
    with pytest.raises(TypeError, match="callable"):
        anyshard.spawn(2, print)
