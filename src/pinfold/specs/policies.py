"""What an agent may use, emit and trigger, and what stays secret."""

from typing import Annotated

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from pinfold.specs.base import (
    EnvVarName,
    Name,
    Proportion,
    Reference,
    Spec,
)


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


class JudgeCheck(Spec):
    """A check that an agent makes: a model's verdict on an output that passed all the rest."""

    judge: Name
    """An agent in artifacts/agents, which has `output` among what it `sees`."""
    require: str
    """A CEL expression on the judge's output, `verdict`, that must be true."""
    message: str | None = None
    """What the model is told when it is not, a template that sees `verdict`."""


class ActionLimit(Spec):
    max_per_run: Annotated[int, Field(ge=0)]
    approve: Annotated[str | None, Field(exclude_if=lambda source: source is None)] = None
    """A CEL expression. Where it is not false, the action waits for a person."""

    @field_validator("approve", mode="before", json_schema_input_type=str | bool | None)
    @classmethod
    def _as_expression(cls, value: object) -> object:
        return ("true" if value else None) if isinstance(value, bool) else value


class FieldMonitor(Spec):
    max_shift: Annotated[float, Field(gt=0, lt=1)]
    """The most that a release may move any value's share of this field. 0.1 is ten points."""


class Policy(Spec):
    """artifacts/policies/NAME.yaml: what an agent may use, emit and trigger."""

    limits: Limits = Limits()
    budget: Budget = Budget()
    tools: list[Name] = []
    """The tools allowed, by function name."""
    tool_rules: dict[Name, dict[Name, Rule]] = {}
    """For a tool, named rules on its `arguments`, checked before it runs."""
    checks: dict[Name, Check | JudgeCheck] = {}
    rules: dict[Name, Rule] = {}
    repairs: Annotated[int, Field(ge=0, le=10)] = 1
    """How often the model may try again after being told what was wrong."""
    actions: dict[Name, ActionLimit] = {}
    """The actions that this agent's accepted outputs may trigger."""
    max_not_accepted: Proportion = 0.2
    """The run fails where a greater share of this agent's items is rejected or errored."""
    monitor: dict[str, FieldMonitor] = {}
    """By enumerated output field, the shift beyond which the watcher rolls a release back."""

    @property
    def judges(self) -> dict[str, JudgeCheck]:
        return {name: each for name, each in self.checks.items() if isinstance(each, JudgeCheck)}

    @property
    def needs_usage(self) -> bool:
        """Whether it has a budget or a limit that counts tokens or their cost."""
        return bool(self.budget.tokens or self.budget.usd or self.limits.tokens)
