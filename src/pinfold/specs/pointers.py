"""Model pointers and their prices."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    JsonValue,
    PositiveInt,
    field_validator,
    model_validator,
)

from pinfold.specs.base import (
    EnvVarName,
    Name,
    ProjectPath,
    Sha256Hex,
    Spec,
)


class Weights(Spec):
    """A model's files, pinned."""

    name: str
    """A Hugging Face repository, or a folder."""
    revision: str | None = None
    """The repository's commit."""
    file: ProjectPath | None = None
    """The weights file, where it is not the usual one."""
    sha256: Sha256Hex | None = None
    """The hash of the weights file. Other bytes are refused."""


class Rates(Spec):
    """US dollars for a million tokens."""

    input: Annotated[float, Field(ge=0)]
    output: Annotated[float, Field(ge=0)]
    cache_read: Annotated[float, Field(ge=0)] | None = None
    """For input tokens that are read from the provider's cache."""
    cache_write: Annotated[float, Field(ge=0)] | None = None
    """For input tokens that are written to the provider's cache."""


class Price(Rates):
    """US dollars for a million tokens, in the service tier that the pointer's settings ask for."""

    tiers: dict[str, Rates] = {}
    """The rates in other service tiers, such as `default`, `flex` or `priority`."""


class Pointer(Weights):
    """artifacts/models/NAME.yaml: which model answers."""

    provider: str
    """Any Pydantic AI provider, or `local`."""
    name: str
    """The provider's name for the model. For `local`: a Hugging Face repository or a folder."""
    base_url: str | None = None
    """Another endpoint. With it, `openai` means Chat Completions. For `azure`: the resource's."""
    api_version: str | None = None
    """For `azure`: the API version, such as "2024-10-21". Its `/openai/v1` API takes none."""
    api_key_env: EnvVarName | None = None
    """The name of the variable that holds the key."""
    settings: dict[str, JsonValue] = {}
    """Pydantic AI model settings, such as `temperature` and `max_tokens`."""
    output_mode: Literal["tool", "native", "prompted"] | None = None
    """How the schema reaches the model. The default is what Pydantic AI prefers for it."""
    price: Price | None = None
    """The price of a model that genai-prices does not know."""
    stream: bool = False
    """Receive replies as streams, which keeps a slow connection alive."""
    fallback: list[Name] = []
    """Other pointers, in order, for when this one is down."""
    accepts: list[Literal["image", "pdf"]] | None = None
    """The files that the model takes. The default is both, unless it is known not to."""
    max_file_bytes: PositiveInt | None = None
    """The largest image or PDF to send. The default depends on the provider."""

    @field_validator("base_url")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("must be a URL, such as http://127.0.0.1:8000/v1")
            if "@" in parts.netloc or parts.query:
                raise ValueError("must hold no login or query; name the key in api_key_env")
        return url

    @field_validator("settings")
    @classmethod
    def _no_credentials(cls, settings: dict[str, JsonValue]) -> dict[str, JsonValue]:
        headers = settings.get("extra_headers")
        for name in headers if isinstance(headers, dict) else ():
            if re.search("authorization|api.?key|token$|secret|cookie", name, re.IGNORECASE):
                raise ValueError(f'must not set the header "{name}"; name the key in api_key_env')
        return settings

    @model_validator(mode="after")
    def _check_api_version(self) -> Self:
        if self.api_version and not self.provider.startswith("azure"):
            raise ValueError('"api_version" is for the provider azure; use settings.extra_query')
        return self

    @model_validator(mode="after")
    def _check_accepts(self) -> Self:
        if self.accepts and self.provider == "local":
            raise ValueError('the provider local takes only text; remove "accepts"')
        return self
