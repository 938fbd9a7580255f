"""Finding the header in a grid of cells, and reading the rows below it. For CSV and Excel."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

from pinfold.errors import UsageError
from pinfold.tables import footers, limits
from pinfold.tables.rows import RawRow, column_name, missing_column


class GridRow(NamedTuple):
    """A non-empty row of cells, and its line number."""

    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def has_columns(self, needs: Collection[str]) -> bool:
        return set(map(column_name, needs)) <= {column_name(cell[:1000]) for cell in self.cells}


def read_rows(
    lines: Iterator[GridRow], name: str, needs: Collection[str], *, sparse: bool = False
) -> Iterator[RawRow]:
    """The rows below the header. In a `sparse` grid a row may stop at its last filled cell."""
    return footers.without_totals(_below_header(lines, name, needs, sparse), name, needs)


def _below_header(
    lines: Iterator[GridRow], name: str, needs: Collection[str], sparse: bool
) -> Iterator[RawRow]:
    top = list(islice(lines, limits.HEADER_ROWS))
    if not top:
        return
    start = find_header(top, needs)
    header = top[start]
    columns = _columns(header, needs, f"{name}:{header.number}")
    width = max(columns.values(), default=0) + 1
    named = set(columns.values())
    for line, cells in chain(top[start + 1 :], lines):
        if sparse:
            cells = cells + [""] * (width - len(cells))
        elif len(cells) < width or any(cell.strip() for cell in cells[len(header.cells) :]):
            raise _wrong_width(len(cells), width, header, f"{name}:{line}")
        if width > 1 and cells == header.cells:
            raise UsageError(f"{name}:{line}: the header is repeated here; remove this row")
        if len(cells) > len(named):
            _check_unnamed(cells, named, f"{name}:{line}")
        yield line, {column: cells[index] for column, index in columns.items()}


def find_header(top: Sequence[GridRow], needs: Collection[str]) -> int:
    """Which of the first rows is the header. Those above it are titles and notes."""
    # Only narrower rows are passed over, or a cell that reads "text" could pass for a header.
    widest = 0
    for index, line in enumerate(top):
        if needs and line.filled > widest and line.has_columns(needs):
            return index
        widest = max(widest, line.filled)
    return _skip_titles(top)


def _skip_titles(top: Sequence[GridRow]) -> int:
    """Find the header by layout alone: the first row that is set apart and wider than all above."""
    widest = 0
    for index, (above, line) in enumerate(pairwise(top), 1):
        widest = max(widest, above.filled)
        if above.has_columns(["id"]):
            break
        if line.filled <= widest:
            continue
        gap = line.number > above.number + 1 + sum(cell.count("\n") for cell in above.cells)
        # One cell above two may be a table of one column whose text has a comma in it.
        padded = len(above.cells) == len(line.cells) and bool(above.cells[0])
        titled = widest == 1 and (padded or line.has_columns(["id"]) or top[0].cells[0][:1] == "#")
        if titled or (gap and (widest == 1 or line.has_columns(["id"]))):
            return index
    return 0


def _columns(header: GridRow, needs: Collection[str], where: str) -> dict[str, int]:
    names = [column_name(cell) for cell in header.cells]
    for need in needs:
        if column_name(need) not in names:
            raise missing_column(need, [name for name in names if name], where)
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UsageError(f'{where}: {count} columns are called "{name}"; keep the name for one')
    return {name: index for index, name in enumerate(names) if name}


def _wrong_width(count: int, width: int, header: GridRow, where: str) -> UsageError:
    fix = 'put "quotes" around a cell that holds a separator or a line break'
    if count < width:
        fix = f"add the missing cells or remove the row, and {fix}"
    elif width == 1:
        fix += f", or remove line {header.number} if it is a title"
    return UsageError(
        f"{where}: the row has {count} cell{'s' * (count != 1)} but the header on line "
        f"{header.number} has {width}; {fix}"
    )


def _check_unnamed(cells: list[str], named: set[int], where: str) -> None:
    for index, cell in enumerate(cells):
        # pandas and R save their row numbers in a first column with no name.
        if index not in named and cell.strip() and not (index == 0 and cell.isdigit()):
            raise UsageError(
                f"{where}: column {index + 1} has a value but no header; name it, or empty it"
            )
