"""Saving for tools that know nothing of shards: they refuse, and full_state_dict serves them."""

import collections

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import anyshard
import jobs
import pool
from anyshard import MismatchError, Partial, Replicate, Shard
from pool import mesh_of, on_ranks
from sharding import both_models, counting, loss_of

jobs.preload("transformers.models.gpt2.modeling_gpt2")


@on_ranks(2, transports=["shm"])
def test_safetensors_refuses_a_piece(group, tmp_path):
    from safetensors.torch import load_file, save, save_file, save_model

    file = tmp_path / str(dist.get_rank())
    save_file({"x": counting(group, (5,), Replicate())}, file)
    for placement in (Shard(0), Shard(0, (5, 0)), Partial()):
        x = counting(group, (5,), placement)
        for write in (
            lambda x=x: save_file({"x": x}, file),
            lambda x=x: save({"x": x}),
            lambda: save_model(both_models(mesh_of(group))[0], file),
        ):
            with pytest.raises(RuntimeError, match="full_state_dict"):
                write()
    assert load_file(file)["x"].tolist() == [1, 2, 3, 4, 5]


@on_ranks(2, transports=["shm"])
def test_save_pretrained(group, tmp_path):
    import huggingface_hub
    import transformers

    config = transformers.GPT2Config(vocab_size=11, n_positions=4, n_embd=4, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path, max_shard_size=500)
    dist.barrier(group)
    before = {file: file.read_bytes() for file in tmp_path.glob("*.safetensors*")}
    expected = {name: 2 * x for name, x in model.state_dict().items()}
    anyshard.shard_module(model, mesh_of(group), {"*.wte.*": [Shard(0)], "*.c_fc.*": [Shard(-1)]})
    for parameter in model.parameters():
        parameter.data.mul_(2)

    with pytest.raises(RuntimeError, match="full_state_dict"):
        model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="full_state_dict"):
        huggingface_hub.save_torch_model(model, tmp_path)
    assert len(before) > 2 and all(file.read_bytes() == data for file, data in before.items())
    dist.barrier(group)

    if state := anyshard.full_state_dict(model, group_dst=0):
        model.save_pretrained(tmp_path / "new", state_dict=state)
        loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "new")
        assert_close(loaded.state_dict(), expected, rtol=0, atol=0)


@on_ranks(3, 4)
def test_a_model_and_its_optimizer(group):
    states = []
    for model in both_models(mesh_of(group)):
        optimizer = torch.optim.AdamW(model.parameters())
        loss_of(model).backward()
        optimizer.step()
        states.append({"model": model.state_dict(), "more": [optimizer.state_dict(), 7]})
    for destination in (None, 0, 2):
        state = anyshard.full_state_dict(states[0], group_dst=destination)
        if destination not in (None, dist.get_rank()):
            assert state == {}
            continue
        assert_close(state["model"], states[1]["model"])
        assert_close(state["more"][0]["state"], states[1]["more"][0]["state"])
        assert state["more"][0]["param_groups"] == states[1]["more"][0]["param_groups"]
        assert state["model"]["table.weight"] is state["model"]["head.weight"]
        assert {type(x) for x in state["model"].values()} == {torch.Tensor}
        assert isinstance(state["model"], collections.OrderedDict) and state["model"]._metadata


@on_ranks(3, transports=pool.EVERYWHERE)
def test_only_what_every_rank_sees_as_one_tensor_is_tied(group):
    x = counting(group, (2, 4), Shard(0, (2, 0, 0))).requires_grad_()
    plain = pool.on_device(torch.ones(2))
    given = {"a": x[:1], "b": x[1:], "c": x[1:], "sum": x.sum(), "p": plain, "q": plain.detach()}
    for destination in (None, 1):
        if state := anyshard.full_state_dict(given, group_dst=destination):
            assert [state[k].tolist() for k in ("a", "b", "sum")] == [
                [[1, 2, 3, 4]],
                [[5, 6, 7, 8]],
                36,
            ]
            assert state["b"] is state["c"] and state["p"] is state["q"]
            assert all(y.is_cpu and not y.requires_grad for y in state.values())
            state["p"].zero_(), state["a"].zero_()
    assert (plain.tolist(), x.sum().item()) == ([1, 1], 36)


@on_ranks(2, transports=["shm"])
def test_bad_states(group):
    x, rank = counting(group, (4,), Shard(0)), dist.get_rank()
    for state, destination, error, message in [
        ({"ab"[rank]: x}, None, MismatchError, "'a'.* on rank 0.*'b'.* on rank 1"),
        (dict.fromkeys("ab"[: rank + 1], x), None, MismatchError, "of 1 Sh.*of 2 Sh"),
        ({"x": x}, rank, MismatchError, "group_dst=0.*group_dst=1"),
        ({"x": x}, 99, ValueError, "group_dst is 99"),
        ({"x": x}, "0", TypeError, "group_dst must be an int"),
        ({"x": x.to("meta")}, None, ValueError, "x is on the meta device"),
        (x, None, TypeError, "a module or a state dict"),
    ]:
        with pytest.raises(error, match=message):
            anyshard.full_state_dict(state, group_dst=destination)
    assert anyshard.full_state_dict({"x": x})["x"].tolist() == [1, 2, 3, 4]


def test_without_a_process_group():
    model = torch.nn.Linear(2, 3)
    assert_close(anyshard.full_state_dict(model, group_dst=0), model.state_dict())
