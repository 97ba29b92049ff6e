"""Sees a program as the ATen operators that it calls."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class Watching(TorchDispatchMode):
    """A context in which `watch` stands in for every operator."""

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watch(func, args, kwargs or {})


def arguments_by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in func._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def writes_first(func: Any) -> bool:
    return bool(func._schema.arguments[0].is_write)
