"""A night with 1,000 changed rows among a million, from Postgres to Postgres.

An argument gives another number of rows: `nightly.py 100000`.
"""

import os
import sys
from contextlib import closing
from datetime import UTC, datetime

from rig import Table, alternating, rigged

from harness.databases import Database
from pinfold import hashes
from pinfold.engine.incremental.state import Finished, State
from pinfold.store.deliveries import DeliveryScope

ROWS, CHANGED = int(sys.argv[1]) if sys.argv[1:] else 1_000_000, 1000
OUTPUT, EARLIER = "db:DW/labels", "0" * 16

READ_AND_HASH = """
import hashlib, json, os, sqlalchemy

url = os.environ["DW"].replace("postgresql:", "postgresql+psycopg:")
with sqlalchemy.create_engine(url).connect() as connection:
    query = sqlalchemy.text("SELECT * FROM tickets")
    for row in connection.execute(query, execution_options={"yield_per": 1000}).mappings():
        hashlib.sha256(json.dumps(dict(row), sort_keys=True).encode()).digest()
"""


def fill(database, store, folder):
    """The table, and what a first night would have left, without its hours of calls."""
    database.sql("TRUNCATE tickets, labels")
    database.sql(f"""INSERT INTO tickets SELECT 'T-' || n, 'Customer ' || n || ' says that the '
        'parcel came a day early.' FROM generate_series(1, {ROWS}) n""")
    database.sql(f"""INSERT INTO labels (id, input_id, status, output, run_id, output_label)
        SELECT id, id, 'accepted', '{{"label": "positive"}}', '{EARLIER}', 'positive'
        FROM tickets""")
    database.sql("ANALYZE")
    with closing(State(path := folder / "state.sqlite")) as state, database.engine.connect() as c:
        rows = c.exec_driver_sql("SELECT * FROM tickets", execution_options={"yield_per": 1000})
        finished = (Finished(row["id"], dict(row), None) for row in rows.mappings())
        state.finish(EARLIER, datetime.now(UTC), finished)
        state.mark_applied("the first night")
    scope = DeliveryScope("classify", None, OUTPUT, actions=True)
    name = f"state-1-{1:010d}-{hashes.hash_file(path).sha256}.sqlite"
    store.backend.delete_many(list(store.keys("deliveries/")))
    store.backend.create(f"incremental/{scope.path}{name}", path)


def main():
    table = Table()
    with rigged() as rig:
        database, project = Database.postgres(), rig.project("nightly")
        os.environ["DW"] = database.url
        command = "run", "--input", "db:DW/tickets", "--out", OUTPUT
        database.put_tickets({"T-0": "Fine."})
        rig.pinfold(project, *command)
        fill(database, project.store, rig.folder)

        def night():
            chosen = f"substr(id, 3)::int % {ROWS // CHANGED} = 0"
            database.sql(f"UPDATE tickets SET text = text || '!' WHERE {chosen}")
            return rig.pinfold(project, *command, "--incremental", calls=2 * CHANGED)

        few = rig.items(CHANGED)
        night, reading, running = alternating(
            {
                "a night": night,
                "reading": lambda: rig.measure([sys.executable, "-c", READ_AND_HASH], rig.folder),
                "running": lambda: rig.pinfold(project, "run", "--input", few, calls=2 * CHANGED),
            }
        ).values()
    print(f"reading and hashing: {reading.seconds:.1f} s; running: {running.seconds:.1f} s")
    floor = reading.seconds + running.seconds
    table.row(f"{CHANGED:,} changed rows of {ROWS:,}", night.seconds, floor, "s", at_most=2)
    table.row("its peak memory, against the limit", night.megabytes, 500, "MB", at_most=1)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
