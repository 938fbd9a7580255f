"""Relaying an HTTP request from a project's own SDK to the provider."""

import base64
import os
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import httpx2

from pinfold.log import logger
from pinfold.models import errors, pointers, unwrapping, wire_formats
from pinfold.models.batches.api import api_of
from pinfold.models.client import Connections, LiveRequest
from pinfold.models.local import llama_server
from pinfold.models.messages import Response
from pinfold.records.encoding import dumps
from pinfold.records.recording import Reply
from pinfold.secrets import Secrets
from pinfold.specs import Pointer

_CREDENTIALS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_PORTABLE = ("content-type", "accept", "anthropic-version", "anthropic-beta", "api-version", "beta")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_NO_COMPLETION = re.compile("/(embeddings|moderations|files|count_tokens|input_tokens)$")
MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def pointer_for(request: httpx2.Request, body: Any, known: Sequence[Pointer]) -> Pointer:
    """The pointer whose price, fallbacks and throttle a request gets. `body` is its JSON.

    `known` are the bundle's, the likeliest first. For a model or an endpoint that none of them
    names, a pointer is made up.
    """
    url, name = request.url, body.get("model") if isinstance(body, dict) else None
    keys = _keys(request)

    def fit(pointer: Pointer) -> tuple[bool, bool, bool]:
        same_model = pointer.name == name if name else pointer.name in url.path
        key = os.environ.get(pointers.key_variable(pointer) or "", "")
        return same_model, _is_at(url, pointer), bool(keys.found_in(key))

    def may_serve(pointer: Pointer) -> bool:
        if pointers.endpoint(pointer):
            return _is_at(url, pointer)
        if pointer.provider == "local":
            return url.host in _LOOPBACK and (fit(pointer)[0] or llama_server.listens_on(url.port))
        return fit(pointer)[0]

    if found := max(filter(may_serve, known), key=fit, default=None):
        if name in (None, found.name):
            return found
        return found.model_copy(update={"name": str(name), "price": None, "fallback": []})
    name, origin = str(name or known[0].name), _origin(url)
    price = next((each.price for each in known if each.name == name), None)
    for provider, usual in pointers.USUAL_URLS.items():
        if f"{usual}/".startswith(f"{origin}/"):
            return Pointer(provider=provider, name=name, price=price)
    # The provider says only which price list to look in.
    provider = "openai" if known[0].provider == "local" else known[0].provider
    return Pointer(provider=provider, name=name, price=price, base_url=origin)


def _keys(request: httpx2.Request) -> Secrets:
    return Secrets({key: request.headers.get(key, "").rpartition(" ")[2] for key in _CREDENTIALS})


def _origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _is_at(url: httpx2.URL, pointer: Pointer) -> bool:
    base = pointers.endpoint(pointer)
    return bool(base) and str(url).startswith(_normalized(base) + "/")


@cache
def _normalized(base: str) -> str:
    return str(httpx2.URL(base)).rstrip("/")


def live_request(
    pointer: Pointer, request: httpx2.Request, body: Any, output: unwrapping.Schema
) -> LiveRequest:
    """`body` is the request's JSON, and `output` the schema of the agent's own answer."""

    async def send(connections: Connections, target: Pointer, timeout: float) -> Response:
        client = connections.http(use_proxy=target.provider != "local")
        sent = request if target == pointer else _redirect(request, body, pointer, target)
        response = await _send_once(client, target, sent, timeout)
        headers = dict(response.headers)
        try:
            return Response(_read(target, sent, response, body, output), headers)
        except errors.Declined as error:
            return Response(error.reply, headers)

    def can_use(fallback: Pointer) -> bool:
        same_api = fallback.provider == pointer.provider and pointers.endpoint(fallback)
        if not (usable := bool(same_api and _is_at(request.url, pointer))):
            _warn_once(pointer.name, fallback.name)
        return usable

    fields = body if isinstance(body, dict) else {}
    limits = [fields.get(name) for name in MAX_TOKENS_FIELDS]
    return LiveRequest(
        pointer,
        send,
        can_use,
        next((n for n in limits if isinstance(n, int)), 0),
        always_live=request.method != "POST" or bool(_NO_COMPLETION.search(request.url.path)),
        not_in_batches=_why_not_in_batches(request, fields),
    )


def _why_not_in_batches(request: httpx2.Request, fields: dict[str, Any]) -> str:
    if api_of(request.url) is None or not fields:
        return f"a request to {request.url.path} cannot go in a batch; run with --live"
    if fields.get("stream") or fields.get("background"):
        option = "stream" if fields.get("stream") else "background"
        return f"a request with {option}=True cannot go in a batch; remove it, or run with --live"
    return ""


@cache
def _warn_once(model: str, fallback: str) -> None:
    logger.warning(
        f"{fallback} cannot stand in for {model} in requests through http_client(), which are "
        "written for one provider's API; give a fallback of the same provider"
    )


def _redirect(request: httpx2.Request, body: Any, own: Pointer, to: Pointer) -> httpx2.Request:
    """The request for a fallback, with its URL, model name and key, and never the original key."""
    rest = str(request.url).removeprefix(_normalized(pointers.endpoint(own)))
    rest = rest.replace(f"/deployments/{own.name}/", f"/deployments/{to.name}/")
    url = httpx2.URL(pointers.endpoint(to) + rest)
    dropped = (*_CREDENTIALS, "host", "content-length", "openai-organization", "openai-project")
    headers = {name: value for name, value in request.headers.items() if name not in dropped}
    if _origin(url) != _origin(request.url):  # Anything else may be a gateway's key.
        headers = {name: value for name, value in headers.items() if name in _PORTABLE}
        url = url.copy_with(params={k: v for k, v in url.params.items() if k in _PORTABLE} or None)
    if to.api_version:
        url = url.copy_set_param("api-version", to.api_version)
    key = pointers.api_key(to, f"the fallback {to.name}") or "none"
    header = next((name for name in _CREDENTIALS[1:] if name in request.headers), None)
    headers |= {header: key} if header else {"authorization": f"Bearer {key}"}
    named = isinstance(body, dict) and "model" in body
    content = dumps(body | {"model": to.name}).encode() if named else request.content
    return httpx2.Request(request.method, url, headers=headers, content=content)


async def _send_once(
    client: httpx2.AsyncClient, pointer: Pointer, request: httpx2.Request, timeout: float
) -> httpx2.Response:
    url = request.url
    if isinstance(query := pointer.settings.get("extra_query"), dict):
        missing: Any = {name: value for name, value in query.items() if name not in url.params}
        url = url.copy_merge_params(missing)
    sent = client.build_request(
        request.method, url, headers=request.headers, content=request.content, timeout=timeout
    )
    try:
        return await client.send(sent)
    except httpx2.RequestError as error:
        raise errors.connection_failed(
            pointer.name,
            _origin(url),
            connected=not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout),
            timed_out=isinstance(error, httpx2.TimeoutException),
        ) from None


def _read(
    pointer: Pointer,
    request: httpx2.Request,
    response: httpx2.Response,
    asked: Any,
    output: unwrapping.Schema,
) -> Reply:
    """The reply to record, whose `native` is the response that the project's SDK will get."""
    # The key may be one that no variable holds, and providers quote a key that they refuse.
    keys = _keys(request)
    status, kind = response.status_code, response.headers.get("content-type", "")
    if not response.is_success:
        text = keys.scrub(response.text)
        raise errors.classify(pointer.name, status, text, dict(response.headers))
    native, streamed = {"status": status, "content_type": kind}, "event-stream" in kind
    try:
        body = keys.scrub(response.content.decode())
    except UnicodeDecodeError:
        return Reply(native=native | {"base64": base64.b64encode(response.content).decode()})
    try:
        reply = wire_formats.parse_reply(pointer, request.url.path, body, streamed=streamed)
    except wire_formats.ReportedError as error:
        raise errors.classify(pointer.name, status, error.args[0], dict(response.headers)) from None
    except wire_formats.IncompleteReply as error:
        raise errors.TransientError(f"{pointer.name}: {error}") from None
    schema = wire_formats.output_schema(asked)
    reply = unwrapping.unwrap(reply, schema or output, wire_formats.tool_schemas(asked))
    body = wire_formats.mend(body, reply, streamed=streamed, text_is_json=schema is not None)
    return reply.model_copy(update={"native": native | {"body": body}})
