"""A digest of what a graph does with ShardedTensors, for the ranks to compare at each call.

One rank may run a graph for fixed lengths while another runs one for any. So the digest is a weighted
sum of the program's numbers, which comes out the same whether or not they were symbolic.
"""

import collections
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from anyshard import _C
from anyshard._compile import nodes
from anyshard._compile.lengths import Lengths
from anyshard._compile.nodes import INPUT, SEEN
from anyshard._compile.replay import Replay, numbers_of
from anyshard._torch import graphs

_PRIME = 2**61 - 1
_AS_GIVEN = Lengths({})


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice | dict | list | tuple):
        items = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        for item in value.items() if isinstance(value, dict) else items:
            yield from _leaves(item)
    else:
        yield value


class Digest:
    def __init__(self, replay: Replay) -> None:
        self.inputs: list[fx.Node] = []  # the sharded ones, in the order of their first use
        self._fixed, self._weight = 0, 1
        self._weights: dict[Any, int] = collections.defaultdict(int)  # of each symbolic number
        order: dict[int, int] = {}
        for node in replay.entries:
            if SEEN in node.meta:
                name = nodes.name_of(node)
                self._add((name, node.meta[SEEN].autocast))
                self._add(
                    fx.map_arg(
                        (node.args, node.kwargs), lambda x: self._described(x, replay, order)
                    )
                )
            elif node.op == "call_function" and graphs.is_checkpoint(node.target):
                sharded = [each for each in node.all_input_nodes if each in replay.values]
                self._add([self._described(each, replay, order) for each in sharded])

    def _described(self, node: fx.Node, replay: Replay, order: dict[int, int]) -> Any:
        example = graphs.example_of(node)
        if not isinstance(example, Tensor):
            return () if _C.tensors_in(example) else example
        if node not in replay.values:
            return tuple(example.shape), example.dtype
        if INPUT in node.meta and node not in self.inputs:
            self.inputs.append(node)
            self._add((tuple(example.shape), example.dtype, numbers_of(node.meta[INPUT].spec)[2]))
        return order.setdefault(id(replay.values[node]), len(order))

    def _add(self, value: Any) -> None:
        for leaf in _leaves(value):
            self._weight = (self._weight * 0x9E3779B97F4A7C15 + 1) % _PRIME
            if isinstance(leaf, torch.SymInt) and leaf.node.expr.free_symbols:
                self._weights[leaf.node.expr] += self._weight
            else:
                self._fixed += self._weight * _as_integer(_AS_GIVEN(leaf))

    def at(self, lengths: Lengths) -> int:
        varying = (weight * lengths.of(each) for each, weight in self._weights.items())
        return (self._fixed + sum(varying)) % _PRIME


def _as_integer(leaf: Any) -> int:
    if isinstance(leaf, int):
        return leaf
    if isinstance(leaf, torch.device):
        leaf = leaf.type  # its number differs between ranks
    # Floats may differ by rounding, and what has no text of its own prints its address.
    is_text = isinstance(leaf, str | complex | torch.dtype | torch.memory_format)
    text = (
        f"{leaf:.6g}" if isinstance(leaf, float) else str(leaf) if is_text else type(leaf).__name__
    )
    return zlib.crc32(text.encode())
