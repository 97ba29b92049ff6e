"""The ranks along a fully sharded mesh dimension, and all the modules that they share.

A rank must be able to serve any weight that another asks for, so the ranks number those alike. Users
may change a module at any time, as by adding an adapter or by `to`. So each session looks first.
"""

import dataclasses
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _C
from anyshard._errors import MismatchError
from anyshard._fully_sharded.layers import layers_of
from anyshard._fully_sharded.weights import (
    Layer,
    Settings,
    Weight,
    cut_all,
    facts_of,
    is_cut_already,
)
from anyshard._sharded.core import origins
from anyshard._torch.modules import CALL, modules_of, own_parameters, parameters_of
from anyshard._torch.tensors import as_pieces

ROOT, PLACE = "_anyshard_root", "_anyshard_place"  # attributes of modules
MARKS = ROOT, PLACE, CALL


@dataclasses.dataclass(eq=False)
class Place:
    """What each module that has fully sharded weights, or has a part that does, keeps."""

    settings: Settings
    casts_inputs: bool = False
    is_layer: bool = False
    is_in_layer: bool = False  # or is one
    # So the root lives as long as any part, and not until each rank's next garbage collection.
    root: "Root | None" = None

    def __deepcopy__(self, _: Any) -> "Place":
        return dataclasses.replace(self, root=None)


def place_of(module: nn.Module) -> Place | None:
    return vars(module).get(PLACE)


def settings_in(module: nn.Module) -> Settings | None:
    """Those of its outermost part that is fully sharded."""
    return next((place.settings for place in map(place_of, modules_of(module)) if place), None)


class Root:
    """An outermost fully sharded module. It owns its weights, so they are freed with it."""

    def __init__(self, module: nn.Module, settings: Settings, key: int | None = None) -> None:
        self.module, self.settings, self.team = module, settings, team_of(settings)
        self.key = next(self.team.keys) if key is None else key
        self.weights: list[Weight] = []
        self.modules: set[int] = set()
        # For each module, the weights that compiled code within its call was seen to read.
        self.read_by: dict[int, list[Weight]] = {}
        self.order: dict[tuple[int, ...], int] = {}
        self.signature: object = None
        self._copies = itertools.count()
        self.team.roots[self.key] = self
        origins.with_own_buffers[module] = settings.mesh, settings.mesh_dim

    def __deepcopy__(self, memo: dict[int, Any]) -> "Root":
        """Its key follows from this one's, so a copy that one rank makes alone disturbs no other."""
        key = zlib.crc32(f"{self.key} {next(self._copies)}".encode()) + 2**32
        return Root(memo[id(self.module)], self.settings, key)

    def compare_writes(self, caller: str) -> None:
        """Raises if the ranks have not written to the weights alike, as by other learning rates."""
        mesh = self.settings.mesh
        own = [origins.of(x.param) for x in self.weights if x.spec.mesh is mesh]
        dims = mesh.native.dims & 1 << self.settings.mesh_dim
        origins.compare(origins.new(mesh).joined(own), mesh, dims, caller)

    def current_signature(self) -> object:
        modules = modules_of(self.module)
        with as_pieces():
            weights = [(facts_of(x), x.requires_grad) for x in parameters_of(modules)]
        return list(map(id, modules)), weights


class Team:
    # Makes a module see its weights whole. forward.py sets it.
    prepare: Callable[[nn.Module], None]

    def __init__(self, group: _C.Group) -> None:
        self.group, self.keys = group, itertools.count()
        self.roots = weakref.WeakValueDictionary[int, Root]()
        self.session: Any = None
        self.steps = 0  # how many sessions there have been
        self.sink: Any = None  # see gradients.py
        self.is_paused = False  # while this rank alone has whole weights in its modules
        self.dealer: Any = None  # splits the batch of each outermost call, within the Trainer
        self._numbered: list[int] = []

    def meet(self, caller: str) -> tuple[list[Root], bool]:
        """Gives the roots that all ranks have, up to date, and whether any rank wants to be
        deterministic. A rank may still have a root that the others have freed."""
        own = dict(self.roots)
        changed = [key for key, root in own.items() if root.signature != root.current_signature()]
        facts = (
            len(own), zlib.crc32(str(sorted(own)).encode()),
            bool(changed) or sorted(own) != self._numbered,
            torch.are_deterministic_algorithms_enabled(), self.steps,
        )  # fmt: skip
        try:
            rows = _C.share(self.group, facts, caller, "")
        except MismatchError as error:
            error.add_note("For different numbers of passes on the ranks, use anyshard.accumulate.")
            raise
        counts, digests, changes, wishes, steps = zip(*rows, strict=True)
        self.steps, keys = max(steps) + 1, sorted(own)
        if len(set(digests)) > 1:
            rows = _C.share(self.group, keys + [-1] * (max(counts) - len(keys)), caller, "")
            keys = [key for key in keys if all(key in row for row in rows)]
        roots = [own[key] for key in keys]
        if any(changes):
            self.number(roots)
            described = [
                (x.spec.shape, x.spec.layout, x.seen_dtype, x.param.requires_grad, x.layer.number)
                for root in roots
                for x in root.weights
            ]
            digest, self._numbered = zlib.crc32(repr(described).encode()), []
            _C.share(self.group, [], caller, f"(weights with checksum {digest:08x})")
            self._numbered = keys
        return roots, any(wishes)

    def number(self, roots: list[Root]) -> None:
        """Cuts new parameters, and groups all into layers."""
        known = {x.facts: x for root in roots for x in root.weights}
        found: dict[int, Weight] = {}
        numbers, self._numbered = itertools.count(), []
        for root in roots:
            if root.signature != root.current_signature():
                root.order, root.read_by = {}, {}
            _gather_weights(root, known, found, numbers)
            root.signature = root.current_signature()


_teams: dict[int, Team] = {}  # kept, so that all ranks go on giving out the same keys


def team_of(settings: Settings) -> Team:
    group = settings.group
    return _teams.get(id(group)) or _teams.setdefault(id(group), Team(group))


@dataclasses.dataclass
class _Entry:
    """One attribute of one module that is a parameter."""

    name: str
    module: nn.Module
    attribute: str
    param: Tensor
    settings: Settings
    layer: nn.Module | None


def _entries(root: Root) -> list[_Entry]:
    """Lists them, and gives each module on the way its `Place`."""
    layers, entries = set(map(id, layers_of(root.module))), list[_Entry]()

    def visit(module: nn.Module, path: str, settings: Settings, layer: nn.Module | None) -> None:
        place, count = place_of(module), len(entries)
        if id(module) in root.modules or (place and place.settings.group is not root.team.group):
            return
        root.modules.add(id(module))
        settings = place.settings if place else settings
        layer = module if id(module) in layers else layer
        for name, x in own_parameters(module):
            entries.append(_Entry(path + name, module, name, x, settings, layer))
        for name, child in module.named_children():
            visit(child, f"{path}{name}.", settings, layer)
        if place or len(entries) > count:
            place = vars(module).setdefault(PLACE, Place(settings))
            place.is_layer, place.is_in_layer = layer is module, layer is not None
            place.root = root
            Team.prepare(module)

    root.modules = set()
    visit(root.module, "", root.settings, None)
    return entries


def _gather_weights(
    root: Root, known: dict[Any, Weight], found: dict[int, Weight], numbers: Iterator[int]
) -> None:
    entries = _entries(root)
    firsts = {id(x.param): x for x in reversed(entries) if id(x.param) not in found}
    new = [
        x
        for x in entries
        if firsts.get(id(x.param)) is x
        and facts_of(x.param) not in known
        and not is_cut_already(x.param, x.settings)
    ]
    for x in new:
        if not isinstance(x.param, nn.Parameter):
            raise TypeError(
                f"{x.name} has been replaced by a tensor that is no parameter, as functional_call "
                "does. A fully sharded module takes only parameters."
            )
    for settings in dict.fromkeys(x.settings for x in new):
        cut_all({x.name: x.param for x in new if x.settings is settings}, settings)
    layers: dict[object, Layer] = {}
    root.weights = []
    for x in entries:
        if (weight := found.get(id(x.param))) is None:
            weight = known.get(facts_of(x.param)) or Weight(x.param, x.name, x.module, x.settings)
            key = id(x.param if x.layer is None else x.layer), weight.device
            if key not in layers:
                layers[key] = Layer(next(numbers), len(layers), root.order)
            weight.layer, weight.places, found[id(x.param)] = layers[key], [], weight
            weight.layer.weights.append(weight)
            root.weights.append(weight)
        weight.places.append((x.module, x.attribute))
