"""The few things that a store needs of the place where its bytes live."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Protocol

from pinfold.errors import DamageError


class Missing(DamageError):
    def __init__(self, key: str) -> None:
        super().__init__(f"{key} is missing from the store")
        self.key = key


class Listed(NamedTuple):
    key: str
    size: int
    modified: datetime


class Backend(Protocol):
    url: str

    def read(self, key: str) -> Iterator[bytes]:
        """The bytes under `key`, in chunks. Raises `Missing`."""

    def size(self, key: str) -> int | None:
        """None where there is no such key."""

    def create(self, key: str, content: bytes | Path) -> bool:
        """Write `key` whole unless it exists, and say whether this call did."""

    def copy(self, key: str, source_url: str, md5: str) -> bool:
        """Create `key` from a neighbour's object with that MD5, if that saves an upload."""

    def overwrite(self, key: str, content: bytes | Path) -> None:
        """For repairs alone."""

    def delete(self, key: str) -> None:
        """A key that is already gone is no error."""

    def list(self, prefix: str, *, page: int = 1000) -> Iterator[Listed]:
        """The keys that begin with `prefix`, in order, fetched `page` at a time."""
