"""The Trainer's data parallelism. Every rank has the global batch, and each call of the model deals its
rows to the ranks, and joins their results. So any `compute_loss` gives what it gives in one process.
"""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from anyshard import _C
from anyshard._fully_sharded.team import team_of
from anyshard._fully_sharded.weights import Settings
from anyshard._layouts.placements import Replicate, Shard
from anyshard._sharded import ShardedTensor, from_local
from anyshard._sharded.core.seeds import default_generator
from anyshard._torch.compiler import never_compile
from anyshard.models._files.saving import is_peft

_IGNORED, _COUNT, _ROUTERS = -100, "num_items_in_batch", "output_router_logits"
_BY_TOKEN = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"}
# The endings of the classes whose own loss is a mean over labels or rows, or a sum over _COUNT. True
# where a position is scored by the next one's label.
_SHIFTS_LABELS = {
    "ForCausalLM": True, "LMHeadModel": True, "ForConditionalGeneration": True, "ForMaskedLM": False,
    "ForSequenceClassification": False, "ForTokenClassification": False, "ForMultipleChoice": False,
    "ForImageClassification": False, "ForAudioClassification": False, "ForQuestionAnswering": False,
}  # fmt: skip


def deal(lengths: Sequence[int], shares: Sequence[float]) -> list[list[int]]:
    """The rows of each rank. They cost their number times the longest of them, and the highest cost
    for a share is as low as it can be with like rows kept together. Equal rows stay in order."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])

    def within(limit: float) -> list[list[int]]:
        dealt, start = [], 0
        for share in shares:
            longest = max(lengths[order[start]], 1) if start < len(order) else 1
            dealt.append(order[start : start + math.floor(limit * share / longest + 1e-9)])
            start += len(dealt[-1])
        return dealt

    low, high = 0.0, len(lengths) * max([1, *lengths]) / max(shares)
    for _ in range(50):
        limit = (low + high) / 2
        fits = sum(map(len, within(limit))) == len(lengths)
        low, high = (low, limit) if fits else (limit, high)
    return within(high)


def pretrained_in(module: Any) -> Any:
    module = module.get_base_model() if is_peft(module) else module
    return module if isinstance(module, transformers.PreTrainedModel) else None


def _lengths(inputs: dict[str, Any]) -> list[int] | None:
    """Of each row, without the padding at its end."""
    mask, labels = inputs.get("attention_mask"), inputs.get("labels")
    if not (isinstance(mask, Tensor) and mask.dim() == 2 and mask.numel()):
        return None
    used = mask != 0
    if isinstance(labels, Tensor) and labels.shape == mask.shape:
        used = used | (labels != _IGNORED)
    return (
        (used * torch.arange(1, mask.shape[1] + 1, device=mask.device))
        .amax(1)
        .clamp(min=1)
        .tolist()
    )


def _depends_on(loss: Tensor, leaf: Tensor) -> bool:
    """Looks only at the last operations that made it."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    for node in nodes:  # which grows
        if getattr(node, "variable", None) is leaf:
            return True
        if len(nodes) < 4096:
            nodes += [each for each, _ in node.next_functions if each and each not in nodes]
    return False


class Dealer:
    def __init__(self, settings: Settings, model: nn.Module) -> None:
        self.settings, self._model = settings, model
        self.wants_only_loss = False  # and so the padding may be cut off
        self.divides_by_count: dict[type, bool] = {}
        self.given_up: set[type] = set()

    @contextlib.contextmanager
    def dealing(self, wants_only_loss: bool) -> Iterator[None]:
        team = team_of(self.settings)
        before = team.dealer, self.wants_only_loss
        team.dealer, self.wants_only_loss = self, wants_only_loss
        try:
            yield
        finally:
            team.dealer, self.wants_only_loss = before

    @never_compile
    def whole(self, arguments: Any) -> Any:
        """Results that were joined become plain, where they go into another fully sharded module."""
        given, mesh = _C.tensors_in(arguments), self.settings.mesh
        if not any(type(x) is ShardedTensor and x._spec.mesh is mesh for x in given):
            return arguments
        wholes = [x.full_tensor() if type(x) is ShardedTensor else x for x in given]
        return _C.substituted(arguments, wholes)

    @never_compile
    def share_of(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> "Share | None":
        """None where every rank is to run the whole batch."""
        pretrained = pretrained_in(module)
        kind = type(pretrained or module)
        if kind in self.given_up or not (pretrained or module is self._model):
            return None
        inputs: dict[Any, Any] = dict(enumerate(args)) | kwargs
        batched = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.dim()}
        rows = max(map(len, batched.values()), default=0)
        is_unknown = _COUNT in kwargs and kind not in self.divides_by_count
        if (
            not rows
            or kwargs.get("past_key_values") is not None
            or kwargs.get("use_cache")
            or any(x.requires_grad or type(x) is ShardedTensor for x in batched.values())
            or (is_unknown and not torch.is_grad_enabled())
        ):
            return None
        for name, x in inputs.items():
            is_shared = name == "position_ids" and x is not None and x.shape[:-1] == (1,)
            is_uneven = name in batched and len(x) != rows and not is_shared
            if is_uneven or isinstance(x, list | tuple | dict):
                self.give_up(kind, f"its input {name!a} has no row for each example")
                return None
        if pretrained and kwargs.get(_ROUTERS, getattr(pretrained.config, _ROUTERS, False)):
            self.give_up(kind, "its routers' loss is one of all rows together")
            return None
        return Share(self, kind, pretrained, args, kwargs, rows)

    def give_up(self, kind: type, reason: str) -> None:
        self.given_up.add(kind)
        warnings.warn(
            f"every rank runs the whole batch through {kind.__name__}, since {reason}. That is right, "
            "but no quicker than one rank. With anyshard.accumulate each can take its own batches.",
            stacklevel=2,
        )


def _new_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


class _OwnDraws:
    """Gives each rank's rows their own dropout. At its `end` all ranks have one random state again."""

    def __init__(self, settings: Settings) -> None:
        devices = dict.fromkeys([torch.device("cpu"), settings.mesh.device])
        self._before = {each: each.get_state() for each in map(default_generator, devices)}
        seed = _new_seed() + settings.group.rank
        self._seeded = [each.manual_seed(seed).get_state() for each in self._before]

    def end(self) -> bool:
        """Gives whether anything was drawn."""
        after = [each.get_state() for each in self._before]
        for generator, state in self._before.items():
            generator.set_state(state)
        return not all(map(torch.equal, after, self._seeded))


@dataclasses.dataclass
class Share:
    """This rank's part of one call. A rank without rows runs one, and drops the result."""

    dealer: Dealer
    kind: type
    pretrained: Any
    args: Any
    kwargs: dict[str, Any]
    rows: int

    def __post_init__(self) -> None:
        settings, self._whole = self.dealer.settings, self.kwargs
        is_one_sequence = self.pretrained and not self.pretrained.config.is_encoder_decoder
        given = {name for name, x in self.kwargs.items() if isinstance(x, Tensor) and x.dim()}
        is_text = {"input_ids", "labels"} <= given <= _BY_TOKEN and not self.args
        may_trim = self.dealer.wants_only_loss and is_one_sequence and is_text
        self._lengths = lengths = _lengths(self.kwargs) if may_trim else None
        self._dealt = deal(lengths or [1] * self.rows, settings.shares or [1] * settings.group.size)
        own = self._dealt[settings.group.rank]
        self._own = own or [max(self._dealt, key=len)[-1]]
        self.args = tuple(map(self._taken, self.args))
        self.kwargs = {name: self._taken(x) for name, x in self.kwargs.items()}
        count = self.kwargs.get(_COUNT)
        self._probe = None
        if count is not None and self.kind not in self.dealer.divides_by_count:
            self.kwargs[_COUNT] = self._probe = (
                torch.as_tensor(count).float().clone().requires_grad_()
            )
        self._draws = _OwnDraws(settings)

    def _taken(self, x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.dim()):
            return x
        if self._lengths and x.shape[1:2] == self._whole["attention_mask"].shape[1:]:
            x = x[:, : max(self._lengths[row] for row in self._own)]
        return x[self._own] if len(x) == self.rows else x

    @never_compile
    def join(self, result: Any) -> Any:
        """The result of the whole batch, or NotImplemented if these parts do not give it."""
        has_drawn = self._draws.end()
        is_known = self.kind.__name__.endswith(tuple(_SHIFTS_LABELS)) and isinstance(result, dict)
        loss = result.get("loss") if is_known else None
        is_by_row = _is_by_row(result, len(self._own), loss)
        rows = _C.share(self.dealer.settings.group, [is_by_row, has_drawn], "the Trainer", "")
        if any(row[1] for row in rows):
            _new_seed()  # so that the next call draws anew
        if not all(row[0] for row in rows):
            self.dealer.give_up(self.kind, "it gives a loss or another result of all rows together")
            return NotImplemented
        total = None if loss is None else self._total(loss)
        if self._lengths and total is not None:
            return type(result)(loss=total)
        return _mapped(result, lambda x: total if x is loss else self._joined(x))

    def _as_one_of_many(self, x: Tensor) -> Tensor:
        """A backward takes the mean of the ranks' gradients, and here their sum is needed."""
        if x.requires_grad:
            ranks, x = self.dealer.settings.group.size, x.view_as(x)
            x.register_hook(lambda grad: grad if grad is None else grad * ranks)
        return x

    def _joined(self, x: Any) -> Tensor:
        settings, sizes = self.dealer.settings, tuple(map(len, self._dealt))
        placements: list[Any] = [Replicate()] * len(settings.others)
        if type(x) is ShardedTensor:
            if x._spec.cutting(0) or x._spec.partial:
                x = x.full_tensor()
            else:
                placements, x = list(x.placements), x.to_local(grad="local")
        placements.insert(settings.mesh_dim, Shard(0, sizes))
        own = self._as_one_of_many(x[: sizes[settings.group.rank]])
        return from_local(own, settings.device_mesh, placements)

    def _total(self, loss: Any) -> Tensor:
        group, divides = self.dealer.settings.group, self.dealer.divides_by_count
        loss = loss.full_tensor() if type(loss) is ShardedTensor else loss
        if self._probe is not None and loss.requires_grad:
            divides[self.kind] = _depends_on(loss, self._probe)
        counts, own = self._counts(), self._dealt[group.rank]
        if self._whole.get(_COUNT) is not None and divides.get(self.kind):
            weight = float(bool(own))
        else:
            weight = sum(counts[row] for row in own) / sum(counts) if any(counts) else math.nan
        # A mean over no labels is NaN.
        term = loss * weight if weight else loss.nan_to_num(0, 0, 0) * 0
        return _C.all_reduce(group, self._as_one_of_many(term), "sum", "local", None, False)  # type: ignore[no-any-return]

    def _counts(self) -> list[int]:
        """Each row's weight in the mean."""
        shifted = self._whole.get("shift_labels")
        labels = self._whole.get("labels") if shifted is None else shifted
        if labels is None or labels.is_floating_point():
            return [1] * self.rows
        shifts = any(
            self.kind.__name__.endswith(x) for x in filter(_SHIFTS_LABELS.get, _SHIFTS_LABELS)
        )
        if shifts and shifted is None and not self.pretrained.config.is_encoder_decoder:
            labels = labels[:, 1:]
        return (labels != _IGNORED).reshape(self.rows, -1).sum(1).tolist()  # type: ignore[no-any-return]


def _is_by_row(value: Any, rows: int, loss: Tensor | None) -> bool:
    """CLIP's `logits_per_image` has a row for each example, but also a column."""
    if isinstance(value, Tensor):
        return value is loss or value.shape[:1] == (rows,)
    if isinstance(value, dict):
        is_paired = any(str(key).startswith("logits_per") for key in value)
        return not is_paired and _is_by_row(list(value.values()), rows, loss)
    if isinstance(value, tuple | list):
        return all(_is_by_row(item, rows, loss) for item in value)
    return isinstance(value, transformers.Cache | None)


def _mapped(value: Any, change: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):  # a ModelOutput cannot be made from its items alone
        for key, item in list(value.items()):
            value[key] = _mapped(item, change)
    elif isinstance(value, tuple | list):
        items = [_mapped(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
