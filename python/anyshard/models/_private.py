"""What `transformers` keeps private, but for the methods that `Runner` and `Trainer` override."""

import contextlib
import copy
import inspect
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils

from anyshard._torch.modules import remove_forward_hooks
from anyshard._torch.tensors import as_pieces, identity_of_storage
from anyshard.models._quiet import quiet


def built(model_class: Any, config: Any) -> Any:
    """Builds the model from its configuration, in the dtype that `from_pretrained` would give it."""
    is_auto = not issubclass(model_class, transformers.PreTrainedModel)
    return (model_class.from_config if is_auto else model_class._from_config)(copy.deepcopy(config))


def make_plain(model: nn.Module) -> None:
    """Ties the weights, and turns off fused kernels and hooks, which need real values."""
    if isinstance(model, transformers.PreTrainedModel) and vars(model).get("_is_being_read"):
        model.tie_weights()
    for module in model.modules():
        remove_forward_hooks(module)
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = config._experts_implementation = "eager"


@contextlib.contextmanager
def reading_with(read: Callable[..., None]) -> Iterator[None]:
    """Within it, `from_pretrained` does all that it usually does, except that it calls
    `read(model, files, convert)` with the model still on the meta device. It builds the model with
    float layers, also for a quantized checkpoint.

    `convert(state)` puts a checkpoint's tensors into the model, and gives those that do not fit.
    """
    usual, thread = transformers.PreTrainedModel._load_pretrained_model, threading.get_ident()
    quantizer_for, is_pending = modeling_utils.get_hf_quantizer, True

    def stand_in(*given: Any, **kwargs: Any) -> Any:
        nonlocal is_pending
        if not is_pending or threading.get_ident() != thread:  # an adapter, or another model
            return usual(*given, **kwargs)
        is_pending, results, (model, _, files, *args) = False, [], given

        def convert(stored: dict[str, Tensor]) -> Any:
            results.append(usual(model, stored, files, *args, **kwargs))
            return results[0][0].mismatched_keys

        model._is_being_read = True  # and so not tied yet
        read(model, files, convert)
        del model._is_being_read
        return results[0]

    def no_quantizer(config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_pending or threading.get_ident() != thread:
            return quantizer_for(config, asked, device_map, *args, **kwargs)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        return None, config, device_map

    with (
        mock.patch.object(
            transformers.PreTrainedModel, "_load_pretrained_model", staticmethod(stand_in)
        ),
        mock.patch.object(modeling_utils, "get_hf_quantizer", no_quantizer),
    ):
        yield


def mark_as_loaded(x: Tensor) -> None:
    vars(x)["_is_hf_initialized"] = True  # or it would get random values


def weights_to_save(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The entries of `state` that `save_pretrained` would keep. That finds tied weights by address,
    so it is given placeholder tensors."""
    stand_ins: dict[Any, Tensor] = {}
    kept = {}
    for name, x in state.items():
        if name not in (model._keys_to_ignore_on_save or ()):
            geometry = x.shape, x.stride(), x.storage_offset()
            with as_pieces():
                place = identity_of_storage(x), *geometry
            kept[name] = stand_ins.setdefault(place, torch.empty(1, device="cpu"))
    kept = modeling_utils.remove_tied_weights_from_state_dict(kept, model)
    return {name: state[name].detach() for name in kept}


def as_first_saved(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts weights back to the names and shapes of the checkpoint that the model was loaded
    from."""
    return core_model_loading.revert_weight_conversion(model, state)  # type: ignore[no-any-return]


def saves_adapters(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def save_here(
    model: Any, folder: Any, state: dict[str, Tensor] | None, options: dict[str, Any]
) -> None:
    """Runs the usual `save_pretrained` on this rank. By itself that would write only on the job's
    rank 0."""
    with mock.patch.object(model, "should_save_on_this_rank", lambda _: True), quiet():
        type(model).save_pretrained(model, folder, state_dict=state and dict(state), **options)


def trainer_moving_a_model() -> Any:
    """The Trainer on the call stack, if the running call is that Trainer moving its model to a
    device."""
    frame, moving = inspect.currentframe(), transformers.Trainer._move_model_to_device.__code__
    while frame and frame.f_code is not moving:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def cache_request(method: Any, args: Any, kwargs: Any) -> tuple[Any, Any, bool, dict[str, Any]]:
    """Of a call of `_prepare_cache_for_generation`: the configuration, the model's arguments, whether
    an assistant takes part, and all arguments by name."""
    given = inspect.signature(method).bind(*args, **kwargs).arguments
    config = given["generation_config"]
    is_assisted = config.is_assistant or given["generation_mode"] == "assisted_generation"
    return config, given["model_kwargs"], is_assisted, dict(given)


def takes_static_cache(model: Any) -> bool:
    return bool(model._can_compile_fullgraph and model._supports_default_dynamic_cache())


def has_usual_loop(model: Any) -> bool:
    kind, usual = type(model), transformers.GenerationMixin
    return kind.__module__.startswith("transformers.") and all(
        getattr(kind, name, None) is getattr(usual, name) for name in ("generate", "_sample")
    )


def implementations_of(model: Any) -> dict[str, Any]:
    return {
        "attn_implementation": model.config._attn_implementation,
        "experts_implementation": model.config._experts_implementation,
    }


def has_hub_kernels(models: list[Any], modules: list[nn.Module]) -> bool:
    """Whether `kernels.kernelize` has been applied. That leaves no mark on the model, and only
    binds another `forward` to each layer."""
    return any(model.use_kernels for model in models) or any(
        type(forward := vars(module).get("forward")) is MethodType
        and hasattr(module, "kernel_layer_name")
        and forward.__func__ is not type(module).forward
        for module in modules
    )


def remove_hub_kernels(root: nn.Module, models: list[Any]) -> None:
    import kernels

    with (
        kernels.use_kernel_mapping({}, inherit_mapping=False),
        # Silence the warning or log line that each layer would give for lacking a kernel in the
        # mapping.
        mock.patch.object(logging.getLogger("kernels._internals.layer.layer"), "disabled", True),
        warnings.catch_warnings(action="ignore"),
    ):
        kernels.kernelize(root, mode=kernels.Mode.INFERENCE, device="cuda")
    for model in models:
        model._use_kernels, model._kernels_mode = False, None


def torch_form_of(function: Any) -> Callable[..., Any] | None:
    """The torch implementation of a model file's function that
    `use_kernel_func_from_hub_with_fallback` has replaced with a package's. With `kernels`
    installed, the function is a module."""
    if isinstance(function, nn.Module):
        function = _closure_of(type(function).forward).get("func")
    closure = _closure_of(function)
    return closure["torch_function"] if closure.get("is_new_implementation") else None


def _closure_of(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def replace_sdpa(backbone: Any, name: str) -> None:
    """Only for a model that looks its attention up by name."""
    if backbone.config._attn_implementation == "sdpa" and backbone._can_set_attn_implementation():
        backbone.config._attn_implementation = {"": name}


def check_release_for_batching() -> None:
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        raise ImportError(
            f"batching on ranks needs transformers 5.27, not {transformers.__version__}"
        )


def takes_logits_to_keep(model: Any) -> bool:
    return bool(model._supports_logits_to_keep())


def keeps_only_keys_and_values(model: Any) -> bool:
    """And looks its attention up by name."""
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    return bool(is_decoder and model._can_set_attn_implementation())


@contextlib.contextmanager
def attending_with(model: Any, name: str) -> Iterator[None]:
    config = model.config.get_text_config()
    usual, config._attn_implementation = config._attn_implementation, {"": name}
    try:
        yield
    finally:
        config._attn_implementation = {"": usual}


def logits_processors(model: Any, config: Any, prompt_length: int, eos: Any) -> Any:
    """Those that `generate` would apply. It changes `config`."""
    ends = [
        token for token in torch.tensor([] if eos is None else eos).view(-1).tolist() if token >= 0
    ]
    config._eos_token_tensor = torch.tensor(ends, device=model.device) if ends else None
    return model._get_logits_processor(config, prompt_length, device=model.device)


def is_experts(module: Any) -> bool:
    """Whether it follows `transformers`' interface for a batch of experts."""
    return all(hasattr(module, x) for x in ("_apply_gate", "has_gate", "is_transposed"))


def gated(experts: Any, gate_and_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_and_up)  # type: ignore[no-any-return]
