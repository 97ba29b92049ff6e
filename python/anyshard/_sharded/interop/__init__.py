"""Where a ShardedTensor meets the rest of torch. The patches for that are in _torch/patches."""
