"""Fast, differentiable operations on tensors that do not split evenly across processes."""

import importlib
from typing import Any

from anyshard import _build_check  # noqa: F401  # isort: skip  # must run before _C is loaded
from anyshard import comm, devices, ops, sequence, vocab
from anyshard._compile import compile
from anyshard._errors import GatherWarning, MismatchError, NoRuleError, PeerError, ViewError
from anyshard._fully_sharded import accumulate, fully_shard
from anyshard._layouts.layout import Layout
from anyshard._layouts.placements import Partial, Replicate, Shard
from anyshard._pictures import plot, visualize
from anyshard._ranks import backend as _backend
from anyshard._ranks.spawn import spawn
from anyshard._ranks.trace import trace
from anyshard._sharded import (
    ShardedTensor,
    distribute,
    from_dtensor,
    from_local,
    full_state_dict,
    local_map,
    register_rule,
    saving_pieces,
    shard_module,
)
from anyshard._version import __version__ as __version__

__all__ = [
    "GatherWarning",
    "Layout",
    "MismatchError",
    "NoRuleError",
    "Partial",
    "PeerError",
    "Replicate",
    "Shard",
    "ShardedTensor",
    "ViewError",
    "accumulate",
    "comm",
    "compile",
    "devices",
    "distribute",
    "from_dtensor",
    "from_local",
    "full_state_dict",
    "fully_shard",
    "local_map",
    "ops",
    "plot",
    "register_rule",
    "saving_pieces",
    "sequence",
    "shard_module",
    "spawn",
    "trace",
    "visualize",
    "vocab",
]

_backend.register()


def __getattr__(name: str) -> Any:
    if name == "models":  # it imports transformers, which takes seconds and may be absent
        return importlib.import_module("anyshard.models")
    raise AttributeError(f"module 'anyshard' has no attribute {name!r}")
