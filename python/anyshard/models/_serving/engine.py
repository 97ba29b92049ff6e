"""A rank of the server. The first takes requests from the HTTP process, and sends back tokens.

The messages are those of `transformers`' own engine: ("generate", id, inputs, settings, streams) and
("cancel", id) come in, and (ids, their tokens, finished requests) go out.
"""

import argparse
import contextlib
import gc
import logging
import threading
from multiprocessing.connection import Connection
from typing import Any

import transformers
from torch.distributed.device_mesh import DeviceMesh
from transformers.cli.serving.utils import EngineDeadError
from transformers.generation.continuous_batching.continuous_api import OutputRouter

from anyshard.models._files.loading import load

_PAGE = 32  # tokens
# A long prompt goes in steps of this many tokens, between which the other requests decode.
_STEP_ON_CPU, _STEP_ON_DEVICE = 256, 4096


class _Sender(OutputRouter):  # type: ignore[misc]
    """Sends each step's tokens from the thread that made them."""

    def __init__(self, connection: Connection, status: Any) -> None:
        super().__init__()
        self.finished: list[Any] = []  # the other ranks need no results
        self.streams: dict[str, bool] = {}
        self._connection, self._status, self._sending = connection, status, threading.Lock()

    def deliver(self, output: Any) -> None:
        self.deliver_batch([output])

    def deliver_batch(self, outputs: list[Any]) -> None:
        ids, tokens, finished = [], [], list[tuple[int, Any]]()
        for each in outputs:
            number = int(each.request_id)
            if self.streams.get(each.request_id) and each.error is None:
                ids.append(number)
                tokens.append(each.generated_tokens[-1])
            if each.is_finished():
                self.streams.pop(each.request_id, None)
                # A request that was refused never got its prompt.
                kind: type[Exception] = RuntimeError if each.prompt_ids else ValueError
                if self._status.local_status != self._status.DONT_STOP:
                    kind = EngineDeadError
                finished.append((number, kind(each.error) if each.error else each.generated_tokens))
        self.send((ids, tokens, finished))

    def send(self, message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # the reader notices a closed connection
            self._connection.send(message)


def run(
    options: argparse.Namespace, mesh: DeviceMesh | None, connection: Connection | None
) -> None:
    """Returns when the HTTP process has closed the `connection`, which only the first rank has."""
    assert mesh is not None
    model = load(
        options.model, mesh, shares=options.shares, dtype=options.dtype,
        quantization_config=options.bits and {"bits": options.bits},
    )  # fmt: skip
    settings = transformers.ContinuousBatchingConfig(
        page_size=_PAGE, max_requests_per_batch=options.max_requests,
        max_batch_tokens=_STEP_ON_CPU if mesh.device_type == "cpu" else _STEP_ON_DEVICE,
        num_blocks=options.cache_tokens and -(-options.cache_tokens // _PAGE),
    )  # fmt: skip
    model.generation_config.update(num_return_sequences=1, num_beams=1)
    manager = model.init_continuous_batching(continuous_batching_config=settings)
    logging.getLogger("ContinuousBatchingLogger").disabled = True  # its error is raised below
    gc.freeze()  # a full collection would stall every rank
    if connection is not None:
        manager.output_router = sender = _Sender(connection, manager.background_thread_status)
        sender.send(manager.context)
    manager.start()
    if connection is not None:
        threading.Thread(target=_take, args=(connection, manager, sender), daemon=True).start()
    manager.join(0)
    if error := manager.background_thread_status.fatal_error:
        raise error


def _take(connection: Connection, manager: Any, sender: _Sender) -> None:
    try:
        while True:
            method, number, *rest = connection.recv()
            if method == "cancel":
                sender.streams.pop(str(number), None)
                manager.cancel_request(str(number))
            else:
                inputs, settings, sender.streams[str(number)] = rest
                manager.add_request(inputs["input_ids"], str(number), streaming=rest[2], **settings)
    except (EOFError, OSError):
        pass
    finally:
        status = manager.background_thread_status
        status.request_stop(status.HARD_STOP, 0)
