"""The collectives that skip their Python frame still behave as the functions that they were."""

import copy
import functools
import inspect
import pickle
import pydoc
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import jobs
from anyshard import comm

pytestmark = pytest.mark.internals
X = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize("name", ["all_gather", "all_reduce", "reduce_scatter", "all_to_all"])
def test_it_passes_for_a_function(name):
    function = getattr(comm, name)
    assert (
        inspect.isfunction(function) and next(iter(inspect.signature(function).parameters)) == "x"
    )
    assert function.__doc__.splitlines()[0] in pydoc.render_doc(function)
    assert f"def {name}(" in inspect.getsource(function)
    for same in (pickle.loads(pickle.dumps(function)), copy.deepcopy(function)):
        assert same is function
    assert pickle.loads(cloudpickle.dumps(function)) is function
    assert torch.equal(functools.partial(function, group=None)(x=X), X)
    assert torch.equal(torch.compile(function, backend="eager")(X), X)
    with mock.patch.object(comm, name, autospec=True) as mocked:
        getattr(comm, name)(X)
    assert mocked.call_count == 1


def test_arguments_are_bound_as_python_would():
    built = "".join(["return_", "sizes"])  # not interned
    assert (
        comm.all_gather(X, 1, **{built: True})[1] == comm.all_gather(dim=1, x=X, return_sizes=1)[1]
    )
    for args, kwargs, message in [
        ((), {}, "missing 1 required"),
        ((X, "sum", None), {}, "positional arguments"),
        ((X,), {"x": X}, "multiple values"),
        ((X,), {"dim": 0}, "unexpected keyword argument 'dim'"),
    ]:
        with pytest.raises(TypeError, match=message):
            comm.all_reduce(*args, **kwargs)


def test_an_eager_call_runs_no_python_and_an_export_still_gets_the_operator():
    def body(rank):
        import sys

        comm.all_reduce(X)
        frames = []
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
        total = comm.all_reduce(X)
        sys.setprofile(None)
        assert frames == [] and torch.equal(total, 2 * X)

        class Model(torch.nn.Module):
            def forward(self, x):
                return comm.all_reduce(x)

        assert "anyshard.all_reduce" in str(torch.export.export(Model(), (X,), strict=False).graph)
        dist.barrier()
        dist.destroy_process_group()
        assert torch.equal(comm.all_reduce(X), X)  # the default group is looked up each time

    jobs.run(body, 2)
