"""Chooses each request's next token, on the first rank, with that request's own settings."""

import copy
import math
import random
from typing import Any

import torch
import transformers
from torch import Tensor

from anyshard.models import _private

# What `add_request` takes beside its own arguments. These are as in a GenerationConfig,
_AS_IN_GENERATE = {
    "do_sample": bool, "temperature": float, "top_k": int, "top_p": float, "min_p": float,
    "typical_p": float, "repetition_penalty": float, "no_repeat_ngram_size": int,
    "min_new_tokens": int,
}  # fmt: skip
# and these as in OpenAI's API.
_OWN = {"seed": int, "presence_penalty": float, "frequency_penalty": float, "logit_bias": dict}
_COLDEST = 1e-5  # below this temperature a request is greedy, where its logits might overflow
_CANDIDATES = 1024


class Sampler:
    """A draw depends only on the seed and the position, so other requests cannot change it."""

    def __init__(
        self,
        model: Any,
        config: Any,
        options: dict[str, Any],
        prompt: list[int],
        seed: int,
        eos: Any,
    ) -> None:
        options = {name: x for name, x in options.items() if x is not None}
        for name, x in options.items():
            if (kind := (_AS_IN_GENERATE | _OWN).get(name)) is None:
                raise ValueError(
                    f"a request takes {', '.join(_AS_IN_GENERATE | _OWN)}, not {name!a}"
                )
            if not (
                type(x) in (int, float) and math.isfinite(x) if kind is float else type(x) is kind
            ):
                raise ValueError(f"{name} must be a {kind.__name__}, not {x!a}")
            options[name] = kind(x)
        config = copy.copy(config)
        vars(config).update({name: x for name, x in options.items() if name in _AS_IN_GENERATE})
        if config.temperature is not None and 0 <= config.temperature < _COLDEST:
            config.do_sample = False
        self._seed, self._draws, self._prompt = (
            options.get("seed", seed),
            config.do_sample,
            len(prompt),
        )
        self._penalties = options.get("presence_penalty", 0), options.get("frequency_penalty", 0)
        self._bias: dict[int, float] = options.get("logit_bias", {})
        classes = model.config.get_text_config().vocab_size
        for token, bias in self._bias.items():
            if token not in range(classes) or type(bias) not in (int, float) or math.isnan(bias):
                raise ValueError(
                    f"logit_bias gives numbers to tokens below {classes}, not {token!a}"
                )
        self._processors = _private.logits_processors(model, config, len(prompt), eos)

    def __deepcopy__(self, _: Any) -> "Sampler":
        """The scheduler copies a request that it forks or starts again."""
        return self

    @property
    def is_argmax(self) -> bool:
        return not (self._draws or self._processors or self._bias or any(self._penalties))

    def scores(self, logits: Tensor, tokens: list[int]) -> Tensor:
        """`tokens` are the prompt and what followed it."""
        scores, ids = logits.clone(), torch.tensor(tokens, device=logits.device)
        if self._bias:
            scores[list(self._bias)] += scores.new_tensor(list(self._bias.values()))
        if any(self._penalties):
            new = ids[self._prompt :]
            counts = torch.zeros_like(scores).index_add_(0, new, scores.new_ones(len(new)))
            scores -= self._penalties[0] * counts.clamp(max=1) + self._penalties[1] * counts
        for processor in self._processors:
            nucleus = _nucleus(scores, processor.top_p) if _is_top_p(processor, scores) else None
            scores = processor(ids[None], scores[None])[0] if nucleus is None else nucleus
        return scores

    def choice(self, scores: Tensor, position: int, fork: str) -> Tensor:
        if not self._draws:
            return scores.argmax()
        sums = scores.softmax(0).cumsum(0, dtype=torch.float64)
        draw = random.Random(f"{self._seed} {position} {fork}").random()
        return torch.searchsorted(sums, sums[-1] * draw, right=True)


def _is_top_p(processor: Any, scores: Tensor) -> bool:
    is_large = scores.is_cpu and len(scores) > _CANDIDATES
    return type(processor) is transformers.TopPLogitsWarper and is_large


def _nucleus(scores: Tensor, mass: float) -> Tensor | None:
    """As TopPLogitsWarper without its sort, if a few tokens have that much of the probability."""
    best, tokens = scores.topk(_CANDIDATES)
    sums = (best - scores.logsumexp(0)).exp().cumsum(0)
    if not sums[-1] >= mass:
        return None
    count = int(torch.searchsorted(sums, mass)) + 1
    return torch.full_like(scores, -torch.inf).index_copy_(0, tokens[:count], best[:count])
