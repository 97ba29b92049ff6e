"""A sharded model with the tools that people use: generate, pipeline, compile and diffusers."""

import copy
import inspect
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import transformers

import anyshard
import jobs
from anyshard import models
from pool import mesh_of, on_ranks
from small_models import assert_same_step, sample, sharded_copy, small_model, whole

jobs.preload("anyshard.models", "small_models")
GPT2 = "distilbert/distilgpt2"


def assert_same_on_all_ranks(x, group):
    assert all(torch.equal(x, each) for each in anyshard.comm.all_gather_list(x, group=group))


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "num_return_sequences": 2},
     {"num_beams": 3, "bad_words_ids": [[7]], "no_repeat_ngram_size": 2},
     {"cache_implementation": "static"}, {"max_time": 1e-9}],
    ids=lambda options: next(iter(options)),
)  # fmt: skip
@on_ranks(3)
def test_generate_gives_what_the_first_rank_would_alone(group, options):
    plain = small_model("LlamaForCausalLM")
    model, ids = sharded_copy(group, plain), sample(plain)["input_ids"]
    torch.manual_seed(0)
    expected = plain.generate(ids, max_new_tokens=6, **options)
    before = torch.manual_seed(group.rank()).get_state()
    tokens = model.generate(ids, max_new_tokens=6, **options)
    assert type(tokens) is torch.Tensor and torch.equal(tokens, expected)
    assert group.rank() == 0 or torch.equal(torch.get_rng_state(), before)


@on_ranks(3, transports=["shm"])
def test_the_cache_is_sharded_and_the_loss_fused(group):
    model = sharded_copy(group, small_model("LlamaForCausalLM"))
    with anyshard.trace() as seen:
        result = model(**sample(model) | {"use_cache": True})
    assert [call.name for call in seen.calls] == ["all_reduce"] * 5 + ["all_gather"]
    assert type(result.loss) is torch.Tensor and result.logits.placements[0].dim == 2
    assert result.past_key_values.layers[0].keys.to_local().shape[1] == [1, 1, 0][group.rank()]


@on_ranks(2, transports=["shm"])
def test_streaming_and_pipelines(group):
    model, tokenizer = (
        models.load(GPT2, mesh_of(group)),
        transformers.AutoTokenizer.from_pretrained(GPT2),
    )
    options = {"max_new_tokens": 4, "do_sample": False}
    streamer = transformers.TextIteratorStreamer(tokenizer, timeout=60)
    inputs = tokenizer("One, two,", return_tensors="pt")
    expected = tokenizer.decode(type(model).from_pretrained(GPT2).generate(**inputs, **options)[0])
    thread = threading.Thread(target=lambda: model.generate(**inputs, **options, streamer=streamer))
    thread.start()
    assert "".join(streamer) == expected
    thread.join()
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    assert pipeline("One, two,", **options) == [{"generated_text": expected}]


@pytest.mark.parametrize(
    ("task", "name"),
    [("fill-mask", "BertForMaskedLM"), ("text-classification", "BertForSequenceClassification"),
     ("feature-extraction", "BertModel")],
)  # fmt: skip
@on_ranks(3, transports=["shm"])
def test_pipelines_of_encoders(group, task, name):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(126))]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    plain = small_model(name, is_decoder=False)
    pipelines = (
        transformers.pipeline(task, x, tokenizer=tokenizer)
        for x in (sharded_copy(group, plain), plain)
    )
    ours, theirs = (pipeline("w1 [MASK] w3")[0] for pipeline in pipelines)
    if task == "feature-extraction":
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    else:
        assert ours == pytest.approx(theirs, abs=1e-4)


@on_ranks(3, transports=["shm"])
def test_dropout_and_skipped_layers_agree_however_ranks_are_seeded(group):
    model = sharded_copy(group, small_model("OPTForCausalLM", layerdrop=0.5, dropout=0.3)).train()
    torch.manual_seed(group.rank())
    losses = torch.stack([model(**sample(model)).loss.detach() for _ in range(4)])
    assert len(losses.unique()) == 4
    assert_same_on_all_ranks(losses, group)


@on_ranks(3, transports=["shm"])
def test_copies_checkpointing_and_signatures(group):
    plain = small_model("LlamaForCausalLM")
    model = sharded_copy(group, plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    with anyshard.saving_pieces():
        pickled = pickle.dumps(model)
    copies = [copy.deepcopy(model), pickle.loads(pickled)]
    model.lm_head.weight.data.zero_()
    for each in copies:
        each.gradient_checkpointing_enable()
        assert_same_step(each.train(), copy.deepcopy(plain), sample(plain))


@on_ranks(3, transports=["shm"])
def test_new_tokens_get_the_same_rows_on_every_rank(group):
    model = sharded_copy(group, small_model("GPT2LMHeadModel"))
    torch.manual_seed(group.rank())
    rows = whole(model.resize_token_embeddings(140, mean_resizing=False).weight).detach()
    assert rows.shape == (140, 64)
    assert_same_on_all_ranks(rows, group)


@on_ranks(2, transports=["shm"])
def test_ranks_stop_together_however_the_time_limit_is_given(group):
    model = sharded_copy(group, small_model("LlamaForCausalLM"))
    ids, seconds = sample(model)["input_ids"], [1e-9, 1e9][group.rank()]
    config = transformers.GenerationConfig(max_new_tokens=5, max_time=seconds)
    assert model.generate(ids, config).shape == (2, 10)
    own = transformers.StoppingCriteriaList([transformers.MaxTimeCriteria(seconds)])
    assert model.generate(ids, None, None, own, max_new_tokens=5).shape == (2, 10)
    model.generation_config.max_time = seconds
    assert model.generate(ids, transformers.GenerationConfig(max_new_tokens=5)).shape == (2, 10)


@on_ranks(2, transports=["shm"])
def test_a_plain_model_compiles_once_beside_a_sharded_one(group):
    sharded_copy(group, small_model("LlamaForCausalLM"))
    plain, graphs = small_model("Qwen3ForCausalLM"), []
    compiled = torch.compile(plain, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(5):
        compiled(sample(plain)["input_ids"])
        torch.nn.Sequential(torch.nn.Linear(1, 1))
    assert len(graphs) == 1


IMPORTING = """
import peft, torch, transformers
owners = [
    transformers.Trainer, transformers.TrainingArguments, transformers.PreTrainedModel,
    peft.PeftModel, peft.LoraModel, torch.nn.Module,
]
def snapshot():
    hooks = {k: dict(x) for k, x in vars(torch.nn.modules.module).items() if k.endswith("_hooks")}
    assert len(hooks) > 5
    return hooks, [dict(vars(each)) for each in owners]
before = snapshot()
import anyshard.models
assert snapshot() == before
"""


def test_importing_changes_no_stock_class_and_adds_no_hook():
    subprocess.run([sys.executable, "-c", IMPORTING], check=True)


@on_ranks(2, transports=["shm"])
def test_a_diffusers_pipeline_gives_the_picture_on_every_rank(group):
    import diffusers

    blocks = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        8, down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], cross_attention_dim=8,
        attention_head_dim=2, **blocks,
    )  # fmt: skip
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**blocks), None, None, unet, scheduler, None, None, None, False
    )
    latents = torch.randn(1, 4, 8, 8)
    options = {"prompt_embeds": torch.randn(1, 3, 8), "guidance_scale": 1, "num_inference_steps": 2}
    cut = anyshard.distribute(latents, mesh_of(group), [anyshard.Shard(2, (5, 3))])
    ours, theirs = (np.array(pipeline(latents=x, **options).images[0], int) for x in (cut, latents))
    assert theirs.std() > 5 and abs(ours - theirs).max() <= 1
