"""What a run stores of its batches. Only an `Answer` and a `BatchRequest` hold an item's text."""

from datetime import datetime
from typing import Literal

from pydantic import JsonValue

from pinfold.records.encoding import Part, Record
from pinfold.records.recording import Reply
from pinfold.records.runs import Process

ANSWERS = "answers"
"""What follows the attempt's number in the name of a segment of answers."""

Api = Literal["chat", "responses", "messages"]
BatchOutcome = Literal["ended", "refused", "not created", "queue full", "throttled"]
"""After the first two, each question has its answer. After the others, none has."""


class Destination(Part):
    """What the requests of one batch have in common."""

    pointer: str
    model: str
    api: Api
    headers: tuple[tuple[str, str], ...] = ()


class Amount(Part):
    tokens: int = 0
    usd: float = 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(tokens=self.tokens + other.tokens, usd=self.usd + other.usd)


class BatchRequest(Part):
    """The `request` of a question that waits for a batch."""

    to: Destination
    body: dict[str, JsonValue]
    files: list[str] = []
    """The input files that `body` names by hash, in place of their bytes."""
    answers: int = 0
    """How many its attempt had for it, none of use."""
    budget: Amount | None = None
    """The least that its policies allow the run. Zero is no limit."""
    at_most: Amount | None = None
    """What it counts for against that, until it is answered."""


class Result(Part):
    """What came of one request."""

    kind: Literal["answered", "failed", "refused", "withdrawn", "live"]
    """A provider's error is `failed`, and Pinfold's own is `refused`. The last two are to be asked
    again: `withdrawn` since the run cancelled its batch, and `live` with no batch."""
    status: int | None = None
    response: str = ""
    """The body, or the reason for a refusal."""


class Answer(Result):
    """A line of a recording. A batch that has ended has one for each of its questions."""

    entry: Literal["answer"] = "answer"
    id: str
    step: str
    item: str
    batch: int
    paid: Reply | None = None
    """Its tokens and cost, which count whether or not a call ever takes it."""


class Intent(Record):
    """These questions are about to be sent, and nobody else may send them."""

    token: str
    """Random. The provider is given it, so that the batch can be found again."""
    attempt: int
    by: Process
    at: datetime
    to: Destination
    questions: list[str]
    reserved: Amount = Amount()
    alone: bool = True
    """The run had nothing else in this model's queue."""
    probe: str | None = None
    """The step, where this is its one request that is tried live."""
    instead: Result | None = None
    """Where nothing is to be sent, what each question gets."""


class Receipt(Record):
    provider_id: str


class Doubt(Record):
    """No receipt is to be expected. From now on the sender may not begin to create the batch."""

    at: datetime


class Closing(Record):
    outcome: BatchOutcome
    at: datetime
    segments: list[str] = []
    """Where its answers were stored. An erasure may rename them."""

    @property
    def has_answers(self) -> bool:
        return self.outcome in ("ended", "refused")
