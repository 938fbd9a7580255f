"""Reading a bundle's requirements.lock, and checking the installed packages against it."""

import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pinfold import yaml_reader
from pinfold.artifacts.catalog import LOCK
from pinfold.environments.snapshot import changes_since, installed, summarise
from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.records.runs import Environment


def requirements(lock: str) -> Iterator[Requirement]:
    """The requirements of a lock file that apply on this machine."""
    for line in lock.replace("\\\n", " ").splitlines():
        try:
            requirement = Requirement(line.partition(" #")[0].partition(" --")[0].strip())
        except InvalidRequirement:
            continue
        if not requirement.marker or requirement.marker.evaluate():
            yield requirement


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def mismatches(lock: str, *, absent_too: bool) -> list[str]:
    """Each way in which the installed packages do not satisfy the lock."""
    found = []
    for wanted in requirements(lock):
        name = name_of(wanted)
        if (have := installed().get(name)) is None:
            found += [f"{name} is not installed"] if absent_too else []
        elif not wanted.specifier.contains(have.version, prereleases=True):
            found.append(f"{name} is {have.version}, not {str(wanted.specifier).lstrip('=')}")
    return found


def read(root: Path) -> str:
    return yaml_reader.read_text(root / LOCK, LOCK) if (root / LOCK).exists() else ""


def pins_in(root: Path) -> set[tuple[str, str]]:
    return {(name_of(each), str(each)) for each in requirements(read(root))}


def warn_of_mismatches(root: Path) -> None:
    if found := mismatches(read(root), absent_too=False):
        logger.warning(f"the packages differ from {LOCK}: {summarise(found)}")


def check_satisfied(root: Path) -> None:
    """An error, since nobody reads a scheduled run's warnings. Pinfold's extras may be absent."""
    own = map(Requirement, metadata.requires("pinfold") or ())
    optional = {f"{name_of(each)} is not installed" for each in own if each.marker}
    if found := [each for each in mismatches(read(root), absent_too=True) if each not in optional]:
        raise UsageError(
            f"the bundle's {LOCK} does not fit this worker: {summarise(found)}; install that lock "
            "here, or give the deployment a work pool that has it"
        )


def check_worker_matches(recorded: Environment, root: Path) -> None:
    """A run records one environment, so its workers must have that one, where the lock cares."""
    locked = {"pinfold", *map(name_of, requirements(read(root)))}
    if found := changes_since(recorded, locked):
        raise UsageError(
            f"the worker on {platform.node()} differs from the flow's process: {summarise(found)}; "
            "install the same packages on both"
        )
