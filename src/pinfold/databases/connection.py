"""Connecting to the database that a variable names, and wording its errors without its URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import sqlalchemy as sa

from pinfold import hashes
from pinfold.databases.address import TableAddress
from pinfold.errors import PinfoldError, ServiceError, UsageError, require
from pinfold.secrets import Secrets

_CONNECT_SECONDS = 30
_LOCK_SECONDS = 600


class NoSuchTable(UsageError):
    pass


@contextmanager
def reading(address: TableAddress) -> Iterator[sa.Connection]:
    """A connection that cannot write, on Postgres and SQLite, and elsewhere never commits."""
    url = _url(address)
    if (file := _sqlite_file(url)) and not file.exists():  # Connecting would create it.
        raise NoSuchTable(f"{address}: there is no {file}; check {address.variable}")
    with _connect(address, url) as connection:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        elif connection.dialect.name == "sqlite":
            connection.exec_driver_sql("PRAGMA query_only = ON")
        yield connection


@contextmanager
def writing(address: TableAddress) -> Iterator[sa.Connection]:
    """A transaction, for which other runs that write this table wait. The caller commits it."""
    with _connect(address, _url(address)) as connection:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_LOCK_SECONDS}s'")
            # An advisory lock, since the table may not exist yet.
            lock = int(hashes.digest(["pinfold", address.table])[:15], 16)
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(lock)))
        elif connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield connection


@contextmanager
def _connect(address: TableAddress, url: sa.URL) -> Iterator[sa.Connection]:
    try:
        with _engine(address, url).connect() as connection:
            yield connection
    except sa.exc.SQLAlchemyError as error:
        raise _translate(error, address) from None


def _engine(address: TableAddress, url: sa.URL) -> sa.Engine:
    try:
        return sa.create_engine(url, poolclass=sa.NullPool, hide_parameters=True)
    except (ImportError, sa.exc.NoSuchModuleError):
        raise UsageError(
            f'{address}: no driver for "{url.drivername}" is installed; install its SQLAlchemy '
            f"driver, or correct {address.variable}"
        ) from None
    except ValueError:
        raise UsageError(f"{address}: an option in {address.variable} is not valid") from None


def _url(address: TableAddress) -> sa.URL:
    variable = address.variable
    if not (text := os.environ.get(variable, "").strip()):
        raise UsageError(f"{address}: {variable} is not set; set it to the database's URL")
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or "@" in (url.host or ""):
        raise UsageError(
            f"{address}: {variable} is not a SQLAlchemy URL; write it as "
            "postgresql://USER:PASSWORD@HOST/DATABASE, with %40 for an @ in the password"
        )
    if url.drivername in ("postgres", "postgresql"):
        driver = "psycopg2" if find_spec("psycopg2") and not find_spec("psycopg") else "psycopg"
        require(driver, extra="postgres", purpose=str(address))
        url = url.set(drivername=f"postgresql+{driver}")
    if url.get_backend_name() == "postgresql" and url.get_driver_name().startswith("psycopg"):
        return url.set(query={"connect_timeout": str(_CONNECT_SECONDS), **url.query})
    if file := _sqlite_file(url):
        if not file.is_absolute():
            raise UsageError(
                f"{address}: {variable} must give the SQLite file's whole path, since a scheduled "
                "run has a working directory of its own; write it as sqlite:////PATH/TO/FILE"
            )
        return url.set(query={"timeout": str(_LOCK_SECONDS), **url.query})
    return url


def _sqlite_file(url: sa.URL) -> Path | None:
    is_sqlite = url.get_backend_name() == "sqlite"
    return Path((url.database or "").removeprefix("file:")) if is_sqlite else None


def _translate(error: sa.exc.SQLAlchemyError, address: TableAddress) -> PinfoldError:
    cause = getattr(error, "orig", None) or error
    # Later lines quote the statement and its rows.
    said = Secrets.from_env().scrub(str(cause).strip()).partition("\n")[0]
    # SQLite calls a mistake in a query operational too.
    mistake = getattr(cause, "sqlite_errorname", "") == "SQLITE_ERROR"
    outage = isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError) and not mistake
    return (ServiceError if outage else UsageError)(f"{address}: {said}")
