"""A set of item ids that moves to disk as it grows, so that memory stays flat."""

import sqlite3
from collections.abc import Iterable
from functools import cached_property


class IdSet:
    def __init__(self, ids: Iterable[str] = ()) -> None:
        self._size = 0
        for each in ids:
            self.add(each)

    @cached_property
    def _table(self) -> sqlite3.Connection:
        table = sqlite3.connect("", check_same_thread=False)
        table.execute("CREATE TABLE ids (id PRIMARY KEY) WITHOUT ROWID")
        return table

    def add(self, item: str) -> bool:
        """Whether it is new."""
        added = self._table.execute("INSERT OR IGNORE INTO ids VALUES (?)", [item]).rowcount
        self._size += added
        return bool(added)

    def __contains__(self, item: str) -> bool:
        query = "SELECT 1 FROM ids WHERE id = ?"
        return bool(self._size and self._table.execute(query, [item]).fetchone())

    def __len__(self) -> int:
        return self._size
