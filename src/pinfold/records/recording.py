"""The lines of a recording: calls to the outside, and each item's outcome in each step."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue

from pinfold.records.encoding import Part

Status = Literal["accepted", "rejected", "errored"]
CallKind = Literal["model", "tool", "retrieval", "action", "approval", "now", "random"]

FLOW = "(flow)"
"""The step of calls that the flow's own code makes, outside any agent."""

VERBATIM = "verbatim"
"""The code of a message that the project wrote, which a replay compares word for word."""
TIMED_OUT = "timed_out"
"""The code of a time-out in project code, between its recorded calls."""
UNAVAILABLE = "provider_unavailable"
"""The code of a model call that was given up, or never sent, for an outage or a spent quota."""
UNREADABLE_FILE = "unreadable_file"
"""The code of an item whose file is missing, empty, damaged, encrypted or too large."""
FILE_NOT_FETCHED = "file_not_fetched"
"""The code of an item whose file the store could not give, for an outage or damage."""
OVERDUE = "overdue"
"""The code of a call that had no answer by the deadline of a run that waited for it."""
GROUP_TOO_LARGE = "group_too_large"

Code = Annotated[str | None, Field(exclude_if=lambda code: code is None)]
OmittedIfZero = Annotated[int, Field(exclude_if=lambda count: not count)]


def worst(statuses: Iterable[Status]) -> Status:
    """An error comes first, since it leaves open whether the whole would have been rejected."""
    order: list[Status] = ["accepted", "rejected", "errored"]
    return max(statuses, key=order.index, default=order[0])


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

    @property
    def is_bad_input(self) -> bool:
        """Whether it comes from the item itself, so that it is no outage and no retry helps."""
        return self.code in (UNREADABLE_FILE, GROUP_TOO_LARGE)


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
    borrowed: Annotated[bool, Field(exclude_if=lambda borrowed: not borrowed)] = False
    """For a model call, whether another run paid for it."""


class ActionResult(Part):
    """The response to an action's call."""

    key: str
    effect: Literal["done", "done before", "off"]
    channel: Annotated[str | None, Field(exclude_if=lambda name: name is None)] = None
    """The other channel on which it was done before, or "" for a run with none."""


class ToolCall(Part):
    id: str
    name: str
    arguments: str
    """JSON text as the model wrote it, valid or not."""
    unwrapped: Annotated[str | None, Field(exclude_if=lambda text: text is None)] = None
    """The JSON object that `arguments` was read as, where that is another text."""


class Unknown(Part):
    """Why a reply's tokens or cost are not known."""

    missing: str
    """`usage`, or the key that the pointer lacks, such as `price` or `price.cache_read`."""
    model: str
    at_most: Annotated[float | None, Field(exclude_if=lambda cost: cost is None)] = None
    """The most that it can have cost, where only a cache rate is missing."""

    @property
    def explanation(self) -> str:
        """The cause and the fix."""
        if self.missing == "usage":
            return (
                f"{self.model} reported no token usage that Pinfold can read; use an endpoint and "
                "API that report it (a Chat Completions stream needs include_usage)"
            )
        return f'no price is known for {self.model}; give it a pointer with "{self.missing}"'


COST_FIELDS = frozenset(
    {"model", "cost", "unknown", "via"}
    | {"input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"}
)
"""Those of a `Reply` that say what was paid, and nothing of its item."""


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
    cache_read_tokens: OmittedIfZero = 0
    cache_write_tokens: OmittedIfZero = 0
    """Both are among the `input_tokens`."""
    cost: float | None = None
    unknown: Annotated[Unknown | None, Field(exclude_if=lambda unknown: unknown is None)] = None
    via: Annotated[Literal["batch", "probe"] | None, Field(exclude_if=lambda via: not via)] = None
    """Where it came from an answer line, which has its cost: by batch, or live before one."""
    native: JsonValue = None
    """Pydantic AI's own message, read only to go on with the conversation live."""

    @property
    def lacks_usage(self) -> bool:
        return self.unknown is not None and self.unknown.missing == "usage"

    @property
    def budgeted_cost(self) -> float | None:
        """The cost, or else its upper bound."""
        return self.unknown.at_most if self.cost is None and self.unknown else self.cost

    @property
    def unknown_or_unpriced(self) -> Unknown | None:
        """`unknown`, also for an unpriced reply of commit 2816551, which did not write that."""
        if self.unknown is None and self.cost is None and self.input_tokens:
            return Unknown(missing="price", model=self.model or "a model")
        return self.unknown


class Usage(Part):
    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """US dollars, or None where the cost of any call is unknown."""
    known_cost: Annotated[float, Field(exclude_if=lambda cost: not cost)] = 0.0
    """Where `cost` is None, that of the other calls."""
    cache_read_tokens: OmittedIfZero = 0
    cache_write_tokens: OmittedIfZero = 0
    calls_without_usage: OmittedIfZero = 0
    calls_without_price: OmittedIfZero = 0
    """Those that had usage, but no price for it."""

    @classmethod
    def of(cls, reply: Reply) -> Self:
        return cls(
            model_calls=1,
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            cost=reply.cost,
            cache_read_tokens=reply.cache_read_tokens,
            cache_write_tokens=reply.cache_write_tokens,
            calls_without_usage=int(reply.lacks_usage),
            calls_without_price=int(reply.unknown is not None and not reply.lacks_usage),
        )

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def least_cost(self) -> float:
        """The cost, or the part of it that is known."""
        return self.known_cost if self.cost is None else self.cost

    @property
    def cached_share(self) -> float:
        """The share of the input tokens that were read from a provider's cache."""
        return self.cache_read_tokens / self.input_tokens if self.input_tokens else 0.0

    def __add__(self, other: "Usage") -> "Usage":
        cost = round(self.least_cost + other.least_cost, 10)
        complete = self.cost is not None and other.cost is not None
        return Usage(
            model_calls=self.model_calls + other.model_calls,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost=cost if complete else None,
            known_cost=0.0 if complete else cost,
            cache_read_tokens=self.cache_read_tokens + other.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            calls_without_usage=self.calls_without_usage + other.calls_without_usage,
            calls_without_price=self.calls_without_price + other.calls_without_price,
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
    effects: Annotated[
        list[tuple[str, ActionResult]], Field(exclude_if=lambda pairs: not pairs)
    ] = []
    """Each action that it asked for, by name, once for each key."""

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
