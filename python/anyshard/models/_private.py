"""What `transformers` keeps private, except in its Trainer: _trainer.py overrides those methods."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import transformers
from torch import Tensor, nn
from transformers import core_model_loading

from anyshard._torch import hooks
from anyshard.models._quiet import quiet


def built(model_class: Any, config: Any) -> Any:
    """In the configuration's dtype, as `from_pretrained` would give it."""
    is_auto = not issubclass(model_class, transformers.PreTrainedModel)
    return (model_class.from_config if is_auto else model_class._from_config)(copy.deepcopy(config))


def make_plain(model: nn.Module) -> None:
    """Ties the weights, and turns off fused kernels and hooks, which need real values."""
    if isinstance(model, transformers.PreTrainedModel) and vars(model).get("_is_being_read"):
        model.tie_weights()
    for module in model.modules():
        hooks.remove_forward_hooks(module)
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = config._experts_implementation = "eager"


@contextlib.contextmanager
def reading_with(read: Callable[..., None]) -> Iterator[None]:
    """Within it, `from_pretrained` does all that it usually does, except that it calls
    `read(model, files, convert)` with the model still on the meta device.

    `convert(state)` puts a checkpoint's tensors into the model, and gives those that do not fit.
    """
    usual, thread = transformers.PreTrainedModel._load_pretrained_model, threading.get_ident()
    is_pending = True

    def stand_in(model: Any, state: Any, files: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_pending
        if not is_pending or threading.get_ident() != thread:  # an adapter, or another model
            return usual(model, state, files, *args, **kwargs)
        is_pending, results = False, []

        def convert(stored: dict[str, Tensor]) -> Any:
            results.append(usual(model, stored, files, *args, **kwargs))
            return results[0][0].mismatched_keys

        model._is_being_read = True  # and so not tied yet
        read(model, files, convert)
        del model._is_being_read
        return results[0]

    with mock.patch.object(
        transformers.PreTrainedModel, "_load_pretrained_model", staticmethod(stand_in)
    ):
        yield


def set_loaded(model: nn.Module, name: str, value: Tensor) -> None:
    vars(value)["_is_hf_initialized"] = True  # or it would get random values
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def weights_to_save(model: Any) -> dict[str, Tensor]:
    """Of tied weights, it keeps the name that `from_pretrained` expects."""
    state = model.state_dict(keep_vars=True)
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    ignored = model._keys_to_ignore_on_save or ()
    return {
        name: x.detach()
        for name, x in state.items()
        if name not in ignored and not (name in tied and state.get(tied[name]) is x)
    }


def as_first_saved(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the names and shapes of the checkpoint that the model came from."""
    return core_model_loading.revert_weight_conversion(model, state)  # type: ignore[no-any-return]


def saves_adapters(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def save_here(model: Any, folder: Any, state: dict[str, Tensor], options: dict[str, Any]) -> None:
    """The usual `save_pretrained`, which by itself would write only on the job's rank 0."""
    with mock.patch.object(model, "should_save_on_this_rank", lambda _: True), quiet():
        type(model).save_pretrained(model, folder, state_dict=state, **options)
