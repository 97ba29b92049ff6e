"""What `forward` and `generate` of a sharded model do besides running."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._compile.capture import around_graph, wanted
from anyshard._fully_sharded.forward import (
    cut_new_weights,
    in_session,
    is_outside_forward,
    paused,
    run,
)
from anyshard._fully_sharded.team import place_of
from anyshard._layouts.placements import Shard
from anyshard._sharded import ShardedTensor
from anyshard._sharded.core.executor import moving_views
from anyshard._sharded.core.mesh import Mesh, mesh_of
from anyshard._sharded.core.origins import verdict_at_end
from anyshard._torch import graphs
from anyshard._torch.compiler import (
    constant_result,
    inline_only,
    never_compile,
    never_compiled_itself,
)
from anyshard._torch.modules import is_compiled_in_place, modules_of
from anyshard.models import _compiling, _private, _sequence
from anyshard.models._agreement import (
    agree_on_new_weights,
    has_new_weights,
    on_device_of,
    random_as_first_rank,
)
from anyshard.models._foreign import check_layers
from anyshard.models._jobs import Jobs

_METHODS = [
    "forward", "generate", "resize_token_embeddings", "_get_stopping_criteria",
    "_prepare_cache_for_generation", "_apply", "init_continuous_batching",
]  # fmt: skip

# By their ids, since torch 2.11 passes only constants to a function that it runs while tracing.
_runners: weakref.WeakValueDictionary[int, "Runner"] = weakref.WeakValueDictionary()


def is_cut(x: ShardedTensor) -> bool:
    return any(isinstance(each, Shard) for each in x.placements)


def sharded_tensors(model: nn.Module) -> dict[str, ShardedTensor]:
    """The model's sharded parameters and buffers, under each of their names."""
    named = model.named_parameters, model.named_buffers
    found = (pair for each in named for pair in each(remove_duplicate=False))
    return {name: x for name, x in found if type(x) is ShardedTensor}


def set_tensor(model: nn.Module, name: str, value: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


@inline_only
def plain(value: Any, *, gather: bool = True) -> Any:
    """`value` with plain tensors. Without `gather`, those that are cut stay as they are."""
    if type(value) is ShardedTensor:
        return value if is_cut(value) and not gather else value.full_tensor()
    if isinstance(value, dict):  # a ModelOutput cannot be made from its items alone
        for key, item in list(value.items()):
            value[key] = plain(item, gather=gather)
    elif type(value) in (tuple, list):
        return type(value)(plain(item, gather=gather) for item in value)
    return value


def replace_method(model: nn.Module, name: str, function: Callable[..., Any], first: Any) -> None:
    """Replaces a method on this model alone, and not on its class. Tools that inspect it still find
    the original signature."""
    stand_in = functools.partial(function, first)
    functools.update_wrapper(stand_in, getattr(model, name), ("__name__", "__doc__"), ())
    setattr(model, name, stand_in)


class Runner:
    """Stands in for some of a model's methods. Hooks would not do: PEFT calls `forward` itself."""

    is_off = False  # while the model's weights are whole

    def __new__(cls, *_: Any) -> "Runner":  # which a copy goes through too
        made = super().__new__(cls)
        _runners[id(made)] = made
        return made

    def __init__(self, model: Any, device_mesh: DeviceMesh, jobs: Jobs) -> None:
        self.model, self._device_mesh, self.jobs = model, device_mesh, jobs
        self._is_generating = self._has_prompt = False
        for name in _METHODS:
            if hasattr(type(model), name):
                replace_method(model, name, getattr(self, name), getattr(model, name))
        model._anyshard = self

    @property
    def device_mesh(self) -> DeviceMesh:
        place = place_of(self.model)
        return place.settings.device_mesh if place else self._device_mesh

    @property
    def _mesh_of_inputs(self) -> Mesh | None:
        """The ranks that pass the same inputs."""
        place = place_of(self.model)
        device_mesh = place.settings.mesh_of_copy if place else self._device_mesh
        return None if self.is_off or device_mesh is None else mesh_of(device_mesh)

    @never_compiled_itself
    def forward(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Within `generate` it gathers the logits, so that processors, beams and streamers see plain
        tensors."""
        if torch.compiler.is_dynamo_compiling():
            _join_graph(id(self), self.model.training and not self._is_generating, self.is_off)
            return plain(method(*args, **kwargs), gather=self._is_generating)
        if is_outside_forward(self.model):  # this method was called in place of the model
            return run(self.model, self.forward, False, method, *args, **kwargs)
        if self._is_generating:
            return plain(self._step(method)(*args, **kwargs))
        leave = self._enter_forward()
        try:
            return plain(method(*args, **kwargs), gather=False)
        finally:
            _call_eagerly(leave)

    @inline_only
    def _enter_forward(self) -> Callable[[], None]:
        """A `with` in `forward` itself would let Dynamo compile the context's code."""
        stack = contextlib.ExitStack()
        stack.enter_context(self._running("forward", is_random=self.model.training))
        return stack.close

    @inline_only
    def _step(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A prompt is run eagerly. It is bound by arithmetic, and its length varies."""
        compiler, is_prompt = _compiling.compiler.get(), not self._has_prompt
        self._has_prompt = True
        return method if is_prompt or compiler is None else compiler(method)

    def generate(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_generating = self._is_generating
        # Each copy of a fully sharded model may generate its own number of tokens.
        is_fully_sharded = place_of(self.model) and not self.is_off
        with (
            in_session(self.model) if is_fully_sharded else contextlib.nullcontext(),
            self._running("generate", is_random=True),
            _sequence.not_dealing(),
            verdict_at_end(),
        ):
            self._is_generating, self._has_prompt = True, False
            try:
                return plain(method(*args, **kwargs))
            finally:
                self._is_generating = was_generating

    def init_continuous_batching(
        self, _: Any, /, generation_config: Any = None, continuous_batching_config: Any = None,
        workload_hints: Any = None,
    ) -> Any:  # fmt: skip
        _private.check_release_for_batching()
        from anyshard.models._serving.manager import Manager

        if place_of(self.model) or "sequence" in self.jobs.names:
            raise ValueError('continuous batching needs a model with only the job "tensor"')
        settings = generation_config, continuous_batching_config, workload_hints
        return Manager(self.model, mesh_of(self.device_mesh), *settings)

    def _prepare_cache_for_generation(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _compiling.compiler.get() or is_compiled_in_place(self.model):
            return _compiling.prepare_cache(self.model, method, args, kwargs)
        return method(*args, **kwargs)

    def resize_token_embeddings(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = "resize_token_embeddings"
        with self._running(name, is_random=False), self.drawing(name):  # it draws the new rows
            result = method(*args, **kwargs)
        cut_new_weights(self.model)
        return result

    def _get_stopping_criteria(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps the stopping criteria. By now `max_time` has become one of them, however it was
        given."""
        criteria, mesh = method(*args, **kwargs), self._mesh_of_inputs
        for i, each in enumerate(criteria):
            if isinstance(each, transformers.MaxTimeCriteria) and mesh:
                criteria[i] = _OnAnyRank(each, mesh)
        return criteria

    def _apply(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Sees the model being moved to a device, which a Trainer does in its constructor."""
        trainer = _private.trainer_moving_a_model()
        if trainer and not hasattr(trainer, "_shares_one_model"):
            ours = "anyshard.models.Trainer"
            raise TypeError(
                f"{type(trainer).__name__} would give each rank its own batch, and cannot save the "
                f"optimizer. For a sharded model use {ours}, which takes the same arguments, or put "
                f"it first among the bases: class Mine({ours}, {type(trainer).__name__})."
            )
        return method(*args, **kwargs)

    @never_compile
    def _look_for_changes(self) -> None:
        modules = modules_of(self.model)
        check_layers(modules)
        if not place_of(self.model) and has_new_weights(modules):
            agree_on_new_weights(self.model, mesh_of(self.device_mesh))

    @contextlib.contextmanager
    def _running(self, name: str, is_random: bool) -> Iterator[None]:
        if not self.is_off:
            self._look_for_changes()
        with self._drawing_alike(name) if is_random else moving_views(), wanted():
            yield

    def drawing(self, name: str) -> contextlib.AbstractContextManager[None]:
        """A context for code that changes the model's weights and may draw random numbers."""
        return self._drawing(None if self.is_off else mesh_of(self.device_mesh), name)

    def _drawing_alike(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._drawing(self._mesh_of_inputs, name)

    @contextlib.contextmanager
    def _drawing(self, mesh: Mesh | None, name: str) -> Iterator[None]:
        own = None if self.is_off else mesh_of(self.device_mesh)
        with moving_views(), on_device_of(own), random_as_first_rank(mesh, name):
            yield


@constant_result
def _join_graph(key: int, is_random: bool, is_off: bool) -> None:
    """Dynamo runs this as it traces `forward`. New weights fail its guards, and so come by here."""
    runner = _runners[key]
    with graphs.outside_compiler():
        if not is_off:
            runner._look_for_changes()
    context = (
        functools.partial(runner._drawing_alike, "forward") if is_random else contextlib.nullcontext
    )
    around_graph(runner, context, views_may_move=True)


@inline_only
def _call_eagerly(function: Callable[[], None]) -> None:
    function()


class _OnAnyRank(transformers.StoppingCriteria):  # type: ignore[misc]
    """Stops generation on all ranks once a criterion holds on any. A time limit would otherwise
    stop them at different tokens."""

    def __init__(self, criterion: Any, mesh: Mesh) -> None:
        self._criterion, self._group = criterion, mesh.everyone[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        own = self._criterion(*args, **kwargs)
        rows = _C.share(self._group, [bool(own.any())], "max_time", "")
        return torch.full_like(own, bool(max(rows)[0]))


def _runners_in(model: nn.Module) -> Iterator[Runner]:
    return filter(None, (vars(module).get("_anyshard") for module in model.modules()))


def runner_in(model: nn.Module) -> Runner | None:
    """The model's Runner, also if the model is inside a wrapper."""
    return next(_runners_in(model), None)


@contextlib.contextmanager
def runners_off(model: nn.Module) -> Iterator[None]:
    were_on = [runner for runner in _runners_in(model) if not runner.is_off]
    try:
        for runner in were_on:
            runner.is_off = True
        with paused(model):
            yield
    finally:
        for runner in were_on:
            runner.is_off = False
