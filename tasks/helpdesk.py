"""The helpdesk's database, which stands in for the system that your team works in."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

TABLES = """
CREATE TABLE IF NOT EXISTS queue (ticket_id TEXT, team TEXT, draft TEXT);
CREATE TABLE IF NOT EXISTS tickets (
    id TEXT PRIMARY KEY, customer_id TEXT, text TEXT, received TEXT DEFAULT CURRENT_TIMESTAMP
);
"""


@contextmanager
def connect() -> Iterator[sqlite3.Connection]:
    """One transaction."""
    # A run works in a private copy of its bundle, so what must outlive it needs an absolute path.
    project = Path(os.environ.get("PINFOLD_PROJECT", Path.home()))
    path = Path(os.environ.get("HELPDESK_DB", project / "var" / "helpdesk.db"))
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=30)) as database, database:
        database.executescript(TABLES)
        yield database


def new_tickets(scheduled: datetime) -> list[dict[str, str]]:
    """A scheduled run's input: the tickets received by that time that are in no queue yet."""
    query = """
        SELECT id, customer_id, text FROM tickets
        WHERE datetime(received) <= datetime(?) AND id NOT IN (SELECT ticket_id FROM queue)
        ORDER BY received, id
    """
    with connect() as database:
        database.row_factory = sqlite3.Row
        return list(map(dict, database.execute(query, [scheduled.astimezone(UTC).isoformat()])))
