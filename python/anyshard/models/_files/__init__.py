"""Loads and saves a sharded model in the formats of `transformers`."""
