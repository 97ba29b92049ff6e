"""Ranks that do different work in a step, against one process on all the data."""

import copy
import os
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
import jobs
from anyshard import PeerError, comm
from pool import EVERYWHERE, GATEWAYS, mesh_of, on_ranks, run
from training import (
    ROUTES,
    Net,
    assert_alike,
    deterministic,
    loss_of,
    pair,
    place,
    sharded,
    tokens_of,
)


def step_of(model, passes):
    """A pass is a rank, a number, and whether it takes the tower."""
    with anyshard.accumulate(model) as step:
        for rank, number, tower in passes:
            tokens = tokens_of(rank, number)
            step.backward(loss_of(model, tokens, tower=tower), weight=tokens.numel())
    return step


def in_one_process(reference, passes):
    losses = [
        loss_of(reference, tokens_of(r, n), tower=t) * tokens_of(r, n).numel() for r, n, t in passes
    ]
    loss = sum(losses) / sum(tokens_of(r, n).numel() for r, n, _ in passes)
    loss.backward()
    return loss.item()


def check(group, model, reference, passes):
    step = step_of(model, [each for each in passes if each[0] == place(group)[0]])
    assert step.loss.item() == pytest.approx(in_one_process(reference, passes))
    assert_alike(model, reference)


FIVE_TWO_NONE = [(0, n, n == 3) for n in range(5)] + [(1, n, n == 0) for n in range(2)]


@pytest.mark.parametrize("transport", ROUTES)
@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.ranks
def test_five_two_and_no_passes(size, transport):
    def body(group):
        model, reference = pair()
        check(group, sharded(group, model), reference, FIVE_TWO_NONE)
        assert model.idle.weight.grad is None
        check(group, model, reference, [(1, 0, False)])  # it adds to those gradients
        step = step_of(model, [])
        assert step.loss.isnan() and step.weight == 0
        assert_alike(model, reference)

    run(body, size, transport)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 30))]
)
@on_ranks(2, 3, 4, 5, transports=[*EVERYWHERE, GATEWAYS])
def test_random_steps(group, seed):
    draw, ranks = random.Random(seed + int(os.environ.get("SEED", 0))), place(group)[1]
    model, reference = pair(lambda: Net(2))
    for pair_of_weights in zip(model.parameters(), reference.parameters(), strict=True):
        if draw.random() < 0.2 and pair_of_weights[0] is not model.offsets:
            for x in pair_of_weights:
                x.requires_grad_(False)
    model.reentrant = draw.choice([None, False, True])
    sharded(group, model, shares=[1 + draw.random(), *draw.choices([0, 1, 4], k=ranks - 1)])
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    for _ in range(3):
        passes = [
            (draw.randrange(ranks), n, draw.random() < 0.3) for n in range(draw.randint(1, 6))
        ]
        with deterministic(draw.random() < 0.3):
            check(group, model, reference, passes)
        how = draw.choice([None, True, False])
        for each in optimizers:
            each.step()
            if how is not None:
                each.zero_grad(how)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 2)) for _ in range(5)
        )

    def forward(self, x, chosen):
        for i in chosen:
            x = self.experts[i](x)
        return x.square().mean()


@on_ranks(3)
def test_each_rank_takes_its_own_experts_and_a_frozen_copy(group):
    model, reference = pair(Experts)
    teacher, routes = copy.deepcopy(sharded(group, model)), [[3, 0], [1, 3, 3, 2], [2]]
    x = torch.ones(3, 2, dtype=torch.float64)
    with anyshard.accumulate(model) as step:
        with torch.no_grad():
            for _ in range(group.rank()):
                torch.testing.assert_close(teacher(x, [4]), reference(x, [4]))
        step.backward(model(x, routes[group.rank()]), torch.tensor(2))
        step.backward(model(x, [4]) * torch.nan, weight=0)
    (sum(reference(x, route) for route in routes) / 3).backward()
    assert_alike(model, reference)
    model.zero_grad()
    model(x, routes[group.rank()]).backward()
    assert_alike(model, reference)


@on_ranks(2, transports=["shm"])
def test_on_shared_memory_no_rank_waits_for_another(group):
    model, store = sharded(group, pair()[0]), group.get_group_store()
    key = f"done {comm.broadcast(torch.tensor(time.time_ns()), group=group).item()}"
    with anyshard.accumulate(model) as step:
        if group.rank():
            store.wait([key])
        step.backward(loss_of(model, tokens_of(0)))
        store.set(key, "")
    assert step.weight == 2


def _fail(*_):
    raise ZeroDivisionError("a fault of the user's")


@pytest.mark.parametrize("where", ["before", "forward", "backward", "after", "caught"])
@on_ranks(3, 4, transports=EVERYWHERE)
def test_an_error_on_one_rank_reaches_all_and_nothing_is_lost(group, where):
    model, reference = pair()
    check(group, sharded(group, model), reference, [(0, 0, False)])
    rank, fails = place(group)[0], group.rank() == 1
    with pytest.raises(Exception, match=r"a fault of the user|cannot go on"):  # noqa: SIM117
        with anyshard.accumulate(model) as step:
            step.backward(loss_of(model, tokens_of(rank)))
            if fails and where == "before":
                _fail()
            if fails and where != "after":
                in_backward = lambda _, __, y: y.register_hook(_fail) and None  # noqa: E731
                hook = model.blocks[1].register_forward_hook(
                    _fail if where == "forward" else in_backward
                )
            try:
                step.backward(loss_of(model, tokens_of(rank, 1)))
            except ZeroDivisionError:
                hook.remove()
                if where != "caught":
                    raise
            if fails and where == "after":
                _fail()
    assert_alike(model, reference)
    check(group, model, reference, FIVE_TWO_NONE[3:])


@pytest.mark.internals
@on_ranks(2, transports=["shm", "ours", "c10d"])
def test_mistakes_within_the_block_raise(group):
    model, reference = pair()
    mesh, x = mesh_of(group), torch.ones(2)
    check(group, sharded(group, model), reference, [(0, 0, False)])
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for mistake, message in [
        (lambda: comm.all_reduce(x, group=group), "cannot meet"),
        (lambda: comm.all_reduce(x, group=group, async_op=True), "cannot meet"),
        (lambda: comm.shift(x, group=mesh), "cannot meet"),
        (lambda: dist.all_reduce(x, group=group), "cannot meet"),
        (lambda: dist.barrier(), "cannot meet"),
        (lambda: model.offsets.sum().item(), "cannot meet"),
        (lambda: loss_of(model, tokens_of(0)).backward(), "step.backward"),
        (lambda: step.backward(loss_of(model, tokens_of(0)), -1), "0 or more"),
        (lambda: step.backward(model(tokens_of(0))), "one element"),
        (lambda: step.loss, "after accumulate"),
        (lambda: anyshard.accumulate(model).__enter__(), "nested"),
    ]:
        with pytest.raises(Exception, match=message), anyshard.accumulate(model) as step:
            if group.rank():
                mistake()
    with pytest.raises(RuntimeError, match="has ended"):
        step.backward(x.sum())
    with pytest.raises(RuntimeError, match="step the optimizer after"), anyshard.accumulate(model):
        optimizer.step()
    for module in (nn.Linear(1, 1), nn.Sequential(model, nn.Linear(1, 1))):
        with pytest.raises(ValueError, match="not fully sharded"), anyshard.accumulate(module):
            pass
    check(group, model, reference, FIVE_TWO_NONE)


@pytest.mark.parametrize("wish", ["shm", "c10d"])
@pytest.mark.ranks
def test_a_rank_that_dies_gives_the_others_an_error(wish):
    def body(_):
        model = anyshard.fully_shard(Net(), dist.init_device_mesh("cpu", (3,)))
        with pytest.raises(PeerError), anyshard.accumulate(model) as step:
            step.backward(loss_of(model, tokens_of(0)))
            if dist.get_rank() == 1:
                os._exit(0)
            step.backward(loss_of(model, tokens_of(0)))
        return "raised"

    assert jobs.run(body, 3, wish, lost=[1]) == ["raised", "raised"]


def test_it_works_in_one_process():
    model = Net().double()
    reference = copy.deepcopy(model)
    for _ in range(2):
        step = step_of(model, FIVE_TWO_NONE)
        assert step.loss.item() == pytest.approx(in_one_process(reference, FIVE_TWO_NONE))
        assert_alike(model, reference)
    with pytest.raises(ZeroDivisionError), anyshard.accumulate(model) as step:
        step.backward(loss_of(model, tokens_of(0)))
        _fail()
    assert_alike(model, reference)
