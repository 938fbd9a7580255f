"""An output table's columns: which it needs, whether those that it has fit, and adding more."""

import re
import secrets
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.schema import CreateColumn
from sqlalchemy.types import NullType, TypeEngine

from pinfold.databases.address import TableAddress
from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.records.encoding import dumps
from pinfold.secrets import map_strings

Types = Mapping[str, Set[type]]
"""By column, the types of its values. `dict` stands for any JSON."""

OUTPUT_PREFIX = "output_"
MAX_COLUMNS = 500
"""An output's keys may be the model's to choose."""

_REQUIRED: Types = {
    "id": {str},
    "status": {str},
    "output": {dict},
    "violations": {dict},
    "error": {str},
    "run_id": {str},
    "bundle_id": {str},
    "model": {str},
    "cost": {float},
}
"""A table that lacks one of these is someone else's, and is not altered."""
_FIXED: Types = {**_REQUIRED, "input_id": {str}, "as_of": {datetime}}
_MAX_NAME_BYTES = 63
_HOLDS: dict[type, set[type]] = {
    bool: {bool},
    int: {int},
    float: {int, float},
    Decimal: {int, float},
    datetime: {datetime, str},
}
_NAMES = {
    bool: "booleans",
    int: "whole numbers",
    float: "fractions",
    dict: "JSON",
    datetime: "times",
}


def type_of(value: object) -> type:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return str
    return dict if isinstance(value, list) else type(value)


class Columns:
    """The table's columns, by the names that rows use. Making one creates or alters the table."""

    def __init__(self, connection: sa.Connection, address: TableAddress, types: Types) -> None:
        self._connection, self._address = connection, address
        wanted = {**_FIXED, **_nameable(types, address)}
        typed = {name: wanted[name] for name in wanted if wanted[name]}  # Nulls alone give no type.
        if sa.inspect(connection).has_table(address.table, address.schema):
            existing = self._existing()
            self._add({name: typed[name] for name in typed if name.lower() not in existing})
        else:
            self._create(typed)
        existing = self._existing()
        self._columns = {n: existing.pop(n.lower()) for n in wanted if n.lower() in existing}
        # Those of an earlier bundle's output must not keep its values beside a new one.
        self._columns |= {key: each for key, each in existing.items() if _is_output(each)}
        for name, found in wanted.items():
            self.check_holds(name, [found])
        self._keys = {name: f"pinfold_{number}" for number, name in enumerate(self._columns)}
        self._kinds = {name: _python_type(each["type"]) for name, each in self._columns.items()}
        # Bound by keys of our own, so that no column's name is ever a parameter's.
        bound = (
            sa.Column(each["name"], _bound_as(name, each["type"]), key=self._keys[name])
            for name, each in self._columns.items()
        )
        self.table = self._table(*bound)

    def __getitem__(self, name: str) -> sa.Column[Any]:
        return self.table.c[self._keys[name]]

    def values(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row as parameters of a statement, with null for what it lacks."""
        return {key: _cell(row.get(name), self._kinds[name]) for name, key in self._keys.items()}

    def check_holds(self, name: str, choices: list[Set[type]]) -> None:
        """Refuse a column that can hold none of these sets of types."""
        column = next((c for key, c in self._columns.items() if key.lower() == name.lower()), None)
        if column is None or (kind := _python_type(column["type"])) in (str, dict, None):
            return
        # Of any other type, such as a date or a UUID, the database judges the text.
        holds = _HOLDS.get(kind, {str}) if name not in _REQUIRED or name == "cost" else set()
        if kind is int and self._connection.dialect.name == "sqlite":
            holds = holds and holds | {bool}
        if not any(each <= holds for each in choices):
            needed = " and ".join(sorted(_NAMES.get(each, "text") for each in choices[0]))
            self._refuse(
                f'its column "{column["name"]}" is {column["type"]}, and must hold {needed}'
            )

    def _existing(self) -> dict[str, Any]:
        found, place = sa.inspect(self._connection), (self._address.table, self._address.schema)
        columns = {each["name"].lower(): each for each in found.get_columns(*place)}
        if absent := [name for name in _REQUIRED if name not in columns]:
            self._refuse(f"it has no column {', '.join(absent)}")
        unique = [found.get_pk_constraint(*place)["constrained_columns"]]
        unique += [each["column_names"] for each in found.get_unique_constraints(*place)]
        indexed = [each["column_names"] for each in found.get_indexes(*place) if each["unique"]]
        if [columns["id"]["name"]] not in (*unique, *indexed):
            self._refuse("id is not its primary key")
        return columns

    def _create(self, wanted: Types) -> None:
        columns = (sa.Column(n, _sql_type(n, wanted[n]), primary_key=n == "id") for n in wanted)
        self._table(*columns).create(self._connection)
        self._index_input_id()

    def _add(self, new: Types) -> None:
        dialect = self._connection.dialect
        table = self._table(*(sa.Column(name, _sql_type(name, new[name])) for name in new))
        quoted = dialect.identifier_preparer.format_table(table)
        for column in table.columns:
            definition = CreateColumn(column).compile(dialect=dialect)
            self._connection.exec_driver_sql(f"ALTER TABLE {quoted} ADD {definition}")
        if "input_id" in new:
            self._index_input_id()

    def _index_input_id(self) -> None:
        name = f"pinfold_{secrets.token_hex(6)}"  # A table that is renamed keeps its index's name.
        self._table(column := sa.Column("input_id", sa.Text))
        sa.Index(name, column).create(self._connection)

    def _table(self, *columns: sa.Column[Any]) -> sa.Table:
        return sa.Table(self._address.table, sa.MetaData(), *columns, schema=self._address.schema)

    def _refuse(self, reason: str) -> NoReturn:
        raise UsageError(
            f"{self._address} does not fit the results: {reason}; alter it, or name a new table"
        )


def _nameable(types: Types, address: TableAddress) -> Types:
    kept, left_out = dict[str, Set[type]](), []
    seen = set(_FIXED)
    for name in (each for each in types if each not in _FIXED):
        legal = len(name.encode()) <= _MAX_NAME_BYTES and name.isprintable()
        if legal and name.lower() not in seen and len(kept) < MAX_COLUMNS:
            kept[name] = types[name]
            seen.add(name.lower())
        else:
            left_out.append(name)
    if left_out:
        logger.warning(
            f"{address} gets no column {dumps(left_out[0][:80])}"
            + (f" or {len(left_out) - 1:,} more" if left_out[1:] else "")
            + f": a name must be printable, at most {_MAX_NAME_BYTES} bytes, and differ from the "
            f"others by more than case, and there are at most {MAX_COLUMNS}"
        )
    return kept


def _is_output(column: Mapping[str, Any]) -> bool:
    return column["name"].lower().startswith(OUTPUT_PREFIX) and "computed" not in column


def _sql_type(name: str, types: Set[type]) -> TypeEngine[Any]:
    if name in ("id", "input_id"):  # MySQL and SQL Server index no text of unbounded length.
        return sa.String(450).with_variant(sa.Text(), "postgresql", "sqlite")
    if types == {dict}:
        return sa.JSON().with_variant(JSONB(), "postgresql")
    if float in types and types <= {int, float}:
        return sa.Double()
    simple: dict[type, TypeEngine[Any]] = {
        bool: sa.Boolean(),
        int: sa.BigInteger(),
        datetime: sa.DateTime(timezone=True),
    }
    return next((sql for kind, sql in simple.items() if types == {kind}), sa.Text())


def _python_type(sql: TypeEngine[Any]) -> type | None:
    if isinstance(sql, sa.JSON):
        return dict
    with suppress(NotImplementedError):
        return None if isinstance(sql, NullType) else sql.python_type
    return object


def _bound_as(name: str, sql: TypeEngine[Any]) -> TypeEngine[Any]:
    if isinstance(sql, sa.JSON):
        return type(sql)(none_as_null=True)
    return sa.DateTime(timezone=True) if name == "as_of" else _Untyped()


class _Untyped(sa.types.UserDefinedType[Any]):
    """Its values go to the driver as they are, with no cast, for the database to convert."""

    cache_ok = True


def _cell(value: Any, kind: type | None) -> Any:
    if value is None or isinstance(value, datetime):
        return value
    untyped = kind is None and type_of(value) in (str, dict)
    if (kind is str or untyped) and not isinstance(value, str):
        value = dumps(value)
    return map_strings(value, storable)


def storable(text: str) -> str:
    """Postgres can store neither a NUL nor half of a character."""
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text)
