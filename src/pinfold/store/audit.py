"""Checking every hash in the store, and naming what is damaged and the runs affected."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal, TypeVar

from pinfold import hashes, progress
from pinfold.documents.file import File
from pinfold.errors import DamageError, UsageError
from pinfold.records.encoding import R, Record, unseal
from pinfold.records.erasures import RewriteCommit, StoredStart
from pinfold.records.ledger import requests_prefix
from pinfold.records.runs import End, Input, Marker
from pinfold.store import decisions, input_files, rewrites, runs
from pinfold.store.backend import ListEntry, Missing
from pinfold.store.objects import IDENTITY, Store, bundle_key, file_key, in_parallel
from pinfold.store.runs import RunFolder

T = TypeVar("T")
Fault = Literal["missing", "damaged", "unfinished"]

_RUNS_AT_ONCE = 256
_SEQUENCES = ("ledger/", "channels/", decisions.PREFIX)
_SEALED = (
    *_SEQUENCES,
    "evals/",
    "experiments/",
    "erasures/",
    "deliveries/",
    "listings/",
    "claims/",
    "sweeps/",
)


@dataclass
class Problem:
    key: str
    fault: Fault
    what: str
    runs: list[str] = field(default_factory=list)
    sha256: str | None = None
    """What its bytes should hash to, if another record gives that."""

    def __str__(self) -> str:
        return f"{self.what} is {self.fault} ({self.key})"


class Audit:
    """Checks objects against their hashes, reading each once however many runs share it.

    It reads in waves, each in parallel: the runs' own records, then what those refer to.
    """

    def __init__(self, store: Store, *, actions: bool = True) -> None:
        self._store, self._actions = store, actions
        self._problems: dict[str, Problem] = {}
        self._checked: set[str] = set()
        self._hashes: dict[str, str] = {}
        self._bundles: dict[str, list[str]] = {}
        self._inputs: dict[str, Input] = {}
        self._affected: dict[str, set[str]] = defaultdict(set)
        self._next_wave: dict[tuple[str, str | None], Callable[[], object]] = {}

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
        return self._runs([run_id])[0]

    def bundle(self, bundle_id: str) -> list[str]:
        """Check a bundle, and return its keys."""
        self._queue_bundle(bundle_id)
        self._read_queued()
        return self._bundles[bundle_key(bundle_id)]

    def check_all(self) -> None:
        run_ids = all_run_ids(self._store)
        if self._being_rewritten is not None:
            self._report_unfinished()
        with progress.meter("Checking runs", len(run_ids)) as advance:
            for done in range(0, len(run_ids), _RUNS_AT_ONCE):
                advance(done + len(self._runs(run_ids[done : done + _RUNS_AT_ONCE])))
        listed = self._store.list_each(("bundles/", *_SEALED))
        for key in listed:
            if key.startswith("bundles/"):
                self._queue_bundle(key.removeprefix("bundles/").removesuffix(".json"))
            elif key not in self._checked:
                self._next_wave[key, None] = partial(self._check_if_present, key)
        self._read_queued()
        self._check_gaps([key for key in listed if key.startswith(_SEQUENCES)])

    @cached_property
    def _being_rewritten(self) -> set[str] | None:
        """The runs of an unfinished erasure. Their hashes cannot agree until it is finished."""
        commit = self._check(rewrites.COMMIT, "an erasure's commit", self._read_commit)
        self._checked.discard(rewrites.COMMIT)
        return None if commit is None else set(commit.erasure.runs)

    def _read_commit(self) -> RewriteCommit | None:
        return rewrites.unfinished(self._store)

    def _report_unfinished(self) -> str:
        self._problems[rewrites.COMMIT] = Problem(rewrites.COMMIT, "unfinished", "an erasure")
        return rewrites.COMMIT

    def _runs(self, run_ids: list[str]) -> list[list[str]]:
        self._queue_record(IDENTITY, "the store's identity")
        rewritten = self._being_rewritten or ()

        def check(folder: RunFolder) -> list[str]:
            if folder.run_id in rewritten:
                return [self._report_unfinished()]
            return [IDENTITY, *self._check_run(folder)]

        folders = (RunFolder(self._store, run_id) for run_id in run_ids)
        named = in_parallel(check, folders)
        self._read_queued()
        whole = []
        for run_id, keys in zip(run_ids, named, strict=True):
            keys.extend(self._check_files(RunFolder(self._store, run_id)))
            touched = dict.fromkeys(each for key in keys for each in self._bundles.get(key, [key]))
            for key in touched.keys() & self._problems.keys():
                self._affected[key].add(run_id)
            whole.append(list(touched))
        return whole

    def _read_queued(self) -> None:
        while wave := self._next_wave:
            self._next_wave = {}
            in_parallel(lambda check: check(), wave.values())

    def _check_run(self, folder: RunFolder) -> list[str]:
        """Read a run's start and end records, and queue the rest of it. Returns its keys."""
        present = set(self._store.keys(folder.prefix))
        numbered = (f"{folder.prefix}start-", f"{folder.prefix}end-")
        last = runs.last_attempt(key for key in present if key.startswith(numbered)) or 1
        first, keys = None, []
        for attempt in range(1, last + 1):
            keys.append(key := f"{folder.prefix}start-{attempt}.json")
            start = self._unseal(key, StoredStart, f"a start record of run {folder.run_id}")
            first = first or start
            if start and (wheel := start.environment.pinfold):
                keys.append(self._queue(wheel.key, wheel.sha256, "the Pinfold that a run used"))
        if first:
            keys.append(self._queue_bundle(first.plan.bundle_id))
            keys.append(self._queue(folder.input_key, first.plan.input.sha256, "a run's input"))
            self._inputs[folder.run_id] = first.plan.input
            for erasure in first.erasures:
                keys.append(self._queue_record(erasure.record, "the record of an erasure"))
        for attempt in range(1, last + 1):
            keys += self._check_end(folder, attempt, first, present)
        unchecked = (folder.work, *([] if self._actions else [requests_prefix(folder.run_id)]))
        for key in sorted(present.difference(keys)):
            if "/recording/" in key:
                keys.append(self._queue_segment(key))
            elif key.endswith(".json") and not key.startswith(unchecked):
                keys.append(self._queue_record(key, f"a record of run {folder.run_id}"))
        return keys

    def _check_files(self, folder: RunFolder) -> Iterator[str]:
        """Call it once the run's input has been checked, since that lists the files."""

        def check(file: File) -> str:
            key = file_key(file.sha256)
            self._compare(key, file.sha256, f"the input file {file.name}")
            return key

        taken = self._inputs.pop(folder.run_id, None)
        if taken and folder.input_key not in self._problems:
            files = (file for _, file in input_files.of_run(folder, taken))
            yield from input_files.for_each(check, files)

    def _check_end(
        self, folder: RunFolder, attempt: int, first: StoredStart | None, present: set[str]
    ) -> Iterator[str]:
        key, what = f"{folder.prefix}end-{attempt}.json", f"an end record of run {folder.run_id}"
        marker = (
            runs.end_marker(first.plan, attempt, erased=bool(first.erasures)) if first else None
        )
        if key not in present and not (marker and self._store.backend.size(marker) is not None):
            return
        yield key
        if not (end := self._unseal(key, End, what)):
            return
        if self._actions and end.waiting and "approval" in end.waiting.needs:
            for name in self._store.keys(decisions.run_prefix(folder.run_id)):
                yield self._queue_record(name, f"a decision on run {folder.run_id}")
        for name, sha256 in end.earlier.items():
            yield self._queue(folder.prefix + name, sha256, f"a record of run {folder.run_id}")
        for name in end.segments:
            yield self._queue_segment(f"{folder.prefix}recording/{name}")
        if end.results:
            yield self._queue(folder.results_key(attempt), end.results.sha256, "a run's results")
        if first and marker:
            started = runs.start_markers(first) if first.attempt == 1 else []
            for listing in [*started, marker]:
                self._next_wave[listing, None] = partial(self._check_listing, listing, folder, what)
                yield listing

    def _check_listing(self, key: str, folder: RunFolder, what: str) -> None:
        if entry := self._unseal(key, Marker, f"a listing of run {folder.run_id}"):
            self._queue(folder.prefix + entry.name, entry.sha256, what)

    def _queue_bundle(self, bundle_id: str) -> str:
        key, what = bundle_key(bundle_id), f"bundle {bundle_id[:12]}"

        def check() -> None:
            read = partial(self._store.manifest, bundle_id)
            manifest = self._check(key, f"the manifest of {what}", read, bundle_id)
            self._bundles[key] = [key] + [
                self._queue(file.key, file.sha256, f"{file.path} of {what}")
                for file in (manifest.files if manifest else [])
            ]

        if key not in self._bundles:
            self._next_wave[key, bundle_id] = check
        return key

    def _queue_segment(self, key: str) -> str:
        sha256 = key.rpartition("-")[2].removesuffix(".jsonl.gz")
        return self._queue(key, sha256, "a part of a run's recording")

    def _queue_record(self, key: str, what: str) -> str:
        self._next_wave[key, None] = partial(self._unseal, key, Record, what)
        return key

    def _queue(self, key: str, sha256: str, what: str) -> str:
        self._next_wave.setdefault((key, sha256), partial(self._compare, key, sha256, what))
        return key

    def _compare(self, key: str, sha256: str, what: str) -> None:
        def compare() -> None:
            if key not in self._hashes:
                self._hashes[key] = hashes.sha256_chunks(self._store.backend.read(key))
            if self._hashes[key] != sha256:
                raise DamageError(key)

        self._check(key, what, compare, sha256)

    def _unseal(self, key: str, model: type[R], what: str) -> R | None:
        def read() -> R:
            data = self._store.get(key)
            self._hashes[key] = hashes.sha256(data)
            return unseal(model, data, key)

        return self._check(key, what, read)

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
            fault: Fault = "missing" if isinstance(error, Missing) else "damaged"
            problem = self._problems.setdefault(key, Problem(key, fault, what))
            problem.sha256 = problem.sha256 or sha256
            return None


def all_run_ids(store: Store) -> list[str]:
    return sorted(begun_runs(store))


def begun_runs(store: Store) -> dict[str, list[ListEntry]]:
    """The keys of each run that has begun. A folder with only an input is of one about to."""
    found, erased = by_run(store.list_each(("runs/", "listings/"))), runs.being_erased(store)
    return {
        run_id: entries
        for run_id, entries in found.items()
        if run_id not in erased and not all(each.key.endswith("/input.jsonl") for each in entries)
    }


def by_run(listed: Mapping[str, ListEntry]) -> dict[str, list[ListEntry]]:
    """Those of the entries that are in a run's folder, list it, or are decisions on it."""
    found = defaultdict(list)
    for key, entry in listed.items():
        if key.startswith(("runs/", decisions.PREFIX)):
            found[key.split("/")[1]].append(entry)
        elif key.startswith("listings/"):
            found[runs.listed_run(key)].append(entry)
    return found


def check_replayable(run: runs.Run, *, actions: bool = True) -> list[str]:
    """Check that a run has ended and is undamaged, and return its keys.

    `actions` are the stored requests and decisions, which no replay reads.
    """
    audit = Audit(run.folder.store, actions=actions)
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
