"""ShardedTensor: the local piece of a tensor, which knows its mesh and layout.

Rules run above autograd. Each places its operands with differentiable collectives, calls the
operation on the local pieces, and labels the result, so no rule has a backward of its own.
"""

from anyshard._sharded import tensor  # isort: skip  # first: the others build on it, and it loads some
from anyshard._sharded import (  # noqa: F401  # they register themselves
    bypasses,
    custom_functions,
    data_parallel,
    gradients,
    rules,
)
from anyshard._sharded.dtensor import from_dtensor
from anyshard._sharded.modules import shard_module
from anyshard._sharded.placing import distribute, from_local, local_map
from anyshard._sharded.registry import register_rule
from anyshard._sharded.state import full_state_dict

ShardedTensor = tensor.ShardedTensor

__all__ = [
    "ShardedTensor",
    "distribute",
    "from_dtensor",
    "from_local",
    "full_state_dict",
    "local_map",
    "register_rule",
    "shard_module",
]
