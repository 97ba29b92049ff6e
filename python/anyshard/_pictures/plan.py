"""python -m anyshard plan."""

import argparse
import functools
import itertools
import math
import re
from pathlib import Path
from typing import Any

from anyshard._layouts.layout import Layout
from anyshard._layouts.placements import Replicate
from anyshard._pictures.show import write
from anyshard._pictures.subject import Subject, subject_of

_BYTES_TO_TRAIN = 16
# Of the numbers in a configuration, by their names. Planning takes time and memory for each.
_LIMITS = {
    r"(.*_)?(layers?|blocks|depths?)": 4096,
    r"(.*_)?experts": 2**16,
    r"(?!max_|.*chunk|.*window).*(size|dim|heads?|labels|channels)|d_\w+|n_(embd|inner)": 2**24,
}


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the hub, a folder, or a config.json")
    ranks = parser.add_mutually_exclusive_group(required=True)
    ranks.add_argument("--ranks", type=int)
    ranks.add_argument("--mesh", type=_lengths, help="its shape, as in 2,3")
    parser.add_argument("--parallel", help="a job for each mesh dimension, as in data,tensor")
    parser.add_argument(
        "--shares",
        type=numbers,
        help="one for each rank along the last mesh dimension, as in 2,1,1",
    )
    parser.add_argument("--bits", type=int, choices=(4, 8), help="as quantized while it is read")
    parser.add_argument("--output", type=Path, help="a .txt, .html, .png, .svg or .pdf file")
    parser.set_defaults(run=functools.partial(_plan, parser))


def numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!a} is not a list of numbers, as in 2,1,1"
        ) from None


def _lengths(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!a} is not a shape, as in 2,3") from None


def _plan(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    try:
        import transformers

        from anyshard.models._files.loading import config_of
        from anyshard.models._jobs import read_jobs
        from anyshard.models._planning.plans import MOST_RANKS, fractions_of, on_meta
        from anyshard.models._quiet import quiet

        mesh = arguments.mesh or (arguments.ranks,)
        if min(mesh) < 1 or math.prod(mesh) > MOST_RANKS:
            option = "the ranks of --mesh" if arguments.mesh else "--ranks"
            given = ",".join(map(str, mesh))
            raise ValueError(f"{option} must be from 1 to {MOST_RANKS}, not {given}")
        parallel = None if arguments.parallel is None else arguments.parallel.split(",")
        jobs = read_jobs(parallel, arguments.shares, mesh)
        fractions_of(arguments.shares, mesh[-1])  # checks their size
        with quiet():  # the log of `transformers` quotes the configuration as it is
            # A configuration object may already make a list with an entry for each layer.
            _check_sizes(transformers.PreTrainedConfig.get_config_dict(arguments.model)[0])
            model = on_meta(
                config_of(arguments.model, {}), arguments.bits and {"bits": arguments.bits}
            )
            items = _items(model, jobs, mesh)
        write(items, arguments.output)
    except Exception as error:  # a model checks its configuration with errors of any class
        parser.error("\n".join(map(as_text, str(error).split("\n"))))


def _check_sizes(value: Any, key: str = "") -> None:
    if isinstance(value, dict):
        for name, each in value.items():
            _check_sizes(each, name)
    elif isinstance(value, list):
        for each in value:
            _check_sizes(each, key)
    elif isinstance(value, int):
        for pattern, limit in _LIMITS.items():
            if value > limit and re.fullmatch(pattern, key):
                raise ValueError(f"the configuration's {key} is {value}, and the limit is {limit}")


def as_text(text: str) -> str:
    """With each control character spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _held(layouts: dict[Any, Layout], ranks: int, itemsize: int | None = None) -> list[int]:
    """Each rank's bytes. A weight that is packed counts as that, whatever the `itemsize`."""
    from anyshard.models._planning.families import PACKED

    kinds: dict[Any, list[Any]] = {}
    for x, layout in layouts.items():
        packed = vars(x).get(PACKED)
        form = (packed.packing, packed.is_transposed) if packed else itemsize or x.itemsize
        kinds.setdefault((layout, form), []).append(packed)

    def size(shape: Any, form: Any, packed: Any) -> int:
        return int(packed.bytes_in(shape) if packed else math.prod(shape) * form)

    return [
        sum(
            size(x.local_shape(rank), form, alike[0]) * len(alike)
            for (x, form), alike in kinds.items()
        )
        for rank in range(ranks)
    ]


def _pictures(
    model: Any, cuts: dict[str, Any], mesh: tuple[int, ...], m: int
) -> list[Subject | str]:
    """Of the tensor-parallel cuts, which are along the mesh dimension `m`."""
    from anyshard.models._planning.families import bytes_of

    kinds, weights = dict[str, Layout | None](), dict(model.named_parameters())
    for name, weight in weights.items():
        kind = as_text(re.sub(r"\.\d+\.", ".*.", name))
        layout = Layout(weight.shape, mesh[m : m + 1], [cuts[name][m]]) if name in cuts else None
        kinds.setdefault(kind, layout)
    alike: dict[Layout | None, list[str]] = {}
    for kind, cut in kinds.items():
        alike.setdefault(cut, []).append(kind)
    items: list[Subject | str] = []
    for cut, names in alike.items():
        items += ["\n".join(names), subject_of(cut)] if cut else []
    whole = sum(bytes_of(weight) for name, weight in weights.items() if name not in cuts)
    title = "Replicated" if len(mesh) == 1 else f"Replicated along mesh dimension {m}"
    return [*items, "\n".join([f"{title}, {_size(whole)}:", *alike.get(None, [])])]


def _items(model: Any, jobs: Any, mesh: tuple[int, ...]) -> list[Subject | str]:
    from anyshard._fully_sharded.layers import layers_of
    from anyshard.models._jobs import tensor_plan, with_data_cuts
    from anyshard.models._planning.families import PACKED, bytes_of
    from anyshard.models._planning.plans import fractions_of

    fractions = [
        fractions_of(jobs.shares.get(job), n) if job in ("data", "tensor") else [1.0] * n
        for job, n in zip(jobs.names, mesh, strict=True)
    ]
    cuts, weights = tensor_plan(model, jobs, mesh), dict(model.named_parameters())

    def layouts_in(plan: dict[str, Any]) -> dict[Any, Layout]:
        whole = [Replicate()] * len(mesh)
        return {x: Layout(x.shape, mesh, plan.get(name, whole)) for name, x in weights.items()}

    layouts = layouts_in(with_data_cuts(cuts, model, jobs, mesh))
    total, ranks = sum(map(bytes_of, weights.values())), math.prod(mesh)
    held, trained = _held(layouts, ranks), _held(layouts, ranks, _BYTES_TO_TRAIN)
    packed = sum(bytes_of(x) for x in weights.values() if PACKED in vars(x))
    form = f", of which {_size(packed)} are quantized and the rest" * bool(packed)
    items: list[Subject | str] = [
        f"{type(model).__name__}: {_size(total)}{form} in {model.dtype}, on {ranks} ranks."
    ]
    if (m := jobs.dim_of("tensor")) is not None:
        items[0] = (
            f"{items[0]} A picture is of the first layer. In later ones, the ranks take turns at what "
            "does not divide."
        )
        items += _pictures(model, cuts, mesh, m)
    note = (
        f"To train is {_BYTES_TO_TRAIN} bytes a weight: float32, its gradient and AdamW's state, "
        "without activations."
    ) + " Quantized weights are frozen." * bool(packed)
    if (m := jobs.dim_of("data")) is not None:
        seen = layouts_in(cuts)
        largest = max(
            (
                sum(math.prod(seen[x].local_shape(0)) for x in each.parameters())
                for each in layers_of(model)
            ),
            default=0,
        )
        note += (
            f" Every weight is also cut along mesh dimension {m}. The largest layer has {largest:,} "
            "weights on rank 0 while it is whole, and a rank may hold two such layers beside its share."
        )
    shares = map(math.prod, itertools.product(*fractions))
    lines = (
        f"rank {rank}: {_size(size)} ({size:,} bytes), {size / total:.1%} for a share of {share:.1%}, "
        f"and {_size(more)} to train"
        for rank, (size, more, share) in enumerate(zip(held, trained, shares, strict=True))
    )
    return [*items, note, "\n".join(lines)]
