"""Lets Dynamo capture a program of ShardedTensors, on their global shapes.

Dynamo takes each for a plain tensor. A follower, which is _compile/capture.py, runs every operation
beside it to learn the layouts, and turns the finished graph into this rank's.
"""

import dataclasses
import inspect
import os
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from anyshard import _C
from anyshard._torch import graphs
from anyshard._torch.dispatching import Function

_MARKS = [f"_dynamo_{kind}_indices" for kind in ("dynamic", "weak_dynamic", "propagated_dynamic")]

_run_between_graphs: weakref.WeakSet[CodeType] = weakref.WeakSet()


def forget_frames_between_graphs() -> None:
    """Dynamo may have given up for good on code that ran ShardedTensors between its graphs."""
    while _run_between_graphs:
        torch._dynamo.reset_code(_run_between_graphs.pop())


class Frame:
    """What a follower may know of the frame that Dynamo is compiling, and ask of it."""

    def __init__(self, output: Any) -> None:
        self._output, self.code = output, output.root_tx.f_code
        self.follower: Any = None
        self.is_whole = bool(output.root_tx.one_graph)  # as under fullgraph=True
        self.is_first = output.dynamo_compile_id.frame_compile_id == 0
        self.shape_env = output.shape_env
        self.wholes: list[Tensor] = []  # torch 2.11 holds a graph's inputs only weakly

    @staticmethod
    def of(output: Any) -> "Frame":
        if "_anyshard" not in vars(output):
            output._anyshard = Frame(output)
        return output._anyshard  # type: ignore[no-any-return]

    @staticmethod
    def current() -> "Frame":
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return Frame.of(InstructionTranslator.current_tx().output)

    @property
    def uses_inductor(self) -> bool:
        backend = self._output.compiler_fn
        return "inductor" in (getattr(backend, name, "") for name in ("_compiler_name", "__name__"))

    def is_only_its_graph(self) -> bool:
        """Ask once it is traced: whether a second call would do nothing but run the graph. It may
        set attributes to constants, as the context variables of `transformers` do."""
        from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable

        output, effects = self._output, self._output.side_effects
        if output.compile_subgraph_reason.graph_break or output.random_calls:
            return False
        keywords = inspect.getargs(self.code).varkw  # a new dict at each call
        stored = effects.store_attr_mutations
        return not output.root_tx.debug_locals and all(
            type(each) is UserDefinedObjectVariable
            and {*map(type, stored.get(each, {}).values())} == {ConstantVariable}
            for each in effects._get_modified_vars()
            if not type(each.mutation_type).__name__.endswith("New")
            and getattr(each.source, "local_name", "") != keywords
        )

    def is_in_foreign_graph(self) -> bool:
        """Whether it is tracing the body of `cond`, a custom Function, a hook or their like."""
        tracer = self._output.current_tracer
        while tracer.parent and graphs.is_checkpoint(tracer.source_target):
            tracer = tracer.parent
        return tracer.parent is not None

    def leave_graph(self, reason: str) -> NoReturn:
        from torch._dynamo.exc import unimplemented

        unimplemented(
            gb_type="A call on a ShardedTensor that has to run eagerly",
            context="", explanation=reason, hints=["Make this call outside the compiled function."],
        )  # fmt: skip

    def guard_lengths(self, symbols: list[Any], accepts: Callable[..., bool]) -> None:
        """The graph serves only calls for whose values of `symbols` this function says so."""
        from torch._dynamo import guards

        names = ", ".join(self.shape_env.var_to_sources[each][0].name for each in symbols)
        code = [f"___anyshard_accepts({names})"]
        known = {**guards._get_closure_vars(), "___anyshard_accepts": accepts}
        guards.install_guard(
            torch._dynamo.source.GlobalStateSource().make_guard(
                lambda builder, _: builder.add_python_lambda_leaf_guard_to_root(code, code, known)
            )
        )


def _guard(source: Any, accepts: Callable[[Any], bool], text: str) -> None:
    def create(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(accepts, [f"{source.name} {text}"], None)

    torch._dynamo.guards.install_guard(source.make_guard(create))


def _as_input(builder: Any, x: Any, follower: Any) -> Any:
    """Gives Dynamo a plain tensor of the global shape. Its guards read raw sizes, so those get the
    piece's."""
    output, source = builder.tx.output, builder.source
    with graphs.outside_compiler():
        whole, static = follower.whole_like(x)
        if isinstance(x, torch.nn.Parameter):
            whole = torch.nn.Parameter(whole, x.requires_grad)
    Frame.of(output).wholes.append(whole)
    # With these, torch 2.11 skips the guard of a weight whose layout has changed.
    torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
    torch._dynamo.config.use_recursive_dict_tags_for_guards = False
    given = vars(x)
    vars(whole).update({name: set(given[name]) - static for name in _MARKS if name in given})
    whole._dynamo_static_indices = static | set(given.get("_dynamo_static_indices", ()))
    if "_dynamo_static_input_type" in given:
        whole._dynamo_static_input_type = "unguarded"
    count = len(output.tracked_fakes)
    install, builder.install_guards = builder.install_guards, lambda *_: None
    try:
        variable = builder.wrap_tensor(whole)
    finally:
        builder.install_guards = install
    node = variable.as_proxy().node
    shape, strides, accepts = follower.add_input(node, x, static)
    fake = graphs.example_of(node)
    output.input_source_to_sizes_strides[source] = {"size": shape, "stride": strides}
    fake.item_memo = None  # Dynamo takes note of a scalar's value, which this one has not got
    output.tracked_fakes[count:] = [
        dataclasses.replace(each, fake=graphs.fake_like(fake, shape, strides, fake.fake_mode))
        for each in output.tracked_fakes[count:]
        if each.fake is fake
    ]
    install(torch._dynamo.guards.GuardBuilder.TENSOR_MATCH)
    _guard(source, accepts, "has the layout that it was compiled for")
    return variable


def follow_dynamo(
    kind: type,
    follower_of: Callable[[Frame], Any],
    is_wanted: Callable[[], bool],
    is_over_limit: Function,
) -> None:
    """`follower_of(frame)` makes a frame's follower. A tensor of this `kind` runs between graphs
    unless the frame has one already, or one `is_wanted`."""
    from torch._dynamo import convert_frame, output_graph, utils
    from torch._dynamo.variables.builder import VariableBuilder

    torch._dynamo.config.nontraceable_tensor_subclasses.add(kind)
    wrap, run_node = VariableBuilder._wrap, utils.run_node
    compile_graph = output_graph.OutputGraph.call_user_compiler
    exceeds_limit = convert_frame.exceeds_recompile_limit

    def wrap_input(builder: Any, value: Any) -> Any:
        if type(value) is kind:
            frame = Frame.of(builder.tx.output)
            if frame.follower or is_wanted():
                frame.follower = frame.follower or follower_of(frame)
                if frame.follower.can_take(value):
                    return _as_input(builder, value, frame.follower)
            else:
                _run_between_graphs.add(frame.code)
                _guard(builder.source, lambda _: not is_wanted(), "is to run between graphs")
        return wrap(builder, value)

    def run_followed(output: Any, node: fx.Node, *rest: Any) -> Any:
        follower = _follower_in(output)
        return (
            follower.run(node, lambda: run_node(output, node, *rest))
            if follower
            else run_node(output, node, *rest)
        )

    def compile_own_part(output: Any, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        def backend(own: fx.GraphModule, examples: list[Any]) -> Any:
            for node in own.graph.find_nodes(op="placeholder"):
                node._dynamo_source = getattr(node.meta.get("grapharg"), "source", None)
            # Our own nodes are gone. With one of those, a failure would not fall back to eager code.
            output.has_user_defined_allowed_in_graph = False
            own.compile_subgraph_reason = graph.compile_subgraph_reason
            # Inductor's cache leaves out graphs with ordered effects, as collectives are.
            torch.ops.higher_order.with_effects._cacheable = True
            # A cached backward holds the derivatives of this build's operators.
            built = os.stat(_C.__file__)
            tag = f"{torch.compiler.config.cache_key_tag} anyshard {built.st_size} {built.st_mtime_ns}"
            with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
                return compile_graph(output, own, examples)

        if follower := _follower_in(output):
            return follower.compile(graph, inputs, backend)
        return compile_graph(output, graph, inputs)

    def exceeds_agreed_limit(*args: Any) -> tuple[bool, str]:
        is_exceeded, limit = exceeds_limit(*args)
        if limit == "recompile_limit" and not is_over_limit(sys._getframe(1).f_locals["code"]):
            return False, ""
        return is_exceeded, limit

    VariableBuilder._wrap = wrap_input  # type: ignore[method-assign, assignment]
    utils.run_node = run_followed  # type: ignore[assignment]
    output_graph.OutputGraph.call_user_compiler = compile_own_part  # type: ignore[method-assign, assignment]
    convert_frame.exceeds_recompile_limit = exceeds_agreed_limit  # type: ignore[assignment]
    _answer_for(kind)


def _follower_in(output: Any) -> Any:
    frame = vars(output).get("_anyshard")
    return frame and frame.follower


def _answer_for(kind: type) -> None:
    """The traced program sees the class and the attributes of a value that is sharded."""
    from torch._dynamo.source import GlobalSource
    from torch._dynamo.variables import GetAttrVariable, TensorVariable, VariableTracker

    getter = "var_getattr" if "var_getattr" in vars(TensorVariable) else "tp_getattro_impl"
    get, has = getattr(TensorVariable, getter), TensorVariable.call_obj_hasattr
    call, python_type = TensorVariable.call_method, TensorVariable.python_type

    def sharded(variable: Any) -> tuple[Any, Any]:
        """The follower, and its stand-in for this value if that is sharded."""
        output = getattr(variable.proxy.tracer, "output_graph", None)
        follower = output is not None and _follower_in(output)
        found = follower and follower.stand_in_of(variable.proxy.node)
        return follower, found if type(found) is kind else None

    def own_member(variable: Any, tx: Any, name: str) -> Any:
        follower, x = sharded(variable)
        if x is None or (member := follower.member_of(x, name)) is None:
            return None
        return VariableTracker.build(
            tx, member, GlobalSource(tx.output.install_global_by_id("___anyshard", member))
        )

    def get_member(variable: Any, tx: Any, name: str) -> Any:
        if sharded(variable)[1] is None:
            return get(variable, tx, name)
        # A method is looked at when it is called, where Dynamo can end a graph and begin the next.
        if callable(getattr(kind, name, None)):
            return (
                get(variable, tx, name)
                if hasattr(Tensor, name)
                else GetAttrVariable(variable, name)
            )
        member = own_member(variable, tx, name)
        return get(variable, tx, name) if member is None else member

    def call_member(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if (member := own_member(variable, tx, name)) is None:
            return call(variable, tx, name, args, kwargs)
        return member.call_function(tx, [variable, *args], kwargs)

    def has_member(variable: Any, tx: Any, name: str) -> Any:
        if name in vars(kind) and sharded(variable)[1] is not None:
            return VariableTracker.build(tx, True)
        return has(variable, tx, name)

    def own_type(variable: Any) -> Any:
        return python_type(variable) if sharded(variable)[1] is None else kind

    setattr(TensorVariable, getter, get_member)
    TensorVariable.call_method = call_member  # type: ignore[method-assign, assignment]
    TensorVariable.call_obj_hasattr = has_member  # type: ignore[method-assign, assignment]
    TensorVariable.python_type = own_type  # type: ignore[method-assign, assignment]


def before_compiled_attribute(name: str, replace: Function) -> None:
    """`compiled.name`, for a module from `torch.compile`, is `replace(compiled, its usual value)`."""
    from torch._dynamo.eval_frame import OptimizedModule

    usual = OptimizedModule.__getattr__

    def attribute(compiled: Any, asked: str) -> Any:
        value = usual(compiled, asked)
        return replace(compiled, value) if asked == name else value

    OptimizedModule.__getattr__ = attribute  # type: ignore[method-assign]


def replace_parameters_in_graphs(kind: type, replace: Callable[[Tensor], Tensor]) -> None:
    """Where Dynamo reads a module's parameter of this `kind`, it takes `replace(parameter)`. The
    module must then hold that too."""
    from torch._dynamo.variables.builder import VariableBuilder

    usual = VariableBuilder.__call__

    def build(builder: Any, value: Any) -> Any:
        is_parameter = type(value) is kind and "_parameters" in builder.source.name
        return usual(builder, replace(value) if is_parameter else value)

    VariableBuilder.__call__ = build  # type: ignore[method-assign, assignment]
