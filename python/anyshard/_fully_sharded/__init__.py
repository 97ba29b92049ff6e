"""Fully sharded training: weights with one more cut, which a forward sees whole.

From the bottom up: `cuts` and `layers` decide how weights are cut and grouped, and `team` keeps track
of them. A `session` is a stretch in which the ranks may do different work, and in which weights and
gradients move by `shared_memory` or in `rounds`. `wholes` and `forward` show them to a module.
"""

from anyshard._fully_sharded.accumulation import accumulate
from anyshard._fully_sharded.api import fully_shard

__all__ = ["accumulate", "fully_shard"]
