"""`pinfold doctor`: check each thing that a run depends on, and say how to fix what fails."""

import shutil
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

from pinfold import cache, errors
from pinfold.artifacts.catalog import LOCK, Catalog
from pinfold.bundles import dvc_pipeline, git, workspace
from pinfold.bundles.project import Project, store_address
from pinfold.environments import lockfile, mismatches, snapshot
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.models import pointers
from pinfold.prefect_api import server
from pinfold.progress import counted
from pinfold.store import Store

_MIN_FREE_BYTES = 2 << 30


class DoctorResult(NamedTuple):
    subject: str
    state: Literal["ok", "warning", "failed"]
    detail: str
    exit_status: int = 0


class _CheckWarning(Exception):
    """A run would work, but not as well as it should."""


def run_checks(project: Project) -> Iterator[DoctorResult]:
    checks: dict[str, Callable[[], str]] = {
        "git": partial(_git, project),
        "dvc": partial(_dvc, project),
        "bundle": partial(_bundle, project),
        "store": partial(_store, project),
        "prefect": _prefect,
        "packages": partial(_packages, project),
        "cache": _cache,
    }
    with suppress(UsageError):  # The bundle's check reports it.
        catalog = Catalog.read(project.root)
        checks |= {f"model {name}": partial(_model, catalog, name) for name in catalog.pointers}
    for subject, check in checks.items():
        try:
            yield DoctorResult(subject, "ok", check())
        except _CheckWarning as warning:
            yield DoctorResult(subject, "warning", str(warning))
        except PinfoldError as error:
            yield DoctorResult(subject, "failed", str(error), error.exit_status)
        except OSError as error:
            detail = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            yield DoctorResult(subject, "failed", detail, ServiceError.exit_status)


def _git(project: Project) -> str:
    if commit := git.commit_of(project.root):
        return f"at {commit[:12]}"
    raise _CheckWarning("there is no commit yet, so every run is marked dirty; commit the project")


def _dvc(project: Project) -> str:
    stages = ", ".join(sorted(set(dvc_pipeline.read_graph(project).made.values())))
    if (remote := project.remote) is None:
        return f"stages {stages}; no remote, so data stays on this machine"
    if remote.url == store_address(project).url:
        raise UsageError(
            "the DVC remote is the store itself, so `dvc gc --cloud` would delete what past runs "
            "used; give PINFOLD_STORE a separate location"
        )
    return f"stages {stages}; remote {remote.url}"


def _bundle(project: Project) -> str:
    with cache.scratch() as scratch:
        bundle, origin = workspace.pin(project, scratch, push=False)
    artifacts = counted(len(bundle.manifest.artifacts), "artifact")
    return f"{bundle.id[:12]}, {artifacts}{', with uncommitted edits' if origin.dirty else ''}"


def _store(project: Project) -> str:
    store = Store(store_address(project))
    store.probe()
    return f"{store.backend.url} honours conditional writes"


def _prefect() -> str:
    if not server.configured_url():
        return "PREFECT_API_URL is not set, so each run uses a temporary server"
    if problem := server.connection_problem():
        raise ServiceError(problem)
    return "the server answers"


def _packages(project: Project) -> str:
    bundled: Container[str] = lockfile.NAMES
    with suppress(UsageError):  # DVC's check reports it.
        bundled = dvc_pipeline.read_graph(project).files
    lock, installed = lockfile.read(project.root, bundled), snapshot.installed()
    if lock.name not in bundled or not (project.root / lock.name).exists():
        raise _CheckWarning(
            f"no package is pinned; add {' or '.join(lockfile.NAMES)} to the deps of the bundle "
            "stage in dvc.yaml"
        )
    if unusable := mismatches.overruled(lock):
        found = mismatches.describe(unusable, installed)
        raise _CheckWarning(f"Pinfold cannot run on {lock.name}: {found}; write the lock again")
    if unmet := mismatches.unmet(lock, installed):
        fix = f"pip install -r {LOCK}" if lock.name == LOCK else "uv sync"
        raise _CheckWarning(f"{mismatches.describe(unmet, installed)}; run: {fix}")
    return f"as in {lock.name}"


def _cache() -> str:
    free = shutil.disk_usage(cache.folder()).free
    room = f"{cache.folder()} has {free / 1e9:.1f} GB free"
    if free < _MIN_FREE_BYTES:
        raise _CheckWarning(f"{room}; make room, or set PINFOLD_CACHE to another folder")
    return room


def _model(catalog: Catalog, name: str) -> str:
    # No request is sent, since it would cost money.
    pointer, where = catalog.pointers[name], catalog.pointers.documents[name].where
    if pointer.provider == "local":
        errors.require("xllamacpp", extra="local", purpose="A local model")
    else:
        from pinfold.models.providers import connecting

        embeds = any(spec.model == name for spec in catalog.indexes.values())
        connect = connecting.connect_embedder if embeds else connecting.connect
        connect(pointer, where("api_key_env"))
    if warning := pointers.drift_warning(pointer):
        raise _CheckWarning(f"{where('name')}: {warning}")
    return f"{pointers.title(pointer)} is set up (it was not called)"
