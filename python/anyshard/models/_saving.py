"""Writes a sharded model as a folder that `from_pretrained` opens."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from anyshard._sharded import ShardedTensor, origins
from anyshard._sharded.mesh import Mesh, mesh_of
from anyshard.models import _private
from anyshard.models._agreement import together
from anyshard.models._running import runner_in
from anyshard.models._writing import NAME, on_first_rank, write_weights

_Folder = str | os.PathLike[str]


def save(model: Any, folder: _Folder) -> None:
    """Every rank calls it, and the first writes. Of a PEFT model it saves the adapters."""
    if not hasattr(model, "save_pretrained"):
        raise TypeError(f"expected a transformers model, not {type(model).__name__}")
    save_with(model, folder)


def save_with(model: Any, folder: _Folder, **options: Any) -> None:
    if isinstance(model, transformers.PreTrainedModel):
        save_pretrained(model, folder, **options)
    elif (mesh := _mesh_of_model(model)) is None:
        model.save_pretrained(folder)
    else:
        import peft

        state = model.state_dict()
        origins.before_saving(state, NAME)
        adapters = (
            peft.get_peft_model_state_dict(model, state, each) for each in model.peft_config
        )
        wanted = {id(x) for adapter in adapters for x in adapter.values()}
        state |= on_first_rank({k: x for k, x in state.items() if id(x) in wanted}, mesh)
        with _staged(Path(folder), mesh) as staging, together(mesh, NAME):
            if staging:
                model.save_pretrained(staging, state_dict=state)


def _mesh_of_model(model: Any) -> Mesh | None:
    if runner := runner_in(model):
        runner.agree_on_new_weights()
        return mesh_of(runner.device_mesh)
    return next((x._spec.mesh for x in model.parameters() if type(x) is ShardedTensor), None)


def save_pretrained(
    model: Any, /, save_directory: _Folder, is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None, **options: Any,
) -> None:  # fmt: skip
    usual = type(model).save_pretrained
    is_whole = state_dict is not None and ShardedTensor not in map(type, state_dict.values())
    if is_whole or (mesh := _mesh_of_model(model)) is None:
        usual(model, save_directory, is_main_process, state_dict, **options)
        return
    with together(mesh, NAME):
        for key in filter(options.get, ("push_to_hub", "distributed_checkpoint")):
            raise ValueError(
                f"a sharded model is saved without {key}. Save a folder, and upload that."
            )
    origins.before_saving(model.state_dict() if state_dict is None else state_dict, NAME)
    with _staged(Path(save_directory), mesh) as staging:
        has_adapters = _private.saves_adapters(model)
        with together(mesh, NAME):
            if staging:  # the configurations, and adapters, which are plain tensors
                _private.save_here(
                    model, staging, model.state_dict() if has_adapters else {}, options
                )
        if not has_adapters:
            state = _private.weights_to_save(model)
            state = (
                state
                if state_dict is None
                else {k: state_dict[k] for k in state if k in state_dict}
            )
            write_weights(model, state, staging, mesh, options)


@contextlib.contextmanager
def _staged(folder: Path, mesh: Mesh) -> Iterator[Path | None]:
    """A new folder for the first rank, whose files replace those in `folder` once all are whole."""
    staging = None
    try:
        with together(mesh, NAME):
            if mesh.position == 0:
                folder.mkdir(parents=True, exist_ok=True)
                staging = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
        yield staging
        with together(mesh, NAME):
            if staging:
                _move_files(staging, folder)
                shutil.rmtree(staging)
    finally:
        if staging:
            shutil.rmtree(staging, ignore_errors=True)


def _move_files(staging: Path, folder: Path) -> None:
    def kind(file: Path) -> str:
        """All files of one checkpoint have the same, however it is split."""
        return re.sub(r"-\d{5}-of-\d{5}|\.safetensors|\.index|\.json", "", file.name)

    new = sorted(file.relative_to(staging) for file in staging.rglob("*") if file.is_file())
    kinds = {kind(file) for file in new if ".safetensors" in file.name}
    for file in new:
        (folder / file).parent.mkdir(exist_ok=True)
        (staging / file).replace(folder / file)
    for file in folder.glob("*.safetensors*"):
        if kind(file) in kinds and Path(file.name) not in new:
            file.unlink()
