"""Derived plans: what they cut, how fairly, and that the sharded model equals the unsharded one."""

import copy
import inspect
import json
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import anyshard
import jobs
import pool
from anyshard import Layout, Shard, models
from anyshard._pictures import cli
from pool import mesh_of, on_ranks
from small_models import assert_same_step, held, sample, sharded_copy, small_config, small_model

jobs.preload("anyshard.models", "small_models")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def plan_of(class_name, ranks, shares=None, **changes):
    config = small_config(getattr(transformers, class_name).config_class, **changes)
    return {name: cut for name, (cut,) in models.plan_for(config, ranks, shares=shares).items()}


def test_fused_and_interleaved_projections_keep_heads_whole():
    assert plan_of("GPT2LMHeadModel", 3)["transformer.h.0.attn.c_attn.weight"] == Shard(
        1, (2, 1, 1), 3, unit=16
    )
    neox = plan_of("GPTNeoXForCausalLM", 3)["gpt_neox.layers.0.attention.query_key_value.bias"]
    assert neox == Shard(0, (2, 1, 1), unit=48)
    phi = plan_of("Phi3ForCausalLM", 2)["model.layers.0.self_attn.qkv_proj.weight"]
    assert phi == Shard(0, (2, 2, 1, 1, 1, 1), unit=16)


def test_ranks_take_turns_at_the_key_head_that_is_left_over():
    plan = plan_of("LlamaForCausalLM", 2, num_attention_heads=8, num_key_value_heads=4)
    assert plan["model.layers.1.self_attn.k_proj.weight"] == Shard(0, (2, 2), unit=16)
    plan = plan_of("LlamaForCausalLM", 3)
    keys = [plan[f"model.layers.{i}.self_attn.k_proj.weight"].sizes for i in range(2)]
    assert keys == [(1, 1, 0), (1, 0, 1)]


@pytest.mark.parametrize("key_heads", [1, 2])
def test_few_key_heads_are_replicated_where_that_is_quicker(key_heads):
    plan = plan_of("LlamaForCausalLM", 4, num_attention_heads=16, num_key_value_heads=key_heads)
    assert plan["model.layers.0.self_attn.q_proj.weight"] == Shard(0, (4, 4, 4, 4), unit=16)
    assert "model.layers.0.self_attn.k_proj.weight" not in plan


def fractions_held(model, plan, ranks):
    def piece(name, x, rank):
        layout = Layout(x.shape, (ranks,), plan.get(name, [anyshard.Replicate()]))
        return torch.Size(layout.local_shape(rank)).numel()

    weights = dict(model.named_parameters())
    return [
        sum(piece(*each, rank) for each in weights.items()) / model.num_parameters()
        for rank in range(ranks)
    ]


@pytest.mark.parametrize(
    "shares", [(1, 1), (1, 1, 1), (1,) * 4, (1,) * 5, (2, 1, 1), (0.7, 0.3)], ids=str
)
def test_smollm2_is_dealt_fairly(shares):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(SMOL))
    plan = models.plan_for(model, len(shares), shares=shares)
    assert plan == models.plan_for(model.config, len(shares), shares=shares)
    assert fractions_held(model, plan, len(shares)) == pytest.approx(
        [s / sum(shares) for s in shares], rel=0.02
    )
    assert sum("k_proj" in name for name in plan) == 30  # and so the key-value cache is sharded


def test_planning_leaves_the_model_and_the_random_state_alone():
    model, calls = small_model("LlamaForCausalLM").train(), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert models.plan_for(model, 3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not calls and torch.equal(state, torch.get_rng_state())
    assert model.config._attn_implementation == "sdpa"


@on_ranks(3, transports=["shm"])
def test_one_rank_can_ask_for_the_plan_of_a_sharded_model(group):
    plain = small_model("LlamaForCausalLM")
    model = sharded_copy(group, plain)
    if group.rank() == 0:
        assert models.plan_for(model, 3) == models.plan_for(plain, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"world_size": 0}, "world_size must be 1 or more"), ({"shares": [1, 1]}, "2 shares for 3 ranks"),
     ({"shares": [1, -1, 1]}, "0 or more"), ({"model_or_config": SMOL}, "not str")],
)  # fmt: skip
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        models.plan_for(
            **{"model_or_config": transformers.LlamaConfig(), "world_size": 3} | arguments
        )


CAUSAL = """
    GPT2LMHeadModel Llama Phi3 GPTNeoX Bloom Falcon GPTBigCode Qwen3 Olmo2 Gemma2 Mixtral GptOss
    DeepseekV3 JetMoe DiffLlama Mamba2 Qwen3Next
"""


@pytest.mark.parametrize("name", [n if "Head" in n else f"{n}ForCausalLM" for n in CAUSAL.split()])
@on_ranks(3, transports=["shm"])
def test_causal_models(group, name):
    plain = small_model(name)
    model, inputs = sharded_copy(group, plain), sample(plain)
    assert held(model) < 0.5
    with warnings.catch_warnings():
        warnings.simplefilter("error", anyshard.GatherWarning)
        assert_same_step(model, plain, inputs)
        mask = (torch.arange(9) > torch.tensor([[2], [-1]])).long()
        options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
        ours, theirs = (
            x.generate(inputs["input_ids"], attention_mask=mask, **options) for x in (model, plain)
        )
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-4)


def other_inputs(name):
    ids, labels = torch.randint(5, 100, (2, 9)), torch.tensor([0, 1])
    return {
        "BertForMaskedLM": {"input_ids": ids, "labels": ids},
        "BertForSequenceClassification": {"input_ids": ids, "labels": labels},
        "T5ForConditionalGeneration": {"input_ids": ids, "labels": ids[:, :5].contiguous()},
        "BartForConditionalGeneration": {"input_ids": ids, "labels": ids[:, :5].contiguous()},
        "ViTForImageClassification": {"pixel_values": torch.randn(2, 3, 8, 8), "labels": labels},
        "WhisperForConditionalGeneration": {"input_features": torch.randn(2, 8, 20), "labels": ids},
    }[name]


OTHERS = {
    "BertForMaskedLM": {"is_decoder": False},
    "BertForSequenceClassification": {"is_decoder": False},
    "T5ForConditionalGeneration": {"is_decoder": False, "decoder_start_token_id": 0},
    "BartForConditionalGeneration": {"is_decoder": False},
    "ViTForImageClassification": {"image_size": 8, "patch_size": 4},
    "WhisperForConditionalGeneration": {"num_mel_bins": 8, "max_source_positions": 10},
}


@pytest.mark.parametrize("name", OTHERS)
@on_ranks(3, 4, transports=["c10d"])
def test_encoders_vision_and_speech(group, name):
    plain = small_model(name, **OTHERS[name])
    model = sharded_copy(group, plain)
    assert held(model) < 0.6
    assert_same_step(model, plain, other_inputs(name))


@settings(max_examples=8)
@given(
    key_heads=st.integers(1, 3),
    group_size=st.integers(1, 5),
    width=st.integers(1, 40),
    shares=st.lists(st.integers(0, 3), min_size=1, max_size=5).filter(
        lambda s: any(s) and len(s) != 4
    ),
    attention=st.sampled_from(["sdpa", "eager"]),
    tied=st.booleans(),
    transport=st.sampled_from(pool.ROUTES),
)
def test_any_sizes_on_any_shares(key_heads, group_size, width, shares, attention, tied, transport):
    def body(group):
        plain = small_model(
            "Qwen2ForCausalLM",
            num_key_value_heads=key_heads,
            num_attention_heads=key_heads * group_size,
            hidden_size=8 * key_heads * group_size,
            intermediate_size=width,
            tie_word_embeddings=tied,
            attn_implementation=attention,
        )
        model = sharded_copy(group, plain, shares=shares)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
        if shares[group.rank()] == 0:
            assert model.lm_head.weight.to_local().numel() == 0
        assert_same_step(model, plain, sample(plain))

    pool.run(body, len(shares), transport)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(60, 180), nn.Linear(60, 60)
        self.mlp = nn.Sequential(nn.Linear(60, 77), nn.GELU(), nn.Linear(77, 60))

    def forward(self, x):
        normed = x * x.square().mean(-1, keepdim=True).rsqrt()
        heads = (y.view(*x.shape[:2], 5, 12).transpose(1, 2) for y in self.qkv(normed).split(60, 2))
        y = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(y.transpose(1, 2).contiguous().view(x.shape))
        return x + self.mlp(x)


class HandWritten(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.tokens, self.places = nn.Embedding(131, 60), nn.Embedding(8, 60)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(60, 131, bias=False)
        if is_tied:
            self.tokens.weight = self.head.weight

    def forward(self, idx, targets=None):
        scores = self.head(self.blocks(self.tokens(idx) + self.places(torch.arange(idx.shape[1]))))
        if targets is None:
            return scores
        return SimpleNamespace(loss=nn.functional.cross_entropy(scores.flatten(0, 1), targets))


@pytest.mark.parametrize("is_tied", [False, True])
@on_ranks(3, transports=["shm"])
def test_a_hand_written_gpt_is_cut_by_heads_units_and_vocabulary(group, is_tied):
    plain = HandWritten(is_tied)
    model = sharded_copy(group, plain)
    dims = {"tokens": 0, "head": 0, "blocks.1.qkv": 0, "blocks.1.out": 1, "blocks.0.mlp.0": 0}
    assert {n: model.get_submodule(n).weight.placements[0].dim for n in dims} == dims
    assert held(model) < 0.42
    assert_same_step(model, plain, {"idx": torch.randint(131, (2, 5)), "targets": torch.arange(10)})


class Odd(nn.Module):
    """Sorts its hidden units, and so needs them whole. Only in training does it view them."""

    def __init__(self, sorts):
        super().__init__()
        self.up, self.down, self.sorts = nn.Linear(64, 100), nn.Linear(100, 64), sorts

    def forward(self, x):
        x = self.up(x).sort().values if self.sorts else self.up(x)
        return self.down(x.view(-1, 4, 25).softmax(-1).view(x.shape) if self.training else x)


@on_ranks(3, transports=["shm"])
def test_what_is_not_understood_stays_replicated_with_one_warning(group):
    plain = small_model("LlamaForCausalLM")
    plain.model.layers[1].mlp = Odd(sorts=True).eval()
    with pytest.warns(
        UserWarning, match=r"17\.\d% of the weights .* stay replicated.*mlp.up.weight"
    ) as seen:
        model = models.shard(copy.deepcopy(plain), mesh_of(group))
    assert len(seen) == 1 and seen[0].filename == inspect.currentframe().f_code.co_filename
    assert_same_step(model, plain, sample(plain))


@on_ranks(3, transports=["shm"])
def test_a_view_that_the_plan_did_not_foresee_moves_data(group):
    plain = small_model("LlamaForCausalLM")
    plain.model.layers[1].mlp = Odd(sorts=False)
    model = sharded_copy(group, plain)
    assert_same_step(model, plain, sample(plain))
    with pytest.raises(anyshard.ViewError):
        model.model.layers[1].mlp.up.bias.view(4, 25)


@on_ranks(3, transports=["shm"])
def test_ranks_that_disagree_all_raise(group):
    with pytest.raises(anyshard.MismatchError, match="shares"):
        sharded_copy(group, small_model("LlamaForCausalLM"), shares=(1, 1, 1 + group.rank()))
    with pytest.raises(ValueError, match="sharded already"):
        models.shard(sharded_copy(group, small_model("LlamaForCausalLM")), mesh_of(group))


def test_the_command_shows_a_70b_model(tmp_path):
    sizes = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "vocab_size": 128256,
    }
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=64, num_key_value_heads=8, dtype="bfloat16"
    )
    config.save_pretrained(tmp_path)
    command = [sys.executable, "-Xutf8", "-m", "anyshard", "plan", tmp_path, "--ranks", "3"]
    text = subprocess.check_output([*command, "--shares", "2,1,1"], text=True)
    assert (
        "131.42 GiB" in text
        and "self_attn.k_proj.weight" in text
        and "Shard(0, (512, 256, 256))" in text
    )
    assert "rank 0: 65.71 GiB" in text and "rank 2: 32.86 GiB" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [("--ranks 0", "--ranks must be"), ("--ranks 1000000", "from 1 to 4096"),
     ("--ranks 2 --shares 1e308,1e308", "the limit of a share is 1e+300"),
     ("--ranks 2 --shares 1", "1 shares for 2"),
     ("--ranks 2 --shares a", "not a list of numbers"), ("--ranks 2", "has no config.json")],
)  # fmt: skip
def test_the_command_names_what_is_wrong(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "plan", str(tmp_path), *words.split()])
    with pytest.raises(SystemExit):
        cli.main()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("entries", "message"),
    [({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, and the limit is 4096"),
     ({"text_config": {"n_layer": 10**9}}, "the limit is 4096"),
     ({"vocab_size": 10**12}, "the limit is 16777216"),
     ({"architectures": ["\x1b[31mRed"]}, r"has no \x1b[31mRed"),
     ({"model_type": "\x1b[31mred"}, r"\x1b[31mred")],
)  # fmt: skip
def test_the_command_refuses_a_configuration(entries, message, tmp_path, monkeypatch, capfd):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", **entries}))
    monkeypatch.setattr(sys, "argv", ["", "plan", str(tmp_path), "--ranks", "2"])
    with pytest.raises(SystemExit):
        cli.main()
    assert message in (text := capfd.readouterr().err) and "\x1b" not in text


@pytest.mark.parametrize("suffix", [".txt", ".html", ".svg"])
def test_the_command_shows_a_name_as_text(suffix, tmp_path, monkeypatch):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}
    name, output = "\x1b[31m\u202e\n", tmp_path / f"plan{suffix}"
    config = transformers.XmodConfig(**sizes, languages=[name], default_language=name)
    config.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", *f"plan {tmp_path} --ranks 2 --output {output}".split()])
    cli.main()
    text = output.read_text()
    assert r"\x1b[31m\u202e\n" in text and not {"\x1b", "\u202e"} & set(text)
