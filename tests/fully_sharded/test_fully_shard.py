"""`fully_shard` with a plain backward on every rank, against one process."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.checkpoint import checkpoint

import anyshard
from anyshard import Layout, MismatchError, Replicate, Shard, ShardedTensor, comm
from anyshard._fully_sharded.cuts import Cutter, has_its_cut
from anyshard._fully_sharded.layers import layers_of
from pool import EVERYWHERE, device, mesh_of, on_ranks, run
from training import (
    PLAN,
    ROUTES,
    Block,
    Net,
    assert_alike,
    loss_of,
    mean_backward,
    pair,
    place,
    sharded,
    tokens_of,
    whole,
)  # fmt: skip


def train(
    group, model, reference, optimizer=lambda x: torch.optim.AdamW(x, 0.01), steps=2, **tolerances
):
    rank, ranks = place(group)
    optimizers = [
        optimizer([x for x in each.parameters() if x.requires_grad]) for each in (model, reference)
    ]
    for number in range(steps):
        for each in optimizers:
            each.zero_grad()
        loss_of(model, tokens_of(rank, number)).backward()
        mean_backward(reference, ranks, number=number)
        norms = [
            nn.utils.clip_grad_norm_(each.parameters(), 0.5).item() for each in (model, reference)
        ]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)
        for each in optimizers:
            each.step()
        assert_alike(model, reference, **tolerances)


@pytest.mark.parametrize("transport", ROUTES)
@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.ranks
def test_training_matches_one_process(size, transport):
    def body(group):
        model, reference = pair()
        train(group, sharded(group, model), reference)
        assert {type(x) for x in model.parameters()} == {ShardedTensor}

    run(body, size, transport)


@on_ranks(1, 2, 5)
def test_any_shares(group):
    model, reference = pair()
    shares = (3, 0, 1, 0, 2)[: group.size()]
    sharded(group, model, shares=shares)
    held, total = (sum(x.numel() for x in each) for each in (
        (x.to_local() for x in model.parameters() if x.dim()), reference.parameters()
    ))  # fmt: skip
    assert held == pytest.approx(total * shares[group.rank()] / sum(shares), abs=14)
    train(group, model, reference)


def test_a_cut_divides_what_the_other_mesh_dimensions_leave():
    fused = Layout((12, 4), (2, 2), [Replicate(), Shard(0, (3, 1), 3)])
    cut = Cutter(2, (2, 1)).layout_for(fused, 0)
    rows = torch.arange(12)[:, None].expand(12, 4)
    held = [cut.take(rows, rank)[:, 0].tolist() for rank in range(4)]
    assert held == [[0, 1, 2, 4, 5, 6], [3, 7], [8, 9, 10], [11]]
    assert has_its_cut(cut, 0) and not has_its_cut(fused, 0)
    assert not has_its_cut(Layout((8,), (2,), [Shard(0, (2, 2), 2)]), 0)
    assert Cutter(4, None).layout_for(Layout((2, 3, 8), (4,), [Replicate()]), 0).placements == (
        Shard(2),
    )


def test_layers_are_found_without_a_list():
    def names(model):
        return [name for name, each in model.named_modules() if each in layers_of(model)]

    assert names(Net()) == ["embedding", "tower", "idle", "blocks.0", "blocks.1", "blocks.2"]
    assert names(
        nn.Sequential(nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9)), nn.Linear(1, 1))
    ) == ["0.0", "0.1", "1"]


OPTIMIZERS = [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]


@pytest.mark.internals
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(3, 4, transports=["shm"])
def test_every_optimizer(group, name):
    def make():
        net = Net(1) if name != "SparseAdam" else nn.Sequential(nn.Embedding(23, 23, sparse=True))
        return net

    (model, reference), (rank, ranks) = pair(make), place(group)
    sharded(group, model)

    def mean_loss():
        loss = loss_of(model, tokens_of(rank))
        loss.backward()
        return comm.all_reduce(whole(loss), "avg", group=group)

    def reference_loss():
        loss = sum(loss_of(reference, tokens_of(r)) for r in range(ranks)) / ranks
        loss.backward()
        return loss

    for each, closure in ((model, mean_loss), (reference, reference_loss)):
        weights = [x for x in each.parameters() if name != "Muon" or x.dim() == 2]
        optimizer = getattr(torch.optim, name)(
            weights, 0.01, **{"max_iter": 3} if name == "LBFGS" else {}
        )
        for _ in range(2):
            optimizer.step(lambda: each.zero_grad() or closure())  # noqa: B023
    assert_alike(model, reference)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2, 4, transports=EVERYWHERE)
def test_activation_checkpointing_and_frozen_weights(group, reentrant):
    model, reference = pair()
    for each in (model, reference):
        each.blocks[1].requires_grad_(False)
        each.blocks[2].up.weight.requires_grad_(False)
    model.reentrant = reentrant
    train(group, sharded(group, model), reference)


class Reader(nn.Module):
    """It reads weights in all the ways that a module may."""

    class Times(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad @ weight.T, x.flatten(0, 1).T @ grad.flatten(0, 1)

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(23, 6, padding_idx=3)
        self.rnn = nn.GRU(6, 6, 2, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(6, 2, 5, 0, batch_first=True)
        self.matrices = nn.ParameterList(torch.randn(6, 6) / 3 for _ in range(3))
        self.wide = nn.Parameter(torch.randn(2, 6, 6))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.head = nn.Linear(6, 23)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        assert not isinstance(self.wide, ShardedTensor) and self.wide.shape == (2, 6, 6)
        x = self.attention(self.rnn(self.table(tokens))[0])
        x = checkpoint(lambda x: (x @ self.matrices[0].T).sin(), x, use_reentrant=False)
        x = self.Times.apply(x, self.matrices[1]) @ self.matrices[2] @ self.wide[1]
        return self.head(self.normed(x)) + sum(x.square().mean() for x in self.parameters())


@pytest.mark.internals
@on_ranks(3)
def test_weights_are_whole_wherever_they_are_read(group):
    model, reference = pair(Reader)
    train(group, sharded(group, model), reference, lambda x: torch.optim.SGD(x, 0.1))


@on_ranks(2, 4)
def test_autograds_other_entries(group):
    (model, reference), (rank, ranks) = pair(), place(group)
    sharded(group, model)
    seen = []
    model.blocks[0].up.weight.register_hook(lambda grad: grad * 2)
    reference.blocks[0].up.weight.register_hook(lambda grad: grad * 2)
    model.idle.weight.register_hook(lambda grad: grad * 2)
    model.scale.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.item()))

    def two_forwards(model, tokens):
        return loss_of(model, tokens) * loss_of(model, tokens, tower=True)

    for _ in range(2):  # without zero_grad
        two_forwards(model, tokens_of(rank)).backward()
        mean_backward(reference, ranks, two_forwards)
    assert_alike(model, reference)
    assert len(seen) == 2 and seen[1] == pytest.approx(reference.scale.grad.item())
    (found,) = torch.autograd.grad(loss_of(model, tokens_of(rank)), model.embedding.weight)
    assert_alike(model, reference)
    kept, before = model.offsets.grad, whole(model.offsets.grad).clone()
    for each in (model, reference):
        each.zero_grad()
    loss = loss_of(model, tokens_of(rank))
    loss.backward(inputs=[model.offsets], retain_graph=True)
    assert [x.grad is not None for x in model.parameters()].count(True) == 1
    model.zero_grad()
    loss.backward()
    mean_backward(reference, ranks)
    assert_alike(model, reference)
    torch.testing.assert_close(whole(found), reference.embedding.weight.grad)
    assert torch.equal(whole(kept), before)


@on_ranks(2)
def test_a_gradient_penalty_and_two_modules(group):
    (first, first_reference), (second, second_reference) = pair(Block), pair(Block)
    sharded(group, first), sharded(group, second)

    def loss(a, b, rank):
        x = torch.linspace(-1, rank, 8, dtype=torch.float64).requires_grad_()
        (slope,) = torch.autograd.grad(b(a(x)).sum(), x, create_graph=True)
        return slope.square().sum()

    loss(first, second, group.rank()).backward()
    (sum(loss(first_reference, second_reference, r) for r in range(2)) / 2).backward()
    for ours, theirs in ((first, first_reference), (second, second_reference)):
        assert_alike(ours, theirs)
    with pytest.raises(RuntimeError, match="cannot be differentiated again"):
        y = first(torch.ones(8, dtype=torch.float64)).sum()
        torch.autograd.grad(y, first.up.weight, create_graph=True)
    assert first(torch.ones(8, dtype=torch.float64)).shape == (8,)


@pytest.mark.internals
@pytest.mark.parametrize("way", ["param_dtype", "autocast"])
@on_ranks(2, transports=["shm", "c10d"])
def test_mixed_precision_and_no_more_than_two_layers_whole(group, way):
    def make():
        return nn.Sequential(*[Block() for _ in range(6)], nn.BatchNorm1d(8))

    model, reference = pair(make, torch.float32)
    sharded(group, model, param_dtype=torch.bfloat16 if way == "param_dtype" else None)
    copies, alive = [], []

    def note(module, *_):
        assert module.weight.dtype == torch.bfloat16
        copies.append(weakref.ref(module.weight.untyped_storage()))
        alive.append(sum(each() is not None for each in copies))

    for block in model[:6]:
        block.up.register_forward_hook(note)
    inputs = [torch.randn(4 + r, 8, generator=torch.manual_seed(r)) for r in range(2)]
    with torch.autocast("cpu", enabled=way == "autocast"):
        y = model(inputs[group.rank()])
    assert max(alive) == 1 and not any(each() is not None for each in copies)
    y.float().sin().sum().backward()
    (sum(reference(x).sin().sum() for x in inputs) / 2).backward()
    for x, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert x.grad.dtype == torch.float32
        assert (whole(x.grad) - theirs.grad).norm() < 0.1 * theirs.grad.norm() + 0.05
    means = comm.all_gather_list(model[6].running_mean, group=group)
    assert not torch.equal(*means)
    assert torch.equal(anyshard.full_state_dict(model)["6.running_mean"], means[group.rank()])
    with pytest.raises(MismatchError, match="no buffer"):
        anyshard.full_state_dict({**model.state_dict(), "no buffer": means[group.rank()]})


@on_ranks(2)
def test_a_recomputed_layer_gets_its_inputs_as_they_were(group):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(8)

        def forward(self, x):
            return checkpoint(self.norm, x.float() * 1.001, use_reentrant=False)

    model = sharded(group, Wide(), param_dtype=torch.bfloat16)
    dtypes = []
    model.norm.forward = lambda x: dtypes.append(x.dtype) or (x * model.norm.weight).sin()
    model(torch.ones(8)).sum().backward()
    assert dtypes == [torch.float32] * 2


def _from_meta(group):
    with torch.device("meta"):
        model = Reader() if group.size() != 4 else Net()
    sharded(group, model)
    with pytest.raises(RuntimeError, match="to_empty"):
        model(tokens_of(0))
    model.to_empty(device=device())
    torch.manual_seed(dist.get_rank())
    for x in model.parameters():
        nn.init.normal_(x, std=0.3)
    state = model.state_dict()
    reference = type(model)()
    reference.load_state_dict(anyshard.full_state_dict(model))
    initial = copy.deepcopy(reference.state_dict())
    train(group, model, reference, lambda x: torch.optim.SGD(x, 0.1), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(anyshard.full_state_dict(state), dict(reference.state_dict()))
    return initial


@pytest.mark.ranks
def test_from_the_meta_device_with_the_same_values_on_any_ranks():
    torch.testing.assert_close(*(run(_from_meta, n, "shm")[0] for n in (2, 5)), rtol=0, atol=0)
    run(_from_meta, 4, "c10d")


def _resumed(group, folder, step):
    model, reference = pair()
    sharded(group, model, shares=range(1, place(group)[1] + 1))
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01) for each in (model, reference)]

    def take_step(model, optimizer):
        model.zero_grad()
        loss_of(model, tokens_of(0), tower=True).backward()
        for x in model.idle.parameters():
            x.grad = torch.zeros_like(x)
        optimizer.step()

    for _ in range(step):
        take_step(reference, optimizers[1])
    if step > 1:
        state = dict(zip("mo", get_state_dict(model, optimizers[0]), strict=True))
        dcp.load(state, checkpoint_id=folder / str(step - 1), process_group=group)
        set_state_dict(
            model, optimizers[0], model_state_dict=state["m"], optim_state_dict=state["o"]
        )
    take_step(model, optimizers[0])
    assert_alike(model, reference)
    state = dict(zip("mo", get_state_dict(model, optimizers[0]), strict=True))
    dcp.save(state, checkpoint_id=folder / str(step), process_group=group)


@pytest.mark.ranks
def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    for step, ranks in enumerate((3, 4, 2), 1):
        run(_resumed, ranks, "shm", folder=tmp_path, step=step)


@pytest.mark.internals
@on_ranks(2)
def test_habits_from_fsdp2_and_ddp(group):
    model, reference = pair()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for block in model.blocks:
        sharded(group, block)
    sharded(group, model)
    assert optimizer.param_groups[0]["params"][0] is model.scale
    train(group, model, reference, steps=1)
    # A new layer, another dtype, and a copy.
    for each, seed in ((model, group.rank()), (reference, 0)):
        torch.manual_seed(seed)
        each.blocks.append(Block().double())
    train(group, model, reference, steps=1)
    average, kept = copy.deepcopy(model), copy.deepcopy(reference)
    train(group, model.float(), reference.float(), lambda x: torch.optim.SGD(x, 0.1), 1)
    tokens = tokens_of(group.rank())
    with torch.inference_mode():
        torch.testing.assert_close(average(tokens), kept(tokens))
    part, x = copy.deepcopy(average.tower), torch.randn(3, 8, dtype=torch.float64)
    torch.testing.assert_close(part(x), kept.tower(x))
    torch.testing.assert_close(average.blocks[0](x), kept.blocks[0](x))
    # Weights are swapped for an evaluation, and back.
    old = [x.data for x in model.parameters()]
    for x in model.parameters():
        x.data = x.data * 0
    assert not model(tokens).any()
    for x, values in zip(model.parameters(), old, strict=True):
        x.data = values
    torch.testing.assert_close(model(tokens), reference(tokens))
    # One rank frees a module earlier than the other.
    if group.rank():
        del average
        gc.collect()
    torch.testing.assert_close(model(tokens), reference(tokens))
    gone = weakref.ref(part.up.weight)
    del part
    gc.collect()
    assert gone() is None


@pytest.mark.internals
@on_ranks(4, transports=["shm"])
def test_meshes_as_fsdp2_takes_them(group):
    mesh = dist.DeviceMesh.from_group(
        mesh_of(group).get_all_groups(), "cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp")
    )
    for given in ((mesh["dp"],), (mesh, "dp")):
        model, reference = pair()
        anyshard.shard_module(model, mesh["tp"], {k: [p] for k, p in PLAN.items()})
        train(group, anyshard.fully_shard(model, *given), reference, steps=1)
    model, reference = pair()  # replicas, each with its own batches
    anyshard.fully_shard(model, mesh, 1)
    loss_of(model, tokens_of(group.rank()), tower=group.rank() == 3).backward()
    (sum(loss_of(reference, tokens_of(r), tower=r == 3) for r in range(4)) / 4).backward()
    assert_alike(model, reference)
    model, reference = pair()
    plan = {k: [Replicate(), p] for k, p in PLAN.items()}
    anyshard.shard_module(model, mesh, plan, outputs={"blocks.*.down": [Replicate(), Replicate()]})
    train(group, anyshard.fully_shard(model, mesh), reference, steps=1)


@on_ranks(3)
def test_a_plain_backward_may_skip_a_tower_under_reentrant_checkpointing(group):
    model, reference = pair()
    model.reentrant, model.offsets.requires_grad = True, False
    reference.offsets.requires_grad = False
    loss_of(sharded(group, model), tokens_of(group.rank()), tower=group.rank() == 1).backward()
    (sum(loss_of(reference, tokens_of(r), tower=r == 1) for r in range(3)) / 3).backward()
    assert_alike(model, reference)


@on_ranks(4)
def test_a_write_to_a_tensor_parallel_weight_within_forward_raises(group):
    model = sharded(group, pair()[0])
    model.tower.up.register_forward_pre_hook(lambda up, _: [up.weight.data.mul_(1), None][1])
    with pytest.raises(RuntimeError, match="written to within"):
        model(tokens_of(0), tower=True)


@on_ranks(2)
def test_what_would_be_lost_or_wrong_raises(group):
    model, reference = pair()
    sharded(group, model)
    tokens = tokens_of(group.rank())
    loss = loss_of(model, tokens)
    with torch.no_grad():
        model.blocks[1].up.weight.add_(0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for write in (lambda x: x.data.mul_(1), lambda x: setattr(x, "data", x * 1)):
        hook = model.tower.up.register_forward_pre_hook(lambda up, _: [write(up.weight), None][1])  # noqa: B023
        with pytest.raises(RuntimeError, match=r"(written|assigned) to within"), torch.no_grad():
            model(tokens, tower=True)
        hook.remove()
    with pytest.raises((IndexError, MismatchError), match="out of range"):
        model(tokens + 100 * group.rank())
    train(group, model, reference, steps=1)
    with torch.no_grad():
        model.offsets.mul_(1 + group.rank())
    with pytest.raises(MismatchError, match="mul_"):
        model(tokens)


@on_ranks(2, transports=["shm"])
def test_bad_arguments_raise_on_every_rank(group):
    mesh, model = mesh_of(group), Block()
    for options, message in [
        ({"shares": (1, 2, 3)}, "3 shares for 2 ranks"),
        ({"shares": (1, 1 + group.rank())}, "shares"),
        ({"mesh_dim": group.rank()}, "mesh_dim is 1"),
        ({"param_dtype": torch.int8}, "floating dtype"),
    ]:
        with pytest.raises((ValueError, TypeError, MismatchError), match=message):
            anyshard.fully_shard(model, mesh, **options)
    with pytest.raises(ValueError, match="lazy"):
        anyshard.fully_shard(nn.LazyLinear(3), mesh)
    with pytest.raises(ValueError, match="a mesh dimension each"):
        anyshard.fully_shard(anyshard.shard_module(Block(), mesh, {"up.weight": [Shard(0)]}), mesh)
    with pytest.raises(ValueError, match="already"):
        anyshard.fully_shard(anyshard.fully_shard(model, mesh), mesh)
    with pytest.raises(MismatchError):
        anyshard.fully_shard(nn.Linear(3, 3 + group.rank()), mesh)
