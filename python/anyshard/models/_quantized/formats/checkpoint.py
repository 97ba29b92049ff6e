"""A checkpoint's tensors and settings, checked as they are taken."""

from collections.abc import Iterable
from typing import Any

import torch

from anyshard.models._files.stored import Stored

Config = dict[str, Any]
FLOATS = torch.float32, torch.float16, torch.bfloat16
POWERS_OF_TWO = torch.uint8, torch.float8_e8m0fnu


class Checkpoint:
    def __init__(self, tensors: dict[str, Stored], names_in_model: Iterable[str]) -> None:
        self.tensors = tensors
        self._wanted = {name.rpartition(".")[2] for name in names_in_model}

    def prefixes(self, suffix: str) -> list[str]:
        return [key.removesuffix(suffix) for key in self.tensors if key.endswith(suffix)]

    def expect(self, key: str) -> None:
        if key not in self.tensors:
            raise ValueError(f"the quantized checkpoint lacks {key}")

    def take(self, key: str, dtypes: Any = None, shape: Any = None, why: str = "") -> Stored:
        self.expect(key)
        x = self.tensors.pop(key)
        if dtypes and x.dtype not in dtypes:
            raise ValueError(
                f"{key} is {x.dtype}, but its format has {', '.join(map(str, dtypes))}"
            )
        if shape is not None and not _fits(x.shape, shape):
            needed = ", ".join("any" if n is None else str(n) for n in shape)
            raise ValueError(
                f"{key} has shape {tuple(x.shape)}, but {why or 'it'} needs ({needed})"
            )
        return x

    def drop(self, *suffixes: str) -> None:
        """But for those that may be the model's own."""
        for key in [key for key in self.tensors if key.endswith(suffixes)]:
            if key.rpartition(".")[2] not in self._wanted:
                del self.tensors[key]


def _fits(shape: Any, pattern: Any) -> bool:
    return len(shape) == len(pattern) and all(
        wanted in (None, n) for n, wanted in zip(shape, pattern, strict=True)
    )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def over(columns: slice, n: int) -> slice:
    return slice(columns.start // n, ceil_div(columns.stop, n))


def weight_text(shape: tuple[int, ...], group: Any) -> str:
    return f"a weight of {shape} in groups of {group}"


def require(config: Config, key: str, allowed: Any, default: Any = None) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in list(allowed):
        choices = ", ".join(repr(each) for each in allowed if each is not None)
        raise ValueError(
            f"this checkpoint is quantized with {key}={value!a}, and anyshard reads only {choices}"
        )
    return value


def group_size(value: Any, width: int) -> int:
    if value in (None, -1):
        return width
    if type(value) is not int or value < 1 or value % 8:
        raise ValueError(
            f"group_size must be a multiple of 8, or -1 for a whole row, not {value!a}"
        )
    return min(value, width)
