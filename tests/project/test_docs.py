"""Every Python and console block in the README and the docs runs."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import jobs

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.name}-{i}")
        for page in PAGES
        for i, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))
    ]


SCRIPTS = [each for each in blocks("python") if each.values[0].startswith("# torchrun")]


@pytest.mark.parametrize("block", [each for each in blocks("python") if each not in SCRIPTS])
def test_python(block, request, monkeypatch, tmp_path):
    assert "assert" in block
    monkeypatch.chdir(tmp_path)
    if block not in PAGES[0].read_text():  # the README's runs on new interpreters, as a user's does
        request.getfixturevalue("forked_spawn")
    exec(block, {"__name__": "__main__"})


@pytest.mark.parametrize("forks", [True, pytest.param(False, marks=pytest.mark.long)])
@pytest.mark.parametrize("block", SCRIPTS)
def test_script(block, forks, monkeypatch, tmp_path):
    assert "assert" in block
    monkeypatch.chdir(tmp_path)
    options = block.partition("\n")[0].split()[2:]
    if forks:
        jobs.run_script(block, int(options[1]))
    else:
        Path("this_file.py").write_text(block)
        launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        subprocess.run([*launcher, *options], check=True)


@pytest.mark.parametrize("block", blocks("console"))
def test_console(block):
    command, _, expected = block.partition("\n")
    words = shlex.split(command.removeprefix("$ python "))
    assert subprocess.check_output([sys.executable, "-Xutf8", *words], text=True) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles], anchor


def test_the_readmes_figures_and_chart_are_those_of_the_results():
    chart = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/chart.py")))
    ratios = chart.ratios_in(json.loads((ROOT / "docs/results.json").read_text()))
    figures = [chart.rounded(ratios[each.label]) for each in chart.HEADLINES]
    assert re.findall(r"[\d.]+×", PAGES[0].read_text()) == figures
    assert re.findall(r">([\d.]+×)<", (ROOT / "docs/speed.svg").read_text()) == figures
    assert all(figure in (ROOT / "docs/reference/benchmarks.md").read_text() for figure in figures)


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
