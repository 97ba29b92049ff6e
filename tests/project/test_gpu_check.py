"""The runner behind `make gpu-check`."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import gpu_check


def test_every_file_with_a_gpu_test_is_in_one_stage():
    marks = re.compile(
        r'EVERYWHERE|ACROSS_HOSTS|BACKENDS|mark\.gpu|GPU[],]|usefixtures\(.*"device"'
    )
    files = [
        path for path in Path(__file__).parents[1].rglob("test_*.py") if path != Path(__file__)
    ]
    marked = [path.stem.removeprefix("test_") for path in files if marks.search(path.read_text())]
    stages = gpu_check.ONE_PROCESS | gpu_check.OVER_NCCL | gpu_check.SMALL_CALLS
    assert sorted([*" ".join(stages.values()).split(), "stand_in"]) == sorted(marked)


HANGING = """
import os, time, pytest, jobs

def test_fails():
    assert 6 * 7 == 41

def test_the_failure_is_written_already():
    assert "assert (6 * 7) == 41" in open("failures.txt").read()

@pytest.mark.parametrize("number", range(5))
def test_hangs(number):
    def stuck_here(rank):
        time.sleep(60)
    jobs.run(lambda rank: None, 1)  # which starts the server
    jobs.run(stuck_here, 1, patience=0.5)
"""


def test_a_failure_is_written_at_once_and_a_few_hangs_end_the_run(tmp_path):
    (tmp_path / "test_it.py").write_text(HANGING)
    command = [sys.executable, *"-m pytest -p early_reports --failures-to failures.txt".split()]
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1] / "support")}
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "stopping after 3 hangs" in run.stdout and "4 failed, 1 passed" in run.stdout, run.stdout
    assert re.search(r"line \d+ in stuck_here", (tmp_path / "failures.txt").read_text())


def test_a_stage_ends_on_time_with_its_children_and_keeps_its_output(tmp_path):
    check, late = gpu_check.Check(tmp_path, tmp_path, rehearses=False), tmp_path / "late"
    command = ["sh", "-c", 'echo begun; (sleep 1.5; touch "$0") & wait', str(late)]
    outcome = check.run("slow", command, 1)
    time.sleep(1)
    assert (outcome.verdict, outcome.log, late.exists()) == ("OUT OF TIME", "begun\n", False)
    assert check.run("bad", [sys.executable, "-c", "exit(1)"], 60).verdict == "FAILED"
