"""The helpdesk's database, which stands in for the system that your team works in."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

TABLES = """
CREATE TABLE IF NOT EXISTS queue (ticket_id TEXT, team TEXT, draft TEXT);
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
