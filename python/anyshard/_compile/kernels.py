"""Puts the kernels of csrc/autograd/products.h in place of torch's, in a CPU graph for Inductor."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from anyshard import _C
from anyshard._compile.lengths import General
from anyshard._compile.nodes import INPUT
from anyshard._compile.recorder import Call, Geometry, Ref, mapped
from anyshard._compile.replay import Entry, Replay
from anyshard._torch import dispatching, graphs
from anyshard._torch.tensors import as_pieces, identity_of_storage

_aten, _ours = torch.ops.aten, torch.ops.anyshard
_PRODUCTS = _aten.mm.default, _aten.addmm.default
_DTYPES = torch.float32, torch.bfloat16, torch.float16


@dataclass
class _Product:
    """One call for all the weights that multiply the same input, such as a layer's q, k and v."""

    count: int  # of the calls before it
    result: Ref
    weights: list[Any] = field(default_factory=list)
    width: int = 0


class _Rewriter:
    def __init__(self, general: General, replay: Replay, *, may_decode: bool) -> None:
        self._may_decode = may_decode
        self._replays, self.products = general.replays, dict[Any, _Product]()
        self._inputs = {
            general.entries[node].results for node in replay.inputs if INPUT in node.meta
        }
        self._hands_out = replay.uses("to_local", "full_tensor")
        self._recorder, self._next = replay.recorder, len(replay.recorder.tensors)
        self._makers: dict[Ref, tuple[int, Call]] = {}
        self._last_write: dict[int, int] = {}  # by storage, as a number of calls
        self._count, self._used, self._checked = 0, set[Ref](), set[Any]()
        for entry in general.entries.values():
            mapped(tuple((call.args, call.kwargs) for call in entry.calls), Ref, self._used.add)

    def _geometry(self, ref: Ref) -> Geometry:
        with as_pieces():
            return Geometry.of(self._recorder.tensors[ref.index])

    def _fixed(self, ref: Ref, dim: int) -> int | None:
        """That length, unless it varies."""
        with as_pieces():
            lengths = {each.recorder.tensors[ref.index].shape[dim] for each in self._replays}
        return lengths.pop() if len(lengths) == 1 else None

    def _storage(self, ref: Ref) -> int:
        with as_pieces():
            return identity_of_storage(self._recorder.tensors[ref.index])

    def _new(self) -> Ref:
        self._next += 1
        return Ref(self._next)

    def _takes(self, ref: Ref) -> bool:
        x = self._geometry(ref)
        return x.device.type == "cpu" and x.dtype in _DTYPES and 0 not in x.shape

    def rewritten(self, entry: Entry) -> Entry:
        calls: list[Call] = []
        for call in entry.calls:
            self._count += 1
            written = dispatching.written_arguments(call.operator, call.args, dict(call.kwargs))
            mapped(
                written, Ref, lambda ref: self._last_write.update({self._storage(ref): self._count})
            )
            if type(call.results) is Ref and not written:
                self._makers[call.results] = self._count, call
            if not self._may_decode:
                calls += self._of_many_rows(call) or [call]
            elif not self._repeats_a_check(call, entry):
                calls += (
                    self._of_few_rows(call)
                    or self._of_many_rows(call)
                    or self._attention(call)
                    or [call]
                )
        return entry._replace(calls=tuple(calls))

    def _repeats_a_check(self, call: Call, entry: Entry) -> bool:
        """Keys and values go to a cache at the same positions, which need only one check."""
        if call.operator is not _ours.checked_index.default or call.results in self._used:
            return False
        node = next((node for node, ref in entry.plain if ref == call.args[0]), None)
        if node is None or graphs.was_written(graphs.example_of(node)):
            return False
        is_known = (key := (node, call.args[1:])) in self._checked
        self._checked.add(key)
        return is_known

    def _of_many_rows(self, call: Call) -> list[Call] | None:
        if call.operator not in _PRODUCTS or call.kwargs or not _C.prefers_onednn():
            return None
        *bias, x, transposed = call.args
        if not self._takes(x) or self._geometry(x).dtype != torch.float32:
            return None
        turned = call._replace(operator=_aten.t.default, args=(transposed,), results=self._new())
        product = call._replace(operator=_ours.product.default, args=(x, turned.results))
        if not bias:
            return [turned, product]
        product = product._replace(results=self._new())
        return [
            turned,
            product,
            call._replace(operator=_aten.add.Tensor, args=(product.results, *bias)),
        ]

    def _of_few_rows(self, call: Call) -> list[Call] | None:
        if call.operator not in _PRODUCTS or call.kwargs:
            return None
        *bias, x, transposed = call.args
        rows, weight = self._fixed(x, 0), self._geometry(transposed)
        if not (
            rows and rows <= _C.MOST_ROWS and self._takes(transposed) and weight.strides[0] == 1
        ):
            return None
        if self._fixed(transposed, 1) is None:
            return None
        turned = Call(_aten.t.default, (transposed,), (), self._new(), False)
        source, given = self._before_views(x), self._maker_of(transposed, _aten.t.default)
        key, is_input = (source, self._geometry(x)), given in self._inputs
        calls = [] if is_input else [turned]
        product = self.products.get(key)
        if not (product and is_input and self._is_unchanged(product.count, source, given)):
            self.products[key] = product = _Product(self._count, self._new())
            calls.append(
                Call(_ours.linear_of_few.default, (x, product.weights), (), product.result, False)
            )
        product.weights.append(given if is_input else turned.results)
        start, product.width = product.width, product.width + weight.shape[1]
        calls.append(
            Call(
                _aten.slice.Tensor,
                (product.result, 1, start, product.width),
                (),
                self._new(),
                False,
            )
        )
        if bias:
            calls.append(
                Call(_aten.add.Tensor, (calls[-1].results, bias[0]), (), self._new(), False)
            )
        options = ("dtype", weight.dtype), ("memory_format", torch.contiguous_format)
        return [*calls, Call(graphs.TO_COPY, (calls[-1].results,), options, call.results, False)]

    def _maker_of(self, ref: Ref, *operators: Any) -> Ref | None:
        """The first operand of the call that gave this tensor, if that is one of these operators."""
        maker = self._makers.get(ref, (0, None))[1]
        return maker.args[0] if maker and maker.operator in operators else None

    def _before_views(self, ref: Ref) -> Ref:
        source = self._maker_of(ref, _aten.view.default)
        return self._before_views(source) if source else ref

    def _is_unchanged(self, since: int, *refs: Any) -> bool:
        """A plain node of the graph may write to memory that has been handed out."""
        with as_pieces():
            is_shared = any(_C.is_handed_out(self._recorder.tensors[each.index]) for each in refs)
        return not (is_shared and self._hands_out) and all(
            self._last_write.get(self._storage(each), 0) < since for each in refs
        )

    def _attention(self, call: Call) -> list[Call] | None:
        if call.operator is not graphs.CPU_ATTENTION:
            return None
        query, key, value, *dropout_and_causal = call.args
        options, (result, log_sum) = dict(call.kwargs), call.results
        mask = options.get("attn_mask")
        is_plain = not any(dropout_and_causal) and log_sum not in self._used
        if not (
            is_plain and self._takes(query) and self._takes(key) and self._fixed(query, 2) == 1
        ):
            return None
        width, batches = (
            self._fixed(query, 3),
            {self._geometry(x).shape[0] for x in (query, key, value)},
        )
        if width is None or len(batches) > 1 or (mask and len(self._geometry(mask).shape) != 4):
            return None
        calls: list[Call] = []
        sources = [self._before_repeating(x) for x in (key, value)]
        if None not in sources and len({self._geometry(x).shape[:3] for x in sources if x}) == 1:
            calls = [Call(_aten.select.int, (x, 2, 0), (), self._new(), False) for x in sources]
            key, value = (each.results for each in calls)
        scale = width**-0.5 if options.get("scale") is None else options["scale"]
        # With one query, these strides serve every view that torch's own would.
        return [
            *calls,
            Call(
                _ours.attention_of_one.default, (query, key, value, mask, scale), (), result, False
            ),
        ]

    def _before_repeating(self, ref: Ref) -> Ref | None:
        """For keys that were repeated for each query head: the (batch, key heads, repeats, length,
        width) view that they were copied from."""
        shape, first = self._geometry(ref).shape, self._count
        chain = [ref]
        while len(self._geometry(ref).shape) != 5 or self._geometry(ref).strides[2]:
            first, maker = self._makers.get(ref, (0, None))
            if maker is None or maker.operator not in (
                _aten.view.default,
                graphs.UNSAFE_VIEW,
                _aten.clone.default,
            ):
                return None
            chain.append(ref := maker.args[0])
        batch, heads, repeats, *rest = self._geometry(ref).shape
        fits = shape == (batch, heads * repeats, *rest)
        return ref if fits and self._is_unchanged(first, *chain) else None


def with_own(
    general: General, replay: Replay, has_backward: bool
) -> tuple[dict[fx.Node, Entry], bool]:
    """The entries with these kernels, and whether the graph is bound by reading its weights."""
    # What a checkpointed graph computes is out of reach for the one around it.
    is_flat = len({node.graph for node in general.entries}) == 1
    rewriter = _Rewriter(general, replay, may_decode=is_flat and not has_backward)
    entries = {node: rewriter.rewritten(entry) for node, entry in general.entries.items()}
    operators = {call.operator for entry in entries.values() for call in entry.calls}
    is_packed = not has_backward and _ours.packed_linear.default in operators
    return entries, bool(rewriter.products) or is_packed
