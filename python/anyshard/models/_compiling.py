"""What a compiled model needs: a sharded static cache, and `generate` through a compiled step."""

import contextvars
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from anyshard._compile.repeats import Repeating
from anyshard._sharded import ShardedTensor
from anyshard._sharded.core.registry import RULES, Rule, Way
from anyshard._sharded.rules.math import matmul
from anyshard._torch import graphs, patches
from anyshard._torch.compiler import keep_address
from anyshard._torch.modules import has_forward_hooks
from anyshard.models import _private

# Within `generate` of a compiled module: gives the compiled form of a model's `forward`.
compiler = contextvars.ContextVar[Callable[..., Any] | None]("compiler", default=None)

# A cache's length is a multiple of this, so that most prompts share one graph of fixed shapes.
_CACHE_STEP = 256

_CALLED_BETWEEN_STEPS = [
    "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "assistant_model",
    "custom_generate",
]  # fmt: skip


@functools.cache
def prepare_libraries() -> None:
    """None of these changes other models."""
    # What a compiled mixture of experts calls in place of `grouped_mm`, but in bfloat16.
    importlib.import_module("transformers.integrations.moe")
    fallback = torch.ops.transformers.grouped_mm_fallback
    RULES.update(dict.fromkeys([fallback, fallback.default], Rule(Way.STEP, matmul.by_groups)))
    kinds: Any = [each for each in vars(cache_utils).values() if isinstance(each, type)]
    for kind in kinds:
        if issubclass(kind, cache_utils.StaticLayer) and "update" in vars(kind):
            kind.update = _sharding_first(kind.update)
    patches.before_compiled_attribute("generate", _through_compiled_step)


def _sharding_first(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def sharded_update(
        layer: Any, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(key_states, ShardedTensor) and not isinstance(layer.keys, ShardedTensor):
            is_empty = not layer.is_initialized
            if is_empty:
                layer.lazy_initialization(key_states, value_states)
            layer.keys = _cut_as(key_states, layer.keys, is_empty)
            layer.values = _cut_as(value_states, layer.values, is_empty)
        return update(layer, key_states, value_states, *args, **kwargs)

    return sharded_update


def _cut_as(states: Tensor, cache: Tensor, is_empty: bool) -> Tensor:
    cut = (
        torch.zeros_like(states, dtype=cache.dtype)[:, :, :1]
        .expand(cache.shape)
        .clone(memory_format=torch.contiguous_format)
    )
    if not is_empty:
        cut.copy_(cache)
    if not torch.compiler.is_dynamo_compiling():
        keep_address(cut)
    return cut


def _through_compiled_step(compiled: nn.Module, generate: Callable[..., Any]) -> Callable[..., Any]:
    models = [each for each in compiled.modules() if "_anyshard" in vars(each)]
    if not models:
        return generate

    @functools.wraps(generate)
    def compiled_generate(*args: Any, **kwargs: Any) -> Any:
        is_closed = len(args) <= 2 and _is_closed_loop(models, kwargs)

        def compiled_step(forward: Any) -> Callable[..., Any]:
            step = graphs.backend_like(compiled)(forward)
            return Repeating(step, getattr(forward, "__code__", None)) if is_closed else step

        before = compiler.set(functools.cache(compiled_step))
        try:
            return generate(*args, **kwargs)
        finally:
            compiler.reset(before)

    return compiled_generate


def _is_closed_loop(models: list[nn.Module], options: dict[str, Any]) -> bool:
    """Whether only the usual loop of `transformers` runs between two steps. A user's code might
    change the model there."""
    streamer = options.get("streamer")
    return (
        not any(options.get(name) for name in _CALLED_BETWEEN_STEPS)
        and (streamer is None or type(streamer).__module__.startswith("transformers."))
        and all(_private.has_usual_loop(each) and not has_forward_hooks(each) for each in models)
    )


def prepare_cache(model: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Stands in for the step of `generate` that makes the cache. A compiled model gets a static one,
    where its user has not chosen, and the model and the way of decoding allow."""
    config, given, is_assisted, rest = _private.cache_request(method, args, kwargs)
    is_free = config.cache_implementation is None and config.use_cache and not is_assisted
    has_cache = any(isinstance(each, cache_utils.Cache) for each in given.values())
    if is_free and not has_cache and _private.takes_static_cache(model):
        config.cache_implementation = "static"
        rest["max_cache_length"] += -rest["max_cache_length"] % _CACHE_STEP
    config.disable_compile = True  # or transformers would compile the compiled step again
    return method(**rest)
