"""Which version of each item is finished: a SQLite file that holds only digests and run ids."""

import sqlite3
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import JsonValue

from pinfold import hashes
from pinfold.records.deliveries import Undo
from pinfold.tables import Row

Blame = Literal["item", "unclear", "run"]
"""Why an item errored. An outage is `unclear` while no other item of the run got an answer."""

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -65536;
CREATE TABLE IF NOT EXISTS items (id PRIMARY KEY, fields, run_id, as_of, errors) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS applied (key PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS undone_runs (run_id PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS undone_items (id PRIMARY KEY, at) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS gaps (at);
"""
_UPSERT = """
INSERT INTO items VALUES (:id, :fields, :run_id, :as_of, :errors)
ON CONFLICT (id) DO UPDATE SET
  fields = :fields, run_id = :run_id, as_of = :as_of,
  errors = CASE
    WHEN :blame IS NULL OR errors IS NULL OR fields != :fields THEN :errors
    WHEN run_id = :run_id THEN max(errors, :errors)
    ELSE errors + (:blame = 'item' OR :blame = 'unclear' AND errors > 0)
  END
WHERE :as_of >= as_of
"""
_DROP_VOID = """
DELETE FROM items
WHERE run_id IN undone_runs
   OR as_of <= (SELECT max(at) FROM gaps)
   OR as_of <= (SELECT at FROM undone_items WHERE undone_items.id = items.id)
"""


class Finished(NamedTuple):
    id: str
    fields: dict[str, JsonValue]
    blame: Blame | None
    """None unless it errored."""


def digest(value: object) -> bytes:
    return bytes.fromhex(hashes.digest(value))


class State:
    """Of two versions of an item the later counts, in whichever order they are applied."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = sqlite3.connect(path)
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    @property
    def applied(self) -> set[str]:
        """The keys of the log that it has taken in."""
        return {key for (key,) in self._database.execute("SELECT key FROM applied")}

    def mark_applied(self, key: str) -> None:
        self._database.execute("INSERT INTO applied VALUES (?)", [key])
        self._database.commit()

    def finish(self, run_id: str, as_of: datetime, items: Iterable[Finished]) -> None:
        run = {"run_id": run_id, "as_of": as_of.timestamp()}
        rows = (
            run
            | {"id": digest(item.id), "fields": digest(item.fields), "blame": item.blame}
            | {"errors": item.blame and int(item.blame == "item")}
            for item in items
        )
        self._database.executemany(_UPSERT, rows)

    def undo(self, undo: Undo) -> None:
        self._database.execute("INSERT OR IGNORE INTO undone_runs VALUES (?)", [undo.run_id])
        self._database.executemany(
            "INSERT INTO undone_items VALUES (?, ?) "
            "ON CONFLICT (id) DO UPDATE SET at = max(at, excluded.at)",
            ((bytes.fromhex(each), undo.at.timestamp()) for each in undo.items),
        )

    def add_gap(self, at: datetime) -> None:
        """What a run of that time did is unknown, so it may have replaced any earlier version."""
        self._database.execute("INSERT INTO gaps VALUES (?)", [at.timestamp()])

    def items_by_run(self) -> dict[str, int]:
        return dict(self._database.execute("SELECT run_id, count(*) FROM items GROUP BY run_id"))

    def keep_only(self, runs_of_items: Iterable[tuple[str, str]]) -> int:
        """Forget each item that is not listed with the run that finished it, and count those."""
        self._database.execute("CREATE TEMP TABLE kept (id, run_id)")
        rows = ((digest(item), run_id) for item, run_id in runs_of_items)
        self._database.executemany("INSERT INTO kept VALUES (?, ?)", rows)
        self._database.execute("CREATE INDEX by_id ON kept (id, run_id)")
        return self._database.execute(
            "DELETE FROM items WHERE NOT EXISTS "
            "(SELECT 1 FROM kept WHERE kept.id = items.id AND kept.run_id = items.run_id)"
        ).rowcount

    def drop_void(self) -> None:
        """Forget what was undone, or came before a gap. Only for a copy that is not saved."""
        self._database.execute(_DROP_VOID)

    def errors(self, rows: Sequence[Row]) -> list[int | None]:
        """How often this version of each row has errored, or None where it has an answer."""
        ids = [digest(row.id) for row in rows]
        query = f"SELECT id, fields, errors FROM items WHERE id IN ({', '.join('?' * len(ids))})"
        known = {found[:2]: found[2] for found in self._database.execute(query, ids)}
        versions = zip(ids, (digest(row.fields) for row in rows), strict=True)
        return [known.get(version, 0) for version in versions]
