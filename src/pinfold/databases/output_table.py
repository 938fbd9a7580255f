"""Upserting a run's results into a table, in one transaction, and asking whose rows it has."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import groupby, islice
from typing import Any, NamedTuple

import sqlalchemy as sa

from pinfold.databases.address import TableAddress
from pinfold.databases.columns import Columns, Types, storable, type_of
from pinfold.databases.connection import NoSuchTable, reading, writing
from pinfold.databases.reader import BATCH, require_table

_AT_ONCE = 400


class Entry(NamedTuple):
    """The entries with one `input_id` replace all the rows that the table has for it."""

    input_id: str
    row: dict[str, Any] | None
    """None where the item has no row of its own any more, since it is now in a group."""


def check(
    address: TableAddress,
    sample: Entry | None,
    declared: Types,
    choices: Mapping[str, list[Set[type]]],
) -> None:
    """Write the sample and roll back, which shows what no look at the columns would.

    `choices` has, for a column that the results may need, each set of types that it may get.
    """
    address.check_output()
    with writing(address) as connection:
        types = defaultdict[str, set[type]](set, {name: set(declared[name]) for name in declared})
        _add_types(types, sample.row if sample else None)
        columns = Columns(connection, address, types)
        for name, possible in choices.items():
            columns.check_holds(name, possible)
        if sample:
            _replace(connection, columns, [sample], datetime.now(UTC))
        connection.rollback()


def write(address: TableAddress, entries: Iterable[Entry], as_of: datetime, declared: Types) -> int:
    """Returns how many items were left as they are, since the table has a later version of them.

    `declared` has the types of columns that must exist even if no row has a value for them.
    """
    types = defaultdict[str, set[type]](set, {name: set(declared[name]) for name in declared})
    # The last row may need another column, so all wait on disk.
    with closing(sqlite3.connect("")) as spool:
        spool.execute("CREATE TABLE entries (input_id, row)")
        for input_id, row in entries:
            _add_types(types, row)
            spool.execute("INSERT INTO entries VALUES (?, ?)", (input_id, json.dumps(row)))
        spooled = spool.execute("SELECT * FROM entries ORDER BY input_id, rowid")
        with writing(address) as connection:
            columns, outdated = Columns(connection, address, types), 0
            for batch in _batches(Entry(key, json.loads(row)) for key, row in spooled):
                outdated += _replace(connection, columns, batch, as_of.astimezone(UTC))
            connection.commit()
    return outdated


def _add_types(types: defaultdict[str, set[type]], row: Mapping[str, Any] | None) -> None:
    for name, value in (row or {}).items():
        types[name].update(() if value is None else [type_of(value)])


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """None divides the entries of one input item."""
    batch: list[Entry] = []
    for _, together in groupby(entries, lambda entry: entry.input_id):
        batch += together
        if len(batch) >= _AT_ONCE:
            yield batch
            batch = []
    yield batch


def _replace(
    connection: sa.Connection, columns: Columns, entries: list[Entry], as_of: datetime
) -> int:
    """Rows are updated in place, so that columns which a team has added keep their values."""
    input_ids = {storable(entry.input_id) for entry in entries}
    rows = {
        storable(row["id"]): row | {"input_id": storable(input_id), "as_of": as_of}
        for input_id, row in entries
        if row
    }
    found = {
        row_id: (input_id or row_id, time)
        for name, values in (("id", rows), ("input_id", input_ids))
        for some in _chunks(values)
        for row_id, input_id, time in connection.execute(
            sa.select(columns["id"], columns["input_id"], columns["as_of"]).where(
                columns[name].in_(some)
            )
        )
    }
    later = {key for key, time in found.values() if time and _aware(time) > as_of}
    rows = {row_id: row for row_id, row in rows.items() if row["input_id"] not in later}
    gone = [row_id for row_id, (key, _) in found.items() if row_id not in rows and key not in later]
    table, this_row = columns.table, columns["id"] == sa.bindparam("row_id")
    changes: list[tuple[sa.Executable, list[dict[str, Any]]]] = [
        (sa.delete(table).where(this_row), [{"row_id": row_id} for row_id in gone]),
        (
            sa.update(table).where(this_row),
            [columns.values(rows[key]) | {"row_id": key} for key in rows if key in found],
        ),
        (sa.insert(table), [columns.values(rows[key]) for key in rows if key not in found]),
    ]
    for statement, parameters in changes:
        if parameters:
            connection.execute(statement, parameters)
    return len(later & input_ids)


def _chunks(values: Iterable[str]) -> Iterator[list[str]]:
    left = iter(values)
    while some := list(islice(left, _AT_ONCE)):
        yield some


def _aware(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def items_by_run(address: TableAddress) -> dict[str, int]:
    """For each run, how many input items have their rows from it."""
    table = _table(address)
    whole, part = table.c.input_id == table.c.id, table.c.input_id != table.c.id
    # Only parts share an input item, and to tell a million rows apart takes seconds.
    items = sa.union_all(
        sa.select(table.c.input_id, table.c.run_id).where(whole),
        sa.select(table.c.input_id, table.c.run_id).where(part).distinct(),
    ).subquery()
    counting = sa.select(items.c.run_id, sa.func.count()).group_by(items.c.run_id)
    return dict(_select(address, counting))


def run_of_each_item(address: TableAddress) -> Iterator[tuple[str, str]]:
    table = _table(address)
    ours = table.c.input_id.is_not(None)
    return _select(address, sa.select(table.c.input_id, table.c.run_id).where(ours))


def _table(address: TableAddress) -> sa.TableClause:
    columns = sa.column("id", sa.Text), sa.column("input_id", sa.Text), sa.column("run_id", sa.Text)
    return sa.table(address.table, *columns, schema=address.schema)


def _select(address: TableAddress, query: sa.Executable) -> Iterator[tuple[Any, Any]]:
    """A table that Pinfold has not written yet has no rows of ours."""
    with suppress(NoSuchTable), reading(address) as connection:
        require_table(found := sa.inspect(connection), address)
        names = {each["name"] for each in found.get_columns(address.table, address.schema)}
        if names >= {"input_id", "run_id"}:
            rows = connection.execute(query, execution_options={"yield_per": BATCH})
            yield from ((first, second) for first, second in rows)
