"""What an agent is given."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    JsonValue,
    model_validator,
)

from pinfold.errors import suggest
from pinfold.specs.base import (
    NAME,
    PARAM,
    EnvVarName,
    Name,
    NameOrParam,
    Reference,
    Spec,
)


class ParamError(ValueError):
    """A flow's params do not give the name that the spec's `key` takes from them."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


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

    model: NameOrParam = "default"
    """The pointer in artifacts/models, or `{{ params.KEY }}` for the one that a param names."""
    instructions: NameOrParam | None = None
    """The prompt in artifacts/prompts, or `{{ params.KEY }}` for the one that a param names."""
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

    @property
    def param_paths(self) -> dict[str, str]:
        """For each key that a param sets, that param's dotted path."""
        written = {"model": self.model, "instructions": self.instructions or ""}
        return {
            key: found[1] for key, text in written.items() if (found := re.fullmatch(PARAM, text))
        }

    def with_params(self, params: Mapping[str, JsonValue]) -> Self:
        """The spec with plain names, as a flow with these params runs it. Raises `ParamError`."""
        names = {key: _name_at(path, params, key) for key, path in self.param_paths.items()}
        return self.model_copy(update=names) if names else self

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


def _name_at(path: str, params: Mapping[str, JsonValue], key: str) -> str:
    value: Any = params
    for part in path.split("."):
        known = value if isinstance(value, Mapping) else {}
        if part not in known:
            raise ParamError(key, f"is missing; {suggest(part, known) if known else 'add it'}")
        value = known[part]
    # `dvc exp run -S` writes the name of 2.md as a number.
    name = str(value) if type(value) is int else value
    if not (isinstance(name, str) and re.fullmatch(NAME, name)):
        raise ParamError(key, "must be a name of letters, digits, - and _, with no file ending")
    return name
