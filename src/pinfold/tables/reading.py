"""One way in for every table, whatever its format."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

from pinfold.errors import UsageError
from pinfold.tables import delimited, objects, parquet, workbook
from pinfold.tables.packing import unpacked
from pinfold.tables.rows import Record, Row, identified
from pinfold.tables.text import open_text
from pinfold.tables.values import json_fields

_TEXT_READERS: dict[str, Callable[[TextIO, str, Collection[str]], Iterator[Record]]] = {
    ".csv": delimited.records,
    ".tsv": partial(delimited.records, usual="\t"),
    ".jsonl": objects.line_records,
    ".ndjson": objects.line_records,
    ".json": objects.list_records,
}
_BINARY_READERS = {".parquet": parquet.records, ".xlsx": workbook.records}
_ENDINGS = (*_TEXT_READERS, *_BINARY_READERS)


def read(
    path: Path, *, name: str | None = None, needs: Collection[str] = (), encoding: str | None = None
) -> Iterator[Row]:
    """Stream the rows of a file. An error is raised when its row is reached.

    `name` is what messages call the file, and its ending gives the format. `needs` are columns
    that must exist; they come back spelt as they are here, however the file spells them.
    `encoding` is that of a text format; by default it is detected.
    """
    name = name or str(path)
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise UsageError(f"{name}: no such file; check the path") from None
    except OSError as error:
        raise UsageError(f"{name}: cannot be read ({error.strerror}); check the path") from None
    with file:
        ending = _ending(name) if _ending(name) in _ENDINGS else _ending(path.name)
        if ending not in _ENDINGS:
            raise UsageError(
                f"{name}: the ending names no format that can be read; "
                f"use one of {', '.join(_ENDINGS)}, with or without .gz"
            )
        if not file.seekable():
            raise UsageError(f"{name}: is a pipe; save its content to a file first")
        with unpacked(file, name) as content:
            if ending in _TEXT_READERS:
                with open_text(content, name, encoding) as text:
                    yield from identified(_TEXT_READERS[ending](text, name, needs), name, needs)
            else:
                yield from identified(_BINARY_READERS[ending](content, name, needs), name, needs)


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
