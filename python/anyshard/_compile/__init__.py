"""Compiles programs of ShardedTensors. docs/reference/architecture.md has the route."""

from anyshard._compile.api import compile

__all__ = ["compile"]
