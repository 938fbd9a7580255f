"""Write-once objects and records, checked against their hashes as they are read."""

import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pinfold import hashes
from pinfold.errors import DamageError, UsageError
from pinfold.log import logger
from pinfold.records.bundles import Blob, Claim, Manifest
from pinfold.records.encoding import R, Record, decode, encode, now, seal, unseal
from pinfold.store.address import Address
from pinfold.store.backend import ListEntry, Missing

IDENTITY = "store.json"
INPUT_FILES = "files/sha256/"
SWEEP_TTL = timedelta(minutes=15)
"""After this long, a sweep marker has expired, and its `gc` deletes no more."""

A = TypeVar("A")
B = TypeVar("B")


def in_parallel(function: Callable[[A], B], values: Iterable[A]) -> list[B]:
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(function, values))


def bundle_key(bundle_id: str) -> str:
    return f"bundles/{bundle_id}.json"


def file_key(sha256: str) -> str:
    """Where an input file is. Not by MD5, which two files from strangers may be made to share."""
    return f"{INPUT_FILES}{sha256[:2]}/{sha256[2:]}"


def bundle_keys(manifest: Manifest) -> list[str]:
    return [bundle_key(manifest.id), *(file.key for file in manifest.files)]


class Store:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.backend = address.backend()
        self._probed = False

    def probe(self) -> None:
        """Refuse a store that would let a second writer replace the first one's record."""
        if self._probed:
            return
        identity = seal(Record())
        if self.backend.create(IDENTITY, identity) and self.backend.create(IDENTITY, identity):
            raise UsageError(
                f"{self.backend.url} ignores conditional writes (If-None-Match), so records in it "
                "could be overwritten; use a store that honours them, such as S3 or MinIO"
            )
        self._probed = True

    def steady_time(self) -> datetime:
        """The store's time, to within seconds. It costs no request, and never steps."""
        return self._time_at_zero + timedelta(seconds=time.monotonic())

    @cached_property
    def _time_at_zero(self) -> datetime:
        stores, ours = self.backend.now(), now()
        # S3 tells whole seconds, so a local clock that agrees with it is the more exact.
        moment = ours if abs(ours - stores) < timedelta(seconds=2) else stores
        return moment - timedelta(seconds=time.monotonic())

    def get(self, key: str) -> bytes:
        return b"".join(self.backend.read(key))

    def keys(self, prefix: str, *, page: int = 1000) -> Iterator[str]:
        return (listed.key for listed in self.backend.list(prefix, page=page))

    def list_each(self, prefixes: Iterable[str]) -> dict[str, ListEntry]:
        """What is under these prefixes, by key. They are listed at the same time."""
        listings = in_parallel(lambda prefix: list(self.backend.list(prefix)), prefixes)
        return {entry.key: entry for listing in listings for entry in listing}

    def read(self, key: str, model: type[R]) -> R:
        return unseal(model, self.get(key), key)

    def read_all(self, prefix: str, model: type[R]) -> list[R]:
        return in_parallel(lambda key: self.read(key, model), self.keys(prefix))

    def create(self, key: str, record: Record) -> bool:
        """Write a record unless another is there, and say whether `key` now holds this one.

        A refusal may answer the retry of a write that succeeded, so the bytes decide. A record
        that writers race for must therefore hold something that is the writer's alone.
        """
        self.probe()
        data = seal(record)
        return self.backend.create(key, data) or self.get(key) == data

    def get_or_create(self, key: str, record: R) -> R:
        """Write a record unless another is there, and return whichever is stored."""
        self.probe()
        return record if self.backend.create(key, seal(record)) else self.read(key, type(record))

    def download(self, key: str, sha256: str, target: Path) -> None:
        if hashes.save(self.backend.read(key), target) != sha256:
            target.unlink()
            raise DamageError(f"{key} does not match its hash")

    def upload(self, blobs: Mapping[Blob, Path], *, neighbour: str | None = None) -> int:
        """Add the objects that are absent, and count them. Call it inside `claiming`.

        `neighbour` is a DVC remote that may hold them already.
        """
        self.probe()

        def add(blob: Blob) -> bool:
            if (size := self.backend.size(blob.key)) == blob.size:
                return False
            if size is not None:
                logger.warning(f"{blob.key} was damaged in the store, and is written again")
                self.backend.overwrite(blob.key, blobs[blob])
                return True
            if neighbour and self.backend.copy(blob.key, f"{neighbour}/{blob.key}", blob.md5):
                return True
            return self.backend.create(blob.key, blobs[blob])

        return sum(in_parallel(add, {blob.key: blob for blob in blobs}.values()))

    def add_manifest(self, manifest: Manifest) -> None:
        key = bundle_key(manifest.id)
        if self.backend.size(key) is None:
            self.backend.create(key, encode(manifest))

    def manifest(self, bundle_id: str) -> Manifest:
        key = bundle_key(bundle_id)
        data = self.get(key)
        if hashes.sha256(data) != bundle_id:
            raise DamageError(f"{key} does not match its hash")
        return decode(Manifest, data, key).with_id(bundle_id)

    @contextmanager
    def claiming(self, keys: Collection[str]) -> Iterator[None]:
        """Keep `gc` from these keys until the block has written whatever refers to them.

        The writer announces, then looks for a sweep; `gc` marks, then looks for claims. So one
        of the two always sees the other.
        """
        claim = f"claims/{secrets.token_hex(8)}.json"
        self.create(claim, Claim(keys=sorted(keys)))
        try:
            if not self.claimed_keys("sweeps/", SWEEP_TTL).isdisjoint(keys):
                logger.info("Waiting for a pinfold gc that is under way")
                while not self.claimed_keys("sweeps/", SWEEP_TTL).isdisjoint(keys):
                    time.sleep(0.5)
            yield
        finally:
            self.backend.delete(claim)

    def claimed_keys(self, prefix: str, ttl: timedelta) -> set[str]:
        """The keys that unexpired claims name: writers' in `claims/`, or gc's in `sweeps/`."""

        def keys_in(listed: ListEntry) -> list[str]:
            with suppress(Missing):
                if self.steady_time() - listed.modified < ttl:
                    return self.read(listed.key, Claim).keys
            return []

        return {key for keys in in_parallel(keys_in, self.backend.list(prefix)) for key in keys}
