"""`pinfold cases`: add a run's items to its flow's suite, with their answers left for a person."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pydantic import JsonValue

from pinfold import cache, hashes
from pinfold.artifacts.catalog import Catalog
from pinfold.bundles import tracked_data
from pinfold.bundles.project import Project
from pinfold.documents.file import File, files_in
from pinfold.engine import file_inputs
from pinfold.errors import UsageError
from pinfold.experiments import forks
from pinfold.experiments.evals import suites
from pinfold.history import cases
from pinfold.history.cases import CaseRows
from pinfold.items import group_id
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.specs import Suite
from pinfold.specs.suites import TODO_COLUMN
from pinfold.store import runs
from pinfold.store.file_cache import FileCache
from pinfold.tables import Row, column_name
from pinfold.tables.appending import EditableTable
from pinfold.tables.appending.text import Fields, as_text


@dataclass
class AddedCases:
    run_id: str
    table: str
    added: int = 0
    """Cases. A group of rows is one."""
    ids: dict[str, str] = field(default_factory=dict)
    """For each input row that was added, its id in the table."""
    present: int = 0
    """The chosen cases that the table had already."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each chosen case that the table cannot take."""
    to_fill: list[str] = field(default_factory=list)
    """The columns that are left for a person."""
    dvc_add: list[str] = field(default_factory=list)
    """What DVC keeps and has changed."""


def add_cases(
    project: Project, run: runs.Run, *, rejected: bool = False, items: Sequence[str] = ()
) -> AddedCases:
    """Add the rejected cases, or the cases that `items` are in, or else all of the run's."""
    if rejected and items:
        raise UsageError("give --rejected or --item, not both")
    chosen = _choose(run, rejected, items)
    table = _SuiteTable(project, run, [row for case in chosen for row in case.rows])
    for case in chosen:
        table.offer(case)
    return table.save()


def _choose(run: runs.Run, rejected: bool, items: Sequence[str]) -> list[CaseRows]:
    if not (run.end and run.end.results):
        raise UsageError(f"run {run.id} has no results; let it finish, or resume it")
    if run.id in runs.being_erased(run.folder.store):
        raise UsageError(f"run {run.id} is being erased from; let pinfold gc --where finish first")
    with cache.scratch() as scratch:
        if items:
            named = [each.case for item in items for each in forks.cases_with(run, item, scratch)]
            return list({case.rows[0].id: case for case in named}.values())
        return [
            each.case
            for each in cases.of_run(run, scratch)
            if not rejected or any(line["status"] == "rejected" for line in each.lines)
        ]


class _SuiteTable:
    """A suite's table, and the rows and files that are about to be added to it."""

    def __init__(self, project: Project, run: runs.Run, offered: list[Row]) -> None:
        flow, store = run.plan.flow, run.folder.store
        suite = suites.read_suite(project, flow).validate(Suite)
        self._run, self._suite = run, suite
        self._path = project.root / Path(suite.cases).expanduser()
        if "://" in suite.cases or file_inputs.names_files(str(self._path), store):
            raise UsageError(
                f"the cases of {flow} are in {suite.cases}, which is no table on this machine; set "
                '"cases" in its suite to one, such as data/cases.csv'
            )
        self._tracked = tracked_data.prepare_edit(project, self._path)
        self._files = list(project.section(flow).run.files if suite.files is None else suite.files)
        self._folder = f"{self._path.name.partition('.')[0]}-files"
        known = store.manifest(run.plan.bundle_id).flows[flow]
        # DVC's link leads into its cache, and must be replaced. Any other is followed.
        target = self._path if self._tracked else self._path.resolve()
        self._table = EditableTable(
            target, suite.cases, [*known.needs, *self._files], suite.encoding
        )
        agents = Catalog.read(project.root).agents
        self._sees_id = any("id" in agents[name].sees for name in known.agents if name in agents)

        fields = dict.fromkeys(name for row in offered for name in row.fields)
        columns = self._table.columns or list(dict.fromkeys(["id", *fields, *suite.withheld]))
        self._to_fill = [c for c in columns if suite.withholds(c) and c != TODO_COLUMN]
        self._columns = list(dict.fromkeys([*columns, *[TODO_COLUMN] * bool(self._to_fill)]))
        self._has_ids, given = "id" in map(column_name, columns), set(map(column_name, fields))
        self._copied = [
            column
            for column in columns
            if column_name(column) in given - {"id"} and not suite.withholds(column)
        ]
        unknown = given - {"id", *map(column_name, columns)}
        self._left_out = sorted(name for name in unknown if not suite.withholds(name))

        folder = str(self._path.parent)
        old = list(
            file_inputs.with_files(self._table.rows, self._files, folder, suite.cases, store)
        )
        self._contents = Counter(map(self._content, old))
        self._origins = {as_text(row.fields.get(TODO_COLUMN)) for row in old}
        self._groups = {group for row in old for group in self._groups_of(row)}
        self._ids = {row.id for row in old}
        self._numbered = bool(old) and all(type(row.fields.get("id")) is int for row in old)
        self._rows: list[Fields] = []
        self._new_files: dict[str, File] = {}
        self._result = AddedCases(run.id, suite.cases, to_fill=self._to_fill)

    def offer(self, case: CaseRows) -> None:
        contents = Counter(map(self._content, case.rows))
        # Its mark still finds a row that a person has since reworded, or made anonymous.
        if contents <= self._contents or any(self._origin(x) in self._origins for x in case.rows):
            self._result.present += 1
        elif problem := next(self._problems(case), None):
            self._result.skipped[case.id] = problem
        else:
            self._contents += contents
            self._rows += map(self._new_row, case.rows)
            self._result.added += 1

    def save(self) -> AddedCases:
        if not self._rows:
            return self._result
        FileCache(self._run.folder.store).serve()
        folder = self._path.parent
        written = [path for path in self._new_files if not (folder / path).exists()]
        try:
            for path in written:
                hashes.save([self._new_files[path].read_bytes()], folder / path)
            self._table.append(self._rows)
        except BaseException:
            for path in written:
                (folder / path).unlink(missing_ok=True)
            raise
        for warning in self._warnings():
            logger.warning(warning)
        self._result.dvc_add = [self._tracked] if self._tracked else []
        if self._tracked == self._suite.cases and written:
            self._result.dvc_add.append(str(PurePosixPath(self._tracked).with_name(self._folder)))
        return self._result

    def _value(self, row: Row, column: str) -> JsonValue:
        same = (
            value for name, value in row.fields.items() if column_name(name) == column_name(column)
        )
        return row.fields.get(column, next(same, None))

    def _content(self, row: Row) -> tuple[str, ...]:
        """What the flow gets of a row, whatever format it has been through."""

        def comparable(value: JsonValue) -> str:
            if found := [file.sha256 for file in files_in(value)]:
                return " ".join(found)
            return " ".join(as_text(value).removeprefix("'").split())

        content = tuple(comparable(self._value(row, column)) for column in self._copied)
        return (row.id, *content) if self._sees_id or not content else content

    def _origin(self, row: Row) -> str:
        return f"item {row.id} of run {self._run.id[:8]}"

    def _groups_of(self, row: Row) -> list[tuple[str, str]]:
        assert self._run.end
        columns = filter(None, self._run.end.grouped_by)
        return [(column, group_id(self._value(row, column))) for column in columns]

    def _problems(self, case: CaseRows) -> Iterator[str]:
        for row in case.rows:
            for column, value in self._groups_of(row):
                if column_name(column) not in map(column_name, ["id", *self._copied]):
                    raise UsageError(
                        f'{self._suite.cases} does not give the flow "{column}", by which it '
                        "groups; add that column"
                    )
                if (column, value) in self._groups:
                    yield f"its rows would join the table's case of that {column}, and change it"
            for column in self._copied:
                for file in files_in(cell := self._value(row, column)):
                    if isinstance(cell, list) and self._table.stored([]) != []:
                        yield f'a cell of this table cannot hold the list of files in "{column}"'
                    if column not in self._files:
                        raise UsageError(
                            f'the "{column}" of {row.id} is a file; add that column to "files" in '
                            "the suite"
                        )
                    if problem := file.get("problem"):
                        yield f"the run has no copy of {file.name} ({problem.partition(';')[0]})"
            if self._sees_id and self._free_id(row) != row.id:
                yield f"an agent sees its id, and the table cannot give a row the id {row.id}"

    def _free_id(self, row: Row) -> str:
        if not self._has_ids:
            return str(len(self._ids) + 1)
        is_free = row.id not in self._ids and self._table.stored(row.id) == row.id
        if is_free and (re.fullmatch(r"0|[1-9][0-9]*", row.id) or not self._numbered):
            return row.id
        if self._numbered:
            return str(max(map(int, self._ids)) + 1)
        free = re.sub(r"^[\s=+@-]+", "", row.id)  # Or a spreadsheet would run it.
        while not free or free in self._ids:
            free = f"{free or 'item'}-{self._run.id[:8]}"
        return free

    def _new_row(self, row: Row) -> Fields:
        case_id = self._result.ids[row.id] = self._free_id(row)
        self._ids.add(case_id)
        made = {column: self._with_paths(self._value(row, column)) for column in self._copied}
        made[TODO_COLUMN] = self._origin(row)
        own_id = int(case_id) if self._numbered else case_id
        return {c: own_id if column_name(c) == "id" else made.get(c) for c in self._columns}

    def _with_paths(self, value: JsonValue) -> JsonValue:
        if isinstance(value, list):
            return list(map(self._with_paths, value))
        if not isinstance(value, File):
            return value
        # A prompt may show a file's name, so it keeps that, in a folder of its own.
        path = f"{self._folder}/{value.sha256[:12]}/{PurePosixPath(value.name).name}"
        self._new_files[path] = value
        return path

    def _warnings(self) -> Iterable[str]:
        table, stored = self._suite.cases, self._table.stored
        cells = [row[column] for row in self._rows for column in self._copied]
        changed = [each for each in cells if each is not None and stored(each) != each]
        exact = "a table in JSON Lines would keep them as they were"
        if escaped := sum(isinstance(each, str) for each in changed):
            yield (
                f"{table}: an apostrophe keeps a spreadsheet from running "
                f"{counted(escaped, 'new cell')}, and the flow will see it too; {exact}"
            )
        if retyped := len(changed) - escaped:
            yield f"{table} has {counted(retyped, 'new value')} as text; {exact}"
        if self._left_out:
            yield f"{table} has no column for {', '.join(self._left_out)}, so the cases go without"
        if self._run.end and None in self._run.end.grouped_by and self._table.rows:
            yield (
                f"the flow does not group by a column of {table}, so the new rows may join a case "
                "that it has; check that its expected values still hold"
            )
