"""Which runs may have had an item: each run's sorted digests of its input's ids.

The digests are derived from the input, so any of them can be lost or deleted. A reader keeps them
in its local cache. A large run stores its own too, which spares each new reader the whole input.
"""

import bisect
import hashlib
import json
import os
import struct
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pinfold import cache, files, hashes
from pinfold.records.runs import Plan
from pinfold.store import runs
from pinfold.store.backend import Missing
from pinfold.store.objects import Store

STORED_FROM = 1000
"""The digests of fewer items are not stored, since the input is as quick to fetch."""
_NAME = "item-digests"
_WIDTH = 4
"""In bytes. A run of a million items is a false match for one id in 4,000."""
_HEADER = struct.Struct(">32sQ")
"""The SHA-256 of the digests, and their number."""


def publish(folder: runs.RunFolder, plan: Plan, snapshot: Path) -> None:
    """Call it after the start record is stored, so that the file is never a run's only one."""
    if plan.input.items >= STORED_FROM and plan.purpose != "trial":
        folder.store.backend.create(folder.prefix + _NAME, _encode(snapshot))


class ItemIndex:
    """A store's runs, each known by its marker in `listings/runs/`. It only reads the store."""

    def __init__(self, store: Store, scratch: Path) -> None:
        self._store, self._scratch = store, scratch
        self._folder = cache.folder(_NAME, hashes.digest(store.backend.url))

    def may_have(self, marker: str, item: str) -> bool:
        """False is certain. Raises `DamageError` where the run's input cannot be read."""
        path = self._path(marker)
        with suppress(OSError, ValueError, struct.error):
            return _search(path, item)
        with files.atomic_write(path) as draft:
            draft.write_bytes(self._fetch(runs.RunFolder(self._store, runs.listed_run(marker))))
            return _search(draft, item)

    def keep_only(self, markers: Collection[str]) -> None:
        """Drop what is cached of the runs that `gc` has deleted."""
        kept = {self._path(each).name for each in markers}
        for path in self._folder.iterdir():
            if path.name not in kept and not path.name.startswith("."):
                path.unlink(missing_ok=True)

    def _path(self, marker: str) -> Path:
        # With its time, since a schedule's slot that runs again after a `gc` has the same id.
        return self._folder / marker.rpartition("/")[2]

    def _fetch(self, folder: runs.RunFolder) -> bytes:
        run = runs.Run(folder, folder.start(1), None)
        if run.plan.input.items >= STORED_FROM:
            with suppress(Missing):
                data = self._store.get(folder.prefix + _NAME)
                if data == _with_header(data[_HEADER.size :]):
                    return data
        if not run.plan.input.items:
            return _with_header(b"")
        run.download_input(snapshot := self._scratch / f"input-{run.id}.jsonl")
        data = _encode(snapshot)
        snapshot.unlink()
        return data


def _digest(item: str) -> bytes:
    return hashlib.sha256(item.encode(errors="surrogatepass")).digest()[:_WIDTH]


def _encode(snapshot: Path) -> bytes:
    # In 256 buckets, so that only a small share of the digests are Python objects at once.
    buckets = [bytearray() for _ in range(256)]
    with snapshot.open("rb") as file:
        for line in file:
            digest = _digest(json.loads(line)["id"])
            buckets[digest[0]] += digest
    filled = filter(None, buckets)
    split = ((each[n : n + _WIDTH] for n in range(0, len(each), _WIDTH)) for each in filled)
    return _with_header(b"".join(b"".join(sorted(each)) for each in split))


def _with_header(digests: bytes) -> bytes:
    return _HEADER.pack(hashlib.sha256(digests).digest(), len(digests) // _WIDTH) + digests


def _search(path: Path, item: str) -> bool:
    with path.open("rb", buffering=0) as file:
        _, count = _HEADER.unpack(file.read(_HEADER.size))
        if path.stat().st_size != _HEADER.size + count * _WIDTH:
            raise ValueError(f"{path} was not written whole")

        def at(place: int) -> bytes:
            return os.pread(file.fileno(), _WIDTH, _HEADER.size + place * _WIDTH)

        wanted = _digest(item)
        return at(bisect.bisect_left(range(count), wanted, key=at)) == wanted
