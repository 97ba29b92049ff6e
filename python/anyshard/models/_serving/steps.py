"""What every rank does in continuous batching. The first rank tells the others each batch."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import psutil
import torch
import transformers
from torch import Tensor

from anyshard import _C
from anyshard._errors import MismatchError, PeerError
from anyshard._sharded import ShardedTensor
from anyshard._sharded.core.contexts import holding
from anyshard._sharded.core.mesh import Mesh
from anyshard._torch.modules import is_compiled_in_place
from anyshard.models import _private
from anyshard.models._agreement import together
from anyshard.models._serving import paging
from anyshard.models._serving.paging import Batch, Cache, Pass, Request

NAME, _ATTENTION = "continuous batching", "anyshard_paged"
_LEAST_TOKENS = 16_384  # of a cache on the CPU, unless the requests could not fill them


def context_of(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


class Steps:
    """All ranks make it together."""

    def __init__(self, model: Any, mesh: Mesh, page_size: int) -> None:
        self.model, self.mesh, self.cache = model, mesh, Cache(page_size)
        self._config = model.config.get_text_config()
        transformers.AttentionInterface.register(_ATTENTION, paging.attention)
        self._keeps_logits = _private.takes_logits_to_keep(model)
        try:
            self._probe()
            self._check_positions()
        except ValueError as error:
            raise ValueError(
                f"{type(model).__name__} cannot be batched continuously: {error}. Use generate."
            ) from None

    def _probe(self) -> None:
        """One token shows which key heads each layer has here."""
        kinds = set(getattr(self._config, "layer_types", None) or ())
        for kind in sorted(kinds - {"full_attention", "sliding_attention"}):
            raise ValueError(f"it has layers of the type {kind!a}")
        if not _private.keeps_only_keys_and_values(self.model):
            raise ValueError("it is no decoder whose only state is its keys and values")
        self.run(Batch([Request(0, [0], [0])], [0], []))
        if (found := len(self.cache.layers)) != self._config.num_hidden_layers:
            raise ValueError(f"its {self._config.num_hidden_layers} layers attend {found} times")

    def _check_positions(self) -> None:
        """Some models ignore `position_ids`, or count from another start. Their first layer's keys
        then differ between a request that goes as usual and one that follows another."""
        self.cache.resize(3)
        tokens = [self._config.vocab_size // n for n in (2, 3, 4)]
        self.run(Batch([Request(0, tokens, [0])], [], []), gives_positions=False)
        self.run(Batch([Request(0, tokens[1:], [1]), Request(0, tokens, [2])], [], []))
        usual, _, packed = self.cache.layers[0][0].chunk(3)
        with together(self.mesh, NAME):
            allowed = max(8 * torch.finfo(usual.dtype).eps, 2e-3) * usual.float().norm()
            if (usual - packed).float().norm() > allowed:
                raise ValueError("it does not number its tokens by position_ids, from 0")

    def allocate(self, pages: int | None, most_tokens: int, fraction: float | None) -> int:
        """Gives the cache `pages`, or else as many as are useful and fit every rank's memory."""
        device, size = self.mesh.device, self.cache.page_size
        if pages is None:
            if device.type != "cpu":
                room = torch.accelerator.get_memory_info(device)[0] * (fraction or 0.7)
            else:  # the ranks may share this memory
                room = psutil.virtual_memory().available * (fraction or 0.5) / len(self.mesh.ranks)
                most_tokens = min(most_tokens, max(context_of(self.model) or 0, _LEAST_TOKENS))
            fitting = int(room) // max(self.cache.bytes_per_token * size, 1)
            pages = max(min(fitting, -(-most_tokens // size)), 1)
        pages = min(_C.share(self.mesh.everyone[0], [pages], NAME, f"(pages of {size})"))[0]
        with together(self.mesh, NAME):
            self.cache.resize(pages)
        return pages

    def announce(self, message: Any = None) -> Any:
        """Gives every rank the first rank's message."""
        group, positions = self.mesh.everyone
        if self.mesh.position == 0:
            data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
            _C.broadcast(group, data, positions.index(0), None)
            return message
        return pickle.loads(_C.broadcast(group, None, positions.index(0), None).numpy().data)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """A rank's error reaches those of its copy in the collective that they wait in, and then the
        other copies."""
        copy = self.mesh.groups[-1]
        with together(self.mesh if len(self.mesh.shape) > 1 else None, NAME):
            try:
                yield
            except (MismatchError, PeerError):
                raise
            except Exception as error:
                _C.refuse(copy, error)
            _C.share(copy, [], NAME, "")

    @torch.no_grad()
    def run(self, batch: Batch, *, gives_positions: bool = True) -> Tensor:
        """The logits of the scored requests."""
        device = self.mesh.device
        with self._failing_together(), _private.attending_with(self.model, _ATTENTION):
            if batch.copies:
                self.cache.copy(batch.copies)
            own = Pass(batch, self.cache, device)
            tokens = [token for each in batch.requests for token in each.tokens]
            positions = [x.past + i for x in batch.requests for i in range(len(x.tokens))]
            last = [own.starts[i + 1] - 1 for i in batch.scored] or [0]
            given = torch.tensor(tokens + positions + last, device=device)
            ids, places, kept = given.split([len(tokens), len(tokens), len(last)])
            options = {"logits_to_keep": kept} if self._keeps_logits else {}
            options |= {"position_ids": places[None]} if gives_positions else {}
            call = self.model.forward if is_compiled_in_place(self.model) else self.model
            with holding(paging.current, own):
                logits = call(input_ids=ids[None], use_cache=False, **options).logits[0]
            logits = logits if self._keeps_logits else logits[kept]
            whole: Tensor = logits.full_tensor() if type(logits) is ShardedTensor else logits
            return whole[: len(batch.scored)]
