"""Tells accelerate and a Trainer's arguments that the ranks of a job are one process.

Every rank has the process index 0, so that seeds and slices of the data agree. Its local index is
its rank, and the arguments are set to go by that where they ask who logs and who saves.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import accelerate
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, PartialState

from anyshard.models._running import plain

# A subclass's `__post_init__` computes these from the number of ranks: TRL's the first two, and
# sentence-transformers' the last.
_DERIVED = "generation_batch_size", "steps_per_generation", "dataloader_drop_last"
_TRUE = "_anyshard_true"  # in a state of accelerate's, the values that `_as_one` has replaced


def _as_one() -> dict[str, Any]:
    return {
        "num_processes": 1,
        "process_index": 0,
        "local_process_index": dist.get_rank(),
        "distributed_type": accelerate.DistributedType.NO,
    }


def _shared_states() -> list[dict[str, Any]]:
    """accelerate's shared state objects that have been set up. Functions such as
    `accelerate.utils.gather` read them."""
    return [x._shared_state for x in (PartialState, AcceleratorState) if x._shared_state]


def tell_accelerate() -> None:
    """Tells accelerate again that there is one process, since new `TrainingArguments` may have set
    it up anew. Call it within `as_one_process`."""
    for state in _shared_states():
        state.setdefault(_TRUE, {key: state[key] for key in _as_one()})
        state.update(_as_one())


@contextlib.contextmanager
def as_one_process() -> Iterator[None]:
    tell_accelerate()
    try:
        yield
    finally:
        for state in _shared_states():
            state.update(state.pop(_TRUE, {}))


def _own_copy(state: Any, device: torch.device) -> Any:
    """A private copy of a state that all accelerate's instances share, so that it stays unchanged
    between a Trainer's calls."""
    own = object.__new__(type(state))
    vars(own).update(vars(state), **_as_one(), device=device)
    vars(own).pop(_TRUE, None)
    return own


def remember_given_arguments() -> None:
    """From now on, `TrainingArguments` keep what they were given for the derived fields. Nothing in
    the finished object tells that, so this wraps their class, if a library that needs it is in use."""
    if {"trl", "sentence_transformers"} & set(sys.modules):
        _wrap_post_init()


@functools.cache
def _wrap_post_init() -> None:
    usual = transformers.TrainingArguments.__post_init__

    @functools.wraps(usual)
    def remembering(args: Any) -> None:
        args._as_given = {name: getattr(args, name, None) for name in _DERIVED}
        usual(args)

    transformers.TrainingArguments.__post_init__ = remembering


def adapt_arguments(args: Any, device: torch.device, copies: int) -> None:
    """Changes the arguments in place to those of one process, whose batch is that of all `copies`
    of the model together. Arguments that were adapted before may be passed again."""
    was_distributed = vars(args.distributed_state).get(_TRUE, {}).get("num_processes", 1) > 1
    args.distributed_state = _own_copy(args.distributed_state, device)
    args._setup_devices, args._n_gpu = device, int(device.type != "cpu")
    args.save_on_each_node = args.log_on_each_node = True
    batch = args.per_device_train_batch_size // getattr(args, "_copies", 1) * copies
    args.per_device_train_batch_size, args._copies = batch, copies
    given = getattr(args, "_as_given", {})
    if was_distributed and any("sentence_transformers" in x.__module__ for x in type(args).__mro__):
        args.dataloader_drop_last = given.get("dataloader_drop_last", False)
    if steps := getattr(args, "steps_per_generation", None):
        if was_distributed and not given and steps != args.gradient_accumulation_steps:
            warnings.warn(
                f"steps_per_generation={steps} is kept. If you gave generation_batch_size, that was "
                "divided among the ranks: load the model before you make the arguments.",
                stacklevel=2,
            )
        _adapt_generation(args, given.get("generation_batch_size"))


def _adapt_generation(args: Any, given_size: int | None) -> None:
    batch = args.per_device_train_batch_size
    size = given_size or batch * args.steps_per_generation
    sizes = [
        ("generation_batch_size", size, batch),
        ("a generation batch", size, args.num_generations),
    ]
    if args.eval_strategy != "no":
        group = args.num_generations_eval or args.num_generations
        sizes.append(("per_device_eval_batch_size", args.per_device_eval_batch_size, group))
    for name, length, unit in sizes:
        if length % unit:
            raise ValueError(
                f"{name} is {length}, which does not divide by {unit}. The ranks share one model, "
                "so choose the batch sizes and num_generations as for one process."
            )
    args.generation_batch_size, args.steps_per_generation = size, size // batch


class _OneAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Every rank has the same batch and the same results, so nothing is split or gathered. Only the
    first is the main process, which writes and prints."""

    dispatch_batches = use_distributed = False

    @property
    def is_main_process(self) -> bool:
        return bool(self.local_process_index == 0)

    is_local_main_process = is_main_process

    def on_main_process(self, function: Any = None) -> Any:
        return function if self.is_main_process else lambda *_, **__: None

    on_local_main_process = on_main_process

    def wait_for_everyone(self) -> None:
        self.meet()

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self.before_preparing(model)
        return super().prepare_model(model, *args, **kwargs)

    def gather(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return plain(tensor)

    pad_across_processes = gather


def adapt_accelerator(accelerator: Any, device: torch.device, **callbacks: Any) -> None:
    """`callbacks` are `meet()` and `before_preparing(model)`."""
    accelerator.__class__ = _OneAccelerator
    accelerator.state = _own_copy(accelerator.state, device)
    accelerator.project_configuration.save_on_each_node = True
    vars(accelerator).update(callbacks)
