"""Writing JSON Lines, CSV or Parquet. The same rows always give the same bytes."""

import csv
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from pydantic import JsonValue

from pinfold import files
from pinfold.errors import UsageError
from pinfold.tables import parquet

Rows = Iterable[dict[str, JsonValue]]

_FORMULA_STARTS = ("=", "+", "-", "@")


def write(path: Path, rows: Rows) -> None:
    """Write the rows in the format that the ending names, atomically."""
    check_writable(path)
    with files.atomic_write(path) as draft:
        _WRITERS[path.suffix.lower()](draft, rows)


def check_format(path: PurePath) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise UsageError(
            f"{path}: the ending names no format that can be written; "
            f"use one of {', '.join(_WRITERS)}"
        )


def check_writable(path: Path) -> None:
    """Raise now if `write` would fail on this path later. Creates nothing."""
    files.check_writable(path)
    check_format(path)
    if path.suffix.lower() == ".parquet":
        parquet.import_pyarrow()


def _write_lines(path: Path, rows: Rows) -> None:
    with path.open("wb") as file:
        file.writelines(map(_line, rows))


def _write_csv(path: Path, rows: Rows) -> None:
    with (
        _scan_columns(rows) as (columns, spooled),
        path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        if columns:
            writer.writerow(map(csv_cell, columns))
        writer.writerows([csv_cell(row.get(column)) for column in columns] for row in spooled)


def csv_cell(value: JsonValue) -> str:
    if not isinstance(value, str):
        return "" if value is None else compact_json(value)
    # A spreadsheet would run it, and a model's output is not to be trusted with that.
    is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _write_parquet(path: Path, rows: Rows) -> None:
    with _scan_columns(rows) as (found, spooled):
        plain = {column: _plain_type(kinds) for column, kinds in found.items()}
        cells = ({key: _parquet_cell(row[key], plain[key]) for key in row} for row in spooled)
        parquet.write(path, {column: kind or str for column, kind in plain.items()}, cells)


def _plain_type(kinds: set[type]) -> type | None:
    """The one type that holds a column's values, or None where only JSON text can."""
    if kinds == {int, float}:
        return float
    return next((kind for kind in (str, bool, int, float) if kinds <= {kind}), None)


def _parquet_cell(value: JsonValue, kind: type | None) -> JsonValue:
    if value is not None and kind is None:
        value = compact_json(value)
    return _utf8(value).decode() if isinstance(value, str) else value


@contextmanager
def _scan_columns(rows: Rows) -> Iterator[tuple[dict[str, set[type]], Rows]]:
    """Find every column and the types in it, and yield those with a copy of the rows.

    A header comes first but the last row may add to it, so the rows wait on disk.
    """
    columns: dict[str, set[type]] = {}
    with tempfile.TemporaryFile() as spool:
        for row in rows:
            spool.write(_line(row))
            for column, value in row.items():
                kinds = columns.setdefault(column, set())
                if value is not None:
                    kinds.add(_kind(value))
        spool.seek(0)
        yield columns, map(json.loads, spool)


def _kind(value: JsonValue) -> type:
    if isinstance(value, int) and abs(value) > 2**53:
        return object  # It might share its column with floats, which would round it.
    return next((kind for kind in (str, bool, int, float) if isinstance(value, kind)), object)


def _line(row: dict[str, JsonValue]) -> bytes:
    return _utf8(compact_json(row) + "\n")


def compact_json(value: JsonValue) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _utf8(text: str) -> bytes:
    # Half an emoji from a model must not cost a run its results. In JSON the escape is exact.
    return text.encode(errors="backslashreplace")


_WRITERS = {".jsonl": _write_lines, ".csv": _write_csv, ".parquet": _write_parquet}
