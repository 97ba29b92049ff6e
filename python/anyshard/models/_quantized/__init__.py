"""Quantized weights: the formats of checkpoints, one packed form, and the layers that use it."""
