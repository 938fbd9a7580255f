"""Comparing a lock with a set of packages: the installed ones, or those that a run recorded."""

import platform
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from pinfold.environments import lockfile, snapshot
from pinfold.environments.lockfile import Lock, Pin, name_of
from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.records.runs import Distribution, Environment

Packages = Mapping[str, Distribution]

_OWN_EXTRAS = ("anthropic", "bedrock", "dask", "google", "local", "mcp")
"""Pinfold drives these packages. Those of its other extras, such as pyarrow, are the project's."""


def unmet(lock: Lock, packages: Packages) -> list[Pin]:
    """The pins that these packages do not satisfy.

    An extra of Pinfold's may be absent where the lock names no version: `init` writes those.
    """
    extras = {name_of(each) for each in _requirements("pinfold") if each.marker}
    return [
        pin
        for pin in lock.pins
        if (
            not pin.accepts(packages[pin.name])
            if pin.name in packages
            else pin.version or pin.name not in extras
        )
    ]


def overruled(lock: Lock) -> list[Pin]:
    """The pins that this Pinfold cannot run on. Their installed versions are used instead.

    It is always the installed Pinfold that runs, whichever one released the bundle. So it brings
    each dependency that the lock lacks or has at a version out of bounds, and theirs in turn.
    """
    pins = {pin.name: pin for pin in lock.pins}
    found: dict[str, Pin] = {}
    waiting, seen = (
        [("pinfold", extra) for extra in ("", *filter(_is_installed, _OWN_EXTRAS))],
        set(),
    )
    while waiting:
        if (needer := waiting.pop()) in seen:
            continue
        seen.add(needer)
        for needed in _requirements(needer[0]):
            if needed.marker and not needed.marker.evaluate({"extra": needer[1]}):
                continue
            if pin := pins.get(name := name_of(needed)):
                if not pin.version or needed.specifier.contains(pin.version, prereleases=True):
                    continue
                found[name] = pin
            waiting += [(name, extra) for extra in ("", *needed.extras)]
    return [found[name] for name in sorted(found)]


def _is_installed(extra: str) -> bool:
    added = (each for each in _requirements("pinfold") if each.marker)
    needed = [each for each in added if each.marker and each.marker.evaluate({"extra": extra})]
    return all(name_of(each) in snapshot.installed() for each in needed)


def missing(lock: Lock, packages: Packages) -> list[Pin]:
    """The pins that must be installed before the bundle can run."""
    found = unmet(lock, packages)
    excused = {pin.name for pin in overruled(lock)} if found else set()
    return [pin for pin in found if pin.name not in excused]


def shortfall(lock: Lock, had: Packages) -> str:
    """How the packages that a process had fell short of a lock. Empty where it had that lock."""
    # A branch or a tag is not seen again in what was installed from it.
    short = (p for p in missing(lock, had) if p.name not in had or not p.is_moving)
    return describe(short, had)


@cache
def _requirements(name: str) -> list[Requirement]:
    try:
        return [Requirement(each) for each in metadata.requires(name) or ()]
    except metadata.PackageNotFoundError:
        return []


def describe(pins: Iterable[Pin], packages: Packages) -> str:
    return snapshot.summarise(
        [
            f"{pin.name} is {packages[pin.name].version}, not {pin.wanted}"
            if pin.name in packages
            else f"{pin.name} is not installed"
            for pin in pins
        ]
    )


def warn(root: Path, packages: Packages | None = None) -> None:
    """Say where these packages, or this process's, are other versions than a bundle's lock has."""
    lock, packages = lockfile.read(root), packages or snapshot.installed()
    if found := [pin for pin in unmet(lock, packages) if pin.name in packages]:
        forced = all(pin in overruled(lock) for pin in found)
        why = "; this Pinfold cannot run on the lock's" if forced else ""
        logger.warning(f"the packages differ from {lock.name}: {describe(found, packages)}{why}")


def check_worker_matches(recorded: Environment, root: Path) -> None:
    """A run records one environment, so its workers must have that one, where the lock cares."""
    lock = lockfile.read(root)
    if found := snapshot.changes_since(recorded, {"pinfold", *lock.names}):
        raise UsageError(
            f"the worker on {platform.node()} differs from the flow's process: "
            f"{snapshot.summarise(found)}. A Dask cluster builds no environment, so install the "
            f"same Pinfold and the bundle's {lock.name} there, or pass --task-runner processes"
        )
