"""An empty database for each test, in SQLite or on a Postgres server that all tests share."""

import os
import pwd
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import filelock
import sqlalchemy as sa

from harness import services

PASSWORD = "w4rehouse-Passw0rd"


def postgres_port():
    """Its data has a folder of its own, which a server that is not root can reach."""
    with filelock.FileLock(services.home() / "postgres.lock"):
        if not (noted := services.home() / "postgres.port").exists():
            noted.write_text(str(_start_postgres()))
        return int(noted.read_text())


def _start_postgres():
    folder, port = Path(tempfile.mkdtemp(prefix="pinfold-postgres-")), services.free_port()
    (services.home() / "postgres.folder").write_text(str(folder))
    (folder / "password").write_text(PASSWORD)
    account = {"cwd": folder}
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        account |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    programs = Path(shutil.which("initdb")).resolve().parent
    options = ["--username=team", "--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8"]
    initdb = [programs / "initdb", *options, "--no-locale", "--no-sync", "data"]
    subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **account)
    address = ["-h", "127.0.0.1", "-p", str(port)]
    with (services.home() / "postgres.log").open("w") as log:
        command = [programs / "postgres", "-D", "data", "-F", "-k", "", *address]
        server = subprocess.Popen(command, stdout=log, stderr=log, **account)
    (services.home() / "postgres.pid").write_text(str(server.pid))
    services.eventually(lambda: not subprocess.call([programs / "pg_isready", "-q", *address]))
    return port


class Database:
    def __init__(self, url):
        self.url = url
        driven = url.replace("postgresql:", "postgresql+psycopg:")
        self.engine = sa.create_engine(driven, poolclass=sa.NullPool)

    @classmethod
    def sqlite(cls, folder):
        return cls(f"sqlite:///{folder}/{secrets.token_hex(4)}.db")

    @classmethod
    def postgres(cls):
        server, name = (
            f"postgresql://team:{PASSWORD}@127.0.0.1:{postgres_port()}",
            secrets.token_hex(6),
        )
        with cls(f"{server}/postgres").engine.connect() as connection:
            alone = connection.execution_options(isolation_level="AUTOCOMMIT")
            alone.exec_driver_sql(f'CREATE DATABASE "{name}"')
        return cls(f"{server}/{name}")

    @property
    def is_postgres(self):
        return self.engine.name == "postgresql"

    def sql(self, statement, parameters=None):
        """The rows, as tuples."""
        with self.engine.begin() as connection:
            result = connection.execute(sa.text(statement), parameters)
            return [tuple(row) for row in result] if result.returns_rows else None

    def rows(self, table):
        """By id, with JSON parsed."""
        with self.engine.connect() as connection:
            found = sa.Table(table, sa.MetaData(), autoload_with=connection)
            return {row["id"]: dict(row) for row in connection.execute(sa.select(found)).mappings()}

    @property
    def tables(self):
        return sorted(sa.inspect(self.engine).get_table_names())

    def put_tickets(self, texts):
        """Insert or edit rows of the table `tickets`, given by id."""
        self.sql("CREATE TABLE IF NOT EXISTS tickets (id TEXT PRIMARY KEY, text TEXT)")
        self.sql(
            "INSERT INTO tickets (id, text) VALUES (:id, :text) "
            "ON CONFLICT (id) DO UPDATE SET text = excluded.text",
            [{"id": key, "text": text} for key, text in texts.items()],
        )
