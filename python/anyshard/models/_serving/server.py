"""`transformers`' HTTP server, with the ranks as its engine. All that this file overrides is private to
transformers 5.27."""

import argparse
import asyncio
import contextlib
import contextvars
import queue
import socket
import threading
from multiprocessing.connection import Connection, wait
from typing import Any

import transformers
import uvicorn
from transformers.cli.serving import chat_completion, completion, model_manager, server, utils

from anyshard.models._serving.guard import Guard, error_response
from anyshard.models._serving.stop_words import StopWords, before_first

_BYTES_PER_TOKEN, _LEAST_BYTES = 32, 2**16  # of a body. More would take long only to be refused.
_USUAL_ANSWER = 1024  # tokens
_PASSED_ON = [
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "seed",
]  # fmt: skip
_stop_words = contextvars.ContextVar[list[str]]("stop_words")


class Ranks:
    """The connection to the first rank, as the two queues that `EngineClient` expects. `processes` are
    the ranks, if this process started them."""

    def __init__(self, connection: Connection, processes: list[Any]) -> None:
        self._connection, self._processes = connection, processes

    def put(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` tells
            self._connection.send(message)

    def receive(self) -> Any:
        sentinels = [each.sentinel for each in self._processes]
        if self._connection in wait([self._connection, *sentinels]):
            with contextlib.suppress(EOFError, OSError):
                return self._connection.recv()
        wait(sentinels, 1 if sentinels else 0)
        codes = {
            rank: x.exitcode for rank, x in enumerate(self._processes) if x.exitcode is not None
        }
        # One that was killed is the cause, and the others followed it.
        rank = min(codes, key=codes.__getitem__, default=None)
        ended = (
            "a rank has ended" if rank is None else f"rank {rank} has ended with code {codes[rank]}"
        )
        raise utils.EngineDeadError(ended)


class _Streamer(utils.Detokenizer):  # type: ignore[misc]
    """It is its own queue, and passes on the text before a stop word."""

    def __init__(self, tokenizer: Any, parser: Any, words: list[str]) -> None:
        self.items, self.tokens, self._stops = asyncio.Queue[Any](), list[int](), StopWords(words)
        super().__init__(tokenizer.backend_tokenizer, self, parser)

    def put_token(self, token_id: int) -> None:
        if not self._stops.has_stopped:
            self.tokens.append(token_id)
            super().put_token(token_id)

    def put_nowait(self, item: Any) -> None:
        if self._stops.has_stopped:
            return
        if type(item) is str:
            text = self._stops.passed(item)
        else:
            text, self._stops.held = self._stops.held, ""
        if text:
            self.items.put_nowait(text)
        if self._stops.has_stopped:
            self.cancel()
        if self._stops.has_stopped or type(item) is not str:
            self.items.put_nowait(None if self._stops.has_stopped else item)


class _Engine(model_manager.EngineClient):  # type: ignore[misc]
    def __init__(self, name: str, loader: Any, state: Any, ranks: Ranks) -> None:
        self._ranks, self.has_ended = ranks, threading.Event()
        super().__init__(name, loader, state, connection=(ranks, self, 0))

    def get(self, timeout: float) -> Any:
        """For the thread that reads results. After the end, it fails each request that is open."""
        if not self.has_ended.is_set():
            try:
                return self._ranks.receive()
            except utils.EngineDeadError as error:
                if not self.has_ended.is_set():
                    self._mark_dead(str(error))
                self.end(str(error))
        self._shutdown_requested.wait()
        raise queue.Empty

    def end(self, reason: str) -> None:
        def fail_all() -> None:
            for future, _ in self.pending_requests.values():
                if not future.done():
                    future.set_result(self._error)

        self._error = utils.EngineDeadError(f"the server is stopping: {reason}")
        self.has_ended.set()
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop and self._loop.call_soon_threadsafe(fail_all)

    async def _send_request(self, *args: Any, **kwargs: Any) -> Any:
        self._loop = asyncio.get_running_loop()
        if self.has_ended.is_set():
            raise self._error
        return await super()._send_request(*args, **kwargs)

    def _mark_dead(self, reason: str) -> None:
        if not self.has_ended.is_set():  # in which case this is only a request's error
            super()._mark_dead(reason)

    def _started(self, inputs: Any, settings: dict[str, Any], parser: Any) -> _Streamer:
        streamer = _Streamer(self.processor, parser, _stop_words.get())

        async def until_the_end() -> None:
            try:
                await self._send_request("generate", (dict(inputs), settings), streamer)
                streamer.end()
            except Exception as error:
                streamer.error = error
                streamer.items.put_nowait(
                    utils._StreamError({"message": str(error), "type": "server_error"})
                )

        streamer.task = asyncio.create_task(until_the_end())
        return streamer

    def generate_streaming(self, inputs: Any, settings: Any, response_parser: Any = None) -> Any:
        streamer = self._started(inputs, settings, response_parser)
        return streamer.items, streamer

    async def generate_non_streaming(self, inputs: Any, settings: Any) -> Any:
        if not _stop_words.get():
            return await super().generate_non_streaming(inputs, settings)
        streamer, text = self._started(inputs, settings, None), ""
        try:
            while type(item := await streamer.items.get()) is str:
                text += item
        finally:
            streamer.cancel()
        if item is not None:
            raise streamer.error
        return text, utils.prompt_length(inputs), streamer.tokens


class _Loader(model_manager.ModelLoader):  # type: ignore[misc]
    def load_processor(self, name: str) -> Any:
        """A processor would fetch the images that a request names."""
        return transformers.AutoTokenizer.from_pretrained(name)


class _OneModel(model_manager.ModelManager):  # type: ignore[misc]
    def preload_engine(self, name: str, ranks: Ranks) -> None:
        self.engine = _Engine(name, self.loader, self.generation_state, ranks)
        self.engines[utils.canonical_model_id(name)] = self.engine


class _Handling(utils.BaseHandler):  # type: ignore[misc]
    def _validate_request(self, body: dict[str, Any]) -> None:
        """The guard has."""

    def render_messages(self, *args: Any) -> Any:
        try:
            return super().render_messages(*args)
        except Exception as error:  # a template refuses messages with errors of any class
            raise ValueError(f"the chat template cannot take this request: {error!r}") from None

    def _build_generation_kwargs(self, body: dict[str, Any], config: Any) -> dict[str, Any]:
        stop = body.get("stop") or []
        _stop_words.set([stop] if isinstance(stop, str) else stop)
        settings = {name: body[name] for name in _PASSED_ON if body.get(name) is not None}
        if settings.keys() & {"temperature", "top_p", "top_k", "min_p"}:
            settings["do_sample"] = True
        bias = {int(token): x for token, x in (body.get("logit_bias") or {}).items()}
        classes = self.model_manager.engine.model_config.get_text_config().vocab_size
        if max(bias, default=0) >= classes:
            raise ValueError(f"logit_bias has the token {max(bias)}, and the model only {classes}")
        count = body.get("max_completion_tokens") or body.get("max_tokens")
        return settings | {"logit_bias": bias, "max_new_tokens": count}

    def _log_request(
        self, request_id: str, engine: Any, inputs: Any, settings: Any, *rest: Any
    ) -> None:
        """The one call that sees both the prompt and the settings before they are sent."""
        limit, length = self.generation_state.max_model_len, utils.prompt_length(inputs)
        if (count := settings["max_new_tokens"]) is None:
            settings["max_new_tokens"] = min(limit - length, _USUAL_ANSWER)
        elif length + count > limit:
            raise ValueError(
                f"{length} tokens of prompt and {count} of answer exceed the limit, {limit}"
            )
        if not length:
            raise ValueError("the prompt has no token")
        if engine.has_ended.is_set():
            raise engine._error


class _Completions(_Handling, completion.CompletionHandler):  # type: ignore[misc]
    pass


class _Chats(_Handling, chat_completion.ChatCompletionHandler):  # type: ignore[misc]
    def _build_completion(self, request_id: str, content: Any, *args: Any, **kwargs: Any) -> Any:
        """A model's response template parses the content from the tokens again."""
        content = content and before_first(content, _stop_words.get())
        return super()._build_completion(request_id, content, *args, **kwargs)


class _Server(uvicorn.Server):
    engine: _Engine

    def handle_exit(self, *args: Any) -> None:
        self.engine.end("it was interrupted")
        super().handle_exit(*args)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.engine.has_ended.is_set()


def bound(options: argparse.Namespace) -> socket.socket:
    """It takes the port before the model is loaded, and refuses connections until it serves."""
    family, *_, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {options.host}:{options.port}: {error.strerror}") from None
    return listener


def run(options: argparse.Namespace, listener: socket.socket, ranks: Ranks) -> None:
    """Serves until it is interrupted. Raises EngineDeadError if a rank ends."""
    if isinstance(context := ranks.receive(), str):
        raise utils.EngineDeadError(context)
    limit = min(context, options.max_length or context)
    state = utils.GenerationState(continuous_batching=True, max_model_len=limit)
    models = _OneModel(_Loader(), state, force_model=options.model, engine_connection=ranks)
    app = server.build_server(
        models, _Chats(models, state), _Completions(models, state), *[None] * 3
    )
    for kind, status in [(ValueError, 400), (utils.EngineDeadError, 503), (RuntimeError, 500)]:
        app.add_exception_handler(
            kind, lambda _, error, code=status: error_response(code, str(error))
        )
    most_bytes = max(limit * _BYTES_PER_TOKEN, _LEAST_BYTES)
    guarded = Guard(app, options.host, options.api_key, most_bytes, options.max_requests)
    config = uvicorn.Config(
        guarded, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=2
    )
    http = _Server(config)
    http.engine = models.engine
    utils.freeze_garbage_collector()
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    print(
        f"Serving {options.model!a} at http://{address}:{port}/v1, for requests of up to {limit:,} tokens.",
        flush=True,
    )
    http.run([listener])
    if models.engine.is_dead:
        raise utils.EngineDeadError(models.engine.fatal_error)
