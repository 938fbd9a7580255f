"""A suite's rows with all their columns: as `case` in expressions, and whether they are filled."""

from collections.abc import Iterable, Sequence
from typing import Any

from pinfold import tables
from pinfold.errors import UsageError
from pinfold.experiments.evals.expectations import Expression
from pinfold.gate.expressions import ConditionError
from pinfold.history.cases import CaseRows, ResultLine, is_of_group, rows_of
from pinfold.specs import Suite
from pinfold.specs.suites import TODO_COLUMN


class SuiteRows:
    def __init__(self, rows: Sequence[tables.Row], suite: Suite) -> None:
        self.by_id = {row.id: {"id": row.id, **row.fields} for row in rows}
        self.columns = dict.fromkeys(["id", *(column for row in rows for column in row.fields)])
        self.withheld = [each for each in self.columns if suite.withholds(each)]
        hidden = set(self.withheld)
        self.visible = [
            tables.Row(row.id, {k: v for k, v in row.fields.items() if k not in hidden}, row.line)
            for row in rows
        ]
        """The rows as the flow gets them."""

    def of_line(self, line: ResultLine) -> dict[str, Any]:
        """The `case` that a result was made from."""
        rows = [self.by_id[row] for row in dict.fromkeys(rows_of(line))]
        return _group_case(line.get("parent") or line["id"], rows) if is_of_group(line) else rows[0]

    def of_case(self, case: CaseRows) -> dict[str, Any]:
        rows = [self.by_id[row.id] for row in case.rows]
        return _group_case(case.id, rows) if case.grouped_by else rows[0]

    def is_unfilled(self, rows: Iterable[tables.Row]) -> bool:
        """Whether these rows of one case are marked, and nobody has said what they expect."""
        found = [self.by_id[row.id] for row in rows]
        filled = {name for row in found for name in self.withheld if not _is_blank(row.get(name))}
        return filled == {TODO_COLUMN}

    def evaluate(self, expression: Expression, case: dict[str, Any]) -> Any:
        """For an expression on `case` alone, whose failure is the suite's and no bundle's."""
        # A row of JSON may leave out a column. One on which a group's rows differ is not null.
        given = {name for row in [case, *_members(case)] for name in row}
        absent = {name: None for name in self.columns if name not in given}
        for each in case, absent | case:
            try:
                return expression.value({"case": each})
            except (ConditionError, UsageError):
                continue
        fix = "compare values of one type, as a CSV file's cells are all text"
        if differing := sorted(given - set(case)):
            fix = f'its rows differ in "{differing[0]}", which only case.members can then tell'
        raise UsageError(
            f"{expression.where}: this cannot be evaluated for the case {case['id']}; {fix}"
        )

    def selects(self, where: Expression, case: CaseRows) -> bool:
        try:
            selected = self.evaluate(where, self.of_case(case))
        except UsageError:
            if self.is_unfilled(case.rows):  # It may read what is yet to be filled in.
                return False
            raise
        if not isinstance(selected, bool):
            raise UsageError(
                f"{where.where}: this gives neither true nor false for the case {case.id}; "
                'compare the value, as in case.legal == "yes"'
            )
        return selected


def _members(case: dict[str, Any]) -> list[dict[str, Any]]:
    members = case.get("members")
    return [each for each in members if isinstance(each, dict)] if isinstance(members, list) else []


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _group_case(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Each column on which the rows agree, so that an expected value need be in only one."""
    agreed = {}
    for column in dict.fromkeys(column for row in rows for column in row):
        values = [row[column] for row in rows if column in row]
        first, *others = [each for each in values if each not in (None, "")] or values[:1]
        if all(each == first for each in others):
            agreed[column] = first
    return agreed | {"id": name, "members": rows}
