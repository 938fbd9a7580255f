"""A run's input, read whole and checked before any call, and kept as it was read."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pinfold import hashes, tables
from pinfold.errors import UsageError
from pinfold.records.encoding import dumps
from pinfold.records.runs import Input
from pinfold.store import Address, Store
from pinfold.store.backend import Missing


def _bucket_of(url: str, store: Store) -> tuple[Address, str]:
    """An s3:// URL is reached with the store's endpoint and credentials."""
    folder, _, key = url.rpartition("/")
    return Address(folder, store.address.options), key


def rows(
    source: str, base: Path, store: Store, scratch: Path, needs: Collection[str] = ()
) -> Iterator[tables.Row]:
    """`source` is an s3:// URL, or a path from `base`."""
    if not source.startswith("s3://"):
        return tables.read(base / Path(source).expanduser(), name=source, needs=needs)
    address, key = _bucket_of(source, store)
    try:
        hashes.save(address.backend().read(key), scratch / "download")
    except Missing:
        raise UsageError(f"{source} does not exist; check the name") from None
    return tables.read(scratch / "download", name=source, needs=needs)


def snapshot(source: str, read: Iterable[tables.Row], target: Path) -> Input:
    items = 0

    def lines() -> Iterator[bytes]:
        nonlocal items
        for items, row in enumerate(read, 1):  # noqa: B007
            yield dumps({"id": row.id, "fields": row.fields}).encode() + b"\n"

    return Input(source=source, sha256=hashes.save(lines(), target), items=items)
