"""The Trainer's saves and checkpoints, each whole or absent."""

import contextlib
import json
import os
import re
import shutil
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import accelerate
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as states
from transformers.trainer import (
    OPTIMIZER_NAME,
    SCHEDULER_NAME,
    TRAINER_STATE_NAME,
    TRAINING_ARGS_NAME,
)

from anyshard._sharded import ShardedTensor
from anyshard._sharded.core.mesh import Mesh
from anyshard._torch.modules import unwrapped
from anyshard.models._agreement import first_ranks, together
from anyshard.models._files import replacing, saving
from anyshard.models._quantized.layers import packed_weights

NAME = "anyshard.models.Trainer"
_OPTIMIZER = "optimizer-sharded"  # the stock Trainer takes "optimizer" for a sign of its own format
_ALONE = "written-alone"  # says that a stock optimizer file beside it was written later
_WRITERS = "save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"


class WholeCheckpoints(transformers.Trainer):  # type: ignore[misc]
    _mesh: Mesh | None = None  # of all ranks, and None under plain `python`

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        model, mesh = unwrapped(self.model), self._mesh
        with saving.staged(output_dir or self.args.output_dir, mesh) as staging:
            if type(self)._save is not transformers.Trainer._save:  # a subclass has its own format
                saving.write_whole(model, staging, mesh, self._save)
            else:
                if isinstance(model, transformers.PreTrainedModel) or saving.is_peft(model):
                    # Resuming loads a checkpoint by the model's own names, without conversions.
                    saving.write_model(
                        model, staging, mesh, {"save_original_format": not _internal_call}
                    )
                else:
                    saving.write_state(model, staging, mesh)
                with together(mesh, NAME):
                    if staging:
                        self._save_beside_the_model(staging)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_beside_the_model(self, folder: Path) -> None:
        if saved := self.processing_class or getattr(self.data_collator, "tokenizer", None):
            saved.save_pretrained(folder)
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Runs the Trainer's usual steps in a staging folder. Saving the Trainer's state comes
        last, and renames the folder into place."""
        parent, step = self._get_output_dir(trial=trial), self.state.global_step
        folder = os.path.join(parent, f"checkpoint-{step}")
        staging = Path(parent, "_saving-checkpoint")  # a push to the hub skips such a name
        if self.state.best_global_step == step:
            self.state.best_model_checkpoint = folder
        write_state = self.state.save_to_json

        def finish(_: str) -> None:
            write_state(staging / TRAINER_STATE_NAME)
            replacing.replace_folder(staging, Path(folder))

        def into_staging(write: Any) -> Any:
            return lambda _, *args, **kwargs: write(str(staging), *args, **kwargs)

        with together(self._mesh, NAME):
            if self.args.should_save:
                replacing.finish_replacing_folders(Path(parent))
                replacing.new_staging(staging)
        with contextlib.ExitStack() as stack:
            if self.args.should_save:
                stack.callback(shutil.rmtree, staging, ignore_errors=True)
            for name in _WRITERS:
                stack.enter_context(
                    mock.patch.object(self, name, into_staging(getattr(self, name)))
                )
            stack.enter_context(mock.patch.object(self.state, "save_to_json", finish))
            with together(self._mesh, NAME):
                super()._save_checkpoint(model, trial, *args, **kwargs)

    @contextlib.contextmanager
    def _deleting_whole_checkpoints(self) -> Iterator[None]:
        careful = types.SimpleNamespace(**vars(shutil) | {"rmtree": replacing.discard})
        with (
            mock.patch.object(transformers.trainer, "shutil", careful),
            mock.patch.object(transformers.trainer_utils, "shutil", careful),
        ):
            yield

    def _checkpoint_to_resume(self, given: Any) -> Any:
        """Resolves `resume_from_checkpoint=True` to the last complete checkpoint. Other tools may
        have left one without a state file."""
        parent, found = Path(self.args.output_dir), []
        with together(self._mesh, NAME):
            if given and self.args.should_save:
                replacing.finish_replacing_folders(parent if given is True else Path(given).parent)
            if given is True and self.args.should_save:
                steps = (re.fullmatch(r"checkpoint-(\d+)", x.name) for x in parent.glob("*"))
                found = [(int(x[1]), x[0]) for x in steps if x and _has_state(parent / x[0])]
                if not found:
                    raise ValueError(f"No valid checkpoint found in output directory ({parent})")
        if given is True:
            return os.path.join(self.args.output_dir, max(first_ranks(found, self._mesh))[1])
        return given

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Unwraps a compiled model while loading, since a checkpoint has the names of the model
        itself."""
        with (
            together(self._mesh, NAME),
            mock.patch.object(self, "model", unwrapped(self.model)),
        ):
            yield

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._loading():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with self._loading():
            super()._load_best_model()

    def _issue_warnings_after_load(self, result: Any) -> None:
        empty = packed_weights(self.model)  # as the checkpoint has them, beside their parts
        result.unexpected_keys[:] = [key for key in result.unexpected_keys if key not in empty]
        if self._mesh and result.missing_keys and result.unexpected_keys:
            raise ValueError(
                f"the checkpoint has {result.unexpected_keys[0]} and lacks {result.missing_keys[0]}, so "
                "it cannot be resumed. To start from its weights, pass it to anyshard.models.load."
            )
        super()._issue_warnings_after_load(result)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            super()._save_rng_state(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """If the checkpoint has a random state for each rank, every rank loads the first rank's."""
        if checkpoint is None or Path(checkpoint, "rng_state.pth").exists():
            return super()._load_rng_state(checkpoint)  # type: ignore[no-any-return]
        several = {"num_processes": 2, "distributed_type": accelerate.DistributedType.MULTI_GPU}
        with mock.patch.dict(vars(self.args.distributed_state), several):
            super()._load_rng_state(checkpoint)

    def _holder_of_weights(self) -> nn.Module:
        """A module that holds the model and whatever else the optimizer trains, such as the weights
        of a loss."""
        own = set(self.model.parameters())
        others = [x for each in self.optimizer.param_groups for x in each["params"] if x not in own]
        if not others:
            return self.model  # type: ignore[no-any-return]
        return nn.ModuleDict({"model": self.model, "others": nn.ParameterList(others)})

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if saving.mesh_of_model(self.model) is None:
            return super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[no-any-return]
        state = states.get_optimizer_state_dict(self._holder_of_weights(), self.optimizer.optimizer)
        dcp.save(state, checkpoint_id=Path(output_dir, _OPTIMIZER))
        if self.args.should_save:
            Path(output_dir, _OPTIMIZER, _ALONE).touch()
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _has_sharded_optimizer(Path(checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)
            for weight, own in self.optimizer.state.items():  # the stock Trainer's are whole
                for name, x in own.items() if type(weight) is ShardedTensor else ():
                    if type(x) is Tensor and x.shape == weight.shape:
                        own[name] = torch.empty_like(weight, dtype=x.dtype).copy_(x)
            return
        folder, optimizer = Path(checkpoint, _OPTIMIZER), self.optimizer.optimizer
        holder, stored = self._holder_of_weights(), dcp.FileSystemReader(folder).read_metadata()
        state: dict[str, Any] = states.get_optimizer_state_dict(holder, optimizer)
        used = {path[1] for path in stored.planner_data.values() if path[0] == "state"}
        # A weight that never had a gradient has no state.
        state["state"] = {name: each for name, each in state["state"].items() if name in used}
        dcp.load(state, checkpoint_id=folder)
        options = states.StateDictOptions(strict=False)
        states.set_optimizer_state_dict(holder, optimizer, state, options=options)
        # Torch loses the settings of a group without weights, unless that is the last.
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME)))


def _has_state(checkpoint: Path) -> bool:
    try:
        return bool(json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()))
    except (OSError, ValueError):
        return False


def _has_sharded_optimizer(checkpoint: Path) -> bool:
    """Whether the checkpoint has a distributed optimizer state. If two runs have written to it, the
    later one's counts."""
    ours, stock = checkpoint / _OPTIMIZER, checkpoint / OPTIMIZER_NAME
    if not (ours.exists() and stock.exists()):
        return ours.exists()
    is_newer = (ours / ".metadata").stat().st_mtime > stock.stat().st_mtime
    return is_newer and not (ours / _ALONE).exists()
