"""Placements, layouts, and the plans that move a tensor between two. They need no ranks."""
