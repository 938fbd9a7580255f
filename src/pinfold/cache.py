"""The local cache folder, for downloads, conversions and the files of runs in progress."""

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import psutil


def folder(*names: str) -> Path:
    """A folder in the cache, made on first use. `PINFOLD_CACHE` moves the whole cache."""
    root = Path(os.environ.get("PINFOLD_CACHE") or platformdirs.user_cache_dir("pinfold"))
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = root.absolute().joinpath(*names)
    path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def scratch() -> Iterator[Path]:
    """A private temporary folder. Also removes those that killed processes left behind."""
    root = folder("scratch", socket.gethostname())
    for left in root.iterdir():
        if (pid := left.name.partition("-")[0]).isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(left, ignore_errors=True)
    path = Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=root)).resolve()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
