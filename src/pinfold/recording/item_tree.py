"""Which items of a run are parts or members of which, as its recording tells."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pinfold.recording.reader import Recording
from pinfold.records.recording import (
    FLOW,
    GROUP_TOO_LARGE,
    Call,
    Outcome,
    Reply,
    Status,
    Usage,
    worst,
)
from pinfold.records.runs import base_name


@dataclass(eq=False, slots=True)
class ItemNode:
    """An input item, a part or a group."""

    id: str
    since: int = -1
    """The number of the first step that can have had it. An input item is there before any."""
    parent: "ItemNode | None" = None
    parts: "list[ItemNode]" = field(default_factory=list)
    members: "list[ItemNode]" = field(default_factory=list)
    groups: "list[ItemNode]" = field(default_factory=list)
    left_out: "list[ItemNode]" = field(default_factory=list)
    """The rows that a group went on without. No recording tells them, so a caller adds them."""
    joined: bool = False
    """A join took it as accepted."""

    def with_descendants(self) -> "list[ItemNode]":
        """It and all its parts and members at any depth, each once."""
        found, seen = [self], {self}
        for node in found:
            below = (*node.parts, *node.members, *node.left_out)
            found += (new := [each for each in below if each not in seen])
            seen.update(new)
        return found

    def input_ids(self) -> list[str]:
        """The input items that it was made from."""
        if self.parent:
            return self.parent.input_ids()
        return [row for each in self.members for row in each.input_ids()] or [self.id]


class ItemTree:
    """It needs no end record, so it serves a run that crashed or is still going.

    A group may have the id of an input item. From its step on, that id is then the group's, and
    the input item has the name `ID (input)`, as in the results.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording, self.steps = recording, [s for s in recording.steps if s != FLOW]
        self._nodes = defaultdict[str, list[ItemNode]](list)
        self.groups: list[ItemNode] = []
        self.left_out: list[ItemNode] = []
        """The parts that a join went on without."""
        readers = {"split": self._add_parts, "group": self._add_group, "join": self._add_join}
        for number, step in enumerate(self.steps):
            if read := readers.get(base_name(step)):
                for outcome in recording.outcomes(step):
                    # An agent or a field may have such a name too, but not such an output.
                    output = outcome.output if isinstance(outcome.output, dict) else {}
                    read(outcome, output, number)

    def _add_parts(self, outcome: Outcome, output: dict[str, Any], step: int) -> None:
        if output.keys() == {"parts", "sha256"}:
            parent = self._at(outcome.item, step)
            for number in range(len(parent.parts) + 1, output["parts"] + 1):
                parent.parts.append(part := ItemNode(f"{parent.id}/{number}", step + 1, parent))
                self._nodes[part.id].append(part)

    def _add_group(self, outcome: Outcome, output: dict[str, Any], step: int) -> None:
        too_large = outcome.failure and outcome.failure.code == GROUP_TOO_LARGE
        if too_large or (output.keys() == {"members"} and not outcome.calls):
            members = [self._at(each, step - 1) for each in output.get("members", ())]
            self.groups.append(group := ItemNode(outcome.item, step, members=members))
            self._nodes[group.id].append(group)
            for member in members:
                member.groups.append(group)

    def _add_join(self, outcome: Outcome, output: dict[str, Any], step: int) -> None:
        if outcome.status == "accepted" and not outcome.calls and output.keys() <= {"left_out"}:
            self.left_out += (stopped := [self._at(x, step) for x in output.get("left_out", ())])
            without = {each.id for each in stopped}
            for part in self._at(outcome.item, step).parts:
                part.joined = without.isdisjoint(each.id for each in part.with_descendants())

    def _at(self, item: str, step: int) -> ItemNode:
        nodes = self._nodes[item]
        if not nodes or nodes[0].since > step:
            nodes.insert(0, ItemNode(item))
        return next(each for each in reversed(nodes) if each.since <= step)

    def at(self, step: str, item: str) -> ItemNode:
        """What had this id in that step. A step that the run lacks counts as after its last."""
        return self._at(item, self.steps.index(step) if step in self.steps else len(self.steps))

    def input(self, item: str) -> ItemNode:
        nodes = self._nodes.get(item)
        return nodes[0] if nodes and nodes[0].since < 0 else ItemNode(item)

    def name(self, node: ItemNode) -> str:
        if self._until(node) is None:
            return node.id
        return f"{node.id} ({'input' if node.since < 0 else self.steps[node.since]})"

    def find(self, name: str) -> ItemNode:
        item = name.rpartition(" (")[0]
        namesakes = (*self._nodes[item], self.input(item)) if item in self._nodes else ()
        nodes = (*self._nodes.get(name, ()), *namesakes)
        return next((each for each in nodes if self.name(each) == name), ItemNode(name))

    def _until(self, node: ItemNode) -> int | None:
        return next((n.since for n in self._nodes.get(node.id, ()) if n.since > node.since), None)

    def _steps_of(self, node: ItemNode) -> list[str]:
        return self.steps[max(node.since, 0) : self._until(node)] if node.id else [FLOW]

    def outcomes(self, node: ItemNode) -> list[Outcome]:
        found = (self._recording.outcome(step, node.id) for step in self._steps_of(node))
        return list(filter(None, found))

    def history(self, node: ItemNode) -> Iterator[tuple[str, Outcome | None, list[Call]]]:
        """Each step that touched it, also one that a crash left with no outcome."""
        recording = self._recording
        for step in self._steps_of(node):
            outcome = recording.outcome(step, node.id)
            calls = recording.calls_of(outcome) if outcome else recording.calls(step, node.id)
            if outcome or calls:
                yield step, outcome, calls

    def usage(self, node: ItemNode) -> Usage:
        """Its own, and that of its parts and members."""
        total = Usage()
        for each in node.with_descendants():
            for step in self._steps_of(each):
                if outcome := self._recording.outcome(step, each.id):
                    total += outcome.usage
                    continue
                for call in self._recording.calls(step, each.id):
                    if call.kind == "model" and not call.failure:
                        total += Usage.of(Reply.model_validate(call.response))
        return total

    def status(self, node: ItemNode) -> Status:
        """How far it came, for an item that has no line in the results to say so."""
        if node.joined or node.groups:
            return "accepted"
        outcomes = self.outcomes(node)
        if outcomes and outcomes[-1].status != "accepted":
            return outcomes[-1].status
        ends_in_parts = outcomes and base_name(outcomes[-1].step) == "split"
        return worst(map(self.status, node.parts if ends_in_parts else ()))
