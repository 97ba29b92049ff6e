"""Makes PEFT draw the first rank's values on every rank of a sharded model.

PEFT computes with new adapters before any method of the model runs, as DoRA does for its magnitudes
and a merge for the weights. So nothing on the model could step in, and these methods of PEFT's own
classes are wrapped, from the first sharded model on. For other models they do what they did.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from torch import Tensor, nn

from anyshard._fully_sharded.api import adopt
from anyshard._fully_sharded.forward import cut_new_weights
from anyshard._fully_sharded.team import settings_in
from anyshard._sharded.core.mesh import mesh_of
from anyshard._torch.tensors import has_hooks
from anyshard.models._agreement import agree_on_new_weights
from anyshard.models._files import saving
from anyshard.models._running import (
    Runner,
    is_cut,
    replace_method,
    runner_in,
    set_tensor,
    sharded_tensors,
)

_OF_WRAPPERS = "add_adapter", "load_adapter"
_OF_TUNERS = "inject_adapter", "add_weighted_adapter", "merge_adapter", "merge_and_unload"


@functools.cache
def wrap_peft() -> None:
    if not transformers.utils.is_peft_available():
        return
    import peft
    from peft.tuners.tuners_utils import BaseTuner

    for wrapper in (peft.PeftModel, peft.PeftMixedModel):
        wrapper.__init__ = _wrapping(wrapper.__init__)
    tuners = {BaseTuner, *peft.PEFT_TYPE_TO_TUNER_MAPPING.values()}
    for owners, names in (
        ((peft.PeftModel, peft.PeftMixedModel), _OF_WRAPPERS),
        (tuners, _OF_TUNERS),
    ):
        for owner in owners:
            for name in set(names) & set(vars(owner)):
                setattr(owner, name, _as_first_rank(vars(owner)[name]))


def _as_first_rank(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def agreed(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (runner := runner_in(self)) is None:
            return method(self, *args, **kwargs)
        with runner.drawing(f"PEFT's {method.__name__}"), _new_tensors_plain(self, self):
            # They must agree again later, since the user may yet initialise an adapter on each rank.
            agree_on_new_weights(self, mesh_of(runner.device_mesh), for_good=False)
            result = method(self, *args, **kwargs)
        cut_new_weights(self)
        return result

    return agreed


def _wrapping(init: Callable[..., None]) -> Callable[..., None]:
    """Gives PEFT's wrapper a Runner of its own, since a prompt encoder lies outside the wrapped
    model."""

    @functools.wraps(init)
    def agreed(self: nn.Module, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if not isinstance(model, nn.Module) or (runner := runner_in(model)) is None:
            return init(self, model, *args, **kwargs)
        with runner.drawing("get_peft_model"), _new_tensors_plain(model, self):
            init(self, model, *args, **kwargs)
        Runner(self, runner.device_mesh, runner.jobs)
        if settings := settings_in(model):
            adopt(self, settings)
        replace_method(self, "save_pretrained", saving.save_adapters, self)

    return agreed


@contextlib.contextmanager
def _new_tensors_plain(before: nn.Module, after: nn.Module) -> Iterator[None]:
    """What PEFT computes from a sharded weight, such as a norm or some rows, is sharded or partial.
    It becomes plain like the rest of an adapter. A matrix that is cut stays so, since it may be
    large, and so does a weight with hooks."""
    old = set(sharded_tensors(before).values())
    yield
    wholes: dict[Tensor, Tensor] = {}
    for name, x in sharded_tensors(after).items():
        if not (x in old or (x.dim() > 1 and is_cut(x)) or has_hooks(x)):
            if x not in wholes:
                whole = x.full_tensor().detach().clone()
                is_parameter = isinstance(x, nn.Parameter)
                wholes[x] = nn.Parameter(whole, x.requires_grad) if is_parameter else whole
            set_tensor(after, name, wholes[x])
