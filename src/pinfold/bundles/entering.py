"""Working inside a bundle's private copy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pinfold import hashes
from pinfold.artifacts import code
from pinfold.bundles.copies import Bundle
from pinfold.records.bundles import FROZEN, Manifest


@contextmanager
def inside(bundle: Bundle) -> Iterator[None]:
    """The bundle's folder is the working directory, and its modules are the project's."""
    before = Path.cwd()
    code.adopt(bundle.root)
    try:
        yield
    finally:
        os.chdir(before)


def code_of(manifest: Manifest) -> str:
    """Bundles with the same digest can share a process: their code and its data are the same."""
    return hashes.digest(
        {
            file.path: file.sha256
            for file in manifest.files
            if file.kind in ("code", "data") and not file.path.startswith(f"{FROZEN}/")
        }
    )
