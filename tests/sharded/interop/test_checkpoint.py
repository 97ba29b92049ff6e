"""torch.distributed.checkpoint between layouts and numbers of ranks, and torch.save."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import tensor as theirs
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.testing import assert_close

import anyshard
import jobs
import pool
from anyshard import Partial, Shard, comm
from layouts import numbered
from pool import GPU, mesh_of, on_ranks
from sharding import both_models, loss_of, placements_for, whole

X = numbered((4, 6)).float()
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.internals
def test_any_layout_loads_into_any_other(tmp_path):
    cuts = [p for p in placements_for(X.shape, 3) if p != Partial()]

    def save(group):
        state = {str(i): anyshard.distribute(X, mesh_of(group), [p]) for i, p in enumerate(cuts)}
        state["empty"] = anyshard.distribute(X[:0], mesh_of(group), [Shard(1)])
        dcp.save(state, checkpoint_id=tmp_path, process_group=group)

    def load(group):
        mesh = mesh_of(group)
        for blank in (
            lambda x: x,
            lambda x: anyshard.distribute(x, mesh, [Shard(1, (1, 2), 2), Shard(0, (4, 0))]),
            lambda x: anyshard.distribute(x.T, mesh, [Shard(0), Shard(0, repeat=3)]).T,
            lambda x: theirs.distribute_tensor(x, mesh, [theirs.Shard(1), theirs.Shard(0)]),
        ):
            state = {str(i): blank(X * 0) for i in range(len(cuts))}
            state["empty"] = anyshard.distribute(X[:0], mesh, [Shard(0), Shard(1)])
            dcp.load(state, checkpoint_id=tmp_path, process_group=group)
            for x in list(state.values())[:-1]:
                assert torch.equal(x.full_tensor() if hasattr(x, "to_local") else x, X)

    pool.run(save, 3, "shm")
    pool.run(load, 4, "shm")


def test_training_resumes_on_another_number_of_ranks(tmp_path):
    def train(model, optimizer):
        for _ in range(2):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()

    def start(group, seed):
        return [
            (m, torch.optim.AdamW(m.parameters(), 0.1)) for m in both_models(mesh_of(group), seed)
        ]

    def save(group):
        ours = start(group, 0)[0]
        train(*ours)
        state = dict(zip("mo", get_state_dict(*ours), strict=True))
        dcp.save(state, checkpoint_id=tmp_path, process_group=group)

    def resume(group):
        reference = start(group, 0)[1]
        train(*reference)
        train(*reference)
        for pair in start(group, 1):  # into ShardedTensors, and into plain ones
            state = dict(zip("mo", get_state_dict(*pair), strict=True))
            dcp.load(state, checkpoint_id=tmp_path, process_group=group)
            set_state_dict(*pair, model_state_dict=state["m"], optim_state_dict=state["o"])
            train(*pair)
            assert_close(whole(list(pair[0].parameters())), list(reference[0].parameters()))

    pool.run(save, 5, "shm")
    pool.run(resume, 2, "c10d")


def test_six_of_eight_ranks_are_empty(tmp_path):
    def save(rank):
        x = anyshard.distribute(
            torch.arange(2.0), dist.init_device_mesh("cpu", (2, 4)), [Shard(0)] * 2
        )
        dcp.save({"x": x}, checkpoint_id=tmp_path)
        return x.to_local().numel()

    assert jobs.run(save, 8) == [1, 0, 0, 0, 1, 0, 0, 0]
    state = {"x": torch.full((2,), 9.0)}
    dcp.load(state, checkpoint_id=tmp_path)
    assert state["x"].tolist() == [0, 1]


@on_ranks(2)
def test_a_pickled_piece_loads_on_its_own_rank_only(group):
    x, file = anyshard.distribute(X, mesh_of(group), [Shard(1, (1, 2), 2)]), io.BytesIO()
    with anyshard.saving_pieces():
        torch.save(torch.nn.Parameter(x), file)
    files = comm.all_gather_list(
        torch.tensor(list(file.getvalue()), dtype=torch.uint8), group=group
    )
    own, other = (
        io.BytesIO(files[rank].numpy().tobytes()) for rank in (group.rank(), 1 - group.rank())
    )
    y = torch.load(own)
    assert isinstance(y, torch.nn.Parameter) and torch.equal(x, y)
    with pytest.raises(RuntimeError, match=f"rank {1 - group.rank()}'s piece"):
        torch.load(other)


@pytest.mark.internals
@pytest.mark.filterwarnings("ignore")
@on_ranks(3, transports=["shm", GPU])
def test_async_save_stores_the_values_at_its_call(group, tmp_path):
    cuts = [p for p in placements_for(X.shape, 3) if p != Partial()]
    for stager in (None, dcp.staging.BlockingAsyncStager()):
        state = {str(i): anyshard.distribute(X, mesh_of(group), [p]) for i, p in enumerate(cuts)}
        state["view"] = anyshard.distribute(X.T, mesh_of(group), [Shard(0)]).T
        where = {"checkpoint_id": tmp_path / str(bool(stager)), "process_group": group}
        saving = dcp.async_save(state, async_stager=stager, **where)
        for x in state.values():
            x.zero_()
        saving.result()
        dcp.load(state, **where)
        assert all(torch.equal(x.full_tensor().cpu(), X) for x in state.values())


@pytest.mark.internals
@on_ranks(3, transports=["shm"])
def test_safetensors_format_takes_one_run_a_rank(group, tmp_path):
    def save(placement):
        state = {"x": anyshard.distribute(X, mesh_of(group), [placement])}
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
        dcp.save(state, storage_writer=writer, process_group=group)

    save(Shard(1, (5, 0, 1)))
    with pytest.raises(dcp.CheckpointException, match="x in 2 runs.*full_state_dict"):
        save(Shard(1, repeat=2))
    state = {"x": X * 0}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)), process_group=group)
    assert torch.equal(state["x"], X)


@pytest.mark.internals
@on_ranks(3, transports=["shm"])
def test_torchs_own_full_state_dict(group):
    model, plain = both_models(mesh_of(group))
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert {type(x) for x in state.values()} == {torch.Tensor}
    assert_close(state, dict(plain.state_dict()))
