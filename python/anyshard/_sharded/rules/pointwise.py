"""Operations on corresponding elements, with broadcasting, in place too."""

import cmath
from typing import Any

import torch
from torch import Tensor

from anyshard._sharded import engine, moving, precision, writes
from anyshard._sharded.caches import cached
from anyshard._sharded.engine import Signature
from anyshard._sharded.registry import ON_PIECES, Function, functions_of, name_of, no_rule, rule
from anyshard._sharded.spec import Spec
from anyshard._sharded.tensor import ShardedTensor, label, label_new, mesh_among, spec_in

_NAMES = """
    abs absolute acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp
    clamp_max clamp_min clip conj_physical copysign cos cosh deg2rad digamma div divide elu eq erf
    erfc erfinv exp exp2 expm1 float_power floor floor_divide fmax fmin fmod frac ge gelu greater
    greater_equal gt hardshrink hardsigmoid hardswish hardtanh heaviside hypot isclose isfinite
    isinf isnan isneginf isposinf le leaky_relu lerp less less_equal lgamma log log10 log1p log2
    logaddexp logical_and logical_not logical_or logical_xor logit logsigmoid lt masked_fill maximum
    minimum mish mul multiply nan_to_num ne neg negative not_equal pow rad2deg reciprocal relu relu6
    remainder round rsqrt rsub selu sgn sigmoid sign signbit silu sin sinc sinh softplus softshrink
    softsign sqrt square sub subtract tan tanh tanhshrink threshold true_divide trunc where xlogy
""".split()
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()
_NAMES += [f"Tensor.__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")]
_NAMES += [
    f"Tensor.__{name}__" for name in ["abs", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"]
]

_SUMS = {"add", "sub", "subtract", "neg", "negative", "radd", "iadd", "isub"}
_SCALINGS = {"mul", "multiply", "rmul", "imul"}
_DIVISIONS = {"div", "divide", "true_divide", "truediv", "idiv", "itruediv"}


@cached
def signature_of(ndims: tuple[int, ...], linear: bool = False, in_place: bool = False) -> Signature:
    inputs = tuple(tuple(range(-ndim, 0)) for ndim in ndims)
    return Signature(inputs, max(inputs, key=len), linear=linear, in_place=in_place)


def _is_linear(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the operation may run on the terms of a partial sum."""
    name, x = name_of(func).strip("_"), args[0] if args else None
    if not isinstance(x, Tensor) or set(kwargs) - {"alpha"}:
        return False
    exact = x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.int64
    if name in _SUMS:
        return exact and all(isinstance(y, Tensor) and y.dtype == x.dtype for y in args)
    if (
        len(args) != 2
        or not isinstance(args[1], int | float | complex)
        or not cmath.isfinite(args[1])
    ):
        return False
    return exact and (name in _SCALINGS or (name in _DIVISIONS and args[1] != 0))


def _endangers_terms(func: Function, args: tuple[Any, ...]) -> bool:
    """Of a linear operation: whether terms may overflow, or lose digits, where their total won't."""
    name, dtype = name_of(func).strip("_"), args[0].dtype
    if dtype == torch.int64:
        return name in _DIVISIONS or (name in _SCALINGS and not isinstance(args[1], int))
    if dtype != torch.float16 or len(args) == 1:
        return False
    return name in _SUMS or (abs(args[1]) > 1 if name in _SCALINGS else abs(args[1]) < 1)


def _apart_from(x: Tensor, piece: Tensor) -> Tensor:
    """Torch refuses some overlaps of a source with its target, but would see them on some ranks only."""
    return piece.clone() if piece.untyped_storage() is x.untyped_storage() else piece


def _with_pieces(
    args: tuple[Any, ...], kwargs: dict[str, Any], pieces: list[Tensor]
) -> tuple[list[Any], dict[str, Any]]:
    rest = iter(pieces)
    args_ = [next(rest) if isinstance(x, Tensor) else x for x in args]
    return args_, {key: next(rest) if isinstance(x, Tensor) else x for key, x in kwargs.items()}


def pointwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    if (
        not kwargs
        and len(args) == 2
        and type(x := args[0]) is ShardedTensor
        and not x._spec.partial
    ):
        y = args[1]
        if type(y) is ShardedTensor:
            same = y._spec is x._spec and x.requires_grad == y.requires_grad
        else:
            same = type(y) in (int, float)
        if same and x._spec.strides is None and not x._spec.copied:
            return label(func(x, y).contiguous(), x._spec)
    if kwargs.get("inplace"):
        return _in_place(func, *args, **kwargs)
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if func is torch.where and len(args) + len(kwargs) == 1:
        no_rule(func, "with only a condition")
    partial = type(first := operands[0]) is ShardedTensor and first._spec.partial
    signature = signature_of(engine.ndims(*operands), partial and _is_linear(func, args, kwargs))
    pieces, decision = engine.arrange(signature, operands)
    if decision.output.partial and _endangers_terms(func, args):
        pieces = list(map(precision.settled, pieces, decision.targets))
    args_, kwargs = _with_pieces(args, kwargs, pieces)
    return label_new(func(*args_, **kwargs), decision.output)


def _in_place(func: Function, *args: Any, **kwargs: Any) -> Any:
    x, *others = operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    writes.announce(x)
    mesh = mesh_among(operands)
    specs = tuple([spec_in(x, mesh) for x in operands])
    linear = specs[0].partial and _is_linear(func, args, kwargs)
    decision = engine.decide(signature_of(engine.ndims(*operands), linear, True), specs)
    _check_fits(specs[0], decision.output.shape)
    if decision.output.parts != specs[0].parts:
        # Reducing it first would change what its aliases mean.
        no_rule(func, "in place on a Partial (the form that returns a new tensor has one)")
    pieces = list(map(moving.place, others, specs[1:], decision.targets[1:], decision.shared[1:]))
    if decision.output.partial and x.dtype == torch.float16 and _endangers_terms(func, args):
        pieces = list(map(precision.settled, pieces, decision.targets[1:]))
        x.copy_(precision.settled(x, specs[0]))
    args_, kwargs = _with_pieces(args, kwargs, [x, *(_apart_from(x, piece) for piece in pieces)])
    func(*args_, **kwargs)
    return x


def _check_fits(target: Spec, shape: tuple[int, ...]) -> None:
    if shape != target.shape:
        raise RuntimeError(
            f"output with shape {target.shape} doesn't match the broadcast shape {shape}"
        )
    writes.check_no_overlap(target)


for _name in _NAMES:
    if _functions := functions_of(_name):
        if writes.is_in_place(name_of(_functions[0])):
            rule(_name)(_in_place)
        else:
            rule(_name)(pointwise)
    ON_PIECES.update(dict.fromkeys(functions_of(f"{_name}_"), _in_place))


@rule("copy_")
def copy_(func: Function, x: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    writes.announce(x)
    if not isinstance(src, Tensor):
        src = torch.full((), src, dtype=x.dtype, device=x.device)
    mesh = mesh_among((x, src))
    ours, theirs = spec_in(x, mesh), spec_in(src, mesh)
    decision = engine.decide(
        signature_of(engine.ndims(x, src), False, True), (ours.reduced(), theirs)
    )
    _check_fits(ours, decision.output.shape)
    piece = moving.place(src, theirs, decision.targets[1], decision.shared[1])
    if ours.partial:
        piece = moving.move(piece.to(x.dtype).expand(x.shape), ours.reduced(), ours)
    x.copy_(_apart_from(x, piece), non_blocking)
    return x


@rule("fill_")
def _fill(func: Function, input: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.dim() > 0:
        raise RuntimeError(f"fill_ takes a number or a 0-d tensor, but got a {value.dim()}-D one")
    return copy_(func, input, value)


@rule("zero_")
def _zero(func: Function, input: ShardedTensor) -> Tensor:
    writes.announce(input)
    return input.zero_()
