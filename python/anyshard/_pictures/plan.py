"""python -m anyshard plan."""

import argparse
import functools
import math
import re
from pathlib import Path
from typing import Any

from anyshard._layouts.layout import Layout
from anyshard._layouts.placements import Replicate
from anyshard._pictures.show import write
from anyshard._pictures.subject import Subject, subject_of

# Of the numbers in a configuration, by their names. Planning takes time and memory for each.
_LIMITS = {
    r"(.*_)?(layers?|blocks|depths?)": 4096,
    r"(.*_)?experts": 2**16,
    r"(?!max_|.*chunk|.*window).*(size|dim|heads?|labels|channels)|d_\w+|n_(embd|inner)": 2**24,
}


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the hub, a folder, or a config.json")
    parser.add_argument("--ranks", required=True, type=int)
    parser.add_argument("--shares", type=_numbers, help="one for each rank, as in 2,1,1")
    parser.add_argument("--output", type=Path, help="a .txt, .html, .png, .svg or .pdf file")
    parser.set_defaults(run=functools.partial(_plan, parser))


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!a} is not a list of numbers, as in 2,1,1"
        ) from None


def _plan(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    try:
        import transformers

        from anyshard.models._files.loading import config_of
        from anyshard.models._planning.plans import MOST_RANKS, fractions_of, on_meta, plan_for
        from anyshard.models._quiet import quiet

        if not 1 <= arguments.ranks <= MOST_RANKS:
            raise ValueError(f"--ranks must be from 1 to {MOST_RANKS}, not {arguments.ranks}")
        fractions = fractions_of(arguments.shares, arguments.ranks)
        with quiet():  # the log of `transformers` quotes the configuration as it is
            # A configuration object may already make a list with an entry for each layer.
            _check_sizes(transformers.PreTrainedConfig.get_config_dict(arguments.model)[0])
            model = on_meta(config_of(arguments.model, {}))
            plan = plan_for(model, arguments.ranks, shares=arguments.shares)
        write(_items(model, plan, fractions), arguments.output)
    except Exception as error:  # a model checks its configuration with errors of any class
        parser.error("\n".join(map(_as_text, str(error).split("\n"))))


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


def _as_text(text: str) -> str:
    """With each control character spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _items(model: Any, plan: dict[str, Any], fractions: list[float]) -> list[Subject | str]:
    ranks, weights = len(fractions), dict(model.named_parameters())
    held, kinds = [0] * ranks, dict[str, Layout | None]()
    for name, weight in weights.items():
        layout = Layout(weight.shape, (ranks,), plan.get(name, [Replicate()]))
        kind = _as_text(re.sub(r"\.\d+\.", ".*.", name))
        kinds.setdefault(kind, layout if name in plan else None)
        for rank in range(ranks):
            held[rank] += math.prod(layout.local_shape(rank)) * weight.itemsize
    alike: dict[Layout | None, list[str]] = {}
    for kind, cut in kinds.items():
        alike.setdefault(cut, []).append(kind)
    total = sum(weight.nbytes for weight in weights.values())
    whole = sum(weight.nbytes for name, weight in weights.items() if name not in plan)
    items: list[Subject | str] = [
        f"{type(model).__name__}: {_size(total)} in {model.dtype}, on {ranks} ranks. A picture is of "
        "the first layer. In later ones, the ranks take turns at what does not divide."
    ]
    for cut, names in alike.items():
        items += ["\n".join(names), subject_of(cut)] if cut else []
    items.append("\n".join([f"Replicated, {_size(whole)}:", *alike.get(None, [])]))
    lines = (
        f"rank {rank}: {_size(size)} ({size:,} bytes), {size / total:.1%} for a share of {share:.1%}"
        for rank, (size, share) in enumerate(zip(held, fractions, strict=True))
    )
    return [*items, "\n".join(lines)]
