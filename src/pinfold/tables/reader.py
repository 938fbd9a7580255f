"""Reading a table in any supported format, gzipped or not."""

import gzip
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, TextIO

from pinfold.errors import UsageError
from pinfold.tables import delimited, excel, json_rows, parquet
from pinfold.tables.decoding import open_text
from pinfold.tables.limits import check_expansion, file_size
from pinfold.tables.rows import RawRow, Row, assign_ids
from pinfold.tables.values import json_fields

_TEXT_READERS: dict[str, Callable[[TextIO, str, Collection[str]], Iterator[RawRow]]] = {
    ".csv": delimited.read_rows,
    ".tsv": partial(delimited.read_rows, usual="\t"),
    ".jsonl": json_rows.read_jsonl,
    ".ndjson": json_rows.read_jsonl,
    ".json": json_rows.read_json,
}
_BINARY_READERS = {".parquet": parquet.read_rows, ".xlsx": excel.read_rows}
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
        with _decompress(file, name) as content:
            if ending in _TEXT_READERS:
                with open_text(content, name, encoding) as text:
                    yield from assign_ids(_TEXT_READERS[ending](text, name, needs), name, needs)
            else:
                yield from assign_ids(_BINARY_READERS[ending](content, name, needs), name, needs)


def from_records(
    records: Iterable[Mapping[str, Any]], *, name: str, needs: Collection[str] = ()
) -> Iterator[Row]:
    """Turn Python mappings into rows, with the same checks as for a file."""
    rows = ((line, json_fields(each, f"{name}:{line}")) for line, each in enumerate(records, 1))
    return assign_ids(rows, name, needs)


def _ending(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


@contextmanager
def _decompress(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """The file itself or, if it is gzipped, a seekable temporary copy of its content."""
    # The first bytes decide: browsers unpack a download and leave it its ending.
    gzipped = file.read(2) == b"\x1f\x8b"
    packed = file_size(file)
    if not gzipped:
        yield file
        return
    with tempfile.TemporaryFile() as plain:
        try:
            with gzip.open(file) as source:
                while chunk := source.read(1 << 20):
                    plain.write(chunk)
                    check_expansion(packed, plain.tell(), name)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UsageError(
                f"{name}: the gzip data is damaged or cut short; copy or compress the file again"
            ) from error
        plain.seek(0)
        yield plain
