"""A fully sharded module under `torch.compile`, in each of the ways that users apply it."""

import weakref

import pytest
import torch

import anyshard
from pool import GPU, on_ranks
from training import Net, assert_alike, loss_of, pair, place, sharded, tokens_of

pytestmark = pytest.mark.internals


def _each_layer(model, compile):
    for i, block in enumerate(model.blocks):
        model.blocks[i] = compile(block)
    return model


def _in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


WAYS = {
    "anyshard.compile": lambda model, shard, **o: anyshard.compile(shard(model), **o),
    "torch.compile": lambda model, shard, **o: torch.compile(shard(model), **o),
    "one graph": lambda model, shard, **o: anyshard.compile(shard(model), fullgraph=True, **o),
    "model.compile": lambda model, shard, **o: shard(model).compile(**o) or model,
    "before": lambda model, shard, **o: shard(
        _each_layer(model, torch.compile(fullgraph=True, **o))
    ),
    "after": lambda model, shard, **o: _each_layer(
        shard(model), torch.compile(fullgraph=True, **o)
    ),
    "in place before": lambda model, shard, **o: shard(_in_place(model, fullgraph=True, **o)),
    "in place after": lambda model, shard, **o: _in_place(shard(model), fullgraph=True, **o),
}


def _steps(group, model, reference):
    rank, ranks = place(group)
    for passes in ([1] * ranks, [2, *[0] * (ranks - 1)]):
        with anyshard.accumulate(model) as step:
            for _ in range(passes[rank]):
                step.backward(loss_of(model, tokens_of(rank)))
        (
            sum(n * loss_of(reference, tokens_of(r)) for r, n in enumerate(passes)) / sum(passes)
        ).backward()
    loss_of(model, tokens_of(rank)).backward()
    (sum(loss_of(reference, tokens_of(r)) for r in range(ranks)) / ranks).backward()
    assert_alike(model, reference)
    with torch.no_grad():
        assert loss_of(model, tokens_of(rank)).item() == pytest.approx(
            loss_of(reference, tokens_of(rank)).item()
        )


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_like_layers_share_a_graph(group, way):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        graphs.append(sum("tanh" in str(node.target) for node in graph.graph.nodes))
        return compiled

    model, reference = pair(lambda: Net(4))
    _steps(group, WAYS[way](model, lambda x: sharded(group, x), backend=backend), reference)
    # With and without gradients.
    assert list(filter(None, graphs)) == [4 if way == "one graph" else 1] * 2


@pytest.mark.parametrize("reentrant", [None, False])
@on_ranks(4, transports=["shm", "c10d", GPU])
def test_over_tensor_parallelism_and_checkpointing(group, reentrant):
    torch.compiler.reset()
    model, reference = pair(lambda: Net(2))
    model.reentrant = reentrant
    _steps(group, anyshard.compile(sharded(group, model), backend="aot_eager"), reference)


@on_ranks(2, transports=["c10d"])
def test_a_graph_keeps_no_weight_for_backward(group):
    torch.compiler.reset()
    storages = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        @torch.compiler.disable
        def noting(*args):
            storages.extend(weakref.ref(x.untyped_storage()) for x in args if x.shape == (13, 8))
            return compiled(*args)

        return noting

    model = anyshard.compile(sharded(group, pair(lambda: Net(4))[0]), backend=backend)
    loss = loss_of(model, tokens_of(0))
    assert len(storages) == 4 and [each() for each in storages] == [None] * 4
    loss.backward()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@on_ranks(2, transports=["shm"])
def test_a_sequential_and_a_whole_step(group, backend):
    torch.compiler.reset()
    model, reference = pair(lambda: Net(2).blocks, torch.float32)
    model, reference = torch.nn.Sequential(*model), torch.nn.Sequential(*reference)
    sharded(group, model)
    x = torch.linspace(-1, 1, 16).view(2, 8)
    torch.compile(lambda: model(x).sin().sum().backward(), backend=backend)()
    anyshard.compile(model, fullgraph=True, backend="aot_eager")(x).sin().sum().backward()
    (reference(x).sin().sum() * 2).backward()
    assert_alike(model, reference)
