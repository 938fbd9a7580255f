"""Erasing in this process, and searching all that is stored for what should be gone."""

import gzip
import io
import os
import zipfile
from functools import lru_cache
from pathlib import Path

from pinfold.history.erasure.erase import erase_items
from pinfold.history.erasure.field_match import FieldMatch
from pinfold.store.audit import Audit
from pinfold.store.local import LocalBackend


def erase(store, where, confirm=lambda plan: True):
    return erase_items(store, FieldMatch.parse(where), confirm)


def problems(store):
    (audit := Audit(store)).check_all()
    return [str(each) for each in audit.problems]


def contents(store):
    return {key: store.get(key) for key in store.keys("")}


def _unpacked(data):
    yield data
    if data.startswith(b"\x1f\x8b"):
        yield from _unpacked(gzip.decompress(data))
    elif data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from _unpacked(archive.read(name))


@lru_cache(maxsize=256)
def _has(data, planted):
    return any(
        text.lower().encode() in part
        for part in map(bytes.lower, _unpacked(data))
        for text in planted
    )


def traces(store, *planted):
    """The keys and local files whose name or unpacked bytes have one of these, in any case."""
    folders = [os.environ["PINFOLD_CACHE"]]
    folders += [store.backend.url] if isinstance(store.backend, LocalBackend) else []
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    found = {str(path): path.read_bytes() for path in files}
    found |= {} if isinstance(store.backend, LocalBackend) else contents(store)
    return [
        name for name, data in found.items() if _has(name.encode(), planted) or _has(data, planted)
    ]


class Killed(BaseException):
    pass


class Killer:
    """Lets a store take `writes` writes and deletions, and no more, as if its process had died."""

    def __init__(self, store, writes):
        self._left = iter(range(writes))
        backend = store.backend
        for name in "create", "overwrite", "delete":
            setattr(backend, name, self._counted(getattr(backend, name)))
        if not isinstance(backend, LocalBackend):  # A folder deletes them one by one.
            backend.delete_many = self._counted(backend.delete_many)

    def _counted(self, write):
        def counted(*arguments):
            if next(self._left, None) is None:
                raise Killed
            return write(*arguments)

        return counted
