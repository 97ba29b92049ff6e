"""What `forward` and `generate` of a sharded model do besides running."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._sharded import ShardedTensor, shard_module
from anyshard._sharded.executor import views_may_move
from anyshard._sharded.mesh import Mesh, mesh_of
from anyshard._torch.compiler import never_compile
from anyshard.models._agreement import random_as_first_rank

_additions = 0  # to any module, so that a model is searched for new weights only after one


def _count_addition(*_: object) -> None:
    global _additions
    _additions += 1


nn.modules.module.register_module_module_registration_hook(_count_addition)
nn.modules.module.register_module_parameter_registration_hook(_count_addition)


def plain(value: Any, *, gather: bool = True) -> Any:
    """`value` with plain tensors. Without `gather`, those that are cut stay as they are."""
    if type(value) is ShardedTensor:
        is_cut = value._spec.cutting(*range(value.dim()))
        return value if is_cut and not gather else value.full_tensor()
    if isinstance(value, dict):  # a ModelOutput cannot be made from its items alone
        for key, item in list(value.items()):
            value[key] = plain(item, gather=gather)
    elif type(value) in (tuple, list):
        return type(value)(plain(item, gather=gather) for item in value)
    return value


def replace_method(model: nn.Module, name: str, function: Callable[..., Any], first: Any) -> None:
    """On this model alone, so that its class stays. Tools still find the usual signature."""
    stand_in = functools.partial(function, first)
    functools.update_wrapper(stand_in, getattr(model, name), ("__name__", "__doc__"), ())
    setattr(model, name, stand_in)


class Runner:
    """Stands in for three of a model's methods. Hooks would not do: PEFT calls `forward` itself."""

    def __init__(self, model: Any, device_mesh: DeviceMesh) -> None:
        self.model, self.device_mesh = model, device_mesh
        self._is_generating, self._additions_seen = False, -1
        for name in ("forward", "generate", "resize_token_embeddings"):
            if method := getattr(model, name, None):
                replace_method(model, name, getattr(self, name), method)
        model._anyshard = self
        self._mark_as_agreed()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_additions_seen": -1}

    def _mark_as_agreed(self) -> None:
        for weight in self.model.parameters():
            vars(weight)["_is_agreed"] = True
        self._additions_seen = _additions

    @never_compile
    def agree_on_new_weights(self) -> None:
        """Each rank draws its own values for an adapter or a new head. The first rank's count."""
        if self._additions_seen != _additions:
            weights = (x for x in self.model.parameters() if type(x) is not ShardedTensor)
            if not all("_is_agreed" in vars(x) for x in weights):
                shard_module(self.model, self.device_mesh, {})
            self._mark_as_agreed()

    def forward(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_generating:  # so logits processors, beams and streamers see plain tensors
            return plain(method(*args, **kwargs))
        with self._running("forward", is_random=self.model.training):
            return plain(method(*args, **kwargs), gather=False)

    def generate(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        mesh, was_generating = mesh_of(self.device_mesh), self._is_generating
        config = kwargs.get("generation_config") or self.model.generation_config
        if seconds := kwargs.get("max_time", config.max_time):
            criteria = [*(kwargs.get("stopping_criteria") or []), _Deadline(seconds, mesh)]
            kwargs |= {
                "max_time": None,
                "stopping_criteria": transformers.StoppingCriteriaList(criteria),
            }
        with self._running("generate", is_random=True):
            self._is_generating = True
            try:
                return plain(method(*args, **kwargs))
            finally:
                self._is_generating = was_generating

    def resize_token_embeddings(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._running("resize_token_embeddings", is_random=True):  # it draws the new rows
            return method(*args, **kwargs)

    @contextlib.contextmanager
    def _running(self, name: str, is_random: bool) -> Iterator[None]:
        self.agree_on_new_weights()
        mesh, before = mesh_of(self.device_mesh), views_may_move.set(True)
        try:
            with random_as_first_rank(mesh, name) if is_random else contextlib.nullcontext():
                yield
        finally:
            views_may_move.reset(before)


class _Deadline(transformers.StoppingCriteria):  # type: ignore[misc]
    """`max_time`, which ranks would otherwise reach at different tokens."""

    def __init__(self, seconds: float, mesh: Mesh) -> None:
        self._end, self._group = time.monotonic() + seconds, mesh.everyone[0]

    def __call__(self, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        late = _C.share(self._group, [time.monotonic() > self._end], "max_time", "")
        return torch.full(input_ids.shape[:1], bool(max(late)[0]), device=input_ids.device)


def runner_in(model: nn.Module) -> Runner | None:
    """Also within a wrapper, such as PEFT's."""
    return next(filter(None, (vars(module).get("_anyshard") for module in model.modules())), None)
