"""What a request must pass before `transformers`' server sees it."""

import asyncio
import hmac
import ipaddress
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

_SECONDS_FOR_A_BODY = 30
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Token = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _Strict(pydantic.BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    pass


class _Generation(_Strict):
    """A field that would be ignored is refused, unless it asks for nothing."""

    model: str | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[_Token, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=1024
    )
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool | None] | None = None
    user: str | None = None
    n: Literal[1] | None = None


class _Completion(_Generation):
    prompt: Annotated[str, Field(min_length=1)]
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    logprobs: None = None
    suffix: None = None


class _Text(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict, extra="ignore"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None  # no image or sound, so nothing is ever fetched


class _Chat(_Generation):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto"] | None = None
    parallel_tool_calls: Literal[True] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    logprobs: Literal[False] | None = None
    store: Literal[False] | None = None
    metadata: dict[str, str] | None = None
    # Other keywords would reach the tokenizer, and could replace the template.
    chat_template_kwargs: (
        dict[Literal["enable_thinking", "thinking", "reasoning_effort"], bool | str] | None
    ) = None


_BODIES: dict[str, type[_Generation]] = {
    "/v1/completions": _Completion,
    "/v1/chat/completions": _Chat,
}


class _Refusal(Exception):
    pass


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def error_response(status: int, message: str) -> JSONResponse:
    kind = "invalid_request_error" if status < 500 else "server_error"
    headers = {"retry-after": "1"} if status == 503 else None
    return JSONResponse({"error": {"message": message, "type": kind}}, status, headers)


class Guard:
    def __init__(
        self, app: Any, host: str, key: str | None, most_bytes: int, most_requests: int
    ) -> None:
        self._app, self._is_local, self._key = app, is_loopback(host), key
        self._most_bytes, self._most_requests, self._open = most_bytes, most_requests, 0

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            body = await self._admitted(Request(scope, receive))
        except _Refusal as refusal:
            return await error_response(*refusal.args)(scope, receive, send)
        except ClientDisconnect:
            return None
        pending = [{"type": "http.request", "body": body}] if body else []

        async def receive_again() -> Any:
            return pending.pop() if pending else await receive()

        self._open += bool(body)
        try:
            await self._app(scope, receive_again, send)
        finally:
            self._open -= bool(body)

    async def _admitted(self, request: Request) -> bytes:
        path, headers = request.scope["path"], request.headers
        if self._key is None and self._is_local:
            # A web page can point a name of its own at this address.
            name = headers.get("host", "localhost")
            if not is_loopback(
                name[1:].partition("]")[0] if name[:1] == "[" else name.partition(":")[0]
            ):
                raise _Refusal(403, "without --api-key, the Host must be localhost or its address")
        if self._key is not None and path != "/health":
            given = headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, f"Bearer {self._key}".encode()):
                raise _Refusal(401, "the API key is missing or wrong")
        if request.method == "GET" and path in ("/health", "/v1/models"):
            return b""
        if request.method != "POST" or path not in _BODIES:
            raise _Refusal(
                404, f"this server has POST {', '.join(_BODIES)}, GET /v1/models and /health"
            )
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise _Refusal(415, "the Content-Type must be application/json")
        body = await self._body_of(request)
        try:
            _BODIES[path].model_validate_json(body)
        except pydantic.ValidationError as error:
            faults = (
                f"{'.'.join(map(str, x['loc']))[:99]}: {x['msg']}" for x in error.errors()[:4]
            )
            raise _Refusal(400, "; ".join(faults).removeprefix(": ")) from None
        if self._open >= self._most_requests:
            raise _Refusal(503, f"{self._most_requests} requests are open, which is --max-requests")
        return body

    async def _body_of(self, request: Request) -> bytes:
        body, too_large = bytearray(), _Refusal(413, f"a body may have {self._most_bytes:,} bytes")
        if int(request.headers.get("content-length", 0)) > self._most_bytes:
            raise too_large
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._most_bytes:
                        raise too_large
        except TimeoutError:
            raise _Refusal(408, f"the body did not arrive within {_SECONDS_FOR_A_BODY} s") from None
        return bytes(body)
