"""Streaming a table, a view or a query as a run's input."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from pinfold import tables
from pinfold.databases.address import TableAddress
from pinfold.databases.connection import NoSuchTable, reading
from pinfold.errors import UsageError, suggest

BATCH = 1000
_SCHEDULED = re.compile(r"(?<![:\w]):scheduled\b(?!:)")
_OTHER_PARAMETER = re.compile(r"(?<![:\w\\]):(?!scheduled\b)(?=\w+\b(?!:))")
"""What SQLAlchemy would take for a parameter, such as the `:1` in a JSON literal."""


def takes_time(query: str) -> bool:
    return bool(_SCHEDULED.search(query))


def read_table(address: TableAddress, needs: Collection[str]) -> Iterator[tables.Row]:
    """In the order of the ids, so that an unchanged table is the same input."""
    with reading(address) as connection:
        found = sa.inspect(connection)
        require_table(found, address)
        columns = [each["name"] for each in found.get_columns(address.table, address.schema)]
        key = _id_column(columns)
        if key is None:
            primary = found.get_pk_constraint(address.table, address.schema)["constrained_columns"]
            key = primary[0] if len(primary) == 1 else None
        if key is None:
            raise _no_id(address)
        table = sa.table(address.table, *map(sa.column, columns), schema=address.schema)
        as_id = [] if _id_column(columns) else [table.c[key].label("id")]
        yield from _rows(
            connection, sa.select(*as_id, table).order_by(table.c[key]), address, needs
        )


def read_query(
    address: TableAddress, query: str, moment: datetime, needs: Collection[str]
) -> Iterator[tables.Row]:
    """`:scheduled` in the query is bound to `moment`."""
    statement = sa.text(_OTHER_PARAMETER.sub(r"\\:", query))
    if takes_time(query):
        value = sa.bindparam("scheduled", moment.astimezone(UTC), sa.DateTime(timezone=True))
        statement = statement.bindparams(value)
    with reading(address) as connection:
        yield from _rows(connection, statement, address, needs)


def require_table(found: sa.Inspector, address: TableAddress) -> None:
    if not found.has_table(address.table, address.schema):
        known = [*found.get_table_names(address.schema), *found.get_view_names(address.schema)]
        hint = suggest(address.table, known)
        raise NoSuchTable(f'{address}: there is no table or view "{address.table}"; {hint}')


def _rows(
    connection: sa.Connection, query: sa.Executable, address: TableAddress, needs: Collection[str]
) -> Iterator[tables.Row]:
    with connection.execute(query, execution_options={"yield_per": BATCH}) as result:
        if not result.returns_rows:
            raise UsageError(f"{address} gives no rows; it must be one SELECT")
        columns = [str(name) for name in tuple(result.keys())]
        if repeated := [name for name, count in Counter(columns).items() if count > 1]:
            raise UsageError(f'{address} has two columns "{repeated[0]}"; rename one with AS')
        if not _id_column(columns):
            raise _no_id(address)
        records = (
            dict(zip(columns, map(_in_utc, row), strict=True))
            for rows in result.partitions(BATCH)
            for row in rows
        )
        yield from tables.from_records(records, name=str(address), needs=needs)


def _in_utc(value: Any) -> Any:
    """Or a row would seem changed to a machine with another time zone."""
    return value.astimezone(UTC) if type(value) is datetime and value.tzinfo else value


def _id_column(columns: list[str]) -> str | None:
    return next((name for name in columns if tables.column_name(name) == "id"), None)


def _no_id(address: TableAddress) -> UsageError:
    return UsageError(
        f"{address} has no column id and no primary key of one column, and a row's number would "
        "change from run to run; read a view or a .sql file with: SELECT its_key AS id, …"
    )
