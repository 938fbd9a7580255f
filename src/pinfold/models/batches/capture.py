"""Having an SDK build a live request, or read a stored response, with no network.

The code that sends a request live is what runs, so a batch holds the same body, and its answer is
parsed in the same way.
"""

import json
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import httpx2

from pinfold.models import unwrapping
from pinfold.models.client import Connections, LiveRequest
from pinfold.models.errors import ProviderError
from pinfold.records.recording import Reply
from pinfold.specs import Pointer

if TYPE_CHECKING:
    from pydantic_ai.models import Model

_TIMEOUT = 600.0


@dataclass
class _Exchange:
    response: str | None = None
    request: httpx2.Request | None = None


_exchange = ContextVar[_Exchange]("batch_exchange")


class _Captured(Exception):
    """Stops the SDK once it has built its request."""


class _Transport(httpx2.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = _exchange.get()
        if exchange.request:
            raise ProviderError("the call needs a second request, which a batch cannot make")
        exchange.request, content = request, await request.aread()
        if exchange.response is None:
            raise _Captured
        if b'"stream"' in content and json.loads(content).get("stream"):
            text, kind = "".join(_as_events(exchange.response)), "text/event-stream"
        else:
            text, kind = exchange.response, "application/json"
        return httpx2.Response(200, headers={"content-type": kind}, content=text.encode())


def _as_events(body: str) -> Iterator[str]:
    """A whole message as a stream, which Pydantic AI asks of Anthropic for a long reply."""
    message = unwrapping.exact_loads(body)
    events: list[dict[str, Any]] = [{"type": "message_start", "message": message | {"content": []}}]
    for index, block in enumerate(message["content"]):
        is_call = block["type"] == "tool_use"
        start = block | {"input": {}} if is_call else block
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        if is_call:
            arguments = unwrapping.exact_dumps(block["input"])
            delta = {"type": "input_json_delta", "partial_json": arguments}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    ending = {key: value for key, value in message.items() if key.startswith("stop_")}
    events.append({"type": "message_delta", "delta": ending, "usage": message.get("usage") or {}})
    for event in [*events, {"type": "message_stop"}]:
        yield f"event: {event['type']}\ndata: {unwrapping.exact_dumps(event)}\n\n"


class _OfflineConnections(Connections):
    can_stream = False

    def __init__(self) -> None:
        super().__init__()
        self._http = httpx2.AsyncClient(transport=_Transport())

    def model(self, pointer: Pointer) -> "Model":
        from pinfold.models.providers import connecting

        if (key := pointer.model_dump_json()) not in self._models:
            self._models[key] = connecting.connect(pointer, pointer.name, _Transport())
        return self._models[key]

    def http(self, *, use_proxy: bool) -> httpx2.AsyncClient:
        return self._http


_offline = cache(_OfflineConnections)


async def request_of(live: LiveRequest) -> httpx2.Request:
    """What would have been sent."""
    token = _exchange.set(exchange := _Exchange())
    try:
        await live.send(_offline(), live.pointer, _TIMEOUT)
    except (_Captured, ProviderError):
        if exchange.request is None:
            raise
    finally:
        _exchange.reset(token)
    assert exchange.request
    return exchange.request


async def reply_from(live: LiveRequest, response: str) -> Reply:
    """The reply, had the request been sent and got this body."""
    token = _exchange.set(_Exchange(response))
    try:
        reply, _ = await live.send(_offline(), live.pointer, _TIMEOUT)
    finally:
        _exchange.reset(token)
    return reply
