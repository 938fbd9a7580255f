"""Rows of a sheet that may not be data: totals, and notes below the table."""

import re
from collections.abc import Collection, Iterable, Iterator

from pinfold.log import logger
from pinfold.tables.rows import RawRow, column_name

_TOTAL = re.compile(
    r"(grand |sub-? ?|sous-)?(totals?|totale|totaal|totalt|total général|sum|suma|summe|summa)"
    r"|gesamt(summe|ergebnis)?|zwischensumme|итого|合計|合计|総計|总计|小計|小计|합계",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W\d]{4}")  # Longer than a currency's code or a unit.


def without_totals(rows: Iterable[RawRow], name: str, needs: Collection[str]) -> Iterator[RawRow]:
    """Pass over totals that lack a needed value, and warn of a last row like a footer."""
    needed = [column_name(need) for need in needs]
    doubt = None
    for line, fields in rows:
        empty = [column for column in needed if not str(fields[column]).strip()]
        is_total = _is_total(map(str, fields.values()))
        if is_total and empty:
            logger.warning(f'{name}:{line}: skipped a row of totals, which has no "{empty[0]}"')
            continue
        doubt = None
        if is_total:
            doubt = f"{name}:{line}: the last row looks like a total"
        elif empty:
            doubt = f'{name}:{line}: the last row has no "{empty[0]}"'
        yield line, fields
    if doubt:
        logger.warning(f"{doubt}, and is read like the others; remove it if it is a footer")


def _is_total(cells: Iterable[str]) -> bool:
    """Whether the first filled cell says so, and the others hold only figures."""
    filled = filter(None, (cell.strip(" \t:") for cell in cells))
    return bool(_TOTAL.fullmatch(next(filled, ""))) and not any(map(_WORD.search, filled))
