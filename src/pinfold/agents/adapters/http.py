"""HTTP clients that record the requests of a project's own SDKs as model calls."""

import base64
import json
import re
from concurrent.futures import Future
from functools import cached_property
from typing import Any

import httpx2

from pinfold import hashes, threads
from pinfold.agents.adapters import functions
from pinfold.agents.invocation import Rejected
from pinfold.errors import PinfoldError
from pinfold.models import http_relay
from pinfold.recording.tape import CallFailed
from pinfold.records.recording import Reply

_FATAL = (CallFailed, PinfoldError, Rejected)
_CREDENTIAL = re.compile(
    r"(?i).*(api|access|auth|subscription)[-_]?(key|token)|.*(secret|password|signature)|sig"
    r"|x-(amz|goog)-.*"
)
_MAYBE_CREDENTIAL = re.compile(r"(?i)(key|token|code)=(none|.{20,})")
"""Under these names a short value is data. "none" is a replay's stand-in for a key."""
_API_SELECTORS = {"api-version", "beta", "alt"}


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
        if not functions.inside_pinfold():
            return self._plain.send(request, stream=True)
        try:
            return _response(_ask(request).result())
        except _FATAL as error:
            return _error_response(error)

    @cached_property
    def _plain(self) -> httpx2.Client:
        return httpx2.Client()

    def close(self) -> None:
        if "_plain" in vars(self):
            self._plain.close()


class _AsyncTransport(httpx2.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        if not functions.inside_pinfold():
            return await self._plain.send(request, stream=True)
        try:
            return _response(await threads.result_of(_ask(request)))
        except _FATAL as error:
            return _error_response(error)

    @cached_property
    def _plain(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient()

    async def aclose(self) -> None:
        if "_plain" in vars(self):
            await self._plain.aclose()


def _ask(request: httpx2.Request) -> Future[Reply]:
    adapter = functions.current("Pinfold's HTTP client")
    body, agent = _body(request), adapter.agent
    known = [agent.pointers[name] for name in [*adapter.pointer_names, *agent.pointers]]
    pointer = http_relay.pointer_for(request, body, known)
    live = http_relay.live_request(pointer, request, body, agent.output_schema)
    return adapter.call_model(_as_recorded(request, body, adapter), live)


def _as_recorded(request: httpx2.Request, body: Any, adapter: functions.FunctionAgent) -> Any:
    query = _query(request.url)
    older = {"method": request.method, "path": request.url.path, "body": body}
    asked: Any = older | {"query": query}
    # Earlier versions recorded no query. A run is still served its own such calls, and a fork
    # only those that the body decides.
    tape, model = adapter.invocation.tape, adapter.agent.spec.model
    usable = not tape.borrowed or (body is not None and query.keys() <= _API_SELECTORS)
    is_older = usable and tape.has("model", model, older) and not tape.has("model", model, asked)
    return older if is_older else asked


def _query(url: httpx2.URL) -> dict[str, list[str]]:
    """Without credentials, which are never stored, and which a replay does not have."""
    return {
        name: url.params.get_list(name)
        for name, value in sorted(url.params.items())
        if not (_CREDENTIAL.fullmatch(name) or _MAYBE_CREDENTIAL.fullmatch(f"{name}={value}"))
    }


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


def _error_response(error: Exception) -> httpx2.Response:
    """A response, since an SDK would take an exception for a bad connection, and retry."""
    body = {"error": {"type": "pinfold", "message": str(error)}}
    return httpx2.Response(424, headers={"x-should-retry": "false"}, json=body)
