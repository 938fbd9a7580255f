"""The YAML files that people edit, as models that refuse what they do not know."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)


def _matching(pattern: str, expected: str) -> AfterValidator:
    # The value stays out of the message: it may be a key pasted into the wrong place.
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {expected}")
        return text

    return AfterValidator(check)


def _inside_project(path: str) -> str:
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ValueError("must be a path inside the project, such as data/examples.csv")
    return PurePosixPath(path).as_posix()


NAME = r"\w[\w-]*"
Name = Annotated[str, _matching(NAME, "a name of letters, digits, - and _, with no file ending")]
Reference = Annotated[
    str, _matching(r"\w+(\.\w+)*:\w+", 'a module and a name in it, such as "tasks.tools:lookup"')
]
Variable = Annotated[
    str, _matching(r"[A-Z_][A-Z0-9_]*", "the name of an environment variable, never the key itself")
]
Sha256 = Annotated[str, _matching(r"[0-9a-f]{64}", "a SHA-256: 64 hexadecimal digits")]
ProjectPath = Annotated[str, AfterValidator(_inside_project)]
Share = Annotated[float, Field(ge=0, le=1)]


class Spec(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


class Weights(Spec):
    """A model's files, pinned."""

    name: str
    """A Hugging Face repository, or a folder."""
    revision: str | None = None
    """The repository's commit."""
    file: ProjectPath | None = None
    """The weights file, where it is not the usual one."""
    sha256: Sha256 | None = None
    """The hash of the weights file. Other bytes are refused."""


class Pointer(Weights):
    """artifacts/models/NAME.yaml: which model answers."""

    provider: str
    """Any Pydantic AI provider, or `local`."""
    name: str
    """The provider's name for the model. For `local`: a Hugging Face repository or a folder."""
    base_url: str | None = None
    """Another endpoint. With it, `openai` means Chat Completions."""
    api_key_env: Variable | None = None
    """The name of the variable that holds the key."""
    settings: dict[str, JsonValue] = {}
    """Pydantic AI model settings, such as `temperature` and `max_tokens`."""
    output_mode: Literal["tool", "native", "prompted"] | None = None
    """How the schema reaches the model. The default is `native` for `local`, else `tool`."""
    stream: bool = False
    """Receive replies as streams, which keeps a slow connection alive."""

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


class Chunking(Spec):
    size: PositiveInt = 1200
    """The most characters in a chunk."""
    overlap: Annotated[int, Field(ge=0)] = 0
    """How many characters, at most, a chunk repeats from the one before."""

    @model_validator(mode="after")
    def _advances(self) -> Self:
        if self.overlap * 2 > self.size:
            raise ValueError("overlap must be at most half of size")
        return self


class IndexSpec(Spec):
    """artifacts/indexes/NAME.yaml: how to build a retrieval index."""

    source: ProjectPath
    """A table, or a folder of Markdown or text files."""
    text: str = "text"
    """The table's column to search. Its other columns come back with each document."""
    search: Literal["lexical", "dense", "hybrid"] = "lexical"
    embedder: Weights | None = None
    """The ONNX embedding model, for `dense` and `hybrid`."""
    pooling: Literal["mean", "cls"] = "mean"
    """How the embedder's token vectors become one."""
    chunk: Chunking = Chunking()

    @model_validator(mode="after")
    def _embedder_fits(self) -> Self:
        if self.search != "lexical" and self.embedder is None:
            raise ValueError(f'"search: {self.search}" needs an "embedder"')
        return self
