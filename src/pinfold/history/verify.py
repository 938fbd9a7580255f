"""`pinfold verify`: checking the store, and repairing it from wherever a good copy survives."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pinfold import cache, hashes
from pinfold.bundles.project import Project
from pinfold.documents.file import File, files_in
from pinfold.engine import inputs, planner
from pinfold.environments import wheels
from pinfold.errors import PinfoldError
from pinfold.records.bundles import BUNDLE_FOLDER, FLOW_BUNDLES
from pinfold.records.encoding import Part, Record, seal
from pinfold.store import Store, file_cache, input_files, runs
from pinfold.store.audit import Audit, Fault, Problem
from pinfold.store.objects import IDENTITY, INPUT_FILES


class StoreProblem(Part):
    key: str
    fault: Fault
    what: str
    runs: list[str]


class VerifyReport(Part):
    ok: bool
    checked: int
    problems: list[StoreProblem]
    repaired: list[StoreProblem]


def verify_store(
    store: Store, project: Project | None, run_id: str | None = None, *, repair: bool = False
) -> VerifyReport:
    """Check one run or the whole store. With `repair`, restore what has a good copy."""
    audit = _audit(store, run_id)
    repaired: dict[str, Problem] = {}
    if repair:
        with cache.scratch() as scratch:
            restore = _Restorer(store, project, scratch).restore
            # A repaired manifest may reveal damage to the files that it lists.
            while restored := [p for p in audit.problems if p.key not in repaired and restore(p)]:
                repaired |= {each.key: each for each in restored}
                audit = _audit(store, run_id)
    return VerifyReport(
        ok=not audit.problems,
        checked=audit.checked,
        problems=[StoreProblem(**vars(each)) for each in audit.problems],
        repaired=[StoreProblem(**vars(each)) for each in repaired.values()],
    )


def _audit(store: Store, run_id: str | None) -> Audit:
    audit = Audit(store)
    if run_id:
        audit.run(run_id)
    else:
        audit.check_all()
    return audit


class _Restorer:
    def __init__(self, store: Store, project: Project | None, scratch: Path) -> None:
        self._store, self._project, self._checked = store, project, scratch / "checked"
        self._originals: dict[str, File] = {}
        self._searched: set[str] = set()

    def restore(self, problem: Problem) -> bool:
        with suppress(PinfoldError):
            if rebuilt := self._rebuild(problem):
                self._store.backend.overwrite(problem.key, rebuilt)
                return True
        for candidate in self._candidates(problem) if problem.sha256 else ():
            with suppress(PinfoldError, OSError):
                if hashes.save(candidate, self._checked) == problem.sha256:
                    break
        else:
            return False
        self._store.backend.overwrite(problem.key, self._checked)
        return True

    def _rebuild(self, problem: Problem) -> bytes | None:
        """Listings are derived from other records, so they need no copy."""
        if problem.key == IDENTITY:
            return seal(Record())
        if not problem.key.startswith("listings/"):
            return None
        folder = runs.RunFolder(self._store, runs.listed_run(problem.key))
        if not problem.key.startswith("listings/ended/"):
            return seal(folder.stored_marker("start-1.json"))
        return seal(folder.stored_marker(f"end-{runs.ended_attempt(problem.key)}.json"))

    def _candidates(self, problem: Problem) -> Iterator[Iterator[bytes]]:
        yield hashes.chunks(cache.folder("objects") / str(problem.sha256))
        yield iter([wheels.own_wheel()])
        if problem.key.startswith(INPUT_FILES):
            yield hashes.chunks(file_cache.path_of(str(problem.sha256)))
            yield self._original(problem)
        if self._project is None:
            return
        if problem.key.startswith("files/"):
            yield hashes.chunks(_dvc_cache(self._project) / problem.key)
            with suppress(PinfoldError):
                if remote := self._project.remote:
                    yield remote.backend().read(problem.key)
        if found := self._local_files.get(str(problem.sha256)):
            yield hashes.chunks(found)

    def _original(self, problem: Problem) -> Iterator[bytes]:
        """An input file, from where one of its runs read it."""
        scratch, base = self._checked.parent, self._project.root if self._project else Path.cwd()
        for run in (runs.load(self._store, run_id) for run_id in problem.runs):
            if (source := run.plan.input.source) not in self._searched:
                self._searched.add(source)
                settings = planner.merge_settings(run.start.settings, {})
                with suppress(PinfoldError):
                    for row in inputs.table_rows(
                        source,
                        base,
                        self._store,
                        scratch,
                        encoding=settings.encoding,
                        files=settings.files,
                    ):
                        self._originals |= {each.sha256: each for each in files_in(row.fields)}
            if file := self._originals.get(str(problem.sha256)):
                input_files.copy_original(file, str(file._origin), self._store, scratch / "copy")
                yield from hashes.chunks(scratch / "copy")
                return

    @cached_property
    def _local_files(self) -> dict[str, Path]:
        """Local files by SHA-256, for manifests and results, which have no DVC address."""
        assert self._project
        folders = (
            _dvc_cache(self._project) / "files",
            *(self._project.root / each for each in (BUNDLE_FOLDER, FLOW_BUNDLES)),
        )
        files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
        return {hashes.sha256_chunks(hashes.chunks(file)): file for file in files}


def _dvc_cache(project: Project) -> Path:
    return Path(project.dvc_config["cache"].get("dir", project.dvc_folder / "cache"))
