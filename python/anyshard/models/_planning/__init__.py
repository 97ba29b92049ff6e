"""Derives a model's plan: which weights to cut, along which dimension, and in which units."""
