"""The `Trainer` for a sharded model."""
