"""One request to a real model, through Pydantic AI. A spec's replay never imports this."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, cast

import pydantic_ai
from pydantic_ai import direct, exceptions, messages
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.tools import ToolDefinition

from pinfold.errors import ServiceError, UsageError
from pinfold.models import pointers, prices, wire_formats
from pinfold.models.errors import ProviderError, QuotaSpent, Throttled, TransientError, Unreachable
from pinfold.models.messages import ANSWER_TOOL, History, RequestSetup, Response
from pinfold.records.recording import Reply, ToolCall
from pinfold.specs import Pointer

_EXTRAS = ("anthropic", "bedrock", "google")
_RETRYABLE = (
    exceptions.ModelRateLimitError,
    exceptions.ModelUnavailableError,
    exceptions.ModelServerError,
    exceptions.ModelConnectionError,
    exceptions.ModelRequestTimeout,
    exceptions.ModelEmptyResponseError,
    exceptions.ModelInvalidResponseError,
)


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
    given = {"api_key": pointers.api_key(pointer, where), "base_url": pointer.base_url}
    if pointer.base_url and pointer.provider != "bedrock":
        # With no key at all, the SDK would send the one in its usual variable to this endpoint.
        given["api_key"] = given["api_key"] or "none"
    options = {name: value for name, value in given.items() if value}
    if extra := options.keys() - inspect.signature(kind).parameters.keys():
        raise UsageError(
            f"{where}: the provider {pointer.provider} takes no {min(extra)}; remove it"
        )
    api = "openai-chat" if pointer.provider == "openai" and pointer.base_url else pointer.provider
    try:
        provider = kind(**options)
        model = infer_model(f"{api}:{pointer.name}", lambda _: provider)
    except (exceptions.UserError, ImportError) as error:
        raise UsageError(f"{where}: {error}") from None
    if pointer.provider == "bedrock":
        # botocore takes no `max_retries` with a request, so its own retries are taken off here.
        provider.client.meta.events.unregister(
            "needs-retry.bedrock-runtime", unique_id="retry-config-bedrock-runtime"
        )
    return model


def _local(pointer: Pointer) -> Model:
    import httpx2
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from pinfold.models.local import llama_server

    endpoint = llama_server.serve(pointer)
    provider = OpenAIProvider(
        base_url=endpoint.base_url,
        api_key=endpoint.api_key,
        http_client=httpx2.AsyncClient(trust_env=False, timeout=None),
    )
    profile = ModelProfile(
        supports_json_schema_output=True,
        default_structured_output_mode="native",
        may_tokenize_special_tokens_in_content=True,
        json_schema_transformer=None,
    )
    return OpenAIChatModel(pointer.name, provider=provider, profile=profile)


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
) -> Response:
    # Retries are made in one place, by the caller: the SDK's own would multiply with them.
    once = {} if pointer.provider == "bedrock" else {"max_retries": 0}
    settings = {"request_timeout": timeout, **pointer.settings, **overrides, **once}
    arguments: dict[str, Any] = {"model_settings": settings, "model_request_parameters": parameters}
    try:
        if pointer.stream:
            async with direct.model_request_stream(model, sent, **arguments) as stream:
                async for _ in stream:
                    pass
                response = stream.get()
            if response.finish_reason is None:
                raise TransientError(f"{pointer.name}: the stream broke off")
        else:
            response = await direct.model_request(model, sent, **arguments)
    except ProviderError:
        raise
    except exceptions.ModelAPIError as error:
        kind: type[ProviderError] = (
            TransientError if isinstance(error, _RETRYABLE) else ProviderError
        )
        if isinstance(error, exceptions.ModelRateLimitError):
            kind = Throttled
        elif isinstance(error, exceptions.ModelQuotaExceededError):
            kind = QuotaSpent
        elif getattr(error, "phase", None) == "connect":
            kind = Unreachable
        status, headers = getattr(error, "status_code", None), getattr(error, "headers", None) or {}
        raise kind(_error_message(pointer, error), status, headers, error.retry_after) from None
    except (exceptions.AgentRunError, exceptions.UserError) as error:
        raise ServiceError(_error_message(pointer, error)) from None
    except Exception as error:
        # What an SDK raises on a body that it cannot read, such as a proxy's, has no common type.
        raise ServiceError(f"{pointer.name}: {type(error).__name__}: {error}") from None
    return Response(_to_reply(pointer, response))


def _error_message(pointer: Pointer, error: Exception) -> str:
    if isinstance(error, exceptions.ModelHTTPError):
        body = wire_formats.error_message(error.body)
        return f"{pointer.name} answered HTTP {error.status_code}: {body}".removesuffix(": None")
    if isinstance(error, exceptions.ModelRequestTimeout | exceptions.ModelTimeoutError):
        return f"{pointer.name} did not answer in time"
    if isinstance(error, exceptions.ModelConnectionError):
        return f"the connection to {pointer.base_url or pointer.provider} failed"
    return f"{pointer.name}: {error}"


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


def native_response(reply: Reply) -> messages.ModelResponse:
    native = cast(dict[str, Any], reply.native)["message"]
    [response] = messages.ModelMessagesTypeAdapter.validate_json(json.dumps([native]))
    return cast(messages.ModelResponse, response)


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
