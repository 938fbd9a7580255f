"""Relaying an HTTP request from a project's own SDK to the provider."""

import base64
import json
import math
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial

import httpx2

from pinfold.errors import ServiceError
from pinfold.models import wire_formats
from pinfold.models.client import ModelClient
from pinfold.models.retries import RetryableError
from pinfold.records.recording import Reply
from pinfold.secrets import Secrets
from pinfold.specs import Pointer

_CREDENTIALS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_RETRYABLE_STATUSES = (408, 409, 429)


async def send(pointer: Pointer, request: httpx2.Request, models: ModelClient) -> Reply:
    client = models.http(use_proxy=pointer.provider != "local")
    return await models.retries.call(partial(_send_once, client, pointer, request))


async def _send_once(
    client: httpx2.AsyncClient, pointer: Pointer, request: httpx2.Request, timeout: float
) -> Reply:
    name, url = pointer.name, request.url
    sent = client.build_request(
        request.method, url, headers=request.headers, content=request.content, timeout=timeout
    )
    try:
        response = await client.send(sent)
    except httpx2.TimeoutException:
        raise RetryableError(f"{name} did not answer in time") from None
    except httpx2.RequestError:
        raise RetryableError(
            f"the connection to {url.scheme}://{url.netloc.decode()} failed"
        ) from None
    # The key may be one that no variable holds, and providers quote a key that they refuse.
    keys = Secrets({key: request.headers.get(key, "").rpartition(" ")[2] for key in _CREDENTIALS})
    kind = response.headers.get("content-type", "")
    if not response.is_success:
        raise _failure(name, response, keys.scrub(response.text))
    native = {"status": response.status_code, "content_type": kind}
    try:
        body = keys.scrub(response.content.decode())
    except UnicodeDecodeError:
        return Reply(native=native | {"base64": base64.b64encode(response.content).decode()})
    try:
        reply = wire_formats.parse_reply(pointer, url.path, body, streamed="event-stream" in kind)
    except wire_formats.IncompleteReply as error:
        raise RetryableError(f"{name}: {error}") from None
    return reply.model_copy(update={"native": native | {"body": body}})


def _failure(name: str, response: httpx2.Response, body: str) -> ServiceError:
    said = body
    with suppress(ValueError):
        said = wire_formats.error_message(json.loads(body))
    message = f"{name} answered HTTP {response.status_code}: {said[:2000]}".removesuffix(": ")
    retryable = response.status_code in _RETRYABLE_STATUSES or response.is_server_error
    final = "insufficient_quota" in body or response.headers.get("x-should-retry") == "false"
    if final or not retryable:
        return ServiceError(message)
    return RetryableError(message, _retry_after(response.headers))


def _retry_after(headers: httpx2.Headers) -> float | None:
    for header, per_second in ("retry-after-ms", 1000), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[header]) / per_second) < math.inf:
                return seconds
    with suppress(KeyError, TypeError, ValueError):
        until = parsedate_to_datetime(headers["retry-after"])
        return max((until - datetime.now(UTC)).total_seconds(), 0)
    return None
