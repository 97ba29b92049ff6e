"""Finds the torch that will load the extension, without importing it.

Under build isolation the interpreter that builds is not always the one that is installed into.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

OLDEST = (2, 11)
REQUIREMENT = f"torch>={OLDEST[0]}.{OLDEST[1]}"

# The folders in which pip, build and uv make an environment for one build.
_THROWAWAY = re.compile(r"/(pip-build-env-|build-env-|builds-v\d+/)")
_PROBE = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"


class Torch(NamedTuple):
    folder: Path
    version: str

    @property
    def release(self) -> str:
        return self.version.partition("+")[0]


def installed() -> Torch | None:
    """The torch of the environment that is being installed into."""
    env = dict(os.environ)
    if _THROWAWAY.search(env.get("PYTHONPATH", "")):  # how pip hides the target's packages
        env.pop("PYTHONPATH")
        env.pop("PYTHONNOUSERSITE", None)
    command = [_target_python(), "-c", _PROBE]
    origin = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    return _describe(origin.splitlines()[-1]) if origin.strip() else None


def for_building() -> Torch:
    """The target's torch, or else the one that was fetched as a build requirement."""
    if torch := installed():
        return torch
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit(f"anyshard is built against torch. Install {REQUIREMENT} first.")
    return _describe(spec.origin)


def _describe(origin: str) -> Torch:
    folder = Path(origin).parent
    found = re.search(r"__version__ = '((\d+)\.(\d+)[^']*)'", (folder / "version.py").read_text())
    if found is None or (int(found[2]), int(found[3])) < OLDEST:
        raise SystemExit(f"anyshard needs {REQUIREMENT}, but {folder} is older. Upgrade it first.")
    return Torch(folder, found[1])


def _target_python() -> str:
    if chosen := os.environ.get("ANYSHARD_PYTHON"):
        return chosen
    if not _THROWAWAY.search(sys.prefix + "/"):
        return sys.executable
    on_path = (Path(folder).parent for folder in os.get_exec_path())
    for prefix in (
        *_installer_environments(),
        *(p for p in on_path if (p / "pyvenv.cfg").exists()),
    ):
        python = prefix if prefix.is_file() else prefix / "bin" / "python"
        if python.exists() and not _THROWAWAY.search(str(python)):
            return str(python)
    raise SystemExit(
        "anyshard is built against the torch of the environment that it is installed into, and "
        "cannot tell which that is. Activate it, set ANYSHARD_PYTHON to its python, or install "
        "with --no-build-isolation."
    )


def _installer_environments() -> list[Path]:
    """The interpreters or environments that the installer may be working on, likeliest first."""
    process = Path("/proc", str(os.getppid()))
    try:
        words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
        entries = os.fsdecode((process / "environ").read_bytes()).split("\0")
        folder = (process / "cwd").resolve(strict=True)
    except OSError:
        return []
    if Path(words[0]).name != "uv":
        return [folder / words[0]] if Path(words[0]).name.startswith("python") else []
    env = dict(entry.partition("=")[::2] for entry in entries)
    words = [part for word in words for part in word.split("=", 1)]
    named = [words[i + 1] for i, word in enumerate(words[:-1]) if word in ("--python", "-p")]
    named += [env.get(name, "") for name in ("UV_PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX")]
    nearby = [parent / ".venv" for parent in (folder, *folder.parents)]
    return [folder / name for name in named if name] + nearby
