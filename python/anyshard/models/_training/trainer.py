"""The `Trainer` of `transformers`, for ranks that share one model and act as one process."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import accelerate
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from anyshard import _C
from anyshard._compile.capture import wanted
from anyshard._fully_sharded.team import settings_in
from anyshard._layouts.placements import Replicate, Shard
from anyshard._sharded import distribute
from anyshard._sharded.core.executor import moving_views
from anyshard._sharded.core.mesh import mesh_of
from anyshard._torch.modules import unwrapped
from anyshard.models._agreement import (
    agree_on_new_weights,
    first_ranks,
    random_as_first_rank,
    together,
)
from anyshard.models._files.saving import mesh_of_model
from anyshard.models._running import plain, runner_in, sharded_tensors
from anyshard.models._sharding import mesh_of_all_ranks, shard_like
from anyshard.models._training import libraries, one_process
from anyshard.models._training.checkpoints import NAME, WholeCheckpoints
from anyshard.models._training.dealing import Dealer, pretrained_in

_REFUSED = {
    "fsdp deepspeed parallelism_config": "the model's mesh says how the work is split",
    "use_liger_kernel use_vllm": "its kernels know nothing of shards",
}
_DECISIONS = "training_stop", "epoch_stop", "save", "evaluate", "log"


class Trainer(WholeCheckpoints):
    """Takes the stock Trainer's arguments. Every rank of the job runs it, on the first rank's batches.

    A batch is dealt out along a fully sharded mesh dimension, or one that has no job.
    """

    _shares_one_model = True
    _is_running = _splits_batches = False
    _dealer: Dealer | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[: cls.__mro__.index(Trainer)]:
            if issubclass(base, transformers.Trainer) and not issubclass(base, Trainer):
                raise TypeError(
                    f"{NAME} must come first among the bases: "
                    f"class {cls.__name__}({NAME}, {base.__name__})"
                )
        one_process.remember_given_arguments()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        device_mesh = mesh_of_all_ranks()
        self._mesh = None if device_mesh is None else mesh_of(device_mesh)
        with self._as_one_process("__init__"):
            super().__init__(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_process("train"), self._deleting_whole_checkpoints():
            return super().train(
                self._checkpoint_to_resume(resume_from_checkpoint), *args, **kwargs
            )

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_process("evaluate"):
            self._agree_on_weights()
            return first_ranks(super().evaluate(*args, **kwargs), self._mesh)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_process("predict"):
            self._agree_on_weights()
            return super().predict(*args, **kwargs)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        if self._mesh:
            raise NotImplementedError(
                f"{NAME} has no hyperparameter_search on several ranks, since each would draw its "
                "own trials. Make a Trainer for each trial, with the same arguments on every rank."
            )
        return super().hyperparameter_search(*args, **kwargs)

    @contextlib.contextmanager
    def _as_one_process(self, name: str) -> Iterator[None]:
        """A context in which the ranks act as one process, with the first rank's random state. Each
        step enters it again, since one rank's callback may have drawn random numbers."""
        with contextlib.ExitStack() as stack:
            if self._mesh and not self._is_running:
                stack.enter_context(mock.patch.object(self, "_is_running", True))
                stack.enter_context(one_process.as_one_process())
                stack.enter_context(libraries.stand_ins(self))
                stack.enter_context(moving_views())
                stack.enter_context(wanted())
            stack.enter_context(random_as_first_rank(self._mesh, f"{NAME}.{name}"))
            yield

    # The model

    def create_accelerator_and_postprocess(self) -> None:
        if self._mesh is None:
            return super().create_accelerator_and_postprocess()  # type: ignore[no-any-return]
        for keys, reason in _REFUSED.items():
            for key in (key for key in keys.split() if getattr(self.args, key, None)):
                raise ValueError(f"{NAME} takes no {key}: {reason}")
        one_process.tell_accelerate()
        super().create_accelerator_and_postprocess()
        one_process.tell_accelerate()
        self._adapt_to(self.model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)
        if self._mesh and hasattr(self, "accelerator"):
            self._adapt_to(model)
        return model

    def _adapt_to(self, model: nn.Module | None) -> None:
        device, copies = self.args.device, 1
        if model is not None and self._mesh:
            if mesh := mesh_of_model(model):
                if mesh.ranks != self._mesh.ranks:
                    raise ValueError(
                        f"the model is on ranks {list(mesh.ranks)}, but {NAME} needs it on all "
                        f"{dist.get_world_size()}, in order. For data parallelism, load it on a "
                        "whole 2-D mesh."
                    )
                device = [*sharded_tensors(model).values(), *model.parameters()][0].device
                if settings := settings_in(model):
                    self._dealer, copies = Dealer(settings, unwrapped(model)), settings.group.size
                elif runner := runner_in(model):
                    jobs = zip(runner.jobs.names, mesh.shape, strict=True)
                    copies = math.prod(ranks for job, ranks in jobs if job is None)
            agree_on_new_weights(model, self._mesh, for_good=False)
        one_process.adapt_arguments(self.args, device, copies)
        one_process.adapt_accelerator(
            self.accelerator, device, meet=self._meet, before_preparing=self._before_preparing
        )
        self.gather_function = self.accelerator.gather_for_metrics

    def _before_preparing(self, model: nn.Module) -> None:
        if model is getattr(self, "ref_model", None) and mesh_of_model(model) is None:
            shard_like(model, self.model)
        assert self._mesh
        agree_on_new_weights(model, self._mesh)

    def _agree_on_weights(self) -> None:
        """Gives all ranks the first rank's new weights, also those of a loss that is a module, as
        in sentence-transformers."""
        if self._mesh:
            loss = getattr(self, "loss", None)
            losses = loss.values() if isinstance(loss, dict) else [loss]
            modules = [x for x in (self.model, *losses) if isinstance(x, nn.Module)]
            agree_on_new_weights(nn.ModuleList(modules), self._mesh)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self._agree_on_weights()
        return super().create_optimizer(*args, **kwargs)

    # Ranks

    def is_world_process_zero(self) -> bool:
        return bool(self.args.local_process_index == 0 == self.args.process_index)

    def _meet(self) -> None:
        with together(self._mesh, "wait_for_everyone"):
            pass

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._agree_on_decisions()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._agree_on_decisions()

    def _agree_on_decisions(self) -> None:
        """If a callback asks on any rank to log, evaluate, save or stop, all ranks do."""
        if self._mesh:
            own = [bool(getattr(self.control, f"should_{name}")) for name in _DECISIONS]
            rows = _C.share(self._mesh.everyone[0], own, NAME, "(after a step)")
            for name, wishes in zip(_DECISIONS, zip(*rows, strict=True), strict=True):
                setattr(self.control, f"should_{name}", any(wishes))

    # Batches

    def _agreed(self, batch: Any) -> Any:
        """The first rank's batch, since a dataset or a collator may give each rank a different one."""
        if self._mesh is None:
            return batch
        on_cpu = accelerate.utils.send_to_device(batch, "cpu")
        return self._prepare_input(first_ranks(on_cpu, self._mesh))

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, *args: Any) -> Any:
        with together(self._mesh, NAME):
            batches = list(itertools.islice(epoch_iterator, num_batches))
        return super().get_batch_samples(iter(self._agreed(batches)), num_batches, *args)

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)
        if not self._splits_batches or self._dealer or (runner := runner_in(self.model)) is None:
            return inputs
        rows, mesh = accelerate.utils.find_batch_size(inputs), runner.device_mesh
        placements = [*[Shard(0, unit=1)] * (mesh.ndim - 1), Replicate()]
        return {
            name: distribute(x, mesh, placements, src_data_rank=None)
            if type(x) is Tensor and x.shape[:1] == (rows,)
            else x
            for name, x in inputs.items()
        }

    def _dealing(self, wants_only_loss: bool) -> contextlib.AbstractContextManager[None]:
        return self._dealer.dealing(wants_only_loss) if self._dealer else contextlib.nullcontext()

    def _uses_only_the_models_loss(self) -> bool:
        methods = self.compute_loss, super().training_step
        stock = transformers.Trainer.compute_loss, transformers.Trainer.training_step
        is_stock = tuple(getattr(each, "__func__", None) for each in methods) == stock
        return is_stock and pretrained_in(unwrapped(self.model)) is not None

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with (
            self._as_one_process("training_step"),
            mock.patch.object(self, "_splits_batches", getattr(self.args, "_copies", 1) > 1),
            self._dealing(self._uses_only_the_models_loss()),
        ):
            return plain(super().training_step(*args, **kwargs))

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_process("prediction_step"), self._dealing(wants_only_loss=False):
            return plain(super().prediction_step(model, self._agreed(inputs), *args, **kwargs))

    def _clip_grad_norm(self, model: Any) -> Any:
        return plain(super()._clip_grad_norm(model))  # since only one rank may come to log it

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        return plain(super()._get_grad_norm(*args, **kwargs))

    # Methods that only TRL's trainers have

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the first rank's rewards, since one that comes from a clock or a server differs
        between the ranks."""
        return self._agreed(super()._calculate_rewards(*args, **kwargs))

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """The main process writes the reference log-probabilities to a file. For a dataset in
        memory, only that process has the file."""
        if self._mesh is None:
            return super()._precompute_ref_logps(*args, **kwargs)
        with mock.patch.object(self.accelerator.state, "local_process_index", 0):
            return super()._precompute_ref_logps(*args, **kwargs)
