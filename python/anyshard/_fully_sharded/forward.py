"""What happens around each call of a fully sharded module, and when it reads a weight."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _C
from anyshard._fully_sharded.gradients import open_session, prepare_sink, session_of_backward
from anyshard._fully_sharded.session import Kind, Session, sessions
from anyshard._fully_sharded.team import PLACE, ROOT, Place, Root, Team, team_of
from anyshard._fully_sharded.weights import Layer, Settings, Weight
from anyshard._fully_sharded.wholes import hooks_that_free_weights, turn_to, whole_of
from anyshard._sharded import ShardedTensor
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._torch import graphs, modules, patches
from anyshard._torch.compiler import (
    constant_result,
    is_compiler_watching,
    leave_graph,
    never_compile,
    never_compiled_itself,
)
from anyshard._torch.patches.dynamo import Frame
from anyshard._torch.tensors import (
    as_pieces,
    backward_id,
    hooks_for_saved_tensors,
    is_end_of_recomputation,
    tree_flatten,
)

# Under autocast these only cast their weight. They get it cast, or autograd would keep that copy.
_PRODUCTS = {
    "torch.nn.modules.linear.Linear",
    "transformers.pytorch_utils.Conv1D",
    *(f"torch.nn.modules.conv.Conv{n}d" for n in (1, 2, 3)),
}


@dataclasses.dataclass
class _Call:
    module: nn.Module
    grad_mode: bool
    layer: Layer | None = None  # its own, which stays gathered while it reads another's weight
    # The entries that hold whole weights for now, since compiled code reads them directly.
    swapped: list[tuple[dict[str, Any], str, Any]] = dataclasses.field(default_factory=list)


def _weight_in_forward(x: Any) -> tuple[Session, Weight] | None:
    for session in sessions:
        # With gradients on, a backward is recomputing a checkpointed part of the forward.
        if (weight := session.weights.get(id(x))) and (
            session.calls or (backward_id() >= 0 and torch.is_grad_enabled())
        ):
            return session, weight
    return None


@never_compile
def _as_seen(x: Any) -> Any:
    if (found := _weight_in_forward(x)) is None:
        return x
    session, weight = found
    device = weight.device.type
    if session.calls and _is_autocasting(device) and weight.seen_dtype == torch.float32:
        kind = type(session.calls[-1].module)
        if f"{kind.__module__}.{kind.__name__}" in _PRODUCTS and len(weight.shape) > 1:
            return whole_of(session, weight, torch.get_autocast_dtype(device))
    return whole_of(session, weight)


def _is_autocasting(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


class _Parameters(dict[str, Any]):
    """A module's table of parameters. Within a forward it gives them whole."""

    @never_compiled_itself
    def __getitem__(self, name: str) -> Any:
        x = dict.__getitem__(self, name)
        return _as_seen(x) if sessions and not torch.compiler.is_dynamo_compiling() else x

    @never_compiled_itself
    def items(self) -> Any:
        if torch.compiler.is_dynamo_compiling() or not sessions:
            return dict.items(self)
        return _items_as_seen(self)


@never_compile
def _items_as_seen(table: _Parameters) -> Iterator[tuple[str, Any]]:
    return zip(table, map(_as_seen, table.values()), strict=True)


def _swap_in(session: Session, call: _Call, weight: Weight) -> Tensor:
    with torch.set_grad_enabled(call.grad_mode):
        whole = whole_of(session, weight, for_graph=True)
    for module, name in weight.places:
        table = modules.table_of_parameters(module)
        if table.get(name) is weight.param:
            table[name] = whole
            call.swapped.append((table, name, weight.param))
    return whole


def _root_of(session: Session, module: nn.Module) -> Root | None:
    return next((root for root in session.roots if id(module) in root.modules), None)


def _whole_for_graph(x: Tensor) -> Tensor:
    """Dynamo has met a weight that is not whole yet. From now on the enclosing call gathers it."""
    if (found := _weight_in_forward(x)) is None or not found[0].calls:
        return x
    session, weight = found
    call = session.calls[-1]
    if root := _root_of(session, call.module):
        root.read_by.setdefault(id(call.module), []).append(weight)
    with graphs.outside_compiler():
        return _swap_in(session, call, weight)


def _own_weights(session: Session, module: nn.Module) -> list[Weight]:
    found = map(session.weights.get, map(id, modules.parameters_of(modules.modules_of(module))))
    return list(filter(None, found))


@contextlib.contextmanager
def in_session(module: nn.Module) -> Iterator[Session]:
    """Within it the ranks may call the module different numbers of times."""
    settings: Settings = vars(module)[PLACE].settings
    if session := open_session(settings):
        if _root_of(session, module) is None:
            raise RuntimeError(
                f"this {type(module).__name__} is a copy of a part of a fully sharded module, or not "
                f"all ranks have it. Call fully_shard on it before {session.kind.value}."
            )
        yield session
        return
    ensure_root(module, settings)
    session = Session(settings, Kind.FORWARD, module)
    try:
        if _root_of(session, module) is None:
            raise RuntimeError(f"not all ranks have this fully sharded {type(module).__name__}")
        yield session
    except BaseException as error:
        if is_end_of_recomputation(error):
            session.close()
        session.fail(error)
        raise
    session.close()


def ensure_root(module: nn.Module, settings: Settings) -> None:
    """For a part of a fully sharded module that was copied, or taken out of it."""
    roots = list(team_of(settings).roots.values())
    if ROOT in vars(module) or any(module in modules.modules_of(x.module) for x in roots):
        return
    vars(module)[ROOT] = Root(module, settings)


def cut_new_weights(module: nn.Module) -> None:
    """Does now what the next forward would, for parameters such as a new adapter's."""
    for each in modules.modules_of(module):
        if (root := vars(each).get(ROOT)) and root.signature != root.current_signature():
            if root.team.session:
                raise RuntimeError(f"a module cannot change within {root.team.session.kind.value}")
            root.team.number([root])


@never_compile
def _enter(module: nn.Module, is_compiled: bool) -> tuple[contextlib.ExitStack, bool]:
    """Gives what ends the call, and whether this is the outermost."""
    place: Place = vars(module)[PLACE]
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(in_session(module))
        is_outermost = not session.calls
        session.calls.append(call := _Call(module, torch.is_grad_enabled()))
        stack.callback(_leave, session)
        if is_outermost and call.grad_mode:
            prepare_sink(session)
        own = _own_weights(session, module) if place.is_layer or is_compiled else []
        if place.is_layer:
            layers = [x.layer for x in own if x.dim is not None and x.device.type != "meta"]
            call.layer = max(layers, key=lambda layer: layer.number, default=None)
        may_save_copies = session.exchange.copies or torch.is_autocast_enabled("cpu")
        if call.grad_mode and may_save_copies:
            stack.enter_context(hooks_that_free_weights(session, hooks_for_saved_tensors()))
        if is_compiled:
            root = _root_of(session, module)
            assert root
            for weight in (*own * place.is_in_layer, *root.read_by.get(id(module), ())):
                _swap_in(session, call, weight)
        elif _may_be_sparse(module):
            module.sparse = True  # type: ignore[assignment]
            stack.callback(setattr, module, "sparse", False)
        return stack.pop_all(), is_outermost


def _may_be_sparse(module: nn.Module) -> bool:
    """A dense gradient of a whole table would be nearly all zeros, to be written and then added."""
    if not (type(module) is nn.Embedding and torch.is_grad_enabled()):
        return False
    found = _weight_in_forward(modules.table_of_parameters(module).get("weight"))
    is_plain = found and found[1].device.type == "cpu" and not found[1].seen_spec
    return bool(is_plain) and not (module.sparse or module.scale_grad_by_freq)


def _leave(session: Session) -> None:
    for table, name, param in session.calls.pop().swapped:
        table[name] = param
    if not session.calls and backward_id() < 0:
        turn_to(session, None)


@never_compile
def _cast(arguments: Any, dtype: torch.dtype) -> Any:
    given = _C.tensors_in(arguments)
    cast = [x.to(dtype) if x.is_floating_point() else x for x in given]
    return (
        arguments if all(map(lambda a, b: a is b, given, cast)) else _C.substituted(arguments, cast)
    )


@never_compile
def _watch(result: Any, module: nn.Module, is_outermost: bool) -> None:
    """Backward must join the other ranks even if it meets no weight. And ranks that share a copy must
    ask for a layer at the same point, though one with an empty piece may never need it."""
    settings = vars(module)[PLACE].settings
    session = open_session(settings)
    assert session
    layer = session.calls[-1].layer
    if not (layer and any(x.seen_spec for x in layer.weights)):
        layer = None
    if layer is None and (not is_outermost or session.kind is Kind.ACCUMULATE):
        return

    def before_backward(_: Any) -> None:
        running = session_of_backward(settings)
        if layer and layer is layer.weights[0].layer:
            turn_to(running, layer)

    with as_pieces():
        nodes = {x.grad_fn for x in tree_flatten(result)[0] if isinstance(x, Tensor)}
        for node in filter(None, nodes):
            node.register_prehook(before_backward)


@never_compiled_itself
def run(
    module: nn.Module, function: Callable[..., Any], is_compiled: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `function` as a part of the module's forward."""
    team = _team_of(module)
    if team.is_paused:
        return function(*args, **kwargs)
    if team.session is None and (dealer := team.dealer):
        args, kwargs = dealer.whole((args, kwargs))
        if share := dealer.share_of(module, args, kwargs):
            result = share.join(_run(module, function, is_compiled, *share.args, **share.kwargs))
            if result is not NotImplemented:
                return result
    return _run(module, function, is_compiled, *args, **kwargs)


@never_compile
def _team_of(module: nn.Module) -> Team:
    return team_of(vars(module)[PLACE].settings)


@never_compile
def is_outside_forward(module: nn.Module) -> bool:
    """Whether it is fully sharded, and its weights are not whole now."""
    if PLACE not in vars(module):
        return False
    team = _team_of(module)
    return not (team.is_paused or (team.session and team.session.calls))


@contextlib.contextmanager
def paused(module: nn.Module) -> Iterator[None]:
    """Within it, the module's calls do not involve the other ranks."""
    teams = {_team_of(x) for x in modules.modules_of(module) if PLACE in vars(x)}
    try:
        for team in teams:
            team.is_paused = True
        yield
    finally:
        for team in teams:
            team.is_paused = False


@never_compiled_itself
def _run(
    module: nn.Module, function: Callable[..., Any], is_compiled: bool, /, *args: Any, **kwargs: Any
) -> Any:
    stack, is_outermost = _enter(module, is_compiled or is_compiler_watching())
    try:
        place = vars(module)[PLACE]
        # A layer that is recomputed in backward was not the outermost in forward.
        casts = place.casts_inputs or (is_outermost and backward_id() < 0)
        if casts and place.settings.param_dtype:
            args, kwargs = _cast((args, kwargs), place.settings.param_dtype)
        result = function(*args, **kwargs)
        if torch.is_grad_enabled() and (is_outermost or place.is_layer):
            _watch(result, module, is_outermost)
    except BaseException as error:
        _exit(stack, error)
        raise
    _exit(stack, None)
    return result


@never_compile
def _exit(stack: contextlib.ExitStack, error: BaseException | None) -> None:
    stack.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]


@constant_result
def _must_run_eagerly(is_layer: bool) -> bool:
    """A layer's weights are gathered between two graphs, unless the user wants only one."""
    return not any(each.calls for each in sessions) or (is_layer and not Frame.current().is_whole)


@never_compiled_itself
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        if _must_run_eagerly(getattr(module, PLACE).is_layer):
            leave_graph(
                "fully_shard gathers weights here. Compile the module, or each of its layers."
            )
        return modules.usual_call(module, *args, **kwargs)
    usual = functools.partial(modules.usual_call, module)
    return run(module, usual, modules.is_compiled_wrapper(module), *args, **kwargs)


def _prepare(module: nn.Module) -> None:
    modules.replace_table_of_parameters(module, _Parameters)
    modules.replace_call(
        module, _call, lambda compiled: functools.partial(run, module, compiled, True)
    )


Team.prepare = _prepare
on_first_mesh.append(lambda: patches.replace_parameters_in_graphs(ShardedTensor, _whole_for_graph))
