"""Writes one format version's files. Run it with that version's build, and never edit its output.

python tests/released/write_files.py tests/released/v1
"""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import anyshard
from anyshard import Layout, Partial, Replicate, Shard


def values():
    placements = [Shard(0), Shard(-1, (3, 0, 1), 2), Shard(1, unit=4), Replicate(), Partial("max")]
    layouts = [
        Layout((5, 8), (3,), [placements[1]]),
        Layout((6, 8), (2, 2, 2), [Shard(0, repeat=3), placements[2], placements[4]]),
    ]
    return placements, layouts


def tensors(mesh):
    """On 2 ranks. Each is 0 to 23."""
    full = torch.arange(24.0).view(4, 6)
    kinds = {
        "even": Shard(0),
        "repeated": Shard(1, (1, 2), 2),
        "one rank empty": Shard(0, (0, 4)),
        "replicated": Replicate(),
        "partial": Partial(),
    }
    state = {name: anyshard.distribute(full, mesh, [p]) for name, p in kinds.items()}
    state["even"] = torch.nn.Parameter(state["even"])
    state["even"].note = "a user's attribute"
    return state


def on_rank(folder):
    state = tensors(dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)))
    with anyshard.saving_pieces():
        torch.save(state, folder / f"piece-{dist.get_rank()}.pt")
    del state["partial"]
    dcp.save(state, checkpoint_id=folder / "checkpoint")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    (folder / "values.pickle").write_bytes(pickle.dumps(values()))
    anyshard.spawn(on_rank, 2, folder)
