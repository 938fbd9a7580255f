"""Uploading bundles to the store, and downloading them through a local cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pinfold import cache, files, hashes
from pinfold.bundles.bundle import Bundle, copy_verified
from pinfold.errors import DamageError
from pinfold.records.bundles import MANIFEST, Blob, BundleFile
from pinfold.records.encoding import encode
from pinfold.store import Store
from pinfold.store.local import LocalBackend
from pinfold.store.objects import bundle_key, bundle_keys, in_parallel


@contextmanager
def publishing(bundle: Bundle, store: Store, neighbour: str | None, *also: str) -> Iterator[None]:
    """Put the bundle in the store. `gc` leaves it, and `also` these keys, until the block ends."""
    with store.claiming([*bundle_keys(bundle.manifest), *also]):
        store.upload(bundle.blobs, neighbour=neighbour)
        store.add_manifest(bundle.manifest)
        yield


def materialise(store: Store, bundle_id: str, target: Path) -> Bundle:
    manifest, cached = store.manifest(bundle_id), _cache_for(store)

    def download(file: BundleFile) -> None:
        try:
            _download(store, file, target / file.path, cached)
        except DamageError as error:
            raise DamageError(
                f"{file.path} of bundle {bundle_id[:12]}: {error}; try: pinfold verify --repair"
            ) from None

    # Threads hide the network's latency. Over copies from the cache they only contend.
    absent = [file for file in manifest.files if not _from_cache(file, target / file.path, cached)]
    in_parallel(download, absent)
    encoded = encode(manifest)
    exact = encoded if hashes.sha256(encoded) == bundle_id else store.get(bundle_key(bundle_id))
    hashes.save([exact], target / MANIFEST)
    return Bundle(target, manifest)


def fetch_specs(store: Store, bundle_id: str, target: Path) -> Bundle:
    """A bundle to read and not to run: it lacks its indexes and data, which may be large."""
    manifest = store.manifest(bundle_id)
    wanted = (file for file in manifest.files if file.kind not in ("index", "data"))
    in_parallel(lambda file: fetch(store, file, target / file.path), wanted)
    return Bundle(target, manifest)


def fetch(store: Store, blob: Blob, target: Path) -> None:
    cached = _cache_for(store)
    if not _from_cache(blob, target, cached):
        _download(store, blob, target, cached)


def _cache_for(store: Store) -> Path | None:
    return None if isinstance(store.backend, LocalBackend) else cache.folder("objects")


def _from_cache(blob: Blob, target: Path, cached: Path | None) -> bool:
    return cached is not None and copy_verified(cached / blob.sha256, target, blob)


def _download(store: Store, blob: Blob, target: Path, cached: Path | None) -> None:
    store.download(blob.key, blob.sha256, target)
    if cached:
        with suppress(OSError), files.atomic_write(cached / blob.sha256) as draft:
            # Sharing the bytes is safe, since every use of the cache checks their hash.
            os.link(target, draft)
