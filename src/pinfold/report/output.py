"""Writing pages atomically, and never over a file that is not a report."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from pinfold import files, progress
from pinfold.errors import UsageError
from pinfold.report.rendering import OVERVIEW

PageRenderer = Callable[[], str]

_HEAD_BYTES = 1024
_SIGNATURE = '<meta name="generator" content="Pinfold">'
_NAME = '<meta name="pinfold-page" content="{}">'


def write_page(path: Path, page: PageRenderer) -> None:
    _check_replaceable(path)
    with files.atomic_write(path) as draft:
        _save(page(), draft)


def write_site(folder: Path, pages: Mapping[str, PageRenderer]) -> None:
    """Render every page, then move them all in and remove an earlier report's other pages."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; give --out a folder, or a name that ends in .html")
    for name in pages:
        _check_replaceable(folder / name)
    # Drafts lie on the folder's own file system, so that moving them in cannot run out of room.
    near = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    with tempfile.TemporaryDirectory(prefix=".", suffix=".draft", dir=near) as drafts:
        with progress.meter("Pages", len(pages)) as advance:
            for done, (name, page) in enumerate(pages.items(), 1):
                _save(page(), Path(drafts, name))
                advance(done)
        folder.mkdir(parents=True, exist_ok=True)
        for name in sorted(pages, key=lambda name: name == OVERVIEW):
            Path(drafts, name).replace(folder / name)
    for path in folder.glob("*.html"):
        # A page that someone has copied or renamed no longer bears its own name, and is theirs.
        if path.name not in pages and _head_has(path, _NAME.format(path.name)):
            path.unlink()


def _save(html: str, path: Path) -> None:
    path.write_text(html, "utf-8", errors="backslashreplace")


def _check_replaceable(path: Path) -> None:
    if path.exists() and not _head_has(path, _SIGNATURE):
        raise UsageError(f"{path} exists and is not a report; move it, or give another --out")


def _head_has(path: Path, tag: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return tag in file.read(_HEAD_BYTES).decode(errors="replace")
