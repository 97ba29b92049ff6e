"""What stands in for parts of TRL and sentence-transformers while a Trainer of ours runs."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from anyshard import vocab
from anyshard._sharded import ShardedTensor
from anyshard.models._files.loading import load
from anyshard.models._running import plain, runner_in

_LOGITS = 2**27  # in one chunk, over all ranks. TRL's own tile has as many.


@contextlib.contextmanager
def stand_ins(trainer: Any) -> Iterator[None]:
    """The replacements, each for every module of its package that has imported the name."""
    table: dict[tuple[str, str], Callable[[Any], Any]] = {
        ("trl.trainer.", "create_model_from_path"): functools.partial(_loading_sharded, trainer),
        ("trl.trainer.", "_ChunkedLogProbFunction"): _on_the_pieces,
        # If it saw several ranks, its evaluators would split the texts among them, and its losses
        # would gather their batches.
        ("sentence_transformers.", "is_dist_initialized"): lambda _: lambda: False,
    }
    with contextlib.ExitStack() as stack:
        for (package, name), replacement in table.items():
            for module in [x for key, x in sys.modules.copy().items() if key.startswith(package)]:
                if name in vars(module):
                    stack.enter_context(
                        mock.patch.object(module, name, replacement(vars(module)[name]))
                    )
        yield


def _loading_sharded(trainer: Any, usual: Callable[..., Any]) -> Callable[..., Any]:
    """Makes TRL load a model that is given by name sharded over all ranks, and a reference model
    sharded like the trained one."""

    def create(name: str, architecture: Any = None, **options: Any) -> Any:
        model = getattr(trainer, "model", None)
        runner = runner_in(model) if model is not None else None
        if model is not None and runner is None:
            return usual(name, architecture, **options)
        placing: Any = (
            {"device_mesh": runner.device_mesh, **runner.jobs.arguments} if runner else {}
        )
        loader = functools.partial(load, model_class=architecture, **placing)
        return usual(
            name, types.SimpleNamespace(from_pretrained=loader), **options | {"device_map": None}
        )

    return create


def _on_the_pieces(usual: Any) -> Any:
    """Replaces TRL's chunked head, which walks through the vocabulary in tiles and would gather
    each of them."""

    def apply(
        hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float,
        tile: int, softcap: float | None = None, scale: float = 1.0, outputs: Any = (), *rest: Any,
    ) -> Any:  # fmt: skip
        given = hidden, weight, bias, targets, temperature, tile, softcap, scale, outputs, *rest
        # The remaining arguments are a sampler's support, more tokens to score, and the length
        # before padding. TRL's own code handles those.
        if type(weight) is not ShardedTensor or any(each is not None for each in rest[:2]):
            return plain(usual.apply(*plain(given, gather=False)))
        if len(rest) > 2 and rest[2] is not None:
            weight, bias = weight[: rest[2]], None if bias is None else bias[: rest[2]]
        score = functools.partial(_scores, weight, bias, temperature, softcap, scale, outputs)
        rows = max(1, _LOGITS // len(weight))
        if len(hidden) <= rows:
            return *plain(score(hidden, targets)), None
        chunks = [
            plain(checkpoint(score, *chunk, use_reentrant=False))
            for chunk in zip(hidden.split(rows), targets.split(rows), strict=True)
        ]
        return *(None if xs[0] is None else torch.cat(xs) for xs in zip(*chunks, strict=True)), None

    return types.SimpleNamespace(apply=apply)


def _scores(
    weight: Tensor, bias: Tensor | None, temperature: float, softcap: float | None, scale: float,
    outputs: Any, hidden: Tensor, targets: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """For each row: the target's log-probability, the entropy, the logarithm of the sum of squared
    probabilities, the mean logit, and whether the target is the likeliest token."""
    if not torch.is_autocast_enabled(hidden.device.type):
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    logits = F.linear(hidden, weight, bias)
    logits = logits if scale == 1 else logits.float() * scale
    log_probs, entropy = vocab.log_probs(
        logits, targets, temperature=temperature, softcap=softcap, return_entropy=True
    )
    squares = mean = is_first = None
    with torch.no_grad():
        z = logits  # a temperature changes no order, but a cap can make ties
        if softcap or {"log_sum_sq_probs", "mean_logits"} & set(outputs):
            z = z.float()
            z = (softcap * torch.tanh(z / softcap) if softcap else z) / temperature
        if "log_sum_sq_probs" in outputs:
            squares = (2 * z).logsumexp(-1) - 2 * z.logsumexp(-1)
        if "mean_logits" in outputs:
            mean = z.mean(-1)
        if "is_top1" in outputs:
            is_first = vocab.topk(z, 1)[1][:, 0] == targets
    return log_probs, entropy if "entropy" in outputs else None, squares, mean, is_first
