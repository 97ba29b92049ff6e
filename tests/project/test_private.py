"""Each use of PyTorch's private API does what anyshard relies on."""

import contextlib
import inspect
import itertools
import warnings

import pytest
import torch

from anyshard import Shard
from anyshard._layouts.placements import read_placement
from anyshard._torch import compiler, dispatching, modules, tensors
from anyshard._torch.distributed import strided_shard_class
from anyshard._torch.patches import autograd, native_calls

pytestmark = pytest.mark.internals


class Marked(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func


def test_torch_functions_can_be_turned_off():
    x = torch.ones(1).as_subclass(Marked)
    assert tensors.rules_are_on() and torch.neg(x) is torch.neg
    with tensors.as_pieces():
        assert not tensors.rules_are_on() and torch.neg(x).item() == -1


@pytest.mark.parametrize("operator", native_calls.OPERATOR_METHODS)
def test_what_torch_calls_each_operator(operator):
    x = torch.ones(1).as_subclass(Marked)
    func = getattr(x, operator)(*[x] * (operator != "__neg__"))
    assert func is getattr(torch.Tensor, native_calls.OPERATOR_METHODS[operator])


def test_torch_hands_over_its_own_method_and_not_a_subclasses():
    names = [
        n
        for n in native_calls.NATIVE_METHODS
        if inspect.ismethoddescriptor(getattr(torch.Tensor, n))
    ]
    x = torch.ones(1).as_subclass(type("Own", (Marked,), dict.fromkeys(names, "own")))
    handed = []
    for name, args in itertools.product(names, [(), (0,), (x,), (0, 0)]):
        with contextlib.suppress(TypeError, RuntimeError), warnings.catch_warnings(action="ignore"):
            handed.append(getattr(torch.Tensor, name)(x, *args))
    assert sum(map(inspect.ismethoddescriptor, handed)) > 400
    assert not [func for func in handed if isinstance(func, str)]


def test_tensors_without_data_meet_autocast():
    with torch.autocast("cpu"), tensors.without_data():
        x = torch.empty(2**20, 2**20)
        assert (torch.inner(x, x).dtype, x.bfloat16().trace().dtype) == (torch.bfloat16, x.dtype)


def test_backward_leaves_torch_functions_on():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(tensors.rules_are_on()))
    options = {"keep_graph": False, "create_graph": False, "allow_unreachable": False}
    assert tensors.run_backward([x * 3], [x.detach()], [x], **options, accumulate_grad=False) == (
        3,
    )
    assert seen == [True]


def test_what_custom_functions_are_made_of():
    seen = []

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.mark_dirty(y := x * 2)
            seen.extend(field.__get__(ctx) for field in (autograd.TO_SAVE, autograd.DIRTY_TENSORS))
            ctx.mark_dirty()
            return y

    x = torch.ones(1, requires_grad=True)
    y = autograd.FUNCTION_APPLY(Custom, x)
    assert type(y.grad_fn) is tensors.context_class(Custom)
    assert seen == [(x,), (y,)]


def test_strided_shards_and_the_optimizers_functions():
    assert read_placement(strided_shard_class()(1, split_factor=3)) == (Shard(1), 3)
    assert tensors.foreach_functions()["torch._foreach_add_"] is torch.Tensor.add_
    assert "torch._fused_adamw_" in tensors.FUSED_OPTIMIZERS


def test_what_torch_compile_is_told():
    seen = []

    @compiler.inline_only
    def inlined(x, leave):
        if leave and torch.compiler.is_compiling():
            compiler.leave_graph("asked to")
        return x + torch.compiler.is_compiling()

    @compiler.never_compile
    def never(x):
        return x + torch.compiler.is_compiling()

    @compiler.constant_result
    def constant():
        seen.append(1)
        return 5

    run = torch.compile(
        lambda x: (inlined(x, False), x + constant(), inlined(x, True), never(x)), backend="eager"
    )
    for _ in range(2):
        seen.clear()
        assert [y.item() for y in run(torch.tensor(0))] == [1, 5, 0, 0]
    assert not seen


def test_a_snapshot_keeps_its_values_and_shares_memory_until_a_write():
    x = torch.ones(3, requires_grad=True) * 2
    for source in (x, torch.frombuffer(bytearray(12), dtype=torch.float32).fill_(2)):
        kept = tensors.snapshot(source)
        assert torch._C._is_cow_tensor(kept) == kept.requires_grad == (source is x)
        source.zero_()
        assert kept.tolist() == [2, 2, 2]


def test_a_python_function_can_be_entered_past_its_dispatch():
    x = torch.ones(1, 1).as_subclass(Marked)
    assert torch.nn.functional.softsign(x) is torch.nn.functional.softsign
    assert tensors.past_dispatch(torch.nn.functional.softmax)(x, 0) is torch.Tensor.softmax


def test_a_tensors_hooks_and_a_nodes_results():
    x = torch.ones(2, requires_grad=True)
    handle = x.register_hook(lambda grad: grad * 2)
    assert tensors.has_hooks(x) and not tensors.has_hooks(x * 2)
    tensors.change_hooks(x, lambda hook: lambda grad: hook(grad) + 1)
    assert torch.autograd.grad(x.sum(), x)[0].tolist() == [3, 3]
    handle.remove()
    assert torch.autograd.grad(x.sum(), x)[0].tolist() == [1, 1]
    assert [tensors.count_results(y.grad_fn) for y in (x.sum(), x.unbind()[0])] == [1, 2]
    assert isinstance(x.sum().grad_fn.next_functions[0][0], tensors.LEAF_NODE)


def test_what_schemas_say_of_arguments():
    overloads = [[x.name for x in each] for each in dispatching.overloads_of(torch.gather)]
    assert ["input", "dim", "index", "sparse_grad"] in overloads
    assert dispatching.overloads_of(torch.nn.functional.softmax) == []
    assert dispatching.written_arguments(torch.ops.aten.add_.Tensor, ["a", "b"], {}) == ["a"]


def test_views_versions_and_the_entries_of_a_sparse_tensor():
    x = torch.ones(2)
    assert tensors.is_view(x[1:]) and not tensors.is_view(x)
    assert (tensors.version_of(x), tensors.version_of(x.neg_())) == (0, 1)
    with torch.inference_mode():
        assert tensors.version_of(torch.ones(1).neg_()) == 0
    twice = torch.sparse_coo_tensor([[1, 1]], x, (2,), check_invariants=True)
    tensors.sparse_values(twice).mul_(2)
    assert (tensors.sparse_indices(twice).tolist(), twice.to_dense().tolist()) == (
        [[1, 1]],
        [0, -4],
    )


def test_the_modules_and_weights_of_a_module_and_what_wraps_it():
    shared = torch.nn.Linear(2, 2, bias=False)
    model = torch.nn.Sequential(shared, torch.nn.Sequential(torch.nn.LayerNorm(2), shared))
    model.register_module("absent", None)
    found = modules.modules_of(model)
    assert found[0] is model and sorted(found, key=id) == sorted(model.modules(), key=id)
    assert set(modules.parameters_of(found)) == set(model.parameters())
    assert (
        modules.unwrapped(torch.compile(model, backend="eager"))
        is model
        is modules.unwrapped(model)
    )
