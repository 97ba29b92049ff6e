"""Continuous batching on a sharded model, and the server over it."""
