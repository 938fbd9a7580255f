"""What a run puts before a person, and what the person decides."""

from datetime import datetime
from typing import Any

from pydantic import JsonValue

from pinfold import hashes
from pinfold.records.encoding import Part, Record
from pinfold.records.recording import Violation

APPROVAL = "approval"
"""The rule that rejects a denied item, and the check that a person's corrections are put under."""
DENIED = "denied"
"""The code of that rule's violation."""


def is_denial(violations: list[Violation]) -> bool:
    return any(each.code == DENIED for each in violations)


class ProposedAction(Part):
    name: str
    key: str
    arguments: dict[str, JsonValue]


class Proposal(Part):
    """All that one item is about to set off in one step, and all that a decision is bound to."""

    run_id: str
    step: str
    item: str
    fields: dict[str, JsonValue]
    """The item's fields, and its other outputs by name."""
    output: JsonValue
    actions: list[ProposedAction]
    mapped: bool
    """The one argument is the whole item, so correcting the output corrects it too."""

    @property
    def id(self) -> str:
        """Always worked out from the content, since any worker can write a question."""
        return hashes.digest(self.model_dump(mode="json"))


class Edit(Part):
    """A proposal's output, and each action's arguments, as a person has corrected them."""

    output: JsonValue
    arguments: list[dict[str, JsonValue]] = []
    """Empty where the proposal is `mapped`."""


class Constraints(Part):
    """What a gate requires of an output, or of a call's arguments."""

    json_schema: dict[str, Any] = {}
    rules: dict[str, str] = {}
    choices: dict[str, list[JsonValue]] = {}


class GateExcerpt(Part):
    """The part of a gate that needs no project code, by which a correction is refused at once."""

    output: Constraints
    arguments: dict[str, Constraints] = {}
    """By action."""
    sees: list[str]
    """The fields that are the rules' `item`."""
    params: dict[str, JsonValue]


class ApprovalQuestion(Part):
    """The request of a `Question` that waits for a person."""

    proposal: Proposal
    conditions: list[str]
    """Those of the policy that hold it. With none, only a rollback does."""
    gate: GateExcerpt | str
    """Or else why it cannot be corrected."""
    after: int = 0
    """The number of the last decision on it that the run has used up."""
    refused: list[Violation] = []
    """Why the gate did not pass that decision's correction."""


class Decision(Record):
    """decisions/RUN/PROPOSAL/NUMBER.json. Only one that no longer stands is followed by another."""

    format: int = 2
    proposal: Proposal
    number: int
    approved: bool
    edit: Edit | None
    by: str
    at: datetime
    reason: str | None
    rollback: str | None
    """The rollback of the run's bundle that the person was told of, as CHANNEL/RELEASE."""
    announced: bool
    """Whether its maker had a Prefect server to tell. If not, the run tells its own."""
    writer: str


class ApprovalResult(Part):
    """The response of an `approval` call: a decision, and the gate's verdict on its correction."""

    number: int
    approved: bool
    by: str
    at: datetime
    reason: str | None
    rollback: str | None
    edit: Edit | None
    refused: list[Violation] = []


class Announcement(Record):
    """The requests or the decisions that a Prefect event has told of."""

    names: list[str]
