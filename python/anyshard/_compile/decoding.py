"""Puts the kernels of csrc/kernels/decoding.h in place of torch's, in a CPU graph with no backward."""

from typing import Any

import torch
from torch import fx

from anyshard._compile.lengths import General
from anyshard._compile.recorder import Call, Geometry, Ref, mapped
from anyshard._compile.replay import Entry, Replay
from anyshard._torch import graphs
from anyshard._torch.tensors import as_pieces, identity_of_storage

_aten, _ours = torch.ops.aten, torch.ops.anyshard
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_MOST_ROWS = 8  # with more, torch's product is bound by arithmetic, and quicker


class _Rewriter:
    def __init__(self, general: General, replay: Replay) -> None:
        self._replays, self._entries = general.replays, general.entries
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
            if type(call.results) is Ref:
                if call.results in call.args and not call.operator.is_view:
                    self._last_write[self._storage(call.results)] = self._count
                else:
                    self._makers[call.results] = self._count, call
            if not self._repeats_a_check(call, entry):
                calls += self._product(call) or self._attention(call) or [call]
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

    def _product(self, call: Call) -> list[Call] | None:
        if call.operator not in (_aten.mm.default, _aten.addmm.default) or call.kwargs:
            return None
        *bias, x, transposed = call.args
        rows, weight = self._fixed(x, 0), self._geometry(transposed)
        if not (rows and rows <= _MOST_ROWS and self._takes(transposed) and weight.strides[0] == 1):
            return None
        if bias and self._geometry(bias[0]).shape != weight.shape[1:]:
            return None
        turned = Call(_aten.t.default, (transposed,), (), self._new(), False)
        args = x, turned.results, bias[0] if bias else None
        return [turned, call._replace(operator=_ours.linear_of_few.default, args=args)]

    def _attention(self, call: Call) -> list[Call] | None:
        if call.operator is not graphs.CPU_ATTENTION:
            return None
        query, key, value, *dropout_and_causal = call.args
        options, (result, log_sum) = dict(call.kwargs), call.results
        mask = options.get("attn_mask")
        is_plain = not any(dropout_and_causal) and log_sum not in self._used
        if not (is_plain and self._takes(query) and self._takes(key) and self._fixed(query, 2) == 1):
            return None
        width, batches = self._fixed(query, 3), {self._geometry(x).shape[0] for x in (query, key, value)}
        if width is None or len(batches) > 1 or (mask and len(self._geometry(mask).shape) != 4):
            return None
        calls: list[Call] = []
        sources = [self._before_repeating(x) for x in (key, value)]
        if None not in sources and len({self._geometry(x).shape[:3] for x in sources if x}) == 1:
            calls = [Call(_aten.select.int, (x, 2, 0), (), self._new(), False) for x in sources]
            key, value = (each.results for each in calls)
        scale = width**-0.5 if options.get("scale") is None else options["scale"]
        # With one query, these strides serve every view that torch's own would.
        return [*calls, Call(_ours.attention_of_one.default, (query, key, value, mask, scale), (), result, False)]

    def _before_repeating(self, ref: Ref) -> Ref | None:
        """For keys that were repeated for each query head: the (batch, key heads, repeats, length,
        width) view that they were copied from."""
        shape, first = self._geometry(ref).shape, self._count
        chain = [ref]
        while len(self._geometry(ref).shape) != 5 or self._geometry(ref).strides[2]:
            first, maker = self._makers.get(ref, (0, None))
            if maker is None or maker.operator not in (_aten.view.default, graphs.UNSAFE_VIEW, _aten.clone.default):
                return None
            chain.append(ref := maker.args[0])
        batch, heads, repeats, *rest = self._geometry(ref).shape
        is_written = any(self._last_write.get(self._storage(each), 0) > first for each in chain)
        return ref if shape == (batch, heads * repeats, *rest) and not is_written else None


def with_own_kernels(general: General, replay: Replay) -> dict[fx.Node, Entry]:
    rewriter = _Rewriter(general, replay)
    return {node: rewriter.rewritten(entry) for node, entry in general.entries.items()}
