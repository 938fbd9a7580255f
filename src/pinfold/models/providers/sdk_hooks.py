"""What Pydantic AI neither sends nor returns, and the SDKs' defaults that a run must undo."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import anyio.to_thread
import httpx2
from pydantic_ai.models import (
    Model,
)
from pydantic_ai.models.wrapper import WrapperModel

from pinfold.models import wire_formats

_BEDROCK_CONNECTIONS = 4096
_CHAT_FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter", "function_call")


@dataclass
class HttpExchange:
    """What passes between one request and the hooks of its SDK's HTTP client."""

    query: Any = None
    status: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Callable[[], str] = str
    """Gives "" for a stream, which only the SDK can read."""


http_exchange = ContextVar[HttpExchange]("http_exchange")
sends_query = WeakValueDictionary[int, Model]()
"""By `id`, the models whose HTTP client is one from `with_hooks`."""


def with_hooks(client: httpx2.AsyncClient) -> httpx2.AsyncClient:
    """Add the hooks for what Pydantic AI neither sends nor returns."""

    async def add_query(request: httpx2.Request) -> None:
        if (http := http_exchange.get(None)) and http.query:
            request.url = request.url.copy_merge_params(http.query)

    async def note_response(response: httpx2.Response) -> None:
        if http := http_exchange.get(None):
            http.status, http.headers = response.status_code, dict(response.headers)
            http.body = partial(_text_if_read, response)

    client.event_hooks["request"].append(add_query)
    client.event_hooks["response"].append(note_response)
    return client


def _text_if_read(response: httpx2.Response) -> str:
    try:
        return response.text
    except httpx2.ResponseNotRead:
        return ""


def configure_bedrock(client: Any) -> None:
    def note_response(http_response: Any, **_: object) -> None:
        if http := http_exchange.get(None):
            http.status, http.body = http_response.status_code, lambda: http_response.text
            http.headers = {name.lower(): value for name, value in http_response.headers.items()}

    client.meta.events.register("after-call.bedrock-runtime.Converse", note_response)
    # botocore takes no `max_retries` with a request, so its own retries are taken off here.
    client.meta.events.unregister(
        "needs-retry.bedrock-runtime", unique_id="retry-config-bedrock-runtime"
    )
    # Pydantic AI offers no way to set `max_pool_connections`. These names are private to botocore;
    # without them every request still runs, but all over ten connect anew and log a warning.
    with suppress(AttributeError):
        session = client._endpoint.http_session
        session._max_pool_connections = _BEDROCK_CONNECTIONS
        session._manager.connection_pool_kw["maxsize"] = _BEDROCK_CONNECTIONS


def adapt(model: Any) -> None:
    """Prepare a model for a request. It may be the project's own, which `connect` never saw."""
    while isinstance(model, WrapperModel):
        model = model.wrapped
    if model.system == "bedrock":
        # botocore blocks a thread for each request, and this event loop's limit would be 40.
        anyio.to_thread.current_default_thread_limiter().total_tokens = math.inf
    if hasattr(model, "validate_completion") and "validate_completion" not in vars(model):
        model.validate_completion = partial(_validate_completion, model.validate_completion)


def _validate_completion(validate: Callable[[Any], Any], completion: Any) -> Any:
    """Pydantic AI's hook for a Chat Completion: fill in what compatible servers leave out."""
    choices = completion.choices or ()
    for holder in (completion, *choices[:1]):
        if error := (holder.model_extra or {}).get("error"):
            raise wire_formats.ReportedError(error)
    for choice in choices:
        if choice.finish_reason not in _CHAT_FINISH_REASONS:
            choice.finish_reason = "stop"
        for call in getattr(choice.message, "tool_calls", None) or ():
            if function := getattr(call, "function", None):
                call.id, call.type = call.id or wire_formats.new_call_id(), "function"
                if not isinstance(function.arguments, str):
                    function.arguments = json.dumps(function.arguments or {})
    return validate(completion)
