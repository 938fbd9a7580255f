"""What one run derived from the items to erase: their parts, groups, results and flow calls."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from pinfold.documents.file import files_in, restore
from pinfold.history import cases
from pinfold.history.erasure import run_files
from pinfold.history.erasure.field_match import InputLine
from pinfold.history.erasure.terms import Terms, is_distinctive, is_searchable, values_in, words_in
from pinfold.items import group_id
from pinfold.records.recording import FLOW, GROUP_TOO_LARGE
from pinfold.records.runs import base_name
from pinfold.store.runs import Run

_PART = re.compile(r"(.+)/\d+", re.DOTALL)
_FROM_THE_START = -1


class _Group(NamedTuple):
    step: int
    id: str
    members: list[str] | None
    """None where it was too large for them to be recorded."""


class Derivation:
    """A group or a part may have the id of another item. In doubt, a line counts as derived."""

    def __init__(self, run: Run, rows: Mapping[str, InputLine]) -> None:
        self.run, self.rows = run, rows
        self.values = {text for row in rows.values() for text in _texts(row)}
        self.shared: set[str] = set()
        """Those of the `values` that another item has too."""
        self._others: set[str] = set()
        self._since = dict.fromkeys(rows, _FROM_THE_START)
        """For each id to erase, the number of the first step in which it is so."""
        self._steps: dict[str, int] = {}
        self._groups: list[_Group] = []
        self._first_grouped: dict[str, int] = {}
        self._stopped: set[str] = set()
        self.result_ids: set[str] = set()
        if rows:
            self._read_input()
            self._read_recording()
            self._find_groups()
            self.result_ids = {line["id"] for line in self._results() if self.covers_result(line)}

    @property
    def groups(self) -> int:
        return len({each[:2] for each in self._groups if self._covers(each.step, each.id)})

    def covers(self, step: str, item: str) -> bool:
        return step != FLOW and self._covers(self._steps.get(step, len(self._steps)), item)

    def covers_id(self, item: str) -> bool:
        """Whether it is covered in any step."""
        return self._covers(len(self._steps), item)

    def whole_of(self, item: str) -> str:
        """The input item or group that it is, or is a part of."""
        return self._owner(item) or item

    def is_also_another(self, item: str) -> bool:
        return item in self._others

    def covers_result(self, line: cases.ResultLine) -> bool:
        return self._has_rows(line) or (cases.is_of_group(line) and self.covers_id(line["id"]))

    def covers_flow_call(self, call: dict[str, Any]) -> bool:
        """The flow's own calls belong to no item, so only their arguments can tell."""
        words = words_in(call.get("request"), keys=True) if self.rows else set()
        return bool(words and words & self._own_words)

    def names_case(self, case: str) -> bool:
        """A case has the id of its row or group, or where no group was made, its column's value."""
        columns = filter(None, self.run.end.grouped_by if self.run.end else ())
        values = (row["fields"].get(name) for name in columns for row in self.rows.values())
        return self._owner(case) in self._since or case in map(group_id, values)

    def _covers(self, step: int, item: str) -> bool:
        if not self.rows:
            return False
        # With no owner it is a group whose outcome a crash lost, so its members are unknown.
        owner = self._owner(item)
        return owner is None or self._since.get(owner, step + 1) <= step

    def _owner(self, item: str) -> str | None:
        while not (item in self._since or item in self._others or item in self._first_grouped):
            if not (part := _PART.fullmatch(item)):
                return None
            item = part[1]
        return item

    def _has_rows(self, line: cases.ResultLine) -> bool:
        return any(row in self.rows for row in cases.rows_of(line))

    def _erase_from(self, step: int, item: str) -> None:
        self._since[item] = min(step, self._since.get(item, step))

    def _read_input(self) -> None:
        for _, row in run_files.input_lines(self.run):
            if row["id"] not in self.rows:
                self._others.add(row["id"])
                self.shared |= self.values.intersection(values_in(row))

    def _read_recording(self) -> None:
        for entry in run_files.entries(self.run):
            if entry["entry"] != "outcome" or entry["step"] == FLOW:
                continue
            step, item = self._steps.setdefault(entry["step"], len(self._steps)), entry["item"]
            kind = base_name(entry["step"])
            output = entry["output"] if isinstance(entry["output"], dict) else {}
            too_large = (entry["failure"] or {}).get("code") == GROUP_TOO_LARGE
            if kind == "group" and (too_large or output.keys() == {"members"}):
                self._groups.append(_Group(step, item, output.get("members")))
                self._first_grouped.setdefault(item, step)
            elif kind == "split" and output.keys() == {"parts", "sha256"}:
                parts = range(1, output["parts"] + 1) if self._covers(step, item) else ()
                for namesake in self._others.intersection(f"{item}/{n}" for n in parts):
                    self._erase_from(step + 1, namesake)
            if entry["status"] != "accepted" and (owner := self._owner(item)) in self.rows:
                self._stopped.add(str(owner))

    def _find_groups(self) -> None:
        if not self._groups:
            return
        # A group also knows the ids of the rows that it went on without. Its outcome does not.
        known = [
            line["id"]
            for line in self._results()
            if cases.is_of_group(line) and self._has_rows(line)
        ]
        if ids := list(filter(is_searchable, self._stopped)):
            left_out = Terms(ids)
            for entry in run_files.entries(self.run):
                grouped = self._first_grouped.get(self._owner(entry["item"]) or "")
                in_group = (
                    grouped is not None and self._steps.get(entry["step"], grouped) >= grouped
                )
                if in_group and left_out.found_in(entry):
                    known.append(entry["item"])
        for owner in map(self._owner, known):
            if owner in self._first_grouped:
                self._erase_from(self._first_grouped[owner], owner)
        for step, item, members in sorted(self._groups, key=lambda each: each.step):
            if members is None or any(self._covers(step - 1, each) for each in members):
                self._erase_from(step, item)

    def _results(self) -> Iterator[cases.ResultLine]:
        for end in run_files.ends(self.run):
            yield from (line.value for line in run_files.result_lines(self.run, end))

    @cached_property
    def _own_words(self) -> set[str]:
        """The words of the items and their outputs that no other item has."""
        own = words_in(list(self.rows.values()))
        for entry in run_files.entries(self.run):
            if self.covers(entry["step"], entry["item"]):
                own |= words_in([entry["item"], entry.get("output")])
        for entry in run_files.entries(self.run):
            if not self.covers(entry["step"], entry["item"]):
                own -= words_in(entry.get("output"), keys=True)
        for _, row in run_files.input_lines(self.run):
            if row["id"] not in self.rows:
                own -= words_in(row, keys=True)
        return own


def _texts(row: InputLine) -> set[str]:
    """The values that would give the item away, if they were found elsewhere."""
    found = set(filter(is_distinctive, values_in(row["fields"])))
    for file in files_in(restore(row["fields"], row.get("files", ()))):
        found -= {file.media_type, str(file.size), file.sha256}
    return found | set(filter(is_searchable, [row["id"]]))
