"""Layers whose weights are packed. Each becomes a subclass of what it was, so that PEFT and other
tools still know it.

A weight `w` is the parameters `w_codes`, `w_scales`, `w_zeros` and `w_order`, of which the last two
may be None. Reading `w` itself gives an unpacked copy.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from anyshard._sharded import ShardedTensor
from anyshard._sharded.core.step import UNPACKED
from anyshard._sharded.core.tensor import label
from anyshard._torch.dispatching import is_in_place, name_of
from anyshard.models import _private
from anyshard.models._quantized.packing import PARTS, Packing, in_input_order

_ops = torch.ops.anyshard


def matrices_in(module: nn.Module) -> dict[str, bool]:
    """The weights that a packed layer multiplies by, and whether each is of (inputs, outputs)."""
    if _private.is_experts(module):
        first = "gate_up_proj" if module.has_gate else "up_proj"
        return dict.fromkeys([first, "down_proj"], bool(module.is_transposed))
    if isinstance(module, nn.Linear | nn.Embedding | Conv1D):
        return {"weight": isinstance(module, Conv1D)}
    return {}


def _operands(module: Any, name: str) -> tuple[Any, ...]:
    packing = module.packings[name][0]
    parts = (getattr(module, f"{name}_{part}") for part in PARTS[:3])
    return *parts, packing.code, packing.group, packing.scale_dtype


def _as_autocast_would(x: Tensor) -> Tensor:
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _linear(self: Any, input: Tensor) -> Tensor:
    x = _as_autocast_would(input)
    if self.weight_order is not None:
        x = x.index_select(-1, self.weight_order)
    y: Tensor = _ops.packed_linear(x, *_operands(self, "weight"), False)
    return y if self.bias is None else y + self.bias.to(y.dtype)


def _embedding(self: Any, input: Tensor) -> Tensor:
    *parts, code, group, scale_dtype = _operands(self, "weight")
    rows = [None if x is None else F.embedding(input, x) for x in parts]
    return _ops.unpack(*rows, code, group, scale_dtype, self.like_weights.dtype)  # type: ignore[no-any-return]


def _experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    experts, places = top_k_index.flatten().sort()
    every = torch.arange(self.num_experts, device=experts.device)
    ends = (experts[:, None] <= every).sum(0)

    def times(x: Tensor, name: str) -> Tensor:
        if (order := getattr(self, f"{name}_order")) is not None:
            x = x.gather(1, order[experts])
        y = _ops.packed_experts(_as_autocast_would(x), *_operands(self, name), False, ends)
        return y + getattr(self, f"{name}_bias")[experts].to(y.dtype) if self.has_bias else y  # type: ignore[no-any-return]

    x = hidden_states[places // top_k_index.shape[-1]]
    x = (
        _private.gated(self, times(x, "gate_up_proj"))
        if self.has_gate
        else self.act_fn(times(x, "up_proj"))
    )
    y: Tensor = times(x, "down_proj")[places.argsort()].unflatten(0, top_k_index.shape)
    return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


class _ReadOnly(Tensor):
    """An unpacked copy of a weight that is not sharded, or a view of one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        is_write = is_in_place(func, kwargs) or func.__name__ == "__set__"
        if is_write and args and type(args[0]) is cls and name != "requires_grad_":
            raise RuntimeError(UNPACKED)
        result = Tensor.__torch_function__(func, (), args, kwargs)
        is_view = type(result) is Tensor and args and type(args[0]) is cls
        is_view = is_view and result.untyped_storage() is args[0].untyped_storage()
        return result.as_subclass(cls) if is_view else result


def _unpacked(module: Any, name: str) -> Tensor:
    weight: Tensor = _ops.unpack(*_operands(module, name), module.like_weights.dtype)
    weight = in_input_order(weight, getattr(module, f"{name}_order"))
    return weight.mT if module.packings[name][1] else weight


def _read_only(module: Any, name: str) -> Tensor:
    weight = _unpacked(module, name)
    if torch.compiler.is_compiling():
        return weight
    if type(weight) is not ShardedTensor:
        return weight.as_subclass(_ReadOnly)
    spec = weight._spec
    return label(weight, spec.viewed(spec.shape, spec.parts, spec.global_strides(), UNPACKED))


class Packed(nn.Module):
    packings: dict[str, tuple[Packing, bool]]  # with whether the weight is of (inputs, outputs)
    like_weights: Tensor  # empty, and cast with the model
    unpacked_class: type


_FORWARDS = {nn.Linear: _linear, Conv1D: _linear, nn.Embedding: _embedding}
# Below a subclass's own `forward`, so that one which calls its base's reaches ours.
_BASES = {
    kind: type(f"Packed{kind.__name__}", (kind,), {"forward": forward})
    for kind, forward in _FORWARDS.items()
}


@functools.cache
def _packed_class(kind: type, names: tuple[str, ...], is_usual: bool) -> type:
    """Unless it `is_usual`, its own `forward` runs, on unpacked copies."""
    members: dict[str, Any] = {"unpacked_class": kind, "__module__": __name__}
    for name in names:
        members[name] = property(lambda self, name=name: _read_only(self, name))  # type: ignore[misc]
    bases = [base for usual, base in _BASES.items() if issubclass(kind, usual) and is_usual]
    if is_usual and not bases:
        members["forward"] = _experts
    own = [] if bases and kind in _BASES else [kind]
    return type(f"Packed{kind.__name__}", (*own, *bases, Packed), members)


def pack(module: Any, weights: dict[str, Any]) -> None:
    """Each of `weights` has the attributes `packing`, `is_transposed`, `dtype` and `parameters`."""
    is_usual = {name: x.is_transposed for name, x in weights.items()} == matrices_in(module)
    if isinstance(module, nn.Embedding):
        is_usual &= module.max_norm is None and weights["weight"].parameters["order"] is None
    is_usual &= not getattr(module, "has_post_expert_norm", False)
    for name, weight in weights.items():
        delattr(module, name)
        for part, x in weight.parameters.items():
            module.register_parameter(f"{name}_{part}", x)
    like = torch.empty(0, dtype=weight.dtype, device=weight.parameters["codes"].device)
    module.register_buffer("like_weights", like, persistent=False)
    module.packings = {name: (x.packing, x.is_transposed) for name, x in weights.items()}
    module.__class__ = _packed_class(module.__class__, tuple(weights), is_usual)


def packed_weights(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """For each packed weight's name: its layer, and its name there."""
    return {
        f"{prefix}.{name}".lstrip("."): (module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Packed)
        for name in module.packings
    }


@torch.no_grad()
def dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Gives each packed weight its float values, in place and cut as it was."""
    done: dict[Tensor, nn.Parameter] = {}
    for module in [each for each in model.modules() if isinstance(each, Packed)]:
        weights = {}
        for name in module.packings:
            if (codes := getattr(module, f"{name}_codes")) not in done:
                weight = _unpacked(module, name).to(dtype or module.like_weights.dtype)
                done[codes] = nn.Parameter(weight.contiguous(), requires_grad=False)
            weights[name] = done[codes]
            for part in PARTS:
                delattr(module, f"{name}_{part}")
        module.__class__ = module.unpacked_class
        del module.packings, module.like_weights
        for name, weight in weights.items():
            module.register_parameter(name, weight)
    vars(model).pop("tie_weights", None)
    return model
