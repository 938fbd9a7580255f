"""Atomic file writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pinfold.errors import UsageError


def check_writable(path: Path) -> None:
    """Raise now if writing to `path` would fail later. Creates nothing."""
    try:
        is_folder = path.is_dir()
        home = next(folder for folder in path.absolute().parents if folder.exists())
    except OSError as error:
        raise UsageError(f"{path}: cannot be written ({error.strerror}); choose another") from None
    except StopIteration:
        is_folder = True
    if is_folder:
        raise UsageError(f"{path}: is a folder; name a file")
    if not home.is_dir():
        raise UsageError(f"{path}: {home} is a file, not a folder; choose another place")
    if not os.access(home, os.W_OK | os.X_OK):
        raise UsageError(f"{path}: no permission to write in {home}; choose another place")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A temporary path that is renamed to `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
