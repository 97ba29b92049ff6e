"""What happens at each call of a compiled graph: ShardedTensors become pieces and back, and the ranks
compare what the executor would have compared along the way."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard import _C
from anyshard._compile import repeats
from anyshard._compile.digests import Digest
from anyshard._compile.lengths import Lengths
from anyshard._compile.replay import Output, spec_from
from anyshard._errors import MismatchError
from anyshard._sharded.core import copies, origins
from anyshard._sharded.core.mesh import Mesh
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.tensor import alias, label
from anyshard._torch import graphs
from anyshard._torch.tensors import as_pieces, identity_of_storage, is_view

CALLER = "a compiled graph"
_FAILED = (
    2  # a rank's state before a graph. It is 1 if the rank wants to stop compiling, or else 0.
)


@dataclass
class OnMesh:
    """A graph's use of one mesh. Positions count its inputs, and then its results."""

    mesh: Mesh
    dims: int = 0  # along which it communicates
    inputs: list[int] = field(default_factory=list)
    compared: list[_C.Compared] = field(default_factory=list)
    # The inputs that it writes to, by the `spanned` and `data_parallel` of their origins afterwards.
    written: dict[tuple[int, int], list[int]] = field(default_factory=dict)


class _AtLengths(NamedTuple):
    digest: int
    specs: list[Spec | None]


@dataclass
class Edges:
    code: CodeType
    is_whole: bool  # as under fullgraph=True
    is_repeatable: bool  # whether a call of its frame does nothing but run the graph
    wants_to_stop: bool
    meshes: list[OnMesh]
    digest: Digest
    symbols: dict[Any, int]  # and their positions
    outputs: Sequence[Output | None]
    constants: tuple[Tensor, ...]
    sharded: list[int]  # the positions of such inputs
    copies: list[int]
    handed_out: list[int]  # inputs and results whose memory a plain tensor may share
    gives_plain: bool  # results that were computed from ShardedTensors
    has_backward: bool
    decodes: bool
    contexts: list[Callable[[], Any]]

    def __post_init__(self) -> None:
        self._at, self._has_run = functools.lru_cache(1024)(self._work_out), False

    def _work_out(self, *values: int) -> _AtLengths:
        lengths = Lengths(dict(zip(self.symbols, values, strict=True)))
        specs = [each and spec_from(lengths.filled(each.spec)) for each in self.outputs]
        return _AtLengths(self.digest.at(lengths), specs)

    def run(self, graph: Callable[..., Any], /, *inputs: Any) -> tuple[Any, ...]:
        at = self._at(*[inputs[i] for i in self.symbols.values()])
        copies.refresh(*[inputs[i] for i in self.copies])
        found = [_C.origin_of_all(each.mesh.native, inputs, each.inputs) for each in self.meshes]
        self._agree(at.digest, found)
        with contextlib.ExitStack() as stack, as_pieces():
            for context in self.contexts:
                stack.enter_context(context())
            if self.decodes and not self._has_run:
                _C.use_huge_pages([inputs[i] for i in self.sharded])
            # The first call runs under a check of torch's that takes only plain tensors.
            pieces = inputs if self._has_run and not self.has_backward else self._pieces(inputs)
            results, self._has_run = graph(*pieces, *self.constants), True
            values = (*inputs, *results)
            for i in self.handed_out:
                _C.hand_out(values[i])
            found = [
                _C.with_compared(origin, values, each.compared)
                for origin, each in zip(found, self.meshes, strict=True)
            ]
            by_mesh = {each.mesh: origin for each, origin in zip(self.meshes, found, strict=True)}
            for each, origin in zip(self.meshes, found, strict=True):
                for facts, positions in each.written.items():
                    write = _C.Origin(each.mesh.native, _mixed(at.digest, origin.digest), *facts)
                    write = write.with_digest(f"a write in {CALLER}", each.mesh.native.dims)
                    _C.note_writes(write.joined([origin]), inputs, positions)
            labelled = self._labelled(list(values), len(inputs), at, by_mesh)
        for each, origin in zip(self.meshes, found, strict=True):
            for m, group in enumerate(each.mesh.groups):
                if each.dims >> m & 1:
                    origin.compare(group, 1 << m, CALLER)
        if self.gives_plain and not self.has_backward:
            origins.after_reading()
        if self.is_repeatable and (runs := repeats.runs.get()) is not None:
            runs.append(repeats.Run(self, graph, inputs, labelled))
        return labelled

    def _pieces(self, inputs: tuple[Any, ...]) -> list[Any]:
        """Backward runs with the rules on, so what it has saved must be plain."""
        pieces = list(inputs)
        with torch.set_grad_enabled(self.has_backward or torch.is_grad_enabled()):
            for i in self.sharded:
                pieces[i] = alias(inputs[i])
        return pieces

    def _own(self, y: Tensor, output: Output) -> Tensor:
        """A result as a tensor to label. Backward must not get that very object, unless autograd has
        saved it as a result, and it must take writes as the eager result does."""
        if not self.has_backward:
            return y
        if output.is_shared:
            return y if y.requires_grad else alias(y)
        return _C.without_base(y) if y.requires_grad else y.detach()

    def _agree(self, digest: int, found: list[_C.Origin]) -> None:
        """Before any of the graph's collectives, the ranks make sure that they run the same one."""
        state = self._share(digest, [each.digest for each in found], int(self.wants_to_stop))
        if state == _FAILED:
            raise RuntimeError(
                f"another rank failed to compile {self.code.co_name}. Its error names the cause."
            )
        if state:
            self._stop()

    def report_failure(self) -> None:
        """In place of `run`. The backend may fail on one rank alone, since the pieces differ."""
        self._share(0, [0] * len(self.meshes), _FAILED)

    def _share(self, digest: int, found: list[int], state: int) -> int:
        """Gives the worst state of any rank."""
        for each, origin in zip(self.meshes, found, strict=True):
            for m, group in enumerate(each.mesh.groups):
                if each.dims >> m & 1:
                    rows = _C.share(group, [digest, origin, state], CALLER, "")
                    state = max(row[2] for row in rows)
                    if state != _FAILED and len(set(rows)) > 1:
                        _check_same(rows)
        return state

    def _stop(self) -> None:
        message = (
            f"{self.code.co_name} was compiled {graphs.recompile_limit()} times, which is torch's "
            "recompile_limit. A length that is cut, a layout or a Python value keeps changing."
        )
        if self.is_whole:
            raise RuntimeError(f"{message} Under fullgraph=True it cannot run eagerly instead.")
        warnings.warn(f"{message} From now on all ranks run it eagerly.", stacklevel=2)
        graphs.stop_compiling(self.code, also_within=True)
        self.is_repeatable = False

    def _labelled(
        self, values: list[Any], count: int, at: _AtLengths, by_mesh: dict[Mesh, _C.Origin]
    ) -> tuple[Any, ...]:
        for i, output in enumerate(self.outputs, count):
            if output and output.views:
                _link_views(values, i, output.views)
        for i, (output, spec) in enumerate(zip(self.outputs, at.specs, strict=True), count):
            y = values[i]
            if output is None or spec is None:
                if self.gives_plain and self.has_backward and isinstance(y, Tensor) and y.grad_fn:
                    # What is still unchecked passes to the gradients.
                    for origin in by_mesh.values():
                        origin.watch_gradient(y, 0, CALLER, None)
                continue
            base = None if output.base is None else values[output.base]
            if output.is_base:
                values[i] = base
                continue
            values[i] = y = label(self._own(y, output), spec)
            whole = by_mesh[spec.mesh]
            digest = _mixed(at.digest, whole.digest, i - count)
            own = _C.Origin(spec.mesh.native, digest, output.spanned, output.data_parallel)
            if base is not None:
                _C.share_origin(y, base)
                own = own.joined([origins.of(base)])
                if base._copy:
                    y._copy = base._copy
            _C.set_origin(y, own.joined([whole]))
        return tuple(values[count : count + len(self.outputs)])


def _link_views(values: list[Any], at: int, views: tuple[int, ...]) -> None:
    """Makes these results views of one base again, so that a later write to one enters the history
    of all. A backend does so only for those that need a gradient, and after a write through a view
    it may give their base as a view too, which then takes no writes."""
    y = values[at]
    if views == (at,) or (y.requires_grad and (at in views or not is_view(y))):
        return
    with torch.set_grad_enabled(y.requires_grad or torch.is_grad_enabled()):
        if at in views:
            y = max((values[i] for i in views), key=lambda x: x.untyped_storage().nbytes())
            count = y.untyped_storage().nbytes() // y.itemsize
            base = y.detach().as_strided((count,), (1,), 0).detach()
        else:
            values[at] = base = _C.without_base(y)
        for i in views:
            x = values[i]
            is_plain = x.dtype == y.dtype and not (x.is_conj() or x.is_neg())
            is_shared = not x.numel() or identity_of_storage(x) == identity_of_storage(y)
            if is_plain and is_shared and x.requires_grad == y.requires_grad:
                values[i] = base.as_strided(x.shape, x.stride(), x.storage_offset())


def _mixed(*numbers: int) -> int:
    return hash(numbers) % 2**32


def _check_same(rows: list[tuple[int, ...]]) -> None:
    for column, cause in enumerate(_CAUSES):
        if others := [rank for rank, row in enumerate(rows) if row[column] != rows[0][column]]:
            raise MismatchError(
                f"{CALLER} differs between ranks 0 and {others[0]} of its group. {cause}"
            )


_CAUSES = (
    "They run different operations on ShardedTensors, or with different shapes, layouts or numbers. "
    "A graph break on some ranks only, as from `if rank == 0: print(...)`, does that too: move it "
    "out of the compiled function.",
    "Its sharded inputs were made by different operations. Every rank must make the same calls, with "
    "the same integers, and compile the same functions.",
)
