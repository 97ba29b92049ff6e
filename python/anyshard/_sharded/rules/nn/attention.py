"""Attention. Along each mesh dimension that cuts the keys' sequence, one of three things happens:

- The ranks swap the sequence for heads, where those deal evenly.
- Otherwise the keys go round a ring: see csrc/autograd/ring_attention.h.
- Where the ranks have the same queries, as in decoding, no key moves, and they merge their results.
"""

import itertools
import zlib
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut, Part
from anyshard._sharded.core.caches import cached
from anyshard._sharded.core.moves import to_spec
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.seeds import key_for, seeding, starts_of_rows
from anyshard._sharded.core.spec import Ints, Spec
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at, composite, operands_in
from anyshard._sharded.rules.engine import gathering, replicated, roles
from anyshard._sharded.rules.engine.empty_pieces import emptied, on_one_row
from anyshard._sharded.rules.engine.grouping import merged, regrouped

# The fewest keys that are worth a round of the ring. A GPU needs more to be busy.
_LEAST_BLOCK = {"cpu": 256}
_LEAST_BLOCK_ELSEWHERE = 2048


class _Options(NamedTuple):
    causal: bool
    scale: float | None
    dropout: float = 0.0
    documents: Ints = ()
    window: int = 0


def attention(
    func: Function, query: Operand, key: Operand, value: Operand, attn_mask: Any = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: Any = None, enable_gqa: bool = False,
) -> Step:  # fmt: skip
    operands = operands_in(query, key, value, attn_mask)
    is_keyed = _draws_by_key(query, dropout_p) and not (is_causal and attn_mask is not None)
    if replicated.needs_no_rule([query], operands) and not is_keyed:
        step = replicated.on_replicas(func, [query], {}, operands)
        return step._replace(call=seeding(func, step.result, query.device)) if dropout_p else step
    if is_causal and attn_mask is not None:
        return composite(gathering.gathered)
    return _attention(func, operands, enable_gqa, _Options(is_causal, scale, dropout_p))


def _draws_by_key(query: Operand, dropout: float) -> bool:
    """The ring's dropout is the same in every layout. A GPU's fused kernel is not, but is far quicker.
    On the CPU torch has no fused kernel with dropout."""
    return bool(dropout) and query.device.type == "cpu"


@operation
def within_documents(query: Operand, key: Operand, value: Operand, *options: Any) -> Step:
    """`options` are the fields of _Options."""
    return _attention(within_documents, [query, key, value], True, _Options(*options))


def _attention(
    func: Function, operands: list[Operand], enable_gqa: bool, options: _Options
) -> Step:
    query, key, value = operands[:3]
    specs = [x.spec for x in operands]
    grouped = enable_gqa and query.shape[-3] != key.shape[-3]
    if grouped:
        # Each query head must sit with its key head, so the group counts as a dimension of its own.
        heads, groups = query.shape[-3], key.shape[-3]
        if not groups or heads % groups or value.shape[-3] != groups:
            return composite(gathering.gathered)
        if _parts_a_group(specs[0], groups) and not any(
            s.cutting(len(s.shape) - 3) for s in specs[1:3]
        ):
            return composite(_with_a_key_for_each_head)
        specs = [_by_group(spec, heads, groups) for spec in specs]
    signature = _signature(*[len(spec.shape) for spec in specs])
    decision = home = roles.decide(signature, tuple(specs))
    if len(operands) > 3:
        _check_mask(operands, specs)
    is_own = func is within_documents
    if not is_own and (swapped := _with_heads_for_sequence(specs, home, 4 if grouped else 3)):
        decision = roles.decide(signature, swapped)
    targets, shared, result = list(decision.targets), list(decision.shared), decision.output
    if grouped:
        targets, result = list(map(_by_head, targets)), _by_head(result)
    along = _keep_keys_apart(operands, targets, shared, result)
    placed = [at(*each) for each in zip(operands, targets, shared, strict=True)]
    step = Step(Kind.NEW, result, placed=placed)
    if decision is not home:
        back = _by_head(home.output) if grouped else home.output
        step = step._replace(then=partial(to_spec, target=back))
    # A piece does not know where its rows lie, so torch's own call cannot be causal on it.
    is_causal_cut = options.causal and result.cutting(len(result.shape) - 2)
    if is_own or along or is_causal_cut or _draws_by_key(query, options.dropout):
        return step._replace(call=_ring(targets[1], result, along, options, query), arguments=())
    if empty := emptied(result):
        if grouped and len(result.shape) - 3 in empty:
            func = partial(_with_one_key_head, func)
        step = step._replace(call=on_one_row(func, placed, [empty]))
    if options.dropout:
        step = step._replace(call=seeding(step.call or func, result, query.device))
    return step


@cached
def _signature(*ndims: int) -> roles.Signature:
    parsed = roles.parse("... l e, ... s e, ... s v -> ... l v", ndims[:3])
    rows, columns = 0, 1  # integers, since a mask may broadcast along them
    inputs = [(*parsed.inputs[0][:-2], rows, "e"), *parsed.inputs[1:]]
    inputs += [(*range(2 - n, 0), rows, columns)[-n:] if n else () for n in ndims[3:]]
    return roles.Signature(
        tuple(inputs), (*parsed.output[:-2], rows, "v"), ("e", "s", "v", columns)
    )


def _check_mask(operands: list[Operand], specs: list[Spec]) -> None:
    """Checks the mask against the global shape of the scores. Torch would see only the pieces."""
    signature = _signature(*[len(spec.shape) for spec in specs[:3]])
    result = roles.decide(signature, tuple(specs[:3])).output
    scores, mask = (*result.shape[:-1], operands[1].shape[-2]), specs[3].shape
    pairs = zip(reversed(mask), reversed(scores), strict=False)
    if len(mask) > len(scores) or any(n not in (1, length) for n, length in pairs):
        shapes = " and ".join(str(x.shape) for x in operands[:2])
        raise RuntimeError(f"a mask of {operands[3].shape} does not fit the scores of {shapes}")


def _with_heads_for_sequence(
    specs: list[Spec], home: roles.Decision, from_end: int
) -> tuple[Spec, ...] | None:
    """The specs with heads sharded in place of the sequence, if the key heads divide evenly, or None.
    A sharded mask without heads rules that out, since each rank would then need all of it."""
    if min(len(spec.shape) for spec in specs[:3]) < from_end:
        return None
    result, heads = home.output, specs[1].shape[-from_end]
    has_heads = [len(s.shape) >= from_end and s.shape[-from_end] == heads for s in specs]
    earlier = list(result.cuts_along(len(result.shape) - from_end).values())
    parts = [list(spec.parts) for spec in home.targets]
    for m in result.cutting(len(result.shape) - 2):
        ranks = result.mesh.shape[m]
        if (
            m in specs[1].cutting(len(specs[1].shape) - 2)
            and all(has or (i == 3 and not specs[i].parts[m]) for i, has in enumerate(has_heads))
            and ranks > 1
            and len(earlier) < 2
            and all(n % ranks == 0 for n in (earlier[0].sizes() if earlier else [heads]))
        ):
            earlier.append(_C.deal(heads, ranks, 1, 1, 1, earlier))
            for own, spec, has in zip(parts, specs, has_heads, strict=True):
                own[m] = Cut(len(spec.shape) - from_end, earlier[-1]) if has else None
    swapped = tuple(map(Spec.with_parts, specs, parts))
    return None if parts == [list(spec.parts) for spec in home.targets] else swapped


def _keep_keys_apart(
    operands: list[Operand], targets: list[Spec], shared: list[Ints], result: Spec
) -> list[int]:
    """Edits `targets` and `shared` so that keys and values stay cut along the sequence and are not
    gathered. Gives the mesh dimensions along which it did."""
    cuts = {m: r for x in operands[2:0:-1] for m, r in x.spec.cuts_along(x.ndim - 2).items()}
    along = [
        m
        for m in sorted(cuts)
        if result.mesh.shape[m] > 1 and not (targets[1].parts[m] or targets[2].parts[m])
    ]
    for i, x in enumerate(operands):
        if i in (1, 2):
            parts: list[Part] = list(targets[i].parts)
            for m in along:
                parts[m] = Cut(x.ndim - 2, cuts[m])
            targets[i] = targets[i].with_parts(parts)
            shared[i] = tuple(m for m in shared[i] if m not in along)
        else:
            shared[i] = tuple(sorted([*shared[i], *(m for m in along if not result.parts[m])]))
    return along


def _ring(
    keys: Spec, result: Spec, along: list[int], options: _Options, query: Operand
) -> Function:
    mesh, passing = result.mesh, tuple(m for m in along if result.parts[m])
    ends = list(itertools.accumulate(options.documents or keys.shape[-2:-1]))
    rows, columns = (
        _C.Positions(len(s.shape) - 2, s.shape[-2], s.layout._cuts) for s in (result, keys)
    )
    visibility = _C.Visibility(ends, options.causal, options.window)
    block = _LEAST_BLOCK.get(query.device.type, _LEAST_BLOCK_ELSEWHERE)
    ring = _C.Ring(mesh.shape, mesh.coordinates, passing, rows, columns, visibility, block)
    settings = (
        f"causal={options.causal}, window={options.window or None}, {len(ends)} documents with "
        f"checksum {zlib.crc32(str(ends).encode()):08x}"
    )

    def call(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        neighbours = mesh.neighbours(passing, "attention", settings)
        merging = mesh.links([m for m in along if m not in passing], "attention", settings)
        seed = None
        if options.dropout and not query.is_meta:
            rows = starts_of_rows(result, keys.shape[-2], query.device)
            seed = torch.cat([key_for(result, query.device), rows.flatten()])
        return ring.attend(
            neighbours, merging, options.dropout, options.scale, query, key, value, mask, seed
        )

    return call


def _parts_a_group(query: Spec, groups: int) -> bool:
    heads = query.shape[-3]
    cuts = query.cuts_along(len(query.shape) - 3).values()
    viewed = (_C.view_cut((heads,), (0, runs), (groups, heads // groups)) for runs in cuts)
    return groups > 1 and any(isinstance(x, _C.Obstacle) or x[0] == 1 for x in viewed)


def _with_a_key_for_each_head(
    func: Function, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """Where every rank has all key heads, it picks those of its query heads, and no query moves."""
    heads = query._spec.only(query.dim() - 3)
    index = torch.arange(heads.shape[0], device=key.device) // (heads.shape[0] // key.shape[-3])
    key, value = (x.index_select(-3, to_spec(index, heads)) for x in (key, value))
    return func(query, key, value, *args, **kwargs)


def _with_one_key_head(
    func: Function, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """A rank with no query head computes a single one, though it may hold several key heads."""
    return func(query, key.narrow(-3, 0, 1), value.narrow(-3, 0, 1), *args, **kwargs)


def _by_group(spec: Spec, heads: int, groups: int) -> Spec:
    if len(spec.shape) < 3:
        return spec
    length = spec.shape[-3]
    new = (groups, heads // groups) if length == heads else (length, 1)
    return regrouped(spec, len(spec.shape) - 3, 1, new)


def _by_head(spec: Spec) -> Spec:
    return merged(spec, len(spec.shape) - 4) if len(spec.shape) > 2 else spec
