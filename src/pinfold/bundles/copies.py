"""A bundle as a private folder, and its way to and from the store."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pinfold import cache, files, hashes
from pinfold.artifacts.catalog import Catalog
from pinfold.errors import DamageError
from pinfold.records.bundles import MANIFEST, Blob, File, Manifest
from pinfold.records.encoding import decode, encode
from pinfold.store import Store
from pinfold.store.local import LocalBackend
from pinfold.store.objects import bundle_key, in_parallel


@dataclass(frozen=True)
class Bundle:
    root: Path
    manifest: Manifest

    @property
    def id(self) -> str:
        return self.manifest.id

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog.read(self.root)

    @classmethod
    def open(cls, root: Path) -> "Bundle":
        data = (root / MANIFEST).read_bytes()
        return cls(root, decode(Manifest, data, MANIFEST).identified(hashes.sha256(data)))

    def copy(self, target: Path) -> "Bundle":
        for file in self.manifest.files:
            if not _copied(self.root / file.path, target / file.path, file):
                raise DamageError(f"{self.root / file.path} does not match its manifest")
        hashes.save(hashes.chunks(self.root / MANIFEST), target / MANIFEST)
        return Bundle(target, self.manifest)

    @property
    def blobs(self) -> Mapping[Blob, Path]:
        return {file: self.root / file.path for file in self.manifest.files}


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
    manifest = store.manifest(bundle_id)

    def place(file: File) -> None:
        try:
            fetch(store, file, target / file.path)
        except DamageError as error:
            raise DamageError(
                f"{file.path} of bundle {bundle_id[:12]}: {error}; try: pinfold verify --repair"
            ) from None

    in_parallel(place, manifest.files)
    encoded = encode(manifest)
    exact = encoded if hashes.sha256(encoded) == bundle_id else store.get(bundle_key(bundle_id))
    hashes.save([exact], target / MANIFEST)
    return Bundle(target, manifest)


def cached(blob: Blob) -> Path:
    return cache.folder("objects") / blob.sha256


def fetch(store: Store, blob: Blob, target: Path) -> None:
    """Write an object to `target`, through this machine's cache where the store is remote."""
    if isinstance(store.backend, LocalBackend):
        store.download(blob.key, blob.sha256, target)
    elif not _copied(cached(blob), target, blob):
        store.download(blob.key, blob.sha256, target)
        with suppress(OSError), files.replacing(cached(blob)) as draft:
            # Sharing the bytes is safe, since every use of the cache checks their hash.
            os.link(target, draft)


def _copied(source: Path, target: Path, blob: Blob) -> bool:
    return source.is_file() and hashes.save(hashes.chunks(source), target) == blob.sha256
