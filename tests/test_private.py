"""Each use of PyTorch's private API does what anyshard relies on."""

import pytest
import torch

from anyshard import Shard, _private

pytestmark = pytest.mark.internals


def test_assert_on_device():
    _private.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="seen"):
        _private.assert_on_device(torch.tensor(False), "seen")


class Marked(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func


def test_torch_functions_can_be_turned_off():
    x = torch.ones(1).as_subclass(Marked)
    assert _private.rules_are_on() and torch.neg(x) is torch.neg
    assert _private.MODULE_CONVERSION_CHECK(x, x) is _private.MODULE_CONVERSION_CHECK
    with _private.as_pieces():
        assert not _private.rules_are_on() and torch.neg(x).item() == -1


def test_a_write_changes_the_version():
    x = torch.ones(2)
    assert _private.version_of(x) < (x[1:].zero_(), _private.version_of(x))[1]


def test_backward_leaves_torch_functions_on():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(_private.rules_are_on()))
    options = {"keep_graph": False, "create_graph": False, "allow_unreachable": False}
    assert _private.run_backward([x * 3], [x.detach()], [x], **options, accumulate_grad=False) == (
        3,
    )
    assert seen == [True]


def test_what_custom_functions_are_made_of():
    class Custom(torch.autograd.Function):
        pass

    assert _private.function_of(Custom._backward_cls) is Custom
    assert issubclass(Custom._backward_cls, _private.CONTEXT)


def test_strided_shards_and_the_optimizers_functions():
    assert _private.read_placement(_private.strided_shard(1, 3)) == (Shard(1), 3)
    assert torch._foreach_add_ in _private.functions_named("_foreach_")


def test_what_torch_compile_is_told():
    seen = []

    @_private.inline_only
    def inlined(x, leave):
        if leave and torch.compiler.is_compiling():
            _private.leave_graph("asked to")
        return x + torch.compiler.is_compiling()

    @_private.never_compile
    def never(x):
        return x + torch.compiler.is_compiling()

    @_private.constant_result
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
        kept = _private.snapshot(source)
        assert torch._C._is_cow_tensor(kept) == kept.requires_grad == (source is x)
        source.zero_()
        assert kept.tolist() == [2, 2, 2]
