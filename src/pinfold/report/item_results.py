"""What became of each input item, part and group of a run, from its results and its recording."""

import json
import sqlite3
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pinfold.history.cases import ResultLine, is_of_group, rows_of
from pinfold.items import ItemState, Stop
from pinfold.recording.item_tree import ItemNode, ItemTree
from pinfold.records.recording import Outcome
from pinfold.report.attachments import without_content
from pinfold.report.formatting import result_details

Kind = Literal["item", "part", "group"]


class ShownResult(NamedTuple):
    name: str
    status: str
    """That of a results line, or else `unfinished` or `no result`."""
    marks: list[str]
    """`repaired` and `rescued`, where that happened to an accepted item or to a part of it."""
    text: str
    """Its outputs, or why it was stopped."""
    outcomes: list[Outcome]
    left_out: list[str]

    @property
    def stopped(self) -> bool:
        return self.status not in ("accepted", "unfinished")

    @property
    def stops(self) -> list[Outcome]:
        return [each for each in self.outcomes if each.status != "accepted"]


def kind_of(node: ItemNode) -> Kind:
    return "part" if node.parent else "item" if node.since < 0 else "group"


class ItemResults:
    """A line of the results has the last word. `lines` is None for a run with no results."""

    def __init__(self, tree: ItemTree, lines: Iterable[ResultLine] | None) -> None:
        self._tree, self._finished = tree, lines is not None
        self._lines = sqlite3.connect("")
        self._lines.execute("CREATE TABLE lines (kind, name, line, PRIMARY KEY (kind, name))")
        rows = ((*_key(line), json.dumps(line)) for line in lines or ())
        self._lines.executemany("INSERT OR REPLACE INTO lines VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        self._lines.close()

    def of(self, node: ItemNode) -> ShownResult:
        name, outcomes = self._tree.name(node), self._tree.outcomes(node)
        parts = [self.of(each) for each in node.parts]
        line = self._line(node) or self._inferred_line(node, outcomes, parts)
        fields = result_details(without_content(line))
        text = " · ".join(f"{label}: {value}" for label, value in fields)
        marks = {mark for each in parts for mark in each.marks}
        for each in outcomes:
            if each.status != "accepted":
                marks.add("rescued")
            elif each.catches:
                marks.add("repaired")
        shown = sorted(marks) if line["status"] == "accepted" else []
        return ShownResult(name, line["status"], shown, text, outcomes, line.get("left_out", []))

    def _line(self, node: ItemNode) -> ResultLine | None:
        key = kind_of(node), node.id if node.since < 0 else self._tree.name(node)
        query = "SELECT line FROM lines WHERE kind = ? AND name = ?"
        row = self._lines.execute(query, key).fetchone()
        return json.loads(row[0]) if row else None

    def _inferred_line(
        self, node: ItemNode, outcomes: list[Outcome], parts: list[ShownResult]
    ) -> ResultLine:
        state, taken = ItemState(id=node.id, fields={}), node.joined or node.groups
        reshaping = {self._tree.steps[node.since]} if kind_of(node) == "group" else set()
        reshaping |= {self._tree.steps[each.since - 1] for each in node.parts}
        if not taken and parts and outcomes[-1].step in reshaping:
            # The flow ended in its parts, and their own lines say more than the recording does.
            if stopped := [each for each in parts if each.stopped]:
                worst = min(stopped, key=lambda each: each.status != "errored")
                return state.result() | {"status": worst.status, "failed_part": worst.name}
        elif self._tree.status(node) != "accepted":
            return state.stopped_by(Stop.of(outcomes[-1])).result()
        passed = (x for x in outcomes if x.status == "accepted" and x.step not in reshaping)
        line = state.but(outputs={each.step: each.output for each in passed}).result()
        if not self._finished:
            return line if node.joined else line | {"status": "unfinished"}
        dropped = kind_of(node) == "item" and not (taken or parts)
        return line | {"status": "no result"} if dropped else line


def _key(line: ResultLine) -> tuple[Kind, str]:
    if "parent" in line:
        return "part", line["id"]
    return ("group", line["id"]) if is_of_group(line) else ("item", rows_of(line)[0])
