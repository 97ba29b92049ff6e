"""The rules, one module for each kind. Importing one registers it."""

from anyshard._sharded.rules import (  # noqa: F401
    casts,
    head,
    indexing,
    joining,
    lookups,
    losses,
    memory,
    metadata,
    optimizers,
    pointwise,
    products,
    random,
    reductions,
    views,
)
