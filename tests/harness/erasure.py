"""Erasing in this process, and searching all that is stored for what should be gone."""

import gzip
import io
import os
import zipfile
from pathlib import Path

from pinfold.history.erasure.condition import Condition
from pinfold.history.erasure.erase import erase_items
from pinfold.store.audit import Audit
from pinfold.store.local import LocalBackend


def erase(store, where, confirm=lambda plan: True):
    return erase_items(store, Condition.parse(where), confirm)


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


def traces(store, *planted):
    """The keys and local files whose name or unpacked bytes have one of these, in any case."""
    folders = [os.environ["PINFOLD_CACHE"]]
    folders += [store.backend.url] if isinstance(store.backend, LocalBackend) else []
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    found = {str(path): path.read_bytes() for path in files}
    found |= {} if isinstance(store.backend, LocalBackend) else contents(store)
    wanted = [each.lower().encode() for each in planted]
    return [
        name
        for name, data in found.items()
        for parts in [[each.lower() for each in (name.encode(), *_unpacked(data))]]
        if any(text in part for text in wanted for part in parts)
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
