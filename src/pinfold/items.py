"""An item on its way through a flow, and the files that hold items between steps."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue

from pinfold.documents.file import restore
from pinfold.records.encoding import Part, dumps
from pinfold.records.recording import Failure, Outcome, Status, Violation

INPUT_SUFFIX = " (input)"
"""Ends an input item's id in the results, where a part or a group has the same id."""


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

    @property
    def parent(self) -> str | None:
        """For a part that `split` made, the id of the item that it is a part of."""
        return None


@dataclass(frozen=True)
class ItemPart(Item):
    """A class of its own, since an item's JSON is in recorded requests, and must not change."""

    parent_id: str = field(kw_only=True)

    @property
    def parent(self) -> str:
        return self.parent_id


def group_id(value: Any) -> str:
    """The id of the group of the items that have this value."""
    return "(none)" if value in (None, "") else value if isinstance(value, str) else dumps(value)


class Stop(Part):
    """Where and why an item was rejected or errored."""

    step: str
    item: str
    """The id under which that step had it: a part's, where a part stopped its parent."""
    status: Status
    violations: list[Violation] = []
    failure: Failure | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> Self:
        return cls(**{name: getattr(outcome, name) for name in cls.model_fields})


class ItemState(Part):
    """An item with its status so far. The input snapshot has `id`, `fields` and `files`."""

    id: str
    fields: dict[str, JsonValue]
    files: list[str] = []
    """The hashes of the files that `fields` refers to."""
    outputs: dict[str, JsonValue] = {}
    stops: list[Stop] = []
    """Why it is not accepted, the reason to report first. A rescue makes up for all of them."""
    retrying: bool = False
    """`rejected` or `errored` has handed it on. Its `stops` stand until a step answers it."""
    escalated: list[tuple[str, str]] = []
    """While it is being tried again: each step that had stopped it or its parent, and that id.
    The last is the one that it was last handed on from."""

    position: str = ""
    """Sorts in input order. It is empty while the item's line in its file says as much."""
    made_by: str = ""
    """Which split or grouping made it. Items with one id are the same only if this is too."""
    inputs: list[str] | None = None
    """For a part or a group, the ids of the input items that it was made from."""
    group_file: Path | None = None
    """For a part of a group, the file that has `inputs` and `left_out`, once for all its parts."""
    parent: str | None = None
    parts: int = 0
    """How many parts its last `split` made."""
    inherits: bool = False
    """It is a part whose outputs are all its parent's."""
    left_out: list[str] = []
    """For a group, the input items that belong in it and were not accepted."""
    carried: bool = False
    """`split` or `group` made nothing of it. It only goes along, to be accounted for."""
    waiting: bool = False
    """It waits for a batch or a person, so no later step of this attempt takes it."""

    @property
    def item(self) -> Item:
        fields = restore(self.fields, self.files)
        if self.parent is None:
            return Item(self.id, fields, self.outputs)
        return ItemPart(self.id, fields, self.outputs, parent_id=self.parent)

    @property
    def active(self) -> bool:
        """Whether the next step takes it."""
        return not (self.carried or self.waiting) and (self.retrying or not self.stops)

    @property
    def status(self) -> Status:
        return self.stops[0].status if self.stops else "accepted"

    @property
    def input_ids(self) -> list[str]:
        return [self.id] if self.inputs is None else self.inputs

    def with_inputs(self) -> Self:
        """With its group's `inputs` and `left_out` as its own."""
        if self.group_file is None:
            return self
        return self.but(group_file=None, **json.loads(self.group_file.read_bytes()))

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def stopped_by(self, *stops: Stop) -> Self:
        return self.but(stops=list(stops), retrying=False)

    def with_field(self, name: str, value: JsonValue) -> Self:
        return self.but(fields=self.fields | {name: value})

    def with_output(self, name: str, output: JsonValue) -> Self:
        earlier = {key: each for key, each in self.outputs.items() if key != name}
        outputs = earlier | {name: output}
        return self.but(outputs=outputs, stops=[], retrying=False, inherits=False)

    def result(self) -> dict[str, JsonValue]:
        """Its line in a results file."""
        stop = self.stops[0] if self.stops else None
        earlier = {} if stop else dict(self.outputs)
        agent, output = earlier.popitem() if earlier else (None, None)
        lineage: dict[str, Any] = {
            "parent": self.parent,
            "inputs": self.inputs,
            "left_out": self.left_out,
            "failed_part": stop and stop.item != self.id and stop.item,
        }
        return {
            "id": self.id,
            "status": self.status,
            "output": output,
            "violations": [
                {"step": stop.step, "rule": each.rule, "message": each.message}
                for each in stop.violations
            ]
            if stop
            else [],
            "error": stop.failure.message if stop and stop.failure else None,
            "agent": agent,
            "earlier": earlier,
            **{key: value for key, value in lineage.items() if value},
        }


@dataclass(frozen=True)
class ItemFile:
    """Item states as JSON Lines, so that memory stays flat. It iterates over the active items."""

    path: Path
    active: int
    carried: int = 0
    waiting: int = 0

    @classmethod
    def write(cls, path: Path, states: Iterable[ItemState]) -> Self:
        active = carried = waiting = 0
        with path.open("wb") as file:
            for state in states:
                active, carried = active + state.active, carried + state.carried
                waiting += state.waiting
                file.write(state.model_dump_json(exclude_defaults=True).encode() + b"\n")
        return cls(path, active, carried, waiting)

    def states(self) -> Iterator[ItemState]:
        with self.path.open("rb") as file:
            yield from map(ItemState.model_validate_json, file)

    def positioned(self) -> Iterator[ItemState]:
        """The states, each with its `position`, for a step that drops, adds or reorders lines."""
        for line, state in enumerate(self.states()):
            yield state if state.position else state.but(position=f"{line:012d}")

    def __len__(self) -> int:
        return self.active

    def __iter__(self) -> Iterator[Item]:
        return (state.item for state in self.states() if state.active)
