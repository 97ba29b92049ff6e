"""The parts of `anyshard.vocab`."""
