"""One item on its way through a flow."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import JsonValue

from pinfold.records.encoding import Part
from pinfold.records.recording import Failure, Outcome, Status, Violation


@dataclass(frozen=True)
class Item:
    """An input row with the outputs that have passed the gate. `item["text"]` is a field."""

    id: str
    fields: dict[str, Any]
    outputs: dict[str, Any] = field(default_factory=dict)
    """By agent, in the order that they ran."""

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def __contains__(self, name: object) -> bool:
        return name in self.fields

    @property
    def output(self) -> Any:
        """The last agent's output."""
        return next(reversed(self.outputs.values()), None)


class ItemState(Part):
    """An item with its fate so far. The input snapshot is rows with only `id` and `fields`."""

    id: str
    fields: dict[str, JsonValue]
    outputs: dict[str, JsonValue] = {}
    status: Status = "accepted"
    step: str | None = None
    """Where it was rejected or errored."""
    violations: list[Violation] = []
    failure: Failure | None = None

    @property
    def item(self) -> Item:
        return Item(self.id, self.fields, self.outputs)

    def stopped_by(self, outcome: Outcome) -> "ItemState":
        stop = ("status", "step", "violations", "failure")
        return self.model_copy(update={name: getattr(outcome, name) for name in stop})

    def result(self) -> dict[str, JsonValue]:
        """Its line in a results file."""
        earlier = dict(self.outputs) if self.status == "accepted" else {}
        agent, output = earlier.popitem() if earlier else (None, None)
        return {
            "id": self.id,
            "status": self.status,
            "output": output,
            "violations": [
                {"step": self.step, "rule": each.rule, "message": each.message}
                for each in self.violations
            ],
            "error": self.failure.message if self.failure else None,
            "agent": agent,
            "earlier": earlier,
        }
