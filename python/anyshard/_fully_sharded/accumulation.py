"""`accumulate`: one step's gradient, from any passes on any ranks."""

import contextlib
import functools
import math
import numbers
import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from anyshard import _C
from anyshard._fully_sharded.forward import ensure_root
from anyshard._fully_sharded.gradients import deliver, open_session
from anyshard._fully_sharded.session import Kind, Session
from anyshard._fully_sharded.team import place_of
from anyshard._fully_sharded.weights import Settings
from anyshard._fully_sharded.wholes import turn_to
from anyshard._ranks.barring import barring
from anyshard._sharded.core.moves import whole_of
from anyshard._sharded.core.tensor import sharded_in
from anyshard._torch.compiler import never_compile
from anyshard._torch.modules import modules_of, own_parameters


class Step:
    """What `accumulate` gives. After its block, `loss` is the weighted mean of all ranks' losses,
    and `weight` is the sum of their weights."""

    def __init__(self, module: nn.Module, session: Session | None) -> None:
        is_double = any(x.dtype == torch.float64 for x in module.parameters())
        self._dtype = torch.float64 if is_double else torch.float32
        self._session, self._is_open = session, True
        self._weight = 0.0
        self._sum: Tensor | None = None

    @never_compile
    def backward(self, loss: Tensor, weight: float | Tensor = 1.0, **options: Any) -> None:
        """Adds `weight` times the gradient of `loss`. `options` are those of `Tensor.backward`."""
        if not self._is_open:
            raise RuntimeError("this step has ended. Call backward within accumulate's block.")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            given = f"one of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"loss must be a tensor with one element, not {given}")
        number = weight.item() if isinstance(weight, Tensor) and weight.numel() == 1 else weight
        if not (isinstance(number, numbers.Real) and 0 <= float(number) < math.inf):
            raise ValueError(f"weight must be a finite number, 0 or more, not {weight!r}")
        if (number := float(number)) == 0:  # a mean over no tokens is NaN
            return
        if loss.requires_grad:  # else it has met only frozen weights
            self._differentiate(loss, number, options)
        value = whole_of(loss.detach())
        term = value.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * number
        self._sum = term if self._sum is None else self._sum + term
        self._weight += number

    def _differentiate(self, loss: Tensor, weight: float, options: dict[str, Any]) -> None:
        if (session := self._session) is None:
            (loss * weight).backward(**options)
            return
        try:
            session.scale = weight
            loss.backward(**options)
            turn_to(session, None)
        except BaseException as error:
            session.error = error  # a part of this pass is in the sum already
            raise
        finally:
            session.scale = None

    def _end(self, settings: Settings | None) -> None:
        device = (
            settings.mesh.device if settings else "cpu" if self._sum is None else self._sum.device
        )
        total = torch.zeros((), dtype=torch.float64, device=device)
        total += 0 if self._sum is None else self._sum.to(device)
        weight = torch.tensor(self._weight, dtype=torch.float64, device="cpu")
        if settings:
            for group in (settings.group, *settings.other_groups):
                op = "sum" if group is settings.group else "avg"
                for x in (total, weight):
                    _C.all_reduce(group, x, op, None, x, False)
        self.weight = weight.item()
        self.loss = (total / self.weight).to(self._dtype)

    def __getattr__(self, name: str) -> Any:
        when = ": it is known after accumulate's block" if name in ("loss", "weight") else ""
        raise AttributeError(f"this step has no {name}{when}")


def _settings_of(module: nn.Module) -> Settings | None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"accumulate takes a module, not {type(module).__name__}")
    places = {each: place for each in modules_of(module) if (place := place_of(each))}
    if len({id(place.settings.group) for place in places.values()}) > 1:
        raise ValueError("accumulate needs a module that is fully sharded among one group of ranks")
    if places:
        outermost, place = next(iter(places.items()))
        if open_session(place.settings):
            raise RuntimeError(
                "accumulate cannot be nested, or be within a forward. One block serves all modules "
                "that are fully sharded among these ranks."
            )
        ensure_root(outermost, place.settings)
        return place.settings
    if dist.is_initialized() and dist.get_world_size() > 1 and not _is_one_copy(module):
        raise ValueError(
            f"this {type(module).__name__} is not fully sharded, so each copy of it would train on its "
            'own passes. Call fully_shard first, or load it with "data" among parallel.'
        )
    return None


def _is_one_copy(module: nn.Module) -> bool:
    """Whether all the ranks of its mesh work on the same passes."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return False
    if runner := next(filter(None, (vars(x).get("_anyshard") for x in modules_of(module))), None):
        return None not in runner.jobs.names
    specs = [x._spec for x in sharded_in(list(module.parameters()))]
    spanned = functools.reduce(operator.or_, (spec.spanned for spec in specs), 0)
    return bool(specs) and spanned == specs[0].mesh.native.dims


@contextlib.contextmanager
def accumulate(module: nn.Module) -> Iterator[Step]:
    """Every rank enters it once for each step of the optimizer, and calls `step.backward(loss,
    weight)` any number of times, through any layers. At its end the weighted mean of all passes'
    gradients is added to `grad`. After an error on any rank, all raise and `grad` is unchanged.
    """
    settings = _settings_of(module)
    with _on_one_copy(module) if settings is None else _on_all_ranks(module, settings) as step:
        try:
            yield step
        finally:
            step._is_open = False


@contextlib.contextmanager
def _on_all_ranks(module: nn.Module, settings: Settings) -> Iterator[Step]:
    session = Session(settings, Kind.ACCUMULATE, module)
    step, group = Step(module, session), settings.mesh.process_groups[settings.mesh_dim]
    try:
        own = [(each, name, x) for each in modules_of(module) for name, x in own_parameters(each)]
        for owner, name, x in own:
            if x.requires_grad and id(x) not in session.weights:
                raise ValueError(
                    f"the {name} of a {type(owner).__name__} is not fully sharded, so each rank would "
                    "train its own. Call fully_shard on the module that accumulate gets."
                )
        with barring(dist.get_process_group_ranks(group)):
            yield step
    except BaseException as error:
        session.fail(error)
        raise
    gradients = session.close()
    step._end(settings)
    if step.weight:
        for weight in gradients:
            gradients[weight].div_(step.weight)
        deliver(gradients)


@contextlib.contextmanager
def _on_one_copy(module: nn.Module) -> Iterator[Step]:
    """So that a program also runs in one process, or with tensor parallelism alone."""
    step, earlier = Step(module, None), {x: x.grad for x in module.parameters() if x.requires_grad}
    module.zero_grad()
    try:
        yield step
        step._end(None)
        with torch.no_grad():
            for x, before in earlier.items():
                if x.grad is not None and step.weight:
                    mean = x.grad.div_(step.weight)
                    earlier[x] = mean if before is None else before.add_(mean)
    finally:
        for x, grad in earlier.items():
            x.grad = grad
