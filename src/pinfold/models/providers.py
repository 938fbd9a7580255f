"""One request to a real model, through Pydantic AI. A spec's replay never imports this."""

import inspect
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

import anyio.to_thread
import httpx2
import pydantic_ai
from pydantic_ai import direct, exceptions, messages
from pydantic_ai.models import (
    Model,
    ModelRequestParameters,
    create_async_httpx2_client,
    infer_model,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.tools import ToolDefinition

from pinfold import hashes
from pinfold.errors import UsageError
from pinfold.models import errors, pointers, prices, unwrapping, wire_formats
from pinfold.models.errors import ProviderError, TransientError
from pinfold.models.messages import ANSWER_TOOL, History, RequestSetup, Response
from pinfold.records.recording import Reply, ToolCall, Violation
from pinfold.specs import Pointer

_EXTRAS = ("anthropic", "bedrock", "google")
_NO_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
"""The run's concurrency is the only limit on connections."""
_BEDROCK_CONNECTIONS = 4096
_LONG_NUMBER = re.compile(r"\d[\d.]{16}")
_CHAT_FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter", "function_call")
_CODE_OF_CATEGORY = {
    exceptions.ModelQuotaExceededError: "insufficient_quota",
    exceptions.ModelContextWindowExceededError: "context_length_exceeded",
}
"""Pydantic AI knows the codes of more providers than `errors.classify` does."""


@dataclass
class _HttpExchange:
    """What passes between one request and the hooks of its SDK's HTTP client."""

    query: Any = None
    status: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Callable[[], str] = str
    """Gives "" for a stream, which only the SDK can read."""


_http_exchange = ContextVar[_HttpExchange]("http_exchange")
_sends_query = WeakValueDictionary[int, Model]()
"""By `id`, the models whose HTTP client is one from `_http_client`."""
_too_complex: set[str] = set()
"""Digests of a model and the schemas that it could not compile, which may take it minutes."""


def provider_class(pointer: Pointer, where: str) -> type[Provider[Any]]:
    try:
        return infer_provider_class(pointer.provider)
    except ValueError:
        raise UsageError(
            f'{where}: unknown provider "{pointer.provider}"; use local, openai, '
            f"{', '.join(_EXTRAS)} or another of Pydantic AI's"
        ) from None
    except ImportError:
        family = pointer.provider.split("-")[0]
        package = "pinfold" if family in _EXTRAS else "pydantic-ai-slim"
        raise UsageError(
            f'{where}: the provider {pointer.provider} needs the "{family}" extra of {package}; '
            "install it, and add it to requirements.lock"
        ) from None


def connect(pointer: Pointer, where: str) -> Model:
    if pointer.provider == "local":
        return _local(pointer)
    kind = provider_class(pointer, where)
    takes = inspect.signature(kind).parameters
    given: dict[str, Any] = {
        "api_key": pointers.api_key(pointer, where),
        "azure_endpoint" if "azure_endpoint" in takes else "base_url": pointer.base_url,
        "api_version": pointer.api_version,
    }
    if pointer.base_url and pointer.provider != "bedrock":
        # With no key at all, the SDK would send the one in its usual variable to this endpoint.
        given["api_key"] = given["api_key"] or "none"
    options = {name: value for name, value in given.items() if value}
    if extra := options.keys() - takes.keys():
        raise UsageError(
            f"{where}: the provider {pointer.provider} takes no {min(extra)}; remove it"
        )
    # Some SDKs take only a client of the older httpx.
    if "http_client" in takes and re.search("httpx2|HTTPClient", str(takes["http_client"])):
        options["http_client"] = _http_client(
            create_async_httpx2_client(timeout=httpx2.Timeout(1200, connect=5), limits=_NO_LIMITS)
        )
    api = "openai-chat" if pointer.provider == "openai" and pointer.base_url else pointer.provider
    try:
        provider = kind(**options)
        model = infer_model(f"{api}:{pointer.name}", lambda _: provider)
    except (exceptions.UserError, ImportError) as error:
        raise UsageError(f"{where}: {error}") from None
    if "http_client" in options:
        _sends_query[id(model)] = model
    if pointer.provider == "bedrock":
        _configure_bedrock(provider.client)
    return model


def _http_client(client: httpx2.AsyncClient) -> httpx2.AsyncClient:
    """Add the hooks for what Pydantic AI neither sends nor returns."""

    async def add_query(request: httpx2.Request) -> None:
        if (http := _http_exchange.get(None)) and http.query:
            request.url = request.url.copy_merge_params(http.query)

    async def note_response(response: httpx2.Response) -> None:
        if http := _http_exchange.get(None):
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


def _configure_bedrock(client: Any) -> None:
    def note_response(http_response: Any, **_: object) -> None:
        if http := _http_exchange.get(None):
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


def _local(pointer: Pointer) -> Model:
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from pinfold.models.local import llama_server

    endpoint = llama_server.serve(pointer)
    provider = OpenAIProvider(
        base_url=endpoint.base_url,
        api_key=endpoint.api_key,
        http_client=_http_client(
            httpx2.AsyncClient(trust_env=False, timeout=None, limits=_NO_LIMITS)
        ),
    )
    profile = ModelProfile(
        supports_json_schema_output=True,
        default_structured_output_mode="native",
        may_tokenize_special_tokens_in_content=True,
        json_schema_transformer=None,
    )
    model = OpenAIChatModel(pointer.name, provider=provider, profile=profile)
    _sends_query[id(model)] = model
    return model


async def request(
    model: Model, pointer: Pointer, setup: RequestSetup, history: History, timeout: float
) -> Response:
    sent = _native_messages(setup, history)
    return await exchange(model, pointer, sent, _parameters(pointer, setup), {}, timeout)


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
    once = {} if pointer.provider == "bedrock" else {"max_retries": 0}
    settings = {"request_timeout": timeout, **pointer.settings, **overrides, **once}
    http = _HttpExchange(query=settings.pop("extra_query", None))
    if http.query and id(model) not in _sends_query:
        raise ProviderError(
            f'{pointer.name}: its SDK cannot send the setting "extra_query"; remove it'
        )
    _adapt(model)
    token = _http_exchange.set(http)
    try:
        response = await _ask(model, pointer, sent, _with_strictness(pointer, parameters), settings)
        _check_finished(pointer, response, http)
    except Exception as error:
        if isinstance(failure := _classify(pointer, error, http), errors.Declined):
            return Response(failure.reply, failure.headers)
        raise failure from None
    finally:
        _http_exchange.reset(token)
    _mend_tool_calls(response, http)
    reply = _to_reply(pointer, response)
    if response.finish_reason == "content_filter":
        reply = reply.model_copy(update={"rejection": _refusal(response)})
    offered = [*parameters.function_tools, *parameters.output_tools]
    tools = {tool.name: tool.parameters_json_schema for tool in offered}
    schema = parameters.output_object.json_schema if parameters.output_object else output
    return Response(unwrapping.unwrap(reply, schema or {}, tools), http.headers)


def _adapt(model: Any) -> None:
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


def _with_strictness(
    pointer: Pointer, parameters: ModelRequestParameters
) -> ModelRequestParameters:
    """Turn OpenAI's strict mode off for the schemas whose enums it would refuse."""
    if pointer.provider.split("-")[0] in _EXTRAS:
        return parameters

    def loosened(definition: Any, schema: dict[str, Any]) -> Any:
        refused = definition.strict is None and not _enums_can_be_strict(schema)
        return replace(definition, strict=False) if refused else definition

    output = parameters.output_object
    return replace(
        parameters,
        output_object=output and loosened(output, output.json_schema),
        output_tools=[loosened(t, t.parameters_json_schema) for t in parameters.output_tools],
        function_tools=[loosened(t, t.parameters_json_schema) for t in parameters.function_tools],
    )


def _enums_can_be_strict(schema: dict[str, Any]) -> bool:
    """OpenAI takes 1,000 values in all, 15,000 characters in an enum of over 250, and no quote."""
    found = (each.get("enum") for each in unwrapping.objects_in(schema))
    enums = [list(map(str, values)) for values in found if isinstance(values, list)]
    return sum(map(len, enums)) <= 1000 and not any(
        re.search(r'["\\\x00-\x1f]', text := "".join(values))
        or len(text) > (15_000 if len(values) > 250 else 100_000)
        for values in enums
    )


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


def _check_finished(
    pointer: Pointer, response: messages.ModelResponse, http: _HttpExchange
) -> None:
    """Raise the errors that Pydantic AI returns as responses."""
    finish = (response.provider_details or {}).get("finish_reason")
    if http.status >= 400:
        raise errors.classify(pointer.name, http.status, http.body(), http.headers)
    if finish == "failed":
        raise wire_formats.ReportedError("the response failed")
    if pointer.stream and not (response.finish_reason or finish):
        raise TransientError(f"{pointer.name}: the stream broke off")


def _classify(pointer: Pointer, error: Exception, http: _HttpExchange) -> ProviderError:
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


def _mend_tool_calls(response: messages.ModelResponse, http: _HttpExchange) -> None:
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


def _parameters(pointer: Pointer, setup: RequestSetup) -> ModelRequestParameters:
    mode = pointer.output_mode or "auto"
    schema = {key: value for key, value in setup.output.items() if key != "description"}
    description = setup.output.get("description")
    return ModelRequestParameters(
        function_tools=[
            ToolDefinition(
                name=tool["name"],
                description=tool["description"],
                parameters_json_schema=tool["parameters"],
            )
            for tool in setup.tools
        ],
        output_mode=mode,
        output_object=OutputObjectDefinition(schema, schema.get("title"), description),
        output_tools=[
            ToolDefinition(
                name=ANSWER_TOOL,
                description=description or "Give the final answer.",
                parameters_json_schema=schema,
                kind="output",
            )
        ],
        allow_text_output=mode != "tool",
    )


def _native_messages(setup: RequestSetup, history: History) -> list[messages.ModelMessage]:
    sent: list[messages.ModelMessage] = []
    for turn in history:
        if isinstance(turn, Reply):
            sent.append(native_response(turn))
        elif turn["role"] == "assistant":
            sent.append(messages.ModelResponse([messages.TextPart(turn["text"])]))
        else:
            part: messages.ModelRequestPart = (
                messages.ToolReturnPart(turn["tool"], turn["text"], turn["call"])
                if turn["role"] == "tool"
                else messages.UserPromptPart(turn["text"])
            )
            same = isinstance(sent[-1], messages.ModelRequest) if sent else False
            before = cast(Any, sent.pop()).parts if same else []
            sent.append(
                messages.ModelRequest([*before, part], instructions=setup.instructions or None)
            )
    return sent


def native_response(reply: Reply, *, text_is_json: bool = False) -> messages.ModelResponse:
    """Pydantic AI's message, with what `reply` has unwrapped in place of the original."""
    native = cast(dict[str, Any], reply.native)["message"]
    [response] = messages.ModelMessagesTypeAdapter.validate_json(json.dumps([native]))
    assert isinstance(response, messages.ModelResponse)
    for part, call in zip(response.tool_calls, reply.tool_calls, strict=False):
        part.args = call.unwrapped or part.args
    if text_is_json and reply.unwrapped:
        others = [part for part in response.parts if not isinstance(part, messages.TextPart)]
        response.parts = [*others, messages.TextPart(reply.unwrapped)]
    return response


def _to_reply(pointer: Pointer, response: messages.ModelResponse) -> Reply:
    [native] = messages.ModelMessagesTypeAdapter.dump_python(
        [response], mode="json", exclude_none=True
    )
    return Reply(
        text=response.text or "",
        tool_calls=[
            ToolCall(
                id=call.tool_call_id,
                name=call.tool_name,
                arguments=call.args if isinstance(call.args, str) else json.dumps(call.args or {}),
            )
            for call in response.tool_calls
        ],
        finish=response.finish_reason,
        model=response.model_name,
        **prices.usage_of_response(pointer, response),
        native={"pydantic_ai": pydantic_ai.__version__, "message": native},
    )
