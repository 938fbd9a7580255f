"""A store in a folder. `link` fails where its target exists, which makes it create-if-absent."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from pinfold import hashes
from pinfold.errors import ServiceError
from pinfold.permissions import private_folder
from pinfold.store.backend import ListEntry, Missing

_STAGING = ".drafts"
_LAYOUT = {_STAGING, "store.json", "files", "bundles", "runs", "listings", "channels", "ledger"}
_LAYOUT |= {"evals", "experiments", "claims", "sweeps", "erasing", "erasures", "rewriting"}
_LAYOUT |= {"deliveries", "incremental"}


class LocalBackend:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self.url = str(self._root)

    def read(self, key: str) -> Iterator[bytes]:
        with self._wrap_errors():
            try:
                yield from hashes.chunks(self._root / key)
            except FileNotFoundError:
                raise Missing(key) from None

    def size(self, key: str) -> int | None:
        with self._wrap_errors(), suppress(FileNotFoundError):
            return (self._root / key).stat().st_size
        return None

    def create(self, key: str, content: bytes | Path) -> bool:
        with self._staged(key, content) as (draft, target), suppress(FileExistsError):
            os.link(draft, target)
            return True
        return False

    def copy(self, key: str, source_url: str, md5: str) -> bool:
        return False

    def overwrite(self, key: str, content: bytes | Path) -> None:
        with self._staged(key, content) as (draft, target):
            draft.replace(target)

    def delete(self, key: str) -> None:
        with self._wrap_errors():
            (self._root / key).unlink(missing_ok=True)

    def now(self) -> datetime:
        # A network file system stamps files by its server's clock.
        with suppress(OSError), tempfile.TemporaryFile(dir=self._root / _STAGING) as file:
            return datetime.fromtimestamp(os.fstat(file.fileno()).st_mtime, UTC)
        return datetime.now(UTC)  # For one who may only read, and so takes nothing over.

    def delete_many(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.delete(key)

    def discard_drafts(self) -> None:
        """Delete what killed writers had half written. An empty draft may not be locked yet."""
        for draft in (self._root / _STAGING).glob("*"):
            with suppress(OSError), draft.open("r+b") as file:
                if draft.stat().st_size:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.unlink()

    def list(self, prefix: str, *, page: int = 1000) -> Iterator[ListEntry]:
        folder, slash, start = prefix.rpartition("/")
        with self._wrap_errors():
            yield from self._walk(folder + slash, start)

    def _walk(self, folder: str, start: str) -> Iterator[ListEntry]:
        try:
            with os.scandir(self._root / folder) as entries:
                # With its slash, a folder sorts where S3 would put the keys inside it.
                names = sorted(
                    entry.name + "/" if entry.is_dir() else entry.name
                    for entry in entries
                    if entry.name.startswith(start) and not entry.name.startswith(".")
                )
        except FileNotFoundError:
            return
        for name in names:
            if name.endswith("/"):
                yield from self._walk(folder + name, "")
                continue
            with suppress(FileNotFoundError):
                stat = (self._root / folder / name).stat()
                modified = datetime.fromtimestamp(stat.st_mtime, UTC)
                yield ListEntry(folder + name, stat.st_size, modified)

    @contextmanager
    def _staged(self, key: str, content: bytes | Path) -> Iterator[tuple[Path, Path]]:
        draft, target = self._root / _STAGING / secrets.token_hex(8), self._root / key
        chunks = [content] if isinstance(content, bytes) else hashes.chunks(content)
        with self._wrap_errors():
            private_folder(self._root, _STAGING, _LAYOUT)
            if "/" in key:
                private_folder(self._root, key.partition("/")[0], _LAYOUT)
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("wb") as file:
                    with suppress(OSError):  # It only tells `discard_drafts` that this is in use.
                        fcntl.flock(file, fcntl.LOCK_EX)
                    file.writelines(chunks)
                    file.flush()
                    os.fsync(file.fileno())
                    yield draft, target
            finally:
                draft.unlink(missing_ok=True)

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ServiceError(f"cannot use the store at {self.url}: {error.strerror}") from error
