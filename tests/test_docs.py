"""Every Python and console block in the README and the docs runs."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.name}-{i}")
        for page in PAGES
        for i, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))
    ]


@pytest.mark.parametrize("block", blocks("python"))
def test_python(block, request, monkeypatch, tmp_path):
    assert "assert" in block
    monkeypatch.chdir(tmp_path)
    if block.startswith("# torchrun"):
        Path("this_file.py").write_text(block)
        options = block.partition("\n")[0].split()[2:]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        subprocess.run([*launcher, *options], check=True)
        return
    if block not in PAGES[0].read_text():  # the README's runs on new interpreters, as a user's does
        request.getfixturevalue("forked_spawn")
    exec(block, {"__name__": "__main__"})


@pytest.mark.parametrize("block", blocks("console"))
def test_console(block):
    command, _, expected = block.partition("\n")
    words = shlex.split(command.removeprefix("$ python "))
    assert subprocess.check_output([sys.executable, "-Xutf8", *words], text=True) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target
