"""A bundle as a private folder, and its way to and from the store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pinfold import cache, files, hashes
from pinfold.bundles.bundle import Bundle, copy_verified
from pinfold.errors import DamageError
from pinfold.records.bundles import MANIFEST, Blob, File, Manifest
from pinfold.records.encoding import encode
from pinfold.store import Store
from pinfold.store.local import LocalBackend
from pinfold.store.objects import bundle_key, in_parallel


def keys(manifest: Manifest) -> list[str]:
    """Everything in the store that a bundle consists of."""
    return [bundle_key(manifest.id), *(file.key for file in manifest.files)]


@contextmanager
def publishing(bundle: Bundle, store: Store, neighbour: str | None, *also: str) -> Iterator[None]:
    """Put the bundle in the store. `gc` leaves it, and `also` these keys, until the block ends."""
    with store.claiming([*keys(bundle.manifest), *also]):
        store.upload(bundle.blobs, neighbour=neighbour)
        store.add_manifest(bundle.manifest)
        yield


def materialise(store: Store, bundle_id: str, target: Path) -> Bundle:
    manifest, kept = store.manifest(bundle_id), _cache_for(store)

    def download(file: File) -> None:
        try:
            _download(store, file, target / file.path, kept)
        except DamageError as error:
            raise DamageError(
                f"{file.path} of bundle {bundle_id[:12]}: {error}; try: pinfold verify --repair"
            ) from None

    # Threads hide the network's latency. Over copies from the cache they only contend.
    absent = [file for file in manifest.files if not _restored(file, target / file.path, kept)]
    in_parallel(download, absent)
    encoded = encode(manifest)
    exact = encoded if hashes.sha256(encoded) == bundle_id else store.get(bundle_key(bundle_id))
    hashes.save([exact], target / MANIFEST)
    return Bundle(target, manifest)


def fetch(store: Store, blob: Blob, target: Path) -> None:
    kept = _cache_for(store)
    if not _restored(blob, target, kept):
        _download(store, blob, target, kept)


def _cache_for(store: Store) -> Path | None:
    """Where this machine keeps the objects of a remote store."""
    return None if isinstance(store.backend, LocalBackend) else cache.folder("objects")


def _restored(blob: Blob, target: Path, kept: Path | None) -> bool:
    return kept is not None and copy_verified(kept / blob.sha256, target, blob)


def _download(store: Store, blob: Blob, target: Path, kept: Path | None) -> None:
    store.download(blob.key, blob.sha256, target)
    if kept:
        with suppress(OSError), files.replacing(kept / blob.sha256) as draft:
            # Sharing the bytes is safe, since every use of the cache checks their hash.
            os.link(target, draft)
