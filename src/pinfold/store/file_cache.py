"""Local copies of a store's input files: private, verified at each use, and bounded in size."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pinfold import cache, hashes
from pinfold.documents.errors import FileNotFetched
from pinfold.documents.file import File
from pinfold.errors import DamageError, ServiceError
from pinfold.store import input_files
from pinfold.store.objects import Store, file_key

MAX_BYTES = 1 << 30
_BLOCK = 1 << 16
"""The least that a copy counts for, which bounds their number too."""


class _Damaged(FileNotFetched, DamageError): ...


class _Unreachable(FileNotFetched, ServiceError): ...


class FileCache:
    """Processes share the folder with no lock: a reader has a link of its own to the copy."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock, self._room = threading.Lock(), 0

    def serve(self) -> None:
        """From now on, the files of this process's items are read from this store."""
        File._fetch = self.lend

    @contextmanager
    def lend(self, file: File) -> Iterator[Path]:
        with cache.scratch() as scratch:
            path, kept = scratch / "file", path_of(file.sha256)
            if not _take(kept, path):
                self._download(file, path)
                self._make_room(file.size)
                with suppress(OSError):  # Another reader was first, or there are no hard links.
                    os.link(path, kept)
            yield path

    def _download(self, file: File, path: Path) -> None:
        try:
            if file._origin:  # A suite's judge reads files that no run need have stored.
                input_files.copy_original(file, file._origin, self._store, path)
            else:
                self._store.download(file_key(file.sha256), file.sha256, path)
        except DamageError as error:
            raise _Damaged(f"{file.name}: {error}; see: pinfold verify") from None
        except ServiceError as error:
            raise _Unreachable(f"{file.name}: {error}") from None
        path.chmod(0o400)

    def _make_room(self, size: int) -> None:
        """Each time that a tenth of the limit has been added, drop the least recently used."""
        with self._lock:
            self._room -= max(size, _BLOCK)
            if self._room >= 0:
                return
            self._room, total = MAX_BYTES // 10, size
            for _, taken, path in sorted(_entries(), reverse=True):
                if (total := total + taken) > MAX_BYTES - self._room:
                    path.unlink(missing_ok=True)


def path_of(sha256: str) -> Path:
    return _folder() / sha256


def forget(sha256s: Iterable[str]) -> None:
    for sha256 in sha256s:
        path_of(sha256).unlink(missing_ok=True)


def clear() -> None:
    for path in _folder().iterdir():
        path.unlink(missing_ok=True)


def _folder() -> Path:
    return cache.folder("files")


def _take(kept: Path, path: Path) -> bool:
    with suppress(OSError):
        os.link(kept, path)
        if hashes.sha256_chunks(hashes.chunks(path)) == kept.name:
            os.utime(path)
            return True
        kept.unlink()
    path.unlink(missing_ok=True)
    return False


def _entries() -> Iterator[tuple[float, int, Path]]:
    for path in _folder().iterdir():
        with suppress(FileNotFoundError):
            stat = path.stat()
            yield stat.st_mtime, max(stat.st_size, _BLOCK), path
