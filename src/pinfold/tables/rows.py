"""The rows of a table: giving each a unique id, and matching the names of its columns."""

import re
import sqlite3
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

from pydantic import JsonValue

from pinfold.errors import UsageError, suggest

RawRow = tuple[int, dict[str, JsonValue]]
"""A line number and the fields that begin on that line, before the row has an id."""


@dataclass(frozen=True, slots=True)
class Row:
    id: str
    """The `id` column as text, or the row's number from 1 where there is no such column."""
    fields: dict[str, JsonValue]
    line: int
    """Its line or row in the file, for messages."""


def assign_ids(records: Iterable[RawRow], name: str, needs: Collection[str]) -> Iterator[Row]:
    """Give each row a unique id, and check that it has the needed columns."""
    # A nameless database spills to disk, so memory stays flat however many ids there are.
    # A generator may be advanced from several threads, though never from two at once.
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        has_ids = None
        for number, (line, found) in enumerate(records, 1):
            where = f"{name}:{line}"
            fields = _match_columns(found, needs, where)
            if has_ids is None:
                has_ids = "id" in fields
            if has_ids != ("id" in fields):
                raise UsageError(
                    f"{where}: this row has {'no' if has_ids else 'an'} id, unlike the first; "
                    "give every row an id, or none"
                )
            row = Row(_id(fields["id"], where) if has_ids else str(number), fields, line)
            if has_ids:
                _check_unique(seen, row, where)
            yield row


def _id(value: JsonValue, where: str) -> str:
    # One missing id makes pandas turn the whole column into floats.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, bool | float | list | dict):
        raise UsageError(f"{where}: the id must be text or a whole number; make it text")
    if value is None or not (text := str(value).strip()):
        raise UsageError(f"{where}: the id is empty; give the row an id, or remove the row")
    return text


def _check_unique(seen: sqlite3.Connection, row: Row, where: str) -> None:
    try:
        seen.execute("INSERT INTO ids VALUES (?, ?)", (row.id, row.line))
    except sqlite3.IntegrityError:
        (first,) = seen.execute("SELECT line FROM ids WHERE id = ?", (row.id,)).fetchone()
        raise UsageError(
            f'{where}: the id "{row.id[:80]}" is already on line {first}; give each row its own'
        ) from None


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """Normalise a header: "Customer ID" is `customer_id`."""
    visible = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", header))
    return re.sub(r"[\s-]+", "_", visible.strip().casefold())


def _match_columns(
    fields: dict[str, JsonValue], needs: Collection[str], where: str
) -> dict[str, JsonValue]:
    """Rename the id and each needed column to the caller's spelling."""
    if "id" in fields and all(map(fields.__contains__, needs)):
        return fields
    wanted = dict.fromkeys(["id", *needs])
    spellings: dict[str, list[str]] = {}
    for want in wanted:
        if want in fields:
            continue
        found = [key for key in fields if column_name(key) == column_name(want)]
        if len(found) > 1:
            raise UsageError(
                f'{where}: both "{found[0]}" and "{found[1]}" could be the column "{want}"; '
                "rename one"
            )
        if found:
            spellings.setdefault(found[0], [found[0]] if found[0] in wanted else []).append(want)
        elif want in needs:
            raise missing_column(want, fields, where)
    if not spellings:
        return fields
    return {new: value for key, value in fields.items() for new in spellings.get(key, [key])}


def missing_column(need: str, found: Collection[str], where: str) -> UsageError:
    shown = [name[:40] for name in found][:20]
    listing = ", ".join(shown) + (", …" if len(found) > len(shown) else "")
    advice = suggest(need, found)
    if not advice.endswith("?"):
        advice = f'add it, or rename a column to "{need}"'
    return UsageError(f'{where}: no column "{need}" (found: {listing or "none"}); {advice}')
