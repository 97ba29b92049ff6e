"""PEFT on a sharded model, with the ranks seeded apart."""

import copy

import peft
import pytest
import torch

import anyshard
import peft_census
import pool
from anyshard import ShardedTensor, models
from pool import mesh_of, on_ranks, seed_apart
from small_models import assert_same_step, sample, sharded_copy, small_model, with_lora

assert_close = torch.testing.assert_close


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
@on_ranks(3, transports=["shm"])
def test_lora(group, name, tmp_path):
    base = small_model(name)
    torch.manual_seed(group.rank())
    model = with_lora(sharded_copy(group, base))
    torch.manual_seed(0)
    plain, inputs = with_lora(copy.deepcopy(base)), sample(base)
    assert_same_step(model, plain, inputs)
    assert torch.equal(*(x.generate(inputs["input_ids"], max_new_tokens=3) for x in (model, plain)))
    model.save_pretrained(tmp_path / "theirs", is_main_process=group.rank() == 0)
    models.save(model, tmp_path / "ours")
    for folder in ("theirs", "ours"):
        for other in (copy.deepcopy(base), sharded_copy(group, base)):
            loaded = peft.PeftModel.from_pretrained(other, tmp_path / folder)
            torch.testing.assert_close(loaded(**inputs).loss, plain(**inputs).loss)
    merged = model.merge_and_unload()
    assert isinstance(merged.lm_head.weight, ShardedTensor)
    merged.save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(
        models.load(tmp_path / "merged", mesh_of(group))(**inputs).loss, plain(**inputs).loss
    )


@on_ranks(3, transports=["shm"])
def test_an_adapter_with_a_sharded_head(group, tmp_path):
    base = small_model("LlamaForCausalLM")
    model, inputs = with_lora(sharded_copy(group, base), modules_to_save=["lm_head"]), sample(base)
    model(**inputs).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    models.save(model, tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    torch.testing.assert_close(loaded(**inputs).loss, model(**inputs).loss)


@pytest.mark.parametrize("method", peft_census.METHODS)
@on_ranks(3, transports=["shm"])
def test_the_census(group, method, tmp_path):
    """Each method on one of the two models. The script runs both."""
    is_second = peft_census.METHODS.index(method) % 2 and method != "ADAPTION_PROMPT"
    name = peft_census.MODELS[is_second or "experts" in method]
    works, _ = peft_census.compare(group, method, name, tmp_path)
    assert works[:3] == ["train", "generate", "save_and_load"]


@pytest.mark.parametrize(
    "method", ["LORA dora", "LORA pissa", "LORA vocabulary", "IA3", "PREFIX_TUNING"]
)
@on_ranks(3, transports=[pool.GPU])
def test_some_of_the_census_on_a_device(group, method, tmp_path):
    works, _ = peft_census.compare(group, method, peft_census.MODELS[0], tmp_path)
    assert works[:3] == ["train", "generate", "save_and_load"]


def merged_mixture(model):
    model = with_lora(model)
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.add_weighted_adapter(["default", "other"], [1, 0.5], "both", "dare_ties", density=0.5)
    model.set_adapter("both")
    return model.merge_and_unload()


def merged_after_initialising(model):
    model = with_lora(model)
    for weight in (x for x in model.parameters() if x.requires_grad):
        torch.nn.init.normal_(weight, std=0.1)
    return model.merge_and_unload()


def added_in_place(model):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, use_dora=True)
    model.add_adapter(config)
    return model


@pytest.mark.parametrize("change", [merged_mixture, merged_after_initialising, added_in_place])
@on_ranks(2)
def test_the_first_ranks_values_count_before_any_call(group, change):
    base = small_model("LlamaForCausalLM")
    model = sharded_copy(group, base)
    seed_apart()
    model = change(model)
    torch.manual_seed(100)
    assert_close(anyshard.full_state_dict(model), change(base).state_dict())


@on_ranks(2, transports=["shm"])
def test_a_prompt_encoder_with_dropout(group):
    base = small_model("LlamaForCausalLM")
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8, encoder_dropout=0.5,
        encoder_reparameterization_type="LSTM",
    )  # fmt: skip
    seed_apart()
    loss = peft.get_peft_model(sharded_copy(group, base), config).train()(**sample(base)).loss
    torch.manual_seed(100)
    assert_close(loss, peft.get_peft_model(base, config).train()(**sample(base)).loss)


@on_ranks(2, transports=["shm"])
def test_one_rank_saves_plain_adapters_and_all_save_sharded_ones(group, tmp_path):
    base = small_model("LlamaForCausalLM")
    seed_apart()
    dora = with_lora(sharded_copy(group, base), use_dora=True)
    if group.rank() == 0:
        dora.save_pretrained(tmp_path / "dora")
    headed = with_lora(sharded_copy(group, base), modules_to_save=["lm_head"])
    headed.save_pretrained(tmp_path / "headed")
    for name, model in [("dora", dora), ("headed", headed)]:
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / name)
        assert_close(loaded(**sample(base)).loss, model(**sample(base)).loss)


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str
)
@on_ranks(2, transports=["shm"])
def test_a_folder_with_weights_and_an_adapter(group, options, tmp_path):
    base = small_model("LlamaForCausalLM")
    base.save_pretrained(tmp_path)
    inputs, plain = sample(base), with_lora(base, **options)
    plain.save_pretrained(tmp_path, is_main_process=group.rank() == 0)
    torch.distributed.barrier(group)
    torch.manual_seed(100)  # transformers skips DoRA's magnitudes, and keeps those that it drew
    expected = type(base).from_pretrained(tmp_path)(**inputs).loss
    seed_apart()
    model = models.load(tmp_path, mesh_of(group))
    assert_close(model(**inputs).loss, expected)
    model.save_pretrained(tmp_path / "again")
    again = peft.PeftModel.from_pretrained(small_model("LlamaForCausalLM"), tmp_path / "again")
    assert_close(again(**inputs).loss, expected)
