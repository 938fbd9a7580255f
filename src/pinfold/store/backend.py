"""The interface that a store needs of S3 or a folder."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Protocol

from pinfold.errors import DamageError

DELETE_BATCH = 1000


class Missing(DamageError):
    def __init__(self, key: str) -> None:
        super().__init__(f"{key} is missing from the store")


class ListEntry(NamedTuple):
    key: str
    size: int
    modified: datetime


class Backend(Protocol):
    url: str

    def read(self, key: str) -> Iterator[bytes]:
        """The bytes under `key`, in chunks. Raises `Missing`."""

    def size(self, key: str) -> int | None:
        """The size in bytes, or None if the key is missing."""

    def create(self, key: str, content: bytes | Path) -> bool:
        """Write `key` whole unless it exists, and say whether this call did."""

    def copy(self, key: str, source_url: str, md5: str) -> bool:
        """Create `key` by a server-side copy of an object with this MD5. False if impossible."""

    def overwrite(self, key: str, content: bytes | Path) -> None:
        """Replace the bytes under `key`. Only a repair may."""

    def delete(self, key: str) -> None:
        """Delete `key` if it exists."""

    def now(self) -> datetime:
        """The time by the clock that stamps `ListEntry.modified`."""

    def delete_many(self, keys: Sequence[str]) -> None:
        """Delete those that exist, in any order. S3 takes `DELETE_BATCH` in one request."""

    def list(self, prefix: str, *, page: int = 1000) -> Iterator[ListEntry]:
        """The keys that begin with `prefix`, in order, fetched `page` at a time."""
