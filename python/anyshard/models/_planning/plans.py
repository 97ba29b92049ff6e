"""Deals the units of each family to the ranks, and writes the result as a model's plan."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from anyshard._layouts.placements import Shard, check_one_share_each, integer, read_shares
from anyshard.models import _private
from anyshard.models._planning.families import Family, families_in
from anyshard.models._planning.tracing import traces_of
from anyshard.models._quantized.layers import packed_weights
from anyshard.models._quantized.quantizing import Quantization

Plan = dict[str, list[Shard]]
MOST_RANKS = 4096  # along the one mesh dimension that cuts a model
_LARGEST_SHARE = 1e300  # so that their sum is a float


def class_for(config: Any) -> Any:
    """The model class that saved this configuration."""
    for name in config.architectures or []:
        if hasattr(transformers, name):
            return getattr(transformers, name)
        for auto, target in getattr(config, "auto_map", {}).items():
            if target.endswith(f".{name}"):
                return getattr(transformers, auto)
    if config.architectures:
        raise ValueError(
            f"transformers {transformers.__version__} has no {config.architectures[0]}, which the "
            "configuration names. Give a model_class."
        )
    for auto in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in auto:
            return auto[type(config)]
    raise ValueError("the configuration names no architectures. Give a model_class.")


def on_meta(config: Any, quantization_config: Any = None) -> Any:
    """With a mark on each weight that `load` would pack."""
    quantization = Quantization(config, quantization_config)
    with torch.device("meta"):
        model = _private.built(class_for(config), config)
    quantization.mark_expected(model)
    return model


def fractions_of(shares: Iterable[float] | None, ranks: int) -> list[float]:
    given = (1,) * ranks if shares is None else read_shares(shares)
    check_one_share_each(given, ranks)
    if max(given) > _LARGEST_SHARE:
        raise ValueError(f"the limit of a share is {_LARGEST_SHARE}. Only their ratios count.")
    total = sum(given)
    return [share / total for share in given]


def plan_for(
    model_or_config: Any, world_size: int, *, shares: Iterable[float] | None = None,
    example_inputs: Any = None,
) -> Plan:  # fmt: skip
    """The plan that `load` and `shard` use, as `shard_module` takes it. It needs no ranks."""
    if integer(world_size, "world_size", 1) > MOST_RANKS:
        raise ValueError(f"world_size is {world_size}, and the limit of a plan is {MOST_RANKS}")
    fractions = fractions_of(shares, world_size)
    if isinstance(model_or_config, transformers.PreTrainedConfig):
        model_or_config = on_meta(model_or_config)
    elif isinstance(model_or_config, nn.Module) and packed_weights(model_or_config):
        raise ValueError("this model is quantized already. Give its configuration.")
    if not isinstance(model := model_or_config, nn.Module):
        raise TypeError(f"expected a model or its configuration, not {type(model).__name__}")
    dealer, cuts = _Dealer(fractions), {}
    # Deal the families with few units first, so that later ones can even out their remainders.
    for family in sorted(
        _chosen(model, fractions, example_inputs), key=lambda family: len(family.costs)
    ):
        owners = dealer.owners(family.costs)
        for weight, dim, units in family.members:
            cuts[weight] = _as_shard(dim, owners[units], units, world_size)
    named = model.named_parameters(remove_duplicate=False)
    return {name: [cuts[weight]] for name, weight in named if weight in cuts}


def _chosen(model: nn.Module, fractions: Sequence[float], example_inputs: Any) -> list[Family]:
    """The families to cut. A weight can be cut along only one dimension, so if two families share a
    weight, the larger one is chosen."""
    chosen, taken = [], set[Tensor]()
    for trace in traces_of(model, example_inputs):
        for family in sorted(families_in(trace), key=lambda family: -family.nbytes):
            weights = {member.weight for member in family.members}
            if len(weights) < len(family.members) or not taken.isdisjoint(weights):
                continue
            if all(weight.dim() < 2 for weight in weights):
                continue
            if finer := family.without_keys:
                replicated = family.nbytes - finer.nbytes
                if _busiest(finer, replicated, fractions) < _busiest(family, 0, fractions) * 0.999:
                    family = finer
            if len(family.costs) > 1:
                chosen.append(family)
                taken |= weights
        taken.update(trace.weights)
    return chosen


def _busiest(family: Family, replicated: int, fractions: Sequence[float]) -> float:
    """The load of the busiest rank, relative to its share."""
    dealer = _Dealer(fractions)
    dealer.owners(family.costs)
    pairs = zip(dealer.held, fractions, strict=True)
    return max((held + replicated) / fraction for held, fraction in pairs if fraction)


class _Dealer:
    """Each family is dealt in proportion by itself, since ranks wait for each other after each.

    What does not divide goes to the ranks that are furthest behind. So with 3 key heads on 2 ranks,
    the ranks take turns from layer to layer at holding two.
    """

    def __init__(self, fractions: Sequence[float]) -> None:
        self._fractions, self.held = fractions, [0] * len(fractions)

    def owners(self, costs: Tensor) -> Tensor:
        owners = torch.zeros_like(costs)
        for cost in costs.unique().flip(0).tolist():
            alike = costs == cost
            counts = torch.tensor(self._counts(int(alike.sum()), cost), device="cpu")
            owners[alike] = torch.repeat_interleave(counts)
        return owners

    def _counts(self, units: int, cost: int) -> list[int]:
        # Products are quicker on aligned widths, where that costs a rank under 1/16 of its share.
        least = units * min(filter(None, self._fractions))
        block = next((n for n in (64, 32, 16, 8) if n * 16 <= least), 1)
        quotas = [units // block * fraction for fraction in self._fractions]
        counts = [math.floor(quota + 1e-9) * block for quota in quotas]
        total = sum(self.held) + units * cost
        behind = {
            rank: round(total * fraction) - self.held[rank] - counts[rank] * cost
            for rank, fraction in enumerate(self._fractions)
            if fraction
        }
        rounded_up = {rank for rank in behind if counts[rank] / block < quotas[rank] - 1e-9}
        order = sorted(behind, key=lambda rank: (rank not in rounded_up, -behind[rank]))
        for rank in order[: units // block - sum(counts) // block]:
            counts[rank] += block
        counts[max(behind)] += units % block  # last, so that every boundary is aligned
        self.held = [held + count * cost for held, count in zip(self.held, counts, strict=True)]
        return counts


def _as_shard(dim: int, owners: Tensor, units: Tensor, ranks: int) -> Shard:
    unit = math.gcd(*units.unique_consecutive(return_counts=True)[1].unique().tolist())
    who, lengths = owners.unique_consecutive(return_counts=True)
    sizes: list[int] = []
    for owner, length in zip(who.tolist(), lengths.tolist(), strict=True):
        sizes += [0] * ((owner - len(sizes)) % ranks) + [length // unit]
    sizes += [0] * (-len(sizes) % ranks)
    periods = range(ranks, len(sizes) + 1, ranks)
    period = next(n for n in periods if len(sizes) % n == 0 and sizes[n:] == sizes[:-n])
    return Shard(dim, tuple(sizes[:period]), len(sizes) // period, unit=unit if unit > 1 else None)
