"""One way in for every table, whatever its format."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from pinfold.errors import UsageError
from pinfold.tables import delimited, objects, parquet, workbook
from pinfold.tables.packing import unpacked
from pinfold.tables.rows import Record, Row, identified
from pinfold.tables.values import json_fields

_READERS: dict[str, Callable[[IO[bytes], str, Collection[str]], Iterator[Record]]] = {
    ".csv": delimited.records,
    ".tsv": partial(delimited.records, usual="\t"),
    ".jsonl": objects.line_records,
    ".ndjson": objects.line_records,
    ".json": objects.list_records,
    ".parquet": parquet.records,
    ".xlsx": workbook.records,
}


def read(path: Path, *, name: str | None = None, needs: Collection[str] = ()) -> Iterator[Row]:
    """The rows of a file, one at a time. A fault is raised when its row is reached.

    `name` is what messages call the file, and its ending gives the format. `needs` are columns
    that must exist; they come back spelt as they are here, however the file spells them.
    """
    name = name or str(path)
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise UsageError(f"{name}: no such file; check the path") from None
    except OSError as error:
        raise UsageError(f"{name}: cannot be read ({error.strerror}); check the path") from None
    with file:
        reader = _READERS.get(_ending(name)) or _READERS.get(_ending(path.name))
        if reader is None:
            raise UsageError(
                f"{name}: the ending names no format that can be read; "
                f"use one of {', '.join(_READERS)}, with or without .gz"
            )
        if not file.seekable():
            raise UsageError(f"{name}: is a pipe; save its content to a file first")
        with unpacked(file, name) as content:
            yield from identified(reader(content, name, needs), name, needs)


def from_records(
    records: Iterable[Mapping[str, Any]], *, name: str, needs: Collection[str] = ()
) -> Iterator[Row]:
    """The rows that Python code yields, under the same rules as those of a file."""
    numbered = (
        (number, json_fields(record, f"{name}:{number}"))
        for number, record in enumerate(records, 1)
    )
    return identified(numbered, name, needs)


def _ending(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix
