"""The local cache folder, for downloads, conversions and the files of runs in progress."""

import fcntl
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from pinfold.permissions import private_folder

OVERLAYS = "overlays"
_FOLDERS = {
    OVERLAYS,
    "embeddings",
    "environments",
    "files",
    "gguf",
    "item-digests",
    "journals",
    "locks",
    "objects",
    "scratch",
}


def folder(*names: str) -> Path:
    """A private folder in the cache, made on first use. `PINFOLD_CACHE` moves the whole cache."""
    root = Path(os.environ.get("PINFOLD_CACHE") or platformdirs.user_cache_dir("pinfold"))
    if ".." in root.parts or not root.is_absolute():
        # Once and for good, since a run and its children work in other folders.
        os.environ["PINFOLD_CACHE"] = str(root := root.resolve())
    private_folder(root, names[0] if names else "", _FOLDERS)
    path = root.joinpath(*names)
    path.mkdir(parents=True, exist_ok=True)
    return path


def active_overlay() -> Path | None:
    """The folder of locked packages that this process has ahead of the installed ones, if any."""
    pattern = f"{OVERLAYS}/*/site-packages"
    return next((entry for entry in map(Path, sys.path) if entry.match(pattern)), None)


@contextmanager
def scratch() -> Iterator[Path]:
    """A private temporary folder. Also removes those that killed processes left behind."""
    # A lock shows that a folder is in use. A pid could not, where containers share the cache.
    root = folder("scratch", socket.gethostname())
    with ExitStack() as stack:
        with _locked(root):
            for left in root.glob("locked-*"):
                with suppress(OSError), _locked(left, fcntl.LOCK_NB):
                    shutil.rmtree(left, ignore_errors=True)
            path = Path(tempfile.mkdtemp(prefix="locked-", dir=root)).resolve()
            stack.enter_context(_locked(path))
        stack.callback(shutil.rmtree, path, ignore_errors=True)
        yield path


@contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
