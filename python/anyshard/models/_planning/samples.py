"""Inputs that may suit a module, going by the names of its arguments."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

_TOKENS = 4


def _ids(config: Any) -> Tensor:
    return torch.ones(getattr(config, "num_codebooks", 1), _TOKENS, dtype=torch.int64)


def _picture(config: Any) -> Tensor:
    config = getattr(config, "encoder", config)
    size = getattr(config, "image_size", None) or 224
    size = (size, size) if isinstance(size, int) else size
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return torch.zeros(1, *frames, getattr(config, "num_channels", 3), *size)


def _spectrogram(config: Any) -> Tensor:
    return torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)


_MAIN: dict[str, Callable[[Any], Tensor]] = {
    "input_ids": _ids,
    "pixel_values": _picture,
    "input_features": _spectrogram,
    "input_values": lambda _: torch.zeros(1, 4000),
}


def _width(module: nn.Module) -> int:
    """The width of a module's input, guessed from its first projection. GPT-2's Conv1D calls that
    `nx`."""
    widths = (getattr(x, "in_features", None) or getattr(x, "nx", None) for x in module.modules())
    return next(filter(None, widths), 0)


def tables_of_hand_written(module: nn.Module, config: Any = None) -> list[nn.Embedding]:
    """The embedding tables of a module that is not from `transformers`. Its arguments' names follow
    no convention, but if it has a table it may take tokens."""
    configs = config, *(getattr(each, "config", None) for each in module.modules())
    if any(isinstance(each, transformers.PreTrainedConfig) for each in configs):
        return []
    return [each for each in module.modules() if isinstance(each, nn.Embedding)]


def samples_for(module: nn.Module, config: Any) -> Iterator[Callable[[], Any]]:
    """Calls to try, the likeliest first."""
    parameters = inspect.signature(module.forward).parameters
    options: dict[str, Any] = {
        name: None
        for name, each in list(parameters.items())[1:]
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    }
    options |= {"use_cache": False} if "use_cache" in parameters else {}

    def with_main(name: str) -> Any:
        given = {name: _MAIN[name](config)}
        if "decoder_input_ids" in parameters:
            given["decoder_input_ids"] = _ids(config)
        return module(**options | given)

    def with_hidden(*shape: int) -> Any:
        rotation = torch.ones([1] * len(shape))
        known = {"position_embeddings": (rotation,) * 2, "cu_seqlens": torch.tensor([0, _TOKENS])}
        return module(
            torch.zeros(shape), **options | {k: known[k] for k in known if k in parameters}
        )

    yield from (functools.partial(with_main, name) for name in parameters if name in _MAIN)
    if isinstance(module, nn.Embedding) or tables_of_hand_written(module, config):
        yield lambda: module(torch.zeros(1, _TOKENS, dtype=torch.int64), **options)
    if (width := _width(module)) and not _MAIN.keys() & parameters.keys():
        yield functools.partial(with_hidden, 1, _TOKENS, width)
        yield functools.partial(with_hidden, _TOKENS, width)
