import importlib
import os
import sys
import venv

import pytest
import torch

import target_torch
from anyshard import _build_check
from anyshard._pictures import cli

pytestmark = pytest.mark.internals


def test_info(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["anyshard", "info"])
    cli.main()
    rows = {line[:21].strip(): line[21:] for line in capsys.readouterr().out.splitlines()}
    assert rows["torch built against"] == rows["torch running"] == torch.__version__
    assert rows["shared memory"] == "available"


def test_another_build_of_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.__version__.partition("+")[0] + "+other")
    with pytest.raises(ImportError, match=r"\+other is installed.*pip install"):
        importlib.reload(_build_check)


def environment_with(folder, version):
    venv.create(folder)
    if version:
        package = next(folder.glob("lib/*/site-packages")) / "torch"
        package.mkdir()
        (package / "__init__.py").write_text("raise SystemExit('torch was imported')")
        (package / "version.py").write_text(f"__version__ = '{version}'\n")
    return folder / "bin"


@pytest.fixture
def isolated(monkeypatch):
    """As in a throwaway environment that an unknown installer made."""
    monkeypatch.delenv("ANYSHARD_PYTHON", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(sys, "prefix", "/cache/builds-v0/.tmp123")
    monkeypatch.setattr(os, "getppid", lambda: -1)


def test_the_build_finds_the_targets_torch(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(environment_with(tmp_path / "active", "2.13.7+cpu")))
    assert target_torch.installed().release == "2.13.7"
    monkeypatch.setenv("ANYSHARD_PYTHON", str(environment_with(tmp_path / "bare", None) / "python"))
    assert target_torch.installed() is None
    monkeypatch.setenv(
        "ANYSHARD_PYTHON", str(environment_with(tmp_path / "old", "2.9.1") / "python")
    )
    with pytest.raises(SystemExit, match="needs torch>=2.11"):
        target_torch.installed()


def test_the_build_does_not_guess_the_target(isolated, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    with pytest.raises(SystemExit, match="--no-build-isolation"):
        target_torch.installed()
