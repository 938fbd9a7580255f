"""`pinfold verify --repair`: putting back the right bytes, from wherever a good copy survives."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pinfold import cache, hashes
from pinfold.bundles.project import Project
from pinfold.environments import wheels
from pinfold.errors import PinfoldError
from pinfold.records.bundles import BUNDLE_FOLDER
from pinfold.records.encoding import Record, seal
from pinfold.store import Store, runs
from pinfold.store.audit import Problem
from pinfold.store.objects import IDENTITY


def repair(
    store: Store, project: Project | None, audit: Callable[[], list[Problem]]
) -> tuple[list[Problem], list[Problem]]:
    """What was mended, and what is left. A mended manifest may show damage behind it."""
    mended: list[Problem] = []
    with cache.scratch() as scratch:
        copies = _Copies(store, project, scratch)
        while True:
            problems, tried = audit(), {each.key for each in mended}
            fresh = [each for each in problems if each.key not in tried and copies.restore(each)]
            if not fresh:
                return mended, problems
            mended += fresh


class _Copies:
    def __init__(self, store: Store, project: Project | None, scratch: Path) -> None:
        self._store, self._project, self._checked = store, project, scratch / "checked"

    def restore(self, problem: Problem) -> bool:
        with suppress(PinfoldError):
            if derived := self._derived(problem):
                self._store.backend.overwrite(problem.key, derived)
                return True
        for candidate in self._candidates(problem) if problem.sha256 else ():
            with suppress(PinfoldError, OSError):
                if hashes.save(candidate, self._checked) == problem.sha256:
                    break
        else:
            return False
        self._store.backend.overwrite(problem.key, self._checked)
        return True

    def _derived(self, problem: Problem) -> bytes | None:
        """Listings hold nothing of their own, so they can be written anew."""
        if problem.key == IDENTITY:
            return seal(Record())
        if not problem.key.startswith("listings/"):
            return None
        folder = runs.RunFolder(self._store, runs.listed_run(problem.key))
        if not problem.key.startswith("listings/ended/"):
            return seal(folder.marker("start-1.json", folder.start(1)))
        attempt = runs.ended_attempt(problem.key)
        end = folder.end(attempt)
        return seal(folder.marker(f"end-{attempt}.json", end)) if end else None

    def _candidates(self, problem: Problem) -> Iterator[Iterator[bytes]]:
        yield hashes.chunks(cache.folder("objects") / str(problem.sha256))
        yield iter([wheels.own_wheel()])
        if self._project is None:
            return
        if problem.key.startswith("files/"):
            yield hashes.chunks(self._dvc_cache / problem.key)
            with suppress(PinfoldError):
                if remote := self._project.remote:
                    yield remote.backend().read(problem.key)
        if found := self._on_disk.get(str(problem.sha256)):
            yield hashes.chunks(found)

    @property
    def _dvc_cache(self) -> Path:
        assert self._project
        return Path(
            self._project.dvc_config["cache"].get("dir", self._project.dvc_folder / "cache")
        )

    @cached_property
    def _on_disk(self) -> dict[str, Path]:
        """The last resort, for what has no DVC address on record: manifests and results."""
        assert self._project
        folders = (self._dvc_cache / "files", self._project.root / BUNDLE_FOLDER)
        files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
        return {hashes.sha256_of(hashes.chunks(file)): file for file in files}
