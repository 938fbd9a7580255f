"""Checking every hash in the store, and naming what is damaged and the runs affected."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeVar

from pinfold import hashes, progress
from pinfold.errors import DamageError, UsageError
from pinfold.records.bundles import Blob
from pinfold.records.encoding import R, Record
from pinfold.records.runs import End, Marker, Start
from pinfold.store import runs
from pinfold.store.backend import Missing
from pinfold.store.objects import IDENTITY, Store, bundle_key, in_parallel
from pinfold.store.runs import RunFolder

T = TypeVar("T")
_Fault = Literal["missing", "damaged"]

_SEQUENCES = ("ledger/", "channels/")
_SEALED = (*_SEQUENCES, "evals/", "experiments/", "listings/", "claims/", "sweeps/")


@dataclass
class Problem:
    key: str
    fault: _Fault
    what: str
    runs: list[str] = field(default_factory=list)
    sha256: str | None = None
    """What its bytes should hash to, if another record gives that."""

    def __str__(self) -> str:
        return f"{self.what} is {self.fault} ({self.key})"


class Audit:
    """Checks objects against their hashes, reading each once however many runs share it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._problems: dict[str, Problem] = {}
        self._checked: set[str] = set()
        self._bundles: dict[str, list[str]] = {}
        self._affected: dict[str, set[str]] = defaultdict(set)

    @property
    def checked(self) -> int:
        return len(self._checked)

    @property
    def problems(self) -> list[Problem]:
        for problem in self._problems.values():
            problem.runs = sorted(self._affected[problem.key])
        return sorted(self._problems.values(), key=lambda problem: problem.key)

    def run(self, run_id: str) -> list[str]:
        """Check a run, and return every key that it consists of."""
        folder = RunFolder(self._store, run_id)
        touched = [IDENTITY, *self._check_run(folder)]
        self._unseal(IDENTITY, Record, "the store's identity")
        for key in touched:
            if key in self._problems:
                self._affected[key].add(run_id)
        return list(dict.fromkeys(touched))

    def bundle(self, bundle_id: str) -> list[str]:
        """Check a bundle, and return its keys."""
        if bundle_id not in self._bundles:
            key, what = bundle_key(bundle_id), f"bundle {bundle_id[:12]}"
            read = partial(self._store.manifest, bundle_id)
            manifest = self._check(key, f"the manifest of {what}", read, bundle_id)
            files = manifest.files if manifest else []
            in_parallel(lambda file: self._check_blob(file, f"{file.path} of {what}"), files)
            self._bundles[bundle_id] = [key, *(file.key for file in files)]
        return self._bundles[bundle_id]

    def check_all(self) -> None:
        run_ids = all_run_ids(self._store)
        with progress.meter("Checking runs", len(run_ids)) as advance:
            for done, run_id in enumerate(run_ids, 1):
                self.run(run_id)
                advance(done)
        for key in self._store.keys("bundles/"):
            self.bundle(key.removeprefix("bundles/").removesuffix(".json"))
        for prefix in _SEALED:
            keys = [key for key in self._store.keys(prefix) if key not in self._checked]
            in_parallel(self._check_if_present, keys)
            if prefix in _SEQUENCES:
                self._check_gaps(keys)

    def _check_run(self, folder: RunFolder) -> Iterator[str]:
        present = set(self._store.keys(folder.prefix))
        numbered = (f"{folder.prefix}start-", f"{folder.prefix}end-")
        last = runs.last_attempt(key for key in present if key.startswith(numbered)) or 1
        first = None
        for attempt in range(1, last + 1):
            yield (key := f"{folder.prefix}start-{attempt}.json")
            start = self._unseal(key, Start, f"a start record of run {folder.run_id}")
            first = first or start
            if start and (wheel := start.environment.pinfold):
                self._check_blob(wheel, "the Pinfold that a run used")
                yield wheel.key
        if first:
            yield from self.bundle(first.plan.bundle_id)
            yield self._verify(folder.input_key, first.plan.input.sha256, "a run's input")
        for attempt in range(1, last + 1):
            yield from self._check_end(folder, attempt, first, present)
        for key in sorted(present - self._checked):
            if "/recording/" in key:
                yield self._check_segment(key)
            elif key.endswith(".json") and not key.startswith(folder.work):
                self._unseal(key, Record, f"a record of run {folder.run_id}")
                yield key

    def _check_end(
        self, folder: RunFolder, attempt: int, first: Start | None, present: set[str]
    ) -> Iterator[str]:
        key, what = f"{folder.prefix}end-{attempt}.json", f"an end record of run {folder.run_id}"
        marker = runs.end_marker(first.plan, attempt) if first else None
        if key not in present and not (marker and self._store.backend.size(marker) is not None):
            return
        yield key
        if not (end := self._unseal(key, End, what)):
            return
        for name, sha256 in end.earlier.items():
            yield self._verify(folder.prefix + name, sha256, f"a record of run {folder.run_id}")
        for name in end.segments:
            yield self._check_segment(f"{folder.prefix}recording/{name}")
        if end.results:
            yield self._verify(folder.results_key(attempt), end.results.sha256, "a run's results")
        if first and marker:
            started = runs.start_markers(first) if first.attempt == 1 else []
            for listing in [*started, marker]:
                yield listing
                if entry := self._unseal(listing, Marker, f"a listing of run {folder.run_id}"):
                    yield self._verify(folder.prefix + entry.name, entry.sha256, what)

    def _check_segment(self, key: str) -> str:
        sha256 = key.rpartition("-")[2].removesuffix(".jsonl.gz")
        return self._verify(key, sha256, "a part of a run's recording")

    def _check_blob(self, blob: Blob, what: str) -> None:
        if blob.key not in self._checked:
            self._verify(blob.key, blob.sha256, what)

    def _verify(self, key: str, sha256: str, what: str) -> str:
        def compare() -> None:
            if hashes.sha256_chunks(self._store.backend.read(key)) != sha256:
                raise DamageError(key)

        self._check(key, what, compare, sha256)
        return key

    def _unseal(self, key: str, model: type[R], what: str) -> R | None:
        return self._check(key, what, lambda: self._store.read(key, model))

    def _check_if_present(self, key: str) -> None:
        # Claims and sweep markers come and go during an audit.
        self._unseal(key, Record, f"a record in {key.partition('/')[0]}")
        if key in self._problems and self._problems[key].fault == "missing":
            del self._problems[key]

    def _check_gaps(self, keys: list[str]) -> None:
        for key in keys:
            folder, _, name = key.rpartition("/")
            if (number := name.removesuffix(".json")).isdigit() and int(number) > 1:
                before = f"{folder}/{int(number) - 1:0{len(number)}d}.json"
                if before not in self._checked:
                    self._unseal(before, Record, f"a record in {key.partition('/')[0]}")

    def _check(
        self, key: str, what: str, read: Callable[[], T], sha256: str | None = None
    ) -> T | None:
        self._checked.add(key)
        try:
            return read()
        except DamageError as error:
            fault: _Fault = "missing" if isinstance(error, Missing) else "damaged"
            problem = self._problems.setdefault(key, Problem(key, fault, what))
            problem.sha256 = problem.sha256 or sha256
            return None


def all_run_ids(store: Store) -> list[str]:
    """The runs that have begun. A folder with only an input is of a run that is about to."""
    stored = {key.split("/")[1] for key in store.keys("runs/") if not key.endswith("/input.jsonl")}
    listed = set(map(runs.listed_run, store.keys("listings/")))
    return sorted((stored | listed) - runs.being_erased(store))


def check_replayable(run: runs.Run) -> list[str]:
    """Check that a run has ended and is undamaged, and return its keys."""
    audit = Audit(run.folder.store)
    keys = audit.run(run.id)
    if problems := audit.problems:
        raise DamageError(
            f"run {run.id} cannot be replayed: {problems[0]}; see: pinfold verify {run.id}"
        )
    run.check_has_input()
    if run.status not in ("succeeded", "failed"):
        raise UsageError(
            f"run {run.id} is {run.status}, so it has no ending to replay; finish it first: "
            f"pinfold run --resume {run.id}"
        )
    return keys
