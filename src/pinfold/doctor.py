"""`pinfold doctor`: check each thing that a run depends on, and say how to fix what fails."""

import shutil
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

from pinfold import cache, errors
from pinfold.artifacts.catalog import LOCK, SpecsByName, index_specs, paths_by_name
from pinfold.bundles import dvc_pipeline, git, workspace
from pinfold.bundles.bundle_stages import output_of, owner_of
from pinfold.bundles.project import Project, store_address
from pinfold.environments import lockfile, mismatches, snapshot
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.models import pointers
from pinfold.prefect_api import server
from pinfold.progress import counted
from pinfold.specs import Pointer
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
    outputs = [output_of(None)]
    with suppress(UsageError):  # DVC's check reports it.
        outputs = dvc_pipeline.read_bundle_stages(project).outputs

    def for_each_bundle(
        subject: str, check: Callable[[Project, str], str]
    ) -> dict[str, Callable[[], str]]:
        return {
            f"{subject} {owner_of(output) or ''}".strip(): partial(check, project, output)
            for output in outputs
        }

    checks: dict[str, Callable[[], str]] = {
        "git": partial(_git, project),
        "dvc": partial(_dvc, project, outputs),
        **for_each_bundle("bundle", _bundle),
        "store": partial(_store, project),
        "prefect": _prefect,
        **for_each_bundle("packages", _packages),
        "cache": _cache,
    }
    with suppress(UsageError):  # The bundle's check reports it.
        names = paths_by_name(project.root, "model")
        checks |= {f"model {name}": partial(_model, project, name) for name in names}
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


def _dvc(project: Project, outputs: list[str]) -> str:
    graphs = [dvc_pipeline.read_graph(project, output) for output in outputs]
    stages = ", ".join(sorted({stage for graph in graphs for stage in graph.made.values()}))
    if problem := dvc_pipeline.input_dep_problem(project, project.sections()):
        raise UsageError(problem)
    if (remote := project.remote) is None:
        return f"stages {stages}; no remote, so data stays on this machine"
    if remote.url == store_address(project).url:
        raise UsageError(
            "the DVC remote is the store itself, so `dvc gc --cloud` would delete what past runs "
            "used; give PINFOLD_STORE a separate location"
        )
    return f"stages {stages}; remote {remote.url}"


def _bundle(project: Project, output: str) -> str:
    with cache.scratch() as scratch:
        bundle, origin = workspace.pin(project, scratch, output=output, push=False)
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


def _packages(project: Project, output: str) -> str:
    bundled: Container[str] = lockfile.NAMES
    with suppress(UsageError):  # DVC's check reports it.
        bundled = dvc_pipeline.read_graph(project, output).files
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


def _model(project: Project, name: str) -> str:
    # No request is sent, since it would cost money.
    found = SpecsByName(project.root, "model", Pointer, [name])
    pointer, where = found[name], found.documents[name].where
    if pointer.provider == "local":
        errors.require("xllamacpp", extra="local", purpose="A local model")
    else:
        from pinfold.models.providers import connecting

        embeds = False
        for index in paths_by_name(project.root, "index-spec"):
            with suppress(UsageError):  # Its bundle's check reports it.
                embeds |= index_specs(project.root, [index])[index].model == name
        connect = connecting.connect_embedder if embeds else connecting.connect
        connect(pointer, where("api_key_env"))
    if warning := pointers.drift_warning(pointer):
        raise _CheckWarning(f"{where('name')}: {warning}")
    return f"{pointers.title(pointer)} is set up (it was not called)"
