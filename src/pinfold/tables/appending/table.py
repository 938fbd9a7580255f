"""A table file that can be given more rows. It is replaced only by one that reads back right."""

import gzip
import stat
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Protocol

from pydantic import JsonValue

from pinfold import files
from pinfold.errors import UsageError
from pinfold.tables import reader
from pinfold.tables.appending.binary import ParquetEditor, WorkbookEditor
from pinfold.tables.appending.text import DelimitedEditor, Fields, JsonEditor
from pinfold.tables.rows import Row, column_name


class Editor(Protocol):
    """The content of a table in one format."""

    header: list[str]
    """Its columns, if the format lists them apart from the rows."""

    def stored(self, value: JsonValue) -> JsonValue:
        """What a cell that is given this value will be read as."""

    def extended(self, rows: list[Fields]) -> bytes:
        """The content with these rows, which all have the same keys, and any column that is new."""


class EditableTable:
    """The arguments are those of `tables.read`. A file that does not exist is an empty table."""

    def __init__(
        self, path: Path, name: str, needs: Collection[str] = (), encoding: str | None = None
    ) -> None:
        self._path, self._name, self._needs, self._encoding = path, name, needs, encoding
        self._bytes = path.read_bytes() if path.exists() else b""
        self.rows = self._read(path) if path.exists() else []
        self._gzipped = self._bytes[:2] == b"\x1f\x8b" if self._bytes else name.endswith(".gz")
        self._editor = self._open(gzip.decompress(self._bytes) if self._gzipped else self._bytes)
        self.stored = self._editor.stored

    @property
    def columns(self) -> list[str]:
        in_rows = dict.fromkeys(column for row in self.rows for column in row.fields)
        return list(in_rows) or self._editor.header

    def _read(self, path: Path) -> list[Row]:
        return list(reader.read(path, name=self._name, needs=self._needs, encoding=self._encoding))

    def _open(self, content: bytes) -> Editor:
        name, needs = self._name, self._needs
        match PurePosixPath(name.lower().removesuffix(".gz")).suffix:
            case ".csv":
                return DelimitedEditor(content, name, needs, self._encoding, ",")
            case ".tsv":
                return DelimitedEditor(content, name, needs, self._encoding, "\t")
            case ".json" | ".jsonl" | ".ndjson":
                return JsonEditor(content, name, needs, self._encoding)
            case ".parquet":
                return ParquetEditor(content, name)
            case ".xlsx":
                return WorkbookEditor(content, name, needs)
        raise UsageError(f"{name}: the ending names no table's format; use one such as .csv")

    def append(self, rows: list[Fields]) -> None:
        """Add rows that all have the same keys. An old row is empty in a column that is new."""
        content, path = self._editor.extended(rows), self._path
        with files.atomic_write(path) as draft:
            draft.write_bytes(gzip.compress(content, mtime=0) if self._gzipped else content)
            self._check(draft, rows)
            if path.exists():
                if path.read_bytes() != self._bytes:
                    raise UsageError(f"{self._name} was edited meanwhile; give the command again")
                draft.chmod(stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR)

    def _check(self, draft: Path, added: list[Fields]) -> None:
        try:
            found = self._read(draft)
        except UsageError as error:
            raise self._unfit(str(error)) from None
        if len(found) != len(self.rows) + len(added):
            raise self._unfit(f"it would have {len(found):,} rows")
        for old, now in zip(self.rows, found, strict=False):
            if (old.id, _filled(old.fields)) != (now.id, _filled(now.fields)):
                raise self._unfit(f"line {old.line} would change")
        for given, now in zip(added, found[len(self.rows) :], strict=True):
            read = {column_name(column): value for column, value in now.fields.items()}
            for column, value in given.items():
                wanted, got = self.stored(value), read.get(column_name(column))
                if (
                    isinstance(wanted, str)
                    and isinstance(got, str)
                    and wanted.split() != got.split()
                ):
                    raise self._unfit(f'the "{column}" of {now.id} would change')

    def _unfit(self, problem: str) -> UsageError:
        return UsageError(
            f"{self._name} cannot hold the new rows ({problem}), so it is unchanged; save it as "
            "JSON Lines"
        )


def _filled(fields: Fields) -> Fields:
    return {column: value for column, value in fields.items() if value not in (None, "")}
