"""Kernels that know nothing of shards are left off or refused. CPU layers stand in for them."""

import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.integrations import hub_kernels

import jobs
from anyshard import models
from anyshard.models import _sharding
from pool import mesh_of, on_ranks
from small_models import assert_same_step, sample, sharded_copy, small_model

jobs.preload("anyshard.models", "small_models")
pytestmark = [pytest.mark.internals, pytest.mark.filterwarnings("ignore:.* stay replicated")]


class RawNorm(torch.nn.Module):
    """It reads its input's memory, as a compiled kernel does."""

    def forward(self, hidden_states):
        with torch._C.DisableTorchFunctionSubclass():
            x = hidden_states.clone()
        return self.weight * x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() + 1


class Repository:
    def load(self):
        return RawNorm


@pytest.mark.parametrize(
    "way", ["by default", "asked of load", "before shard", "later", "kernelize"]
)
@on_ranks(2, transports=["shm"])
def test_hub_kernels_are_left_off(group, way, tmp_path):
    import kernels

    if way == "by default" and not hasattr(transformers.PreTrainedModel, "reset_kernels"):
        return  # this release does not turn them on by itself
    plain = small_model("LlamaForCausalLM")
    plain.save_pretrained(tmp_path)
    dist.barrier(group)
    mapping = {"RMSNorm": {"cpu": Repository()}}
    with (
        kernels.use_kernel_mapping(mapping, inherit_mapping=False),
        mock.patch.object(hub_kernels, "register_kernel_mapping_transformers"),
    ):
        options = {} if way == "by default" else {"use_kernels": True}
        stock = type(plain).from_pretrained(tmp_path, **options)
        assert abs(stock(**sample(plain)).loss - plain(**sample(plain)).loss) > 0.01
        if way == "before shard":
            model = models.shard(stock, mesh_of(group))
        else:
            model = models.load(tmp_path, mesh_of(group), **options if "load" in way else {})
        if way == "later":
            model.use_kernels = True
        if way == "kernelize":
            kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
        assert_same_step(model.train(), plain, sample(plain))


@on_ranks(2, transports=["shm"])
def test_foreign_attention_and_experts_are_refused(group, tmp_path):
    plain = small_model("MixtralForCausalLM")
    plain.save_pretrained(tmp_path)
    dist.barrier(group)
    names = (
        "flex_attention",
        "flash_attention_2",
        "kernels-community/flash-attn",
        {"": "flex_attention"},
    )
    for options in [
        *({"attn_implementation": x} for x in names),
        {"experts_implementation": "sonicmoe"},
    ]:
        with pytest.raises(ValueError, match="knows nothing of shards. Use"):
            models.load(tmp_path, mesh_of(group), **options)
    model = sharded_copy(group, plain)
    for each, use in [
        (plain, lambda: sharded_copy(group, plain)),
        (model, lambda: model(**sample(model))),
    ]:
        each.set_attn_implementation("flex_attention")
        with pytest.raises(ValueError, match="'flex_attention' is a kernel"):
            use()
        each.set_attn_implementation("eager")
    assert_same_step(model, plain, sample(plain))


@on_ranks(2, transports=["shm"])
def test_an_installed_package_gets_no_sharded_tensor(group):
    plain, calls = small_model("MambaForCausalLM"), []
    file = sys.modules[type(plain).__module__]
    usual = file.causal_conv1d_fn

    def in_torch(hidden_states, weight, bias=None, activation=None, **_):
        return usual(hidden_states, weight, bias, activation=activation)

    def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None):
        calls.append(hidden_states.data_ptr())
        return in_torch(hidden_states, weight, bias, activation)

    package = types.ModuleType("fast_convolutions")
    package.causal_conv1d_fn = causal_conv1d_fn
    with mock.patch.dict(sys.modules, fast_convolutions=package):
        choose = hub_kernels.use_kernel_func_from_hub_with_fallback
        installed = choose("causal_conv1d_fn", "fast_convolutions")(in_torch)
    with mock.patch.object(file, "causal_conv1d_fn", installed):
        model = sharded_copy(group, plain)
        calls.clear()
        assert_same_step(model, plain, sample(plain))
    assert len(calls) == len(plain.backbone.layers)  # the plain model's


@pytest.mark.parametrize(("gpus", "backend"), [(0, "gloo"), (4, "gloo"), (5, "cpu:gloo,cuda:nccl")])
def test_ranks_that_outnumber_the_gpus_take_gloo(gpus, backend, monkeypatch):
    for name, value in {"RANK": "9", "LOCAL_RANK": "4", "LOCAL_WORLD_SIZE": "5"}.items():
        monkeypatch.setenv(name, value)
    found = torch.device("cuda") if gpus else None
    cuda = mock.Mock(current_accelerator=lambda **_: found, device_count=lambda: gpus)
    monkeypatch.setattr(torch, "accelerator", cuda)
    monkeypatch.setattr(dist, "init_process_group", init := mock.Mock(side_effect=StopIteration))
    with pytest.raises(StopIteration):
        _sharding.mesh_of_all_ranks()
    init.assert_called_once_with(backend)
    assert cuda.set_device_index.call_args_list == [mock.call(4)] * (gpus == 5)
