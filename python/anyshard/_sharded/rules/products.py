"""Matrix products, normalisations and attention."""

import contextlib
import string
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._private import as_pieces
from anyshard._sharded import copies, engine, placing
from anyshard._sharded.engine import Signature
from anyshard._sharded.registry import COMPOSITE, Function, no_rule, rule
from anyshard._sharded.rules.random import seeded
from anyshard._sharded.tensor import ShardedTensor, label_new, shape_of


def _by_notation(names: str, arguments: str, notation: str, added: int | None = None) -> None:
    keywords = arguments.split()

    @rule(names)
    def body(func: Function, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs:
            args += tuple(kwargs.pop(name) for name in keywords[len(args) :] if name in kwargs)
        operands = [x for x in args if x is not None]
        signature = engine.parse(notation, engine.ndims(*operands), added=added)
        return engine.run(signature, operands, lambda *pieces: func(*pieces, **kwargs))


_by_notation("F.linear", "input weight bias", "... i, o i, o -> ... o", added=2)
_by_notation("mm", "input mat2", "n i, i o -> n o")
_by_notation("bmm", "input mat2", "b n i, b i o -> b n o")
_by_notation("mv", "input vec", "n i, i -> n")
_by_notation("dot", "input tensor", "i, i ->")
_by_notation("outer", "input vec2", "n, o -> n o")


@rule("addmm baddbmm")
def _addmm(func: Function, input: Tensor, mat1: Tensor, mat2: Tensor, **kwargs: Any) -> Tensor:
    batch = (-3,) if func in (torch.baddbmm, Tensor.baddbmm) else ()
    output = (*batch, -2, -1)
    left, right = shape_of(mat1), shape_of(mat2)
    if not len(left) == len(right) == len(output) >= input.dim() or left[:-2] != right[:-2]:
        raise RuntimeError(f"cannot multiply shapes {left} and {right}, and add {shape_of(input)}")
    torch.empty(shape_of(input), device="meta").expand(*left[:-1], right[-1])  # checks it
    inputs = output[len(output) - input.dim() :], (*batch, -2, "i"), (*batch, "i", -1)
    return engine.run(
        Signature(inputs, output, added=0),
        (input, mat1, mat2),
        lambda *pieces: func(*pieces, **kwargs),
    )


@rule("matmul linalg.matmul Tensor.__matmul__ Tensor.__rmatmul__")
def _matmul(func: Function, input: Tensor, other: Tensor) -> Tensor:
    a, b = (other, input) if func is Tensor.__rmatmul__ else (input, other)
    left, rows = ("i", "") if a.dim() == 1 else ("... n i", "n")
    right, columns = ("i", "") if b.dim() == 1 else ("... i o", "o")
    signature = engine.parse(f"{left}, {right} -> ... {rows} {columns}", engine.ndims(a, b))
    return engine.run(signature, (a, b), torch.matmul)


@rule("einsum", COMPOSITE)
def _einsum(func: Function, equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str):
        no_rule(func, "for subscripts given as lists")
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        output = "." + "".join(sorted(c for c in string.ascii_letters if inputs.count(c) == 1))
    torch.einsum(
        equation, *(torch.empty(shape_of(x), device="meta") for x in operands)
    )  # checks it
    spelled = ", ".join(" ".join(term) for term in inputs.split(",")) + " -> " + " ".join(output)
    parsed = engine.parse(spelled.replace(".", "..."), engine.ndims(*operands))

    def numbered(labels: Sequence[Hashable]) -> tuple[Hashable, ...]:  # any of them may broadcast
        return tuple(ord(x) if isinstance(x, str) else x for x in labels)

    terms, result = tuple(map(numbered, parsed.inputs)), numbered(parsed.output)
    diagonals = tuple(x for term in terms for x in term if term.count(x) > 1)
    if len(terms) == 1 and set(terms[0]) == set(result):  # torch gives a view here
        if diagonals:
            no_rule(func, "for a view of a diagonal")
        return operands[0].permute([terms[0].index(x) for x in result])
    with as_pieces():
        return engine.run(
            Signature(terms, result, diagonals), operands, lambda *pieces: func(equation, *pieces)
        )


@rule("F.layer_norm F.rms_norm torch.layer_norm torch.rms_norm")
def _normalize(
    func: Function, input: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Tensor:
    whole = tuple(f"d{i}" for i in range(len(normalized_shape)))
    values = [*args, *kwargs.values()]
    operands = [input, *(x for x in values if isinstance(x, Tensor))]
    names = " ".join(whole)
    signature = engine.parse(
        f"... {names}, {names}, {names} -> ... {names}", engine.ndims(*operands), whole=whole
    )

    def local(piece: Tensor, *parameters: Tensor) -> Any:
        rest = iter(parameters)
        given = [next(rest) if isinstance(x, Tensor) else x for x in values]
        return func(
            piece,
            normalized_shape,
            *given[: len(args)],
            **dict(zip(kwargs, given[len(args) :], strict=True)),
        )

    return engine.run(signature, operands, local)


@rule("linalg.qr", COMPOSITE)
def _qr(func: Function, A: ShardedTensor, mode: str = "reduced") -> Any:
    """It needs the whole matrix. `nn.init.orthogonal_` is made of it."""
    return func(placing.moved(A, A._spec.with_parts(A._spec.mesh.whole)), mode)


@rule("F.scaled_dot_product_attention", COMPOSITE)
def _attention(
    func: Function, query: Any, key: Tensor, value: Tensor, attn_mask: Any = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    if is_causal and attn_mask is not None:
        no_rule(func, "with both attn_mask and is_causal")
    cut_rows = type(query) is ShardedTensor and query._spec.cutting(query.dim() - 2)
    if is_causal and cut_rows:  # a piece does not know where its rows lie, but a mask does
        attn_mask = torch.ones(
            query.shape[-2], key.shape[-2], dtype=torch.bool, device=key.device
        ).tril()
        is_causal = False
    grouped = enable_gqa and query.shape[-3] != key.shape[-3]
    if grouped:
        # Each query head must sit with its key head, so the group becomes a dimension of its own.
        heads, groups = query.shape[-3], key.shape[-3]
        if heads % groups or value.shape[-3] != groups:
            no_rule(func, f"for {heads} query, {groups} key and {value.shape[-3]} value heads")

        def by_group(x: Tensor) -> Tensor:
            if x.dim() < 3 or x.shape[-3] != heads:
                return x.unsqueeze(-3) if x.dim() >= 3 else x
            return x.reshape(*x.shape[:-3], groups, heads // groups, *x.shape[-2:])

        query, key, value = map(by_group, (query, key, value))
        attn_mask = None if attn_mask is None else by_group(attn_mask)
    operands = [x for x in (query, key, value, attn_mask) if x is not None]
    signature = engine.parse("... l e, ... s e, ... s v -> ... l v", engine.ndims(*operands[:3]))
    rows = 0  # an integer, since a mask may broadcast along it
    inputs = [(*signature.inputs[0][:-2], rows, "e"), *signature.inputs[1:]]
    if attn_mask is not None:
        inputs.append(
            (*range(2 - attn_mask.dim(), 0), rows, 1)[-attn_mask.dim() :] if attn_mask.dim() else ()
        )
    output = (*signature.output[:-2], rows, "v")
    with as_pieces():
        pieces, decision = engine.arrange(
            Signature(tuple(inputs), output, ("e", "s", "v", 1)), operands
        )
        shape = decision.output.local_shape()
        with seeded(decision.output, query.device) if dropout_p else contextlib.nullcontext():
            if 0 in shape:  # the kernels refuse no heads, but this rank must still be in the graph
                nothing = torch.stack([x.sum() for x in pieces if x.is_floating_point()]).sum()
                piece = nothing.to(_attention_dtype(query)).expand(shape)
            else:
                pieces = [x.flatten(-4, -3) if grouped and x.dim() >= 4 else x for x in pieces]
                piece = func(
                    *pieces,
                    dropout_p=dropout_p,
                    is_causal=is_causal,
                    scale=scale,
                    enable_gqa=grouped,
                )
        result = label_new(piece.view(shape), decision.output)
    return copies.as_result(result.flatten(-4, -3)) if grouped else result


def _attention_dtype(query: Tensor) -> torch.dtype:
    kind = query.device.type
    lowered = torch.is_autocast_enabled(kind) and query.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if lowered else query.dtype
