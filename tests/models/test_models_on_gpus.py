"""`anyshard.models` with each rank on a device of its own."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing import assert_close

import anyshard
import gpus
import jobs
import pool
from anyshard import MismatchError, Shard
from pool import GPU, on_device, on_ranks, seed_apart
from small_models import assert_same_step, sample, sharded_copy, small_model

models = pytest.importorskip("anyshard.models")  # which needs accelerate
jobs.preload("anyshard.models", "small_models")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.* stay replicated")]


def both(group, name="LlamaForCausalLM"):
    plain = small_model(name)
    model = sharded_copy(group, plain)
    seed_apart()
    return model, plain.to(pool.device()), {k: on_device(x) for k, x in sample(plain).items()}


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM"])
@on_ranks(3, transports=[GPU])
def test_a_step_of_other_families(group, name):
    assert_same_step(*both(group, name))


def waits_of(step):
    step()  # connects, and fills the caches
    with gpus.counting_waits() as waits:
        step()
        count = waits()
    torch.accelerator.synchronize()
    return count


@gpus.needs_nccl
@on_ranks(3, transports=[GPU, pool.ACROSS_HOSTS[1]])
def test_the_host_waits_as_for_the_unsharded_model_and_once_for_the_verdict(group):
    *pair, inputs = both(group)

    def counts(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        with torch.no_grad():
            cache = model(inputs["input_ids"]).past_key_values

        def train():
            model.train()(**inputs).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        @torch.no_grad()
        def decode():
            token = inputs["input_ids"][:, -1:]
            for _ in range(2):
                token = model.eval()(token, past_key_values=cache).logits.argmax(-1)

        def generate(**options):
            return lambda: model.generate(
                inputs["input_ids"], min_new_tokens=5, max_new_tokens=5, **options
            )

        steps = train, decode, generate(), generate(do_sample=True, top_p=0.9)
        return torch.tensor(list(map(waits_of, steps)))

    ours, theirs = map(counts, pair)
    assert (ours <= theirs + torch.tensor([1, 0, 1, 1])).all(), (ours, theirs)


@on_ranks(3, transports=[GPU])
def test_each_rank_passes_its_own_tokens(group):
    model, plain, inputs = both(group)
    own = inputs["input_ids"] + (group.rank() == 1)
    for call in (
        lambda: model(own, labels=own).loss.backward(),
        torch.no_grad()(lambda: model(own, labels=own).loss.item()),
        lambda: model(own).logits[0, 0, 0].item(),
        lambda: model.generate(own, min_new_tokens=2, max_new_tokens=2),
    ):
        with pytest.raises(MismatchError, match="operand 1 of embedding.* differs between ranks"):
            call()
    model.zero_grad()
    assert_same_step(model, plain, inputs)


@on_ranks(3, transports=[GPU])
def test_sampling_on_a_thread_whose_current_device_is_another(group):
    model, plain, inputs = both(group)
    options = {"inputs": inputs["input_ids"], "do_sample": True, "max_new_tokens": 8}
    with ThreadPoolExecutor() as threads:
        tokens = threads.submit(model.generate, **options).result()
        x = threads.submit(anyshard.distribute, torch.ones(4), pool.mesh_of(group), [Shard(0)])
        assert x.result().device == tokens.device
    torch.manual_seed(100)  # the first rank's
    assert_close(tokens, plain.generate(**options))


def test_load_without_a_mesh_takes_each_ranks_device(tmp_path):
    plain, ranks = small_model("LlamaForCausalLM"), min(gpus.COUNT, 3)
    plain.save_pretrained(tmp_path)

    def body(rank):
        jobs.as_under_torchrun(rank)
        os.environ["MASTER_PORT"] = str(port)
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        dist.destroy_process_group()
        model = models.load(tmp_path)
        device = torch.device(gpus.TYPE, rank)
        assert {x.device for x in (*model.parameters(), *model.buffers())} == {device}
        inputs = {name: x.to(device) for name, x in sample(plain).items() if name != "use_cache"}
        assert_same_step(model, copy.deepcopy(plain).to(device), inputs)

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = store.port
    jobs.run(body, ranks)


ROWS = torch.randint(5, 100, (11, 9), generator=torch.Generator().manual_seed(0))


def outcome_of(kind, model, folder, batch=2, resume=None, **options):
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    args = transformers.TrainingArguments(
        folder, max_steps=4, per_device_train_batch_size=batch, gradient_accumulation_steps=2,
        learning_rate=1e-3, save_steps=2, logging_steps=1, disable_tqdm=True, **options,
    )  # fmt: skip
    trainer = kind(model, args, train_dataset=data, eval_dataset=data[:7])
    trainer.train(resume)
    log = [[x["loss"], x["grad_norm"]] for x in trainer.state.log_history if "loss" in x]
    return torch.tensor(log), trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_the_trainer_follows_the_stock_one_on_the_cpu_and_resumes(shape, tmp_path):
    plain = small_model("LlamaForCausalLM")
    plain.save_pretrained(tmp_path / "start")
    expected = outcome_of(transformers.Trainer, plain, tmp_path / "stock", use_cpu=True)

    def body(rank):
        jobs.as_under_torchrun(rank)
        os.environ["LOCAL_RANK"] = str(gpus.module.current_device())
        mesh = dist.init_device_mesh(gpus.TYPE, shape)

        def outcome(folder, resume=None):
            model = models.load(tmp_path / "start", mesh)
            result = outcome_of(models.Trainer, model, folder, 2 // len(shape), resume)
            assert {x.device.type for x in model.parameters()} == {gpus.TYPE}
            return result

        first = outcome(tmp_path / "ours")
        return first, outcome(tmp_path / "again", str(tmp_path / "ours" / "checkpoint-2"))

    for outcomes in jobs.run_on_gpus(body, torch.Size(shape).numel()):
        assert_close(outcomes, (expected, expected), rtol=1e-3, atol=1e-3)
