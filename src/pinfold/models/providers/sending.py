"""One request to a real model, and how it ended."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai import direct, exceptions, messages
from pydantic_ai.models import (
    Model,
    ModelRequestParameters,
)

from pinfold import hashes
from pinfold.models import errors, pointers, unwrapping, wire_formats
from pinfold.models.errors import ProviderError, TransientError
from pinfold.models.messages import History, RequestSetup, Response
from pinfold.models.providers.conversion import (
    native_messages,
    native_parameters,
    to_reply,
    with_strictness,
)
from pinfold.models.providers.sdk_hooks import HttpExchange, adapt, http_exchange, sends_query
from pinfold.records.recording import Violation
from pinfold.specs import Pointer

_LONG_NUMBER = re.compile(r"\d[\d.]{16}")
_CODE_OF_CATEGORY = {
    exceptions.ModelQuotaExceededError: "insufficient_quota",
    exceptions.ModelContextWindowExceededError: "context_length_exceeded",
}
"""Pydantic AI knows the codes of more providers than `errors.classify` does."""
_too_complex: set[str] = set()
"""Digests of a model and the schemas that it could not compile, which may take it minutes."""


async def request(
    model: Model, pointer: Pointer, setup: RequestSetup, history: History, timeout: float
) -> Response:
    sent = native_messages(setup, history)
    return await exchange(model, pointer, sent, native_parameters(pointer, setup), {}, timeout)


async def exchange(
    model: Model,
    pointer: Pointer,
    sent: list[messages.ModelMessage],
    parameters: ModelRequestParameters,
    overrides: Mapping[str, object],
    timeout: float,
    output: unwrapping.Schema | None = None,
) -> Response:
    """Send one request. `output` is the schema of the text, where `parameters` ask for none."""
    # Retries are made in one place, by the caller: the SDK's own would multiply with them.
    settings = {"request_timeout": timeout, **pointer.settings, **overrides, "max_retries": 0}
    client = getattr(model, "client", None)
    if pointer.provider == "bedrock" or getattr(client, "max_retries", None) == 0:
        del settings["max_retries"]  # It would have the SDK's client copied for each request.
    http = HttpExchange(query=settings.pop("extra_query", None))
    if http.query and id(model) not in sends_query:
        raise ProviderError(
            f'{pointer.name}: its SDK cannot send the setting "extra_query"; remove it'
        )
    adapt(model)
    token = http_exchange.set(http)
    try:
        response = await _ask(model, pointer, sent, with_strictness(pointer, parameters), settings)
        _check_finished(pointer, response, http)
    except Exception as error:
        if isinstance(failure := classify(pointer, error, http), errors.Declined):
            return Response(failure.reply, failure.headers)
        raise failure from None
    finally:
        http_exchange.reset(token)
    _mend_tool_calls(response, http)
    reply = to_reply(pointer, response)
    if response.finish_reason == "content_filter":
        reply = reply.model_copy(update={"rejection": _refusal(response)})
    offered = [*parameters.function_tools, *parameters.output_tools]
    tools = {tool.name: tool.parameters_json_schema for tool in offered}
    schema = parameters.output_object.json_schema if parameters.output_object else output
    return Response(unwrapping.unwrap(reply, schema or {}, tools), http.headers)


async def _ask(
    model: Model,
    pointer: Pointer,
    sent: list[messages.ModelMessage],
    parameters: ModelRequestParameters,
    settings: Mapping[str, object],
) -> messages.ModelResponse:
    """Where nobody chose native output and its schema cannot be compiled, a tool takes over."""

    async def send(parameters: ModelRequestParameters) -> messages.ModelResponse:
        options: dict[str, Any] = {
            "model_settings": settings,
            "model_request_parameters": parameters,
        }
        if not pointer.stream:
            return await direct.model_request(model, sent, **options)
        async with direct.model_request_stream(model, sent, **options) as stream:
            async for _ in stream:
                pass
            return stream.get()

    def digest() -> str:
        schemas = [tool.parameters_json_schema for tool in parameters.output_tools]
        return hashes.digest([pointers.title(pointer), pointer.base_url, schemas])

    inferred = parameters.output_mode in ("auto", "native") and pointer.output_mode != "native"
    if not (inferred and parameters.output_tools):
        return await send(parameters)
    if not (_too_complex and digest() in _too_complex):
        try:
            return await send(parameters)
        except exceptions.ModelSchemaTooComplexError:
            _too_complex.add(digest())
    return await send(replace(parameters, output_mode="tool", allow_text_output=False))


def _check_finished(pointer: Pointer, response: messages.ModelResponse, http: HttpExchange) -> None:
    """Raise the errors that Pydantic AI returns as responses."""
    finish = (response.provider_details or {}).get("finish_reason")
    if http.status >= 400:
        raise errors.classify(pointer.name, http.status, http.body(), http.headers)
    if finish == "failed":
        raise wire_formats.ReportedError("the response failed")
    if pointer.stream and not (response.finish_reason or finish):
        raise TransientError(f"{pointer.name}: the stream broke off")


def classify(pointer: Pointer, error: Exception, http: HttpExchange) -> ProviderError:
    name = pointer.name
    if isinstance(error, ProviderError):
        return error
    if isinstance(error, wire_formats.ReportedError):
        return errors.classify(name, None, error.args[0], http.headers)
    if isinstance(error, exceptions.UserError):
        return ProviderError(f"{name}: {error}")
    with suppress(ValueError):
        if http.status < 300 and (reported := wire_formats.reported_error(json.loads(http.body()))):
            return errors.classify(name, None, reported, http.headers)
    if isinstance(error, exceptions.ModelHTTPError) or getattr(error, "in_stream", False):
        failed: Any = error
        codes = [failed.provider_error_code, failed.provider_error_type]
        codes += [code for kind, code in _CODE_OF_CATEGORY.items() if isinstance(error, kind)]
        status, headers = getattr(error, "status_code", None), getattr(error, "headers", None)
        body = http.body() if http.status >= 300 else ""
        return errors.classify(name, status, body or failed.body, headers or http.headers, codes)
    if isinstance(error, exceptions.ModelConnectionError | exceptions.ModelRequestTimeout):
        return errors.connection_failed(
            name,
            pointer.base_url or pointer.provider,
            connected=getattr(error, "phase", None) != "connect",
            timed_out=isinstance(
                error, exceptions.ModelTimeoutError | exceptions.ModelRequestTimeout
            ),
        )
    if http.status >= 300:
        return errors.classify(name, http.status, http.body(), http.headers)
    if isinstance(error, exceptions.ModelAPIError):
        final = isinstance(error, exceptions.ModelRequestRejectedError)
        return (ProviderError if final else TransientError)(f"{name}: {error}")
    # What an SDK raises on a body that it cannot read, such as a proxy's, has no common type.
    kind = TransientError if http.status else ProviderError
    return kind(f"{name}: {type(error).__name__}: {error}")


def _refusal(response: messages.ModelResponse) -> Violation:
    details = response.provider_details or {}
    blocked = ": ".join(filter(None, map(details.get, ["block_reason", "block_reason_message"])))
    reason = details.get("refusal") or blocked or details.get("finish_reason")
    return errors.refusal(str(reason or "content_filter"))


def _mend_tool_calls(response: messages.ModelResponse, http: HttpExchange) -> None:
    """Give each call an id, and the digits that its SDK lost in parsing its arguments."""
    written: list[dict[str, Any]] = []
    parsed = any(isinstance(call.args, dict) for call in response.tool_calls)
    if parsed and _LONG_NUMBER.search(body := http.body()):
        with suppress(ValueError):
            written = list(unwrapping.objects_in(unwrapping.exact_loads(body)))
    for call in response.tool_calls:
        call.tool_call_id = call.tool_call_id or wire_formats.new_call_id()
        if call.args in written:
            call.args = unwrapping.exact_dumps(written.pop(written.index(call.args)))
