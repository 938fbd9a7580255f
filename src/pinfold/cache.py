"""This machine's own folder for downloads, conversions and the files of runs in progress."""

import os
from pathlib import Path

import platformdirs


def folder(*names: str) -> Path:
    """A folder in the cache, made on first use. `PINFOLD_CACHE` moves the whole cache."""
    root = Path(os.environ.get("PINFOLD_CACHE") or platformdirs.user_cache_dir("pinfold"))
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = root.absolute().joinpath(*names)
    path.mkdir(parents=True, exist_ok=True)
    return path
