"""What a function that is built on collectives adds to their headers."""

from collections.abc import Sequence

from torch import Tensor

from anyshard import _C

# The last arguments of an operator that communicates. The ranks must agree on all but the group.
SCHEMA = "str group, str caller, str settings, Tensor[] shared"

Caller = tuple[str, str, int]


def is_checked(x: object) -> bool:
    """Whether a call on `x` that needs nothing discovered may make the host wait."""
    return getattr(x, "is_cpu", True) or _C.checks_every_call()


def caller_of(name: str, settings: str, shared: Sequence[Tensor], checked: bool) -> Caller:
    checksum = 0
    for tensor in shared:
        checksum = _C.checksum(tensor, checksum) if checked else 0
    if shared:
        settings = f"(shapes {', '.join(str(tuple(x.shape)) for x in shared)}; {settings})"
    return name, settings, checksum
