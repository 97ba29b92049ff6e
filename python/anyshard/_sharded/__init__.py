"""ShardedTensor: the local piece of a tensor, which knows its mesh and layout.

A rule decides a step from global facts alone. The executor places the operands with differentiable
collectives, calls the operation on the pieces, and labels the result, so no rule has a backward.
"""

from anyshard._sharded import custom_functions, data_parallel, executor, table  # noqa: F401
from anyshard._sharded.dtensor import from_dtensor
from anyshard._sharded.modules import shard_module
from anyshard._sharded.placing import distribute, from_local, local_map
from anyshard._sharded.registry import register_rule
from anyshard._sharded.state import full_state_dict
from anyshard._sharded.storage import saving_pieces
from anyshard._sharded.tensor import ShardedTensor

__all__ = [
    "ShardedTensor",
    "distribute",
    "from_dtensor",
    "from_local",
    "full_state_dict",
    "local_map",
    "register_rule",
    "saving_pieces",
    "shard_module",
]
