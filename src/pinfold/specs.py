"""Pydantic models of the YAML files that people edit. Unknown keys are errors."""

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
    if "://" in path:
        raise ValueError("must be a file that a commit pins; bring it in with: dvc import-url")
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ValueError("must be a path inside the project, such as data/examples.csv")
    return PurePosixPath(path).as_posix()


def _text_codec(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("must be a text encoding, such as cp1251 or shift_jis") from None
    return name


NAME = r"\w[\w-]*"
Name = Annotated[str, _matching(NAME, "a name of letters, digits, - and _, with no file ending")]
Reference = Annotated[
    str, _matching(r"\w+(\.\w+)*:\w+", 'a module and a name in it, such as "tasks.tools:lookup"')
]
EnvVarName = Annotated[
    str, _matching(r"[A-Z_][A-Z0-9_]*", "the name of an environment variable, never the key itself")
]
Sha256Hex = Annotated[str, _matching(r"[0-9a-f]{64}", "a SHA-256: 64 hexadecimal digits")]
SchedulerAddress = Annotated[
    str, _matching(r"(tcp|tls)://[^\s/@]+:\d+", "an address such as tcp://127.0.0.1:8786")
]
ProjectPath = Annotated[str, AfterValidator(_inside_project)]
# Left out of a dump when it is not set, so that digests and stored settings stay as they were.
Encoding = Annotated[
    Annotated[str, AfterValidator(_text_codec)] | None, Field(exclude_if=lambda name: name is None)
]
Proportion = Annotated[float, Field(ge=0, le=1)]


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


class Chunking(Spec):
    size: PositiveInt = 1200
    """The most characters in a chunk."""
    overlap: Annotated[int, Field(ge=0)] = 0
    """How many characters, at most, a chunk repeats from the one before."""

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.overlap * 2 > self.size:
            raise ValueError("overlap must be at most half of size")
        return self


class IndexSpec(Spec):
    """artifacts/indexes/NAME.yaml: how to build a retrieval index."""

    source: ProjectPath
    """A table, or a folder of Markdown or text files."""
    encoding: Encoding = None
    """The encoding of the source's text, where it is none of the usual ones."""
    text: str = "text"
    """The table's column to search. Its other columns come back with each document."""
    search: Literal["lexical", "dense", "hybrid"] = "lexical"
    embedder: Weights | None = None
    """The ONNX embedding model, for `dense` and `hybrid`."""
    model: Name | None = None
    """In place of `embedder`: the model pointer of a hosted embedding model."""
    pooling: Literal["mean", "cls"] = "mean"
    """How the embedder's token vectors become one."""
    chunk: Chunking = Chunking()

    @model_validator(mode="after")
    def _check_embedder(self) -> Self:
        if self.search != "lexical" and not (self.embedder or self.model):
            raise ValueError(f'"search: {self.search}" needs an "embedder", or a hosted "model"')
        if self.model and self.embedder:
            raise ValueError('give one of "embedder" and "model"')
        if self.model and self.search == "lexical":
            raise ValueError('a lexical search uses no "model"; set "search" to dense or hybrid')
        return self


class ExampleTurns(Spec):
    """How a retrieved document `doc` is shown as an earlier turn of the conversation."""

    user: str
    assistant: str


class Retrieve(Spec):
    index: Name
    query: str
    """The search query, a template."""
    k: Annotated[int, Field(ge=0, le=1000)] = 5
    as_turns: ExampleTurns | None = None
    """Show each document as a question already answered, the nearest one last."""


class LookupSpec(Spec):
    """A tool that the spec calls before the model does."""

    tool: Reference
    arguments: dict[str, JsonValue] = {}
    """Texts are templates. One that is a single `{{ expression }}` keeps its value's type."""


class McpServer(Spec):
    """An MCP server that speaks over standard input and output."""

    command: Annotated[list[str], Field(min_length=1)]
    """The program and its arguments. It starts in the bundle's folder."""
    env: list[EnvVarName] = []
    """The environment variables that the server is given."""
    tools: list[str] | None = None
    """The tools that the model may ask for. The default is all of them."""

    @staticmethod
    def frozen_as(agent: str, server: str) -> str:
        """The name of the tool artifact that holds a server's schemas."""
        return f"mcp/{agent}/{server}"


class AgentSpec(Spec):
    """artifacts/agents/NAME.yaml: what an agent is given, and what it must give back."""

    model: Name = "default"
    instructions: Name | None = None
    """The prompt in artifacts/prompts."""
    function: Reference | None = None
    """In place of `instructions`: your own function, from the item to the output."""
    message: str | None = None
    """The user message, a template. The default is the one field seen, or all of them as JSON."""
    policy: Name | None = None
    sees: list[str]
    """The input fields and earlier agents' outputs that reach this agent. No others do."""
    history: str | None = None
    """The field, among those seen, that holds the earlier turns of a conversation."""
    retrieve: Retrieve | None = None
    lookups: dict[Name, LookupSpec] = {}
    """Tools called before the model. Their results are `tools.NAME` in templates and rules."""
    tools: list[Reference] = []
    """Tools and actions that the model may ask for."""
    mcp: dict[Name, McpServer] = {}
    """Servers whose tools the model may ask for too."""
    output: Reference
    """The output's schema, a Pydantic model."""
    choices: dict[str, str] = {}
    """For an output field, a `{{ expression }}` that lists the values allowed for this item."""

    @model_validator(mode="after")
    def _check_instructions_or_function(self) -> Self:
        if (self.instructions is None) == (self.function is None):
            raise ValueError('give one of "instructions" and "function"')
        for_a_model = {
            "message": self.message,
            "tools": self.tools,
            "mcp": self.mcp,
            "as_turns": self.retrieve and self.retrieve.as_turns,
        }
        if self.function and (keys := [key for key, value in for_a_model.items() if value]):
            raise ValueError(f'a "function" talks to its model itself; remove "{keys[0]}"')
        return self

    @model_validator(mode="after")
    def _check_history_is_seen(self) -> Self:
        if self.history is not None and self.history not in self.sees:
            raise ValueError(f'"history" names the field "{self.history}"; add it to "sees"')
        return self


class SecretVariables(Spec):
    """artifacts/secrets.yaml: further environment variables whose values are secret."""

    variables: list[EnvVarName] = []
    """Their names. The values are redacted from all that is stored or shown."""


class Limits(Spec):
    """The most that one agent may use on one item."""

    model_calls: PositiveInt = 10
    tool_calls: Annotated[int, Field(ge=0)] = 20
    tokens: PositiveInt | None = None
    seconds: PositiveFloat = 300
    output_bytes: PositiveInt = 100_000


class Budget(Spec):
    """The run's spending at which this policy's agents stop calling the model."""

    tokens: PositiveInt | None = None
    usd: PositiveFloat | None = None


class Rule(Spec):
    require: str
    """A CEL expression that must be true."""
    message: str | None = None
    """What the model is told when the rule fails."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return {"require": value} if isinstance(value, str) else value


class Check(Spec):
    use: Reference
    """A function of the draft output and these options."""
    options: dict[str, JsonValue] = {}

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return {"use": value} if isinstance(value, str) else value


class ActionLimit(Spec):
    max_per_run: Annotated[int, Field(ge=0)]


class Policy(Spec):
    """artifacts/policies/NAME.yaml: what an agent may use, emit and trigger."""

    limits: Limits = Limits()
    budget: Budget = Budget()
    tools: list[Name] = []
    """The tools allowed, by function name."""
    tool_rules: dict[Name, dict[Name, Rule]] = {}
    """For a tool, named rules on its `arguments`, checked before it runs."""
    checks: dict[Name, Check] = {}
    rules: dict[Name, Rule] = {}
    repairs: Annotated[int, Field(ge=0, le=10)] = 1
    """How often the model may try again after being told what was wrong."""
    actions: dict[Name, ActionLimit] = {}
    """The actions that this agent's accepted outputs may trigger."""
    max_not_accepted: Proportion = 0.2
    """The run fails where a greater share of this agent's items is rejected or errored."""

    @property
    def needs_usage(self) -> bool:
        """Whether it has a budget or a limit that counts tokens or their cost."""
        return bool(self.budget.tokens or self.budget.usd or self.limits.tokens)


class RunSettings(Spec):
    """How a run is carried out. Recorded with it, and no part of its bundle."""

    input: str | None = None
    encoding: Encoding = None
    """The encoding of a text table, where it is none of the usual ones."""
    files: tuple[str, ...] = ()
    """The input's columns that hold paths of files, each from the table's folder."""
    output: str | None = None
    actions: bool = True
    """False takes none, as for a staging deployment."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 8
    """Items in progress at once."""
    rate_limit: PositiveFloat | None = None
    """Model requests a minute, for each endpoint and key."""
    token_limit: PositiveFloat | None = None
    """Model tokens a minute, for each endpoint and key."""
    patience: Annotated[float, Field(ge=0)] = 900
    """Seconds to wait for a provider that is throttling, or has answered and then gone down."""
    timeout: PositiveFloat = 120
    """Seconds that one model request may take."""
    retries: Annotated[int, Field(ge=0, le=20)] = 3
    """How often a model request is sent again after a transient failure."""
    task_runner: Literal["threads", "processes", "dask"] = "threads"
    """Where agent tasks run: in the flow's process, on Prefect's process pool, or on Dask."""
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The most workers to use. The default is one for each core, or all that Dask has."""
    scheduler: SchedulerAddress | None = None
    """The address of Dask's scheduler. With none, a cluster is started on this machine."""


class FlowSection(Spec):
    """A flow's part of params.yaml."""

    params: dict[str, JsonValue] = {}
    run: RunSettings = RunSettings()


class Factors(Spec):
    """Which factors experiments vary, and what they put in their place."""

    only: list[str] = []
    """Patterns such as `prompt:*`. The default is every factor."""
    skip: list[str] = []
    alternatives: dict[str, JsonValue] = {}
    """By factor: another model, index or tool, a step's fallback output, a parameter's value."""


class Expectation(Spec):
    python: Reference
    """A function of `case` and `result` that returns whether the result is right."""


class Suite(Spec):
    """evals/FLOW.yaml: the cases that a flow is judged on, and how."""

    cases: str
    """A table. The flow gets every column but those in `withheld`."""
    encoding: Encoding = None
    """The encoding of a text table, where it is none of the usual ones."""
    files: list[str] | None = None
    """The columns that hold paths of files. The default is the flow's run setting."""
    withheld: list[str] = ["expected"]
    """Columns hidden from the flow, as is any whose name begins with `expected`."""
    expect: dict[Name, str | Expectation] = {}
    """Named CEL conditions on `case`, `output` and `outputs`. An item must also be accepted."""
    threshold: Annotated[float, Field(gt=0, lt=1)]
    """The pass rate that must be beaten."""
    target: Annotated[float, Field(gt=0, lt=1)]
    """The pass rate that a healthy bundle has."""
    trials: Annotated[int, Field(ge=1, le=100)] = 1
    """How often each case is tried."""
    margin: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """With `--against`: how much worse than the release still counts as no worse."""
    factors: Factors = Factors()

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.target <= self.threshold:
            raise ValueError("target must be above threshold")
        return self
