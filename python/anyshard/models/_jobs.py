"""`parallel`: the job of each mesh dimension, and the placements that follow from it."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from anyshard._fully_sharded.cuts import Cutter
from anyshard._layouts.layout import Layout
from anyshard._layouts.placements import Placement, Replicate, check_one_share_each, read_shares
from anyshard.models._planning.plans import plan_for

JOBS = "data", "sequence", "tensor"
Parallel = str | Sequence[str] | None
Shares = Iterable[float] | Mapping[str, Iterable[float] | None] | None
MeshPlan = dict[str, list[Placement]]


@dataclasses.dataclass(frozen=True)
class Jobs:
    """A dimension whose name is None has replicas of the weights, and no job."""

    names: tuple[str | None, ...]
    shares: dict[str, tuple[float, ...]]

    def dim_of(self, job: str) -> int | None:
        return self.names.index(job) if job in self.names else None

    @property
    def arguments(self) -> dict[str, Any]:
        """What gives another model the same jobs."""
        return {"parallel": None if None in self.names else self.names, "shares": self.shares}


def names_in(parallel: Parallel) -> tuple[str, ...] | None:
    if parallel is None:
        return None
    if not isinstance(parallel, Sequence):
        raise TypeError(f"parallel must be a job or a tuple of jobs, not {parallel!a}")
    names = (parallel,) if isinstance(parallel, str) else tuple(parallel)
    for name in names:
        if name not in JOBS or names.count(name) > 1:
            raise ValueError(f"parallel takes each of {JOBS} once at most, but is {parallel!a}")
    return names


def read_jobs(parallel: Parallel, shares: Shares, mesh_shape: Sequence[int]) -> Jobs:
    given = names_in(parallel)
    names = (*[None] * (len(mesh_shape) - 1), "tensor") if given is None else given
    if len(names) != len(mesh_shape):
        raise ValueError(
            f"parallel={parallel!a} needs a mesh with one dimension for each job, but its shape is "
            f"{tuple(mesh_shape)}. Make one with torch.distributed.init_device_mesh."
        )
    by_job = {}
    for job, each in (shares if isinstance(shares, Mapping) else {names[-1]: shares}).items():
        if job is None or job not in names:
            raise ValueError(f"there are shares for {job!a}, which is not among the jobs {names}")
        if each is not None:
            by_job[job] = read_shares(each)
            check_one_share_each(by_job[job], mesh_shape[names.index(job)])
    return Jobs(names, by_job)


def tensor_plan(
    model: nn.Module, jobs: Jobs, mesh_shape: Sequence[int], example_inputs: Any = None
) -> MeshPlan:
    if (m := jobs.dim_of("tensor")) is None:
        return {}
    shares = jobs.shares.get("tensor")
    plan = plan_for(model, mesh_shape[m], shares=shares, example_inputs=example_inputs)
    whole = [Replicate()] * len(mesh_shape)
    return {name: [*whole[:m], *cut, *whole[m + 1 :]] for name, cut in plan.items()}


def with_data_cuts(
    plan: MeshPlan, model: nn.Module, jobs: Jobs, mesh_shape: Sequence[int]
) -> MeshPlan:
    """`plan`, with each parameter's fully sharded cut too."""
    if (m := jobs.dim_of("data")) is None:
        return plan
    cutter, placed = Cutter(mesh_shape[m], jobs.shares.get("data")), {}
    for name, x in model.named_parameters():
        layout = Layout(x.shape, mesh_shape, plan.get(name, [Replicate()] * len(mesh_shape)))
        placed[x] = list(cutter.layout_for(layout, m).placements)
    return {name: placed[x] for name, x in model.named_parameters(remove_duplicate=False)}
