"""Refuses to load the extension into a torch other than the one that it was built against.

Torch's C++ interface changes with every release and build, and a mismatch can crash later on.
"""

from pathlib import Path

import torch

_REBUILD = (
    "From anyshard's source folder, run: pip install --force-reinstall --no-deps --no-cache-dir ."
)

try:
    BUILT_WITH = Path(__file__).with_name("_built_with.txt").read_text().strip()
except FileNotFoundError:
    raise ImportError(f"anyshard's extension has not been built. {_REBUILD}") from None

if str(torch.__version__) != BUILT_WITH:
    raise ImportError(
        f"anyshard was built against torch {BUILT_WITH}, but torch {torch.__version__} is "
        f"installed. {_REBUILD}"
    )
