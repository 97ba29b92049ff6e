"""A stretch of the program in which the ranks may do different work: a forward, a backward, or all
of `accumulate`. They meet at its start and at its end, and no weight may change in between."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _C
from anyshard._fully_sharded import signals
from anyshard._fully_sharded.rounds import Rounds
from anyshard._fully_sharded.shared_memory import SharedMemory
from anyshard._fully_sharded.team import team_of
from anyshard._fully_sharded.weights import Settings, Weight
from anyshard._torch.dispatching import without_modes
from anyshard._torch.modules import modules_of
from anyshard._torch.tensors import as_pieces, version_of


class Kind(enum.Enum):
    """The values name the session in errors."""

    FORWARD = "a fully sharded forward"
    BACKWARD = "a fully sharded backward"
    ACCUMULATE = "anyshard.accumulate"


# Those that are open: one at most for each team.
sessions: list["Session"] = []

_DENSE, _SPARSE = 2, 1


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides our own operations from dispatch modes. Selective checkpointing would count them."""
    with without_modes(), torch.no_grad():
        yield


class Session:
    """Making one is a collective. It ends with `close` or `fail`."""

    def __init__(self, settings: Settings, kind: Kind, module: nn.Module | None = None) -> None:
        self.settings, self.kind, self.team = settings, kind, team_of(settings)
        group = self.team.group
        with unobserved():
            self.roots, is_deterministic = self.team.meet(kind.value)
            # The roots that this session is for. It serves the others too.
            within = set(map(id, modules_of(module))) if module is not None else set()
            self._leading = [root for root in self.roots if root.modules & within]
            for root in self._leading:
                root.compare_writes(kind.value)
            weights = [x for root in self.roots for x in root.weights]
            self.weights = {id(x.param): x for x in weights}
            with as_pieces():
                self._versions = [version_of(x.param) for x in weights]
                self.trained = {x for x in weights if x.param.requires_grad and not x.param.is_meta}
            summed = set() if kind is Kind.FORWARD else self.trained
            cut = [x for x in weights if x.dim is not None and x.device.type != "meta"]
            self.exchange: Rounds | SharedMemory
            # In shared memory, the order of a sum depends on which rank comes first.
            is_on_cpu = all(x.device.type == "cpu" for x in cut)
            if is_on_cpu and not is_deterministic and group.size > 1 and group.transport() == "shm":
                self.exchange = SharedMemory(group, cut, summed, self.team.steps, kind.value)
            else:
                layers = list(dict.fromkeys(x.layer for x in cut))
                self.exchange = Rounds(group, layers, summed, kind.value)
        self.scale: float | None = 1 / group.size if kind is Kind.BACKWARD else None
        self.error: BaseException | None = None  # which the user may have caught
        self.backward = -1  # the id of the pass that it lasts for
        self.calls: list[Any] = []  # of modules, the innermost last: see forward.py
        self.wholes: dict[Any, Tensor] = {}  # of the latest layer: see wholes.py
        self.layer: Any = None
        self.writes: list[tuple[Weight, Tensor, object]] = []  # see wholes.py
        self.sink: Tensor | None = None  # see gradients.py
        self._used: dict[Weight, int] = {}
        self._uncut: dict[Weight, Tensor] = {}
        self.team.session = self
        sessions.append(self)

    def add(self, weight: Weight, grad: Tensor) -> None:
        """Adds one use's gradient of a whole weight to the ranks' sum."""
        if self.scale is None:
            raise RuntimeError(
                "within anyshard.accumulate, call step.backward(loss, weight=...) and not "
                "loss.backward(), since each pass needs its weight"
                if self.kind is Kind.ACCUMULATE
                else "within a fully sharded forward, a backward cannot reach the weights"
            )
        if weight not in self.trained:
            if weight.param.requires_grad:
                raise RuntimeError(
                    f"{weight.name} has changed since the forward, or was frozen then"
                )
            return
        kind = _SPARSE if weight.is_sparse and grad.is_sparse else _DENSE
        self._used[weight] = max(kind, self._used.get(weight, 0))
        with unobserved():
            if weight.dim is None:
                term = grad.to(weight.sum_dtype) * self.scale
                self._uncut[weight] = term + self._uncut.get(weight, 0)
            else:
                self.exchange.add(weight, grad, self.scale)

    def _leave(self) -> None:
        if self.team.session is self:
            self.team.session, self.wholes, self.writes = None, {}, []
            sessions.remove(self)

    def _check_unchanged(self) -> None:
        with as_pieces():
            for weight, version in zip(self.weights.values(), self._versions, strict=True):
                if version_of(weight.param) != version:
                    raise RuntimeError(
                        f"{weight.name} was written to within {self.kind.value}, while other ranks "
                        "may read it. Write to fully sharded weights between the passes, and step "
                        "the optimizer after accumulate's block."
                    )

    def close(self) -> dict[Weight, Tensor]:
        """Waits for all ranks, and gives this rank's pieces of the summed gradients."""
        try:
            if self.error or self.exchange.has_told_all:
                raise RuntimeError(f"{self.kind.value} cannot go on after an error") from self.error
            self._check_unchanged()
        except BaseException as error:
            self.fail(error)
            raise
        self._leave()
        groups = self.settings.other_groups
        with unobserved():
            try:
                self.exchange.finish()
            except BaseException as error:
                signals.end_copy(groups, self.kind.value, error)
                raise
            signals.end_copy(groups, self.kind.value, None)
            return {} if self.kind is Kind.FORWARD else self._gradients()

    def fail(self, error: BaseException) -> None:
        """Gives the other ranks an error, and drops this session's gradients."""
        if self.team.session is not self:
            return
        self._leave()
        if isinstance(error, KeyboardInterrupt):
            self.team.group.abandon_soon(f"{self.kind.value} was interrupted")
        elif not self.exchange.has_told_all:
            with contextlib.suppress(Exception):
                signals.exchange(self.team.group, self.kind.value, error=error)
        signals.end_copy(self.settings.other_groups, self.kind.value, error)

    def _gradients(self) -> dict[Weight, Tensor]:
        uses = torch.tensor(
            [self._used.get(x, 0) for x in self.weights.values()], dtype=torch.uint8, device="cpu"
        )
        _reduce(self.team.group, uses, "max")
        found: dict[Weight, Tensor] = {}
        for root, own in zip(
            self.roots, uses.split([len(x.weights) for x in self.roots]), strict=True
        ):
            if root in self._leading or own.any():
                anywhere = own.clone()
                for group in root.settings.other_groups:
                    _reduce(group, anywhere, "max")
                for x, here, kind in zip(
                    root.weights, own.tolist(), anywhere.tolist(), strict=True
                ):
                    if kind:
                        total = self._total(x, bool(here))
                        found[x] = total.to_sparse(1) if kind == _SPARSE else total
        return found

    def _total(self, weight: Weight, is_used: bool) -> Tensor:
        if is_used and weight.dim is not None:
            total = self.exchange.total(weight)
        else:
            total = self._uncut.get(weight, torch.zeros_like(weight.piece, dtype=weight.sum_dtype))
        if weight.dim is None:
            _reduce(self.team.group, total, "sum")
        # Replicas get the same bits, or an optimizer would let them drift apart.
        for m in weight.settings.others:
            if weight.spec.parts[m] is None:
                _reduce(weight.spec.mesh.groups[m], total, "avg")
        return total


def _reduce(group: _C.Group, x: Tensor, op: str) -> None:
    if group.size > 1:
        _C.all_reduce(group, x, op, None, x, False)
