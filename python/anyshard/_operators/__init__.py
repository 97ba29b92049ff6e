"""The kernels and collectives as registered operators, which is how `torch.compile` sees them.

Eager calls go straight to `_C`, which is quicker. Both ways send the same headers, so a compiled
rank and an eager one understand each other.
"""
