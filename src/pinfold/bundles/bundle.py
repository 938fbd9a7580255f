"""A bundle as a private folder on this machine."""

from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pinfold import hashes
from pinfold.artifacts import code
from pinfold.artifacts.catalog import Catalog
from pinfold.errors import DamageError
from pinfold.records.bundles import FROZEN, MANIFEST, Blob, Manifest
from pinfold.records.encoding import decode
from pinfold.records.variation import VARIATION, Variation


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

    def __reduce__(self) -> tuple[object, ...]:
        """Another process reads the catalog for itself."""
        return Bundle, (self.root, self.manifest)

    @classmethod
    def open(cls, root: Path) -> "Bundle":
        data = (root / MANIFEST).read_bytes()
        return cls(root, decode(Manifest, data, MANIFEST).with_id(hashes.sha256(data)))

    def copy(self, target: Path) -> "Bundle":
        for file in self.manifest.files:
            if not copy_verified(self.root / file.path, target / file.path, file):
                raise DamageError(f"{self.root / file.path} does not match its manifest")
        hashes.save(hashes.chunks(self.root / MANIFEST), target / MANIFEST)
        return Bundle(target, self.manifest)

    @property
    def blobs(self) -> Mapping[Blob, Path]:
        return {file: self.root / file.path for file in self.manifest.files}


@contextmanager
def activated(bundle: Bundle) -> Iterator[None]:
    """Within the block, the bundle's folder is the working directory and the only project code."""
    with chdir(Path.cwd()):  # Returns to this folder afterwards.
        code.activate(bundle.root)
        try:
            yield
        finally:
            code.release()


def code_digest(manifest: Manifest) -> str:
    """Bundles with the same digest can share a process: their code and its data are the same."""
    own = (file for file in manifest.files if not file.path.startswith(f"{FROZEN}/"))
    return hashes.digest({file.path: file.sha256 for file in own if file.kind in ("code", "data")})


def copy_verified(source: Path, target: Path, blob: Blob) -> bool:
    return source.is_file() and hashes.save(hashes.chunks(source), target) == blob.sha256


def variation_of(bundle: Bundle) -> Variation:
    path = bundle.root / VARIATION
    return decode(Variation, path.read_bytes(), VARIATION) if path.exists() else Variation()
