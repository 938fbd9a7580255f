"""Adding rows to Parquet files and Excel workbooks, which their libraries write anew."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection
from typing import Any

from pydantic import JsonValue

from pinfold.errors import UsageError, require
from pinfold.tables import excel, grid, limits, parquet
from pinfold.tables.appending.text import Fields, as_text, in_order, new_columns
from pinfold.tables.rows import column_name

_KEPT_PARTS = re.compile(
    r".*/|.*\.rels|\[Content_Types\]\.xml|docProps/.*"
    r"|xl/(workbook|styles|sharedStrings|(theme|worksheets|tables)/[^/]+)\.xml"
)
"""The parts of a workbook that openpyxl writes back."""
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


class ParquetEditor:
    def __init__(self, content: bytes, name: str) -> None:
        (self._arrow, self._parquet), self._name = parquet.import_pyarrow(), name
        self._table, self._compression = self._arrow.table({}), "snappy"
        if content:
            file = self._parquet.ParquetFile(io.BytesIO(content))
            self._table = file.read()
            if file.num_row_groups:
                codec = file.metadata.row_group(0).column(0).compression
                self._compression = codec.replace("UNCOMPRESSED", "NONE")
        self.header: list[str] = self._table.column_names

    def stored(self, value: JsonValue) -> JsonValue:
        return value

    def extended(self, rows: list[Fields]) -> bytes:
        arrow, old = self._arrow, self._table
        fields = [
            *old.schema,
            *(arrow.field(each, "null") for each in new_columns(self.header, rows)),
        ]
        values = zip(*(in_order((each.name for each in fields), row) for row in rows), strict=True)
        arrays = [self._array(field, each) for field, each in zip(fields, values, strict=True)]
        schema = arrow.schema(
            (
                field.with_type(array.type).with_nullable(field.nullable or array.null_count > 0)
                for field, array in zip(fields, arrays, strict=True)
            ),
            old.schema.metadata,
        )
        for field in fields[old.num_columns :]:
            old = old.append_column(field, arrow.nulls(len(old)))
        whole = arrow.concat_tables([old.cast(schema), arrow.table(arrays, schema=schema)])
        self._parquet.write_table(whole, written := io.BytesIO(), compression=self._compression)
        return written.getvalue()

    def _array(self, field: Any, values: tuple[JsonValue, ...]) -> Any:
        arrow = self._arrow
        try:
            array = arrow.array(values)
            if not arrow.types.is_null(field.type):
                return array.cast(field.type)
            return array.cast("string") if arrow.types.is_null(array.type) else array
        except (arrow.ArrowException, OverflowError):
            raise UsageError(
                f'{self._name}: the column "{field.name}" is of the type {field.type}, and a new '
                "value is not; save the table as JSON Lines"
            ) from None


class WorkbookEditor:
    def __init__(self, content: bytes, name: str, needs: Collection[str]) -> None:
        openpyxl = require("openpyxl", extra="xlsx", purpose="An Excel workbook")
        self._name = name
        self._book = self._load(openpyxl, content) if content else openpyxl.Workbook()
        sheets = (each for each in self._book.worksheets if each.sheet_state == "visible")
        found = {sheet.title: _filled_rows(sheet) for sheet in sheets}
        tops = {title: rows[: limits.HEADER_ROWS] for title, rows in found.items()}
        title = excel.choose_sheet(tops, needs, name) or next(iter(found))
        self._sheet, rows = self._book[title], found[title] or [grid.GridRow(1, [])]
        self._top, self._last = rows[grid.find_header(rows[: limits.HEADER_ROWS], needs)], rows[-1]
        self.header = list(filter(None, map(column_name, self._top.cells)))

    def _load(self, openpyxl: Any, content: bytes) -> Any:
        """Refuse a workbook of which anything would be lost, as the results of formulas would."""
        with warnings.catch_warnings(record=True, action="always") as dropped:
            book = openpyxl.load_workbook(io.BytesIO(content), rich_text=True)
        cells = (cell for sheet in book.worksheets for row in sheet.iter_rows() for cell in row)
        parts = zipfile.ZipFile(io.BytesIO(content)).namelist()
        if (
            any(issubclass(each.category, UserWarning) for each in dropped or ())
            or any(cell.data_type == "f" for cell in cells)
            or not all(map(_KEPT_PARTS.fullmatch, parts))
        ):
            raise UsageError(
                f"{self._name} has formulas, comments, pictures or the like, which adding rows "
                "would lose; keep the cases in a plain workbook, or in CSV"
            )
        return book

    def stored(self, value: JsonValue) -> str:
        return as_text(value)

    def extended(self, rows: list[Fields]) -> bytes:
        header = [*self._top.cells]
        while header and not header[-1]:
            header.pop()
        for column in new_columns(header, rows):
            header.append(column)
            self._put(self._top.number, len(header), column)
        for number, row in enumerate(rows, self._last.number + 1):
            for place, value in enumerate(in_order(header, row), 1):
                self._put(number, place, as_text(value))
        self._book.save(written := io.BytesIO())
        return written.getvalue()

    def _put(self, row: int, column: int, text: str) -> None:
        if _NOT_IN_XML.search(text):
            raise UsageError(f"{self._name} cannot hold a control character; save it as CSV")
        if text:
            self._sheet.cell(row, column, text).data_type = "s"  # Text, even if it begins with =.


def _filled_rows(sheet: Any) -> list[grid.GridRow]:
    texts = (["" if value is None else str(value) for value in row] for row in sheet.values)
    rows = (grid.GridRow(number, cells) for number, cells in enumerate(texts, 1))
    return [row for row in rows if row.filled]
