"""Keeping Pinfold's folders private to their user."""

import stat
from collections.abc import Set
from contextlib import suppress
from functools import cache
from pathlib import Path

from pinfold.log import logger


def private_folder(root: Path, name: str, own_names: Set[str]) -> None:
    """Make `root/name` if need be, and close it to other users. An empty name is `root` alone.

    `root` is closed too if it holds nothing but `own_names`. Any other, such as a home folder, is
    not Pinfold's to change.
    """
    with suppress(FileExistsError):  # If it is a file, what follows says so more plainly.
        root.mkdir(mode=0o700, parents=True)
    is_open = _open_bits(root) and not root.stat().st_mode & stat.S_ISVTX
    if is_open and all(each.name in own_names or each.name == name for each in root.iterdir()):
        _close(root)
    if name:
        shared = root.stat().st_mode & stat.S_ISGID
        (root / name).mkdir(mode=0o770 if shared else 0o700, exist_ok=True)
        _close(root / name)


def _open_bits(folder: Path) -> int:
    """A folder with the setgid bit is shared with its group on purpose."""
    mode = folder.stat().st_mode
    return mode & (0o007 if mode & stat.S_ISGID else 0o077)


def _close(folder: Path) -> None:
    if bits := _open_bits(folder):
        try:
            folder.chmod(stat.S_IMODE(folder.stat().st_mode) & ~bits)
        except OSError as error:
            _warn_once(folder, error.strerror)


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logger.warning(
        f"other users can read {folder}, and it cannot be made private: {cause}; "
        "have its owner run chmod go-rwx on it, or use a folder of your own"
    )
