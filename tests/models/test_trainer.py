"""models.Trainer against the stock one in one process."""

import json
import shutil
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

import anyshard
import jobs
from anyshard import models
from jobs import as_under_torchrun
from released.write_trainer_checkpoint import losses_of, trainer_in
from small_models import small_config, small_model, whole, with_lora

jobs.preload("anyshard.models", "small_models", "peft")
pytestmark = [pytest.mark.internals, pytest.mark.filterwarnings("ignore:.* stay replicated")]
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


@pytest.mark.parametrize(
    ("name", "lora", "use_cpu", "mesh"),
    [("MixtralForCausalLM", False, True, (3,)), ("LlamaForCausalLM", True, False, (3,)),
     ("LlamaForCausalLM", False, True, (2, 2))],
    ids=str,
)  # fmt: skip
@pytest.mark.ranks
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


def arguments(folder, **options):
    usual = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
    usual |= {"use_cpu": True, "disable_tqdm": True, "optim": "sgd", "learning_rate": 0.1}
    return transformers.TrainingArguments(folder, **usual | options)


def result_of(trainer, resume=None):
    trainer.train(resume)
    weights = anyshard.full_state_dict(trainer.model)
    return losses_of(trainer), {k.removeprefix("_orig_mod."): x for k, x in weights.items()}


def assert_as_one_process(run, tmp_path, ranks=2):
    """`run(kind, shard, folder)` gives what to compare."""
    torch.manual_seed(100)
    expected = run(transformers.Trainer, lambda model: model, tmp_path / "stock")

    def body(rank):
        as_under_torchrun(rank)
        torch.manual_seed(100 + rank)
        return run(models.Trainer, models.shard, tmp_path / "ours")

    for result in jobs.run(body, ranks):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)


def llama(kind=transformers.LlamaForCausalLM):
    """Drawn by each rank for itself."""
    return kind(small_config(transformers.LlamaConfig))


class Classifier(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, nn.Sequential(nn.Dropout(0.3), nn.Linear(64, 131))

    def forward(self, input_ids, labels):
        scores = self.head(self.body(input_ids).last_hidden_state)
        return {"loss": F.cross_entropy(scores.flatten(0, 1), labels.flatten())}


def by_hand(model):
    if not dist.is_initialized():
        return model
    plan = {"*.up_proj.weight": [anyshard.Shard(0, (104, 0))]}
    return anyshard.shard_module(model, dist.init_device_mesh("cpu", (2,)), plan)


OWN_MODULES = {
    "round a sharded body": lambda shard: Classifier(shard(llama(transformers.LlamaModel))),
    "sharded whole": lambda shard: shard(Classifier(llama(transformers.LlamaModel))),
    "sharded by hand": lambda _: Classifier(by_hand(llama(transformers.LlamaModel))),
    "plain": lambda _: Classifier(llama(transformers.LlamaModel)),
}


@pytest.mark.parametrize("name", OWN_MODULES)
@pytest.mark.ranks
def test_any_module_trains_saves_and_resumes(name, tmp_path):
    def run(kind, shard, folder):
        def start():
            args = arguments(folder, optim="adamw_torch", learning_rate=1e-3, adam_epsilon=1e-3)
            return kind(OWN_MODULES[name](shard), args, train_dataset=DATA)

        first = result_of(start())
        saved = safetensors.torch.load_file(folder / "checkpoint-4" / "model.safetensors")
        return first, saved, result_of(start(), str(folder / "checkpoint-2"))

    assert_as_one_process(run, tmp_path)


@pytest.mark.parametrize("shape", [(2,), pytest.param((2, 2), marks=pytest.mark.long)], ids=str)
def test_torch_compile_in_the_arguments_compiles_the_sharded_step(shape, tmp_path):
    def run(kind, _, folder):
        model, options = small_model("LlamaForCausalLM", num_hidden_layers=1), {}
        if kind is models.Trainer:
            model = models.shard(model, dist.init_device_mesh("cpu", shape))
            options = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
        args = arguments(folder, optim="sgd", **options)
        args.per_device_train_batch_size = 2 // (len(shape) if options else 1)
        trainer = kind(model, args, train_dataset=DATA[:8], eval_dataset=DATA[:4])
        result, counts = (
            (result_of(trainer), trainer.evaluate()["eval_loss"]),
            torch._dynamo.utils.counters,
        )
        assert not options or (
            counts["stats"]["calls_captured"] > 100 and not counts["graph_break"]
        )
        return result

    assert_as_one_process(run, tmp_path, torch.Size(shape).numel())


def test_a_compiled_model_is_saved_under_its_own_names(tmp_path):
    def run(kind, shard, folder):
        def start():
            model = shard(llama())
            model = torch.compile(model, backend="eager") if kind is models.Trainer else model
            return kind(
                model,
                arguments(folder, remove_unused_columns=False),
                train_dataset=DATA,
            )

        first = result_of(start())
        saved = transformers.LlamaForCausalLM.from_pretrained(folder / "checkpoint-4").state_dict()
        return first, saved, result_of(start(), str(folder / "checkpoint-2"))

    assert_as_one_process(run, tmp_path)


@pytest.mark.ranks
def test_model_init(tmp_path):
    def run(kind, shard, folder):
        return result_of(
            kind(None, arguments(folder), None, DATA, model_init=lambda: shard(llama()))
        )

    assert_as_one_process(run, tmp_path)


@pytest.mark.parametrize("strategy", ["batch_rebalance", "group_by_length"])
@pytest.mark.ranks
def test_every_sampler_sees_all_the_data(strategy, tmp_path):
    def run(kind, shard, folder):
        seen = []

        def collate(rows):
            seen.extend(int(row["input_ids"].sum()) for row in rows)
            return transformers.default_data_collator(rows)

        args = arguments(folder, train_sampling_strategy=strategy, max_steps=-1, num_train_epochs=1)
        result = result_of(kind(shard(llama()), args, collate, DATA[:8]))
        assert len(set(seen)) == 8
        return seen, result

    assert_as_one_process(run, tmp_path)


@pytest.mark.ranks
def test_a_plain_model_whose_loss_shards_the_tokens(tmp_path):
    def run(kind, _, folder):
        class Mine(kind):
            def compute_loss(self, model, inputs, **_):
                ids = inputs["input_ids"]
                if dist.is_initialized():
                    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
                    ids = anyshard.distribute(ids, mesh, [anyshard.Shard(1)], src_data_rank=None)
                return model(ids, labels=inputs["labels"]).loss

        return result_of(Mine(llama(), arguments(folder), train_dataset=DATA))

    assert_as_one_process(run, tmp_path)


def test_code_on_the_trainer_sees_one_process_and_one_rank_writes(tmp_path):
    def body(rank):
        as_under_torchrun(rank)
        seen, args = [], arguments(tmp_path)

        class Watcher(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                counts = args.world_size, accelerate.PartialState().num_processes
                indices = args.process_index, trainer.accelerator.process_index
                seen.append((*counts, *indices, len(accelerate.utils.gather(torch.ones(1)))))
                if state.is_world_process_zero:
                    torch.rand(1)
                    control.should_training_stop = state.global_step == 2

        trainer = models.Trainer(models.shard(llama()), args, None, DATA, callbacks=[Watcher()])
        trainer.train()
        assert seen == [(1, 1, 0, 0, 1)] * 2
        assert (trainer.args.world_size, trainer.accelerator.num_processes) == (1, 1)
        assert accelerate.utils.gather(torch.tensor([rank])).tolist() == [0, 1]
        writes = args.should_save, args.should_log, trainer.accelerator.is_main_process
        assert {*writes, trainer.is_world_process_zero()} == {rank == 0}

    jobs.run(body, 2)


def test_what_the_trainer_refuses(tmp_path):
    with pytest.raises(TypeError, match="must come first"):
        type("Mine", (transformers.Seq2SeqTrainer, models.Trainer), {})

    def body(rank):
        as_under_torchrun(rank)
        with pytest.raises(ValueError, match="takes no use_liger_kernel"):
            models.Trainer(llama(), arguments(tmp_path, use_liger_kernel=True))
        trainer = models.Trainer(models.shard(llama()), arguments(tmp_path), None, DATA)
        with pytest.raises(ValueError, match="No valid checkpoint"):
            trainer.train(resume_from_checkpoint=True)
        with pytest.raises(NotImplementedError, match="each would draw its own trials"):
            trainer.hyperparameter_search()

    jobs.run(body, 2)


@pytest.mark.parametrize("second", ["stock", "ours in one process", "ours"])
def test_the_later_of_two_runs_in_one_folder_is_resumed(second, tmp_path):
    def run(kind, rate, resume=None):
        args = arguments(tmp_path, optim="adamw_torch", learning_rate=rate, adam_epsilon=1e-3)
        model = small_model("LlamaForCausalLM")
        model = models.shard(model) if kind is models.Trainer else model
        return result_of(kind(model, args, train_dataset=DATA), resume)

    def on_ranks(*args):
        return jobs.run(lambda rank: as_under_torchrun(rank) or run(models.Trainer, *args), 2)[0]

    run(transformers.Trainer, 0.05) if second == "ours" else on_ranks(0.05)
    (tmp_path / "checkpoint-2" / "notes.txt").write_text("mine")
    kind = transformers.Trainer if second == "stock" else models.Trainer
    expected = on_ranks(1e-3) if second == "ours" else run(kind, 1e-3)
    for file in (tmp_path / "checkpoint-2").glob("optimizer-sharded/*"):
        file.touch()  # as a copy of the folder may
    resumed = on_ranks(1e-3, str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-5)
    assert (tmp_path / "checkpoint-2" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("ranks", [0, 3])
def test_a_released_checkpoint_resumes(ranks, tmp_path):
    shutil.copytree(
        Path(__file__).parents[1] / "released" / "trainer-v1", tmp_path, dirs_exist_ok=True
    )
    (tmp_path / "checkpoint-4").mkdir()  # as a killed writer of that release left it

    def resume(rank=None):
        if ranks:
            as_under_torchrun(rank)
        trainer = trainer_in(tmp_path)
        trainer.train(resume_from_checkpoint=True)
        return losses_of(trainer)

    losses = jobs.run(resume, ranks)[-1] if ranks else resume()
    assert losses == pytest.approx(json.loads((tmp_path / "losses.json").read_text()), rel=1e-4)
