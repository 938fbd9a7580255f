"""Cases: the input rows that are run and judged together, and the results lines made from them.

A case is one row with all its parts, or all the rows of a group. Evals, ablations, diagnoses, forks
and diffs count, sample and compare cases, and never rows or lines.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold import cache
from pinfold.engine import inputs, outputs
from pinfold.items import INPUT_SUFFIX, group_id
from pinfold.records.recording import Status, worst
from pinfold.records.runs import Counts
from pinfold.store.runs import Run
from pinfold.tables import Row

ResultLine = dict[str, Any]
GroupedBy = Collection[str | None]
"""As in a run's end record: input columns, and None where only the results tell the groups."""


@dataclass(frozen=True)
class CaseRows:
    id: str
    rows: list[Row]
    grouped_by: frozenset[str | None] = frozenset()
    """The groupings under which these rows are known to be whole."""


@dataclass(frozen=True)
class CaseResult:
    case: CaseRows
    lines: list[ResultLine]

    @property
    def missing(self) -> list[str]:
        """The rows that no line accounts for."""
        found = {row for line in self.lines for row in rows_of(line)}
        return [row.id for row in self.case.rows if row.id not in found]

    @property
    def status(self) -> Status:
        statuses = [line["status"] for line in self.lines]
        return worst([*statuses, "rejected"] if self.missing else statuses)

    @property
    def reasons(self) -> list[str]:
        """Why it is not accepted. It is empty if it is."""
        stopped = (line for line in self.lines if line["status"] != "accepted")
        return [
            *(self.about(line, outputs.failure_reason(line)) for line in stopped),
            *(f"the flow returned no result for {row}" for row in self.missing),
        ]

    def about(self, line: ResultLine, reason: str) -> str:
        """The reason, after the id of the part or member that it is about."""
        item = line.get("failed_part") or line["id"]
        return reason if item == self.case.id else f"{item}: {reason}"


class ResultIndex:
    """The lines of a results file that fits in memory, by the rows that they were made from."""

    def __init__(self, lines: Iterable[ResultLine] = (), grouped_by: GroupedBy = ()) -> None:
        self.grouped_by = frozenset(grouped_by)
        self.lines = [line for line in lines if grouped_by or not is_of_group(line)]
        self._by_row = defaultdict[str, list[int]](list)
        for number, line in enumerate(self.lines):
            for row in rows_of(line):
                self._by_row[row].append(number)

    def of(self, case: CaseRows) -> CaseResult:
        numbers = {number for row in case.rows for number in self._by_row.get(row.id, ())}
        return CaseResult(case, [self.lines[number] for number in sorted(numbers)])


def outputs_of(line: ResultLine) -> dict[str, Any]:
    """Every output in a results line, by step, in the order that they ran."""
    return dict(line["earlier"]) | ({line["agent"]: line["output"]} if line["agent"] else {})


def comparable_id(line: ResultLine) -> str:
    """Its id whatever rows ran beside it: a row is renamed where a part or a group has its id."""
    return str(line["id"]).removesuffix(INPUT_SUFFIX)


def rows_of(line: ResultLine) -> list[str]:
    """The ids of the input rows that a line stands for."""
    return [*line.get("inputs", [line["id"]]), *line.get("left_out", ())]


def is_of_group(line: ResultLine) -> bool:
    """Whether it is a group's line or that of a group's part, even if the group has one row."""
    first, *others = line.get("inputs", [line["id"]])
    if "parent" in line:
        return bool(others) or not line["id"].startswith(f"{first}/")
    return "inputs" in line and line["id"] != f"{first}{INPUT_SUFFIX}"


def rows_in(cases: Iterable[CaseRows]) -> list[Row]:
    return [row for case in cases for row in case.rows]


def connect(
    rows: Iterable[Row], grouped_by: GroupedBy = (), lines: Iterable[ResultLine] = ()
) -> list[CaseRows]:
    """Make one case of all rows that share a value in a grouping column, or share a line."""
    if not grouped_by:
        return [CaseRows(row.id, [row]) for row in rows]
    rows, columns = list(rows), sorted(filter(None, grouped_by))
    leaders = {row.id: row.id for row in rows}

    def leader(row: str) -> str:
        while (above := leaders[row]) != row:
            leaders[row], row = leaders[above], above
        return row

    links: list[tuple[str, list[str]]] = []
    for column in columns:
        by_value = defaultdict[str, list[str]](list)
        for row in rows:
            by_value[group_id(({"id": row.id} | row.fields).get(column))].append(row.id)
        links += by_value.items()
    by_kind = sorted(lines, key=is_of_group, reverse=True)  # A group names its case, if it has one.
    links += [(line.get("parent") or line["id"], rows_of(line)) for line in by_kind]
    for _, (first, *others) in links:
        for other in others:
            leaders[leader(other)] = leader(first)
    names = {leader(linked[0]): name for name, linked in reversed(links)}
    found = defaultdict[str, list[Row]](list)
    for row in rows:
        found[leader(row.id)].append(row)
    return [CaseRows(names.get(k, k), each, frozenset(grouped_by)) for k, each in found.items()]


def of_run(run: Run, scratch: Path) -> Iterator[CaseResult]:
    """A stored run's cases in input order. Only a run that returns groups is held in memory."""
    found = _of_run(run, scratch)
    # A case that waits, or whose group was erased, has no result, which is no failure of the flow.
    return (
        (each for each in found if not each.missing)
        if run.end and run.end.results and (run.erased_groups or run.end.waiting)
        else found
    )


def _of_run(run: Run, scratch: Path) -> Iterator[CaseResult]:
    rows, lines = inputs.stored_rows(run, scratch), stored_lines(run, scratch)
    if run.end and run.end.grouped_by:
        index = ResultIndex(lines, run.end.grouped_by)
        yield from map(index.of, connect(rows, index.grouped_by, index.lines))
        return
    own = (line for line in lines if not is_of_group(line))
    by_row = ((row, list(each)) for row, each in itertools.groupby(own, lambda x: rows_of(x)[0]))
    ahead = next(by_row, None)
    for row in rows:
        found = []
        if ahead and ahead[0] == row.id:
            found, ahead = ahead[1], next(by_row, None)
        yield CaseResult(CaseRows(row.id, [row]), found)


def summaries(run: Run, scratch: Path) -> Iterator[ResultLine]:
    """The lines of groups that were merged in beside their rows' own. They belong to no case."""
    if run.end and not run.end.grouped_by and any(each.kind == "group" for each in run.end.steps):
        yield from filter(is_of_group, stored_lines(run, scratch))


def stored_lines(run: Run, scratch: Path) -> Iterator[ResultLine]:
    if run.end and run.end.results:
        if not (path := scratch / f"results-{run.id}.jsonl").exists():
            run.download_results(path)
        yield from outputs.read_results(path)


def count(run: Run) -> Counts:
    """The statuses of an ended run's cases."""
    assert run.end
    kinds = [step.kind for step in run.end.steps]
    reshaped = "group" in kinds or kinds.count("split") > kinds.count("join")
    if not reshaped and run.end.counts.total == run.plan.input.items:
        return run.end.counts
    counts = Counts()
    with cache.scratch() as scratch:
        for result in of_run(run, scratch):
            counts = counts.plus(result.status)
    return counts
