"""Reading Excel workbooks. Cells come back as text, so a sheet reads like the CSV saved from it."""

import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime, time
from itertools import islice
from typing import IO, Any

from pinfold.errors import UsageError, require
from pinfold.tables import grid, limits
from pinfold.tables.limits import check_expansion, file_size
from pinfold.tables.rows import RawRow

_LAST_ROW = 1_048_576  # Excel's own limit.


def read_rows(file: IO[bytes], name: str, needs: Collection[str]) -> Iterator[RawRow]:
    openpyxl = require("openpyxl", extra="xlsx", purpose="An Excel workbook")
    if not (packed := file_size(file)):
        return
    with _workbook_errors(name):
        with zipfile.ZipFile(file) as archive:
            check_expansion(packed, sum(part.file_size for part in archive.infolist()), name)
        # openpyxl shows a formula or its result, never both, and a lost result looks empty.
        results = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        formulas = openpyxl.load_workbook(file, read_only=True, keep_links=False)
    with closing(results), closing(formulas):
        tops = {
            sheet.title: list(islice(_sheet_rows(sheet, formulas, name), limits.HEADER_ROWS))
            for sheet in results.worksheets
            if sheet.sheet_state == "visible"
        }
        if title := choose_sheet(tops, needs, name):
            rows = _sheet_rows(results[title], formulas, name)
            yield from grid.read_rows(rows, name, needs, sparse=True)


def choose_sheet(
    tops: dict[str, list[grid.GridRow]], needs: Collection[str], name: str
) -> str | None:
    """The one sheet that holds the table."""
    headers = {title: top[grid.find_header(top, needs)] for title, top in tops.items() if top}
    fitting = [title for title, header in headers.items() if header.has_columns(needs)]
    if len(fitting) > 1:
        raise UsageError(
            f'{name}: the table could be on sheet "{fitting[0]}" or "{fitting[1]}"; '
            "hide or delete the sheets that are not meant"
        )
    return next(iter(fitting or headers), None)


def _sheet_rows(sheet: Any, formulas: Any, name: str) -> Iterator[grid.GridRow]:
    formula_sheet = formulas[sheet.title]
    # The size that a sheet declares is often wrong, and openpyxl would cut it off there.
    sheet.reset_dimensions()
    formula_sheet.reset_dimensions()
    rows = enumerate(zip(sheet.iter_rows(), formula_sheet.iter_rows(), strict=True), 1)
    while True:
        with _workbook_errors(name):
            batch = list(islice(rows, limits.HEADER_ROWS))
        if not batch:
            return
        for number, (results, sources) in batch:
            if number > _LAST_ROW:
                raise UsageError(f"{name}: has over {_LAST_ROW:,} rows; save it as CSV")
            where = f"{name}:{number}"
            cells = [_cell_text(*pair, where) for pair in zip(results, sources, strict=True)]
            if any(cell.strip() for cell in cells):
                yield grid.GridRow(number, cells)


def _cell_text(cell: Any, source: Any, where: str) -> str:
    match value := cell.value:
        case None if source.data_type == "f" and cell.data_type == "n":
            raise UsageError(
                f"{where}: the formula in {source.coordinate} has no saved result; "
                "open the workbook in a spreadsheet program and save it"
            )
        case None:
            return ""
        case str() if len(value) > limits.MAX_ROW:
            raise UsageError(f"{where}: a cell has over {limits.MAX_ROW:,} characters; shorten it")
        case str():
            # Workbooks escape a carriage return, and openpyxl leaves it so.
            return re.sub(r"(_x000D_|\r)+\n?", "\n", value)
        case bool():
            return str(value).upper()
        case int() | float():
            digits = str(value) if isinstance(value, int) else f"{value:.15g}"
            # 007 is stored as the number 7 with the format 000.
            padded = re.fullmatch("0+", cell.number_format)
            return digits.zfill(len(padded[0])) if padded else digits
        case datetime() if value.time() == time() and "h" not in cell.number_format.lower():
            return value.date().isoformat()
        case date() | time():
            return value.isoformat()
    return str(value)


@contextmanager
def _workbook_errors(name: str) -> Iterator[None]:
    try:
        # Its warnings are about styles and extensions, which no value depends on.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except UsageError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file
        raise UsageError(
            f"{name}: is not an Excel workbook, or is damaged or has a password; "
            "save it again as .xlsx or CSV"
        ) from error
