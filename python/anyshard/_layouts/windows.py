"""The windows of convolutions and pools, from torch's arguments. csrc/layout/halo.h plans for them."""

import operator
from collections.abc import Sequence
from typing import Any

from anyshard import _C

PADDED, CLIPPED = _C.WindowKind.PADDED, _C.WindowKind.CLIPPED


def for_each(value: Any, count: int) -> list[int]:
    """An argument that is one number for all dimensions, or one for each."""
    given = [operator.index(n) for n in (value if isinstance(value, Sequence) else [value])]
    return given * count if len(given) == 1 else given


def spans_of(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """From each window's first input to its last."""
    return [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]


def windows_of_convolution(
    options: dict[str, Any], kernel: Sequence[int], outputs: Sequence[int], first: int
) -> list[tuple[_C.Window, bool]]:
    """Each dimension's window, and whether both its ends get the same padding. In `options`, this
    replaces "same" or "valid" by numbers."""
    spans = spans_of(kernel, options["dilation"])
    is_same, extra = options["padding"] == "same", options.get("output_padding")
    if isinstance(options["padding"], str):
        options["padding"] = [(span - 1) // 2 * is_same for span in spans]
    if extra and any(map(operator.ge, extra, map(max, options["stride"], options["dilation"]))):
        raise RuntimeError("output padding must be smaller than either stride or dilation")
    kind = _C.WindowKind.TRANSPOSED if extra else PADDED
    rows = zip(outputs, options["stride"], options["padding"], spans, strict=True)
    return [
        (_C.Window(kind, dim, *row), not is_same or row[-1] % 2 == 1)
        for dim, row in enumerate(rows, first)
    ]
