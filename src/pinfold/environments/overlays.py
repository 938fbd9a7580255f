"""A bundle's environment: the locked packages that are not installed, in a cached folder.

That folder, the *overlay*, leads PYTHONPATH. The interpreter and Pinfold stay the same, and every
process that a run starts inherits it: Prefect's engine, a process pool, a local Dask cluster.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import filelock
from packaging.utils import canonicalize_name

from pinfold import cache, hashes
from pinfold.bundles import transfer
from pinfold.environments import installer, lockfile, mismatches, snapshot
from pinfold.environments.installer import BuildFailed
from pinfold.environments.lockfile import Lock, Pin
from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.runs import Distribution
from pinfold.store import Store

CHOICE = "PINFOLD_ENV"
"""`--env`, for this process and those that it starts: `locked`, which is assumed, or `current`."""

_UV_SETTINGS = ("uv.toml", "pyproject.toml")
_SITE_HOOK = '''\
"""Python reads no .pth file on PYTHONPATH. This does, then loads any module that it has hidden."""
import importlib.machinery, os, site, sys

here = os.path.dirname(__file__)
site.addsitedir(here)
others = [entry for entry in sys.path if os.path.abspath(entry) != here]
if hidden := importlib.machinery.PathFinder.find_spec(__name__, others):
    hidden.loader.exec_module(sys.modules[__name__])
'''


def enabled() -> bool:
    choice = os.environ.get(CHOICE) or "locked"
    if choice not in ("locked", "current"):
        raise UsageError(f'{CHOICE} is "{choice}"; set it to locked or current')
    return choice == "locked"


def packages(overlay: Path | None) -> dict[str, Distribution]:
    """The packages that a process has with this overlay, in place of any that this one has."""
    if overlay == (active := cache.active_overlay()):
        return snapshot.installed()
    beneath = [entry for entry in sys.path if Path(entry) != active]
    return snapshot.installed_in([str(overlay or ""), *beneath])


def variables(overlay: Path | None) -> dict[str, str]:
    """The environment variables that give a new process this overlay, and no other."""
    active, changed = cache.active_overlay(), {}
    for name, inside in {"PYTHONPATH": "", "PATH": "bin"}.items() if overlay != active else ():
        entries = filter(None, os.environ.get(name, "").split(os.pathsep))
        kept = [each for each in entries if not (active and Path(each) == active / inside)]
        changed[name] = os.pathsep.join([str(overlay / inside), *kept] if overlay else kept)
    return changed


def for_bundle(root: Path, lock: Lock | None = None) -> Path | None:
    """The overlay that a bundle needs here, built if it is new. None where it needs none."""
    if not enabled():
        return None
    lock, installed = lock or lockfile.read(root), packages(None)
    if lock.unread:
        logger.warning(f"{lock.name}: lines that begin with {lock.unread[0]} pin nothing")
    if not (pins := mismatches.missing(lock, installed)):
        return None
    name = hashes.digest(_identity(root, lock, pins))[:32]
    overlay = cache.folder(cache.OVERLAYS, name) / "site-packages"
    with filelock.FileLock(overlay.with_name("lock")):
        if not overlay.exists():
            differences = mismatches.describe(pins, installed)
            logger.info(f"Building {counted(len(pins), 'package')} of {lock.name}: {differences}")
            try:
                _build(overlay, root, lock, pins)
            except BuildFailed as error:
                raise BuildFailed(f"{lock.name} is not met here ({differences}). {error}") from None
    return overlay


@contextmanager
def stored_lock(store: Store, bundle_id: str) -> Iterator[Path]:
    """A folder with just what `for_bundle` reads: a rollback must not wait for a large index."""
    with cache.scratch() as scratch:
        files = store.manifest(bundle_id).files
        for file in (each for each in files if each.path in (*lockfile.NAMES, *_UV_SETTINGS)):
            transfer.fetch(store, file, scratch / file.path)
        if mismatches.missing(lockfile.read(scratch), packages(None)):
            for file in (each for each in files if each.kind == "data" and _is_archive(each.path)):
                transfer.fetch(store, file, scratch / file.path)
        yield scratch


def check_active(root: Path) -> None:
    """Refuse to go on in a process that was started without the bundle's overlay."""
    if variables(for_bundle(root)):
        raise UsageError(
            "this process was started without the packages of the bundle's lock; run the "
            "deployment on a Prefect worker, or install that lock here"
        )


def _is_archive(path: str) -> bool:
    return path.endswith(lockfile.ARCHIVES)


def _bundled_archives(root: Path, lock: Lock, pins: Sequence[Pin]) -> list[Path]:
    """The wheels that may come from the bundle itself. Those can change under one name."""
    places = [pin.requirement.url or "" for pin in pins]
    places += [line.replace("=", " ").split()[-1] for line in lock.options]
    inside = [root / each for each in places if each and ":" not in each and each[0] != "/"]
    files = (file for each in inside for file in (each, *sorted(each.glob("*"))))
    return [file for file in files if _is_archive(file.name) and file.is_file()]


def _identity(root: Path, lock: Lock, pins: Sequence[Pin]) -> list[object]:
    """All that decides an overlay's content."""
    return [
        [sys.prefix, sys.version],
        sorted([*lock.options, *(pin.line for pin in lock.pins)]),
        sorted(pin.name for pin in pins),
        [hashes.hash_file(file).sha256 for file in _bundled_archives(root, lock, pins)],
    ]


def _build(overlay: Path, root: Path, lock: Lock, pins: Sequence[Pin]) -> None:
    """An overlay appears whole, by a rename. The uv of a killed build may outlive it."""
    for left in overlay.parent.glob("draft-*"):
        shutil.rmtree(left, ignore_errors=True)
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=overlay.parent))
    try:
        _install(draft, root, lock, pins)
        if sharing := [pin for pin in _sharing_a_package(draft, lock) if pin not in pins]:
            _install(draft, root, lock, sharing)
        for entry in draft.iterdir():
            # A backport would hide the standard library, which it cannot do from site-packages.
            if entry.name.removesuffix(".py") in sys.stdlib_module_names:
                entry.rename(entry.with_name(f"{entry.name}.unused"))
        if any(draft.glob("*.pth")):
            hashes.save([_SITE_HOOK.encode()], draft / "sitecustomize.py")
        if wrong := mismatches.shortfall(lock, packages(draft)):
            raise BuildFailed(f"It contradicts itself: {wrong}")
        draft.rename(overlay)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _install(folder: Path, root: Path, lock: Lock, pins: Sequence[Pin]) -> None:
    listing = "\n".join([*lock.options, *(pin.line for pin in pins)])
    place = ("--python", sys.executable, "--target", folder)
    options = ["--no-deps", "--compile-bytecode", "--requirements", "-"]
    if all("--hash=" in pin.line for pin in pins):
        # Several indexes may know a name, and the hash says which file is meant.
        options.append("--index-strategy=unsafe-first-match")
    if _bundled_archives(root, lock, pins):
        options.append("--no-cache")  # uv would take an earlier wheel of the same name for it.
    installer.uv("pip", "install", *place, *options, cwd=root, stdin=listing)


def _sharing_a_package(folder: Path, lock: Lock) -> Iterator[Pin]:
    """Pins with modules inside one of the folder's packages, which would hide them."""
    owners = metadata.packages_distributions()
    inside = (owners.get(file.parent.name, []) for file in folder.glob("*/__init__.py"))
    names = {canonicalize_name(name) for each in inside for name in each}
    names -= {pin.name for pin in mismatches.overruled(lock)}
    return (pin for pin in lock.pins if pin.name in names)
