"""Compiles with a backend that keeps the graphs, and counts how often they run."""

from unittest import mock

import torch

import anyshard
from anyshard._compile import repeats


class Counting:
    """A backend. `inner` names the one that it hands each graph to."""

    def __init__(self, inner="aot_eager"):
        torch.compiler.reset()
        self.inner, self.graphs, self.runs = inner, [], 0
        self.__name__ = inner  # by which Inductor's graphs get the CPU's kernels

    def __call__(self, graph, examples):
        self.graphs.append(graph)
        function = torch._dynamo.lookup_backend(self.inner)(graph, examples)

        def run(*inputs):
            self.runs += 1
            return function(*inputs)

        return run

    def operators(self):
        return [str(node.target) for graph in self.graphs for node in graph.graph.nodes]


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    torch.compiler.reset()
    return anyshard.compile(function, backend=backend, fullgraph=fullgraph, **options)


def only_on_shards(compiled_function, function):
    """For `sharding.compare`, whose oracle is then `function` itself on plain tensors."""

    def either(*inputs):
        is_sharded = any(isinstance(x, anyshard.ShardedTensor) for x in inputs)
        return (compiled_function if is_sharded else function)(*inputs)

    return either


def recompiling_at_most(count):
    return torch._dynamo.config.patch(recompile_limit=count)


def counting_repeats():
    return mock.patch.object(repeats, "_repeat", wraps=repeats._repeat)
