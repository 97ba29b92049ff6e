"""The places in `torch.distributed.checkpoint` that would take a piece for the whole tensor."""

import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def before_checkpointing(check: Callable[[Any, Sequence[int]], None]) -> None:
    """Shows `check` the state and the ranks of each distributed checkpoint that they save together.

    For `async_save` it gets the state itself and not its snapshot, on the caller's thread.
    """
    from torch.distributed.checkpoint import state_dict_saver as saver

    latest = threading.local()

    def checking(save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def checked(*args: Any, **kwargs: Any) -> Any:
            state = vars(latest).pop("state", None)
            if torch.distributed.is_initialized() and not kwargs.get("no_dist"):
                check(state, torch.distributed.get_process_group_ranks(kwargs.get("process_group")))
            return save(*args, **kwargs)

        return checked

    collect = saver._stateful_to_state_dict

    @functools.wraps(collect)
    def remembered(*args: Any, **kwargs: Any) -> Any:
        latest.state = collect(*args, **kwargs)
        return latest.state

    saver._stateful_to_state_dict = remembered
    saver._save_state_dict = checking(saver._save_state_dict)
    for kind in (
        saver._ThreadBasedAsyncCheckpointExecutor,
        saver._ProcessBasedAsyncCheckpointExecutor,
    ):
        kind.execute_save = checking(kind.execute_save)  # type: ignore[method-assign]


def stage_for_checkpoints(kind: type, staged: Callable[..., Tensor]) -> None:
    """Has `async_save` copy a tensor of this kind by `staged(tensor, its way for plain tensors)`."""
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    offload = StateDictStager._offload_tensor

    def offload_any(stager: Any, x: Tensor, memo: dict[int, Any], *args: Any, **kwargs: Any) -> Any:
        def offload_plain(plain: Tensor) -> Any:
            # The memo knows a tensor by its id, which another could get if this one were freed.
            memo.setdefault(id(memo), []).append(plain)
            return offload(stager, plain, memo, *args, **kwargs)

        return staged(x, offload_plain) if type(x) is kind else offload_plain(x)

    StateDictStager._offload_tensor = offload_any  # type: ignore[method-assign, assignment]


def before_writing_safetensors(check: Callable[[Sequence[str]], None]) -> None:
    """Shows `check` the names of this rank's chunks, where a checkpoint is to be in that format."""
    from torch.distributed.checkpoint.filesystem import SerializationFormat, _FileSystemWriter

    prepare = _FileSystemWriter.prepare_local_plan

    @functools.wraps(prepare)
    def checked(writer: Any, plan: Any) -> Any:
        if writer.serialization_format == SerializationFormat.SAFETENSORS:
            check([item.index.fqn for item in plan.items])
        return prepare(writer, plan)

    _FileSystemWriter.prepare_local_plan = checked  # type: ignore[method-assign, assignment]


def before_gathering_state(convert: Callable[[Any, bool], Any]) -> None:
    """Passes a state dict through `convert(state, cpu_offload)`, for `full_state_dict=True`."""
    module: Any = importlib.import_module("torch.distributed.checkpoint.state_dict")
    gather = module._gather_state_dict

    @functools.wraps(gather)
    def converted(state: Any, **options: Any) -> Any:
        return gather(convert(state, options.get("cpu_offload", False)), **options)

    module._gather_state_dict = converted
