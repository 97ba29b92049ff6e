"""Finds a module's layers: the parts whose weights are gathered together."""

import collections
from collections.abc import Iterator

from torch import nn

from anyshard._torch.modules import modules_of, parameters_of

_NEVER_CALLED = nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict
_LARGEST_PART = 0.4  # of a model's weights, for a layer that is in no stack


def _size(module: nn.Module) -> int:
    return sum(x.numel() for x in parameters_of(modules_of(module)))


def _is_stack(module: nn.Module) -> bool:
    """Whether it lists like parts, as a model's blocks or a block's experts are. The two projections
    of an MLP in a Sequential do not count."""
    if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return False
    parts = [each for each in module.children() if _size(each)]
    blocks = [each for each in parts if any(map(_size, each.children()))]

    def most_alike(modules: list[nn.Module]) -> int:
        return max(collections.Counter(map(type, modules)).values(), default=0)

    return most_alike(blocks) > 1 or most_alike(parts) > 2


def layers_of(root: nn.Module) -> list[nn.Module]:
    """A layer is the largest part that has no stack in it. A weight that is in no layer is gathered
    by itself."""
    largest = _size(root) * _LARGEST_PART

    def within(module: nn.Module) -> Iterator[nn.Module]:
        is_listed = _is_stack(module) or isinstance(module, nn.ModuleList)
        for child in filter(_size, module.children()):
            is_large = (
                not is_listed and _size(child) > largest and any(map(_size, child.children()))
            )
            if isinstance(child, _NEVER_CALLED) or is_large or any(map(_is_stack, child.modules())):
                yield from within(child)
            else:
                yield child

    return list(dict.fromkeys(within(root)))
