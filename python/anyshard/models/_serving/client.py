"""The HTTP process's end of its connection to the ranks: `transformers`' client of an engine, with stop
words. All that this file overrides is private to transformers 5.27."""

import asyncio
import contextlib
import contextvars
import queue
import threading
from multiprocessing.connection import Connection, wait
from typing import Any

from transformers.cli.serving import model_manager, utils

from anyshard.models._serving.stop_words import StopWords

stop_words = contextvars.ContextVar[list[str]]("stop_words")  # of the request at hand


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
                if isinstance(message := self._connection.recv(), str):  # the first rank's error
                    raise utils.EngineDeadError(message)
                return message
        gone = wait(sentinels, 1 if sentinels else 0)
        for process in (each for each in self._processes if each.sentinel in gone):
            process.join(5)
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


class Engine(model_manager.EngineClient):  # type: ignore[misc]
    def __init__(self, name: str, loader: Any, state: Any, ranks: Ranks) -> None:
        self._ranks, self.has_ended = ranks, threading.Event()
        super().__init__(name, loader, state, connection=(ranks, self, 0))

    def get(self, timeout: float) -> Any:
        """For the thread that reads results. After the end, it fails each request that is open."""
        if not self.has_ended.is_set():
            try:
                return self._ranks.receive()
            except utils.EngineDeadError as error:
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
        """Without its log, since the command reports the reason once."""
        if not self.has_ended.is_set():  # else this is only a request's error
            self.is_dead, self.fatal_error = True, reason

    def _started(self, inputs: Any, settings: dict[str, Any], parser: Any) -> _Streamer:
        streamer = _Streamer(self.processor, parser, stop_words.get())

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
        if request := asyncio.current_task():  # its client may leave before the stream begins
            request.add_done_callback(lambda _: streamer.cancel())
        return streamer

    def generate_streaming(self, inputs: Any, settings: Any, response_parser: Any = None) -> Any:
        streamer = self._started(inputs, settings, response_parser)
        return streamer.items, streamer

    async def generate_non_streaming(self, inputs: Any, settings: Any) -> Any:
        if not stop_words.get():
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
