"""ShardedTensor: the local piece of a tensor, which knows its mesh and layout.

A rule decides a step from global facts alone. The executor places the operands with differentiable
collectives, calls the operation on the pieces, and labels the result, so no rule has a backward.
"""

from anyshard._sharded.api import methods
from anyshard._sharded.api.distribute import distribute, from_local, local_map
from anyshard._sharded.api.shard_module import shard_module
from anyshard._sharded.api.state_dict import full_state_dict
from anyshard._sharded.core import executor
from anyshard._sharded.core.registry import register_rule
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._sharded.interop import data_parallel, optimizers, tracing  # noqa: F401
from anyshard._sharded.interop.dtensor import from_dtensor
from anyshard._sharded.rules import table
from anyshard._sharded.rules.engine import rows, selection
from anyshard._sharded.storage import saving_pieces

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

rows.register(table.TABLE + methods.TABLE)
executor.start(selection.step_for)
