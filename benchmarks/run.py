"""Times anyshard beside its peers. Prints the ratios, and writes them as JSON and as a chart."""

import argparse
import dataclasses
import functools
import json
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch
import torch.distributed as dist

import anyshard
import backend
import chart
import collectives
import compiled
import fully_sharded
import gpu
import growth
import layouts
import llama
import long_inputs
import lookups
import loss
import model
import open_mpi
import post_training
import quantized
import released
import sampling
import serving
import sharded
import shortcuts
import tp_plan
from backend import hosts
from timing import Row


class Suite(NamedTuple):
    parts: list[Callable[[], Iterator[Row]]]
    ranks: int = 2
    threads: int = 1
    environment: Mapping[str, str] = MappingProxyType({})


_WIDER = [collectives.never_slower_than_gloo, loss.beside_dtensor]
_NOTHING_KEPT = {"ANYSHARD_CACHE_MIB": "0", "MALLOC_MMAP_THRESHOLD_": "131072"}
SUITES = {
    "open-mpi": Suite([open_mpi.collectives]),
    "open-mpi-no-cache": Suite([open_mpi.largest], environment={"ANYSHARD_CACHE_MIB": "0"}),
    "backend": Suite([backend.calls, backend.training]),
    "two-hosts": Suite([backend.across_hosts], ranks=4),
    "gloo": Suite([collectives.all_gather]),
    "loss": Suite([loss.cross_entropy]),
    "head": Suite([loss.linear_cross_entropy]),
    "lookups": Suite([lookups.lookups]),
    "sharded": Suite([sharded.extra_costs, sharded.beside_dtensor]),
    "sampling": Suite([sampling.along_the_vocabulary, sampling.kl_div]),
    "llama": Suite([llama.beside_hand_placed]),
    "shortcuts": Suite([shortcuts.each_turned_off]),
    "sft": Suite([post_training.beside_one_process]),
    "released": Suite([released.beside_the_release]),
    "tp-plan": Suite([tp_plan.speed]),
    "tp-plan-memory": Suite([tp_plan.memory], environment={"MALLOC_MMAP_THRESHOLD_": "131072"}),
    "compiled": Suite([compiled.decoding, compiled.beside_dtensor]),
    "quantized": Suite([quantized.decoding, quantized.products]),
    "quantized-avx2": Suite([quantized.products], environment={"ATEN_CPU_CAPABILITY": "avx2"}),
    "serving": Suite([serving.clients]),
    "serving-soak": Suite([serving.soak]),
    "fully-sharded": Suite([fully_sharded.equal_batches]),
    "unequal-work": Suite([fully_sharded.unequal_passes]),
    "slow-rank": Suite([fully_sharded.slow_rank]),
    "fully-sharded-tenfold": Suite([fully_sharded.tenfold]),
    **{
        f"fully-sharded-memory-{ranks}": Suite(
            [fully_sharded.memory], ranks, environment=_NOTHING_KEPT
        )
        for ranks in (2, 4, 8)
    },
    "muon": Suite([fully_sharded.muon]),
    "long-context": Suite([fully_sharded.long_context_time]),
    "long-context-memory": Suite([fully_sharded.long_context_memory], environment=_NOTHING_KEPT),
    "model": Suite([model.beside_dtensor]),
    "space": Suite([long_inputs.resnet_time, long_inputs.interpolation_time]),
    "sequence": Suite([long_inputs.attention_time, long_inputs.documents_time]),
    **{
        f"activations-{ranks}": Suite([long_inputs.memory], ranks, environment=_NOTHING_KEPT)
        for ranks in (2, 4, 8)
    },
    "activations-tenfold": Suite([long_inputs.tenfold_memory], 4, environment=_NOTHING_KEPT),
    "memory": Suite([growth.memory], environment=_NOTHING_KEPT),
    "c10d": Suite(_WIDER, environment={"ANYSHARD_TRANSPORT": "c10d"}),
    "2-threads": Suite([loss.beside_dtensor], ranks=1, threads=2),
    "4-ranks": Suite(_WIDER, ranks=4),
    "8-ranks": Suite(_WIDER, ranks=8),
    "layouts": Suite([layouts.scaling], ranks=1),
    "gpu": Suite([gpu.kernels], ranks=1),
    "gpu-rehearsal": Suite([gpu.rehearsal], ranks=1),
}


def on_rank(suite: Suite) -> list[Row]:
    torch.set_num_threads(suite.threads)
    torch.manual_seed(1 + dist.get_rank())
    return [row for part in suite.parts for row in part()]


def as_launched_rank(name: str, folder: Path) -> None:
    """A rank of a suite that `spawn` cannot start: under mpiexec, or on one of two hosts."""
    if name.startswith("open-mpi"):
        rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{what}"]) for what in ("RANK", "SIZE"))
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    else:
        dist.init_process_group("gloo")
    (folder / str(dist.get_rank())).write_bytes(pickle.dumps(on_rank(SUITES[name])))
    dist.barrier()
    dist.destroy_process_group()


def launched(name: str, launch: Callable[[list[str]], object]) -> list[Row]:
    """`launch` runs the given command as each rank."""
    with tempfile.TemporaryDirectory() as folder:
        launch([sys.executable, __file__, name, "--inside", folder])
        return list(pickle.loads(Path(folder, "0").read_bytes()))


def beside_open_mpi(name: str) -> list[Row]:
    """One launch for each setting. Each work keeps the launch and form where its peer did best."""
    if subprocess.run(["env", *open_mpi.ONLY_LOOPBACK, "true"]).returncode != 0:
        print("skipped: it needs iproute2, and the right to make a network namespace")
        return []
    best: dict[tuple[str, bool], Row] = {}
    for single_copy in (True, False):
        for row in launched(
            name, functools.partial(open_mpi.launch, SUITES[name].ranks, single_copy)
        ):
            key = row.work, row.peer.startswith(open_mpi.PLAIN)
            row.peer += ", single-copy" if single_copy and key[1] else ""
            best[key] = min(best.get(key, row), row, key=lambda row: row.ratio)
    return list(best.values())


def on_two_hosts(name: str) -> list[Row]:
    def launch(command: list[str]) -> None:
        commands = hosts.as_ranks(command, [SUITES[name].ranks // 2] * 2)
        with hosts.two_hosts() as names, hosts.running(names, commands, {}) as running:
            if any(host.wait() for host in running):
                raise RuntimeError("a rank failed")

    try:
        return launched(name, launch)
    except hosts.Unavailable as error:
        print(f"skipped: it {error}")
        return []


def measure(name: str) -> list[Row]:
    if name == "gpu" and not torch.cuda.is_available():
        print("skipped: it needs a GPU")
        return []
    before = dict(os.environ)
    os.environ.update({"ANYSHARD_TRANSPORT": "shm", **SUITES[name].environment})
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    try:
        if name.startswith("open-mpi"):
            return beside_open_mpi(name)
        if name == "two-hosts":
            return on_two_hosts(name)
        if name in ("released", "serving", "serving-soak"):  # they start ranks of their own
            return [row for part in SUITES[name].parts for row in part()]
        return anyshard.spawn(on_rank, SUITES[name].ranks, SUITES[name])[0]
    finally:
        os.environ.clear()
        os.environ.update(before)


def table(rows: list[Row]) -> str:
    """Markdown that also reads in a terminal."""
    lines = [
        ["Work", "anyshard", "Against", "Theirs", "Ratio", "Target"],
        *(row.cells() for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"))
    parser.add_argument("--chart", type=Path, default=Path("build/speed.svg"))
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        as_launched_rank(args.suites[0], args.inside)
        return
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    results = {}
    for name in args.suites or [name for name in SUITES if name != "gpu-rehearsal"]:
        print(f"\n### {name}\n", flush=True)
        if rows := measure(name):
            results[name] = rows
            print(table(rows), flush=True)
    machine = {"torch": torch.__version__, "platform": platform.machine(), "cores": os.cpu_count()}
    suites = {
        name: [dataclasses.asdict(row) | {"ratio": row.ratio} for row in rows]
        for name, rows in results.items()
    }
    for file in (args.json, args.chart):
        file.parent.mkdir(parents=True, exist_ok=True)
    written = {"machine": machine, "suites": suites}
    args.json.write_text(json.dumps(written, indent=1) + "\n")
    chart.draw(written, args.chart)


if __name__ == "__main__":
    main()
