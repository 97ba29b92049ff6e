"""Writes a sharded model as a folder that `from_pretrained` opens."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist
import transformers
from torch import Tensor, nn

from anyshard._sharded import ShardedTensor
from anyshard._sharded.core import origins
from anyshard._sharded.core.mesh import Mesh, mesh_of
from anyshard._torch.modules import unwrapped
from anyshard.models import _private
from anyshard.models._agreement import agree_on_new_weights, expect_all_ranks, together
from anyshard.models._files import replacing
from anyshard.models._files.writing import NAME, on_first_rank, write_weights
from anyshard.models._quantized.formats.own import as_saved
from anyshard.models._quantized.layers import packed_weights
from anyshard.models._running import runner_in, runners_off, set_tensor, sharded_tensors

_Folder = str | os.PathLike[str]
_State = dict[str, Tensor]


def save(model: nn.Module, folder: _Folder) -> None:
    """Every rank calls it, and the first writes. Of a PEFT model it saves the adapters, and of a
    module without `save_pretrained` the state dict, as `model.safetensors`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model, not {type(model).__name__}")
    model, mesh = unwrapped(model), mesh_of_model(model)
    with staged(folder, mesh) as staging:
        write_model(model, staging, mesh, {})


def is_peft(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def mesh_of_model(model: nn.Module) -> Mesh | None:
    if runner := runner_in(model):
        return None if runner.is_off else mesh_of(runner.device_mesh)
    return next((x._spec.mesh for x in sharded_tensors(model).values()), None)


@contextlib.contextmanager
def staged(folder: _Folder, mesh: Mesh | None) -> Iterator[Path | None]:
    """A new folder for the first rank, whose files replace those in `folder` once all are whole.
    All ranks of `mesh` call this."""
    expect_all_ranks(mesh, NAME)
    place = mesh.position if mesh else dist.get_rank() if dist.is_initialized() else 0
    with _staged(Path(folder), mesh, place == 0) as staging:
        yield staging


@contextlib.contextmanager
def _staged(folder: Path, mesh: Mesh | None, writes: bool) -> Iterator[Path | None]:
    """As `staged`. Without a mesh, other ranks may be writing the same adapter to the same folder."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    others = [] if mesh else [str(each) for each in range(ranks) if each != rank]
    staging = folder / f".saving-{rank}" if writes else None
    with contextlib.ExitStack() as after_a_failure:
        with together(mesh, NAME):
            if staging:
                after_a_failure.callback(shutil.rmtree, staging, ignore_errors=True)
                replacing.new_staging(staging, others)
        yield staging
        with together(mesh, NAME):
            if staging:
                replace = replacing.prepare_replacing(staging, folder)
                after_a_failure.pop_all()
                replace()


def save_pretrained(
    model: Any, /, save_directory: _Folder, is_main_process: bool = True,
    state_dict: _State | None = None, *args: Any, **options: Any,
) -> None:  # fmt: skip
    """Replaces the `save_pretrained` of a `transformers` model. Given a `state_dict` of whole
    tensors, it needs no other rank."""
    options |= dict(zip(("push_to_hub", "max_shard_size", "variant"), args, strict=False))
    mesh = mesh_of_model(model)
    is_whole = state_dict is not None and ShardedTensor not in map(type, state_dict.values())
    if (mesh and not is_whole) or packed_weights(model):
        with staged(save_directory, mesh) as staging:
            _write_pretrained(model, staging, mesh, options, state_dict)
    elif options.get("push_to_hub"):
        type(model).save_pretrained(model, save_directory, is_main_process, state_dict, **options)
    else:
        writes = is_main_process and (mesh is None or mesh.position == 0)
        with _staged(Path(save_directory), None, writes) as staging:
            if staging:
                _private.save_here(model, staging, state_dict, options)


def save_adapters(
    model: Any, /, save_directory: _Folder, safe_serialization: bool = True,
    selected_adapters: list[str] | None = None, save_embedding_layers: Any = "auto",
    is_main_process: bool = True, **options: Any,
) -> None:  # fmt: skip
    """Stands in for a PEFT model's `save_pretrained`. Plain adapters need no other rank."""
    options |= {
        "safe_serialization": safe_serialization,
        "selected_adapters": selected_adapters,
        "save_embedding_layers": save_embedding_layers,
    }
    mesh = mesh_of_model(model)
    if mesh and ShardedTensor in map(type, _adapter_state(model, options).values()):
        with staged(save_directory, mesh) as staging:
            _write_adapters(model, staging, mesh, options, Path(save_directory))
    else:
        with _staged(Path(save_directory), None, is_main_process) as staging:
            if staging:
                _copy_model_card(Path(save_directory), staging)
                type(model).save_pretrained(model, str(staging), **options)


def save_wrapper(model: Any, /, path: _Folder, *args: Any, **options: Any) -> None:
    """Stands in for the `save_pretrained` of any other module, such as a SentenceTransformer."""
    mesh, usual = mesh_of_model(model), type(model).save_pretrained
    with staged(path, mesh) as staging:
        write_whole(model, staging, mesh, lambda folder: usual(model, folder, *args, **options))


def write_model(
    model: Any, staging: Path | None, mesh: Mesh | None, options: dict[str, Any]
) -> None:
    """Writes any module to a folder. `options` are those of a `transformers` model's
    `save_pretrained`."""
    if isinstance(model, transformers.PreTrainedModel):
        _write_pretrained(model, staging, mesh, options)
    elif is_peft(model):
        _write_adapters(model, staging, mesh, {}, staging and staging.parent)
    elif usual := getattr(type(model), "save_pretrained", None):
        write_whole(model, staging, mesh, lambda folder: usual(model, folder))
    else:
        write_state(model, staging, mesh)


def write_state(model: nn.Module, staging: Path | None, mesh: Mesh | None) -> None:
    """All of the state dict in one file, tied weights under each of their names."""
    state = _checked_state(model, mesh)
    write_weights(state, staging, mesh, lambda part: part, {"max_shard_size": 2**63})


def _checked_state(model: nn.Module, mesh: Mesh | None, given: _State | None = None) -> _State:
    if mesh:
        agree_on_new_weights(model, mesh)
    state = dict(model.state_dict() if given is None else given)
    with together(mesh, NAME):
        for name, x in state.items():
            if not isinstance(x, Tensor) or x.is_meta:
                raise ValueError(
                    f"the entry {name!r} is no tensor with values, and cannot be saved"
                )
    origins.before_saving(state, NAME)
    return state


def _write_pretrained(
    model: Any, staging: Path | None, mesh: Mesh | None, options: dict[str, Any],
    given: _State | None = None,
) -> None:  # fmt: skip
    if mesh is None and not packed_weights(model):
        if staging:
            _private.save_here(model, staging, given, options)
        return
    with together(mesh, NAME):
        for key in filter(options.get, ("push_to_hub", "distributed_checkpoint")):
            raise ValueError(
                f"a sharded model is saved without {key}. Save a folder, and upload that."
            )
    state = _checked_state(model, mesh, given)
    if _private.saves_adapters(model):
        if mesh:
            state |= _gathered(state, model.get_adapter_state_dict(state_dict=dict(state)), mesh)
        with together(mesh, NAME):
            if staging:
                _private.save_here(model, staging, state, options)
        return
    with together(mesh, NAME):
        packed, packings = as_saved(model, state)
        state = _private.weights_to_save(model, state) | packed
        if staging:  # the configurations
            with mock.patch.dict(
                vars(model.config), {"quantization_config": packings} if packed else {}
            ):
                _private.save_here(model, staging, {}, options)
    is_converted = options.get("save_original_format", True) and not packed
    write_weights(
        state, staging, mesh,
        lambda part: _private.as_first_saved(model, part) if is_converted else part, options,
    )  # fmt: skip


def _gathered(state: _State, wanted: _State, mesh: Mesh) -> _State:
    """Gathers the entries of `state` that are also in `wanted`, under any name."""
    ids = set(map(id, wanted.values()))
    return on_first_rank({name: x for name, x in state.items() if id(x) in ids}, mesh)


def _adapter_state(model: Any, options: dict[str, Any]) -> _State:
    import peft

    state = options.get("state_dict") or model.state_dict()
    embeddings = options.get("save_embedding_layers", "auto")
    return {
        f"{adapter}.{name}": x
        for adapter in options.get("selected_adapters") or model.peft_config
        for name, x in peft.get_peft_model_state_dict(
            model, dict(state), adapter, save_embedding_layers=embeddings
        ).items()
    }


def _copy_model_card(folder: Path | None, staging: Path) -> None:
    """Copies an existing model card into the staging folder, since PEFT updates the card that it
    finds there."""
    if folder and (folder / "README.md").is_file():
        (staging / "README.md").write_bytes((folder / "README.md").read_bytes())


def _write_adapters(
    model: Any,
    staging: Path | None,
    mesh: Mesh | None,
    options: dict[str, Any],
    folder: Path | None,
) -> None:
    state = _checked_state(model, mesh, options.get("state_dict"))
    if mesh:
        state |= _gathered(state, _adapter_state(model, options | {"state_dict": state}), mesh)
    with together(mesh, NAME):
        if staging:
            _copy_model_card(folder, staging)
            type(model).save_pretrained(model, str(staging), **options | {"state_dict": state})


def write_whole(
    model: nn.Module, staging: Path | None, mesh: Mesh | None, write: Callable[[str], object]
) -> None:
    """For code that knows nothing of shards: the first rank runs it alone, on whole weights."""
    _checked_state(model, mesh)
    tensors = sharded_tensors(model)
    wholes = on_first_rank({**tensors}, mesh) if mesh else {}
    parameters = {id(x): nn.Parameter(x, requires_grad=False) for x in wholes.values()}
    with together(mesh, NAME), runners_off(model):
        try:
            for name, x in wholes.items():
                is_parameter = isinstance(tensors[name], nn.Parameter)
                set_tensor(model, name, parameters[id(x)] if is_parameter else x)
            if staging:
                write(str(staging))
        finally:
            for name in wholes:
                set_tensor(model, name, tensors[name])
