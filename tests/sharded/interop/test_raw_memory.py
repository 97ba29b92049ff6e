"""Nothing takes a piece for the whole by accident: no address, pickle, hook or tracer."""

import copy
import io
import pickle

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import anyshard
import jobs
from anyshard import NoRuleError, Partial, Replicate, Shard, comm, ops
from pool import mesh_of, on_ranks
from sharding import both_models, compare, counting, whole
from small_models import sample, sharded_copy, small_model

jobs.preload("anyshard.models", "small_models", "peft")


@pytest.mark.parametrize("placement", [Shard(0), Shard(0, [4, 0]), Partial()], ids=str)
@on_ranks(2, transports=["shm"])
def test_an_address_is_refused_and_the_storage_is_the_pieces(group, placement):
    x = counting(group, (4,), placement)
    for ask in (lambda: x.data_ptr(), lambda: torch.Tensor.data_ptr(x.data)):
        with pytest.raises(RuntimeError, match=r"to_local.*local_map") as caught:
            ask()
        assert caught.type is RuntimeError
    assert x.untyped_storage().data_ptr() == x.to_local().data_ptr()
    replica = x.redistribute([Replicate()])
    assert replica.data_ptr() == replica.to_local().data_ptr()


@pytest.mark.internals
@on_ranks(2, transports=["shm"])
def test_the_checks_for_tied_weights(group):
    plain = small_model("LlamaForCausalLM", tie_word_embeddings=True)
    model, inputs = sharded_copy(group, plain), sample(plain)
    model.tie_weights()
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], init_lora_weights=False)
    logits = []
    for each in (model, plain):
        torch.manual_seed(0)
        with pytest.warns(UserWarning, match="tie|tied"):
            merged = peft.get_peft_model(each, copy.deepcopy(config)).merge_and_unload()
        logits.append((merged.config.tie_word_embeddings, whole(merged(**inputs).logits)))
    assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.internals
@on_ranks(2, transports=["shm"])
def test_torchs_own_checks_for_aliases(group):
    rnn, x = nn.GRU(2, 3), torch.randn(4, 5, 2)
    sharded = anyshard.shard_module(copy.deepcopy(rnn), mesh_of(group), {"*": [Replicate()]})
    sharded.flatten_parameters()
    assert_close(whole(sharded(x)[0]), rnn(x)[0])
    leaf = counting(group, (3,), Shard(0)).requires_grad_()
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        y = leaf * 1
        loss = y.square().sum()
        y.zero_()
        loss.backward()
    assert leaf.grad.tolist() == [2, 4, 6]


@on_ranks(2, transports=["shm"])
def test_a_piece_is_pickled_only_on_purpose(group):
    model, _ = both_models(mesh_of(group))
    for save in (pickle.dumps, lambda x: torch.save(x, io.BytesIO())):
        for state in (model, model.state_dict(), counting(group, (4,), Partial())):
            if dist.get_rank() == 0:
                with pytest.raises(
                    RuntimeError, match=r"full_state_dict.*checkpoint.*saving_pieces"
                ):
                    save(state)
    with anyshard.saving_pieces():
        stored = pickle.dumps(model.state_dict())
    assert_close(*map(anyshard.full_state_dict, (pickle.loads(stored), copy.deepcopy(model))))
    replica = counting(group, (2,), Replicate())
    assert pickle.loads(pickle.dumps(replica)).tolist() == [1, 2]


def test_spawn_returns_whole_tensors_and_refuses_pieces():
    def main(is_whole):
        x = anyshard.distribute(torch.arange(3.0), dist.init_device_mesh("cpu", (2,)), [Shard(0)])
        return (x.full_tensor(), x.to_local()) if is_whole else x

    assert [[x.tolist() for x in each] for each in anyshard.spawn(main, 2, True)] == [
        [[0, 1, 2], [0, 1]],
        [[0, 1, 2], [2]],
    ]
    with pytest.raises(Exception, match="full_state_dict"):
        anyshard.spawn(main, 2, False)


@pytest.mark.internals
@on_ranks(3)
def test_a_hook_before_a_node_sees_the_whole_gradient(group):
    def hooked(x):
        y = x * 2
        y.grad_fn.register_prehook(lambda grads: (grads[0] - grads[0].mean(),))
        return y.square()

    for placement in (Shard(0), Shard(1), Replicate()):
        compare(hooked, [torch.randn(2, 5).double()], mesh_of(group), [[placement]])


@pytest.mark.internals
@on_ranks(2, transports=["shm"])
def test_other_hooks_on_nodes_are_refused(group):
    x = counting(group, (4,), Shard(0)).requires_grad_()
    y = x.exp().sin()
    leaf = torch.autograd.graph.get_gradient_edge(x).node
    for add in (
        y.grad_fn.register_hook,
        y.grad_fn.next_functions[0][0].register_prehook,
        y.full_tensor().grad_fn.register_hook,
        leaf.register_hook,
    ):
        with pytest.raises(NoRuleError, match="register_hook on the ShardedTensor"):
            add(print)
    plain, seen = torch.ones(2, requires_grad=True).exp(), []
    plain.grad_fn.register_hook(lambda *grads: seen.append(len(grads)))
    plain.sum().backward()
    assert seen == [2]


@pytest.mark.internals
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace", [lambda f, x: make_fx(f, tracing_mode="fake")(x), torch.jit.trace], ids=["fake", "jit"]
)
@on_ranks(2, transports=["shm"])
def test_a_tracer_is_refused_where_it_would_record_a_constant(group, trace):
    x, mesh = counting(group, (4,), Shard(0)), mesh_of(group)
    for function in (
        lambda a: comm.all_gather(a * 1, group=group),
        lambda a: anyshard.from_local(a * 1, mesh, [Shard(0)]).full_tensor(),
        lambda a: (x * a).full_tensor(),
    ):
        with pytest.raises(RuntimeError, match="trac"):
            trace(function, torch.ones(1))
    assert x.sum().item() == 10


def test_the_kernels_can_be_traced():
    index = torch.tensor([0, 3])
    graph = make_fx(lambda x: ops.masked_gather(x, 0, index, 0))(torch.ones(2))
    assert graph(torch.tensor([5.0, 6.0])).tolist() == [5, 0]
