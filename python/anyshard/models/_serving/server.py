"""`transformers`' HTTP server, with the ranks as its engine. All that this file overrides is private to
transformers 5.27."""

import argparse
import socket
from typing import Any

import transformers
import uvicorn
from transformers.cli.serving import chat_completion, completion, model_manager, server, utils

from anyshard.models._serving.client import Engine, Ranks, stop_words
from anyshard.models._serving.guard import Guard, error_response
from anyshard.models._serving.stop_words import before_first

_BYTES_PER_TOKEN, _LEAST_BYTES = 32, 2**16  # of a body. More would take long only to be refused.
_USUAL_ANSWER = 1024  # tokens
_PASSED_ON = [
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "seed",
]  # fmt: skip


class _Loader(model_manager.ModelLoader):  # type: ignore[misc]
    def load_processor(self, name: str) -> Any:
        """A processor would fetch the images that a request names."""
        return transformers.AutoTokenizer.from_pretrained(name)


class _OneModel(model_manager.ModelManager):  # type: ignore[misc]
    def preload_engine(self, name: str, ranks: Ranks) -> None:
        self.engine = Engine(name, self.loader, self.generation_state, ranks)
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
        stop_words.set([stop] if isinstance(stop, str) else stop)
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
        content = content and before_first(content, stop_words.get())
        return super()._build_completion(request_id, content, *args, **kwargs)


class _Server(uvicorn.Server):
    engine: Engine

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
    context = ranks.receive()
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
        f"Serving {options.model!a} at http://{address}:{port}/v1, up to {limit:,} tokens a request",
        flush=True,
    )
    http.run([listener])
    if models.engine.is_dead:
        raise utils.EngineDeadError(models.engine.fatal_error)
