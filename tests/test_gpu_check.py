"""The runner behind `make gpu-check`."""

import re
import sys
import time
from pathlib import Path

import gpu_check


def test_every_file_with_a_gpu_test_is_in_one_stage():
    marks = re.compile(r'EVERYWHERE|ACROSS_HOSTS|BACKENDS|mark\.gpu|usefixtures\(.*"device"')
    files = [path for path in Path(__file__).parent.glob("test_*.py") if path != Path(__file__)]
    marked = [path.stem.removeprefix("test_") for path in files if marks.search(path.read_text())]
    staged = f"{gpu_check.IN_ONE_PROCESS} {gpu_check.COLLECTIVES} {gpu_check.SHARDED}"
    assert sorted(staged.split()) == sorted(marked)


def test_a_stage_ends_on_time_with_its_children_and_keeps_its_output(tmp_path):
    check, late = gpu_check.Check(tmp_path, tmp_path, rehearses=False), tmp_path / "late"
    command = ["sh", "-c", 'echo begun; (sleep 1.5; touch "$0") & wait', str(late)]
    outcome = check.run("slow", command, 1)
    time.sleep(1)
    assert (outcome.verdict, outcome.log, late.exists()) == ("OUT OF TIME", "begun\n", False)
    assert check.run("bad", [sys.executable, "-c", "exit(1)"], 60).verdict == "FAILED"
