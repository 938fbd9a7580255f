"""Adding rows to CSV, TSV and JSON. Text is only inserted, so every old byte stays."""

import codecs
import io
import json
import re
from collections.abc import Collection, Iterable

from pydantic import JsonValue

from pinfold.errors import UsageError
from pinfold.tables import delimited, grid, json_rows, limits
from pinfold.tables.decoding import open_text
from pinfold.tables.rows import column_name
from pinfold.tables.writer import compact_json, csv_cell

Fields = dict[str, JsonValue]

_MARKS = {
    codecs.BOM_UTF32_LE: "utf_32_le",  # Before UTF-16's, with which it begins.
    codecs.BOM_UTF32_BE: "utf_32_be",
    codecs.BOM_UTF16_LE: "utf_16_le",
    codecs.BOM_UTF16_BE: "utf_16_be",
    codecs.BOM_UTF8: "utf_8",
}
_LINE_END = re.compile(r"\r\n|\r|\n")
_FIGURES = re.compile(r"[+-][\d ().,-]*")
"""A number or a phone number. No formula that can do harm is made of these alone."""


def as_text(value: JsonValue) -> str:
    if isinstance(value, str | None):
        return value or ""
    return compact_json(value)


def new_columns(header: Iterable[str], rows: list[Fields]) -> list[str]:
    known = set(map(column_name, header))
    return [column for column in rows[0] if column_name(column) not in known]


def in_order(header: Iterable[str], row: Fields) -> list[JsonValue]:
    by_name = {column_name(column): value for column, value in row.items()}
    return [by_name.get(column_name(column)) for column in header]


class _Text:
    """A file's text with its own line ends, apart from a byte-order mark and a final Ctrl-Z."""

    def __init__(self, content: bytes, name: str, encoding: str | None) -> None:
        self._name = name
        self._mark = next((mark for mark in _MARKS if content.startswith(mark)), b"")
        if self._mark or (content.isascii() and b"\0" not in content and not encoding):
            self.codec = _MARKS.get(self._mark, "utf_8")
        else:
            self.codec = open_text(io.BytesIO(content), name, encoding).encoding
        whole = content.removeprefix(self._mark).decode(self.codec)
        self.text = whole.removesuffix("\x1a")
        self._end = whole[len(self.text) :]
        self.newline = found[0] if (found := _LINE_END.search(self.text)) else "\n"
        if content and self.encode(self.text) != content:
            raise UsageError(f"{name} would not be written back as it is; save it in UTF-8")

    def encode(self, text: str) -> bytes:
        try:
            return self._mark + (text + self._end).encode(self.codec)
        except UnicodeEncodeError as error:
            raise UsageError(
                f"{self._name} is in {self.codec}, which has no {error.object[error.start]!r}; "
                'save it in UTF-8, and remove any "encoding" that is set for it'
            ) from None

    def with_lines(self, text: str, lines: Iterable[str]) -> bytes:
        unfinished = text and not text.endswith(("\r", "\n"))
        ended = (line + self.newline for line in lines)
        return self.encode("".join([text, self.newline if unfinished else "", *ended]))


class DelimitedEditor:
    def __init__(
        self, content: bytes, name: str, needs: Collection[str], encoding: str | None, usual: str
    ) -> None:
        self._file, self._name = _Text(content, name, encoding), name
        text = io.StringIO(self._file.text, newline=None)
        self._dialect = delimited.detect_dialect(text, name, needs, usual)
        records = list(delimited.parse(text, name, self._dialect))
        self._records = records[grid.find_header(records[: limits.HEADER_ROWS], needs) :]
        self._cells = self._records[0].cells if records else []
        self.header = list(filter(None, map(column_name, self._cells)))
        self._separator = self._dialect.separator + " " * self._dialect.spaced

    def stored(self, value: JsonValue) -> str:
        """A text that a spreadsheet would run gets an apostrophe before it."""
        return value if isinstance(value, str) and _FIGURES.fullmatch(value) else csv_cell(value)

    def extended(self, rows: list[Fields]) -> bytes:
        added = new_columns(self._cells, rows)
        lines = [self._line(in_order([*self._cells, *added], row)) for row in rows]
        if not self._records:
            return self._file.with_lines(self._file.text, [self._line([*added]), *lines])
        return self._file.with_lines(self._widened(added) if added else self._file.text, lines)

    def _widened(self, added: list[str]) -> str:
        lines = io.StringIO(self._file.text, newline="").readlines()
        for record in self._records:
            if record is self._records[0]:
                more = self._separator + self._line([*added])
            else:
                more = self._separator * (len(self._cells) + len(added) - len(record.cells))
            last = record.number - 1 + sum(cell.count("\n") for cell in record.cells)
            body = lines[last].rstrip("\r\n")
            lines[last] = body + more + lines[last][len(body) :]
        return "".join(lines)

    def _line(self, values: list[JsonValue]) -> str:
        return self._separator.join(self._cell(self.stored(value)) for value in values)

    def _cell(self, text: str) -> str:
        if not self._dialect.quoted:
            if re.search("[\t\r\n]", text):
                raise UsageError(
                    f"{self._name} has no quoted cells, so it cannot hold a tab or a line break; "
                    "save it as CSV or JSON Lines"
                )
            return text
        # A spreadsheet may split at another separator than the file's, and run what follows it.
        needs_quotes = re.search(r'^ |[",;\t|\r\n]', text) or self._dialect.separator in text
        return '"{}"'.format(text.replace('"', '""')) if needs_quotes else text


class JsonEditor:
    """For JSON Lines, and for a list of objects, bare or under a key."""

    def __init__(
        self, content: bytes, name: str, needs: Collection[str], encoding: str | None
    ) -> None:
        self._file, self._name, self._needs = _Text(content, name, encoding), name, needs
        self.header: list[str] = []

    def stored(self, value: JsonValue) -> JsonValue:
        return value

    def extended(self, rows: list[Fields]) -> bytes:
        text, is_json = self._file.text, self._name.lower().removesuffix(".gz").endswith(".json")
        text = "[]" + self._file.newline if is_json and not text.strip() else text
        cursor = self._cursor(text)
        if is_json and cursor.peek() == "{":
            where, members = cursor.where, list(json_rows.members_of(cursor, ()))
            alone, cursor = not cursor.peek(), self._cursor(text)
            if alone:
                cursor.skip_to(json_rows.choose_rows(members, where, self._needs).offset)
        if cursor.peek() != "[":
            return self._file.with_lines(text, map(self._dump, rows))
        start = end = cursor.offset + 1
        for _ in cursor.entries("[]"):
            cursor.value()
            end = cursor.offset
        return self._file.encode(text[:end] + self._elements(text[start:end], rows) + text[end:])

    def _cursor(self, text: str) -> json_rows.JsonCursor:
        return json_rows.JsonCursor(io.StringIO(text, newline=""), self._name)

    def _elements(self, old: str, rows: list[Fields]) -> str:
        """What follows a list's `old` elements, laid out as the first of them is."""
        layout = re.match(r"(\s*)\{(\s*)", old)
        before, inside = layout.groups() if layout else (self._file.newline + "  ", "")
        indent = inside.removeprefix(before) if _LINE_END.match(inside) and before else None
        dumped = (self._dump(row, indent).replace("\n", before) for row in rows)
        return "," * bool(old) + ",".join(before + each for each in dumped)

    def _dump(self, row: Fields, indent: str | None = None) -> str:
        return json.dumps(row, indent=indent, ensure_ascii="utf" not in self._file.codec.lower())
