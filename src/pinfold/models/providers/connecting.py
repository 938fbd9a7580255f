"""Opening a pointer's model with its provider's SDK."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
from pydantic_ai import exceptions
from pydantic_ai.embeddings import EmbeddingModel, infer_embedding_model
from pydantic_ai.models import (
    Model,
    create_async_httpx2_client,
    infer_model,
)
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.providers import Provider, infer_provider_class

from pinfold.errors import UsageError
from pinfold.models import pointers
from pinfold.models.providers.sdk_hooks import configure_bedrock, sends_query, with_hooks
from pinfold.specs import Pointer

EXTRAS = ("anthropic", "bedrock", "google")
_NO_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
"""The run's concurrency is the only limit on connections."""


def provider_class(pointer: Pointer, where: str) -> type[Provider[Any]]:
    try:
        return infer_provider_class(pointer.provider)
    except ValueError:
        raise UsageError(
            f'{where}: unknown provider "{pointer.provider}"; use local, openai, '
            f"{', '.join(EXTRAS)} or another of Pydantic AI's"
        ) from None
    except ImportError:
        family = pointer.provider.split("-")[0]
        package = "pinfold" if family in EXTRAS else "pydantic-ai-slim"
        raise UsageError(
            f'{where}: the provider {pointer.provider} needs the "{family}" extra of {package}; '
            "install it, and add it to requirements.lock"
        ) from None


def file_kinds(pointer: Pointer) -> frozenset[str]:
    """Of `image` and `pdf`, those that nothing in the model's profile speaks against."""
    profile: Any = provider_class(pointer, pointer.name).model_profile(pointer.name) or {}
    chat_takes_pdf = profile.get("openai_chat_supports_document_input", True)
    takes = {
        "image": profile.get("supports_image_input", True),
        "pdf": profile.get("supports_document_input", True)
        and (chat_takes_pdf or pointer.provider.endswith("-responses")),
    }
    return frozenset(filter(takes.get, takes))


def connect(
    pointer: Pointer, where: str, transport: httpx2.AsyncBaseTransport | None = None
) -> Model:
    """`transport` takes the place of the network."""
    if pointer.provider == "local":
        return _local(pointer)
    provider, has_hooks = _open_provider(pointer, where, transport)
    assert has_hooks or not transport
    api = "openai-chat" if pointer.provider == "openai" and pointer.base_url else pointer.provider
    with _setup_errors(where):
        model = infer_model(f"{api}:{pointer.name}", lambda _: provider)
    if has_hooks:
        sends_query[id(model)] = model
    return model


def connect_embedder(pointer: Pointer, where: str) -> EmbeddingModel:
    provider, has_hooks = _open_provider(pointer, where)
    if pointer.settings.get("extra_query") and not has_hooks:
        raise UsageError(f'{where}: its SDK cannot send the setting "extra_query"; remove it')
    with _setup_errors(where):
        name = f"{pointer.provider}:{pointer.name}"
        return infer_embedding_model(name, provider_factory=lambda _: provider)


@contextmanager
def _setup_errors(where: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.UserError, ImportError) as error:
        raise UsageError(f"{where}: {error}") from None


def _open_provider(
    pointer: Pointer, where: str, transport: httpx2.AsyncBaseTransport | None = None
) -> tuple[Provider[Any], bool]:
    """The provider with its SDK's client, and whether that client has Pinfold's hooks."""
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
        network: dict[str, Any] = {"transport": transport} if transport else {"limits": _NO_LIMITS}
        options["http_client"] = with_hooks(
            create_async_httpx2_client(timeout=httpx2.Timeout(1200, connect=5), **network)
        )
    with _setup_errors(where):
        provider = kind(**options)
    if isinstance(getattr(provider.client, "max_retries", None), int):
        provider.client.max_retries = 0
    if pointer.provider == "bedrock":
        configure_bedrock(provider.client)
    return provider, "http_client" in options


def _local(pointer: Pointer) -> Model:
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from pinfold.models.local import llama_server

    endpoint = llama_server.serve(pointer)
    provider = OpenAIProvider(
        base_url=endpoint.base_url,
        api_key=endpoint.api_key,
        http_client=with_hooks(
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
    sends_query[id(model)] = model
    return model
