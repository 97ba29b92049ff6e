"""The public functions and methods that make a ShardedTensor, or take one apart."""
