"""The files of a run's input: reading their originals, storing each once, and listing them."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TypeVar

from pinfold import cache, hashes, progress
from pinfold.documents.file import File, files_in, restore
from pinfold.errors import DamageError, UsageError
from pinfold.records.runs import Input
from pinfold.store.address import Address
from pinfold.store.backend import Backend, Missing
from pinfold.store.objects import Store, file_key
from pinfold.store.runs import RunFolder

A = TypeVar("A")
B = TypeVar("B")

_BATCH = 1000
_THREADS = 8
"""Fewer than for records, since each holds chunks of a file."""


def batches(values: Iterable[A]) -> Iterator[list[A]]:
    source = iter(values)
    while batch := list(islice(source, _BATCH)):
        yield batch


def for_each(function: Callable[[A], B], values: Iterable[A]) -> Iterator[B]:
    """A parallel `map` whose memory does not grow with the number of values."""
    with ThreadPoolExecutor(_THREADS) as pool:
        for batch in batches(values):
            yield from pool.map(function, batch)


def locate(url: str, store: Store) -> tuple[Backend, str]:
    """The bucket of an s3:// URL, reached with the store's credentials, and the key in it."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return _bucket(bucket, store), key


@lru_cache(maxsize=8)
def _bucket(name: str, store: Store) -> Backend:
    return Address(f"s3://{name}", store.address.options).backend()


def copy_original(file: File, origin: str, store: Store, target: Path) -> None:
    """Copy from a path or a URL, and fail unless the bytes are still the ones that were hashed."""
    try:
        if origin.startswith("s3://"):
            backend, key = locate(origin, store)
            chunks = backend.read(key)
        else:
            chunks = hashes.chunks(Path(origin))
        if hashes.save(chunks, target) == file.sha256:
            return
    except (Missing, FileNotFoundError):
        pass
    except OSError as error:
        raise UsageError(f"cannot copy {origin} to {target.parent}: {error.strerror}") from None
    raise UsageError(f"{origin} changed while it was being read; let it be written, and run again")


class Origins(ExitStack):
    """Where a snapshot's files were read. It lies beside the snapshot, and is never stored."""

    def __init__(self, snapshot: Path) -> None:
        super().__init__()
        self._path = snapshot.with_suffix(".origins")
        self._connection: sqlite3.Connection | None = None

    @property
    def _table(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = self.enter_context(closing(sqlite3.connect(self._path)))
            self._connection.execute(
                "CREATE TABLE IF NOT EXISTS files (sha256 PRIMARY KEY, origin)"
            )
            self.callback(self._connection.commit)
        return self._connection

    def add(self, file: File) -> None:
        if file._origin:  # As JSON, since a path need not be valid UTF-8.
            row = file.sha256, json.dumps(file._origin)
            self._table.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", row)

    def get(self, file: File) -> str | None:
        rows = self._table.execute("SELECT origin FROM files WHERE sha256 = ?", [file.sha256])
        return next((json.loads(origin) for (origin,) in rows), None)

    def __iter__(self) -> Iterator[str]:
        return (json.loads(origin) for (origin,) in self._table.execute("SELECT origin FROM files"))


def in_snapshot(snapshot: Path) -> Iterator[tuple[str, File]]:
    """Each stored file, with the id of its item. One that several items have is repeated."""
    with snapshot.open("rb") as lines:
        for line in map(json.loads, lines):
            files = files_in(restore(line["fields"], line["files"])) if "files" in line else ()
            yield from ((line["id"], file) for file in files if file.sha256)


def of_run(folder: RunFolder, taken: Input) -> Iterator[tuple[str, File]]:
    if taken.files:
        with cache.scratch() as scratch:
            folder.store.download(folder.input_key, taken.sha256, scratch / "input")
            yield from in_snapshot(scratch / "input")


@contextmanager
def publishing(store: Store, snapshot: Path, taken: Input) -> Iterator[None]:
    """Put the snapshot's files in the store. `gc` leaves them until the block ends."""
    with ExitStack() as claims:
        if taken.files:
            with Origins(snapshot) as origins, progress.meter("Files", taken.files) as advance:
                done = 0
                for batch in batches(file for _, file in in_snapshot(snapshot)):
                    wanted = {file_key(file.sha256): (file, origins.get(file)) for file in batch}
                    claims.enter_context(store.claiming(wanted))
                    for _ in for_each(lambda each: _upload(store, *each), wanted.values()):
                        advance(min(done := done + 1, taken.files))
                    wanted.clear()  # The claim would keep it in memory.
        yield


def _upload(store: Store, file: File, origin: str | None) -> None:
    if (size := store.backend.size(key := file_key(file.sha256))) == file.size:
        return
    if origin is None:
        raise DamageError(f"{file.name} is missing or damaged ({key}); see: pinfold verify")
    with cache.scratch() as scratch:
        # What is sent is a checked copy, which nobody else can be writing to.
        copy_original(file, origin, store, copy := scratch / "file")
        if size is None:
            store.backend.create(key, copy)
        else:
            store.backend.overwrite(key, copy)
