"""Relaying an HTTP request from a project's own SDK to the provider."""

import base64
import json
import math
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any

import httpx2

from pinfold.errors import ServiceError
from pinfold.log import logger
from pinfold.models import pointers, wire_formats
from pinfold.models.client import Connections, LiveRequest
from pinfold.models.errors import ProviderError, QuotaSpent, Throttled, TransientError, Unreachable
from pinfold.models.messages import Response
from pinfold.records.encoding import dumps
from pinfold.records.recording import Reply
from pinfold.secrets import Secrets
from pinfold.specs import Pointer

_CREDENTIALS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_USUAL_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_RETRYABLE_STATUSES = (408, 409, 429)


def live_request(pointer: Pointer, request: httpx2.Request, body: Any) -> LiveRequest:
    """`body` is the request's JSON."""

    async def send(connections: Connections, target: Pointer, timeout: float) -> Response:
        client = connections.http(use_proxy=target.provider != "local")
        sent = request if target == pointer else _redirect(request, body, pointer, target)
        return await _send_once(client, target, sent, timeout)

    def can_use(fallback: Pointer) -> bool:
        base = _base_url(pointer)
        same_api = fallback.provider == pointer.provider and _base_url(fallback)
        if not (usable := bool(same_api and base and str(request.url).startswith(base))):
            _warn_once(pointer.name, fallback.name)
        return usable

    fields = body if isinstance(body, dict) else {}
    limits = [fields.get(name) for name in _MAX_TOKENS_FIELDS]
    return LiveRequest(pointer, send, can_use, next((n for n in limits if isinstance(n, int)), 0))


def _base_url(pointer: Pointer) -> str:
    return (pointer.base_url or _USUAL_URLS.get(pointer.provider, "")).rstrip("/")


@cache
def _warn_once(model: str, fallback: str) -> None:
    logger.warning(
        f"{fallback} cannot stand in for {model} in requests through http_client(), which are "
        "written for one provider's API; give a fallback of the same provider"
    )


def _redirect(request: httpx2.Request, body: Any, own: Pointer, to: Pointer) -> httpx2.Request:
    """The request for a fallback, with its URL, model name and key, and never the original key."""
    url = _base_url(to) + str(request.url).removeprefix(_base_url(own))
    key = pointers.api_key(to, f"the fallback {to.name}") or "none"
    dropped = (*_CREDENTIALS, "host", "content-length", "openai-organization", "openai-project")
    headers = {name: value for name, value in request.headers.items() if name not in dropped}
    headers |= (
        {"x-api-key": key} if to.provider == "anthropic" else {"authorization": f"Bearer {key}"}
    )
    named = isinstance(body, dict) and "model" in body
    content = dumps(body | {"model": to.name}).encode() if named else request.content
    return httpx2.Request(request.method, url, headers=headers, content=content)


async def _send_once(
    client: httpx2.AsyncClient, pointer: Pointer, request: httpx2.Request, timeout: float
) -> Response:
    name, url = pointer.name, request.url
    sent = client.build_request(
        request.method, url, headers=request.headers, content=request.content, timeout=timeout
    )
    try:
        response = await client.send(sent)
    except httpx2.TimeoutException:
        raise TransientError(f"{name} did not answer in time") from None
    except httpx2.RequestError as error:
        failure = Unreachable if isinstance(error, httpx2.ConnectError) else TransientError
        raise failure(f"the connection to {url.scheme}://{url.netloc.decode()} failed") from None
    # The key may be one that no variable holds, and providers quote a key that they refuse.
    keys = Secrets({key: request.headers.get(key, "").rpartition(" ")[2] for key in _CREDENTIALS})
    kind = response.headers.get("content-type", "")
    if not response.is_success:
        raise _failure(name, response, keys.scrub(response.text))
    native = {"status": response.status_code, "content_type": kind}
    try:
        body = keys.scrub(response.content.decode())
    except UnicodeDecodeError:
        encoded = base64.b64encode(response.content).decode()
        return Response(Reply(native=native | {"base64": encoded}), response.headers)
    try:
        reply = wire_formats.parse_reply(pointer, url.path, body, streamed="event-stream" in kind)
    except wire_formats.IncompleteReply as error:
        raise TransientError(f"{name}: {error}") from None
    return Response(reply.model_copy(update={"native": native | {"body": body}}), response.headers)


def _failure(name: str, response: httpx2.Response, body: str) -> ServiceError:
    said = body
    with suppress(ValueError):
        said = wire_formats.error_message(json.loads(body))
    message = f"{name} answered HTTP {response.status_code}: {said[:2000]}".removesuffix(": ")
    retryable = response.status_code in _RETRYABLE_STATUSES or response.is_server_error
    kind: type[ProviderError] = Throttled if response.status_code == 429 else TransientError
    if "insufficient_quota" in body:
        kind = QuotaSpent
    elif not retryable or response.headers.get("x-should-retry") == "false":
        kind = ProviderError
    return kind(message, response.status_code, response.headers, _retry_after(response.headers))


def _retry_after(headers: httpx2.Headers) -> float | None:
    for header, per_second in ("retry-after-ms", 1000), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[header]) / per_second) < math.inf:
                return seconds
    with suppress(KeyError, TypeError, ValueError):
        until = parsedate_to_datetime(headers["retry-after"])
        return max((until - datetime.now(UTC)).total_seconds(), 0)
    return None
