"""Building the packages that a run recorded with uv, once for each distinct set."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import filelock

from pinfold import cache, hashes
from pinfold.bundles import transfer
from pinfold.environments import snapshot, wheels
from pinfold.environments.installer import uv
from pinfold.errors import ServiceError, UsageError
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.recording import seal
from pinfold.records.runs import Distribution, Environment
from pinfold.store import Store

_SUPPLIED = ("pinfold", "pip")
"""Pinfold comes from the store, and nothing imports pip."""


@dataclass(frozen=True)
class Recipe:
    python: str
    requirements: list[str]
    lost: list[str]
    """Why each of the remaining distributions cannot be installed again."""


def recipe(recorded: Environment) -> Recipe:
    requirements, lost = [], []
    for name, each in recorded.distributions.items():
        if name in _SUPPLIED:
            continue
        if why := _unobtainable(each):
            lost.append(f"{name} {each.version} {why}")
        else:
            requirements.append(f"{name} @ {each.url}" if each.url else f"{name}=={each.version}")
    return Recipe(recorded.python, requirements, lost)


def _unobtainable(distribution: Distribution) -> str | None:
    url = distribution.url or ""
    if not url.startswith("file:"):
        return None
    path = Path(unquote(urlsplit(url).path))
    if distribution.editable:
        return f"was an editable install of {path}, whose code was not recorded"
    return None if path.is_file() else f"came from {path}, which is gone or is not an archive"


def recorded_python(recorded: Environment, store: Store) -> Path:
    """The interpreter of an environment with what a run had, its own Pinfold included."""
    wanted = recipe(recorded)
    for reason in wanted.lost:
        logger.warning(f"left out, since it cannot be rebuilt: {reason}")
    if recorded.pinfold is None:
        raise UsageError("this run did not store the Pinfold that it used; leave out --env")
    with cache.scratch() as scratch:
        wheel = scratch / wheels.wheel_name(recorded.distributions["pinfold"].version)
        transfer.fetch(store, recorded.pinfold, wheel)
        return _build(wanted, wheel)


def _build(wanted: Recipe, wheel: Path) -> Path:
    identity = [wanted.python, wanted.requirements, hashes.hash_file(wheel).sha256]
    folder = cache.folder("environments") / hashes.digest(identity)
    python, finished = folder / "bin" / "python", folder / "finished"
    packages = counted(len(wanted.requirements), "package")
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (finished.exists() and python.exists()):
            logger.info(f"Building an environment of {packages}")
            shutil.rmtree(folder, ignore_errors=True)
            _create(folder, wanted.python)
            (listing := folder / "requirements.txt").write_text("\n".join(wanted.requirements))
            uv("pip", "install", "--python", python, "--no-deps", "--requirements", listing, wheel)
            finished.touch()
    return python


def _create(folder: Path, version: str) -> None:
    if version == snapshot.current().python:
        return uv("venv", "--python", sys.executable, folder)
    try:
        return uv("venv", "--python", version, folder)
    except ServiceError:
        series = version.rpartition(".")[0]
        logger.warning(f"Python {version} is not installed, so another {series} is used")
        return uv("venv", "--python", series, folder)


def variables(python: Path, *, sealed: bool = False) -> dict[str, str]:
    """The process environment in which `python` sees its own packages and no others."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if sealed and not any(python.parents[1].glob("lib/*/site-packages/pinfold/recording/seal.py")):
        inherited["PYTHONPATH"] = str(seal.path_entry())  # Its Pinfold is older than the seal.
    return inherited | {"PATH": os.pathsep.join([str(python.parent), os.environ.get("PATH", "")])}
