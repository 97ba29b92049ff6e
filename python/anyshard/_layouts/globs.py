"""Finds the placements that a plan, whose keys are names or globs, gives to each name."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

ByName = Mapping[str, Sequence[Any]]


def matches(plan: ByName, names: Iterable[str], what: str, kind: str) -> dict[str, Sequence[Any]]:
    """A name wins, then the first glob. Errors call the plan `what`, and a name a `kind`."""
    names, found = list(names), {}
    with_part: dict[str, list[str]] = {}
    for name in names:
        for part in set(name.split(".")):
            with_part.setdefault(part, []).append(name)
    for key, placements in plan.items():
        # A name that matches has each literal part of the key, so the rarest part narrows the
        # search. Brackets may hold dots, so only what stands before them counts.
        parts = re.sub(r"\[.*", "*", key).split(".")
        literal = [with_part.get(part, []) for part in parts if not {"*", "?"} & set(part)]
        candidates = min(literal, key=len, default=names)
        hits = [name for name in candidates if name == key or fnmatch.fnmatchcase(name, key)]
        if not hits:
            raise ValueError(f"{key!r} in {what} matches no {kind}. They are like {names[-3:]}")
        for name in hits:
            if name not in found or name == key:
                found[name] = placements
    return found
