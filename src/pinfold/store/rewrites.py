"""Replacing many keys as one transaction, which is how an erasure survives being killed.

Under a lock, the new bytes are staged, and then one record commits them. Before that nothing has
changed. After it, applying can be repeated until it is complete.
"""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pinfold import cache, hashes
from pinfold.errors import ServiceError, UsageError
from pinfold.records.erasures import Erasure, RewriteCommit, RewriteLock
from pinfold.records.ledger import requests_prefix
from pinfold.store import liveness, receipts
from pinfold.store.backend import ListEntry, Missing
from pinfold.store.objects import Store, in_parallel
from pinfold.threads import in_thread

COMMIT = "rewriting/commit.json"
FINISH = "finish it by giving the same command again: pinfold gc --where FIELD=VALUE"
_LOCKS = "rewriting/lock-"
_STAGED = "rewriting/staged/"


class Rewrite:
    """The keys to replace and delete. The new bytes wait in a local folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writes: dict[str, str] = {}
        self.deletes: list[str] = []

    def put(self, key: str, content: bytes | Path) -> str:
        """Returns the content's hash. A file is moved."""
        if isinstance(content, bytes):
            hashes.save([content], self.folder / (sha256 := hashes.sha256(content)))
        else:
            content.replace(self.folder / (sha256 := hashes.sha256_chunks(hashes.chunks(content))))
        self.writes[key] = sha256
        return sha256


def unfinished(store: Store) -> RewriteCommit | None:
    # A listing, so that the usual answer is no failed read.
    with suppress(Missing):
        return store.read(COMMIT, RewriteCommit) if any(store.keys(COMMIT)) else None
    return None


def check_none(store: Store, run_id: str | None = None) -> None:
    """Refuse to go on while an erasure is rewriting this run, or with no run, anything.

    The caller has claimed or marked its keys, and an erasure locks before it looks for those. So
    one of the two always sees the other.
    """
    holder = _holder(store, _newest_lock(store))
    if holder and run_id in (None, *holder.runs):
        raise _busy(holder)
    if (commit := unfinished(store)) and run_id in (None, *commit.erasure.runs):
        what = f"an erasure from run {run_id}" if run_id else "an erasure"
        raise UsageError(f"{what} is unfinished; {FINISH}")


@contextmanager
def locked(store: Store, run_ids: list[str]) -> Iterator[Callable[[], None]]:
    """One erasure at a time, or each could put back what the other took out.

    Yields a function that raises if another process has taken the lock over.
    """
    if holder := _holder(store, last := _newest_lock(store)):
        raise _busy(holder)
    number = int(last.key.removeprefix(_LOCKS).removesuffix(".json")) + 1 if last else 1
    lock = RewriteLock(by=liveness.this_process(), runs=run_ids, writer=secrets.token_hex(8))
    if not store.create(key := f"{_LOCKS}{number:06d}.json", lock):
        raise UsageError("another erasure has just begun; wait for it to end")
    data, released = store.get(key), threading.Event()

    def is_held() -> bool:
        newest = _newest_lock(store)
        return newest is not None and newest.key == key and store.get(key) == data

    def check_held() -> None:
        if not is_held():
            raise ServiceError("another erasure took over while this one was paused; run it again")

    def renew() -> None:
        while not released.wait(liveness.heartbeat_seconds()):
            with suppress(ServiceError, Missing):
                if is_held():
                    store.backend.overwrite(key, data)

    renewal = in_thread(renew)
    try:
        yield check_held
    finally:
        released.set()
        renewal.result()
        if is_held():
            if not unfinished(store):
                store.backend.delete_many(list(store.keys(_STAGED)))
            store.backend.delete_many(list(store.keys(_LOCKS)))


def discard_abandoned(store: Store) -> None:
    """Delete what an erasure had staged when it was killed. That has copies of other items."""
    if any(store.keys("rewriting/", page=1)):
        with locked(store, []):
            pass


def stage(store: Store, rewrite: Rewrite) -> None:
    def upload(sha256: str) -> None:
        store.backend.overwrite(_STAGED + sha256, rewrite.folder / sha256)

    in_parallel(upload, set(rewrite.writes.values()))


def commit(store: Store, rewrite: Rewrite, erasure: Erasure) -> RewriteCommit:
    record = RewriteCommit(erasure=erasure, writes=rewrite.writes, deletes=rewrite.deletes)
    if not store.create(COMMIT, record):
        raise UsageError(f"another erasure is unfinished; {FINISH}")
    return record


def apply(store: Store, record: RewriteCommit) -> None:
    def replace(key: str) -> None:
        with cache.scratch() as scratch:
            store.download(_STAGED + record.writes[key], record.writes[key], scratch / "new")
            store.backend.overwrite(key, scratch / "new")

    # Start records go first: they tell every reader, old or new, that the run is not as it ran.
    starts = {key for key in record.writes if key.startswith("runs/") and "/start-" in key}
    in_parallel(replace, sorted(starts))
    in_parallel(replace, sorted(record.writes.keys() - starts))
    # A request that is gone had its receipt erased first, and would set off a search for it.
    left = store.list_each(map(requests_prefix, record.erasure.runs))
    receipts.erase(store, left.keys() & record.deletes)
    store.backend.delete_many(record.deletes)


def close(store: Store) -> None:
    store.backend.delete(COMMIT)


def _newest_lock(store: Store) -> ListEntry | None:
    return max(store.backend.list(_LOCKS), default=None)


def _holder(store: Store, entry: ListEntry | None) -> RewriteLock | None:
    """The lock, unless its process has ended or fallen silent."""
    if entry is None:
        return None
    try:
        lock = store.read(entry.key, RewriteLock)
    except Missing:
        return None
    if lock.by == liveness.this_process() or (state := liveness.probe(lock.by)) == "gone":
        return None
    recent = store.backend.now() - entry.modified <= liveness.HEARTBEAT_TIMEOUT
    return lock if state == "alive" or recent else None


def _busy(lock: RewriteLock) -> UsageError:
    return UsageError(
        f"an erasure is under way on {lock.by.host}; wait for it to end. It counts as killed "
        f"after {liveness.HEARTBEAT_TIMEOUT.seconds} seconds without a heartbeat"
    )
