"""Reading CSV and TSV, and detecting their dialect."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TextIO

from pinfold.errors import UsageError
from pinfold.tables import grid, limits
from pinfold.tables.decoding import lines
from pinfold.tables.rows import RawRow

_SEPARATORS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n')


class _Dialect(NamedTuple):
    separator: str
    spaced: bool = False
    """A space follows each separator, and is no part of the cell."""
    quoted: bool = True


def read_rows(
    text: TextIO, name: str, needs: Collection[str], *, usual: str = ","
) -> Iterator[RawRow]:
    # The module has one limit for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW))
    dialect = detect_dialect(text, name, needs, usual)
    return grid.read_rows(parse(text, name, dialect), name, needs)


def detect_dialect(text: TextIO, name: str, needs: Collection[str], usual: str) -> _Dialect:
    """The dialect that makes most sense of the header.

    `csv.Sniffer` goes by how often characters occur, which prose in the cells defeats.
    """
    hint = _EXCEL_HINT.fullmatch(text.readline(16))
    separators = hint[1] if hint else dict.fromkeys(usual + _SEPARATORS)
    tops = {separator: _first_rows(text, name, separator) for separator in separators}
    separator = max(tops, key=lambda separator: _score(tops[separator], needs))
    top = tops[separator]
    header = top[grid.find_header(top, needs)].cells if top else []
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    dialect = _Dialect(separator, spaced)
    if separator == "\t" and _quotes_are_text(text, name, dialect):
        return dialect._replace(quoted=False)
    return dialect


def _first_rows(text: TextIO, name: str, separator: str) -> list[grid.GridRow]:
    top: list[grid.GridRow] = []
    # An error is reported later, once the dialect is known to be the right one.
    with suppress(UsageError):
        for line in islice(parse(text, name, _Dialect(separator)), limits.HEADER_ROWS):
            top.append(line)
    return top


def _score(top: list[grid.GridRow], needs: Collection[str]) -> tuple[int, ...]:
    """How well a separator fits the first rows, as a sort key."""
    if not top:
        return ()
    header, *body = top[grid.find_header(top, needs) :]
    widths = [len(line.cells) for line in body]
    confirmed = bool(needs) and header.has_columns(needs)
    # Any file reads as one column under a separator that it lacks, which would hide its errors.
    splits_body = not confirmed and len(set(widths)) == 1 and widths[0] > 1
    even = widths.count(len(header.cells))
    return confirmed, len(header.cells) > 1, splits_body, even, header.filled


def _quotes_are_text(text: TextIO, name: str, dialect: _Dialect) -> bool:
    """Whether a TSV file is unquoted. Spreadsheets quote cells; most scripts do not."""

    def widths(quoted: bool) -> Counter[int]:
        parsed = parse(text, name, dialect._replace(quoted=quoted))
        return Counter(len(line.cells) for line in parsed)

    try:
        rows = widths(quoted=True).total()
    except UsageError:
        return len(widths(quoted=False)) == 1
    bare = widths(quoted=False)
    if len(bare) == 1 and min(bare) > 1 and bare.total() > rows:
        raise UsageError(
            f'{name}: a " may open a cell of several lines, or be plain text, and that makes '
            f"{rows:,} lines or {bare.total():,}; save it as CSV or JSON Lines"
        )
    return False


def parse(text: TextIO, name: str, dialect: _Dialect) -> Iterator[grid.GridRow]:
    source = (
        "" if index == 0 and _EXCEL_HINT.fullmatch(line) else line
        for index, line in enumerate(lines(text, name))
    )
    reader = csv.reader(
        source,
        delimiter=dialect.separator,
        skipinitialspace=dialect.spaced,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    number = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield grid.GridRow(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        problem = (
            f"a cell has over {limits.MAX_ROW:,} characters; shorten it, or close its quote"
            if "field limit" in str(error)
            else "a quoted cell is never closed, or goes on after its closing quote; "
            'put quotes around the whole cell, and write "" for each quote inside it'
        )
        raise UsageError(f"{name}:{number}: {problem}") from None
