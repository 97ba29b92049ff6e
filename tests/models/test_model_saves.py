"""A save holds what `transformers` would write, and is whole or absent whenever it is stopped."""

import itertools
import os
import shutil
import signal
import sys
import time

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

import anyshard
import jobs
from anyshard import models
from anyshard.models import _agreement
from anyshard.models._files import replacing
from pool import mesh_of, on_ranks, seed_apart
from released.write_trainer_checkpoint import losses_of, trainer_in
from small_models import sharded_copy, small_model, with_lora

jobs.preload("anyshard.models", "small_models", "peft")
pytestmark = [pytest.mark.internals, pytest.mark.filterwarnings("ignore:.* stay replicated")]


def contents(folder):
    return {file.name: safetensors.torch.load_file(file) for file in folder.glob("*.safetensors")}


def with_extras(model):
    extras = {"step": torch.tensor(3), "none": torch.zeros(0, 2), "flags": torch.tensor([True])}
    return model.state_dict() | extras | {"average": model.lm_head.weight.detach()[:7] / 2}


STATES = {
    "compiled": lambda model: torch.compile(model).state_dict(),
    "extra keys": with_extras,
    "a part": lambda model: {k: x for k, x in model.state_dict().items() if "attn" in k},
    "only the tied head": lambda model: {"lm_head.weight": model.lm_head.weight},
    "untied copies": lambda model: {k: x.bfloat16() for k, x in model.state_dict().items()},
}


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
@on_ranks(3)
def test_a_given_state_is_written_as_transformers_would(group, name, tmp_path):
    plain = small_model(name, tie_word_embeddings=True)
    seed_apart()
    model = sharded_copy(group, plain, shares=(2, 0, 1))
    for case, state_of in STATES.items():
        plain.save_pretrained(tmp_path / case / "stock", state_dict=state_of(plain))
        model.save_pretrained(tmp_path / case / "ours", state_dict=state_of(model))
        ours, stock = (contents(tmp_path / case / each) for each in ("ours", "stock"))
        assert stock["model.safetensors"]
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)


@on_ranks(2, transports=["shm"])
def test_a_state_that_cannot_be_written_changes_nothing(group, tmp_path):
    model = sharded_copy(group, small_model("LlamaForCausalLM"))
    model.save_pretrained(tmp_path)
    before, state = {x.name: x.read_bytes() for x in tmp_path.iterdir()}, model.state_dict()
    faults = {
        "is no tensor": {"note": "text"},
        "cannot store 'z'": {"z": torch.zeros(1, dtype=torch.complex128)},
        "checksum": {f"rank {group.rank()}": torch.tensor(0)},
        "shared tensors": {"again": state["model.layers.0.mlp.up_proj.weight"]},
    }
    for message, extra in faults.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            model.save_pretrained(tmp_path, state_dict=state | extra)
    dist.barrier(group)
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == before


OTHERS = [
    "model.safetensors.json", "model.safetensors.bak", "model.fp16.safetensors",
    "model-best.safetensors",
    "model-20260101-00001-of-00002.safetensors", "model.fp16-00001-of-00002.safetensors",
    "model.safetensors.index.fp16.json", "adapter_model.safetensors", ".saving-notes", "model.json",
]  # fmt: skip


@on_ranks(2, transports=["shm"])
def test_a_save_deletes_only_the_weights_of_an_earlier_one(group, tmp_path):
    plain = small_model("LlamaForCausalLM")
    model = sharded_copy(group, plain)
    plain.save_pretrained(tmp_path, max_shard_size="100KB")
    for name in OTHERS:
        (tmp_path / name).touch()
    for size, files in [("100KB", 5), ("100KB", 5), ("200KB", 3), ("1GB", 1), ("100KB", 5)]:
        model.save_pretrained(tmp_path, max_shard_size=size)
        names = {file.name for file in tmp_path.iterdir()}
        assert names >= set(OTHERS) and len(names) == len(OTHERS) + 2 + files
        torch.testing.assert_close(
            type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict()
        )


@on_ranks(3)
def test_a_save_on_the_first_rank_alone_raises_soon(group, tmp_path):
    model = sharded_copy(group, small_model("LlamaForCausalLM"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_agreement, "PATIENCE", 0.3)
        if group.rank() == 0:
            with pytest.raises(anyshard.MismatchError, match="2 of the other 2 ranks did not"):
                model.save_pretrained(tmp_path)
            assert not list(tmp_path.iterdir())
        dist.barrier(group)
        time.sleep(0.6 * (group.rank() == 0))  # the others wait for the first rank
        model.save_pretrained(tmp_path)
    assert models.load(tmp_path, mesh_of(group))


def before_each_file_operation(act):
    """Calls `act(count)` for the rest of this process's life. Gives a function that ends that."""
    counter, is_busy = itertools.count(), False

    def hook(event, args):
        nonlocal is_busy
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and args[2] & os.O_CREAT
        if not is_busy and (writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")):
            is_busy = True
            try:
                act(next(counter))
            finally:
                is_busy = False

    def end():
        nonlocal is_busy
        is_busy = True

    sys.addaudithook(hook)
    return end


def left_by_a_kill(prepare, folder, is_real):
    """`prepare()` gives the function that saves to `folder`. Gives a copy of the folder from before
    each of the first rank's file operations, and from the end.

    A real kill needs new ranks for each operation. A copy made just before it has the same files.
    """
    if not is_real:

        def copying(rank):
            save = prepare()
            if rank == 0:
                before_each_file_operation(lambda n: shutil.copytree(folder, f"{folder}-{n:03}"))
            save()

        jobs.run(copying, 2)
        return [*sorted(folder.parent.glob(f"{folder.name}-*")), folder]
    start, copies = folder.rename(folder.with_name("start")), []
    for last in itertools.count():

        def dying(rank, last=last):
            save = prepare()
            if rank == 0:
                before_each_file_operation(
                    lambda n: n == last and os.kill(os.getpid(), signal.SIGKILL)
                )
            try:
                save()
            except (RuntimeError, torch.distributed.checkpoint.CheckpointException):
                return False
            return True

        shutil.copytree(start, folder)
        (has_ended,) = jobs.run(dying, 2, lost=[0])
        copies.append(folder.rename(f"{folder}-{last:03}"))
        if has_ended:
            return copies


def version(number, **changes):
    model = small_model("LlamaForCausalLM", num_hidden_layers=1, **changes)
    for weight in model.parameters():
        weight.data.fill_(number)
    return model


def found_in(folder):
    try:
        model = transformers.LlamaForCausalLM.from_pretrained(folder)
    except OSError:
        with pytest.raises(OSError, match="save was interrupted"):
            models.load(folder)
        return None
    values = torch.cat([x.flatten() for x in model.parameters()]).unique().tolist()
    return *values, model.config.rms_norm_eps


ONE, SEVERAL = "1GB", "100KB"


@pytest.mark.parametrize(
    ("old", "new", "eps", "is_real"),
    [(SEVERAL, SEVERAL, 0.1, True), (SEVERAL, ONE, 0.1, False), (ONE, SEVERAL, 0.1, False),
     (ONE, ONE, 0.1, False), (SEVERAL, SEVERAL, 0.2, False), (ONE, SEVERAL, 0.2, False),
     (SEVERAL, "whole", 0.1, False)],
)  # fmt: skip
def test_a_killed_save_leaves_the_old_model_or_the_new(old, new, eps, is_real, tmp_path):
    folder = tmp_path / "model"
    version(1, rms_norm_eps=0.1).save_pretrained(folder, max_shard_size=old)

    def prepare():
        model = models.shard(version(2, rms_norm_eps=eps))
        state, size = (anyshard.full_state_dict(model), SEVERAL) if new == "whole" else (None, new)
        return lambda: model.save_pretrained(folder, state_dict=state, max_shard_size=size)

    left = left_by_a_kill(prepare, folder, is_real)
    phases = [each for each, _ in itertools.groupby(map(found_in, left))]
    assert phases == [(1, 0.1), *[None] * (eps != 0.1), (2, eps)]

    def save_again(_):
        model = models.shard(version(3, rms_norm_eps=0.1))
        for each in left:
            model.save_pretrained(each)

    jobs.run(save_again, 2)
    for each in left:
        assert set(os.listdir(each)) == {
            "config.json",
            "generation_config.json",
            "model.safetensors",
        }
    assert found_in(left[len(left) // 2]) == (3, 0.1)


def test_ctrl_c_at_any_moment_loses_neither_model(tmp_path):
    def body(_):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        model, found = models.shard(version(2, rms_norm_eps=0.2)), []
        for last in itertools.count():
            folder = tmp_path / str(last)
            version(1, rms_norm_eps=0.1).save_pretrained(folder, max_shard_size=SEVERAL)
            end = before_each_file_operation(
                lambda n, last=last: n == last and signal.raise_signal(signal.SIGINT)
            )
            try:
                model.save_pretrained(folder, max_shard_size=SEVERAL)
                return found
            except KeyboardInterrupt:
                end()
                found.append(found_in(folder))
                assert not list(folder.glob(".saving-*"))

    assert [each for each, _ in itertools.groupby(jobs.run(body, 1)[0])] == [(1, 0.1), (2, 0.2)]


@pytest.mark.parametrize("alpha", [8, 16])
def test_a_killed_save_of_an_adapter(alpha, tmp_path):
    def adapter(base, value, alpha):
        model = with_lora(base, lora_alpha=alpha)
        model.peft_config["default"].target_modules = "all-linear"  # a set is saved in any order
        for weight in (x for x in model.parameters() if x.requires_grad):
            weight.data.fill_(value)
        return model

    def found(folder):
        if (folder / "adapter_config.json").read_text() == replacing.INTERRUPTED:
            return None
        model = peft.PeftModel.from_pretrained(version(0), folder, is_trainable=True)
        values = torch.cat([x.flatten() for x in model.parameters() if x.requires_grad])
        return *values.unique().tolist(), model.peft_config["default"].lora_alpha

    def prepare():
        model = adapter(models.shard(version(0)), 2, alpha)
        return lambda: models.save(model, tmp_path / "adapter")

    adapter(version(0), 1, 8).save_pretrained(tmp_path / "adapter")
    left = left_by_a_kill(prepare, tmp_path / "adapter", is_real=False)
    phases = [each for each, _ in itertools.groupby(map(found, left))]
    assert phases == [(1, 8), *[None] * (alpha != 8), (2, alpha)]


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_killed_trainer_resumes_from_its_last_whole_checkpoint(is_real, tmp_path):
    """The run goes on from step 2, over the checkpoints of one that went astray. It keeps two."""
    folder = tmp_path / "run"

    def trainer_for(place, steps):
        jobs.as_under_torchrun(dist.get_rank())
        torch.manual_seed(0)
        trainer = trainer_in(place)
        trainer.args.save_total_limit, trainer.args.max_steps = 2, steps
        trainer.args.lr_scheduler_type = "constant"
        return trainer

    def begin(_):
        trainer_for(folder, 4).train()
        trainer = trainer_for(tmp_path / "whole", 7)
        trainer.train()
        return losses_of(trainer)

    def prepare():
        trainer = trainer_for(folder, 6)
        return lambda: trainer.train(str(folder / "checkpoint-2"))

    expected = jobs.run(begin, 2)[0]
    files = set(os.listdir(folder / "checkpoint-2"))
    left = left_by_a_kill(prepare, folder, is_real)
    for checkpoint in (x for each in left for x in each.glob("checkpoint-*")):
        assert set(os.listdir(checkpoint)) == files
    by_names = {frozenset(os.listdir(each)): each for each in left}
    assert len(by_names) > 5

    def resume(rank):
        for each in by_names.values():
            trainer = trainer_for(each, 7)
            trainer.train(resume_from_checkpoint=True)
            assert losses_of(trainer) == pytest.approx(expected, rel=1e-4)
            assert sorted(os.listdir(each)) == ["checkpoint-6", "checkpoint-7"] or rank

    jobs.run(resume, 2)
