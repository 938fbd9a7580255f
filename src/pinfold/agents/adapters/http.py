"""HTTP clients that put the requests of a project's own SDKs on the record."""

import base64
import json
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

import httpx2

from pinfold import hashes
from pinfold.agents.adapters import functions
from pinfold.agents.invocation import Rejected
from pinfold.artifacts import code
from pinfold.errors import PinfoldError
from pinfold.models import http_relay
from pinfold.recording import tools
from pinfold.recording.tape import CallFailed
from pinfold.records.recording import Reply

_STOPS = (CallFailed, PinfoldError, Rejected)


def http_client() -> httpx2.Client:
    """The `http_client` for `OpenAI` or `Anthropic`. Each request is a recorded model call.

    It may be made at import and shared. Outside Pinfold it only passes requests on.
    """
    return httpx2.Client(transport=_Transport())


def async_http_client() -> httpx2.AsyncClient:
    """Like `http_client`, for `AsyncOpenAI` or `AsyncAnthropic`."""
    return httpx2.AsyncClient(transport=_AsyncTransport())


class _Transport(httpx2.BaseTransport):
    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        if _outside_pinfold():
            return self._plain.send(request, stream=True)
        try:
            return _response(_ask(request).result())
        except _STOPS as error:
            return _refusal(error)

    @cached_property
    def _plain(self) -> httpx2.Client:
        return httpx2.Client()

    def close(self) -> None:
        if "_plain" in vars(self):
            self._plain.close()


class _AsyncTransport(httpx2.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        if _outside_pinfold():
            return await self._plain.send(request, stream=True)
        try:
            return _response(await functions.awaited(_ask(request)))
        except _STOPS as error:
            return _refusal(error)

    @cached_property
    def _plain(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient()

    async def aclose(self) -> None:
        if "_plain" in vars(self):
            await self._plain.aclose()


def _outside_pinfold() -> bool:
    """Inside, a request that belongs to no item is refused, or a replay would make it live."""
    return code.active_root() is None and tools.overseer.get() is None


def _ask(request: httpx2.Request) -> Future[Reply]:
    host = functions.current("Pinfold's HTTP client")
    body, pointer = _body(request), host.case.agent.pointer
    if isinstance(body, dict) and (name := body.get("model", pointer.name)) != pointer.name:
        pointer = pointer.model_copy(update={"name": str(name), "price": None})
    asked = {"method": request.method, "path": request.url.path, "body": body}
    return host.ask(asked, partial(http_relay.send, pointer, request))


def _body(request: httpx2.Request) -> Any:
    try:
        return json.loads(request.content or "null")
    except ValueError:
        # The boundary between the parts of an upload is drawn at random.
        boundary = request.headers.get("content-type", "").partition("boundary=")[2]
        return {"sha256": hashes.sha256(request.content.replace(boundary.encode(), b""))}


def _response(reply: Reply) -> httpx2.Response:
    native: Any = reply.native
    content = native["body"].encode() if "body" in native else base64.b64decode(native["base64"])
    headers = {"content-type": native["content_type"], "x-should-retry": "false"}
    return httpx2.Response(native["status"], headers=headers, stream=httpx2.ByteStream(content))


def _refusal(error: Exception) -> httpx2.Response:
    """Not an exception, which an SDK would take for a bad connection, and sleep, and try again."""
    body = {"error": {"type": "pinfold", "message": str(error)}}
    return httpx2.Response(424, headers={"x-should-retry": "false"}, json=body)
