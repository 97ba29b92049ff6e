"""Reads the formats of quantized checkpoints as packed matrices, without changing a value.

A format takes its tensors out of a `Checkpoint`, and gives a `Matrix` for each weight.
"""
