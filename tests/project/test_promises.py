"""Programs and files from a release keep working. tests/released/ was written by those releases."""

import inspect
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import anyshard
import jobs
from anyshard import Shard
from anyshard._pictures import cli
from pool import mesh_of, on_ranks
from released import signatures, write_files

pytestmark = pytest.mark.internals
RELEASED = Path(signatures.__file__).parent
FULL = torch.arange(24.0).view(4, 6)
each_format = pytest.mark.parametrize("folder", [RELEASED / "v1"], ids=lambda path: path.name)


def breaks(old, new):
    """The released parameters that a call can no longer pass as it did, and new required ones."""
    now, found = list(new.parameters.values()), []
    for at, was in enumerate(old.parameters.values()):
        kept = new.parameters.get(was.name)
        same_default = kept and was.default in (was.empty, kept.default)
        same_place = kept and (kept.kind, now.index(kept)) == (was.kind, at)
        if not (same_default and (same_place or was.kind == was.KEYWORD_ONLY)):
            found.append(was.name)
    required = (p for p in now if p.default is p.empty and "VAR" not in p.kind.name)
    return found + [p.name for p in required if p.name not in old.parameters]


def parsed(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None"))


def test_what_counts_as_a_break():
    old = parsed("(x, dim=0, *, group=None)")
    assert not breaks(old, parsed("(x, dim=0, group=None, *, more=1)"))
    assert breaks(old, parsed("(x, more, dim=0, *, group=1)")) == ["dim", "group", "more"]
    assert breaks(old, parsed("(input, *, dim=0)")) == ["x", "dim", "group", "input"]


def test_released_signatures():
    objects = signatures.public_objects()
    for line in (RELEASED / "signatures.txt").read_text().splitlines():
        name, rest = re.fullmatch(r"([\w.]+)(.*)", line).groups()
        now = signatures.signature_of(objects[name])
        if rest.startswith("("):
            assert not breaks(parsed(rest), parsed(now)), name
        else:
            assert set(re.findall(r"\w+", rest)) <= set(re.findall(r"\w+", now)), name


def test_released_flags(monkeypatch, tmp_path):
    show = "show --shape 4,2 --mesh 2 --placements Shard(0) --view 8 --output".split()
    monkeypatch.setattr(sys, "argv", ["anyshard", *show, str(tmp_path / "layout.txt")])
    cli.main()
    assert "Viewed as (8,)" in (tmp_path / "layout.txt").read_text()


@each_format
def test_pickled_placements_and_layouts(folder):
    placements, layouts = pickle.loads((folder / "values.pickle").read_bytes())
    assert (placements, layouts) == write_files.values()
    assert repr(placements[1]) == "Shard(-1, (3, 0, 1), repeat=2)"
    assert [layout.local_shape(2) for layout in layouts] == [(5, 2), (3, 4)]


@each_format
def test_pieces_from_torch_save(folder):
    def body(rank):
        state = torch.load(folder / f"piece-{rank}.pt")  # it makes its own mesh
        expected = write_files.tensors(dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)))
        assert list(state) == list(expected)
        for name, x in state.items():
            assert x.sharding == expected[name].sharding and x.tolist() == FULL.tolist()
            assert torch.equal(x, expected[name])
        assert isinstance(state["even"], torch.nn.Parameter) and state["even"].requires_grad
        return state["even"].note

    assert jobs.run(body, 2) == ["a user's attribute"] * 2


@each_format
@on_ranks(3, transports=["shm"])
def test_a_distributed_checkpoint(group, folder):
    names = "even", "repeated", "one rank empty", "replicated"
    state = {name: anyshard.distribute(FULL * 0, mesh_of(group), [Shard(1)]) for name in names}
    dcp.load(state, checkpoint_id=folder / "checkpoint", process_group=group)
    assert [x.tolist() for x in state.values()] == [FULL.tolist()] * 4
