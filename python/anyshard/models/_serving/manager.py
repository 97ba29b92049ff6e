"""`transformers`' manager of continuous batching, for a sharded model. All that this file overrides is
private to transformers 5.27.

Its queues, scheduler and accounts of pages run on the first rank alone, on a ledger: a pretended model
whose cache has a few bytes for each token. The real cache and the model are in `Steps`.
"""

import copy
import dataclasses
import operator
import random
import time
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from transformers.generation.continuous_batching import continuous_api
from transformers.generation.continuous_batching.requests import RequestState

from anyshard._sharded.core.mesh import Mesh
from anyshard.models._agreement import on_device_of, together
from anyshard.models._serving.paging import Batch, Request
from anyshard.models._serving.sampling import Sampler
from anyshard.models._serving.steps import NAME, Steps, context_of

# Seconds between messages while idle, so that no rank times out and a lost one shows.
_HEARTBEAT = 1.0
_MOST_UNREAD = 1024  # results that a rank keeps beyond those that it has asked for
_RESERVED_PAGES = 2  # which the ledger keeps for padding
_CPU = torch.device("cpu")


class _Message(NamedTuple):
    batch: Batch | None
    finished: list[Any]  # the results since the last message
    is_last: bool = False


class _Router(continuous_api.OutputRouter):  # type: ignore[misc]
    """Also keeps the finished requests, for the other ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.finished: list[Any] = []

    def deliver(self, output: Any) -> None:
        self.deliver_batch([output])

    def deliver_batch(self, outputs: list[Any]) -> None:
        self.finished += [each for each in outputs if each.is_finished()]
        super().deliver_batch(outputs)


class _Exchange:
    """Stands in for the batch processor's tensors, and only keeps what passes through them."""

    compute_stream = None

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.scheduled: list[Any] = []
        self.tokens: list[int] = []
        self.logprobs: list[float] | None = None

    def prepare_batch_tensors(self, requests_in_batch: list[Any], **_: Any) -> None:
        self.scheduled = requests_in_batch

    def prepare_batch_update(self) -> tuple[list[Any], list[int], list[float] | None]:
        return self.scheduled, self.tokens, self.logprobs


class Manager(continuous_api.ContinuousBatchingManager):  # type: ignore[misc]
    _request_counter: int

    def __init__(self, model: Any, mesh: Mesh, generation: Any, settings: Any, hints: Any) -> None:
        generation = copy.copy(generation or model.generation_config)
        settings = settings or transformers.ContinuousBatchingConfig()
        self._mesh, self._asked, self._copies = mesh, 0, list[tuple[int, int]]()
        with together(mesh, NAME):
            if (generation.num_beams or 1) > 1 or generation.guidance_scale not in (None, 1):
                raise ValueError("continuous batching takes no num_beams or guidance_scale")
        self.steps = Steps(model.eval(), mesh, settings.page_size)
        context = context_of(model) or 2**20
        most = (settings.max_requests_per_batch or 1024) * context
        if hints and hints.num_requests and hints.max_generated_length:
            longest = hints.max_prompt_length + hints.max_generated_length + settings.page_size
            most = min(most, hints.num_requests * longest)
        given = settings.num_blocks or settings.num_sectors
        self._pages = self.steps.allocate(given, most, settings.max_memory_percent)
        self.context = min(context, self._pages * settings.page_size)
        own = dataclasses.replace(
            settings, num_blocks=self._pages, num_sectors=None, block_size=None, cpu_offload_space=0.0,
            max_blocks_per_request=0, use_cuda_graph=False, use_async_batching=False,
            default_compile_level=0, varlen_compile_config=None, decode_compile_config=None,
        )  # fmt: skip
        ledger: Any = SimpleNamespace(
            config=transformers.LlamaConfig(num_hidden_layers=1), device=_CPU, dtype=torch.uint8,
            eval=lambda: ledger, _get_logits_processor=lambda _: transformers.LogitsProcessorList(),
        )  # fmt: skip
        super().__init__(ledger, generation, own, hints)
        self.is_tp_driver, self.output_router = mesh.position == 0, _Router()
        self.logit_processor.check_kwargs = lambda _: None
        self.distributed_helper.set_tp_seed = lambda *_: None
        seed = (
            int(torch.randint(2**62, (), device=_CPU)) if settings.seed is None else settings.seed
        )
        self._seeds, self._announced = random.Random(seed), time.monotonic()

    def switch_to_cb_friendly_attn(self, *_: Any) -> None:
        """Each step switches for itself."""

    def warmup(self) -> None:
        self.warmed_up = True

    def pause(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(
            "a sharded model's manager cannot pause. Stop it, and start again."
        )

    def add_request(
        self, input_ids: Any, request_id: str | None = None, max_new_tokens: int | None = None,
        streaming: bool = False, record_timestamps: bool = False, eos_token_id: Any = None,
        **options: Any,
    ) -> str | None:  # fmt: skip
        """Only the first rank's requests count. A bad one ends as a result with an error."""
        with self._request_lock:
            if request_id is None:
                request_id, self._request_counter = (
                    f"req_{self._request_counter}",
                    self._request_counter + 1,
                )
            self._asked += self.num_return_sequences
        if not self.is_tp_driver:
            return request_id
        generation = self.generation_config
        eos = generation.eos_token_id if eos_token_id is None else eos_token_id
        try:
            count = generation.max_new_tokens if max_new_tokens is None else max_new_tokens
            tokens, count = self._checked(input_ids, count)
            sampler = Sampler(
                self.steps.model, generation, options, tokens, self._seeds.getrandbits(64), eos
            )
        except (ValueError, TypeError) as error:
            for fork in ["", *(f"__child#{i}" for i in range(self.num_return_sequences - 1))]:
                self.output_router.fail_and_deliver(RequestState(request_id + fork, []), error)
            return request_id
        arguments = tokens, request_id, count, streaming, record_timestamps, eos
        return super().add_request(*arguments, sampler=sampler)  # type: ignore[no-any-return]

    def _checked(self, input_ids: Any, count: int | None) -> tuple[list[int], int]:
        tokens = list(map(operator.index, input_ids))
        classes = self.steps.model.config.get_text_config().vocab_size
        if not tokens or min(tokens) < 0 or max(tokens) >= classes:
            raise ValueError(f"a prompt needs at least one token, and each from 0 to {classes - 1}")
        if (room := self.context - len(tokens)) < 1:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and the limit is {self.context} with its answer"
            )
        if count is not None and operator.index(count) < 1:
            raise ValueError(f"max_new_tokens must be positive, not {count}")
        return tokens, min(count or room, room)

    def stop(self, *args: Any, **kwargs: Any) -> None:
        """On the other ranks it waits for the first to stop. It raises what ended the loop."""
        super().stop(*args, **kwargs)
        if error := self.background_thread_status.fatal_error:
            raise error

    def _get_batch_processor(self) -> Any:
        # With 64 bytes for a token's key, the ledger's sectors are its pages.
        meta = {0: [((1, 1, 1, 64), torch.uint8, _CPU)] * 2}
        processor = self._build_cache_and_batch_processor(meta, self.continuous_batching_config)
        processor.inputs_and_outputs = _Exchange()
        (self._allocator,) = processor.cache.cache_allocators.values()
        self._allocator.copy_blocks = lambda *pages: self._copies.extend(zip(*pages, strict=True))
        return processor

    def _announce(self, batch: Batch | None = None, is_last: bool = False) -> None:
        finished = self.output_router.finished
        taken = finished[: len(finished)]  # `add_request` may append meanwhile
        del finished[: len(taken)]
        self.steps.announce(_Message(batch, taken, is_last))
        self._announced = time.monotonic()

    def _run_generation_loop(self, use_inference_mode: bool) -> None:
        status = self.background_thread_status
        try:
            with on_device_of(self._mesh), torch.inference_mode(use_inference_mode):
                if not self.is_tp_driver:
                    return self._follow()
                self._is_out_of_step = False
                super()._run_generation_loop(use_inference_mode)
                if not self._is_out_of_step:
                    self._announce(is_last=True)
        except Exception as error:
            if status.fatal_error is None:
                status.record_fatal_error(error)
        finally:
            status.mark_as_stopped()

    def _follow(self) -> None:
        self.batch_processor = self._get_batch_processor()  # which `stop` expects
        results = self.output_router.output_queue
        while True:
            message = self.steps.announce()
            self.output_router.deliver_batch(message.finished)
            self.output_router.finished.clear()
            while results.qsize() > self._asked + _MOST_UNREAD:
                results.get()
            if message.is_last:
                return
            if message.batch:
                self.steps.run(message.batch)

    def _generation_loop_body(self, batch_processor: Any, bootstrapping: bool) -> bool:
        goes_on: bool = super()._generation_loop_body(batch_processor, bootstrapping)
        is_due = time.monotonic() - self._announced > _HEARTBEAT
        if is_due or (self.output_router.finished and not batch_processor.has_pending_requests()):
            self._announce()
        return goes_on

    def _generation_step(self) -> None:
        exchange = self.batch_processor.inputs_and_outputs
        requests = []
        for state in (each.state for each in exchange.scheduled):
            pages = [n - _RESERVED_PAGES for n in self._allocator.block_table[state.request_id]]
            requests.append(Request(state.position_offset, state.tokens_to_process, pages))
            state.position_offset += len(state.tokens_to_process)
        scored = [i for i, each in enumerate(exchange.scheduled) if each.has_new_token]
        copies = [(a - _RESERVED_PAGES, b - _RESERVED_PAGES) for a, b in self._copies]
        self._copies.clear()
        self._is_out_of_step = True  # if the step fails, it does on all ranks, and they have left
        self._announce(batch := Batch(requests, scored, copies))
        logits = self.steps.run(batch)
        self._is_out_of_step = False
        self._choose(exchange, [exchange.scheduled[i] for i in scored], logits.float())

    def _choose(self, exchange: _Exchange, scored: list[Any], logits: torch.Tensor) -> None:
        best, chosen = logits.max(-1)
        for row, state in enumerate(each.state for each in scored):
            if not (sampler := state.logit_processor_kwargs["sampler"]).is_argmax:
                tokens = state.initial_tokens + state.generated_tokens
                logits[row] = scores = sampler.scores(logits[row], tokens)
                fork = state.request_id.partition("__child#")[2]
                best[row], chosen[row] = scores.max(), sampler.choice(scores, len(tokens), fork)
        kept = best.isfinite()
        for each, is_kept in zip(scored, kept.tolist(), strict=True):
            if not is_kept:
                error = RuntimeError("the model's scores for the next token are not finite")
                self.batch_processor._handle_request_error(error, each.state)
                self.batch_processor.scheduler.finish_request(each.state.request_id)
                exchange.scheduled.remove(each)
        exchange.tokens = chosen[kept].tolist()
        if self.continuous_batching_config.return_logprobs:
            exchange.logprobs = (
                logits[kept].log_softmax(-1).gather(1, chosen[kept, None])[:, 0].tolist()
            )
