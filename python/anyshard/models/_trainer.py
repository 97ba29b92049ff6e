"""The `Trainer` of `transformers`, for ranks that share one model."""

import contextlib
import functools
import math
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor
from torch.distributed.checkpoint import state_dict as states
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME

from anyshard._layouts.placements import Replicate, Shard
from anyshard._sharded import ShardedTensor, distribute
from anyshard._sharded.mesh import Mesh, mesh_of
from anyshard.models._agreement import first_ranks, together
from anyshard.models._running import plain, runner_in
from anyshard.models._saving import save_with

_NAME = "anyshard.models.Trainer"
_OPTIMIZER = "optimizer-sharded"  # the stock Trainer takes "optimizer" for a sign of its own format


class _AsOneProcess(accelerate.Accelerator):  # type: ignore[misc]
    """Every rank has the same batch and the same results, so nothing is split, wrapped or gathered."""

    num_processes, dispatch_batches = 1, False

    def prepare_model(
        self, model: Any, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def gather(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        return super().gather_for_metrics(input_data)  # it also trims the last batch's losses

    pad_across_processes = gather


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes the stock Trainer's arguments. Every rank of the job runs it, on the first rank's batches.

    Where the mesh has more dimensions, a training batch is split along all but the last.
    """

    _mesh: Mesh | None = None  # None for a model that is not sharded, where nothing differs

    def create_accelerator_and_postprocess(self) -> None:
        if runner := runner_in(self.model):
            self._mesh = mesh = mesh_of(runner.device_mesh)
            if len(mesh.ranks) != dist.get_world_size() or not mesh.ascending:
                raise ValueError(
                    f"the model is on ranks {list(mesh.ranks)}, but {_NAME} needs it on all "
                    f"{dist.get_world_size()}, in order. For data parallelism, load it on a "
                    "whole 2-D mesh."
                )
            if self.args.fsdp or self.args.deepspeed or self.args.parallelism_config:
                raise ValueError(f"{_NAME} takes no fsdp, deepspeed or parallelism_config")
            state = self.args.distributed_state
            if (
                state.num_processes == 1
            ):  # on CPUs without use_cpu, each takes itself for the only one
                state.process_index = state.local_process_index = dist.get_rank()
        _create_accelerator(self)
        if self._mesh:
            self.accelerator.__class__ = _AsOneProcess
            self.gather_function = self.accelerator.gather_for_metrics

    # Batches

    def _replicas(self) -> int:
        return math.prod(self._mesh.shape[:-1]) if self._mesh else 1

    def get_total_train_batch_size(self, args: Any) -> int:
        total: int = super().get_total_train_batch_size(args)
        return total // args.world_size * self._replicas() if self._mesh else total

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, **options: Any
    ) -> Any:
        batch_size *= self._replicas() if options.get("is_training") else 1
        return super()._get_dataloader(dataset, description, batch_size, **options)

    def _agreed(self, batch: Any) -> Any:
        """Workers are seeded by rank, so a collator that masks at random gives each rank its own."""
        if self._mesh is None:
            return batch
        return self._prepare_input(
            first_ranks(accelerate.utils.send_to_device(batch, "cpu"), self._mesh)
        )

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        return super().get_batch_samples(map(self._agreed, epoch_iterator), *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._mesh and self._replicas() > 1:
            rows, mesh = accelerate.utils.find_batch_size(inputs), self._mesh.device_mesh
            placements = [*[Shard(0, unit=1)] * (mesh.ndim - 1), Replicate()]
            inputs = {
                name: distribute(x, mesh, placements, src_data_rank=None)
                if isinstance(x, Tensor) and x.shape[:1] == (rows,)
                else x
                for name, x in inputs.items()
            }
        return plain(super().training_step(model, inputs, *args, **kwargs))

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return plain(super().prediction_step(model, self._agreed(inputs), *args, **kwargs))

    def _clip_grad_norm(self, model: Any) -> Any:
        return plain(super()._clip_grad_norm(model))  # since only one rank may come to log it

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        return plain(super()._get_grad_norm(*args, **kwargs))

    def store_flos(self) -> None:
        self.current_flos /= (
            self.args.world_size if self._mesh else 1
        )  # each counts the whole model
        super().store_flos()

    # Checkpoints

    def _on_all_ranks(self) -> Any:
        return together(self._mesh, _NAME) if self._mesh else contextlib.nullcontext()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._mesh is None:
            return super().save_model(output_dir, _internal_call)  # type: ignore[no-any-return]
        folder = Path(output_dir or self.args.output_dir)
        # Resuming loads a checkpoint by the model's own names, without conversions.
        save_with(self.model, folder, save_original_format=not _internal_call)
        with self._on_all_ranks():
            if dist.get_rank() == 0:
                if saved := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                    saved.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._on_all_ranks():
            super()._save_checkpoint(*args, **kwargs)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._on_all_ranks():
            super()._load_from_checkpoint(*args, **kwargs)

    def _issue_warnings_after_load(self, result: Any) -> None:
        if self._mesh and result.missing_keys and result.unexpected_keys:
            raise ValueError(
                f"the checkpoint has {result.unexpected_keys[0]} and lacks {result.missing_keys[0]}, so "
                "it cannot be resumed. To start from its weights, pass it to anyshard.models.load."
            )
        super()._issue_warnings_after_load(result)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.world_size > 1 or self.args.should_save:  # else all would write one file
            super()._save_rng_state(output_dir)

    def _optimizer_state(self) -> dict[str, Any]:
        return states.get_optimizer_state_dict(self.model, self.optimizer.optimizer)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._mesh is None:
            return super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[no-any-return]
        dcp.save(self._optimizer_state(), checkpoint_id=Path(output_dir, _OPTIMIZER))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _OPTIMIZER).exists():
            super()._load_optimizer_and_scheduler(checkpoint)
            for weight, state in self.optimizer.state.items():  # the stock Trainer's are whole
                for name, x in state.items() if type(weight) is ShardedTensor else ():
                    if type(x) is Tensor and x.shape == weight.shape:
                        state[name] = torch.empty_like(weight, dtype=x.dtype).copy_(x)
            return
        folder, optimizer = Path(checkpoint, _OPTIMIZER), self.optimizer.optimizer
        state, stored = self._optimizer_state(), dcp.FileSystemReader(folder).read_metadata()
        used = {path[1] for path in stored.planner_data.values() if path[0] == "state"}
        # A weight that never had a gradient has no state.
        state["state"] = {name: each for name, each in state["state"].items() if name in used}
        dcp.load(state, checkpoint_id=folder)
        options = states.StateDictOptions(strict=False)
        states.set_optimizer_state_dict(self.model, optimizer, state, options=options)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME)))


_create_accelerator = transformers.Trainer.create_accelerator_and_postprocess


@functools.wraps(_create_accelerator)
def _refuse_sharded(trainer: Any) -> None:
    """On CPUs the stock Trainer may run without DDP, and so get past the check there."""
    if isinstance(trainer.model, torch.nn.Module) and runner_in(trainer.model):
        raise TypeError(
            f"{type(trainer).__name__} would give each rank its own batch, and save one rank's pieces "
            f"of the optimizer. For a sharded model use {_NAME}, which takes the same arguments, or "
            f"put it first among the bases: class Mine({_NAME}, Seq2SeqTrainer)."
        )
    _create_accelerator(trainer)


transformers.Trainer.create_accelerator_and_postprocess = _refuse_sharded
