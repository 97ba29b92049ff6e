"""Drives CMake, which is the one description of the build.

CMAKE_ARGS adds options, CMAKE_BUILD_PARALLEL_LEVEL limits the jobs, and ANYSHARD_BUILD_DIR keeps
the build folder, so that the next build is incremental.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "tools"))
import target_torch  # noqa: E402


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        torch = target_torch.for_building()
        module = Path(self.get_ext_fullpath("anyshard._C"))
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(os.environ.get("ANYSHARD_BUILD_DIR", scratch)).resolve()
            configure = ["cmake", "-S", str(ROOT), "-B", str(folder), "-G", "Ninja"]
            configure += [f"-DANYSHARD_TORCH_DIR={torch.folder}"]
            configure += [f"-DPython_EXECUTABLE={sys.executable}"]
            subprocess.run(configure + shlex.split(os.environ.get("CMAKE_ARGS", "")), check=True)
            subprocess.run(["cmake", "--build", folder, "-t", "_C", "-j", str(jobs)], check=True)
            module.parent.mkdir(parents=True, exist_ok=True)
            module.unlink(missing_ok=True)  # a running process may have the old one mapped
            shutil.copy(folder / module.name, module)
        module.with_name("_built_with.txt").write_text(torch.version + "\n")


# A wheel works with one release of torch. An sdist is built without any.
torch = target_torch.REQUIREMENT
if "sdist" not in sys.argv:
    torch = f"torch=={target_torch.for_building().release}"

setup(
    ext_modules=[Extension("anyshard._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[torch, "cloudpickle>=3", "numpy", "rich>=13"],
)
