"""setuptools' backend, except that it asks for torch only where the target has none.

A static build requirement would fetch the newest torch: several GB, and maybe not the one in use.
"""

from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

import target_torch

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if target_torch.installed() else [target_torch.REQUIREMENT]


get_requires_for_build_editable = get_requires_for_build_wheel
