"""The lines of a recording: calls to the outside, and each item's outcome in each step."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue

from pinfold.records.encoding import Part

Status = Literal["accepted", "rejected", "errored"]
CallKind = Literal["model", "tool", "retrieval", "action", "now", "random"]

FLOW = "(flow)"
"""The step of calls that the flow's own code makes, outside any agent."""

VERBATIM = "verbatim"
"""The code of a message that the project wrote, which a replay compares word for word."""
TIMED_OUT = "timed_out"
"""The code of a time-out in project code, between its recorded calls."""
UNAVAILABLE = "provider_unavailable"
"""The code of a model call that was given up, or never sent, for an outage or a spent quota."""

Code = Annotated[str | None, Field(exclude_if=lambda code: code is None)]


class CodedMessage(str):
    """A message of Pinfold's own, with a code for all that it says. Never change a code.

    A code is `KIND` or `KIND:SUBJECT`, where the subject is a part of the message.
    """

    code: str


def coded(code: str, message: str) -> str:
    text = CodedMessage(message)
    text.code = code
    return text


class Violation(Part):
    rule: str
    message: str
    code: Code = None

    @classmethod
    def of(cls, rule: str, message: str) -> Self:
        return cls(rule=rule, message=message, code=getattr(message, "code", VERBATIM))


class Refusal(Part):
    """Something that the model wrote and the gate turned down."""

    text: str
    violations: list[Violation]


class Failure(Part):
    kind: Literal["service", "timeout", "exception", "stopped"]
    """`stopped` is Pinfold's own refusal: a budget, an action's cap, an action in doubt."""
    message: str
    code: Code = None

    @property
    def stops_the_run(self) -> bool:
        """Whether the run fails, whatever share of errored items its policy allows."""
        return self.kind == "stopped" or self.code == UNAVAILABLE


class Call(Part):
    entry: Literal["call"] = "call"
    id: str
    step: str
    item: str
    kind: CallKind
    name: str
    key: str
    """The digest of kind, name and request."""
    occurrence: int
    """How many equal requests this item made before, in this step."""
    request: JsonValue
    response: JsonValue = None
    failure: Failure | None = None
    seconds: float
    refusals: Annotated[list[Refusal], Field(exclude_if=lambda refusals: not refusals)] = []
    """What this request asks the model to repair. A crash may leave no outcome to say so."""


class ToolCall(Part):
    id: str
    name: str
    arguments: str
    """JSON text as the model wrote it, valid or not."""
    unwrapped: Annotated[str | None, Field(exclude_if=lambda text: text is None)] = None
    """The JSON object that `arguments` was read as, where that is another text."""


class Reply(Part):
    """The response of a `model` call."""

    text: str = ""
    unwrapped: Annotated[str | None, Field(exclude_if=lambda text: text is None)] = None
    """The JSON object that `text` was read as, where that is another text."""
    rejection: Annotated[Violation | None, Field(exclude_if=lambda why: why is None)] = None
    """Why the provider gave no answer to this item: a refusal, or its context length."""
    tool_calls: list[ToolCall] = []
    finish: str | None = None
    model: str | None = None
    """The model that answered, as the provider names it."""
    fallback: Annotated[str | None, Field(exclude_if=lambda name: name is None)] = None
    """The pointer that answered, where the one that was asked was down."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    native: JsonValue = None
    """Pydantic AI's own message, read only to go on with the conversation live."""


class Usage(Part):
    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """US dollars, or None where a model's price is unknown."""

    @classmethod
    def of(cls, reply: Reply) -> Self:
        return cls(
            model_calls=1,
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            cost=reply.cost,
        )

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            model_calls=self.model_calls + other.model_calls,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost=None
            if self.cost is None or other.cost is None
            else round(self.cost + other.cost, 10),
        )


class Correction(Part):
    """A derived value that a check put in the place of the model's claim."""

    check: str
    field: str
    claimed: JsonValue
    derived: JsonValue


class Outcome(Part):
    entry: Literal["outcome"] = "outcome"
    step: str
    item: str
    status: Status
    output: JsonValue = None
    violations: list[Violation] = []
    failure: Failure | None = None
    refusals: list[Refusal] = []
    corrections: list[Correction] = []
    calls: list[str] = []
    """The ids of the calls that led here. Replay serves these and no others."""
    usage: Usage = Usage()
    answered_by: list[str] = []
    fallbacks: Annotated[list[str], Field(exclude_if=lambda names: not names)] = []

    @property
    def result(self) -> dict[str, JsonValue]:
        """The part that reaches later steps and the results file, and that a replay compares."""
        codes: Any = {"violations": {"__all__": {"code"}}, "failure": {"code"}}
        fields = {"status", "output", "violations", "failure"}
        return self.model_dump(mode="json", include=fields, exclude=codes)

    @property
    def catches(self) -> list[str]:
        """The rules and checks that refused or corrected something on the way."""
        refused = [each for refusal in self.refusals for each in refusal.violations]
        rules = {each.rule for each in [*refused, *self.violations]}
        return sorted(rules | {each.check for each in self.corrections})
