"""Fast, differentiable operations on tensors that do not split evenly across processes."""

from anyshard import _build_check  # noqa: F401  # isort: skip  # must run before _C is loaded
from anyshard import comm, devices, ops, vocab
from anyshard._errors import MismatchError, PeerError
from anyshard._spawn import spawn
from anyshard._trace import trace

__version__ = "0.1.0"

__all__ = [
    "MismatchError",
    "PeerError",
    "comm",
    "devices",
    "ops",
    "spawn",
    "trace",
    "vocab",
]
