"""An item on its way through a flow, and the files that hold items between steps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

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
    """An item with its status so far. The input snapshot has only `id` and `fields`."""

    id: str
    fields: dict[str, JsonValue]
    outputs: dict[str, JsonValue] = {}
    status: Status = "accepted"
    step: str | None = None
    """The step that rejected or errored it."""
    violations: list[Violation] = []
    failure: Failure | None = None

    @property
    def item(self) -> Item:
        return Item(self.id, self.fields, self.outputs)

    @property
    def accepted(self) -> bool:
        return self.status == "accepted"

    def stopped_by(self, outcome: Outcome) -> "ItemState":
        stop = ("status", "step", "violations", "failure")
        return self.model_copy(update={name: getattr(outcome, name) for name in stop})

    def result(self) -> dict[str, JsonValue]:
        """Its line in a results file."""
        earlier = dict(self.outputs) if self.accepted else {}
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


@dataclass(frozen=True)
class ItemFile:
    """Item states as JSON Lines, so that memory stays flat. It iterates over the accepted items."""

    path: Path
    accepted: int

    @classmethod
    def write(cls, path: Path, states: Iterable[ItemState]) -> Self:
        accepted = 0
        with path.open("wb") as file:
            for state in states:
                accepted += state.accepted
                file.write(state.model_dump_json().encode() + b"\n")
        return cls(path, accepted)

    def states(self) -> Iterator[ItemState]:
        with self.path.open("rb") as file:
            yield from map(ItemState.model_validate_json, file)

    def __len__(self) -> int:
        return self.accepted

    def __iter__(self) -> Iterator[Item]:
        return (state.item for state in self.states() if state.accepted)
