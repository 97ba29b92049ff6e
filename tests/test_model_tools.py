"""A sharded model with the tools that people use: generate, pipeline, PEFT and the Trainer."""

import copy
import inspect
import os
import pickle
import threading

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import anyshard
import jobs
from anyshard import ShardedTensor, models
from pool import mesh_of, on_ranks
from small_models import assert_same_step, sample, sharded_copy, small_model, whole

jobs.preload("anyshard.models", "small_models", "peft")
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


def with_lora(model, **options):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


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


ROWS = torch.randint(5, 100, (11, 9), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]


def trainer_for(kind, model, folder, batch=2, **options):
    args = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        per_device_eval_batch_size=3,
        save_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        load_best_model_at_end=True,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **options,
    )
    return kind(model, args, train_dataset=DATA, eval_dataset=DATA[:7])


def outcome_of(trainer, resume=None):
    trainer.train(resume)
    log = [
        [each["loss"], each["grad_norm"]] for each in trainer.state.log_history if "loss" in each
    ]
    predicted = trainer.predict(DATA[:5])
    return torch.tensor(log), trainer.evaluate()["eval_loss"], torch.tensor(predicted.predictions)


def as_under_torchrun(rank):
    ranks = str(dist.get_world_size())
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", OMP_NUM_THREADS="1")


@pytest.mark.parametrize(
    ("name", "lora", "use_cpu", "mesh"),
    [("MixtralForCausalLM", False, True, (3,)), ("LlamaForCausalLM", True, False, (3,)),
     ("LlamaForCausalLM", False, True, (2, 2))],
    ids=str,
)  # fmt: skip
def test_the_trainer_follows_the_stock_one_and_resumes_on_other_ranks(
    name, lora, use_cpu, mesh, tmp_path
):
    small_model(name).save_pretrained(tmp_path / "start")

    def start(device_mesh=None):
        model = models.load(tmp_path / "start", device_mesh)
        torch.manual_seed(0)
        return with_lora(model) if lora else model

    expected = outcome_of(
        trainer_for(transformers.Trainer, start(), tmp_path / "stock", use_cpu=True)
    )

    def train(rank):
        as_under_torchrun(rank)
        model = start(dist.init_device_mesh("cpu", mesh))
        with pytest.raises(TypeError, match="use anyshard.models.Trainer"):
            trainer_for(transformers.Trainer, model, tmp_path / "refused", use_cpu=use_cpu)
        trainer = trainer_for(
            models.Trainer, model, tmp_path / "ours", 2 // len(mesh), use_cpu=use_cpu
        )
        assert trainer.is_world_process_zero() == (rank == 0)
        return outcome_of(trainer)

    def resume(rank):
        as_under_torchrun(rank)
        folders = ["ours"] if name.startswith("Mixtral") else ["ours", "stock"]
        return [
            outcome_of(
                trainer_for(models.Trainer, start(), tmp_path / "again", use_cpu=use_cpu),
                str(tmp_path / each / "checkpoint-2"),
            )
            for each in folders
        ]

    for outcome in [*jobs.run(train, torch.Size(mesh).numel()), *jobs.run(resume, 2)[1]]:
        torch.testing.assert_close(outcome, expected, rtol=1e-3, atol=1e-3)


def test_the_trainer_gives_all_ranks_the_first_ones_batches(tmp_path):
    def body(rank):
        as_under_torchrun(rank)
        trainer = trainer_for(
            models.Trainer, models.shard(small_model("LlamaForCausalLM")), tmp_path, use_cpu=True
        )
        trainer.train_dataset = DATA[rank:] + DATA[:rank]
        trainer.eval_dataset = DATA[rank : rank + 4]
        trainer.train()
        return whole(trainer.model.lm_head.weight).detach(), trainer.evaluate()["eval_loss"]

    torch.testing.assert_close(*jobs.run(body, 2), rtol=0, atol=0)
